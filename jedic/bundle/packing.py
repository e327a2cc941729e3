"""`jedic.pack`: a bundle as one file."""

from __future__ import annotations

import copy
import logging
import shlex
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Iterator

from jedic.bundle.archive import SIGNATURE, SUFFIX, names_in, unpacked, write_archive
from jedic.bundle.manifest import MANIFEST, Manifest, encode, plan_kinds
from jedic.bundle.reader import Bundle, open_whole
from jedic.errors import InputError, JedicError, listed
from jedic.files import StrPath, cannot_write, replacing, walk_files
from jedic.overwriting import foreign, refuse_foreign, refuse_overwriting

_log = logging.getLogger(__name__)


def pack(bundle: StrPath, output: StrPath | None = None, *, plans_only: bool = False) -> Bundle:
    """Write the bundle to `output`, by default `./NAME.zip`. The same bundle gives the same bytes.

    With `plans_only`, leave out the graphs that the built plans stand for, and write
    `./NAME.plans.zip` by default.
    """
    with open_whole(bundle) as whole:
        path = Path(output or whole.path.resolve().stem + ".plans" * plans_only + SUFFIX)
        if path.suffix.lower() != SUFFIX:
            raise InputError(f"{path} cannot name a packed bundle.", f"End the name in {SUFFIX}.")
        refuse_overwriting(path, [whole.path])
        _refuse_to_replace_other_things(path)
        members: dict[str, Path | bytes] = {x: whole.file(x) for x in (MANIFEST, *whole.files)}
        present = (file for file in walk_files(whole.folder) if file.resolve() != path.resolve())
        if others := sorted({str(x.relative_to(whole.folder)) for x in present} - {*members}):
            _log.info("left out, as they are not the bundle's own: %s.", listed(others))
        if plans_only:
            manifest = _without_graphs(whole)
            for name in whole.manifest.files.keys() - manifest.files.keys():
                del members[name]
            members[MANIFEST] = encode(manifest)
        try:
            with replacing(path) as file:
                write_archive(file, members)
        except OSError as error:
            raise cannot_write(path, error) from None
    return Bundle(path)


@contextmanager
def editing(bundle: Bundle) -> Iterator[Bundle]:
    """Yield it as a checked folder. A packed one is packed again afterwards, with all it held."""
    bundle.check()
    if not bundle.is_packed:
        yield bundle
        return
    with replacing(bundle.path) as file, unpacked(bundle.path) as (root, folder):
        _require_unchanged(bundle, inner := Bundle(folder))
        yield inner
        files = (path for path in root.rglob("*") if path.is_file())
        write_archive(file, {path.relative_to(root).as_posix(): path for path in files})
        _require_unchanged(bundle, Bundle(bundle.path))


def _require_unchanged(opened: Bundle, now: Bundle) -> None:
    if now.manifest != opened.manifest:
        raise JedicError(f"{opened.path} was replaced meanwhile, and is left so.", "Try again.")


def _refuse_to_replace_other_things(path: Path) -> None:
    refuse_foreign(path, SIGNATURE, "a packed bundle")
    added: set[str] = set()
    with suppress(InputError):  # there is none, or it is damaged
        added = {*Bundle(path).files, MANIFEST} ^ names_in(path)
    if added:
        raise foreign(path, "a packed bundle")


def _without_graphs(bundle: Bundle) -> Manifest:
    manifest = copy.deepcopy(bundle.manifest)
    for index, stage in enumerate(manifest.stages):
        if any(kind not in stage.plans for kind in plan_kinds(stage)):
            raise InputError(
                f"stage {index} of {bundle.path} has no plan yet, so its graph is needed.",
                f"On a board, run this first: jedic build {shlex.quote(str(bundle.path))}",
            )
    manifest.plans_only, manifest.calibration_cache = True, None
    needed = tuple(manifest.named_files())  # a graph's external data is named after it
    manifest.files = {name: x for name, x in manifest.files.items() if name.startswith(needed)}
    return manifest
