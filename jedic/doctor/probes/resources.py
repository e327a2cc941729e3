"""Questions about running plans: memory, the second DLA core, and the limit on loadables."""

from __future__ import annotations

import timeit
from contextlib import ExitStack, closing

import numpy as np

from jedic.arrays import Array
from jedic.bundle.reader import Bundle
from jedic.doctor.probes.backends import Probing
from jedic.doctor.probes.experiments import compiled, measure
from jedic.doctor.probes.probe import Answer, Facts, rounded
from jedic.doctor.probes.sketches import ProbeModel
from jedic.errors import JedicError
from jedic.runtime.cuda.api import open_cuda
from jedic.runtime.cuda.cuda_driver import CudaDriver
from jedic.runtime.cuda.memory import Heap, pinned_array
from jedic.runtime.dla_ledger import LIMIT
from jedic.runtime.programs import StreamProgram
from jedic.runtime.stepping import run_stage

_ALIGNMENT = 256
_ODD_SIZES = (1, 100, 1000, 5000, 70_000)
_CACHED_BYTES = 1 << 19  # fits the caches of every Jetson's CPU
_UNCACHED_FACTOR = 3
_TIMEOUT = 30.0


def mapped_memory() -> Answer:
    """Post-processing reads results in place, which is only wise if the CPU caches them."""
    mapped = _gigabytes_a_second(pinned_array(open_cuda(), [_CACHED_BYTES], "uint8", _CACHED_BYTES))
    plain = _gigabytes_a_second(np.ones(_CACHED_BYTES, np.uint8))
    found = {
        "cached": mapped > plain / _UNCACHED_FACTOR,
        "mapped_gb_s": mapped,
        "plain_gb_s": plain,
    }
    return Answer({"cached": True}, found)


def alignment() -> Answer:
    cuda = open_cuda()
    pinned = [pinned_array(cuda, [size], "uint8", size) for size in _ODD_SIZES]
    with closing(Heap(cuda)) as heap:
        addresses = {
            "device": [heap.allocate(size) for size in _ODD_SIZES],
            "mapped": [cuda.mapped_address(array.ctypes.data) for array in pinned],
        }
    found = {kind: all(x % _ALIGNMENT == 0 for x in own) for kind, own in addresses.items()}
    return Answer(dict.fromkeys(found, True), found)


def second_core(model: ProbeModel) -> Answer:
    estimated, measured = [], []
    for split, streams in (("dla0", 2), ("dla0+dla1", 4)):
        with compiled(model.graph(), [], [], split=split, streams=streams) as bundle:
            estimated.append(bundle.manifest.report.estimated_fps or 0)
            measured.append(measure(bundle, None).fps)
    return Answer(*({"speedup": rounded(two / one)} for one, two in (estimated, measured)))


def limit_on_loadables(model: ProbeModel, what: str) -> Answer:
    """Run as many "engines", or "contexts" of one engine, as the limit allows, and one more."""
    predicted = {f"runs_{count}": count <= LIMIT for count in (LIMIT, LIMIT + 1)}
    found: Facts = {}
    with compiled(model.graph(), [], [], split="dla0") as bundle:
        for count in (LIMIT, LIMIT + 1):
            try:
                _run_on_each(bundle, *((count, 1) if what == "engines" else (1, count)))
            except JedicError as error:
                found.update({f"runs_{count}": False, "reason": error.message})
                break
            found[f"runs_{count}"] = True
    return Answer(predicted, found)


def _run_on_each(bundle: Bundle, engines: int, contexts: int) -> None:
    """A pipeline would keep to the limit, so this drives the streams itself."""
    (stage,) = bundle.manifest.stages
    plan = bundle.path / stage.plans["dla"].file
    with ExitStack() as loaded:
        programs = [
            loaded.enter_context(closing(Probing().load(plan, stage, "dla0", ())))
            for _ in range(engines)
        ]
        streams = [StreamProgram("dla0", program) for program in programs] * contexts
        driver = CudaDriver(bundle.manifest, [streams], loaded.close, False, False)
        with closing(driver):
            slot = driver.new_slot(_TIMEOUT)
            for stream in driver.streams[0]:
                run_stage(stream, slot, _TIMEOUT)


def _gigabytes_a_second(array: Array) -> float:
    return rounded(array.nbytes / min(timeit.repeat(array.copy, number=1, repeat=20)) / 1e9)
