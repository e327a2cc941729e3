"""jedic demo"""

from pathlib import Path

import typer
from typing_extensions import Annotated

from jedic.cli import output


def command(
    folder: Annotated[
        Path, typer.Option("--output", "-o", help="The folder for its bundles and pictures.")
    ] = Path("out"),
) -> None:
    """Plan YOLOv4 for a Jetson, then compile and score a small trained detector."""
    from jedic.demo import tour

    with output.progress() as progress:
        output.show(tour(folder, progress))
