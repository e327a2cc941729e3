"""Bring what earlier releases stored up to date, as it is read. Nothing else knows those forms."""

from __future__ import annotations

import hashlib
from typing import Any, Mapping

# By application: an option that was a switch, today's option, and its values for false and true.
_SWITCHES = {
    "yolox": ("decoded", "units", ("cells", "pixels")),
    "detr": ("sigmoid", "activation", ("softmax", "sigmoid")),
}
_FIRST_CONDITIONS = (
    "app", "app_options", "aux_streams", "backend", "buffers", "cuda_graphs", "dla_sram", "exact",
    "layer_precision", "max_loadables", "max_loss", "pin", "precision", "streams", "strict",
    "workspace",
)  # fmt: skip


def application_options(name: str, stored: Mapping[str, Any]) -> dict[str, Any]:
    options = dict(stored)
    if name in _SWITCHES and _SWITCHES[name][0] in options:
        switch, option, values = _SWITCHES[name]
        options[option] = values[bool(options.pop(switch))]
    if name == "segment":
        options.setdefault("enlarge", "classes")
    return options


def manifest_fields(stored: dict[str, Any]) -> dict[str, Any]:
    """Move the error of simulated FP16 from each plan to the self-test."""
    test = stored.get("self_test")
    if not test or test.get("rounding") is not None:
        return stored
    rounding = [
        max((plan.get("rounding", 0) for plan in stage.get("plans", {}).values()), default=0)
        for stage in stored["stages"]
    ]
    return {**stored, "self_test": {**test, "rounding": rounding}} if any(rounding) else stored


def earlier_digest(conditions: Mapping[str, Any]) -> str:
    """Return what a tuning profile used to store for these conditions of a study."""
    listed = [{"cuda_graphs": True, **conditions}.get(name) or None for name in _FIRST_CONDITIONS]
    facts = [listed, *map(conditions.get, ("split", "inputs", "cores", "power_mode"))]
    if "calibration" in conditions:
        names = "calibration_method", "calibration", "validation", "annotations"
        facts += map(conditions.get, names)
    if "embedding" in conditions:
        facts.append(conditions["embedding"])
    if conditions.get("max_loss") == 0:
        facts.append(conditions["max_loss"])
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:16]
