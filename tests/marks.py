import pytest


def slow_but(quick, cases):
    """Leave only the `quick` cases of a test's parameter in the default suite."""
    return [case if case in quick else pytest.param(case, marks=pytest.mark.slow) for case in cases]
