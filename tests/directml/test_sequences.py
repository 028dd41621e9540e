"""DirectML's recurrent layers and attention, against ONNX Runtime and NumPy."""

import numpy as np
import pytest
from scipy.special import softmax

import inloco as il
from tests.helpers.directml_calls import assert_near, by_onnx_runtime, call, compiled, floats, like, normal

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
TESTED = [*GATES, "MULTIHEAD_ATTENTION", "MULTIHEAD_ATTENTION1"]

ACTIVATIONS = {
    "Sigmoid": "ACTIVATION_SIGMOID",
    "Tanh": "ACTIVATION_TANH",
    "Softsign": "ACTIVATION_SOFTSIGN",
    "HardSigmoid": ("ACTIVATION_HARD_SIGMOID", {"Alpha": 0.25, "Beta": 0.375}),
}


def four_axes(shape):
    return (1,) * (4 - len(shape)) + shape


@pytest.mark.parametrize(
    ("direction", "is_full"), [("FORWARD", False), ("BACKWARD", False), ("BIDIRECTIONAL", True)]
)
@pytest.mark.parametrize("name", GATES)
@pytest.mark.sweep
def test_recurrent(name, direction, is_full):
    random, ways, width, is_lstm = normal(0), 1 + is_full, GATES[name] * 5, name == "LSTM"
    tensors = {
        "Input": random(4, 3, 2),
        "Weight": random(ways, width, 2),
        "Recurrence": random(ways, width, 5),
    }
    if is_full:
        tensors |= {"Bias": random(2, 2 * width), "SequenceLengths": np.array([4, 1, 3], "int32")}
        tensors |= {"HiddenInit": random(2, 3, 5)}
        tensors |= {"CellMemInit": random(2, 3, 5), "Peephole": random(2, 15)} if is_lstm else {}
    count = GATES[name] - (name != "RNN")
    names = ["HardSigmoid", "Tanh", "Softsign"][:count] + ["Sigmoid", "Softsign", "Tanh"][: count * is_full]
    fields, attributes = {}, {"direction": direction.lower().replace("backward", "reverse"), "hidden_size": 5}
    attributes |= {"activation_alpha": [0.25] * ways, "activation_beta": [0.375] * ways}
    if name == "GRU":
        fields["LinearBeforeReset"] = attributes["linear_before_reset"] = int(is_full)
    if is_lstm:
        is_coupled = direction == "BACKWARD"
        fields = {"ClipThreshold": 1.5, "UseClipThreshold": is_full, "CoupleInputForget": is_coupled}
        attributes |= {"input_forget": int(is_coupled)} | ({"clip": 1.5} if is_full else {})
    expected = by_onnx_runtime(name, list(tensors.values()), 2 + is_lstm, activations=names, **attributes)
    outputs = dict(zip(["Sequence", "Single", "CellSingle"], expected, strict=False))
    if not is_full:
        kept = "Sequence" if direction == "FORWARD" else "Single"
        outputs = {kept: outputs[kept]}
    for field, each in tensors.items():
        fields[f"{field}Tensor"] = each.reshape(four_axes(each.shape)).astype(
            "uint32" if "Len" in field else "float32"
        )
    fields |= {f"Output{field}Tensor": floats(*four_axes(each.shape)) for field, each in outputs.items()}
    results = call(name, Direction=direction, ActivationDescs=[ACTIVATIONS[each] for each in names], **fields)
    for result, wanted in zip(results if is_full else [results], outputs.values(), strict=True):
        assert_near(result, wanted.reshape(result.shape), 2e-5)


PLAIN = {"Scale": 0.5, "MaskFilterValue": -3, "MaskType": "NONE"}


def heads_first(x):
    return x.swapaxes(1, 2)


def joined(x):
    return x.reshape(*x.shape[:2], -1)


def attention(query, key, value, bias=0):
    """Of arrays (batch, positions, heads, features)."""
    key, value = (each.repeat(query.shape[2] // each.shape[2], 2) for each in (key, value))
    weights = softmax(np.einsum("bqhf,bkhf->bhqk", query.astype("float64"), key) * 0.5 + bias, -1)
    return joined(np.einsum("bhqk,bkhf->bqhf", weights, value))


@pytest.mark.parametrize("stacked", [(), ("Query", "Key"), ("Key", "Value"), ("Query", "Key", "Value")])
def test_stacked_operands(stacked):
    random = normal(1)
    operands, bias = dict(zip(("Query", "Key", "Value"), random(3, 2, 4, 3, 5), strict=True)), random(3, 3, 5)
    expected = attention(*map(np.add, operands.values(), bias))
    fields = {f"{role}Tensor": joined(each) for role, each in operands.items() if role not in stacked}
    if stacked:
        fields[f"Stacked{''.join(stacked)}Tensor"] = np.stack([operands[role] for role in stacked], 3)
    output = like(expected, "float32")
    result = call(
        "MULTIHEAD_ATTENTION", BiasTensor=bias.ravel(), OutputTensor=output, HeadCount=3, **fields, **PLAIN
    )
    assert_near(result, expected)


@pytest.mark.parametrize(
    ("mask_type", "mask", "kept"),
    [
        ("KEY_SEQUENCE_LENGTH", [[2, 5]], ["11000", "11111"]),
        ("KEY_SEQUENCE_END_START", [[3, 5], [1, 2]], ["01100", "00111"]),
        ("KEY_QUERY_SEQUENCE_LENGTH_START_END", [4, 1, 0, 2, 4, 0, 5, 10], ["11110", "10000"]),
        ("BOOLEAN", [[[[1, 0, 1, 0, 1]]], [[[0, 0, 1, 1, 0]]]], ["10101", "00110"]),
    ],
)
def test_masks_and_past(mask_type, mask, kept):
    random = normal(2)
    query, key, value, relative = (
        random(2, 2, 3, 4),
        random(2, 5, 3, 4),
        random(2, 5, 3, 6),
        random(2, 3, 2, 5),
    )
    penalty = np.array([[-3 * (each == "0") for each in row] for row in kept])[:, None, None]
    results = call(
        "MULTIHEAD_ATTENTION",
        QueryTensor=joined(query)[None],
        KeyTensor=joined(key[:, 2:]),
        ValueTensor=joined(value[:, 2:]),
        PastKeyTensor=heads_first(key[:, :2]),
        PastValueTensor=heads_first(value[:, :2]),
        MaskTensor=np.array(mask, "int32"),
        RelativePositionBiasTensor=relative,
        OutputTensor=floats(2, 2, 18),
        OutputPresentKeyTensor=like(heads_first(key)),
        OutputPresentValueTensor=like(heads_first(value)),
        HeadCount=3,
        **PLAIN | {"MaskType": mask_type},
    )
    expected = attention(query, key, value, relative + penalty), heads_first(key), heads_first(value)
    for result, wanted in zip(results, expected, strict=True):
        assert_near(result, wanted)


def grouped(query, key, value, **fields):
    fields |= {"QueryTensor": joined(query), "KeyTensor": joined(key), "ValueTensor": joined(value)}
    counts = {"QueryHeadCount": query.shape[2], "KeyValueHeadCount": key.shape[2]}
    return compiled("MULTIHEAD_ATTENTION1", OutputTensor=like(joined(query)), **fields, **counts, **PLAIN)


def test_shared_heads():
    random = normal(3)
    operands = random(2, 3, 6, 4), random(2, 5, 2, 4), random(2, 5, 2, 4)
    program, arrays = grouped(*operands)
    assert_near(program(*arrays), attention(*operands))


def test_caches_grow_in_place():
    random, lengths = normal(4), np.array([0, 3], "int32")
    query, (key, value) = random(2, 2, 4, 3), random(2, 2, 2, 2, 3)
    caches = [random(2, 2, 6, 3), random(2, 2, 6, 3)]
    wanted, expected = [], []
    for cache, new in zip(caches, (key, value), strict=True):
        cache[0], cache[1, :, 3:] = np.nan, np.nan
        wanted.append(cache.copy())
        wanted[-1][0, :, :2], wanted[-1][1, :, 3:5] = heads_first(new)
    for entry, past in enumerate(lengths):
        held = (heads_first(each)[entry, None, : past + 2] for each in wanted)
        expected.append(
            attention(query[entry, None], *held, np.triu(np.full((2, past + 2), -np.inf), past + 1))[0]
        )
    fields = {"PastKeyTensor": caches[0], "PastValueTensor": caches[1], "PastSequenceLengthsTensor": lengths}
    fields |= dict.fromkeys(["OutputPresentKeyTensor", "OutputPresentValueTensor"], like(caches[0]))
    (program, arrays), output = grouped(query, key, value, **fields), np.empty((2, 2, 12), "float32")
    program.bind(*arrays, out=(output, *caches)).dispatch()
    for result, each in zip((output, *caches), (expected, *wanted), strict=True):
        assert_near(result, each)
    for lengths[0] in (5, -1):
        with pytest.raises(il.BoundsError):
            program(*arrays)


VALID = {
    "RNN": {"InputTensor": floats(1, 4, 3, 2), "WeightTensor": floats(1, 1, 5, 2), "Direction": "FORWARD"}
    | {"RecurrenceTensor": floats(1, 1, 5, 5), "OutputSingleTensor": floats(1, 1, 3, 5)}
    | {"ActivationDescs": ["ACTIVATION_TANH"]},
    "MULTIHEAD_ATTENTION1": PLAIN
    | dict.fromkeys(["QueryTensor", "KeyTensor", "ValueTensor", "OutputTensor"], floats(2, 3, 8))
    | {"QueryHeadCount": 2, "KeyValueHeadCount": 2},
}


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("ActivationDescs", []),
        ("ActivationDescs", ["ACTIVATION_SOFTMAX"]),
        ("InputTensor", floats(2, 4, 3, 2)),
        ("WeightTensor", floats(1, 1, 5, 3)),
        ("HiddenInitTensor", floats(1, 1, 2, 5)),
        ("OutputSequenceTensor", floats(1, 4, 3, 5)),
        ("OutputSingleTensor", None),
        ("KeyTensor", None),
        ("KeyTensor", floats(2, 3, 6)),
        ("ValueTensor", floats(2, 4, 8)),
        ("ValueTensor", floats(2, 3, 7)),
        ("StackedKeyValueTensor", floats(2, 3, 2, 2, 4)),
        ("KeyValueHeadCount", 4),
        ("MaskType", "BOOLEAN"),
        ("RelativePositionBiasTensor", floats(3, 3)),
        ("PastKeyTensor", floats(2, 2, 1, 4)),
        ("PastSequenceLengthsTensor", np.zeros(2, "int32")),
        ("OutputPresentKeyTensor", floats(2, 2, 4, 4)),
    ],
)
def test_errors_name_the_field(field, value):
    is_recurrent = field in (*VALID["RNN"], "HiddenInitTensor", "OutputSequenceTensor")
    name = "RNN" if is_recurrent else "MULTIHEAD_ATTENTION1"
    with pytest.raises(il.InlocoError, match=field):
        compiled(name, **VALID[name] | {field: value})
