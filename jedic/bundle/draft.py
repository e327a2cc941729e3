"""Write a bundle beside its place and swap it in whole, so that a failure costs nothing."""

from __future__ import annotations

import ctypes
import glob
import json
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

from jedic.bundle.archive import is_archive
from jedic.bundle.manifest import MANIFEST, RECIPE, Manifest, encode
from jedic.bundle.reader import Bundle
from jedic.errors import InputError
from jedic.files import StrPath, cannot_write, hidden_sibling, link_or_copy, locked, sha256
from jedic.overwriting import foreign

_OWN_FOLDERS = ("stages", "plans", "checks")  # every file of a bundle but its manifest and recipe
_OWN_NAME = re.compile(r"[0-9]+\.[\w.]+|calibration\.cache|self_test\.npz")
_SWAPPED = "jedic-swap"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


class Draft:
    """A bundle being written. Leaving the `with` block without `commit` discards it.

    Files other than the recipe go under `stages/`, `plans/` or `checks/`. One that was kept from
    the previous bundle is a hard link: replace it, and never write into it.
    """

    def __init__(self, path: StrPath) -> None:
        self._given = Path(path)
        self._place = self._given.resolve()
        _refuse_to_replace_other_things(self._given)
        self.previous: Bundle | None = None
        with suppress(InputError):
            self.previous = Bundle(self._place)
        self.folder = self._sibling(f"{os.urandom(4).hex()}.draft")
        self._alive = ExitStack()

    def __enter__(self) -> Draft:
        try:
            self._place.parent.mkdir(parents=True, exist_ok=True)
            with locked(self._place.parent):
                self._clean_up_after_others()
                self.folder.mkdir()
                # This tells others that the draft is alive.
                self._alive.enter_context(locked(self.folder))
        except OSError as error:
            raise cannot_write(self._given, error) from None
        return self

    def __exit__(self, *exception: object) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        self._alive.close()

    def file(self, name: str) -> Path:
        """Return where to write the bundle's file `name`."""
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        return self.folder / name

    def keep(self, name: str, as_name: str | None = None) -> None:
        """Carry a file over from the previous bundle, whose hash the caller has checked."""
        link_or_copy(self._place / name, self.file(as_name or name))

    def commit(self, manifest: Manifest) -> Bundle:
        """Hash every file, write the manifest, and take the previous bundle's place."""
        paths = sorted(path for path in self.folder.rglob("*") if path.is_file())
        with ThreadPoolExecutor(4) as pool:
            flushed, hashes = pool.map(_flush, paths), pool.map(sha256, paths)
            names = [path.relative_to(self.folder).as_posix() for path in paths]
            manifest.files = {name: x for name, x in zip(names, hashes) if name != RECIPE}
            list(flushed)
        (self.folder / MANIFEST).write_bytes(encode(manifest))
        _flush(self.folder / MANIFEST)
        with locked(self._place.parent):
            _refuse_to_replace_other_things(self._given)
            self._keep_the_users_files()
            self._swap()
            self._alive.close()  # it is the bundle now, whose lock is the readers'
            return Bundle(self._given)  # under the lock, or it might be another writer's

    def _sibling(self, suffix: str) -> Path:
        return hidden_sibling(self._place, suffix)

    def _clean_up_after_others(self) -> None:
        if self._sibling(_SWAPPED).exists() and not self._place.exists():
            self._sibling(_SWAPPED).rename(self._place)
        shutil.rmtree(self._sibling(_SWAPPED), ignore_errors=True)
        drafts = glob.escape(self._sibling("").name) + "????????.draft"
        for folder in self._place.parent.glob(drafts):
            with suppress(OSError), locked(folder, wait=False):
                shutil.rmtree(folder, ignore_errors=True)

    def _keep_the_users_files(self) -> None:
        own = _own_files(self._place) | ({RECIPE} if (self.folder / RECIPE).exists() else set())
        for path in sorted(self._place.rglob("*")):
            name = path.relative_to(self._place).as_posix()
            kept, is_folder = self.folder / name, path.is_dir() and not path.is_symlink()
            if name in own or (is_folder and name in _OWN_FOLDERS):
                continue
            if os.path.lexists(kept) and not (is_folder and kept.is_dir()):
                raise foreign(self._given / name, "a part of this bundle")
            if is_folder:
                kept.mkdir(parents=True, exist_ok=True)
                shutil.copymode(path, kept)
            else:
                link_or_copy(path, self.file(name))

    def _swap(self) -> None:
        """Move the draft into place. The previous bundle ends up where the draft was."""
        if not self._place.exists():
            self.folder.rename(self._place)
            return
        with locked(self._place):  # those who are reading it finish first
            if not _exchange(self.folder, self._place):
                self._place.rename(self._sibling(_SWAPPED))  # the next draft undoes this if we die
                self.folder.rename(self._place)
                self._sibling(_SWAPPED).rename(self.folder)


def _refuse_to_replace_other_things(path: Path) -> None:
    if is_archive(path):
        raise InputError(
            f"a bundle is written as a folder, so it cannot be {path}.",
            "Name a folder with -o, and then use: jedic pack",
        )
    if not path.exists() or (path.is_dir() and not any(path.iterdir())):
        return
    manifest = path / MANIFEST
    text = manifest.read_bytes() if manifest.is_file() else None
    ours = text is not None and (
        all(key in text for key in (b'"jedic":', b'"stages":', b'"checksum":'))
        or (path / "stages" / "0.onnx").is_file()
    )
    if not ours:
        raise InputError(
            f"{path} exists and is not a bundle, so it will not be replaced.",
            "Choose another place with -o, or move it away.",
        )
    if path.resolve() in (Path.cwd(), *Path.cwd().parents):
        raise InputError(
            f"cannot replace the bundle {path} from inside it.", "Run the command one folder up."
        )


def _own_files(bundle: Path) -> set[str]:
    """Go by the manifest's list, or by their names if that is damaged."""
    try:
        return {MANIFEST, *json.loads((bundle / MANIFEST).read_bytes())["files"]}
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        paths = (path for folder in _OWN_FOLDERS for path in (bundle / folder).glob("*"))
        return {
            MANIFEST,
            *(f"{x.parent.name}/{x.name}" for x in paths if _OWN_NAME.fullmatch(x.name)),
        }


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step, where the system can."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    arguments = (_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE)
    return rename is not None and bool(rename(*arguments) == 0)


def _flush(path: Path) -> None:
    """Boards lose power: have a file on disk before the swap makes it the only copy."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
