"""What a decoder's graph form is written with, in terms that need no graph library to import."""

from __future__ import annotations

from typing import Any, Callable, Mapping, NamedTuple, Protocol, Sequence

from jedic.arrays import Array

Tensor = Any  # GraphSurgeon's. A table is one of batch x columns x rows


class Candidates(NamedTuple):
    """Tables with a row for each box, in the input's pixels."""

    corners: Tensor
    scores: Tensor  # a column for each class, or one where `classes` says which
    best_class: bool = False  # a box counts once, and not for each class
    classes: Tensor | None = None
    masks: Tensor | None = None
    keypoints: Tensor | None = None  # batch x points x 3 x rows
    angles: Tensor | None = None


class Tail(NamedTuple):
    outputs: dict[str, Tensor]  # by the names that they are to have
    top_k: int = 0
    loses_detail: bool = False  # which the host can find in the model's own outputs
    options: Mapping[str, Any] = {}  # of the decoder, that it limits


class Nodes(Protocol):
    """`passes.embed.tails.TailBuilder` makes them."""

    op: Callable[..., Tensor]
    ops: Callable[..., Sequence[Tensor]]
    output: Callable[[str], Tensor]

    def table(self, rows: Array) -> Array: ...
    def floats(self, tensor: Tensor) -> Tensor: ...
    def reshaped(self, tensor: Tensor, *sizes: int) -> Tensor: ...
    def transposed(self, tensor: Tensor) -> Tensor: ...
    def take(self, table: Tensor, start: int, stop: int, axis: int = 1) -> Tensor: ...
    def pick(self, table: Tensor, *places: int) -> Tensor: ...
    def join(self, *tables: Tensor, axis: int = 1) -> Tensor: ...
    def corners(self, centres: Tensor, sizes: Tensor) -> Tensor: ...
    def chosen_among(self, classes: Tensor) -> int: ...
    def best_candidates(self, decoded: Candidates, top_k: int | None) -> Tail: ...
