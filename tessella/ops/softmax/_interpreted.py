"""A Tensix softmax's values, from running the program that is timed."""

import collections
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from tessella.chips._description import PAGE
from tessella.core._interpreting import called_back, check_size, paged, unpaged
from tessella.core._timing import programs_of, timing
from tessella.core.exact._chip import OnChip
from tessella.core.programs._layout import deal
from tessella.numerics._alu import NumpyAlu
from tessella.numerics.tensix._compute import ComputeUnits
from tessella.numerics.tensix._rounding import packed
from tessella.numerics.tensix._softmax import SoftmaxSteps
from tessella.ops.softmax._op import Softmax
from tessella.ops.softmax._values import LastAxis, steps_of
from tessella.sim import _program as ir
from tessella.sim._engine import run_with
from tessella.sim._memory import to_pages
from tessella.sim._state import Thread, Tile
from tessella.sim._stock_interpreter import StockInterpreter

_LEAST = np.float32(-np.inf)


class InterpretedSoftmax(LastAxis):
    """x has been masked before."""

    member: Softmax
    """As it was called, before any `vmap`."""

    def probabilities(self, chip: OnChip[Softmax], x: jax.Array) -> jax.Array:
        check_size(op := chip.op.for_member(self.member), x.size)
        compute = ComputeUnits(NumpyAlu(), chip.compute.unit)
        steps = steps_of(op, compute)
        return called_back(functools.partial(_softmax, op, steps), x.shape, x)


def _softmax(op: Softmax, steps: SoftmaxSteps, x: np.ndarray) -> np.ndarray:
    (program,), rows = programs_of(timing(op).op).launches, x.reshape(-1, x.shape[-1])
    pages = paged(rows, op.result.bands, op.result.columns)
    y = np.full_like(pages, np.nan)
    run_with(program, op.device, lambda tiles: _SoftmaxCores(program, tiles, op, steps, pages, y))
    return unpaged(y, rows.shape).reshape(x.shape)


@dataclasses.dataclass
class _SoftmaxProgress:
    """Of alike cores."""

    reads: Iterator[np.ndarray]
    writes: Iterator[tuple[np.ndarray, int]]
    kept: collections.deque[np.ndarray] = dataclasses.field(default_factory=collections.deque)
    """The blocks of the row that later passes take."""
    block: Any = None
    column: int = 0
    """The block's first, in elements."""
    is_exponential: bool = False
    largest: Any = _LEAST
    terms: list[np.ndarray] = dataclasses.field(default_factory=list)
    """The blocks of exponentials that have been added up so far."""
    total: Any = None


class _SoftmaxCores(StockInterpreter):
    def __init__(
        self,
        program: ir.Program,
        tiles: Sequence[Tile],
        op: Softmax,
        steps: SoftmaxSteps,
        x: np.ndarray,
        y: np.ndarray,
    ) -> None:
        super().__init__(program, op.device, tiles)
        self._op, self._steps, self._y = op, steps, y
        shares, columns = deal(len(x), range(op.cores)), range(x.shape[1])
        self._progress = {}
        for tile in tiles:
            bands = np.array([shares[core] for core in tile.ids]).T
            self._passes = _pages_read(tile) // (len(bands) * len(columns))
            self._progress[tile] = _SoftmaxProgress(
                (x[band, column] for band in bands.repeat(self._passes, 0) for column in columns),
                ((band, column) for band in bands for column in columns),
            )

    def carry(self, thread: Thread, instruction: ir.Instruction) -> None:
        own, steps = self._progress[thread.tile], self._steps
        match instruction:
            case ir.Burst("x", pages):
                self.fetch(thread, "in 0", np.stack([next(own.reads) for _ in range(pages)], 1))
            case ir.Wait(ir.Buffer("in 0"), pages):
                block = self.read_matrix(thread, "in 0", 1, pages)
                own.block = block[..., : self._op.shape[-1] - own.column]
            case ir.Operate("exp" | "rough_exp"):
                own.block = steps.exponentials(_block(own), own.largest)
                own.is_exponential = True
            case ir.Operate("reduce") if own.is_exponential:
                own.terms.append(own.block)
                self._end_block(own, keeps=self._passes == 1)
            case ir.Operate("reduce"):
                own.largest = np.maximum(own.largest, steps.compute.alu.maximum(own.block))
                self._end_block(own, keeps=self._passes == 1)
            case ir.Operate("reciprocal"):
                own.total, own.terms = steps.inverse(steps.total(np.concatenate(own.terms, 2))), []
            case ir.Operate("mul", pages):
                dst = steps.compute.multiply(_block(own), own.total)
                y = packed(steps.compute.alu, dst, self._op.result.dtype)
                y = np.pad(y, [(0, 0), (0, 0), (0, pages * PAGE - y.shape[2])])
                self.write(thread, "out", to_pages(y, (PAGE, PAGE)))
                self._end_block(own, keeps=False)
                if not own.column:
                    own.largest, own.total = _LEAST, None
            case ir.Burst("result", pages):
                made = self.read(thread, "out", pages).swapaxes(0, 1)
                thread.deliveries.append(functools.partial(self._store, own, made))

    def _end_block(self, own: _SoftmaxProgress, *, keeps: bool) -> None:
        own.kept += [own.block] * keeps
        own.column = (own.column + own.block.shape[2]) % self._op.shape[-1]
        own.block, own.is_exponential = None, False

    def _store(self, own: _SoftmaxProgress, pages: np.ndarray) -> None:
        for page in pages:
            self._y[next(own.writes)] = page


def _block(own: _SoftmaxProgress) -> np.ndarray:
    own.block = own.kept.popleft() if own.block is None else own.block
    return np.asarray(own.block)


def _pages_read(tile: Tile) -> int:
    """A row that does not fit is read again for each pass."""
    steps = ir.executions(tile.cohort.threads["reader"])
    return sum(s.count * times for s, times in steps if isinstance(s, ir.Burst) and s.name == "x")
