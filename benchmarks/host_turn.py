"""One turn of the host benchmark, in a process of its own, on whichever jedic it is given.

    python host_turn.py SOURCE_FOLDER FUNCTION JSON_KEYWORDS

So it uses only what the last release has too.
"""

from __future__ import annotations

import json
import sys
from pathlib import Path
from time import perf_counter, process_time
from typing import Any, Callable, ClassVar, Iterator, Mapping, Sequence

if __name__ == "__main__":
    sys.path[0] = sys.argv[1]

import cv2
import numpy as np

import jedic
from jedic.apps import Image, Source, run_bundle
from jedic.apps.io.sources import Frame
from jedic.backends import Backend, Built, HostProgram

BACKEND = f"{__name__}:Replaying"


class _Replay(HostProgram):
    def __init__(self, outputs: Mapping[str, np.ndarray]) -> None:
        self._outputs = outputs

    def run(self, arrays: Mapping[str, Any]) -> None:
        for name, value in self._outputs.items():
            arrays[name][...] = value


class Replaying(Backend):
    """A device that takes no time, and gives what the real network gave for one frame."""

    on_host = True
    outputs: ClassVar[Mapping[str, np.ndarray]] = {}

    def check(self, manifest: Any) -> None:
        """Any machine has it."""

    def identity(self) -> dict[str, str]:
        return {}

    def build(self, job: Any) -> Built:
        return Built(b"")

    def load(self, plan: Path, stage: Any, device: str, plugins: Sequence[Path]) -> HostProgram:
        own = [tensor.name for tensor in stage.outputs]
        return _Replay({name: value for name, value in self.outputs.items() if name in own})


class Decoded(Source):
    """One frame again and again, under the name of a file."""

    def __init__(self, pixels: np.ndarray, count: int, file: str | Path) -> None:
        super().__init__(file, limit=count, repeat=True)
        self._image, self._count = Image.of(pixels), count

    def frames(self, inputs: Any, batch: int) -> Iterator[Frame]:
        return (Frame(number, "camera", self._image, number) for number in range(self._count))


def prepare(model: str, bundle: str, stands_in: bool, **options: Any) -> None:
    device = {"target": "gpu", "backend": BACKEND} if stands_in else {"target": "cpu"}
    jedic.compile(model, output=bundle, verify=False, **device, **options)


def stream(bundle: str, outputs: str, photo: str, frames: int) -> list[float]:
    """Run decoded frames of the bundle's size through `run_bundle`, on the stand-in."""
    with np.load(outputs) as stored:
        Replaying.outputs = dict(stored)
    with jedic.Pipeline(bundle, backend=BACKEND) as pipeline:
        _, height, width, _ = pipeline.bundle.manifest.inputs[0].shape
        pixels = cv2.resize(cv2.imread(photo), (width, height))
        return _timed(lambda n: run_bundle(pipeline, Decoded(pixels, n, photo)).detections, frames)


def predict(bundle: str, frames: int, one_by_one: bool) -> list[float]:
    pixels = np.zeros((24, 32, 3), np.uint8)
    with jedic.Predictor(bundle, backend="onnxruntime") as predictor:
        each = (lambda x: map(predictor, x)) if one_by_one else predictor.map
        return _timed(lambda count: sum(1 for _ in each([pixels] * count)), frames)


def _timed(run: Callable[[int], Any], frames: int) -> list[float]:
    """Return frames a second, microseconds of CPU for each, and what was counted in each."""
    run(frames // 10)
    start, cpu_start = perf_counter(), process_time()
    counted = run(frames)
    cpu_us = 1e6 * (process_time() - cpu_start) / frames
    return [frames / (perf_counter() - start), cpu_us, counted / frames]


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[2]](**json.loads(sys.argv[3]))))
