"""Control flow, state and recurrent layers, against LiteRT."""

import numpy as np
import pytest

import inloco as il
from tests.helpers.tflite_models import accumulate, assert_matches, handle, initialise, new_graph

random = np.random.default_rng(0)


def weights(*shape):
    return (random.standard_normal(shape) / 2).astype(np.float32)


def calls(*shape):
    return [[weights(*shape)] for _ in range(3)]


def test_a_variable_that_decides_a_size_cannot_be_built_ahead(tmp_path):
    graph = new_graph()
    initialise(graph, np.int32([2]))
    times = graph.add("READ_VARIABLE", [handle(graph)], graph.tensor("int32", (1,)))
    program = il.load(graph.gives(graph.add("TILE", [graph.input(shape=(2,)), times])).serialised())
    for build in (program.prepare, lambda: il.export(program, tmp_path)):
        with pytest.raises(il.UnsupportedError, match="a variable whose values decide"):
            build()
    assert program(np.float32([1, 2])).tolist() == [1, 2, 1, 2]


def test_resource_variable_keeps_its_value_between_calls():
    graph = new_graph()
    initialise(graph, np.float32([1, 2, 3]))
    graph.gives(accumulate(graph, handle(graph), graph.input(shape=(3,))))
    program = assert_matches(graph, *calls(3))

    assert isinstance(program.variables["total"], il.Variable)
    program.variables["total"].assign(5)
    x, y = np.ones(3, np.float32), np.empty(3, np.float32)
    binding = program.bind(x, out=y)
    binding.dispatch()
    binding.dispatch()
    assert y.tolist() == [6, 6, 6]
    assert il.jit(lambda x: program(x) * 2)(x).tolist() == [14, 14, 14]
    assert program.variables["total"].read().tolist() == [8, 8, 8]


def test_an_output_that_data_makes_too_small_leaves_variables_as_they_were():
    graph = new_graph()
    initialise(graph, np.float32([1, 2, 3]))
    graph.gives(graph.add("WHERE", [accumulate(graph, handle(graph), graph.input(shape=(3,)))], "int64"))
    program = assert_matches(graph, [np.float32([-1, 0, 0])], [np.float32([0, 0, 0])])
    with pytest.raises(il.ShapeError, match="output 0 has shape"):
        program(np.ones(3, np.float32), out=np.empty((1, 1), np.int64))
    assert program.variables["total"].read().tolist() == [0, 2, 3]


def test_variable_without_a_first_value_is_refused():
    graph = new_graph()
    graph.gives(accumulate(graph, handle(graph), graph.input(shape=(3,))))
    with pytest.raises(il.UnsupportedError, match="variable 'total' is read before"):
        il.load(graph.serialised())


def test_branch_on_data_writes_a_variable_on_one_side():
    graph = new_graph()
    initialise(graph, np.float32([1, 2, 3]))
    taken, other = graph.another(), graph.another()
    taken.gives(accumulate(taken, handle(taken), taken.input(shape=(3,))))
    other.gives(other.add("NEG", [other.input(shape=(3,))]))
    x = graph.input(shape=(3,))
    total = graph.add("SUM", [x, np.int32([0])], "float32", "Reducer")
    condition = graph.add("GREATER", [total, np.array(0, np.float32)], "bool")
    y = graph.add(
        "IF", [condition, x], "float32", "If", thenSubgraphIndex=taken.number, elseSubgraphIndex=other.number
    )
    graph.gives(y, graph.add("READ_VARIABLE", [handle(graph)], graph.tensor(shape=(3,))))
    program = assert_matches(graph, *([np.float32([each, 1, 0])] for each in (2, -4, 3, 1, -2)))

    assert "segments" not in program.explain()
    total, x = program.variables["total"].assign(0), np.ones(3, np.float32)
    with pytest.raises(il.ShapeError):
        program(x, out=(np.empty(3, np.float32), np.empty(4, np.float32)))
    assert total.read().tolist() == [0, 0, 0]
    program(x, out=[il.TensorBuffer.create_dynamic("float32") for _ in range(2)])
    assert total.read().tolist() == [1, 1, 1]


@pytest.mark.parametrize("has_state", [False, True])
def test_while_runs_until_its_condition_fails(has_state):
    graph = new_graph()
    if has_state:
        initialise(graph, np.float32([1, 2, 3]))

    def inputs(of):
        return of.input("int32"), of.input(shape=(1, 3)), of.input(shape=(3, 3))

    test, body = graph.another(), graph.another()
    test.gives(test.add("GREATER", [inputs(test)[0], np.array(0, np.int32)], "bool"))
    left, x, w = inputs(body)
    y = body.add(
        "TANH",
        [body.add("FULLY_CONNECTED", [x, w, None], "float32", "FullyConnected")],
        body.tensor(shape=(1, 3)),
    )
    if has_state:
        accumulate(body, handle(body), body.add("RESHAPE", [y, np.int32([3])]))
    body.gives(body.add("SUB", [left, np.array(1, np.int32)], "int32", "Sub"), y, w)
    operands = [graph.input("int32"), graph.input(shape=(1, 3)), weights(3, 3)]
    results = [graph.tensor("int32"), graph.tensor(shape=(1, 3)), graph.tensor(shape=(3, 3))]
    graph.add(
        "WHILE", operands, results, "While", condSubgraphIndex=test.number, bodySubgraphIndex=body.number
    )
    graph.gives(*results[:2])
    if has_state:
        graph.gives(results[1], graph.add("READ_VARIABLE", [handle(graph)], graph.tensor(shape=(3,))))
    program = assert_matches(graph, *([np.array(count, np.int32), weights(1, 3)] for count in (3, 0, 1, 20)))
    assert "loop that data ends" in program.explain() and "segments" not in program.explain()


def composite(graph, number, x):
    return graph.add(
        "STABLEHLO_COMPOSITE",
        [x],
        "float32",
        "StableHLOComposite",
        name="a.b",
        decompositionSubgraphIndex=number,
    )


def test_composite_runs_as_its_decomposition():
    graph = new_graph()
    inner = graph.another()
    inner.gives(inner.add("SIN", [inner.input(shape=(3,))]))
    graph.gives(composite(graph, 1, composite(graph, 1, graph.input(shape=(3,)))))
    x = weights(3)
    np.testing.assert_allclose(il.load(graph.serialised())(x), np.sin(np.sin(x)), rtol=1e-6)


def test_subgraph_that_calls_itself_is_refused():
    graph = new_graph()
    graph.gives(composite(graph, 0, graph.input(shape=(3,))))
    with pytest.raises(il.UnsupportedError, match="calls itself"):
        il.load(graph.serialised())


def state(graph, *shape):
    return graph.tensor(shape=shape, isVariable=True)


def lstm_weights(is_full, is_coupled=False):
    """For 3 features and 5 cells; a full layer has peepholes, and projects to 4 outputs."""
    found = [weights(5, 3) for _ in range(4)] + [weights(5, 4 if is_full else 5) for _ in range(4)]
    found += [weights(5) if is_full else None for _ in range(3)] + [weights(5) for _ in range(4)]
    found += [weights(4, 5), weights(4)] if is_full else [None, None]
    return [None if is_coupled and at in (0, 4, 8, 11) else each for at, each in enumerate(found)]


@pytest.mark.parametrize(
    ("kind", "shape", "is_full", "is_coupled", "fields"),
    [
        ("UnidirectionalSequenceLSTM", (2, 6, 3), False, False, {}),
        (
            "UnidirectionalSequenceLSTM",
            (6, 2, 3),
            True,
            False,
            {"timeMajor": True, "cellClip": 0.4, "projClip": 0.3},
        ),
        ("LSTM", (2, 3), True, True, {}),
    ],
)
def test_lstm(kind, shape, is_full, is_coupled, fields):
    graph = new_graph()
    operands = [graph.input(shape=shape), *lstm_weights(is_full, is_coupled)]
    operands += [state(graph, 2, 4 if is_full else 5), state(graph, 2, 5)]
    operands += [weights(5) if is_full and (at or not is_coupled) else None for at in range(4)]
    name = "LSTM" if kind == "LSTM" else "UNIDIRECTIONAL_SEQUENCE_LSTM"
    graph.gives(graph.add(name, operands, "float32", kind, fusedActivationFunction=4, **fields))
    assert len(assert_matches(graph, *calls(*shape)).variables) == 2


def test_bidirectional_lstm():
    graph = new_graph()
    operands = [graph.input(shape=(6, 2, 3)), *lstm_weights(False), *lstm_weights(False)]
    operands += [*(state(graph, 2, 5) for _ in range(4)), *[None] * 9]
    fields = {"fusedActivationFunction": 4, "mergeOutputs": True}
    graph.gives(
        graph.add("BIDIRECTIONAL_SEQUENCE_LSTM", operands, "float32", "BidirectionalSequenceLSTM", **fields)
    )
    assert_matches(graph, *calls(6, 2, 3))


@pytest.mark.parametrize(
    ("name", "kind", "shape", "ways"),
    [
        ("RNN", "RNN", (2, 3), 1),
        ("UNIDIRECTIONAL_SEQUENCE_RNN", "SequenceRNN", (2, 6, 3), 1),
        ("BIDIRECTIONAL_SEQUENCE_RNN", "BidirectionalSequenceRNN", (2, 6, 3), 2),
    ],
)
def test_rnn(name, kind, shape, ways):
    graph = new_graph()
    operands = [graph.input(shape=shape)]
    for _ in range(ways):
        operands += [weights(5, 3), weights(5, 5), weights(5), state(graph, 2, 5)]
    operands += [None] * 3 * (ways - 1)
    graph.gives(*graph.add(name, operands, ["float32"] * ways, kind, fusedActivationFunction=1))
    assert_matches(graph, *calls(*shape))


def test_svdf():
    graph = new_graph()
    operands = [graph.input(shape=(2, 3)), weights(6, 3), weights(6, 4), weights(3), state(graph, 2, 24)]
    graph.gives(graph.add("SVDF", operands, "float32", "SVDF", rank=2, fusedActivationFunction=1))
    assert_matches(graph, *calls(2, 3), *calls(2, 3))


@pytest.mark.parametrize(("shape", "lengths"), [((3, 1, 100), (1, 128)), ((2, 5, 7), (4, 8))])
def test_spectrum(shape, lengths):
    graph = new_graph()
    spectrum = graph.add("RFFT2D", [graph.input(shape=shape), np.int32(lengths)], "complex64")
    flat = graph.add("RESHAPE", [spectrum, np.int32([shape[0], -1])], "complex64")
    graph.gives(*(graph.add(name, [flat]) for name in ("COMPLEX_ABS", "REAL", "IMAG")))
    assert_matches(graph, [weights(*shape)])
