"""Cut an ONNX file in two with another tool: PEER MODEL FIRST SECOND INPUTS CROSSING OUTPUTS.

Each is told which tensors cross the cut, which jedic has to find out, and none checks its result.
"""

from __future__ import annotations

import sys
from typing import Sequence, Tuple

Part = Tuple[str, Sequence[str], Sequence[str]]  # its file, inputs and outputs


def polygraphy(model: str, parts: Sequence[Part]) -> None:
    """What `polygraphy surgeon extract` does, but with the model loaded once for both parts."""
    from polygraphy.backend.onnx import extract_subgraph, infer_shapes, onnx_from_path, save_onnx
    from polygraphy.common import TensorMetadata

    def described(names: Sequence[str]) -> TensorMetadata:
        metadata = TensorMetadata()
        for name in names:
            metadata.add(name, dtype=None, shape=None)
        return metadata

    loaded = onnx_from_path(model)
    if not loaded.graph.value_info:
        loaded = infer_shapes(loaded)
    for path, inputs, outputs in parts:
        save_onnx(extract_subgraph(loaded, described(inputs), described(outputs)), path)


def extract_model(model: str, parts: Sequence[Part]) -> None:
    import onnx.utils

    for path, inputs, outputs in parts:
        onnx.utils.extract_model(model, path, list(inputs), list(outputs), check_model=False)


def load_and_save(model: str, parts: Sequence[Part]) -> None:
    """No cut at all: the least that any tool pays for passing the weights through protobuf."""
    import onnx

    onnx.save(onnx.load(model), parts[0][0])


PEERS = {peer.__name__: peer for peer in (polygraphy, extract_model, load_and_save)}

if __name__ == "__main__":
    peer, model, first, second, *tensors = sys.argv[1:]
    inputs, crossing, outputs = (names.split(",") for names in tensors)
    PEERS[peer](model, [(first, inputs, crossing), (second, crossing, outputs)])
