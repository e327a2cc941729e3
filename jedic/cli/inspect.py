from pathlib import Path
from typing import Any, Optional

from typer import Argument
from typing_extensions import Annotated

from jedic.cli import flags, output
from jedic.errors import InputError
from jedic.options import flag_of


@flags.taking(*flags.all_but("output", "timing_cache", "dump_passes"))
def command(
    subject: Annotated[
        str, Argument(metavar="MODEL|BUNDLE", help="x.onnx, x.cfg, zoo:NAME or x.jedic.")
    ],
    as_json: flags.Json = False,
    html: flags.Html = None,
    every: flags.Every = False,
    **given: Any,
) -> None:
    """Show what the DLA makes of a model and where to cut it, or a bundle's stages."""
    from jedic.bundle.reader import is_bundle

    if is_bundle(subject) or Path(subject).is_dir():
        if given:
            raise InputError(
                f"{flag_of(next(iter(given)))} is for a model; {subject} is a bundle.",
                "Leave it out, or inspect the model.",
            )
        _inspect_bundle(Path(subject), as_json, html, every)
        return

    from jedic.compiler.recipe_files import read_options
    from jedic.models import model_files
    from jedic.overwriting import refuse_overwriting
    from jedic.report.inspection import inspect_model
    from jedic.report.model_summary import model_json, model_text
    from jedic.report.page import model_page, refuse_foreign_page, write_page

    files = (value for value in given.values() if isinstance(value, Path))
    refuse_overwriting(html, [*model_files(subject, given.get("weights")), *files])
    refuse_foreign_page(html)
    with output.steps(lines="calibration" in given) as progress:
        inspection = inspect_model(subject, read_options({**given, "progress": progress}))
    if html is not None:
        write_page(html, model_page(inspection))
    if as_json:
        output.print_json(model_json(inspection))
    else:
        output.show(model_text(inspection, every=every))


def _inspect_bundle(path: Path, as_json: bool, html: Optional[Path], every: bool) -> None:
    from jedic.bundle.reader import Bundle, files_of
    from jedic.overwriting import refuse_overwriting
    from jedic.report.bundle_summary import bundle_json, bundle_text, history_text

    bundle = Bundle(path)
    refuse_overwriting(html, files_of(bundle))
    if html is not None:  # the only part that needs the compiler
        from jedic.report.page import bundle_page, write_page

        write_page(html, bundle_page(bundle))
    if as_json:
        output.print_json(bundle_json(bundle))
    else:
        output.show(bundle_text(bundle, every=every))
        output.show(history_text(bundle))
