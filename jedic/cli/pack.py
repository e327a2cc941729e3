"""jedic pack"""

from typer import Option
from typing_extensions import Annotated

from jedic.cli import flags, output


def command(
    bundle: flags.BundleArgument,
    file: Annotated[
        flags.File,
        Option(
            "--output", "-o", metavar="FILE.zip", help="By default, NAME.zip or NAME.plans.zip."
        ),
    ] = None,
    plans_only: Annotated[
        bool, Option("--plans-only", help="Leave out what only a new build or a CPU run needs.")
    ] = False,
) -> None:
    """Write a bundle as one zip file, which every command takes in its place."""
    from jedic.bundle.packing import pack
    from jedic.files import sha256
    from jedic.wording import size

    path = pack(bundle, file, plans_only=plans_only).path
    output.say(f"Wrote {path}: {size(path.stat().st_size)}, SHA-256 {sha256(path)}")
