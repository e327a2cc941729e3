from pathlib import Path
from typing import Any, List, Optional

from typer import Argument, Option
from typing_extensions import Annotated

from jedic.cli import flags
from jedic.cli import output as terminal
from jedic.options import OF_ONE_MODEL


@flags.taking(*flags.all_but("output", *OF_ONE_MODEL))
def command(
    models: Annotated[List[str], Argument(metavar="MODEL...", help="x.onnx, x.cfg or zoo:NAME.")],
    rates: Annotated[
        Optional[List[float]],
        Option(
            "--rate", metavar="N", help="Images/s that a model needs: one for each, or for all."
        ),
    ] = None,
    output: Annotated[
        Optional[Path], Option("--output", "-o", metavar="DIR", help="Compile them into this.")
    ] = None,
    as_json: flags.Json = False,
    **given: Any,
) -> None:
    """Map several networks to one board, so that each gets its rate."""
    from jedic.planning import plan
    from jedic.report.plan_summary import plan_json, plan_text

    with terminal.steps(lines=output is not None or "calibration" in given) as progress:
        found = plan(models, rates or (), output=output, progress=progress, **given)
    if as_json:
        terminal.print_json(plan_json(found))
    else:
        terminal.show(plan_text(found))
    found.require_met()
