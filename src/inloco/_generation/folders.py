"""Finding a language model's files, on disk or on the Hugging Face Hub."""

from __future__ import annotations

import glob
import json
import os
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path, PurePosixPath
from types import ModuleType
from typing import Any

from inloco._base.errors import ArgumentError, ModelError, UnsupportedError
from inloco._base.forks import imported
from inloco._dispatch.model_files import external_file

GENAI_CONFIG = "genai_config.json"
_CONFIGS = (GENAI_CONFIG, "config.json")
_COMPANIONS = (
    *(*_CONFIGS, "generation_config.json", "chat_template.jinja"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
)
# What Optimum writes, the best first.
_USUAL_FILES = (
    *("model.onnx", "onnx/model.onnx"),
    *("decoder_model_merged.onnx", "onnx/decoder_model_merged.onnx"),
)
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
# Repositories keep their variants in folders such as cpu_and_mobile/cpu-int4.
_SEARCHED = ("*.onnx", "*/*.onnx", "*/*/*.onnx")


def extra(name: str) -> ModuleType:
    """A library that only `inloco[generation]` installs."""
    require_extra(name)
    return imported(name)


def require_extra(name: str) -> None:
    if find_spec(name) is None:
        raise UnsupportedError(f"this needs {name}; install it with: pip install 'inloco[generation]'")


@dataclass(frozen=True)
class Folder:
    root: Path
    # The ONNX file, from the root.
    file: PurePosixPath

    @property
    def model(self) -> Path:
        return self.root / self.file

    def text(self, name: str) -> str | None:
        """That of the nearest file of this name, from beside the model up to the root."""
        paths = (self.root / each / name for each in self.file.parents)
        return next((_read(each) for each in paths if each.is_file()), None)

    def json(self, name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        return _parsed(self.text(name) or "{}", name)


def find_folder(source: str | os.PathLike[str], file: str | None) -> Folder:
    if not isinstance(source, str | os.PathLike):
        raise ArgumentError(f"a language model is a path or a hub name, not a {type(source).__name__}")
    if not (file is None or (isinstance(file, str) and _stays_inside(file))):
        raise ArgumentError(f"file= must be a path within the model's folder, not {file!r}")
    path = Path(os.fsdecode(source))
    if os.path.isdir(path):
        return _on_disk(path.absolute(), file)
    if os.path.isfile(path):
        if file is not None:
            raise ArgumentError(f"{path} is a file, so it takes no further choice of one")
        return _around(path.absolute())
    if isinstance(source, str) and _HUB_NAME.fullmatch(source) and not path.parent.exists():
        return _from_hub(source, file)
    raise ModelError(f"there is no folder {path}")


def _around(model: Path) -> Folder:
    """The nearest folder that has a config, no further up than a search would go down."""
    folders = model.parents[: len(_SEARCHED)]
    root = next((each for each in folders if any(os.path.isfile(each / it) for it in _CONFIGS)), model.parent)
    return Folder(root, PurePosixPath(model.relative_to(root).as_posix()))


def _on_disk(root: Path, file: str | None) -> Folder:
    found = (each for pattern in _SEARCHED for each in root.glob(pattern))
    names = {each.relative_to(root).as_posix() for each in found}
    names |= {each for each in (GENAI_CONFIG, file) if each and os.path.isfile(root / each)}
    return Folder(root, _chosen(str(root), names, file, lambda: root / GENAI_CONFIG))


def _from_hub(repository: str, file: str | None) -> Folder:
    """Downloads one of its models, and no other. If the hub cannot be reached, earlier downloads serve."""
    hub = extra("huggingface_hub")
    with _downloading(repository):
        try:
            names = hub.list_repo_files(repository)
        except Exception:
            with suppress(OSError):
                return _on_disk(
                    Path(hub.snapshot_download(repository, local_files_only=True, allow_patterns=[])), file
                )
            raise
        chosen = _chosen(repository, names, file, lambda: Path(hub.hf_hub_download(repository, GENAI_CONFIG)))
        wanted = [glob.escape(str(folder / name)) for folder in chosen.parents for name in _COMPANIONS]
        # External data has the model's name and a suffix, such as ".data" or "_data_1".
        root = hub.snapshot_download(repository, allow_patterns=[*wanted, f"{glob.escape(str(chosen))}*"])
    return Folder(Path(root), chosen)


@contextmanager
def _downloading(repository: str) -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    # The errors of the hub's library and of its HTTP client have no other base in common.
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise ModelError(f"{repository} is no folder, and cannot be downloaded: {reason}") from None


def _chosen(
    title: str, names: Collection[str], file: str | None, config: Callable[[], Path]
) -> PurePosixPath:
    models = sorted(each for each in names if each.endswith(".onnx"))
    if file is None and GENAI_CONFIG in names:
        file = _named_file(config())
    if file is None:
        file = next((each for each in _USUAL_FILES if each in names), models[0] if len(models) == 1 else None)
    if file is not None and file in names:
        return PurePosixPath(file)
    if not models:
        raise ModelError(f"{title} has no ONNX file; export one with onnxruntime-genai's builder or Optimum")
    problem = "has several models" if file is None else f"has no file {file!r}"
    raise ModelError(f"{title} {problem}; choose a file among {', '.join(models)}")


def _named_file(config: Path) -> str | None:
    name = entry(_parsed(_read(config), config.name), "model", "decoder", "filename")
    if name is None:
        return None
    if not isinstance(name, str) or not _stays_inside(name):
        raise ModelError(f"{config.name} names {name!r}, which is no path within the model's folder")
    if os.path.lexists(config.parent / name):
        # It refuses a link that leads outside.
        external_file(name, config)
    return str(PurePosixPath(name))


def _stays_inside(name: str) -> bool:
    return not Path(name).anchor and ".." not in Path(name).parts


def entry(data: Any, *keys: str) -> Any:
    """None if some key is missing."""
    for key in keys:
        data = data.get(key) if isinstance(data, dict) else None
    return data


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None


def _parsed(text: str, name: str) -> dict[str, Any]:
    try:
        data = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{name} is not valid JSON: {error}") from None
    if not isinstance(data, dict):
        raise ModelError(f"{name} must hold a JSON object")
    return data
