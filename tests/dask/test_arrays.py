"""Calls on Dask arrays, under the schedulers that need no cluster."""

import pickle
import random
import threading
from unittest import mock

import dask
import dask.array as da
import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import inloco as il
from inloco._dask import tasks, threads
from inloco.dask import map_batches
from tests.helpers.environment import seeds
from tests.helpers.onnx_models import parse, reference
from tests.helpers.processes import run_fresh
from tests.helpers.random_programs import random_program

X = np.random.default_rng(0).normal(size=(20, 12)).astype(np.float32)
W = np.random.default_rng(1).normal(size=(12, 7)).astype(np.float32)
ROWS = da.from_array(X, ((7, 0, 1, 12), 12))
TILES = da.from_array(X, (8, 5))
SEEDS = seeds(60)


@pytest.fixture(autouse=True)
def _never_computing():
    """A test that wants values names a scheduler."""
    with dask.config.set(scheduler=mock.Mock(side_effect=AssertionError("it was computed"))):
        yield


def computed(value, scheduler="sync"):
    return dask.compute(value, scheduler=scheduler)[0]


def assert_lazily(results, expected, tolerance=0.0):
    if not isinstance(expected, tuple):
        results, expected = (results,), (expected,)
    for result, values, wanted in zip(results, computed(results), expected, strict=True):
        assert isinstance(result, da.Array) and result.dtype == wanted.dtype
        assert result.shape == wanted.shape or np.isnan(result.shape).any()
        assert_allclose(values, wanted, tolerance, tolerance, strict=True)


def test_operands_of_every_kind_and_chunking():
    @il.jit(static="flag")
    def mix(a, b, row, column, number, mode, flag, single):
        return (a * b + row - column) * number * (2 if mode == "double" and flag else 1) + single

    row, column = X[0].copy(), X[:, :1].copy()
    result = mix(TILES, ROWS, row, column, 0.5, "double", flag=1, single=TILES[3, 4])
    expected = X * X + row - column + X[3, 4]
    row[...] = column[...] = 0
    assert result.chunks == ((7, 1, 8, 4), (5, 5, 2))
    assert_lazily(result, expected)
    assert_lazily(il.add(TILES[:, :1], TILES[:1]), X[:, :1] + X[:1])
    assert_lazily(il.add(TILES[:, :3], X[:, :3]), X[:, :3] * 2)
    assert_lazily(il.negative(da.from_array(X[:, :3], (20, 1)) + X[0, 0] * 0), -X[:, :3])
    assert_lazily(il.negative(TILES[:0]), X[:0])
    assert_lazily(il.negative(TILES.astype(">f4")), -X)
    assert_array_equal(computed(il.cast(TILES, "bfloat16")), X.astype(ml_dtypes.bfloat16), strict=True)
    assert_lazily(il.strided_slice(ROWS, [0, -3], [0, 0], [1, -2], begin_mask=1, end_mask=1), X[:, -3:0:-2])


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


@pytest.mark.parametrize(
    "function",
    [
        softmax,
        lambda x: x @ W,
        lambda x: W.T @ x.T,
        lambda x: (x.T, x.sum(1), np.argmax(x, 1), x.T),
        lambda x: np.pad(x, ((0, 0), (2, 3)), "reflect")[:, ::-2],
        lambda x: np.cumsum(np.sort(x, 1), 1),
        lambda x: np.concatenate([x] * 6, 1) / x.shape[1],
        lambda x: (x.reshape(-1, 4) @ W[:4]).reshape(x.shape[0], -1),
        lambda x: (x.reshape(-1, 3, 4).transpose(1, 0, 2).reshape(-1, 4) + W[:4, 0]).reshape(3, -1, 4),
        lambda x: np.take_along_axis(x, np.argsort(x, 1), 1),
        lambda x: np.zeros_like(x),
        lambda x: x + 1 if x.shape[0] > 15 else x,
    ],
)
def test_work_along_other_axes(function):
    assert_lazily(il.jit(function)(ROWS), function(X), 1e-5)


def test_layers():
    @il.jit
    def layers(x):
        planes = il.conv(x.reshape(-1, 2, 6), W[:, :2].reshape(4, 2, 3))
        return il.rnn(planes.transpose(2, 0, 1), W[None, :5, :4], W[None, :5, :5])[0]

    assert_lazily(layers(ROWS), layers(X), 1e-5)
    matrix = il.sparse.CSRMatrix.from_dense(W.T * (W.T > 0))
    assert_lazily(il.jit(lambda a, x: a @ x.T)(matrix, ROWS), matrix.to_dense() @ X.T, 1e-5)


def test_results_with_different_chunked_axes():
    left, right = da.from_array(X, (8, 12)), da.from_array(W, (12, 3))
    results = il.jit(lambda a, b, c: (a @ b, -a, b.sum(0), c + 1))(left, right, X[0])
    assert [each.numblocks for each in results] == [(3, 3), (3, 1), (3,), (1,)]
    assert_lazily(results, (X @ W, -X, W.sum(0), X[0] + 1), 1e-5)


def test_unknown_sizes():
    kept, expected = ROWS[ROWS[:, 0] > 0], X[X[:, 0] > 0]
    results = il.jit(lambda a, b: (softmax(a) + b, np.ones_like(a[:, 0])))(kept, kept * 2)
    assert_lazily(results, (softmax(expected) + expected * 2, np.ones_like(expected[:, 0])), 1e-6)
    for call in (
        lambda: il.add(kept, X),
        lambda: il.add(kept, np.ones((96, 12))),
        lambda: il.jit(lambda x: x if x.shape[0] > 5 else -x)(kept),
        lambda: il.jit(lambda x: x[:1000])(kept),
        lambda: il.sum(kept),
        lambda: il.add(kept, TILES[TILES[:, 0] > 0]),
        lambda: map_batches(il.jit(abs), kept, batch_size=4),
    ):
        with pytest.raises(il.InlocoError, match=r"compute_chunk_sizes\(\)"):
            call()
    with pytest.raises(il.ShapeError, match=r"add at test_arrays\.py:\d+: a chunk of \w+ has shape"):
        computed(il.add(kept, ROWS[ROWS[:, 0] > 1]))


def test_chunks_that_belie_their_array_are_refused():
    with pytest.raises(il.DTypeError, match="declared float64, but has a chunk of float32"):
        computed(il.relu(ROWS.map_blocks(np.abs, dtype="float64", meta=np.empty((0, 0)))))
    with pytest.raises(il.ShapeError, match=r"has shape \(\d+, 3\), where \(\d+, 12\) is needed"):
        computed(il.relu(ROWS.map_blocks(lambda each: each[:, :3], dtype="float32")))


def write(x):
    x[:, 0] = 1


STATE = il.Variable(X[0])


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (
            lambda x: x - x.mean(0),
            "mean at .*combines the elements along axis 0 of x.*rechunk\\(\\{0: -1}\\)",
        ),
        (lambda x: x.T @ x, "matmul at .*combines"),
        (lambda x: x @ x.T, "matmul at .*pairs different elements"),
        (lambda x: np.cumsum(x, 0), "cumsum at .*combines"),
        (lambda x: np.sort(x, 0), "sort at .*combines"),
        (lambda x: x[1:], "index at .*picks, moves or adds"),
        (lambda x: x[0], "index at .*picks, moves or adds"),
        (lambda x: np.flip(x, 0), "flip at .*picks, moves or adds"),
        (lambda x: np.pad(x, 1), "pad at .*picks, moves or adds"),
        (lambda x: x.reshape(12, -1), "reshape at .*merges|reshape at .*picks"),
        (lambda x: x.reshape(-1), "reshape at .*merges"),
        (lambda x: np.take(x, (x[:, 0] > 0).astype("int64"), 0), "take at .*picks"),
        (lambda x: x / (x.size + 0.5), "divide at .*uses the size of axis 0"),
        (lambda x: x * int(x.shape[0]), "Python code at .*one fixed size"),
        (lambda x: x + X, "add at .*one fixed size"),
        (write, "assign at .*writes to x.*return the new values"),
        (lambda x: x + STATE, "at .*keeps state in the Variable made at"),
    ],
)
def test_what_cannot_be_split_is_refused_at_once(function, reason):
    with pytest.raises(il.UnsupportedError, match=reason) as caught:
        il.jit(function)(ROWS)
    assert "test_arrays.py:" in str(caught.value)


@pytest.mark.parametrize(
    "call",
    [
        lambda: il.relu(ROWS, out=X.copy()),
        lambda: il.relu(X, out=ROWS),
        lambda: il.jit(abs)(ROWS, out=X.copy()),
        lambda: il.jit(abs)(X, out=ROWS),
        lambda: il.relu([ROWS[0], ROWS[1]]),
        lambda: il.jit(np.stack)([[ROWS[0, 0]]]),
        lambda: il.jit(lambda pair: pair[0])((ROWS, ROWS)),
        lambda: il.jit(lambda x: x + ROWS)(X),
        lambda: il.jit(lambda x: il.sum(x, ROWS.argmax()))(X),
        lambda: il.jit(lambda x: x[ROWS.argmax()])(X),
        lambda: il.jit(abs).compile(X).bind(ROWS, out=X.copy()),
        lambda: il.sum(X, ROWS.argmax()),
        lambda: il.relu(dask.delayed(X)),
        lambda: il.relu(da.ma.masked_less(ROWS, 0)),
        lambda: il.add(STATE, ROWS),
        lambda: il.Variable(ROWS),
        lambda: STATE.assign(ROWS[0]),
        lambda: STATE[ROWS.argmax(1)],
        lambda: np.where(STATE, ROWS, 0),
        lambda: il.strided_slice_assign(STATE, [0], [12], [1], ROWS[0]),
        lambda: il.TensorBuffer.create_dynamic("float32").load_array(ROWS),
        lambda: il.sparse.CSRMatrix.from_dense(ROWS),
        lambda: il.sparse.CSRMatrix.from_dense(ROWS * 1j),
        lambda: il.sparse.CSRMatrix.from_coo([[0, 0]], ROWS[0, :1], (1, 1)),
        lambda: il.sparse.CSRMatrix.from_components([0, 1], [0], ROWS[0, :1], (1, 1)),
        lambda: il.sparse.CSRMatrix.from_components([[0, 1]], [[0]], [ROWS[0, :1]], (1, 1, 1)),
        lambda: il.sparse.CSRMatrix.from_dense(X.T) @ ROWS,
        lambda: il.sparse.CSRMatrix.from_dense(X) * ROWS[0, 0],
    ],
)
def test_a_dask_array_is_never_computed_silently(call):
    with pytest.raises(il.InlocoError, match=r"Dask|masked"):
        call()


def test_every_operator_is_lazy_or_refuses():
    lazy = 0
    for name in il.__all__:
        operator = getattr(il, name)
        if hasattr(operator, "__wrapped__"):
            for arguments in ((ROWS,), (ROWS, ROWS), (X, ROWS[0, 0]), (ROWS, ROWS, ROWS)):
                try:
                    result = operator(*arguments)
                except il.InlocoError:
                    continue
                assert isinstance(result[0] if isinstance(result, tuple) else result, da.Array), name
                lazy += 1
    assert lazy > 100


def test_with_query_planning():
    script = """
        import dask, dask.array as da
        assert da.array_expr_enabled()
        table, weights = x[:240].reshape(20, 12), x[:12_000].reshape(12, 1000)
        rows, tiles = da.from_array(table, (7, 12)), da.from_array(table, (8, 5))
        large, both = il.jit(lambda x: x @ weights), il.jit(lambda a, b: (a * b, (a + b).T))
        assert sum("weights" in str(key) for key in large(rows).dask) == 1
        results = [large(rows + rows), *both(tiles, rows), il.add(tiles, table)[3:].sum(0)]
        results.append(il.zeros_like(rows))
        expected = [table * 2 @ weights, table**2, table.T * 2, table[3:].sum(0) * 2, table * 0]
        for result, values, wanted in zip(results, dask.compute(*results), expected):
            np.testing.assert_allclose([values, result.compute()], [wanted] * 2, 1e-5)
        try:
            il.jit(lambda x: x + rows)(table)
        except il.ArgumentError as error:
            print("compute()" in str(error))
    """
    assert run_fresh(script, DASK_ARRAY__QUERY_PLANNING="True") == ["True"]


def test_results_that_read_no_chunk_are_named_by_their_own():
    results = [il.zeros_like(da.from_array(X, (chunks, 12))) for chunks in ((5, 15), (15, 5))]
    assert results[0].name != results[1].name
    assert_lazily(tuple(results), (X * 0, X * 0))


def test_importing_and_running_needs_no_dask():
    assert run_fresh("import sys; il.relu([x[:3]]); print('dask' in sys.modules)") == ["False"]


def test_captured_values_are_those_of_the_call_and_name_its_result():
    results, gain = [], np.ones(12, np.float32)
    function = il.jit(lambda x, offset, column: x * gain + offset + x[:, column, None])
    for scale, offset, column in ((1, 0, 0), (1, 0, 0), (2, 0, 0), (1, 1, 0), (1, 0, 1)):
        gain[...] = scale
        results.append((function(ROWS, offset, column), X * gain + offset + X[:, column, None]))
    assert_lazily(*zip(*results, strict=True))
    assert [each.name == results[0][0].name for each, _ in results] == [True, True, False, False, False]
    before = il.stats()["plans"]
    for offset in (5, 6):
        computed(function(pickle.loads(pickle.dumps(ROWS)), offset, offset), "threads")
    assert il.stats()["plans"] == before


def failure(function, *arguments):
    with pytest.raises(il.InlocoError) as caught:
        computed(function(*arguments))
    return type(caught.value), str(caught.value), vars(caught.value)


@pytest.mark.parametrize(
    ("function", "chunks", "value"),
    [
        (lambda x: il.log(x), (8, 5), -1),
        (lambda x: il.log(x), (1, 1), np.nan),
        (lambda x: il.log(x.T[None]) + 1, (8, 5), -1),
        (lambda x: il.log(x.min(1)), (8, 12), -1),
        (lambda x: il.log(x.reshape(-1, 4)).reshape(x.shape), (8, 12), -1),
        (lambda x: il.log(x.T.reshape(-1)).reshape(12, -1), (8, 12), -1),
        (lambda x: il.softmax((x @ abs(W)) * 1e3) @ W.T, (1, 12), 1e37),
        (lambda x: il.softmax(x @ abs(W)) @ W.T, (1, 12), 3e38),
        (lambda x: il.check_numerics(x.T, "early").T, (8, 5), np.inf),
        (lambda x: il.take(W, x.astype("int64"), 0), (8, 5), 99),
    ],
)
@pytest.mark.sweep
def test_errors_are_those_of_the_whole_array(function, chunks, value):
    x = abs(X) + 1
    x[17, 11] = value
    for checked in (
        il.jit(function, check_numerics=True),
        il.jit(function, check_numerics=True, unchecked=["x"]),
    ):
        if value is not np.nan or not checked._options.unchecked:
            assert failure(checked, da.from_array(x, chunks)) == failure(checked, x)


def test_check_numerics_stays_lazy_and_an_unknown_start_is_owned_up_to():
    x = X.copy()
    x[17, 11] = np.nan
    assert_lazily(il.check_numerics(TILES, "fine"), X)
    assert failure(il.check_numerics, da.from_array(x, 5), "late") == failure(il.check_numerics, x, "late")
    rows = da.from_array(x, (5, 12))
    _, text, _ = failure(il.check_numerics, rows[rows[:, 0] < 9], "late")
    assert text.endswith("index (2, 11)); along axis 0 that counts from the start of chunk 3")


def random_chunks(generator, size):
    edges = sorted(generator.randint(0, size) for _ in range(generator.choice([0, 0, 1, 2])))
    return tuple(np.diff([0, *edges, size]).tolist())


def test_random_functions_are_right_or_refused(swept):
    served = 0
    for seed in swept(SEEDS):
        generator = random.Random(seed)
        function, source, _, _, inputs = random_program(generator, writes=seed % 4 == 0)
        expected = tuple(map(np.asarray, function(*(each.copy() for each in inputs))))
        for _ in range(6):
            arguments = [
                da.from_array(each, tuple(random_chunks(generator, size) for size in each.shape))
                for each in inputs
            ]
            if (plain := generator.randrange(6)) < 2:
                arguments[plain] = inputs[plain]
            try:
                results = il.jit(function)(*arguments)
            except il.UnsupportedError:
                continue
            if any(max(each.numblocks, default=1) > 1 for each in results):
                for result, values, wanted in zip(results, computed(results), expected, strict=True):
                    assert_array_equal(values, wanted, f"seed {seed}\n{source}", strict=True)
                    assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype)
                served += 1
                break
    assert served > len(swept(SEEDS)) / 5


MASKED = """(int64[N,L] ids, float[N,L] mask, float[2,M,4] state, float[4] bias)
=> (float[N,4] y, float[2,M,4] z) {
    zero = Constant<value_int=0>() one = Constant<value_int=1>() last = Constant<value_ints=[-1]>()
    table = Constant<value=float[3,4] {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12}>()
    shape = Shape(ids) batch = Gather(shape, zero) length = Gather(shape, one)
    members = Range(zero, batch, one) column = Unsqueeze(members, last) starts = Mul(column, length)
    steps = Range(zero, length, one) places = Add(starts, steps)
    flat = Reshape(mask, last) picked = Gather(flat, places) weights = Unsqueeze(picked, last)
    vectors = Gather(table, ids) kept = Mul(vectors, weights) second = Constant<value_ints=[1]>()
    total = ReduceSum<keepdims=0>(kept, second) y = Add(total, bias) z = Add(state, y)
}"""


def test_a_model_over_batches():
    generator = np.random.default_rng(0)
    shapes = {"mask": (11, 5), "state": (2, 11, 4), "bias": (4,)}
    feeds = {name: generator.integers(0, 2, shape).astype("f4") for name, shape in shapes.items()}
    feeds["ids"] = generator.integers(0, 3, (11, 5))
    model, expected = il.load(parse(MASKED)), tuple(reference(parse(MASKED), feeds).values())
    results = map_batches(model, feeds, batch_size=4)
    assert [each.chunks for each in results.values()] == [((4, 4, 3), (4,)), ((2,), (4, 4, 3), (4,))]
    assert_lazily((results["y"], results["z"]), expected)
    feeds["mask"] = da.from_array(feeds["mask"], (6, 2))
    assert_lazily(map_batches(model, *(feeds[name] for name in model.inputs)), expected)
    jitted = il.jit(lambda ids, mask, state, bias: model(ids, mask, state, bias)[0])
    assert_lazily(map_batches(jitted, feeds, batch_size=5), expected[0])
    assert map_batches(il.jit(lambda x: x.sum(0)), X, batch_size=5, axis=1).chunks == ((5, 5, 2),)


@pytest.mark.parametrize(
    ("graph", "reason"),
    [
        ("(float[N,12] x) => (float[N,12] y) { y = Softmax<axis=0>(x) }", "Softmax at node 'y': it combines"),
        ("(float[4,12] x) => (float[4,12] y) { y = Relu(x) }", "fixes its size at 4"),
        ("(float[N,12] x) => (float[N,12] y) { y = RandomUniformLike(x) }", "uses the position"),
        ("(float[N,12] x) => (int64[2] y) { y = Shape(x) }", "Shape at node 'y': it uses the size"),
        ("(float[N,12] x) => (int64[2,M] y) { y = NonZero(x) }", "depends on"),
    ],
)
def test_a_model_that_cannot_be_batched_is_refused(graph, reason):
    with pytest.raises(il.UnsupportedError, match=reason):
        map_batches(il.load(parse(graph)), X, batch_size=4)


@pytest.mark.parametrize(
    ("arguments", "keywords", "reason"),
    [
        ((abs, X), {"batch_size": 2}, "a program or a jitted function"),
        ((il.jit(abs), X), {}, "needs a batch_size"),
        ((il.jit(abs), X), {"batch_size": 0}, "batch_size must be"),
        ((il.jit(abs), X), {"batch_size": 2, "axis": 2}, "no array with an axis 2"),
        ((il.jit(abs).compile(X), {"y": X}), {"batch_size": 2}, "there is no input 'y'"),
    ],
)
def test_bad_arguments(arguments, keywords, reason):
    with pytest.raises(il.ArgumentError, match=reason):
        map_batches(*arguments, **keywords)


@pytest.mark.parametrize(
    ("scheduler", "workers", "chunks", "limit", "expected"),
    [
        ("sync", 4, 5, None, 12),
        ("threads", 4, 5, None, 3),
        ("threads", 4, 10, None, 6),
        ("threads", 4, 5, 2, 2),
        ("threads", 20, 1, None, 1),
    ],
)
def test_tasks_share_the_cores(scheduler, workers, chunks, limit, expected, monkeypatch):
    monkeypatch.setattr(threads, "thread_count", lambda requested: requested or 12)
    monkeypatch.setattr(threading, "main_thread", mock.Mock(return_value=threading.current_thread()))
    with (
        mock.patch.object(tasks, "prepare", wraps=tasks.prepare) as prepare,
        dask.config.set(num_workers=workers),
    ):
        computed(il.jit(abs, threads=limit)(da.from_array(X, (chunks, 12))), scheduler)
    assert {call.args[-1] for call in prepare.call_args_list} == {expected}
