from typing import Any

from typer import Argument, Option
from typing_extensions import Annotated

from jedic.cli import flags, output
from jedic.cli.flags import File, OptionalText
from jedic.errors import InputError
from jedic.options import FLAGS, flag_of


@flags.taking(*FLAGS)
def command(
    model: Annotated[
        OptionalText, Argument(metavar="MODEL", help="x.onnx, x.cfg or zoo:NAME.")
    ] = None,
    config: Annotated[
        File,
        Option(
            "--config",
            "-c",
            metavar="JEDI.cfg",
            help="Compile what such a file describes.",
            rich_help_panel=flags.JEDI,
        ),
    ] = None,
    **given: Any,
) -> None:
    """Compile a model into a bundle of stages."""
    from jedic.report.bundle_summary import bundle_text

    if (model is None) == (config is None):
        raise InputError("give either a MODEL or -c JEDI.cfg.", "See: jedic compile --help")
    if config is not None and given:
        raise InputError(
            f"{flag_of(next(iter(given)))} does not go with -c.",
            "Put the setting in the JEDI file.",
        )
    with output.steps() as progress:
        if config is not None:
            from jedic.jedi import compile_config

            bundles = compile_config(config, progress=progress)
        else:
            from jedic.compiler.compiling import compile

            assert model is not None
            bundles = [compile(model, progress=progress, **given)]
    for bundle in bundles:
        output.show(bundle_text(bundle))
