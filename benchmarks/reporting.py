"""Print medians, spreads, and ratios against their targets."""

from __future__ import annotations

from statistics import median
from typing import Mapping, Sequence

from benchmarks.measuring import Cost, megabytes, seconds

_NAME_WIDTH = 52


def heading(text: str) -> None:
    print(f"\n{text}\n{'-' * len(text)}", flush=True)


def line(name: str, text: str) -> None:
    print(f"  {name:<{_NAME_WIDTH}} {text}", flush=True)


def figure(samples: Sequence[float], unit: str) -> str:
    """Return the median, and the lowest and highest sample."""
    spread = f" ({_number(min(samples))} to {_number(max(samples))})" if len(samples) > 1 else ""
    return f"{_number(median(samples))} {unit}{spread}"


def show(results: Mapping[str, Sequence[float]], unit: str) -> None:
    for name, samples in results.items():
        line(name, figure(samples, unit))


def show_costs(results: Mapping[str, Sequence[Cost]]) -> None:
    for name, costs in results.items():
        cpu = median(cost.cpu_seconds for cost in costs)
        peak = median(megabytes(costs))
        line(name, f"{figure(seconds(costs), 's')}, {cpu:.2f} s of CPU, {peak:,.0f} MB")


def ratios(ours: Sequence[float], theirs: Sequence[float]) -> list[float]:
    """Compare round by round: two runs of one round met the machine in the same state."""
    return [a / b for a, b in zip(ours, theirs)]


def judge(
    name: str,
    samples: Sequence[float],
    unit: str = "x",
    *,
    at_least: float | None = None,
    at_most: float | None = None,
) -> None:
    """Print a figure, and whether its median meets the target, if it has one."""
    verdict = ""
    if at_least is not None:
        verdict = f"; at least {at_least:g}: {'met' if median(samples) >= at_least else 'SHORT'}"
    if at_most is not None:
        verdict = f"; at most {at_most:g}: {'met' if median(samples) <= at_most else 'SHORT'}"
    line(f"=> {name}", figure(samples, unit) + verdict)


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"
