import pytest

import jedic
from tests.backends.models import convolutions
from tests.doubles.machines import machines  # noqa: F401


@pytest.fixture
def model(tmp_path):
    return convolutions(tmp_path / "net.onnx")


@pytest.fixture
def compiled(model, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def compile_model(split="gpu:dla0+dla1:gpu@layer1,layer3", source=model, **options):
        return jedic.compile(source, split=split, output=tmp_path / "net.jedic", **options)

    return compile_model
