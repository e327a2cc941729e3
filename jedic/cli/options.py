"""Options that several commands share."""

from __future__ import annotations

from pathlib import Path
from types import SimpleNamespace
from typing import Any, List, Optional

from typer import Argument, Option
from typing_extensions import Annotated, get_type_hints

Text = Optional[str]
Texts = Optional[List[str]]

Model = Annotated[str, Argument(metavar="MODEL", help="x.onnx, x.cfg or zoo:NAME.")]
Weights = Annotated[
    Optional[Path], Option(help="Darknet weights or a tkDNN folder. Default: x.weights.")
]
InputShape = Annotated[
    Texts, Option(metavar="[NAME:]1x3x416x416", help="Fix an input's shape. Repeatable.")
]
Batch = Annotated[Optional[int], Option(help="Frames in each batch.")]
Classes = Annotated[Optional[int], Option(help="The number of classes of a zoo network.")]
Target = Annotated[
    Text,
    Option(
        metavar="NAME",
        help="cpu, gpu, rtx, xavier, xavier-nx, orin, orin-nx, orin-nano or thor; orin@8.6 also "
        "names the TensorRT version. Default: this machine.",
    ),
]
Split = Annotated[
    Text,
    Option(
        metavar="SPEC", help="Devices and cuts, like gpu:dla0+dla1:gpu@layer30,layer79, or auto."
    ),
]
Precision = Annotated[
    Text, Option(metavar="P", help="fp32, fp16 or int8; or one for each stage, like int8:fp16.")
]
Pin = Annotated[
    Texts, Option(metavar="LAYERS=DEVICE", help="Hold layers to a device: 10-20=gpu. Repeatable.")
]
Exact = Annotated[bool, Option("--exact", help="Never approximate an activation for the DLA.")]
Profile = Annotated[
    Optional[Path], Option(help="Measurements from jedic tune, to correct the estimates with.")
]
MaxLatency = Annotated[
    Optional[float], Option(metavar="MS", help="With --split auto: the longest a frame may take.")
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


def type_hints(function: Any) -> dict[str, Any]:
    """Return a function's annotations as objects, and otherwise as they were written."""
    # Given the function itself, Python 3.8 would wrap those with a default of None in Optional.
    holder = SimpleNamespace(__annotations__=function.__annotations__)
    return get_type_hints(holder, function.__globals__, include_extras=True)
