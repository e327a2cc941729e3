"""Account for the keys that no layer read: each is harmless, or else refused."""

from __future__ import annotations

import logging

from jedic.errors import InputError, suggest
from jedic.models.darknet.cfg import Section

log = logging.getLogger(__name__)


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These change what darknet computes, unless they have the value given.
_NOT_IMPLEMENTED = {
    "convolutional": {"binary": "0", "coordconv": "0", "numload": "0", "xnor": "0"},
    "maxpool": {"maxpool_zero_nonmax": "0"},
    "shortcut": {"alpha": "1", "beta": "1"},
    "softmax": {"tree": ""},
    "region": {"background": "0", "tree": ""},
    "Gaussian_yolo": {"yolo_point": "center"},
}
_UNLOADED = {"dontload": "0", "dontloadscales": "0"}  # leave a layer's weights at random

# Training, tracking and darknet's own scheduling.
_IDLE_AT_INFERENCE = _words("""
    absolute adam adversarial_lr angle aspect assisted_excitation attention augment_speed b1 b2
    badlabels_rejection_percentage batch bias_match bin_output blur burn_in burnin_update center
    class_scale clip cls_normalizer contrastive contrastive_color contrastive_jit_flip
    contrastive_neg_max coord_scale counters_per_class cutmix decay delta_normalizer dets_for_show
    dets_for_track dont_update dontsave dot dropblock dropblock_size dropblock_size_abs
    dropblock_size_rel dynamic_minibatch ema_alpha embedding_layer eps equidistant_point exposure
    flip focal_loss forced gamma gaussian_noise grad_centr hue ignore_thresh iou_loss iou_normalizer
    iou_thresh iou_thresh_kind jitter label_smooth_eps learning_rate learning_rate_min log
    loss_scale map mask_scale max max_batches max_chart_loss max_crop max_delta max_epochs max_ratio
    mean min_crop min_ratio mixup momentum mosaic mosaic_bound noloss noobj noobject_scale
    num_sigmas_reject_badlabels obj_normalizer object_scale objectness_smooth onlyforward
    optimized_memory policy power probability random ratio reorg rescore resize resize_step rotate
    saturation scales seq_scales sequential_subdivisions sgdr_cycle sgdr_mult shift show_details
    show_receptive_field sim_thresh smooth std step steps stopbackward stream stretch stretch_sway
    subdivisions sway thresh time_steps track track_ciou_norm track_history_size train_only_bn truth
    truth_thresh try_fix_nan type uc_normalizer unsupervised use_cuda_graph wait_stream
    weights_reject_freq workspace_size_limit_mb yolo_layer
""")
_IDLE_IN = {
    "contrastive": _words("classes temperature"),
    "convolutional": _words("reverse"),
    "cost": _words("scale"),
    "net": _words("inputs scale"),
    "region": _words("sqrt"),
}

# Read by some kind of layer. On another kind, darknet passes over them.
_MEANINGFUL = _words("""
    activation alpha anchors antialiasing atoms batch_normalize beta beta_nms binary cbn channels
    classes classfix coordconv coords crop_height crop_width dilation filters flipped from group_id
    groups height kappa layers letter_box mask maxpool_depth new_coords nms_kind noadjust num
    out_channels output pad padding reverse scale scale_wh scale_x_y share_index side size softmax
    spatial sqrt stride stride_x stride_y temperature weights_normalization weights_type width xnor
    yolo_point
""")
_MOSTLY_TRAINING = _words("contrastive cost detection dropout Gaussian_yolo net region yolo")


def check_unread_keys(section: Section) -> None:
    """Refuse what may change the result, and warn of what darknet also passes over."""
    neutral = {**_NOT_IMPLEMENTED.get(section.kind, {}), **_UNLOADED}
    for key in section.unread():
        if key in neutral:
            if not _is(section, key, neutral[key]):
                raise not_implemented(section, key)
        elif key in _IDLE_AT_INFERENCE or key in _IDLE_IN.get(section.kind, ()):
            continue
        elif key in _MEANINGFUL or section.kind in _MOSTLY_TRAINING:
            hint = "" if key in _MEANINGFUL else suggest(key, _MEANINGFUL | _IDLE_AT_INFERENCE)
            message = f"[{section.kind}] has no key {key}; as in darknet, it has no effect. {hint}"
            log.warning("%s: %s", section.place(key), message.rstrip())
        else:
            raise section.fault(
                "is not one of darknet's keys, so its effect is unknown.",
                suggest(key, _MEANINGFUL | _IDLE_AT_INFERENCE),
                "Correct that line, or remove it if it does not change the result.",
                key=key,
            )


def not_implemented(section: Section, key: str | None = None) -> InputError:
    return section.fault(
        "is not supported." if key is None else "changes the result and is not supported.",
        "Export the model to ONNX with the framework that trained it, and give jedic that.",
        key=key,
    )


def _is(section: Section, key: str, value: str) -> bool:
    if value.isdigit():
        return section.number(key, 0) == int(value)
    return (section.text(key) or "").lower() == value
