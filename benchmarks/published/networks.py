"""The networks that `exports` writes, in PyTorch."""

from functools import partial
from itertools import pairwise

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional


def _convolution(inputs: int, outputs: int, size: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


def _two_convolutions(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(_convolution(inputs, outputs, 3), _convolution(outputs, outputs, 3))


class SegFormer(nn.Module):
    """B0, for 150 classes. Its encoder has the layers of PVTv2-B0."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = timm.create_model("pvt_v2_b0", features_only=True)
        self.projections = nn.ModuleList(
            nn.Linear(each, 256) for each in self.encoder.feature_info.channels()
        )
        self.head = nn.Sequential(_convolution(1024, 256, 1), nn.Conv2d(256, 150, 1))

    def forward(self, x: Tensor) -> Tensor:
        levels, resized = self.encoder(x), []
        for level, projection in zip(levels, self.projections, strict=True):
            projected = projection(level.flatten(2).mT).mT.unflatten(2, level.shape[2:])
            resized.append(functional.interpolate(projected, levels[0].shape[2:], mode="bilinear"))
        return self.head(torch.cat(resized[::-1], 1))


class UNet(nn.Module):
    """Five levels, of 32 to 512 channels."""

    def __init__(self) -> None:
        super().__init__()
        widths = (32, 64, 128, 256, 512)
        rising = list(pairwise(widths[::-1]))
        self.first = _two_convolutions(3, widths[0])
        self.down = nn.ModuleList(_two_convolutions(*each) for each in pairwise(widths))
        self.up = nn.ModuleList(nn.ConvTranspose2d(*each, 2, stride=2) for each in rising)
        self.joins = nn.ModuleList(_two_convolutions(*each) for each in rising)
        self.last = nn.Conv2d(widths[0], 2, 1)

    def forward(self, x: Tensor) -> Tensor:
        levels = [self.first(x)]
        for down in self.down:
            levels.append(down(functional.max_pool2d(levels[-1], 2)))
        x = levels.pop()
        for up, join in zip(self.up, self.joins, strict=True):
            x = join(torch.cat([levels.pop(), up(x)], 1))
        return self.last(x)


NETWORKS = {
    "vit": partial(timm.create_model, "vit_small_patch16_224"),
    "convnext": partial(timm.create_model, "convnext_tiny", ls_init_value=0.5),
    "efficientnet": partial(timm.create_model, "efficientnet_b0"),
    "densenet": partial(timm.create_model, "densenet121"),
    "segformer": SegFormer,
    "unet": UNet,
}


@torch.no_grad()
def seeded(name: str, side: int) -> nn.Module:
    torch.manual_seed(0)
    network = NETWORKS[name]()
    # The exporter would drop biases of 0 and scales of 1.
    for vector in (each for each in network.parameters() if each.ndim == 1):
        vector += 0.1 * torch.randn_like(vector)
    # Statistics from a real batch keep the activations near 1.
    torch.optim.swa_utils.update_bn([torch.randn(2, 3, side, side)], network)
    return network.eval()
