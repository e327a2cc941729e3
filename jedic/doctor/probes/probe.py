"""One thing to find out, and when a board counts as agreeing with the prediction."""

from __future__ import annotations

from typing import Any, Callable, Dict, NamedTuple

Facts = Dict[str, Any]  # JSON values

SOURCE = "jedic doctor --report"

_FACTORS = {"ms": 1.5, "speedup": 1.25}  # by which an estimate may be off, either way
# Two runs that round independently differ by more than either's noise, and FP16 is not simulated.
_ERROR_FACTOR, _ERROR_FLOOR = 2, 0.01


class Probe(NamedTuple):
    section: str  # of the report
    id: str
    run: Callable[[], Facts]  # returns the report's entry; it is pickled, for another process
    seconds: float = 300  # after which it is taken to hang
    exhausts: bool = False  # it uses something up on purpose, so its process serves no other


class Answer(NamedTuple):
    predicted: Facts
    found: Facts  # with TensorRT's "reason", if it gave one

    @property
    def agrees(self) -> bool:
        return all(
            key in self.found and _is_close(key, value, self.found[key])
            for key, value in self.predicted.items()
        )


def answer(question: str, compare: Callable[[], Answer]) -> Facts:
    comparison = compare()
    return {"question": question, **comparison._asdict(), "agrees": comparison.agrees}


def rounded(value: float) -> float:
    return float(f"{value:.4g}")


def _is_close(key: str, predicted: Any, found: Any) -> bool:
    if key == "error":
        return bool(found <= _ERROR_FACTOR * predicted + _ERROR_FLOOR)
    if key in _FACTORS:
        return bool(predicted / _FACTORS[key] <= found <= predicted * _FACTORS[key])
    return bool(found == predicted)
