"""Take batches through a bundle one stage at a time, with no front end, to look between them."""

from __future__ import annotations

from contextlib import contextmanager
from itertools import count
from typing import Callable, Iterator, Mapping

from jedic.arrays import Array
from jedic.bundle.manifest import Manifest
from jedic.errors import JedicError
from jedic.runtime.driver import Driver, Fence, Slot, Stalled, Stream, await_stage
from jedic.runtime.loading import Loaded
from jedic.runtime.workers import Shutdown

TIMEOUT = 300.0
_CLOSING_SECONDS = 10.0


@contextmanager
def closing(loaded: Loaded) -> Iterator[Driver]:
    """Free everything afterwards, but do not wait for ever on a device that has stalled."""
    shutdown = Shutdown(loaded.close)
    try:
        yield loaded.driver
    finally:
        shutdown.request(_CLOSING_SECONDS)


def run_stage(stream: Stream, slot: Slot, timeout: float) -> Fence:
    """One stage runs at a time, so even a fault that CUDA reports late has an owner."""
    fence = stream.launch(slot)
    try:
        await_stage(fence, stream.stage, timeout)
    except Stalled:
        raise
    except JedicError as error:
        hint = "Check it with: jedic doctor"
        raise JedicError(f"{stream.name} failed: {error.message}", hint) from None
    return fence


def stepper(
    manifest: Manifest, driver: Driver
) -> Callable[[Mapping[str, Array]], dict[str, Array]]:
    """Return a function from a batch at the network's own size to the outputs of every stage.

    Batches take turns on the streams, and so on the devices of a duplicated stage.
    """
    slot, turns = driver.new_slot(TIMEOUT), count()
    first = manifest.first_reader(manifest.image_input) if manifest.resized else 0

    def step(inputs: Mapping[str, Array]) -> dict[str, Array]:
        for name, buffer in slot.inputs(resized=True).items():
            buffer[...] = inputs[name]
        turn = next(turns)
        for streams in driver.streams[first:]:
            run_stage(streams[turn % len(streams)], slot, TIMEOUT)
        outputs = (tensor for stage in manifest.stages[first:] for tensor in stage.outputs)
        return {tensor.name: slot.peek(tensor.name).copy() for tensor in outputs}

    return step
