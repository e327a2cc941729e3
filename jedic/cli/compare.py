from typing import Any, List, Optional

import typer
from typer import Argument, Option
from typing_extensions import Annotated

from jedic.cli import flags, output
from jedic.options import OF_A_COMPARISON


@flags.taking(*OF_A_COMPARISON)
def command(
    first: Annotated[str, Argument(metavar="A", help="The reference: a model or a bundle.")],
    second: Annotated[str, Argument(metavar="B", help="The model or bundle to compare with it.")],
    inputs: Annotated[
        List[str], Argument(metavar="INPUT...", help="Images, videos or arrays, as for run.")
    ],
    as_json: flags.Json = False,
    html: flags.Html = None,
    every: flags.Every = False,
    limit: Annotated[Optional[int], Option(help="Stop after this many frames.")] = None,
    **given: Any,
) -> None:
    """Measure how far two models or bundles agree, and find the layer where they diverge."""
    from jedic.comparison.comparing import compare
    from jedic.report.page import refuse_foreign_page

    refuse_foreign_page(html)
    with output.steps(lines=False) as progress:
        found = compare(first, second, inputs, limit=limit, progress=progress, **given)
    if as_json:
        output.print_json(found.to_json())
    else:
        output.show(found.text(every=every))
    if html is not None:
        found.save_page(html)
    raise typer.Exit(2 if found.unreadable else 0)
