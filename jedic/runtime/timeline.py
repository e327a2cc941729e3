"""Tell profilers what ran where, and when."""

from __future__ import annotations

import json
from collections import Counter
from functools import lru_cache
from pathlib import Path
from typing import Any, Callable, NamedTuple, Sequence, TypeVar

from typing_extensions import ParamSpec

from jedic.files import write_bytes
from jedic.overwriting import refuse_foreign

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


def refuse_foreign_trace(path: Path | None) -> None:
    refuse_foreign(path, rb'"writer": "jedic"}\Z', "a trace")


def write_trace(path: Path, spans: Sequence[Span]) -> None:
    """Each device is a process, with a thread for each stream or worker."""
    origin = min(span.start for span in spans)
    processes: dict[str, int] = {}
    threads: dict[tuple[str, str, int], int] = {}
    lanes: Counter[tuple[str, str]] = Counter()
    events: list[dict[str, Any]] = []
    for span in sorted(spans, key=lambda span: span.start):
        if span.device not in processes:
            processes[span.device] = len(processes) + 1
            events.append(_name("process", span.device, pid=processes[span.device]))
        if (lane := (span.device, span.step, span.lane)) not in threads:
            threads[lane] = 100 + len(threads)  # apart from the processes' numbers
            label = f"{span.step} #{lanes[lane[:2]]}"
            lanes[lane[:2]] += 1
            events.append(_name("thread", label, pid=processes[span.device], tid=threads[lane]))
        events.append(
            {
                "ph": "X",
                "name": span.step,
                "pid": processes[span.device],
                "tid": threads[lane],
                "ts": round(1e6 * (span.start - origin), 3),
                "dur": round(1e6 * (span.end - span.start), 3),
                "args": {"batch": span.batch},
            }
        )
    write_bytes(
        path,
        json.dumps({"traceEvents": events, "displayTimeUnit": "ms", "writer": "jedic"}).encode(),
    )


def _name(what: str, name: str, **where: int) -> dict[str, Any]:
    return {"ph": "M", "name": f"{what}_name", "args": {"name": name}, **where}
