"""The samples that calibration and the accuracy check run on.

They can be read many times, and only one batch of them is ever in memory.
"""

from __future__ import annotations

import hashlib
import logging
import os
import tempfile
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, Iterable, Iterator, Mapping, NamedTuple, Sequence

import cv2
import numpy as np

from jedic.analysis_cache import AnalysisCache
from jedic.apps import Image
from jedic.apps.evaluation.scoring import open_scorer
from jedic.apps.images import UnreadableImage
from jedic.apps.io.listing import TENSORS, VIDEOS, list_files, suffix
from jedic.apps.io.tensors import read_tensors
from jedic.arrays import Array
from jedic.errors import InputError, listed
from jedic.files import sha256
from jedic.options import Options
from jedic.passes.outline import Outline, require_images
from jedic.progress import Overall, Step
from jedic.runtime.batches import rows
from jedic.runtime.plugins import onnxruntime_plugins

_log = logging.getLogger(__name__)
AUGMENTATIONS = 8  # of one image; more would add little that is new


class Sample(NamedTuple):
    """One sample: an image file, or arrays that were saved for the next reading."""

    path: Path
    is_image: bool
    digest: bytes = b""  # of the tensors, so it covers the pre-processing too
    content: str = ""  # the SHA-256 of the image's file, or of the arrays
    augmentation: int = 0  # 0 is the image as it is

    @property
    def is_file(self) -> bool:
        """Whether it is the user's own image, whose name can lead to labels."""
        return self.path.suffix != ".npz"


class Workbench(NamedTuple):
    """What the analyses of one compilation work with."""

    cache: AnalysisCache
    progress: Overall
    scratch: Path
    libraries: Sequence[str]  # the plugins that are ONNX Runtime's

    @classmethod
    def of(cls, options: Options, scratch: Path) -> Workbench:
        libraries = onnxruntime_plugins(options.plugins)
        cache = AnalysisCache(*(sha256(Path(library)) for library in libraries))
        return cls(cache, Overall(options.progress), scratch, libraries)


class SampleReader:
    def __init__(self, model: Outline, options: Options, bench: Workbench) -> None:
        self.manifest, self.app = manifest, app = model
        self.cache, self.progress, self._scratch, self.libraries = bench
        self.batch, self._inputs = manifest.batch, manifest.inputs
        self._saved = 0
        labels = options.annotations if app.takes_images else None
        self.scorer = None if labels is None else open_scorer(labels, app)
        self._scored = "--calibration" if options.validation is None else "--validation"

    @contextmanager
    def scratch_folder(self) -> Iterator[Path]:
        self._scratch.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
            yield Path(folder)

    def collect(self, option: str, source: Any) -> list[Sample]:
        """Read a folder, a list file, arrays or an iterable once, and return what is usable."""
        frames: list[Sample] = []
        unreadable = []
        for path, is_image in self._files(option, source):
            arrays = self._empty(1)
            try:
                self._fill(Sample(path, is_image), arrays)
            except UnreadableImage:
                unreadable.append(path)
                continue
            digest = hashlib.sha256()
            for name, array in arrays.items():
                if not np.isfinite(array).all():
                    raise InputError(
                        f"sample {len(frames)} of {option} has NaN or infinity in {name!r}.",
                        "Remove or repair that sample.",
                    )
                digest.update(array.tobytes())
            frames.append(Sample(path, is_image, digest.digest(), _content(path)))
        if not frames:
            what = f"only unreadable images ({listed(unreadable)})" if unreadable else "no samples"
            raise InputError(
                f"{option} has {what}.", "Give it images like those the model will see."
            )
        if unreadable:
            _log.warning("%s: skipped unreadable images: %s", option, listed(unreadable))
        if self.scorer and option == self._scored and all(frame.is_file for frame in frames):
            self.scorer.check(frame.path for frame in frames)
        return frames

    def batches(
        self, frames: Sequence[Sample], step: Step | None = None
    ) -> Iterator[tuple[dict[str, Array], list[Any]]]:
        """Yield the model's inputs, and each frame's context. A short batch repeats frames."""
        report = step and self.progress.begin(step)
        for start in range(0, len(frames), self.batch):
            group, arrays = frames[start : start + self.batch], self._empty(self.batch)
            contexts = [
                self._fill(group[row % len(group)], self.row(arrays, row))
                for row in range(self.batch)
            ]
            yield arrays, contexts[: len(group)]
            if report is not None:
                report(start + len(group), len(frames))

    def row(self, arrays: Mapping[str, Array], index: int) -> dict[str, Array]:
        return rows(self.manifest, arrays, index, index + 1)

    def _empty(self, count: int) -> dict[str, Array]:
        whole = {t.name: np.zeros(t.static_shape or (), t.dtype) for t in self._inputs}
        return whole if count == self.batch else self.row(whole, 0)

    def image(self, frame: Sample) -> Image:
        if frame.is_file:
            return self.app.read(frame.path)
        with np.load(frame.path) as saved:
            return Image.of(*saved.values())

    def _fill(self, frame: Sample, arrays: Mapping[str, Array]) -> Any:
        if frame.is_image:
            image = augment(self.image(frame), frame.augmentation, frame.digest)
            return self.app.preprocess(image, arrays)
        with np.load(frame.path) as saved:
            for array, value in zip(arrays.values(), saved.values()):
                np.copyto(array, value, casting="unsafe")
        return None

    def _files(self, option: str, source: Any) -> Iterator[tuple[Path, bool]]:
        single = isinstance(source, (str, os.PathLike, np.ndarray, Mapping))
        if not single and not isinstance(source, Iterable):
            raise InputError(
                f"{option} cannot be a {type(source).__name__}.",
                "Give a folder, a list file, arrays, or an iterable of images or arrays.",
            )
        for item in [source] if single else source:
            if not isinstance(item, (str, os.PathLike)):
                yield from self._save_arrays(option, item)
                continue
            for path in list_files([Path(item)]):
                if suffix(path) in TENSORS:
                    for arrays in read_tensors(path, self._inputs, self.batch):
                        yield self._save(arrays.values()), False
                elif suffix(path) in VIDEOS:
                    raise InputError(
                        f"{option} takes images or arrays, and {path} is a video.",
                        "Save some of its frames, as in: ffmpeg -i VIDEO -r 1 frames/%d.jpg",
                    )
                elif not (self.scorer and self.scorer.is_label(path)):
                    require_images(self.app, option)
                    yield path, True

    def _save_arrays(self, option: str, item: Any) -> Iterator[tuple[Path, bool]]:
        """Take decoded BGR images, or ready inputs: one frame, or many along the first axis."""
        shapes = {name: array.shape for name, array in self._empty(1).items()}
        if not isinstance(item, Mapping):
            item, first = np.asarray(item), self._inputs[0]
            pixels = item.dtype == np.uint8 and item.ndim >= 3 and item.shape[-1] == 3
            if pixels and first.dtype != "uint8":
                require_images(self.app, option)
                yield from ((self._save([x]), True) for x in item.reshape(-1, *item.shape[-3:]))
                return
            item = {first.name: item}
        if item.keys() != shapes.keys():
            raise InputError(
                f"a sample of {option} has {listed(item)}, but the model takes {listed(shapes)}.",
                "Give a dict with one array for each input.",
            )
        stacks = []
        for name, shape in shapes.items():
            array = np.asarray(item[name])
            tail = shape[1:] if shape[:1] == (1,) else shape
            dtype = np.dtype(next(t.dtype for t in self._inputs if t.name == name))
            if array.shape[array.ndim - len(tail) :] != tail or array.dtype.kind != dtype.kind:
                raise InputError(
                    f"a sample of {option} is {array.dtype} {array.shape} for {name!r}, which "
                    f"takes {dtype} {shape}.",
                    "Pre-process the samples as the model expects, or give image files.",
                )
            stacks.append(array.reshape(-1, *shape))
        yield from ((self._save(frame), False) for frame in zip(*stacks))

    def _save(self, arrays: Iterable[Array]) -> Path:
        self._saved += 1
        path = self._scratch / f"{self._saved}.npz"
        self._scratch.mkdir(parents=True, exist_ok=True)
        np.savez(path, *arrays)
        return path


def _content(path: Path) -> str:
    if path.suffix != ".npz":
        return sha256(path)
    with np.load(path) as saved:  # whose file also holds the time at which it was written
        return hashlib.sha256(b"".join(array.tobytes() for array in saved.values())).hexdigest()


def spread(frames: Sequence[Sample], count: int) -> list[Sample]:
    """Return at most `count` frames from all over the set."""
    count = min(count, len(frames))
    return [frames[index * len(frames) // count] for index in range(count)]


def augmented(frames: Sequence[Sample], count: int) -> list[Sample]:
    """Return the frames, and as many augmentations of their images as it takes to make `count`."""
    images = [frame for frame in frames if frame.is_image]
    more = (x._replace(augmentation=n) for n in range(1, AUGMENTATIONS) for x in images)
    return [*frames, *islice(more, max(count - len(frames), 0))]


def identities(frames: Sequence[Sample]) -> list[object]:
    """Return what stands for these samples in the key of an analysis."""
    return [(frame.digest, frame.content, frame.augmentation) for frame in frames]


def augment(image: Image, number: int, seed: bytes) -> Image:
    """Number 0 is the image. The others are crops near full contrast, half of them flipped."""
    if not number:
        return image
    rng = np.random.default_rng([number, *seed])
    sizes = np.array(image.pixels.shape[:2])
    kept = np.maximum(sizes * rng.uniform(0.45, 0.9), 1).astype(int)
    (top, left), (height, width) = rng.integers(sizes - kept + 1), kept
    crop = image.pixels[top : top + height, left : left + width][:, :: -1 if number % 2 else 1]
    contrast = rng.uniform(0.7, 1.3) * 255 / max(int(image.pixels.max()), 1)
    pixels = cv2.convertScaleAbs(np.ascontiguousarray(crop), alpha=contrast)
    return Image.of(cv2.resize(pixels, image.pixels.shape[1::-1]))
