"""Examine this machine: what it has, what it lacks, and the command that fixes each lack."""

from __future__ import annotations

import platform
import subprocess
import sys
from importlib import import_module
from typing import Iterator, NamedTuple, Sequence

import numpy as np

from jedic import __version__
from jedic.board.cpu import offline_cores
from jedic.board.jetson import Board, fastest_power_mode, find_board, power_mode
from jedic.errors import Unavailable, first_line
from jedic.runtime.cuda.api import bindings, open_cuda
from jedic.runtime.cuda.nvrtc import compile_source
from jedic.runtime.cuda.regions import SOURCE
from jedic.runtime.host.libraries import check_onnxruntime, onnxruntime_version
from jedic.runtime.loaders import installed_backends
from jedic.runtime.machine import this_target
from jedic.runtime.tensorrt.library import RTX, TENSORRT, open_library
from jedic.targets import TARGETS, Target


class Finding(NamedTuple):
    subject: str
    state: str
    fixes: Sequence[str] = ()
    blocks: bool = False  # this Jetson cannot run bundles until it is fixed


def examine() -> Iterator[Finding]:
    board, target = find_board(), this_target()
    yield Finding("jedic", f"{__version__}, Python {platform.python_version()}")
    yield from _board(board)
    yield _cuda(board)
    yield from _nvrtc()
    yield _tensorrt("TensorRT", TENSORRT, board)
    if board is None:
        yield _tensorrt("TensorRT-RTX", RTX, board)
    yield _dla(target)
    yield _onnxruntime()
    yield _compiler()
    yield _opencv(board)
    if plug_ins := installed_backends():
        yield Finding("other back ends", ", ".join(sorted(plug_ins)))
    yield Finding("default target", f"{target} ({', '.join(target.devices)})")


def _board(board: Board | None) -> Iterator[Finding]:
    if board is None:
        yield Finding("board", f"not a Jetson ({platform.system()} {platform.machine()})")
        return
    if board.target is None:
        fix = "Use a Xavier, Orin or Thor, with JetPack 5.1 or later."
        yield Finding("board", f"{board.model}, which jedic does not support", [fix], blocks=True)
    elif board.is_guessed:
        fix = "For another module, compile with --target."
        yield Finding("board", f"taken for {board.target}, as the device tree is hidden", [fix])
    else:
        yield Finding("board", board.model)
    if board.l4t:
        release = ".".join(map(str, board.l4t))
        yield Finding("JetPack", f"{board.jetpack or 'of an unknown version'} (L4T {release})")
    else:
        yield Finding("JetPack", "unknown", ["Install it with: sudo apt install nvidia-jetpack"])
    yield _power()


def _power() -> Finding:
    mode, fastest = power_mode(), fastest_power_mode()
    if fastest is None:
        return Finding("power mode", mode or "unknown", ["Outside a container: sudo nvpmodel -q"])
    command = f"sudo nvpmodel -m {fastest.id} && sudo jetson_clocks"
    fixes = [] if mode == fastest.name else [f"For full speed, choose {fastest.name}: {command}"]
    return Finding("power mode", mode or "unknown", fixes)


def _cuda(board: Board | None) -> Finding:
    try:
        cuda = open_cuda()
    except Unavailable as absence:
        return _lack("CUDA", absence, board)
    state = (
        f"{cuda.name} (SM {cuda.capability}), driver for {cuda.driver_version}, "
        f"bindings for {cuda.bindings_version}"
    )
    return Finding("CUDA", state)


def _nvrtc() -> Iterator[Finding]:
    try:
        capability = open_cuda().capability
    except Unavailable:
        return
    try:
        compile_source(bindings("nvrtc"), SOURCE, capability)
    except Unavailable as absence:
        yield Finding(
            "NVRTC", f"images are resized on the CPU, as {absence.message}", absence.hints
        )
    else:
        yield Finding("NVRTC", "compiles the resize kernel")


def _tensorrt(subject: str, module: str, board: Board | None) -> Finding:
    try:
        return Finding(subject, open_library(module).trt.__version__)
    except Unavailable as absence:
        return _lack(subject, absence, board)


def _dla(target: Target) -> Finding:
    fitted = TARGETS[target.name].dla_cores
    if not fitted:
        return Finding("DLA cores", "none on this machine")
    try:
        open_library(TENSORRT).dla_cores()
    except Unavailable:
        return Finding("DLA cores", "unknown until TensorRT works")
    if not target.tensorrt_has_dla:
        fix = "For the DLA, flash JetPack 6, or on an AGX Orin 7.2.2 or later (sdkmanager)."
        return Finding("DLA cores", "none, as this TensorRT cannot drive the DLA", [fix])
    if not target.dla_cores:
        fixes = [
            "Install its libraries with: sudo apt install nvidia-l4t-dla-compiler nvidia-jetpack",
            "A container needs --runtime nvidia, and the user needs: sudo usermod -aG video $USER",
        ]
        return Finding("DLA cores", "none that TensorRT can see", fixes)
    return Finding("DLA cores", str(target.dla_cores))


def _onnxruntime() -> Finding:
    """It can abort whoever imports it, so another process does."""
    subject, install = "ONNX Runtime", "Install it with: pip install onnxruntime"
    if (version := onnxruntime_version()) is None:
        return Finding(subject, "not installed: nothing compiles or runs on the CPU", [install])
    try:
        check_onnxruntime()
    except Unavailable as absence:
        state = f"{version}, which would abort, as {offline_cores()} CPU cores are switched off"
        return Finding(subject, state, absence.hints)
    code = "import sys; sys.path[:] = sys.argv[1:]; import onnxruntime"
    command = [sys.executable, "-c", code, *sys.path]
    child = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if child.returncode:
        reason = child.stderr.strip().rpartition("\n")[2] or f"status {child.returncode}"
        return Finding(subject, f"{version}, which cannot be imported ({reason})", [install])
    return Finding(subject, version)


def _compiler() -> Finding:
    if fault := _import_fault("onnx") or _import_fault("onnx_graphsurgeon"):
        fix = "To compile or build here, run in jedic's source folder: pip install ."
        return Finding("compiler", f"{fault}: built bundles run, but none can be built", [fix])
    return Finding("compiler", "installed")


def _opencv(board: Board | None) -> Finding:
    if not (fault := _import_fault("cv2")):
        return Finding("OpenCV", sys.modules["cv2"].__version__)
    command = (
        "sudo apt install python3-opencv" if board else "pip install -U opencv-python-headless"
    )
    fixes = [f"Install it with: {command}"]
    if board and not np.__version__.startswith("1."):
        fixes.append(f"JetPack's is built for NumPy 1, not {np.__version__}: pip install 'numpy<2'")
    return Finding("OpenCV", f"{fault}: images cannot be read", fixes)


def _import_fault(module: str) -> str | None:
    try:
        import_module(module)
    except Exception as error:  # one that was built for another NumPy raises all kinds
        absent = isinstance(error, ModuleNotFoundError) and error.name == module
        return "not installed" if absent else f"cannot be imported ({first_line(error)})"
    return None


def _lack(subject: str, absence: Unavailable, board: Board | None) -> Finding:
    return Finding(subject, absence.message.rstrip("."), absence.hints, blocks=board is not None)
