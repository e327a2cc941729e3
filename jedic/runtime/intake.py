"""A caller's side of the front end: its queue of items, and their results in order."""

from __future__ import annotations

import math
from collections import deque
from concurrent import futures
from concurrent.futures import Future
from contextlib import closing
from functools import partial
from queue import SimpleQueue
from typing import Any, Callable, Generator, Iterable, Iterator, Sequence

from jedic import limits
from jedic.board.cpu import available_cores
from jedic.bundle.manifest import Manifest
from jedic.errors import InputError, JedicError
from jedic.runtime.driver import Slot
from jedic.runtime.front_end import Batch, FrontEnd, Queue
from jedic.runtime.futures import Request, failed
from jedic.runtime.workers import Worker, on_worker

MOST_PRE_WORKERS = 8  # by default

_BURST_SECONDS = 0.005
_ABANDONING_SECONDS = 10.0  # for a stream's batches in flight, which then end in the background


class Intake:
    """Takes items that share batches of `size`, each made by `new_batch(slot, items)`.

    A batch leaves when it is full, or `max_wait` seconds after its first item came. `workers` are
    how many batches may be filled at once, and how many read.
    """

    def __init__(
        self,
        front_end: FrontEnd,
        new_batch: Callable[[Slot, Sequence[Any]], Batch],
        size: int = 1,
        max_wait: float | None = None,
        workers: tuple[int, int] | None = None,
    ) -> None:
        self._front_end, buffers = front_end, front_end.buffers
        self._max_wait = math.inf if max_wait is None else max_wait
        self.ahead = (buffers + 1) * size  # enough items to keep every slot busy
        self._queue = Queue(new_batch, size, buffers, workers or (buffers, buffers))

    def submit(self, item: Any) -> Future[Any]:
        """Queue an item. That waits only while the queue is full."""
        self._front_end.put(self._queue, request := Request(item, self._max_wait))
        return request

    def submit_first(self, items: Iterable[Any]) -> list[Future[Any]]:
        """Put items ahead of all others. It is for a batch whose item has given rise to them."""
        requests = [Request(item, 0) for item in items]
        self._front_end.put_first(self._queue, requests)
        return [*requests]

    def call(self, item: Any) -> Any:
        """Return an item's result."""
        front_end = self._front_end
        future, timeout = self.submit(item), front_end.timeout
        try:
            if front_end.is_own_thread() and not futures.wait([future], timeout).done:
                raise JedicError(
                    f"none of the {front_end.buffers} buffers came free within {timeout:g} s.",
                    "pre, post and a future's callback each hold a buffer, so they must not wait "
                    "for their own pipeline.",
                )
            return future.result()
        except BaseException:
            future.cancel()
            raise

    def wait(self, is_ready: Callable[[], bool]) -> None:
        """Before waiting for one result: if they come quickly, sleep until a run of them ends."""
        if self._queue.quickness and not is_ready():
            self._queue.lull.clear()
            if not is_ready():
                self._queue.lull.wait(_BURST_SECONDS)

    def flush(self) -> None:
        """Let what is waiting leave, without more items."""
        self._front_end.hasten(self._queue)

    def stream(self, items: Iterable[Any]) -> Generator[Future[Any], None, None]:
        """Yield each item's finished future, in order. An error of the source's is the last.

        A thread reads the source, which may block, at most a batch for each slot ahead.
        """
        front_end = self._front_end
        front_end.check_running()
        feed = _Feed(self, iter(items), self.ahead)
        front_end.on_closing.add(feed.end)
        try:
            for future in iter(feed.in_order.get, None):
                self.wait(future.done)
                future.exception()
                feed.room.put(None)
                yield future
                front_end.refuse_forks()
                self.wait(feed.has_more)
        finally:
            front_end.on_closing.discard(feed.end)
            if not front_end.is_forked():
                feed.abandon()

    def results(self, items: Iterable[Any]) -> Iterator[Any]:
        """Like `stream`, but yield the results, and raise the first error."""
        with closing(self.stream(items)) as finished:
            yield from (future.result() for future in finished)


class _Feed:
    def __init__(self, intake: Intake, items: Iterable[Any], ahead: int) -> None:
        self.in_order: SimpleQueue[Future[Any] | None] = SimpleQueue()
        self.room: SimpleQueue[None] = SimpleQueue()  # a token for each result left unread
        for _ in range(ahead - 1):
            self.room.put(None)
        self._intake, self._has_ended = intake, False
        self._pending: deque[Future[Any]] = deque(maxlen=ahead + 1)
        # Never joined: it may be waiting on a camera. Once it has ended, it submits nothing.
        Worker("feed", partial(self._read, items)).start()

    def has_more(self) -> bool:
        return not self.in_order.empty()

    def end(self, error: BaseException | None = None) -> None:
        """Have the consumer raise `error` after the results that are ahead of it."""
        self._has_ended = True
        if error is not None:
            self.in_order.put(failed(error))
        self.in_order.put(None)
        self.room.put(None)
        self._intake.flush()

    def abandon(self) -> None:
        self._has_ended = True
        running = [future for future in self._pending.copy() if not future.cancel()]
        self.end()
        if not on_worker():
            futures.wait(running, _ABANDONING_SECONDS)

    def _read(self, items: Iterable[Any]) -> None:
        try:
            for item in items:
                if self._has_ended:
                    return
                self._pending.append(future := self._intake.submit(item))
                self.in_order.put(future)
                self.room.get()
                if self._has_ended:
                    return
        except BaseException as error:
            self.end(error)
        else:
            self.end()


def check_max_wait(seconds: float | None) -> None:
    if seconds is not None and not seconds >= 0:
        raise InputError(f"max_wait cannot be {seconds!r}.", "Give seconds, from 0.")


def check_workers(pre: int, post: int) -> tuple[int, int]:
    check = partial(limits.whole_number, lowest=1, highest=limits.WORKERS)
    return check("pre_workers", pre), check("post_workers", post)


def worker_counts(
    manifest: Manifest | None, pre: int | None = None, post: int | None = None
) -> tuple[int, int]:
    """Return the pre- and post-processing workers: as asked, as tuned, or by the cores."""
    tuned = (manifest.pre_workers, manifest.post_workers) if manifest else (None, None)
    return _worker_count(pre, tuned[0], MOST_PRE_WORKERS), _worker_count(post, tuned[1], 4)


def _worker_count(asked: int | None, tuned: int | None, most: int) -> int:
    return asked if asked is not None else tuned or min(available_cores(), most)
