"""Edge values and comparisons that the operator tests share."""

import ml_dtypes
import numpy as np

import inloco as il

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
INTEGERS = [np.dtype(f"{kind}{bits}") for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
FLOATS = [np.dtype("float16"), BFLOAT16, np.dtype("float32"), np.dtype("float64")]
TYPES = [np.dtype("bool"), *INTEGERS, *FLOATS]


def is_float(dtype):
    return np.dtype(dtype).kind not in "biu"


def edge_values(dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    if not is_float(dtype):
        low, high, width = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max), 8 * dtype.itemsize
        values = {
            0,
            1,
            2,
            3,
            7,
            100,
            width - 1,
            width,
            -1,
            -2,
            -7,
            low,
            low + 1,
            high // 2 + 1,
            high - 1,
            high,
        }
        return np.array(sorted(value for value in values if low <= value <= high), dtype)
    limits = ml_dtypes.finfo(dtype)
    extremes = [float(each) for each in (limits.smallest_subnormal, limits.smallest_normal, limits.max)]
    sizes = [0.0, 0.1, 0.5, 1 - float(limits.epsneg), 1.0, 1.5, 2.5, 3.0, 7.0, 100.25, np.inf, *extremes]
    return np.array([np.nan, *sizes, *(-size for size in sizes)]).astype(dtype)


def edge_pairs(first, second=None):
    """Every edge value of one type beside every one of the other."""
    left, right = edge_values(first), edge_values(first if second is None else second)
    return np.repeat(left, right.size), np.tile(right, left.size)


def sample(shape, dtype="float32", seed=0):
    """Small whole numbers, whose sums and products are exact in any order."""
    low, high = {"b": (0, 2), "u": (0, 5)}.get(np.dtype(dtype).kind, (-4, 5))
    return np.asarray(np.random.default_rng(seed).integers(low, high, shape)).astype(dtype)


def assert_same(actual, expected, label="", ulps=0, slack=0.0, zero_signs=True):
    """Equal types, shapes and values. Finite floats may differ by `ulps` last places plus `slack`."""
    expected = np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), label
    with np.errstate(all="ignore"):
        agrees = actual == expected
        if is_float(expected.dtype):
            got, wanted = actual.astype("float64"), expected.astype("float64")
            if ulps or slack:
                limits = ml_dtypes.finfo(expected.dtype)
                spacing = np.maximum(
                    2.0 ** np.floor(np.log2(np.abs(wanted))) * float(limits.eps),
                    float(limits.smallest_subnormal),
                )
                agrees |= np.isfinite(wanted) & (np.abs(got - wanted) <= ulps * spacing + slack)
            elif zero_signs:
                agrees &= np.signbit(got) == np.signbit(wanted)
            agrees |= np.isnan(got) & np.isnan(wanted)
    wrong = np.flatnonzero(~agrees)[:6]
    assert not wrong.size, f"{label}: at {wrong}, {actual.ravel()[wrong]} for {expected.ravel()[wrong]}"


def check_expressions(expressions, **arguments):
    """Each expression must give the same on traced tensors, all in one function, as on NumPy arrays."""
    lines = (
        [line.strip() for line in expressions.splitlines()] if isinstance(expressions, str) else expressions
    )
    lines = [line for line in lines if line]

    def evaluate(*values):
        return tuple(eval(line, {"np": np, **dict(zip(arguments, values, strict=True))}) for line in lines)

    with np.errstate(all="ignore"):
        expected = evaluate(*arguments.values())
    for line, got, wanted in zip(lines, il.jit(evaluate)(*arguments.values()), expected, strict=True):
        assert_same(got, wanted, line, zero_signs=False)
