"""`jedic.compare`: from two models and their inputs to a `Comparison`."""

from __future__ import annotations

import logging
import os
from contextlib import ExitStack, closing
from itertools import islice
from pathlib import Path
from typing import Any, Generator, Iterable, Mapping

import numpy as np

from jedic.apps import Image, Source
from jedic.apps.images import UnreadableImage, read_image
from jedic.apps.io.frame import Frame
from jedic.apps.io.tensors import split_frames
from jedic.autobuild import ensure_built
from jedic.bundle.reader import Bundle, is_bundle
from jedic.comparison.diagnosis import diagnose
from jedic.comparison.measuring import Measurements, Plans
from jedic.comparison.outcome import Comparison
from jedic.comparison.sides import Side, open_sides
from jedic.errors import InputError, suggest
from jedic.limits import whole_number
from jedic.models import Model, is_darknet
from jedic.options import OF_A_COMPARISON, Options
from jedic.runtime import stepping
from jedic.runtime.loading import Loaded, usable_loader
from jedic.runtime.plugins import onnxruntime_plugins

_MOST_FRAMES = 10**9

_log = logging.getLogger(__name__)


def compare(
    a: Model, b: Model, inputs: Any, *, limit: int | None = None, **given: Any
) -> Comparison:
    """Do what `jedic compare` does. `a` is the reference, and each may be a model or a bundle.

    `inputs` is one or several of what `jedic run` takes, of images in memory, or of arrays.
    Further keywords are those of `compile` that say how a model is loaded and run.
    """
    for name in given.keys() - {*OF_A_COMPARISON, "progress"}:
        raise TypeError(f"unexpected keyword argument {name!r}. {suggest(name, OF_A_COMPARISON)}")
    options, samples = Options(**given), _Inputs(inputs, limit)
    if options.weights is not None and not any(map(is_darknet, (a, b))):
        raise InputError("neither side takes --weights.", "Give it with a cfg or zoo:NAME.")
    for bundle in filter(is_bundle, (a, b)):
        of_build = {"plugins": options.plugins, "progress": options.progress}
        ensure_built(Bundle(bundle), options.backend, **of_build)  # type: ignore[arg-type]
    options.progress("Loading the models", 0, None)
    sides = open_sides((a, b), options, on_arrays=samples.are_arrays)
    libraries = onnxruntime_plugins(options.plugins)
    with ExitStack() as opened:
        plans = [_plans(side, options, opened) for side in sides]
        found = Measurements(sides, plans, libraries)
        frames = opened.enter_context(closing(samples.frames(sides[0])))
        while group := list(islice(frames, max(side.manifest.batch for side in sides))):
            contents = [frame.content for frame in group]
            found.add(group, [side.batches(contents) for side in sides])
            options.progress("Running both", found.frames, samples.total)
    if not found.frames:
        raise InputError("none of the inputs could be read.", "Give other images.")
    divergence = diagnose(found, libraries, options.progress)
    return Comparison.of(
        found, divergence, [each is not None for each in plans], samples.unreadable
    )


def _plans(side: Side, options: Options, opened: ExitStack) -> Plans | None:
    """Load a bundle on its devices, if this machine has them."""
    if side.bundle is None or usable_loader(side.manifest, options.backend)[0] is None:
        return None
    loaded = Loaded(side.bundle, plugins=options.plugins, backend=options.backend)
    return stepping.stepper(side.manifest, opened.enter_context(stepping.closing(loaded)))


class _Inputs:
    """Files go through a `Source`, as in a run. Whatever is in memory is taken as it is."""

    def __init__(self, given: Any, limit: int | None) -> None:
        is_one = isinstance(given, (str, os.PathLike, np.ndarray, Mapping))
        self._items = [given] if is_one or not isinstance(given, Iterable) else list(given)
        self._limit = None if limit is None else whole_number("--limit", limit, 1, _MOST_FRAMES)
        self._source, self._skipped = None, 0
        if all(isinstance(item, (str, os.PathLike)) for item in self._items):
            self._source = Source(self._items, limit=self._limit)
            if self._source.cameras and limit is None:
                raise InputError("a camera or stream never ends.", "Add: --limit N")
            self.are_arrays, self.total = self._source.holds_tensors, self._source.total
            return
        kinds = set(map(_is_ready, self._items))
        if len(kinds) > 1:
            raise InputError("the input mixes arrays with images.", "Give only one kind.")
        self.are_arrays = kinds.pop()
        self.total = None if self.are_arrays else min(len(self._items), limit or _MOST_FRAMES)

    @property
    def unreadable(self) -> int:
        return self._skipped + (self._source.skipped if self._source else 0)

    def frames(self, side: Side) -> Generator[Frame, None, None]:
        specs, batch = side.manifest.inputs, side.manifest.batch
        every = self._source.frames(specs, batch) if self._source else self._in_memory(side)
        with closing(every):
            for frame in islice(every, self._limit):
                try:
                    if isinstance(frame.content, Path):
                        read_image(frame.content, lambda width, height: (1, 1))
                except UnreadableImage as error:
                    self._skipped += 1
                    _log.warning("%s It is skipped.", error.message)
                else:
                    yield frame

    def _in_memory(self, side: Side) -> Generator[Frame, None, None]:
        for index, item in enumerate(self._items):
            name = f"input {index}"
            if isinstance(item, (str, os.PathLike)):
                yield Frame(index, os.fspath(item), Path(item))
            elif not self.are_arrays:
                yield Frame(index, name, item if isinstance(item, Image) else Image.of(item))
            else:
                arrays = item if isinstance(item, Mapping) else {"": item}
                arrays = {key: np.asarray(value) for key, value in arrays.items()}
                split = split_frames(name, arrays, side.manifest.inputs, side.manifest.batch)
                yield from (Frame(index, name, each, number) for number, each in enumerate(split))


def _is_ready(item: object) -> bool:
    """Tell a model's own inputs from images, which are bytes as height x width [x channels]."""
    if isinstance(item, np.ndarray):
        return item.dtype != np.uint8 or item.ndim not in (2, 3)
    return isinstance(item, Mapping)
