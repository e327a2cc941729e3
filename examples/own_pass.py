"""Write a pass, run it, compile the graph, and stream frames through the bundle."""

import numpy as np

import jedic


def mish_to_silu(graph: jedic.Graph) -> None:
    """Before: x * Tanh(Softplus(x)). After: x * Sigmoid(x)."""
    for tanh in graph.find("Tanh", where=lambda node: node.i().op == "Softplus"):
        with graph.replace(tanh) as new:  # the Softplus goes too, as nothing else reads it
            new.op("Sigmoid", tanh.i().inputs[0])


graph = jedic.load("zoo:shapes")
graph.apply(mish_to_silu)  # checks the graph afterwards
bundle = jedic.compile(graph, split="cpu:cpu", output="silu.jedic")

frames = ({"input": np.full(graph.inputs[0].shape, grey, np.float32)} for grey in (0.0, 0.5, 1.0))
with jedic.Pipeline(bundle) as pipeline:
    for outputs in pipeline.map(frames):
        print({name: array.shape for name, array in outputs.items()})
