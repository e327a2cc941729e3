"""How time and memory grow with nodes, frames and weights."""

from __future__ import annotations

import shutil
from functools import partial
from pathlib import Path

import jedic
from benchmarks.measuring import JEDIC, Cost, cost_of, interleave, megabytes, seconds
from benchmarks.reporting import heading, judge, ratios, show_costs
from benchmarks.settings import Settings
from benchmarks.synthetic import write_heavy_chain, write_residual_chain
from jedic.apps.evaluation.demo_dataset import write_dataset


def measure(settings: Settings) -> None:
    for case in (nodes, frames, weights):
        if settings.only in case.__name__:
            case(settings)


def nodes(settings: Settings) -> None:
    heading("Growth in nodes")
    contenders = {}
    for count in (5_000, 50_000):
        write_residual_chain(model := settings.scratch / f"chain{count}.onnx", count)
        contenders[f"{count:,} nodes"] = partial(_split_in_two, model)
    costs = interleave(contenders, settings.rounds(1))
    show_costs(costs)
    few, many = map(seconds, costs.values())
    judge("time for ten times the nodes", ratios(many, few), at_most=12)


def frames(settings: Settings) -> None:
    heading("Growth in frames")
    folder = settings.scratch / "shapes"
    write_dataset(folder, 20, 0)
    images = sorted(path for path in folder.iterdir() if path.suffix != ".json")
    bundle = jedic.compile("zoo:shapes", target="cpu", verify=False, output=folder / "x.jedic")
    contenders = {}
    for count in (1_000, 10_000):
        listing = folder / f"{count}.txt"
        listing.write_text("".join(f"{path}\n" for path in images) * (count // len(images)))
        command = *JEDIC, "run", bundle, listing, "-r", folder / "results.json"
        contenders[f"{count:,} frames"] = partial(cost_of, *command)
    costs = interleave(contenders, settings.rounds(1))
    show_costs(costs)
    few, many = map(megabytes, costs.values())
    judge("memory for ten times the frames", ratios(many, few), at_most=1.1)


def weights(settings: Settings) -> None:
    heading("A model over 2 GB")
    write_heavy_chain(model := settings.scratch / "heavy.onnx", layers=33, width=4096)
    size = model.with_suffix(".data").stat().st_size
    show_costs({f"{size / 1e9:.1f} GB of weights": [_split_in_two(model)]})


def _split_in_two(model: Path) -> Cost:
    bundle = model.with_suffix(".jedic")
    shutil.rmtree(bundle, ignore_errors=True)
    return cost_of(*JEDIC, "compile", model, "--split", "cpu:cpu", "--no-verify", "-o", bundle)
