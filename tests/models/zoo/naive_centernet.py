"""CenterNet in NumPy, written from the architecture's own recursive definition."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tests.models.darknet.folders import write_floats


def windows(x, size, stride, pad, fill=0.0):
    x = np.pad(x, [(0, 0), (pad, pad), (pad, pad)], constant_values=fill)
    return sliding_window_view(x, (size, size), axis=(1, 2))[:, ::stride, ::stride]


def relu(x):
    return np.maximum(x, 0)


def sample(x, rows, columns):
    """Interpolate bilinearly, with zeros outside."""
    total = 0
    for row in (np.floor(rows), np.floor(rows) + 1):
        for column in (np.floor(columns), np.floor(columns) + 1):
            inside = (row >= 0) & (row < x.shape[1]) & (column >= 0) & (column < x.shape[2])
            weight = (1 - abs(rows - row)) * (1 - abs(columns - column)) * inside
            total = total + weight * x[:, (row * inside).astype(int), (column * inside).astype(int)]
    return total


class CenterNet:
    """Draws each module's weights on the way, and writes them under the module's name."""

    def __init__(self, folder):
        self.folder, self.rng = folder, np.random.default_rng(0)

    def kernel(self, *shape):
        return (self.rng.random(shape, np.float32) - 0.5) * (12 / np.prod(shape[1:])) ** 0.5

    def finish(self, module, y, arrays, bias=False, batch_norm=True):
        own, beta, mean = self.rng.uniform(-0.3, 0.3, (3, len(y), 1, 1))
        gamma, variance = self.rng.uniform(0.8, 1.3, (2, len(y), 1, 1))
        if bias:
            y, arrays = y + own, [*arrays, own]
        if batch_norm:
            y = gamma * (y - mean) / np.sqrt(variance + 1e-5) + beta
            arrays = [*arrays, beta, gamma, mean, variance]
        write_floats(self.folder / f"{module.replace('.', '-')}.bin", arrays)
        return y

    def conv(self, module, x, filters, size, stride=1, batch_norm=True):
        kernel = self.kernel(filters, len(x), size, size)
        y = np.tensordot(kernel, windows(x, size, stride, size // 2), ([1, 2, 3], [0, 3, 4]))
        return self.finish(module, y, [kernel], not batch_norm, batch_norm)

    def block(self, module, x, filters, stride, residual):
        y = relu(self.conv(f"{module}.conv1", x, filters, 3, stride))
        return relu(self.conv(f"{module}.conv2", y, filters, 3) + residual)

    def tree(self, module, x, levels, filters, stride, level_root=False, children=()):
        bottom = windows(x, stride, stride, 0).max(axis=(3, 4))
        children = [*children, bottom] if level_root else list(children)
        if levels > 1:
            x1 = self.tree(f"{module}.tree1", x, levels - 1, filters, stride)
            return self.tree(f"{module}.tree2", x1, levels - 1, filters, 1, False, [*children, x1])
        if len(x) != filters:
            bottom = self.conv(f"{module}.project.0", bottom, filters, 1)
        x1 = self.block(f"{module}.tree1", x, filters, stride, bottom)
        x2 = self.block(f"{module}.tree2", x1, filters, 1, x1)
        gathered = np.concatenate([x2, x1, *children])
        return relu(self.conv(f"{module}.root.conv", gathered, filters, 1))

    def deformable(self, module, x, filters):
        steering = self.conv(f"{module}.conv.conv_offset_mask", x, 27, 3, batch_norm=False)
        kernel, y = self.kernel(filters, len(x), 3, 3) * 2, 0
        rows, columns = np.indices(x.shape[1:]) - 1
        for tap, (i, j) in enumerate(np.ndindex(3, 3)):
            moved = sample(x, rows + i + steering[2 * tap], columns + j + steering[2 * tap + 1])
            y = y + np.tensordot(kernel[:, :, i, j], moved / (1 + np.exp(-steering[18 + tap])), 1)
        return relu(self.finish(f"{module}.conv", y, [kernel], bias=True))

    def upsample(self, module, x, factor):
        channels, height, width = x.shape
        kernel = self.rng.uniform(0, 0.5, (channels, 2 * factor, 2 * factor))
        y = np.zeros((channels, (height + 1) * factor, (width + 1) * factor))
        for i, j in np.ndindex(height, width):
            y[:, i * factor : (i + 2) * factor, j * factor : (j + 2) * factor] += (
                kernel * x[:, i, j, None, None]
            )
        y = y[:, factor // 2 : -factor // 2, factor // 2 : -factor // 2]
        return self.finish(module, y, [kernel], bias=True, batch_norm=False)

    def aggregate(self, module, layers, start):
        for k, i in enumerate(range(start + 1, len(layers)), 1):
            filters, factor = len(layers[start]), layers[start].shape[1] // layers[i].shape[1]
            projected = self.deformable(f"{module}.proj_{k}", layers[i], filters)
            merged = self.upsample(f"{module}.up_{k}", projected, factor) + layers[i - 1]
            layers[i] = self.deformable(f"{module}.node_{k}", merged, filters)
        return layers[-1]

    def __call__(self, x, classes):
        x = relu(self.conv("base.base_layer.0", x, 16, 7))
        x = relu(self.conv("base.level0.0", x, 16, 3))
        x = relu(self.conv("base.level1.0", x, 32, 3, 2))
        layers = []
        for level, depth in zip((2, 3, 4, 5), (1, 2, 2, 1)):
            x = self.tree(f"base.level{level}", x, depth, 16 << level, 2, level_root=level > 2)
            layers.append(x)
        scales = [self.aggregate(f"dla_up.ida_{i}", layers, 2 - i) for i in range(3)]
        x = self.aggregate("ida_up", scales[::-1], 0)
        heads = {}
        for head, filters in {"hm": classes, "wh": 2, "reg": 2}.items():
            y = relu(self.conv(f"{head}.0", x, 256, 3, batch_norm=False))
            heads[head] = self.conv(f"{head}.2", y, filters, 1, batch_norm=False)
        heat = 1 / (1 + np.exp(-heads.pop("hm")))
        return {"hm": heat, "hm_max": windows(heat, 3, 1, 1).max(axis=(3, 4)), **heads}
