"""A bundle's files in one zip file: write it the same way each time, and read it with care."""

from __future__ import annotations

import errno
import os
import shutil
import stat
import zlib
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory, gettempdir
from typing import BinaryIO, Iterator, Mapping
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile, ZipInfo

from jedic import limits
from jedic.bundle.manifest import MANIFEST
from jedic.errors import InputError, JedicError, first_line
from jedic.files import locked
from jedic.overwriting import bears
from jedic.wording import size

SUFFIX = ".zip"
SIGNATURE = b"A bundle, packed by jedic."

_SCRATCH, _CONTENT = "jedic-unpacked-", "content"
_NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
_UNIX, _PLAIN_FILE = 3, (stat.S_IFREG | 0o644) << 16
# zipfile has no error of its own for a password or a broken stream.
_DAMAGE = BadZipFile, EOFError, OSError, RuntimeError, ValueError, zlib.error


def is_archive(path: Path) -> bool:
    return not path.is_dir() and (path.suffix.lower() == SUFFIX or bears(path, SIGNATURE))


def write_archive(file: BinaryIO, members: Mapping[str, Path | bytes]) -> None:
    """Nothing goes in but names and contents: no times, owners or permissions."""
    with ZipFile(file, "w") as archive:
        archive.comment = SIGNATURE
        for name, content in sorted(members.items()):
            entry = ZipInfo(name)
            entry.compress_type = ZIP_DEFLATED
            entry.create_system, entry.external_attr = _UNIX, _PLAIN_FILE
            if isinstance(content, bytes):
                archive.writestr(entry, content)
                continue
            entry.file_size = content.stat().st_size  # which decides on ZIP64
            with content.open("rb") as source, archive.open(entry, "w") as destination:
                shutil.copyfileobj(source, destination)
    file.flush()
    if stat.S_ISREG(os.fstat(file.fileno()).st_mode):  # boards lose power
        os.fsync(file.fileno())


def read_member(path: Path, name: str) -> bytes | None:
    """Return one of the bundle's text files, or None if it has no such file."""
    with _opened(path) as (archive, folder):
        if (member := str(folder / name)) not in archive.namelist():
            return None
        if archive.getinfo(member).file_size > limits.TEXT_BYTES:
            raise BadZipFile(f"{name} is too large")
        return archive.read(member)


@contextmanager
def unpacked(path: Path) -> Iterator[tuple[Path, Path]]:
    """Yield a temporary folder with all of the archive, and the bundle's folder in it."""
    _clean_up_after_others()
    with TemporaryDirectory(prefix=_SCRATCH) as scratch, locked(Path(scratch)):
        root = Path(scratch, _CONTENT, "archive")  # a draft locks and writes the folder above it
        with _opened(path) as (archive, folder):
            needed = sum(entry.file_size for entry in archive.infolist())
            if needed > shutil.disk_usage(scratch).free:
                raise _no_room(path, size(needed))
            archive.extractall(root)
        yield root, root / folder


def _clean_up_after_others() -> None:
    """Remove what a killed process had unpacked. A living one holds its folder's lock."""
    for content in Path(gettempdir()).glob(f"{_SCRATCH}*/{_CONTENT}"):
        with suppress(OSError), locked(content.parent, wait=False):
            shutil.rmtree(content.parent)


def names_in(path: Path) -> set[str]:
    with _opened(path) as (archive, _):
        return set(archive.namelist())


@contextmanager
def _opened(path: Path) -> Iterator[tuple[ZipFile, PurePosixPath]]:
    """Yield the archive, and the bundle's place in it, which `zip -r` makes a folder."""
    with path.open("rb") as file:
        try:
            with ZipFile(file) as archive:
                _refuse_strange_entries(path, archive.infolist())
                yield archive, _bundle_folder(path, archive.namelist())
        except _DAMAGE as error:
            if isinstance(error, OSError) and error.errno in _NO_ROOM:
                raise _no_room(path, "more space") from None
            raise InputError(
                f"{path} is damaged, or is no zip file that jedic reads: {first_line(error)}.",
                "Copy it again, or make a new one with: jedic pack BUNDLE",
            ) from None


def _refuse_strange_entries(path: Path, entries: list[ZipInfo]) -> None:
    seen, folders = set(), {x for entry in entries for x in PurePosixPath(entry.filename).parents}
    for entry in entries:
        name = PurePosixPath(entry.orig_filename.replace("\\", "/"))
        if name.is_absolute() or ".." in name.parts:
            fault = "leads outside it"
        elif stat.S_ISLNK(entry.external_attr >> 16):
            fault = "is a link"
        elif entry.compress_type not in (ZIP_STORED, ZIP_DEFLATED):
            fault = "is compressed by another method than Deflate"
        elif name in seen or (name in folders and not entry.is_dir()):
            fault = "comes twice"
        else:
            seen.add(name)
            continue
        raise InputError(
            f"{path} will not be opened, as its entry {entry.orig_filename!r} {fault}.",
            "Make it anew with: jedic pack BUNDLE",
        )


def _bundle_folder(path: Path, names: list[str]) -> PurePosixPath:
    folders = {name.parent for name in map(PurePosixPath, names) if name.name == MANIFEST}
    outermost = [folder for folder in folders if folders.isdisjoint(folder.parents)]
    if len(outermost) != 1:
        raise InputError(
            f"{path} holds {'several bundles' if outermost else f'no bundle: no {MANIFEST}'}.",
            "Make a zip file of one bundle with: jedic pack BUNDLE",
        )
    return outermost[0]


def _no_room(path: Path, needed: str) -> JedicError:
    return JedicError(
        f"unpacking {path} needs {needed} in {gettempdir()}.",
        "Free some, or name another folder in TMPDIR.",
    )
