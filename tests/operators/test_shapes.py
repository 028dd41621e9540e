"""Views, indexing, joining and padding against NumPy, and NumPy's own spellings on traced tensors."""

import numpy as np
import pytest

import inloco as il
from tests.helpers.edge_values import TYPES, assert_same, check_expressions, sample

MODES = ["constant", "edge", "reflect", "symmetric", "wrap"]


def counted(*shape, dtype="float32"):
    return np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype)


def test_views(target):
    check_expressions(
        """
        x.reshape(-1, 7)
        x.reshape(5, 21)[1:, ::2]
        x.T.reshape(3, -1)
        x.reshape(x.shape[1], 1, -1)
        x.ravel()
        x.T.flatten()
        x.transpose(1, 2, 0)
        x.mT
        np.swapaxes(x, 0, -1)
        np.moveaxis(x, (0, 1), (-1, 0))
        np.squeeze(x[:1, :, 2:3])
        x[:1].squeeze(0)
        np.expand_dims(x, (0, -1))
        np.broadcast_to(x[:, :1], (2, 3, 4, 7))
        np.flip(x)
        np.flip(x, (0, 2))
        np.tile(x, 2)
        np.tile(x, (2, 1, 3, 1))
        np.tile(x, (0, 1))
        """,
        x=counted(3, 5, 7),
    )


def test_slices_of_one_axis():
    bounds = (None, -9, -2, 0, 3, 9)
    keys = [slice(start, stop, step) for start in bounds for stop in bounds for step in (None, 2, -1, -3)]
    x = np.arange(7)
    assert_same(
        il.jit(lambda x: il.concatenate([x[key] for key in keys]))(x), np.concatenate([x[k] for k in keys])
    )


def test_indexing(target):
    keys = """
        -1; 1, 2, 3; ..., 2; None, 1, ..., None; :, ::-2, 1:-1; (); 5:; :2**70, ::2**70
        np.int8(1), np.array(2)
        n, -n; :n, n:; i; :, i; ..., i; i, i; i, :, i; 1, :, i; :, 1, i; i[:, :1], i[0]; None, i, None, j
        :, i, ..., i; [2, 0]; [[0], [1]], [1, 4]; []; j, ::-1; [n, 0]; i[0, 0]; 1:, u
    """
    check_expressions(
        [f"x[{key}]" for line in keys.strip().splitlines() for key in line.split(";")],
        x=counted(3, 5, 7),
        i=np.array([[0, -1, 2], [-3, 1, 1]]),
        j=np.array([2, 0, 1], "int8"),
        u=np.array([4, 0], "uint64"),
        n=2,
    )


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.sweep(one_in=8)
def test_moving_elements_of_every_type(dtype):
    check_expressions(
        """
        x.T
        x[::-1, ::-3]
        np.take(x, i, axis=1)
        np.concatenate([x, x[:, :5]], 1)
        np.pad(x, (2, 1), "reflect")
        np.pad(x, 1, constant_values=1)
        """,
        x=sample((9, 37), dtype),
        i=np.arange(-37, 37, 3),
    )


def test_gathers():
    x, indices = counted(4, 6), np.array([[0, -1], [3, 2], [1, 1], [-4, 0]], "int32")
    check_expressions(
        """
        np.take(x, i)
        x.take(i, 0)
        np.take(x, 2, axis=-1)
        np.take_along_axis(x, i, 1)
        np.take_along_axis(x, i[:, :1], 0)
        np.take_along_axis(x, i[0], None)
        """,
        x=x,
        i=indices,
    )
    assert_same(il.gather(x, indices), x[indices])
    assert_same(il.jit(lambda i: il.gather(x, i))(indices), x[indices])


@pytest.mark.parametrize("index", [np.int64(40), np.int64(-41), np.int64(-(2**63)), np.uint64(2**64 - 1)])
def test_an_index_out_of_range(index, target):
    indices = np.zeros(37, index.dtype)
    indices[35] = index
    with pytest.raises(il.BoundsError, match=r"take at test_shapes.py:\d+: .*40"):
        il.take(counted(40), indices)


def test_joining():
    check_expressions(
        """
        np.concatenate([x, y])
        np.concatenate((x, y, x), axis=-1)
        np.concatenate([x, y[:0], y[1:]])
        np.concatenate([x[:, :n] for n in range(7)], 1)
        np.concatenate([x, y], axis=None)
        np.concatenate([x[0], [1, 2]])
        np.concatenate([x[:0], y[:0]])
        np.stack([x, y])
        np.stack([x, y, x + 1, y, x], axis=-1)
        np.stack([x[0, 0], y[1, 1]])
        np.stack(np.split(x, 3, axis=1))
        np.concatenate(np.split(x, [2, 3, 20, 4], 1)[::-1], 1)
        np.split(x, np.array([-1]))[1]
        """,
        x=counted(5, 9),
        y=counted(5, 9, dtype="int16"),
    )


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.sweep
def test_padding(mode, target):
    amounts = [(0, 0), (1, 2), (4, 4), (5, 0), (0, 6), (12, 23)]
    lines = [f"np.pad(row, {pair}, mode)" for pair in amounts]
    lines += [
        "np.pad(row[:1], 3, mode)",
        "np.pad(row[:2], (5, 4), mode)",
        "np.pad(x, ((7, 1), (20, 40)), mode)",
    ]
    check_expressions([*lines, "np.pad(x, 2, mode)"], row=counted(5) + 1, x=counted(3, 19), mode=mode)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.sweep
def test_padding_sizes_that_change_and_cropping(mode):
    function = il.jit(lambda x: (il.pad(x, (3, 4), mode), il.pad(x, (-1, 5), mode), il.pad(x, (2, -1), mode)))
    for size in (40, 2, 3, 4, 5, 6):
        x = counted(size) + 1
        expected = np.pad(x, (3, 4), mode), np.pad(x[1:], (0, 5), mode), np.pad(x[:-1], (2, 0), mode)
        for result, wanted in zip(function(x), expected, strict=True):
            assert_same(result, wanted, size)


def test_forms_of_padding():
    check_expressions(
        """
        np.pad(x, (2,))
        np.pad(x, [[1], [2]])
        np.pad(x, np.array([[1, 0], [2, 3]]), mode="edge")
        np.pad(x, (1, 2), constant_values=(8, 9))
        np.pad(x, ((1, 0), (2, 1)), constant_values=((6, 7), (8, 9)))
        np.pad(x, 1, constant_values=value)
        np.pad(x, 1, constant_values=(value, 2))
        np.pad(x[:0], 1, constant_values=np.nan)
        np.pad(x[:0], ((0, 0), (1, 1)), "wrap")
        np.pad(x, x.shape[0], "reflect", reflect_type="even")
        """,
        x=counted(3, 6),
        value=2.5,
    )


@pytest.mark.parametrize("shape", [(), (1,), (2, 1, 3, 2, 1, 2, 3, 2), (0,), (3, 0), (0, 2, 5)], ids=str)
@pytest.mark.sweep
def test_ranks_and_empty_tensors(shape):
    check_expressions(
        """
        x * x + 1
        x.T
        np.flip(x)
        x.reshape(-1)
        x[..., None]
        x.astype("int8")
        np.stack([x, x], -1)
        np.tile(x, 2)
        x.sum()
        x.any()
        np.prod(x[None], axis=-1)
        x[..., None] @ np.ones((1, 3), "float32")
        """,
        x=sample(shape),
    )


def test_numpy_spellings():
    check_expressions(
        """
        np.sum(x, 1, None, None, True)
        np.sum(a=x, axis=(0, 1), dtype=np.float64)
        x.sum(axis=0, keepdims=True, where=True)
        x.max(0, None, True)
        np.amin(x, axis=-1)
        np.var(x[:, :2], 1, None, None, 1)
        np.var(x[:, :2], axis=1, correction=1)
        np.clip(x, a_min=0, a_max=None)
        np.clip(x, min=-1, max=2)
        x.clip(max=1)
        np.around(x / 4, decimals=1)
        np.reshape(x, shape=(-1,), order="C")
        np.reshape(x, [6, 4], copy=True)
        x.ravel("C")
        x.copy(order="C")
        np.copy(x)
        x.astype(np.float32, copy=False)
        x.astype(dtype=float, casting="safe")
        np.astype(x, np.int32, copy=True)
        np.concatenate([x, x], dtype=np.float64)
        np.concat([x, x], axis=1)
        np.permute_dims(x, axes=(1, 0))
        np.add(x, 1, dtype=np.float64)
        np.multiply(x, x, where=True, casting="same_kind")
        np.true_divide(x, 2)
        np.mod(x, 3)
        np.abs(x)
        np.fabs(x.astype("int16"))
        np.zeros_like(x, dtype=bool, order="K")
        np.take(x, [1, 2], axis=0, mode="raise")
        np.dot(x, x.T)
        x.dot(b=x[0])
        np.ones(6, "float32") - x
        np.float32(2) ** np.abs(x * 0)
        """,
        x=sample((4, 6)),
    )


def test_numpy_spellings_that_write():
    def function(x, y):
        x.astype(x.dtype, copy=False)[0] = 9
        x.astype(x.dtype)[1] = 9
        np.clip(x, -1, 5, x)
        np.sum(x, axis=0, out=y)
        np.multiply(y, 2, out=y, dtype="float64")

    ours, theirs = ((sample((3, 6)), np.zeros(6, "float32")) for _ in range(2))
    il.jit(function)(*ours)
    function(*theirs)
    for result, expected in zip(ours, theirs, strict=True):
        assert_same(result, expected)
