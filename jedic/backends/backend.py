"""The half of a back end that builds a plan. Only the plan's bytes reach the half that loads it."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import Callable, Mapping, Sequence

from jedic.bundle.manifest import Manifest, Stage
from jedic.bundle.plans import Fallback, Layout
from jedic.errors import JedicError
from jedic.runtime.programs import Loader


@dataclass(frozen=True)
class Job:
    """One stage to build for one kind of device."""

    stage: Stage
    device: str  # "gpu", or the first of the stage's DLA cores
    onnx: Path  # the stage, lowered for this back end; it lasts only as long as the build
    layers: Mapping[str, int | None]  # by node, in the file's order; None if lowering added it
    layouts: Mapping[str, Layout]  # what each input and output has to be
    ranges: Mapping[str, float]  # for INT8 under weak typing: each tensor's largest magnitude
    precisions: Mapping[str, str]  # under weak typing: nodes to keep in "fp32" or "fp16"
    workspace: int | None  # MiB
    dla_sram: int  # KiB
    timing_cache: Path | None
    plugins: Sequence[Path]
    progress: Callable[[int, int], None]  # steps done, steps in all
    log: list[str] = field(default_factory=list)  # kept in a file if the build fails
    on_gpu: Mapping[str, str] = field(default_factory=dict)  # nodes that the DLA failed at, and why
    sparse: bool = False  # some weights have two zeros in every four input channels


@dataclass(frozen=True)
class Built:
    plan: bytes | memoryview
    loadables: int = 0
    fallbacks: Sequence[Fallback] = ()
    reformats: Sequence[str] = ()
    gpu_edges: Sequence[str] = ()  # of a DLA plan: the inputs and outputs that only the GPU touches


class NodesRefused(JedicError):
    """The back end cannot run these nodes. They move to `cpu` stages, and the build goes on."""

    def __init__(self, reasons: Mapping[str, str]) -> None:
        self.reasons = dict(reasons)  # by node name
        super().__init__("; ".join(f"{node}: {reason}" for node, reason in reasons.items()))


class BuildFailed(JedicError):
    """The graph was accepted, but no plan came of it. Other formats or devices may give one."""

    def __init__(self, builder: str, reason: str, nodes: Sequence[str]) -> None:
        self.reason, self.nodes = reason, nodes  # the nodes that the builder names, if any
        super().__init__(f"{builder} made no plan: {reason}")


class Backend(Loader):
    """Builds and loads the plans of a bundle's GPU and DLA stages."""

    on_host = False  # it loads HostPrograms, whose tensors keep the types of the float graph
    legalizes = False  # its graphs are respelt as TensorRT's parser and builder want them

    @abstractmethod
    def build(self, job: Job) -> Built: ...

    def check_build(self, manifest: Manifest) -> None:
        """Raise Unavailable unless this machine can build the bundle's plans."""
        self.check(manifest)

    def strongly_typed(self) -> bool:
        """Tell whether FP16 and INT8 must be written into the graph, or are the builder's task."""
        return True

    def plan_type(self, dtype: str) -> str:
        """Return the type in which plans hold a tensor of this type. jedic converts it."""
        return dtype

    def takes_vector_formats(self) -> bool:
        """Tell whether to ask for CHW16, CHW32 and DLA_HWC4 next to a DLA stage."""
        return False
