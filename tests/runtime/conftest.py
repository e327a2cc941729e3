from tests.doubles.machines import machines  # noqa: F401
