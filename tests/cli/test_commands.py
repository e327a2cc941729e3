import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import jedic
from tests.graphs import chain, kernel, parse, save

MODEL = chain("Conv", "Mish", "Conv", "Erf", "Conv")


@pytest.fixture
def model(tmp_path):
    return save(MODEL, tmp_path / "model.onnx").name


def test_compile_says_what_it_did(cli, model):
    text = cli("compile", model, "--split", "dla:gpu@layer1").text
    for expected in (
        "so the target is orin",
        "Cut layer1 (Conv) ends at t3, 1x8x16x16",
        "1 tensor, 4.1 kB (float16)",
        "Approximated: Mish",
        "Moved to the GPU: layer 1: the DLA has no Erf",
        "against the source model",
        "jedic build model.jedic",
    ):
        assert expected in text


def test_a_bundles_json_has_the_promised_keys(cli, model):
    cli("compile", model, "--split", "dla0+dla1:gpu@layer0", "--no-verify")
    found = json.loads(cli("inspect", "model.jedic", "--json").out)
    keys = ("devices", "precision", "macs", "layers", "inputs", "outputs", "onnx", "plan")
    assert [[stage[key] for key in keys] for stage in found["stages"]] == [
        [["dla0", "dla1"], "fp16", 147456, [0, 0], ["x"], ["t1"], "stages/0.onnx", None],
        [["gpu"], "fp16", 294912, [1, 2], ["t1"], ["y"], "stages/1.onnx", None],
    ]
    assert (found["dla_loadables"], found["estimated_fps"] > 0) == (1, True)
    assert "Not verified" in cli("inspect", "model.jedic").out


def test_a_models_json_has_the_promised_keys(cli, model):
    layers = json.loads(cli("inspect", model, "--json").out)["layers"]
    assert [(x["index"], x["type"], x["output_shape"], x["macs"], x["dla"]) for x in layers] == [
        (index, "Conv", [1, 8, 16, 16], 147456, verdict)
        for index, verdict in enumerate(["rewritten", "unsupported", "native"])
    ]
    assert "no Erf" in layers[1]["reason"]
    assert (
        json.loads(cli("inspect", model, "--json", "--exact").out)["layers"][0]["dla"]
        == "unsupported"
    )


def test_inspect_shows_cuts_and_a_split(cli, model):
    text = cli(
        "inspect", model, "--split", "dla", "--precision", "int8", "--target", "xavier", "--all"
    ).out
    assert "bytes in int8" in text
    assert "2.05 kB" in text
    assert "DLA loadables, predicted: 2" in text


def test_convert_keeps_layer_numbers_and_the_application(cli):
    cli("convert", "zoo:shapes", "-o", "shapes.onnx", "--input-shape", "1x3x64x96")
    converted, original = (
        jedic.load("shapes.onnx"),
        jedic.load("zoo:shapes", input_shape="1x3x64x96"),
    )
    assert not converted.find("BatchNormalization")
    assert [(x.type, x.output_shape) for x in converted.layers] == [
        (x.type, x.output_shape) for x in original.layers
    ]
    assert "application yolo" in cli("compile", "shapes.onnx").out
    last = jedic.Bundle("shapes.jedic").manifest.stages[-1].layers[1]
    assert last == len(original.layers) - 1


def test_seeded_weights_are_said_to_be_so(cli):
    small = ("zoo:yolov4-tiny", "--input-shape", "1x3x64x64")
    assert "seeded" in cli("convert", *small, "-o", "tiny.onnx").out
    assert "seeded" in cli("compile", "tiny.onnx", "--no-verify").out
    assert "seeded" in cli("inspect", "tiny.jedic").out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["compile", "modle.onnx"], "Did you mean model.onnx"),
        (["compile"], "either a MODEL or -c"),
        (["compile", "-c", "a.cfg", "--batch", "2"], "--batch does not go with -c"),
        (["compile", "model.onnx", "--splt", "gpu"], "--split"),
        (["compile", "model.onnx", "--weights", "a.weights"], "its own weights"),
        (["compile", "model.onnx", "-o", "model.onnx/inside"], "cannot write"),
        (["compile", "."], "is a folder"),
        (["convert", "model.onnx", "-o", "."], "it is a folder"),
        (["inspect", "gone.jedic"], "does not exist"),
        (["inspect", "."], "is not a bundle"),
        (["verify", "model.onnx"], "is not a bundle"),
    ],
)
def test_a_fault_in_the_input_is_status_2_without_a_traceback(cli, model, arguments, message):
    outcome = cli(*arguments, status=2)
    assert (message in outcome.err, "Traceback" in outcome.err, outcome.out) == (True, False, "")


def test_a_fault_of_ours_is_status_1_without_a_traceback(cli, model, monkeypatch):
    monkeypatch.setattr("jedic.passes.simplify", lambda graph: 1 / 0)
    assert "unexpected ZeroDivisionError" in cli("compile", model, status=1).err
    with pytest.raises(ZeroDivisionError):
        cli("--traceback", "compile", model)


def test_names_from_a_model_stay_text(cli, tmp_path):
    hostile = chain("Conv", "Conv")
    hostile.graph.node[0].output[0] = hostile.graph.node[1].input[0] = "[red]../:smile:\x1b[2J[/x]"
    save(hostile, tmp_path / "model.onnx")
    for arguments in (["inspect", "--all"], ["compile", "--split", "cpu:cpu"]):
        assert "[red]../:smile:\\x1b[2J[/x]" in cli(*arguments, "model.onnx").out


def test_help_imports_neither_the_compiler_nor_its_libraries():
    code = "import sys\nfrom jedic.cli import main\ntry: main(['--help'])\n"
    code += "except SystemExit: print(*sys.modules)"
    root = Path(jedic.__file__).parents[1]
    shown = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, cwd=root
    ).stdout
    assert "compile" in shown.split()
    assert not {"numpy", "onnx", "onnxruntime", "cv2", "jedic.compiler"} & set(shown.split())


def test_ctrl_c_while_the_command_is_still_importing_prints_no_traceback():
    code = (
        "import sys, runpy\n"
        "class Interrupt:\n"
        "    def find_spec(name, *_):\n"
        "        if name == 'typer': raise KeyboardInterrupt\n"
        "sys.meta_path.insert(0, Interrupt)\n"
        "runpy.run_module('jedic', run_name='__main__')"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (130, "")


def test_a_suggested_command_can_be_pasted_whatever_the_names_in_it(cli, tmp_path):
    out = cli("compile", "zoo:shapes", "--target", "orin", "-o", "my $(net).jedic").out
    assert shlex.split(out.splitlines()[-1].partition("run: ")[2])[-1] == "my $(net).jedic"

    (tmp_path / "a b.weights").write_bytes(b"0")
    assert cli("compile", "a b.weights", status=2).err.rstrip().endswith("--weights 'a b.weights'")


@pytest.mark.parametrize(
    "command",
    [
        "convert net.cfg -o net.cfg",
        "convert net.cfg -o ./net.weights",
        "inspect net.cfg --html net.cfg",
        "inspect net.jedic --html net.jedic/manifest.json",
        "bench net.jedic x.npy --trace x.npy",
    ],
)
def test_no_output_replaces_an_input(cli, command):
    for suffix in (".cfg", ".weights"):
        shutil.copy(
            Path(jedic.__path__[0], "models/zoo/shapes").with_suffix(suffix), f"net{suffix}"
        )
    cli("compile", "net.cfg", "--no-verify")
    Path("x.npy").write_bytes(b"frames")
    victim = Path(command.split()[-1])
    before = victim.read_bytes()

    assert "would overwrite the input" in cli(*command.split(), status=2).err
    assert victim.read_bytes() == before


@pytest.mark.parametrize(
    ("command", "hint"),
    [
        ("compile best.pt", "Export the model to ONNX"),
        ("compile yolov4", "Did you mean zoo:yolov4?"),
        ("compile zoo:shapes --split dla,gpu", "with a comma, not a colon"),
        ("verify a", "Did you mean a.jedic?"),
        ("compile zoo:shapes --precision int8 --calibration clip.mp4", "is a video"),
    ],
)
def test_a_usual_slip_gets_the_right_hint(cli, command, hint):
    Path("a.jedic").mkdir()
    Path("clip.mp4").write_bytes(b"frames")
    assert hint in cli(*command.split(), status=2).err


def test_a_duplicated_stage_shows_the_streams_that_it_gets(cli, model):
    out = cli("compile", model, "--split", "dla0+dla1:gpu@layer0", "--streams", 3).out
    assert re.findall(r" fp16 +(\d)", out) == ["4", "3"]


@pytest.mark.parametrize("command", ["compile {}", "run {} photo.jpg", "inspect {}", "verify {}"])
def test_a_url_in_the_place_of_a_file_shows_no_password(cli, command):
    assert "hush" not in cli(*command.format("rtsp://me:hush@127.0.0.1/1").split(), status=2).err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--batch 4096 --frame-size 1920x1080", "a batch of at most 345"),
        ("--input-shape 512x8x16x16 --frame-size 1920x1080", "a batch of at most 345"),
        ("--batch 4096 --streams 65", "from 1 to 64"),
        ("--batch 4096 --target orin --max-loadables 17", "from 1 to 16"),
        ("--batch 4096 --input-shape 1x8x16x4096", "over the limit"),
    ],
)
def test_input_past_a_limit_is_refused_before_anything_runs(
    cli, model, monkeypatch, flags, message
):
    monkeypatch.delattr("onnxruntime.InferenceSession")
    assert message in cli("compile", model, *flags.split(), status=2).err


def test_a_batch_that_is_too_large_further_in_is_not_blamed_on_the_model(cli):
    save(parse("float[1, 1, 128, 128] x", "y = Conv(x, w)", w=kernel(64, 1, 1, 1)), Path("x.onnx"))
    err = cli("compile", "x.onnx", "--batch", 4096, status=2).err
    assert ("over the limit" in err, "works only with" in err) == (True, False)
