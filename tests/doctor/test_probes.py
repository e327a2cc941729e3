"""What the report puts to a board, rehearsed on the doubles."""

import json

import onnx
import pytest

from jedic import JedicError
from jedic.doctor.board_report import all_probes
from jedic.doctor.probes import experiments, timings, verdicts
from jedic.doctor.probes.probe import Answer
from jedic.doctor.probes.rewrites import PATTERNS
from jedic.options import Options
from jedic.passes import simplify
from jedic.passes.dla import rules
from jedic.passes.dla.rewrites import REWRITES, rewrite_for_dla
from jedic.passes.lowering import lower
from jedic.report.inspection import inspect_model
from jedic.search.rates import Constants
from jedic.targets import ORIN_DLA, XAVIER_DLA
from tests.doubles.machines import WITH_DLA
from tests.graphs import load
from tests.passes.dla.test_fitting import row_model
from tools.published import read_cases

DLAS = (XAVIER_DLA, ORIN_DLA)


@pytest.fixture(autouse=True)
def _setting(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(experiments, "SECONDS", 0)


def ask(id):
    (probe,) = (probe for probe in all_probes("10.3.0") if probe.id == id)
    return json.loads(json.dumps(probe.run()))


def the_tests_predict(row):
    options = Options(target=f"{row['dla']}@{row['tensorrt']}", precision=row["precision"])
    (layer,) = inspect_model(load(row_model(row)), options).layers
    return layer.dla == "native"


def test_each_rule_is_asked_about_from_both_sides():
    nodes = [node for model in verdicts.NODES.values() for node in model.graph().nodes]
    known = [node for node in nodes if node.op in rules._RULES]
    outcomes = {
        (rule, rule(node, dla) is None)
        for node in known
        for dla in DLAS
        for rule in (rules._tensors_fit, *rules._RULES[node.op])
        if rule is rules._tensors_fit or not rules._tensors_fit(node, dla)
        if rule is rules._parameters_are_constant or node.op != "Conv" or node.inputs[1].name == "w"
    }
    every = {rules._tensors_fit, *(rule for own in rules._RULES.values() for rule in own)}

    # That rule is about neighbours, so its refusal is asked about with its rewrite.
    assert {(x, passes) for x in every for passes in (True, False)} - outcomes == {
        (rules._reshape, False)
    }
    assert {node.op for node in known if not rules.refusal(node, ORIN_DLA)} == set(rules._RULES)


@pytest.mark.parametrize("dla", DLAS, ids=lambda dla: dla.name)
def test_each_rewrite_has_a_model_that_needs_it(dla):
    assert list(PATTERNS) == [rewrite.name for rewrite in REWRITES]
    for name, model in PATTERNS.items():
        simplify(graph := model.graph())
        applied = rewrite_for_dla(graph, dla, lambda node: True, exact=False)
        assert name in [rewrite.name for rewrite in applied]
        assert not any(rules.refusal(node, dla) for node in graph.nodes), name


@pytest.mark.parametrize(
    ("name", "control", "node", "predicted", "accepted", "reason"),
    [
        ("resize-linear-4", "breaking", None, True, True, ""),
        ("maxpool-window-9", "breaking", None, False, True, ""),
        ("softplus", "breaking", None, False, False, "Unsupported on DLA"),
        ("clip-0-6", "off_the_dla", "Clip_y", True, False, "Unsupported on DLA"),
        ("conv-3x3", "breaking", "Conv_y", True, False, "Could not find any implementation"),
        ("split-channels", "unparsed", "Split", True, False, "refuses Split"),
    ],
)
def test_a_verdict_is_the_builders_and_a_row_that_the_tests_read(
    machines, name, control, node, predicted, accepted, reason
):
    getattr(machines.jetson().trt, control).add(node)

    row = ask(f"orin-{name}-fp16")

    assert (row["predicted"], row["accepted"], row["context"]) == (predicted, accepted, None)
    assert row["agrees"] == (predicted == accepted)
    assert reason in row["reason"]
    assert the_tests_predict(row) == predicted


def test_a_lack_of_memory_is_no_verdict(machines):
    machines.jetson().trt.out_of_memory = True
    with pytest.raises(JedicError, match="lacks memory"):
        ask("orin-relu-fp16")


def test_wrong_values_are_found(machines):
    machines.jetson("8.5.2.2")
    right, wrong = ask("image-padding-1"), ask("image-padding-3")
    assert (right["agrees"], wrong["agrees"]) == (True, False)
    assert wrong["found"]["error"] > 10 * wrong["predicted"]["error"]


def test_a_build_is_held_to_the_flags_in_question(machines):
    machines.jetson().trt.refused = {"DIRECT_IO"}
    assert not ask("without-fallback-fp16")["found"]["on_dla"]
    assert ask("with-fallback-fp16")["agrees"]


def test_a_format_that_is_refused_is_found(machines):
    machines.jetson().trt.refused = {"CHW16"}
    entry = ask("dla-fp16")
    assert [entry[side]["formats"] for side in ("predicted", "found")] == [["CHW16"], ["LINEAR"]]
    assert not entry["agrees"]


def test_both_choices_of_scale_reach_the_builder(machines):
    builds = machines.jetson().trt.builds
    ask("silu-own-scales"), ask("silu-one-scale")
    own, shared = (build["ranges"] for build in builds)
    assert own["s"] <= 1 < own["c"] == shared["c"] == shared["s"]


def test_the_limit_on_loadables_is_counted(machines):
    """The double counts engines only."""
    machines.jetson()
    engines, contexts = ask("loadables-engines"), ask("loadables-contexts")
    assert (engines["agrees"], contexts["agrees"]) == (True, False)
    assert contexts["found"] == {"runs_16": True, "runs_17": True}


@pytest.mark.parametrize(
    ("key", "predicted", "close", "far"),
    [("ms", 2.0, 2.9, 1.3), ("speedup", 1.8, 1.9, 1.0), ("error", 0.02, 0.0, 0.06)],
)
def test_a_figure_agrees_within_its_margin(key, predicted, close, far):
    verdicts = [Answer({key: predicted}, x).agrees for x in ({key: close}, {key: far}, {})]
    assert verdicts == [True, False, False]


def test_a_board_without_a_dla_is_asked_about_its_gpu(machines):
    machines.jetson(module="orin-nano", dla_cores=0)
    ids = [probe.id for probe in all_probes("10.3.0")]
    assert {"gpu-int8", "yolov4-gpu-fp16"} <= set(ids)
    assert not [id for id in ids if "dla" in id or "orin" in id]


@pytest.mark.parametrize("device", ["gpu", "dla"])
def test_the_cost_fit_reads_a_timing_and_predicts_the_same(machines, monkeypatch, tmp_path, device):
    machines.jetson()
    monkeypatch.setattr(timings, "NETWORKS", [timings.TimedNetwork("shapes", "shapes", 64)])
    monkeypatch.setattr("tools.published.NETWORKS", {"shapes": "zoo:shapes"})

    row = ask(f"shapes-{device}-int8")

    (tmp_path / "timings.json").write_text(json.dumps([row]))
    (case,) = read_cases(tmp_path / "timings.json")
    assert (case.label, case.published) == (f"orin {device} int8", row["ms"])
    assert case.predict(Constants()) == pytest.approx(row["predicted_ms"], rel=1e-3)


@pytest.mark.slow
def test_the_real_parser_reads_every_model():
    """Or a board's refusal might be of the model's form, and not the DLA's."""
    trt = pytest.importorskip("tensorrt_rtx")
    logger = trt.Logger(trt.Logger.INTERNAL_ERROR)
    builder, refused = trt.Builder(logger), []
    for name, model in {**verdicts.NODES, **PATTERNS}.items():
        onnx.checker.check_model(onnx.shape_inference.infer_shapes(model.model()))
        lowered = lower(model.graph(), "fp16", strongly_typed=False, dla=True, io_types={})
        lowered.graph.save("probe.onnx")
        network = builder.create_network(0)
        if not trt.OnnxParser(network, logger).parse_from_file("probe.onnx"):
            refused.append(name)
    assert refused == ["maxpool-dilated"]  # which TensorRT has on no device


@pytest.mark.slow
@pytest.mark.parametrize("version", WITH_DLA)
def test_every_small_probe_runs(machines, data, version):
    """The double takes much that a DLA refuses, so only what is predicted to work is held to it."""
    machines.jetson(version)
    (published, *_) = json.loads((data / "boards" / "dla_verdicts.json").read_text())
    probes = [probe for probe in all_probes(version[:6].rstrip(".")) if probe.section != "timings"]
    assert len({probe.id for probe in probes}) == len(probes)

    for probe in probes:
        entry = json.loads(json.dumps({"id": probe.id, **probe.run()}))
        if probe.section == "verdicts":
            assert published.keys() <= entry.keys()
            assert the_tests_predict(entry) == entry["predicted"], entry
            assert entry["agrees"] or not entry["predicted"], entry
        elif probe.section == "rewrites":
            assert entry["predicted"]["on_dla"] != probe.id.endswith("needed"), entry
            assert entry["agrees"] or probe.id.endswith("needed"), entry
        elif version.startswith("11") and probe.id == "without-fallback-fp16":
            assert "needs a reformat" in entry["found"]["reason"]  # its GPU takes no CHW16
        else:
            assert entry["predicted"].keys() <= entry["found"].keys(), entry
