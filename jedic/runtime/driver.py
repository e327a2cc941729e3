"""The few verbs that the scheduler needs from a machine. They mean what they mean in CUDA."""

from __future__ import annotations

from typing import Protocol, Sequence

from jedic.runtime.sessions import Array


class Slot(Protocol):
    """Every buffer that one batch needs on its way through the stages."""

    @property
    def inputs(self) -> dict[str, Array]:
        """Host arrays for the model's inputs, to be filled before the first launch."""

    def outputs(self) -> dict[str, Array]:
        """Host arrays of the model's outputs, in order, valid until the slot is used again."""


class Event(Protocol):
    def synchronize(self, timeout: float) -> bool:
        """Block until the recorded work is done, or return False after `timeout` seconds.

        Raises the error of that work, or of work that it waited for.
        """


class Stream(Protocol):
    """An in-order queue with its own execution context for one stage on one device.

    No call waits for the queued work.
    """

    def wait(self, event: Event) -> None:
        """Hold later work until the event's latest record, as of this call, has passed."""

    def launch(self, slot: Slot) -> None:
        """Queue the stage on a slot's buffers."""

    def record(self, event: Event) -> None:
        """Make the event stand for all work queued so far."""


class Driver(Protocol):
    """A bundle's stages, loaded on a machine."""

    @property
    def streams(self) -> Sequence[Sequence[Stream]]:
        """Each stage's streams. Those of a duplicated stage alternate between its devices."""

    def new_slot(self) -> Slot: ...

    def new_event(self, stage: int) -> Event:
        """Return an event for that stage's streams to record."""

    def close(self) -> None:
        """Let queued work end, then free everything."""
