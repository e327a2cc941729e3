from __future__ import annotations

from pathlib import Path
from typing import Optional

from typer import Argument, Context, Option
from typing_extensions import Annotated

from jedic.cli import options, output
from jedic.errors import InputError


def command(
    context: Context,
    subject: Annotated[
        str, Argument(metavar="MODEL|BUNDLE", help="x.onnx, x.cfg, zoo:NAME or x.jedic.")
    ],
    target: options.Target = None,
    precision: options.Precision = None,
    split: options.Split = None,
    weights: options.Weights = None,
    input_shape: options.InputShape = None,
    batch: options.Batch = None,
    classes: options.Classes = None,
    pin: options.Pin = None,
    exact: options.Exact = False,
    max_latency: options.MaxLatency = None,
    profile: options.Profile = None,
    as_json: options.Json = False,
    html: Annotated[
        Optional[Path], Option(metavar="FILE", help="Also draw it, as one page.")
    ] = None,
) -> None:
    """Show a model's layers and what the DLA makes of them, or a bundle's stages."""
    own = ("subject", "as_json", "html")
    given = {key: value for key, value in context.params.items() if key not in own and value}
    if Path(subject).is_dir() or subject.rstrip("/").endswith(".jedic"):
        if given:
            raise InputError(
                f"--{next(iter(given)).replace('_', '-')} is for a model; {subject} is a bundle.",
                "Leave it out, or inspect the model.",
            )
        _inspect_bundle(Path(subject), as_json, html)
        return

    from jedic.cli.layers import model_json, print_model
    from jedic.compiler.inspection import inspect_model
    from jedic.compiler.options import Options
    from jedic.compiler.page import write_page
    from jedic.files import refuse_overwriting
    from jedic.models import model_files

    refuse_overwriting(html, [*model_files(subject, weights), profile])
    inspection = inspect_model(subject, Options(**given))
    if html is not None:
        write_page(inspection, html)
    if as_json:
        output.print_json(model_json(inspection))
    else:
        print_model(inspection)


def _inspect_bundle(path: Path, as_json: bool, html: Path | None) -> None:
    from jedic.cli.summary import bundle_json, print_bundle
    from jedic.files import refuse_overwriting
    from jedic.runtime.bundle import Bundle, files_of

    bundle = Bundle(path)
    refuse_overwriting(html, files_of(bundle))
    if html is not None:  # the only part that needs the compiler
        from jedic.compiler.inspection import inspect_bundle
        from jedic.compiler.page import write_page

        write_page(inspect_bundle(bundle), html)
    if as_json:
        output.print_json(bundle_json(bundle))
    else:
        print_bundle(bundle, with_warnings=True)
