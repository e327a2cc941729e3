"""The hardware tests, on the doubles: so that one that fails on a board says something of it."""

import pytest

from tests.doubles.machines import machines  # noqa: F401
from tests.doubles.tensorrt import runtime
from tests.hardware.plans import DlaPlans, TensorRTPlans
from tests.hardware.trained import TrainedOnDla, TrainedOnGpu, check_case


class TestOnTheDoubles(TensorRTPlans, DlaPlans):
    @pytest.fixture(autouse=True)
    def _machine(self, machines):  # noqa: F811
        machines.jetson()


@pytest.mark.slow
class TestOnTensorRT85(TensorRTPlans, TrainedOnGpu):
    @pytest.fixture(autouse=True)
    def _machine(self, machines):  # noqa: F811
        machines.workstation("8.5.2.2")


@pytest.mark.slow
class TestOnXavier(TrainedOnDla):
    @pytest.fixture(autouse=True)
    def _machine(self, machines):  # noqa: F811
        machines.jetson("8.5.2.2")


def test_a_trained_model_scores_as_its_reference_run(machines, find, tmp_path):  # noqa: F811
    workstation = machines.workstation("8.5.2.2")
    check_case("shapes-int8-split-embed", find, tmp_path)
    assert workstation.trt.runs["gpu"] >= 200


def test_a_plan_with_a_wrong_scale_fails_that_test(machines, find, tmp_path, monkeypatch):  # noqa: F811
    machines.workstation("8.5.2.2")
    store = runtime._stored
    monkeypatch.setattr(runtime, "_stored", lambda array, port: store(array * 1.2, port))
    with pytest.raises(AssertionError, match="AP is off"):
        check_case("shapes-fp16-whole-plain", find, tmp_path)


def test_a_reference_run_fails_that_test(machines, find, tmp_path):  # noqa: F811
    machines.workstation(None)
    with pytest.raises(AssertionError, match="no plan ran"):
        check_case("shapes-fp16-whole-plain", find, tmp_path)


def test_a_missing_model_skips_with_its_name(find):
    with pytest.raises(pytest.skip.Exception, match=r"needs modern/absent\.onnx in .* --data"):
        find("modern/absent.onnx")
