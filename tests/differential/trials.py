"""Take one random network through the compiler, and hold each result to ONNX Runtime's."""

import numpy as np

import jedic
from jedic.passes import simplify
from jedic.passes.dla.rewrites import rewrite_for_dla
from jedic.passes.legalization import legalize
from jedic.targets import TARGETS
from tests.differential.blocks import random_network
from tests.graphs import noise, run_bundle, run_onnx, save

EXACT, APPROXIMATE = 2e-4, 2e-2  # of an output's largest value
MAPPINGS = (
    {"target": "orin", "split": "dla", "exact": True},
    {"target": "orin", "split": "dla"},
    {"target": "xavier", "split": "dla", "exact": True},
    {"target": "xavier", "split": "dla:gpu"},
    {"target": "orin", "split": "gpu:dla0+dla1"},
    {"target": "cpu"},
    {"target": "cpu", "split": "cpu:cpu"},
)


def assert_close(found, expected, tolerance):
    assert list(found) == list(expected)
    for name, value in expected.items():
        margin = tolerance * max(abs(value).max(), 1)
        assert found[name].shape == value.shape, name
        np.testing.assert_allclose(found[name], value, rtol=0, atol=margin, err_msg=name)


def run_trial(seed, folder):
    """Return the names of the DLA's rewrites that were applied."""
    model = random_network(seed)
    path = save(model, folder / "model.onnx")
    shape = [size.dim_value for size in model.graph.input[0].type.tensor_type.shape.dim]
    frames = [{"x": noise(*shape, seed=seed + index)} for index in range(2)]
    answers = [run_onnx(path, frame) for frame in frames]
    inputs, expected = frames[0], answers[0]

    # The compiler leaves alone what is not worth a hand-over, so all rewrites get a turn here.
    graph = jedic.load(path)
    simplify(graph)
    dla = TARGETS["xavier" if seed % 2 else "orin"].dla
    applied = rewrite_for_dla(graph, dla, lambda node: True, exact=seed % 3 == 0)
    legalize(graph, dla=True)
    graph.check()
    assert_close(graph.run(inputs), expected, _tolerance(applied))

    options = dict(MAPPINGS[seed % len(MAPPINGS)])
    if len(graph.layers) < 2:
        options["split"] = options.get("split", "cpu").split(":")[0]
    if seed % 5 == 0:
        options["batch"] = 2 * shape[0]
        inputs, expected = map(_joined, (frames, answers))
    bundle = jedic.compile(path, output=folder / "out.jedic", **options)
    report = bundle.manifest.report
    assert report.error is not None or "empty or constant" in " ".join(report.warnings)
    assert_close(run_bundle(bundle, inputs), expected, _tolerance(report.rewrites))
    return {rewrite.name for rewrite in applied}


def _tolerance(rewrites):
    return APPROXIMATE if any(rewrite.max_error for rewrite in rewrites) else EXACT


def _joined(batches):
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
