import numpy as np
import pytest

import jedic
from jedic import InputError
from tests.models.zoo.naive_centernet import CenterNet


def test_centernet_matches_an_independent_one(tmp_path):
    (tmp_path / "layers").mkdir()
    image = np.random.default_rng(1).standard_normal((3, 64, 96)).astype(np.float32)
    expected = CenterNet(tmp_path / "layers")(image.astype(np.float64), classes=5)

    graph = jedic.load("zoo:centernet-dla34", weights=tmp_path, classes=5, input_shape="2x3x64x96")
    found = graph.run({"input": np.stack([-image, image])})

    assert list(found) == list(expected)
    for name, values in found.items():
        np.testing.assert_allclose(values[1], expected[name], atol=1e-4)
        assert np.abs(values[0] - values[1]).max() > 0.01  # the image counts for much more
    assert graph.metadata == {"centernet": {"classes": 5}}
    assert not graph.find("DeformConv")
    with pytest.raises(InputError, match=r"hm-2.bin has 5,140 bytes"):
        jedic.load("zoo:centernet-dla34", weights=tmp_path)
