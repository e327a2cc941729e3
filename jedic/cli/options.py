"""Options that several commands share."""

from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Any, Callable, Dict, List, Optional

from typer import Argument, Option
from typing_extensions import Annotated

from jedic.mapping import Flag, stage_flags
from jedic.targets import TARGETS

Command = Callable[..., None]

Text = Optional[str]
Texts = Optional[List[str]]
File = Optional[Path]
Number = Optional[int]
Switch = Optional[bool]

Model = Annotated[str, Argument(metavar="MODEL", help="x.onnx, x.cfg or zoo:NAME.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
BundleArgument = Annotated[Path, Argument(metavar="BUNDLE", help="A compiled bundle.")]
PluginOption = Annotated[
    Optional[List[Path]],
    Option(
        "--plugin",
        metavar="LIBRARY",
        help="A library of custom operators, for TensorRT or ONNX Runtime. Repeatable.",
    ),
]
BackendOption = Annotated[
    Text,
    Option(
        metavar="NAME",
        help="For cpu stages, openvino or onnxruntime. For the others, a name or module:Class.",
    ),
]


def _stage_option(flag: Flag) -> Any:
    if flag.metavar is None:
        return Annotated[Switch, Option(help=f"{flag.help}.")]
    each = "for all stages, or for each, joined by colons"
    return Annotated[Text, Option(metavar=flag.metavar, help=f"{flag.help}: {each}.")]


OF_STAGES = {flag.keyword: _stage_option(flag) for flag in stage_flags().values()}

# The option for each keyword of `jedic.compile`, whose own defaults apply.
OF_COMPILE: Dict[str, Any] = {
    "output": Annotated[
        File, Option("--output", "-o", metavar="BUNDLE", help="Default: ./x.jedic.")
    ],
    "split": Annotated[
        Text,
        Option(
            metavar="SPEC",
            help="Devices and cuts, like gpu:dla0+dla1:gpu@layer30,layer79, or auto.",
        ),
    ],
    "target": Annotated[
        Text,
        Option(
            metavar="NAME",
            help=f"{', '.join(TARGETS)}; orin@8.6 also names the TensorRT version. Default: this "
            "machine.",
        ),
    ],
    **OF_STAGES,
    "weights": Annotated[
        File, Option(help="Darknet weights or a tkDNN folder. Default: x.weights.")
    ],
    "input_shape": Annotated[
        Texts, Option(metavar="[NAME:]1x3x416x416", help="Fix an input's shape. Repeatable.")
    ],
    "batch": Annotated[Number, Option(help="Frames in each batch.")],
    "classes": Annotated[Number, Option(help="The number of classes of a zoo network.")],
    "buffers": Annotated[Number, Option(help="Batches that can be in flight.")],
    "pin": Annotated[
        Texts,
        Option(metavar="LAYERS=DEVICE", help="Hold layers to a device: 10-20=gpu. Repeatable."),
    ],
    "exact": Annotated[
        Switch,
        Option(
            "--exact",
            help="Neither approximate activations for the DLA, nor refit weights for INT8.",
        ),
    ],
    "strict": Annotated[
        Switch,
        Option("--strict", help="Refuse to move any layer off the device that it was given."),
    ],
    "max_loadables": Annotated[
        Number, Option(help="Loadables to use on each DLA core, to leave room for others.")
    ],
    "max_latency": Annotated[
        Optional[float],
        Option(metavar="MS", help="With --split auto: the longest a frame may take."),
    ],
    "profile": Annotated[
        File, Option(help="Measurements from jedic tune, to correct the estimates with.")
    ],
    "calibration": Annotated[
        File, Option(help="For INT8: images (a folder or list), arrays, or a TensorRT cache.")
    ],
    "calibration_method": Annotated[
        Text, Option(help="downstream (default), mse, percentile, entropy or max.")
    ],
    "validation": Annotated[
        File, Option(help="Images on which to check INT8. Default: the calibration's.")
    ],
    "annotations": Annotated[File, Option(help="Their labels, to check by AP or top-1.")],
    "max_loss": Annotated[
        Optional[float], Option(help="Lift layers to FP16 until INT8 loses no more than this.")
    ],
    "layer_precision": Annotated[
        Texts, Option(metavar="LAYERS=P", help="Set layers' precision: 0-3=fp16. Repeatable.")
    ],
    "app": Annotated[Text, Option(help="Pre- and post-processing: a name, or module:Class.")],
    "app_options": Annotated[
        Texts, Option("--app-option", metavar="KEY=VALUE", help="An option of it. Repeatable.")
    ],
    "names": Annotated[File, Option(help="Class names: one on each line, or a data.yaml.")],
    "embed": Annotated[
        Switch,
        Option("--embed", help="Pre- and post-process in the graph: bytes in, the best few out."),
    ],
    "frame_size": Annotated[
        Text, Option(metavar="WxH", help="Embed the resize too, for frames of this size.")
    ],
    "top_k": Annotated[
        Number,
        Option(
            metavar="K", help="How many results --embed keeps. Default: 1000 boxes, or 5 classes."
        ),
    ],
    "backend": BackendOption,
    "plugins": PluginOption,
    "workspace": Annotated[Number, Option(metavar="MIB", help="TensorRT's workspace.")],
    "timing_cache": Annotated[File, Option(help="TensorRT's timing cache.")],
    "verify": Annotated[
        Switch,
        Option(
            help="Compare the stages with the source model, and store a self-test. Default: on."
        ),
    ],
    "dump_passes": Annotated[File, Option(metavar="DIR", help="Save the graph after each pass.")],
}


def taking(*keywords: str) -> Callable[[Command], Command]:
    """Add these options of `compile` to a command. Its `**` keywords get those that were given."""

    def extended(command: Command) -> Command:
        @wraps(command)
        def with_given(**values: Any) -> None:
            given = {k: v for k, v in values.items() if v is not None or k not in keywords}
            if "app_options" in given:
                from jedic.apps.tasks.options import parse_options

                given["app_options"] = parse_options(given["app_options"])
            command(**given)

        *own, _ = signature(command).parameters.values()
        added = [
            Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=OF_COMPILE[name])
            for name in keywords
        ]
        with_given.__signature__ = Signature([*own, *added])  # type: ignore[attr-defined]
        with_given.__annotations__ = {each.name: each.annotation for each in (*own, *added)}
        return with_given

    return extended


def flag(keyword: str) -> str:
    """Return an option as it is typed."""
    name = {"plugins": "plugin", "app_options": "app_option"}.get(keyword, keyword)
    return f"--{name.replace('_', '-')}"
