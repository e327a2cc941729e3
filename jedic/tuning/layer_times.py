"""What `jedic bench --layers` says: the kernels' times by layer, beside the estimates."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import asdict
from itertools import chain
from typing import Any, Sequence

from jedic.bundle.reader import Bundle
from jedic.errors import listed
from jedic.report.inspection import inspect_bundle
from jedic.report.page import page
from jedic.report.tables import Hint, Table, Text
from jedic.tuning.kernels import TimedKernel
from jedic.wording import about, counted, layer_ranges, number_ranges, shortened

_ROWS = 8
_NAME_WIDTH = 40
_MUCH = 0.05  # of the time


class LayerTimes:
    """The layers of one kernel share its time in the ratio of their estimates."""

    def __init__(self, bundle: Bundle, kernels: Sequence[TimedKernel]) -> None:
        self._bundle, self.kernels = bundle, kernels
        self._estimates = {x.index: x.estimated_ms for x in bundle.manifest.report.layers}
        self._measured: dict[int, float] = defaultdict(float)
        self._kernels: dict[int, list[TimedKernel]] = defaultdict(list)
        for kernel in kernels:
            weights = [self._estimates.get(layer, 0) + 1e-12 for layer in kernel.layers]
            for layer, weight in zip(kernel.layers, weights):
                self._measured[layer] += kernel.ms * weight / sum(weights)
                self._kernels[layer].append(kernel)

    def to_json(self) -> dict[str, Any]:
        layers = [
            {
                "index": index,
                "measured_ms": self._measured[index],
                "estimated_ms": self._estimates.get(index),
                "fused_with": sorted({x for each in kernels for x in each.layers} - {index}),
            }
            for index, kernels in sorted(self._kernels.items())
        ]
        reformats = sum(kernel.is_reformat for kernel in self.kernels)
        return {"layers": layers, "kernels": [*map(asdict, self.kernels)], "reformats": reformats}

    def text(self, *, every: bool = False) -> Text:
        yield from self._summary()
        groups: dict[object, list[TimedKernel]] = defaultdict(list)
        for place, kernel in enumerate(self.kernels):
            key = place if every or not kernel.layers else (kernel.stage, *kernel.layers)
            groups[key].append(kernel)
        by_time = sorted(groups.values(), key=lambda group: -sum(kernel.ms for kernel in group))
        shown = [*groups.values()] if every else by_time[:_ROWS]
        columns = [">stage", "device", "layers", ">ms", ">est. ms", "kernel"]
        yield Table(columns, [self._row(group, every=every) for group in shown])
        if len(shown) < len(self.kernels):
            yield Hint("Those are the slowest. --all lists every kernel; --html FILE draws them.")

    def _row(self, group: Sequence[TimedKernel], *, every: bool) -> list[object]:
        """An estimate stands only beside all of its layers' kernels."""
        first, more = max(group, key=lambda kernel: kernel.ms), len(group) - 1
        is_whole = first.layers and all(len(self._kernels[x]) == len(group) for x in first.layers)
        name = first.name if every else shortened(first.name, _NAME_WIDTH)
        return [
            first.stage,
            first.device,
            listed(number_ranges(first.layers), 3) or ("reformat" if first.is_reformat else "?"),
            f"{sum(kernel.ms for kernel in group):.3f}",
            about(sum(self._estimates.get(x, 0) for x in first.layers)) if is_whole else "",
            name + f" and {more} more" * bool(more),
        ]

    def page(self, speed: Text) -> str:
        """`speed` is what was measured of the whole pipeline."""
        found = {
            index: {"measured_ms": self._measured[index], "kernels": [*map(_in_words, kernels)]}
            for index, kernels in self._kernels.items()
        }
        title = self._bundle.path.resolve().name
        return page(title, chain(speed, self.text()), inspect_bundle(self._bundle), found)

    def _summary(self) -> Text:
        manifest, total = self._bundle.manifest, sum(kernel.ms for kernel in self.kernels)
        reformats = [kernel.ms for kernel in self.kernels if kernel.is_reformat]
        yield (
            f"Profiled, each stage alone: {total:.2f} ms in {counted(len(self.kernels), 'kernel')}"
            f", with {counted(len(reformats), 'reformat')} ({sum(reformats) / (total or 1):.0%})."
        )
        stages = manifest.stages
        if any(x.device == "cpu" != stages[x.stage].devices[-1] for x in self.kernels):
            yield f"These are ONNX Runtime's times here. The estimates are for {manifest.target}."
        if missing := set(range(len(stages))) - {kernel.stage for kernel in self.kernels}:
            yield f"No profiler reported on stage {listed(sorted(missing))}."
        unknown = sum(x.ms for x in self.kernels if not (x.layers or x.is_reformat))
        if unknown > _MUCH * total:
            yield f"{unknown / total:.0%} of the time is in kernels that name no layer."
            if any(stage.plans for stage in stages):
                yield "  A plan from an older jedic tells more after: jedic build --force BUNDLE"


def _in_words(kernel: TimedKernel) -> str:
    shared = f", shared by {layer_ranges(kernel.layers)}" * (len(kernel.layers) > 1)
    return f"{kernel.ms:.3f} ms on {kernel.device}{shared}: {shortened(kernel.name, 200)}"
