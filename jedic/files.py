"""Write files so that a failure never leaves half of one, and find where caches live."""

from __future__ import annotations

import fcntl
import hashlib
import os
import shutil
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, BinaryIO, Iterator, Union

from jedic.errors import InputError

StrPath = Union[str, "os.PathLike[str]"]

_LONGEST_STEM = 128  # bytes, of the 255 that a name may have


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` once it has been written whole."""
    refuse_folder(path)
    if path.exists() and not path.is_file():  # a device or a pipe, such as /dev/stdout
        with path.open("wb") as stream:
            yield stream
        return
    path = path.resolve()
    partial = hidden_sibling(path, f"{os.urandom(4).hex()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = partial.open("xb")
    except OSError as error:
        raise cannot_write(path, error) from None
    try:
        with file:
            with suppress(OSError):  # there is no earlier file, or the disk has no modes
                shutil.copymode(path, partial)
            yield file
        partial.replace(path)
    finally:
        with suppress(FileNotFoundError):
            partial.unlink()


def hidden_sibling(path: Path, suffix: str) -> Path:
    """Return `.NAME.suffix` beside a path. A digest stands for a name that leaves no room."""
    name = os.fsencode(path.name)
    stem = path.name if len(name) <= _LONGEST_STEM else hashlib.sha256(name).hexdigest()
    return path.with_name(f".{stem}.{suffix}")


def write_bytes(path: Path, data: bytes) -> None:
    with replacing(path) as file:
        file.write(data)


def cannot_write(path: Path, error: OSError) -> InputError:
    return InputError(
        f"cannot write {path}: {error.strerror}.", "Choose a folder that you can write to."
    )


def refuse_folder(path: Path) -> None:
    if path.is_dir():
        raise InputError(f"cannot write {path}: it is a folder.", "Give the name of a file.")


@contextmanager
def utf8_path(path: Path) -> Iterator[str]:
    """Yield a path to the same file for C++ libraries, whose bindings take only UTF-8."""
    whole = path.absolute()
    if _is_utf8(str(whole)):
        yield str(whole)
        return
    import tempfile  # seldom needed, and every start of jedic imports this module

    with tempfile.TemporaryDirectory(prefix="jedic-") as scratch:
        link = Path(scratch, f"link{whole.suffix}")
        if _is_utf8(whole.name):  # the folder, so that a model finds its external data
            link.symlink_to(whole.parent)
            yield str(link / whole.name)
        else:
            link.symlink_to(whole)
            yield str(link)


def _is_utf8(name: str) -> bool:
    return os.fsencode(name) == name.encode(errors="replace")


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


def walk_files(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield the files below a folder, through links that lead no way back, and nothing hidden."""
    if (real := folder.resolve()) not in above:
        for path in folder.iterdir():
            if not path.name.startswith("."):
                yield from walk_files(path, (*above, real)) if path.is_dir() else [path]


def cache_folder(name: str) -> Path:
    """Return the path of one of this user's caches. It may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jedic" / name


def create_file(path: Path) -> IO[bytes]:
    """Open a file that is written in place, so that others can follow it."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        return path.open("wb", buffering=0)
    except OSError as error:
        raise cannot_write(path, error) from None


@contextmanager
def locked(folder: Path, *, wait: bool = True, shared: bool = False) -> Iterator[None]:
    """Hold a folder's lock, which ends with the process however that ends.

    Without `wait`, raise BlockingIOError if another holds it.
    """
    mode = (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB)
    while True:
        handle = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            try:
                fcntl.flock(handle, mode)
            except BlockingIOError:
                raise
            except OSError:  # a file system without locks
                pass
            if os.path.samestat(os.fstat(handle), folder.stat()):  # or it was swapped meanwhile
                yield
                return
        finally:
            with suppress(OSError):
                fcntl.flock(handle, fcntl.LOCK_UN)  # a forked child would keep it held
            os.close(handle)


def link_or_copy(source: StrPath, destination: StrPath) -> None:
    try:
        os.link(source, destination, follow_symlinks=False)
    except OSError:
        shutil.copy2(source, destination, follow_symlinks=False)
