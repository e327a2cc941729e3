"""Each bundle says how it was made, and that makes it again."""

import hashlib
import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml

import jedic
from jedic.options import FLAGS
from tests.graphs import chain, kernel, noise, parse, save
from tests.marks import slow_but
from tests.passes.int8.test_quantizing import PLAIN, SAMPLES, unbalanced
from tests.search.graphs import convolutions
from tests.search.test_promises import sensitive_start

FIXTURES = Path(__file__).parents[1] / "fixtures"


def recipe_of(bundle):
    return yaml.safe_load((Path(bundle) / "recipe.yaml").read_text())


def stage_hashes(bundle):
    return {name: x for name, x in bundle.manifest.files.items() if name.startswith("stages/")}


@pytest.fixture
def again(tmp_path, monkeypatch):
    """Compile by a bundle's recipe, with an empty cache."""

    def compile_again(bundle, model=tmp_path / "model.onnx", **options):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "empty"))
        recipe = bundle.path / "recipe.yaml"
        return jedic.compile(model, recipe=recipe, output=tmp_path / "again.jedic", **options)

    return compile_again


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (PLAIN, {"split": "dla:gpu", "streams": "1:3", "pin": {1: "gpu"}, "cuda_graphs": False}),
        (PLAIN, {"split": "gpu:gpu", "aux_streams": ":1", "layer_precision": ["0=fp32"]}),
        (parse("float[1, 3, 8, 8] x", "y = Mul(x, x)"), {"verify": False}),
        (PLAIN, {"batch": 4, "input_shape": (1, 8, 24, 24), "split": "auto"}),
        (unbalanced(3, 3), {"split": "dla", "precision": "int8", "calibration": SAMPLES}),
        (unbalanced(1, 1, 3), {"precision": "int8", "calibration": SAMPLES, "max_loss": 0.05}),
        (sensitive_start(), {"precision": "auto", "calibration": noise(4, 32, 40, 40)}),
    ],
)
def test_a_recipe_gives_the_same_stages_without_a_search(build, again, model, options):
    first = build(model, **options)
    second = again(first, calibration=options.get("calibration"))
    assert stage_hashes(second) == stage_hashes(first)
    assert recipe_of(second) == recipe_of(first)
    assert (second.manifest.buffers, second.manifest.report.candidates) == (
        first.manifest.buffers,
        [],
    )


def test_a_recipe_holds_the_task_and_no_path(tmp_path, again):
    (tmp_path / "my.names").write_text("no\n007\na: [b]\n")
    task = {"names": tmp_path / "my.names", "app_options": {"threshold": 0.4, "mean": (0, 0, 0.1)}}
    given = {"frame_size": (320, 240), "top_k": 50, "timing_cache": tmp_path / "t", **task}
    first = jedic.compile("zoo:shapes", target="orin", output=tmp_path / "x.jedic", **given)
    (tmp_path / "my.names").unlink()

    second = again(first, "zoo:shapes")

    assert stage_hashes(second) == stage_hashes(first)
    assert second.manifest.metadata == first.manifest.metadata
    assert second.manifest.metadata["application"]["names"] == ["no", "007", "a: [b]"]
    for name in ("recipe.yaml", "manifest.json"):
        assert str(tmp_path) not in (first.path / name).read_text()
    assert again(first, "zoo:shapes", embed=False).manifest.inputs[0].dtype == "float32"
    options = again(first, "zoo:shapes", app_options={"nms": 0.3}).manifest.metadata["application"]
    assert (options["options"]["nms"], options["options"]["threshold"]) == (0.3, 0.4)


def test_a_flag_overrides_the_recipe_and_what_went_with_it(build, again):
    first = build(PLAIN, "dla0+dla1:gpu@layer1", streams="4:3", buffers=5, batch=2)
    assert [x.streams for x in again(first, streams=2).manifest.stages] == [2, 2]
    assert again(first, streams=2).manifest.buffers == 5
    other = again(first, split="gpu", batch=3).manifest
    assert ([x.devices for x in other.stages], other.batch) == ([["gpu"]], 3)
    moved = again(first, split="dla0+dla1:gpu@layer0", input_shape="1x8x8x8").manifest
    assert ([x.streams for x in moved.stages], moved.buffers, moved.batch) == ([4, 3], 5, 2)
    assert again(first, split="auto").manifest.report.candidates
    assert again(first, input_shape="3x8x8x8").manifest.inputs[0].shape == (3, 8, 8, 8)


def test_a_recipe_serves_a_retrained_model_within_the_budget_and_no_other(build, again, tmp_path):
    def model(gain):
        scale = np.array([gain] + [1] * 7, np.float32).reshape(8, 1, 1, 1)
        body = "a = Conv(x, w) u = Conv(a, up) b = Abs(u) c = Conv(b, undo) y = Conv(c, w)"
        undo = kernel(8, 8, 3, 3) / scale.reshape(1, 8, 1, 1)
        weights = {"w": kernel(8, 8, 1, 1), "up": kernel(8, 8, 1, 1) * scale, "undo": undo}
        return parse("float[1, 8, 16, 16] x", body, **weights)

    first = build(model(1), precision="int8", calibration=SAMPLES)
    second = again(first, save(model(300), tmp_path / "retrained.onnx"), calibration=SAMPLES)
    assert (recipe_of(first)["fp16_fallback"], recipe_of(second)["fp16_fallback"]) == ([], ["2"])
    assert second.manifest.report.accuracy.loss <= 0.1
    assert "layer 2 had to join" in second.manifest.report.warnings[0]
    with pytest.raises(jedic.InputError, match=r"recipe.yaml, line 3: .* another architecture"):
        again(first, save(PLAIN, tmp_path / "other.onnx"), calibration=SAMPLES)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("precison: int8", "no key 'precison'.\n  Did you mean precision?"),
        ("calibration: images", "Give it as --calibration"),
        ("precision: int9", "unknown precision 'int9'"),
        ("precision: [fp16, fp16]", "gives 2 values"),
        ("streams: 2:4:2", "gives 3 values"),
        ("buffers: many", "--buffers cannot be 'many'"),
        ("buffers: [1]", "buffers cannot be"),
        ("embed: perhaps", "perhaps"),
        ("max_loss: 1%", "--max-loss cannot be 1%"),
        ("target: xavier", "given on line 1 already"),
        ("split: gpu:dla@layer99", "99"),
        ("split: tpu", "unknown device 'tpu'"),
        ("pin: [1=npu]", "unknown --pin value"),
        ("pin: {1: gpu}", "pin cannot be"),
        ("layer_precision: 77=fp32", "no layer 77"),
        ("fp16_fallback: [77]", "no layer 77"),
        ("input_shape: 1x8xbig", "is not a shape"),
        ("app: yoloo", "unknown application"),
        ("app: evil.py:Mine", "needs your permission"),
        ("app_options: {a: 1}", "no option 'a'"),
        ("backend: foo", "foo"),
        ("classes: 5", "its own number of classes"),
        ("format: 2", "Upgrade jedic"),
        ("batch: [1", "not YAML"),
        ("names: &a [*a]", "nested too deeply"),
    ],
)
def test_a_mistake_is_named_with_its_line(cli, tmp_path, line, message):
    save(PLAIN, tmp_path / "m.onnx")
    (tmp_path / "r.yaml").write_text(f"target: orin\n{line}\n")
    error = cli("compile", "m.onnx", "--recipe", "r.yaml", status=2).err
    assert "r.yaml, line 2: " in error
    assert message in error
    assert not (tmp_path / "m.jedic").exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_that_an_editor_saved_reads_the_same(build, tmp_path, encoding):
    text = "Target: orin  # x\r\nsplit:\tgpu:gpu\r\nstreams: 1:3\r\ntop-k:\r\nexact: Yes\r\n"
    (tmp_path / "r.yaml").write_bytes(text.encode(encoding))
    bundle = build(PLAIN, recipe=tmp_path / "r.yaml")
    assert (recipe_of(bundle)["streams"], recipe_of(bundle)["exact"]) == ([1, 3], True)


def test_a_recipe_that_is_edited_in_its_bundle_is_not_lost(build, cli):
    recipe = build(PLAIN, "gpu").path / "recipe.yaml"
    recipe.write_text(recipe.read_text().replace("streams: 2", "streams: 3"))
    cli("verify", recipe.parent)
    assert "edited since" in cli("inspect", recipe.parent).out
    with pytest.raises(jedic.InputError, match="has been edited"):
        build(PLAIN, "gpu")
    assert build(PLAIN, recipe=recipe).manifest.stages[0].streams == 3


def test_inspect_shows_the_provenance_and_each_layer(cli, tmp_path):
    model = save(unbalanced(1, 1, kernel_size=3), tmp_path / "m.onnx")
    np.save(tmp_path / "frames.npy", SAMPLES)
    np.save(tmp_path / "others.npy", SAMPLES[1:])

    def facts(*flags):
        cli("compile", model, "--target", "xavier", "--split", "dla:gpu@layer1", *flags)
        return json.loads(cli("inspect", "m.jedic", "--json").out)

    found = facts("--precision", "int8", "--calibration", tmp_path / "frames.npy")
    made, layers = found["provenance"], found["layers"]
    assert made["model_sha256"] == hashlib.sha256(model.read_bytes()).hexdigest()
    assert made["model_sha256"][:12] in cli("inspect", "m.jedic").out
    assert made["options"] == {
        "target": "xavier",
        "split": "dla:gpu@layer1",
        "precision": "int8",
        "calibration": "frames.npy",
    }
    assert made["versions"]["jedic"] == jedic.__version__
    assert [(x["index"], x["device"], x["precision"]) for x in layers] == [
        (0, "dla0", "int8"),
        (1, "dla0", "fp16"),
        (2, "gpu", "fp16"),
        (3, "gpu", "int8"),
        (4, "gpu", "fp16"),
    ]
    assert (
        0 < sum(x["estimated_ms"] for x in layers) < sum(x["estimated_ms"] for x in found["stages"])
    )
    other = facts("--precision", "int8", "--calibration", "others.npy")["provenance"]
    assert other["calibration_sha256"] not in (None, made["calibration_sha256"])
    plain = facts()
    assert (plain["provenance"]["calibration_sha256"], plain["layers"][0]["sensitivity"]) == (
        None,
        None,
    )


def test_an_earlier_bundle_opens_without_recipe_or_provenance(cli):
    facts = json.loads(cli("inspect", FIXTURES / "format1/tiny.jedic", "--json").out)
    assert (facts["provenance"], facts["layers"]) == (None, [])
    assert "Recipe" not in cli("inspect", FIXTURES / "format1/tiny.jedic").out


def test_a_stored_recipe_still_serves(tmp_path):
    model = shutil.copy(FIXTURES / "format1/embedded/plain.onnx", tmp_path)
    recipe, samples = FIXTURES / "format1/recipe.yaml", np.full((2, 24, 32, 3), 200, np.uint8)
    bundle = jedic.compile(model, recipe=recipe, calibration=samples, output=tmp_path / "x.jedic")
    assert recipe_of(bundle) == yaml.safe_load(recipe.read_text())


@pytest.mark.parametrize("seed", slow_but(range(3), range(8)))
def test_inspect_plan_and_compile_come_to_one_recipe(cli, tmp_path, seed):
    chance = random.Random(seed)
    model = [sensitive_start(), unbalanced(2, 2, 3), chain("Conv", "Relu", "Conv", channels=64)]
    graph = jedic.load(save(chance.choice(model), tmp_path / "m.onnx"))
    np.save("frames.npy", noise(4, *graph.inputs[0].shape[1:], seed=seed))
    flags = ["--target", chance.choice(["orin", "xavier-nx", "orin-nano"]), "--exact"]
    flags += ["--precision", precision := ["auto", "int8", "auto", "fp16"][seed % 4]]
    flags += ["--calibration", "frames.npy"] * (precision != "fp16")
    flags += chance.choice([[], ["--streams", "1"], ["--batch", "2"], ["--max-loss", "0.2"]])

    cli("compile", "m.onnx", "--split", "auto", *flags)
    cli("plan", "m.onnx", *flags, "-o", "planned")
    shown = json.loads(cli("inspect", "m.onnx", "--split", "auto", *flags, "--json").out)

    written = recipe_of("m.jedic")
    assert recipe_of("planned/m.jedic") == written
    assert {"format": 1, "architecture": written["architecture"], **shown["recipe"]} == written
    made = json.loads(cli("inspect", "m.jedic", "--json").out)
    for key in ("lifts", "moves", "accuracy", "candidates", "estimated_fps"):
        assert shown[key] == made[key]
    assert stage_hashes(jedic.Bundle("planned/m.jedic")) == stage_hashes(jedic.Bundle("m.jedic"))


def test_the_search_runs_the_users_list_and_leaves_the_options_alone(tmp_path):
    seen = []

    def note(c):
        seen.append((c.options.split, bool(c.graph.find("Identity"))))

    graph = convolutions()
    with graph.insert_after(graph.layer(1).output) as new:
        new.op("Identity", graph.layer(1).output)
    at = [each.__name__ for each in jedic.PASSES].index("simplify")
    passes = [*jedic.PASSES[:at], note, *jedic.PASSES[at + 1 :]]
    jedic.compile(graph, passes=passes, target="xavier", split="auto", output=tmp_path / "x.jedic")
    assert len(seen) > 1
    assert set(seen) == {("auto", True)}


def test_every_option_is_a_flag_of_compile_and_tune(cli):
    for command in ("compile", "tune"):
        shown = cli(command, "--help").out
        assert [name for name in FLAGS if name.replace("_", "-")[:6] not in shown] == []


def test_a_model_that_was_retrained_at_another_size_keeps_it(build, again, tmp_path):
    def model(side):
        return parse(f"float[1, 8, {side}, {side}] x", "y = Conv(x, w)", w=kernel(8, 8, 1, 1))

    larger = again(build(model(16)), save(model(32), tmp_path / "larger.onnx"))
    assert larger.manifest.inputs[0].shape == (1, 8, 32, 32)


def test_mixed_precisions_follow_a_moved_cut_and_are_chosen_again_for_other_stages(build, again):
    first = build(PLAIN, "gpu:gpu@layer0", precision="fp16:int8", calibration=SAMPLES)
    moved = again(first, split="gpu:gpu@layer1", calibration=SAMPLES)
    assert recipe_of(moved)["precision"] == ["fp16", "int8"]
    assert len(again(first, split="gpu", calibration=SAMPLES).manifest.stages) == 1
    with pytest.raises(jedic.InputError, match=r"line \d: --precision gives 2 values"):
        again(first, split="gpu")
