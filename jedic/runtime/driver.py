"""What the front end needs from a machine: slots of buffers, and streams to run stages."""

from __future__ import annotations

import threading
from time import perf_counter, sleep
from typing import TYPE_CHECKING, Any, Mapping, NamedTuple, Protocol, Sequence

from jedic.arrays import Array
from jedic.bundle.manifest import Stage
from jedic.errors import JedicError, first_line
from jedic.runtime.programs import HostProgram
from jedic.runtime.timeline import with_nvtx_range

if TYPE_CHECKING:
    from jedic.runtime.cuda.regions import RegionKernel, RegionTable


class Stalled(JedicError):
    def __init__(self, stage: int, timeout: float) -> None:
        super().__init__(
            f"stage {stage} has stalled: it did not finish a frame within {timeout:g} s.",
            "If it is merely slow, raise the timeout; otherwise check the device: jedic doctor",
        )


class Slot(Protocol):
    """Every buffer that one batch needs on its way through the stages."""

    @property
    def regions(self) -> RegionTable | None:
        """The table from which a kernel fills the image's tensor, if there is one."""

    def inputs(self, *, resized: bool = False) -> dict[str, Array]:
        """Start a batch: return host arrays for the model's inputs, to be filled.

        With `resized`, the manifest's tensor of that name takes the first input's place.
        """

    def copy_from_device(self, name: str, interface: Mapping[str, Any]) -> None:
        """Fill an input from a `__cuda_array_interface__`, in place of its host array."""

    def run_on_host(self, stage: Stage, program: HostProgram) -> None: ...

    def outputs(self) -> dict[str, Array]:
        """Return the model's outputs, in order. They are valid until the slot is used again."""

    def peek(self, name: str) -> Array:
        """Return any stage's output in a finished batch, as the stage graphs type and order it."""


class Fence(Protocol):
    """A stage's work on one batch, which may still be running on a device."""

    def has_passed(self) -> bool: ...

    def wait(self) -> None:
        """Sleep until it has, however long that takes."""

    def times(self) -> tuple[float, float]:
        """Return when it began and ended. The driver must be a timed one."""


class Stream:
    """One stage on one device, with its own execution context. It takes a batch at a time."""

    def __init__(self, stage: int, device: str, number: int) -> None:
        self.stage, self.device, self.number = stage, device, number
        self.name = f"stage {stage} on {device}"
        self._lock = threading.Lock()
        self._marked_issue = with_nvtx_range(self.name, self._issue)

    def launch(self, slot: Slot, after: Fence | None = None) -> Fence:
        """Run the stage once `after` has passed. On a device, that only queues it."""
        try:
            with self._lock:
                return self._marked_issue(slot, after)
        except KeyboardInterrupt:
            raise
        except BaseException as cause:
            hints = cause.hints if isinstance(cause, JedicError) else ()
            raise JedicError(f"{self.name} failed: {first_line(cause)}", *hints) from cause

    def _issue(self, slot: Any, after: Any) -> Fence:
        raise NotImplementedError


class HostStream(Stream):
    """Computes its stage on the thread that launches it."""

    def __init__(self, index: int, device: str, number: int, stage: Stage, program: HostProgram):
        super().__init__(index, device, number)
        self._work = stage, program

    def launch(self, slot: Slot, after: Fence | None = None) -> Fence:
        if after is not None:
            after.wait()  # outside the lock, so that a batch that is ready may go first
        return super().launch(slot)

    def _issue(self, slot: Slot, after: None) -> Fence:
        start = perf_counter()
        slot.run_on_host(*self._work)
        return _Done(start, perf_counter())


class _Done(NamedTuple):
    start: float
    end: float

    def has_passed(self) -> bool:
        return True

    def wait(self) -> None:
        """The host has done the work itself."""

    def times(self) -> tuple[float, float]:
        return self


class Driver(Protocol):
    """A bundle's stages, loaded on a machine."""

    @property
    def streams(self) -> Sequence[Sequence[Stream]]:
        """Each stage's streams. Those of a duplicated stage alternate between its devices."""

    def region_kernel(self) -> RegionKernel | None:
        """Return what fills the slots' `regions`. Raise Unavailable if that should, and cannot."""

    def new_slot(self, timeout: float) -> Slot:
        """Allocate a slot. Getting the stages ready for it may take a run of each."""

    def close(self) -> None:
        """Let started work end, however long that takes, then free everything."""


def await_stage(fence: Fence, stage: int, timeout: float) -> None:
    """Wait where no front end watches for a stall. CUDA's own waits have no timeout."""
    deadline = perf_counter() + timeout
    while not fence.has_passed():
        if perf_counter() > deadline:
            raise Stalled(stage, timeout)
        sleep(0.0005)
