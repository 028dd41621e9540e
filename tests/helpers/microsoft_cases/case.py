"""One node of `com.microsoft`, with its operands."""

from dataclasses import dataclass, field

import numpy as np
from onnx import helper, numpy_helper, parser


@dataclass
class Weight:
    """An operand that is an initializer."""

    values: np.ndarray


@dataclass
class Case:
    operator: str
    # Arrays, weights, and None for one that is left out.
    operands: list
    attributes: dict = field(default_factory=dict)
    # An empty name leaves one out.
    outputs: tuple = ("y",)
    # How far a result may be from ONNX Runtime's: as a share of its greatest float, or in integer steps.
    tolerance: float = 1e-5
    steps: int = 0
    # ONNX's nodes that it stands for, in text form, if ONNX Runtime cannot run it. Operands are x0, x1...
    definition: str = ""

    def build(self):
        """The model and its feeds."""
        names = ["" if each is None else f"x{at}" for at, each in enumerate(self.operands)]
        given = {name: each for name, each in zip(names, self.operands, strict=True) if name}
        feeds = {name: np.asarray(each) for name, each in given.items() if not isinstance(each, Weight)}
        node = helper.make_node(
            self.operator, names, self.outputs, "culprit", domain="com.microsoft", **self.attributes
        )
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(each.dtype), each.shape)
            for name, each in feeds.items()
        ]
        weights = [
            numpy_helper.from_array(np.asarray(each.values), name)
            for name, each in given.items()
            if name not in feeds
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in self.outputs if name]
        graph = helper.make_graph([node], self.operator, inputs, outputs, weights)
        imports = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=imports, ir_version=10), feeds

    def for_onnx_runtime(self):
        model, feeds = self.build()
        if self.definition:
            del model.graph.node[:]
            model.graph.node.extend(parser.parse_graph(f"definition () => () {{ {self.definition} }}").node)
        return model, feeds


def floats(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def flags(rng, *names):
    return {name: int(rng.integers(2)) for name in names}
