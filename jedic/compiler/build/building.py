"""Finish a bundle on this machine: the last step of `compile`, and all of `jedic build`."""

from __future__ import annotations

import copy
import logging
from typing import Sequence

from jedic import limits
from jedic.backends.backend import Backend
from jedic.board.jetson import find_board
from jedic.bundle.draft import Draft
from jedic.bundle.manifest import Manifest, plan_kinds
from jedic.bundle.packing import editing
from jedic.bundle.reader import Bundle
from jedic.compiler.build.plan_builder import PlanBuilder
from jedic.compiler.build.rounding import record_rounding
from jedic.errors import InputError, JedicError, Unavailable
from jedic.files import StrPath
from jedic.limits import whole_number
from jedic.options import Options
from jedic.progress import Progress, no_progress
from jedic.runtime.loaders import backend_name, find_loader
from jedic.runtime.loading import why_outdated
from jedic.runtime.plugins import onnxruntime_plugins
from jedic.targets import find_target

_log = logging.getLogger(__name__)


def build(
    bundle: StrPath,
    *,
    strict: bool = False,
    force: bool = False,
    linear: bool = False,
    workspace: int | None = None,
    timing_cache: StrPath | None = None,
    plugins: Sequence[StrPath] = (),
    backend: str | None = None,
    progress: Progress = no_progress,
) -> Bundle:
    """Build the plans that are missing or outdated. A failure leaves the bundle as it was."""
    given = Bundle(bundle)
    manifest = copy.deepcopy(given.manifest)
    if not any(map(plan_kinds, manifest.stages)):
        given.check()
        return given
    if workspace is not None:
        manifest.workspace = whole_number("--workspace", workspace, 1, limits.WORKSPACE_MIB)
    manifest.backend = backend or manifest.backend
    name = backend_name(manifest, backend)
    try:
        builder = _usable_backend(manifest, name)
    except Unavailable as absence:
        raise JedicError(
            f"cannot build plans for target {manifest.target}, as {absence.message}", *absence.hints
        ) from None
    is_asked_for = force or linear or strict or workspace is not None
    if manifest.plans_only and not (is_asked_for or why_outdated(manifest, builder)):
        given.check()
        return given
    given.require_graphs("a build")
    options = Options(strict=strict, timing_cache=timing_cache, plugins=plugins, progress=progress)
    with editing(given) as folder, Draft(folder) as draft:
        with folder.held():
            for file in folder.files:
                if not file.startswith("plans/"):
                    draft.keep(file)
        PlanBuilder(
            draft, manifest, options, name, builder, reuse=not force, linear=linear
        ).build_all()
        built = draft.commit(manifest)
    return Bundle(given) if given.is_packed else built


def build_plans(draft: Draft, manifest: Manifest, options: Options) -> None:
    """Add the plans to a bundle being compiled, if this machine can build them."""
    if not any(map(plan_kinds, manifest.stages)):
        return
    # Here, since the board's power mode may be one in which ONNX Runtime aborts.
    record_rounding(draft.folder, manifest, onnxruntime_plugins(options.plugins))
    name = backend_name(manifest, options.backend)
    try:
        backend = _usable_backend(manifest, name)
    except Unavailable as absence:
        # Compiling for a board on another machine is the usual way, and needs no warning.
        if find_board() is not None or not find_target(manifest.target).jetson:
            _log.warning("no plans were built, as %s", absence)
        return
    PlanBuilder(draft, manifest, options, name, backend).build_all()


def _usable_backend(manifest: Manifest, name: str) -> Backend:
    backend = find_backend(name)
    backend.check_build(manifest)
    return backend


def find_backend(name: str) -> Backend:
    backend = find_loader(name, to_build=True)
    if not isinstance(backend, Backend):
        raise InputError(
            f"{name} cannot build plans.", "Name a subclass of jedic.backends.Backend."
        )
    return backend
