"""Compiled functions give from C the bits that they give in Python."""

import math
import random

import numpy as np
import pytest

import inloco as il
from tests.helpers.exported import Exported, Failure, assert_same_bits, needs_cc
from tests.helpers.random_programs import random_inputs, random_program

pytestmark = [needs_cc, pytest.mark.cpu_only]
VECTOR, MATRIX = il.TensorDesc(("n",), "float32"), il.TensorDesc(("n", "m"), "float32")


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(12))
def test_random_programs_match_numpy(tmp_path, seed):
    generator = random.Random(seed)
    function, source, pattern, kind, inputs = random_program(generator, writes=True, has_masks=seed % 3 == 0)
    others = random_inputs(generator, pattern, kind)
    ranges = {}
    for axes, one, other in zip(pattern, inputs, others, strict=True):
        for letter, low, high in zip(axes, *np.sort([one.shape, other.shape], 0).tolist(), strict=True):
            ranges[letter] = range(low, high + 1, high - low or 1)
    sizes = {letter: letter if len(values) > 1 else values[0] for letter, values in ranges.items()}
    descriptions = [il.TensorDesc([sizes[each] for each in axes], kind) for axes in pattern]
    shapes = {f"v{number}": [ranges[each] for each in axes] for number, axes in enumerate(pattern)}
    net = Exported(il.jit(function).compile(*descriptions), tmp_path, shapes)
    for arrays in (inputs, others):
        own, theirs = ([each.copy() for each in arrays] for _ in range(2))
        try:
            with np.errstate(all="ignore"):
                expected = function(*theirs)
        except (ValueError, IndexError):
            with pytest.raises(Failure):
                net(*own)
            continue
        for actual, wanted in zip([*net(*own), *own], [*expected, *theirs], strict=True):
            np.testing.assert_array_equal(actual, wanted, strict=True, err_msg=source)


def test_numbers_from_arguments_and_from_sizes(tmp_path):
    def scaled(x, scale, index, turn):
        return x * (scale / 3) + math.log(len(x)) / (x.shape[1] - 0.5), x[index] * turn, len(x)

    program = il.jit(scaled).compile(MATRIX, 0.5, 1, 1j)
    net = Exported(program, tmp_path, {"x": (range(2, 40, 3), range(1, 6))})
    for rows, columns, *numbers in [(2, 3, 0.1, 1, 2j), (38, 5, -7.0, -30, 1 + 0.3j), (11, 1, 1e30, 0, 0j)]:
        x = normal(rows, columns)
        assert_same_bits(net(x, *map(np.array, numbers)), program(x, *numbers))
    with pytest.raises(Failure, match=r"BAD_DATA: .* at test_functions.py:\d+: index 9 is out of range"):
        net(normal(2, 3), *map(np.array, (1.0, 9, 1j)))
    with pytest.raises(il.UnsupportedError, match="each combination of m, n; give shapes"):
        il.export(program, tmp_path)


def test_an_infinite_number_is_a_bound_in_a_checked_run(tmp_path):
    def limited(x, top, gain):
        return np.minimum(x, top) * gain

    program, x = il.jit(limited, check_numerics=True).compile(VECTOR, 1.0, 1.0), np.float32([0, 1e30])
    net = Exported(program, tmp_path)
    assert_same_bits(net(x, np.array(np.inf), np.array(2.0)), limited(x, np.inf, 2.0))
    for top, gain, message in [
        (np.nan, 2.0, "input 'top' holds NaN"),
        (np.inf, 1e30, r"multiply .* made \+Inf at element 1"),
        (1.0, np.inf, "multiply .* made NaN at element 0"),
    ]:
        with pytest.raises(Failure, match=f"NOT_FINITE: {message}"):
            net(x, np.array(top), np.array(gain))


def guarded_division(x):
    try:
        return x * (1 / (len(x) - 1001))
    except ZeroDivisionError:
        return x


@pytest.mark.parametrize(
    ("function", "cause"),
    [(guarded_division, "cannot cover n = 1001"), (lambda x: x[: 2**70] + 1, "more than 64 bits")],
)
def test_arithmetic_that_only_python_can_do_is_refused(tmp_path, function, cause):
    with pytest.raises(il.UnsupportedError, match=cause):
        il.export(il.jit(function).compile(VECTOR), tmp_path, {"x": (range(1, 3000),)})


def test_a_reshape_is_a_view_only_where_it_is_in_numpy(tmp_path):
    def marked(x):
        y = x + 0
        y[:, :2].reshape(-1)[0] = 7
        return y

    program = il.jit(marked).compile(MATRIX)
    for rows, columns in [(range(1, 4), range(2, 3)), (range(2, 4), range(3, 5))]:
        net = Exported(program, tmp_path / str(len(rows)), {"x": (rows, columns)})
        for x in (normal(rows[0], columns[0]), normal(rows[-1], columns[-1])):
            assert_same_bits(net(x), marked(x))
    with pytest.raises(il.UnsupportedError, match="a view at some of these sizes and a copy at others"):
        il.export(program, tmp_path, {"x": (range(1, 4), range(2, 5))})


def test_sizes_from_data_and_loops(tmp_path):
    def grown(x):
        x = il.while_loop(lambda each: abs(each).sum() < 1000, lambda each: each * 2, x).copy()
        for row in il.range(1, len(x)):
            x[row] += x[row - 1]
        return x[x[:, 0] > 0], np.flatnonzero(x > 50)

    program = il.jit(grown).compile(il.TensorDesc(("n", 3), "float32"))
    net = Exported(program, tmp_path, {"x": (range(2, 50_001), 3)})
    for x in (normal(9, 3), -abs(normal(4, 3)), normal(50_000, 3)):
        assert_same_bits(net(x.copy()), program(x.copy()))


def test_each_model_has_its_own_variables_and_a_failure_leaves_them(tmp_path):
    total, gain = il.Variable(np.float32([1, 2, 3])), il.Variable(np.float32(2))

    @il.jit(check_numerics=True)
    def add(x):
        total[...] += x * gain
        return total, np.sqrt(total[...])

    program = add.compile(il.TensorDesc((3,), "float32"))
    net, x = Exported(program, tmp_path), np.float32([1, 1, 1])
    assert_same_bits(net(x), program(x))
    with pytest.raises(Failure, match=r"NOT_FINITE: sqrt at test_functions.py:\d+ made NaN at element 1$"):
        net(np.float32([0, -9, 0]))
    assert_same_bits(net(x), program(x))
    first, net.model = net.model, net.create(net.weights)
    assert net(x)[0].tolist() == [3, 4, 5]
    net.library.net_destroy(net.model)
    net.model = first


def test_overlaps_give_the_result_of_separate_buffers(tmp_path):
    def step(x, log):
        log[0] += 1
        return x[::-1] + x, x * 2

    net = Exported(il.jit(step).compile(VECTOR, il.TensorDesc((1,), "float32")), tmp_path)
    for start in (0, 3, 5, 10):
        memory, log = normal(20), np.zeros(1, np.float32)
        x = memory[5:10]
        expected = step(x.copy(), log.copy())
        assert_same_bits(net(x, log, out=[memory[start : start + 5], normal(5)]), expected)
        assert log == 1
    for log, out in [
        (x[:1], [normal(5), normal(5)]),
        (memory[:1], [memory[:5], normal(5)]),
        (normal(1), [memory[10:15], memory[14:19]]),
    ]:
        with pytest.raises(Failure, match=r"BAD_ARGUMENT: .* overlaps another tensor"):
            net(x, log, out=out)


def test_a_strided_input_is_a_flat_buffer(tmp_path):
    program = il.jit(lambda x: x.sum(0)).compile(il.TensorDesc((3, 4), "float32", (100, 21)))
    net, buffer = Exported(program, tmp_path), normal(264)
    view = np.lib.stride_tricks.as_strided(buffer, (3, 4), (400, 84))
    with pytest.raises(Failure, match="input 'x' needs 1056 bytes, and has 48"):
        net(view)
    assert_same_bits(net(view, lengths=[buffer.nbytes]), program(buffer))


def test_a_model_takes_its_processing_along(tmp_path):
    layer = il.jit(lambda x, w=normal(12, 40): il.relu(x @ w)).compile(il.TensorDesc(("n", 12), "float32"))  # noqa: B008

    def classify(pixels):
        return il.softmax(layer((pixels.astype(np.float32) / 255).reshape(-1, 12)), -1).argmax(-1)

    program = il.jit(classify).compile(il.TensorDesc(("n", 2, 2, 3), "uint8"))
    net = Exported(program, tmp_path, {"pixels": (range(9), 2, 2, 3)})
    for count in (0, 1, 8):
        pixels = np.random.default_rng(0).integers(0, 256, (count, 2, 2, 3), np.uint8)
        assert_same_bits(net(pixels), program(pixels))
