"""The state that passes share, and the runner that holds each of them to the contract."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property, wraps
from pathlib import Path
from typing import Callable, Iterable, Mapping, TypeVar

from jedic.arrays import Array
from jedic.bundle.draft import Draft
from jedic.bundle.manifest import Manifest
from jedic.bundle.report import Report
from jedic.compiler.baseline import Baseline
from jedic.errors import InputError, JedicError
from jedic.ir import Graph
from jedic.ir.wire import refuse_foreign_model
from jedic.mapping import Assignment
from jedic.options import OF_STAGES, Options, Recipe
from jedic.passes.embed.ends import check_embeddable
from jedic.passes.int8.calibration_data import CalibrationData
from jedic.passes.int8.quantizer import FallbackReasons, Quantizer
from jedic.passes.int8.range_table import RangeTable
from jedic.passes.int8.samples import Workbench
from jedic.passes.outline import Outline, outline, request_in, sample_frame
from jedic.passes.partition.placement import place_new_nodes
from jedic.passes.partition.stages import StageGraph
from jedic.targets import Target

Pass = Callable[["Compilation"], None]
Tensors = Mapping[str, Array]

T = TypeVar("T")


class Extent(IntEnum):
    """How far a compilation goes. A run that needs less stops at the first pass beyond it."""

    SOURCE = 0
    NETWORK = 1  # simplified, and not yet rewritten for any device
    DEVICES = 2
    INT8 = 3
    STAGES = 4
    FILES = 5


class _Beyond(Exception):
    """A pass has been reached that the run does not extend to."""


def built_in(extent: Extent) -> Callable[[Pass], Pass]:
    """Declare a pass of ours, which keeps shapes and tags up to date itself. That is quicker."""

    def declare(work: Pass) -> Pass:
        @wraps(work)
        def run(c: Compilation) -> None:
            if extent > c.extent:
                raise _Beyond
            work(c)

        run.keeps_shapes = True  # type: ignore[attr-defined]
        return run

    return declare


@dataclass
class Reference:
    """What the graph must compute. A pass that is meant to change that renews it."""

    inputs: Tensors
    expected: dict[str, Array]
    compare: Callable[[Tensors], None]  # raises, or reports, how far these are from it
    probes: set[str] = field(default_factory=set)  # those expected that are no outputs
    approximated: Tensors | None = None  # the same, with the DLA's approximations


class Compilation:
    """One model on its way to a bundle. A pass edits it in place, and leaves its graph sound.

    `graph`, `target`, `mapping`, `options`, `recipe`, `report` and `stages` are public. Without a
    `draft` nothing is written, so no weights are reconstructed and nothing is verified.
    """

    def __init__(
        self,
        graph: Graph,
        target: Target,
        options: Options,
        recipe: Recipe,
        passes: Iterable[Pass],
        bench: Workbench,
        draft: Draft | None = None,
    ) -> None:
        self.graph, self.target, self.options = graph, target, options
        self.bench, self.draft, self.report = bench, draft, Report()
        self.follow(recipe)
        # What passes leave for later ones:
        self.reference: Reference | None = None
        self.assignments: list[Assignment] = []  # of the stages that the nodes' tags name
        self.imported = RangeTable({})  # the ranges that a Q/DQ model brought
        self.calibration: CalibrationData | None = None
        self.reviewed: tuple[Quantizer, FallbackReasons] | None = None
        self.table: RangeTable | None = None  # of all INT8 ranges
        self.stages: list[StageGraph] = []
        self.manifest: Manifest | None = None
        self.source_was_run = self.is_embedded = self.is_written = False
        self.users_passes: list[str] = []
        self._baseline: Baseline | None = None
        self.extent, self._passes, self._done, self._running = Extent.FILES, list(passes), 0, ""

    def follow(self, recipe: Recipe, *, int8: bool = False) -> None:
        self.recipe = recipe
        with self.options.locating("split", *OF_STAGES):
            self.mapping = recipe.mapping(self.target, int8=int8)  # fallback may add stages

    def rehearsal(self, recipe: Recipe) -> Compilation:
        """Return a compilation of a copy of the graph, by the passes that are still to come."""
        options, passes = replace(self.options, dump_passes=None), self._passes[self._done + 1 :]
        other = Compilation(self.graph.copy(), self.target, options, recipe, passes, self.bench)
        other.outline, other.calibration = self.outline, self.calibration
        return other

    @cached_property
    def outline(self) -> Outline:
        recipe = self.recipe
        with self.options.locating("app", "preprocess", "app_options", "names"):
            model = outline(self.graph, recipe.batch, request_in(recipe))
        if recipe.embed:  # now, and not after minutes of calibration
            check_embeddable(model, recipe)
        return model

    @cached_property
    def sample(self) -> dict[str, Array]:
        return sample_frame(self.graph, *self.outline)

    def keep_baseline(self) -> Baseline:
        """A pass that fits the graph to a device calls this before it changes anything."""
        if self._baseline is None:
            precisions = {stage.precision for stage in self.assignments}
            precisions |= {"int8", "fp16"} if self.options.any_precision else set()
            profile = self.options.profile
            self._baseline = Baseline(self.graph, self.target, self.recipe, profile, precisions)
        return self._baseline

    @property
    def baseline(self) -> Baseline:
        return self.keep_baseline()

    @property
    def uses_int8(self) -> bool:
        return any(stage.precision == "int8" for stage in self.assignments)

    def placed(self) -> list[Assignment]:
        """Return the stages' assignments, to a pass that works on the whole, tagged graph."""
        self.precedes(self.stages, "split")
        return self.needs(self.assignments, "place")

    def needs(self, state: T | None, earlier: str) -> T:
        """Return what an earlier pass should have left, or say that it is missing."""
        if not state:
            raise self._out_of_order(f"needs {earlier} to run before it")
        return state

    def precedes(self, state: object, later: str) -> None:
        """Refuse to go on if a later pass has left this state already."""
        if state:
            raise self._out_of_order(f"must run before {later}")

    def run(self, extent: Extent = Extent.FILES) -> Compilation:
        """Run each pass once, in order, as far as `extent`. Another call goes on from there."""
        self.extent = extent
        self._dump("import" if not self._done else "")
        for each in self._passes[self._done :]:
            if not callable(each):
                raise InputError(f"{each!r} is no pass.", "Give functions of a jedic.Compilation.")
            self._running = getattr(each, "__name__", type(each).__name__)
            try:
                (self._run_ours if hasattr(each, "keeps_shapes") else self._run_users)(each)
            except _Beyond:
                break
            self._done += 1
            self._dump(self._running)
        return self

    def _run_ours(self, run: Pass) -> None:
        run(self)
        try:
            for graph in self._graphs():
                graph.check()
        except InputError as error:
            raise JedicError(
                f"pass {self._running} broke the graph: {error.message}",
                "This is a fault in jedic. --dump-passes DIR shows the graph after each pass.",
            ) from error

    def _run_users(self, run: Pass) -> None:
        self.users_passes.append(self._running)
        was_split, before = bool(self.stages), self.graph.nodes
        run(self)
        if was_split and [*map(id, before)] != [*map(id, self.graph.nodes)]:
            raise self._out_of_order("edits the whole graph, so it must run before split")
        try:
            for graph in self._graphs():
                graph.refresh()
        except InputError as error:
            message = f"pass {self._running} broke the graph: {error.message}"
            raise InputError(message, *error.hints) from None
        if self.assignments:
            place_new_nodes(self.graph)

    def _graphs(self) -> list[Graph]:
        return [stage.graph for stage in self.stages] or [self.graph]

    def _out_of_order(self, how: str) -> InputError:
        return InputError(f"pass {self._running} {how}.", "Keep to the order of jedic.PASSES.")

    def _dump(self, name: str) -> None:
        if name and (folder := self.options.dump_passes) is not None:
            for index, graph in enumerate(self._graphs()):
                stage = f"-stage{index}" if self.stages else ""
                refuse_foreign_model(path := Path(folder) / f"{self._done:02}-{name}{stage}.onnx")
                graph.copy().save(path)
