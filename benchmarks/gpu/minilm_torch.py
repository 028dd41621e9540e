"""MiniLM in PyTorch, in two forms that share their weights."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.gpu.minilm_file import EPSILON, HEADS, INNER_WIDTH, LAYERS, WIDTH

# BERT's names for the parts of PyTorch's encoder layer.
PARTS = {
    "self_attn.in_proj_": [f"attention.self.{name}" for name in ("query", "key", "value")],
    "self_attn.out_proj.": ["attention.output.dense"],
    "norm1.": ["attention.output.LayerNorm"],
    "linear1.": ["intermediate.dense"],
    "linear2.": ["output.dense"],
    "norm2.": ["output.LayerNorm"],
}


class MiniLM(nn.Module):
    def __init__(self, weights: Mapping[str, np.ndarray]) -> None:
        super().__init__()
        self.words, self.kinds, self.positions = (
            nn.Parameter(torch.tensor(weights[f"embeddings.{name}_embeddings.weight"]))
            for name in ("word", "token_type", "position")
        )
        self.scale, self.bias = (
            nn.Parameter(torch.tensor(weights[f"embeddings.LayerNorm.{name}"])) for name in ("weight", "bias")
        )
        self.layers = nn.ModuleList()
        for number in range(LAYERS):
            layer = nn.TransformerEncoderLayer(
                WIDTH, HEADS, INNER_WIDTH, 0, "gelu", EPSILON, batch_first=True
            )
            state = {
                part + kind: np.concatenate(
                    [weights[f"encoder.layer.{number}.{name}.{kind}"] for name in names]
                )
                for part, names in PARTS.items()
                for kind in ("weight", "bias")
            }
            layer.load_state_dict({name: torch.tensor(each) for name, each in state.items()})
            self.layers.append(layer)
        self.eval()

    def _embedded(self, tokens: Tensor, kinds: Tensor) -> Tensor:
        x = functional.embedding(tokens, self.words) + functional.embedding(kinds, self.kinds)
        return functional.layer_norm(
            x + self.positions[: x.shape[1]], [WIDTH], self.scale, self.bias, EPSILON
        )

    def by_layers(self, tokens: Tensor, kept: Tensor, kinds: Tensor) -> Tensor:
        """Each layer is one native call."""
        x, hidden = self._embedded(tokens, kinds), kept == 0
        for layer in self.layers:
            x = layer(x, src_key_padding_mask=hidden)
        return x

    def by_operators(self, tokens: Tensor, kept: Tensor, kinds: Tensor) -> Tensor:
        x = self._embedded(tokens, kinds)
        mask = (1 - kept[:, None, None].to(x.dtype)) * torch.finfo(torch.float32).min
        for layer in self.layers:
            attention = layer.self_attn
            parts = functional.linear(x, attention.in_proj_weight, attention.in_proj_bias)
            query, key, value = parts.unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4).unbind()
            mixed = functional.scaled_dot_product_attention(query, key, value, mask)
            x = layer.norm1(attention.out_proj(mixed.transpose(1, 2).flatten(2)) + x)
            x = layer.norm2(layer.linear2(functional.gelu(layer.linear1(x))) + x)
        return x
