"""The elementary functions against wider arithmetic: float64, long double or mpmath."""

import math
from functools import cache

import mpmath
import numpy as np
import pytest
import scipy.special

from inloco._artifact.artifact import Artifact
from inloco._artifact.instructions import Base, Header, Opcode
from inloco._base.target import TARGETS, current_target, runnable_targets
from inloco._compiler.assembler import Assembler
from inloco._compiler.runner import runner_image
from inloco._kernel.builder import Builder
from inloco._kernel.elementary import FUNCTIONS
from inloco._llvm import codegen, engine
from inloco._llvm.render import render
from inloco._runtime.executable import Executable

BINARY = ("arctan2", "power", "fmod")
EXACT = ("floor", "ceil", "trunc", "rint", "fmod")
ULP_LIMITS = {"gelu": 8, **dict.fromkeys(EXACT, 0)}
RANGES = {
    "sin": (-1, 1),
    "cos": (-1, 1),
    "tanh": (-1, 1),
    "erf": (-1, 1),
    "erfc": (0, 2),
    "sigmoid": (0, 1),
    "cosh": (1, math.inf),
    "exp": (0, math.inf),
    "expm1": (-1, math.inf),
    "softplus": (0, math.inf),
}
SPECIAL = {
    "erf": (scipy.special.erf, mpmath.erf),
    "erfc": (scipy.special.erfc, mpmath.erfc),
    "gelu": (lambda x: np.maximum(x, -40) * scipy.special.ndtr(x), lambda x: x * mpmath.ncdf(x)),
}
LANES = 8

each_function = pytest.mark.parametrize("name", FUNCTIONS)
each_type = pytest.mark.parametrize("dtype", [np.dtype("float32"), np.dtype("float64")], ids=str)
each_target = pytest.mark.parametrize(
    "target", ["host", "baseline"] if "baseline" in runnable_targets() else ["host"]
)


@pytest.fixture(autouse=True)
def _quiet_numpy():
    with np.errstate(all="ignore"):
        yield


# Harness


def build(function, arity, dtype, machine, lanes):
    builder = Builder(machine)
    *sources, result = (builder.buffer_parameter() for _ in range(arity + 1))
    with builder.loop(builder.kernel.begin, builder.kernel.end, lanes) as index:
        offset = index * dtype.itemsize
        operands = [builder.load(source, offset, dtype, lanes) for source in sources]
        builder.store(result, offset, function(*operands))
    return builder.kernel


@cache
def compiled(name, dtype, target_name, lanes):
    target = current_target() if target_name == "host" else TARGETS[target_name]
    kernel = build(FUNCTIONS[name], 1 + (name in BINARY), dtype, target.machine, lanes)
    return engine.image_of(render(kernel), target, ["kernel"])


def run(name, dtype, target, *operands, lanes=LANES):
    operands = np.broadcast_arrays(*(np.atleast_1d(np.asarray(each, dtype)) for each in operands))
    size = operands[0].size
    arrays = [np.pad(each.ravel(), (0, -size % lanes)) for each in operands]
    arrays.append(np.empty_like(arrays[0]))
    assembler = Assembler(1)
    operands = [(Base.ZERO, Header.WORDS), assembler.operand(size), assembler.operand(0)]
    operands += [(Base.FIRST_ARRAY + position, Header.ZERO) for position in range(len(arrays))]
    assembler.emit(Opcode.LAUNCH, 0, operands, 1)
    kernels, runner = [compiled(name, dtype, target, lanes)], runner_image(current_target())
    executable = Executable(Artifact(*assembler.finish(), [], {}, [], kernels, [], [], runner, False, 1, ""))
    assert executable.run(executable.table({}, 1, ()).words, np.empty(0), *arrays) is None
    return arrays[-1][:size]


def by_mpmath(name, x):
    """What SciPy lacks in long double. Where the result is settled, SciPy's will do."""
    roughly, exactly = SPECIAL[name]
    result = roughly(x.astype(np.float64)).astype(np.longdouble)
    with mpmath.workprec(80):
        for index in np.flatnonzero((abs(x) < 40) & (x != 0)):
            result[index] = np.longdouble(mpmath.nstr(exactly(mpmath.mpf(float(x[index]))), 22))
    return result


def reference(name, *operands):
    wide = np.float64 if operands[0].dtype == np.float32 else np.longdouble
    if name in EXACT:
        wide = operands[0].dtype
    elif np.finfo(wide).nmant < 63 and operands[0].dtype == np.float64:
        pytest.skip("long double is no wider than float64 here")
    x, *others = (operand.astype(wide) for operand in operands)
    if name == "sigmoid":
        return 1 / (1 + np.exp(-x))
    if name == "softplus":
        return np.maximum(x, 0) + np.log1p(np.exp(-abs(x)))
    if name in SPECIAL:
        return SPECIAL[name][0](x) if wide == np.float64 else by_mpmath(name, x)
    return getattr(np, name)(x, *others)


def ulp_errors(result, expected):
    """Infinite where a NaN, an infinity or a sign is wrong."""
    limits = np.finfo(result.dtype)
    rounded = expected.astype(result.dtype)
    exponent = np.frexp(np.maximum(abs(expected), limits.smallest_normal))[1]
    errors = np.ldexp(abs(result - expected), limits.nmant + 1 - exponent).astype(np.float64)
    errors[~np.isfinite(result) | ~np.isfinite(rounded)] = np.inf
    errors[np.isinf(rounded) & (result == rounded)] = 0
    errors[np.signbit(result) != np.signbit(rounded)] = np.inf
    errors[(expected == 0) & (result != 0)] = np.inf
    errors[np.isnan(rounded) & np.isnan(result)] = 0
    return errors


def assert_same(result, expected):
    expected = np.asarray(expected, result.dtype)
    np.testing.assert_array_equal(result, expected)
    assert ((np.signbit(result) == np.signbit(expected)) | np.isnan(result)).all()


# Inputs


def any_bits(random, dtype, count):
    return np.frombuffer(random.bytes(count * dtype.itemsize), dtype)


def around(points, dtype, reach):
    """The floats within `reach` places of each point, with both signs."""
    integer = f"i{dtype.itemsize}"
    places = np.asarray(points, dtype).view(integer)[:, None] + np.arange(-reach, reach + 1, dtype=integer)
    near = places.view(dtype).ravel()
    return np.concatenate([near, -near])


def special_values(dtype):
    limits = np.finfo(dtype)
    whole = 2.0**limits.nmant
    values = [0, limits.smallest_subnormal, limits.smallest_normal, 0.5, 1 - limits.epsneg, 1, 1 + limits.eps]
    values += [1.5, 2, 2.5, 3, whole - 0.5, whole + 1, 2 * whole - 1, 2 * whole, limits.max, np.inf, np.nan]
    return np.concatenate([np.array(values, dtype), -np.array(values, dtype)])


def hard_points(dtype):
    limits = np.finfo(dtype)
    doublings = [limits.maxexp, limits.maxexp + 1, -limits.minexp, limits.nmant - limits.minexp + 1]
    points = [0.5, 1, 2, 4, 6, math.sqrt(0.5), math.sqrt(2), math.sqrt(2) - 1, limits.smallest_normal]
    points += doublings + [count * math.log(2) for count in (*doublings, 0.25, 0.5, 1.5)]
    points += [2.0**exponent for exponent in (15, 17, 20, 39, limits.nmant, -limits.nmant - 2)]
    return around(points, dtype, 8)


def near_right_angles(random, dtype, count):
    multiples = np.concatenate([np.arange(1, count), np.rint(2 ** random.uniform(0, 45, count))])
    # The float32 and the float64 that come nearest to a multiple of pi / 2.
    nearest = [16367173 * 2.0**72, 6381956970095103 * 2.0**797]
    return around([*(multiples * (np.pi / 2)), *nearest], dtype, 1)


def unary_inputs(name, dtype, random, count):
    limits = np.finfo(dtype)
    signs = random.choice([-1, 1], count)
    parts = [
        special_values(dtype),
        hard_points(dtype),
        any_bits(random, dtype, count),
        any_bits(random, dtype, count // 8) % limits.smallest_normal,
        signs * 2 ** random.uniform(-limits.nmant - 4, limits.nmant + 4, count),
        signs * (1 + random.uniform(-1, 1, count) * 2 ** random.uniform(-limits.nmant, 0, count)),
        *(random.uniform(-end, end, count) for end in (1, 4, 30, 1.2 * limits.maxexp)),
    ]
    if name in ("sin", "cos", "tan"):
        parts.append(near_right_angles(random, dtype, count // 4))
    if name in EXACT:
        parts.append(around(np.arange(1, 40) / 2, dtype, 1))
    return (np.concatenate([part.astype(dtype) for part in parts]),)


def binary_inputs(name, dtype, random, count):
    limits = np.finfo(dtype)
    special = special_values(dtype)
    anything, moderate = any_bits(random, dtype, count), random.uniform(-4, 4, count).astype(dtype)
    pairs = [
        (np.repeat(special, special.size), np.tile(special, special.size)),
        (anything, any_bits(random, dtype, count)),
        (moderate, random.uniform(-4, 4, count)),
        (anything, anything * random.uniform(-2, 2, count)),
    ]
    if name == "power":
        near_one = 1 + random.uniform(-0.5, 1, count) * 2 ** random.uniform(-limits.nmant, 0, count)
        for base in (abs(anything), abs(moderate), near_one.astype(dtype)):
            doublings = random.uniform(limits.minexp - limits.nmant - 4, limits.maxexp + 4, count)
            pairs.append((base, doublings / np.log2(base)))
        pairs.append((moderate, random.integers(-60, 60, count)))
    if name == "fmod":
        quotients = np.rint(2 ** random.uniform(0, limits.nmant + 4, count))
        for divisor in (anything, moderate, anything % limits.smallest_normal):
            pairs.append((divisor * quotients, divisor))
        pairs.append((np.full(count, limits.max), limits.max / quotients))
    return tuple(np.concatenate([part.astype(dtype) for part in side]) for side in zip(*pairs, strict=True))


def inputs(name, dtype, count, seed=0):
    return (binary_inputs if name in BINARY else unary_inputs)(
        name, dtype, np.random.default_rng(seed), count
    )


# Tests


@each_type
@each_function
@pytest.mark.sweep
def test_accuracy_special_values_and_range(name, dtype):
    uses_mpmath = name in SPECIAL and dtype == np.float64
    operands = inputs(name, dtype, 600 if uses_mpmath else 20_000)
    expected = reference(name, *operands)
    for target in each_target.args[1]:
        result = run(name, dtype, target, *operands)
        errors = ulp_errors(result, expected)
        worst = errors.argmax()
        case = f"{name}{tuple(each[worst] for each in operands)} = {result[worst]!r} on {target}"
        assert errors[worst] <= ULP_LIMITS.get(name, 4), f"{case}, not {expected[worst]!r}"
        low, high = RANGES.get(name, (-math.inf, math.inf))
        assert not ((result < low) | (result > high)).any()


@each_target
@each_type
@pytest.mark.parametrize("name", ["sin", "cos"])
def test_peaks_do_not_pass_one(name, dtype, target):
    random = np.random.default_rng(1)
    offsets = random.normal(0, 2 * np.sqrt(np.finfo(dtype).eps), 100_000)
    assert (
        abs(run(name, dtype, target, random.integers(-9, 9, offsets.size) * np.pi / 2 + offsets)).max() == 1
    )


@each_target
@each_type
def test_landmarks_are_exact(dtype, target):
    inf, pi = math.inf, math.pi
    landmarks = {
        "exp": {0: 1, -inf: 0, -3.4e38: 0, -1e4: 0, 1e4: inf},
        "expm1": {-inf: -1, -1e-20: -1e-20},
        "log": {1: 0},
        "sin": {pi / 2: 1, -pi / 2: -1, 1e-20: 1e-20},
        "cos": {0: 1, 1e-9: 1, pi: -1},
        "tan": {1e-20: 1e-20},
        "arcsin": {1: pi / 2},
        "arccos": {1: 0, 0: pi / 2, -1: pi},
        "arctan": {1: pi / 4, inf: pi / 2},
        "cosh": {0: 1},
        "tanh": {inf: 1, -30: -1, 1e-20: 1e-20},
        "erf": {inf: 1, -7: -1},
        "erfc": {0: 1, inf: 0, -inf: 2},
        "gelu": {0: 0, 10: 10, inf: inf, -inf: -0.0},
        "sigmoid": {0: 0.5, 50: 1, inf: 1, -inf: 0},
        "softplus": {90: 90, 1e4: 1e4, -inf: 0},
    }
    for name, points in landmarks.items():
        assert_same(run(name, dtype, target, list(points)), list(points.values()))
    assert_same(run("arctan2", dtype, target, [0, 1, 1, inf], [-1, 0, 1, inf]), [pi, pi / 2, pi / 4, pi / 4])


@each_target
@each_type
def test_powers_of_two_and_ten_are_exact(dtype, target):
    limits = np.finfo(dtype)
    exponents = np.arange(limits.minexp - limits.nmant, limits.maxexp)
    powers = np.ldexp(1.0, exponents)
    assert_same(run("exp2", dtype, target, exponents), powers)
    assert_same(run("power", dtype, target, 2, exponents), powers)
    assert_same(run("log2", dtype, target, powers), exponents)
    decades = range(-15, 23)
    assert_same(run("log10", dtype, target, [float(f"1e{decade}") for decade in decades]), decades)


@each_target
@each_type
def test_power_is_exact_where_it_can_be(dtype, target):
    largest = 2 ** (np.finfo(dtype).nmant + 1)
    cases = [(x, y, x**y) for x in range(-300, 300) for y in range(54) if abs(x**y) <= largest]
    cases += [(x * x, 0.5, x) for x in range(2000)]
    bases, exponents, powers = zip(*cases, strict=True)
    assert_same(run("power", dtype, target, bases, exponents), powers)
    (x,) = inputs("exp", dtype, 5000)
    assert_same(run("power", dtype, target, x, 1), x)
    assert_same(run("power", dtype, target, x, 0), np.ones_like(x))


@each_type
@each_function
@pytest.mark.sweep
def test_a_lane_ignores_its_neighbours_and_their_count(name, dtype):
    operands = inputs(name, dtype, 500)
    order = np.random.default_rng(2).permutation(operands[0].size)
    alone = run(name, dtype, "host", *operands, lanes=1)
    for lanes in (LANES, 64) if name in ("exp", "log", "tan", "fmod") else (LANES,):
        assert_same(run(name, dtype, "host", *operands, lanes=lanes), alone)
        assert_same(run(name, dtype, "host", *(each[order] for each in operands), lanes=lanes), alone[order])


@each_type
@pytest.mark.parametrize("target", TARGETS.values(), ids=list(TARGETS))
@pytest.mark.sweep
def test_no_library_is_called(target, dtype):
    def chain(x, y):
        for name, function in FUNCTIONS.items():
            x = function(x, y) if name in BINARY else function(x)
        return x

    kernel = build(chain, 2, dtype, target.machine, target.machine.vector_bytes // dtype.itemsize)
    mnemonics = {line.split()[0] for line in codegen.assembly(render(kernel), target).splitlines() if line}
    assert not mnemonics & {"call", "callq", "bl", "blr"}
