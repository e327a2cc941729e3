"""The class that every application extends, and the two that decode nothing."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any, Callable, ClassVar, Collection, Literal, Mapping, Sequence

import numpy as np

from jedic.apps.images import read_image
from jedic.apps.pixels import Image
from jedic.apps.results import Features
from jedic.apps.results.result import name_of
from jedic.apps.tasks.evidence import Tensors
from jedic.apps.tasks.graph_form import Nodes, Tail
from jedic.apps.tasks.preprocessing import Preprocessor
from jedic.apps.tasks.task import Decoder, Outputs, Task
from jedic.arrays import Array
from jedic.errors import InputError
from jedic.runtime.batches import Row

Kind = Literal["detection", "classification", "segmentation", "other"]

_WATCHED_FRAMES = 8

_log = logging.getLogger(__name__)


class BatchOutputs:
    """A batch's outputs. `peek` fetches a tensor that is not among them, and may be on a device."""

    def __init__(
        self,
        arrays: Tensors,
        rows: Callable[[Tensors, int, int], Tensors] = lambda arrays, start, stop: arrays,
        peek: Callable[[str], Array] | None = None,
    ) -> None:
        self.arrays, self._rows, self._peek = arrays, rows, peek
        self.truncated: Collection[int] = ()  # the rows that lost candidates to --top-k
        self._fetched: dict[str, Array] = {}

    @classmethod
    def of_row(cls, row: Tensors) -> BatchOutputs:
        if not isinstance(row, Row) or (peek := row.peek) is None:
            return cls(row)
        return cls(row, peek=lambda name: peek(name)[row.index : row.index + 1])

    def row(self, index: int) -> Tensors:
        return self._rows(self.arrays, index, index + 1)

    def spare_row(self, index: int, names: Sequence[str]) -> Tensors | None:
        """Return a row with these tensors too, or None if they cannot be had."""
        if self._peek is None or not names:
            return None
        self._fetched = self._fetched or {name: self._peek(name) for name in names}
        return {**self.row(index), **{n: x[index : index + 1] for n, x in self._fetched.items()}}


class Application:
    """What stands around a model: how an image becomes its input, and its outputs a result.

    A subclass writes `postprocess`. Its `defaults` change the pre-processing options, and any other
    key there is an option of its own, found in `self.options`. Several threads call one instance.
    """

    defaults: ClassVar[Mapping[str, Any]] = {}
    takes_images: ClassVar[bool] = True
    kind: ClassVar[Kind] = "other"  # decides how it is scored and exported
    usual_decoder: ClassVar[Decoder] = Outputs()  # with which a user's subclass starts
    classes: int = 0  # how many the model tells apart, where that is known
    is_shift_invariant = False  # adding one number to all outputs changes no result
    _frames_to_watch = _WATCHED_FRAMES

    def __init__(self, task: Task) -> None:
        self.task, self.model, self.options = task, task.model, task.options
        self.decoder: Any = task.decoder  # a subclass declares which
        self.names: Sequence[str] = task.names
        # With a tail, the outputs are those that --embed makes.
        self._has_tail = task.embedding is not None and task.embedding.has_tail
        if task.preprocessing is not None:
            assert self.model.layout is not None
            self.layout, dtype = self.model.layout, self.model.inputs[0].dtype
            self.preprocessor = self.resizer = Preprocessor(task.preprocessing, self.layout, dtype)
            if task.embedding is not None:
                self.preprocessor, self.resizer = task.embedding.preprocessors(self.resizer)
        self.setup()

    @classmethod
    def all_defaults(cls) -> dict[str, Any]:
        """Return the defaults of this class, laid over those of its bases."""
        layers = (vars(base).get("defaults", {}) for base in reversed(cls.__mro__))
        return {key: value for defaults in layers for key, value in defaults.items()}

    def constant_inputs(self) -> dict[str, Any]:
        """Return the value of each input other than the image."""
        return {}

    def setup(self) -> None:
        """Check the model and the options, and set `classes`."""

    def read(self, path: Path) -> Image:
        """Decode an image file, no larger than the model needs it."""
        reduced = self.options["decode"] == "reduced"
        return read_image(path, self.resizer.scaled_size if reduced else None)

    def preprocess(self, image: Image, inputs: Tensors) -> Any:
        """Fill `inputs`, which are batches of one. Return what `postprocess` needs to know."""
        if isinstance(inputs, Row) and inputs.regions is not None:
            return self.resizer.describe(image, inputs.regions, inputs.index)
        if (embedding := self.task.embedding) and (name := embedding.resized) and name in inputs:
            return self.resizer.write(image, inputs[name])
        return self.preprocessor.write(image, inputs[self.model.inputs[0].name])

    @classmethod
    def has_own_preprocess(cls) -> bool:
        """Tell whether a user's code fills the inputs, which no graph or kernel can follow."""
        return not cls.preprocess.__module__.startswith("jedic.")

    def is_frame(self, content: Any) -> bool:
        """Tell whether this is an image of just the size that --frame-size gave."""
        size = self.task.embedding and self.task.embedding.frame_size
        return isinstance(content, Image) and (content.width, content.height) == size

    def postprocess(self, placement: Any, outputs: Tensors) -> Any:
        """Return the result for one image. The arrays are reused afterwards: copy what is kept."""
        raise NotImplementedError

    def postprocess_batch(
        self, placements: Sequence[Any], outputs: BatchOutputs
    ) -> list[Any] | None:
        """Return every row's result, if it is cheaper to make them together."""
        return None

    def decode_in_graph(self, new: Nodes) -> Any:
        """Make nodes that do what the NumPy code does, up to where it chooses the best."""
        raise NotImplementedError

    def tail(self, new: Nodes, top_k: int | None) -> Tail | None:
        """Make the nodes for --embed, or none if the outputs are as small as they can be made."""
        return None

    def find_fault(self, outputs: Tensors) -> str | None:
        """Say if one of the first frames shows that the outputs are misread, and how to cure it."""
        if self._frames_to_watch <= 0 or self._has_tail:
            return None
        self._frames_to_watch -= 1
        with np.errstate(all="ignore"):
            fault = self._fault(outputs)
        if fault is None or self._frames_to_watch < 0:  # another thread has said it
            return None
        self._frames_to_watch = -1
        return f"the outputs seem to be misread: {fault}"

    def _fault(self, outputs: Tensors) -> str | None:
        return None

    def _watch(self, outputs: Tensors) -> None:
        if fault := self.find_fault(outputs):
            _log.warning("%s", fault)

    def name_of(self, index: int) -> str:
        return name_of(index, self.names)

    def require(self, key: str, lowest: float, highest: float) -> None:
        """Refuse a number that is out of range."""
        if not lowest <= self.options[key] <= highest:
            raise InputError(
                f"{key} cannot be {self.options[key]}.", f"Give {lowest:g} to {highest:g}."
            )


class Extract(Application):
    """Any outputs, as they are: embeddings for search or re-identification, or a head to decode."""

    def postprocess(self, placement: Any, outputs: Tensors) -> Features:
        return Features({t.name: outputs[t.name].copy() for t in self.model.outputs})


class BareTensors(Application):
    """No pre- or post-processing: arrays go in, and copies of the outputs come out."""

    takes_images: ClassVar[bool] = False

    def preprocess(self, image: Any, inputs: Tensors) -> None:
        for name, buffer in inputs.items():
            buffer[...] = image[name]

    def postprocess(self, placement: None, outputs: Tensors) -> dict[str, Array]:
        return {tensor.name: outputs[tensor.name].copy() for tensor in self.model.outputs}
