"""Cut YOLOv4's ONNX file in two at layer 120, from the command line."""

from __future__ import annotations

import shutil
import sys
from functools import partial
from pathlib import Path
from statistics import median

import jedic
from benchmarks.measuring import JEDIC, Cost, cost_of, interleave, megabytes, seconds
from benchmarks.reporting import heading, judge, ratios, show_costs
from benchmarks.settings import Settings
from jedic.files import StrPath

PLAIN, FOR_DLA = "jedic, cpu:cpu", "jedic, dla:gpu (with the DLA's rewrites)"
PEERS = {"Polygraphy": "polygraphy", "onnx.utils.extract_model": "extract_model"}


def measure(settings: Settings) -> None:
    model, out = settings.scratch / "yolov4.onnx", settings.scratch / "split"
    cost_of(*JEDIC, "convert", "zoo:yolov4", "-o", model)
    heading(f"Split YOLOv4 ({model.stat().st_size / 1e6:.0f} MB) in two")

    def ours(split: str, target: str) -> Cost:
        options = "--split", f"{split}@layer120", "--target", target, "--no-verify"
        return _cost_into(out, *JEDIC, "compile", model, *options, "-o", out / "split.jedic")

    ours("cpu:cpu", "cpu")
    first, second = jedic.Bundle(out / "split.jedic").manifest.stages
    edges = [",".join(t.name for t in ts) for ts in (first.inputs, second.inputs, second.outputs)]

    def theirs(peer: str) -> Cost:
        files = model, out / "first.onnx", out / "second.onnx"
        return _cost_into(out, sys.executable, "-m", "benchmarks.split_peers", peer, *files, *edges)

    contenders = {
        PLAIN: partial(ours, "cpu:cpu", "cpu"),
        FOR_DLA: partial(ours, "dla:gpu", "orin"),
        **{name: partial(theirs, peer) for name, peer in PEERS.items()},
        "onnx.load and onnx.save alone": partial(theirs, "load_and_save"),
    }
    costs = interleave(contenders, settings.rounds(3))
    show_costs(costs)
    best = min(PEERS, key=lambda name: median(seconds(costs[name])))
    against = partial(ratios, theirs=seconds(costs[best]))
    judge(f"time against {best}", against(seconds(costs[PLAIN])), at_most=0.33)
    judge("the same for dla:gpu", against(seconds(costs[FOR_DLA])))
    judge("peak memory", megabytes(costs[PLAIN]), "MB", at_most=450)


def _cost_into(folder: Path, *command: StrPath) -> Cost:
    """Run a command that writes into a folder, which starts empty."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    return cost_of(*command)
