"""jedic export"""

import shlex
from pathlib import Path
from typing import Optional

import typer
from typing_extensions import Annotated

from jedic.cli import output
from jedic.cli.flags import BundleArgument, PluginOption

command = typer.Typer(
    no_args_is_help=True, rich_markup_mode=None, help="Write a bundle for another program to serve."
)


@command.command()
def triton(
    bundle: BundleArgument,
    folder: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="The model repository.")
    ],
    name: Annotated[
        Optional[str], typer.Option(help="The ensemble's name. By default, the model's.")
    ] = None,
    plugin: PluginOption = None,
) -> None:
    """Write a Triton Inference Server repository: a model for each stage, and an ensemble."""
    from jedic.export.triton import export_triton

    with output.progress() as progress:
        ensemble = export_triton(bundle, folder, name=name, plugins=plugin or (), progress=progress)
    output.say(f"Wrote the ensemble {ensemble} and its stages to {folder}. Serve them with:")
    output.say(f"  tritonserver --model-repository {shlex.quote(str(folder.absolute()))}")


@command.command()
def deepstream(
    bundle: BundleArgument,
    folder: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="A folder for this model.")
    ],
    plugin: PluginOption = None,
) -> None:
    """Write a detector or classifier for DeepStream: its plans, labels and configuration."""
    from jedic.export.deepstream import export_deepstream

    with output.progress() as progress:
        config = export_deepstream(bundle, folder, plugins=plugin or (), progress=progress)
    element = "nvinferserver" if "server" in config.name else "nvinfer"
    output.say(f"Wrote {folder}. In a pipeline, use:")
    output.say(f"  {element} config-file-path={shlex.quote(str(config.absolute()))}")
