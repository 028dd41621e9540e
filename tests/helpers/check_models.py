"""Small models and inputs for the tests of `check`."""

import numpy as np
import onnx

NORM = """(float[n, 8] x) => (float[n, 8] y) <float two = {2}, float epsilon = {1e-12}> {
    [square] s = Pow(x, two)
    [mean] m = ReduceMean<axes = [1]>(s)
    [shift] e = Add(m, epsilon)
    [root] r = Sqrt(e)
    [scale] y = Div(x, r)
}"""
LOOP = """(float[4] x, int64 n) => (float[4] y, float[n, 4] rows) <float ten = {10}> {
    [loop] y, rows = Loop(n, , x) <body = body (int64 i, bool go, float[4] old)
        => (bool again, float[4] new, float[4] row) {
        again = Identity(go)
        [grow] new = Mul(old, ten)
        row = Neg(old)
    }>
}"""
BRANCH = """(float[4] x, bool which) => (float[4] y) {
    [choice] y = If(which) <
        then_branch = first () => (float[4] a) { a = Exp(x) },
        else_branch = second () => (float[4] b) <float huge = {3e6}> { b = Div(x, huge) }>
}"""
LARGE = np.float32([[300, -290, 310]])
HOSTILE = ["<script>alert(1)</script>", "</script><!--", "[red]alarm[/red]", "\x1b[31m\r\u202ered", "$data"]
SPELLED = [*HOSTILE[:3], "\\x1b[31m\\r\\u202ered", "$data"]


def floats(*values):
    return np.array(values, np.float32)


def rows(scale, count=3, seed=0):
    return {"x": np.random.default_rng(seed).normal(scale, scale / 30, (count, 8)).astype(np.float32)}


def hostile_model():
    """Each node overflows float16 by itself."""
    nodes = [onnx.helper.make_node("Mul", ["x", "x"], [f"{name}_output"], name=name) for name in HOSTILE]
    x, *outputs = (
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, 3])
        for name in ["x", *(each.output[0] for each in nodes)]
    )
    graph = onnx.helper.make_graph(nodes, "hostile", [x], outputs)
    return onnx.helper.make_model(graph, ir_version=10, opset_imports=[onnx.helper.make_opsetid("", 18)])
