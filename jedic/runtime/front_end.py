"""The one way into a pipeline: items are submitted, gathered into batches, and given futures.

Each slot has a worker, which takes a batch all the way: it fills the slot, launches the stages,
sleeps until the last has ended, and reads the results. Nothing is handed over in between.
"""

from __future__ import annotations

import math
import os
import threading
from collections import deque
from functools import partial
from time import perf_counter
from typing import Any, Callable, Protocol, Sequence

from jedic.errors import JedicError
from jedic.runtime.driver import Driver, Fence, Slot, Stalled
from jedic.runtime.futures import Failed, Request, attempt, settle
from jedic.runtime.timeline import Span, Timeline, with_nvtx_range
from jedic.runtime.workers import Shutdown, Worker

STALLED_TIMEOUT = 1.0  # seconds; what the device still holds is freed once it lets go

_QUEUED = 64  # items that may wait, or two batches for each slot if that is more
_CLOSING_STEP = 0.05


class Batch(Protocol):
    """What a caller does with a slot. An exception in `add` or `result` spoils one item only."""

    def add(self, item: Any) -> None:
        """Fill the next row."""

    def seal(self) -> int:
        """Finish the inputs, and return the first stage to run."""

    def result(self, row: int) -> Any: ...


class Queue:
    """Items that share batches, each made by `new_batch(slot, items)`."""

    def __init__(
        self,
        new_batch: Callable[[Slot, Sequence[Any]], Batch],
        size: int,
        buffers: int,
        workers: Sequence[int],
    ) -> None:
        self.new_batch, self.size = new_batch, size
        self.limit = max(_QUEUED, 2 * buffers * size)
        self.requests: deque[Request] = deque()
        self.turns = [_Turns(count, buffers) for count in workers]

    def due(self) -> float:
        first = self.requests[0]
        return first.arrival if len(self.requests) >= self.size else first.deadline


class _Turns:
    """Lets a batch begin a step once the batch that is `count` places ahead has finished it."""

    def __init__(self, count: int, buffers: int) -> None:
        self._ahead: deque[threading.Lock] | None = deque(maxlen=count) if count < buffers else None

    def take(self) -> _Turn:
        if self._ahead is None:
            return _Turn(None, None)
        before = self._ahead[0] if len(self._ahead) == self._ahead.maxlen else None
        self._ahead.append(own := threading.Lock())
        own.acquire()
        return _Turn(before, own)


class _Turn:
    def __init__(self, before: threading.Lock | None, own: threading.Lock | None) -> None:
        self._before, self._own = before, own

    def __enter__(self) -> None:
        if self._before is not None:
            self._before.acquire()

    def __exit__(self, *exception: object) -> None:
        if self._own is not None:
            self._own.release()


class _Flight:
    """A batch from the moment that a worker takes it."""

    def __init__(self, number: int, queue: Queue, requests: list[Request]) -> None:
        self.number, self.queue, self.requests = number, queue, requests
        self.filling, self.reading = (turns.take() for turns in queue.turns)
        self.launched = math.inf  # when, while the stages have it
        self.first_stage = 0
        self.fences: list[Fence] = []


class FrontEnd:
    """Takes over a driver, which `unload` frees. Every method may be called from any thread."""

    def __init__(
        self,
        driver: Driver,
        unload: Callable[[], None],
        buffers: int,
        timeout: float,
        timeline: Timeline | None = None,
    ) -> None:
        self.driver, self.buffers, self.timeout, self._timeline = driver, buffers, timeout, timeline
        self.on_closing: set[Callable[[JedicError], None]] = set()
        self._lock = threading.RLock()  # the collector may end a stream while it is held
        self._work, self._room = threading.Condition(self._lock), threading.Condition(self._lock)
        self._waiting: dict[Queue, None] = {}  # those that have items
        self._flights: dict[int, _Flight] = {}
        self._taken = 0  # batches
        self._process = os.getpid()
        self._is_closing = self._is_stalled = False
        self._failure: BaseException | None = None
        self._fill, self._read = with_nvtx_range("pre", _fill), with_nvtx_range("post", _read)
        self._workers: list[Worker] = []
        self._shutdown = Shutdown(partial(self._wind_down, unload), self._watch)
        try:
            for slot in [driver.new_slot(timeout) for _ in range(buffers)]:
                (worker := Worker("worker", partial(self._serve, slot))).start()
                self._workers.append(worker)
        except BaseException as error:
            self._is_stalled = isinstance(error, Stalled)
            self.close()
            raise

    def put(self, queue: Queue, request: Request) -> None:
        self.refuse_forks()
        with self._lock:
            # A worker that waited for room would be waiting for itself.
            while len(queue.requests) >= queue.limit and not self.is_own_thread():
                self._refuse_if_ended()
                self._room.wait()
            self._refuse_if_ended()
            queue.requests.append(request)
            self._waiting[queue], count = None, len(queue.requests)
            if count % queue.size == 0 or (count == 1 and request.deadline < math.inf):
                self._work.notify()

    def put_first(self, queue: Queue, requests: Sequence[Request]) -> None:
        with self._lock:
            if self._failure is not None:
                raise self._refusal()
            if requests:
                queue.requests.extendleft(reversed(requests))
                self._waiting[queue] = None
                self._work.notify()

    def hasten(self, queue: Queue) -> None:
        with self._lock:
            for request in queue.requests.copy():
                request.deadline = request.arrival
            self._work.notify()

    def close(self) -> None:
        """Let all that was submitted end, and wait until everything is freed, or nothing moves."""
        self._is_closing = True
        moved, progress = perf_counter(), None
        while not self._shutdown.request(_CLOSING_STEP):
            if progress != (progress := (self._taken, len(self._flights), self._is_stalled)):
                moved = perf_counter()
            if perf_counter() - moved > (STALLED_TIMEOUT if self._is_stalled else self.timeout):
                return

    def is_own_thread(self) -> bool:
        return threading.current_thread() in self._workers

    def is_forked(self) -> bool:
        return os.getpid() != self._process

    def refuse_forks(self) -> None:
        """A child has none of the threads, so it would wait for ever."""
        if self.is_forked():
            raise JedicError(
                "this pipeline was opened before the process forked, and works only in the parent.",
                "Open one in each process, and start them with multiprocessing's spawn method.",
            )

    def check_running(self) -> None:
        self.refuse_forks()
        self._refuse_if_ended()

    def _refuse_if_ended(self) -> None:
        if self._is_closing or self._failure is not None:
            raise self._refusal()

    def _refusal(self) -> JedicError:
        if self._failure is None:
            return JedicError("the pipeline is closed.", "Open a new one.")
        if isinstance(self._failure, JedicError):
            return JedicError(self._failure.message, *self._failure.hints)
        return JedicError(f"the pipeline was stopped by {self._failure!r}.", "Open a new one.")

    def _serve(self, slot: Slot) -> None:
        while (flight := self._take()) is not None:
            for request, outcome in zip(flight.requests, self._fly(flight, slot)):
                settle(request, outcome)
            del self._flights[flight.number]
            flight = request = outcome = None  # type: ignore[assignment]  # an idle one keeps nothing

    def _take(self) -> _Flight | None:
        """Return the batch that has been due the longest, or None once all has been done."""
        with self._lock:
            while self._waiting or not self._is_closing:
                queue = min(self._waiting, key=Queue.due, default=None)
                left = math.inf if queue is None else queue.due() - perf_counter()
                if queue is None or (left > 0 and not self._is_closing):
                    self._work.wait(left if left < threading.TIMEOUT_MAX else None)
                elif requests := self._pop_batch(queue):
                    flight = self._flights[self._taken] = _Flight(self._taken, queue, requests)
                    self._taken += 1
                    if self._waiting:
                        self._work.notify()
                    return flight
        return None

    def _pop_batch(self, queue: Queue) -> list[Request]:
        requests: list[Request] = []
        if len(queue.requests) >= queue.limit:
            self._room.notify_all()
        while queue.requests and len(requests) < queue.size:
            if (request := queue.requests.popleft()).set_running_or_notify_cancel():
                requests.append(request)
        if not queue.requests:
            del self._waiting[queue]
        return requests

    def _fly(self, flight: _Flight, slot: Slot) -> list[Any]:
        """Return each request's outcome. Both turns are taken, whatever fails."""
        outcomes: list[Any] = [None] * len(flight.requests)
        with flight.filling:
            batch = attempt(self._timed, flight, "pre", self._fill, flight, slot, outcomes)
        places = [place for place, outcome in enumerate(outcomes) if outcome is None]
        if places and not isinstance(batch, Failed):
            batch = attempt(self._run_stages, flight, slot) or batch
        with flight.reading:
            results = batch
            if places and not isinstance(batch, Failed):
                results = attempt(self._timed, flight, "post", self._read, batch, len(places))
        for row, place in enumerate(places):
            outcomes[place] = results if isinstance(results, Failed) else results[row]
        return outcomes

    def _timed(self, flight: _Flight, step: str, work: Callable[..., Any], *arguments: Any) -> Any:
        if self._timeline is None:
            return work(*arguments)
        start, result = perf_counter(), work(*arguments)
        lane = threading.get_ident()
        self._timeline(Span(flight.number, step, "cpu", lane, start, perf_counter()))
        return result

    def _run_stages(self, flight: _Flight, slot: Slot) -> None:
        if self._failure is not None:
            raise self._refusal()
        stages, fence = self.driver.streams[flight.first_stage :], None
        streams = [own[flight.number % len(own)] for own in stages]
        flight.launched = perf_counter()
        try:
            for stream in streams:
                flight.fences.append(fence := stream.launch(slot, fence))
            flight.fences[-1].wait()
        except BaseException as error:
            self._fail(error)  # the slot may still be in use, so it must never be filled again
            raise
        finally:
            flight.launched = math.inf
        for stream, fence in zip(streams, flight.fences) if self._timeline else ():
            where = f"stage {stream.stage}", stream.device, stream.number
            self._timeline(Span(flight.number, *where, *fence.times()))  # type: ignore[misc]

    def _fail(self, reason: BaseException) -> None:
        """Refuse all further work, giving the first reason."""
        with self._lock:
            self._failure = self._failure or reason
            waiting = [request for queue in self._waiting for request in queue.requests]
            while self._waiting:
                self._waiting.popitem()[0].requests.clear()
            self._room.notify_all()
        for request in waiting:
            if request.set_running_or_notify_cancel():
                settle(request, Failed(self._refusal()))

    def _watch(self) -> None:
        """No wait of a worker's can time out, so its batch is failed from outside."""
        flights = [*self._flights.copy().values()]
        oldest = min(flights, key=lambda flight: flight.launched, default=None)
        if oldest is None or self._is_stalled or perf_counter() - oldest.launched < self.timeout:
            return
        passed = sum(attempt(fence.has_passed) is True for fence in oldest.fences)
        self._fail(Stalled(oldest.first_stage + passed, self.timeout))
        self._is_stalled = True
        for flight in self._flights.copy().values():
            for request in flight.requests:
                settle(request, Failed(self._refusal()))

    def _wind_down(self, unload: Callable[[], None]) -> None:
        with self._lock:
            self._work.notify_all()
            self._room.notify_all()
        for end in self.on_closing.copy():
            end(JedicError("the pipeline was closed before its input ended."))
        for worker in self._workers:
            while worker.is_alive():
                worker.join(_CLOSING_STEP)
                self._watch()
        unload()


def _fill(flight: _Flight, slot: Slot, outcomes: list[Any]) -> Batch:
    """An item that fails gets its outcome, and leaves its row to the next."""
    items = [request.item for request in flight.requests]
    batch = flight.queue.new_batch(slot, items)
    for place, request in enumerate(flight.requests):
        request.item = None  # its future may be kept for long
        outcomes[place] = attempt(batch.add, items[place])
    if None in outcomes:
        flight.first_stage = batch.seal()
    return batch


def _read(batch: Batch, count: int) -> list[Any]:
    return [attempt(batch.result, row) for row in range(count)]
