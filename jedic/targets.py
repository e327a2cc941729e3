"""The machines that jedic compiles for, as data. A new board is a new row."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, replace
from typing import NamedTuple, Tuple

from jedic.errors import InputError, choose

Version = Tuple[int, ...]

_OPSETS = {(8, 5): 17, (10,): 20, (10, 13): 24, (11, 4): 25}  # by the TensorRT from which it holds


@dataclass(frozen=True)
class Dla:
    """What one generation of the DLA takes, beyond what TensorRT's rules give all of them."""

    name: str
    softmax: bool
    broadcasts: bool  # elementwise layers take two run-time tensors of different shapes
    subtracts_constants: bool
    slow_fp16: bool
    max_dimension: int = 8192
    max_batch: int = 4096
    buffer_banks: int = 15  # documented as 16, but an Orin refused a layer that needs exactly 16
    loadable_bytes: int = 2**30  # of internal tensors
    loadables_per_core: int = 16


XAVIER_DLA = Dla(
    "xavier", softmax=False, broadcasts=False, subtracts_constants=False, slow_fp16=False
)
ORIN_DLA = Dla("orin", softmax=True, broadcasts=True, subtracts_constants=True, slow_fp16=True)


class Peaks(NamedTuple):
    """Dense rates at the top power mode, in 10^12 operations a second."""

    gpu_int8: float  # FP16 has half of it
    gpu_fp32: float  # TF32, where there is that
    cuda_cores: float  # FP32 without the tensor cores
    dla_int8: float  # of one core
    gigabytes: float  # a second, of the memory that all share
    cache_megabytes: float  # the GPU's L2
    cpu_cores: int | None  # None: as many as this machine has


_DESKTOP = Peaks(102, 12.7, 12.7, 0, 360, 3, None)  # an unknown GPU is taken for an RTX 3060


@dataclass(frozen=True)
class Target:
    name: str
    peaks: Peaks = _DESKTOP
    # A Jetson's modules, each as the words that its device tree lists as `compatible`.
    modules: tuple[str, ...] = ()
    tensorrt: Version | None = None  # None where it is not known ahead of the build
    dla: Dla | None = None
    dla_cores: int = 0
    gpu: bool = True

    @property
    def jetson(self) -> bool:
        return bool(self.modules)

    @property
    def devices(self) -> tuple[str, ...]:
        cores = range(self.dla_cores if self.tensorrt_has_dla else 0)
        return (*(["gpu"] if self.gpu else []), *(f"dla{core}" for core in cores), "cpu")

    @property
    def tensorrt_has_dla(self) -> bool:
        """Jetson's TensorRT drives the DLA up to 10.7, and AGX Orin's again from 11.4.1."""
        if self.tensorrt is None:
            return False
        # "11.4" means the JetPack release, 11.4.1. Version 11.5.0 has no Jetson DLA.
        returned = self.tensorrt >= (11, 4) and self.tensorrt not in ((11, 4, 0), (11, 5, 0))
        return self.tensorrt < (10, 8) or (returned and self.name == "orin")

    @property
    def explicit_dla_int8(self) -> bool:
        """Tell whether INT8 on the DLA is written as Q/DQ nodes, and not as implicit scales."""
        return self.tensorrt is not None and self.tensorrt >= (11,)

    @property
    def newest_opset(self) -> float:
        """That its ONNX parser reads rightly. Where that is not known, the build finds out."""
        if self.tensorrt is None:
            return math.inf
        return max(opset for since, opset in _OPSETS.items() if self.tensorrt >= since)

    def __str__(self) -> str:
        """Return the name by which `find_target` gives this target back."""
        if self.tensorrt is None or self.tensorrt == TARGETS[self.name].tensorrt:
            return self.name
        return f"{self.name}@{'.'.join(map(str, self.tensorrt))}"


TARGETS = {
    target.name: target
    for target in (
        Target("cpu", gpu=False),
        Target(
            "xavier", Peaks(22.6, 1.4, 1.4, 5.7, 137, 0.5, 8), ("tegra194",), (8, 5), XAVIER_DLA, 2
        ),
        Target(
            "xavier-nx",
            Peaks(12, 0.85, 0.85, 4.5, 59.7, 0.5, 6),
            ("tegra194 p3668",),
            (8, 5),
            XAVIER_DLA,
            2,
        ),
        Target("orin", Peaks(85, 21, 5.3, 26, 204.8, 4, 12), ("tegra234",), (10, 3), ORIN_DLA, 2),
        Target(
            "orin-nx",
            Peaks(30, 7.5, 1.9, 10, 102.4, 2, 8),
            ("tegra234 p3767-0000", "tegra234 p3767-0001"),
            (10, 3),
            ORIN_DLA,
            2,
        ),
        Target(
            "orin-nx-super",
            Peaks(38, 9.6, 2.4, 20, 102.4, 2, 8),
            ("tegra234 p3767-0000 -super", "tegra234 p3767-0001 -super"),
            (10, 3),
            ORIN_DLA,
            2,
        ),
        Target("orin-nano", Peaks(20, 5, 1.3, 0, 68, 2, 6), ("tegra234 p3767",), (10, 3)),
        Target(
            "orin-nano-super",
            Peaks(33, 8.4, 2.1, 0, 102.4, 2, 6),
            ("tegra234 p3767 -super",),
            (10, 3),
        ),
        Target("thor", Peaks(517, 129, 8.1, 0, 273, 32, 14), ("tegra264",), (10, 13)),
        Target("gpu"),
        Target("rtx"),
    )
}


def find_target(spec: str) -> Target:
    """Return the target that `orin` or `orin@8.6` names."""
    name, at, version = spec.partition("@")
    target = TARGETS[choose("target", name, TARGETS)]
    if not at:
        return target
    if not target.gpu or target.name == "rtx":
        raise InputError(f"target {target.name} takes no TensorRT version.", f"Use: {target.name}")
    if re.fullmatch(r"[0-9]{1,2}(\.[0-9]{1,3}){1,3}", version.strip()):
        numbers = tuple(int(part) for part in version.split("."))[:3]
        if numbers >= (8, 5):
            return replace(target, tensorrt=numbers)
    raise InputError(
        f"{version!r} is not a TensorRT version that jedic supports (8.5 and later).",
        f"Write the target like this: {target.name}@8.6",
    )
