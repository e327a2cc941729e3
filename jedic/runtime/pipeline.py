"""Run a bundle."""

from __future__ import annotations

import os
import weakref
from itertools import islice
from typing import Any, Callable, Iterable, Iterator, Sequence, TypeVar

from jedic import limits
from jedic.files import StrPath
from jedic.mapping import whole_number
from jedic.runtime.batches import Frame, Row, rows, write_frame
from jedic.runtime.bundle import Bundle
from jedic.runtime.driver import Driver, Slot
from jedic.runtime.flow import Flow
from jedic.runtime.loading import open_driver
from jedic.runtime.scheduler import Scheduler
from jedic.runtime.sessions import Array

Item = TypeVar("Item")
Context = TypeVar("Context")
Result = TypeVar("Result")


class Pipeline:
    """A bundle's stages, loaded on their devices. Several threads may use one at once.

    `buffers` is how many batches can be in flight. A batch that takes longer than `timeout`
    seconds stops the pipeline with an error. `plugins` are libraries of custom operators.
    """

    def __init__(
        self,
        bundle: StrPath,
        *,
        buffers: int | None = None,
        timeout: float = 300.0,
        plugins: Sequence[StrPath] = (),
    ) -> None:
        self.bundle = Bundle(bundle)
        self.bundle.check()
        self._manifest = manifest = self.bundle.manifest
        if buffers is None:
            # One for each stream to work on, one being filled and one being read.
            streams = sum(len(stage.stream_devices()) for stage in manifest.stages)
            buffers = manifest.buffers or min(streams + 2, limits.BUFFERS)
        buffers = whole_number("buffers", buffers, 1, limits.BUFFERS)

        driver, self.is_reference = open_driver(self.bundle, [os.fspath(p) for p in plugins])
        try:
            self._scheduler = Scheduler(driver, buffers, timeout)
        except BaseException:
            driver.close()
            raise
        self._flows: weakref.WeakSet[Flow[Any, Any]] = weakref.WeakSet()
        self._shut_down = weakref.finalize(self, _shut_down, self._flows, self._scheduler, driver)

    def __enter__(self) -> Pipeline:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Let the frames in flight end, and free everything."""
        self._shut_down()

    def run(self, inputs: Frame) -> dict[str, Array]:
        """Run one batch, or part of one. The caller owns the arrays that come back."""
        ticket = self._scheduler.acquire()
        try:
            count = self._copy_in(inputs, ticket.slot)
            self._scheduler.submit(ticket)
            return self._copy_out(count, self._scheduler.finish(ticket))
        finally:
            self._scheduler.release(ticket)

    def map(self, frames: Iterable[Frame]) -> Iterator[dict[str, Array]]:
        """Yield what `run` would for each frame, in order, with all stages working at once.

        `frames` is read on another thread, at most a few ahead of the results.
        """
        flow = Flow(self._scheduler, self._copy_in, self._copy_out, 0, 1)
        self._flows.add(flow)
        yield from flow.results(frames)

    def process(
        self,
        items: Iterable[Item],
        pre: Callable[[Item, Row], Context],
        post: Callable[[Context, Row], Result],
        *,
        pre_workers: int = 2,
        post_workers: int = 2,
    ) -> Iterator[Result]:
        """Like `map`, with pre- and post-processing on worker threads, and items put in batches.

        `pre(item, inputs)` writes one frame straight into the ring. What it returns is passed to
        `post(context, outputs)`, which must copy any array that it keeps.
        """
        manifest = self._manifest

        def fill(batch: list[Item], slot: Slot) -> list[Context]:
            return [pre(x, rows(manifest, slot.inputs, i, i + 1)) for i, x in enumerate(batch)]

        def drain(contexts: list[Context], outputs: dict[str, Array]) -> list[Result]:
            return [post(x, rows(manifest, outputs, i, i + 1)) for i, x in enumerate(contexts)]

        flow = Flow(
            self._scheduler,
            fill,
            drain,
            whole_number("pre_workers", pre_workers, 1, limits.WORKERS),
            whole_number("post_workers", post_workers, 1, limits.WORKERS),
        )
        self._flows.add(flow)
        source = iter(items)
        try:
            for results in flow.results(iter(lambda: list(islice(source, manifest.batch)), [])):
                yield from results
        finally:
            flow.cancel()

    def _copy_in(self, frame: Frame, slot: Slot) -> int:
        return write_frame(frame, slot.inputs, self._manifest.batch)

    def _copy_out(self, count: int, outputs: dict[str, Array]) -> dict[str, Array]:
        return {name: view.copy() for name, view in rows(self._manifest, outputs, 0, count).items()}


def _shut_down(flows: Iterable[Flow[Any, Any]], scheduler: Scheduler, driver: Driver) -> None:
    for flow in list(flows):
        flow.cancel()
    scheduler.close()
    driver.close()
