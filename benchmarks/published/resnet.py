"""timm's ResNet-18 as the graph that `torch.onnx.export` makes of it, written without PyTorch."""

from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from benchmarks.published.fetching import cached, from_hub

_NORM_EPSILON = 1e-5


def fetch() -> str:
    return cached("resnet18.a1_in1k.onnx", lambda _: _model().SerializeToString())


def _model() -> Any:
    from safetensors.numpy import load_file

    state = load_file(from_hub("timm/resnet18.a1_in1k", "model.safetensors"))
    nodes, weights = [], {name: state[name] for name in ("fc.weight", "fc.bias")}

    def node(operator: str, name: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def convolution(x: str, name: str, norm: str, stride: int = 1) -> str:
        # The exporter folds each batch normalisation into its convolution.
        scale = state[f"{norm}.weight"] / np.sqrt(state[f"{norm}.running_var"] + np.float32(_NORM_EPSILON))
        kernel = weights[f"{name}.weight"] = state[f"{name}.weight"] * scale[:, None, None, None]
        weights[f"{name}.bias"] = state[f"{norm}.bias"] - state[f"{norm}.running_mean"] * scale
        return node("Conv", name, x, f"{name}.weight", f"{name}.bias", **_window(kernel.shape[-1], stride))

    x = node("Relu", "act1", convolution("image", "conv1", "bn1", 2))
    x = node("MaxPool", "maxpool", x, **_window(3, 2))
    for block in (f"layer{layer}.{number}" for layer in range(1, 5) for number in range(2)):
        shrinks = f"{block}.downsample.0.weight" in state
        y = node("Relu", f"{block}.act1", convolution(x, f"{block}.conv1", f"{block}.bn1", 1 + shrinks))
        y = convolution(y, f"{block}.conv2", f"{block}.bn2")
        if shrinks:
            x = convolution(x, f"{block}.downsample.0", f"{block}.downsample.1", 2)
        x = node("Relu", f"{block}.act2", node("Add", f"{block}.add", y, x))
    x = node("Flatten", "flatten", node("GlobalAveragePool", "global_pool", x))
    node("Gemm", "logits", x, "fc.weight", "fc.bias", transB=1)
    graph = helper.make_graph(
        nodes,
        "resnet18",
        [helper.make_tensor_value_info("image", TensorProto.FLOAT, ["batch", 3, "height", "width"])],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", 1000])],
        [numpy_helper.from_array(values, name) for name, values in weights.items()],
    )
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


def _window(size: int, stride: int) -> dict[str, list[int]]:
    return {"kernel_shape": [size] * 2, "strides": [stride] * 2, "pads": [size // 2] * 4}
