"""Finds a NaN that only the backward pass makes. Needs PyTorch.

The loss pulls points towards the nearest of some centres. The centres start at the first points, so a few
distances are 0. That is harmless in the forward pass, but a square root has no gradient there.
"""

import torch
from torch import nn

import inloco as il


class Distances(nn.Module):
    def __init__(self, centres: torch.Tensor) -> None:
        super().__init__()
        self.centres = nn.Parameter(centres.clone())

    def forward(self, points: torch.Tensor) -> torch.Tensor:
        squares = (points[:, None] - self.centres).square().sum(-1)
        return squares.sqrt()


class Clustering(nn.Module):
    def __init__(self, centres: torch.Tensor) -> None:
        super().__init__()
        self.distances = Distances(centres)

    def forward(self, points: torch.Tensor) -> torch.Tensor:
        return self.distances(points).amin(1).mean()


def main() -> None:
    torch.manual_seed(0)
    points = torch.randn(64, 8)
    model = Clustering(points[5:9])

    loss = model(points)
    loss.backward()
    spoilt = model.distances.centres.grad.isnan().sum()
    print(f"eager PyTorch: the loss is {loss:.3f}, and {spoilt} gradients are NaN")

    for check in (True, "nan"):
        checked = torch.compile(model, backend="inloco", options={"check_numerics": check})
        try:
            checked(points).backward()
        except il.NumericsError as error:
            print(f"With check_numerics={check!r}:\n{error}")


if __name__ == "__main__":
    main()
