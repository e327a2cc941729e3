"""Read the weight folders that tkDNN exports: one headerless file of floats for each layer."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Sequence

import numpy as np

from jedic.errors import InputError
from jedic.models.darknet.cfg import Section
from jedic.models.darknet.weights import Arrays, Shapes, Weights, find_flaw, read_arrays, size_of
from jedic.text import require_file

log = logging.getLogger(__name__)


class TkdnnFolder(Weights):
    """The folder that holds `layers`, or `layers` itself."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder / "layers" if (folder / "layers").is_dir() else folder
        self._taken: set[str] = set()
        if not any(self._folder.glob("*.bin")):
            raise InputError(
                f"{folder} is not a tkDNN weight folder: it has no layers/*.bin.",
                "Give the folder that tkDNN's export wrote, or a darknet .weights file.",
            )

    def read(self, name: str, shapes: Shapes) -> Arrays:
        """Return the arrays of one file, which must hold exactly those."""
        path = self._folder / f"{name}.bin"
        require_file(path, "a tkDNN weight folder that is complete")
        if (size := path.stat().st_size) != size_of(shapes):
            raise InputError(
                f"{path} has {size:,} bytes, but its layer needs {size_of(shapes):,}.",
                "The folder is for another network or another number of classes.",
            )
        self._taken.add(name)
        arrays = read_arrays(path, 0, shapes)
        if flaw := find_flaw(arrays):
            raise InputError(f"{path} has {flaw}.", "Export the weights again.")
        return arrays

    def take(self, index: int, section: Section, shapes: Shapes) -> Arrays:
        if section.kind != "convolutional":
            raise section.fault(
                "has weights, but a tkDNN folder holds only those of convolutions.",
                "Give the darknet .weights file instead.",
            )
        return self.read(f"c{index}", {"kernel": shapes["kernel"], **shapes})  # the kernel leads

    def anchors(self, index: int, mask: Sequence[int], anchors: Sequence[float]) -> list[float]:
        """tkDNN takes them from the folder, whatever the cfg says."""
        stated = super().anchors(index, mask, anchors)
        path = self._folder / f"g{index}.bin"
        if not path.exists():
            return stated
        stored = self.read(path.stem, {"mask": (len(mask),), "anchors": (len(anchors),)})
        if not np.isin(stored["mask"], range(len(anchors) // 2)).all():
            raise InputError(f"{path} has a mask beyond its anchors.", "Export the weights again.")
        found = super().anchors(index, [int(n) for n in stored["mask"]], stored["anchors"].tolist())
        if np.allclose(found, stated):
            return stated
        log.warning("%s has other anchors than layer %d; as in tkDNN, they count.", path, index)
        return found

    def finish(self) -> None:
        if unused := sorted({path.stem for path in self._folder.glob("c[0-9]*.bin")} - self._taken):
            raise InputError(
                f"{self._folder / unused[0]}.bin belongs to no convolution of this network.",
                "The folder is for another network: give the cfg that it was exported with.",
            )
