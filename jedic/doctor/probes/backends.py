"""TensorRT, as the probes drive it."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

from jedic.backends.backend import Job
from jedic.backends.tensorrt.engine_builder import TensorRT
from jedic.runtime.tensorrt.library import Library


class Probing(TensorRT):
    """Keeps one builder for its many small builds, since a new one loads TensorRT's kernels."""

    def new_builder(self, library: Library) -> Any:
        return _builder(library)


class WithFallback(Probing):
    def dla_flags(self, job: Job) -> list[str]:
        return ["GPU_FALLBACK"]


class WithoutFallback(Probing):
    def dla_flags(self, job: Job) -> list[str]:
        return ["DIRECT_IO"]


def name_of(backend: type[Probing]) -> str:
    return f"{backend.__module__}:{backend.__name__}"


@lru_cache(maxsize=1)
def _builder(library: Library) -> Any:
    return library.new_builder()
