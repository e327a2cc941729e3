"""Open a bundle and check that it is whole."""

from __future__ import annotations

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
from jedic.bundle.manifest import FORMAT, RECIPE, Manifest, checksum
from jedic.errors import InputError, JedicError, suggest, wrong_kind
from jedic.files import StrPath, inside, locked, sha256

MANIFEST = "manifest.json"

_REPAIR = "Copy the bundle again, or make a new one with: jedic compile MODEL"


def is_bundle(given: object) -> bool:
    """Tell whether the user means a bundle by this, though it may be missing or damaged."""
    if not isinstance(given, (str, os.PathLike)):
        return False
    return Path(given).suffix == ".jedic" or os.path.isfile(Path(given) / MANIFEST)  # noqa: PTH113


def files_of(bundle: Bundle) -> list[Path]:
    return [bundle.path / name for name in (MANIFEST, *bundle.files)]


@contextmanager
def open_whole(path: StrPath) -> Iterator[Bundle]:
    """Open a bundle and check its files. No writer replaces it until the block ends."""
    with _writers_waiting(_as_path(path)):
        bundle = Bundle(path)
        bundle.check()
        yield bundle


class Bundle:
    """A compiled model: a folder of stage graphs, plans and a self-test.

    Opening one reads only its manifest, and runs nothing that it names.
    """

    def __init__(self, path: StrPath) -> None:
        self.path = _as_path(path)
        fields = self._read_fields()
        self.manifest = self._to_manifest(fields)
        self._checksum = fields["checksum"]

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Bundle({str(self.path)!r})"

    def _repr_html_(self) -> str:
        """Show the page in a notebook. Its module is named, as a deployed bundle never needs it."""
        return str(import_module("jedic.report.notebook").of_bundle(self))

    def check(self) -> None:
        """Raise InputError if any file is missing or differs from its recorded hash."""
        with self.held(), ThreadPoolExecutor(4) as pool:
            list(pool.map(self._check_file, self.manifest.files))

    @property
    def files(self) -> list[str]:
        """Those that the manifest lists, and the recipe, which is free to be edited or moved."""
        return [*self.manifest.files, *[RECIPE] * (self.path / RECIPE).is_file()]

    @property
    def has_edited_recipe(self) -> bool:
        with _writers_waiting(self.path):
            made, path = Bundle(self.path).manifest.provenance, self.path / RECIPE
            return path.is_file() and (made is None or sha256(path) != made.recipe_sha256)

    def self_test(self) -> dict[str, Array] | None:
        """Return the tensors of the stored reference run, or None if there is none."""
        test = self.manifest.self_test
        with self.held():
            return None if test is None else test.read(self.path)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Make sure that the files read in this block are those that the manifest describes.

        jedic's writers wait for it to end. One that came earlier, or another program, is an error.
        """
        with _writers_waiting(self.path):
            try:
                yield
            finally:
                if self._read_fields().get("checksum") != self._checksum:
                    raise JedicError(
                        f"{self.path} was replaced while it was being read.", "Try again."
                    )

    def _check_file(self, name: str) -> None:
        if not (self.path / name).is_file():
            raise self._damaged(f"{name} is missing")
        if sha256(self.path / name) != self.manifest.files[name]:
            raise self._damaged(f"{name} does not match its recorded hash")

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
        if not self.path.exists():
            neighbours = [path.name for path in self.path.parent.glob("*.jedic")]
            raise InputError(
                f"the bundle {self.path} does not exist.",
                suggest(f"{self.path.stem}.jedic", neighbours),
                "Make one with: jedic compile MODEL",
            )
        if not (self.path / MANIFEST).is_file():
            raise InputError(
                f"{self.path} is not a bundle, which is a folder that holds a {MANIFEST}.",
                "Make one with: jedic compile MODEL",
            )
        try:
            fields = json.loads((self.path / MANIFEST).read_bytes())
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
