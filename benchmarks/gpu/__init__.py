"""The GPU back end's tests, and its speed beside PyTorch's: `python -m benchmarks.gpu`."""
