"""A recipe as YAML: the one that each bundle holds, and the one that --recipe names."""

from __future__ import annotations

import logging
import os
import shlex
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any, Dict, List, Mapping, Optional, Union

import msgspec
import yaml

from jedic.apps.tasks.preprocessing import NORMALIZATION
from jedic.apps.tasks.settling import is_file
from jedic.errors import InputError, listed, suggest
from jedic.files import StrPath
from jedic.ir import Graph
from jedic.ir.digests import architecture_digest
from jedic.models.input_shapes import parse_shapes
from jedic.options import AUTO, FLAGS, OF_A_RECIPE, OF_STAGES, Options, Recipe, each_stage, flag_of
from jedic.text import read_text

FORMAT = 1

_KEYS = ("format", "architecture", *OF_A_RECIPE)
_FORM = "A recipe has one option on each line, like: precision: int8"
_HEADER = "# Each key is an option of jedic compile. Use it with: --recipe FILE\n"
_OF_CODE = "app", "backend"  # they may name a Python class
_FORMS: dict[str, tuple[Any, str]] = {  # of the keys that take more than a word
    **dict.fromkeys(OF_STAGES, (Union[str, List[Optional[str]], None], "one value, or [A, B]")),
    **dict.fromkeys(
        ["names", "frame_size", *(name for name, flag in FLAGS.items() if flag.kind is list)],
        (Union[str, List[str], None], "its flag takes it, or as a list of those: [A, B]"),
    ),
    "app_options": (Optional[Dict[str, Any]], "{KEY: VALUE}"),
    "preprocess": (Union[str, Dict[str, Any], None], "a name, a file, or {KEY: VALUE}"),
}
_DEEPEST = 3  # an application's option may be a list of lists

_log = logging.getLogger(__name__)


def read_options(keywords: Mapping[str, Any]) -> Options:
    """Return `compile`'s keywords, laid over the recipe that they may name."""
    known = [*FLAGS, "progress"]
    for name in keywords.keys() - known:
        raise TypeError(f"unexpected keyword argument {name!r}. {suggest(name, known)}".strip())
    given = {name: value for name, value in keywords.items() if value is not None}
    if "recipe" not in given:
        return Options(**given)
    path = Path(given["recipe"])
    stored, lines = _read(path)
    kept = _still_holding(stored, given)
    for name in (x for x in _OF_CODE if ":" in kept.get(x, "")):
        raise InputError(
            f"{path}, line {lines[name]}: the Python class {kept[name]} needs your permission.",
            f"If you trust that code, add: {flag_of(name)} {shlex.quote(kept[name])}",
        )
    lines = {name: lines[name] for name in kept}
    if "app_options" in given:
        given["app_options"] = {**kept.get("app_options", {}), **given["app_options"]}
    return Options(**{**kept, **given}, lines=lines)


def _still_holding(stored: dict[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Return what no flag replaces, less what cannot go with the flags."""
    kept = {name: x for name, x in stored.items() if name not in given or name == "app_options"}
    flags, stale = Options(**given), {"fp16_fallback"} if "max_loss" in given else set()
    if flags.split == AUTO and "split" in given:
        stale.update(["streams", "buffers"])
    if "split" in given:
        counts = {1, len(getattr(flags.split, "devices", [None]))}
        stale.update(x for x in OF_STAGES if len(each_stage(kept.get(x))) not in counts)
    if "embed" in given and not flags.embed:
        stale.update(["frame_size", "top_k"])
    if flags.app and flags.app.rpartition(":")[2] != stored.get("app", "").rpartition(":")[2]:
        stale.add("app_options")
    if "preprocess" in given and "app_options" in kept:
        kept["app_options"] = {
            k: x for k, x in kept["app_options"].items() if k not in NORMALIZATION
        }
    if "input_shape" in given and isinstance(kept.get("preprocess"), dict):
        stale.add("preprocess")  # whose crop is for the other size
    if any(shape[0] != 1 for shape in parse_shapes(flags.input_shape).values()):
        stale.add("batch")
    if "batch" in given and "input_shape" in kept:  # of whose first size only 1 gives way
        with suppress(InputError):  # which loading reports, with its line
            shapes = parse_shapes(kept["input_shape"]).items()
            kept["input_shape"] = _shape_texts({n: (1, *x[1:]) if x[1:] else x for n, x in shapes})
    if "precision" in stale:  # without samples to choose by, the user must say
        stale.remove("precision")
        if "int8" in kept["precision"] and "calibration" in given:
            _log.info("the recipe's precisions are for other stages, so they are chosen again.")
            kept["precision"] = AUTO
    if dropped := [name for name in kept if name in stale and kept[name]]:
        _log.info("the flags leave no use for the recipe's %s.", listed(dropped))
    return {name: value for name, value in kept.items() if name not in stale}


def _read(path: Path) -> tuple[dict[str, Any], dict[str, int]]:
    """Return the values as text, which the options read as they do a flag's, and their lines."""
    text = read_text(path, "a recipe, such as BUNDLE/recipe.yaml")
    try:
        root = yaml.compose(text.replace("\xa0", " ").expandtabs(2), yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "context_mark", None) or getattr(error, "problem_mark", None)
        place = f"{path}, line {mark.line + 1}" if mark else path
        problem = getattr(error, "problem", None) or "it cannot be parsed"
        raise InputError(f"{place}: this is not YAML ({problem}).", _FORM) from None
    if not isinstance(root, yaml.MappingNode):
        raise InputError(f"{path} holds no options, so it is no recipe.", _FORM)
    values: dict[str, Any] = {}
    lines: dict[str, int] = {}
    for key, node in root.value:
        name, line = str(key.value).strip().lower().replace("-", "_"), key.start_mark.line + 1
        try:
            if name in lines:
                raise InputError(f"{name} was given on line {lines[name]} already.", "Keep one.")
            lines[name], value = line, _plain(node)
            if _is_given(name, value):
                values[name] = value
        except InputError as error:
            raise InputError(f"{path}, line {line}: {error.message}", *error.hints) from None
    if isinstance(values.get("names"), str):
        values["names"] = path.parent / values["names"]
    if is_file(values.get("preprocess")):
        values["preprocess"] = path.parent / values["preprocess"]
    return values, lines


def _plain(node: yaml.Node, depth: int = 0) -> Any:
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag.endswith(":null") else node.value
    if depth == _DEEPEST:
        raise InputError("this value is nested too deeply.", _FORM)
    if isinstance(node, yaml.SequenceNode):
        return [_plain(each, depth + 1) for each in node.value]
    return {_plain(key, _DEEPEST): _plain(value, depth + 1) for key, value in node.value}


def _is_given(name: str, value: Any) -> bool:
    """Refuse an unknown key, and a value of a form that its option never takes."""
    if name not in _KEYS:
        hint = f"Give it as {flag_of(name)}." if name in FLAGS else suggest(name, _KEYS)
        raise InputError(
            f"a recipe has no key {name!r}.", hint, f"Its keys are: {', '.join(_KEYS)}."
        )
    if name == "format" and value != str(FORMAT):
        raise InputError(f"this jedic reads recipe format {FORMAT}, not {value}.", "Upgrade jedic.")
    form, example = _FORMS.get(name, (Optional[str], "one word or number"))
    try:
        msgspec.convert(value, form)
    except msgspec.ValidationError:
        raise InputError(f"{name} cannot be {value}.", f"Write it as {example}.") from None
    return value is not None and name != "format"


def require_architecture(graph: Graph, options: Options) -> None:
    if options.architecture not in (None, own := architecture_digest(graph)):
        raise InputError(
            f"{options.recipe}, line {options.lines['architecture']}: this recipe is for another "
            f"architecture ({options.architecture}) than that of {graph.name} ({own}), so its "
            "layer numbers mean nothing here.",
            "Give it the same model, or one that was retrained from it, or leave --recipe out.",
        )


def plain_values(recipe: Recipe) -> dict[str, Any]:
    """Return the options that are not at their defaults, as values that JSON and YAML hold."""
    given = ((x.name, getattr(recipe, x.name), x.default) for x in fields(recipe) if x.metadata)
    return {name: _stored(name, x) for name, x, usual in given if x is not usual and x is not None}


def _stored(name: str, value: Any) -> Any:
    if name in ("pin", "layer_precision") and isinstance(value, Mapping):
        return [f"{layers}={setting}" for layers, setting in value.items()]
    if name == "input_shape":
        return _shape_texts(parse_shapes(value))
    if name == "frame_size":
        return "{}x{}".format(*value)
    if name == "plugins":
        return [*map(_file_name, value)]
    is_path = FLAGS[name].kind is Path or name in (*_OF_CODE, "preprocess")
    if isinstance(value, (str, os.PathLike)) and is_path:
        return _file_name(value)
    if name in ("calibration", "validation"):
        return f"<{type(value).__name__}>"
    return msgspec.to_builtins(
        value, enc_hook=lambda x: x.tolist() if hasattr(x, "tolist") else str(x)
    )


def _file_name(path: StrPath) -> str:
    return Path(path).absolute().name.encode(errors="replace").decode()


def _shape_texts(shapes: Mapping[str | None, tuple[int, ...]]) -> list[str]:
    return [f"{name}:" * bool(name) + "x".join(map(str, shape)) for name, shape in shapes.items()]


def recipe_text(recipe: Recipe, architecture: str) -> str:
    text = _HEADER
    for key, value in {
        "format": FORMAT,
        "architecture": architecture,
        **plain_values(recipe),
    }.items():
        style = None if isinstance(value, (list, tuple, dict)) else False  # a list on one line
        text += yaml.safe_dump({key: value}, default_flow_style=style, allow_unicode=True)
    return text
