"""How long jedic takes to start, against importing the libraries that it needs for that."""

from __future__ import annotations

import subprocess
import sys
from functools import partial

import jedic
from benchmarks.measuring import cost_of, interleave, seconds
from benchmarks.reporting import heading, judge, line, ratios, show
from benchmarks.settings import Settings

_COMPILER = ("jedic.compiler", "jedic.ir", "onnx", "onnx_graphsurgeon")


def measure(settings: Settings) -> None:
    output = settings.scratch / "shapes.jedic"
    bundle = jedic.compile("zoo:shapes", target="cpu", output=output)
    _compare("jedic --help", ["-m", "jedic", "--help"], "typer, typing_extensions", settings)
    load = f"import jedic; jedic.Pipeline({str(bundle.path)!r}).close()"
    _compare("Loading a small bundle", ["-c", load], "numpy, onnxruntime, msgspec", settings)


def _compare(name: str, arguments: list[str], libraries: str, settings: Settings) -> None:
    heading(name)
    contenders = {
        "jedic": partial(cost_of, sys.executable, *arguments),
        f"import {libraries}": partial(cost_of, sys.executable, "-c", f"import {libraries}"),
    }
    costs = interleave(contenders, settings.rounds(11))
    times = {key: [1e3 * each for each in seconds(runs)] for key, runs in costs.items()}
    show(times, "ms")
    judge("time against the bare import", ratios(*times.values()), at_most=1.5)
    line("=> imports of the compiler", ", ".join(_compiler_imports(arguments)) or "none")


def _compiler_imports(arguments: list[str]) -> list[str]:
    command = [sys.executable, "-X", "importtime", *arguments]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {entry.rpartition("|")[2].strip() for entry in log.splitlines()}
    return [name for name in _COMPILER if name in imported]
