"""A tour that needs no files. It types the commands that a user would, each in its own process."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import typer
from typing_extensions import Annotated

from jedic.cli import output

_SCORED_IMAGES, _CALIBRATION_IMAGES = 100, 40


def command(
    folder: Annotated[
        Path, typer.Option("--output", "-o", help="The folder for its bundles and images.")
    ] = Path("out"),
) -> None:
    """Plan YOLOv4 for a Jetson, then compile and score a small trained detector."""
    from jedic.apps.evaluation.demo_dataset import write_dataset
    from jedic.runtime.machine import this_target

    here = this_target()
    flags = (
        f"--target {here if here.jetson else 'orin'} --split auto --precision int8 --embed".split()
    )
    folder = folder.absolute() if str(folder).startswith("-") else folder
    images, calibration, drawn = folder / "pictures", folder / "calibration", folder / "drawn"
    scoring = images, "--annotations", write_dataset(images, _SCORED_IMAGES, seed=0)
    write_dataset(calibration, _CALIBRATION_IMAGES, seed=1)
    shapes, plain = folder / "shapes.jedic", folder / "shapes-float.jedic"

    _jedic("inspect", "zoo:yolov4", *flags)
    _jedic("compile", "zoo:shapes", *flags, "--calibration", calibration, "-o", shapes)
    _jedic("verify", shapes)
    compiled = _ap(_jedic("run", shapes, *scoring, "--draw", drawn))
    _jedic("compile", "zoo:shapes", "--target", "cpu", "-o", plain)
    in_float = _ap(_jedic("run", plain, *scoring))
    how = "measured on this machine's devices" if here.jetson else "simulated on the CPU"
    output.say(
        f"AP on {_SCORED_IMAGES} generated images: {in_float:.3f} in float, "
        f"{compiled:.3f} as compiled ({how})."
    )
    output.say(f"The detections are drawn in {drawn}.")


def _jedic(*arguments: object) -> str:
    """Show a command and its output, and end the tour if it fails."""
    words = ["jedic", *map(str, arguments)]
    output.say(f"$ {shlex.join(words)}")
    done = subprocess.run(
        [sys.executable, "-m", *words], stdout=subprocess.PIPE, text=True, errors="replace"
    )
    output.say(done.stdout)
    if done.returncode:
        raise typer.Exit(done.returncode)
    return done.stdout


def _ap(printed: str) -> float:
    return float(re.findall(r"(?m)^AP ([0-9.]+)", printed)[0])
