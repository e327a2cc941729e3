"""Build plans with TensorRT or TensorRT-RTX."""

from __future__ import annotations

import re
from itertools import product
from typing import Any, Sequence

from jedic.backends.backend import Backend, BuildFailed, Built, Job, NodesRefused
from jedic.backends.tensorrt.inspector import blamed_nodes, read_placement, unimplemented_nodes
from jedic.backends.tensorrt.monitor import build_interruptibly
from jedic.backends.tensorrt.precisions import edges, layers, set_precisions
from jedic.backends.tensorrt.timing_cache import timing_cache
from jedic.bundle.manifest import Manifest
from jedic.bundle.plans import IMAGE_FORMAT
from jedic.errors import JedicError
from jedic.files import utf8_path
from jedic.mapping import kind_of
from jedic.runtime.tensorrt.engines import RtxLoader, TensorRTLoader
from jedic.runtime.tensorrt.library import Library, open_library
from jedic.runtime.tensorrt.log import Line, first_error

_LACKS_MEMORY = re.compile(r"out ?of ?memory|insufficient (workspace|memory)", re.IGNORECASE)


class TensorRT(TensorRTLoader, Backend):
    legalizes = True

    def strongly_typed(self) -> bool:
        return open_library(self.module).strongly_typed

    def plan_type(self, dtype: str) -> str:
        return open_library(self.module).plan_type(dtype)

    def takes_vector_formats(self) -> bool:
        return open_library(self.module).has_vector_formats

    def build(self, job: Job) -> Built:
        library = open_library(self.module)
        library.load_plugins(job.plugins)
        for flags in self._flag_choices(job):
            with library.log.listening() as lines:
                try:
                    plan = self._try(library, job, flags)
                finally:
                    job.log.extend(f"[{line.severity}] {line.text}" for line in lines)
            if plan is not None:
                on_dla = kind_of(job.device) == "dla"
                return read_placement(library, job, plan, lines) if on_dla else Built(plan)
        raise _failure(library, job, lines)

    def new_builder(self, library: Library) -> Any:
        return library.new_builder()

    def dla_flags(self, job: Job) -> list[str]:
        """Return the flags to try in turn.

        A plan that is built with DIRECT_IO and no fallback has no work for the GPU. But the
        fallback is also what folds constants and reformats a linear edge.
        """
        direct = not job.on_gpu and all(x.format != "LINEAR" for x in job.layouts.values())
        return ["DIRECT_IO"] * direct + ["GPU_FALLBACK"]

    def _flag_choices(self, job: Job) -> list[list[str]]:
        """Return the sets of builder flags to try, the most ambitious first."""
        device = [[flag] for flag in self.dla_flags(job)] if kind_of(job.device) == "dla" else [[]]
        weights = [["SPARSE_WEIGHTS"], []] if job.sparse else [[]]
        return [first + second for first, second in product(device, weights)]

    def _try(self, library: Library, job: Job, flags: Sequence[str]) -> memoryview | None:
        builder = self.new_builder(library)
        network = builder.create_network(library.network_flags())
        parser = library.trt.OnnxParser(network, library.log.logger)  # it owns the weights
        with utf8_path(job.onnx) as model:
            if not parser.parse_from_file(model):
                raise _refusal(library, job, parser)
        config = builder.create_builder_config()
        for flag in flags:
            config.set_flag(getattr(library.trt.BuilderFlag, flag))
        _set_resources(library, job, config)
        if not library.strongly_typed:
            set_precisions(library, job, network, config)
        _set_formats(library, job, network)
        if kind_of(job.device) == "dla":
            _use_dla(library, job, network, config)
        with timing_cache(library, config, job.timing_cache, self.identity()):
            return build_interruptibly(library, builder, network, parser, config, job.progress)


class TensorRTRtx(RtxLoader, TensorRT):
    def check_build(self, manifest: Manifest) -> None:
        """It builds ahead of time, with no GPU."""
        open_library(self.module)


def _set_resources(library: Library, job: Job, config: Any) -> None:
    trt = library.trt
    if job.workspace is not None:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, job.workspace << 20)
    if job.stage.aux_streams is not None and library.has_aux_streams:
        config.max_aux_streams = job.stage.aux_streams
    # So that the plan can tell where each layer runs, and in which kernel.
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    # A layer is in FP32 for a reason, and TF32 has only FP16's ten bits of mantissa.
    config.clear_flag(trt.BuilderFlag.TF32)


def _set_formats(library: Library, job: Job, network: Any) -> None:
    for tensor in edges(network):
        format = job.layouts[tensor.name].format
        if format == IMAGE_FORMAT and kind_of(job.device) == "gpu":
            format = "LINEAR" if tensor.shape[1] == 1 else "CHW4"
        tensor.allowed_formats = 1 << int(getattr(library.trt.TensorFormat, format))


def _use_dla(library: Library, job: Job, network: Any, config: Any) -> None:
    trt = library.trt
    config.default_device_type = trt.DeviceType.DLA
    config.DLA_core = int(job.device[-1])
    config.set_memory_pool_limit(trt.MemoryPoolType.DLA_MANAGED_SRAM, job.dla_sram << 10)
    for layer in layers(network):
        if layer.name in job.on_gpu:
            config.set_device_type(layer, trt.DeviceType.GPU)


def _refusal(library: Library, job: Job, parser: Any) -> JedicError:
    errors = [parser.get_error(index) for index in range(parser.num_errors)]
    nodes = list(job.layers)
    reasons = {
        node: _parser_reason(error.desc())
        for error in errors
        if (node := library.refused_node(error, nodes)) is not None
    }
    if reasons:
        return NodesRefused(reasons)
    reason = _parser_reason(errors[0].desc()) if errors else "it gave no reason"
    return JedicError(f"{library.title} cannot read the graph: {reason}.")


def _parser_reason(description: str) -> str:
    """The parser reports a failed C++ assertion; keep the part that was written for people."""
    quoted = re.search(r'&& "(.+)"', description)
    text = (quoted[1] if quoted else description).strip().split("\n")[0].rstrip(".")
    return "the operator is not supported" if text in ("", "false") else text


def _failure(library: Library, job: Job, lines: list[Line]) -> JedicError:
    if lacking := unimplemented_nodes(lines, job.layers):
        return NodesRefused(dict.fromkeys(lacking, "it has no kernel for the operator"))
    if short := [line for line in lines if line.is_error and _LACKS_MEMORY.search(line.text)]:
        return JedicError(  # no format or layer is to blame for that
            f"{library.title} lacks memory: {first_error(short)}",
            "Stop other programs, or compile with another --workspace or a smaller batch.",
        )
    return BuildFailed(library.title, first_error(lines), blamed_nodes(lines, job.layers))
