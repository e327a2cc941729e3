"""Keep a stream of batches moving through the scheduler, and hand the results back in order.

    source -> feeder -> [fill workers] -> stages -> drain workers -> consumer

Workers, never the consumer, give slots back. So a consumer that walks away holds none, and the
pipeline stays usable.
"""

from __future__ import annotations

import threading
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Any, Callable, Dict, Generic, Iterable, Iterator, TypeVar

from jedic.errors import JedicError
from jedic.runtime.driver import Slot
from jedic.runtime.scheduler import Scheduler, Ticket
from jedic.runtime.sessions import Array

Batch = TypeVar("Batch")
Result = TypeVar("Result")


class _Job:
    def __init__(self, value: Any = None) -> None:
        self.value = value  # the batch, then what `fill` made of it, then the result
        self.error: BaseException | None = None
        self.pending = threading.Lock()
        self.pending.acquire()


class Flow(Generic[Batch, Result]):
    """One pass over a source.

    `fill(batch, slot)` writes the inputs, and `drain(what fill returned, outputs)` makes the
    result. With no fill workers, a batch is copied before the source is asked for the next, so a
    source may reuse its arrays.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        fill: Callable[[Batch, Slot], Any],
        drain: Callable[[Any, Dict[str, Array]], Result],
        fill_workers: int,
        drain_workers: int,
    ) -> None:
        self._scheduler, self._fill, self._drain = scheduler, fill, drain
        self._room = threading.Semaphore(scheduler.buffers + 1)  # bounds the unread results
        self._in_order: SimpleQueue[_Job | None] = SimpleQueue()
        self._fillers = _Workers("pre", fill_workers, self._fill_and_submit)
        self._drainers = _Workers("post", drain_workers, self._finish_and_drain)
        self._handing_over = threading.Lock()
        self._cancelled = False

    def results(self, source: Iterable[Batch]) -> Iterator[Result]:
        batches = iter(source)
        self._fillers.start()
        self._drainers.start()
        # Never joined: it may be waiting on a camera. Once cancelled, it touches nothing.
        threading.Thread(target=self._feed, args=[batches], name="jedic feed", daemon=True).start()
        try:
            for job in iter(self._in_order.get, None):
                job.pending.acquire()
                if job.error is not None:
                    raise job.error
                self._room.release()
                yield job.value
        finally:
            self.cancel()

    def cancel(self) -> None:
        """Take no more batches, and wait until those in flight have given their slots back."""
        with self._handing_over:
            if self._cancelled:
                return
            self._cancelled = True
        self._room.release()
        self._fillers.stop()
        self._drainers.stop()
        self._report(JedicError("the pipeline was closed before its input ended."))

    def _feed(self, batches: Iterator[Batch]) -> None:
        try:
            for batch in batches:
                job, ticket = _Job(batch), self._scheduler.acquire()
                with self._handing_over:
                    if self._cancelled:
                        self._scheduler.release(ticket)
                        return
                    self._in_order.put(job)
                    self._fillers.give(job, ticket)
                self._room.acquire()
                if self._cancelled:
                    return
            self._in_order.put(None)
        except BaseException as error:
            self._report(error)

    def _fill_and_submit(self, job: _Job, ticket: Ticket) -> None:
        with self._ending_on_error(job, ticket):
            if self._cancelled:
                raise JedicError("the pipeline was closed with frames in flight.")
            job.value = self._fill(job.value, ticket.slot)
            self._scheduler.submit(ticket)
            self._drainers.give(job, ticket)

    def _finish_and_drain(self, job: _Job, ticket: Ticket) -> None:
        with self._ending_on_error(job, ticket):
            job.value = self._drain(job.value, self._scheduler.finish(ticket))
            self._end(job, ticket)

    @contextmanager
    def _ending_on_error(self, job: _Job, ticket: Ticket) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            job.error = error
            self._end(job, ticket)

    def _end(self, job: _Job, ticket: Ticket) -> None:
        self._scheduler.release(ticket)
        job.pending.release()

    def _report(self, error: BaseException) -> None:
        """Have the consumer raise `error` after the results that are ahead of it."""
        job = _Job()
        job.error = error
        job.pending.release()
        self._in_order.put(job)


class _Workers:
    """Threads that share a queue. With none, the giver does the work."""

    def __init__(self, name: str, count: int, work: Callable[[_Job, Ticket], None]) -> None:
        self._work = work
        self._queue: SimpleQueue[tuple[_Job, Ticket] | None] = SimpleQueue()
        self._threads = [
            threading.Thread(target=self._run, name=f"jedic {name}", daemon=True)
            for _ in range(count)
        ]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def give(self, job: _Job, ticket: Ticket) -> None:
        if self._threads:
            self._queue.put((job, ticket))
        else:
            self._work(job, ticket)

    def stop(self) -> None:
        for _ in self._threads:
            self._queue.put(None)
        for thread in self._threads:
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join()

    def _run(self) -> None:
        for job, ticket in iter(self._queue.get, None):
            self._work(job, ticket)
