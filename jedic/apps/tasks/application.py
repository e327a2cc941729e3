"""The class that every application extends, and what it is told about its model."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Callable, ClassVar, Collection, Mapping, Sequence

import msgspec
import numpy as np

from jedic.apps.images import read_image
from jedic.apps.pixels import Image
from jedic.apps.results.result import name_of
from jedic.apps.tasks.embedding import Embedding
from jedic.apps.tasks.options import settle
from jedic.apps.tasks.preprocessing import Preprocessing, Preprocessor
from jedic.arrays import Array
from jedic.bundle.manifest import TensorSpec
from jedic.errors import InputError, listed
from jedic.runtime.batches import Row
from jedic.runtime.frames import ImageShape

Tensors = Mapping[str, Array]

_WATCHED_FRAMES = 8

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Signature:
    """A model from the outside. `facts` are what its file told, such as darknet's heads."""

    inputs: Sequence[TensorSpec]
    outputs: Sequence[TensorSpec]
    facts: Mapping[str, Any] = field(default_factory=dict)
    # Its outputs for a generated picture, if they are known.
    probe: Callable[[], Tensors] = field(default=dict)
    embedding: Embedding | None = None  # what the bundle does around the model

    @property
    def layout(self) -> ImageShape | None:
        """The sizes of the first input, if it can hold an image."""
        return ImageShape.of(self.inputs[0].static_shape) if self.inputs else None

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """Each output's shape, with 0 for a size that depends on the data."""
        return [tuple(size or 0 for size in tensor.shape or ()) for tensor in self.outputs]

    @property
    def shapes_by_name(self) -> dict[str, tuple[int, ...]]:
        return {tensor.name: shape for tensor, shape in zip(self.outputs, self.shapes)}

    def describe(self) -> str:
        inputs, outputs = (
            listed(f"{tensor.name} {list(tensor.shape or ())}" for tensor in tensors)
            for tensors in (self.inputs, self.outputs)
        )
        return f"This model takes {inputs}, and gives {outputs}."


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
    classes: int = 0  # how many the model tells apart, where that is known
    names: Sequence[str] = ()
    _described: ClassVar[Sequence[type[msgspec.Struct]]] = (Preprocessing,)  # fields are options
    _frames_to_watch = _WATCHED_FRAMES
    _has_tail = False  # the outputs are those that --embed makes

    def __init__(self, model: Signature, options: Mapping[str, Any]) -> None:
        self.model = model
        described = self._described if self.takes_images else ()
        shared = [option for part in described for option in msgspec.structs.fields(part)]
        defaults = {
            **{option.name: option.default for option in shared},
            **self.defaults_for(model),
        }
        self.options = settle(defaults, options, {option.name: option.type for option in shared})
        if self.takes_images:
            if (layout := model.layout) is None:
                raise self.mismatch("a first input that is a grey or colour image, NCHW or NHWC")
            self.layout = layout
            settings = msgspec.convert(self.options, Preprocessing)
            self.preprocessor = self.resizer = Preprocessor(settings, layout, model.inputs[0].dtype)
            if model.embedding is not None:
                self.preprocessor, self.resizer = model.embedding.preprocessors(self.resizer)
                self._has_tail = model.embedding.has_tail
        self.setup()

    @classmethod
    def recognises(cls, model: Signature) -> bool:
        """Say whether `model` can only be meant for this application."""
        return False

    @classmethod
    def defaults_for(cls, model: Signature) -> dict[str, Any]:
        """Return the defaults of this class, laid over those of its bases."""
        layers = (vars(base).get("defaults", {}) for base in reversed(cls.__mro__))
        return {key: value for defaults in layers for key, value in defaults.items()}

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
        if (embedding := self.model.embedding) and (name := embedding.resized) and name in inputs:
            return self.resizer.write(image, inputs[name])
        return self.preprocessor.write(image, inputs[self.model.inputs[0].name])

    @classmethod
    def has_own_preprocess(cls) -> bool:
        """Tell whether a user's code fills the inputs, which no graph or kernel can follow."""
        return not cls.preprocess.__module__.startswith("jedic.")

    def is_frame(self, content: Any) -> bool:
        """Tell whether this is an image of just the size that --frame-size gave."""
        size = self.model.embedding and self.model.embedding.frame_size
        return isinstance(content, Image) and (content.width, content.height) == size

    def postprocess(self, placement: Any, outputs: Tensors) -> Any:
        """Return the result for one image. The arrays are reused afterwards: copy what is kept."""
        raise NotImplementedError

    def postprocess_batch(
        self, placements: Sequence[Any], outputs: BatchOutputs
    ) -> list[Any] | None:
        """Return every row's result, if it is cheaper to make them together."""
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

    def mismatch(self, needs: str) -> InputError:
        """Return the error for a model that this application cannot serve."""
        return InputError(
            f"this application needs {needs}.",
            self.model.describe(),
            "Choose another with --app, or --app tensors for none.",
        )

    def require(self, key: str, lowest: float, highest: float) -> None:
        """Refuse a number that is out of range."""
        if not lowest <= self.options[key] <= highest:
            raise InputError(
                f"{key} cannot be {self.options[key]}.", f"Give {lowest:g} to {highest:g}."
            )


class BareTensors(Application):
    """No pre- or post-processing: arrays go in, and copies of the outputs come out."""

    takes_images: ClassVar[bool] = False

    def preprocess(self, image: Any, inputs: Tensors) -> None:
        for name, buffer in inputs.items():
            buffer[...] = image[name]

    def postprocess(self, placement: None, outputs: Tensors) -> dict[str, Array]:
        return {tensor.name: outputs[tensor.name].copy() for tensor in self.model.outputs}
