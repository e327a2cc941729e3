"""Write files so that a failure never leaves half of one, and find where caches live."""

from __future__ import annotations

import hashlib
import os
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Iterator, Union

from jedic.errors import InputError

StrPath = Union[str, "os.PathLike[str]"]


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` once it has been written whole."""
    if path.is_dir():
        raise InputError(f"cannot write {path}: it is a folder.", "Give the name of a file.")
    if path.exists() and not path.is_file():  # a device or a pipe, such as /dev/stdout
        with path.open("wb") as stream:
            yield stream
        return
    path = path.resolve()
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = partial.open("xb")
    except OSError as error:
        raise InputError(
            f"cannot write {path}: {error.strerror}.", "Choose a folder that you can write to."
        ) from None
    try:
        with file:
            yield file
        partial.replace(path)
    finally:
        with suppress(FileNotFoundError):
            partial.unlink()


def write_bytes(path: Path, data: bytes) -> None:
    with replacing(path) as file:
        file.write(data)


def sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def inside(folder: Path, name: str) -> Path | None:
    """Return `folder / name`, or None if that leads out of the folder."""
    if "\0" in name or folder.resolve() not in (folder / name).resolve().parents:
        return None
    return folder / name


def cache_folder(name: str) -> Path:
    """Return the path of one of this user's caches. It may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jedic" / name
