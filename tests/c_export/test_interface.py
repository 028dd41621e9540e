"""The statuses and messages of the C functions, and the life of a model."""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import inloco as il
from tests.helpers.exported import Exported, Failure, needs_cc, tensors

pytestmark = [needs_cc, pytest.mark.cpu_only]
WEIGHTS = np.random.default_rng(0).standard_normal((64, 64), np.float32)
X, BIAS = np.ones((4, 64), np.float32), np.ones((4, 1), np.float32)


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    descriptions = il.TensorDesc(("n", 64), "float32"), il.TensorDesc(("n", 1), "float32")
    program = il.jit(lambda x, bias: il.relu(x @ WEIGHTS + bias) @ WEIGHTS).compile(*descriptions)
    return Exported(program, tmp_path_factory.mktemp("net"), {"x": (range(2, 20_001, 2), 64)})


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        (
            [(3, 64), (3, 1)],
            r"input 'x' was exported for the shapes \(2:20000:2, 64\), and its axis 0 has size 3",
        ),
        ([(0, 64), (0, 1)], "its axis 0 has size 0"),
        ([(20_002, 64), (20_002, 1)], "its axis 0 has size 20002"),
        ([(4, 64), (4, 2)], "input 'bias' .* its axis 1 has size 2"),
        ([(4, 64), (4,)], "input 'bias' must have rank 2, not 1"),
        ([(4, 64), (2, 1)], "this export does not serve these inputs: their sizes do not fit together"),
    ],
)
def test_a_shape_is_refused_and_the_next_call_is_sound(net, shapes, message):
    expected = net(X, BIAS)
    for _ in range(2):
        with pytest.raises(Failure, match=f"BAD_SHAPE: .*{message}"):
            net(*(np.ones(each, np.float32) for each in shapes))
    np.testing.assert_array_equal(net(X, BIAS), expected)


@pytest.mark.parametrize(
    ("number", "field", "change", "message"),
    [
        (0, "bytes", -1, "input 'x' needs 1024 bytes, and has 1023"),
        (1, "data", None, "input 'bias' needs 16 bytes, and has 0"),
        (2, "bytes", -4, "output 'output' needs 1024 bytes, and has 1020"),
        (2, "data", 1, "output 'output' must start at a multiple of 4 bytes"),
    ],
)
def test_a_buffer_is_refused(net, number, field, change, message):
    inputs, outputs = tensors([X, BIAS]), tensors([result := np.zeros_like(X)])
    tensor = [*inputs, *outputs][number]
    setattr(tensor, field, change and getattr(tensor, field) + change)
    with pytest.raises(Failure, match=f"BAD_ARGUMENT: {message}"):
        net.run(inputs, outputs, np.empty(net.query(inputs, outputs), np.uint8))
    assert not result.any()


def test_scratch_memory_may_start_anywhere_but_must_be_enough(net):
    inputs, outputs = tensors([X, BIAS]), tensors([result := np.zeros_like(X)])
    size = net.query(inputs, outputs)
    with pytest.raises(Failure, match=f"the scratch memory needs {size} bytes, and has {size - 1}"):
        net.run(inputs, outputs, np.empty(size - 1, np.uint8))
    for start in range(64):
        block = np.full(size + 128, 0xFF, np.uint8)
        net.run(inputs, outputs, block[start : start + size])
        assert (np.delete(block, slice(start, start + size)) == 0xFF).all()
        np.testing.assert_allclose(result, np.maximum(X @ WEIGHTS + 1, 0) @ WEIGHTS, atol=1e-3)


def test_a_query_takes_the_buffers_of_a_smaller_call(net):
    memory = np.ones(X.size + BIAS.size + X.size // 2, np.float32)
    result, x, bias = np.split(memory, [X.size // 2, X.size // 2 + X.size])
    inputs = tensors([x.reshape(X.shape), bias.reshape(BIAS.shape)])
    assert net.query(inputs, tensors([result])) == net.query(inputs, tensors([None]))


def test_null_arguments(net):
    arguments = [net.model, tensors([X, BIAS]), tensors([None]), ctypes.byref(ctypes.c_size_t())]
    for number in range(len(arguments)):
        lacking = [*arguments[:number], None, *arguments[number + 1 :]]
        with pytest.raises(Failure, match="BAD_ARGUMENT: an argument is NULL"):
            net.call("query", *lacking)
        assert net.library.net_query(*lacking, None) == 1
    place, path = ctypes.byref(ctypes.c_void_p()), bytes(net.weights)
    for lacking in [(None, path, 1), (place, None, 1), (place, path, -1), (place, path, 257)]:
        with pytest.raises(Failure, match="BAD_ARGUMENT: it needs a place"):
            net.call("create", *lacking)
    net.library.net_destroy(None)


def test_weights_that_do_not_belong(net, tmp_path):
    data, path = net.weights.read_bytes(), tmp_path / "other"
    flipped = bytearray(data)
    flipped[-1] ^= 0x80
    swapped = data[:64] + data[72:80] + data[64:72] + data[80:]
    for contents, cause in [
        (b"", "it has 0 bytes"),
        (data[:-64], "and that has"),
        (flipped, "damaged"),
        (swapped, "damaged"),
    ]:
        path.write_bytes(contents)
        with pytest.raises(Failure, match=f"BAD_WEIGHTS: .*other is not the weights file .*{cause}"):
            net.create(path)
    os.mkfifo(tmp_path / "pipe")
    for name, cause in [("none", "open .*: No such file"), ("pipe", "map"), ("", "map")]:
        with pytest.raises(Failure, match=f"BAD_WEIGHTS: cannot {cause}"):
            net.create(tmp_path / name)


def test_destroying_ends_the_threads_and_frees_the_weights(net):
    def held():
        with open("/proc/self/maps") as maps:
            return sum(str(net.weights) in line for line in maps), set(os.listdir("/proc/self/task"))

    mappings, before = held()
    for _ in range(20):
        model = net.create(net.weights, 4)
        assert held()[0] == mappings + 1
        net.library.net_destroy(model)
    # The system may list a joined thread for a moment longer.
    assert held()[0] == mappings and len(held()[1] - before) <= 3


def test_a_model_in_use_refuses_another_call(net):
    x, bias = np.ones((20_000, 64), np.float32), np.ones((20_000, 1), np.float32)
    expected = [net(x[:count], bias[:count])[0] for count in (20_000, 2)]

    def attempt(number):
        count = len(wanted := expected[number % 2])
        try:
            return np.array_equal(net(x[:count], bias[:count])[0], wanted)
        except Failure as failure:
            return "another call is using this model" in str(failure)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(attempt, range(24)))
