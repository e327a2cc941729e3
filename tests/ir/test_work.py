import pytest

from tests.graphs import graph, noise

MICROSOFT = "com.microsoft"


@pytest.mark.parametrize(
    ("body", "constants", "expected"),
    [
        ("y = LSTM <hidden_size = 3> (x, w, r)", {"w": (1, 12, 8), "r": (1, 12, 3)}, 10 * 12 * 11),
        (
            'y = GRU <hidden_size = 3, direction = "bidirectional"> (x, w, r)',
            {"w": (2, 9, 8), "r": (2, 9, 3)},
            10 * 2 * 9 * 11,
        ),
        ('y = Einsum <equation = "bid,bjd->bij"> (x, x)', {}, 2 * 5 * 5 * 8),
        ('y = Einsum <equation = "...id, de -> ...ie"> (x, w)', {"w": (8, 3)}, 2 * 5 * 8 * 3),
        (
            f"y = {MICROSOFT}.MultiHeadAttention <num_heads = 2> (x, k, k)",
            {"k": (2, 7, 8)},
            2 * 80 * 7,
        ),
        (
            f"y = {MICROSOFT}.Attention <num_heads = 2> (x, w, b)",
            {"w": (8, 24), "b": (24,)},
            10 * 8 * 24 + 2 * 80 * 5,
        ),
    ],
)
def test_multiply_adds_are_counted(body, constants, expected):
    net = graph("float[2, 5, 8] x", body, **{name: noise(*x) for name, x in constants.items()})
    assert sum(layer.macs for layer in net.layers) == expected
