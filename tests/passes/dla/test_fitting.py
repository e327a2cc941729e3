import json
from dataclasses import replace
from itertools import product

import numpy as np
import onnx
import pytest

import jedic
from jedic.options import Options
from jedic.passes.partition.placement import into_phases
from jedic.report.inspection import inspect_model
from jedic.targets import ORIN_DLA, TARGETS
from tests.graphs import (
    assert_same,
    chain,
    devices,
    feed,
    kernel,
    load,
    ops,
    parse,
    random_model,
    run_bundle,
    run_onnx,
    stage_graphs,
)


def row_model(row):
    """Make the one-node model that a row of dla_verdicts.json describes."""
    names, inputs, constants = [], [], []
    for index, shape in enumerate(row["input_shapes"]):
        names.append("" if shape is None else f"in{index}")
        if shape is not None and str(index) not in row["constant_inputs"]:
            inputs.append(onnx.helper.make_tensor_value_info(names[-1], 1, shape))
        elif shape is not None:
            values = row["constant_inputs"][str(index)] or np.full(shape, 0.5)
            dtype = np.int64 if row["op"] in ("Reshape", "Slice", "Split") else np.float32
            array = np.array(values, dtype).reshape(shape)
            constants.append(onnx.numpy_helper.from_array(array, names[-1]))
    count = len(row["constant_inputs"]["1"]) if row["op"] == "Split" else 1
    outputs = [onnx.ValueInfoProto(name=f"out{index}") for index in range(count)]
    node = onnx.helper.make_node(row["op"], names, [t.name for t in outputs], **row["attrs"])
    graph = onnx.helper.make_graph([node], "row", inputs, outputs, constants)
    return onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", row["opset"])])


def test_the_rules_agree_with_real_boards(data):
    rows = json.loads((data / "boards" / "dla_verdicts.json").read_text())
    wrong = []
    for row in (row for row in rows if not row["context"]):
        options = Options(target=f"{row['dla']}@{row['tensorrt']}", precision=row["precision"][:4])
        (layer,) = inspect_model(load(row_model(row)), options).layers
        if (layer.dla == "native") != row["accepted"]:
            wrong.append((row["id"], layer.reason))
    assert len(rows) > 40
    assert wrong == []


@pytest.mark.parametrize(
    ("target", "shape", "body", "reason"),
    [
        ("orin", "1, 2, 8, 8", "y = Softmax <axis = 1> (x)", None),
        ("xavier", "1, 2, 8, 8", "y = Softmax <axis = 1> (x)", "only Orin"),
        ("orin", "1, 2, 2, 2000", "y = Softmax(x)", "axis length is 2000"),
        ("orin", "1, 2, 8", "y = Relu(x)", "3 dimensions"),
        ("orin", "1, 2, 1, 9000", "y = Relu(x)", "up to 8192"),
        ("orin", "5000, 1, 1, 1", "y = Relu(x)", "batch is 5000"),
        ("orin", "1, 2, 20, 20", "y = Conv <strides = [9, 9]> (x, w)", "stride is 9"),
        ("orin", "1, 2, 8, 8", "y = Conv <pads = [3, 3, 3, 3]> (x, w)", "as wide as its kernel"),
        ("orin", "1, 2, 8, 8", "y = Conv(x, x)", "computed at run time"),
        ("orin", "1, 2, 8, 8", "y = Concat <axis = 2> (x, x)", "channel axis"),
        ("orin", "2, 2, 8, 8", "y = Transpose <perm = [1, 0, 2, 3]> (x)", "batch axis"),
        ("orin", "1, 2, 8, 8", "y = LRN <size = 11> (x)", "3, 5, 7 or 9"),
        ("orin", "1, 2, 8, 8", "y = com.microsoft.QuickGelu(x)", "no QuickGelu"),
        ("thor", "1, 2, 8, 8", "y = Relu(x)", "no usable DLA"),
        ("orin@10.16", "1, 2, 8, 8", "y = Relu(x)", "no usable DLA"),
        ("orin@11.4.1", "1, 2, 8, 8", "y = Relu(x)", None),
    ],
)
def test_a_refusal_says_why(target, shape, body, reason):
    net = load(parse(f"float[{shape}] x", body, w=kernel(2, 2, 3, 3)))
    (layer,) = inspect_model(net, Options(target=target)).layers
    assert layer.dla == ("unsupported" if reason else "native")
    assert (reason or "") in (layer.reason or "")


TWENTY = chain(*["Conv", "Mish"] * 20)


def test_a_mish_network_is_one_loadable(build):
    bundle = build(TWENTY, "dla")
    report = bundle.manifest.report
    assert (devices(bundle), bundle.manifest.stages[0].loadables, report.moves) == (["dla0"], 1, [])
    assert [(r.name, r.layers) for r in report.rewrites] == [("Mish from sigmoids", [*range(20)])]
    assert 0 < report.error < 0.02


@pytest.mark.parametrize(
    ("options", "loadables"),
    [
        ({"split": "dla", "streams": 1}, 16),
        ({"split": "dla", "streams": 2}, 8),
        ({"split": "dla0+dla1", "streams": 2}, 16),
        ({"split": "dla0:dla0", "streams": 1}, 16),
        ({"split": "dla0:dla1", "streams": 1}, 20),
        ({"split": "dla", "streams": 1, "max_loadables": 3}, 3),
    ],
)
def test_exact_mish_stays_within_the_limit_on_loadables(build, options, loadables):
    bundle = build(TWENTY, exact=True, **options)
    manifest = bundle.manifest
    assert sum(stage.loadables for stage in manifest.stages) == loadables
    assert manifest.report.rewrites == []
    assert any("no Softplus" in move.reason for move in manifest.report.moves)
    assert any("loadables" in move.reason for move in manifest.report.moves) == (loadables < 20)
    assert manifest.report.error < 1e-4


def test_only_the_dlas_stages_are_rewritten(build):
    first, second = stage_graphs(build(chain("Conv", "Mish", "Conv", "Mish"), "dla:gpu@layer0"))
    assert "Softplus" not in ops(first)
    assert ops(second) == ["Conv", "Softplus", "Tanh", "Mul"]


def test_an_island_too_small_goes_to_the_gpu_as_it_was(build):
    body = """a = Conv(x, w) b = Erf(a) c = MaxPool <kernel_shape = [9, 9]> (b) d = Erf(c)
        y = Conv(d, w)"""
    bundle = build(parse("float[1, 2, 16, 16] x", body, w=kernel(2, 2, 3, 3)), "dla")
    assert devices(bundle) == ["dla0", "gpu", "dla0"]
    assert ops(stage_graphs(bundle)[1]) == ["Erf", "MaxPool", "Erf"]
    assert bundle.manifest.report.rewrites == []


def test_parallel_branches_share_their_hand_overs(build):
    body = """a = Conv(x, w) b = Erf(a) c = Conv(b, w) d = Conv(a, w) e = Erf(d) f = Conv(e, w)
        y = Add(c, f)"""
    bundle = build(parse("float[1, 2, 8, 8] x", body, w=kernel(2, 2, 1, 1)), "dla", streams=3)
    assert devices(bundle) == ["dla0", "gpu", "dla0"]
    assert {(s.precision, s.streams) for s in bundle.manifest.stages} == {("fp16", 3)}


@pytest.mark.parametrize("seed", range(25))
def test_no_order_has_fewer_hand_overs(seed):
    random = np.random.RandomState(seed)
    nodes = load(random_model(seed)).nodes[:8]
    kinds = {node.name: random.choice(["dla", "gpu"]) for node in nodes}
    index = {node.name: i for i, node in enumerate(nodes)}
    edges = [(index[t.inputs[0].name], index[n.name]) for n in nodes for t in n.inputs if t.inputs]
    count = len(into_phases(nodes, kinds))

    for first in ("dla", "gpu"):  # try every way to fit the nodes into one phase fewer
        slots = [range(kinds[node.name] != first, count - 1, 2) for node in nodes]
        assert not any(all(way[a] <= way[b] for a, b in edges) for way in product(*slots))


def test_what_falls_back_joins_the_gpu_stage_beside_it(build):
    bundle = build(chain("Erf", "Conv", "Erf", "Conv"), "dla:gpu@layer1")
    assert devices(bundle) == ["gpu", "dla0", "gpu"]
    assert ops(stage_graphs(bundle)[2]) == ["Erf", "Conv"]


def test_strict_refuses_to_fall_back_unless_asked_by_a_pin(build):
    model = chain("Conv", "Conv", "Erf", "Conv")
    with pytest.raises(jedic.InputError, match="layer 1: the DLA has no Erf"):
        build(model, "dla", strict=True)
    assert devices(build(model, "dla", strict=True, pin=["1=gpu"])) == ["dla0", "gpu", "dla0"]
    with pytest.raises(jedic.InputError, match="pinned to the DLA"):
        build(model, "dla", pin=["layer1=dla"])


def test_a_tail_sized_by_the_data_stays_in_one_stage(build):
    body = "a = Conv(x, w) b = Relu(a) n = NonZero(b) f = Cast <to = 1> (n) y = Relu(f)"
    model = parse("float[1, 2, 4, 4] x", body, w=kernel(2, 2, 1, 1))
    bundle = build(model, "dla")
    assert devices(bundle) == ["dla0", "gpu"]
    inputs = feed(bundle.manifest)
    assert_same(run_bundle(bundle, inputs), run_onnx(model, inputs))


def test_a_pinned_dynamic_batch_is_placed_like_a_static_one(build):
    body = """a = Conv(x, w) s = Shape(a) n = Gather(s, first) t = Concat <axis = 0> (n, rest)
        b = Reshape(a, t) y = Conv(b, w)"""
    model = parse("float[n, 2, 4, 4] x", body, w=kernel(2, 2, 1, 1), first=[0], rest=[2, 2, 8])
    assert devices(build(model, "dla", batch=2, strict=True)) == ["dla0"]


def test_a_stage_over_the_memory_limit_is_divided_evenly(build, monkeypatch):
    small = replace(ORIN_DLA, loadable_bytes=5 * 16 * 16 * 32)
    monkeypatch.setitem(TARGETS, "orin", replace(TARGETS["orin"], dla=small))
    stages = build(chain(*["Conv"] * 6), "dla", strict=True).manifest.stages
    assert [(s.devices, s.layers) for s in stages] == [(["dla0"], (0, 2)), (["dla0"], (3, 5))]


@pytest.mark.parametrize(("target", "warned"), [("orin", True), ("xavier", False)])
def test_fp16_on_orins_dla_gets_a_warning(build, caplog, target, warned):
    build(chain("Conv"), "dla", target=target)
    assert ("17.7 ms" in caplog.text) == warned


@pytest.mark.parametrize(
    ("size", "loadables"), [(416, 1), pytest.param(608, 2, marks=pytest.mark.slow)]
)
def test_yolov4s_backbone_stays_on_the_dla(size, loadables):
    options = Options(target="orin", split="dla:gpu@layer120", input_shape=(1, 3, size, size))
    *on_dla, on_gpu = inspect_model("zoo:yolov4", options).stages
    assert [(s.devices, s.loadables) for s in on_dla] == [(["dla0"], 1)] * loadables
    assert (on_dla[-1].layers[1], on_gpu.devices, on_gpu.layers) == (120, ["gpu"], (121, 161))
    assert len(on_gpu.inputs) == 4


STOCK = ["yolov2", "yolov3-spp", "yolov4", "yolov4-tiny", "yolov4-csp", "yolov7-tiny"]
STOCK += ["csresnext50-panet-spp", "resnet50"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "shape"),
    [(f"darknet/cfg/{name}.cfg", "1x3x416x416") for name in STOCK]
    + [("darknet/trained/yolo-fastest-1.1.cfg", None), ("onnx/yolox_nano.onnx", None)],
)
def test_stock_networks_fit_the_dla(data, path, shape):
    found = inspect_model(data / path, Options(target="orin", split="dla", input_shape=shape))
    on_dla = sum(layer.macs for layer in found.layers if layer.devices == "dla0")
    assert on_dla >= 0.95 * sum(layer.macs for layer in found.layers)
    assert sum(stage.loadables for stage in found.stages) <= 4


@pytest.mark.slow
def test_yolov4s_heads_survive_the_approximation(tmp_path):
    options = {"split": "dla:gpu@layer120", "input_shape": "1x3x416x416", "target": "orin"}
    bundle = jedic.compile("zoo:yolov4", output=tmp_path / "out.jedic", **options)
    assert bundle.manifest.report.error < 0.02
