"""The state that passes share, and the runner that holds each of them to the contract."""

from __future__ import annotations

import copy
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Callable, Iterable, TypeVar

from jedic.arrays import Array
from jedic.bundle.draft import Draft
from jedic.bundle.manifest import Manifest
from jedic.bundle.report import Report
from jedic.compiler.options import Options
from jedic.errors import InputError, JedicError
from jedic.ir import Graph
from jedic.ir.wire import refuse_foreign_model
from jedic.mapping import Assignment, Split
from jedic.passes.embed.driver import check_embeddable
from jedic.passes.int8.cache import Table
from jedic.passes.int8.driver import CalibrationData
from jedic.passes.int8.survey import Survey
from jedic.passes.outline import Outline, outline, sample_frame
from jedic.passes.partition.placement import place_new_nodes
from jedic.passes.partition.stages import StageGraph
from jedic.search.cuts import Found
from jedic.search.planner import Planner
from jedic.targets import Target

Pass = Callable[["Compilation"], None]

T = TypeVar("T")


class Compilation:
    """One model on its way to a bundle. A pass edits it in place, and leaves its graphs sound.

    `graph`, `target`, `mapping`, `options`, `report` and `stages` are public.
    """

    def __init__(
        self,
        graph: Graph,
        target: Target,
        options: Options,
        draft: Draft | None = None,
        scratch: Path | None = None,
    ) -> None:
        self.target, self.options, self.draft = target, options, draft
        self.scratch = scratch  # for calibration samples; a dry run has none
        self.mapping = options.choose_mapping(target)  # as asked for; fallback may add stages
        self.is_split_given = isinstance(options.split, Split)
        # What passes leave for later ones:
        self.expected: dict[str, Array] | None = None  # the source model's tensors for `sample`
        self.probes: set[str] = set()  # those of them that are no outputs
        self.calibration: CalibrationData | None = None
        self.survey: Survey | None = None  # of what INT8 costs, for --precision auto
        self.planner: Planner | None = None  # that chose the mapping
        self.source_was_run = self.is_written = self.has_gone_back = False
        self.users_passes: list[str] = []
        self._running, self._next = "", 0
        self._mark: tuple[int, Graph, Report] | None = None
        self._start(graph, Report())

    def _start(self, graph: Graph, report: Report) -> None:
        """Set all that depends on the mapping."""
        self.graph, self.report = graph, report
        self.stages: list[StageGraph] = []
        self.assignments: list[Assignment] = []  # of the stages that the nodes' tags name
        self.imported = Table({})  # the ranges that a Q/DQ model brought
        self.simplified: Graph | None = None  # as it was before the DLA's rewrites
        self.unfitted: Graph | None = None  # as it was before INT8 changed its weights
        self.network: Graph | None = None  # as it was before --embed
        self.table: Table | None = None  # of all INT8 ranges
        self.manifest: Manifest | None = None

    def trial(self, **changes: Any) -> Compilation:
        """Return a compilation of a copy of the graph, in which to try other options out."""
        options = replace(self.options, dump_passes=None, **changes)
        return Compilation(self.graph.copy(), self.target, options, scratch=self.scratch)

    def adopt(self, found: Found) -> None:
        """Take the search's choice. If the graph has been placed for another, start again."""
        if self.assignments and found.mapping != self.options.split:
            self._go_back()
        self.mapping = self.mapping if self.assignments else found.mapping
        self.options = replace(self.options, split=found.mapping, buffers=int(found.pace.buffers))

    def mark(self) -> None:
        """Remember the state after this pass, to which `adopt` goes back."""
        self._mark = self._next, self.graph.copy(), copy.deepcopy(self.report)

    def _go_back(self) -> None:
        """Undo the passes since the mark, so that they run again."""
        assert self._mark is not None
        self._next, graph, report = self._mark
        compared_with, self.has_gone_back = self.report.compared_with, True
        self._start(graph.copy(), copy.deepcopy(report))
        self.report.compared_with = compared_with  # `expected` stays as it is

    @cached_property
    def outline(self) -> Outline:
        given = self.options
        model = outline(self.graph, given.batch, given.app, given.app_options, given.names)
        if given.embed:  # now, and not after minutes of calibration
            check_embeddable(model, given.embedding)
        return model

    @cached_property
    def sample(self) -> dict[str, Array]:
        return sample_frame(self.graph, *self.outline)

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

    def run(self, passes: Iterable[Pass]) -> None:
        self._dump(0, "import")
        listed, self._next = list(passes), 0
        while self._next < len(listed):
            each, number = listed[self._next], self._next + 1
            self._next = number
            if not callable(each):
                raise InputError(f"{each!r} is no pass.", "Give functions of a jedic.Compilation.")
            self._running = name = getattr(each, "__name__", type(each).__name__)
            is_ours = getattr(each, "__module__", "").startswith(f"{__package__}.")
            (self._run_ours if is_ours else self._run_users)(each)
            self._dump(number, name)

    def _run_ours(self, run: Pass) -> None:
        """Our passes keep shapes and tags up to date themselves, which is quicker."""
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

    def _dump(self, number: int, name: str) -> None:
        if (folder := self.options.dump_passes) is not None:
            for index, graph in enumerate(self._graphs()):
                stage = f"-stage{index}" if self.stages else ""
                refuse_foreign_model(path := Path(folder) / f"{number:02}-{name}{stage}.onnx")
                graph.copy().save(path)
