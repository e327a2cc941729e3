"""The futures of a front end: an item's own, and one that follows from several others."""

from __future__ import annotations

from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from itertools import count
from time import perf_counter
from typing import TYPE_CHECKING, Any, Callable, NamedTuple, Sequence

_Future = Future[Any] if TYPE_CHECKING else Future


class Request(_Future):  # type: ignore[misc, valid-type]
    """An item on its way through a pipeline."""

    def __init__(self, item: Any, max_wait: float) -> None:
        super().__init__()
        self.item, self.arrival = item, perf_counter()
        self.deadline = self.arrival + max_wait  # for a batch that is not full

    def cancel(self) -> bool:
        if is_cancelled := super().cancel():
            self.item = None
        return bool(is_cancelled)


class Failed(NamedTuple):
    error: BaseException


class Later(NamedTuple):
    """A result that `combine` makes of those of other futures. It may be a `Later` again."""

    parts: Sequence[Future[Any]]
    combine: Callable[[list[Any]], Any]


def attempt(work: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return work(*arguments)
    except BaseException as error:
        return Failed(error)


def failed(error: BaseException) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_exception(error)
    return future


def settle(future: Future[Any], outcome: Any) -> None:
    """Give a future its result, a `Failed` or a `Later`, unless it has ended already."""
    if isinstance(outcome, Later):
        _settle_later(future, outcome)
        return
    with suppress(InvalidStateError):
        if isinstance(outcome, Failed):
            future.set_exception(outcome.error)
        else:
            future.set_result(outcome)


def _settle_later(future: Future[Any], later: Later) -> None:
    """Whichever thread ends the last part does the rest, so none waits."""
    parts, arrivals = [*later.parts], count(1)
    total, pending = len(parts) + 1, [later.combine]

    def arrive(_: object) -> None:
        if next(arrivals) == total:
            settle(future, attempt(lambda: pending.pop()([part.result() for part in parts])))
            parts.clear()  # they refer to this function, and would keep their frames alive

    for part in later.parts:
        part.add_done_callback(arrive)
    arrive(None)
