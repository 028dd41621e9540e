"""Random graphs, shapes, strides and overlaps, against NumPy and the reference interpreter."""

from random import Random

import numpy as np
import pytest

import inloco as il
from inloco._base.target import runnable_targets
from inloco._graph.interpreter import interpret
from tests.helpers.buffers import scattered, spoilt_arenas
from tests.helpers.environment import seeds
from tests.helpers.random_programs import namespace_of, random_inputs, random_program, set_surroundings

SEEDS = seeds(60)


@pytest.fixture(params=SEEDS)
def random(request, use_target):
    targets = runnable_targets()
    use_target(targets[request.param % len(targets)])
    return Random(f"{request.function.__name__} {request.param}")


def assert_same(actual, expected, source):
    for one, other in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(one, other, err_msg=source, strict=True)


def on_numpy(function, inputs):
    """The results and what became of the inputs, or None if NumPy refuses these shapes."""
    copies = [each.copy() for each in inputs]
    try:
        with np.errstate(all="ignore"):
            return [np.array(each) for each in function(*copies)], copies
    except (ValueError, IndexError, OverflowError):
        return None


@pytest.mark.parametrize("writes", [False, True])
@pytest.mark.sweep(one_in=8)
def test_functions_mean_what_they_mean_on_numpy(random, writes):
    function, source, pattern, kind, inputs = random_program(random, writes)
    print(source)
    compiled = il.jit(function)
    for turn in range(3):
        expected = on_numpy(function, inputs)
        placed = [scattered(each, random if turn == 2 else Random(1)) for each in inputs]
        print([(each.shape, each.strides) for each in placed], kind)
        if expected is None:
            with pytest.raises(il.InlocoError):
                compiled(*placed)
            assert_same(placed, inputs, source)
        else:
            assert_same(compiled(*placed), expected[0], source)
            assert_same(placed, expected[1], source)
        inputs = [each[tuple(slice(20) for _ in each.shape)] for each in random_inputs(random, pattern, kind)]


@pytest.mark.usefixtures(spoilt_arenas.__name__)
@pytest.mark.parametrize("random", SEEDS[::4], indirect=True)
@pytest.mark.sweep(one_in=8)
def test_masks_mean_what_they_mean_on_numpy(random):
    function, source, _, kind, inputs = random_program(random, writes=True, has_masks=True)
    print(source, kind, [each.shape for each in inputs])
    compiled, layout = il.jit(function), random.getrandbits(32)
    # Constant inputs make each mask select everything or nothing.
    for given in (inputs, *([np.full_like(each, value) for each in inputs] for value in (1, 96))):
        expected, placed = on_numpy(function, given), [scattered(each, Random(layout)) for each in given]
        try:
            results = compiled(*placed)
        except il.InlocoError as error:
            if isinstance(error, il.UnsupportedError) and "depends on data" in str(error):
                pytest.skip("an operator cannot serve a size from data")
            if expected is not None:
                raise
        else:
            assert expected is not None, source
            assert_same([*results, *placed], [*expected[0], *expected[1]], source)


@pytest.mark.sweep(one_in=8)
def test_everyday_programs_do_what_plain_python_does(random):
    is_fresh = random.random() < 0.4
    _, source, pattern, kind, inputs = random_program(
        random, writes=True, is_everyday=True, is_fresh=is_fresh, uses_library=random.random() < 0.5
    )
    print(source, kind)
    plain, ours = (namespace_of(kind, source) for _ in range(2))
    compiled = il.jit(ours["program"])
    for turn in range(3):
        if turn < 2:
            layout = random.getrandbits(32)
            theirs, mine = (
                [scattered(each, Random(layout + at)) for at, each in enumerate(inputs)] for _ in range(2)
            )
        else:
            # The same arrays, changed in place.
            for array, values in zip(theirs + mine, inputs * 2, strict=True):
                array[...] = values[::-1]
        state = random.getrandbits(32)
        numbers = set_surroundings(Random(state), plain, *theirs[2:])
        set_surroundings(Random(state), ours, *mine[2:])
        print([(each.shape, each.strides) for each in mine], numbers)
        try:
            with np.errstate(all="ignore"):
                expected = plain["program"](*theirs[:2], *numbers)
        except (ValueError, IndexError, OverflowError, TypeError):
            with pytest.raises((il.InlocoError, ValueError, IndexError, OverflowError, TypeError)):
                compiled(*mine[:2], *numbers)
        else:
            try:
                assert_same(compiled(*mine[:2], *numbers), map(np.asarray, expected), source)
            except il.AliasingError as error:
                if "not certain here" not in str(error):
                    raise
                pytest.skip("NumPy's choice between a view and a copy cannot be foretold")
            assert_same(mine, theirs, source)
        if turn == 0 and random.random() < 0.5:
            inputs = [
                each[tuple(slice(20) for _ in each.shape)] for each in random_inputs(random, pattern, kind)
            ]


@pytest.mark.sweep
def test_the_interpreter_agrees_with_numpy(random):
    function, source, _, _, inputs = random_program(random, writes=True)
    compiled = il.jit(function)
    traced = compiled.compile(*inputs)._first
    arrays = [*inputs, *traced.scalar_arrays(inputs, {})]
    outputs = interpret(traced.graph.outputs, arrays, {})
    versions = dict(enumerate(inputs)) | dict(zip(traced.mutated[::-1], outputs[::-1], strict=False))
    results, finals = on_numpy(function, inputs)
    assert_same([outputs[each] if each >= 0 else versions[~each] for each in traced.results], results, source)
    assert_same(versions.values(), finals, source)


@pytest.mark.sweep
def test_out_gives_the_answer_of_separate_buffers_whatever_overlaps(random):
    for _ in range(200):
        function, source, _, _, inputs = random_program(random)
        expected, _ = on_numpy(function, inputs)
        if any(result.shape == each.shape for result in expected for each in inputs):
            break
    # One spare element along the first axis lets an output lie shifted against its input.
    blocks = [scattered(np.concatenate([each, each[:1]]), random) for each in inputs]
    placed, outs = [block[:-1] for block in blocks], []
    for result in expected:
        fitting = [block for block in blocks if block[:-1].shape == result.shape]
        if fitting:
            block = random.choice(fitting)
            blocks = [each for each in blocks if each is not block]
            outs.append(random.choice([block[:-1], block[:-1], block[:-1], block[1:], block[:-1][::-1]]))
        else:
            outs.append(scattered(np.zeros_like(result), random))
    il.jit(function)(*placed, out=tuple(outs))
    assert_same(outs, expected, source)


_UNARY = [
    "exp",
    "tanh",
    "sin",
    "sigmoid",
    "erf",
    "sqrt",
    "log1p",
    "negative",
    "absolute",
    "floor",
    "softplus",
    "gelu",
    "square",
    "relu",
]
_BINARY = ["add", "subtract", "multiply", "divide", "maximum", "minimum", "add", "multiply"]


@pytest.mark.sweep(one_in=8)
def test_fusion_never_changes_a_bit(random):
    kinds = ["float32", "float32", "float64", "float16", "bfloat16"]
    steps = []
    for number in range(2, 9):
        name = random.choice(_UNARY + _BINARY * 2 + ["cast"] * 3)
        operands = [number - 1, random.randrange(number)][: 1 + (name in _BINARY)]
        steps.append((getattr(il, name), operands, [random.choice(kinds)] * (name == "cast")))

    def chain(*values):
        values = list(values)
        for operator, operands, more in steps:
            values.append(operator(*(values[each] for each in operands), *more))
        return values[-1]

    generator, kind = np.random.default_rng(random.getrandbits(32)), random.choice(kinds)
    inputs = [scattered(il.cast(generator.standard_normal(1237) * 3, kind), Random(1)) for _ in range(2)]
    fused, stepwise = (il.cast(each, "float64") for each in (il.jit(chain)(*inputs), chain(*inputs)))
    np.testing.assert_array_equal(fused, stepwise)
    np.testing.assert_array_equal(np.signbit(fused) & (fused == 0), np.signbit(stepwise) & (stepwise == 0))
