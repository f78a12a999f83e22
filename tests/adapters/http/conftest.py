from tests.harness.operations import fleet  # noqa: F401
