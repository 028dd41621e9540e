"""PyTorch modules with their inputs: four published models, and two small networks to train.

Those from transformers need a process with `environment_with(BUILDER)`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from benchmarks.published.fetching import from_hub
from benchmarks.published.language_models import GPT2

WORDS, CLASSES = 64, 10


class Model(NamedTuple):
    """The module takes tensors and gives one. `inputs` takes a batch size, and a length or side."""

    module: Callable[[], nn.Module]
    inputs: Callable[[int, int], tuple[torch.Tensor, ...]]


class Transformers(nn.Module):
    """One of that library's models, which gives only its first output."""

    def __init__(self, kind: str, name: str, **settings: Any) -> None:
        import transformers

        super().__init__()
        self.model = getattr(transformers, kind).from_pretrained(name, **settings)

    def forward(self, x: torch.Tensor, mask: torch.Tensor | None = None) -> Any:
        return (self.model(x) if mask is None else self.model(x, attention_mask=mask))[0]


def _convolution(channels: int, outputs: int, size: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(channels, outputs, size, stride, size // 2, bias=False)


class _Block(nn.Module):
    def __init__(self, channels: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // channels
        self.conv1, self.bn1 = _convolution(channels, outputs, 3, stride), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = _convolution(outputs, outputs, 3), nn.BatchNorm2d(outputs)
        shortcut = [_convolution(channels, outputs, 1, stride), nn.BatchNorm2d(outputs)] if stride > 1 else []
        self.downsample = nn.Sequential(*shortcut)

    def forward(self, x: torch.Tensor) -> Any:
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        return (y + self.downsample(x)).relu_()


class ResNet18(nn.Module):
    """With timm's weights, under its names."""

    def __init__(self) -> None:
        from safetensors.torch import load_file

        super().__init__()
        self.conv1, self.bn1, self.maxpool = (
            _convolution(3, 64, 7, 2),
            nn.BatchNorm2d(64),
            nn.MaxPool2d(3, 2, 1),
        )
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(_Block(max(width // 2, 64), width), _Block(width, width))
            for width in (64, 128, 256, 512)
        )
        self.global_pool, self.fc = nn.AdaptiveAvgPool2d(1), nn.Linear(512, 1000)
        self.load_state_dict(load_file(from_hub("timm/resnet18.a1_in1k", "model.safetensors")))

    def forward(self, x: torch.Tensor) -> Any:
        x = self.maxpool(self.bn1(self.conv1(x)).relu_())
        return self.fc(self.global_pool(self.layer4(self.layer3(self.layer2(self.layer1(x))))).flatten(1))


class SmallTransformer(nn.Module):
    """Gives the scores of each next word, along axis 1."""

    def __init__(self, width: int = 128, layers: int = 2, longest: int = 128) -> None:
        super().__init__()
        self.words, self.positions = nn.Embedding(WORDS, width), nn.Parameter(torch.randn(longest, width))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0, "gelu", batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.head = nn.Linear(width, WORDS)

    def forward(self, tokens: torch.Tensor) -> Any:
        x = self.words(tokens) + self.positions[: tokens.shape[1]]
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1])
        for layer in self.layers:
            x = layer(x, mask, is_causal=True)
        return self.head(x).mT


def small_convnet(width: int = 32) -> nn.Module:
    return nn.Sequential(
        *(_convolution(3, width, 3), nn.BatchNorm2d(width), nn.ReLU(), nn.MaxPool2d(2)),
        *(_convolution(width, 2 * width, 3), nn.BatchNorm2d(2 * width), nn.ReLU(), nn.AdaptiveAvgPool2d(2)),
        *(nn.Flatten(), nn.Dropout(0.2), nn.Linear(8 * width, CLASSES)),
    )


def _sentences(batch: int, length: int) -> tuple[torch.Tensor, ...]:
    """Each row has one more token of padding than the last."""
    mask = torch.arange(length) < (length - torch.arange(batch) % length)[:, None]
    return torch.randint(1000, 10000, (batch, length)), mask.long()


def _images(batch: int, side: int) -> tuple[torch.Tensor, ...]:
    return (torch.randn(batch, 3, side, side),)


MODELS = {
    "MiniLM": Model(lambda: Transformers("AutoModel", "sentence-transformers/all-MiniLM-L6-v2"), _sentences),
    "ResNet-18": Model(ResNet18, _images),
    "ViT": Model(
        lambda: Transformers("AutoModelForImageClassification", "google/vit-base-patch16-224"), _images
    ),
    "distilgpt2": Model(lambda: Transformers("AutoModelForCausalLM", GPT2, use_cache=False), _sentences),
    "small transformer": Model(SmallTransformer, lambda *shape: (torch.randint(WORDS, shape),)),
    "small convnet": Model(small_convnet, _images),
}
