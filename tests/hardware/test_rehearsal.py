"""The hardware tests, on the doubles: so that one that fails on a board says something of it."""

import pytest

from tests.doubles.machines import machines  # noqa: F401
from tests.hardware.plans import DlaPlans, TensorRTPlans


class TestOnTheDoubles(TensorRTPlans, DlaPlans):
    @pytest.fixture(autouse=True)
    def _machine(self, machines):  # noqa: F811
        machines.jetson()
