"""Graphs of DirectML descriptions, against NumPy and against their operators run through flat buffers."""

import gc
import math
import weakref

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided, sliding_window_view

import inloco as il
from inloco import TensorDesc
from inloco.directml import compile_graph
from tests.helpers.environment import seeds

SEEDS = seeds(24)
MATRIX = TensorDesc((4, 6), "float32")
X = np.arange(24, dtype="float32").reshape(4, 6) - 7


def unary(name, tensor, output=None, **fields):
    return name, {"InputTensor": tensor, "OutputTensor": output or tensor, **fields}


def binary(name, a, b, output, **fields):
    return name, {"ATensor": a, "BTensor": b, "OutputTensor": output, **fields}


def packed(tensor):
    return TensorDesc(tensor.shape, tensor.dtype)


def chain(*nodes, **options):
    return compile_graph(
        Nodes=nodes,
        InputEdges=[(0, 0, 0)],
        IntermediateEdges=[(number, 0, number + 1, 0) for number in range(len(nodes) - 1)],
        OutputEdges=[(len(nodes) - 1, 0, 0)],
        **options,
    )


def edge(writer, reader):
    """Copies its input to `writer`, and gives what `reader` finds there."""
    return chain(
        unary("ELEMENT_WISE_IDENTITY", packed(writer), writer),
        unary("ELEMENT_WISE_IDENTITY", reader, packed(reader)),
    )


def strides_of(tensor):
    return tensor.strides or [math.prod(tensor.shape[axis + 1 :]) for axis in range(len(tensor.shape))]


def length_of(tensor):
    return 1 + int(np.dot(np.subtract(tensor.shape, 1), strides_of(tensor)))


def in_memory(memory, tensor):
    """The tensor that a description finds in a buffer of bytes."""
    flat = memory[: length_of(tensor) * tensor.dtype.itemsize].view(tensor.dtype)
    assert flat.size == length_of(tensor)
    return as_strided(flat, tensor.shape, np.multiply(strides_of(tensor), flat.itemsize))


def random_bits(random, tensor):
    count = math.prod(tensor.shape) * tensor.dtype.itemsize
    return random.integers(0, 256, count, "uint8").view(tensor.dtype).reshape(tensor.shape)


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.tobytes() == expected.tobytes()


EDGES = {
    "reshape": (MATRIX, TensorDesc((2, 3, 1, 4), "float32")),
    "transposed reader": (MATRIX, TensorDesc((6, 4), "float32", (1, 6))),
    "transposed writer": (TensorDesc((4, 6), "float32", (1, 4)), TensorDesc((3, 8), "float32")),
    "broadcast": (MATRIX, TensorDesc((4, 5, 6), "float32", (6, 0, 1))),
    "every other column": (MATRIX, TensorDesc((4, 3), "float32", (6, 2))),
    "diagonal": (MATRIX, TensorDesc((4,), "float32", (7,))),
    "sliding windows": (MATRIX, TensorDesc((22, 3), "float32", (1, 1))),
    "one element": (TensorDesc((1, 1), "float32"), TensorDesc((3, 5), "float32", (0, 0))),
    "rows with gaps": (TensorDesc((4, 6), "float32", (8, 1)), TensorDesc((6, 4), "float32", (1, 8))),
    "gaps that are read": (TensorDesc((4, 3), "float32", (8, 2)), TensorDesc((32,), "float32")),
    "another type": (MATRIX, TensorDesc((6, 4), "int32")),
    "narrower": (MATRIX, TensorDesc((4, 24), "uint8")),
    "low halves": (TensorDesc((5, 7), "int64"), TensorDesc((5, 7), "int32", (14, 2))),
    "wider": (TensorDesc((6, 8), "float16", (1, 6)), TensorDesc((3, 4), "float64")),
    "rounded up to four bytes": (TensorDesc((7,), "uint8"), TensorDesc((2,), "uint32")),
    "one more half": (TensorDesc((3,), "float16"), TensorDesc((4,), "float16")),
    "interleaved axes": (TensorDesc((3, 2), "int32", (2, 3)), TensorDesc((8,), "int32")),
}


@pytest.mark.parametrize("name", EDGES)
def test_an_edge_reinterprets_bytes_in_one_kernel(name):
    writer, reader = EDGES[name]
    x, memory = random_bits(np.random.default_rng(0), writer), np.zeros(512, "uint8")
    in_memory(memory, writer)[...] = x
    program = edge(writer, reader)
    assert_same_bits(program(x), in_memory(memory, reader))
    assert program.kernel_count == 1 or name == "interleaved axes"


def random_shape(random, count):
    sizes = [1] * random.integers(1, 5)
    for prime in (2, 3, 5, 7):
        while count % prime == 0:
            sizes[random.integers(len(sizes))] *= prime
            count //= prime
    sizes[-1] *= count
    return tuple(sizes)


def random_writer(random, shape, dtype):
    if random.random() < 0.3:
        return TensorDesc(shape, dtype)
    strides, reach = [0] * len(shape), 1
    for axis in random.permutation(len(shape)):
        strides[axis] = reach + (random.random() < 0.2)
        reach = strides[axis] * shape[axis]
    return TensorDesc(shape, dtype, strides)


def random_strides(random, shape, length):
    """Any that stay inside `length` elements."""
    strides, room = [0] * len(shape), length - 1
    for axis in random.permutation(len(shape)):
        strides[axis] = random.integers(room // max(shape[axis] - 1, 1) + 1)
        room -= strides[axis] * (shape[axis] - 1)
    return strides


def random_reader(random, writer):
    byte_count = length_of(writer) * writer.dtype.itemsize
    types = [
        each for each in ("uint8", "uint16", "uint32", "uint64") if byte_count % np.dtype(each).itemsize == 0
    ]
    dtype = writer.dtype if random.random() < 0.6 else np.dtype(random.choice(types))
    length, kind = byte_count // dtype.itemsize, random.integers(4)
    shape = random_shape(random, length if kind < 2 and length <= 400 else random.choice([12, 30, 48]))
    if math.prod(shape) != length:
        return TensorDesc(shape, dtype, random_strides(random, shape, length))
    order = random.permutation(len(shape))
    strides = np.take(strides_of(TensorDesc(shape, dtype)), order)
    return TensorDesc(np.take(shape, order), dtype, strides) if kind else TensorDesc(shape, dtype)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.sweep
def test_a_random_graph_gives_what_buffers_between_its_nodes_would(seed):
    random = np.random.default_rng(seed)
    first = TensorDesc(random_shape(random, 48), random.choice(["uint8", "uint16", "uint32"]))
    x, weights = random_bits(random, first), random_bits(random, TensorDesc((24,), "uint32"))
    # Each source's description, bytes and node; the graph input has no node.
    sources = [
        (first, x.reshape(-1).view("uint8"), None),
        (TensorDesc(24, "uint32"), weights.view("uint8"), "w"),
    ]
    nodes = {"w": weights.tobytes(), "whole": unary("ELEMENT_WISE_IDENTITY", first)}
    input_edges, intermediate_edges = [(0, "whole", 0)], []
    for number in range(7):
        name, a, b = f"n{number}", sources[-1], sources[random.integers(len(sources))]
        left = random_reader(random, a[0])
        right = TensorDesc(
            left.shape, left.dtype, random_strides(random, left.shape, len(b[1]) // left.dtype.itemsize or 1)
        )
        if len(b[1]) < left.dtype.itemsize:
            b, right = a, left
        output = random_writer(random, left.shape, left.dtype)
        kind, function = [("ADD", np.add), ("BIT_XOR", np.bitwise_xor), ("MAX", np.maximum)][
            random.integers(3)
        ]
        nodes[name] = binary(f"ELEMENT_WISE_{kind}", left, right, output)
        memory = np.zeros(length_of(output) * output.dtype.itemsize, "uint8")
        in_memory(memory, output)[...] = function(in_memory(a[1], left), in_memory(b[1], right))
        for slot, (_, _, node) in enumerate((a, b)):
            if node is None:
                input_edges.append((0, name, slot))
            else:
                intermediate_edges.append((node, 0, name, slot))
        sources.append((output, memory, name))
    results = [sources[-1], sources[random.integers(2, len(sources))]]
    program = compile_graph(
        Nodes=dict(reversed(nodes.items())),
        InputEdges=input_edges,
        IntermediateEdges=intermediate_edges,
        OutputEdges=[(node, 0, number) for number, (_, _, node) in enumerate(results)],
    )
    for actual, (_, memory, _) in zip(program(x), results, strict=True):
        assert actual.tobytes() == memory.tobytes()


def test_one_input_feeds_slots_under_different_descriptions():
    square, turned = TensorDesc((4, 4), "float32"), TensorDesc((4, 4), "float32", (1, 4))
    program = compile_graph(
        Nodes=[binary("ELEMENT_WISE_SUBTRACT", turned, square, square)],
        InputEdges=[(0, 0, "ATensor", "x"), (0, 0, "BTensor")],
        OutputEdges=[(0, "OutputTensor", 0, "y")],
    )
    assert (dict(program.inputs), dict(program.outputs)) == ({"x": square}, {"y": square})
    x = np.arange(16, dtype="float32").reshape(4, 4) ** 2
    expected = x.T - x
    np.testing.assert_array_equal(program.run({"x": x})["y"], expected)
    assert program.kernel_count == 1
    program.bind(x, out=x).dispatch()
    np.testing.assert_array_equal(x, expected)


def test_an_input_that_no_slot_reads_whole_is_a_flat_buffer():
    rows, columns = TensorDesc((5, 5), "int32", (1, 0)), TensorDesc((5, 5), "int32", (0, 2))
    program = compile_graph(
        Nodes=[binary("ELEMENT_WISE_MULTIPLY", rows, columns, packed(rows))],
        InputEdges=[(0, 0, 0), (0, 0, 1)],
        OutputEdges=[(0, 0, 0)],
    )
    assert dict(program.inputs) == {"input_0": TensorDesc((9,), "int32", (1,))}
    x = np.arange(10, dtype="int32")
    np.testing.assert_array_equal(program(x.reshape(2, 5)), np.outer(x[:5], x[::2]))


def test_inputs_come_in_index_order_without_those_that_feed_nothing():
    program = compile_graph(
        Nodes=[binary("ELEMENT_WISE_SUBTRACT", MATRIX, MATRIX, MATRIX)],
        InputEdges=[(2, 0, 0), (0, 0, 1)],
        OutputEdges=[(0, 0, 1), (0, 0, 0)],
        InputCount=4,
        OutputCount=2,
    )
    assert list(program.inputs) == ["input_0", "input_2"]
    first, second = program(X, X * 3)
    np.testing.assert_array_equal([first, second], [X * 2] * 2)
    assert not np.shares_memory(first, second)


def test_an_element_wise_graph_runs_in_place_and_inside_a_jitted_function():
    program = chain(
        unary("ACTIVATION_RELU", MATRIX),
        unary("ELEMENT_WISE_SQRT", TensorDesc((24,), "float32")),
        unary("ACTIVATION_LINEAR", MATRIX, Alpha=2, Beta=1),
    )
    x, expected = X.copy(), np.sqrt(np.maximum(X, 0)) * 2 + 1
    binding = program.bind(x, out=x)
    binding.dispatch()
    np.testing.assert_array_equal(x, expected)
    assert (binding.scratch_bytes, program.kernel_count) == (0, 1)
    outer = il.jit(lambda x: program(x) - 1).compile(MATRIX)
    np.testing.assert_array_equal(outer(X), expected - 1)
    assert outer.kernel_count == 1


def test_float16_rounds_at_each_edge():
    half = TensorDesc((3,), "float16")
    steps = [unary("ACTIVATION_LINEAR", half, Alpha=1, Beta=beta) for beta in (2048, -2048)]
    np.testing.assert_array_equal(chain(*steps)(np.float16([0.5, 1.5, 4])), [0, 2, 4])


def test_constants_are_copied_and_folded():
    row = TensorDesc((4, 6), "float32", (0, 1))
    values = np.arange(12, dtype="float32")[::2]
    alive = weakref.ref(values)
    program = compile_graph(
        Nodes=[
            values,
            unary("ELEMENT_WISE_SQRT", TensorDesc((6,), "float32")),
            binary("ELEMENT_WISE_ADD", MATRIX, row, MATRIX),
        ],
        InputEdges=[(0, 2, 0)],
        IntermediateEdges=[(0, 0, 1, 0), (1, 0, 2, 1)],
        OutputEdges=[(2, 0, 0)],
    )
    expected = X + np.sqrt(values)
    values[:] = 0
    del values
    gc.collect()
    assert alive() is None
    np.testing.assert_array_equal(program(X), expected)
    assert program.kernel_count == 1
    assert "SQRT" not in program.explain()


def test_a_graph_needs_no_inputs():
    program = compile_graph(
        Nodes=[b"\x01\x00\x02\x00\x03\x00\x00\x00", unary("ELEMENT_WISE_NEGATE", TensorDesc((3,), "int16"))],
        IntermediateEdges=[(0, 0, 1, 0)],
        OutputEdges=[(1, 0, 0)],
    )
    np.testing.assert_array_equal(program(), [-1, -2, -3])


def test_a_long_chain_needs_no_recursion():
    tensors = [TensorDesc((4, 6), "int32"), TensorDesc((6, 4), "int32", (1, 6))]
    program = chain(*(unary("ELEMENT_WISE_BIT_NOT", tensors[number % 2]) for number in range(1501)))
    x = X.astype("int32")
    np.testing.assert_array_equal(program(x), ~x)


def test_a_chain_of_shuffles_keeps_its_formulas_small():
    readers = [TensorDesc((5, 6), "int32", (1, 5)), TensorDesc((10, 3), "int32", (1, 10))] * 15
    program = chain(*(unary("ELEMENT_WISE_IDENTITY", each, packed(each)) for each in readers))
    expected = x = np.arange(30, dtype="int32")
    for each in readers:
        expected = expected.reshape(each.shape[::-1]).T.copy()
    np.testing.assert_array_equal(program(x), expected)


def checked(**options):
    return compile_graph(
        Nodes={
            "squash": unary("ACTIVATION_SIGMOID", TensorDesc((24,), "float32")),
            "invert": unary("ELEMENT_WISE_RECIP", MATRIX),
        },
        InputEdges=[(0, "invert", 0, "x")],
        IntermediateEdges=[("invert", 0, "squash", 0)],
        OutputEdges=[("squash", 0, 0)],
        check_numerics=True,
        **options,
    )


def test_a_checked_run_names_the_node():
    with pytest.raises(il.NumericsError, match=r"ELEMENT_WISE_RECIP at node 'invert' made \+Inf") as caught:
        checked()(X)
    assert (caught.value.origin, caught.value.index) == ("invert", (1, 1))
    with pytest.raises(il.NumericsError, match="input 'x' holds NaN"):
        checked()(X * np.nan)
    assert checked(unchecked=["invert"])(X)[7] == 1
    with pytest.raises(il.ArgumentError, match="'inverse'"):
        checked(unchecked=["inverse"])


def test_a_checked_run_blames_an_edge_whose_bits_spell_nan():
    words = TensorDesc((4, 6), "int32")
    program = chain(
        unary("ELEMENT_WISE_NEGATE", words), unary("ACTIVATION_RELU", MATRIX), check_numerics=True
    )
    with pytest.raises(il.NumericsError, match=r"reinterpreting at IntermediateEdges\[0\] made NaN"):
        program(np.ones((4, 6), "int32"))


RELU, ADD = unary("ACTIVATION_RELU", MATRIX), binary("ELEMENT_WISE_ADD", MATRIX, MATRIX, MATRIX)
VALID = {
    "Nodes": [RELU, ADD, X],
    "InputEdges": [(0, 0, 0)],
    "IntermediateEdges": [(0, 0, 1, 0), (2, 0, 1, 1)],
    "OutputEdges": [(1, 0, 0)],
}
OVERLAPPING = TensorDesc((4, 6), "float32", (3, 3))
SPARSE = TensorDesc((4, 6), "float32", (2**31, 1))
FAULTS = [
    ({"Nodes": 3}, "Nodes must be a list"),
    ({"Nodes": {0: RELU}}, "must be a string"),
    ({"Nodes": ["ACTIVATION_RELU", ADD, X]}, "node 0 must be a pair"),
    ({"Nodes": [("RELU", {}), ADD, X]}, "at node 0: type 'RELU'"),
    ({"Nodes": [("ACTIVATION_ELU", RELU[1]), ADD, X]}, "ACTIVATION_ELU at node 0: field Alpha is missing"),
    ({"Nodes": [RELU, ADD, b""]}, "constant at node 2: it is empty"),
    ({"Nodes": [RELU, ADD, X[1:]]}, r"IntermediateEdges\[1\], from node 2 to BTensor of node 1: .* 72 bytes"),
    ({"Nodes": [RELU, ADD, X.astype("int32")]}, "an array of int32 is read as float32"),
    ({"Nodes": [unary("ACTIVATION_RELU", TensorDesc(25, "float32")), ADD, X]}, "100 bytes .* 96 are read"),
    ({"Nodes": [RELU, ADD, X.tobytes()[:-1]]}, "the constant has 95 bytes, and .* reaches 96"),
    ({"Nodes": [RELU, ADD, X.tobytes() + b"0"]}, "100 bytes are given"),
    ({"Nodes": [RELU, ADD, np.broadcast_to(X, (2**50, 4, 6))]}, "constant at node 2: .*a copy of it"),
    ({"Nodes": [unary("ACTIVATION_RELU", MATRIX, SPARSE), ADD, X]}, "spans more than"),
    ({"InputEdges": None}, "InputEdges must be a list"),
    (
        {"InputEdges": (0, 0, 0)},
        r"InputEdges\[0\] must be \(GraphInputIndex, ToNodeIndex, ToNodeInputIndex\)",
    ),
    ({"InputEdges": [(0, 0, 0, 0)]}, r"InputEdges\[0\] must be"),
    ({"InputEdges": []}, "no edge feeds InputTensor of ACTIVATION_RELU at node 0"),
    ({"InputEdges": [(-1, 0, 0)]}, "GraphInputIndex must be a whole number"),
    ({"InputEdges": [(1, 0, 0)], "InputCount": 1}, "GraphInputIndex is 1, and InputCount is 1"),
    ({"InputEdges": [(0, 3, 0, "x")]}, r"InputEdges\[0\] \('x'\): ToNodeIndex is 3"),
    ({"InputEdges": [(0, "relu", 0)]}, "no node has that name"),
    ({"InputEdges": [(0, 2, 0)]}, "node 2, which is a constant"),
    ({"InputEdges": [(0, 0, 1)]}, "ToNodeInputIndex is 1, and those of .* are: 0 InputTensor"),
    ({"InputEdges": [(0, 0, "ATensor")]}, "ToNodeInputIndex is 'ATensor'"),
    ({"InputEdges": [(0, 0, 0.0)]}, "ToNodeInputIndex must be a whole number"),
    ({"InputEdges": [(0, 0, 0), (0, 1, 1)]}, r"Edges\[1\]: BTensor .* is already fed by InputEdges\[1\]"),
    ({"InputEdges": [(0, 0, 0, "x"), (1, 1, 1, "x")]}, "two of the graph's inputs would have the name 'x'"),
    ({"IntermediateEdges": [(0, 1, 1, 0)]}, "FromNodeOutputIndex is 1"),
    ({"IntermediateEdges": [(2, 1, 1, 0)]}, "FromNodeOutputIndex is 1"),
    ({"IntermediateEdges": [(0, 0, 1, 0), (1, 0, 1, 1)]}, r"Edges\[1\] closes a cycle: node 1 -> node 1$"),
    (
        {"InputEdges": [], "IntermediateEdges": [(0, 0, 1, 0), (2, 0, 1, 1), (1, 0, 0, 0)]},
        r"IntermediateEdges\[2\] closes a cycle: node 0 -> node 1 -> node 0$",
    ),
    ({"OutputEdges": []}, "needs an output"),
    ({"OutputEdges": [(1, 0, 2**40)]}, "output 0 is never written"),
    ({"OutputCount": 2}, "output 1 is never written"),
    ({"OutputCount": "1"}, "OutputCount must be a whole number"),
    ({"OutputEdges": [(1, 0, 0), (0, 0, 0)]}, r"output 0 is already written by OutputEdges\[0\]"),
    ({"OutputEdges": [(2, 0, 0)]}, "node 2 is a constant"),
    ({"NodeCount": 3}, "there is no option 'NodeCount'"),
]


@pytest.mark.parametrize(("changes", "message"), FAULTS)
def test_an_invalid_graph_is_refused_by_field_or_edge(changes, message):
    with pytest.raises(il.InlocoError, match=message):
        compile_graph(**VALID | changes)


def test_overlapping_writes_cannot_be_read_under_another_description():
    with pytest.raises(il.AliasingError, match=r"IntermediateEdges\[0\].* overlap"):
        edge(OVERLAPPING, TensorDesc(25, "float32"))


def test_a_long_cycle_is_told_briefly():
    with pytest.raises(il.ArgumentError, match=r"node 5 -> \.\.\. -> node 1999 -> node 0$"):
        compile_graph(
            Nodes=[RELU] * 2000,
            IntermediateEdges=[(number, 0, (number + 1) % 2000, 0) for number in range(2000)],
            OutputEdges=[(0, 0, 0)],
        )


def floats(*shape, strides=None):
    return TensorDesc(shape, "float32", strides)


def channels_last(*shape):
    _, channels, height, width = shape
    return floats(*shape, strides=(height * width * channels, 1, width * channels, channels))


def convolution(x, weights, output, bias=None, **fields):
    return "CONVOLUTION", {
        "InputTensor": x,
        "FilterTensor": weights,
        "BiasTensor": bias,
        "OutputTensor": output,
        "Mode": "CROSS_CORRELATION",
        "Direction": "FORWARD",
        "Strides": (1, 1),
        "Dilations": (1, 1),
        "StartPadding": (1, 1),
        "EndPadding": (1, 1),
        "OutputPadding": (0, 0),
        "GroupCount": 1,
        **fields,
    }


def convolved(x, weights):
    windows = sliding_window_view(np.pad(x, ((0, 0), (0, 0), (1, 1), (1, 1))), (3, 3), axis=(2, 3))
    return np.einsum("nchwij,ocij->nohw", windows.astype("float64"), weights)


@pytest.mark.parametrize("layout", [floats, channels_last])
@pytest.mark.parametrize("check_numerics", [False, True])
@pytest.mark.sweep
def test_a_convolutional_network(layout, check_numerics):
    random = np.random.default_rng(0)
    shapes = {"w1": (16, 3, 3, 3), "b1": (1, 16, 1, 1), "w2": (16, 16, 3, 3), "w3": (10, 256), "b3": (10,)}
    shapes |= dict.fromkeys(("mean", "variance", "scale", "shift"), (1, 16, 1, 1))
    w = {name: random.normal(0, 0.2, shape).astype("float32") for name, shape in shapes.items()}
    w["variance"] = np.abs(w["variance"]) + 0.5
    image, maps, pooled, channel = (
        layout(2, 3, 8, 8),
        layout(2, 16, 8, 8),
        floats(2, 16, 4, 4),
        floats(1, 16, 1, 1),
    )
    statistics = {f"{name}Tensor": channel for name in ("Mean", "Variance", "Scale", "Bias")}
    window = {"Strides": (2, 2), "WindowSize": (2, 2), "StartPadding": (0, 0), "EndPadding": (0, 0)}
    operators = {
        "stem": convolution(image, floats(16, 3, 3, 3), maps, channel, FusedActivation="ACTIVATION_RELU"),
        "block": convolution(maps, floats(16, 16, 3, 3), maps),
        "norm": unary("BATCH_NORMALIZATION", maps, **statistics, Spatial=True, Epsilon=1e-5),
        "skip": binary("ELEMENT_WISE_ADD1", maps, maps, maps, FusedActivation="ACTIVATION_RELU"),
        "pool": unary("MAX_POOLING", maps, pooled, **window),
        "dense": binary(
            "GEMM",
            *(floats(1, 1, 2, 256), floats(1, 1, 10, 256), floats(1, 1, 2, 10)),
            CTensor=floats(1, 1, 2, 10, strides=(0, 0, 0, 1)),
            TransA="NONE",
            TransB="TRANSPOSE",
            Alpha=1,
            Beta=1,
        ),
        "softmax": unary("ACTIVATION_SOFTMAX", floats(2, 10)),
    }
    feeds = {
        "stem": [None, "w1", "b1"],
        "block": ["stem", "w2"],
        "norm": ["block", "mean", "variance", "scale", "shift"],
        "skip": ["norm", "stem"],
        "pool": ["skip"],
        "dense": ["pool", "w3", "b3"],
        "softmax": ["dense"],
    }
    program = compile_graph(
        Nodes=operators | w,
        InputEdges=[(0, "stem", 0)],
        IntermediateEdges=[
            (source, 0, node, slot) for node in feeds for slot, source in enumerate(feeds[node]) if source
        ],
        OutputEdges=[("softmax", 0, 0)],
        check_numerics=check_numerics,
    )
    x = random.normal(size=image.shape).astype("float32")
    stem = np.maximum(convolved(x, w["w1"]) + w["b1"], 0)
    block = (convolved(stem, w["w2"]) - w["mean"]) / np.sqrt(w["variance"] + 1e-5) * w["scale"] + w["shift"]
    features = np.maximum(block + stem, 0).reshape(2, 16, 4, 2, 4, 2).max(axis=(3, 5)).reshape(2, 256)
    odds = np.exp(features @ w["w3"].T + w["b3"])
    buffer = x if image.strides is None else x.transpose(0, 2, 3, 1).copy()
    np.testing.assert_allclose(program(buffer), odds / odds.sum(1, keepdims=True), rtol=1e-4)
    # One for each convolution, the pool, the product and the softmax, and one to lay the image out.
    assert program.kernel_count <= 6


def test_array_fields_have_a_slot_for_each_entry_and_outputs_may_stay_unconnected():
    column = floats(4, 2)
    program = compile_graph(
        Nodes=[
            ("SPLIT", {"InputTensor": MATRIX, "OutputTensors": [column] * 3, "Axis": 1}),
            ("JOIN", {"InputTensors": [column] * 2, "OutputTensor": floats(8, 2), "Axis": 0}),
        ],
        InputEdges=[(0, 0, 0)],
        IntermediateEdges=[(0, 2, 1, 0), (0, "OutputTensors[0]", 1, "InputTensors[1]")],
        OutputEdges=[(1, 0, 0)],
    )
    np.testing.assert_array_equal(program(X), np.concatenate([X[:, 4:], X[:, :2]]))
    assert program.kernel_count == 1


def test_an_absent_optional_tensor_keeps_its_slot():
    a, b = TensorDesc((1, 1, 2, 3), "uint8"), TensorDesc((1, 1, 3, 2), "uint8")
    nodes = [binary("MATRIX_MULTIPLY_INTEGER", a, b, TensorDesc((1, 1, 2, 2), "int32"))]
    program = compile_graph(Nodes=nodes, InputEdges=[(0, 0, 0), (0, 0, 2)], OutputEdges=[(0, 0, 0)])
    x = np.arange(6, dtype="uint8").reshape(a.shape)
    np.testing.assert_array_equal(program(x), x @ x.reshape(b.shape))
    with pytest.raises(il.ArgumentError, match=r"InputEdges\[1\]: .* AZeroPointTensor, which .* leaves out"):
        compile_graph(Nodes=nodes, InputEdges=[(0, 0, 0), (0, 0, 1)], OutputEdges=[(0, 0, 0)])


def test_a_node_that_feeds_nothing_is_still_checked():
    join = "JOIN", {"InputTensors": [MATRIX], "OutputTensor": floats(5, 6), "Axis": 0}
    with pytest.raises(il.ShapeError, match=r"JOIN at node 1: .*OutputTensor"):
        compile_graph(Nodes=[RELU, join], InputEdges=[(0, 0, 0), (0, 1, 0)], OutputEdges=[(0, 0, 0)])
