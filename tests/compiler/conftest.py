import pytest

import jedic
from tests.graphs import save


@pytest.fixture
def build(tmp_path):
    """Compile a ModelProto, for an Orin unless told otherwise."""

    def compile_model(model, split=None, **options):
        options = {"target": "orin", "output": tmp_path / "out.jedic", **options}
        return jedic.compile(save(model, tmp_path / "model.onnx"), split=split, **options)

    return compile_model
