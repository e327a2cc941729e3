import random

import numpy as np
import onnx
import pytest

import jedic
from jedic.ir import wire
from tests.graphs import (
    assert_same,
    chain,
    feed,
    graph,
    kernel,
    load,
    noise,
    ops,
    parse,
    run_bundle,
    run_onnx,
    save,
    stage_graphs,
)

BRANCHES = """
    a = Conv(x, w) b = Relu(a) total = ReduceSum <keepdims = 0> (b) big = Greater(total, limit)
    c = If(big) <
        then_branch = t () => (float[1, 2, 4, 4] p) { inner = Mul(a, limit) p = Neg(inner) },
        else_branch = e () => (float[1, 2, 4, 4] p) { p = Add(b, limit) }>
    y = Conv(c, w)
"""
LOOP = """
    a = Conv(x, w)
    b, all = Loop(trips, , a) <body = b (int64 i, bool go, float[1, 2, 4, 4] v) =>
        (bool on, float[1, 2, 4, 4] next, float[1, 2, 4, 4] each) {
            on = Identity(go) next = Add(v, a) each = Neg(next) }>
    c = ReduceMax <axes = [0], keepdims = 0> (all) y = Conv(c, w)
"""


def compiled(model, tmp_path, split="cpu", **options):
    path = save(model, tmp_path / "model.onnx")
    return jedic.compile(path, split=split, output=tmp_path / "out.jedic", **options)


@pytest.mark.parametrize("limit", [1.0, 1e3])
@pytest.mark.parametrize("cut", ["tensor:a", "tensor:big", "tensor:c"])
def test_values_that_a_branch_captures_cross_a_cut(tmp_path, limit, cut):
    model = parse("float[1, 2, 4, 4] x", BRANCHES, w=kernel(2, 2, 1, 1), limit=limit)
    bundle = compiled(model, tmp_path, f"cpu:cpu@{cut}")
    for stage in bundle.manifest.stages:
        onnx.checker.check_model(str(bundle.path / stage.onnx), full_check=True)
    inputs = feed(bundle.manifest)
    assert_same(run_bundle(bundle, inputs), run_onnx(model, inputs))


def test_a_cut_inside_a_branch_is_refused(tmp_path):
    model = parse("float[1, 2, 4, 4] x", BRANCHES, w=kernel(2, 2, 1, 1), limit=1.0)
    with pytest.raises(jedic.InputError, match="inside the body of an If"):
        compiled(model, tmp_path, "cpu:cpu@tensor:inner")


def test_the_results_of_a_counted_loop_can_cross_a_cut(tmp_path):
    model = parse("float[1, 2, 4, 4] x", LOOP, w=kernel(2, 2, 1, 1), trips=3)
    bundle = compiled(model, tmp_path, "cpu:cpu:cpu@tensor:a,tensor:all")
    assert bundle.manifest.stages[2].inputs[0].shape == (3, 1, 2, 4, 4)
    inputs = feed(bundle.manifest)
    assert_same(run_bundle(bundle, inputs), run_onnx(model, inputs))


def test_an_output_sized_by_the_data_works_but_cannot_cross_a_cut(tmp_path):
    model = parse("float[1, 9] x", "a = Relu(x) b = NonZero(a) y = Cast <to = 1> (b)")
    bundle = compiled(model, tmp_path, "cpu:cpu@tensor:a")
    for seed in range(3):
        inputs = feed(bundle.manifest, seed)
        assert_same(run_bundle(bundle, inputs), run_onnx(model, inputs))
    with pytest.raises(jedic.InputError, match="not known ahead of the data"):
        compiled(model, tmp_path, "cpu:cpu@tensor:b")


def test_sequences_are_followed(tmp_path):
    body = "s = SplitToSequence <axis = 1> (x) a = SequenceAt(s, one) y = Softmax(a)"
    model = parse("float[1, 2, 3] x", body, one=1)
    bundle = compiled(model, tmp_path, "cpu:cpu@tensor:a")
    inputs = feed(bundle.manifest)
    assert_same(run_bundle(bundle, inputs), run_onnx(model, inputs))


def test_local_functions_are_inlined():
    functions = """
        <domain: "own", opset_import: ["" : 17]>
        Leak <slope> (a) => (b) { b = LeakyRelu <alpha: float = @slope> (a) }
        <domain: "own", opset_import: ["" : 17, "own" : 1]>
        Block (a, k) => (c) { b = Conv(a, k) c = own.Leak <slope = 0.3> (b) }
    """
    body = "a = own.Block(x, w) y = own.Block(a, w)"
    model = parse(
        "float[1, 32, 4, 4] x", body, functions=functions, w=kernel(32, 32, 3, 1)[:, :, :2]
    )
    net = load(model)
    assert ops(net) == ["Conv", "LeakyRelu"] * 2
    assert_same(net.run(feed(net)), run_onnx(model, feed(net)))


def test_shapes_are_found_behind_an_operator_that_only_the_runtime_knows(tmp_path):
    body = "a = com.microsoft.Gelu(x) y = Conv(a, w)"
    model = parse("float[1, 2, 4, 4] x", body, w=kernel(2, 2, 1, 1))
    bundle = compiled(model, tmp_path, "cpu:cpu@tensor:a")
    inputs = feed(bundle.manifest)
    assert_same(run_bundle(bundle, inputs), run_onnx(model, inputs))


@pytest.mark.parametrize("op", ["own.Mystery", "Mystery_TRT"])
def test_an_unknown_operator_is_kept_and_said_to_be_unverified(tmp_path, op):
    model = parse("float[1, 4] x", f"a = Relu(x) b = {op}(a) y = Neg(b)", "float[1, 4] y", 13)
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("b", 1, [1, 4]))
    bundle = compiled(model, tmp_path, "gpu:gpu@tensor:b", target="orin")
    assert ops(stage_graphs(bundle)[0]) == ["Relu", op.split(".")[-1]]
    assert bundle.manifest.self_test is None
    assert "not verified" in bundle.manifest.report.warnings[0]


def test_old_files_that_list_their_weights_as_inputs_keep_only_the_real_one():
    inputs = "float[1, 2, 4, 4] x, float[2, 2, 1, 1] w"
    model = parse(inputs, "y = Conv(x, w)", opset=7, w=kernel(2, 2, 1, 1))
    model.ir_version = 3
    assert [tensor.name for tensor in load(model).inputs] == ["x"]


def test_outputs_that_are_inputs_or_constants_survive(tmp_path):
    body = "y = Relu(x) k = Constant <value_floats = [1.0, 2.0]> () s = Shape(y)"
    model = parse("float[1, 2] x", body, "float[2] k, float[1, 2] x, float[1, 2] y, int64[2] s")
    bundle = compiled(model, tmp_path)
    inputs = feed(bundle.manifest)
    assert_same(run_bundle(bundle, inputs), run_onnx(model, inputs))


def test_nodes_that_share_a_name_all_survive():
    model = chain("Conv", "Relu", "Conv")
    for node in model.graph.node:
        node.name = "same"
    assert len({node.name for node in load(model).nodes}) == 3


@pytest.fixture
def external(tmp_path):
    path = tmp_path / "inner" / "model.onnx"
    path.parent.mkdir()
    model = chain("Conv", "Conv", channels=16)
    onnx.save(model, str(path), save_as_external_data=True, location="w.bin", size_threshold=0)
    return path


def test_external_data_is_read(external):
    net = jedic.load(external)
    assert_same(net.run(feed(net)), run_onnx(external, feed(net)))


@pytest.mark.parametrize("place", ["../w.bin", "{folder}/w.bin", "link"])
def test_external_data_cannot_leave_the_models_folder(external, tmp_path, place):
    (external.parent / "w.bin").rename(tmp_path / "w.bin")
    (external.parent / "link").symlink_to(tmp_path / "w.bin")
    model = onnx.load(str(external), load_external_data=False)
    model.graph.initializer[0].external_data[0].value = place.format(folder=tmp_path)
    external.write_bytes(model.SerializeToString())
    with pytest.raises(jedic.InputError, match="inside the model's folder"):
        jedic.load(external)


def test_missing_or_short_external_data_is_named(external):
    (external.parent / "w.bin").write_bytes(bytes(100))
    with pytest.raises(jedic.InputError, match=r"100 bytes for tensor 'w0'"):
        jedic.load(external)
    (external.parent / "w.bin").unlink()
    with pytest.raises(jedic.InputError, match=r"w\.bin does not exist"):
        jedic.load(external)


def test_a_model_too_large_for_one_file_gets_a_second(tmp_path, monkeypatch):
    monkeypatch.setattr(wire, "SINGLE_FILE_BYTES", 10_000)
    model = chain("Conv", "Conv", "Conv", "Conv", channels=16)
    bundle = compiled(model, tmp_path, "cpu:cpu")
    assert "stages/0.onnx.data" in bundle.manifest.files
    inputs = feed(bundle.manifest)
    assert_same(run_bundle(bundle, inputs), run_onnx(model, inputs))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not an ONNX model"),
        (b"PK\x03\x04 a PyTorch checkpoint", "not an ONNX model"),
        (b"<!DOCTYPE html><html>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (chain("Conv").SerializeToString()[:900], "cut short"),
        (parse("float[1] x", "y = Relu(x)", opset=6).SerializeToString(), "opset 6"),
        (parse("float[1] x", "y = Add(x, gone)").SerializeToString(), "reads 'gone'"),
    ],
    ids=["empty", "zip", "html", "lfs", "truncated", "too old", "dangling"],
)
def test_a_bad_file_gets_one_clear_error(tmp_path, content, message):
    (tmp_path / "bad.onnx").write_bytes(content)
    with pytest.raises(jedic.InputError, match=message):
        jedic.load(tmp_path / "bad.onnx")


def test_a_damaged_file_loads_or_is_refused_but_never_crashes(tmp_path):
    load(chain("Conv", "Mish", "Conv", channels=1, size=4)).save(tmp_path / "good.onnx")
    good, chance, refused = (tmp_path / "good.onnx").read_bytes(), random.Random(0), 0
    for _ in range(400):
        damaged = bytearray(good)
        damaged[chance.randrange(len(good))] = chance.randrange(256)
        (tmp_path / "bad.onnx").write_bytes(damaged)
        try:
            jedic.load(tmp_path / "bad.onnx")
        except jedic.InputError:
            refused += 1
    assert 100 < refused < 400


def test_a_huge_tensor_is_refused_before_it_is_made():
    with pytest.raises(jedic.InputError, match="over the limit"):
        graph("float[1] x", "a = ConstantOfShape(s) y = Add(x, a)", s=[100_000, 100_000])


def test_half_precision_models_compile(tmp_path):
    weights = noise(2, 2, 1, 1).astype(np.float16)
    body = "a = Conv(x, w) b = Relu(a) y = Conv(b, w)"
    model = parse("float16[1, 2, 4, 4] x", body, "float16[1, 2, 4, 4] y", w=weights)
    bundle = compiled(model, tmp_path, "dla:gpu", target="orin")
    inputs = feed(bundle.manifest)
    assert_same(run_bundle(bundle, inputs), run_onnx(model, inputs), 1e-2)
