"""Run a bundle."""

from __future__ import annotations

import threading
import weakref
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any, Callable, Iterable, Iterator, Sequence, TypeVar

from jedic import limits
from jedic.arrays import Array
from jedic.bundle.manifest import Manifest
from jedic.bundle.reader import open_whole
from jedic.errors import InputError
from jedic.files import StrPath
from jedic.limits import whole_number
from jedic.mapping import default_buffers
from jedic.runtime.batches import Inputs, Row, pad_batch, rows, snapshot, write_frame
from jedic.runtime.driver import Slot
from jedic.runtime.front_end import FrontEnd
from jedic.runtime.intake import Intake, check_max_wait, check_workers
from jedic.runtime.loading import Loaded
from jedic.runtime.timeline import Timeline

Item = TypeVar("Item")
Context = TypeVar("Context")
Result = TypeVar("Result")

_Step = Callable[[Any, Row], Any]  # the caller's `pre` or `post`


class Pipeline:
    """A bundle's stages, loaded on their devices. Several threads may use one at once.

    `buffers` is how many batches can be in flight. A batch that takes longer than `timeout`
    seconds stops the pipeline with an error. `plugins` are libraries of custom operators, and
    `backend` names a back end in place of the bundle's. With `device_outputs`, results stay in
    GPU memory. `timeline` is called, from several threads, with a `Span` for each step of a batch.
    """

    def __init__(
        self,
        bundle: StrPath,
        *,
        buffers: int | None = None,
        timeout: float = 300.0,
        plugins: Sequence[StrPath] = (),
        backend: str | None = None,
        device_outputs: bool = False,
        timeline: Timeline | None = None,
    ) -> None:
        if buffers is not None:
            buffers = whole_number("buffers", buffers, 1, limits.BUFFERS)
        if not timeout > 0:
            raise InputError(
                f"timeout cannot be {timeout!r}.", "Give a positive number of seconds."
            )
        timeout = min(timeout, threading.TIMEOUT_MAX)

        with open_whole(bundle) as self.bundle:
            loaded = Loaded(
                self.bundle,
                plugins=plugins,
                backend=backend,
                timed=timeline is not None,
                device_outputs=device_outputs,
            )
        self._manifest = manifest = self.bundle.manifest
        usual = default_buffers(stage.assignment for stage in manifest.stages)
        buffers = buffers or manifest.buffers or usual
        self.is_reference = loaded.is_reference
        self.front_end = FrontEnd(loaded.driver, loaded.close, buffers, timeout, timeline)
        self._arrays = Intake(self.front_end, partial(_Arrays, manifest, None))
        self._close_when_dropped = weakref.finalize(self, self.front_end.close)

    def __enter__(self) -> Pipeline:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Let the frames in flight and those submitted end, and free everything."""
        self._close_when_dropped.detach()
        self.front_end.close()

    def run(self, inputs: Inputs) -> dict[str, Array]:
        """Run one batch, or part of one. The caller owns the arrays that come back."""
        outputs: dict[str, Array] = self._arrays.call(inputs)
        return outputs

    def submit(self, inputs: Inputs) -> Future[dict[str, Array]]:
        """Queue a `run`, waiting only if the queue is full. NumPy arrays are copied first.

        A partial batch does not wait for others.
        """
        return self._arrays.submit(snapshot(inputs))

    def map(self, frames: Iterable[Inputs]) -> Iterator[dict[str, Array]]:
        """Yield what `run` would for each frame, in order, with all stages working at once.

        `frames` is read on another thread, at most a few ahead of the results.
        """
        copied: SimpleQueue[bool] = SimpleQueue()

        def one_by_one() -> Iterator[Inputs]:  # so that the source may reuse its arrays
            for frame in frames:
                yield frame
                if not copied.get():
                    return

        intake = Intake(self.front_end, partial(_Arrays, self._manifest, copied))
        try:
            yield from intake.results(one_by_one())
        finally:
            copied.put(False)

    def process(
        self,
        items: Iterable[Item],
        pre: Callable[[Item, Row], Context],
        post: Callable[[Context, Row], Result],
        *,
        pre_workers: int = 2,
        post_workers: int = 2,
        max_wait: float | None = None,
    ) -> Iterator[Result]:
        """Like `map`, with pre- and post-processing on worker threads, and items put in batches.

        `pre(item, inputs)` writes one frame into the input buffers. What it returns goes to
        `post(context, outputs)`, which must copy any array that it keeps. A batch leaves when it is
        full, or with `max_wait`, that many seconds after its first item came.
        """
        check_max_wait(max_wait)
        workers = check_workers(pre_workers, post_workers)
        new_batch, size = partial(_Rows, self._manifest, pre, post), self._manifest.batch
        yield from Intake(self.front_end, new_batch, size, max_wait, workers).results(items)


class _Arrays:
    """A batch that the caller gives whole."""

    def __init__(
        self, manifest: Manifest, copied: SimpleQueue[bool] | None, slot: Slot, items: object
    ) -> None:
        self._manifest, self._copied, self._slot = manifest, copied, slot

    def add(self, item: Inputs) -> None:
        try:
            self._count = write_frame(item, self._slot, self._manifest)
        finally:
            if self._copied is not None:
                self._copied.put(True)

    def seal(self) -> int:
        return 0

    def result(self, row: int) -> dict[str, Array]:
        views = rows(self._manifest, self._slot.outputs(), 0, self._count)
        return {name: view.copy() for name, view in views.items()}


class _Rows:
    """A batch that the caller's `pre` fills, and its `post` reads, a row at a time."""

    def __init__(self, manifest: Manifest, pre: _Step, post: _Step, slot: Slot, items: object):
        self._manifest, self._pre, self._post, self._slot = manifest, pre, post, slot
        self._inputs = slot.inputs()
        self._contexts: list[Any] = []

    def add(self, item: Any) -> None:
        row = len(self._contexts)
        self._contexts.append(self._pre(item, rows(self._manifest, self._inputs, row, row + 1)))

    def seal(self) -> int:
        pad_batch(self._manifest, self._inputs, len(self._contexts))
        return 0

    def result(self, row: int) -> Any:
        outputs = rows(self._manifest, self._slot.outputs(), row, row + 1)
        outputs.peek = self._slot.peek
        return self._post(self._contexts[row], outputs)
