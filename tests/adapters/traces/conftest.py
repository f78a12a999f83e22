import pytest

from armful.adapters.traces import arrays, spill


@pytest.fixture
def write_file(tmp_path):
    def write(content, name="trace.csv"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.fixture
def small_memory_limit(monkeypatch):
    monkeypatch.setattr(spill, "MEMORY_BYTES", 64)
    monkeypatch.setattr(arrays, "MEMORY_BYTES", 64)
    monkeypatch.setattr(spill, "BLOCK_CELLS", 20)
