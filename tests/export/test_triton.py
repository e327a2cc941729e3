import numpy as np
import onnx
import pytest

from jedic import Bundle, InputError, JedicError, Pipeline, build
from jedic.export.triton import export_triton
from jedic.runtime.host.sessions import Session
from tests.backends.models import frames, with_selection
from tests.export.models import bytes_to_candidates, scalars
from tests.graphs import assert_same, feed, run_onnx


@pytest.fixture
def read():
    """Parse a config with Triton's own schema, which refuses unknown fields and values."""
    schema = pytest.importorskip("tritonclient.grpc.model_config_pb2")
    from google.protobuf import text_format

    def parse(folder):
        return text_format.Parse((folder / "config.pbtxt").read_text(), schema.ModelConfig())

    parse.type_name = schema.DataType.Name
    return parse


def serve(read, repository, name, inputs):
    """Do as Triton's ensemble scheduler does, from the configs alone."""
    ensemble = read(repository / name)
    assert (repository / name / "1").is_dir()
    tensors = {port.name: inputs[port.name] for port in ensemble.input}
    waiting = list(reversed(ensemble.ensemble_scheduling.step))
    while waiting:
        step = next(s for s in waiting if set(s.input_map.values()) <= set(tensors))
        waiting.remove(step)
        config = read(repository / step.model_name)
        given = {port.name: tensors[step.input_map[port.name]] for port in config.input}
        made = Session(repository / step.model_name / "1" / "model.onnx").run(given)
        for port in (*config.input, *config.output):
            array = {**given, **made}[port.name]
            assert read.type_name(port.data_type)[5:].lower().replace("fp", "float") == array.dtype
            assert [-1 if d == -1 else n for d, n in zip(port.dims, array.shape)] == port.dims
        tensors.update({to: made[output] for output, to in step.output_map.items()})
    return {port.name: tensors[port.name] for port in ensemble.output}


def groups(config):
    return [
        (group.Kind.Name(group.kind), group.count, [d.device_id for d in group.secondary_devices])
        for group in config.instance_group
    ]


def test_the_wiring_gives_the_pipelines_results(machines, compiled, read, tmp_path, caplog):
    machines.laptop()
    bundle = compiled("gpu:dla0+dla1:cpu@layer1,layer3", with_selection(tmp_path / "select.onnx"))
    (x,) = frames(1)

    name = export_triton(bundle, repository := tmp_path / "repository")

    served = serve(read, repository, name, {"x": x})
    with Pipeline(bundle) as pipeline:
        expected = pipeline.run(x)
    assert list(served) == list(expected)
    for output, array in expected.items():
        np.testing.assert_allclose(served[output], array, rtol=1e-5, atol=1e-6)
    stages = [read(repository / f"{name}_stage{index}") for index in range(3)]
    assert "r0" in [port.name for port in stages[2].input]  # it skips stage 1
    assert [groups(stage) for stage in stages] == [
        [("KIND_GPU", 2, [])],
        [("KIND_GPU", 1, [0]), ("KIND_GPU", 1, [1])],
        [("KIND_CPU", 2, [])],
    ]
    assert "no plans yet" in caplog.text


@pytest.mark.parametrize("linear", [False, True])
def test_a_built_bundle_is_served_from_linear_plans(
    machines, compiled, read, tmp_path, cli, linear
):
    machines.jetson()
    bundle = build(compiled(), linear=linear)

    cli("export", "triton", bundle.path, "-o", "repository", "--name", "net")

    assert Bundle(bundle.path).manifest == bundle.manifest
    bundle = build(bundle, linear=True)
    folder = tmp_path / "repository" / "net_stage1"
    config = read(folder)
    assert config.platform == "tensorrt_plan"
    assert (folder / "1/model.plan").read_bytes() == (bundle.path / "plans/1.dla.plan").read_bytes()
    for port in (*config.input, *config.output):
        assert read.type_name(port.data_type) == "TYPE_FP16"
        assert not port.is_non_linear_format_io


def test_plans_in_the_dlas_formats_need_the_board(machines, compiled, tmp_path):
    machines.jetson()
    bundle = compiled()
    machines.laptop()

    with pytest.raises(JedicError, match="jedic build --linear"):
        export_triton(bundle, tmp_path / "repository")
    assert not (tmp_path / "repository").exists()


@pytest.mark.parametrize("make", [scalars, bytes_to_candidates])
def test_scalars_travel_as_vectors_and_integers_as_they_are(build, read, tmp_path, make):
    model, cuts = make()
    bundle = build(model, f"cpu:cpu:cpu@{cuts}", target="cpu")
    inputs = {key: np.asarray(x) for key, x in feed(bundle.manifest).items()}

    name = export_triton(bundle, repository := tmp_path / "repository")

    served = serve(read, repository, name, {key: np.atleast_1d(x) for key, x in inputs.items()})
    assert_same(served, {key: np.atleast_1d(x) for key, x in run_onnx(model, inputs).items()})


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_plans_with_scalars_are_built_again(machines, build, read, tmp_path, precision):
    trt = machines.jetson().trt
    model, cuts = scalars()
    samples = [{"x": x, "gain": np.float32(2)} for x in frames(8)]
    options = {"calibration": samples} if precision == "int8" else {}
    bundle = build(model, f"gpu:dla:gpu@{cuts}", precision=precision, **options)
    trt.builds.clear()

    export_triton(bundle, repository := tmp_path / "repository")

    plan = (repository / "model_stage2/1/model.plan").read_bytes()
    assert plan in [each["plan"] for each in trt.builds]
    edges = onnx.load_from_string(plan.partition(b"\n")[2]).graph
    assert all(tensor.type.tensor_type.shape.dim for tensor in (*edges.input, *edges.output))
    assert {port.name: port.dims for port in read(repository / "model").output}["peak"] == [1]


def test_names_from_the_model_stay_text(compiled, model, read, tmp_path):
    odd = 'y" } name: "\\ \n# é'
    proto = onnx.load(model)
    proto.graph.node[-1].output[0] = proto.graph.output[0].name = odd
    onnx.save(proto, source := tmp_path / "..my net*.onnx")

    name = export_triton(compiled("cpu:cpu", source, target="cpu"), tmp_path / "repository")

    assert name == "my_net"
    assert list(serve(read, tmp_path / "repository", name, {"x": frames(1)[0]})) == [odd]


def test_names_in_other_alphabets_stay_apart(compiled, model, tmp_path):
    names = set()
    for stem in ("模型 1", "конв 1"):
        onnx.save(onnx.load(model), source := tmp_path / f"{stem}.onnx")
        names.add(export_triton(compiled("cpu", source, target="cpu"), tmp_path / "repository"))
    assert len(names) == 2


def test_only_an_earlier_export_is_replaced(compiled, tmp_path):
    (repository := tmp_path / "repository" / "net_other").mkdir(parents=True)
    repository = repository.parent
    export_triton(compiled("cpu:cpu", target="cpu"), repository)
    bundle = compiled("cpu", target="cpu")

    export_triton(bundle, repository)

    assert sorted(path.name for path in repository.iterdir()) == ["net", "net_other", "net_stage0"]
    with pytest.raises(InputError, match="not written by jedic"):
        export_triton(bundle, repository, name="net_other")
    with pytest.raises(InputError, match="cannot name a model"):
        export_triton(bundle, repository, name="../up")
