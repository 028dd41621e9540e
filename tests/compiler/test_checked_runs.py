"""Checked runs name the operator that made a NaN or Inf, and change nothing else."""

import pickle
from random import Random
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from onnx import TensorProto, helper, numpy_helper

import inloco as il
from inloco._base.target import current_target, runnable_targets
from inloco._graph.interpreter import interpret
from inloco._schedule import replay, reporting
from tests.helpers.buffers import scattered
from tests.helpers.environment import seeds
from tests.helpers.kernels import kernel_texts

SEEDS = seeds(90)


def failure(function, *arguments, mode=True, unchecked=(), **keywords):
    with pytest.raises(il.NumericsError) as caught:
        il.jit(function, check_numerics=mode, unchecked=unchecked)(*arguments, **keywords)
    return caught.value


def blame(error):
    return error.operator, error.index, error.kind


@pytest.fixture(params=[0, 200_001], ids=["short", "threaded"])
def lengthened(request, target):
    """Puts harmless ones in front of some values; gives the array and where the values start."""
    return lambda *values: (np.float32([1] * request.param + list(values)), request.param)


def test_the_maker_is_blamed_and_not_a_carrier(lengthened):
    def function(x):
        y = il.log(x)
        return y + 1

    x, start = lengthened(1, -1, -2)
    error, line = failure(function, x), function.__code__.co_firstlineno + 1
    assert (*blame(error), error.operands) == ("log", (start + 1,), "nan", (-1.0,))
    assert error.origin == f"test_checked_runs.py:{line}"
    assert str(error) == f"log at {error.origin} made NaN at index ({start + 1},) from -1.0"
    assert vars(pickle.loads(pickle.dumps(error))) == vars(error)
    x[-1] = np.nan
    error = failure(function, x)
    assert (*blame(error), error.origin) == ("input", (start + 2,), "nan", "x")


def test_an_inf_that_is_hidden_later_counts_only_when_inf_is_checked(lengthened):
    def function(x):
        return 1 / (1 + il.exp(x))

    x, start = lengthened(0, 100)
    assert blame(failure(function, x)) == ("exp", (start + 1,), "inf")
    assert il.jit(function, check_numerics="nan")(x)[start:].tolist() == [0.5, 0]


def test_a_discarded_nan_can_be_let_pass(lengthened):
    def function(x):
        return il.where(x > 0, il.log(x), 0)

    def with_block(x):
        with il.unchecked():
            logarithm = il.log(x)
        return il.where(x > 0, logarithm * 2, 0)

    x, start = lengthened(1, -1, 0)
    assert blame(failure(function, x)) == ("log", (start + 1,), "nan")
    assert not il.jit(function, check_numerics=True, unchecked=["log"])(x).any()
    assert not il.jit(with_block, check_numerics=True)(x).any()


def test_overflow_in_a_float16_norm_names_the_sum(target):
    error = failure(lambda x: x / il.sqrt(il.sum(x * x)), np.float16([200, 200]))
    assert blame(error) == ("sum", (), "inf")


def test_an_inf_constant_is_a_mask_but_what_it_leads_to_is_checked(target):
    mask = np.triu(np.full((40, 40), -np.inf, np.float32), 1)
    weights = np.ones((40, 40), np.float32)

    def attend(x):
        return il.softmax(x + mask) @ weights * x

    x = np.ones((40, 40), np.float32)
    assert_array_equal(il.jit(attend, check_numerics=True)(x), il.jit(attend)(x))
    assert il.jit(lambda x: il.sum(x + mask, 1), check_numerics=True)(x)[0] == -np.inf
    weights[:, 7], x[5:] = 3e38, 2
    assert blame(failure(attend, x)) == ("multiply", (5, 7), "inf")
    early = np.where(np.arange(40)[:, None] < 5, mask, 0)
    assert blame(failure(lambda x: il.sum((x - 1) * 1e38 + early, 1), x)) == ("sum", (5,), "inf")
    mask[3] = -np.inf
    assert blame(failure(attend, x)) == ("softmax", (3, 0), "nan")


@pytest.mark.parametrize("is_constant", [False, True])
@pytest.mark.sweep
def test_a_product_blames_its_operands_before_itself(target, is_constant):
    a, b = np.ones((50, 500), np.float32), np.ones((500, 37), np.float32)

    def run(**options):
        return (
            failure(lambda a: il.relu(a @ b), a, **options)
            if is_constant
            else failure(lambda a, b: il.relu(a @ b), a, b, **options)
        )

    a[20:, 3], b[3, 30:] = 1e30, -1e30
    assert blame(run()) == ("matmul", (20, 30), "inf")
    b[499, 36] = np.nan
    assert blame(run()) == ("constant" if is_constant else "input", (499, 36), "nan")
    a[49, 450] = np.inf
    assert blame(run()) == ("input", (49, 450), "inf")
    assert blame(run(unchecked=["a"]))[1] == (499, 36)


def test_values_from_an_exempt_input_pass_through_sums_and_products(target):
    weights, x = np.ones((20, 20), np.float32), np.ones((9, 20), np.float32)
    x[2, 3] = np.nan

    def function(x):
        return il.sum(il.layer_norm(x) + x @ weights, 1)

    assert np.isnan(il.jit(function, check_numerics=True, unchecked=["x"])(x)).nonzero()[0].tolist() == [2]
    weights[:, 5], x[6] = 1e36, 100
    assert blame(failure(function, x, unchecked=["x", "layer_norm"])) == ("matmul", (6, 5), "inf")


def test_a_constant_that_overflows_is_not_folded_out_of_sight():
    big = np.float32([1, 70000])
    error = failure(
        lambda x: x + il.cast(il.broadcast_to(x[:0].sum() + big, (2,)), "float16"), np.float16([1, 1])
    )
    assert (*blame(error), error.operands) == ("cast", (1,), "inf", (70000.0,))


def test_a_value_with_many_readers_is_blamed_once():
    def logistic(x, steps):
        for _ in range(steps):
            x = 3.5 * x * (1 - x)
        return x

    x, function = np.full(9, 0.3, np.float32), il.jit(logistic, static="steps", check_numerics=True)
    for steps in (5, 15):
        assert_array_equal(function(x, steps), logistic(x, steps))
    x[4] = 3
    with pytest.raises(il.NumericsError) as caught:
        function(x, 15)
    assert blame(caught.value) == ("multiply", (4,), "inf")


def test_a_cast_into_out_is_checked():
    error = failure(lambda x: x * 2, np.float32([1, 1e6]), out=np.zeros(2, np.float16))
    assert (*blame(error), error.operands) == ("cast", (1,), "inf", (2e6,))


def test_a_finite_number_tolerates_nothing_and_an_infinite_one_is_a_mask():
    def written(x, number):
        x[0] = number
        return x * 2

    assert blame(failure(written, np.float32([1, 1, np.inf]), 1.0)) == ("input", (2,), "inf")
    assert failure(lambda x, a: (x * a).mean(1), np.float32([[1, 1], [3e38, 3e38]]), 1.0).index == (1,)
    masked = il.jit(lambda x, fill: il.softmax(il.where(x > 0, x, fill)), check_numerics=True)
    for fill in (-3e38, -np.inf, -1e4):
        assert masked(np.float32([3e38, -1]), fill).tolist() == [1, 0]
    mask = np.float32([[0, 0], [-np.inf, -np.inf]])
    assert il.jit(lambda x: il.logsumexp(x + mask, 1), check_numerics=True)(np.ones((2, 2)))[1] == -np.inf
    assert failure(lambda x: (x + mask[::-1]).mean(1), np.float32([[1, 1], [3e38, 3e38]])).index == (1,)


@pytest.mark.parametrize("norm", [il.layer_norm, il.rms_norm])
def test_overflow_that_a_norm_mends_is_not_reported(norm):
    x = np.float32([[1, 2, 3], [1e20, -1e20, 0]])
    assert_array_equal(il.jit(lambda x: norm(x), check_numerics=True)(x), norm(x))


def test_rows_that_where_keeps_from_a_sum_are_still_checked():
    def function(x):
        return il.sum(il.where(x[:, :1] > 0, il.log(x), 0), 1)

    assert blame(failure(function, np.float32([[1], [-1]]).repeat(50, 1))) == ("log", (1, 0), "nan")


def test_a_number_or_captured_array_that_overflows_is_no_mask():
    x, big = np.float16([1e-3, 1]), np.float32([1, 7e4])
    assert failure(lambda x: x * 1e5, x).operator == "constant"
    assert failure(lambda x, scale: x * scale, x, 1e5).origin == "scale"
    assert blame(failure(lambda x: x * il.cast(big, "float16"), x)) == ("cast", (1,), "inf")
    assert failure(lambda x: x + il.log(-big), x).operator == "log"


def test_a_checked_function_stays_checked_inside_an_unchecked_one():
    inner = il.jit(lambda x: il.sqrt(x), check_numerics=True)
    assert np.isnan(il.jit(lambda x: inner(il.log(x)))(np.float32([-1]))).all()
    assert failure(lambda x: inner(il.log(x)), np.float32([0.5]), mode=False).operator == "sqrt"


def test_the_earlier_of_an_index_and_a_numerics_error_is_reported():
    table, x = np.float32([1, 2]), np.float32([1, -1])
    assert failure(lambda x, i: il.log(x) + il.take(table, i), x, np.array([0, 9])).operator == "log"
    with pytest.raises(il.BoundsError):
        il.jit(lambda x, i: il.take(table, i) + il.log(x), check_numerics=True)(x, np.array([0, 9]))


@pytest.mark.parametrize(
    "options", [{"unchecked": ["lgo"]}, {"check_numerics": "inf"}, {"check_numerics": 1}, {"check": True}]
)
def test_bad_options_are_refused(options):
    with pytest.raises(il.ArgumentError):
        il.jit(lambda x: x, **options)


def test_check_numerics_fuses_and_is_never_dropped(lengthened):
    def function(x):
        y = il.check_numerics(il.log(x), "logits")
        return y * 2

    x, start = lengthened(1, -1, 0)
    program = il.jit(function).compile(x)
    assert program.kernel_count == 1
    for run in (program, il.jit(lambda x: (function(x), x)[1]), il.jit(lambda x: function(x)[:1])):
        with pytest.raises(il.NumericsError, match=r"^logits : Tensor had Inf and NaN values") as caught:
            run(x)
        assert blame(caught.value) == ("check_numerics", (start + 1,), "nan")


def small_model(weights):
    nodes = [
        helper.make_node("MatMul", ["x", "weights"], ["hidden"], name="project"),
        helper.make_node("Div", ["x", "hidden"], ["y"]),
    ]
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", 2]) for name in "xy")
    graph = helper.make_graph(
        nodes, "small", [x], [y], [numpy_helper.from_array(np.float32(weights), "weights")]
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)])


@pytest.mark.parametrize(
    ("weights", "unchecked", "expected"),
    [
        ([[1, 3e38], [1, 3e38]], [], ("matmul", "project", (0, 1))),
        ([[1, 0], [1, 0]], [], ("divide", "y", (0, 1))),
        ([[1, 1], [np.nan, 1]], [], ("constant", "weights", (1, 0))),
        ([[0, 3e38], [0, 3e38]], ["project"], ("divide", "y", (0, 0))),
        ([[1, 3e38], [1, 3e38]], ["MatMul"], None),
        ([[1, 0], [np.nan, 0]], ["weights", "divide"], None),
    ],
)
def test_models_blame_nodes_and_weights_by_name(weights, unchecked, expected):
    model, x = (
        il.load(small_model(weights), check_numerics=True, unchecked=unchecked),
        np.ones((3, 2), np.float32),
    )
    if expected is None:
        assert_array_equal(model(x), il.load(small_model(weights))(x))
        return
    with pytest.raises(il.NumericsError) as caught:
        model(x)
    assert (caught.value.operator, caught.value.origin, caught.value.index) == expected
    with pytest.raises(il.ArgumentError, match="'nowhere'"):
        il.load(small_model(weights), check_numerics=True, unchecked=["nowhere"])


# Each step keeps the shape, uses every element, and takes tame values to tame values.
WEIGHTS = np.linspace(0.5, 1.5, 24 * 24, dtype=np.float32).reshape(24, 24)
STEPS = {
    "add": lambda a, b: il.add(a, b),
    "multiply": lambda a, b: il.multiply(a, b),
    "divide": lambda a, b: il.divide(a, b),
    "maximum": lambda a, b: il.maximum(a, b),
    "minimum": lambda a, b: il.minimum(a, b),
    "square": lambda a, b: il.square(a),
    "sqrt": lambda a, b: il.sqrt(a),
    "log1p": lambda a, b: il.log1p(a),
    "reciprocal": lambda a, b: il.reciprocal(a),
    "tanh": lambda a, b: il.tanh(a),
    "leaky_relu": lambda a, b: il.leaky_relu(a, 1000.0),
    "flip": lambda a, b: il.flip(a),
    "softmax": lambda a, b: il.softmax(a),
    "matmul": lambda a, b: il.matmul(a, WEIGHTS),
    "sum": lambda a, b: il.sum(a, -1, keepdims=True),
    "mean": lambda a, b: il.mean(a, 0, keepdims=True),
}
ELEMENT_WISE = set(STEPS) - {"softmax", "matmul", "sum", "mean", "flip"}
BINARY = {"add", "multiply", "divide", "maximum", "minimum"}


def reference_report(steps, values, mode):
    """The first bad value in program order, from the interpreter's value of every step."""
    for number, value in enumerate(values):
        wrong = np.isnan(value) if mode == "nan" else ~np.isfinite(value)
        if wrong.any():
            index = tuple(map(int, np.argwhere(wrong)[0]))
            name, *operands = ("input",) if number == 0 else steps[number - 1]
            operands = operands[: 1 + (name in BINARY)] if name in ELEMENT_WISE else []
            given = [np.broadcast_to(values[each], value.shape)[index] for each in operands]
            return (name, index, "nan" if np.isnan(value[index]) else "inf"), given
    return None, []


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.sweep(one_in=8)
def test_a_planted_fault_is_reported_as_the_interpreter_finds_it(seed, use_target):
    random, targets = Random(seed), runnable_targets()
    use_target(targets[seed % len(targets)])
    steps, is_small = [], False
    for number in range(random.randint(2, 7)):
        # After a reduction, a step with the input brings the whole shape back.
        name = random.choice(sorted(BINARY if is_small else STEPS))
        steps.append((name, number, 0 if is_small else random.randint(0, number)))
        is_small = name in ("sum", "mean")
    if is_small:
        steps.append(("add", len(steps), 0))

    def every_value(x):
        values = [x]
        for name, first, second in steps:
            values.append(STEPS[name](values[first], values[second]))
        return values

    def function(x):
        return every_value(x)[-1]

    mode, threads = random.choice([True, True, "nan"]), random.choice([1, 2, 5])
    checked = il.jit(function, check_numerics=mode, threads=threads)
    clean = np.random.default_rng(seed).uniform(1, 2, (random.choice([7, 1500]), 24)).astype(np.float32)
    graph = il.jit(every_value).compile(clean)._first.graph
    is_in_place, reports = random.random() < 0.5, 0
    for planted in (None, 3e38, 1e25, -1e37, -4, 0, np.nan, np.inf):
        values = clean.copy()
        if planted is not None:
            values[random.randrange(len(values)), random.randrange(24)] = planted
        expected, operands = reference_report(steps, interpret(graph.outputs, [values], {}), mode)
        x = scattered(values, Random(seed))
        if expected is None:
            twin = scattered(values, Random(seed))
            wanted = il.jit(function)(twin, out=twin if is_in_place else scattered(values, Random(seed)))
            assert_array_equal(checked(x, out=x if is_in_place else scattered(values, Random(seed))), wanted)
            continue
        with pytest.raises(il.NumericsError) as caught:
            checked(x, out=x if is_in_place else scattered(values, Random(seed)))
        assert blame(caught.value) == expected, (steps, planted)
        np.testing.assert_allclose(caught.value.operands[: len(operands)], operands, rtol=1e-4)
        reports += 1
    assert reports


@pytest.mark.parametrize("kind", ["float16", "float32", "float64"])
def test_a_constant_that_can_carry_the_largest_float_over_is_tested(kind):
    largest = np.finfo(kind).max
    half_step = (float(largest) - float(np.nextafter(largest, 0, dtype=kind))) / 2
    x = np.full(40, largest, kind)
    assert il.jit(lambda x: il.tanh(x + half_step / 4), check_numerics=True)(x).tolist() == [1] * 40
    with pytest.raises(il.NumericsError, match=r"add at .* made \+Inf"):
        il.jit(lambda x: il.tanh(x + half_step), check_numerics=True)(x)


@pytest.mark.parametrize(
    "function", [lambda x: il.exp(x) / 6 + 1, lambda x: 1 / il.exp(x), lambda x: x / il.exp(x)]
)
def test_a_quotient_hides_no_overflow(function):
    with pytest.raises(il.NumericsError, match=r"exp at .* index \(37,\)"):
        il.jit(function, check_numerics=True)(np.where(np.arange(50) == 37, 100, 1).astype(np.float32))


@pytest.mark.cpu_only
@pytest.mark.parametrize("length", [40, 300])
@pytest.mark.parametrize("mode", [True, "nan"])
@pytest.mark.sweep
def test_checks_add_little_code_to_a_chain(monkeypatch, length, mode):
    def chain(x):
        for number in range(length // 4):
            x = il.tanh(x * (2.0 + number) * (1 - x))
        return x

    def lines(**options):
        texts = kernel_texts(
            monkeypatch, current_target(), chain, il.TensorDesc(("n",), "float32"), **options
        )
        return sum(text.count("\n") for text in texts)

    assert lines(check_numerics=mode) < 2 * lines() + 600


# NumPy rounds these as inloco does, so it can judge a chain of any length.
EXACT = {
    "add": (il.add, np.add),
    "subtract": (il.subtract, np.subtract),
    "multiply": (il.multiply, np.multiply),
    "divide": (il.divide, np.divide),
    "maximum": (il.maximum, np.maximum),
}


@pytest.mark.parametrize("seed", SEEDS[::6])
@pytest.mark.sweep(one_in=8)
def test_a_fault_in_a_long_chain_is_reported_as_numpy_finds_it(seed, use_target):
    random, targets = Random(seed), runnable_targets()
    use_target(random.choice(targets))
    dtype, mode = random.choice([np.float16, np.float32, np.float64]), random.choice([True, "nan"])
    shape = (3, random.choice([1, 7, 45]))
    # Each step takes the last value and one of the inputs, whose second is exempt half of the time.
    steps = [(random.choice(sorted(EXACT)), random.randrange(3)) for _ in range(random.randint(20, 50))]
    is_exempt = random.random() < 0.5

    def chain(first, second, third):
        value = first
        for name, number in steps:
            value = EXACT[name][0](value, (first, second, third)[number])
        return value

    def expected(inputs):
        value = inputs[0]
        for name, number in steps:
            operands = np.broadcast_arrays(value, inputs[number])
            value = EXACT[name][1](*operands)
            is_made = np.isnan(value) & ~np.isnan(operands).any(0)
            if mode is True:
                is_made |= np.isinf(value) & np.isfinite(operands).all(0)
            if is_made.any():
                index = tuple(map(int, np.argwhere(is_made)[0]))
                return name, index, tuple(float(each[index]) for each in operands)
        return value

    checked = il.jit(chain, check_numerics=mode, unchecked=["second"] * is_exempt)
    for planted in (1, 0, np.finfo(dtype).max, -np.finfo(dtype).max, *[np.inf, np.nan] * is_exempt):
        inputs = list(np.random.default_rng(seed).uniform(0.9, 1.1, (3, *shape)).astype(dtype))
        inputs[2] = inputs[2][:, :1]
        inputs[1][random.randrange(3), random.randrange(shape[1])] = planted
        with np.errstate(all="ignore"):
            wanted = expected(inputs)
        if isinstance(wanted, np.ndarray):
            assert_array_equal(checked(*inputs), wanted)
            continue
        with pytest.raises(il.NumericsError) as caught:
            checked(*inputs)
        assert (caught.value.operator, caught.value.index, caught.value.operands) == wanted


@pytest.mark.cpu_only
@pytest.mark.parametrize("masked", [0, -np.inf], ids=["idle lanes", "a tolerated Inf"])
def test_a_sound_run_never_takes_the_slow_replay(monkeypatch, masked):
    def examine(status, site, kinds, value, worst, live, details):
        reporting.examine(status, site, kinds, value, lambda: worst() * 0, lambda wrong: wrong, details)

    def chain(x, mask):
        for number in range(12):
            x = il.log(x) + (7.25 + number)
            mask = mask * x + x
        return mask

    # This replay reports whatever it meets, so that we see when it runs.
    monkeypatch.setattr(replay, "_interpreter", replay._interpreter.__wrapped__)
    monkeypatch.setattr(replay, "reporting", SimpleNamespace(**vars(reporting) | {"examine": examine}))
    checked = il.jit(chain, check_numerics=True, unchecked=["mask"] * bool(masked))
    x, mask = np.full(35, 2, np.float32), np.float32([1] * 34 + [masked])
    assert_array_equal(checked(x, mask), il.jit(chain)(x, mask))
    x[33] = -1
    with pytest.raises(il.NumericsError, match=r"log at .* \(33,\)"):
        checked(x, mask)


@pytest.mark.parametrize("norm", [il.layer_norm, il.rms_norm])
def test_an_overflow_that_a_norm_copes_with_is_not_reported_for_an_exempt_operand(norm):
    checked = il.jit(lambda x, scale: norm(x, scale), check_numerics=True, unchecked=["x"])
    x, scale = np.float32([[1e30, -1e30, 0, 0], [3e38, -3e38, 3e38, -3e38]]), np.ones(4, np.float32)
    np.testing.assert_allclose(checked(x, scale), [[2**0.5, -(2**0.5), 0, 0], [1, -1, 1, -1]], atol=1e-6)
    assert np.isfinite(checked(abs(x), scale)).all()
    with pytest.raises(il.NumericsError, match=r"norm .* made \+Inf at index \(0, 0\)"):
        checked(x, scale * 3e38)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_bad_element_is_found_in_every_lane_among_zeros_and_huge_values(target, dtype):
    checked = il.jit(lambda x: -x, check_numerics=True)
    for filler in (0, np.finfo(dtype).max):
        x = np.full(150, filler, dtype)
        np.testing.assert_array_equal(checked(x), -x)
        for place in range(len(x)):
            x[place] = (np.inf, -np.inf, np.nan)[place % 3]
            with pytest.raises(il.NumericsError) as failure:
                checked(x)
            assert failure.value.index == (place,)
            x[place] = filler


@pytest.mark.parametrize("norm", [il.layer_norm, il.log_softmax])
def test_a_nan_from_both_infinities_of_an_exempt_operand_is_reported(norm):
    checked = il.jit(lambda x: norm(x), check_numerics=True, unchecked=["x"])
    with pytest.raises(il.NumericsError, match=r"made NaN at index \(1, 0\)"):
        checked(np.float32([[1, 2, 3], [np.inf, -np.inf, 0]]))


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_log_softmax_passes_on_the_inf_of_a_mask_and_reports_its_own(dtype):
    checked = il.jit(lambda x: il.log_softmax(x), check_numerics=True, unchecked=["x"])
    x = np.array([[0, -np.inf, -np.inf], [np.finfo(dtype).max, -np.inf, 0]], dtype)
    np.testing.assert_array_equal(checked(x), x - x[:, :1])
    x[1, 2] = np.finfo(dtype).min
    with pytest.raises(il.NumericsError, match=r"log_softmax .* made -Inf at index \(1, 2\)"):
        checked(x)
