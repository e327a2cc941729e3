import weakref

import numpy as np
import pytest

import jedic
from jedic import InputError
from jedic.bundle.manifest import Manifest, Stage, TensorSpec
from jedic.passes.outline import outline
from jedic.runtime.batches import rows, write_frame
from jedic.runtime.host.host_driver import HostSlot
from jedic.runtime.host.sessions import Session
from tests.graphs import kernel, load, noise, parse, save

INPUTS = [
    TensorSpec("image", "float32", (4, 2)),
    TensorSpec("depth", "float32", (4,)),
    TensorSpec("size", "int64", (2,)),
]
OUTPUTS = [
    TensorSpec("scores", "float32", (4, 3)),
    TensorSpec("anchors", "float32", (10, 2)),
    TensorSpec("steps", "float32", (8, 4)),
    TensorSpec("total", "float32", ()),
]
STAGE = Stage(
    devices=["cpu"], precision="fp32", streams=1, layers=(0, 0), macs=0,
    inputs=INPUTS, outputs=OUTPUTS, onnx="",
)  # fmt: skip
MANIFEST = Manifest(model="", target="cpu", batch=4, inputs=INPUTS, outputs=OUTPUTS, stages=[STAGE])


@pytest.mark.parametrize("count", [1, 3, 4])
def test_only_tensors_with_a_row_for_each_frame_are_sliced(count):
    row = rows(MANIFEST, HostSlot(MANIFEST).outputs(), 0, count)
    assert [array.shape for array in row.values()] == [(count, 3), (10, 2), (8, 4), ()]


def test_a_partial_batch_repeats_its_first_frame_and_takes_other_inputs_whole():
    slot = HostSlot(MANIFEST)
    image = [[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]]

    count = write_frame({"image": image, "depth": [7.0, 8.0, 9.0], "size": [5, 6]}, slot, MANIFEST)

    assert count == 3
    assert [a.tolist() for a in slot.inputs().values()] == [
        [*image, image[0]],
        [7, 8, 9, 7],
        [5, 6],
    ]


@pytest.mark.parametrize(("depths", "sizes", "message"), [(3, 2, "numbers of"), (2, 1, "shape")])
def test_inputs_that_disagree_are_refused(depths, sizes, message):
    frame = {"image": np.ones((2, 2)), "depth": np.ones(depths), "size": np.ones(sizes, int)}
    with pytest.raises(InputError, match=message):
        write_frame(frame, HostSlot(MANIFEST), MANIFEST)


@pytest.mark.parametrize("batch", [2, 4, 6])
@pytest.mark.parametrize(
    "ending",
    [
        "y = Transpose <perm = [2, 0, 1]> (s)",  # time first, as a CRNN gives it
        "t = Transpose <perm = [2, 0, 1]> (s) y = Reshape(t, flat)",
        "t = Transpose <perm = [0, 2, 1]> (s) y = Reshape(t, flat)",
    ],
)
def test_each_picture_gets_its_own_part_of_an_output(tmp_path, ending, batch):
    constants = {"w": kernel(5, 3, 4, 1), "two": [2], "flat": [-1, 5], "priors": noise(batch, 2)}
    body = f"c = Conv(x, w) s = Squeeze(c, two) {ending} anchors = Neg(priors)"
    model = save(parse("float[n, 3, 4, 6] x", body, "y,anchors", **constants), tmp_path / "m.onnx")
    pictures = np.random.default_rng(0).integers(256, size=(5, 4, 6, 3), dtype=np.uint8)

    def results(size):
        options = {"target": "cpu", "app": "features", "preprocess": "unit"}
        options["output"] = tmp_path / f"{size}.jedic"
        with jedic.Predictor(jedic.compile(model, batch=size, **options), max_wait=60) as predict:
            return [result.arrays for result in predict.map(pictures)]

    for found, expected in zip(results(batch), results(1)):
        for name in ("y", "anchors"):
            np.testing.assert_allclose(found[name], expected[name], atol=1e-5)


def test_an_input_may_hold_its_frames_along_the_axis_that_is_named_for_them(build, cli):
    bundle = build(parse("float[4, batch, 2] x", "y = CumSum(x, zero)", zero=0), "cpu", batch=4)
    x = noise(4, 3, 2)
    np.save("x.npy", x)

    cli("run", bundle.path, "x.npy", "-r", "y.npy")

    with jedic.Pipeline(bundle) as pipeline:
        np.testing.assert_allclose(pipeline.run(x)["y"], x.cumsum(axis=0), atol=1e-5)
    np.testing.assert_allclose(
        np.load("y.npy").reshape(3, 4, 2), x.cumsum(axis=0).swapaxes(0, 1), atol=1e-5
    )


TURN = "Transpose <perm = [1, 0, 2]>"
LABELS = "b = Add(x, blank) labels = ArgMax <axis = 2> (b)"


@pytest.mark.parametrize(
    ("given", "body", "shape"),
    [
        ("int64[n, 4] x", f"e = Gather(table, x) y = {TURN} (e)", (4, 3, 5)),
        ("int64[4, batch] x", "y = Gather(table, x)", (4, 3, 5)),
        ("float[4, batch, 2, 2] x", "y = CumSum(x, zero)", (4, 3, 2, 2)),
        ("float[n, 4, 5] x", f"t = {TURN} (x) y = Reshape(t, wide)", (4, 15)),
        ("float[n, 4, 5] x", f"{LABELS} y = {TURN} (labels)", (4, 3, 1)),
        ("float[n, 4, 5] x", f"{LABELS} y = Reshape(labels, flat)", (12,)),
    ],
)
def test_the_batch_axis_is_found_where_plausible_frames_all_give_the_same(
    machines, tmp_path, given, body, shape
):
    machines.workstation()
    constants = {"table": noise(9, 5), "blank": [20.0, 0, 0, 0, 0], "wide": [4, -1], "flat": [-1]}
    output = "int64[] y" if "ArgMax" in body else "y"
    model = save(parse(given, body, output, zero=0, **constants), tmp_path / "m.onnx")
    bundle = jedic.compile(model, batch=4, target="gpu", precision="fp32", output=tmp_path / "b")
    (entry,) = (graph := jedic.load(model, batch=3)).inputs
    x = np.random.default_rng(0).integers(9, size=entry.shape).astype(entry.dtype)
    x *= 1 if entry.dtype == np.int64 else 10

    with jedic.Pipeline(bundle) as host, jedic.Pipeline(bundle, device_outputs=True) as device:
        for found in (host.run(x)["y"], device.run(x)["y"].numpy()):
            assert found.shape == shape
            np.testing.assert_allclose(found, graph.run({"x": x})["y"])


def test_a_model_that_cannot_be_run_has_the_batch_axis_that_its_file_names():
    model = parse("float[batch, 4] x", "y, z = own.Turn(x)", "float[4, batch] y, float[9, 4] z")
    outputs = outline(load(model, batch=4), 4).manifest.outputs
    assert [tensor.axis_of(4) for tensor in outputs] == [1, None]


def test_a_stage_keeps_no_earlier_input_whose_size_depends_on_the_data():
    model = parse("float[n] x", "y = ReduceSum(x)", "float[1] y")
    session, y, given = Session(model.SerializeToString()), np.zeros(1, np.float32), []
    for size in range(1, 6):
        given.append(weakref.ref(x := np.ones(size, np.float32)))
        session.run_into({"x": x, "y": y})
        assert y.tolist() == [size]
    assert [each() is not None for each in given] == [False] * 4 + [True]
