"""The options of `compile`. Each is declared once: as a keyword, a flag, and a recipe's key."""

from __future__ import annotations

import math
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from typing import Any, Callable, Iterator, NamedTuple, Sequence

from jedic import limits
from jedic.errors import InputError, choose
from jedic.files import StrPath
from jedic.mapping import PRECISIONS, Mapping, Split, StageOptions, assign, parse_split
from jedic.progress import Progress, no_progress
from jedic.targets import TARGETS, Dla, Target, find_target

AUTO = "auto"
CALIBRATION_METHODS = ("downstream", "mse", "percentile", "entropy", "max")

_MOST_CANDIDATES = 3839  # TensorRT's TopK gives 3840, and a tail asks for one more than it keeps

Reader = Callable[[str, Any], Any]  # from a flag's name and what it was given, to the value


class Flag(NamedTuple):
    help: str
    kind: type  # as the command line takes it. A list or a dict is a flag that can be repeated
    metavar: str | None
    read: Reader | None
    stage_field: str | None  # if it has a value for each stage; `read` then takes one of them


def _option(
    help: str,
    kind: type = str,
    metavar: str | None = None,
    read: Reader | None = None,
    *,
    default: Any = None,
    stage_field: str | None = None,
) -> Any:
    flag = Flag(help, kind, metavar, _switch if kind is bool else read, stage_field)
    return field(default=default, metadata={"flag": flag})


def _of_stages(name: str, help: str, metavar: str, read: Reader) -> Any:
    each = "for all stages, or for each, joined by colons"
    return _option(f"{help}: {each}.", str, metavar, read, stage_field=name)


def _whole(lowest: int, highest: int) -> Reader:
    return partial(limits.whole_number, lowest=lowest, highest=highest)


def _one_of(what: str, choices: Sequence[str]) -> Reader:
    return lambda flag, value: choose(what, str(value), choices)


def _or_auto(read: Reader) -> Reader:
    return lambda flag, value: AUTO if _is_auto(value) else read(flag, value)


def _is_auto(value: Any) -> bool:
    return str(value).strip().lower() == AUTO


def _switch(flag: str, value: Any) -> bool:
    words = ["true", "false", "yes", "no", "1", "0"]
    return words.index(choose(f"{flag} value", str(value), words)) % 2 == 0


def _amount(least: float, hint: str) -> Reader:
    def read(flag: str, value: Any) -> float:
        with suppress(TypeError, ValueError):
            if float(value) >= least:
                return float(value)
        raise InputError(f"{flag} cannot be {value}.", hint)

    return read


def _target(flag: str, value: Any) -> Any:
    find_target(value)
    return value


def _text(flag: str, value: Any) -> str:
    return str(value)


def _split(flag: str, value: Any) -> Split:
    return parse_split(str(value))


def _batch(flag: str, value: Any) -> int:
    with suppress(ValueError):  # so that a number is not quoted as text
        value = int(value) if isinstance(value, str) else value
    return limits.whole_number(flag, value, 1, limits.BATCH)


def _sram(flag: str, value: Any) -> int:
    if (kib := limits.whole_number(flag, value, 4, 4096)) & (kib - 1):
        raise InputError(f"{flag} cannot be {value}.", "Give a power of two, in KiB.")
    return kib


def _frame_size(flag: str, given: Any) -> tuple[int, int]:
    size = limits.width_and_height(given)
    if size is None or math.prod(size) > limits.IMAGE_PIXELS:
        raise InputError(
            f"{flag} cannot be {given!r}.", "Give the width and height, like 1920x1080."
        )
    return size


@dataclass(frozen=True)
class Recipe:
    """What decides a bundle's stages, besides the model and the calibration data."""

    target: str | None = _option(
        f"{', '.join(TARGETS)}; orin@8.6 also names the TensorRT version. Default: this machine.",
        metavar="NAME",
        read=_target,
    )
    split: Any = _option(
        "Devices and cuts, like gpu:dla0+dla1:gpu@layer30,layer79, or auto.",
        metavar="SPEC",
        read=_or_auto(_split),
    )
    precision: Any = _of_stages(
        "precision", "fp32, fp16, int8 or auto", "P", _one_of("precision", PRECISIONS)
    )
    streams: Any = _of_stages(
        "streams", "Batches that a stage works on at once", "N", _whole(1, limits.STREAMS)
    )
    aux_streams: Any = _of_stages(
        "aux_streams", "TensorRT's auxiliary streams", "N", _whole(0, limits.STREAMS)
    )
    dla_sram: Any = _of_stages("dla_sram", "The DLA's SRAM", "KIB", _sram)
    cuda_graphs: Any = _option("Launch GPU stages as CUDA graphs.", bool, stage_field="cuda_graph")
    batch: Any = _option("Frames in each batch, or auto.", str, "N", _or_auto(_batch))
    buffers: int | None = _option(
        "Batches that can be in flight.", int, read=_whole(1, limits.BUFFERS)
    )
    input_shape: Any = _option("Fix an input's shape.", list, "[NAME:]1x3x416x416")
    classes: int | None = _option(
        "The number of classes of a zoo network.", int, read=_whole(1, limits.TENSOR_ELEMENTS)
    )
    pin: Any = _option("Pin layers to a device: 10-20=gpu.", list, "LAYERS=DEVICE")
    layer_precision: Any = _option("Set layers' precision: 0-3=fp16.", list, "LAYERS=P")
    fp16_fallback: Any = _option(
        "Layers to take out of INT8: 0-3,9. The accuracy check adds what it must.", list, "LAYERS"
    )
    max_loss: float | None = _option(
        "The accuracy that INT8 may lose. Default: 0.1 for a classifier, 0.133 for a detector.",
        float,
        read=_amount(0, "Give 0 or more, like 0.01."),
    )
    calibration_method: str | None = _option(
        f"{', '.join(CALIBRATION_METHODS)}. Default: the first.",
        read=_one_of("calibration method", CALIBRATION_METHODS),
    )
    exact: bool = _option(
        "Neither approximate activations for the DLA, nor reconstruct weights for INT8.",
        bool,
        default=False,
    )
    strict: bool = _option(
        "Refuse to move any layer off the device that it was given.", bool, default=False
    )
    max_loadables: int | None = _option(
        "Loadables to use on each DLA core, to leave room for others.",
        int,
        read=_whole(1, limits.STAGES),
    )
    embed: bool = _option(
        "Pre- and post-process in the graph: uint8 in, the top results out.", bool, default=False
    )
    frame_size: Any = _option(
        "Embed the resize too, for frames of this size.", str, "WxH", _frame_size
    )
    top_k: int | None = _option(
        "How many results --embed keeps. Default: 1000 boxes, or 5 classes.",
        int,
        "K",
        _whole(1, _MOST_CANDIDATES),
    )
    backend: str | None = _option(
        "For cpu stages, openvino or onnxruntime. For the others, a name or module:Class.",
        metavar="NAME",
        read=_text,
    )
    workspace: int | None = _option(
        "TensorRT's workspace.", int, "MIB", _whole(1, limits.WORKSPACE_MIB)
    )
    verify: bool = _option(
        "Compare the stages with the source model, and store a self-test. Default: on.",
        bool,
        default=True,
    )
    app: str | None = _option("Pre- and post-processing: a name, or module:Class.", read=_text)
    preprocess: Any = _option(
        "How images are scaled: imagenet, inception, clip, unit or bytes; or Hugging Face's "
        "preprocessor_config.json or timm's config.json. compile finds those beside the model.",
        metavar="NAME|FILE",
    )
    app_options: Any = _option("An option of the application.", dict, "KEY=VALUE")
    names: Any = _option("Class names: one on each line, or a data.yaml.", Path)

    def mapping(self, target: Target, *, int8: bool = False) -> Mapping:
        """Without a split, the main device runs it all. With `int8`, that is the default."""
        split = self.split or Split([target.devices[:1]])
        stages: list[dict[str, Any]] = [
            {"precision": "int8"} if int8 else {} for _ in split.devices
        ]
        for name, stage_field in OF_STAGES.items():
            if len(values := stage_values(name, getattr(self, name))) not in (1, len(stages)):
                raise InputError(
                    f"{flag_of(name)} gives {len(values)} values, but the split has "
                    f"{len(stages)} stage(s).",
                    "Give one value, or one for each stage joined by ':'.",
                )
            for stage, value in zip(stages, values * len(stages)):
                stage.update({} if value is None else {stage_field: value})
        return assign(split, target, stages)

    def dla(self, target: Target) -> Dla | None:
        """Return the DLA with only as much room as --max-loadables leaves."""
        if target.dla is None or self.max_loadables is None:
            return target.dla
        room = _whole(1, target.dla.loadables_per_core)("--max-loadables", self.max_loadables)
        return replace(target.dla, loadables_per_core=room)


@dataclass(frozen=True)
class Options(Recipe):
    """What the user asked for: a recipe that may leave things to the search, and the files."""

    output: StrPath | None = _option("Default: ./x.jedic.", Path, "BUNDLE")
    recipe: StrPath | None = _option(
        "Take options from a file, such as BUNDLE/recipe.yaml. A flag overrides it.", Path, "FILE"
    )
    weights: StrPath | None = _option(
        "Darknet weights or a tkDNN folder. Default: x.weights.", Path
    )
    calibration: Any = _option(
        "For INT8: images (a folder or list), arrays, or a TensorRT cache.", Path
    )
    validation: Any = _option("Images on which to check INT8. Default: the calibration's.", Path)
    annotations: StrPath | None = _option("Their labels, to check by mAP or top-1.", Path)
    max_latency: float | None = _option(
        "With --split auto or --batch auto: the longest a frame may take.",
        float,
        "MS",
        _amount(1e-300, "Give milliseconds, like 33."),
    )
    profile: StrPath | None = _option(
        "Measurements from jedic tune, to correct the estimates with.", Path
    )
    plugins: Sequence[StrPath] = _option(
        "A library of custom operators, for TensorRT or ONNX Runtime.", list, "LIBRARY", default=()
    )
    timing_cache: StrPath | None = _option("TensorRT's timing cache.", Path)
    dump_passes: StrPath | None = _option("Save the graph after each pass.", Path, "DIR")
    progress: Progress = no_progress
    # Of the file that `recipe` names:
    architecture: str | None = None
    lines: dict[str, int] = field(default_factory=dict)  # of the options that it gave

    def __post_init__(self) -> None:
        settle = partial(object.__setattr__, self)
        for name, flag in FLAGS.items():  # now, as loading a model may already run it
            with self.locating(name):
                if (value := getattr(self, name)) is None or flag.read is None:
                    continue
                if flag.stage_field is None:
                    settle(name, flag.read(flag_of(name), value))
                elif not (name == "precision" and self.any_precision):
                    stage_values(name, value)
        if self.any_precision and self.split is None:
            settle("split", AUTO)
        if self.frame_size or self.top_k:
            settle("embed", True)
        for name in OF_STAGES if self.split == AUTO else ():
            with self.locating(name):
                if len(each_stage(getattr(self, name))) > 1:
                    raise InputError(
                        f"{flag_of(name)} gives a value for each stage, but the stages are still "
                        "to be chosen.",
                        "Give one value for all, or name the stages with --split.",
                    )

    @property
    def any_precision(self) -> bool:
        return _is_auto(self.precision)

    @property
    def latency_limit(self) -> float:
        return self.max_latency or math.inf

    def first_recipe(self) -> Recipe:
        """Return what holds until the search decides: the main device, and INT8 for auto."""
        given = {name: getattr(self, name) for name in OF_A_RECIPE}
        given.update({name: None for name in ("split", "batch") if given[name] == AUTO})
        return Recipe(**{**given, "precision": "int8" if self.any_precision else self.precision})

    @contextmanager
    def locating(self, *names: str, if_named: bool = False) -> Iterator[None]:
        """Add its place to an error about one of these options, if a recipe's file gave that.

        With `if_named`, the error may be about something else, unless it names the flag.
        """
        try:
            yield
        except InputError as error:
            text = str(error) if if_named else error.message
            named = [x for x in names if flag_of(x) in text] or ([] if if_named else names)
            lines = sorted(self.lines[x] for x in named if x in self.lines)
            if not lines or error.message.startswith(f"{self.recipe}, line"):
                raise
            place = f"{self.recipe}, line {' or '.join(map(str, lines))}"
            raise InputError(f"{place}: {error.message}", *error.hints) from None


FLAGS: dict[str, Flag] = {x.name: x.metadata["flag"] for x in fields(Options) if x.metadata}
OF_A_RECIPE = tuple(each.name for each in fields(Recipe))
OF_ONE_MODEL = (
    "split", "weights", "names", "pin", "layer_precision", "fp16_fallback", "max_latency",
    "profile", "recipe",
)  # fmt: skip
OF_A_COMPARISON = (
    "weights", "input_shape", "classes", "app", "preprocess", "app_options", "names", "plugins",
    "backend",
)  # fmt: skip
OF_STAGES = {name: flag.stage_field for name, flag in FLAGS.items() if flag.stage_field}


def flag_of(keyword: str) -> str:
    """Return an option as it is typed."""
    name = {"plugins": "plugin", "app_options": "app_option"}.get(keyword, keyword)
    return f"--{name.replace('_', '-')}"


def stage_values(keyword: str, given: Any) -> list[Any]:
    """Read an option of the stages. None stands for a stage's default."""
    read: Any = FLAGS[keyword].read
    return [None if x in (None, "") else read(flag_of(keyword), x) for x in each_stage(given)]


def each_stage(given: Any) -> Sequence[Any]:
    """Split an option of the stages, which is a list or joined by colons."""
    if given is None or isinstance(given, (list, tuple)):
        return given or [None]
    return [part.strip() for part in str(given).split(":")]


def keywords_of(mapping: Mapping) -> dict[str, Any]:
    """Return the options that give this mapping. What all stages share is said once."""
    keywords: dict[str, Any] = {"split": mapping.split}
    usual = StageOptions(precision="fp32").options()
    for name, stage_field in OF_STAGES.items():
        values = [getattr(stage, stage_field) for stage in mapping.stages]
        is_left_out = name not in ("precision", "streams") and set(values) == {usual[stage_field]}
        keywords[name] = None if is_left_out else values if len(set(values)) > 1 else values[0]
    return keywords
