"""Options that several commands share."""

from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Any, Callable, Dict, List, Optional

from typer import Argument, Option
from typing_extensions import Annotated

from jedic.options import FLAGS, flag_of

Command = Callable[..., None]

JEDI = "Options for JEDI's configuration files"  # a panel of the help

OptionalText = Optional[str]
File = Optional[Path]

ModelArgument = Annotated[str, Argument(metavar="MODEL", help="x.onnx, x.cfg or zoo:NAME.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Html = Annotated[File, Option(metavar="FILE", help="Also write an interactive HTML page.")]
Every = Annotated[bool, Option("--all", help="List every layer, and all other rows.")]
BundleArgument = Annotated[Path, Argument(metavar="BUNDLE", help="A compiled bundle.")]

_KINDS: Dict[type, Any] = {list: List[str], dict: List[str]}


def annotation(keyword: str) -> Any:
    """Return Typer's form of an option of `jedic.compile`, whose own default applies."""
    flag, name = FLAGS[keyword], flag_of(keyword)
    spellings = [f"{name}/--no-{name[2:]}" if flag.kind is bool else name]
    text = flag.help + " Repeatable." * (flag.kind in _KINDS)
    option = Option(*spellings, *["-o"] * (keyword == "output"), metavar=flag.metavar, help=text)
    return Annotated[Optional[_KINDS.get(flag.kind, flag.kind)], option]


PluginOption = annotation("plugins")
BackendOption = annotation("backend")
PreprocessOption = annotation("preprocess")


def taking(*keywords: str) -> Callable[[Command], Command]:
    """Add these options of `compile` to a command. Its `**` keywords get those that were given."""

    def extended(command: Command) -> Command:
        @wraps(command)
        def with_given(**values: Any) -> None:
            given = {k: v for k, v in values.items() if v is not None or k not in keywords}
            if "app_options" in given:
                from jedic.apps.tasks.app_options import parse_options

                given["app_options"] = parse_options(given["app_options"])
            command(**given)

        *own, _ = signature(command).parameters.values()
        added = [
            Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation(name))
            for name in keywords
        ]
        with_given.__signature__ = Signature([*own, *added])  # type: ignore[attr-defined]
        with_given.__annotations__ = {each.name: each.annotation for each in (*own, *added)}
        return with_given

    return extended


def all_but(*keywords: str) -> List[str]:
    return [name for name in FLAGS if name not in keywords]
