"""The half of a back end that loads a plan, and the programs that it returns."""

from __future__ import annotations

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Callable, Mapping, MutableMapping, NamedTuple, Sequence, Union

from jedic.arrays import Array
from jedic.bundle.manifest import Manifest, Stage
from jedic.bundle.plans import Layout
from jedic.runtime.cuda.memory import DeviceArray

Enqueue = Callable[[Mapping[str, DeviceArray]], None]


class HostProgram(ABC):
    """A stage that computes on the host. All of the stage's streams call it at once."""

    @abstractmethod
    def run(self, arrays: MutableMapping[str, Array]) -> None:
        """Read the inputs from `arrays` and write into the outputs there, without the GIL.

        An output whose size depends on the data has no array yet: add it.
        """

    def close(self) -> None:  # noqa: B027
        """Free what the program holds. Nothing is running any more."""


class CudaProgram(ABC):
    """A stage that queues its work on jedic's CUDA streams, in jedic's buffers."""

    capturable = False  # jedic may record the work as a CUDA graph, and replay that
    context_for_each_graph = False  # a graph holds its context's state, so none is recorded twice
    fixed_addresses = False  # a context must always get the same buffers; jedic copies to and fro

    @abstractmethod
    def new_context(self, stream: int) -> Enqueue:
        """Return a function that queues one batch on this `cudaStream_t`, without waiting.

        It gets each input and output by name, and only one thread calls it at a time. An output
        whose size depends on the data comes with no memory: `reserve` some, and set its `shape`.
        """

    def needs_fixed_address(self, name: str) -> bool:
        """Tell whether `fixed_addresses` holds for this input or output."""
        return self.fixed_addresses

    def layouts(self) -> Mapping[str, Layout]:
        """Return the inputs and outputs that differ from what the build asked for."""
        return {}

    def close(self) -> None:  # noqa: B027
        """Free the contexts and the program. The streams are idle, and the buffers still exist."""


Program = Union[HostProgram, CudaProgram]


class StreamProgram(NamedTuple):
    """What one stream runs."""

    device: str
    program: Program


class Loader(ABC):
    @abstractmethod
    def check(self, manifest: Manifest) -> None:
        """Raise Unavailable unless this machine can run the bundle's GPU and DLA stages."""

    @abstractmethod
    def identity(self) -> dict[str, str]:
        """Return what a plan is tied to. One built under another identity is built again."""

    @abstractmethod
    def load(self, plan: Path, stage: Stage, device: str, plugins: Sequence[Path]) -> Program:
        """Load a plan. This is called once for each device of the stage."""


class CpuLoader(Loader):
    """Serves `cpu` stages. Their plan is the stage's ONNX file, so nothing is built."""

    threads = 1  # for each stream

    @abstractmethod
    def load(
        self, plan: Path, stage: Stage, device: str, plugins: Sequence[Path]
    ) -> HostProgram: ...

    def identity(self) -> dict[str, str]:
        return {}
