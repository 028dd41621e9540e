"""The 8-bit operators.

Without VNNI, ONNX Runtime sums two products of bytes in 16 bits, which saturate. So signed weights stay
within 64 here. A result may be a step from its, as the two round products of scales in different orders.
"""

import numpy as np

from tests.helpers.microsoft_cases.attention import attention
from tests.helpers.microsoft_cases.case import Case, Weight, flags, floats, pick


def maybe(rng, value):
    return pick(rng, value, None)


def codes(rng, dtype, *shape):
    limits = np.iinfo(dtype)
    return rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)


def weights(rng, dtype, *shape):
    values = codes(rng, dtype, *shape)
    return values // 2 if dtype == np.int8 else values


def middle(rng, dtype, *shape):
    """A zero point that leaves room on both sides."""
    return np.asarray(rng.integers(-30, 30, shape) + 128 * (dtype == np.uint8), dtype)


def scales(rng, size, *shape):
    return np.asarray(size * rng.uniform(0.5, 2, shape), np.float32)


def parameters(rng, dtype, size=0.03, is_optional=False, is_constant=False):
    """A scale and a zero point, which are constants more often than not."""
    kind = Weight if is_constant else pick(rng, Weight, Weight, np.asarray)
    zero = kind(middle(rng, dtype))
    return [kind(scales(rng, size)), maybe(rng, zero) if is_optional else zero]


def byte_type(rng):
    return pick(rng, np.uint8, np.int8)


def _matmul_types(rng):
    return pick(rng, (np.uint8, np.uint8), (np.uint8, np.int8), (np.int8, np.int8))


def _broadcastable(rng, count):
    shape = rng.integers(1, 7, rng.integers(1, 4))
    return [np.where(rng.random(len(shape)) < 0.3, 1, shape)[rng.integers(2) :] for _ in range(count)]


def _binary(operator, size):
    def draw(rng):
        dtype, operands = byte_type(rng), []
        for shape in _broadcastable(rng, 2):
            operands += [codes(rng, dtype, *shape), *parameters(rng, dtype)]
        return Case(operator, operands + parameters(rng, dtype, size), steps=1)

    return draw


def _unary(rng, operator, size, **attributes):
    dtype = byte_type(rng)
    operands = [*parameters(rng, dtype, is_optional=True), *parameters(rng, dtype, size, True)]
    return Case(operator, [codes(rng, dtype, *rng.integers(1, 9, 2)), *operands], attributes, steps=1)


def _softmax(rng):
    dtype, shape = byte_type(rng), rng.integers(2, 6, rng.integers(2, 4))
    attributes = {"opset": pick(rng, 11, 13)} | pick(rng, {}, {"axis": int(rng.integers(-2, 2))})
    # ONNX Runtime rounds 1 / y_scale down, and wraps an int8 result that it should saturate.
    result = [
        Weight(np.float32(1 / pick(rng, 64, 128))),
        Weight(dtype(np.iinfo(dtype).min + rng.integers(9))),
    ]
    operands = [codes(rng, dtype, *shape), *parameters(rng, dtype, 0.01, True), *result]
    return Case("QLinearSoftmax", operands, attributes, steps=1)


def _where(rng):
    dtype, (condition, *shapes) = byte_type(rng), _broadcastable(rng, 3)
    operands = [rng.random(tuple(condition)) < np.full(condition, 0.5)]
    # ONNX Runtime crashes on scales that are inputs.
    for shape in shapes:
        operands += [codes(rng, dtype, *shape), *parameters(rng, dtype, is_constant=True)]
    return Case("QLinearWhere", operands + parameters(rng, dtype, is_constant=True))


def _concatenation(rng):
    dtype, shape, axis = byte_type(rng), rng.integers(1, 5, 3), int(rng.integers(-3, 3))
    operands = parameters(rng, dtype)
    for _ in range(rng.integers(2, 4)):
        shape[axis] = rng.integers(1, 5)
        operands += [codes(rng, dtype, *shape), *pick(rng, operands[:2], parameters(rng, dtype))]
    return Case("QLinearConcat", operands, {"axis": axis})


def _image(rng, dtype, channels, rank, channels_last):
    space = rng.integers(5, 9, rank)
    return codes(
        rng, dtype, rng.integers(1, 3), *([*space, channels] if channels_last else [channels, *space])
    )


def _window(rng, rank, may_dilate):
    attributes = {"kernel_shape": rng.integers(2, 4, rank).tolist()}
    attributes |= pick(rng, {}, {"strides": rng.integers(1, 3, rank).tolist()})
    if rng.random() < 0.3:
        return attributes | {"auto_pad": pick(rng, "SAME_UPPER", "SAME_LOWER", "VALID")}
    attributes |= pick(rng, {}, {"pads": rng.integers(0, 2, 2 * rank).tolist()})
    return attributes | pick(rng, {}, {"dilations": rng.integers(1, 3, rank).tolist()} if may_dilate else {})


def _average_pool(rng):
    dtype, rank = byte_type(rng), rng.integers(1, 4)
    attributes = _window(rng, rank, False) | flags(rng, "ceil_mode", "count_include_pad", "channels_last")
    x = _image(rng, dtype, 3, rank, attributes["channels_last"])
    operands = [x, *parameters(rng, dtype), *parameters(rng, dtype)]
    return Case("QLinearAveragePool", operands, attributes, steps=1)


def _global_average_pool(rng):
    dtype, attributes = byte_type(rng), flags(rng, "channels_last")
    x = _image(rng, dtype, rng.integers(1, 20), rng.integers(1, 4), attributes["channels_last"])
    operands = [x, *parameters(rng, dtype), *parameters(rng, dtype, 0.01)]
    return Case("QLinearGlobalAveragePool", operands, attributes, steps=1)


def _max_pool(rng):
    rank = rng.integers(1, 4)
    x = _image(rng, byte_type(rng), rng.integers(1, 20), rank, True)
    return Case("NhwcMaxPool", [x], _window(rng, rank, True) | flags(rng, "ceil_mode"))


def _conv(rng):
    (dtype, weight_type), rank, group = _matmul_types(rng), rng.integers(1, 3), pick(rng, 1, 1, 2, 8)
    depth, outputs = (1, 8) if group == 8 else (pick(rng, 3, 8), group * rng.integers(1, 9))
    attributes = _window(rng, rank, True) | flags(rng, "channels_last") | {"group": group}
    operands = [
        _image(rng, dtype, depth * group, rank, attributes["channels_last"]),
        *parameters(rng, dtype),
        Weight(weights(rng, weight_type, outputs, depth, *attributes["kernel_shape"])),
        Weight(scales(rng, 0.01, *pick(rng, (), (outputs,)))),
        Weight(pick(rng, middle(rng, weight_type), weight_type(0))),
        *parameters(rng, dtype, 0.3),
        maybe(rng, Weight(rng.integers(-9000, 9000, outputs, np.int32))),
    ]
    return Case("QLinearConv", operands, attributes, steps=1)


def _linear(operator):
    def draw(rng):
        dtype, shape = pick(rng, np.uint8, np.int8, np.uint16, np.int16), rng.integers(2, 6, 3)
        axis = pick(rng, None, 0, 1, -1)
        along = pick(rng, (), (shape[1 if axis is None else axis],))
        x = floats(rng, *shape) if operator == "QuantizeLinear" else codes(rng, dtype, *shape)
        operands = [x, scales(rng, 0.01, *along), maybe(rng, Weight(middle(rng, dtype, *along)))]
        return Case(operator, operands, {} if axis is None else {"axis": axis})

    return draw


def right_matrix(rng, dtype, depth, columns):
    """With its scale and zero point."""
    along = pick(rng, (), (columns,))
    values = pick(rng, Weight, Weight, np.asarray)(weights(rng, dtype, depth, columns))
    return values, Weight(scales(rng, 0.01, *along)), Weight(middle(rng, dtype, *along))


def _matmul(operator):
    def draw(rng):
        (dtype, weight_type), (depth, columns) = _matmul_types(rng), rng.integers(2, 20, 2)
        shape = (*rng.integers(1, 6, rng.integers(1, 3)), depth)
        b, b_scale, b_zero = right_matrix(rng, weight_type, depth, columns)
        last = [maybe(rng, b_zero), maybe(rng, Weight(floats(rng, columns)))]
        if operator == "DynamicQuantizeMatMul":
            return Case(operator, [floats(rng, *shape), b, b_scale, *last])
        a_scale, a_zero = parameters(rng, dtype, is_optional=True)
        both = pick(rng, [a_scale, b_scale], [b_scale, a_scale])
        return Case(operator, [codes(rng, dtype, *shape), b, *both, a_zero, *last])

    return draw


def _gemm(rng):
    (dtype, weight_type), (rows, depth, columns) = _matmul_types(rng), rng.integers(1, 20, 3)
    attributes = flags(rng, "transA", "transB") | pick(rng, {}, {"alpha": 0.7})
    a = codes(rng, dtype, *((depth, rows) if attributes["transA"] else (rows, depth)))
    _, *of_b = right_matrix(rng, weight_type, depth, columns)
    b = weights(rng, weight_type, *((columns, depth) if attributes["transB"] else (depth, columns)))
    c = rng.integers(-9000, 9000, pick(rng, (), (columns,), (rows, 1), (rows, columns)), np.int32)
    operands = [a, *parameters(rng, dtype), pick(rng, Weight(b), b), *of_b, maybe(rng, c)]
    return Case("QGemm", operands + pick(rng, [], parameters(rng, dtype, 0.2)), attributes, steps=1)


def _lstm(rng):
    dtype, direction = byte_type(rng), pick(rng, "forward", "reverse", "bidirectional")
    count, (steps, batch), (features, hidden) = (
        1 + (direction == "bidirectional"),
        rng.integers(1, 4, 2),
        rng.integers(2, 9, 2),
    )
    attributes = {"direction": direction, "hidden_size": int(hidden)} | flags(rng, "input_forget")
    attributes |= pick(rng, {}, {"clip": 1.5})
    named = {"activations": ["Sigmoid", "LeakyRelu", "Softsign"] * count, "activation_alpha": [0.2] * count}
    lengths = maybe(rng, rng.integers(1, steps + 1, batch, np.int32))
    operands = [
        floats(rng, steps, batch, features),
        *(Weight(weights(rng, dtype, count, depth, 4 * hidden)) for depth in (features, hidden)),
        maybe(rng, Weight(floats(rng, count, 8 * hidden))),
        lengths,
        *(maybe(rng, floats(rng, count, batch, hidden)) for _ in "hc"),
        maybe(rng, Weight(floats(rng, count, 3 * hidden))),
    ]
    for _ in "WR":
        shape = pick(rng, (count,), (count, 4 * hidden))
        operands += [
            Weight(scales(rng, 0.003, *shape)),
            Weight(np.full(shape, 120 * (dtype == np.uint8), dtype)),
        ]
    # With lengths, ONNX Runtime takes a scale from other rows, and so has other rounding errors of 8 bits.
    tolerance = 1e-4 if lengths is None else 3e-2
    outputs = pick(rng, ("y", "h", "c"), ("", "h"), ("y",))
    return Case("DynamicQuantizeLSTM", operands, attributes | pick(rng, {}, named), outputs, tolerance)


def _attention(rng):
    """A draw of Attention, with bytes for its input and weights."""
    case = attention(rng)
    while "qkv_hidden_sizes" in case.attributes:
        case = attention(rng)
    x, _, bias, mask, past, _ = case.operands
    matrix, scale, zero = right_matrix(rng, byte_type(rng), x.shape[2], len(bias.values))
    x_scale, x_zero = parameters(rng, np.uint8, 0.003, True)
    operands = [
        codes(rng, np.uint8, *x.shape),
        matrix,
        bias,
        x_scale,
        scale,
        mask,
        x_zero,
        maybe(rng, zero),
        past,
    ]
    return Case("QAttention", operands, case.attributes, case.outputs)


def _embedding(rng):
    dtype, shape, width = byte_type(rng), rng.integers(1, 6, 2), rng.integers(2, 20)
    stored = [Weight(codes(rng, dtype, *rows, width)) for rows in ([9], [6], [2], [], [])]
    steps, zeros = map(list, zip(*(parameters(rng, dtype) for _ in stored), strict=True))
    ids, segments, mask = (rng.integers(0, count, shape, np.int32) for count in (9, 2, 2))
    if rng.integers(2):
        segments = stored[2] = steps[2] = zeros[2] = None
    operands = [ids, segments, *stored, maybe(rng, mask), *steps, *zeros]
    return Case("QEmbedLayerNormalization", operands, pick(rng, {}, {"epsilon": 0.1}), ("y", "counts"))


DRAWS = {
    "QuantizeLinear": _linear("QuantizeLinear"),
    "DequantizeLinear": _linear("DequantizeLinear"),
    "QLinearAdd": _binary("QLinearAdd", 0.04),
    "QLinearMul": _binary("QLinearMul", 0.07),
    "QLinearSigmoid": lambda rng: _unary(rng, "QLinearSigmoid", 0.01),
    "QLinearLeakyRelu": lambda rng: _unary(rng, "QLinearLeakyRelu", 0.03, **pick(rng, {}, {"alpha": 0.3})),
    "QLinearSoftmax": _softmax,
    "QLinearWhere": _where,
    "QLinearConcat": _concatenation,
    "QLinearAveragePool": _average_pool,
    "QLinearGlobalAveragePool": _global_average_pool,
    "NhwcMaxPool": _max_pool,
    "QLinearConv": _conv,
    "MatMulIntegerToFloat": _matmul("MatMulIntegerToFloat"),
    "DynamicQuantizeMatMul": _matmul("DynamicQuantizeMatMul"),
    "QGemm": _gemm,
    "DynamicQuantizeLSTM": _lstm,
    "QAttention": _attention,
    "QEmbedLayerNormalization": _embedding,
}
