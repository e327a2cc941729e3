"""A plan for several networks, as text and as JSON."""

from __future__ import annotations

from typing import Any

from jedic.planning import BoardPlan
from jedic.report.tables import Table, Text
from jedic.wording import about, counted


def plan_json(plan: BoardPlan) -> dict[str, Any]:
    models = [{**vars(x), "bundle": x.bundle and str(x.bundle.path)} for x in plan.models]
    return {**vars(plan), "models": models}


def plan_text(plan: BoardPlan) -> Text:
    yield f"{counted(len(plan.models), 'network')} on {plan.target}, estimated and not measured:"
    yield Table(
        ["model", "split", "precision", "streams", ">rate", ">images/s", ">loadables"],
        (
            [
                x.model,
                x.split,
                x.precision,
                x.streams,
                f"{x.rate:g}" if x.rate else "",
                about(x.estimated_fps),
                x.dla_loadables,
            ]
            for x in plan.models
        ),
    )
    shares = ", ".join(f"{device} {share:.0%}" for device, share in plan.busy.items())
    yield f"Busy: {shares}; pre- and post-processing {plan.host_busy:.0%}."
    if plan.headroom is not None and plan.headroom >= 1:
        yield f"Every rate is met, and all could rise by {plan.headroom - 1:.0%}."
    if plan.host_busy > 1:
        yield "One process would not keep up with the devices. --embed and --frame-size relieve it."
    yield from (f"Wrote {x.bundle.path}." for x in plan.models if x.bundle is not None)
