"""INT8 keeps to a loss budget unasked, however few the images."""

import numpy as np
import pytest
from onnx import numpy_helper

import jedic
from jedic.passes.int8.accuracy import EXPECTED_AGREEMENT
from jedic.tuning import tune
from tests.graphs import kernel, parse, save
from tests.passes.int8.test_quantizing import SAMPLES, unbalanced
from tests.search.graphs import convolutions
from tests.search.test_auto import plan

CLASSIFY = {"app": "classify", "app_options": {"mean": 0.5, "std": 0.5, "resize": "stretch"}}


def classifier(offset):
    """A large `offset` on one tensor leaves INT8 few levels for what tells the pictures apart."""
    rng = np.random.default_rng(0)
    w, v, u = (
        np.float32(rng.standard_normal(x)) for x in [(16, 3, 3, 3), (16, 16, 1, 1), (10, 16, 1, 1)]
    )
    body = """a = Conv(x, w, b) p = Abs(a) c = Conv(p, v, back) d = Relu(c) e = Conv(d, u)
        g = GlobalAveragePool(e) y = Flatten(g)"""
    shifts = {"b": np.full(16, offset, "f"), "back": np.float32(-offset * v.sum((1, 2, 3)))}
    return parse("float[1, 3, 16, 16] x", body, "float[1, 10] y", w=0.3 * w, v=v, u=u, **shifts)


def pictures(count, seed=1):
    rng = np.random.default_rng(seed)
    colours, grain = (
        rng.integers(0, 256, (count, 1, 1, 3)),
        rng.integers(-40, 40, (count, 16, 16, 3)),
    )
    return np.clip(colours + grain, 0, 255).astype(np.uint8)


def answers(bundle):
    with jedic.Predictor(bundle) as classify:
        return np.array([classify(picture).classes[0] for picture in pictures(60, seed=2)])


@pytest.mark.parametrize("max_loss", [None, 0.08])
@pytest.mark.parametrize("count", [2, 16, 40])
def test_a_classifier_keeps_its_answers_however_few_the_images(build, count, max_loss):
    expected = answers(build(classifier(3000), **CLASSIFY))
    given = {"precision": "int8", "calibration": pictures(count), "max_loss": max_loss}
    bundle = build(classifier(3000), **CLASSIFY, **given)
    assert np.mean(answers(bundle) == expected) >= 0.9
    assert bundle.manifest.report.accuracy.loss <= (max_loss or 0.1)


@pytest.mark.parametrize(("count", "measure"), [(4, EXPECTED_AGREEMENT), (30, "top-1 agreement")])
def test_a_sound_classifier_stays_int8_and_the_budget_is_printed(build, cli, count, measure):
    bundle = build(classifier(0), **CLASSIFY, precision="int8", calibration=pictures(count))
    report = bundle.manifest.report
    assert [lift.reason for lift in report.lifts] == ["output head"]
    assert (report.accuracy.measure, report.accuracy.budget) == (measure, 0.1)
    shown = cli("inspect", bundle.path).out
    assert "within a budget of 0.1." in shown
    assert "jedic compare or jedic run --annotations" in shown
    assert f"Most sensitive layers, worst first: {report.accuracy.worst_layers[0]}" in shown


def test_max_loss_raises_the_budget(build):
    model, given = unbalanced(1, 1, kernel_size=3), {"precision": "int8", "calibration": SAMPLES}
    assert build(model, **given).manifest.report.accuracy.loss <= 0.1
    assert build(model, **given, max_loss=2).manifest.report.accuracy.loss > 0.3


@pytest.mark.parametrize("precision", ["int8", "auto"])
def test_plan_and_tune_keep_to_it_too(tmp_path, precision):
    model = save(unbalanced(1, 1, kernel_size=3), tmp_path / "m.onnx")
    given = {"precision": precision, "calibration": SAMPLES}
    planned = jedic.plan([model, model], output=tmp_path / "board", target="xavier", **given)
    tuned = tune(model, budget=0.01, output=tmp_path / "m.jedic", target="cpu", **given)
    for bundle in (tuned.bundle, *(each.bundle for each in planned.models)):
        accuracy = bundle.manifest.report.accuracy
        assert accuracy.loss <= accuracy.budget == 0.1 if accuracy else precision == "auto"


def test_auto_gives_up_no_accuracy_for_a_gain_inside_the_estimates_error():
    small = convolutions(3, channels=16, size=32)
    in_fp16, in_int8, chosen = (
        plan(small, target="orin-nano", precision=each) for each in ("fp16", "int8", "auto")
    )
    assert 1 < in_int8.report.estimated_fps / in_fp16.report.estimated_fps < 1.2
    assert chosen.recipe["precision"] == "fp16"
    assert "within the estimate's own error" in chosen.report.advice[1]
    assert plan(convolutions(), target="orin-nano", precision="auto").recipe["precision"] == "int8"


def test_a_model_that_may_take_pixel_values_is_probed_with_them(build):
    body = "s = Mul(x, x) t = Add(s, s) u = Sqrt(t) y = Neg(u)"
    bundle = build(parse("float[1, 3, 16, 16] x", body), "gpu", app="tensors")
    (lift,) = bundle.manifest.report.lifts
    assert (lift.to, "would overflow FP16" in lift.reason) == ("fp32", True)
    known = build(
        parse("float[1, 3, 16, 16] x", body), "gpu", app="features", app_options={"scale": 1 / 255}
    )
    assert known.manifest.report.lifts == []


def test_what_all_logits_share_is_not_counted_as_noise(build):
    """A softmax ignores it, so it changes neither an answer nor a score."""

    def loss(shared):
        model = classifier(0)
        head = next(tensor for tensor in model.graph.initializer if tensor.name == "u")
        head.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(head) + shared, "u"))
        given = {"precision": "int8", "calibration": pictures(8), "exact": True}
        return build(
            model, **CLASSIFY, **given, calibration_method="max"
        ).manifest.report.accuracy.loss

    assert loss(np.float32(30)) == pytest.approx(loss(np.float32(0)), rel=0.5)


def test_squeeze_and_excite_stays_in_fp16_on_the_gpu(build):
    body = """a = Conv(x, w) m = ReduceMean <axes = [2, 3]> (a) s = Conv(m, v) e = Sigmoid(s)
        g = Mul(a, e) b = Conv(g, v) y = Conv(b, v)"""
    model = parse("float[1, 3, 16, 16] x", body, w=kernel(8, 3, 3, 3), v=kernel(8, 8, 1, 1))

    report = build(
        model, preprocess="unit", precision="int8", calibration=pictures(8)
    ).manifest.report

    assert [lift.layers for lift in report.lifts if "pooled" in lift.reason] == [[2]]
