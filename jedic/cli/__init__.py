"""The `jedic` command. Commands parse and print; they import the rest of jedic only when run.

Their annotations are never postponed, as on Python 3.8 Typer finds no options in text.
"""

import errno
import os
import re
import signal
import sys
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any, Dict, Iterator, List, Optional, Sequence

import typer
from typer.core import TyperCommand
from typing_extensions import Annotated

from jedic import __version__
from jedic.cli import output
from jedic.errors import InputError, JedicError, first_line

# Each is a module of this package with a `command`: a function, or a Typer of subcommands.
_COMMANDS = (
    "compile",
    "convert",
    "inspect",
    "compare",
    "plan",
    "build",
    "verify",
    "pack",
    "run",
    "bench",
    "tune",
    "export",
    "models",
    "doctor",
    "demo",
)


class _Command(TyperCommand):
    """Typer has help panels only with Rich's markup, which would also box and restyle errors."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        panels: Dict[str, List[Any]] = {"Arguments": [], "Options": []}
        for parameter in self.get_params(ctx):
            usual = f"{parameter.param_type_name.title()}s"
            panel = panels.setdefault(getattr(parameter, "rich_help_panel", None) or usual, [])
            panel += filter(None, [parameter.get_help_record(ctx)])
        for title in filter(panels.get, panels):
            with formatter.section(title):
                formatter.write_dl(panels[title])


app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for _name in _COMMANDS:
    _command = import_module(f"{__name__}.{_name}").command
    if isinstance(_command, typer.Typer):
        app.add_typer(_command, name=_name)
    else:
        app.command(_name, cls=_Command)(_command)


def _print_version(asked: bool) -> None:
    if asked:
        output.say(f"jedic {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
    traceback: Annotated[
        bool, typer.Option("--traceback", help="Show where an error came from.")
    ] = False,
) -> None:
    """Split a vision model across a Jetson's GPU and DLA cores, and run it as a pipeline."""


def main(arguments: Optional[Sequence[str]] = None) -> None:
    """Run the command and exit: 0 for success, 2 for a fault in the input, 1 for anything else."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    try:
        with output.showing_log(), _stopping_cleanly():
            app(_with_optional_values(arguments), prog_name="jedic")
    except Exception as error:
        if "--traceback" in arguments:
            raise
        output.error(_explain(error))
        sys.exit(2 if isinstance(error, InputError) else 1)


def _with_optional_values(arguments: Sequence[str]) -> List[str]:
    """Typer has no option whose value may be left out, so such a --tile gets an empty one."""
    return [
        "--tile="
        if word == "--tile" and not re.fullmatch(r"[0-9]+([xX\u00d7][0-9]*)?", after)
        else word
        for word, after in zip(arguments, [*arguments[1:], ""])
    ]


@contextmanager
def _stopping_cleanly() -> Iterator[None]:
    """Treat SIGTERM and a lost terminal as Ctrl-C, so that files are finished or taken back."""
    with ExitStack() as restoring:
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) is not signal.SIG_IGN:  # as it is under nohup
                before = signal.signal(number, signal.default_int_handler)
                restoring.callback(signal.signal, number, before)
        yield


def _explain(error: Exception) -> str:
    if isinstance(error, JedicError):
        return str(error)
    if isinstance(error, ModuleNotFoundError):
        return (
            f"this needs the {error.name} package, which is not installed.\n"
            "  Run it on a full install: in jedic's source folder, pip install ."
        )
    if isinstance(error, MemoryError):
        return "out of memory.\n  Use a smaller batch or input, or fewer buffers."
    if isinstance(error, OSError) and error.errno:
        place = f" ({error.filename})" if error.filename else ""
        hint = "\n  Free some space and try again." if error.errno == errno.ENOSPC else ""
        return f"{os.strerror(error.errno)}{place}.{hint}"
    return (
        f"unexpected {type(error).__name__}: {first_line(error)}\n"
        "  This is a fault in jedic. To report it, add the output of: jedic --traceback COMMAND ..."
    )
