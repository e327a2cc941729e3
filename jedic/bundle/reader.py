"""Open a bundle and check that it is whole."""

from __future__ import annotations

import hashlib
import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any, Iterator

import msgspec

from jedic import migrations
from jedic.arrays import Array
from jedic.bundle.archive import SUFFIX, is_archive, read_member, unpacked
from jedic.bundle.manifest import FORMAT, MANIFEST, RECIPE, Manifest, checksum
from jedic.errors import InputError, JedicError, suggest, wrong_kind
from jedic.files import StrPath, inside, locked, sha256

_REPAIR = "Copy the bundle again, or make a new one with: jedic compile MODEL"


def is_bundle(given: object) -> bool:
    """Tell whether the user means a bundle by this, though it may be missing or damaged."""
    if not isinstance(given, (str, os.PathLike)):
        return False
    path = Path(given)
    return path.suffix == ".jedic" or is_archive(path) or os.path.isfile(path / MANIFEST)  # noqa: PTH113


def files_of(bundle: Bundle) -> list[Path]:
    if bundle.is_packed:
        return [bundle.path]
    return [bundle.path / name for name in (MANIFEST, *bundle.files)]


@contextmanager
def open_whole(path: StrPath) -> Iterator[Bundle]:
    """Open a bundle and check its files, which can be read until the block ends."""
    with _writers_waiting(_as_path(path)):
        # The archive may have been replaced since its caller unpacked it.
        bundle = path if isinstance(path, Bundle) and path.is_unpacked else Bundle(path)
        with bundle.held():
            bundle.check()
            yield bundle


class Bundle:
    """A compiled model: stage graphs, plans and a self-test, in a folder or packed in a zip file.

    Opening one reads only its manifest, and runs nothing that it names.
    """

    def __init__(self, path: StrPath) -> None:
        self.path = _as_path(path)
        self.is_packed = is_archive(self.path)
        self._folder = None if self.is_packed else self.path
        fields = self._read_fields()
        self.manifest = self._to_manifest(fields)
        self._checksum = fields["checksum"]

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Bundle({str(self.path)!r})"

    def _repr_html_(self) -> str | None:
        """Show the page in a notebook. Its module is named, as a deployed bundle never needs it."""
        if self.manifest.plans_only:  # which leaves nothing to draw
            return None
        return str(import_module("jedic.report.notebook").of_bundle(self))

    def check(self) -> None:
        """Raise InputError if any file is missing or differs from its recorded hash."""
        with self.held(), ThreadPoolExecutor(4) as pool:
            list(pool.map(self._check_file, self.manifest.files))

    @property
    def files(self) -> list[str]:
        """Those that the manifest lists, and the recipe, which is free to be edited or moved."""
        return [*self.manifest.files, *[RECIPE] * (self._read(RECIPE) is not None)]

    @property
    def is_unpacked(self) -> bool:
        return self.is_packed and self._folder is not None

    @property
    def folder(self) -> Path:
        """Where its files lie. A packed bundle has one only while it is `held`."""
        assert self._folder is not None
        return self._folder

    def file(self, name: str) -> Path:
        """Return where one of its files lies."""
        if name not in (MANIFEST, RECIPE, *self.manifest.files):
            self.require_graphs("this")
        return self.folder / name

    def require_graphs(self, purpose: str) -> None:
        if self.manifest.plans_only:
            raise InputError(
                f"{self.path} was packed with --plans-only, and {purpose} needs its graphs.",
                "Use the bundle that it was packed from.",
            )

    @property
    def has_edited_recipe(self) -> bool:
        with _writers_waiting(self.path):
            made, text = Bundle(self.path).manifest.provenance, self._read(RECIPE)
        digest = None if text is None else hashlib.sha256(text).hexdigest()
        return digest is not None and (made is None or digest != made.recipe_sha256)

    def self_test(self) -> dict[str, Array] | None:
        """Return the tensors of the stored reference run, or None if there is none."""
        test = self.manifest.self_test
        with self.held():
            return None if test is None else test.read(self.folder)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Make sure that the files read in this block are those that the manifest describes.

        jedic's writers wait for it to end. One that came earlier, or another program, is an error.
        A packed bundle is unpacked for just so long.
        """
        with _writers_waiting(self.path), ExitStack() as unpacking:
            if self._folder is None:
                _, self._folder = unpacking.enter_context(unpacked(self.path))
                unpacking.callback(setattr, self, "_folder", None)
            try:
                yield
            finally:
                if self._read_fields().get("checksum") != self._checksum:
                    raise JedicError(
                        f"{self.path} was replaced while it was being read.", "Try again."
                    )

    def _check_file(self, name: str) -> None:
        if not self.file(name).is_file():
            raise self._damaged(f"{name} is missing")
        if sha256(self.file(name)) != self.manifest.files[name]:
            raise self._damaged(f"{name} does not match its recorded hash")

    def _read(self, name: str) -> bytes | None:
        if self._folder is None:
            return read_member(self.path, name)
        return (self._folder / name).read_bytes() if (self._folder / name).is_file() else None

    def _to_manifest(self, fields: dict[str, Any]) -> Manifest:
        version = fields.get("format")
        if isinstance(version, int) and version > FORMAT:
            raise InputError(
                f"{self.path} has bundle format {version}, which is newer than this jedic reads "
                f"(up to {FORMAT}).",
                "Upgrade jedic, or compile the model again with this version.",
            )
        try:
            manifest = msgspec.convert(fields, Manifest)  # first, so no migration meets damage
            if (migrated := migrations.manifest_fields(fields)) is not fields:
                manifest = msgspec.convert(migrated, Manifest)
        except msgspec.ValidationError as error:
            raise self._damaged(f"in {MANIFEST}, {error}") from None
        for name in (*manifest.files, *manifest.named_files()):
            if inside(self.path, name) is None:
                raise self._damaged(f"{MANIFEST} names {name!r}, which is outside the bundle")
            if name not in manifest.files:
                raise self._damaged(f"{MANIFEST} has no hash for {name!r}")
        if fields.get("checksum") != checksum(fields):
            raise self._damaged(f"{MANIFEST} was changed after it was written")
        return manifest

    def _read_fields(self) -> dict[str, Any]:
        if not (self._folder or self.path).exists():
            suffix = SUFFIX if self.is_packed else ".jedic"
            neighbours = [x.name for x in self.path.parent.glob(f"*{suffix}")]
            raise InputError(
                f"the bundle {self.path} does not exist.",
                suggest(self.path.stem + suffix, neighbours),
                "Make one with: jedic compile MODEL",
            )
        if (text := self._read(MANIFEST)) is None:
            raise InputError(
                f"{self.path} is not a bundle, which is a folder or a .zip file with a {MANIFEST}.",
                "Make one with: jedic compile MODEL",
            )
        try:
            fields = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise self._damaged(f"{MANIFEST} is not valid JSON ({error})") from None
        if not isinstance(fields, dict):
            raise self._damaged(f"{MANIFEST} does not hold a JSON object")
        return fields

    def _damaged(self, how: str) -> InputError:
        return InputError(f"the bundle {self.path} is damaged: {how}.", _REPAIR)


def _as_path(path: StrPath) -> Path:
    if not isinstance(path, (str, os.PathLike)):
        raise wrong_kind(path, "a bundle", "Make one with: jedic.compile(model)")
    return Path(path)


@contextmanager
def _writers_waiting(path: Path) -> Iterator[None]:
    with ExitStack() as lock:
        with suppress(OSError):  # reading its manifest says what is wrong with the path
            lock.enter_context(locked(path, shared=True))
        yield
