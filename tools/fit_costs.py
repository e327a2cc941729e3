"""Fit the cost model's constants to published timings, and say how well it then predicts.

    python -m tools.fit_costs ../shared/data/boards/timings*.json tools/timings.json

It prints the constants and spreads for jedic/search/rates.py, and the tables of docs/estimates.md.
"""

from __future__ import annotations

import argparse
import re
from collections import Counter, defaultdict
from dataclasses import asdict, astuple
from pathlib import Path
from statistics import median
from typing import Collection, Iterable, NamedTuple, Sequence

import numpy as np

from jedic.compiler.compilation import Extent
from jedic.compiler.decisions import planner_for
from jedic.compiler.opening import open_compilation
from jedic.models import load_model
from jedic.options import Options
from jedic.search.branch_and_bound import Search
from jedic.search.costs import CostModel
from jedic.search.rates import Constants
from jedic.targets import TARGETS
from tools.published import Case, read_cases

# Round figures, the same for both DLAs. A constant stays at its own where no row bears on it.
PRIOR = Constants(
    gpu_fp32=0.6,
    gpu_fp16=0.6,
    gpu_int8=0.6,
    gpu_depthwise=0.25,
    gpu_memory=0.7,
    gpu_cache=0.1,
    gpu_kernel_ms=0.01,
    thor_kernel_ms=0.01,
    dla_arithmetic=0.9,  # idle multipliers are counted apart
    dla_depthwise=1 / 64,  # one of the input channels that the multipliers take at once
    xavier_dla_memory=0.3,
    xavier_dla_kernel_ms=0.01,
    orin_dla_memory=0.3,
    orin_dla_kernel_ms=0.01,
    orin_dla_fp16=0.05,
    dla_task_ms=0.05,
    reformat_memory=0.3,
    contention=0.1,
    overlap=0.5,
)
_PRIOR_SPREAD, _ROW_SPREAD = 0.7, 0.15  # of logarithms
_MOST = 0.95  # no share is whole, and no time comes near a millisecond
_MOST_ROWS = 4  # that a network's rows of one kind on one board count for together
_OLD_ROW = 0.1  # what a row from TensorRT 6 or 7 counts for
_STEP, _SETTLED, _MOST_ROUNDS = 1e-4, 0.03, 8

# JEDI's README, FP16 on AGX Xavier at 416x416: images/s on the GPU, and on the GPU with the DLA.
JEDI = {
    "yolov2": (187, 295),
    "yolov2-tiny": (625, 701),
    "yolov3": (85, 128),
    "yolov3-tiny": (614, 729),
    "yolov4": (81, 128),
    "yolov4-tiny": (620, 598),
    "yolov4-csp": (94, 141),
    "csresnext50-panet-spp": (65, 80),
    "densenet201-yolo": (86, 118),
}


class Prediction(NamedTuple):
    case: Case
    ms: float

    @property
    def error(self) -> float:
        return self.ms / self.case.published - 1


def fit(cases: Sequence[Case], start: Constants = PRIOR) -> Constants:
    """Gauss-Newton on logarithms, with a loss that lets an outlier go. `start` only saves time."""
    counts = Counter((case.network, case.board, case.kind) for case in cases)
    votes = [
        min(_MOST_ROWS / counts[c.network, c.board, c.kind], 1) * (_OLD_ROW if c.is_old else 1)
        for c in cases
    ]
    least = np.array([0 if case.host_bound else -np.inf for case in cases])

    def misses(logs: np.ndarray) -> np.ndarray:
        constants = Constants(*np.exp(logs))
        return np.log([case.predict(constants) / case.published for case in cases]) / _ROW_SPREAD

    logs = np.log(astuple(start))
    for _ in range(_MOST_ROUNDS):
        now = misses(logs)
        slopes = np.array([misses(logs + _STEP * e) - now for e in np.eye(len(logs))]).T / _STEP
        before, logs = logs, _solve(logs, now, slopes, np.array(votes), least)
        if np.abs(logs - before).max() < _SETTLED:
            break
    return Constants(*(float(f"{value:.2g}") for value in np.exp(logs)))


def _solve(
    start: np.ndarray, misses: np.ndarray, slopes: np.ndarray, votes: np.ndarray, least: np.ndarray
) -> np.ndarray:
    """Minimise the loss as if misses were linear, by reweighting. One below `least` is no miss."""
    prior, most, logs = np.log(astuple(PRIOR)), np.log(_MOST), start
    for _ in range(50):
        now = misses + slopes @ (logs - start)
        trust = np.sqrt(votes * (now >= least)) * (1 + now**2) ** -0.25
        system = np.vstack([trust[:, None] * slopes, np.eye(len(logs)) / _PRIOR_SPREAD])
        wanted = np.concatenate([trust * now, (logs - prior) / _PRIOR_SPREAD])
        system[:, (logs >= most - 1e-3) & (system.T @ wanted < 0)] = 0  # held at the limit
        logs = np.minimum(logs - np.linalg.lstsq(system, wanted, rcond=None)[0] / 2, most)
    return logs


def left_out(
    cases: Sequence[Case], networks: Collection[str], start: Constants
) -> list[Prediction]:
    """Predict these networks' whole-network rows from a fit that has seen none of their rows."""
    constants = fit([case for case in cases if _network(case) not in networks], start)
    own = [case for case in cases if _network(case) in networks and case.is_whole]
    return [Prediction(case, case.predict(constants)) for case in own]


def each_left_out(cases: Sequence[Case], start: Constants) -> list[Prediction]:
    return [each for name in _networks(cases) for each in left_out(cases, [name], start)]


def _network(case: Case) -> str:
    return case.network.lower()


def _networks(cases: Iterable[Case]) -> list[str]:
    return list(dict.fromkeys(_network(case) for case in cases if case.is_whole))


def _families(cases: Iterable[Case]) -> list[list[str]]:
    """The sizes of one design, such as YOLO26's, are so alike that each gives the others away."""
    families = defaultdict(list)
    for name in _networks(cases):
        families[re.sub(r"(?<=\d)[nsmlx]$|/\d+$", "", name)].append(name)
    return [names for names in families.values() if len(names) > 1]


def median_error(predictions: Iterable[Prediction]) -> float:
    return median(abs(prediction.error) for prediction in predictions)


def spreads(predictions: Iterable[Prediction]) -> dict[str, tuple[float, float]]:
    """Return the first and ninth decile of the true rate over the estimate, by kind of device."""
    ratios = defaultdict(list)
    for case, ms in predictions:
        ratios["dla" if "dla" in case.device else "gpu"].append(ms / case.published)
    return {
        kind: tuple(np.quantile(own, [0.1, 0.9]).round(2).tolist()) for kind, own in ratios.items()
    }


def jedi_estimates(name: str) -> tuple[float, float]:
    """Return the images/s on the GPU alone, and with the best split that uses the DLA."""
    graph = load_model(f"zoo:{name}-relu", None, (1, 3, 416, 416), None, None, shapes_only=True)
    with open_compilation(graph, TARGETS["xavier"], Options(verify=False)) as c:
        space = planner_for(c.run(Extent.SOURCE)).space
    search = Search(space.chain, CostModel(TARGETS["xavier"]), space.in_flight)
    alone, split = (search.ranked(part, 1)[0] for part in (space.orders[:1], space.orders[1:]))
    return 1e3 / alone.throughput.interval, 1e3 / split.throughput.interval


def _print_errors(predictions: Sequence[Prediction]) -> None:
    print(f"\nSpreads: {spreads(predictions)}")
    print("\n| Network | Run | Published ms | Estimated ms | Error |\n|---|---|--:|--:|--:|")
    for each in predictions:
        case, mark = each.case, " †" * each.case.is_old
        print(f"| {case.network} | {case.label}{mark} | {case.published:.2f} |", end=" ")
        print(f"{each.ms:.2f} | {each.error:+.0%} |")


def _print_summary(group: str, predictions: Sequence[Prediction]) -> None:
    recent = [abs(each.error) for each in predictions if not each.case.is_old]
    print(f"\nWithout {group}, over {len(predictions)} rows:")
    print(f"    median error: {median_error(predictions):.1%}")
    print(f"    largest from TensorRT 8.5 on: {max(recent, default=0):.1%}")


def _print_jedi_gains(cases: Sequence[Case]) -> None:
    print("\n| Network | JEDI: GPU | with DLA | gain | Estimate: GPU | with DLA | gain |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    fitted = {round(1e3 / c.published) for c in cases if c.kind == "application" and c.is_old}
    for name, (alone, split) in JEDI.items():
        mark = r"\*" if alone in fitted else ""
        print(f"| {name} | {alone}{mark} | {split} | {split / alone - 1:+.0%} |", end=" ")
        alone, split = jedi_estimates(name)
        print(f"{alone:.0f} | {split:.0f} | {split / alone - 1:+.0%} |")


def report(cases: Sequence[Case]) -> None:
    constants = fit(cases)
    print(f"Fitted to {len(cases)} rows:")
    for name, value in asdict(constants).items():
        print(f"    {name}: float = {value}")
    if predictions := each_left_out(cases, constants):
        _print_errors(predictions)
        _print_summary("each network in turn", predictions)
    for family in _families(cases):
        _print_summary(", ".join(family), left_out(cases, family, constants))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("timings", type=Path, nargs="+")
    cases = [case for path in parser.parse_args().timings for case in read_cases(path)]
    if not cases:
        parser.error("no row is of a network and a board that tools/published.py knows.")
    report(cases)
    _print_jedi_gains(cases)


if __name__ == "__main__":
    main()
