"""Application options: read them from text, and give them their types."""

from __future__ import annotations

import math
from typing import Any, Collection, Mapping, Sequence, Tuple, TypeVar

import msgspec

from jedic.errors import InputError, choose

S = TypeVar("S", bound=msgspec.Struct)


def parse_options(pairs: Sequence[str]) -> dict[str, str]:
    """Read the KEY=VALUE words of a command line."""
    if bad := [pair for pair in pairs if "=" not in pair]:
        raise InputError(
            f"the application option {bad[0]!r} has no value.",
            "Write it as KEY=VALUE, such as resize=letterbox.",
        )
    return {key.strip(): value for key, _, value in (pair.partition("=") for pair in pairs)}


def canonical(given: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    """Return options under their own names, however those were typed."""
    if given and not known:
        raise InputError(
            f"bare tensors have no option {next(iter(given))!r}.", "Name an application with --app."
        )
    return {
        choose("application option", key.replace("-", "_"), known): value
        for key, value in given.items()
    }


def typed(struct: S, options: Mapping[str, Any]) -> S:
    """Return a struct with those of the options that are its fields, each in its field's type."""
    types = {field.name: field.type for field in msgspec.structs.fields(struct)}
    own = {key: _convert(key, value, types[key]) for key, value in options.items() if key in types}
    return msgspec.structs.replace(struct, **own)


def like_defaults(defaults: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that have these defaults, each in the type of its default."""
    return {key: _convert(key, options.get(key, x), _type_of(x)) for key, x in defaults.items()}


def _type_of(default: object) -> Any:
    if default is None:
        return Any
    return Tuple[float, ...] if isinstance(default, (tuple, list)) else type(default)


def _convert(key: str, value: Any, kind: Any) -> Any:
    origin, members = getattr(kind, "__origin__", None), getattr(kind, "__args__", ())
    if members and all(isinstance(member, str) for member in members):
        return choose(key, str(value).replace("_", "-"), members)
    plain = value.tolist() if hasattr(value, "tolist") else value
    plain = plain.strip() if isinstance(plain, str) else plain
    if origin is tuple:
        words = plain.strip("()[] ").replace(",", " ").split() if isinstance(plain, str) else plain
        plain = list(words) if isinstance(words, (list, tuple)) else [words]
        plain *= 3 if len(plain) == 1 and len(members) == 3 else 1  # the same for each channel
    try:
        converted = msgspec.convert(plain, kind, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"the option {key} cannot be {value!r}.", f"{error}.") from None
    numbers = converted if isinstance(converted, tuple) else (converted,)
    if any(isinstance(number, float) and not math.isfinite(number) for number in numbers):
        raise InputError(f"the option {key} cannot be {value!r}.", "Give a finite number.")
    return converted
