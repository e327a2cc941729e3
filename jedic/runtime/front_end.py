"""The one way into a pipeline: items are submitted, gathered into batches, and given futures.

Each slot has a worker, which takes a batch all the way: it fills the slot, launches the stages,
sleeps until the last has ended, and reads the results. Nothing is handed over in between.

Threads that take turns at the GIL can cost more than their work. So the worker that rested last is
woken first, and while a queue's batches are quick, one worker does them all.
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
# Seconds. Below these, little of a batch's time is free of the GIL, so threads cannot overlap.
_QUICK_STEP, _QUICK_ITEM = 200e-6, 1e-3
_MOMENT = 0.05  # seconds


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
        self.flights = 0
        self.quickness = 0  # after a quick batch, it counts down with each slow one
        self.lull = threading.Event()  # set when a quick queue has run out of full batches

    def due(self) -> float:
        """Return when another worker should take its next batch."""
        if self.quickness and self.flights:
            return math.inf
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
        self.taken, self.launched, self.landed = perf_counter(), math.inf, math.inf
        self.first_stage = 0
        self.fences: list[Fence] = []

    def was_quick(self) -> bool:
        count = len(self.requests)
        filling, whole = (self.launched - self.taken) / count, (perf_counter() - self.taken) / count
        return max(filling, self.landed - self.launched) < _QUICK_STEP and whole < _QUICK_ITEM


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
        self._room = threading.Condition(self._lock)
        self._resting: list[threading.Lock] = []  # each holds a worker until it is released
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
            if (count == 1 or count % queue.size == 0) and queue.due() < math.inf:
                self._wake()

    def put_first(self, queue: Queue, requests: Sequence[Request]) -> None:
        with self._lock:
            if self._failure is not None:
                raise self._refusal()
            if requests:
                queue.requests.extendleft(reversed(requests))
                self._waiting[queue] = None
                self._wake()

    def hasten(self, queue: Queue) -> None:
        with self._lock:
            for request in queue.requests.copy():
                request.deadline = request.arrival
            self._wake()

    def close(self) -> None:
        """Let all that was submitted end, and wait until everything is freed, or nothing moves."""
        self._is_closing = True
        moved, progress = perf_counter(), None
        while not self._shutdown.request(_MOMENT):
            state = self._taken, len(self._flights), self._is_stalled
            if state != progress:
                moved, progress = perf_counter(), state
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
        (rest := threading.Lock()).acquire()
        while self._work_or_rest(slot, rest):
            pass

    def _work_or_rest(self, slot: Slot, rest: threading.Lock) -> bool:
        """Run the batch that has been due the longest. Return False once all has been done."""
        with self._lock:
            if rest in self._resting:  # its rest timed out
                self._resting.remove(rest)
            queue = min(self._waiting, key=Queue.due, default=None)
            if queue is None and self._is_closing:
                return False
            left = math.inf if queue is None else queue.due() - perf_counter()
            if queue is None or (left > 0 and not self._is_closing):
                flight = None
                rest.acquire(blocking=False)  # a wake-up may have come just as that happened
                self._resting.append(rest)
            elif (flight := self._take(queue)) is None:
                return True
        if flight is None:
            rest.acquire(timeout=left if left < threading.TIMEOUT_MAX else -1)
            return True
        outcomes, was_quick, queue = self._fly(flight, slot), flight.was_quick(), flight.queue
        for request, outcome in zip(flight.requests, outcomes):
            settle(request, outcome)
        with self._lock:
            del self._flights[flight.number]
            queue.flights -= 1
            queue.quickness = self.buffers if was_quick else max(queue.quickness - 1, 0)
            if queue.quickness and len(queue.requests) < queue.size:
                queue.lull.set()
        return True

    def _wake(self) -> None:
        if self._resting:
            self._resting.pop().release()

    def _take(self, queue: Queue) -> _Flight | None:
        if not (requests := self._pop_batch(queue)):
            return None
        flight = self._flights[self._taken] = _Flight(self._taken, queue, requests)
        self._taken += 1
        queue.flights += 1
        if any(other.due() < math.inf for other in self._waiting):
            self._wake()
        return flight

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
            failure = attempt(self._run_stages, flight, slot)
            batch = batch if failure is None else failure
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
            flight.landed = perf_counter()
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
        for flight in flights:
            if flight.queue.quickness and perf_counter() - flight.taken > _MOMENT:
                with self._lock:  # so that no other batch waits behind it
                    flight.queue.quickness = 0
                    self._wake()
        in_stages = (flight for flight in flights if flight.landed == math.inf)
        oldest = min(in_stages, key=lambda flight: flight.launched, default=None)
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
            while self._resting:
                self._wake()
            self._room.notify_all()
        for end in self.on_closing.copy():
            end(JedicError("the pipeline was closed before its input ended."))
        for worker in self._workers:
            while worker.is_alive():
                worker.join(_MOMENT)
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
