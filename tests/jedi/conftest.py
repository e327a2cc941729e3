import shutil
from pathlib import Path

import pytest

import jedic.models.zoo
from jedic.apps.evaluation.demo_dataset import write_dataset


@pytest.fixture(scope="session")
def pictures(tmp_path_factory):
    """A folder with eight labelled pictures, 0001.jpg to 0008.jpg, and a list of them."""
    folder = tmp_path_factory.mktemp("my_7 pictures")
    write_dataset(folder, 8, seed=3)
    listing = "".join(f"{path}\n" for path in sorted(folder.glob("*.jpg")))
    (folder / "all.txt").write_text(listing)
    return folder


@pytest.fixture
def shapes(pictures, tmp_path, monkeypatch):
    """The keys of an instance that runs the small trained detector, from the working folder."""
    monkeypatch.chdir(tmp_path)
    for suffix in (".cfg", ".weights"):
        shutil.copy(Path(jedic.models.zoo.__file__).with_name(f"shapes{suffix}"), tmp_path)
    return {
        "network_name": "shapes",
        "model_dir": "models",
        "cfg_path": "shapes.cfg",
        "bin_path": "shapes.weights",
        "image_path": pictures / "all.txt",
        "sample_size": 8,
        "devices": "GPU",
    }
