"""Fit the elementary functions' approximations, and write `elementary/coefficients.py`.

Run it as `python tools/fit_polynomials.py`; it needs mpmath and SciPy. Each fit is a minimax problem
on a dense grid, solved as a linear program. Coefficients are rounded one at a time, lowest power
first, and the rest are fitted again, so that they make up for the rounding.
"""

import decimal
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import mpmath as mp
import numpy as np
from scipy.optimize import linprog

OUTPUT = Path(__file__).parents[1] / "src/inloco/_kernel/elementary/coefficients.py"
HEADER = '''"""Minimax approximations, lowest power first. Written by tools/fit_polynomials.py: do not edit.

An error is that of the function served, relative, before any rounding in the evaluation.
"""

from inloco._base.dtypes import FLOAT32, FLOAT64
from inloco._kernel.elementary.polynomial import Approximation, Table
'''
GRID_POINTS = 400
# The denominator that weights a linearised rational fit is the previous round's, and settles in a few.
RATIONAL_ROUNDS = 8
mp.mp.dps = decimal.getcontext().prec = 80

Function = Callable[[mp.mpf], mp.mpf]


@dataclass(frozen=True)
class Fit:
    """`target` on an interval. An error in it, times `weight`, is a relative error in the function served."""

    name: str
    meaning: str
    target: Function
    weight: Function
    # By type: the interval's ends, and the degrees of the numerator and the denominator.
    shapes: dict[str, tuple[float, float, int, int]]


def odd(
    name: str, function: Function, shapes: dict[str, tuple[float, float, int, int]], spelling: str
) -> Fit:
    return Fit(
        name,
        f"{spelling} = x + x^3 f(x^2)",
        lambda z: (function(mp.sqrt(z)) / mp.sqrt(z) - 1) / z,
        lambda z: z * mp.sqrt(z) / function(mp.sqrt(z)),
        shapes,
    )


def scaled_erfc(x: mp.mpf) -> mp.mpf:
    return mp.erfc(x) * mp.exp(x * x)


# Reduced arguments overshoot a little, since the multiple that is taken off comes from a rounded product.
HALF_LN2 = 0.3467
QUARTER_TURN = {"FLOAT32": 1.5708 + 0.006, "FLOAT64": 1.5708 + 0.0001}
EIGHTH_TURN = {"FLOAT32": 0.7854 + 0.006, "FLOAT64": 0.7854 + 0.0001}
# ((sqrt(2) - 1) / (sqrt(2) + 1))^2
LOG_SQUARE = 0.02944


def exponential(single: int, double: int) -> dict[str, tuple[float, float, int, int]]:
    return {"FLOAT32": (-HALF_LN2, HALF_LN2, single, 0), "FLOAT64": (-HALF_LN2, HALF_LN2, double, 0)}


def squared(
    ends: dict[str, float], single: tuple[int, int], double: tuple[int, int]
) -> dict[str, tuple[float, float, int, int]]:
    return {"FLOAT32": (0, ends["FLOAT32"] ** 2, *single), "FLOAT64": (0, ends["FLOAT64"] ** 2, *double)}


FITS = [
    Fit("EXP", "exp(r) = 1 + r f(r)", lambda r: mp.expm1(r) / r, lambda r: r / mp.exp(r), exponential(4, 10)),
    Fit(
        "EXPM1",
        "expm1(r) = r + r^2 f(r)",
        lambda r: (mp.expm1(r) - r) / r**2,
        lambda r: r**2 / mp.expm1(r),
        exponential(4, 9),
    ),
    Fit(
        "EXP2",
        "2^r - 1 = r f(r)",
        lambda r: (2**r - 1) / r,
        lambda r: r / (2**r - 1),
        {"FLOAT32": (-0.5, 0.5, 5, 0), "FLOAT64": (-0.5, 0.5, 10, 0)},
    ),
    Fit(
        "SOFTPLUS",
        "log1p(e) = e + e^2 f(e)",
        lambda e: (mp.log1p(e) - e) / e**2,
        lambda e: e**2 / mp.log1p(e),
        {"FLOAT32": (0, 1, 7, 0), "FLOAT64": (0, 1, 5, 6)},
    ),
    Fit(
        "LOG",
        "2 arctanh(s) = 2 s + s^3 f(s^2)",
        lambda z: 2 * (mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 1) / z,
        lambda z: z / 2,
        {"FLOAT32": (0, LOG_SQUARE, 2, 0), "FLOAT64": (0, LOG_SQUARE, 6, 0)},
    ),
    Fit(
        "POWER_LOG",
        "arctanh(s) = s + s^3 / 3 + s^5 f(s^2)",
        lambda z: (mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 1 - z / 3) / z**2,
        lambda z: z**2,
        {"FLOAT32": (0, LOG_SQUARE, 2, 0), "FLOAT64": (0, LOG_SQUARE, 6, 0)},
    ),
    odd("SIN_TO_QUARTER_TURN", mp.sin, squared(QUARTER_TURN, (3, 0), (7, 0)), "sin(x)"),
    odd("SIN", mp.sin, squared(EIGHTH_TURN, (2, 0), (5, 0)), "sin(x)"),
    Fit(
        "COS",
        "cos(x) = 1 + x^2 f(x^2)",
        lambda z: (mp.cos(mp.sqrt(z)) - 1) / z,
        lambda z: z / mp.cos(mp.sqrt(z)),
        squared(EIGHTH_TURN, (3, 0), (5, 0)),
    ),
    Fit(
        "TAN",
        "tan(x) = x f(x^2)",
        lambda z: mp.tan(mp.sqrt(z)) / mp.sqrt(z),
        lambda z: mp.sqrt(z) / mp.tan(mp.sqrt(z)),
        squared(EIGHTH_TURN, (1, 2), (3, 3)),
    ),
    odd("ARCSIN", mp.asin, {"FLOAT32": (0, 0.25, 4, 0), "FLOAT64": (0, 0.25, 11, 0)}, "arcsin(x)"),
    odd("ARCTAN", mp.atan, {"FLOAT32": (0, 1, 7, 0), "FLOAT64": (0, 1, 5, 6)}, "arctan(x)"),
    Fit(
        "ERF",
        "log2(erfc(x)) = x (-2 / (sqrt(pi) ln 2) + x f(x))",
        lambda x: (mp.log(mp.erfc(x)) / x + 2 / mp.sqrt(mp.pi)) / (x * mp.ln2),
        lambda x: x**2 * mp.ln2 * mp.erfc(x) / mp.erf(x),
        {"FLOAT32": (0, 4, 6, 0), "FLOAT64": (0, 6, 7, 7)},
    ),
    Fit(
        "ERFC",
        "erfc(x) = exp(-x^2) / (1 + 1.75 x + x f(x))",
        lambda x: (1 / scaled_erfc(x) - 1) / x - 1.75,
        lambda x: x * scaled_erfc(x),
        {"FLOAT32": (0, 10.5, 4, 4), "FLOAT64": (0, 27.5, 9, 9)},
    ),
    Fit(
        "NORMAL_TAIL",
        "erfc(x / sqrt(2)) / 2 = exp(-x^2 / 2) f(x)",
        lambda x: scaled_erfc(x / mp.sqrt(2)) / 2,
        lambda x: 2 / scaled_erfc(x / mp.sqrt(2)),
        {"FLOAT32": (0, 14.5, 4, 5), "FLOAT64": (0, 38.7, 9, 10)},
    ),
]
# tan(x) must be x for tiny x, and GELU x / 2.
FIXED_CONSTANT_TERMS = {"TAN": Decimal(1), "NORMAL_TAIL": Decimal("0.5")}


def minimax(columns: list[np.ndarray], goal: np.ndarray) -> np.ndarray:
    """The multiples of `columns` whose sum is nearest to `goal` in the maximum norm.

    The solver works in float64, so it gets an orthonormal basis and only what least squares leaves over.
    """
    basis, recipes = [], []
    for column, recipe in zip(columns, np.eye(len(columns), dtype=object), strict=True):
        for earlier, earlier_recipe in zip(basis, recipes, strict=True):
            overlap = column @ earlier
            column, recipe = column - overlap * earlier, recipe - overlap * earlier_recipe
        length = (column @ column).sqrt()
        basis.append(column / length)
        recipes.append(recipe / length)
    matrix = np.array(basis)
    multiples = matrix @ goal
    rest = goal - multiples @ matrix
    size = max(abs(rest))
    rows, limits, ones = matrix.T.astype(float), (rest / size).astype(float), np.ones((len(goal), 1))
    solution = linprog(
        [0] * len(columns) + [1],
        np.block([[rows, -ones], [-rows, -ones]]),
        np.concatenate([limits, -limits]),
        bounds=(None, None),
    )
    return (multiples + [Decimal(each) * size for each in solution.x[:-1]]) @ np.array(recipes)


def solve(fit: Fit, type_name: str) -> tuple[list[float], list[float], float]:
    """The numerator, the denominator, and the largest error."""
    low, high, top, bottom = fit.shapes[type_name]
    nodes = [(1 - mp.cospi(mp.mpf(index + 0.5) / GRID_POINTS)) / 2 for index in range(GRID_POINTS)]
    grid = [low + (high - low) * node for node in nodes]
    points, target, weight = (
        np.array([Decimal(str(function(point))) for point in grid])
        for function in (mp.mpf, fit.target, fit.weight)
    )
    # The error times the denominator is linear in the coefficients.
    columns = {(power, "top"): points**power for power in range(top + 1)}
    columns |= {(power, "under"): -target * points**power for power in range(bottom + 1)}
    fixed = {(0, "under"): Decimal(1)}
    if fit.name in FIXED_CONSTANT_TERMS:
        fixed[0, "top"] = FIXED_CONSTANT_TERMS[fit.name]
    denominator = points**0
    rounds = RATIONAL_ROUNDS if bottom else 1
    while free := sorted(columns.keys() - fixed.keys()):
        for _ in range(rounds):
            scale = weight / denominator
            goal = -scale * sum(columns[key] * value for key, value in fixed.items())
            found = fixed | dict(
                zip(free, minimax([columns[key] * scale for key in free], goal), strict=True)
            )
            denominator = sum(found[power, "under"] * points**power for power in range(bottom + 1))
        rounds = 1
        fixed[free[0]] = Decimal(float(np.dtype(type_name.lower()).type(found[free[0]])))
    assert min(denominator) > 0, f"{fit.name} has a pole"
    error = max(abs(weight / denominator * sum(columns[key] * value for key, value in fixed.items())))
    return (
        [float(fixed[power, "top"]) for power in range(top + 1)],
        [float(fixed[power, "under"]) for power in range(bottom + 1)] if bottom else [],
        float(error),
    )


def source(fit: Fit) -> Iterator[str]:
    yield f"\n# {fit.meaning}\n{fit.name}: Table = {{"
    for type_name, (low, high, _, _) in fit.shapes.items():
        numerator, denominator, error = solve(fit, type_name)
        print(f"{fit.name:20} {type_name} {error:.2g}")
        yield f"    # From {low:.4g} to {high:.4g}; error {error:.2g}.\n    {type_name}: Approximation("
        for coefficients in filter(None, (numerator, denominator)):
            yield from ("        (", *(f"            {each!r}," for each in coefficients), "        ),")
        yield "    ),"
    yield "}"


if __name__ == "__main__":
    OUTPUT.write_text(HEADER + "".join(f"{line}\n" for fit in FITS for line in source(fit)))
