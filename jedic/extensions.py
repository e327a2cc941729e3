"""Find and import users' classes: back ends and applications."""

from __future__ import annotations

import runpy
import sys
from importlib import import_module
from pathlib import Path
from typing import Any, Mapping

from jedic.errors import InputError, first_line, suggest
from jedic.text import require_file


def installed(group: str) -> dict[str, str]:
    """Return the `module:Class` of each entry point in a group by its name, importing none."""
    from importlib.metadata import distributions  # slow to import, and seldom needed

    points = (point for package in distributions() for point in package.entry_points)
    return {point.name: point.value for point in points if point.group == group}


def import_class(name: str, base: type, kind: str) -> Any:
    """Return the subclass of `base` at `module:Class` or `file.py:Class`."""
    where, _, attribute = (part.strip() for part in name.rpartition(":"))
    members = _members(where, kind)
    found = members.get(attribute)
    if not (isinstance(found, type) and issubclass(found, base)):
        raise InputError(
            f"cannot load {name}: {where} has no {kind} called {attribute}.",
            "" if found else suggest(attribute, members),
            "Name its class as module:Class or file.py:Class.",
        )
    return found


def _members(where: str, kind: str) -> Mapping[str, Any]:
    """Run a Python file, or import a module from the usual places or the working folder."""
    if where.endswith(".py"):
        require_file(Path(where), "a Python file")
    sys.path.append(here := str(Path.cwd()))
    try:
        return runpy.run_path(where) if where.endswith(".py") else vars(import_module(where))
    except Exception as error:
        raise InputError(
            f"cannot load the {kind} from {where}: {type(error).__name__}: {first_line(error)}.",
            "Install it, or check that Python can import it from this folder.",
        ) from error
    finally:
        del sys.path[-1 - sys.path[::-1].index(here)]  # the last: it may have been there before
