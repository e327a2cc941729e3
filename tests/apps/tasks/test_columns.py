"""Which column holds what is told from the graph and its values, whoever exported the model."""

import numpy as np
import pytest

import jedic
from jedic import InputError
from jedic.apps.tasks.storing import task_of
from tests.apps.forms import CELLS, CENTRE, CORNERS, Form, table
from tests.apps.making import assert_found, floats
from tests.graphs import noise, parse
from tests.marks import slow_but
from tests.passes.embed.models import TASKS, ultralytics

GREY = np.full((64, 64, 3), 90, np.uint8)
FOUND = [*CORNERS, 0.6, 1]


def detect(bundle, **options):
    with jedic.Predictor(bundle, **options) as predict:
        return predict(GREY)


def chosen_rows(order, least, inputs="float[1, 3, 64, 64] images", more="", outputs="y"):
    """Rows that a threshold has chosen. The classes come from an ArgMax, the scores a Sigmoid."""
    body = f"""m = ReduceMean <keepdims = 0> (images)  z = Mul(m, tiny)
        l = Add(logits, z)  s = Sigmoid(l)  score = ReduceMax <axes = [1]> (s)
        best = ArgMax <axis = 1> (s)  class = Cast <to = 1> (best)  box = Add(corners, z)
        none = Mul(best, zero)  image = Cast <to = 1> (none)
        all = Concat <axis = 1> ({order})  flat = Reshape(score, row)  kept = Greater(flat, least)
        y = Compress <axis = 0> (all, kept) {more}"""
    constants = {"logits": floats([[-9, np.log(1.5)], [-9, -9]]), "corners": floats([CORNERS] * 2)}
    return parse(inputs, body, outputs, tiny=1e-12, zero=0, row=[-1], least=least, **constants)


@pytest.mark.parametrize("least", [0.25, 0.9], ids=["by the values", "with no row to go by"])
@pytest.mark.parametrize("order", ["image,box,class,score", "image,box,score,class"])
def test_rows_of_seven_in_either_order(build, order, least):
    bundle = build(chosen_rows(order, least), target="cpu")

    assert task_of(bundle.manifest).decoder.columns == order
    assert_found(detect(bundle), *[FOUND] * (least < 0.6))


def test_rows_that_fit_both_orders_are_not_read(build, caplog):
    rows = floats([[0, *CORNERS, 1, 0]])
    body = """m = ReduceMean <keepdims = 0> (x)  z = Mul(m, nothing)  all = Add(rows, z)
        kept = Equal(z, zeros)  y = Compress <axis = 0> (all, kept)"""
    model = parse("float[1, 3, 64, 64] x", body, rows=rows, nothing=0.0, zeros=[0.0])

    assert build(model, target="cpu").manifest.application_name == "tensors"
    assert "columns=image,box,score,class" in caplog.text
    with pytest.raises(InputError, match="more than one way"):
        build(model, target="cpu", app="end2end")
    chosen = build(model, target="cpu", app_options={"columns": "image,box,score,class"})
    assert_found(detect(chosen), [*CORNERS, 1, 0])


def test_rows_of_six_with_the_class_before_the_score(build):
    model = Form("", {"output0": table(30, [*CORNERS, 1, 0.6])}).model()
    assert_found(detect(build(model, target="cpu")), FOUND)


def test_scores_and_classes_of_one_type_are_told_by_their_values(build):
    outputs = {"n": [[30]], "b": table(30, CORNERS), "p": table(30, [1]), "q": table(30, [0.6])}
    outputs.update(p=outputs["p"][..., 0], q=outputs["q"][..., 0])
    assert_found(detect(build(Form("", outputs).model(), target="cpu")), FOUND)


@pytest.mark.parametrize(
    ("row", "angles"), [([*CORNERS, 0.6], None), ([*CENTRE, 0.3, 0.6], [pytest.approx(0.3)])]
)
def test_mmdeploy_is_read_once_its_pre_processing_is_given(build, row, angles):
    model = Form("", {"dets": table(30, row), "labels": table(30, [1])[..., 0]}).model()
    bundle = build(model, target="cpu")

    with pytest.raises(InputError, match="--preprocess"):
        detect(bundle)
    assert_found(found := detect(bundle, preprocess="imagenet"), FOUND)
    assert angles == (found.angles if angles is None else found.angles.tolist())


def test_masks_that_are_not_read_are_named(build, caplog):
    tables = {"dets": table(30, [*CORNERS, 0.6]), "labels": table(30, [1])[..., 0]}
    model = Form("", {**tables, "masks": noise(1, 30, 7, 7)}).model()
    caplog.set_level("INFO")

    assert_found(detect(build(model, target="cpu", preprocess="imagenet")), FOUND)
    assert "detections leave out masks" in caplog.text


PADDLES_INPUTS = "float[1, 2] im_shape, float[1, 3, 64, 64] images, float[1, 2] scale_factor"


def test_paddle_whose_picture_is_not_its_first_input(build):
    count = "sizes = Shape <end = 1> (y)  count = Cast <to = 6> (sizes)"
    model = chosen_rows("class,score,box", 0.25, PADDLES_INPUTS, count, "float[] y, int32[] count")

    bundle = build(model, target="cpu", preprocess="unit")

    assert bundle.manifest.application_name == "paddle"
    assert_found(detect(bundle), FOUND)


def test_paddle_lists_a_batchs_boxes_one_image_after_another(build):
    """Each image has its brightness for a score, and a dark one has no row."""
    body = """m = ReduceMean <axes = [1, 2, 3], keepdims = 0> (images)  s = Unsqueeze(m, one)
        all = Concat <axis = 1> (classes, s, corners)  kept = Greater(m, least)
        y = Compress <axis = 0> (all, kept)  count = Cast <to = 6> (kept)"""
    constants = {"classes": floats([[1]] * 3), "corners": floats([CORNERS] * 3), "least": 0.25}
    inputs = "float[3, 3, 64, 64] images, float[3, 2] scale_factor"
    model = parse(inputs, body, "float[] y, int32[] count", one=[1], **constants)

    with jedic.Predictor(build(model, target="cpu", preprocess="unit"), max_wait=9) as predict:
        found = predict.map(np.full_like(GREY, level) for level in (0, 102, 204))
        scores = [each.scores.tolist() for each in found]

    assert scores == [[], [pytest.approx(0.4, abs=1e-3)], [pytest.approx(0.8, abs=1e-3)]]


@pytest.mark.parametrize("embed", [False, True])
def test_paddle_without_nms_has_its_scores_the_other_way(build, embed):
    outputs = {"b": table(CELLS, CORNERS), "s": table(CELLS, [0.1, 0.6]).swapaxes(1, 2)}
    model = Form("", outputs, inputs=", float[1, 2] scale_factor").model()
    assert_found(detect(build(model, target="cpu", preprocess="unit", embed=embed)), FOUND)


def joined_rows(parts, perm):
    """One row for each cell, in which only one shows an object."""
    logits = np.full((1, 3, CELLS), -20, np.float32)
    logits[0, :, 5] = 20, -20, np.log(1.5)
    body = f"""m = ReduceMean <keepdims = 0> (images)  z = Mul(m, tiny)  l = Add(logits, z)
        o, c = Split <axis = 1> (l, sizes)  objectness = Sigmoid(o)  scores = Sigmoid(c)
        box = Add(boxes, z)  t = Concat <axis = 1> ({parts})
        output = Transpose <perm = {perm}> (t)"""
    boxes = np.tile(floats(CENTRE)[None, :, None], CELLS)
    constants = {"logits": logits, "boxes": boxes, "sizes": [1, 2], "tiny": 1e-12}
    return parse("float[1, 3, 64, 64] images", body, "output", **constants)


@pytest.mark.parametrize("perm", [[0, 1, 2], [0, 2, 1]], ids=["columns first", "rows first"])
@pytest.mark.parametrize("parts", ["box,scores", "box,objectness,scores"])
def test_objectness_is_told_from_the_graph_and_not_from_how_the_table_lies(build, parts, perm):
    bundle = build(joined_rows(parts, perm), target="cpu")

    assert task_of(bundle.manifest).decoder.columns == parts
    assert_found(detect(bundle), FOUND)


def tapped(graph):
    """It has the very shape of a segmenter's prototypes."""
    graph.add_output("r")


def tapped_first(graph):
    graph.gs.outputs.insert(0, graph.tensor("f8"))


def pooled(graph):
    with graph.append() as new:
        graph.add_output(new.op("GlobalAveragePool", graph.tensor("f8")))


def derived(graph):
    """It has the very shape of the model's own."""
    with graph.append() as new:
        graph.add_output(new.op("Mul", graph.outputs[0], 0.5))


@pytest.mark.parametrize("embed", [False, True])
@pytest.mark.parametrize("edit", [tapped, tapped_first, pooled, derived])
@pytest.mark.parametrize(
    "task", [*slow_but(["darknet"], ["detect", "segment", "darknet"]), "detect without metadata"]
)
def test_adding_an_output_to_a_detector_keeps_its_task(tmp_path, task, edit, embed):
    graph = TASKS[task][0](1) if task in TASKS else ultralytics(1, "detect")
    graph.properties = graph.properties if task in TASKS else {}
    picture = (abs(noise(64, 64, 3)) * 99).astype(np.uint8)

    def compiled(name):
        bundle = jedic.compile(graph, target="cpu", embed=embed, output=tmp_path / name)
        with jedic.Predictor(bundle) as predict:
            return bundle.manifest, predict(picture)

    plain, expected = compiled("plain")
    edit(graph)
    edited, found = compiled("edited")

    assert (edited.application_name, len(expected) > 0) == (plain.application_name, True)
    assert len(edited.outputs) == len(plain.outputs) + 1
    np.testing.assert_allclose(found.boxes, expected.boxes, atol=1e-3)
