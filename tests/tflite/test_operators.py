"""Each built-in operator against LiteRT's reference kernel."""

import numpy as np
import pytest

import inloco as il
from inloco._tflite.flattening import SUPPORTED
from tests.helpers.onnx_models import compiled
from tests.helpers.tflite_models import Peer, assert_matches, new_graph

random = np.random.default_rng(0)


class Fed:
    """An operand that is an input of the model. Bare arrays are constants."""

    def __init__(self, values):
        self.values = np.asarray(values)


def weights(*shape):
    return random.standard_normal(shape).astype(np.float32)


def real(*shape):
    return Fed(weights(*shape))


def positive(*shape):
    return Fed(np.abs(weights(*shape)) + np.float32(0.25))


def whole(low, high, *shape):
    return Fed(random.integers(low, high, shape, np.int32))


def flags(*shape):
    return Fed(random.random(shape) < 0.5)


def ints(*values):
    return np.array(values, np.int32)


def one(value):
    return np.array(value, np.int32 if isinstance(value, int) else np.float32)


def case(operator, operands, kind=None, gives="float32", **fields):
    return pytest.param(
        operator, operands, kind, gives if isinstance(gives, list) else [gives], fields, id=operator
    )


def window(padding, height, width, **fields):
    return {"padding": padding, "strideH": height, "strideW": width, **fields}


ANY_SIGN = """
ABS CEIL COS ELU EXP FLOOR HARD_SWISH LOGISTIC LOG_SOFTMAX NEG RELU RELU6 RELU_0_TO_1
RELU_N1_TO_1 ROUND SIGN SIN SQUARE TANH ZEROS_LIKE
"""
RELATIONS = "EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL NOT_EQUAL"
PAIRWISE = "FLOOR_DIV FLOOR_MOD MAXIMUM MINIMUM PRELU SQUARED_DIFFERENCE"
CORNERS = np.abs(weights(20, 2))
BOXES = [Fed(np.hstack([CORNERS, CORNERS + 1])), positive(20), one(12), one(0.3), one(0.5)]
PLACES = [(False, False), (True, False), (False, True)]
CASES = [
    *(case(name, [Fed(4 * weights(3, 7))]) for name in ANY_SIGN.split()),
    *(case(name, [positive(3, 7)]) for name in ("LOG", "RSQRT", "SQRT")),
    *(case(name, [whole(0, 3, 3, 7), whole(0, 3, 7)], gives="bool") for name in RELATIONS.split()),
    *(case(name, [real(3, 7), real(7)]) for name in PAIRWISE.split()),
    *(
        case(name.upper(), [Fed(4 * weights(3, 7)), real(3, 1)], name, fusedActivationFunction=code)
        for code, name in enumerate(["Div", "Sub", "Mul", "Add"])
    ),
    *(
        case(name, [whole(-9, 9, 21), whole(1, 4, 21)], gives="int32")
        for name in ("FLOOR_DIV", "FLOOR_MOD", "BITWISE_XOR")
    ),
    case("DIV", [whole(-9, 9, 21), whole(1, 4, 21)], "Div", "int32"),
    case("RIGHT_SHIFT", [whole(-99, 99, 21), whole(-3, 40, 21)], gives="int32"),
    case("FLOOR_DIV", [Fed(np.float32([1, 0.5])), np.float32([0.1, 0.1])]),
    case("POW", [positive(3, 7), real(7)]),
    case("ATAN2", [real(21), real(21)]),
    case("ADD_N", [real(5), real(5), real(5)]),
    case("LOGICAL_AND", [flags(9), flags(9)], gives="bool"),
    case("LOGICAL_OR", [flags(9), flags(9)], gives="bool"),
    case("LOGICAL_NOT", [flags(9)], gives="bool"),
    case("SELECT", [flags(3), real(3, 3), real(3, 3)]),
    case("SELECT_V2", [flags(3), real(3, 3), real(3, 1)]),
    case("CAST", [Fed(9 * weights(9))], gives="int32"),
    case("BITCAST", [real(3)], gives="uint8"),
    case("BITCAST", [Fed(np.int16([[1, -2], [3, 4]]))], gives="uint32"),
    case("BUCKETIZE", [Fed(np.float32([-3, 0, 0.2, 1, 7]))], "Bucketize", "int32", boundaries=[-1, 0, 1]),
    case("FAKE_QUANT", [real(40)], "FakeQuant", min=-0.7, max=1.1, numBits=4),
    case("GELU", [real(21)], "Gelu"),
    case("GELU", [real(21)], "Gelu", approximate=True),
    case("LEAKY_RELU", [real(21)], "LeakyRelu", alpha=1.5),
    # Layers
    case(
        "CONV_2D",
        [real(2, 8, 7, 3), weights(5, 3, 2, 3), weights(5)],
        "Conv2D",
        **window(0, 2, 1, fusedActivationFunction=3),
    ),
    case(
        "CONV_2D",
        [real(1, 9, 8, 4), real(6, 3, 3, 2), weights(6)],
        "Conv2D",
        **window(1, 1, 2, dilationHFactor=2),
    ),
    case(
        "DEPTHWISE_CONV_2D",
        [real(1, 8, 7, 3), weights(1, 3, 3, 6), weights(6)],
        "DepthwiseConv2D",
        **window(0, 2, 1, depthMultiplier=2, dilationWFactor=2),
    ),
    case(
        "CONV_3D",
        [real(1, 4, 5, 6, 2), weights(2, 3, 2, 2, 3), weights(3)],
        "Conv3D",
        **window(0, 1, 2, strideD=2),
    ),
    *(
        case(
            "TRANSPOSE_CONV",
            [ints(1, *size, 4), weights(4, 3, 4, 2), real(1, 3, 4, 2), weights(4)],
            "TransposeConv",
            **window(padding, 2, 2),
        )
        for padding, size in [(0, (6, 8)), (0, (5, 7)), (1, (7, 11))]
    ),
    case(
        "TRANSPOSE_CONV",
        [
            ints(1, 5, 6, 1),
            np.float32([np.nan, *[1] * 8]).reshape(1, 3, 3, 1),
            Fed(np.ones((1, 3, 4, 1), "f")),
        ],
        "TransposeConv",
        **window(1, 1, 1),
    ),
    case(
        "CONV_3D_TRANSPOSE",
        [ints(1, 4, 3, 8, 3), weights(3, 2, 3, 3, 2), real(1, 2, 3, 4, 2)],
        "Conv3D",
        **window(0, 1, 2, strideD=2),
    ),
    *(
        case(
            f"{name}_POOL_2D",
            [real(2, 7, 6, 3)],
            "Pool2D",
            **window(padding, 2, 1, filterHeight=3, filterWidth=2),
        )
        for name, padding in [("MAX", 0), ("AVERAGE", 0), ("AVERAGE", 1), ("L2", 0)]
    ),
    case(
        "FULLY_CONNECTED",
        [real(2, 3, 4), weights(5, 6), weights(5)],
        "FullyConnected",
        fusedActivationFunction=1,
    ),
    case("FULLY_CONNECTED", [real(2, 3, 4), weights(5, 4), None], "FullyConnected", keepNumDims=True),
    case("BATCH_MATMUL", [real(2, 1, 4, 3), real(3, 5, 4)], "BatchMatMul", adjX=True, adjY=True),
    *(
        case(name, [real(1, 5, 14, 2), ints(*size)], kind, alignCorners=corners, halfPixelCenters=centres)
        for name, kind in [
            ("RESIZE_BILINEAR", "ResizeBilinear"),
            ("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor"),
        ]
        for size in [(10, 46), (3, 1)]
        for corners, centres in PLACES
    ),
    # Reductions
    *(
        case(name, [real(3, 4, 5), ints(0, -1, 2)], "Reducer", keepDims=name == "SUM")
        for name in ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD")
    ),
    case("MEAN", [whole(-20, 20, 6, 3), one(1)], "Reducer", "int32"),
    case("SUM", [real(3, 4), ints()], "Reducer"),
    *(case(name, [flags(9, 2), ints(1)], "Reducer", "bool") for name in ("REDUCE_ALL", "REDUCE_ANY")),
    case("ARG_MAX", [real(3, 4, 5), one(1)], "ArgMax", "int32", outputType=2),
    case("ARG_MIN", [real(3, 4, 5), ints(-1)], "ArgMin", "int64", outputType=4),
    case("CUMSUM", [real(3, 4), one(1)], "Cumsum", exclusive=True, reverse=True),
    case("L2_NORMALIZATION", [real(3, 4)], "L2Norm"),
    case(
        "LOCAL_RESPONSE_NORMALIZATION",
        [real(1, 2, 2, 7)],
        "LocalResponseNormalization",
        radius=2,
        bias=1,
        alpha=0.3,
        beta=0.7,
    ),
    *(case("SOFTMAX", [real(3, 7)], "Softmax", beta=beta) for beta in (0.5, 3e38)),
    case("TOPK_V2", [whole(0, 5, 3, 9), one(4)], gives=["int32", "int32"]),
    # Movement
    case("RESHAPE", [real(3, 4), ints(2, -1)]),
    case("RESHAPE", [real(3, 4)], "Reshape", newShape=[6, 2]),
    case("SQUEEZE", [real(1, 3, 1)], "Squeeze", squeezeDims=[-1]),
    case("EXPAND_DIMS", [real(3, 4), one(-1)]),
    case("TRANSPOSE", [real(2, 3, 4), ints(2, 0, 1)]),
    case("CONCATENATION", [real(2, 3), real(2, 1)], "Concatenation", axis=-1),
    case("PACK", [real(2, 3), real(2, 3)], "Pack", valuesCount=2, axis=1),
    case("UNPACK", [real(3, 2)], "Unpack", ["float32"] * 2, num=2, axis=1),
    case("SPLIT", [one(1), real(3, 4)], "Split", ["float32"] * 2, numSplits=2),
    case("SPLIT_V", [real(3, 7), ints(2, -1, 1), one(1)], "SplitV", ["float32"] * 3, numSplits=3),
    case("SLICE", [real(4, 5), Fed(ints(1, 2)), ints(2, -1)]),
    case(
        "STRIDED_SLICE",
        [real(4, 5, 6), ints(1, -1, 0), ints(2, 0, 5), ints(1, -2, 2)],
        "StridedSlice",
        endMask=2,
        shrinkAxisMask=1,
    ),
    case(
        "STRIDED_SLICE",
        [real(4, 5, 6), ints(0, 0, 1), ints(0, 0, 4), ints(1, 1, 1)],
        "StridedSlice",
        ellipsisMask=1,
        newAxisMask=2,
    ),
    case("STRIDED_SLICE", [real(9), ints(2), ints(3), ints(1)], "StridedSlice", offset=True),
    case("PAD", [real(2, 3), ints([1, 0], [2, 3])]),
    case("PADV2", [real(2, 3), ints([1, 0], [2, 3]), real(1)]),
    *(case("MIRROR_PAD", [real(3, 4), ints([1, 0], [2, 3])], "MirrorPad", mode=mode) for mode in (0, 1)),
    case("TILE", [real(2, 3), ints(2, 3)]),
    case("BROADCAST_TO", [real(2, 1), ints(3, 2, 4)]),
    case("REVERSE_V2", [real(2, 3), ints(1)]),
    case("DEPTH_TO_SPACE", [real(1, 2, 3, 8)], "DepthToSpace", blockSize=2),
    case("SPACE_TO_DEPTH", [real(1, 4, 6, 2)], "SpaceToDepth", blockSize=2),
    case("SPACE_TO_BATCH_ND", [real(2, 3, 4, 2), ints(2, 3), ints([1, 0], [0, 2])]),
    case("BATCH_TO_SPACE_ND", [real(12, 2, 2, 2), ints(2, 3), ints([1, 0], [0, 2])]),
    case("BATCH_TO_SPACE_ND", [real(4, 3, 2), ints(2), ints([0, 1])]),
    # Making
    case("SHAPE", [real(2, 3)], "Shape", "int32", outType=2),
    case("RANK", [real(2, 3)], gives="int32"),
    case("BROADCAST_ARGS", [Fed(ints(3, 1)), ints(2, 1, 4)], gives="int32"),
    case("FILL", [Fed(ints(2, 3)), real()]),
    case("RANGE", [one(9), Fed(one(-2)), one(-3)], gives="int32"),
    case("RANGE", [one(0.5), Fed(one(3.1)), one(0.25)]),
    case("ONE_HOT", [whole(-1, 5, 2, 3), one(4), one(2.0), one(-1.0)], "OneHot", axis=1),
    case("ONE_HOT", [whole(-4, 5, 6), one(4), one(2.0), one(-1.0)], "OneHot", axis=-1),
    case("MATRIX_DIAG", [real(2, 3)]),
    case("MATRIX_SET_DIAG", [real(2, 4, 3), real(2, 3)]),
    # Indexing
    case("GATHER", [real(3, 5, 2), whole(0, 5, 2, 2)], "Gather", axis=1),
    case("GATHER", [real(3, 2, 5, 2), whole(0, 5, 3, 4)], "Gather", axis=2, batchDims=1),
    case("GATHER_ND", [real(3, 4, 2), whole(0, 3, 5, 2)]),
    case("EMBEDDING_LOOKUP", [whole(0, 5, 7), weights(5, 3)]),
    case("SCATTER_ND", [whole(0, 3, 5, 1), real(5, 2), ints(4, 2)]),
    case("SPARSE_TO_DENSE", [Fed(ints([0, 1], [2, 0])), ints(3, 2), real(2), one(7.0)], "SparseToDense"),
    case("SEGMENT_SUM", [real(4, 2), Fed(ints(0, 0, 1, 2))]),
    *(
        case(f"UNSORTED_SEGMENT_{name}", [real(5, 2), Fed(ints(2, -1, 0, 2, 0)), one(4)])
        for name in ("MAX", "MIN", "PROD", "SUM")
    ),
    case("DYNAMIC_UPDATE_SLICE", [real(4, 5, 2), real(2, 2, 2), Fed(ints(1, 9, 0))]),
    case("REVERSE_SEQUENCE", [real(4, 3, 2), Fed(ints(2, 4, 1))], "ReverseSequence", seqDim=0, batchDim=1),
    case("UNIQUE", [whole(0, 6, 12)], "Unique", ["int32", "int32"]),
    case("WHERE", [flags(3, 4)], gives="int64"),
    case("NON_MAX_SUPPRESSION_V4", BOXES, gives=["int32", "int32"]),
    case("NON_MAX_SUPPRESSION_V5", [*BOXES, one(0.0)], gives=["int32", "float32", "int32"]),
]
# Those that need a graph around them, and have tests in the other files.
IN_GRAPHS = """
ASSIGN_VARIABLE BIDIRECTIONAL_SEQUENCE_LSTM BIDIRECTIONAL_SEQUENCE_RNN CALL_ONCE COMPLEX_ABS DENSIFY
DEQUANTIZE IF IMAG LSTM QUANTIZE READ_VARIABLE REAL RFFT2D RNN STABLEHLO_COMPOSITE SVDF
TFLite_Detection_PostProcess UNIDIRECTIONAL_SEQUENCE_LSTM UNIDIRECTIONAL_SEQUENCE_RNN VAR_HANDLE WHILE
Convolution2DTransposeBias
"""


@pytest.mark.parametrize(("operator", "operands", "kind", "gives", "fields"), CASES)
@pytest.mark.sweep
def test_operator_matches_litert(operator, operands, kind, gives, fields):
    graph = new_graph()
    inputs = [graph.input(x.values.dtype, x.values.shape) if isinstance(x, Fed) else x for x in operands]
    graph.gives(*graph.add(operator, inputs, gives, kind, **fields))
    # The reference kernel's window lacks its last channel, unlike TensorFlow's and the one that users get.
    is_unsound = operator == "LOCAL_RESPONSE_NORMALIZATION"
    resolver = "BUILTIN_WITHOUT_DEFAULT_DELEGATES" if is_unsound else "BUILTIN_REF"
    assert_matches(graph, [each.values for each in operands if isinstance(each, Fed)], resolver=resolver)


def test_suppression_is_one_plan_whatever_it_finds():
    graph, boxes = new_graph(), BOXES[0].values
    inputs = [graph.input("float32", shape) for shape in (boxes.shape, (20,))]
    settings = [np.array(6, np.int32), *(np.array(each, np.float32) for each in (0.3, 0.5, 0))]
    graph.gives(
        *graph.add("NON_MAX_SUPPRESSION_V5", [*inputs, *settings], ["int32", "float32", "int32"], None)
    )
    calls = ([boxes, np.linspace(0, best, 20, dtype=np.float32)] for best in (1, 0.4, 0.55))
    assert "segments" not in assert_matches(graph, *calls).explain()


@pytest.mark.parametrize(
    ("operator", "operands", "kind"),
    [
        ("GATHER", [weights(3), Fed(ints(0, -1))], "Gather"),
        ("GATHER_ND", [weights(3, 2), Fed(ints([0, 1], [-1, 0]))], None),
        ("EMBEDDING_LOOKUP", [Fed(ints(-1, 2)), weights(3, 2)], None),
        ("SCATTER_ND", [Fed(ints([1], [-1])), weights(2), ints(3)], None),
        ("SEGMENT_SUM", [weights(2, 2), Fed(ints(-1, 2))], None),
    ],
)
def test_a_negative_index_is_refused_as_by_litert(operator, operands, kind):
    graph = new_graph()
    inputs = [graph.input(x.values.dtype, x.values.shape) if isinstance(x, Fed) else x for x in operands]
    data = graph.gives(graph.add(operator, inputs, "float32", kind)).serialised()
    (indices,) = (each.values for each in operands if isinstance(each, Fed))
    with pytest.raises(RuntimeError):
        Peer(data)(indices)
    with pytest.raises(il.BoundsError, match="index -1 is out of range for an axis of size 3"):
        il.load(data)(indices)


def test_every_operator_has_a_test():
    assert {each.id for each in CASES}.union(IN_GRAPHS.split()) == SUPPORTED


@pytest.mark.parametrize(("padding", "length", "size"), [(1, 3, (8, 9)), (1, 4, (8, 9)), (2, 4, (10, 10))])
def test_mediapipes_transposed_convolution(padding, length, size):
    """Only XNNPACK has it, and takes the result's size from the file."""
    graph, x = new_graph(), weights(1, 4, 3, 2)
    operands = [graph.input("float32", x.shape), weights(4, length, length, 2), weights(4)]
    graph.gives(graph.add("Convolution2DTransposeBias", operands, graph.tensor("float32", (1, *size, 4))))
    graph.table.operators[0].customOptions = np.int32([padding, 3, 2]).view(np.uint8)
    assert_matches(graph, [x], resolver="AUTO")


def test_mediapipes_transposed_convolution_keeps_sizes_open():
    graph, w = new_graph(), weights(4, 2, 2, 3)
    operands = [graph.input(shape=(1, -1, -1, 3)), w, np.zeros(4, "float32")]
    graph.gives(graph.add("Convolution2DTransposeBias", operands, "float32"))
    graph.table.operators[0].customOptions = np.int32([1, 2, 2]).view(np.uint8)
    program, counts = il.load(graph.serialised()), set()
    for height, width in ((6, 8), (12, 10)):
        x = weights(1, height, width, 3)
        expected = np.einsum("nhwc,oijc->nhiwjo", x, w).reshape(1, 2 * height, 2 * width, 4)
        np.testing.assert_allclose(program(x), expected, atol=1e-5)
        counts.add(compiled())
    assert len(counts) == 1
