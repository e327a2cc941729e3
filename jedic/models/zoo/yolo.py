"""The darknet detectors that JEDI runs.

Each has the layers of darknet's cfg in the same order, so it takes that cfg's weights.
"""

from __future__ import annotations

from typing import Any, Callable, Mapping, Sequence

from jedic.models.zoo.sketch import Sketch

# Widths and heights: in cells for [region], in pixels for [yolo].
_V2 = (0.57273, 0.677385, 1.87446, 2.06253, 3.33843, 5.47434, 7.88282, 3.52778, 9.77052, 9.16828)
_VOC = (1.3221, 1.73145, 3.19275, 4.00944, 5.05587, 8.09892, 9.47112, 4.84053, 11.2364, 10.0071)
_TINY = (10, 14, 23, 27, 37, 58, 81, 82, 135, 169, 344, 319)
_V3 = (10, 13, 16, 30, 33, 23, 30, 61, 62, 45, 59, 119, 116, 90, 156, 198, 373, 326)
_V4 = (12, 16, 19, 36, 40, 28, 36, 75, 76, 55, 72, 146, 142, 110, 192, 243, 459, 401)
_MASKS = {128: (0, 1, 2), 256: (3, 4, 5), 512: (6, 7, 8)}  # by the channels of a neck's level
_CSP_STAGES = ((128, 2), (256, 8), (512, 8), (1024, 4))  # channels, residual blocks


def yolov2(net: Sketch) -> None:
    net.conv(32, 3)
    ends = []
    for filters, more in ((64, 0), (128, 2), (256, 2), (512, 4), (1024, 4)):
        net.maxpool()
        net.conv(filters, 3)
        ends.append(net.alternate(filters // 2, filters, more))
    net.conv(1024, 3)
    coarse = net.conv(1024, 3)
    net.route(ends[3])
    net.conv(64)
    net.add("reorg", stride=2)
    net.join(coarse)
    net.conv(1024, 3)
    net.region(_V2)


def yolov2_tiny(net: Sketch) -> None:
    _tiny_backbone(net)
    net.conv(512, 3)
    net.region(_V2)


def yolov3_tiny(net: Sketch) -> None:
    _tiny_heads(net, _tiny_backbone(net), (0, 1, 2))


def yolov4_tiny(net: Sketch) -> None:
    net.conv(32, 3, 2)
    net.conv(64, 3, 2)
    for filters in (64, 128, 256):
        whole = net.conv(filters, 3)
        net.route(whole, groups=2, group_id=1)
        first = net.conv(filters // 2, 3)
        net.conv(filters // 2, 3)
        net.join(first)
        mixed = net.conv(filters)
        net.route(whole, mixed)
        net.maxpool()
    net.conv(512, 3)
    _tiny_heads(net, mixed, (1, 2, 3), scale_x_y=1.05, nms_kind="greedynms")


def _tiny_backbone(net: Sketch) -> int:
    """Return the last layer at stride 16."""
    ends = []
    for filters in (16, 32, 64, 128, 256, 512):
        ends.append(net.conv(filters, 3))
        net.maxpool(stride=1 if filters == 512 else 2)
    net.conv(1024, 3)
    return ends[4]


def _tiny_heads(net: Sketch, fine: int, fine_mask: Sequence[int], **options: object) -> None:
    neck = net.conv(256)
    net.yolo(512, _TINY, (3, 4, 5), **options)
    net.route(neck)
    net.upsample(128)
    net.join(fine)
    net.yolo(256, _TINY, fine_mask, **options)


def yolov3(net: Sketch) -> None:
    net.conv(32, 3)
    ends = {}
    for filters, blocks in ((64, 1), *_CSP_STAGES):
        net.conv(filters, 3, 2)
        ends[filters] = net.residuals(filters // 2, filters, blocks)
    for level in (512, 256, 128):
        neck = net.alternate(level, 2 * level, 5)
        net.yolo(2 * level, _V3, _MASKS[level])
        if level > 128:
            net.route(neck)
            net.upsample(level // 2)
            net.join(ends[level])


def yolov4(net: Sketch) -> None:
    net.activation = "mish"
    net.conv(32, 3)
    _csp_stage(net, 64, 64, 32, 1)
    ends = {n: _csp_stage(net, n, n // 2, n // 2, blocks) for n, blocks in _CSP_STAGES}
    net.activation = "leaky"
    scales = {128: 1.2, 256: 1.1, 512: 1.05}
    heads = {level: {"scale_x_y": scales[level], "nms_kind": "greedynms"} for level in scales}
    _plain_neck(net, ends, _V4, heads)


def yolov4_csp(net: Sketch) -> None:
    def mix(level: int, pyramid: bool = False) -> int:
        if not pyramid:
            net.conv(level)
        branch = net.fork(level)
        net.alternate(level, level, 3 if pyramid else 2)
        if pyramid:
            net.pyramid_pool()
        net.alternate(level, level, 2)
        net.join(branch)
        return net.conv(level)

    net.letterbox()
    net.activation = "mish"
    net.conv(32, 3)
    net.conv(64, 3, 2)
    net.residuals(32, 64, 1)
    ends = {n: _csp_stage(net, n, n // 2, n // 2, blocks) for n, blocks in _CSP_STAGES}
    mix(512, pyramid=True)
    head = {"scale_x_y": 2.0, "new_coords": 1, "nms_kind": "diounms"}
    _aggregate_paths(net, ends, mix, _V4, dict.fromkeys(_MASKS, head))


def _csp_stage(net: Sketch, filters: int, half: int, narrow: int, blocks: int) -> int:
    net.conv(filters, 3, 2)
    branch = net.fork(half)
    net.conv(half)
    net.residuals(narrow, half, blocks)
    net.conv(half)
    net.join(branch)
    return net.conv(filters)


def csresnext50_panet_spp(net: Sketch) -> None:
    net.conv(64, 7, 2)
    net.maxpool()
    ends = {}
    for filters, blocks in ((128, 3), (256, 3), (512, 5), (1024, 2)):
        activation = "linear" if filters in (256, 512) else "leaky"
        if filters > 128:
            net.conv(filters, 3, 2, groups=32)
        branch = net.fork(filters, activation=activation)
        net.conv(filters if filters > 128 else 64, activation=activation)
        for _ in range(blocks):
            start = net.last
            net.conv(filters)
            net.conv(filters, 3, groups=32)
            net.conv(filters, activation="linear")
            net.shortcut(start, "leaky")
        net.conv(filters)
        net.join(branch)
        ends[filters] = net.conv(2 * filters)
    _plain_neck(net, ends, _V3, {level: {} for level in _MASKS})


def _plain_neck(
    net: Sketch, ends: Mapping[int, int], anchors: Sequence[int], heads: Mapping[int, Any]
) -> None:
    net.alternate(512, 1024, 3)
    net.pyramid_pool()
    net.alternate(512, 1024, 3)
    _aggregate_paths(net, ends, lambda level: net.alternate(level, 2 * level, 5), anchors, heads)


def _aggregate_paths(
    net: Sketch,
    ends: Mapping[int, int],
    mix: Callable[[int], int],
    anchors: Sequence[int],
    heads: Mapping[int, Any],
) -> None:
    """PANet: up from the coarsest level through the backbone's `ends`, then down by the heads."""
    necks = {512: net.last}
    for level in (256, 128):
        from_above = net.upsample(level)
        net.route(ends[2 * level])
        net.conv(level)
        net.join(from_above)
        necks[level] = mix(level)
    for level in (128, 256, 512):
        neck = net.last
        net.yolo(2 * level, anchors, _MASKS[level], **heads[level])
        if level < 512:
            net.route(neck)
            net.conv(2 * level, 3, 2)
            net.join(necks[2 * level])
            mix(2 * level)


def densenet201_yolo(net: Sketch) -> None:
    net.conv(64, 7, 2)
    for blocks, filters in ((6, 128), (12, 256), (48, 512), (32, 1024)):
        net.maxpool()
        for _ in range(blocks):
            start = net.last
            net.alternate(128, 32, 2)
            net.join(start)
        net.conv(filters)
    net.conv(1024, 3)
    net.region(_VOC)
