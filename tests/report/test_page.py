"""What a page holds. test_browser.py works it."""

import pytest

import jedic
from jedic.report.page.blocks import Fold, find_folds
from tests.report.pages import HOSTILE, Page, data_of, hostile_model


@pytest.mark.parametrize("compiled", [False, True])
def test_the_page_is_self_contained_and_names_stay_text(cli, tmp_path, compiled):
    model = hostile_model(tmp_path)
    if compiled:
        cli("compile", model, "--split", "dla:gpu@layer0", "-o", "a.jedic")
    cli("inspect", "a.jedic" if compiled else model, "--html", "page.html")
    page = Page((tmp_path / "page.html").read_text(encoding="utf-8"))

    assert page.data["layers"][0]["output"] == HOSTILE
    assert [tag for tag, _ in page.tags if tag in ("script", "b", "img")] == ["script"] * 2
    assert not [attrs for _, attrs in page.tags if {"src", "href"} & set(attrs)]
    devices = [layer["device"] for layer in page.data["layers"]]
    assert devices == (["dla0", "gpu", "gpu"] if compiled else ["dla, rewritten", "gpu", "dla"])


def test_a_layer_tells_its_shapes_attributes_rewrites_and_reasons(cli, tmp_path):
    cli("inspect", hostile_model(tmp_path), "--split", "dla", "--html", "page.html")
    first, second, _ = data_of(tmp_path / "page.html")["layers"]
    assert (first["inputs"], first["shape"]) == (["1x8x16x16 x"], "1x8x16x16")
    assert first["nodes"][0]["attributes"] == {"pads": "1, 1, 1, 1", "input 1": "float32 8x8x3x3"}
    assert "Mish from sigmoids" in first["rewrites"][0]
    assert second["reasons"][-1].startswith("Moved to the GPU: ")
    assert "Erf" in second["reasons"][-1]


def test_a_graph_a_bundle_and_a_comparison_show_themselves(compiled, model):
    graph, bundle = jedic.load(model), compiled()
    comparison = jedic.compare(graph, bundle, bundle.self_test()["x"])
    for shown in (graph, bundle, comparison):
        ((tag, attrs),) = Page(shown._repr_html_()).tags
        assert (tag, attrs["sandbox"]) == ("iframe", "allow-scripts")
        assert len(Page(attrs["srcdoc"]).data["layers"]) == 7


@pytest.mark.parametrize(
    ("kinds", "folds"),
    [
        ("abcdefg", []),
        ("xababy", []),
        ("xababababy", [(1, 9, 4)]),
        ("abcabcxdddddd", [(0, 6, 2), (7, 13, 6)]),
        ("xaaaaaaxaaaaaa", [(0, 14, 2), (0, 7, 1), (1, 7, 6), (7, 14, 1), (8, 14, 6)]),
    ],
)
def test_repeated_blocks_fold_and_so_does_what_repeats_inside_them(kinds, folds):
    assert find_folds(kinds, [1] * len(kinds)) == [Fold(*fold) for fold in folds]


def test_a_block_ends_where_few_tensors_cross():
    assert find_folds("cabcabcab", [1, 2, 2] * 3) == [Fold(0, 9, 3)]
    assert find_folds("cabcabca", [1, 2, 2, 1, 2, 2, 1, 2]) == [Fold(1, 7, 2)]


def test_no_fold_crosses_a_cut(cli, tmp_path):
    cli("inspect", "zoo:yolov4-tiny", "--split", "gpu:gpu@layer13", "--html", "page.html")
    data = data_of(tmp_path / "page.html")
    assert (data["stage_ends"], data["split"]) == ([13], "gpu:gpu@layer13")
    assert not [fold for fold in data["folds"] if fold[0] <= 13 < fold[1] - 1]
    cli("inspect", "zoo:yolov4-tiny", "--html", "page.html")
    assert [
        fold for fold in data_of(tmp_path / "page.html")["folds"] if fold[0] <= 13 < fold[1] - 1
    ]
