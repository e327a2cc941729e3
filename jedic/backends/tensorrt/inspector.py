"""Find out what TensorRT made of each layer: its kernel, its device, and why."""

from __future__ import annotations

import json
import re
from typing import Collection, Iterable, List, Mapping, Sequence

import msgspec

from jedic.backends.backend import Built, Job
from jedic.bundle.plans import Fallback
from jedic.errors import JedicError
from jedic.runtime.tensorrt.engines import describe, deserialize
from jedic.runtime.tensorrt.library import Library
from jedic.runtime.tensorrt.log import Line
from jedic.wording import layer_ranges

_NO_WORK = ("NoOp", "Constant")
_DLA_COPIES = (" to nvm", " from nvm")
# TensorRT names a fused layer "a + b", "PWN(a, b)", or "{ForeignNode[first...last]}".
_SEPARATORS = re.compile(r"""\.\.\.|[\s,'"(){}\[\]]+|[:.](?=\s|$)""")
_LOGGED = re.compile(r"\[(Dla|Gpu)Layer\] (?:[A-Z_0-9]+: )?(.+?),?$")
_RANGE = re.compile(r"ForeignNode\[(.+?)\.\.\.(.+?)\]\}")
_ERROR_CODE = re.compile(r"^\d+:|Error Code \d+")


class _Tensor(msgspec.Struct, rename="pascal"):
    name: str


class EngineLayer(msgspec.Struct, rename="pascal"):
    """A layer of an engine, as the inspector describes it."""

    name: str
    layer_type: str
    metadata: str = ""  # from 8.6. The graph compiler's kernels name their nodes only here.
    inputs: List[_Tensor] = []
    outputs: List[_Tensor] = []

    @property
    def does_nothing(self) -> bool:
        return self.layer_type in _NO_WORK or self.name.endswith(" copy finish")

    def nodes_among(self, nodes: Collection[str]) -> list[str]:
        listed = [node for node in nodes if f"[ONNX Layer: {node}]" in self.metadata]
        return listed or _nodes_in(self.name, nodes)

    def numbers(self, layers: Mapping[str, int | None]) -> list[int]:
        """Return the user's layers whose work it does, given the layer of each node."""
        nodes = [] if self._copies else self.nodes_among(layers)
        return sorted({number for node in nodes if (number := layers[node]) is not None})

    def is_reformat(self, layers: Mapping[str, int | None]) -> bool:
        """Strong typing puts casts at the edges, and the graph compiler adds moves of its own."""
        is_added = bool(self.nodes_among(layers)) or self.layer_type == "kgen"
        return self._copies or (is_added and not self.numbers(layers))

    @property
    def _copies(self) -> bool:
        is_named = self.name.startswith("Reformatting ") or self.name.endswith(_DLA_COPIES)
        return is_named or self.layer_type == "Reformat"


def read_placement(library: Library, job: Job, plan: memoryview, lines: Sequence[Line]) -> Built:
    # The plan is the judge. The log, which lacks the reformats, serves if it cannot be read.
    logged = _logged_layers(job, lines)
    layers = engine_layers(describe(library, deserialize(library, plan, job.device))) or logged
    if not layers:
        raise JedicError(
            "neither the plan nor the log tells which layers run on the DLA.",
            "This is a fault in jedic. Please report it with the output of: jedic doctor",
        )
    on_dla = {layer.name for layer in (*layers, *logged) if layer.layer_type == "DLA"}
    fallbacks, reformats = [], []
    for layer in layers:
        if layer.name in on_dla or layer.does_nothing:
            continue
        if layer.is_reformat(job.layers):
            reformats.append(layer.name)
        else:
            reason = _reason(layer.nodes_among(job.layers), lines, job.on_gpu)
            numbers = layer.numbers(job.layers)
            fallbacks.append(Fallback(name=layer.name, layers=numbers, reason=reason))
    loadables = sum(layer.name in on_dla for layer in layers)
    return Built(plan, loadables, fallbacks, reformats, _only_copied(job.layouts, layers))


def blamed_nodes(lines: Sequence[Line], nodes: Iterable[str]) -> list[str]:
    """Return the nodes that a failed build names. A whole loadable tells nothing of any one."""
    text = " ".join(_ERROR_CODE.sub("", line.text) for line in lines if line.is_error)
    return [] if _RANGE.search(text) else _nodes_in(text, nodes)


def unimplemented_nodes(lines: Sequence[Line], nodes: Iterable[str]) -> list[str]:
    """Return the nodes that parsed but have no kernel, as NonMaxSuppression has none in RTX."""
    text = " ".join(line.text for line in lines if line.is_error)
    # The parser numbers the layers that it makes of one node.
    return [n for n in nodes if re.search(rf"\s{re.escape(n)}(_\d+)? has no runners", text)]


def layers_in_words(numbers: Iterable[int | None]) -> str:
    known = [number for number in numbers if number is not None]
    return layer_ranges(known) if known else "a layer that the build added"


def engine_layers(description: str) -> list[EngineLayer]:
    """Return none if the inspector's answer is unreadable, or has no details."""
    try:
        return msgspec.convert(json.loads(description, strict=False)["Layers"], List[EngineLayer])
    except (ValueError, KeyError, TypeError, msgspec.ValidationError):
        return []


def _logged_layers(job: Job, lines: Sequence[Line]) -> list[EngineLayer]:
    """10.3 has logged each layer of a loadable. If no loadable is named, the prediction holds."""
    logged = {match[2]: match[1] for line in lines if (match := _LOGGED.search(line.text))}
    on_dla = [name for name, device in logged.items() if device == "Dla"]
    loadables = [name for name in on_dla if "ForeignNode" in name]
    return [
        *(EngineLayer(name, "DLA") for name in loadables or on_dla[: max(job.stage.loadables, 1)]),
        *(EngineLayer(name, "") for name, device in logged.items() if device == "Gpu"),
    ]


def _only_copied(edges: Iterable[str], layers: Sequence[EngineLayer]) -> list[str]:
    """Return the edges that a reformat on the GPU is seen to read or write, and nothing else."""
    copied: dict[str, bool] = {}
    for layer in layers:
        for tensor in (*layer.inputs, *layer.outputs):
            copied[tensor.name] = copied.get(tensor.name, True) and layer.layer_type == "Reformat"
    return [name for name in edges if copied.get(name)]


def _nodes_in(text: str, nodes: Iterable[str]) -> list[str]:
    nodes = list(nodes)
    words = set(_SEPARATORS.split(text))
    found = {n for n in nodes if n in words or (_SEPARATORS.search(n) is not None and n in text)}
    for first, last in _RANGE.findall(text):
        if first in found and last in found:
            found.update(nodes[nodes.index(first) : nodes.index(last)])
    return [node for node in nodes if node in found]


def _reason(nodes: Sequence[str], lines: Sequence[Line], moved: Mapping[str, str]) -> str:
    reasons = [moved[node] for node in nodes if node in moved]
    reasons += [x.text for x in lines if x.severity == "WARNING" and _nodes_in(x.text, nodes)]
    return reasons[0] if reasons else "TensorRT gave no reason."
