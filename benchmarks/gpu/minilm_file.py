"""MiniLM as an ONNX model, with no download."""

from contextlib import suppress
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

WORDS, POSITIONS, WIDTH, HEADS, INNER_WIDTH, LAYERS, EPSILON = 30522, 512, 384, 12, 1536, 6, 1e-12
INPUTS, OUTPUT = ("input_ids", "attention_mask", "token_type_ids"), "last_hidden_state"


def published() -> onnx.ModelProto | None:
    """If it is in the cache already."""
    with suppress(ModuleNotFoundError):
        from huggingface_hub import try_to_load_from_cache

        if isinstance(path := try_to_load_from_cache("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), str):
            return onnx.load(path)
    return None


def weights_of(model: onnx.ModelProto) -> dict[str, np.ndarray]:
    """By BERT's names. The file leaves a dense layer's matrix unnamed, so it is found by the bias."""
    weights = {each.name: numpy_helper.to_array(each) for each in model.graph.initializer}
    matrices = {node.output[0]: node.input[1] for node in model.graph.node if node.op_type == "MatMul"}
    for node in model.graph.node:
        if node.op_type == "Add" and node.input[0].endswith(".bias"):
            weights[node.input[0].replace(".bias", ".weight")] = weights[matrices[node.input[1]]].T
    return weights


class _Builder:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[onnx.TensorProto] = []
        self._random = np.random.default_rng(0)

    def __call__(self, operator: str, *inputs: str | float | list[int], **attributes: Any) -> str:
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        self.nodes.append(helper.make_node(operator, names, [f"value{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def _constant(self, value: float | list[int]) -> str:
        array = np.array(value, np.int64 if isinstance(value, list) else np.float32)
        return self("Constant", value=numpy_helper.from_array(array))

    def weight(self, name: str, *shape: int, mean: float = 0) -> str:
        values = self._random.standard_normal(shape, np.float32) * 0.05 + mean
        self.weights.append(numpy_helper.from_array(values, name))
        return name

    def dense(self, x: str, name: str, inputs: int = WIDTH, outputs: int = WIDTH) -> str:
        product = self("MatMul", x, self.weight(f"{name}.matrix", inputs, outputs))
        return self("Add", self.weight(f"{name}.bias", outputs), product)

    def norm(self, x: str, name: str) -> str:
        centred = self("Sub", x, self("ReduceMean", x, axes=[-1]))
        spread = self("Sqrt", self("Add", self("ReduceMean", self("Pow", centred, 2), axes=[-1]), EPSILON))
        scaled = self(
            "Mul", self("Div", centred, spread), self.weight(f"{name}.LayerNorm.weight", WIDTH, mean=1)
        )
        return self("Add", scaled, self.weight(f"{name}.LayerNorm.bias", WIDTH))

    def layer(self, x: str, mask: str, name: str) -> str:
        def heads(part: str, order: list[int]) -> str:
            split = self(
                "Reshape", self.dense(x, f"{name}.attention.self.{part}"), [0, 0, HEADS, WIDTH // HEADS]
            )
            return self("Transpose", split, perm=order)

        scores = self("MatMul", heads("query", [0, 2, 1, 3]), heads("key", [0, 2, 3, 1]))
        shares = self("Softmax", self("Add", self("Div", scores, (WIDTH // HEADS) ** 0.5), mask), axis=3)
        mixed = self("Transpose", self("MatMul", shares, heads("value", [0, 2, 1, 3])), perm=[0, 2, 1, 3])
        attended = self.dense(self("Reshape", mixed, [0, 0, WIDTH]), f"{name}.attention.output.dense")
        x = self.norm(self("Add", attended, x), f"{name}.attention.output")
        inner = self.dense(x, f"{name}.intermediate.dense", outputs=INNER_WIDTH)
        inner = self("Mul", self("Mul", inner, self("Add", self("Erf", self("Div", inner, 2**0.5)), 1)), 0.5)
        return self.norm(
            self("Add", self.dense(inner, f"{name}.output.dense", INNER_WIDTH), x), f"{name}.output"
        )


def seeded() -> onnx.ModelProto:
    """The published file's arithmetic, operator by operator, with random weights."""
    node = _Builder()
    tokens, kept, kinds = INPUTS
    hidden = node("Sub", 1, node("Cast", node("Unsqueeze", kept, axes=[1, 2]), to=TensorProto.FLOAT))
    mask = node("Mul", hidden, float(np.finfo(np.float32).min))
    word_table, kind_table, position_table = (
        node.weight(f"embeddings.{name}_embeddings.weight", count, WIDTH)
        for name, count in (("word", WORDS), ("token_type", 2), ("position", POSITIONS))
    )
    positions = node("Slice", [list(range(POSITIONS))], [0], node("Gather", node("Shape", tokens), [1]), [1])
    x = node("Add", node("Gather", word_table, tokens), node("Gather", kind_table, kinds))
    x = node.norm(node("Add", x, node("Gather", position_table, positions)), "embeddings")
    for number in range(LAYERS):
        x = node.layer(x, mask, f"encoder.layer.{number}")
    node.nodes[-1].output[0] = OUTPUT
    inputs = [helper.make_tensor_value_info(name, TensorProto.INT64, ["batch", "length"]) for name in INPUTS]
    output = helper.make_tensor_value_info(OUTPUT, TensorProto.FLOAT, ["batch", "length", WIDTH])
    graph = helper.make_graph(node.nodes, "MiniLM", inputs, [output], node.weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 11)], ir_version=6)
