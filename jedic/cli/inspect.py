from pathlib import Path
from typing import Any, Optional

from typer import Argument, Option
from typing_extensions import Annotated

from jedic.cli import options, output
from jedic.errors import InputError
from jedic.options import flag_of


@options.taking(*options.all_but("output", "timing_cache", "dump_passes"))
def command(
    subject: Annotated[
        str, Argument(metavar="MODEL|BUNDLE", help="x.onnx, x.cfg, zoo:NAME or x.jedic.")
    ],
    as_json: options.Json = False,
    html: Annotated[
        Optional[Path], Option(metavar="FILE", help="Also draw it, as one page.")
    ] = None,
    **given: Any,
) -> None:
    """Show a model's layers and what the DLA makes of them, or a bundle's stages."""
    if Path(subject).is_dir() or subject.rstrip("/").endswith(".jedic"):
        if given:
            raise InputError(
                f"{flag_of(next(iter(given)))} is for a model; {subject} is a bundle.",
                "Leave it out, or inspect the model.",
            )
        _inspect_bundle(Path(subject), as_json, html)
        return

    from jedic.compiler.recipe_files import read_options
    from jedic.models import model_files
    from jedic.overwriting import refuse_overwriting
    from jedic.report.html import write_page
    from jedic.report.inspection import inspect_model
    from jedic.report.models import model_json, model_text

    files = (value for value in given.values() if isinstance(value, Path))
    refuse_overwriting(html, [*model_files(subject, given.get("weights")), *files])
    with output.steps(lines="calibration" in given) as progress:
        inspection = inspect_model(subject, read_options({**given, "progress": progress}))
    if html is not None:
        write_page(inspection, html)
    if as_json:
        output.print_json(model_json(inspection))
    else:
        output.show(model_text(inspection))


def _inspect_bundle(path: Path, as_json: bool, html: Optional[Path]) -> None:
    from jedic.bundle.reader import Bundle, files_of
    from jedic.overwriting import refuse_overwriting
    from jedic.report.bundles import bundle_json, bundle_text

    bundle = Bundle(path)
    refuse_overwriting(html, files_of(bundle))
    if html is not None:  # the only part that needs the compiler
        from jedic.report.html import write_page
        from jedic.report.inspection import inspect_bundle

        write_page(inspect_bundle(bundle), html)
    if as_json:
        output.print_json(bundle_json(bundle))
    else:
        output.show(bundle_text(bundle, with_warnings=True))
