"""jedic build"""

import shlex
from pathlib import Path
from typing import Optional

import typer
from typing_extensions import Annotated

from jedic.cli import output
from jedic.cli.flags import BackendOption, BundleArgument, PluginOption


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
    from jedic.autobuild import build
    from jedic.bundle.reader import Bundle
    from jedic.report.bundle_summary import bundle_text

    with output.progress() as progress:
        built = build(
            Bundle(bundle),
            strict=strict,
            force=force,
            linear=linear,
            workspace=workspace,
            timing_cache=timing_cache,
            plugins=plugin or (),
            backend=backend,
            progress=progress,
        )
    output.show(bundle_text(built))
    if any(stage.plans for stage in built.manifest.stages):
        output.say(f"It is built. Check it with: jedic verify {shlex.quote(str(bundle))}")
    else:
        output.say("It needs no plans: all of its stages run on the CPU.")
