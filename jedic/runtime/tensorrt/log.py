"""Keep TensorRT's log: a call that fails returns None or False, and only the log says why."""

from __future__ import annotations

from collections import deque
from contextlib import contextmanager
from typing import Any, Iterator, NamedTuple


class Line(NamedTuple):
    severity: str  # INTERNAL_ERROR, ERROR, WARNING or INFO
    text: str

    @property
    def is_error(self) -> bool:
        return self.severity.endswith("ERROR")


class Log:
    def __init__(self, trt: Any) -> None:
        self._errors: deque[str] = deque(maxlen=8)
        self._listeners: dict[int, list[Line]] = {}
        hear = self._hear

        class Logger(trt.ILogger):  # type: ignore[misc]
            def log(self, severity: Any, message: str) -> None:
                if severity.name != "VERBOSE":
                    hear(Line(severity.name, message.strip()))

        self.logger = Logger()

    @contextmanager
    def listening(self) -> Iterator[list[Line]]:
        """Collect the lines of every thread, since TensorRT logs from threads of its own."""
        lines: list[Line] = []
        self._listeners[id(lines)] = lines
        try:
            yield lines
        finally:
            del self._listeners[id(lines)]

    def take_error(self) -> str:
        """Return the first error that nobody has heard yet. Those after it only repeat it."""
        errors = self._errors.copy()
        self._errors.clear()
        return errors[0] if errors else "TensorRT gave no reason."

    def _hear(self, line: Line) -> None:
        listeners = self._listeners.copy()
        for lines in listeners.values():
            lines.append(line)
        if line.is_error and not listeners:
            self._errors.append(line.text)


def first_error(lines: list[Line]) -> str:
    return next((line.text for line in lines if line.is_error), "TensorRT gave no reason.")
