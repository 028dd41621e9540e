"""Telling what a path is, when it is not the model that it was taken for."""

import re
from contextlib import suppress
from pathlib import Path

from inloco._base.errors import TORCH_COMPILE

_EXPORT = f"export the model to ONNX, or use {TORCH_COMPILE}"
# By how a file starts.
_KINDS = {
    rb"version https://git-lfs": "a Git LFS pointer; fetch the model with `git lfs pull`",
    rb"(?i)\s*<(!doctype|html)": "a web page; download the model by its raw link",
    rb"PK\x03\x04.{26}[^/]*/data\.pkl|\x80\x02\x8a\x0a": f"a PyTorch checkpoint; {_EXPORT}",
    rb'.{4}\0{4}\{\s*"': f"a safetensors file, with weights but no graph; {_EXPORT}",
    rb"PK\x03\x04|\0\0PK\x03\x04|\x1f\x8b": "an archive; unpack the model from it",
    rb"GGUF": "a GGUF file; use an ONNX export of the model",
    rb"\x89HDF": "an HDF5 file; convert the model to TFLite or ONNX",
    rb"\x89PNG|\xff\xd8\xff": "an image",
    rb"\Z": "empty",
}
_HEAD_BYTES = 512


def what_it_is(path: Path | None) -> str:
    """The end of a message that refuses the path. Empty if there is nothing to tell."""
    with suppress(OSError, ValueError):
        if path is not None and path.is_dir():
            models = sorted(each for end in ("onnx", "tflite") for each in path.glob(f"*.{end}"))
            return f"; name a model in it, such as {models[0]}" if models else ""
        # A second look at a pipe could wait for ever.
        if path is not None and path.is_file():
            with path.open("rb") as file:
                head = file.read(_HEAD_BYTES)
            for start, kind in _KINDS.items():
                if re.match(start, head, re.DOTALL):
                    return f". It is {kind}"
    return ""
