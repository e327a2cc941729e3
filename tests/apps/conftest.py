import pytest

import jedic
from jedic.apps.evaluation.demo_dataset import write_dataset


@pytest.fixture(scope="session")
def pictures(tmp_path_factory):
    """A folder of 0001.jpg to 0007.jpg, and their annotations.json."""
    return write_dataset(tmp_path_factory.mktemp("pictures"), 7, seed=1).parent


@pytest.fixture(scope="session")
def detector(tmp_path_factory):
    """The bundle of zoo:shapes."""
    path = tmp_path_factory.mktemp("bundles") / "shapes.jedic"
    return jedic.compile("zoo:shapes", target="cpu", verify=False, output=path).path
