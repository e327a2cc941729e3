"""What NVIDIA's sources leave open, and jedic had to decide without a board."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable, Iterator, Tuple

from jedic.doctor.probes import resources
from jedic.doctor.probes.backends import WithFallback, WithoutFallback
from jedic.doctor.probes.experiments import Experiment
from jedic.doctor.probes.probe import Answer, Probe, answer
from jedic.doctor.probes.sketches import ProbeModel, sketch
from jedic.targets import Target

Question = Tuple[str, str, Callable[[], Answer]]  # its id, its words, and how to ask it

_MIDDLE = "gpu:dla:gpu@tensor:a,tensor:b"
_SAME = "<pads = [1, 1, 1, 1]>"
_PRECISIONS = ("fp16", "int8")
_HALF = {"starts": [16], "ends": [32], "axes": [1]}

# From `c` to `d`.
_ACTIVATIONS = {
    "SiLU": "s = Sigmoid(c) d = Mul(c, s)",
    "Mish": "s = Softplus(c) t = Tanh(s) d = Mul(c, t)",
    "HardSwish": "d = HardSwish(c)",
}
_TIMED = {
    "Relu": "d = Relu(c)",  # for the others to be compared with
    "Transpose": "d = Transpose <perm = [0, 2, 3, 1]> (c)",
    "Slice": "h = Slice(c, starts, ends, axes) d = Concat <axis = 1> (h, h, h, h)",
    **_ACTIVATIONS,
}


def _between(body: str, **tensors: Any) -> ProbeModel:
    """Nodes from `a` to `b`. The GPU's layer on each side is the same, so that it is timed once."""
    body = f"a = Conv(x, first) {body} y = Conv(b, last)"
    return sketch(body, (1, 32, 16, 16), first=(32, 32, 1, 1), last=(32, 32, 1, 1), **tensors)


def _block(inner: str, size: int) -> ProbeModel:
    used = _HALF if "Slice" in inner else {}
    body = f"c = Conv {_SAME} (x, w) {inner} y = Conv(d, v)"
    return sketch(body, (1, 64, size, size), w=(64, 64, 3, 3), v=(64, 64, 1, 1), **used)


_PLAIN = _between(f"c = Conv {_SAME} (a, w) b = Relu(c)", w=(32, 32, 3, 3))
# Milliseconds of work for the fastest DLA, so that the host does not set the pace.
_HEAVY = sketch(
    f"a = Conv {_SAME} (x, w) b = Conv {_SAME} (a, w) y = Conv {_SAME} (b, w)",
    (1, 512, 24, 24),
    w=(512, 512, 3, 3),
)
_VIEWS = {
    "input-to-slice": _between(
        "h = Slice(a, starts, ends, axes) b = Conv(h, w)", w=(32, 16, 1, 1), **_HALF
    ),
    "input-to-concat": _between(
        "r = Relu(a) j = Concat <axis = 1> (a, r) b = Conv(j, w)", w=(32, 64, 1, 1)
    ),
    "output-of-slice": _between(
        "c = Conv(a, w) b = Slice(c, starts, ends, axes)",
        w=(64, 32, 1, 1),
        **{**_HALF, "ends": [48]},
    ),
    "output-of-concat": _between(
        "c = Conv(a, w) d = Conv(a, v) b = Concat <axis = 1> (c, d)",
        w=(16, 32, 1, 1),
        v=(16, 32, 1, 1),
    ),
}


def question_probes(target: Target) -> Iterator[Probe]:
    cores = [device for device in target.devices if device.startswith("dla")]
    for id, words, ask in (*_of_the_gpu(), *(_of_the_dla() if cores else ())):
        yield Probe("questions", id, partial(answer, words, ask))
    if len(cores) > 1:
        words = "Does a plan run on the core that it is loaded for, so that two are twice as fast?"
        ask = partial(resources.second_core, _HEAVY)
        yield Probe("questions", "second-core", partial(answer, words, ask))
    for what in ("engines", "contexts") if cores else ():
        words = f"Does each of the {what} on a core count against its limit on loadables?"
        ask = partial(resources.limit_on_loadables, sketch("y = Relu(x)"), what)
        yield Probe("questions", f"loadables-{what}", partial(answer, words, ask), exhausts=True)


def _of_the_gpu() -> Iterator[Question]:
    for precision in _PRECISIONS:
        yield (
            f"gpu-{precision}",
            "Do these CUDA bindings work with this driver, and does a plan run as a CUDA graph?",
            Experiment(_between("b = Relu(a)"), "gpu", precision),
        )
    yield "mapped-memory", "Does the CPU cache mapped memory?", resources.mapped_memory
    yield "alignment", "Is every allocation aligned as TensorRT demands?", resources.alignment


def _of_the_dla() -> Iterator[Question]:
    for precision in _PRECISIONS:
        middle = partial(Experiment, split=_MIDDLE, precision=precision)
        yield (
            f"dla-{precision}",
            "Does this TensorRT run the precision on the DLA, and does a GPU plan take its format?",
            middle(_PLAIN),
        )
        yield (
            f"without-fallback-{precision}",
            "Does a stage with the DLA's own formats build with direct I/O and no fallback?",
            middle(_PLAIN, backend=WithoutFallback),
        )
        yield (
            f"with-fallback-{precision}",
            "Is such a stage free of reformats when it is built with fallback?",
            middle(_PLAIN, backend=WithFallback),
        )
        for name, model in _VIEWS.items():
            words = "May a Slice or Concat lie at the edge of a DLA stage?"
            yield f"{name}-{precision}", words, middle(model)
    yield from _of_int8()
    for name, inner in _TIMED.items():
        yield (
            f"speed-of-{name.lower()}",
            f"How long do two INT8 convolutions take with {name} between them?",
            Experiment(_block(inner, 64), precision="int8", timed=True),
        )
    for sram, streams in ((1024, 1), (1024, 2), (512, 1), (512, 2)):
        options = {"dla_sram": sram, "streams": streams}
        yield (
            f"sram-{sram}-contexts-{streams}",
            "What do a second context, and half of the SRAM, do to a stage's time?",
            Experiment(_block(_TIMED["Relu"], 64), precision="int8", timed=True, options=options),
        )


def _of_int8() -> Iterator[Question]:
    for pad in (1, 3):
        body = f"a = Erf(x) b = Conv <pads = {[pad] * 4}> (a, w) y = Conv(b, last)"
        weights = {"w": (32, 3, 2 * pad + 1, 2 * pad + 1), "last": (32, 32, 1, 1)}
        yield (
            f"image-padding-{pad}",
            "Does an image enter as DLA_HWC4, and is an INT8 convolution right with this padding?",
            Experiment(sketch(body, (1, 3, 16, 16), **weights), _MIDDLE, "int8"),
        )
    for name, inner in _ACTIVATIONS.items():
        for scales, shared in (("own-scales", False), ("one-scale", True)):
            yield (
                f"{name.lower()}-{scales}",
                f"Which is closer in {name}: a scale for each factor of a product, or just one?",
                Experiment(_block(inner, 8), precision="int8", one_scale_for_products=shared),
            )
