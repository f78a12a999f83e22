"""An array that moves from memory to a temporary file once it exceeds MEMORY_BYTES."""

import os
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from tempfile import mkstemp
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from armful.adapters.traces.trace import BLOCK_CELLS, Rows
from armful.engine.core.arrays import Floats, Ints

MEMORY_BYTES = 48 << 20


class Spill:
    """A two-dimensional array that grows by rows. Its file is deleted when it is collected."""

    def __init__(
        self, width: int, dtype: DTypeLike = np.float64, memory_share: float = 1.0
    ) -> None:
        self.width, self._memory_share = width, memory_share
        self._dtype = np.dtype(dtype)
        self._length = 0
        self._buffers = [np.empty((0, width), dtype)]
        self._path: str | None = None

    def fill(self, row_count: int, value: float) -> "Spill":
        for start in range(0, row_count, self.block_row_count):
            self.append(np.full((min(self.block_row_count, row_count - start), self.width), value))
        return self

    def create_like(self) -> "Spill":
        return Spill(self.width, self._dtype, self._memory_share).fill(len(self), 0)

    def __len__(self) -> int:
        return self._length

    @property
    def block_row_count(self) -> int:
        return max(1, BLOCK_CELLS // self.width)

    def append(self, block: NDArray[Any]) -> None:
        self._buffers.append(np.ascontiguousarray(block, self._dtype))
        self._length += len(block)
        size_bytes = self._length * self.width * self._dtype.itemsize
        if not self._path and size_bytes > MEMORY_BYTES * self._memory_share:
            handle, self._path = mkstemp(prefix="armful-", suffix=".rows")
            os.close(handle)
            # A worker's unpickled copy has no finalizer, so only the first owner removes the file.
            weakref.finalize(self, os.unlink, self._path)
        if self._path:
            with open(self._path, "ab") as file:
                file.writelines(buffer.data for buffer in self._buffers)
            self._buffers.clear()

    def __getitem__(self, rows: slice, /) -> NDArray[Any]:
        if not self._path:
            return self._get_array()[rows]
        start, stop, _ = rows.indices(self._length)
        count, offset = (stop - start) * self.width, start * self.width * self._dtype.itemsize
        return np.fromfile(self._path, self._dtype, count, offset=offset).reshape(-1, self.width)

    def iterate_blocks(self, row_count: int | None = None) -> Iterator[NDArray[Any]]:
        row_count = row_count or self.block_row_count
        for start in range(0, self._length, row_count):
            yield self[start : start + row_count]

    def exchange(self, index: Ints | tuple[Ints, Ints], values: Floats) -> Floats:
        """Write `values` at the rows or cells `index`, and return the previous values."""
        array = self._get_array()
        previous: Floats = array[index]
        array[index] = values
        return previous

    def get_rows(self, start: int, stop: int) -> Rows:
        return _RowRange(self, start, stop) if self._path else self._get_array()[start:stop]

    def _get_array(self) -> NDArray[Any]:
        if self._path:  # mapped per call, since mapped pages count as memory in use
            return np.memmap(self._path, self._dtype, "r+", shape=(self._length, self.width))
        if len(self._buffers) > 1:
            self._buffers = [np.concatenate(self._buffers)]
        return self._buffers[0]


@dataclass(frozen=True)
class _RowRange:
    spill: Spill
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

    def __getitem__(self, steps: slice, /) -> Floats:
        start, stop, _ = steps.indices(len(self))
        return self.spill[self.start + start : self.start + stop]
