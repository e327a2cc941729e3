"""Keep a quantized graph within its loss budget, and quantize one outside a compilation."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any, Collection, Mapping, Sequence

import onnx_graphsurgeon as gs
from msgspec.structs import replace

from jedic.apps.tasks.registry import TaskRequest
from jedic.apps.tasks.settling import Preprocess
from jedic.bundle.report import Report
from jedic.errors import InputError, choose, listed
from jedic.ir import Graph
from jedic.ir.graph import require_graph
from jedic.ir.nodes import PRECISION, layer_of
from jedic.models.calibration_cache import record_factors
from jedic.options import Options
from jedic.passes.fp16.casts import widen_to_float32
from jedic.passes.int8.accuracy import overshoot
from jedic.passes.int8.calibration_data import CalibrationData, require_ranges, running_here
from jedic.passes.int8.dequantizing import dequantize, is_quantized
from jedic.passes.int8.fp16_fallback import (
    OverBudget,
    Prices,
    cheap_fallback,
    least_fallback,
    most_sensitive,
)
from jedic.passes.int8.qdq import insert_qdq
from jedic.passes.int8.quantizer import FallbackReasons, Quantizer
from jedic.passes.int8.range_table import RangeTable
from jedic.passes.int8.samples import Workbench
from jedic.passes.int8.scheme import RANGES
from jedic.passes.int8.sensitivity import Sensitivity
from jedic.passes.outline import outline
from jedic.passes.simplify import simplify
from jedic.wording import counted, layer_ranges

_KEYWORDS = {
    "calibration_method", "validation", "annotations", "max_loss", "exact", "plugins", "progress",
}  # fmt: skip


def keep_to_the_budget(
    quantizer: Quantizer,
    sensitivities: Sequence[Sensitivity],
    prices: Prices,
    given: Collection[int] | None,
    options: Options,
    report: Report,
) -> FallbackReasons:
    """Check the accuracy, and return the layers that fall back: those `given`, and any more."""
    fallback = dict.fromkeys(given or (), "as in --fp16-fallback")
    if not quantizer.data.checked_on:
        if options.max_loss is not None or options.annotations is not None:
            with options.locating("max_loss"):
                raise InputError(
                    "there are no samples on which to measure the loss.", "Add: --validation PATH"
                )
        report.warnings.append("INT8 accuracy was not checked. Add: --validation PATH")
        return fallback
    is_open = given is None and options.max_loss is None and quantizer.is_ours
    if is_open and quantizer.loses_noticeably():
        working, harmless = quantizer.working_layers(), quantizer.harmless_noise()
        cheap = cheap_fallback(sensitivities, prices, working, harmless)
        fallback.update(dict.fromkeys(cheap, "INT8 there causes much of the error"))
    if overshoot(quantizer.accuracy(fallback)) > 1:
        try:
            more = least_fallback(
                lambda layers: quantizer.accuracy(layers.union(fallback)),
                [each for each in sensitivities if not each.layers <= fallback.keys()],
                prices,
                {x: share for x, share in quantizer.working_layers().items() if x not in fallback},
            )
        except OverBudget as error:
            causes = (f"Also, {each}" for each in quantizer.coverage() if each)
            raise OverBudget(error.message, *causes, *error.hints) from None
        if given is not None:
            report.warnings.append(
                f"{layer_ranges(more)} had to join the given FP16 fallback, to keep the budget on "
                "these samples. If it was chosen with --validation, give that again."
            )
        fallback = {**dict.fromkeys(more, "to keep within --max-loss"), **fallback}

    left = (each for each in sensitivities if not each.layers <= fallback.keys())
    found = report.accuracy = replace(
        quantizer.accuracy(fallback), worst_layers=most_sensitive(left)
    )
    samples, limit = counted(found.samples, "sample"), options.max_loss
    if quantizer.finds_nothing():
        report.warnings.append(
            f"the model finds nothing in the {samples} on which INT8 was checked, so it was judged "
            "by its noise alone. Calibrate on images that show what it is to find."
        )
    if limit is not None and found.interval is not None and found.interval[1] > limit:
        report.warnings.append(
            f"too few samples to show --max-loss {limit:g}: the loss is {found.loss:.4f} on "
            f"{samples}, but may be up to {found.interval[1]:.4f}. Give --validation more."
        )
    return fallback


def quantize(
    graph: Graph,
    calibration: Any,
    *,
    device: str = "gpu",
    app: str | None = None,
    preprocess: Preprocess = None,
    app_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Report:
    """Simplify and calibrate a graph, and write Q/DQ nodes into it as the "gpu" or "dla" wants.

    Further keywords are `compile`'s for INT8. Return what was measured, and kept in FP16.
    """
    require_graph(graph)
    device = choose("device", device, ("gpu", "dla"))
    if others := options.keys() - _KEYWORDS:
        raise TypeError(f"unexpected keyword argument {listed(sorted(others))}")
    settings, report = Options(calibration=calibration, **options), Report()
    require_ranges(settings, RangeTable({}))

    def device_of(node: gs.Node) -> str | None:
        return None if layer_of(node) is None else device

    graph.refresh()
    with tempfile.TemporaryDirectory(prefix="jedic-") as scratch, running_here():
        model = outline(graph, None, TaskRequest(app, preprocess, app_options))
        data = CalibrationData(graph, model, settings, Workbench.of(settings, Path(scratch)))
        imported = RangeTable(dequantize(graph).ranges if is_quantized(graph) else {})
        simplify(graph)
        widen_to_float32(graph)
        quantizer = Quantizer(graph, device_of, data, data.given_ranges(graph, imported), settings)
        sensitivities = quantizer.sensitivities() if data.checked_on else []
        fallback = keep_to_the_budget(
            quantizer, sensitivities, Prices(graph), None, settings, report
        )
        table = quantizer.apply(graph, device_of, fallback, report, weights=True)
    record_factors(graph, table.factors)
    insert_qdq(graph, device_of)
    del graph.metadata[RANGES]  # the nodes say it all now
    for node in graph.find(where=lambda node: node.attrs.get(PRECISION) == "fp16"):
        del node.attrs[PRECISION]
    return report
