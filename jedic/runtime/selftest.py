"""Run a bundle's stored inputs on this machine, and compare every stage with the stored values."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import product
from typing import Collection, Mapping, Sequence

import numpy as np

from jedic.arrays import Array, relative_error, selection_error
from jedic.bundle.manifest import Manifest, TensorSpec
from jedic.bundle.reader import open_whole
from jedic.errors import JedicError
from jedic.files import StrPath
from jedic.runtime.driver import Driver
from jedic.runtime.loading import Loaded
from jedic.runtime.stepping import TIMEOUT, closing, run_stage

# Relative L2 errors. Rounding stays well below them; a wrong layout or scale gives about 1.
# An INT8 run rounds some values the other way than the stored one did, and each is a whole step.
TOLERANCES = {"fp32": 1e-3, "fp16": 5e-2, "int8": 0.25}

# Over the simulated error. That of FP16 rounds weights but few sums. That of INT8 is one run's
# noise, and two runs that round independently differ by 1.4 times as much.
_HEADROOM = {"fp32": 0, "fp16": 4, "int8": 2}
_MOST = 0.5


@dataclass(frozen=True)
class StageCheck:
    stage: int
    device: str
    tensor: str | None  # the output that is furthest off; None if none could be compared
    error: float
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


@dataclass(frozen=True)
class SelfTestResult:
    files: int  # whose hashes match
    checks: Sequence[StageCheck] = ()  # none if the bundle has no self-test
    is_reference: bool = False
    skipped: Sequence[str] = ()  # outputs that rounding may reorder or resize, such as NMS results

    def require_pass(self) -> None:
        for check in self.checks:
            if not check.passed:
                raise JedicError(
                    f"stage {check.stage} on {check.device} is the first to differ from the "
                    f"reference: {check.tensor!r} is off by {check.error:.3g} (relative L2), where "
                    f"{check.tolerance:.2g} is allowed.",
                    "Give that stage a higher --precision or another device, and compile again.",
                )


def verify(
    path: StrPath, *, plugins: Sequence[StrPath] = (), backend: str | None = None
) -> SelfTestResult:
    """Check the hashes, then run the self-test through every stream of every stage."""
    with open_whole(path) as bundle:
        manifest, expected = bundle.manifest, bundle.self_test()
        if expected is None:
            return SelfTestResult(len(manifest.files))
        loaded = Loaded(bundle, plugins=plugins, backend=backend)
    with closing(loaded) as driver:
        checks, skipped = _run(manifest, driver, expected, loaded.is_reference)
    return SelfTestResult(len(manifest.files), checks, loaded.is_reference, skipped)


def is_selection(tensor: TensorSpec, picked: Collection[str]) -> bool:
    """Tell whether a last bit can change the tensor altogether, as with indices or NMS results."""
    return (
        tensor.static_shape is None or np.dtype(tensor.dtype).kind != "f" or tensor.name in picked
    )


def _run(
    manifest: Manifest, driver: Driver, expected: Mapping[str, Array], is_reference: bool
) -> tuple[list[StageCheck], list[str]]:
    # Two, to show that each gets its own addresses.
    slots = [driver.new_slot(TIMEOUT) for _ in range(2)]
    worst: dict[tuple[int, str], StageCheck] = {}
    skipped: dict[str, None] = {}
    picked = manifest.self_test.selections if manifest.self_test else []
    for slot, turn in product(slots, range(max(map(len, driver.streams)))):
        for name, buffer in slot.inputs().items():
            buffer[...] = expected[name]
        tolerance = 0.0
        for index, (stage, streams) in enumerate(zip(manifest.stages, driver.streams)):
            stream = streams[turn % len(streams)]
            run_stage(stream, slot, TIMEOUT)
            tolerance = max(tolerance, _tolerance(manifest, index, stream.device, is_reference))
            errors = {}
            for spec in stage.outputs:
                if is_selection(spec, picked) and tolerance > TOLERANCES["fp32"]:
                    skipped[spec.name] = None
                    continue
                measure = selection_error if spec.name in picked else relative_error
                errors[spec.name] = measure(slot.peek(spec.name), expected[spec.name])
            tensor = max(errors, key=errors.__getitem__, default=None)
            check = StageCheck(index, stream.device, tensor, errors.get(tensor or "", 0), tolerance)
            key = (index, stream.device)
            worst[key] = max(worst.get(key, check), check, key=lambda c: c.error / c.tolerance)
    return [worst[key] for key in sorted(worst)], list(skipped)


def _tolerance(manifest: Manifest, index: int, device: str, is_reference: bool) -> float:
    stage, test = manifest.stages[index], manifest.self_test
    if stage.precision == "fp16" and (is_reference or device == "cpu"):
        return TOLERANCES["fp32"]
    simulated = test.rounding[index] if test and test.rounding else 0
    # The error of an earlier stage is still in it, and may have grown.
    precisions = (earlier.precision for earlier in manifest.stages[: index + 1])
    lowest = max(precisions, key=TOLERANCES.__getitem__)
    return max(TOLERANCES[stage.precision], min(_HEADROOM[lowest] * simulated, _MOST))
