"""Build each plan that a draft lacks, and adapt the draft to what the back end refuses."""

from __future__ import annotations

import hashlib
import logging
import shutil
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Mapping

import msgspec

from jedic import __version__
from jedic.backends.backend import Backend, Job, NodesRefused
from jedic.backends.tensorrt.inspector import layers_in_words
from jedic.bundle.draft import Draft
from jedic.bundle.manifest import Manifest, Stage, plan_kinds
from jedic.bundle.plans import Layout, Plan
from jedic.compiler.build.cpu_fallback import move_to_cpu
from jedic.compiler.build.layouts import choose_layouts, choose_sram, find_images
from jedic.compiler.build.retries import NO_FP32, StageBuilder, Unbuildable
from jedic.compiler.build.rounding import record_rounding
from jedic.errors import InputError, JedicError, listed
from jedic.files import cache_folder, sha256, write_bytes
from jedic.mapping import kind_of
from jedic.models import load
from jedic.options import Options
from jedic.runtime import dla_ledger
from jedic.runtime.plugins import backend_plugins, onnxruntime_plugins
from jedic.runtime.tensorrt.engines import TensorRTLoader

_SCRATCH = "plans/scratch"

_log = logging.getLogger(__name__)


class _StartOver(Exception):
    """The stages or their layouts have changed. Plans that still fit are kept."""


class PlanBuilder:
    def __init__(
        self,
        draft: Draft,
        manifest: Manifest,
        options: Options,
        name: str,
        backend: Backend,
        *,
        reuse: bool = True,
        linear: bool = False,
    ) -> None:
        self._draft, self._manifest, self._options = draft, manifest, options
        self._name, self._backend, self._identity = name, backend, backend.identity()
        self._plugins = backend_plugins(options.plugins)
        self._libraries = onnxruntime_plugins(options.plugins)
        self._previous = self._previous_plans() if reuse else {}
        self._ready: dict[str, Plan] = {}  # by digest; each lies in the scratch folder under it
        self._refused: set[str] = set()
        self._images = find_images(draft.folder, manifest)
        self._settled = {  # the formats of the tensors that were denied their best
            name: plan.layouts[name].format
            for plan in self._previous.values()
            for name in plan.kept_linear
        }
        self._settled.update(dict.fromkeys(manifest.boundaries if linear else (), "LINEAR"))

    def build_all(self) -> None:
        plans = None
        while plans is None:
            with suppress(_StartOver):
                # GPU plans come first, since they are the ones that may refuse a vector format.
                plans = {
                    (index, kind): self._plan(index, kind)
                    for kind in ("gpu", "dla")
                    for index, stage in enumerate(self._manifest.stages)
                    if kind in plan_kinds(stage)
                }
        for stage in self._manifest.stages:
            stage.plans = {}
        for (index, kind), plan in plans.items():
            file = f"plans/{index}.{kind}.plan"
            self._scratch(plan.built_from).replace(self._draft.file(file))
            self._manifest.stages[index].plans[kind] = msgspec.structs.replace(plan, file=file)
        shutil.rmtree(self._draft.folder / _SCRATCH, ignore_errors=True)
        self._check_loadables()
        if any(plan.built_from not in self._previous for plan in plans.values()):
            record_rounding(self._draft.folder, self._manifest, self._libraries)

    def _plan(self, index: int, kind: str) -> Plan:
        stage = self._manifest.stages[index]
        layouts = choose_layouts(self._manifest, stage, self._backend, self._images, self._settled)
        digest = self._digest(stage, kind, layouts)
        if digest not in self._ready:
            plan = self._reuse(index, digest) or self._build(index, kind, layouts)
            self._ready[plan.built_from] = plan
            self._report_changes(index, plan)
            if plan.built_from != digest:  # it has other formats, which its neighbours must take
                raise _StartOver
        return self._ready[digest]

    def _digest(self, stage: Stage, kind: str, layouts: Mapping[str, Layout]) -> str:
        settings = [
            [__version__, self._name, self._identity, [sha256(path) for path in self._plugins]],
            [sha256(self._draft.folder / stage.onnx), kind, stage.precision, layouts],
            [stage.aux_streams, self._manifest.workspace],
            choose_sram(self._manifest, stage) if kind == "dla" else None,
        ]
        return hashlib.sha256(msgspec.json.encode(settings)).hexdigest()

    def _previous_plans(self) -> dict[str, Plan]:
        stages = self._draft.previous.manifest.stages if self._draft.previous else []
        plans = (plan for stage in stages for plan in stage.plans.values())
        return {plan.built_from: plan for plan in plans if plan.identity == self._identity}

    def _reuse(self, index: int, digest: str) -> Plan | None:
        plan, previous = self._previous.get(digest), self._draft.previous
        if plan is None or previous is None:
            return None
        with suppress(OSError):
            self._draft.keep(plan.file, f"{_SCRATCH}/{digest}")
            if sha256(self._scratch(digest)) == previous.manifest.files[plan.file]:
                _log.info("stage %d is unchanged, so its plan is kept.", index)
                return plan
            self._scratch(digest).unlink()
        return None

    def _build(self, index: int, kind: str, layouts: dict[str, Layout]) -> Plan:
        stage = self._manifest.stages[index]
        graph, blank = load(self._draft.folder / stage.onnx), self._blank_job(index, kind)
        builder = StageBuilder(self._backend, graph, blank, self._manifest.boundaries)
        try:
            built, taken = builder.build(layouts)
        except NodesRefused as refusal:
            self._move_to_cpu(index, builder.job, refusal)
            raise _StartOver from None
        except JedicError as error:
            message = f"cannot build stage {index} for {blank.device}: {error.message}"
            same = type(error) if isinstance(error, (InputError, Unbuildable)) else JedicError
            raise same(message, _keep_log(index, blank), *error.hints) from None
        if plainer := {name: x.format for name, x in taken.items() if x != layouts[name]}:
            changes = [f"{name} as {format}" for name, format in plainer.items()]
            _log.info("stage %d builds only with %s.", index, listed(changes))
            self._settled.update(plainer)
        digest = self._digest(stage, kind, taken)
        self._scratch(digest).write_bytes(built.plan)
        return Plan(
            file="",
            backend=self._name,
            built_from=digest,
            identity=self._identity,
            layouts=dict(builder.job.layouts),
            kept_linear=sorted(set(self._settled).intersection(layouts)),
            plugins=[path.name for path in self._plugins],
            lifts=builder.lifts,
            loadables=built.loadables,
            fallbacks=list(built.fallbacks),
            reformats=list(built.reformats),
            gpu_edges=list(built.gpu_edges),
        )

    def _blank_job(self, index: int, kind: str) -> Job:
        """Return a job with the settings, which still lacks its graph."""
        stage, options = self._manifest.stages[index], self._options
        task = f"Building stage {index} for the {kind.upper()}"
        return Job(
            stage=stage,
            device=next(device for device in stage.devices if kind_of(device) == kind),
            onnx=self._scratch("stage.onnx"),
            layers={},
            layouts={},
            ranges={},
            precisions={},
            workspace=self._manifest.workspace,
            dla_sram=choose_sram(self._manifest, stage),
            timing_cache=None if options.timing_cache is None else Path(options.timing_cache),
            plugins=self._plugins,
            progress=lambda done, total: options.progress(task, done, total),
        )

    def _move_to_cpu(self, index: int, job: Job, refusal: NodesRefused) -> None:
        where = layers_in_words(job.layers.get(node) for node in refusal.reasons)
        message = f"{self._name} cannot run {where} of stage {index}: {refusal.message}."
        if self._options.strict:
            raise InputError(
                message,
                "Load its plugin with --plugin, or leave out --strict to run it on the CPU.",
            )
        if self._refused.issuperset(refusal.reasons):  # lowering made them, so they cannot move
            raise JedicError(message, _keep_log(index, job), "Try another --precision.")
        self._refused.update(refusal.reasons)
        title = "TensorRT" if isinstance(self._backend, TensorRTLoader) else self._name
        move_to_cpu(self._draft, self._manifest, index, title, refusal.reasons, self._libraries)
        self._images = find_images(self._draft.folder, self._manifest)

    def _report_changes(self, index: int, plan: Plan) -> None:
        for part in plan.lifts:
            where = layers_in_words(part.layers)
            _log.warning("%s of stage %d runs in FP16, since %s", where, index, part.reason)
        moves = [
            f"{layers_in_words(part.layers)} ({part.name}): {part.reason}"
            for part in plan.fallbacks
            if part.reason != NO_FP32  # an export's own ends, which were never the DLA's
        ]
        if moves and self._options.strict:
            raise InputError(
                f"TensorRT moved part of stage {index} from the DLA to the GPU:",
                *moves,
                "Give those layers to the GPU with --pin, or leave out --strict.",
            )
        for move in moves:
            _log.warning("TensorRT moved part of stage %d to the GPU: %s", index, move)
        if plan.reformats:
            _log.info("stage %d uses the GPU to reformat: %s.", index, "; ".join(plan.reformats))

    def _check_loadables(self) -> None:
        wanted: Counter[str] = Counter()
        for stage in self._manifest.stages:
            for core in (device for device in stage.devices if kind_of(device) == "dla"):
                wanted[core] += stage.plans["dla"].loadables
        if not (empty := dla_ledger.Ledger()).take(wanted):
            raise InputError(
                f"TensorRT divided the DLA's stages too finely: {empty.shortage(wanted)}",
                "Give the layers that it moved to a gpu stage with --pin, or move the cuts.",
            )

    def _scratch(self, name: str) -> Path:
        return self._draft.file(f"{_SCRATCH}/{name}")


def _keep_log(index: int, job: Job) -> str:
    """Return a hint that says where the log is. It lies outside the draft, which is discarded."""
    if not job.log:
        return ""
    text = "\n".join(job.log).encode(errors="replace")
    path = cache_folder("logs") / f"stage{index}-{hashlib.sha256(text).hexdigest()[:8]}.log"
    try:
        write_bytes(path, text + b"\n")
    except (InputError, OSError):
        return ""
    return f"The builder's log is in {path}"
