"""Write a timeline in the Trace Event format, which ui.perfetto.dev opens."""

from __future__ import annotations

import json
from collections import Counter
from pathlib import Path
from typing import Any, Sequence

from jedic.files import write_bytes
from jedic.runtime.timeline import Span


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
    write_bytes(path, json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}).encode())


def _name(what: str, name: str, **where: int) -> dict[str, Any]:
    return {"ph": "M", "name": f"{what}_name", "args": {"name": name}, **where}
