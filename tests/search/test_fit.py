import json
from dataclasses import astuple, replace

import pytest

from jedic.search.rates import SPREADS, Constants
from tools import fit_costs
from tools.published import GATHERED, read_cases

ROW = {
    "network": "ResNet-50",
    "input": [3, 32, 32],
    "batch": 1,
    "board": "AGX Orin",
    "device": "gpu",
    "precision": "fp16",
    "tensorrt": "10.3.0",
    "ms": 1.0,
    "kind": "network",
    "what": "",
}


@pytest.fixture
def read(tmp_path):
    def cases(*changes):
        (tmp_path / "timings.json").write_text(json.dumps([{**ROW, **each} for each in changes]))
        return read_cases(tmp_path / "timings.json")

    return cases


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("AGX Orin 64 GB, MAXN", "orin"),
        ("Xavier NX, MODE_20W_6CORE", "xavier-nx"),
        ("Orin NX, MAXN", "orin-nx"),
        ("Orin NX Super", "orin-nx-super"),
        ("Orin Nano, 15W", "orin-nano"),
        ("Orin Nano, MAXN_SUPER", "orin-nano-super"),
        ("AGX Thor", "thor"),
    ],
)
def test_a_board_is_known_by_the_name_in_its_report(read, name, target):
    assert [case.board for case in read({"board": name})] == [target]


@pytest.mark.parametrize("change", [{"board": "TX2"}, {"network": "yolov4-tiny"}])
def test_a_row_of_something_else_is_left_out(read, change):
    assert read(change) == []


def test_an_old_row_counts_for_little(read):
    cases = read({"ms": 1.0}, {"ms": 2.0, "tensorrt": "7.1.3"})
    assert cases[0].predict(fit_costs.fit(cases)) == pytest.approx(1, rel=0.1)


def test_a_network_is_predicted_without_its_own_rows(read, capsys):
    (case,) = read({"ms": 50.0})
    (prediction,) = fit_costs.each_left_out([case], Constants())
    assert prediction.ms == pytest.approx(case.predict(fit_costs.PRIOR), rel=0.01)
    fit_costs.report([case])
    assert f"| 50.00 | {prediction.ms:.2f} |" in capsys.readouterr().out


def test_a_pipeline_that_its_host_held_back_only_bounds_the_estimate(read):
    (case,) = read({"ms": 50.0})
    fitted = fit_costs.fit([case._replace(host_bound=True)])
    assert fitted == replace(fit_costs.PRIOR, dla_depthwise=0.016)


@pytest.mark.slow
def test_the_constants_fit_the_rows_whose_networks_are_quick_to_load(data):
    cases = [case for case in read_cases(data / "boards/timings.json") if case.is_whole]
    predictions = [fit_costs.Prediction(case, case.predict(Constants())) for case in cases]
    assert len(predictions) == 22
    assert fit_costs.median_error(predictions) <= 0.15
    assert max(abs(each.error) for each in predictions if not each.case.is_old) <= 0.5


@pytest.mark.slow
def test_the_fit_gives_the_constants_and_predicts_networks_that_it_has_not_seen(data):
    boards = [data / "boards/timings.json", data / "boards/timings_modern.json"]
    shared = [case for path in boards for case in read_cases(path)]
    cases = [*shared, *read_cases(GATHERED)]

    constants = fit_costs.fit(cases)
    predictions = fit_costs.each_left_out(cases, constants)

    assert astuple(constants) == pytest.approx(astuple(Constants()), rel=0.05)
    assert len(predictions) == 78
    assert fit_costs.median_error(each for each in predictions if each.case in shared) <= 0.15
    assert max(abs(each.error) for each in predictions if not each.case.is_old) <= 0.5
    for kind, spread in fit_costs.spreads(predictions).items():
        assert spread == pytest.approx(SPREADS[kind], abs=0.02)
