"""ONNX models that are mostly weights."""

import numpy as np
from onnx import helper, numpy_helper

from tests.helpers.onnx_models import parse

LAYERS = 8
# The shape of the input, the shape and type of each layer's weights, and its nodes.
KINDS = {
    "product": ((3, 300), (300, 300), "f4", "{y} = MatMul({x}, {w})"),
    "transposed": ((3, 300), (300, 300), "f4", "{y} = Gemm<transB=1>({x}, {w})"),
    "convolution": ((1, 96, 4, 4), (96, 96, 3, 3), "f4", "{y} = Conv<pads=[1,1,1,1]>({x}, {w})"),
    "grouped": ((1, 160, 4, 4), (160, 80, 3, 3), "f4", "{y} = Conv<pads=[1,1,1,1], group=2>({x}, {w})"),
    "scaled": (
        (1, 96, 4, 4),
        (96, 96, 3, 3),
        "f4",
        "c{y} = Conv<pads=[1,1,1,1]>({x}, {w}) s{y} = Constant<value_float=0.7>() {y} = Mul(c{y}, s{y})",
    ),
    "halves": ((3, 400), (400, 400), "f2", "c{y} = Cast<to=1>({w}) {y} = MatMul({x}, c{y})"),
    "bytes": (
        (3, 600),
        (600, 600),
        "i1",
        "q{y}, s{y}, z{y} = DynamicQuantizeLinear({x}) p{y} = MatMulInteger(q{y}, {w}, z{y})"
        "{y} = Cast<to=1>(p{y})",
    ),
}


def layered(kind, as_nodes=False):
    """A model, an input for it, and its weights."""
    shape, weight_shape, dtype, layer = KINDS[kind]
    random = np.random.default_rng(0)
    body = " ".join(layer.format(x=f"v{at}", w=f"w{at}", y=f"v{at + 1}") for at in range(LAYERS))
    declared = f"float[N,{','.join(map(str, shape[1:]))}]"
    model = parse(f"({declared} v0) => ({declared} v{LAYERS}) {{ {body} }}")
    spread = 15 if dtype == "i1" else 0.05
    arrays = [random.normal(0, spread, weight_shape).clip(-60, 60).astype(dtype) for _ in range(LAYERS)]
    for at, array in enumerate(arrays):
        # Values that are easily lost on the way back from panels.
        array.flat[:2] = 1e-44, -0.0
        tensor = numpy_helper.from_array(array, f"w{at}")
        if as_nodes:
            model.graph.node.insert(0, helper.make_node("Constant", [], [tensor.name], value=tensor))
        else:
            model.graph.initializer.append(tensor)
    return model, random.normal(size=shape).astype("f4"), arrays
