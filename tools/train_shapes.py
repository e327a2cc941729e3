"""Train `zoo:shapes` on generated pictures, and write its darknet weights.

    pip install torch
    python tools/train_shapes.py

It takes about fifteen minutes on one core. The network is read from shapes.cfg.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from jedic.apps.evaluation.demo_dataset import NAMES, paint

CFG = Path(__file__).resolve().parents[1] / "jedic/models/zoo/shapes.cfg"
SEED = 2**20  # apart from the small seeds that the demo and the tests are scored on
BATCH = 16
ANCHOR_REACH = 1.6  # an anchor learns the shapes that are within this factor of its size


def read_sections(path):
    sections = []
    for line in path.read_text().splitlines():
        if line.startswith("["):
            sections.append({"type": line.strip("[]")})
        elif "=" in line:
            key, value = line.split("=")
            sections[-1][key] = value
    return sections


def numbers(text):
    return [int(word) for word in text.split(",")]


class Network(nn.Module):
    """The kinds of darknet layer that shapes.cfg uses."""

    def __init__(self, sections):
        super().__init__()
        self.sections = sections
        self.convolutions = nn.ModuleDict()
        channels = []
        for index, section in enumerate(sections):
            count = channels[-1] if channels else 3
            if section["type"] == "convolutional":
                self.convolutions[str(index)] = convolution(count, section)
                count = int(section["filters"])
            elif section["type"] == "route":
                count = sum(channels[source] for source in numbers(section["layers"]))
            channels.append(count)

    def forward(self, x):
        """Return each [yolo] section with the tensor that feeds it."""
        outputs, heads = [], []
        for index, section in enumerate(self.sections):
            kind = section["type"]
            if kind == "convolutional":
                x = self.convolutions[str(index)](x)
            elif kind == "route":
                x = torch.cat([outputs[source] for source in numbers(section["layers"])], 1)
            elif kind == "shortcut":
                x = x + outputs[int(section["from"])]
            elif kind == "maxpool":
                x = functional.max_pool2d(x, int(section["size"]), 1, int(section["size"]) // 2)
            elif kind == "upsample":
                x = functional.interpolate(x, scale_factor=int(section["stride"]))
            else:
                heads.append((section, x))
            outputs.append(x)
        return heads

    def darknet_weights(self, images_seen):
        arrays = []
        for layer in self.convolutions.values():
            if len(layer) == 1:
                arrays += [layer[0].bias, layer[0].weight]
            else:
                conv, norm, _ = layer
                arrays += [norm.bias, norm.weight, norm.running_mean, norm.running_var, conv.weight]
        header = np.array([0, 2, 5, images_seen, 0], "<i4").tobytes()
        return header + b"".join(array.detach().numpy().astype("<f4").tobytes() for array in arrays)


def convolution(channels, section):
    filters, size, stride = (int(section[key]) for key in ("filters", "size", "stride"))
    is_head = "batch_normalize" not in section
    conv = nn.Conv2d(channels, filters, size, stride, size // 2, bias=is_head)
    if is_head:
        conv.bias.data.view(-1, 5 + len(NAMES))[:, 4] = -4  # nearly every cell is empty
        return nn.Sequential(conv)
    return nn.Sequential(conv, nn.BatchNorm2d(filters), nn.Mish())


def make_examples(random, count, side):
    """Return pictures at the network's size, and rows of class, centre and size in its pixels."""
    pictures, labels = torch.empty(count, 3, side, side, dtype=torch.uint8), []
    for index in range(count):
        painted = int(random.integers(side, 3 * side))
        picture, shapes = paint(random, painted, painted)
        pixels = torch.from_numpy(picture).permute(2, 0, 1)[None].float()
        resized = functional.interpolate(pixels, side, mode="bilinear", align_corners=True)
        pictures[index] = resized[0].round()
        rows = torch.tensor([[kind, x + w / 2, y + h / 2, w, h] for kind, (x, y, w, h) in shapes])
        rows[:, 1:] *= side / painted
        labels.append(rows)
    return pictures, labels


def draw_batch(random, pictures, labels):
    """Return mirrored and recoloured examples, and their labels led by the picture's index."""
    chosen = random.integers(len(pictures), size=BATCH)
    x, side = pictures[chosen][:, random.permutation(3)] / 255, pictures.shape[-1]
    rows = torch.cat([functional.pad(labels[j], (1, 0), value=i) for i, j in enumerate(chosen)])
    for axis, column in ((3, 2), (2, 3)):
        if random.random() < 0.5:
            x, rows[:, column] = x.flip(axis), side - rows[:, column]
    if random.random() < 0.5:
        x, rows = x.transpose(2, 3), rows[:, [0, 1, 3, 2, 5, 4]]
    return x.contiguous(memory_format=torch.channels_last), rows


def head_loss(section, raw, rows, side):
    """Return the loss of one head: IoU for boxes, cross entropy for objectness and classes."""
    anchors = torch.tensor(numbers(section["anchors"])).view(-1, 2)[numbers(section["mask"])]
    stride, spread = side / raw.shape[-1], float(section["scale_x_y"])
    raw = raw.unflatten(1, (len(anchors), -1))
    misfit = (rows[:, None, 4:] / anchors).log().abs().amax(2)
    shape, anchor = torch.nonzero(misfit < np.log(ANCHOR_REACH), as_tuple=True)
    picture, kind, centre, size = rows[shape].split([1, 1, 2, 2], 1)
    cell = (centre / stride).long()
    place = picture[:, 0].long(), anchor, cell[:, 1], cell[:, 0]
    found = raw.permute(0, 1, 3, 4, 2)[place]

    found_centre = (cell + found[:, :2].sigmoid() * spread - (spread - 1) / 2) * stride
    found_size = found[:, 2:4].exp() * anchors[anchor]
    low = torch.maximum(found_centre - found_size / 2, centre - size / 2)
    high = torch.minimum(found_centre + found_size / 2, centre + size / 2)
    shared = (high - low).clamp(min=0).prod(1)
    iou = shared / (found_size.prod(1) + size.prod(1) - shared)

    occupied = torch.zeros_like(raw[:, :, 4]).index_put(place, torch.tensor(1.0))
    classes = functional.one_hot(kind[:, 0].long(), len(NAMES)).float()
    entropy = functional.binary_cross_entropy_with_logits
    objectness = entropy(raw[:, :, 4], occupied, reduction="sum")
    return (
        4 * (1 - iou).sum() + objectness + entropy(found[:, 5:], classes, reduction="sum")
    ) / BATCH


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=12000)
    parser.add_argument("--pictures", type=int, default=8000)
    parser.add_argument("--output", type=Path, default=CFG.with_suffix(".weights"))
    options = parser.parse_args()

    torch.set_num_threads(1)
    torch.manual_seed(SEED)
    random = np.random.default_rng(SEED)
    net, *sections = read_sections(CFG)
    side = int(net["width"])
    pictures, labels = make_examples(random, options.pictures, side)
    network = Network(sections).to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 8e-3, options.steps, pct_start=0.1)
    for step in range(options.steps):
        x, rows = draw_batch(random, pictures, labels)
        loss = sum(head_loss(section, raw, rows, side) for section, raw in network(x))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % 250 == 0:
            print(f"step {step}: loss {loss.item():.2f}", flush=True)
    options.output.write_bytes(network.darknet_weights(options.steps * BATCH))


if __name__ == "__main__":
    main()
