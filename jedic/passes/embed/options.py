"""The options of --embed."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from jedic import limits
from jedic.errors import InputError
from jedic.limits import whole_number

_MOST_CANDIDATES = 3839  # TensorRT's TopK gives 3840, and a tail asks for one more than it keeps


class EmbedOptions(NamedTuple):
    frame_size: tuple[int, int] | None = None  # width and height
    top_k: int | None = None

    @classmethod
    def of(cls, frame_size: Any, top_k: Any) -> EmbedOptions:
        return cls(
            None if frame_size is None else _frame_size(frame_size),
            None if top_k is None else whole_number("--top-k", top_k, 1, _MOST_CANDIDATES),
        )

    def check_batch(self, batch: int) -> None:
        width, height = self.frame_size or (1, 1)
        if (most := limits.TENSOR_ELEMENTS // (3 * width * height)) < batch:
            raise limits.OverLimit(
                f"a batch of {batch:,} frames of {width}x{height} is over the limit of "
                f"{limits.TENSOR_ELEMENTS:,} elements in a tensor.",
                f"Use a batch of at most {most:,}, or a smaller --frame-size.",
            )


def _frame_size(given: Any) -> tuple[int, int]:
    text = "x".join(map(str, given)) if isinstance(given, (tuple, list)) else str(given)
    match = re.fullmatch(r" *([1-9][0-9]{0,4}) *[xX\u00d7] *([1-9][0-9]{0,4}) *", text)
    if match is None or int(match[1]) * int(match[2]) > limits.IMAGE_PIXELS:
        raise InputError(
            f"--frame-size cannot be {given!r}.", "Give the width and height, like 1920x1080."
        )
    return int(match[1]), int(match[2])
