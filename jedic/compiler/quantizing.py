"""INT8 for a whole pipeline: find the ranges, judge the result, and lift layers if need be."""

from __future__ import annotations

from typing import Callable, Collection, Mapping, Sequence

from jedic.compiler.calibration import Calibrator
from jedic.compiler.frames import Frame, FrameReader
from jedic.compiler.gate import Gate, Judgement
from jedic.compiler.options import Options
from jedic.errors import InputError, JedicError, choose, listed
from jedic.ir import Graph
from jedic.ir.nodes import layer_of
from jedic.ir.work import macs
from jedic.passes.int8.bounds import with_derived_ranges
from jedic.passes.int8.histograms import DEFAULT_METHOD, METHODS
from jedic.passes.int8.qdq import insert_qdq
from jedic.passes.int8.scheme import (
    DeviceOf,
    apply_scheme,
    choose_scheme,
    int8_device,
    is_weighted,
    tensors_to_calibrate,
)
from jedic.passes.int8.sensitivity import rank_layers
from jedic.runtime.manifest import Accuracy, Lift, Report

_HOLD_OUT_EVERY = 5
_MOST_HELD_OUT = 100  # more would only make the gate's memory grow with the folder
_RANKING_MACS = 2e11  # what ranking the layers may cost, beyond one frame


class Quantizer:
    """Leaves a scheme in the graph, and what it found in the report."""

    def __init__(
        self,
        graph: Graph,
        device_of: DeviceOf,
        reader: FrameReader,
        options: Options,
        report: Report,
    ) -> None:
        self._graph, self._device_of, self._reader = graph, device_of, reader
        self._options, self._report = options, report
        self._ranges: dict[str, float] = {}
        self._float_heads = True

    def quantize(
        self,
        given: Mapping[str, float],
        origin: str,
        calibration: Sequence[Frame],
        validation: Sequence[Frame],
        *,
        float_heads: bool,
    ) -> dict[str, float]:
        """Return the network's table of ranges. `given` ones overrule measured ones."""
        self._float_heads = float_heads
        fitted, held_out = _hold_out(calibration) if not validation else (calibration, [])
        method = choose(
            "calibration method", self._options.calibration_method or DEFAULT_METHOD, METHODS
        )
        calibrator = None
        if calibration:
            tensors = tensors_to_calibrate(self._graph, self._device_of)
            calibrator = Calibrator(
                self._graph,
                tensors,
                method,
                self._reader,
                self._options.libraries,
                self._options.progress,
            )
            self._ranges = self._usable({**calibrator.add(fitted), **given})
        else:
            self._ranges = with_derived_ranges(self._graph, given)

        harmful = self._judge(
            validation or held_out or fitted, held_out=bool(validation or held_out)
        )
        if calibrator is not None:
            if held_out:
                self._ranges = {**calibrator.add(held_out), **given}
            cached = ", from the cache" if calibrator.was_cached else ""
            measured = f"{len(calibration)} samples ({method}{cached})"
            origin = f"{origin} and {measured}" if given else measured
        self._report.calibration = origin
        self._settle(harmful)
        return {name: value for name, value in self._ranges.items() if value}

    def _usable(self, ranges: dict[str, float]) -> dict[str, float]:
        dead = [name for name, value in ranges.items() if not value]
        inputs = {tensor.name for tensor in self._graph.inputs} & ranges.keys()
        if dead and (len(dead) == len(ranges) or (inputs and inputs <= set(dead))):
            raise InputError(
                f"the calibration samples give only zeros in {listed(dead, 3)}.",
                "Calibrate on real images, like those that the model will see.",
            )
        if dead:
            self._report.warnings.append(
                f"all-zero activations in {listed(dead)} have no range, so the layers that read "
                "them stay in FP16. Check the weights and the calibration samples."
            )
        return ranges

    def _with_scheme(self, harmful: Collection[int]) -> Graph:
        graph = self._graph.copy()
        scheme = choose_scheme(
            graph, self._device_of, self._ranges, harmful, float_heads=self._float_heads
        )
        apply_scheme(graph, scheme)
        return graph

    def _judge(self, frames: Sequence[Frame], *, held_out: bool) -> list[int]:
        """Record the accuracy, and return the layers that must be lifted to meet the budget."""
        budget = self._options.max_loss
        if not frames:
            if budget is not None or self._options.annotations is not None:
                raise InputError(
                    "there are no samples on which to measure the loss.", "Add: --validation PATH"
                )
            self._report.warnings.append("INT8 accuracy was not checked. Add: --validation PATH")
            return []
        gate = Gate(
            self._graph, self._reader, frames, self._options.annotations, self._options.libraries
        )

        def judge(harmful: Collection[int]) -> Judgement:
            self._options.progress("checking accuracy", len(harmful), None)
            simulated = self._with_scheme(harmful)
            insert_qdq(simulated, self._device_of)
            return gate.judge(simulated)

        result = judge(())
        failed = result.large if budget is None else result.loss > budget
        ranked = self._rank(frames) if failed else []
        lifted: list[int] = []
        if failed and budget is not None:
            lifted, result = self._lift(ranked, judge, budget, result)
        elif failed:
            self._report.warnings.append(
                f"INT8 loses much accuracy ({result.measure}: {result.int8_score:.3f}). The most "
                f"harmful layers are {listed(ranked[:5])}. Use --max-loss to lift such layers to FP16."
            )
        self._report.accuracy = Accuracy(
            measure=result.measure,
            float_score=result.float_score,
            int8_score=result.int8_score,
            loss=result.loss,
            samples=len(frames),
            held_out=held_out,
            worst_layers=ranked[:5],
        )
        return lifted

    def _rank(self, frames: Sequence[Frame]) -> list[int]:
        graph = self._with_scheme(())
        cost = sum(map(macs, graph.nodes)) * len(graph.find(where=is_weighted))
        count = min(max(int(_RANKING_MACS // max(cost, 1)), 1), 8) * self._reader.batch
        inputs = [arrays for arrays, _ in self._reader.batches(frames[:count])]
        return rank_layers(graph, self._device_of, inputs, self._options.libraries)

    def _lift(
        self,
        ranked: list[int],
        judge: Callable[[Collection[int]], Judgement],
        budget: float,
        unlifted: Judgement,
    ) -> tuple[list[int], Judgement]:
        """Find a short prefix of the ranking that meets the budget, by doubling and bisecting."""
        graph = self._with_scheme(())
        working = {
            layer_of(node)
            for node in graph.find(where=is_weighted)
            if int8_device(node, self._device_of)
        }
        most = max((i for i, layer in enumerate(ranked) if layer in working), default=0)
        results = {0: unlifted}
        too_few, enough = 0, None
        while too_few + 1 < (most + 1 if enough is None else enough):
            count = min(2 * too_few or 1, most) if enough is None else (too_few + enough) // 2
            results[count] = judge(ranked[:count])
            if results[count].loss <= budget:
                enough = count
            else:
                too_few = count
        if enough is None:
            raise JedicError(
                f"INT8 cannot meet --max-loss {budget:g}: the loss in {unlifted.measure} is "
                f"{unlifted.loss:.4f}, and still {results[too_few].loss:.4f} with one layer left "
                "in INT8.",
                f"The most harmful layers are {listed(ranked[:5])}.",
                "Raise --max-loss, calibrate on more images, or use --precision fp16.",
            )
        return ranked[:enough], results[enough]

    def _settle(self, harmful: Collection[int]) -> None:
        scheme = choose_scheme(
            self._graph, self._device_of, self._ranges, harmful, float_heads=self._float_heads
        )
        apply_scheme(self._graph, scheme)
        by_reason: dict[str, set[int]] = {}
        for node in self._graph.nodes:
            if node.name in scheme.lifted and (is_weighted(node) or node.op == "Concat"):
                by_reason.setdefault(scheme.lifted[node.name], set()).add(layer_of(node) or 0)
        self._report.lifts += [
            Lift(layers=sorted(layers), to="fp16", reason=reason)
            for reason, layers in by_reason.items()
        ]


def _hold_out(frames: Sequence[Frame]) -> tuple[list[Frame], list[Frame]]:
    """Set aside every fifth frame. Of fewer than five, the last; of one, none."""
    step = max(_HOLD_OUT_EVERY, -(-len(frames) // _MOST_HELD_OUT))
    step = min(step, max(len(frames), 2))
    fitted = [frame for index, frame in enumerate(frames, start=1) if index % step]
    return fitted, list(frames[step - 1 :: step])
