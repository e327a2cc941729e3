"""The layers without weights that pool, resample or rearrange one tensor."""

from __future__ import annotations

from typing import Sequence

import numpy as np
from onnx_graphsurgeon import Tensor

from jedic.ir.resampling import repeat_cells
from jedic.models.darknet.cfg import Section
from jedic.models.darknet.site import Site


def strides_of(section: Section) -> list[int]:
    stride = section.integer("stride", 1)
    return [section.integer("stride_y", stride), section.integer("stride_x", stride)]


def count_windows(
    site: Site, x: Tensor, size: int, padding: int, strides: Sequence[int]
) -> list[int]:
    """Return the height and width that a window gives. `padding` is that of both sides."""
    if min(x.shape[2:]) + padding < size:
        raise site.misfit(f"it is smaller than the {size}x{size} window", x)
    return [(n + padding - size) // stride + 1 for n, stride in zip(x.shape[2:], strides)]


def blur(site: Site, x: Tensor, kind: int, strides: Sequence[int]) -> Tensor:
    """Antialiasing: the layer ran at stride 1, and this low-pass filter takes its stride."""
    row = np.array([1, 1] if kind == 2 else [1, 2, 1], np.float32)
    size, pad, channels = len(row), len(row) - 2, x.shape[1]
    count_windows(site, x, size, 2 * pad, strides)
    site.check_table((channels, 1, size, size))
    kernel = np.tile(np.outer(row, row) / row.sum() ** 2, (channels, 1, 1, 1))
    return site.new.op(
        "Conv", x, kernel, kernel_shape=[size] * 2, strides=strides, pads=[pad] * 4, group=channels
    )


def maxpool(site: Site) -> Tensor:
    section, x = site.section, site.image()
    strides, blurred = strides_of(section), section.integer("antialiasing", 0, lowest=0)
    size, padding = _window(section)
    kept = section.integer("out_channels", 1)
    if not section.flag("maxpool_depth"):
        x = _pool(site, "MaxPool", x, size, padding, [1, 1] if blurred else strides)
        return blur(site, x, blurred, strides) if blurred else x
    if blurred:
        raise section.fault("does not go with maxpool_depth.", "Remove one.", key="antialiasing")
    return _largest_of_channels(site, x, kept)


def local_avgpool(site: Site) -> Tensor:
    return _pool(
        site, "AveragePool", site.image(), *_window(site.section), strides_of(site.section)
    )


def avgpool(site: Site) -> Tensor:
    return site.new.op("GlobalAveragePool", site.image())


def _window(section: Section) -> tuple[int, int]:
    size = section.integer("size", section.integer("stride", 1))
    return size, section.integer("padding", size - 1, lowest=0)


def _pool(site: Site, op: str, x: Tensor, size: int, padding: int, strides: list[int]) -> Tensor:
    """Darknet puts the odd cell of padding last. It is left out where no window reaches it."""
    before = padding // 2
    counts = count_windows(site, x, size, padding, strides)
    after = [
        max(before, (count - 1) * stride + size - before - n)
        for count, stride, n in zip(counts, strides, x.shape[2:])
    ]
    if max(after) >= size:
        raise site.section.fault(
            "leaves windows that hold nothing but padding.", "Make it smaller.", key="padding"
        )
    pads = [before, before, *after]
    return site.new.op(op, x, kernel_shape=[size, size], strides=strides, pads=pads)


def _largest_of_channels(site: Site, x: Tensor, kept: int) -> Tensor:
    """Channel c of the result is the largest of channels c, c + kept, c + 2 * kept and so on."""
    channels, height, width = x.shape[1:]
    if kept > channels:
        raise site.misfit(f"it has fewer channels than out_channels={kept}", x)
    if channels % kept:  # repeats fill the last round, and change no maximum
        x = site.new.op("Concat", x, site.channels(x, channels % kept, kept), axis=1)
    rounds = site.reshape(x, [x.shape[1] // kept, kept, height * width])
    return site.reshape(site.new.op("ReduceMax", rounds, axes=[1]), [kept, height, width])


def upsample(site: Site) -> Tensor:
    """Repeat each cell. With a negative stride, add up each block instead."""
    section, new, x = site.section, site.new, site.image()
    stride, scale = section.signed("stride", 2), section.number("scale", 1.0)
    if stride == 0:
        raise section.fault("gives nothing.", "Correct that line.", key="stride")
    if stride > 1:
        x = repeat_cells(new, x, stride, stride)
    elif stride < -1:
        require_blocks(site, x, -stride)
        x = new.op("AveragePool", x, kernel_shape=[-stride] * 2, strides=[-stride] * 2)
        scale *= stride**2
    return x if scale == 1 else new.op("Mul", x, scale)


def reorg(site: Site) -> Tensor:
    """[reorg3d] is SpaceToDepth, and [reorg] in reverse is DepthToSpace.

    The other two cases run the same loops with the sizes of the wrong side, which shuffles the
    values. Trained weights, YOLOv2's among them, depend on that.
    """
    new, x = site.new, site.image()
    stride, reverse = site.section.integer("stride", 1), site.section.flag("reverse")
    channels, height, width = x.shape[1:]
    block, legacy = stride * stride, site.section.kind == "reorg"
    if not reverse:
        require_blocks(site, x, stride)
    shuffles = legacy != reverse
    if channels % (multiple := (block if shuffles else 1) * (block if reverse else 1)):
        raise site.misfit(f"the channels must be a multiple of {multiple}", x)

    if not shuffles:
        return new.op("DepthToSpace" if reverse else "SpaceToDepth", x, blocksize=stride)
    if reverse:
        result = [channels // block, height * stride, width * stride]
        x = site.reshape(x, [stride, stride, result[0] // block * result[1], result[2]])
        return site.reshape(new.op("Transpose", x, perm=[0, 3, 1, 4, 2]), result)
    x = site.reshape(x, [channels // block * height, stride, width, stride])
    x = new.op("Transpose", x, perm=[0, 2, 4, 1, 3])
    return site.reshape(x, [channels * block, height // stride, width // stride])


def require_blocks(site: Site, x: Tensor, stride: int) -> None:
    if any(n % stride for n in x.shape[2:]):
        raise site.misfit(f"height and width must be multiples of {stride}", x)


def crop(site: Site) -> Tensor:
    """Keep the centre, and map 0 to 1 onto -1 to 1."""
    section, new, x = site.section, site.new, site.image()
    sizes = [section.integer("crop_height", 1), section.integer("crop_width", 1)]
    starts = [(n - size) // 2 for n, size in zip(x.shape[2:], sizes)]
    if min(starts) < 0:
        raise site.misfit("it is smaller than the crop", x)
    if sizes != list(x.shape[2:]):
        x = new.op("Slice", x, starts, [a + b for a, b in zip(starts, sizes)], [2, 3])
    return x if section.flag("noadjust") else new.op("Add", new.op("Mul", x, 2.0), -1.0)


def lrn(site: Site) -> Tensor:
    """Local response normalization. ONNX's LRN will not do.

    Darknet's running sum never takes in channel size // 2, yet lets go of it like the others.
    """
    section, new, x = site.section, site.new, site.image()
    size, channels = section.integer("size", 5), x.shape[1]
    site.check_table((channels, channels))
    window = np.tri(channels, k=size // 2, dtype=np.float32)
    window -= np.tri(channels, k=-((size + 1) // 2), dtype=np.float32)
    window[:, size // 2 : size // 2 + 1] -= 1
    kernel = (window * np.float32(section.number("alpha", 1e-4)))[:, :, None, None]
    kappa = np.full(channels, section.number("kappa", 1.0), np.float32)
    norms = new.op("Conv", new.op("Mul", x, x), kernel, kappa, kernel_shape=[1, 1])
    return new.op("Mul", x, new.op("Pow", norms, -section.number("beta", 0.75)))
