"""Sort the user's libraries of custom operators by the engine that they are written for."""

from __future__ import annotations

import mmap
from pathlib import Path
from typing import Iterable

from jedic.errors import InputError
from jedic.files import StrPath
from jedic.text import require_file


def onnxruntime_plugins(libraries: Iterable[StrPath]) -> list[str]:
    return [str(path) for path in _checked(libraries) if _is_for_onnxruntime(path)]


def backend_plugins(libraries: Iterable[StrPath]) -> list[Path]:
    return [path for path in _checked(libraries) if not _is_for_onnxruntime(path)]


def _checked(libraries: Iterable[StrPath]) -> list[Path]:
    paths = [Path(library) for library in libraries]
    for path in paths:
        require_file(path, "a plugin library")
        if not path.stat().st_size:
            raise InputError(f"the plugin library {path} is empty.", "Build or copy it again.")
    return [path.absolute() for path in paths]  # a bare name would be sought in system folders


def _is_for_onnxruntime(path: Path) -> bool:
    """Look for its entry point without loading the library, which may need an absent TensorRT."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(b"RegisterCustomOps\0") >= 0
