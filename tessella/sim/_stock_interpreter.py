"""Gives data to a stock kernel's program, whose instructions have sizes and no addresses."""

import abc
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from tessella.chips._description import Device
from tessella.chips._formats import value_dtype
from tessella.sim import _program as ir
from tessella.sim._interpreter import Interpreter
from tessella.sim._memory import to_matrix
from tessella.sim._state import Thread, Tile
from tessella.sim._storage import Storage


class StockInterpreter(Interpreter, abc.ABC):
    """Each kernel's own counts which pages come next. They are float32 outside tile memory."""

    def __init__(self, program: ir.Program, device: Device, tiles: Sequence[Tile]) -> None:
        super().__init__(program, device, tiles, Storage({}))

    def perform(self, thread: Thread, instruction: ir.Instruction) -> None:
        self.carry(thread, instruction)
        super().perform(thread, instruction)

    @abc.abstractmethod
    def carry(self, thread: Thread, instruction: ir.Instruction) -> None: ...

    def read(self, thread: Thread, name: str, pages: int) -> np.ndarray:
        """[tiles, pages, *page_shape], from a buffer's front."""
        return self._reader(thread, _span(thread, name, pages))().astype(np.float32)

    def read_matrix(self, thread: Thread, name: str, bands: int, columns: int) -> np.ndarray:
        return to_matrix(self.read(thread, name, bands * columns), bands)

    def write(self, thread: Thread, name: str, pages: np.ndarray) -> None:
        """To a buffer's back. They have its format already."""
        span = _span(thread, name, pages.shape[1])
        if value_dtype(span.buffer.dtype) == jnp.bfloat16:  # a cast would change a NaN's bits
            pages = (pages.view(np.uint32) >> 16).astype(np.uint16).view(jnp.bfloat16)
        self._writer(thread, span)(pages)

    def fetch(self, thread: Thread, name: str, pages: np.ndarray) -> None:
        """They arrive at the thread's next `Barrier`."""
        thread.deliveries.append(lambda: self.write(thread, name, pages))


def _span(thread: Thread, name: str, pages: int) -> ir.Span:
    (buffer,) = (each for each in thread.tile.cohort.buffers if each.name == name)
    return ir.Span(buffer, 0, pages)
