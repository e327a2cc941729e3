"""Find out which target this machine is."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from jedic.board.jetson import find_board
from jedic.errors import Unavailable
from jedic.runtime.cuda.api import open_cuda
from jedic.runtime.loaders import installed_backends
from jedic.runtime.tensorrt.library import RTX, TENSORRT, Library, open_library
from jedic.targets import TARGETS, Target


def this_target() -> Target:
    """Return the best target that this machine can run."""
    board = find_board()
    if board is not None and board.target is not None:
        target = TARGETS[board.target]
        with suppress(Unavailable):  # `jedic doctor` says what to install
            library = open_library(TENSORRT)
            cores = min(target.dla_cores, library.dla_cores())
            return replace(target, tensorrt=_release(library), dla_cores=cores)
        return target
    try:
        cuda = open_cuda()
    except Unavailable:
        return TARGETS["cpu"]
    with suppress(Unavailable):
        return replace(TARGETS["gpu"], tensorrt=_release(open_library(TENSORRT)))
    with suppress(Unavailable):
        open_library(RTX).check_gpu(cuda.capability)
        return TARGETS["rtx"]
    return TARGETS["gpu" if installed_backends() else "cpu"]


def _release(library: Library) -> tuple[int, ...]:
    """From TensorRT 11, the patch level decides whether there is a DLA."""
    return library.version[: 3 if library.version >= (11,) else 2]
