import pytest

from armful.plugins.auto import policy  # noqa: F401 (registers the entry points)
from armful.plugins.auto.compilation import compiler


@pytest.fixture(scope="session")
def compiled_auto():
    """Compile the kernels of `auto` first, because long runs are slow when interpreted."""
    compiler.compile_kernels()
