"""Faults are planted in the compiler, and verification must find each one."""

import numpy as np
import pytest

import jedic
from jedic.arrays import partwise_error, relative_error
from jedic.bundle.manifest import TensorSpec
from jedic.compiler.passes import describe
from jedic.models.onnx import older
from jedic.passes.dla import rewrites
from tests.graphs import assert_same, chain, feed, kernel, noise, parse, run_bundle, run_onnx


@pytest.fixture
def spoil(monkeypatch):
    """Have `simplify` scale a constant, as a faulty fusion might."""

    def plant(name, factor):
        def simplify(graph, simplify=jedic.passes.simplify):
            tensor = graph.tensor(name)
            tensor.values = tensor.values * np.float32(factor)
            simplify(graph)

        monkeypatch.setattr(jedic.passes, "simplify", simplify)

    return plant


def shrinking():
    body = "n = Shape(x) f = Cast <to = 1> (n) s = Div(t, f) y = Resize(x, s)"
    return parse("float[1, 4, 8, 8] x", body, opset=10, t=[1.0, 4.0, 5.0, 5.0])


@pytest.mark.parametrize("batch", [None, 3])
def test_a_wrong_import_writes_no_bundle(build, monkeypatch, tmp_path, batch):
    def raise_resize(graph, node, opset, raise_resize=older._raise_resize):
        raise_resize(graph, node, opset)
        node.attrs["nearest_mode"] = "floor"

    model = parse("float[1, 4, 8, 8] x", "y = Resize(x, s)", opset=10, s=[1.0, 1.0, 0.7, 0.7])
    monkeypatch.setattr(older, "_raise_resize", raise_resize)
    with pytest.raises(jedic.JedicError, match=r"model\.onnx's once it is imported"):
        build(model, batch=batch)
    assert not (tmp_path / "out.jedic").exists()


def test_scales_that_an_old_file_computes_decide_the_rounding(build):
    bundle = build(shrinking())
    inputs = feed(bundle.manifest)
    assert bundle.manifest.report.compared_with == "the source model"
    assert_same(run_bundle(bundle, inputs), run_onnx(shrinking(), inputs))


def test_a_file_that_onnx_runtime_misreads_is_not_claimed_as_the_reference(cli, tmp_path):
    pool = "MaxPool <kernel_shape = [1, 1], strides = [2, 2], ceil_mode = 1>"
    body = f"p = {pool} (x) y = Concat <axis = 1> (p, c)"  # to it, p is 3x3 until it has run
    model = parse("float[1, 1, 4, 4] x", body, c=noise(1, 1, 2, 2))
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    assert "against the imported graph, not the file (" in cli("compile", "m.onnx").out


@pytest.mark.parametrize(
    ("body", "declared", "expected"),
    [
        ("y = Gather(x, j)", "float[6] y", [1, 2]),
        ("g = Gather(x, j) y = Unsqueeze(g, first)", "float[1, 6] y", [[1, 2]]),
        ("y = Compress(x, p)", "float[1, 3] y", [1, 2]),
        ("y = Relu(x)", "float[7] y", [1, 0, 0, 2, 0, 0]),
        ("y = Relu(x)", "float[1, 6] y", [1, 0, 0, 2, 0, 0]),
    ],
)
def test_a_declared_shape_gives_way_to_the_truth(build, body, declared, expected):
    body = f"p = Greater(x, zero) i = NonZero(p) j = Squeeze(i) {body}"
    bundle = build(parse("float[6] x", body, declared, zero=0.0, first=[0]), target="cpu")
    assert run_bundle(bundle, {"x": np.float32([1, -1, -1, 2, -1, -1])})["y"].tolist() == expected


def test_a_shape_that_was_worked_out_wrongly_writes_no_bundle(build):
    def misdescribe(c):
        describe(c)
        c.manifest.stages[0].outputs = [TensorSpec("y", "float32", (1, 5))]

    passes = [misdescribe if each is describe else each for each in jedic.PASSES]
    with pytest.raises(jedic.JedicError, match="'y' comes out as 1x4, where 1x5"):
        build(parse("float[1, 4] x", "y = Relu(x)"), passes=passes)


@pytest.mark.parametrize("grid", [np.linspace(-1, 1, 128), np.arange(128), np.ones(128)])
def test_a_constant_that_is_joined_on_is_not_taken_for_indices(build, caplog, grid):
    body = "a = Concat <axis = 1> (x, c) b = SpaceToDepth <blocksize = 2> (a) y = Conv(b, w)"
    constants = {"c": grid.reshape(1, 2, 8, 8).astype(np.float32), "w": kernel(8, 24, 3, 3)}
    model = parse("float[1, 4, 8, 8] x", body, **constants)
    bundle, inputs = build(model, "dla"), {"x": noise(1, 4, 8, 8)}
    assert "fault in jedic" not in caplog.text
    assert_same(run_bundle(bundle, inputs), run_onnx(model, inputs))


@pytest.mark.parametrize("name", ["constant arithmetic as a scale", "Mish from sigmoids"])
def test_a_wrong_rewrite_is_caught_where_it_is_made(build, monkeypatch, caplog, name):
    def spoilt(rewrite):
        def build(new, node, dla):
            result = rewrite.build(new, node, dla)
            return None if result is None else new.op("Mul", result, 1.01)

        return rewrite._replace(build=build) if rewrite.name == name else rewrite

    monkeypatch.setattr(rewrites, "REWRITES", tuple(map(spoilt, rewrites.REWRITES)))
    model = chain("Conv", "Mish", "Neg", "Conv")
    bundle = build(model, "dla", verify=False)

    assert f"the rewrite {name!r} would change the result" in caplog.text
    assert name not in [rewrite.name for rewrite in bundle.manifest.report.rewrites]
    inputs = feed(bundle.manifest)
    assert_same(run_bundle(bundle, inputs), run_onnx(model, inputs), 2e-3)


def test_an_approximation_excuses_no_fault_before_it(build, spoil):
    spoil("w0", 1.005)
    with pytest.raises(jedic.JedicError, match="no bundle was written"):
        build(chain("Conv", "Mish", "Conv", channels=64, size=32), "dla")


def test_an_approximation_excuses_no_fault_after_it(build):
    def spoil(c):
        weights = c.graph.find("Conv")[-1].inputs[1]
        weights.values = weights.values * np.float32(1.005)
        assert any(rewrite.max_error for rewrite in c.report.rewrites)

    at = [each.__name__ for each in jedic.PASSES].index("fit_to_dla") + 1
    passes = [*jedic.PASSES[:at], spoil, *jedic.PASSES[at:]]
    with pytest.raises(jedic.JedicError, match="beyond the approximations"):
        build(chain("Conv", "Mish", "Conv", channels=64, size=32), "dla", passes=passes)


@pytest.mark.parametrize(
    "ending",
    [
        "p = Greater(h, high) y = Compress(h, p)",  # empty
        "s = Sub(h, high) y = Relu(s)",  # zeros
        "s = Add(h, high) y = Sigmoid(s)",  # ones
    ],
)
def test_inner_tensors_are_compared_where_the_outputs_are_blank(build, spoil, ending):
    body = f"c = Conv(x, w) h = Reshape(c, flat) {ending}"
    model = parse("float[1, 4, 6, 6] x", body, w=kernel(4, 4, 3, 3), flat=[-1], high=100.0)
    assert build(model).manifest.report.error == pytest.approx(0, abs=1e-5)
    spoil("w", 1.1)
    with pytest.raises(jedic.JedicError, match="tensor 'c' differs"):
        build(model)


def test_a_model_with_nothing_to_compare_is_not_called_verified(cli, tmp_path):
    model = parse("float[1, 4, 6, 6] x", "y = Conv(x, w)", w=0 * kernel(4, 4, 3, 3))
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    outcome = cli("compile", "m.onnx")
    assert "Verified" not in outcome.out
    assert "empty or constant" in outcome.err


@pytest.mark.parametrize("axis", [1, 2])
def test_coordinates_do_not_hide_a_fault_in_the_scores(build, spoil, axis):
    body = f"""b = Conv(x, w) boxes = Mul(b, pixels) s = Conv(x, v) scores = Sigmoid(s)
        y = Concat <axis = {axis}> (boxes, scores)"""
    weights = {"w": abs(kernel(4, 4, 1, 1)), "v": kernel(4, 4, 1, 1, seed=1), "pixels": 640.0}
    spoil("v", 1.2)
    with pytest.raises(jedic.JedicError, match="output 'y' differs"):
        build(parse("float[1, 4, 6, 6] x", body, **weights))


def test_a_pose_model_that_finds_nothing_is_far_from_one_that_works():
    random = np.random.RandomState(0)
    working = random.uniform(0, 640, (1, 56, 200))
    for rows in (working[:, 4:5], working[:, 7::3]):  # the box's score, and the keypoints'
        rows /= 640
    blind = working.copy()
    blind[:, 4] = 0
    assert relative_error(blind, working) < 1e-3
    assert partwise_error(blind, working) > 0.2
