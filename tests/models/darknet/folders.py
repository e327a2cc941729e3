"""Lay out a network's weights as tkDNN's export does."""

import numpy as np


def write_tkdnn_folder(graph, folder):
    """Write the convolutions of a darknet graph."""
    (folder / "layers").mkdir(parents=True)
    for layer in graph.layers:
        if layer.type == "convolutional":
            conv, *rest = layer.nodes
            arrays = [tensor.values for tensor in conv.inputs[1:]]
            if rest and rest[0].op == "BatchNormalization":
                gamma, beta, mean, variance = (tensor.values for tensor in rest[0].inputs[1:])
                arrays += [beta, gamma, mean, variance]
            write_floats(folder / "layers" / f"c{layer.index}.bin", arrays)
    return folder


def write_floats(path, arrays):
    path.write_bytes(b"".join(np.asarray(array, "<f4").tobytes() for array in arrays))
