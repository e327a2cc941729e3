"""A command leads with its answer, fits a screen, and says nothing twice."""

import logging
import subprocess
import sys
from pathlib import Path

import pytest

import jedic
from jedic.bundle.report import Candidate, Report
from jedic.cli.output import showing_log
from jedic.report.bundle_summary import stages_text
from jedic.report.tables import Table
from jedic.wording import about
from tests.graphs import chain, save
from tests.search.graphs import convolutions

SCREEN = 24


@pytest.fixture
def deep(tmp_path):
    refused = ["Erf", "Softsign", "Floor", "Ceil", "Sign", "Round", "Atan", "Sinh", "Cosh", "Asinh"]
    return save(
        chain(*(x for op in refused for x in ("Conv", "Conv", "Conv", op))), tmp_path / "m.onnx"
    )


@pytest.mark.parametrize("flags", [(), ("--split", "dla"), ("--split", "auto")])
def test_inspect_leads_with_the_verdict_and_keeps_the_rows_for_all(cli, deep, flags):
    lines = cli("inspect", deep, *flags).out.splitlines()
    assert lines[0].startswith("m.onnx")
    assert lines[1].startswith("Estimated, not measured")
    stages = sum(line.split()[0].isdigit() for line in lines)
    assert len(lines) - stages <= SCREEN
    every = cli("inspect", deep, *flags, "--all").out
    assert (every.splitlines()[:2], every.count(" Conv ")) == (lines[:2], 30)
    assert "more like that" not in every


def test_the_split_that_is_named_is_the_one_in_the_table(cli, tmp_path):
    save(chain("Conv", "Conv", "Conv", "Conv"), tmp_path / "m.onnx")
    first = cli("compile", "m.onnx", "--split", "dla:gpu@layer2", "--pin", "2=gpu").out
    assert first.startswith("m.jedic for target orin: --split dla0:gpu@layer1\n")
    again = jedic.compile("m.onnx", split="dla0:gpu@layer1", output="again.jedic")
    layers = [stage.layers for stage in jedic.Bundle("m.jedic").manifest.stages]
    assert [stage.layers for stage in again.manifest.stages] == layers


def test_no_candidate_comes_twice_or_is_slower_than_the_gpu_alone(compiled):
    stages = compiled("dla").manifest.stages
    rows = [
        ("dla0", "int8", 856.7, "chosen"),
        ("gpu", "fp16", 566.1, "most accurate"),
        ("dla0", "int8", 856.7, "fastest"),
        ("gpu", "int8", 732.3, "GPU alone"),
    ]
    candidates = [
        Candidate(split=split, precision=precision, fps=fps, role=role, streams="2", latency_ms=1)
        for split, precision, fps, role in rows
    ]
    text = [*stages_text(stages, {}, Report(split="dla0", candidates=candidates), every=False)]
    _, table = (block for block in text if isinstance(block, Table))
    assert [row[:4] for row in table.rows] == [
        ["chosen, fastest", "dla0", "int8", "860"],
        ["GPU alone", "gpu", "int8", "730"],
    ]
    assert "The most accurate is gpu in fp16: 570 images/s." in text


def test_the_search_lists_no_rival_that_the_gpu_beats(build):
    report = build(chain("Conv", "Conv", "Conv"), "auto").manifest.report
    assert [candidate.split for candidate in report.candidates] == ["gpu"]


@pytest.mark.parametrize(
    ("value", "text"),
    [(1160.0, "1,200"), (856.7, "860"), (2.17, "2.2"), (0.0517, "0.052"), (0, "0")],
)
def test_an_estimate_has_two_digits(value, text):
    assert about(value) == text


def test_a_warning_is_said_once_but_a_cameras_news_each_time(capfd):
    with showing_log():
        for _ in range(2):
            logging.getLogger("jedic.compiler").warning("odd")
            logging.getLogger("jedic.apps.io.camera").info("back")
    assert capfd.readouterr().err.splitlines() == ["warning: odd", "note: back", "note: back"]


def test_onnx_runtimes_own_log_is_quiet():
    code = (
        "from jedic.runtime.host.libraries import import_onnxruntime\n"
        "from sys import stdin\n"
        "import_onnxruntime().InferenceSession(stdin.buffer.read())"
    )
    model = chain("Conv")
    model.graph.initializer.add().CopyFrom(model.graph.initializer[0])
    model.graph.initializer[-1].name = "unused"

    def logged(code):
        root, given = Path(jedic.__file__).parents[1], model.SerializeToString()
        command = [sys.executable, "-c", code]
        return subprocess.run(
            command, input=given, capture_output=True, cwd=root, check=True
        ).stderr

    assert b"[W:onnxruntime" in logged(
        "import jedic, onnxruntime\n" + code
    )  # which is the caller's
    assert b"unused" not in logged(code)


@pytest.mark.parametrize(
    ("command", "flags"), [("run", ["-c,", "-p,", "-t,"]), ("compile", ["-c,"])]
)
def test_jedis_flags_have_a_panel_of_their_own(cli, command, flags):
    general, panel = cli(command, "--help").out.split("Options for JEDI's configuration files:")
    assert [word for word in panel.split() if word.startswith("-") and word[-1] == ","] == flags
    assert "--config" not in general


def test_the_flags_that_are_named_give_the_speed_that_is_shown(cli, tmp_path):
    convolutions().save(tmp_path / "net.onnx")
    board = "inspect", "net.onnx", "--target", "xavier"
    flags, speed = cli(*board, "--split", "auto").out.splitlines()[:2]
    assert "--streams" in flags
    assert cli(*board, *flags.partition(": ")[2].split()).out.splitlines()[:2] == [flags, speed]
