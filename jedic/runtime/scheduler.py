"""Send batches through the stages. The one scheduler, whatever driver lies under it."""

from __future__ import annotations

import threading
from collections import deque
from itertools import cycle
from typing import NamedTuple, Sequence

from jedic.errors import JedicError
from jedic.runtime.driver import Driver, Event, Slot
from jedic.runtime.sessions import Array


class Ticket(NamedTuple):
    """The right to use one slot of the ring."""

    slot: Slot
    events: Sequence[Event]  # one for each stage


class Scheduler:
    """A batch goes: `acquire`, fill the inputs, `submit`, `finish`, read the outputs, `release`.

    A slot holds the batch's buffers at every boundary and returns to the ring only after the host
    has seen its last event. So the only waits on a device are those of a stage for the one before.
    Every method may be called from any thread.
    """

    def __init__(self, driver: Driver, buffers: int, timeout: float) -> None:
        self.buffers = buffers
        self._timeout = timeout
        self._turns = [cycle(streams) for streams in driver.streams]
        stages = range(len(self._turns))
        self._free = deque(
            Ticket(driver.new_slot(), [driver.new_event(stage) for stage in stages])
            for _ in range(buffers)
        )
        self._changed = threading.Condition(threading.Lock())
        # Streams and contexts are not thread-safe, and a wait must follow its record.
        self._submitting = threading.Lock()
        self._stopped: BaseException | None = None

    def acquire(self) -> Ticket:
        """Take a free slot, waiting for one: this is the back-pressure."""
        with self._changed:
            while not self._free and self._stopped is None:
                self._changed.wait()
            self._raise_if_stopped()
            return self._free.popleft()

    def submit(self, ticket: Ticket) -> None:
        with self._submitting:
            self._raise_if_stopped()
            try:
                previous = None
                for turn, event in zip(self._turns, ticket.events):
                    stream = next(turn)
                    if previous is not None:
                        stream.wait(previous)
                    stream.launch(ticket.slot)
                    stream.record(event)
                    previous = event
            except BaseException as error:
                self.stop(error)
                raise

    def finish(self, ticket: Ticket) -> dict[str, Array]:
        """Wait for a submitted batch. The arrays are the slot's own."""
        try:
            if not ticket.events[-1].synchronize(self._timeout):
                raise self._stalled(ticket)
            return ticket.slot.outputs()
        except BaseException as error:
            self.stop(error)  # the slot may still be in use, so it must never be handed out again
            raise

    def release(self, ticket: Ticket) -> None:
        with self._changed:
            self._free.append(ticket)
            self._changed.notify()

    def stop(self, reason: BaseException) -> None:
        """Refuse all further work, giving the first reason."""
        with self._changed:
            self._stopped = self._stopped or reason
            self._changed.notify_all()

    def close(self) -> None:
        """Stop, and wait for the slots that are out, so that the driver may free them."""
        self.stop(JedicError("the pipeline is closed.", "Open a new one."))
        with self._changed:
            self._changed.wait_for(lambda: len(self._free) == self.buffers, self._timeout)

    def _raise_if_stopped(self) -> None:
        if isinstance(self._stopped, JedicError):
            raise JedicError(self._stopped.message, *self._stopped.hints) from self._stopped
        if self._stopped is not None:
            raise JedicError(
                f"the pipeline was stopped by {self._stopped!r}.", "Open a new one."
            ) from self._stopped

    def _stalled(self, ticket: Ticket) -> JedicError:
        done = sum(event.synchronize(0) for event in ticket.events[:-1])
        return JedicError(
            f"stage {done} has stalled: it did not finish a frame within {self._timeout:g} s.",
            "If it is merely slow, raise the timeout; otherwise check the device: jedic doctor",
        )
