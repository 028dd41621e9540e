import numpy as np

from tests.helpers.microsoft_cases.case import Case, Weight, floats, pick


def _maybe(rng, value, chance=0.5):
    return value if rng.random() < chance else None


def _settings(**attributes):
    return {name: value for name, value in attributes.items() if value is not None}


def _bias(rng, batch, heads, length, total):
    return _maybe(rng, floats(rng, pick(rng, 1, batch), pick(rng, 1, heads), length, total), 0.3)


def _mask(rng, batch, length, total, has_starts):
    """Every query keeps its first keys, as a row of nothing but -10000 rounds its scores coarsely."""
    ends = rng.integers(1, total + 1, batch)
    raw = rng.integers(-1, 3, pick(rng, (batch, total), (batch, length, total)))
    raw[..., 0] = 1
    long = np.concatenate([ends, np.arange(batch + 1) * length, np.arange(batch + 1) * total])
    forms = [ends, long, raw, raw, *[np.concatenate([ends, rng.integers(0, ends)])] * has_starts]
    return _maybe(rng, pick(rng, *forms).astype(np.int32), 0.7)


def _masking(rng, heads):
    return _settings(
        num_heads=heads,
        scale=_maybe(rng, 0.2),
        unidirectional=_maybe(rng, 1),
        mask_filter_value=pick(rng, None, -3.0, float(np.finfo(np.float32).min)),
    )


def _sizes(rng):
    """The batch, the heads, the new tokens and the head size."""
    return pick(rng, 1, 2, 3), pick(rng, 1, 2, 3), pick(rng, 1, 1, 3, 7, 19), pick(rng, 4, 8, 20)


def attention(rng):
    batch, heads, length, depth = _sizes(rng)
    attributes, held = _masking(rng, heads), pick(rng, None, None, 0, 5, 150)
    outputs = ("y", "present")[: 2 if held is not None else rng.integers(1, 3)]
    widths = [heads * depth] * 2 + [heads * (depth if len(outputs) > 1 else pick(rng, depth, 12))]
    if widths[1] != widths[2] or rng.random() < 0.3:
        attributes["qkv_hidden_sizes"] = widths
    total = length + (held or 0)
    operands = [
        floats(rng, batch, length, 10),
        pick(rng, Weight, np.asarray)(floats(rng, 10, sum(widths)) / 3),
        Weight(floats(rng, sum(widths))),
        _mask(rng, batch, length, total, "unidirectional" not in attributes),
        None if held is None else floats(rng, 2, batch, heads, held, depth),
        _bias(rng, batch, heads, length, total) if held is None else None,
    ]
    return Case("Attention", operands, attributes, outputs)


def multi_head_attention(rng):
    batch, heads, length, depth = _sizes(rng)
    attributes, form = _masking(rng, heads), pick(rng, "self", "past", "past", "cross", "in heads")
    added = length if form in ("self", "past") else pick(rng, 1, 6, 140)
    held = pick(rng, 0, 5, 150) if form == "past" else 0
    width = depth if form in ("past", "in heads") else pick(rng, depth, 12)
    operands = [
        floats(rng, batch, length, heads * depth),
        *(
            floats(
                rng, *((batch, heads, added, each) if form == "in heads" else (batch, added, heads * each))
            )
            for each in (depth, width)
        ),
        _maybe(rng, Weight(floats(rng, heads * (2 * depth + width)))),
        _mask(rng, batch, length, held + added, False),
        _bias(rng, batch, heads, length, held + added),
        *(floats(rng, batch, heads, held, depth) for _ in range(2 * (form == "past"))),
    ]
    outputs = ("y", "key", "value") if form == "past" else ("y",)
    return Case("MultiHeadAttention", operands, attributes, outputs)


def _tables(rng, rows, pairs):
    angles = rng.uniform(-3, 3, (rows, pairs)).astype(np.float32)
    return Weight(np.cos(angles)), Weight(np.sin(angles))


def group_query_attention(rng):
    groups, depth, length = pick(rng, 1, 2), pick(rng, 16, 32, 48), pick(rng, 1, 1, 1, 3, 7, 19)
    heads, is_first = groups * pick(rng, 1, 2, 3, 7), rng.random() < 0.3
    # ONNX Runtime goes on with a prompt for one sequence only.
    batch = pick(rng, 1, 2, 3) if is_first or length == 1 else 1
    before = np.zeros(batch, int) if is_first else rng.integers(1, pick(rng, 9, 300), batch)
    total = before.max() + length
    held = pick(rng, before.max(), total, total + 5)
    pasts = floats(rng, 2, batch, groups, held, depth)
    new = [floats(rng, batch, length, each * depth) for each in (heads, groups, groups)]
    rotates, shown = rng.random() < 0.7, pick(rng, None, None, None, 1, 2) if batch == 1 else None
    operands = [
        *pick(rng, new, [np.concatenate(new, 2), None, None]),
        *(pasts if held or rng.random() < 0.5 else (None, None)),
        np.int32(before + length - 1),
        pick(rng, Weight, np.asarray)(np.int32(total)),
        *(_tables(rng, total + 9, pick(rng, 8, depth // 2)) if rotates else (None, None)),
        _maybe(rng, rng.integers(0, 9, (batch, length)), 0.3 * rotates),
        _bias(rng, batch, heads, length, total),
        _maybe(rng, floats(rng, heads), 0.3),
    ]
    attributes = _settings(
        num_heads=heads,
        kv_num_heads=groups,
        scale=_maybe(rng, 0.2),
        softcap=_maybe(rng, 2.0, 0.3),
        do_rotary=int(rotates),
        rotary_interleaved=_maybe(rng, 1),
        smooth_softmax=_maybe(rng, 1, 0.3),
        qk_output=shown,
        **pick(rng, {}, {}, {"local_window_size": pick(rng, 1, 4, 140)}, {"causal": 0}),
    )
    return Case("GroupQueryAttention", operands, attributes, ("y", "key", "value", "qk")[: 3 + bool(shown)])


def rotary_embedding(rng):
    batch, heads, length, depth = _sizes(rng)
    turned = _maybe(rng, pick(rng, 2, depth))
    x = floats(rng, *pick(rng, (batch, heads, length, depth), (batch, length, heads * depth)))
    positions = rng.integers(0, 9, pick(rng, (1,), (batch, length)))
    attributes = _settings(
        interleaved=_maybe(rng, 1),
        rotary_embedding_dim=turned,
        num_heads=heads if turned else _maybe(rng, heads),
        is_packed_batching=_maybe(rng, 1, 0.2),
    )
    return Case("RotaryEmbedding", [x, positions, *_tables(rng, 30, (turned or depth) // 2)], attributes)


DRAWS = {
    "Attention": attention,
    "GroupQueryAttention": group_query_attention,
    "MultiHeadAttention": multi_head_attention,
    "RotaryEmbedding": rotary_embedding,
}
