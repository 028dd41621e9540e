"""Putting a new model on disk, and knowing the files of the one that it comes from."""

from __future__ import annotations

import secrets
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import onnx
from onnx import TensorProto, numpy_helper

from inloco._base.destinations import temporary_beside
from inloco._base.dtypes import Array
from inloco._onnx.files import ModelFile
from inloco._onnx.structure import subgraphs, with_nested
from inloco._onnx.tensors import external_entries

# A protobuf message holds 2 GiB at most. Weights beyond this go into a second file.
_INLINE_BYTES = 1800 << 20
# Shapes and axes must stay where type inference can read them.
_SMALL_BYTES = 1024


def files_of(file: ModelFile) -> list[Path]:
    """The model's own file, and every one that its tensors name."""
    if file.path is None:
        return []
    proto = file.proto
    nodes = list(with_nested([*proto.graph.node, *(node for each in proto.functions for node in each.node)]))
    graphs = [proto.graph, *(graph for node in nodes for graph in subgraphs(node))]
    attributes = [each for node in nodes for each in node.attribute]
    attributes += [each for function in proto.functions for each in function.attribute_proto]
    sparse = [*(each for graph in graphs for each in graph.sparse_initializer)]
    sparse += [each.sparse_tensor for each in attributes]
    tensors: Iterable[TensorProto] = [
        *(each for graph in graphs for each in graph.initializer),
        *(each for attribute in attributes for each in (attribute.t, *attribute.tensors)),
        *(part for each in sparse for part in (each.values, each.indices)),
    ]
    locations = {external_entries(each).get("location", "") for each in tensors}
    return [file.path, *(file.path.parent / each for each in sorted(locations) if each and "\0" not in each)]


class Draft:
    """A model on its way to a destination, in the folder where it will lie."""

    def __init__(self, path: Path, destination: Path) -> None:
        self.path, self._destination, self._room, self._is_kept = path, destination, _INLINE_BYTES, False
        # A new name each time, so that the model that is being replaced keeps its own data until it is gone.
        self._data = destination.with_name(f"{destination.name}.{secrets.token_hex(4)}.data")

    def store(self, array: Array, name: str) -> TensorProto:
        tensor = numpy_helper.from_array(array, name)
        if array.nbytes <= max(self._room, _SMALL_BYTES):
            self._room -= array.nbytes
            return tensor
        with self._data.open("ab") as stream:
            entries = {"location": self._data.name, "offset": stream.tell(), "length": array.nbytes}
            stream.write(tensor.raw_data)
        tensor.ClearField("raw_data")
        tensor.data_location = TensorProto.EXTERNAL
        for key, value in entries.items():
            tensor.external_data.add(key=key, value=str(value))
        return tensor

    def write(self, model: onnx.ModelProto) -> None:
        self.path.write_bytes(model.SerializeToString())

    def why_invalid(self) -> str | None:
        """What `onnx.checker` has against it."""
        try:
            onnx.checker.check_model(self.path, full_check=True)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError) as error:
            return " ".join(str(error).split())
        return None

    def keep(self) -> None:
        """Puts it in the destination's place."""
        self._is_kept = True
        self.path.replace(self._destination)

    def close(self) -> None:
        if not self._is_kept or self.path.exists():
            with suppress(OSError):
                self._data.unlink()


@contextmanager
def drafting(destination: Path) -> Iterator[Draft]:
    """Unless the draft is kept, nothing has changed afterwards."""
    with temporary_beside(destination) as path, closing(Draft(path, destination)) as draft:
        yield draft
