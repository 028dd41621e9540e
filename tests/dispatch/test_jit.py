"""What `jit` promises about tracing, arguments and recompiling."""

import array
import math
import traceback

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import inloco as il


class Counted:
    """How much a counter has grown since this was made."""

    def __init__(self):
        self.before = il.stats()

    def __getitem__(self, name):
        return il.stats()[name] - self.before[name]


def test_lengths_1_to_1000_share_one_trace_and_kernel():
    chain = il.jit(lambda x: il.clip(il.leaky_relu(x * 1.0625 + 0.25, 0.125), -1, 6))
    counted = Counted()
    for length in range(1, 1001):
        x = np.linspace(-20, 20, length, dtype=np.float32)
        y = x * 1.0625 + 0.25
        assert_array_equal(chain(x), np.clip(np.where(y < 0, y * 0.125, y), -1, 6), strict=True)
    assert (counted["traces"], counted["plans"]) == (1, 1)
    assert counted["kernels_compiled"] <= 1


def test_lengths_1_to_1000_through_a_pad_and_a_softmax_compile_at_most_4_kernels():
    function = il.jit(lambda x: il.softmax(il.pad(x, (3, 2), mode="reflect") * 1.03125))
    counted = Counted()
    for length in range(1, 1001):
        x = np.sin(np.arange(length, dtype=np.float32))
        weights = np.exp(np.pad(x, (3, 2), mode="reflect").astype(float) * 1.03125)
        assert_allclose(function(x), weights / weights.sum(), rtol=2e-6)
    assert counted["kernels_compiled"] <= 4


def test_a_new_python_number_compiles_nothing():
    function = il.jit(lambda x, scale, shift: x * (scale / 2 + 1) + shift)
    x = np.arange(5, dtype=np.float32)
    function(x, 1.0, 1)
    counted = Counted()
    for scale, shift in [(0.1, 7), (-3.5, 0), (1e30, -2)]:
        assert_array_equal(function(x, scale, shift), x * (scale / 2 + 1) + shift, strict=True)
    assert counted["traces"] == counted["plans"] == 0


def test_a_computed_number_may_change_its_kind_between_calls():
    function, x = il.jit(lambda x, n: x * 10**-n + ~n), np.arange(3)
    for n in (0, 1, -2, 3):
        assert_array_equal(function(x, n), x * 10**-n + ~n, strict=True)


def test_a_python_int_that_does_not_fit_is_refused_in_every_call():
    function = il.jit(lambda x, n: x + (n + 1))
    x, out = np.zeros(3, np.uint8), np.full(3, 9, np.uint8)
    assert_array_equal(function(x, 254), [255] * 3)
    with pytest.raises(il.ArgumentError, match=r"add at test_jit.py:\d+: .*256 does not fit uint8"):
        function(x, 255, out=out)
    assert_array_equal(out, 9)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: il.sum(x, axis=n),
        lambda x, n: x if n > 0 else -x,
        lambda x, n: np.stack([x * step for step in range(n + 1)]),
        lambda x, n: x.reshape(n + 2, -1),
        lambda x, n: (x, -x)[n],
    ],
)
def test_a_number_as_axis_condition_or_count_has_a_trace_for_each_answer(function):
    x, jitted = np.arange(6, dtype=np.float32).reshape(2, 3), il.jit(function)
    program, traces = jitted.compile(x, 1), []
    for n in (1, 0, 1, 0):
        assert_array_equal(jitted(x, n), function(x, n), strict=True)
        assert_array_equal(program(x, n), function(x, n), strict=True)
        traces.append(il.stats()["traces"])
    assert traces[1] == traces[3]


def test_a_number_in_a_condition_stays_a_run_time_value():
    shift, x = il.jit(lambda x, eps: x + eps if eps > 0 and eps else x), np.zeros(2)
    before = il.stats()["traces"]
    assert [shift(x, eps)[0] for eps in (0.5, 0.0, 3.0, -1.0, math.nan, 7.0)] == [0.5, 0, 3, 0, 0, 7]
    assert il.stats()["traces"] == before + 2


def test_passed_numbers_may_be_digits_and_a_modulus():
    def function(x, a, n):
        return x * [round(a, n), round(a, x.shape[0]), pow(n, 2, 7), pow(2, n, mod=x.shape[0])]

    jitted, x = il.jit(function), np.ones((3, 1))
    for numbers in ((1.23456, 1), (2.34567, 4)):
        assert_array_equal(jitted(x, *numbers), function(x, *numbers), strict=True)
    with pytest.raises(il.UnsupportedError, match=r"^pow at test_jit.py:\d+: .*use \*\* and %"):
        il.jit(lambda x: pow(int(x[1, 0]), 2, 7))(x)
    with pytest.raises(il.UnsupportedError, match=r"^round at test_jit.py:\d+: .*use np.round"):
        il.jit(lambda x: round(float(x[0, 0]), 2))(x)


def test_passed_numbers_have_their_methods():
    def function(x, a, n):
        return x * [n.bit_length(), len(x).bit_length(), a.is_integer()]

    jitted, x = il.jit(function, check_numerics=True), np.ones((5, 1))
    for numbers in ((1.5, 300), (-2.0, -4), (math.inf, 0)):
        assert_array_equal(jitted(x, *numbers), function(x, *numbers), strict=True)


@pytest.mark.parametrize(
    "item", [lambda x, n: n, lambda x, n: x.sum().item() + n], ids=["passed", "from data"]
)
def test_the_run_time_numbers_of_an_assigned_list_must_fit(item):
    @il.jit
    def assign(x, n):
        x[:] = [[item(x, n), x[0, 0]], [1.9, 2]]

    assign(x := np.zeros((2, 2), np.uint8), 255)
    assert x.tolist() == [[255, 0], [1, 2]]
    with pytest.raises(il.ArgumentError, match="does not fit uint8"):
        assign(x * 0, 300)


@pytest.mark.parametrize("misfit", [300, -1, math.nan])
def test_the_numbers_of_an_assigned_list_must_fit(misfit):
    def assign(x):
        x[:] = [misfit, 2]

    for function in (assign, lambda x: np.insert(x, 1, (misfit, 2))):
        with pytest.raises(il.ArgumentError, match="fit uint8"):
            il.jit(function)(np.ones(2, np.uint8))


def test_numpys_resize_is_not_taken_for_ours():
    with pytest.raises(il.UnsupportedError, match=r"^np.resize at .* no such operator"):
        il.jit(lambda x: np.resize(x, (2, 2)))(np.ones((2, 3)))


def test_a_trace_for_ever_new_numbers_is_warned_of():
    rates = [2.0] * 20
    scale, x = il.jit(lambda x, step: x * tuple(rates)[step]), np.ones(2)
    with pytest.warns(RuntimeWarning, match=r"test_jit.py:\d+, is traced anew for each value") as caught:
        assert [scale(x, step)[0] for step in range(20)] == rates
    assert len(caught) == 1


def test_a_traceback_has_only_the_users_lines(monkeypatch):
    def invert(x):
        return np.linalg.inv(x)

    def fail(x):
        raise KeyError("mine")

    def names(call, kind):
        with pytest.raises(kind) as caught:
            call()
        return [each.name for each in traceback.extract_tb(caught.tb)[2:]]

    x, outer = np.eye(2), il.jit(lambda x: invert(x))
    assert names(lambda: outer(x), il.UnsupportedError) == ["<lambda>", "invert"]
    assert names(lambda: outer.compile(x), il.UnsupportedError) == ["<lambda>", "invert"]
    assert names(lambda: il.jit(fail)(x), KeyError) == ["fail"]
    assert names(lambda: il.add(x, np.ones(3)), il.ShapeError) == []
    assert names(lambda: il.load(b"no model"), il.ModelError) == []
    # What could be a bug of ours keeps its way there.
    monkeypatch.setattr("inloco._tracing.traced.finished_graph", None)
    assert names(lambda: il.jit(lambda x: x)(x), TypeError)[-1] == "_trace_once"


def test_printing_a_tensor_shows_its_shape_and_formatting_one_is_refused(capsys):
    def show(x):
        print(f"{x}")
        return f"{x.mean():.3f}"

    with pytest.raises(il.ArgumentError, match=r"test_jit.py:\d+: .* as formatted text; return it"):
        il.jit(show)(np.ones((5, 7)))
    assert capsys.readouterr().out == "<traced tensor, float64 (5, 7)>\n"
    with pytest.raises(il.ArgumentError, match=r"at test_jit.py:\d+"):
        il.jit(lambda x: np.vectorize(math.sin)(x))(np.ones(2))


def test_a_number_that_a_library_must_see_names_static():
    def function(x, n):
        return x * math.frexp(n)[0]

    x = np.ones((2, 3), np.float32)
    with pytest.raises(il.ArgumentError, match=r"test_jit.py:\d+.*static="):
        il.jit(function)(x, 1)
    assert_array_equal(np.asarray(il.jit(function, static="n")(x, 1)), np.asarray(function(x, 1)))


def test_compile_time_arguments_that_python_finds_equal_are_told_apart():
    function = il.jit(lambda x, k: x * k[0])
    x = np.ones(2, np.int8)
    assert [function(x, (k,)).dtype for k in (1, 1.0, True)] == [np.int8, np.float64, np.int8]
    assert [np.signbit(function(x, (k,))[0]) for k in (0.0, -0.0)] == [False, True]


def test_bools_strings_none_and_keywords():
    @il.jit
    def function(x, mode="edge", *, negate=False, bias=None):
        y = il.pad(-x if negate else x, 1, mode=mode)
        return y if bias is None else y + bias

    x = np.array([1, 2])
    assert function(x).tolist() == [1, 1, 2, 2]
    assert function(x, "wrap", negate=True).tolist() == [-2, -1, -2, -1]
    assert function(bias=np.arange(4), x=x).tolist() == [1, 2, 4, 5]
    with pytest.raises(il.ArgumentError, match="colour"):
        function(x, colour=1)
    with pytest.raises(il.ArgumentError, match="missing"):
        il.jit(lambda x: x, static=["missing"])


def test_branching_on_a_size_retraces_under_a_guard():
    function = il.jit(lambda x: x / x.shape[0] if x.shape[0] > 4 else x * x.size**0.5)
    counted = Counted()
    for length in (2, 9, 3, 100, 4, 5):
        x = np.arange(length, dtype=np.float32)
        assert_array_equal(function(x), x / length if length > 4 else x * length**0.5, strict=True)
    assert counted["traces"] == 2


def test_an_index_may_be_a_run_time_number():
    @il.jit
    def store(cache, position, row):
        cache[position] = row
        return cache[: position + 1].sum(0)

    cache, counted = np.zeros((6, 10), np.int64), Counted()
    for position in range(5):
        assert store(cache, position, np.full(10, position)).tolist() == [sum(range(position + 1))] * 10
    assert counted["traces"] <= 2
    with pytest.raises(il.BoundsError, match="index 6 is out of range for an axis of size 6"):
        store(cache, 6, np.ones(10, np.int64))
    assert cache[5].sum() == 0


def test_functions_and_programs_fuse_when_called_inside():
    inner = il.jit(lambda x, k: x * k)
    program = il.jit(lambda x: x + 1).compile(il.TensorDesc(("n",), "float32"))
    outer = il.jit(lambda x: il.relu(program(inner(x, 2.0)))).compile(il.TensorDesc(("n",), "float32"))
    assert outer.kernel_count == 1
    assert outer(np.array([-3, 4], np.float32)).tolist() == [0, 9]


def test_results_are_one_array_a_tuple_or_none():
    x = np.arange(3)
    assert isinstance(il.jit(lambda x: x.sum())(x), np.ndarray)
    assert il.jit(lambda x: None)(x) is None
    (only,) = il.jit(lambda x: (x,))(x)
    assert_array_equal(only, x)
    assert not np.shares_memory(only, x)


def test_a_mutated_argument_that_is_returned_is_the_callers_own():
    @il.jit
    def bump(x):
        x += 1
        return x

    x = np.zeros(3)
    assert bump(x) is x
    assert_array_equal(x, 1)
    x.flags.writeable = False
    with pytest.raises(il.AliasingError, match="read-only"):
        bump(x)
    with pytest.raises(il.AliasingError, match="converted"):
        bump(np.zeros(3, np.dtype("float32").newbyteorder()))


def test_single_elements_are_values_and_reshapes_copy_where_numpy_copies():
    def function(x):
        x[0, 0], x[1, 1] = x[1, 1], x[0, 0]
        copied, shared = x.T.reshape(-1), x.reshape(-1)
        copied[1] = 50
        shared[2] = 60
        return copied, shared

    ours, theirs = np.arange(30).reshape(5, 6), np.arange(30).reshape(5, 6)
    assert_array_equal(il.jit(function)(ours), function(theirs))
    assert_array_equal(ours, theirs)


def test_one_array_passed_twice_sees_its_own_writes():
    @il.jit
    def function(a, b):
        a += 1
        return b * 2

    x = np.arange(4)
    assert function(x, x).tolist() == [2, 4, 6, 8]
    assert function(x.copy(), x).tolist() == [2, 4, 6, 8]
    with pytest.raises(il.AliasingError, match="b is read after a"):
        function(x[1:], x[:-1])
    assert x.tolist() == [1, 2, 3, 4]


class OnlyDLPack:
    def __init__(self, values):
        self.__dlpack__, self.__dlpack_device__ = values.__dlpack__, values.__dlpack_device__


class OnlyArray:
    def __init__(self, values):
        self.values = values

    def __array__(self, dtype=None, copy=None):
        return self.values


@pytest.mark.parametrize("wrap", [memoryview, OnlyDLPack, OnlyArray])
def test_foreign_arrays_are_used_where_they_lie(wrap):
    x = np.arange(6, dtype=np.float32)
    out = wrap(x)
    assert il.jit(lambda x: x * 2)(wrap(x), out=out) is out
    assert x.tolist() == [0, 2, 4, 6, 8, 10]


def test_bfloat16_crosses_dlpack_without_a_copy():
    buffer = il.TensorBuffer.create_fixed_size((3,), "bfloat16")
    il.add(OnlyDLPack(buffer), 1.5, out=OnlyDLPack(buffer))
    assert buffer.get_float_array().tolist() == [1.5] * 3


def test_inputs_without_a_view_are_converted_and_such_outputs_refused():
    double = il.jit(lambda x: x * 2)
    swapped = np.arange(3, dtype=np.dtype("float32").newbyteorder())
    assert il.jit(lambda x: np.add(x, x))([[1, 2], [3, 4]]).tolist() == [[2, 4], [6, 8]]
    assert double(array.array("h", [1, 2])).dtype == np.int16
    assert double(b"\x01\x02").tolist() == [2, 4]
    assert double(swapped).tolist() == [0, 2, 4]
    assert double(np.float32(2)).dtype == np.float32
    for out in (swapped, [0.0, 0.0, 0.0], OnlyCopies()):
        with pytest.raises(il.ArgumentError, match="where it lies"):
            double(np.ones(3, np.float32), out=out)


class OnlyCopies:
    def __array__(self, dtype=None, copy=None):
        return np.zeros(6, np.float32)[:3]


@pytest.mark.parametrize(
    ("value", "error"),
    [
        (np.ones(2, "m8[s]"), il.DTypeError),
        (np.array(["a"]), il.DTypeError),
        ([[1], [2, 3]], il.ShapeError),
        ([object()], il.DTypeError),
        (np.ma.array([1, 2], mask=[0, 1]), il.ArgumentError),
        ("text", il.DTypeError),
    ],
)
def test_what_is_no_array_is_refused(value, error):
    with pytest.raises(error):
        il.jit(lambda x: il.negative(x))(value)


def test_errors_name_the_operator_the_values_and_the_line():
    def network(x, weights):
        return x @ weights

    line = network.__code__.co_firstlineno + 1
    message = rf"^matmul at test_jit.py:{line}: inner sizes of \(8, 64\) and \(32, 10\) differ$"
    with pytest.raises(il.ShapeError, match=message):
        il.jit(network)(np.ones((8, 64)), np.ones((32, 10)))


def test_numpy_functions_that_we_lack_raise():
    for function in (np.packbits, np.subtract.accumulate, np.linalg.eig, np.emath.sqrt):
        with pytest.raises(il.UnsupportedError, match="no such operator"):
            il.jit(lambda x, function=function: function(x))(np.ones(3))
    with pytest.raises(il.ArgumentError, match="where"):
        il.jit(lambda x: x if x[0] > 0 else -x)(np.ones(3))


def test_a_traced_value_that_escapes_is_refused():
    kept = []
    il.jit(lambda x: kept.append(x))(np.ones(2))
    with pytest.raises(il.ArgumentError, match="traced"):
        kept[0] + 1
    with pytest.raises(il.ArgumentError, match="another call"):
        il.jit(lambda y: y + kept[0])(np.ones(2))


def test_an_index_out_of_range_names_the_line_of_each_direct_call():
    x = np.arange(5.0)
    with pytest.raises(il.BoundsError, match="index 5 is out of range for an axis of size 5") as first:
        il.take(x, np.array([0, 5]))
    with pytest.raises(il.BoundsError, match="index -6") as second:
        il.take(x, np.array([0, -6]))
    assert [f"take at test_jit.py:{each.tb.tb_lineno}:" in str(each.value) for each in (first, second)] == [
        True
    ] * 2


def test_a_very_long_function_compiles_in_pieces():
    def function(x):
        for step in range(1500):
            x = np.pad(x, (1, 0))[:-1] + x if step % 500 == 0 else x * 3 + step
        return x

    x = np.arange(20, dtype=np.int32)
    with pytest.warns(RuntimeWarning, match=r"test_jit\.py:\d+ unrolls.*il\.range") as warned:
        assert_array_equal(il.jit(function)(x), function(x))
    assert len(warned) == 1


def test_offsets_are_64_bit():
    # Untouched pages of a large zeroed block cost nothing.
    wide = np.zeros((5, 1 << 30), np.uint8)
    wide[:, -3:] = np.arange(15).reshape(5, 3)
    assert_array_equal(il.jit(lambda x: x[:, -3:] + 1)(wide), np.arange(1, 16).reshape(5, 3))
    assert il.take(wide, [5 * (1 << 30) - 1]).tolist() == [14]


def test_a_stretched_size_leaves_no_mark_on_later_bits():
    """A sum of one element is a copy, which keeps the sign of a zero, if the size is known to be 1."""
    x, results = np.float32([-0.0]), set()
    for first in (1, 5):
        function = il.jit(lambda x, y: (x + y, x.sum()))
        function(x, np.ones(first, "f4"))
        results.add(function(x, np.ones(1, "f4"))[1].tobytes())
    assert len(results) == 1


def test_numpy_takes_a_passed_number_without_a_new_trace():
    def function(x, dt, k):
        return x * np.float32(dt), x * np.float64(dt), np.int8(dt * 10), np.take(np.arange(5), k)

    jitted, x, before = il.jit(function), np.ones(2, np.float32), il.stats()["traces"]
    for numbers in ((0.1, 1), (-2.77, -2)):
        for actual, expected in zip(jitted(x, *numbers), function(x, *numbers), strict=True):
            assert_array_equal(actual, expected, strict=True)
    assert il.stats()["traces"] == before + 1
