"""Split a vision model across a Jetson's GPU and DLA cores, and run it as a pipeline.

The names in ``__all__`` are the public interface. Each is imported on first use, so that a
deployed bundle runs where the compiler's dependencies are not installed.
"""

from __future__ import annotations

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jedic.apps.predictor import Predictor
    from jedic.bundle.packing import pack
    from jedic.bundle.reader import Bundle
    from jedic.comparison.comparing import compare
    from jedic.compiler.build.building import build
    from jedic.compiler.compilation import Compilation
    from jedic.compiler.compiling import compile
    from jedic.compiler.passes import PASSES
    from jedic.errors import InputError, JedicError
    from jedic.ir import Graph
    from jedic.models import load
    from jedic.planning import plan
    from jedic.runtime.pipeline import Pipeline

# Both libraries report to their makers unless these are set before they load.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
# Or idle BLAS threads spin after each product, on the cores that ONNX Runtime needs next.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "12")

__version__ = "0.1.0"

__all__ = [
    "PASSES",
    "Bundle",
    "Compilation",
    "Graph",
    "InputError",
    "JedicError",
    "Pipeline",
    "Predictor",
    "build",
    "compare",
    "compile",
    "load",
    "pack",
    "plan",
]

_HOMES = {
    "PASSES": "jedic.compiler.passes",
    "Bundle": "jedic.bundle.reader",
    "Compilation": "jedic.compiler.compilation",
    "Graph": "jedic.ir",
    "InputError": "jedic.errors",
    "JedicError": "jedic.errors",
    "Pipeline": "jedic.runtime.pipeline",
    "Predictor": "jedic.apps.predictor",
    "build": "jedic.compiler.build.building",
    "compare": "jedic.comparison.comparing",
    "compile": "jedic.compiler.compiling",
    "load": "jedic.models",
    "pack": "jedic.bundle.packing",
    "plan": "jedic.planning",
}


def __getattr__(name: str) -> Any:
    if name == "passes":
        return import_module("jedic.passes")
    if name not in _HOMES:
        raise AttributeError(f"module 'jedic' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
