"""Small TFLite models, changed at random: first field by field, and then byte by byte."""

import random
from typing import NamedTuple

import flatbuffers
import numpy as np
import tflite
from flatbuffers import flexbuffers

EXTREMES = [0, -1, 1, 2, 3, 4, 5, 7, -2, -5, 64, 127, 255, 1000, 1 << 16, 1 << 30, (1 << 31) - 1, -(1 << 31)]
ODD_FLOATS = [0.0, -1.0, 1e-45, 1e-20, 1e20, 3e38, np.inf, np.nan]


class Table(dict):
    """A table of the schema. A field is a number, a string, an array, a table or a list of tables."""

    def __init__(self, kind, **fields):
        super().__init__(fields)
        self.kind = kind


def _write(builder, value):
    if isinstance(value, str):
        return builder.CreateString(value)
    if isinstance(value, np.ndarray):
        return builder.CreateNumpyVector(value)
    if isinstance(value, list):
        offsets = [_write(builder, each) for each in value]
        builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()
    if not isinstance(value, Table):
        return value
    fields = {name: _write(builder, each) for name, each in value.items()}
    getattr(tflite, f"{value.kind}Start")(builder)
    for name, each in fields.items():
        try:
            getattr(tflite, f"{value.kind}Add{name}")(builder, each)
        except TypeError:
            # The field is narrower than the number.
            getattr(tflite, f"{value.kind}Add{name}")(builder, each % 128)
    return builder.EndObject()


def serialised(model):
    builder = flatbuffers.Builder(1024)
    builder.Finish(_write(builder, model), b"TFL3")
    return bytes(builder.Output())


class Network:
    def __init__(self):
        self.model = Table("Model", Version=3, OperatorCodes=[], Subgraphs=[], Buffers=[Table("Buffer")])
        self.random = np.random.default_rng(0)
        self.start_subgraph()

    def start_subgraph(self):
        self.graph = Table("SubGraph", Tensors=[], Operators=[], Inputs=np.int32([]), Outputs=np.int32([]))
        self.model["Subgraphs"].append(self.graph)

    def tensor(self, shape, dtype="float32", scale=None, zero_point=0, axis=0, **fields):
        tensors = self.graph["Tensors"]
        if scale is not None:
            scales = np.float32(scale).ravel()
            zeros = np.full(len(scales), zero_point, np.int64)
            fields["Quantization"] = Table(
                "QuantizationParameters", Scale=scales, ZeroPoint=zeros, QuantizedDimension=axis
            )
        code = getattr(tflite.TensorType, str(dtype).upper())
        fields = {"Buffer": 0, **fields}
        tensors.append(Table("Tensor", Name=f"t{len(tensors)}", Shape=np.int32(shape), Type=code, **fields))
        return len(tensors) - 1

    def input(self, *arguments, **keywords):
        self.graph["Inputs"] = np.int32([*self.graph["Inputs"], index := self.tensor(*arguments, **keywords)])
        return index

    def constant(self, values, dtype="int32", shape=None, **keywords):
        values, buffers = np.asarray(values, dtype), self.model["Buffers"]
        buffers.append(Table("Buffer", Data=np.frombuffer(values.tobytes(), np.uint8).copy()))
        return self.tensor(shape or values.shape, dtype, Buffer=len(buffers) - 1, **keywords)

    def weights(self, *shape, dtype="float32", **keywords):
        return self.constant(self.random.uniform(-9, 9, shape), dtype, **keywords)

    def node(self, name, inputs, outputs, options=None, **fields):
        """`outputs` is a float tensor's shape, or a list of tensors. The last node's are the model's."""
        outputs = [self.tensor(outputs)] if isinstance(outputs, tuple) else outputs
        code, codes = getattr(tflite.BuiltinOperator, name), self.model["OperatorCodes"]
        codes.append(Table("OperatorCode", DeprecatedBuiltinCode=min(code, 127), BuiltinCode=code, Version=1))
        operator = Table(
            "Operator", OpcodeIndex=len(codes) - 1, Inputs=np.int32(inputs), Outputs=np.int32(outputs)
        )
        if options:
            operator["BuiltinOptionsType"] = getattr(tflite.BuiltinOptions, f"{options}Options")
            operator["BuiltinOptions"] = Table(f"{options}Options", **fields)
        self.graph["Operators"].append(operator)
        self.graph["Outputs"] = np.int32(outputs)
        return outputs[0] if outputs else None


WINDOW = {"Padding": 0, "StrideW": 1, "StrideH": 1, "FusedActivationFunction": 1}
DILATED = {**WINDOW, "DilationWFactor": 1, "DilationHFactor": 1}
POOL = {**WINDOW, "StrideW": 2, "StrideH": 2, "FilterWidth": 2, "FilterHeight": 2}


def convolutions(n):
    x = n.input((1, 4, 4, 2), ShapeSignature=np.int32([-1, 4, 4, 2]))
    w = n.node("DEQUANTIZE", [n.weights(3, 3, 3, 2, dtype="float16")], (3, 3, 3, 2))
    x = n.node("CONV_2D", [x, w, n.weights(3)], (1, 4, 4, 3), "Conv2D", **DILATED)
    inputs = [x, n.weights(1, 3, 3, 6), n.weights(6)]
    n.node("DEPTHWISE_CONV_2D", inputs, (1, 4, 4, 6), "DepthwiseConv2D", DepthMultiplier=2, **DILATED)


def pools(n):
    x = n.node("MAX_POOL_2D", [n.input((1, 8, 8, 2))], (1, 4, 4, 2), "Pool2D", **POOL)
    x = n.node("AVERAGE_POOL_2D", [x], (1, 2, 2, 2), "Pool2D", **POOL)
    n.node("MEAN", [x, n.constant([1, 2])], (1, 1, 1, 2), "Reducer", KeepDims=True)


def enlargements(n):
    inputs = [n.constant([1, 4, 4, 4]), n.weights(4, 2, 2, 2), n.input((1, 2, 2, 2))]
    x = n.node("TRANSPOSE_CONV", inputs, (1, 4, 4, 4), "TransposeConv", Padding=0, StrideW=2, StrideH=2)
    x = n.node("RESIZE_BILINEAR", [x, n.constant([5, 6])], (1, 5, 6, 4), "ResizeBilinear", AlignCorners=True)
    x = n.node("DEPTH_TO_SPACE", [x], (1, 10, 12, 1), "DepthToSpace", BlockSize=2)
    n.node("RESIZE_NEAREST_NEIGHBOR", [x, n.constant([3, 3])], (1, 3, 3, 1), "ResizeNearestNeighbor")


def views(n):
    x = n.node("PAD", [n.input((2, 3)), n.constant([[1, 1], [0, 1]])], (4, 4))
    x = n.node("TRANSPOSE", [x, n.constant([1, 0])], (4, 4))
    x = n.node("CONCATENATION", [x, x], (4, 8), "Concatenation", Axis=1)
    inputs = [x, *map(n.constant, ([0, 1], [4, 8], [1, 2]))]
    x = n.node("STRIDED_SLICE", inputs, (4, 4), "StridedSlice", BeginMask=1, EndMask=0, ShrinkAxisMask=0)
    x = n.node("RESHAPE", [x, n.constant([2, -1])], (2, 8), "Reshape", NewShape=np.int32([2, -1]))
    n.node("SPLIT", [n.constant(1), x], [n.tensor((2, 4)), n.tensor((2, 4))], "Split", NumSplits=2)


def more_views(n):
    x = n.node("TILE", [n.input((2, 3)), n.constant([2, 1])], (4, 3))
    x = n.node("MIRROR_PAD", [x, n.constant([[1, 1], [0, 1]])], (6, 4), "MirrorPad", Mode=0)
    x = n.node("SLICE", [x, n.constant([1, 0]), n.constant([2, -1])], (2, 4))
    x = n.node("PACK", [x, x], (2, 2, 4), "Pack", ValuesCount=2, Axis=0)
    x = n.node("EXPAND_DIMS", [x, n.constant(0)], (1, 2, 2, 4))
    x = n.node("SQUEEZE", [x], (2, 2, 4), "Squeeze", SqueezeDims=np.int32([0]))
    n.node("UNPACK", [x], [n.tensor((2, 4)), n.tensor((2, 4))], "Unpack", Num=2, Axis=1)


def text(n):
    ids = n.input((1, 3), "int32", ShapeSignature=np.int32([1, -1]))
    x = n.node("GATHER", [n.weights(5, 4), ids], (1, 3, 4), "Gather", Axis=0, BatchDims=0)
    x = n.node("FULLY_CONNECTED", [x, n.weights(4, 4), -1], (1, 3, 4), "FullyConnected", KeepNumDims=True)
    x = n.node("BATCH_MATMUL", [x, x], (1, 3, 3), "BatchMatMul", AdjX=False, AdjY=True)
    x = n.node("SOFTMAX", [x], (1, 3, 3), "Softmax", Beta=1.0)
    best = n.node("ARG_MAX", [x, n.constant(2)], [n.tensor((1, 3), "int32")], "ArgMax", OutputType=2)
    ends = [
        [Table("TensorMap", Name=name, TensorIndex=index)] for name, index in (("ids", ids), ("best", best))
    ]
    signature = Table("SignatureDef", Inputs=ends[0], Outputs=ends[1], SignatureKey="serve", SubgraphIndex=0)
    n.model["SignatureDefs"] = [signature]


def sizes(n):
    x = n.input((2, 3), ShapeSignature=np.int32([-1, 3]))
    shape = n.node("SHAPE", [x], [n.tensor((2,), "int32")], "Shape", OutType=2)
    x = n.node(
        "ADD", [x, n.node("FILL", [shape, n.weights()], (2, 3))], (2, 3), "Add", FusedActivationFunction=3
    )
    x = n.node("MUL", [x, n.node("RANGE", [n.constant(each, "float32") for each in (0, 3, 1)], (3,))], (2, 3))
    x = n.node("CUMSUM", [x, n.constant(1)], (2, 3), "Cumsum", Exclusive=True, Reverse=False)
    n.node("TOPK_V2", [x, n.constant(2)], [n.tensor((2, 2)), n.tensor((2, 2), "int32")])


def quantised(n):
    def result(*shape, scale=0.5, zero_point=-3):
        return [n.tensor(shape, "int8", scale, zero_point)]

    x = n.node("QUANTIZE", [n.input((1, 4, 4, 2), "uint8", 0.5, 125)], result(1, 4, 4, 2))
    w, bias = (
        n.weights(2, 3, 3, 2, dtype="int8", scale=[0.1, 0.2]),
        n.weights(2, dtype="int32", scale=[0.05, 0.1]),
    )
    y = n.node("CONV_2D", [x, w, bias], result(1, 4, 4, 2, scale=0.7), "Conv2D", **DILATED)
    x = n.node("ADD", [x, y], result(1, 4, 4, 2), "Add", FusedActivationFunction=0)
    n.node("AVERAGE_POOL_2D", [x], result(1, 2, 2, 2), "Pool2D", **POOL)


def quantised_head(n):
    inputs = [n.input((1, 8), "int8", 0.5, 3), n.weights(3, 8, dtype="int8", scale=0.1), -1]
    x = n.node("FULLY_CONNECTED", inputs, [n.tensor((1, 3), "int8", 0.4)], "FullyConnected", WeightsFormat=0)
    x = n.node("SOFTMAX", [x], [n.tensor((1, 3), "int8", 1 / 256, -128)], "Softmax", Beta=1.0)
    n.node("DEQUANTIZE", [x], (1, 3))


def sparse(n):
    rows = Table("DimensionMetadata", Format=0, DenseSize=3)
    columns = Table("DimensionMetadata", Format=1, ArraySegmentsType=1, ArrayIndicesType=3)
    columns["ArraySegments"] = Table("Int32Vector", Values=np.int32([0, 1, 1, 3]))
    columns["ArrayIndices"] = Table("Uint8Vector", Values=np.uint8([1, 0, 1]))
    levels = [rows, columns, Table("DimensionMetadata", Format=0, DenseSize=2)]
    sparsity = Table(
        "SparsityParameters", TraversalOrder=np.int32([0, 1, 2]), BlockMap=np.int32([1]), DimMetadata=levels
    )
    w = n.node("DENSIFY", [n.constant(range(6), "float32", (3, 4), Sparsity=sparsity)], (3, 4))
    n.node("PRELU", [n.input((3, 4)), w], (3, 4))


def variables(n):
    handle = n.node("VAR_HANDLE", [], [n.tensor((), "resource")], "VarHandle", Container="", SharedName="v")
    n.node("ASSIGN_VARIABLE", [handle, n.input((3,))], [])
    n.node("LOGISTIC", [n.node("READ_VARIABLE", [handle], (3,))], (3,))


def branches(n):
    main, x = n.graph, n.input((3,))
    for name in ("NEG", "ABS"):
        n.start_subgraph()
        n.node(name, [n.input((3,))], (3,))
    n.start_subgraph()
    handle = n.node("VAR_HANDLE", [], [n.tensor((), "resource")], "VarHandle", SharedName="v")
    n.node("ASSIGN_VARIABLE", [handle, n.weights(1)], [])
    n.graph = main
    n.node("CALL_ONCE", [], [], "CallOnce", InitSubgraphIndex=3)
    handle = n.node("VAR_HANDLE", [], [n.tensor((), "resource")], "VarHandle", SharedName="v")
    test = n.node("LESS", [n.node("READ_VARIABLE", [handle], (1,)), n.input((1,))], [n.tensor((1,), "bool")])
    n.node("IF", [test, x], (3,), "If", ThenSubgraphIndex=1, ElseSubgraphIndex=2)


def detections(n):
    inputs = [n.input((1, 5, 4)), n.input((1, 5, 3)), n.weights(5, 4)]
    n.node("CUSTOM", inputs, [n.tensor(()) for _ in range(4)])
    options = {
        "max_detections": 3,
        "max_classes_per_detection": 2,
        "num_classes": 2,
        "nms_iou_threshold": 0.5,
    }
    options |= {f"{each}_scale": 5.0 for each in "yxhw"} | {"use_regular_nms": False}
    n.model["OperatorCodes"][0]["CustomCode"] = "TFLite_Detection_PostProcess"
    n.graph["Operators"][0]["CustomOptions"] = np.frombuffer(flexbuffers.Dumps(options), np.uint8)


NETWORKS = [
    detections,
    branches,
    convolutions,
    pools,
    enlargements,
    views,
    more_views,
    text,
    sizes,
    quantised,
    quantised_head,
    sparse,
    variables,
]


def network(build):
    build(made := Network())
    return made.model


def _tables(value):
    if isinstance(value, Table):
        yield value
    if isinstance(value, Table | list):
        for each in value.values() if isinstance(value, Table) else value:
            yield from _tables(each)


def _changed(value, choose):
    if isinstance(value, np.ndarray):
        kind = choose.randrange(5) if value.size else 0
        if kind < 2:
            return np.resize(value, max(0, len(value) + (-1 if kind else choose.choice([1, 1, 2, 9]))))
        # Shapes, axes and pads are stored as bytes.
        items = value.view(np.int32) if value.dtype == np.uint8 and not value.size % 4 else value
        index = choose.randrange(items.size)
        items[index] = np.array(_changed(items[index].item(), choose)).astype(items.dtype)
        return value
    if isinstance(value, list):
        return [*value, *choose.sample(value, len(value) > 0)] if choose.randrange(2) else value[:-1]
    if isinstance(value, str):
        return choose.choice(["", "t0", "t1", "a\0\n"])
    if isinstance(value, bool):
        return not value
    if isinstance(value, float):
        return choose.choice(ODD_FLOATS)
    near = min(max(value + choose.choice([-1, 1]), -(1 << 31)), (1 << 31) - 1)
    return choose.choice([near, choose.randrange(12), choose.choice(EXTREMES)])


def change_a_field(model, choose):
    tables = [each for each in _tables(model) if each]
    # Settings get further into the product than structure does.
    weights = [4 if each.kind.endswith(("Options", "Buffer", "Parameters")) else 1 for each in tables]
    (table,) = choose.choices(tables, weights)
    name = choose.choice(list(table))
    if table.kind == "OperatorCode":
        code = choose.randrange(165)
        table.update(DeprecatedBuiltinCode=min(code, 127), BuiltinCode=code)
        return f"an operator becomes {code}"
    if isinstance(table[name], Table) or not choose.randrange(12):
        del table[name]
        return f"{table.kind}.{name} is dropped"
    table[name] = _changed(table[name], choose)
    return f"{table.kind}.{name} becomes {repr(table[name])[:60]}"


def damaged(contents, choose, places=None):
    """`places` are the offsets to choose from; by default, all."""
    data, place = bytearray(contents), choose.choice(places or range(len(contents)))
    kind = choose.randrange(6)
    if kind == 0:
        return contents[:place], f"cut at {place}"
    if kind < 3:
        data[place] ^= 1 << choose.randrange(8)
    else:
        place -= place % 4
        data[place : place + 4] = choose.choice([*EXTREMES, len(data), -place]).to_bytes(
            4, "little", signed=True
        )
    return bytes(data), f"the bytes at {place} become {data[place : place + 4].hex()}"


class Mutant(NamedTuple):
    contents: bytes
    story: list[str]


def mutant_of(seed):
    choose = random.Random(seed)
    build = NETWORKS[seed % len(NETWORKS)]
    model, changes = network(build), choose.choice([0, 0, 1, 1, 1, 2, 3])
    story = [build.__name__, *(change_a_field(model, choose) for _ in range(changes))]
    contents = serialised(model)
    if not changes:
        contents, told = damaged(contents, choose)
        story.append(told)
    return Mutant(contents, story)


def load_and_run(contents, largest=1 << 20):
    """For a confined child: on inputs of whatever shapes and types the model now asks for."""
    import inloco as il
    from tests.helpers.confined import Outcome

    try:
        program, feeds = il.load(contents, threads=1), {}
        for name, each in program.inputs.items():
            shape = [2 if isinstance(size, str) else size for size in each.shape]
            if np.prod(np.maximum(shape, 1), dtype=float) > largest:
                return Outcome("results", None)
            feeds[name] = np.resize(np.arange(4).astype(each.dtype), shape)
        program.run(feeds)
    except il.InlocoError as error:
        return Outcome("refusal", f"{type(error).__name__}: {error}")
    return Outcome("results", None)
