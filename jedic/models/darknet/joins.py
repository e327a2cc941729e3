"""The layers that read earlier layers."""

from __future__ import annotations

from functools import reduce

import numpy as np
from onnx_graphsurgeon import Tensor

from jedic.arrays import Array
from jedic.ir.resampling import repeat_cells
from jedic.models.darknet.activations import activate
from jedic.models.darknet.site import Site

_WEIGHT_TYPES = ("none", "per_feature", "per_layer", "per_channel")
_NORMALIZATIONS = ("none", "relu", "avg_relu", "softmax")


def route(site: Site) -> Tensor:
    """Join layers by channel, or one of `groups` equal parts of each."""
    section, sources = site.section, site.sources("layers")
    groups, group = section.integer("groups", 1), section.integer("group_id", 0, lowest=0)
    if group >= groups:
        raise section.fault(f"must be below groups={groups}.", "It counts from 0.", key="group_id")
    parts: list[Tensor] = []
    for source in map(site.image, sources) if len(sources) > 1 else sources:
        if parts and _size(source) != _size(parts[0]):
            raise site.misfit("their heights and widths differ", parts[0], source)
        share, rest = divmod(source.shape[1], groups)
        if rest:
            raise site.misfit(f"{groups} groups do not divide the channels", source)
        parts.append(site.channels(source, group * share, (group + 1) * share))
    return site.new.op("Concat", *parts, axis=1) if len(parts) > 1 else parts[0]


def shortcut(site: Site) -> Tensor:
    """Add earlier layers onto the previous one, whose shape the result keeps."""
    x, sources = site.image(), [site.image(source) for source in site.sources("from")]
    factors = _shortcut_weights(site, 1 + len(sources), x.shape[1])
    terms = [x]
    for source in sources:
        if _size(source) != _size(x) and (factors is not None or len(sources) > 1):
            raise site.misfit("their heights and widths differ", x, source)
        source = site.channels(source, 0, min(x.shape[1], source.shape[1]))
        terms.append(_resample(site, source, x))
    if factors is not None:
        terms = [site.new.op("Mul", t, f[:, : t.shape[1]]) for t, f in zip(terms, factors)]
    return activate(site, reduce(lambda total, term: _add_onto(site, total, term), terms))


def _shortcut_weights(site: Site, terms: int, channels: int) -> Array | None:
    """Return each term's factors, shaped (1, channels or 1, 1, 1) and normalized."""
    kind = site.section.word("weights_type", "none", _WEIGHT_TYPES)
    normalization = site.section.word("weights_normalization", "none", _NORMALIZATIONS)
    if kind == "none":
        return None
    shape = terms, 1, channels if kind == "per_channel" else 1, 1, 1
    site.check_table(shape)
    factors = site.take(factors=shape)["factors"]
    if normalization == "none":
        return factors
    with np.errstate(all="ignore"):  # weights that are not finite are refused once all are read
        if normalization == "softmax":
            factors = np.exp(factors - factors.max(axis=0))
        else:
            factors = np.maximum(factors, np.float32(1e-3))  # darknet's "relu" stops short of 0
        normalized: Array = factors / (factors.sum(axis=0) + np.float32(1e-4))
    return normalized


def _resample(site: Site, source: Tensor, x: Tensor) -> Tensor:
    """Bring `source` to the height and width of `x`, as the original darknet does.

    It reads a larger source at a stride, and adds a smaller one at a stride.
    """
    new, have, want = site.new, _size(source), _size(x)
    if have == want or (site.network.is_yolor and have == [1, 1]):  # PyTorch broadcasts
        return source
    down, up = have[1] // want[1], want[1] // have[1]
    if (down, up) != (have[0] // want[0], want[0] // have[0]):
        raise site.misfit("their heights and widths are not in one proportion", x, source)
    if down:
        return new.op("Slice", source, [0, 0], [n * down for n in want], [2, 3], [down, down])
    site.check_table(want)
    corners = np.zeros((1, 1, have[0] * up, have[1] * up), np.float32)
    corners[..., ::up, ::up] = 1
    spread = new.op("Mul", repeat_cells(new, source, up, up), corners)
    rest = [a - b for a, b in zip(x.shape, spread.shape)][2:]
    return new.op("Pad", spread, [0] * 6 + rest) if any(rest) else spread


def _add_onto(site: Site, total: Tensor, term: Tensor) -> Tensor:
    """Add a term to the channels that it has. The others pass through."""
    shared, channels = term.shape[1], total.shape[1]
    added = site.new.op("Add", site.channels(total, 0, shared), term)
    if shared == channels:
        return added
    return site.new.op("Concat", added, site.channels(total, shared, channels), axis=1)


def sam(site: Site) -> Tensor:
    x, source = site.image(), sole_source(site)
    if list(x.shape) != list(source.shape):
        raise site.misfit("their shapes differ", x, source)
    return activate(site, site.new.op("Mul", source, x))


def scale_channels(site: Site) -> Tensor:
    """The previous layer holds a factor for each channel or, with scale_wh, for each position."""
    factors, source = site.image(), sole_source(site)
    by_position = site.section.flag("scale_wh")
    needed = [1, *_size(source)] if by_position else [source.shape[1], 1, 1]
    if list(factors.shape[1:]) != needed:
        each = "position" if by_position else "channel"
        raise site.misfit(f"the first must be one factor for each {each}", factors, source)
    return activate(site, site.new.op("Mul", source, factors))


def sole_source(site: Site) -> Tensor:
    first, *others = site.sources("from")
    if others:
        raise site.section.fault("must name one layer.", "Correct that line.", key="from")
    return site.image(first)


def _size(tensor: Tensor) -> list[int]:
    return list(tensor.shape[2:])  # a constant's shape is a tuple
