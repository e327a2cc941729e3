"""The README's INT8 command, cold and again with other options, beside the last release."""

from __future__ import annotations

import json
import shutil
import sys
from pathlib import Path
from typing import Any

import jedic
from benchmarks.int8 import MODELS
from benchmarks.measuring import Cost, cost_of, interleave
from benchmarks.release import CHECKOUT, RELEASE, unpack_release
from benchmarks.reporting import heading, judge, line, ratios, show_costs
from benchmarks.settings import Settings, data_file

# Through Python, as the release's command line needs an older Typer.
_COMPILE = """
import json, sys
sys.path.insert(0, sys.argv[1])
import jedic
jedic.compile(**json.loads(sys.argv[2]))
"""
_README = {"target": "orin", "split": "auto", "precision": "auto", "embed": True}
_AGAIN = {
    "--streams 3": {"streams": 3},
    "--top-k 300": {"top_k": 300},
    "--buffers 6": {"buffers": 6},
}
_OTHER_SPLIT = {"split": "gpu", "precision": "int8"}


def measure(settings: Settings) -> None:
    """`--only` names another of the models that the `int8` benchmark has."""
    name, scratch = settings.only or "YOLOv8n", settings.scratch
    heading(f"Compiling {name} in INT8, against {RELEASE}")
    model, images = data_file(settings.data, MODELS[name].path), settings.data / "coco/calibration"
    if not (model.exists() and images.exists() and (release := unpack_release(scratch))):
        line("left out", f"it needs --data, and a git checkout that has {RELEASE}")
        return
    usual = {"model": str(model), "calibration": str(images), **MODELS[name].options}

    def run(source: Path, output: str, *, cold: bool = False, **options: Any) -> Cost:
        if cold:
            shutil.rmtree(scratch / "cache", ignore_errors=True)
        given = json.dumps({**usual, "output": str(scratch / output), **options})
        cache = f"XDG_CACHE_HOME={scratch / 'cache'}"
        return cost_of("env", cache, sys.executable, "-c", _COMPILE, source, given)

    def ours() -> dict[str, Cost]:
        costs = {"cold": run(CHECKOUT, "cold", cold=True, **_README)}
        for label, more in {**_AGAIN, "--split gpu": _OTHER_SPLIT}.items():
            costs[f"again with {label}"] = run(CHECKOUT, "again", **{**_README, **more})
        recipe = str(scratch / "cold/recipe.yaml")
        costs["--recipe, cold"] = run(CHECKOUT, "by recipe", cold=True, recipe=recipe)
        return costs

    def theirs() -> dict[str, Cost]:
        return {"cold": run(release, "release.jedic", cold=True, **_README)}

    rounds = interleave({"ours": ours, RELEASE: theirs}, settings.rounds(1))
    before = [each["cold"] for each in rounds[RELEASE]]
    now = {label: [each[label] for each in rounds["ours"]] for label in rounds["ours"][0]}
    show_costs({f"{RELEASE}, cold": before, **now})
    for label, costs in now.items():
        shares = ratios(*([cost.cpu_seconds for cost in side] for side in (costs, before)))
        is_warm = label.endswith(tuple(_AGAIN))
        aim = 100 / 3 if label == "cold" else 100 / 15 if is_warm else None
        judge(f"CPU time, {label}", [100 * x for x in shares], "%", at_most=aim)
    first, second = (_stages(scratch / each) for each in ("cold", "by recipe"))
    line("=> stages by the recipe", "byte-identical" if first == second else "DIFFERENT")


def _stages(bundle: Path) -> dict[str, str]:
    files = jedic.Bundle(bundle).manifest.files
    return {name: digest for name, digest in files.items() if name.startswith("stages/")}
