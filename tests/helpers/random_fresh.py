"""Random steps that make new arrays or pass values through containers, and a comparison of containers."""

import dataclasses

import numpy as np


def fresh_step(random, values):
    """Source text for a value that later steps may write into."""
    a, b = (random.choice(list(values)) for _ in range(2))
    shape = random.choice([f"{a}.shape", f"{a}.shape", f"{a}.shape[::-1]", str(np.shape(values[a]))])
    size = random.choice([f"len({a})", f"{a}.shape[-1]", "n + 4", "3"])
    return random.choice(
        [
            f"np.{random.choice(['zeros', 'ones'])}({shape}, kind, order='{random.choice('CCF')}')",
            f"np.full({shape}, {random.choice(['5', 'GAIN', 'n + 2', f'{b}.max()'])}, kind)",
            f"np.full_like({a}, 3, shape={shape})",
            f"np.arange({size}, dtype=kind)",
            f"np.arange({size}, -3, -2)",
            f"np.arange({a}.size).reshape({a}.shape) % 7",
            f"np.{random.choice(['eye', 'tri'])}({size}, k={random.choice(['0', '1', 'n'])}, dtype=kind)",
            f"np.indices({shape})[-1]",
            f"np.linspace(n, 90, {size}, dtype=np.int32)",
            f"np.array([{a}, {b}])",
            f"np.array([[{a}.max(), 2], [n, {b}.min()]])",
            f"np.cumsum([1, 1, {size}])",
            f"max({a}.min(), {a}.max() // 2)",
            f"dict(x=[{a}], y=({b},))[{random.choice(['x', 'y'])!r}][0]",
        ]
    )


def assert_same_tree(actual, expected, seen=None):
    """Types, keys in order and bits; and that two mutable things are one object in both, or in neither."""
    seen = {} if seen is None else seen
    assert type(actual) is type(expected), (actual, expected)
    if isinstance(expected, np.ndarray | dict | list) or dataclasses.is_dataclass(expected):
        assert seen.setdefault(("actual", id(actual)), expected) is expected
        assert seen.setdefault(("expected", id(expected)), actual) is actual
    if isinstance(expected, np.ndarray | np.generic):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        assert actual.tobytes() == expected.tobytes(), (actual, expected)
    elif dataclasses.is_dataclass(expected):
        assert_same_tree(*map(object.__getstate__, (actual, expected)), seen)
    elif isinstance(expected, dict):
        assert list(actual) == list(expected)
        assert getattr(actual, "default_factory", None) is getattr(expected, "default_factory", None)
        assert_same_tree(list(actual.values()), list(expected.values()), seen)
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same_tree(*pair, seen)
    else:
        assert actual == expected
