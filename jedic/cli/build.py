"""jedic build"""

from __future__ import annotations

import logging
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any, List, Optional, Sequence

import typer
from typing_extensions import Annotated

from jedic.cli import output
from jedic.errors import JedicError

if TYPE_CHECKING:
    from jedic.files import StrPath
    from jedic.runtime.bundle import Bundle

BundleArgument = Annotated[Path, typer.Argument(metavar="BUNDLE", help="A compiled bundle.")]
PluginOption = Annotated[
    Optional[List[Path]],
    typer.Option(
        "--plugin",
        metavar="LIBRARY",
        help="A library of custom operators, for TensorRT or ONNX Runtime. Repeatable.",
    ),
]
BackendOption = Annotated[
    Optional[str],
    typer.Option(
        metavar="NAME", help="A back end for GPU and DLA stages: its name, or module:Class."
    ),
]

_log = logging.getLogger(__name__)


def command(
    bundle: BundleArgument,
    strict: Annotated[
        bool, typer.Option("--strict", help="Fail if a layer has to leave its device.")
    ] = False,
    force: Annotated[bool, typer.Option("--force", help="Build current plans again too.")] = False,
    linear: Annotated[
        bool, typer.Option("--linear", help="Pass tensors between stages as plain NCHW.")
    ] = False,
    workspace: Annotated[
        Optional[int], typer.Option(metavar="MIB", help="Scratch memory that a layer may use.")
    ] = None,
    timing_cache: Annotated[
        Optional[Path], typer.Option(help="Keep kernel timings here, not in the user's cache.")
    ] = None,
    plugin: PluginOption = None,
    backend: BackendOption = None,
) -> None:
    """Build a bundle's plans for this machine. Only what has changed is built."""
    from jedic.cli.summary import print_bundle

    built = _build(
        bundle,
        strict=strict,
        force=force,
        linear=linear,
        workspace=workspace,
        timing_cache=timing_cache,
        plugins=plugin or (),
        backend=backend,
    )
    print_bundle(built, with_warnings=False)
    if any(stage.plans for stage in built.manifest.stages):
        output.say(f"It is built. Check it with: jedic verify {shlex.quote(str(bundle))}")
    else:
        output.say("It needs no plans: all of its stages run on the CPU.")


def ensure_built(
    bundle: StrPath, plugins: Sequence[StrPath] = (), backend: str | None = None
) -> None:
    """Build the plans first if this machine could run the bundle, but for them."""
    from jedic.runtime.bundle import Bundle
    from jedic.runtime.loading import usable_loader, why_outdated

    manifest = Bundle(bundle).manifest
    loader, _ = usable_loader(manifest, backend)
    if loader is not None and (reason := why_outdated(manifest, loader)):
        _log.info("building the plans of %s first, as %s", bundle, reason)
        _build(bundle, plugins=plugins, backend=backend)


def _build(bundle: StrPath, **options: Any) -> Bundle:
    try:
        from jedic.compiler.build import build
    except ModuleNotFoundError as error:
        raise JedicError(
            f"building plans needs the full install, and this one has no {error.name}.",
            "In jedic's source folder, run `pip install .`, and then: "
            f"jedic build {shlex.quote(str(bundle))}",
        ) from None
    with output.progress() as progress:
        return build(bundle, progress=progress, **options)
