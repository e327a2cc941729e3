"""Run probes in another process, since a builder or a driver may crash or hang at one."""

from __future__ import annotations

import logging
import multiprocessing
import signal
import tempfile
from contextlib import ExitStack
from multiprocessing.connection import Connection
from typing import Any, Callable

from jedic.errors import JedicError, first_line

_STOPPING_SECONDS = 10.0  # one that is stuck in a driver cannot even be killed


class ProbeProcess:
    """It starts a process when it needs one. After any failure it needs one: CUDA's faults last."""

    def __init__(self) -> None:
        self._running = ExitStack()
        self._pipe: Connection | None = None

    def run(self, work: Callable[[], Any], seconds: float) -> Any:
        """Return the result, or raise JedicError or TimeoutError."""
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            pipe = self._pipe or self._start()
            try:
                pipe.send(work)
                answer = pipe.recv() if pipe.poll(seconds) else None
            except (EOFError, ConnectionError):
                self._process.join(_STOPPING_SECONDS)
                raise JedicError(f"it crashed, with status {self._process.exitcode}.") from None
            if answer is None:
                raise TimeoutError
            result, failure = answer
            if failure is not None:
                raise JedicError(failure)
            on_failure.pop_all()
        return result

    def close(self) -> None:
        self._pipe = None
        self._running.close()

    def _start(self) -> Connection:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        scratch = self._running.enter_context(tempfile.TemporaryDirectory(prefix="jedic-"))
        self._pipe, theirs = context.Pipe()
        self._running.callback(self._pipe.close)
        self._process = context.Process(target=_serve, args=[theirs, scratch], daemon=True)
        with theirs:
            self._process.start()
        self._running.callback(self._process.join, _STOPPING_SECONDS)
        self._running.callback(self._process.kill)
        return self._pipe


def _serve(pipe: Connection, scratch: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends this process
    logging.disable(logging.WARNING)  # refusals are the point here
    tempfile.tempdir = scratch  # which the parent clears
    while True:
        try:
            work = pipe.recv()
        except EOFError:
            return
        try:
            pipe.send((work(), None))
        except JedicError as error:
            pipe.send((None, error.message))
        except Exception as error:
            pipe.send((None, f"unexpected {type(error).__name__}: {first_line(error)}"))
