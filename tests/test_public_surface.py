"""public_surface.txt lists what the manual shows. Taking from it needs a step in the changelog."""

import dataclasses
import inspect
import re
from importlib import import_module
from pathlib import Path

import typer.main

from jedic import Compilation
from jedic.cli import app
from jedic.ir import Builder, Layer
from jedic.options import Options

PUBLIC = ("jedic", "jedic.apps", "jedic.backends", "jedic.jedi", "jedic.passes")
RELEASED = Path(__file__).with_name("public_surface.txt")


def signature(name, function):
    parameters = inspect.signature(function).parameters.values()
    in_order = [
        p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD and p.name != "self"
    ]
    yield name
    yield from (f"{name}({word} at {index})" for index, word in enumerate(in_order))
    yield from (f"{name}({p.name}=)" for p in parameters if p.kind is p.KEYWORD_ONLY)


def members(name, thing):
    if inspect.isfunction(thing):
        yield from signature(name, thing)
        return
    yield name
    if not inspect.isclass(thing) or thing is Compilation:  # which only `compile` makes
        return
    fields = getattr(thing, "_fields", None) or getattr(thing, "__dataclass_fields__", ())
    yield from (f"{name}.{field}" for field in fields if field[0] != "_")
    for key, value in vars(thing).items():
        if inspect.isfunction(value) and (key[0] != "_" or (key == "__init__" and not fields)):
            yield from signature(f"{name}.{key}", value)
        elif isinstance(value, (property, classmethod)) and key[0] != "_":
            yield f"{name}.{key}"


def options(name, command):
    yield name
    for parameter in command.params:
        flags = (*parameter.opts, *parameter.secondary_opts)
        yield from (f"{name} {flag}" for flag in flags if flag.startswith("-"))
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from options(f"{name} {word}", subcommand)


def surface():
    for module in map(import_module, PUBLIC):
        for name in module.__all__:
            yield from members(f"{module.__name__}.{name}", getattr(module, name))
    yield from (f"jedic.compile({field.name}=)" for field in dataclasses.fields(Options))
    yield from members("Layer", Layer)
    for method in ("op", "ops", "result"):
        yield from signature(f"Builder.{method}", getattr(Builder, method))
    yield from options("jedic", typer.main.get_command(app))


def test_what_the_manual_shows_exists():
    assert set(RELEASED.read_text().splitlines()) - set(surface()) == set()


def test_each_exported_name_is_listed():
    modules = map(import_module, PUBLIC)
    exported = {f"{module.__name__}.{name}" for module in modules for name in module.__all__}
    assert exported - set(RELEASED.read_text().splitlines()) == set()


def test_each_listed_flag_is_in_the_manual():
    manual = "".join(page.read_text("utf-8") for page in RELEASED.parents[1].glob("docs/*.md"))
    flags = set(re.findall(r" (-[\w-]+)", RELEASED.read_text()))
    assert flags - set(re.findall(r"-[\w-]+", manual)) == set()
