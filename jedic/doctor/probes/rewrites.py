"""A model for each DLA rewrite. The board says whether it is needed, and whether it works."""

from __future__ import annotations

import re
from functools import partial
from typing import Iterator

from jedic.doctor.probes.experiments import Experiment
from jedic.doctor.probes.probe import Probe, answer
from jedic.doctor.probes.sketches import sketch

MISH = "s = Softplus(x) t = Tanh(s) y = Mul(x, t)"

# By the rewrite's name. Each is one that both generations of the DLA need.
PATTERNS = {
    "Mish from sigmoids": sketch(MISH),
    "GELU from a sigmoid": sketch(
        "a = Div(x, root) b = Erf(a) c = Add(b, one) d = Mul(x, c) y = Mul(d, half)",
        root=2**0.5,
        one=1.0,
        half=0.5,
    ),
    "HardSigmoid or HardSwish as scale and clip": sketch("y = HardSwish(x)"),
    "Clip as a clipped ReLU": sketch("y = Clip(x, low, high)", low=-2.0, high=0.5),
    "reordering as a convolution": sketch("y = SpaceToDepth <blocksize = 2> (x)"),
    "strided slice as a pool": sketch(
        "y = Slice(x, starts, ends, axes, steps)",
        starts=[1, 0],
        ends=[16, 16],
        axes=[2, 3],
        steps=[3, 2],
    ),
    "unequal shortcut as slice, add and concat": sketch(
        "a = Conv(x, w) p = Pad(x, pads) y = Add(a, p)",
        w=(16, 8, 1, 1),
        pads=[0, 0, 0, 0, 0, 8, 0, 0],
    ),
    "zero padding as a convolution": sketch("y = Pad(x, pads)", pads=[0, 0, 1, 2] * 2),
    "Resize by scales": sketch("y = Resize(x, , , sizes)", sizes=[1, 8, 32, 32]),
    "wide max pool as a chain": sketch(
        "y = MaxPool <kernel_shape = [13, 13], pads = [6, 6, 6, 6]> (x)"
    ),
    "average as small pools": sketch("y = GlobalAveragePool(x)", (1, 8, 26, 26)),
    "fully connected layer as a convolution": sketch(
        "f = Flatten(x) g = Gemm <transB = 1> (f, w) r = Relu(g) y = Reshape(r, shape)",
        (1, 8, 1, 1),
        w=(8, 8),
        shape=[1, 8, 1, 1],
    ),
    "transposed convolution without padding or groups": sketch(
        "y = ConvTranspose <group = 8, strides = [2, 2], pads = [1, 1, 1, 1]> (x, w)",
        w=(8, 1, 3, 3),
    ),
    "convolution in parts": sketch("y = Conv(x, w)", (1, 256, 3, 400), w=(8, 256, 3, 3)),
    "constant arithmetic as a scale": sketch("y = Div(x, k)", k=(8, 1, 1)),
    "broadcast as a resize": sketch("y = Mul(x, k)", k=(1, 1, 16, 16)),
    "Reshape set apart from a slice or concat": sketch(
        "a = Reshape(x, shape) y, y1 = Split <axis = 2> (a)", shape=[1, 2, 4, 256]
    ),
}


def rewrite_probes() -> Iterator[Probe]:
    for name, model in PATTERNS.items():
        stem = re.sub(r"\W+", "-", name.lower())
        for form, question, trial in (
            (
                "needed",
                "does the DLA take the model without it?",
                Experiment(model, as_written=True),
            ),
            ("fp16", "does the DLA take its result, and compute it rightly?", Experiment(model)),
            ("int8", "does that hold in INT8?", Experiment(model, precision="int8")),
        ):
            yield Probe("rewrites", f"{stem}-{form}", partial(answer, f"{name}: {question}", trial))
