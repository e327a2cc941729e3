"""Tell profilers what ran where, and when."""

from __future__ import annotations

from functools import lru_cache
from typing import Callable, NamedTuple, TypeVar

from typing_extensions import ParamSpec

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Span(NamedTuple):
    """One step of one batch. Times are seconds on the clock of `time.perf_counter`."""

    batch: int  # counted over the pipeline's life, in the order that slots were taken
    step: str  # "pre", "stage 0", "stage 1", ... or "post"
    device: str
    lane: int  # which of the stage's streams, or the worker thread's identifier
    start: float
    end: float


Timeline = Callable[[Span], None]


def with_nvtx_range(name: str, work: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Make `work` show in Nsight Systems, if the nvtx package is installed."""
    if (marks := _nvtx()) is None:
        return work
    push, pop = marks

    def marked(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        push(name, domain="jedic")
        try:
            return work(*arguments, **keywords)
        finally:
            pop(domain="jedic")

    return marked


@lru_cache(maxsize=None)
def _nvtx() -> tuple[Callable[..., None], Callable[..., None]] | None:
    try:
        import nvtx
    except ImportError:
        return None
    return nvtx.push_range, nvtx.pop_range
