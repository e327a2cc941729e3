"""The list of passes: one contract, for `compile` and `inspect` alike."""

import json
import random

import numpy as np
import pytest

import jedic
from jedic import PASSES
from jedic.arrays import relative_error
from tests.graphs import chain, load, noise, parse, run_bundle, run_onnx, save

MODEL = chain("Conv", "Relu", "Conv", "Relu")
NAMES = [each.__name__ for each in PASSES]


def with_pass(mine, index):
    return [*PASSES[:index], mine, *PASSES[index:]]


def test_a_pass_sees_the_compilation_and_adds_to_its_report(build):
    def mine(c):
        facts = c.target.name, c.mapping, c.options.precision, len(c.graph.layers), c.stages
        c.report.warnings.append(" ".join(map(str, facts)))

    bundle = build(MODEL, "gpu:gpu@layer0", precision="fp32", passes=with_pass(mine, 3))
    layers = bundle.manifest.stages[-1].layers[1] + 1
    assert bundle.manifest.report.warnings == [f"orin gpu:gpu@layer0 fp32 {layers} []"]


@pytest.mark.parametrize("index", range(NAMES.index("split") + 1))
def test_a_pass_may_add_nodes_anywhere_before_the_split(build, index):
    def add_output(c):
        with c.graph.append() as new:
            c.graph.add_output(new.op("Neg", c.graph.outputs[0], name="negated"))

    bundle = build(MODEL, "dla:gpu@layer0", passes=with_pass(add_output, index))
    with jedic.Pipeline(bundle) as pipeline:
        y, negated = pipeline.run({"x": bundle.self_test()["x"]}).values()
    np.testing.assert_array_equal(negated, -y)


def test_the_pass_that_breaks_the_graph_is_named(build, tmp_path):
    def careless(c):
        del c.graph.gs.nodes[0]

    with pytest.raises(jedic.InputError, match="pass careless broke the graph"):
        build(MODEL, passes=with_pass(careless, 3))
    assert not (tmp_path / "out.jedic").exists()


def test_a_pass_that_changes_the_results_goes_first(build):
    def drop_relu(c):
        c.graph.remove(c.graph.find("Relu")[0])

    with pytest.raises(jedic.InputError, match=r"(?s)differs.*drop_relu.*goes first"):
        build(MODEL, passes=with_pass(drop_relu, 3))
    with pytest.raises(jedic.InputError, match=r"drop_relu edits .* must run before split"):
        build(MODEL, passes=[*PASSES, drop_relu])
    assert build(MODEL, passes=with_pass(drop_relu, 0)).manifest.report.error < 1e-5


@pytest.mark.parametrize(
    ("missing", "message"),
    [
        ("run_source", "verify needs run_source"),
        ("place", "dequantize needs place"),
        ("read_calibration", "quantize needs read_calibration"),
        ("quantize", "write needs quantize"),
        ("split", "describe needs split"),
        ("write", "verify needs write"),
    ],
)
def test_a_missing_precondition_is_named(build, missing, message):
    samples = np.ones((2, *load(MODEL).inputs[0].shape), np.float32)
    passes = [each for each in PASSES if each.__name__ != missing]
    with pytest.raises(jedic.InputError, match=message):
        build(MODEL, "dla", precision="int8", calibration=samples, passes=passes)


@pytest.mark.parametrize("seed", range(40))
def test_any_list_of_our_passes_gives_a_sound_bundle_or_a_message(build, seed):
    chance, passes = random.Random(seed), list(PASSES)
    moved = passes.pop(chance.randrange(len(passes)))
    for _ in range(chance.randrange(3)):
        passes.insert(chance.randrange(len(passes) + 1), moved)
    try:
        bundle, hints = build(MODEL, "dla:gpu", passes=passes), ()
    except jedic.InputError as error:
        bundle, hints = None, error.hints
    assert "jedic.PASSES" in hints[0] if bundle is None else len(bundle.manifest.stages) == 2


def random_model(chance):
    """Layers that the DLA takes, rewrites or refuses, or whose values FP16 cannot hold."""
    lines, constants = [], {}
    for index in range(count := chance.randint(4, 8)):
        x, y = f"t{index}" if index else "x", "y" if index == count - 1 else f"t{index + 1}"
        gain = chance.choice([1, 1, 1, 1, 3e4, 1e5, 1e-5])
        constants[f"w{index}"] = (gain * np.eye(4) + gain / 2).astype("f")[..., None, None]
        op = chance.choice(["Relu", "Sin", "HardSwish", "Identity"])
        lines += [f"c{index} = Conv({x}, w{index})", f"{y} = {op}(c{index})"]
    return parse("float[1, 4, 16, 16] x", "\n".join(lines), **constants)


@pytest.mark.parametrize("seed", range(25))
def test_inspect_shows_the_stages_that_compile_writes(cli, tmp_path, seed):
    chance = random.Random(seed)
    save(random_model(chance), tmp_path / "m.onnx")
    split = chance.choice(["dla", "dla:gpu", "gpu:dla0+dla1:gpu", "cpu:dla@layer1", "auto"])
    options = ["--target", chance.choice(["orin", "xavier"]), "--split", split]
    options += chance.choice([[], ["--pin", "1=gpu"], ["--pin", "2=cpu"], ["--streams", "1"]])

    cli("compile", "m.onnx", *options)

    shown = json.loads(cli("inspect", "m.onnx", *options, "--json").out)
    made = json.loads(cli("inspect", "m.jedic", "--json").out)
    for key in ("stages", "split", "moves", "lifts", "rewrites", "estimated_fps", "candidates"):
        assert shown[key] == made[key]


def test_inspect_refuses_a_batch_of_none(cli, tmp_path):
    save(MODEL, tmp_path / "m.onnx")
    assert "--batch cannot be 0" in cli("inspect", "m.onnx", "--batch", 0, status=2).err


@pytest.mark.parametrize("options", [{"precision": "int8"}, {"precision": "auto"}])
@pytest.mark.parametrize("index", range(NAMES.index("embed") + 1))
def test_a_pass_anywhere_before_embed_is_quantized_with_the_rest(build, index, options):
    def rescale(c):
        """The results stay, but the tensor between two convolutions grows a hundredfold."""
        if c.table is None:
            for node, factor in zip(c.graph.find("Conv"), (100, 0.01)):
                c.graph.set_input(node, 1, node.inputs[1].values * factor)

    model, samples = chain("Conv", "Relu", "Conv", "Relu", "Conv"), noise(4, 8, 16, 16)
    bundle = build(model, "gpu", calibration=samples, passes=with_pass(rescale, index), **options)
    frame = {"x": samples[:1]}
    assert relative_error(run_bundle(bundle, frame)["y"], run_onnx(model, frame)["y"]) < 0.06
