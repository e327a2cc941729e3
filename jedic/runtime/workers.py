"""The runtime's threads, and a way to end them that is safe from any thread."""

from __future__ import annotations

import threading
from queue import Empty, SimpleQueue
from typing import Callable

_WATCHING_SECONDS = 0.2


class Worker(threading.Thread):
    """A thread that frames depend on. It cannot hold up the interpreter's exit."""

    def __init__(self, name: str, work: Callable[[], None]) -> None:
        super().__init__(target=work, name=f"jedic {name}", daemon=True)


def on_worker() -> bool:
    """Tell whether others may depend on this thread, which then must not wait for them to end."""
    return isinstance(threading.current_thread(), Worker)


class Shutdown:
    """Clean-up that runs once, on a thread kept for it. Until then, that thread keeps `watch`.

    The garbage collector can ask for it on any thread, under any lock, and a stalled device may
    never let it finish. So asking takes no lock, and the wait for it is bounded.
    """

    def __init__(self, clean_up: Callable[[], None], watch: Callable[[], None] | None = None):
        self._asked: SimpleQueue[None] = SimpleQueue()
        self._thread = Worker("shutdown", lambda: self._run(clean_up, watch))
        self._thread.start()

    def request(self, timeout: float) -> bool:
        """Start the clean-up, and wait up to `timeout` seconds. Tell whether to stop waiting."""
        self._asked.put(None)
        if not on_worker():
            self._thread.join(timeout)
        return on_worker() or not self._thread.is_alive()

    def _run(self, clean_up: Callable[[], None], watch: Callable[[], None] | None) -> None:
        while True:
            try:
                self._asked.get(timeout=watch and _WATCHING_SECONDS)
                break
            except Empty:
                assert watch is not None
                watch()
        clean_up()
