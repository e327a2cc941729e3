import shlex
from typing import Any

from typer import Option
from typing_extensions import Annotated

from jedic.cli import flags, output
from jedic.cli.bench import Inputs
from jedic.options import FLAGS


@flags.taking(*FLAGS)
def command(
    model: flags.ModelArgument,
    inputs: Inputs = None,
    budget: Annotated[float, Option(metavar="MINUTES", help="The time limit.")] = 10.0,
    objective: Annotated[
        str, Option(help="fps, or energy for each image, which needs tegrastats.")
    ] = "fps",
    fresh: Annotated[bool, Option("--fresh", help="Measure again what has been measured.")] = False,
    **given: Any,
) -> None:
    """Find the fastest mapping by measuring on this machine, and compile it.

    Measurements are kept in x.profile.json, or in the file that --profile names.
    """
    from jedic.report.bundle_summary import bundle_text
    from jedic.tuning import tune

    with output.steps() as progress:
        tuned = tune(
            model,
            inputs or (),
            budget=budget,
            objective=objective,
            fresh=fresh,
            progress=progress,
            **given,
        )
    output.show(bundle_text(tuned.bundle))
    for name, trial in (("Default", tuned.default), ("Tuned", tuned.best)):
        energy = "" if trial.joules is None else f", {trial.joules:.3g} J an image"
        latency = f"latency p50 {trial.p50_ms:.1f} ms, p99 {trial.p99_ms:.1f} ms"
        output.say(f"{name}, measured: {trial.fps:.1f} images/s, {latency}{energy}")
    setting = tuned.best.setting
    precisions = ":".join(setting.precisions or ["int8"] * len(setting.streams))
    output.say(
        f"Compile it with: --split {shlex.quote(str(setting.split))} "
        f"--streams {':'.join(map(str, setting.streams))} --buffers {setting.buffers}"
        + (f" --precision {precisions}" if given.get("precision", "").lower() == "auto" else "")
    )
    output.say(
        f"Run it with: --pre-workers {setting.pre_workers} --post-workers {setting.post_workers} "
        "(this bundle's defaults)"
    )
    output.say(f"For --split auto elsewhere: --profile {shlex.quote(str(tuned.profile))}")
