"""Post-training quantization of one graph: what it would lose, and carrying it out."""

from __future__ import annotations

from functools import cached_property
from typing import Collection, List, Mapping, Optional, Sequence

from msgspec.structs import replace

from jedic.apps.tasks.storing import with_task
from jedic.arrays import Array
from jedic.bundle.report import Accuracy, PrecisionFallback, Report
from jedic.errors import listed
from jedic.ir import Graph
from jedic.ir.digests import content_digest
from jedic.ir.nodes import layer_of
from jedic.ir.work import macs
from jedic.options import CALIBRATION_METHODS, Recipe
from jedic.passes.int8.accuracy import (
    AT_THE_HEADS,
    EXPECTED_AGREEMENT,
    USUAL_BUDGET,
    AccuracyCheck,
    deciding,
    noise_budget,
    overshoot,
    with_budget,
)
from jedic.passes.int8.calibration import Calibrated, Calibrator, from_table
from jedic.passes.int8.calibration_data import CalibrationData
from jedic.passes.int8.coverage import outside_ranges, poor_images
from jedic.passes.int8.qdq import WEIGHTS_ON_GRID, insert_qdq
from jedic.passes.int8.range_table import RangeTable
from jedic.passes.int8.reconstruction import Kernels, reconstruct
from jedic.passes.int8.samples import Sample, identities, spread
from jedic.passes.int8.scheme import (
    NO_RANGE,
    DeviceOf,
    Scheme,
    apply_scheme,
    choose_scheme,
    int8_device,
    is_weighted,
    output_heads,
)
from jedic.passes.int8.sensitivity import Sensitivity, Trials, measure_sensitivity
from jedic.progress import Step
from jedic.wording import counted

FallbackReasons = Mapping[int, str]  # why each of these layers is in FP16

_FOR_SENSITIVITY = 4  # samples, that give the ranges with which it is measured
_NOTICEABLE = 0.75  # of the default budget
_MUCH_WORK = 0.1


class Quantizer:
    """Analyses a copy of the graph, and only as far as the cache has no answer.

    With `slow_dla`, an output head on the DLA is INT8 like the rest.
    """

    def __init__(
        self,
        graph: Graph,
        device_of: DeviceOf,
        data: CalibrationData,
        given: RangeTable,
        recipe: Recipe,
        *,
        slow_dla: bool = False,
    ) -> None:
        self.graph, self._device_of, self._slow_dla = graph.copy(), device_of, slow_dla
        self.data, self._reader, self._given, self._recipe = data, data.reader, given, recipe
        # Whoever quantized a model has chosen its layers and weights, and may have trained them.
        self.is_ours = not graph.metadata.get(WEIGHTS_ON_GRID)
        self._exact = recipe.exact or not self.is_ours
        self._method = recipe.calibration_method or CALIBRATION_METHODS[0]
        self._key = (
            content_digest(graph),
            [*map(device_of, graph.nodes)],
            [identities(data.samples), identities(data.validation)],
            [given.ranges, given.fp16_layers, given.factors],
            [self.is_ours, self._exact, self._method, slow_dla],
            [noise_budget(data.reader.app), data.reader.app.is_shift_invariant],
        )

    def sensitivities(self) -> list[Sensitivity]:
        """Measure on other samples than give the ranges, so that clipping shows too."""

        def analyse() -> list[Sensitivity]:
            frames = spread(self.data.samples[::2], _FOR_SENSITIVITY)
            calibrator = self._calibrator_on(frames, augment=False) if frames else None
            calibrated = self._calibrate(calibrator, self.graph.copy(), self._device_of)
            graph, noise = self._with_scheme(calibrated), calibrated.noise
            unseen = self.data.validation or self.data.samples[1::2] or frames
            reader = self._reader

            def batches(count: int) -> list[dict[str, Array]]:
                return [x for x, _ in reader.batches(spread(unseen, count * reader.batch))]

            report = reader.progress.begin(Step.SENSITIVITY)
            trials = Trials(reader.app, batches, reader.libraries, report)
            return measure_sensitivity(graph, self._device_of, noise, trials)

        return self._reader.cache.remember(["sensitivity", self._key], List[Sensitivity], analyse)

    def accuracy(self, fallback: Collection[int] = ()) -> Accuracy:
        """Check the graph with these layers in FP16."""
        return self._held(self._best_measure(fallback))

    def _best_measure(self, fallback: Collection[int]) -> Accuracy:
        """Check with the reconstructed weights, with the plain ones, or with both.

        Where reconstruction is slow, the plain ones go first, as they are often good enough. With
        a fallback they go last: the others were fitted to noise that is gone, which hides the gain.
        """
        ways = [True, False] if fallback else [True]
        if self._calibrator is None or self._exact:
            ways = [False]
        elif self._calibrator.is_heavy and not self.data.validation:
            ways = [False, True]
        found = []
        for reconstructed in ways:
            found.append(self._measure(fallback, reconstructed=reconstructed))
            enough = 1 if reconstructed or fallback else _NOTICEABLE
            if overshoot(self._held(found[-1])) <= enough:
                break
        return min(found, key=lambda measured: overshoot(self._held(measured)))

    def _held(self, measured: Accuracy) -> Accuracy:
        max_loss = self._recipe.max_loss
        if max_loss is None and self._reader.manifest.seeded:  # made-up weights have none to lose
            return replace(measured, budget=None, steadier=None)
        return with_budget(measured, max_loss, has_labels=self._reader.scorer is not None)

    def loses_noticeably(self) -> bool:
        """The task's own measure counts here even on too few samples, as a mistake costs little."""
        measured = self._best_measure(())
        unsteady = measured.loss / USUAL_BUDGET if measured.steadier else 0
        return max(overshoot(self._held(measured)), unsteady) > _NOTICEABLE

    def harmless_noise(self) -> float:
        """Return the share of it that would go unnoticed, where noise is known to tell the loss."""
        held = deciding(self._held(self._best_measure(())))
        is_known = held.measure == EXPECTED_AGREEMENT and overshoot(held) > 0
        return (_NOTICEABLE / overshoot(held)) ** 2 if is_known else 0

    def finds_nothing(self) -> bool:
        """Tell whether a detector gave its own measure nothing to go by."""
        is_detector = self._reader.app.kind == "detection"
        return is_detector and self._best_measure(()).measure == AT_THE_HEADS

    def working_layers(self) -> dict[int, float]:
        """Return the share of the work of each layer with weights that is INT8 before fallback."""
        weighted = self._with_scheme(self._folds[0]).find(where=is_weighted)
        own = {layer_of(node) or 0 for node in weighted if int8_device(node, self._device_of)}
        work = [layer.macs for layer in self.graph.layers]
        return {layer: work[layer] / (sum(work) or 1) for layer in own}

    def fp16_nodes(self, fallback: FallbackReasons) -> Mapping[str, str]:
        """Return why each node would be in FP16, by its name."""
        with_ranges = self._folds[0]._replace(graph=self.graph)
        return self._scheme(with_ranges, self._device_of, fallback).in_fp16

    def apply(
        self,
        graph: Graph,
        device_of: DeviceOf,
        fallback: FallbackReasons,
        report: Report,
        *,
        weights: bool,
    ) -> RangeTable:
        """Equalize a graph like ours, give it its scheme, and with `weights` reconstruct those."""
        final = self._calibrate(self._calibrator, graph, device_of)
        scheme = self._scheme(final, device_of, fallback)
        apply_scheme(graph, scheme)
        kernels = self._reconstruct(final, graph, device_of, Step.RECONSTRUCT) if weights else {}
        for node in graph.find(where=lambda node: node.name in kernels):
            kernels[node.name].store(graph, node)

        origins = [self._given.origin] * (bool(self._given.ranges) or not final.frames)
        how = self._method + ", weights reconstructed" * (not self._exact)
        origins += [f"{counted(len(self.data.samples), 'sample')} ({how})"] * bool(final.frames)
        report.calibration = " and ".join(origins)
        by_reason: dict[str, set[int]] = {}
        for node in graph.find(where=lambda node: node.name in scheme.in_fp16):
            by_reason.setdefault(scheme.in_fp16[node.name], set()).add(layer_of(node) or 0)
        report.lifts += [
            PrecisionFallback(layers=sorted(layers), to="fp16", reason=why)
            for why, layers in by_reason.items()
        ]
        report.warnings += filter(None, [*self.coverage(), _rangeless(final, scheme, report)])
        return final.table()._replace(fp16_layers=sorted({*self._given.fp16_layers, *fallback}))

    def _calibrator_on(self, frames: Sequence[Sample], *, augment: bool = True) -> Calibrator:
        of_the_graph = self.graph, self._device_of, self._reader, frames, self._given.ranges
        return Calibrator(*of_the_graph, self._method, exact=self._exact, augment=augment)

    @cached_property
    def _calibrator(self) -> Calibrator | None:
        return self._calibrator_on(self.data.samples) if self.data.samples else None

    def _calibrate(
        self, by: Calibrator | None, graph: Graph, device_of: DeviceOf, half: int | None = None
    ) -> Calibrated:
        if by is None:
            return from_table(graph, device_of, self._given, exact=self._exact)
        return by.calibrate(graph, device_of, half)

    @cached_property
    def _unseen(self) -> dict[int | None, Sequence[Sample]]:
        """The samples that judge each fold, by the half that it is calibrated on."""
        if self._calibrator and not self.data.validation and len(self.data.samples) > 1:
            return dict(enumerate(reversed(self._calibrator.halves)))
        return {None: self.data.checked_on}

    @cached_property
    def _folds(self) -> list[Calibrated]:
        """Models that were made without the samples that judge them."""
        by, device_of = self._calibrator, self._device_of
        return [self._calibrate(by, self.graph.copy(), device_of, half) for half in self._unseen]

    @cached_property
    def _kernels(self) -> list[Kernels]:
        step = Step.RECONSTRUCT if None in self._unseen else Step.RECONSTRUCT_HALF
        return [
            self._reconstruct(x, self._with_scheme(x), self._device_of, step) for x in self._folds
        ]

    def _reconstruct(
        self, own: Calibrated, graph: Graph, device_of: DeviceOf, step: Step
    ) -> Kernels:
        if self._exact or not own.frames:
            return {}
        return reconstruct(graph, device_of, self._reader, own.frames, step)

    def _scheme(
        self, calibrated: Calibrated, device_of: DeviceOf, fallback: FallbackReasons
    ) -> Scheme:
        graph, given = calibrated.graph, self._given
        layers = {**fallback, **dict.fromkeys(given.fp16_layers, f"as in {given.origin}")}
        heads = output_heads(graph) if self.is_ours else set()
        in_fp16 = {}
        for node in graph.nodes:
            if node.name in heads and not (self._slow_dla and device_of(node) == "dla"):
                in_fp16[node.name] = "output head"
            elif (layer := layer_of(node)) in layers:
                in_fp16[node.name] = layers[layer]
        return choose_scheme(graph, device_of, calibrated.ranges, in_fp16)

    def _with_scheme(self, calibrated: Calibrated, fallback: Collection[int] = ()) -> Graph:
        scheme = self._scheme(calibrated, self._device_of, dict.fromkeys(fallback, ""))
        apply_scheme(graph := calibrated.graph.copy(), scheme)
        return graph

    @cached_property
    def _check(self) -> AccuracyCheck:
        return AccuracyCheck(self.graph, self._reader, self.data.checked_on)

    def _measure(self, fallback: Collection[int], *, reconstructed: bool) -> Accuracy:
        def simulated(index: int) -> Graph:
            graph = self._with_scheme(self._folds[index], fallback)
            kernels = self._kernels[index] if reconstructed else {}
            for node in graph.find(where=lambda node: node.name in kernels):
                if layer_of(node) not in fallback:
                    kernels[node.name].store(graph, node)
            insert_qdq(graph, self._device_of)
            return graph

        def analyse() -> Accuracy:
            folds = enumerate(zip(self._folds, self._unseen.values()))
            trials = [(simulated(index), unseen, own.factors) for index, (own, unseen) in folds]
            held_out = bool(self.data.validation) or len(self.data.samples) > 1
            return self._check.measure(trials, held_out=held_out)

        # Labels, and code of the user's own, can change without our seeing it.
        task = self._reader.app.task
        keep = self._reader.scorer is None and task.is_built_in
        key = "accuracy", self._key, with_task({}, task), sorted(fallback), reconstructed
        return self._reader.cache.remember(key, Accuracy, analyse, keep=keep)

    def coverage(self) -> list[str | None]:
        """Say how the calibration samples fail to stand for what the model will see."""

        def analyse() -> list[str | None]:
            found, data = [poor_images(self._reader, self.data.samples)], self.data
            if data.validation:
                bounds = self._calibrator.peaks() if self._calibrator else self._given.ranges
                found.append(outside_ranges(self.graph, bounds, self._reader, data.validation))
            return found

        return self._reader.cache.remember(["coverage", self._key], List[Optional[str]], analyse)


def _rangeless(final: Calibrated, scheme: Scheme, report: Report) -> str | None:
    nodes = final.graph.find(where=lambda node: scheme.in_fp16.get(node.name) == NO_RANGE)
    read = {tensor.name: None for node in nodes for tensor in node.inputs}
    if final.frames and (dead := [name for name in read if final.ranges.get(name) == 0]):
        return (
            f"all-zero activations in {listed(dead)} have no range, so the layers that read "
            "them stay in FP16. Check the weights and the calibration samples."
        )
    share = sum(map(macs, nodes)) / (sum(map(macs, final.graph.nodes)) or 1)
    if not final.frames and share > _MUCH_WORK:
        return (
            f"{share:.0%} of the work stays in FP16, as {report.calibration} left some of its "
            "tensors without a range. --calibration IMAGES measures them."
        )
    return None
