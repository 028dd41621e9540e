from functools import partial

import numpy as np

from tests.helpers.microsoft_cases.case import Case, Weight, flags, floats

AFTER_GEMM = {
    **dict.fromkeys(("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"), ()),
    **dict.fromkeys(("Celu", "Elu", "LeakyRelu", "ThresholdedRelu"), ("alpha",)),
    **dict.fromkeys(("HardSigmoid", "ParametricSoftplus", "ScaledTanh"), ("alpha", "beta")),
    "Selu": ("alpha", "gamma"),
}
AFTER_CONV = {
    **dict.fromkeys((None, "HardSwish", "Relu", "Sigmoid", "Tanh")),
    "Clip": [-0.5, 1.5],
    "HardSigmoid": [0.3, 0.4],
    "LeakyRelu": [0.2],
}


def matmul(operator, rng):
    rows, depth, columns = rng.integers(2, 9, 3)
    batch = rng.integers(1, 4, rng.integers(3))
    attributes = flags(rng, "transA", "transB") | {"alpha": rng.choice([1, 0.125, -3])}
    if operator == "FusedMatMul" and len(batch):
        attributes |= flags(rng, "transBatchA", "transBatchB")

    def operand(name, *sizes):
        if not (attributes.get("transBatchA") or attributes.get("transBatchB")) and rng.random() < 0.3:
            x = floats(rng, *sizes) if name == "B" else floats(rng, depth)
        else:
            x = floats(rng, *batch, *sizes)
        x = x.mT if attributes[f"trans{name}"] and x.ndim > 1 else x
        return np.ascontiguousarray(np.moveaxis(x, -2, 0) if attributes.get(f"transBatch{name}") else x)

    a, b = operand("A", rows, depth), operand("B", depth, columns)
    return Case(operator, [a, Weight(b) if rng.random() < 0.5 else b], attributes)


def gemm(rng):
    rows, depth, columns = rng.integers(3, 9, 3)
    activation = str(rng.choice(list(AFTER_GEMM)))
    attributes = flags(rng, "transA", "transB") | {"activation": activation}
    attributes |= {"alpha": rng.choice([1, 0.5]), "beta": rng.choice([1, 0, -2.0])}
    attributes |= {f"activation_{name}": rng.uniform(0.2, 1.2) for name in AFTER_GEMM[activation]}
    a = floats(rng, *(depth, rows) if attributes["transA"] else (rows, depth))
    b = floats(rng, *(columns, depth) if attributes["transB"] else (depth, columns))
    c = [None, floats(rng, columns), floats(rng, rows, 1), floats(rng, rows, columns)][rng.integers(4)]
    return Case("FusedGemm", [a, Weight(b), c], attributes)


def conv(rng):
    rank, group, batch = rng.integers(1, 3, 3)
    inputs, outputs = rng.integers(1, 4, 2)
    space, window = rng.integers(5, 8, rank), rng.integers(1, 4, rank)
    strides, dilations = rng.integers(1, 3, (2, rank))
    activation = rng.choice(list(AFTER_CONV))
    attributes = {"activation": activation, "activation_params": AFTER_CONV[activation]}
    attributes |= {"group": group, "strides": strides, "kernel_shape": window}
    if rng.random() < 0.3:
        attributes["auto_pad"], sizes = str(rng.choice(["SAME_UPPER", "SAME_LOWER"])), -(-space // strides)
        attributes["kernel_shape"] = window = np.maximum(window, strides)
    else:
        pads = rng.integers(0, 2, (2, rank))
        attributes |= {"pads": pads.ravel(), "dilations": dilations}
        sizes = (space + pads.sum(0) - (window - 1) * dilations - 1) // strides + 1
    x, w = floats(rng, batch, group * inputs, *space), floats(rng, group * outputs, inputs, *window)
    bias = Weight(floats(rng, len(w))) if rng.random() < 0.6 else None
    addend = floats(rng, batch, len(w), *sizes) if rng.random() < 0.5 else None
    return Case("FusedConv", [x, Weight(w), bias, addend], attributes)


DRAWS = {
    "FusedMatMul": partial(matmul, "FusedMatMul"),
    "TransposeMatMul": partial(matmul, "TransposeMatMul"),
    "FusedGemm": gemm,
    "FusedConv": conv,
}
