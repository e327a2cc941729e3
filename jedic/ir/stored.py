"""What jedic adds to a saved ONNX file: one JSON text under the metadata key "jedic".

The nodes themselves stay plain, so that any other tool can read the file.
"""

from __future__ import annotations

from typing import Any, Dict, List, Optional, Sequence, Tuple, Union

import msgspec
import onnx_graphsurgeon as gs

from jedic.errors import InputError
from jedic.ir.layers import LayerInfo
from jedic.ir.nodes import LAYER, TAG_PREFIX, tags, writes

KEY = "jedic"
FORMAT = 1


class _Version(msgspec.Struct):
    format: int


class _Stored(_Version):
    layers: List[Tuple[str, Optional[int]]]
    tags: Dict[str, Dict[str, Union[int, str]]]  # by the name of the node's first output
    metadata: Dict[str, Any]


def encode(nodes: Sequence[gs.Node], table: Sequence[LayerInfo], metadata: dict[str, Any]) -> str:
    by_output = {
        writes(node)[0].name: {key[len(TAG_PREFIX) :]: value for key, value in found.items()}
        for node in nodes
        if (found := tags(node))
    }
    stored = _Stored(FORMAT, [(info.type, info.alias) for info in table], by_output, metadata)
    return msgspec.json.encode(stored).decode()


def restore(text: str, nodes: Sequence[gs.Node]) -> tuple[list[LayerInfo], dict[str, Any]]:
    """Put the tags back on the nodes, and return the layer table and the metadata."""
    try:
        if (version := msgspec.json.decode(text, type=_Version).format) > FORMAT:
            raise InputError(
                f"the model was saved by a newer jedic (format {version}; this one reads "
                f"up to {FORMAT}).",
                "Upgrade jedic.",
            )
        stored = msgspec.json.decode(text, type=_Stored)
    except msgspec.DecodeError as error:
        raise InputError(
            f"the model's {KEY!r} metadata is damaged: {error}.",
            "Convert the model again, or delete that metadata entry.",
        ) from None
    for node in nodes:
        for tensor in writes(node)[:1]:
            for key, value in stored.tags.get(tensor.name, {}).items():
                if TAG_PREFIX + key != LAYER or isinstance(value, int):
                    node.attrs[TAG_PREFIX + key] = value
    return [LayerInfo(*entry) for entry in stored.layers], stored.metadata
