from __future__ import annotations

import inspect
import shlex
from typing import Any

from typer import Context, Option
from typing_extensions import Annotated

from jedic.cli import compile as compiling
from jedic.cli import options, output
from jedic.cli.bench import Inputs


def command(
    context: Context,
    model: options.Model,
    inputs: Inputs = None,
    budget: Annotated[float, Option(metavar="MINUTES", help="The most time to take.")] = 10.0,
    objective: Annotated[
        str, Option(help="fps, or energy for each image, which needs tegrastats.")
    ] = "fps",
    fresh: Annotated[bool, Option("--fresh", help="Measure again what has been measured.")] = False,
    **of_compile: Any,
) -> None:
    """Find the fastest mapping by measuring on this machine, and compile it.

    Measurements are kept in x.profile.json, or in the file that --profile names.
    """
    from jedic.cli.summary import print_bundle
    from jedic.tuning import tune

    given = compiling.compile_options(context)
    with output.progress() as progress:
        tuned = tune(progress=progress, **{**given, "inputs": inputs or ()})
    print_bundle(tuned.bundle, with_warnings=False)  # they have just been logged
    for name, trial in (("Default", tuned.default), ("Tuned", tuned.best)):
        energy = "" if trial.joules is None else f", {trial.joules:.3g} J an image"
        latency = f"latency p50 {trial.p50_ms:.1f} ms, p99 {trial.p99_ms:.1f} ms"
        output.say(f"{name}, measured: {trial.fps:.1f} images/s, {latency}{energy}")
    setting = tuned.best.setting
    output.say(
        f"Compile it with: --split {shlex.quote(setting.split)} "
        f"--streams {':'.join(map(str, setting.streams))} --buffers {setting.buffers}"
    )
    output.say(
        f"Run it with: --pre-workers {setting.pre_workers} --post-workers {setting.post_workers} "
        "(this bundle's defaults)"
    )
    output.say(f"For --split auto elsewhere: --profile {shlex.quote(str(tuned.profile))}")


def _add_options_of_compile() -> None:
    """Typer reads a command's options from its signature."""
    parameters: dict[str, inspect.Parameter] = {}
    for function in (command, compiling.command):
        hints = options.type_hints(function)
        for name, parameter in inspect.signature(function).parameters.items():
            if name not in ("config", "of_compile"):
                parameters.setdefault(name, parameter.replace(annotation=hints[name]))
    command.__signature__ = inspect.Signature(list(parameters.values()))  # type: ignore[attr-defined]
    command.__annotations__ = {name: each.annotation for name, each in parameters.items()}


_add_options_of_compile()
