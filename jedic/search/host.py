"""What pre- and post-processing cost the host, for a frame that has been decoded already."""

from __future__ import annotations

import math
from typing import NamedTuple

from jedic.apps import Application
from jedic.apps.tasks.kernel_check import kernel_can_serve
from jedic.board.cpu import available_cores
from jedic.bundle.manifest import Manifest
from jedic.runtime.intake import MOST_PRE_WORKERS
from jedic.targets import Target
from jedic.wording import about

USUAL_FRAME = 1920, 1080

# Of one EPYC core, rounded. The times under the GIL are from `python -m benchmarks host`.
_RESIZE_NS = 2.0  # for a pixel
_NORMALIZE_NS, _SCAN_NS = 0.4, 0.3  # for a value of the input, and of the output
_ANTIALIAS_NS, _ENLARGE_NS = 6.0, 3.0  # for a pixel of the frame: Pillow's filters, a class map
_COPY_NS = 0.03  # for a byte
_SCHEDULING_MS, _SUPPRESSING_MS = (0.1, 0.03), (0.1, 0.05)  # for a batch, and for each frame
_DECODING_MS = 0.1  # for a frame whose outputs the host decodes
# How many times longer a board's core takes. These are round figures: none has been measured.
_SLOWER = {"tegra194": 5.0, "tegra234": 3.5, "tegra264": 2.0}
_BUSY = 0.5  # of the time: a host that busy has little left for decoding, and for the user's code


class HostCost(NamedTuple):
    """The ms that one frame takes."""

    ms: float  # of all threads together
    serial_ms: float  # the part of that under the GIL, which no other core can share
    cores: int

    def fps(self, other_ms: float = 0) -> float:
        """`other_ms` is the time for which `cpu` stages take all cores, for each frame."""
        return 1e3 / max(self.serial_ms, self.ms / self.cores + other_ms)


def host_cost(
    app: Application, manifest: Manifest, target: Target, *, embedded: bool = False
) -> HostCost:
    """Price the work around a bundle, or with `embedded`, what --embed would leave of it."""
    embedding, is_detector = app.task.embedding, app.kind == "detection"
    has_tail = embedding.has_tail if embedding else embedded and is_detector
    outputs = 0 if has_tail else sum(tensor.nbytes for tensor in manifest.outputs)
    pixels = math.prod((embedding and embedding.frame_size) or USUAL_FRAME)
    if not app.takes_images:
        nanoseconds = (sum(tensor.nbytes for tensor in manifest.inputs) + outputs) * _COPY_NS
    elif _has_kernel(app, manifest) or (embedding and embedding.frame_size):
        nanoseconds = manifest.batch * pixels * 3 * _COPY_NS + outputs / 4 * _SCAN_NS
    else:
        width, height = app.preprocessor.scaled_size(*USUAL_FRAME)
        is_antialiased = app.preprocessor.settings.interpolation.startswith("pillow")
        resizing = pixels * _ANTIALIAS_NS if is_antialiased else width * height * _RESIZE_NS
        values = 0 if embedding or embedded else math.prod(app.layout[:3])
        nanoseconds = manifest.batch * (resizing + values * _NORMALIZE_NS) + outputs / 4 * _SCAN_NS
    nanoseconds += manifest.batch * pixels * _ENLARGE_NS if app.kind == "segmentation" else 0
    steps = [_SCHEDULING_MS, _SUPPRESSING_MS] if is_detector else [_SCHEDULING_MS]
    serial = sum(once / manifest.batch + each for once, each in steps)
    serial += _DECODING_MS if is_detector and not has_tail else 0
    slower = _SLOWER.get(target.modules[0].split()[0], 1) if target.jetson else 1
    cores = min(target.peaks.cpu_cores or available_cores(), MOST_PRE_WORKERS)
    return HostCost(slower * (nanoseconds / manifest.batch / 1e6 + serial), slower * serial, cores)


def _has_kernel(app: Application, manifest: Manifest) -> bool:
    """Tell whether the GPU will resize, and the host only copy each frame."""
    stage = manifest.stages[manifest.first_reader(manifest.image_input)]
    return "cpu" not in stage.devices and kernel_can_serve(app)


def record_host(app: Application, manifest: Manifest, target: Target) -> None:
    """Estimate a bundle from frame to result, and say when the host is what holds it back."""
    report = manifest.report
    fps, on_cpu = report.estimated_fps or 0, report.estimated_loads.get("cpu", 0) / manifest.batch
    host_fps = host_cost(app, manifest, target).fps(on_cpu)
    report.estimated_host_fps, report.estimated_end_to_end_fps = host_fps, min(fps, host_fps)
    if on_cpu or not app.takes_images:
        return
    advice = []
    if host_fps < fps:
        advice.append(f"The host is the bottleneck, at about {about(host_fps)} images/s.")
    if app.task.embedding is None and app.task.is_built_in:
        embedded = host_cost(app, manifest, target, embedded=True).fps()
        report.estimated_embedded_fps = min(fps, embedded)
        if fps > _BUSY * host_fps and embedded > host_fps:
            advice.append("--embed would take much of the host's work into the plan.")
    report.advice += [" ".join(advice)] if advice else []
