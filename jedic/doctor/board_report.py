"""`jedic doctor --report`: run the probes, and keep what they find in one JSON file."""

from __future__ import annotations

import platform
import re
import sys
import tempfile
from contextlib import closing, suppress
from pathlib import Path
from time import monotonic
from typing import Any, Dict, List, Sequence

import msgspec

from jedic import __version__
from jedic.board.jetson import find_board, power_mode
from jedic.doctor.probes.probe import Facts, Probe, rounded
from jedic.doctor.probes.questions import question_probes
from jedic.doctor.probes.rewrites import rewrite_probes
from jedic.doctor.probes.timings import timing_probes
from jedic.doctor.probes.verdicts import verdict_probes
from jedic.doctor.worker import ProbeProcess
from jedic.errors import InputError, JedicError, Unavailable
from jedic.files import cache_folder, write_bytes
from jedic.overwriting import refuse_foreign
from jedic.progress import Progress, no_progress
from jedic.runtime.cuda.api import open_cuda
from jedic.runtime.host.libraries import check_onnxruntime, onnxruntime_version
from jedic.runtime.machine import this_target
from jedic.runtime.tensorrt.library import TENSORRT, open_library

SECONDS = 600
SECTIONS = ("verdicts", "rewrites", "questions", "timings")

_PATH = re.compile(r"(?<![\w/.)\]])/[^\s/'\"]+/[^\s'\")]*")


class BoardReport(msgspec.Struct, kw_only=True):
    """docs/jetson.md describes each part."""

    format: int = 1
    machine: Dict[str, Any]
    verdicts: List[Facts] = []
    rewrites: List[Facts] = []
    questions: List[Facts] = []
    timings: List[Facts] = []
    failures: List[Facts] = []
    not_run: List[str] = []


def write_report(path: Path, progress: Progress = no_progress) -> BoardReport:
    """Probe for ten minutes. If `path` has an unfinished report of this board, go on."""
    if path.exists() and not path.is_file():  # it is written again after each probe
        raise InputError(f"cannot write {path}: it is no plain file.", "Give the name of a file.")
    refuse_foreign(path, rb'\A\{\s*"format": [0-9]+,\s*"machine": \{\s*"jedic":', "a report")
    machine = _describe_machine()
    probes = {probe.id: probe for probe in all_probes(machine["tensorrt"])}
    report = _unfinished(path, machine) or BoardReport(machine=machine, not_run=list(probes))
    report.not_run = [id for id in report.not_run if id in probes]
    _save(path, report)
    deadline = monotonic() + SECONDS
    with closing(ProbeProcess()) as worker:
        for turn, probe in enumerate([probes[id] for id in report.not_run]):
            progress("Probing the board", len(probes) - len(report.not_run), len(probes))
            # The first may take its time, or a slow build would stop every run at the same place.
            left = deadline - monotonic() if turn else probe.seconds
            if left <= 0 or not _run(worker, probe, left, report):
                break
            report.not_run.remove(probe.id)
            _save(path, report)  # a probe may take the whole board down
    return report


def all_probes(tensorrt: str) -> Sequence[Probe]:
    """The quickest come first."""
    target = this_target()
    dla = target.dla if "dla0" in target.devices else None
    return [
        *((*verdict_probes(dla, tensorrt), *rewrite_probes()) if dla else ()),
        *question_probes(target),
        *timing_probes(target, tensorrt),
    ]


def _run(worker: ProbeProcess, probe: Probe, left: float, report: BoardReport) -> bool:
    """Add the probe's entry. Return False if the report's time ran out first."""
    began, section = monotonic(), "failures"
    try:
        entry, section = worker.run(probe.run, min(probe.seconds, left)), probe.section
    except JedicError as error:
        entry = {"reason": error.message}
    except TimeoutError:
        if left < probe.seconds:
            return False
        entry = {"reason": f"it had not ended after {probe.seconds:g} seconds."}
    if probe.exhausts:
        worker.close()
    entry = {"id": probe.id, **_without_paths(entry), "seconds": rounded(monotonic() - began)}
    getattr(report, section).append(entry)
    return True


def _describe_machine() -> Facts:
    board = find_board()
    if board is None or board.target is None:
        raise Unavailable(
            "the report is about a Jetson's devices, and this is no Xavier, Orin or Thor.",
            "Run this on the board.",
        )
    check_onnxruntime()  # it computes what the results should be
    cuda = open_cuda()
    return {
        "jedic": __version__,
        "board": board.model,
        "target": board.target,
        "devices": list(this_target().devices),
        "l4t": ".".join(map(str, board.l4t)),
        "power_mode": power_mode(),
        "tensorrt": ".".join(map(str, open_library(TENSORRT).version[:3])),
        "cuda_driver": cuda.driver_version,
        "cuda_bindings": cuda.bindings_version,
        "onnxruntime": onnxruntime_version(),
        "python": platform.python_version(),
    }


def _unfinished(path: Path, machine: Facts) -> BoardReport | None:
    with suppress(OSError, msgspec.DecodeError):
        report = msgspec.json.decode(path.read_bytes(), type=BoardReport)
        if report.not_run and report.machine == machine:
            return report
    return None


def _save(path: Path, report: BoardReport) -> None:
    write_bytes(path, msgspec.json.format(msgspec.json.encode(report), indent=1) + b"\n")


def _without_paths(value: Any) -> Any:
    """A library's message may name a file, and so its user."""
    if isinstance(value, dict):
        return {key: _without_paths(item) for key, item in value.items()}
    if not isinstance(value, str):
        return value
    # These may have spaces in their names, at which the pattern would stop.
    own = Path.cwd(), Path.home(), cache_folder(""), tempfile.gettempdir(), sys.prefix
    for folder in sorted(map(str, own), key=len, reverse=True):
        value = value.replace(folder, "/-/") if " " in folder else value
    return _PATH.sub("PATH", value)
