"""The README's and the tutorial's commands run, and every link in the manual leads somewhere."""

import re
import shlex
from contextlib import closing
from pathlib import Path

import pytest

import jedic
from jedic.apps.evaluation.demo_dataset import write_dataset
from jedic.passes.int8.dequantizing import dequantize
from tests.doubles.camera import HttpCamera

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text(encoding="utf-8")
TUTORIAL = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")


def blocks(language, page=README):
    return re.findall(rf"(?s)```{language}\n(.*?)```", page)


def commands(block):
    lines = block.replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("jedic ")]


def test_the_commands_run(cli, tmp_path):
    for folder in ("calibration", "pictures"):  # as the demo leaves them
        write_dataset(tmp_path / "out" / folder, 5, seed=0)
    for arguments in commands("".join(blocks("sh"))):
        cli(*arguments)
    assert {"results.json", "shapes.jedic", "yolov4.html"} < {p.name for p in tmp_path.iterdir()}


def test_the_tutorial_runs_on_a_laptop_and_then_on_a_board(cli, machines, tmp_path):
    """The small detector stands in for YOLO11, and local cameras for the two."""
    jedic.load("zoo:shapes").save(tmp_path / "yolo11n.onnx")
    write_dataset(tmp_path / "frames", 6, seed=0)
    inspecting, compiling, *on_the_board, running = map(commands, blocks("sh", TUTORIAL))

    machines.laptop()
    for arguments in inspecting + compiling:
        cli(*arguments)
    assert len([*(tmp_path / "drawn").glob("*.jpg")]) == 6

    machines.jetson()
    printed = [cli(*arguments).text for step in on_the_board for arguments in step]
    assert "reference run" not in "".join(printed)

    with closing(HttpCamera()) as first, closing(HttpCamera()) as second:
        cameras = {"rtsp://10.0.0.11/main": first.url, "rtsp://10.0.0.12/main": second.url}
        cli(*({**cameras, "9100": "0"}.get(word, word) for word in running[0]), "--limit", 6)
    assert len((tmp_path / "results.jsonl").read_text().splitlines()) == 6


def test_the_python_example_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_dataset(tmp_path / "out/pictures", 5, seed=0)
    exec(*blocks("python"), {})
    assert len(capsys.readouterr().out.splitlines()) == 5


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_output_shown_is_what_the_command_prints(cli, data, tmp_path):
    dequantize(graph := jedic.load(data / "modern/yolov8n_dynamic_int8.onnx"))
    graph.save(tmp_path / "yolov8n.onnx")
    (tmp_path / "images").symlink_to(data / "coco/calibration")
    command, *shown = blocks("console")[0].splitlines()
    printed = cli(*shlex.split(command)[2:]).out.splitlines()
    assert set(map(without_losses, shown)) <= set(map(without_losses, printed))


def without_losses(line):
    """Their digits depend on the CPU, and on OpenCV's release."""
    return re.sub(r"\b0\.\d{4}|0\.\d{3}$|\d\.\d\de[-+]\d+", "", line)


@pytest.mark.parametrize(
    "page", sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]), ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text(encoding="utf-8")):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
