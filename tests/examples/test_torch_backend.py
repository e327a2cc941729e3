import numpy as np
import pytest

import jedic
from jedic.apps.evaluation.demo_dataset import paint
from jedic.arrays import relative_error
from jedic.models.zoo.catalog import MODELS, RELU
from tests.doubles.machines import machines  # noqa: F401
from tests.graphs import assert_same, chain, devices, feed, graph, kernel, load, noise

pytest.importorskip("torch")

from tests.doubles import torch_cuda

ON_CPU, ON_GPU = "examples.torch_backend:TorchOnCpu", "examples.torch_backend:Torch"
QUICK = "shapes"


def compiled(model, folder, backend=ON_CPU, **options):
    options = {"target": "gpu", "precision": "fp32", "verify": False, **options}
    return jedic.compile(model, output=folder / "m.jedic", backend=backend, **options)


def run(bundle, inputs):
    with jedic.Pipeline(bundle, backend=ON_CPU) as pipeline:
        assert not pipeline.is_reference
        return pipeline.run(inputs)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name == QUICK else pytest.mark.slow)
        for name in MODELS
        if not name.endswith(RELU)
    ],
)
def test_every_zoo_network_runs_whole_and_as_on_onnx_runtime(name, tmp_path):
    model = jedic.load(f"zoo:{name}", input_shape=(1, 3, 64, 96))
    inputs = {"input": np.random.default_rng(0).random((1, 3, 64, 96), np.float32)}
    bundle = compiled(model, tmp_path, split="gpu:gpu", strict=True)
    assert_same(run(bundle, inputs), model.run(inputs), 5e-4)


OPERATORS = """
    conv = Conv <pads = [0, 1, 2, 0], strides = [2, 1], dilations = [1, 2], group = 2> (x, w, b)
    deconv = ConvTranspose <strides = [2, 2], pads = [1, 1, 1, 1], group = 2> (x, w)
    norm = BatchNormalization <epsilon = 0.1> (x, b, b, b, variance)
    pool = MaxPool <kernel_shape = [2, 2], pads = [0, 0, 1, 1]> (x)
    up = Resize <coordinate_transformation_mode = "asymmetric", nearest_mode = "floor"> (x, , s)
    sampled = GridSample(x, grid)
    flat = Flatten(x)
    dense = Gemm <transB = 1, alpha = 0.5> (flat, matrix, b)
    reshaped = Reshape(x, shape)
    turned = Transpose <perm = [0, 2, 3, 1]> (x)
    part = Slice(x, starts, ends, axes, steps)
    taken = Gather <axis = 2> (x, indices)
    packed = SpaceToDepth <blocksize = 2> (x)
    mean = GlobalAveragePool(x)
    clipped = Clip(x, , half)
    soft = Softplus(x) curve = Tanh(soft) mish = Mul(curve, x)
    shares = Softmax <axis = 1> (x)
    gate = Sigmoid(x) quotient = Div(x, gate) joined = Concat <axis = 1> (quotient, x)
"""


def test_operators_agree_with_onnx_runtime_on_uneven_attributes(tmp_path):
    outputs = [line.split(" = ")[0].strip() for line in OPERATORS.strip().splitlines()]
    model = graph(
        "float[2, 4, 6, 8] x",
        OPERATORS,
        ",".join([*(name for name in outputs if name != "soft"), "mish", "joined"]),
        w=kernel(4, 2, 3, 3),
        b=noise(4),
        variance=1 + abs(noise(4)),
        s=[1.0, 1, 2, 3],
        grid=noise(2, 3, 5, 2),
        matrix=kernel(4, 192),
        half=0.5,
        shape=[0, -1, 8],
        starts=[1, -5],
        ends=[99, -1],
        axes=[1, -1],
        steps=[2, 1],
        indices=[[0, -1], [3, 3]],
    )
    inputs = feed(model)
    assert_same(run(compiled(model, tmp_path, strict=True), inputs), model.run(inputs))


@pytest.mark.parametrize("middle", ["Erf(a)", 'Resize <mode = "linear"> (a, , scales)'])
def test_what_it_lacks_moves_to_a_cpu_stage(middle, tmp_path):
    body = f"a = Conv(x, w) b = {middle} y = Conv(b, w)"
    model = graph("float[1, 4, 6, 6] x", body, w=kernel(4, 4, 1, 1), scales=[1.0, 1, 2, 2])
    bundle, inputs = compiled(model, tmp_path), feed(model)
    assert "cpu" in devices(bundle)
    assert_same(run(bundle, inputs), model.run(inputs))


def test_int8_is_refused_with_the_way_out(tmp_path):
    model = load(chain("Conv", "Relu", "Conv"))
    frames = [feed(model, seed) for seed in range(5)]
    with pytest.raises(jedic.InputError, match="--precision fp16"):
        compiled(model, tmp_path, precision="int8", calibration=frames)


def test_on_a_simulated_gpu_each_slot_is_captured_once(machines, monkeypatch, tmp_path):  # noqa: F811
    gpu = machines.workstation(None).gpu
    torch_cuda.install(gpu, monkeypatch)
    model = load(chain("Conv", "Mish", "Conv", "Relu", "Conv"))
    bundle = compiled(model, tmp_path, ON_GPU, split="gpu:gpu", precision="fp16", streams=1)
    frames = [feed(model, seed) for seed in range(20)]

    with jedic.Pipeline(bundle, backend=ON_GPU, buffers=3) as pipeline:
        results = list(pipeline.map(frames))

    assert (gpu.counts["torch capture"], gpu.counts["torch graph"]) == (2 * 3, 2 * 20)
    errors = [relative_error(y["y"], model.run(x)["y"]) for x, y in zip(frames, results)]
    assert 1e-5 < max(errors) < 3e-3  # FP16's rounding, and no more


def test_an_embedded_detector_stays_whole_and_finds_the_same(tmp_path):
    jedic.passes.embed(model := jedic.load("zoo:shapes"), top_k=5)
    inputs = {"input": paint(np.random.default_rng(0), 128, 128)[0][None]}
    assert_same(run(compiled(model, tmp_path, strict=True), inputs), model.run(inputs), 1e-3)
