"""Well-known vision networks with seeded random weights, as `torch.onnx.export` writes them."""

from pathlib import Path

from benchmarks.published.fetching import cached


def fetch(name: str, side: int) -> str:
    """`name` is one of `networks.NETWORKS`, and `side` that of its square images."""

    def export(folder: Path) -> bytes:
        import torch

        from benchmarks.published.networks import seeded

        images, path = torch.randn(1, 3, side, side), folder / "model.onnx"
        torch.onnx.export(
            seeded(name, side),
            (images,),
            path,
            input_names=["image"],
            output_names=["scores"],
            external_data=False,
            verbose=False,
        )
        return path.read_bytes()

    return cached(f"export-{name}.onnx", export)
