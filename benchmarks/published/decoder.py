"""A GPT-2 decoder with a past, node for node as exporters write one."""

from dataclasses import dataclass

import numpy as np
from onnx import numpy_helper, parser

_CONSTANTS = {
    **{f"at{axis}": np.int64(axis) for axis in range(3)},
    "zero": np.int64([0]),
    "one": np.int64([1]),
    "two": np.int64([2]),
    "three": np.int64([3]),
    "rest": np.int64([-1]),
    "one_two": np.int64([1, 2]),
    "unit": np.float32(1),
    "half": np.float32(0.5),
    "cube": np.float32(3),
    "bend": np.float32(0.044715),
    "gain": np.float32(np.sqrt(2 / np.pi)),
    "least": np.finfo(np.float32).min,
}


def _size(name, tensor, axis):
    """`name` is the size, and `names` a list of it."""
    return (
        f"{name}_of = Shape({tensor}) {name} = Gather({name}_of, at{axis}) {name}s = Unsqueeze({name}, zero)"
    )


def _linear(y, x, inner, outer):
    return f"""
        {_size(f"{y}_b", x, 0)} {_size(f"{y}_n", x, 1)}
        {y}_flat = Concat<axis=0>(rest, {inner}) {y}_rows = Reshape({x}, {y}_flat)
        {y}_sums = Gemm({y}_rows, {y}_w, {y}_bias)
        {y}_shape = Concat<axis=0>({y}_bs, {y}_ns, {outer}) {y} = Reshape({y}_sums, {y}_shape)"""


def _heads(y, x):
    return f"""
        {_size(f"{y}_b", x, 0)} {_size(f"{y}_n", x, 1)}
        {y}_shape = Concat<axis=0>({y}_bs, {y}_ns, heads, depth) {y}_split = Reshape({x}, {y}_shape)
        {y} = Transpose<perm=[0,2,1,3]>({y}_split)"""


def _norm(y, x):
    return f"{y} = LayerNormalization({x}, {y}_gain, {y}_bias)"


# Each layer has its number in the place of "@".
_LAYER = f"""
    {_norm("seen@", "x@")} {_linear("qkv@", "seen@", "width", "width3")}
    q@, k@, v@ = Split<axis=2>(qkv@, thirds)
    {_heads("query@", "q@")} {_heads("key@", "k@")} {_heads("value@", "v@")}
    present_key@ = Concat<axis=-2>(past_key@, key@) present_value@ = Concat<axis=-2>(past_value@, value@)
    turned@ = Transpose<perm=[0,1,3,2]>(present_key@) raw@ = MatMul(query@, turned@)
    value_shape@ = Shape(present_value@) depth@ = Gather(value_shape@, rest) real@ = Cast<to=1>(depth@)
    root@ = Pow(real@, half) scores@ = Div(raw@, root@)
    MASKING
    weights@ = Softmax<axis=-1>(padded@) mixed@ = MatMul(weights@, present_value@)
    back@ = Transpose<perm=[0,2,1,3]>(mixed@) {_size("back_b@", "back@", 0)} {_size("back_n@", "back@", 1)}
    merged_shape@ = Concat<axis=0>(back_b@s, back_n@s, width) merged@ = Reshape(back@, merged_shape@)
    {_linear("attended@", "merged@", "width", "width")} middle@ = Add(attended@, x@)
    {_norm("fed@", "middle@")} {_linear("wide@", "fed@", "width", "width4")}
    halved@ = Mul(wide@, half) cubed@ = Pow(wide@, cube) bent@ = Mul(cubed@, bend) sum@ = Add(wide@, bent@)
    scaled@ = Mul(sum@, gain) tanh@ = Tanh(scaled@) gate@ = Add(tanh@, unit) gelu@ = Mul(halved@, gate@)
    {_linear("narrow@", "gelu@", "width4", "width")} y@ = Add(middle@, narrow@)"""

# The two ways to hide later tokens: nodes at the start, and nodes in each layer.
_MASKS = {
    "sliced": (
        "",
        f"""
        {_size("asking@", "query@", 2)} {_size("known@", "present_key@", 2)} first@ = Sub(known@s, asking@s)
        rows@ = Slice(causal, first@, known@s, two) allowed@ = Slice(rows@, zero, known@s, three)
        masked@ = Where(allowed@, scores@, least) padded@ = Add(masked@, padding)""",
    ),
    "filled": (
        """
        square = Concat<axis=0>(lengths, lengths) zeros = ConstantOfShape(square) lows = Add(zeros, least)
        columns = Range(at0, length, at1) next = Add(columns, at1) limits = Unsqueeze(next, one)
        is_seen = Less(columns, limits) triangle = Where(is_seen, zeros, lows)
        before = Concat<axis=0>(lengths, pasts) open = ConstantOfShape(before)
        widened = Concat<axis=-1>(open, triangle) totals = Unsqueeze(total, zero)
        full = Concat<axis=0>(batchs, one, lengths, totals) is_rest = Equal(full, rest)
        wanted = Where(is_rest, one, full) repeated = Expand(widened, wanted)
        is_padding = Cast<to=9>(absent) hidden = Where(is_padding, least, repeated)""",
        "padded@ = Add(scores@, hidden)",
    ),
}

_START = f"""
    {_size("batch", "input_ids", 0)} {_size("length", "input_ids", 1)} {_size("past", "past_key0", 2)}
    ids_shape = Concat<axis=0>(rest, lengths) ids = Reshape(input_ids, ids_shape)
    total = Add(length, past) counted = Range(past, total, at1) listed = Unsqueeze(counted, zero)
    positions = Reshape(listed, ids_shape)
    mask_shape = Concat<axis=0>(batchs, rest) mask = Reshape(attention_mask, mask_shape)
    spread = Unsqueeze(mask, one_two) present = Cast<to=1>(spread) absent = Sub(unit, present)
    padding = Mul(absent, least)
    words = Gather(word_table, ids) places = Gather(place_table, positions) x0 = Add(words, places)"""


@dataclass(frozen=True)
class Decoder:
    """Takes `input_ids`, `attention_mask` and each layer's past keys and values.

    Gives `logits` and the present ones. The past and the new tokens are at most `positions` together.
    """

    layers: int = 2
    heads: int = 2
    depth: int = 16
    vocabulary: int = 50
    positions: int = 128
    # "sliced" from a table, or "filled" anew in each call.
    mask: str = "sliced"

    @property
    def pasts(self):
        return [f"past_{kind}{layer}" for layer in range(self.layers) for kind in ("key", "value")]

    def model(self):
        pasts = [f"float[batch,{self.heads},past,{self.depth}] {name}" for name in self.pasts]
        presents = [each.replace(",past,", ",total,").replace("past_", "present_") for each in pasts]
        start, masking = _MASKS[self.mask]
        body = _LAYER.replace("MASKING", masking)
        layers = " ".join(
            f"{body.replace('@', str(layer))} x{layer + 1} = Identity(y{layer})"
            for layer in range(self.layers)
        )
        model = parser.parse_model(f"""
            <ir_version: 10, opset_import: ["" : 18]> decoder
            (int64[batch,length] input_ids, int64[batch,total] attention_mask, {", ".join(pasts)})
            => (float[batch,length,{self.vocabulary}] logits, {", ".join(presents)})
            {{ {_START} {start} {layers} {_norm("last", f"x{self.layers}")} logits = MatMul(last, head) }}""")
        model.graph.initializer.extend(
            numpy_helper.from_array(np.asarray(array), name) for name, array in self._weights().items()
        )
        return model

    def feeds(self, batch, length, past, seed=0):
        """Random inputs. Rows after the first may start with padding."""
        random = np.random.default_rng(seed)
        padding = random.integers(0, past + 1, (batch, 1)) * (np.arange(batch) > 0)[:, None]
        shape = (batch, self.heads, past, self.depth)
        return {
            "input_ids": random.integers(0, self.vocabulary, (batch, length)),
            "attention_mask": (np.arange(past + length) >= padding).astype(np.int64),
            **{name: random.standard_normal(shape, np.float32) for name in self.pasts},
        }

    def _weights(self):
        random, width = np.random.default_rng(0), self.heads * self.depth
        sizes = {"heads": self.heads, "depth": self.depth, "width": width}
        sizes |= {"width3": 3 * width, "width4": 4 * width}
        shapes = {"word_table": (self.vocabulary, width), "place_table": (self.positions, width)}
        shapes["head"] = (width, self.vocabulary)
        norms = ["last"]
        for layer in range(self.layers):
            norms += [f"seen{layer}", f"fed{layer}"]
            for name, rows, columns in (("qkv", 1, 3), ("attended", 1, 1), ("wide", 1, 4), ("narrow", 4, 1)):
                shapes[f"{name}{layer}_w"] = (rows * width, columns * width)
                shapes[f"{name}{layer}_bias"] = (columns * width,)
        shapes |= {f"{name}_{part}": (width,) for name in norms for part in ("gain", "bias")}
        return {
            **_CONSTANTS,
            **{name: np.int64([size]) for name, size in sizes.items()},
            "thirds": np.int64([width] * 3),
            "causal": np.tri(self.positions, dtype=bool)[None, None],
            **{
                name: random.standard_normal(shape, np.float32) * shape[0] ** -0.5 + name.endswith("gain")
                for name, shape in shapes.items()
            },
        }
