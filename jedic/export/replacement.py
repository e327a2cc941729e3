"""Write an export whole, then put it in the place of the one before and of nothing else."""

from __future__ import annotations

from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Dict, Iterable, Iterator

import msgspec

from jedic.errors import InputError
from jedic.files import cannot_write, inside, sha256

RECORD = ".jedic-export.json"  # the hash of each file that an export wrote


@contextmanager
def exporting(output: Path, record: str = RECORD) -> Iterator[Path]:
    """Yield an empty folder, whose files then move into `output`. `record` is a path in both."""
    try:
        output.mkdir(parents=True, exist_ok=True)
        scratch = TemporaryDirectory(dir=output, prefix=".jedic-")  # so that files move by renaming
    except OSError as error:
        raise cannot_write(output, error) from None
    with scratch:
        yield (new := Path(scratch.name))
        written = {name: sha256(new / name) for name in _names(new) if (new / name).is_file()}
        earlier = _earlier_files(output, record, written)
        (new / record).write_bytes(msgspec.json.encode(written))
        _remove(earlier, output)
        for name in _names(new):
            if (new / name).is_dir():
                (output / name).mkdir(exist_ok=True)
            else:
                (new / name).replace(output / name)


def refuse_edited(output: Path, names: Iterable[str]) -> None:
    """Fail now if `exporting` would refuse to replace one of these files."""
    _earlier_files(output, RECORD, dict.fromkeys(names, ""))


def _remove(files: list[Path], output: Path) -> None:
    """Remove them, and the folders in `output` that this leaves empty."""
    for file in files:
        file.unlink()
    folders = {folder for file in files for folder in file.parents if output in folder.parents}
    for folder in sorted(folders, reverse=True):
        with suppress(OSError):  # it holds something of the user's
            folder.rmdir()


def _names(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*"))


def _earlier_files(output: Path, record: str, written: dict[str, str]) -> list[Path]:
    """Return the earlier export's files. One that has been changed since is the user's."""
    recorded: dict[str, str] = {}
    with suppress(OSError, msgspec.DecodeError):
        recorded = msgspec.json.decode((output / record).read_bytes(), type=Dict[str, str])
    earlier = []
    for name in {**recorded, **written}:
        path = output / name
        blocked = name in written and any(x.is_file() for x in path.parents)
        if not (path.exists() or blocked):
            continue
        if path.is_file() and sha256(path) in (recorded.get(name), written.get(name)):
            earlier += [path] if inside(output, name) else []
        elif name in written:
            raise InputError(
                f"{path} was not written by jedic, or has been changed since, so it will not be "
                "replaced.",
                "Choose another folder with -o, or move it away.",
            )
    return earlier
