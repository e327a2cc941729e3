"""`cpu` stages on OpenVINO, which is also the outside judge of jedic's Q/DQ."""

import logging
import os
import re
import signal
import sys

import pytest

import jedic
from jedic.apps.evaluation.demo_dataset import write_dataset
from jedic.arrays import relative_error
from jedic.board.cpu import int8_sums_saturate, is_x86
from jedic.runtime.host.libraries import has_openvino
from jedic.runtime.host.openvino import OpenVinoProgram
from tests.graphs import assert_same, chain, feed, noise, parse, random_model, run_onnx

needs_openvino = pytest.mark.skipif(not has_openvino(), reason="needs OpenVINO")

MODEL = chain("Conv", "Mish", "Conv", "Relu", "Conv")


@pytest.fixture
def run(caplog):
    """Return a bundle's outputs, and how many of its stages ran on OpenVINO."""

    def run_once(bundle, inputs, **options):
        caplog.clear()
        with caplog.at_level(logging.DEBUG, "jedic"), jedic.Pipeline(bundle, **options) as pipeline:
            return pipeline.run(inputs), caplog.text.count("runs on OpenVINO")

    return run_once


@needs_openvino
@pytest.mark.parametrize(
    ("options", "asked", "stages"),
    [
        ({"target": "cpu", "split": "cpu:cpu"}, None, 2),
        ({"target": "cpu"}, "onnxruntime", 0),
        ({"target": "cpu", "backend": "onnxruntime"}, None, 0),
        ({"target": "cpu", "backend": "onnxruntime"}, "OpenVINO", 1),
        ({"split": "gpu:cpu"}, None, 0),
        ({"split": "gpu:cpu", "backend": "openvino"}, None, 1),
    ],
)
def test_it_is_the_default_for_the_target_cpu_and_computes_in_fp32(
    build, run, options, asked, stages
):
    bundle = build(MODEL, **options)
    inputs = feed(bundle.manifest)

    outputs, on_openvino = run(bundle, inputs, backend=asked)

    assert on_openvino == stages
    assert_same(outputs, run_onnx(MODEL, inputs))  # bfloat16 would be off by 1e-2


@needs_openvino
def test_its_stage_runs_beside_one_on_a_device(build, run, machines):
    machines.jetson()
    bundle = build(MODEL, "gpu:cpu:gpu", backend="openvino", precision="fp32")
    inputs = feed(bundle.manifest)

    outputs, on_openvino = run(bundle, inputs)

    assert [list(stage.plans) for stage in bundle.manifest.stages] == [["gpu"], [], ["gpu"]]
    assert on_openvino == 1
    assert_same(outputs, run_onnx(MODEL, inputs))


@needs_openvino
@pytest.mark.parametrize("seed", range(4))
def test_streams_share_a_stage_without_mixing_frames(build, seed):
    bundle = build(model := random_model(seed), "cpu:cpu", target="cpu", streams=3, verify=False)
    frames = [feed(bundle.manifest, seed=2 * number) for number in range(12)]
    with jedic.Pipeline(bundle, buffers=4) as pipeline:
        for inputs, outputs in zip(frames, pipeline.map(frames)):
            assert_same(outputs, run_onnx(model, inputs), 1e-4)


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    """A trained network in INT8, with a quantized Concat, and an input for it."""
    folder = tmp_path_factory.mktemp("int8")
    write_dataset(folder / "images", 4, seed=1)
    options = {"precision": "int8", "calibration": folder / "images", "max_loss": 1}
    bundle = jedic.compile("zoo:shapes", target="cpu", output=folder / "m.jedic", **options)
    return bundle, {"input": bundle.self_test()["input"]}


@needs_openvino
def test_int8_is_simulated_on_a_cpu_whose_sums_would_saturate(quantized, run, caplog, monkeypatch):
    monkeypatch.setattr("jedic.runtime.host.openvino.int8_sums_saturate", lambda: True)
    assert run(*quantized)[1] == 0
    assert "no VNNI" in caplog.text


@needs_openvino
@pytest.mark.skipif(not is_x86() or int8_sums_saturate(), reason="needs a CPU with VNNI")
def test_real_integers_give_what_the_simulation_does(quantized, run, monkeypatch):
    int8, inputs = quantized
    monkeypatch.setattr("jedic.runtime.loading.cross_check", lambda *_: None)

    real, on_openvino = run(int8, inputs)

    simulated, in_float = run(int8, inputs, backend="onnxruntime")[0], jedic.load("zoo:shapes")
    assert on_openvino == 1
    for name, exact in in_float.run(inputs).items():
        noise_of_int8 = relative_error(simulated[name], exact)
        assert relative_error(real[name], simulated[name]) < noise_of_int8 / 2
    (stage,) = int8.manifest.stages
    program = OpenVinoProgram(int8.path / stage.reference, stage, 1)
    kernels = program._idle.get().get_compiled_model().get_runtime_model().get_ops()
    facts = [op.get_rt_info() for op in kernels]
    convolutions = [each for each in facts if each["layerType"].astype(str) == "Convolution"]
    types = [each["runtimePrecision"].astype(str) for each in convolutions]
    assert sum(precision in ("i8", "u8") for precision in types) > len(types) / 2


@needs_openvino
@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (parse("float[2, 3, 3] x", "y = Det(x)"), "OpenVINO refuses it: .*Det"),
        (parse("float[5] x", "y = NonZero(x)", "int64[1, N] y"), "depends on the data"),
        (parse("double[5] x", "y = Neg(x)", "double[5] y"), "would narrow 'x'"),
        (parse("float[5] x", "q = QuantizeLinear(x, s) y = DequantizeLinear(q, s)", s=0.1), "own"),
    ],
)
def test_a_stage_that_it_cannot_run_falls_back(build, run, caplog, model, reason):
    bundle = build(model, target="cpu")
    inputs = feed(bundle.manifest)

    outputs, on_openvino = run(bundle, inputs)

    assert on_openvino == 0
    assert re.search(reason, caplog.text)
    assert_same(outputs, run_onnx(model, inputs), 0)


@needs_openvino
@pytest.mark.parametrize("output", ["float[50] y", "int32[50] y"])
@pytest.mark.parametrize("verify", [True, False])
def test_a_stage_that_it_gets_wrong_falls_back(build, run, caplog, monkeypatch, output, verify):
    body = f"a = Mul(x, gain) y = Cast <to = {1 if 'float' in output else 6}> (a)"
    model, inputs = parse("float[50] x", body, output, gain=100.0), {"x": noise(50)}
    monkeypatch.setattr(OpenVinoProgram, "run", lambda _, arrays: arrays["y"].fill(1))

    assert_same(run(build(model, target="cpu", verify=verify), inputs)[0], run_onnx(model, inputs))
    assert "'y' differs" in caplog.text


@needs_openvino
def test_rows_that_a_tie_puts_in_another_order_are_no_fault(build, run, monkeypatch):
    body = "best, places = TopK(x, k) y = Gather(x, places)"
    bundle, right = build(parse("float[50] x", body, k=[9]), target="cpu"), OpenVinoProgram.run

    def reversing(program, arrays):
        right(program, arrays)
        arrays["y"][:] = arrays["y"][::-1]

    monkeypatch.setattr(OpenVinoProgram, "run", reversing)
    assert run(bundle, {"x": noise(50)})[1] == 1


@needs_openvino
def test_ranked_rows_must_still_have_the_right_values(build, run, caplog, monkeypatch):
    body = "best, places = TopK(x, k) y = Gather(x, places)"
    bundle, right = build(parse("float[50] x", body, k=[9]), target="cpu"), OpenVinoProgram.run

    def slightly_off(program, arrays):
        right(program, arrays)
        arrays["y"] *= 1.02

    monkeypatch.setattr(OpenVinoProgram, "run", slightly_off)
    run(bundle, {"x": noise(50)})
    assert "'y' differs" in caplog.text


@pytest.mark.parametrize(("asked", "warns"), [(None, False), ("openvino", True)])
def test_without_it_onnx_runtime_runs_the_stage(build, run, caplog, monkeypatch, asked, warns):
    monkeypatch.setitem(sys.modules, "openvino", None)
    bundle = build(MODEL, target="cpu", backend=asked)
    inputs = feed(bundle.manifest)

    assert_same(run(bundle, inputs)[0], run_onnx(MODEL, inputs))
    assert ("pip install openvino" in caplog.text) == warns


def test_a_misspelt_back_end_is_refused(build):
    with pytest.raises(jedic.InputError, match="Did you mean openvino"):
        jedic.Pipeline(build(MODEL, target="cpu"), backend="openvno")


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_can_open_a_pipeline_of_its_own(build, run):
    bundle = build(MODEL, target="cpu")
    inputs = feed(bundle.manifest)
    expected = run(bundle, inputs)[0]
    if (child := os.fork()) == 0:
        status = 1
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(20)
            assert_same(run(bundle, inputs)[0], expected)
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
