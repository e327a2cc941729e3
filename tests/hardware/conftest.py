from pathlib import Path

import pytest

from benchmarks.settings import data_file
from jedic.apps.evaluation.demo_dataset import write_dataset

pytest.register_assert_rewrite("tests.hardware.plans", "tests.hardware.trained")


def pytest_addoption(parser):
    parser.addoption(
        "--data",
        type=Path,
        default=Path(__file__).resolve().parents[3] / "shared/data",
        help="a folder with coco/, modern/ and darknet/trained/",
    )


@pytest.fixture(scope="session")
def find(pytestconfig, tmp_path_factory):
    """Return a file of the data, or skip without it. The pictures of zoo:shapes are generated."""
    generated = tmp_path_factory.mktemp("generated")
    write_dataset(generated / "shapes/pictures", 100, seed=0)
    write_dataset(generated / "shapes/calibration", 10, seed=1)
    given = pytestconfig.invocation_params.dir / pytestconfig.getoption("data")

    def find_file(name):
        if name.startswith("zoo:"):
            return name
        file = data_file(generated if name.startswith("shapes/") else given, name)
        if not file.exists():
            pytest.skip(f"needs {name} in {given}: name another folder with --data=FOLDER")
        return file

    return find_file
