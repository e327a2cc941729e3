"""JEDI's own files and trained models, on real photos."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import jedic
from jedic.jedi import run_config
from tests.jedi.stock import STOCK
from tests.jedi.writing import write_config
from tests.models.darknet.folders import write_tkdnn_folder
from tests.models.darknet.references import Reference
from tests.models.zoo.naive_centernet import CenterNet


def write_weights(data, cfg, folder):
    if cfg is None:
        (folder / "layers").mkdir(parents=True)
        CenterNet(folder / "layers")(np.zeros((3, 32, 32)), classes=80)
        return
    reference = Reference(data, cfg, Path())
    write_tkdnn_folder(jedic.load(reference.cfg, weights=reference.weights), folder)
    reference.weights.unlink()


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("name", STOCK)
def test_jedis_own_file_runs_to_the_end(cli, data, name):
    """Only the paths and the number of images are changed."""
    cfg = STOCK[name][0]
    write_weights(data, cfg, Path("bin"))
    if cfg is not None:
        shutil.copyfile(data / f"darknet/cfg/{cfg}.cfg", "net.cfg")
    photos = sorted((data / "coco/val2017").glob("*.jpg"))[:8]
    Path("photos.txt").write_text("".join(f"{photo}\n" for photo in photos))
    text = (data / f"jedi/configs/{name}.cfg").read_text()
    for key, value in {
        "bin_path": "bin",
        "cfg_path": "net.cfg",
        "image_path": "photos.txt",  # and calib_image_path
        "name_path": data / "darknet/cfg/coco.names",
        "sample_size": 8,
    }.items():
        text = re.sub(rf'{key} *= *"[^"]*"', f'{key} = "{value}"', text)
    Path("jedi.cfg").write_text(text)

    outcome = cli("run", "-c", "jedi.cfg", "-r", "result.json", "-p", "power.log", "-t", "time.txt")

    assert f"as --split {STOCK[name][3]} into" in outcome.err
    found = {record["image_id"] for record in json.loads(Path("result.json").read_text())}
    assert found == {int(photo.stem) for photo in photos}
    assert float(Path("time.txt").read_text()) > 0
    for large in ("bin", "data"):
        shutil.rmtree(large)


@pytest.mark.slow
def test_a_trained_model_scores_as_through_compile_and_run(cli, data, record_property):
    cfg, coco = data / "darknet/trained/yolo-fastest-1.1.cfg", data / "coco"
    annotations = coco / "instances_val2017.json"
    keys = {
        "model_dir": "models",
        "cfg_path": cfg,
        "bin_path": write_tkdnn_folder(jedic.load(cfg), Path("bin")),
        "image_path": coco / "val2017.txt",
        "annotation_path": annotations,
        "devices": "DLA,GPU",
        "dla_cores": "2,0",
        "cut_points": "90,1000",
    }
    outcome = run_config(write_config(keys), results="jedi.json")

    cli("compile", cfg, "--split", "dla0+dla1:gpu@layer60", "-o", "x.jedic")
    flags = ["--threshold", "0.01", "--nms", "0.6", "--annotations", annotations]
    out = cli("run", "x.jedic", coco / "val2017.txt", *flags).out
    score = outcome.statistics[0].scores["AP"]
    record_property("AP", score)
    assert f"AP {score:.4f}" in out
    assert score == pytest.approx(0.1304, abs=0.005)
