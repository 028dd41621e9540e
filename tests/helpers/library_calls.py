"""Random calls of NumPy's functions beyond the array API standard, as source text.

In a call, `{a|b}` is a choice, and `k` and `q` are numbers. The arrays are `x` and `y` of one shape, `u` and
a rising `t` as long as their last axis, `v` of another length, and square matrices `s`.
"""

import re

import numpy as np

_AXES = "{None|0|-1|1|(0, -1)|(-1, 0)}"
_REDUCING = f"x, {_AXES}, keepdims={{True|False}}"
_METHODS = (
    "inverted_cdf averaged_inverted_cdf closest_observation interpolated_inverted_cdf hazen weibull linear "
    "median_unbiased normal_unbiased lower higher midpoint nearest linear linear"
)
_METHOD = "method='{" + "|".join(_METHODS.split()) + "}'"
_BINS = "{1|4|7|k + 3|t|[-3, 0, 0, 2.5, 9]|y.ravel()[:3]}"
_BINS += ", {None|None|(-4, 4)|(0.1, 5.3)|(2, 2)|(q, k)|(y.min(), 9)}"

# Those whose results have the very bits of NumPy's.
EXACT = {
    **dict.fromkeys(
        ("hstack", "vstack", "dstack", "column_stack"),
        "([{x, y|x|u, v|x, u|u, 3|s, s * 2, s|x, y, x, y, x}])",
    ),
    "append": "({x|u}, {y|v|2|[1.5]}, {None|None|0|-1})",
    "delete": "(x, {0|-1|k|-k|4|len(u) - 1}, {None|0|-1})",
    "insert": "(x, {0|-1|k|len(u)}, {2|u|abs(y[..., :1]).T|[1, 2]}, {None|0|-1})",
    "r_": "[{x, y|0, u|u, q|k, 1.5|u, v, [1, 2]|x|u.max(), u}]",
    "c_": "[{x, y|u, t|u, u, np.ones(len(u))|x|q, k|s, s}]",
    "unravel_index": "({x.argmax(), x.shape|(u > 0) * 6, (k, 7)|abs(u), (2, len(v), 4)|u.argmin(), 9})",
    **{f"atleast_{rank}d": "({x|x, u|x.max(), s})" for rank in (1, 2, 3)},
    "array_split": "(x, {1|2|3|5|0|[1, 3]|[2, -1]}, {0|-1})",
    **dict.fromkeys(("hsplit", "vsplit", "dsplit"), "(x, {1|2|[1, 3]})"),
    "fliplr": "(x)",
    "flipud": "(x)",
    "rot90": "(x, {0|1|2|3|-1}, {(0, 1)|(1, 0)|(-1, 0)})",
    "lib.stride_tricks.sliding_window_view": "(x, {2|k, -1|3, 0|(2, 1)|(2, 2), (0, 0)|(1, 2), (-1, 0)})",
    "diag": "({x|u|v}, {0|0|1|-2|k|-k})",
    "diagonal": "(x, {0|1|-1|k|-9}{|, -1, 0|, 1, 2})",
    "linalg.diagonal": "(x, offset={0|1|-k})",
    "outer": "({x|u}, {v|y|2})",
    "linalg.outer": "({x|u}, v)",
    "kron": "({x|u|2}, {y|v|s})",
    "cross": "({x[..., :3], y[..., :3]|x[..., :3], u[:3]|x[:3], y[-3:], axis=0|x[:3], u[:3], 0, 0, 0})",
    "linalg.cross": "(x[..., :3], y[..., -3:])",
    "ptp": f"({_REDUCING})",
    **dict.fromkeys(("median", "nanmedian", "nanmax", "nanmin"), f"({_REDUCING})"),
    **{
        prefix + name: f"(x, {shares}, {_AXES}, {_METHOD}, keepdims={{True|False}})"
        for prefix in ("", "nan")
        for name, shares in (
            ("quantile", "{q|q|0|1|0.5|[0, 0.25, 1]|[[q], [0.9]]|np.float32([0.3, 0.5])|q * 3}"),
            ("percentile", "{q * 100|50|100|k|[10, 37.5, 75]|-q}"),
        )
    },
    **dict.fromkeys(("nanargmax", "nanargmin"), "(x, {None|0|-1}, keepdims={True|False})"),
    "nan_to_num": "(x{|, nan=q|, posinf=7, neginf=-k|, nan=y})",
    "isclose": "({x, y|x, x * 1.000001|x, u|x, 2|q, x}{|, 0.5|, atol=k|, equal_nan=True})",
    "allclose": "({x, y|x, x|x, x * 1.000001}{|, atol=99|, equal_nan=True})",
    "array_equal": "({x, y|x, x.copy()|x, u|u, v}{|, equal_nan=True})",
    "isposinf": "(x)",
    "isneginf": "(x)",
    "select": "({[x > 2, y < 1]|[u > 0, x < 0]|[x, y]}, {[x, y]|[1, u]|[q, 2]|[x]}{|, 5|, y})",
    "digitize": "(x, {t|t[::-1]|[0, 0, 2]|[3]|[1, 3, 2]}{|, right=True})",
    "histogram": f"(x, {_BINS})",
    "histogram_bin_edges": f"(x, {_BINS})",
    "polyval": "({u|v|[2, q]}, {x|x|y.max()})",
}
# Those that sum in an order of their own, or round in other places.
ROUNDED = {
    "inner": "({x|u|2}, {y|u|v})",
    "trace": "(x{|, 1|, -k, -1, 0|, dtype='float32'})",
    "linalg.trace": "(x, offset={0|1})",
    "linalg.det": "({s|s|x})",
    "linalg.matrix_power": "({s|s|x}, {0|1|2|3|6})",
    "linalg.norm": f"(x, {{None|None|1|np.inf|-np.inf|-1|'fro'}}, {_AXES}, {{True|False}})",
    "linalg.vector_norm": f"(x, axis={_AXES}, ord={{2|0|1|3|0.5|-2|np.inf}}, keepdims={{True|False}})",
    "linalg.matrix_norm": "(x, ord={'fro'|1|-1|np.inf})",
    "average": f"(x, {_AXES}, {{None|y|u|abs(y) + 1}}, {{True|False}}, keepdims={{True|False}})",
    "cov": "({x|x, y|x, u|u, t}{|, rowvar=False}{|, bias=True|, ddof=k}"
    "{||, fweights=abs(u)|, aweights=abs(t)})",
    "corrcoef": "({x|x, y|u, t}{|, rowvar=False})",
    **dict.fromkeys(("nansum", "nanprod", "nanmean"), f"({_REDUCING}{{||, dtype='float64'}})"),
    **dict.fromkeys(("nanvar", "nanstd"), f"({_REDUCING}, ddof={{0|1|k}}{{||, dtype=float}})"),
    **dict.fromkeys(("nancumsum", "nancumprod"), "(x, {None|0|-1})"),
    "gradient": "(x{|, q|, axis=0|, np.cumsum(abs(t) + 1), axis=-1"
    "|, 2, 0.5, axis=(0, -1)}, edge_order={1|2})",
    "trapezoid": "(x{|, t|, y|, dx=q}{|, axis=0})",
    "interp": "({x|v|t|q}, {t, u|t, v|t, u, -1, k|t, t, right=q|np.cumsum(abs(t) + 1), u, period=4.321})",
    **dict.fromkeys(("convolve", "correlate"), "({u, v|v, u|u, u|v, [1, 2]}, '{full|same|valid}')"),
    "pad": "(x, {1|(2, 0)|(3, 5)}, {'maximum'|'mean'|'median', stat_length=2|'minimum', stat_length=(1, 3)"
    "|'linear_ramp'|'linear_ramp', end_values=(5, 2)|'edge', stat_length=1})",
    "unwrap": "(x{|, 4.5|, axis=0}{|, period=2.0|, period=q + 1})",
    "sinc": "(x)",
    "histogram ": f"(x, {_BINS}, {{weights=y|density=True|weights=abs(y), density=True}})",
}
CALLS = EXACT | ROUNDED
NAMES = ("x", "y", "u", "v", "t", "s", "k", "q")
_KINDS = ("float64", "float64", "float32", "float32", "int32", "int64", "uint8", "complex128")


def random_call(random, name):
    arguments = re.sub(r"\{(.*?)\}", lambda found: random.choice(found[1].split("|")), CALLS[name])
    return f"np.{name.strip()}{arguments}"


def random_operands(random, form):
    """For `NAMES`. `form` draws types and ranks. Floats are in eighths, so many are equal or on an edge."""
    generator = np.random.default_rng(random.getrandbits(32))
    kind, other = (np.dtype(form.choice(_KINDS)) for _ in range(2))
    shape = [
        random.choice([0, *[1, 2, 3, 4, 5, 6, 9, 20] * 4])
        for _ in range(form.choice([0, 1, 1, 2, 2, 2, 3, 3]))
    ]
    specials = random.choice([[], [], [np.nan], [np.nan, np.inf, -np.inf]])

    def array(shape, kind, specials=()):
        values = generator.integers(0 if kind.kind == "u" else -40, 50, shape) / 8
        if specials and kind.kind == "f":
            values = np.where(generator.random(shape) < 0.2, generator.choice(specials, shape), values)
        return np.array(values + 1j * np.flip(values) if kind.kind == "c" else values, kind)

    length, side = shape[-1:] or [4], random.randint(1, 5)
    x, y, u = array(shape, kind, specials), array(shape, other), array(length, kind, specials)
    v, t = array(random.choice([1, 2, 5, 37]), other, specials), np.sort(array(length, other))
    return x, y, u, v, t, array([*shape[:-2], side, side], kind), random.randint(0, 3), random.random()
