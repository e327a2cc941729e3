"""Take turns between contenders, and time a command in a process of its own."""

from __future__ import annotations

import os
import subprocess
import sys
from typing import Callable, Mapping, NamedTuple, Sequence, TypeVar

from jedic.files import StrPath

T = TypeVar("T")

JEDIC = (sys.executable, "-m", "jedic")

# Linux counts a parent's peak memory to its child, so a small process stands between the two.
_LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
status = subprocess.call(sys.argv[1:], stdout=sys.stderr)
seconds, used = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
print(seconds, used.ru_utime + used.ru_stime, used.ru_maxrss * 1024 / 1e6)
sys.exit(status)
"""


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float  # peak resident memory


def interleave(contenders: Mapping[str, Callable[[], T]], rounds: int) -> dict[str, list[T]]:
    """Run each once a round, so that a slow spell of the machine falls on all alike.

    Every other round runs backwards, so that none always follows the same neighbour.
    """
    results: dict[str, list[T]] = {name: [] for name in contenders}
    for index in range(rounds):
        for name in list(contenders)[:: -1 if index % 2 else 1]:
            results[name].append(contenders[name]())
    return results


def cost_of(*command: StrPath) -> Cost:
    """Run a command, from the start of its interpreter to its exit."""
    words = [os.fspath(word) for word in command]
    done = subprocess.run(
        [sys.executable, "-S", "-c", _LAUNCHER, *words], capture_output=True, text=True
    )
    if done.returncode:
        raise RuntimeError(f"{' '.join(words)} failed:\n{done.stderr}")
    return Cost(*map(float, done.stdout.split()))


def seconds(costs: Sequence[Cost]) -> list[float]:
    return [cost.seconds for cost in costs]


def megabytes(costs: Sequence[Cost]) -> list[float]:
    return [cost.megabytes for cost in costs]
