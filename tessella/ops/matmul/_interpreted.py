"""A Tensix matmul's values, from running the program that is timed."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from tessella.chips._description import PAGE
from tessella.core._interpreting import called_back, check_size, paged, unpaged
from tessella.core._timing import programs_of, timing
from tessella.core.exact._chip import OnChip
from tessella.numerics._alu import NumpyAlu
from tessella.numerics.tensix._compute import ComputeUnits
from tessella.ops.matmul._op import Matmul
from tessella.ops.matmul._splits import splits
from tessella.ops.matmul._tensix import shares_of
from tessella.ops.matmul._values import Broadcasting, blocking
from tessella.sim import _program as ir
from tessella.sim._engine import run_with
from tessella.sim._memory import to_matrix, to_pages
from tessella.sim._state import Thread, Tile
from tessella.sim._stock_interpreter import StockInterpreter


class InterpretedMatmul(Broadcasting):
    member: Matmul
    """As it was called, before any `vmap`."""

    def product(self, chip: OnChip[Matmul], *matrices: jax.Array) -> jax.Array:
        (batch, m, k), n = matrices[0].shape, matrices[1].shape[2]
        check_size(op := chip.op.for_member(self.member), batch * m * k * n, "products")
        compute = ComputeUnits(NumpyAlu(), chip.compute.unit)
        return called_back(functools.partial(_product, op, compute), (batch, m, n), *matrices)


def _product(asked: Matmul, compute: ComputeUnits, *operands: np.ndarray) -> np.ndarray:
    op: Any = timing(asked).op
    (program,), arrays = programs_of(op).launches, _Arrays(op, *operands)
    run_with(program, op.device, lambda tiles: _MatmulCores(program, tiles, op, compute, arrays))
    return unpaged(arrays.pages["result"], (*operands[0].shape[:2], operands[1].shape[2]))


class _Arrays:
    """In pages, with as much padding as the last cores' shares need."""

    def __init__(self, op: Matmul, a: np.ndarray, b: np.ndarray, *bias: np.ndarray) -> None:
        self.shares = shares_of(op)
        (batch, m, n), k = self.shares.padded, op.pages[2]
        self.pages = {
            "a": paged(a, batch, m, k),
            "b": paged(b, batch, k, n),
            "result": np.full((batch, m, n, PAGE, PAGE), np.nan, np.float32),
        }
        for row in bias:
            self.pages["bias"] = paged(np.broadcast_to(row, (batch, 1, len(row))), batch, 1, n)

    def blocks(self, name: str, cores: Sequence[int], ks: Sequence[range]) -> Iterator[np.ndarray]:
        """What those cores need of an operand, in turn: [cores, pages, PAGE, PAGE]."""
        for (matrices, rows, columns), k in itertools.product(self.shares.rounds(cores), ks):
            inner = np.array([k])
            down, across = (rows, inner) if name == "a" else (inner, columns)
            block = self.pages[name][matrices[:, None, None], down[:, :, None], across[:, None]]
            yield block.reshape(len(cores), -1, PAGE, PAGE)

    def places(self, cores: Sequence[int]) -> Iterator[np.ndarray]:
        """Of each page of the result that those cores make, in turn: [3, cores]."""
        for matrices, rows, columns in self.shares.rounds(cores):
            for row, column in itertools.product(rows.T, columns.T):
                yield np.stack([matrices, row, column])


@dataclasses.dataclass
class _MatmulProgress:
    """Of alike cores."""

    blocks: dict[str, Iterator[np.ndarray]]
    places: Iterator[np.ndarray]
    sent: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    """The block of each operand that they took last."""
    block: int = 0
    sums: np.ndarray | None = None
    finished: collections.deque[np.ndarray] = dataclasses.field(default_factory=collections.deque)
    """Pages that are yet to be packed into the result's buffer."""


class _MatmulCores(StockInterpreter):
    def __init__(
        self,
        program: ir.Program,
        tiles: Sequence[Tile],
        op: Matmul,
        compute: ComputeUnits,
        arrays: _Arrays,
    ) -> None:
        super().__init__(program, op.device, tiles)
        self._op, self._compute, self._arrays, self._shares = op, compute, arrays, arrays.shares
        self._steps = blocking(op, is_batched=splits(op)[0].kernel == "batched")
        self._rings = {each.name for each in program.cohorts[0].buffers}
        self._on_the_way: dict[tuple[str, int], collections.deque[np.ndarray]]
        self._on_the_way = collections.defaultdict(collections.deque)
        k, depth = op.pages[2], self._steps.depth
        ks = [range(first, min(first + depth, k)) for first in range(0, k, depth)]
        own = {"a": ks, "b": ks, "bias": [range(1)]}
        self._progress = {
            tile: _MatmulProgress(
                {name: arrays.blocks(name, tile.ids, each) for name, each in own.items()},
                arrays.places(tile.ids),
            )
            for tile in tiles
        }

    def carry(self, thread: Thread, instruction: ir.Instruction) -> None:
        cores, own = thread.tile.ids, self._progress[thread.tile]
        match instruction:
            case ir.Burst(name, kind="read" | "bank"):
                own.sent[name] = next(own.blocks[name])
                self.fetch(thread, name, own.sent[name])
            case ir.Reserve(ir.Buffer("a")) if self._holds_a(cores):
                own.sent["a"] = next(own.blocks["a"])
            case ir.Push(ir.Buffer("a")) if self._holds_a(cores):
                self.write(thread, "a", own.sent["a"])
            case ir.Burst(name, kind="multicast"):
                thread.deliveries.append(
                    functools.partial(self._send_block, name, cores, own.sent[name])
                )
            case ir.Await(name, sender="team"):
                blocks = [self._on_the_way[name, core].popleft() for core in cores]
                self.write(thread, name, np.stack(blocks))
            case ir.Operate("matmul", depth=depth):
                self._multiply(thread, own, depth)
            case ir.Pop(ir.Buffer("bias arrived")):
                self._finish(own, self.read(thread, "bias", self._shares.block[1]))
            case ir.Push(ir.Buffer("out"), pages):
                made = [own.finished.popleft() for _ in range(pages)]
                self.write(thread, "out", np.stack(made, 1))
            case ir.Burst("result", pages):
                made = list(self.read(thread, "out", pages).swapaxes(0, 1))
                thread.deliveries.append(functools.partial(self._store, own, made))

    def _holds_a(self, cores: Sequence[int]) -> bool:
        return self._shares.a_is_in_place and self._shares.sends("a", cores[0])

    def _send_block(self, name: str, cores: Sequence[int], blocks: np.ndarray) -> None:
        for core, block in zip(cores, blocks, strict=True):
            for other in self._shares.receivers(name, core):
                self._on_the_way[name, other].append(block)

    def _multiply(self, thread: Thread, own: _MatmulProgress, depth: int) -> None:
        (m, n), steps = self._shares.block, self._steps
        left, right = (
            self.read(thread, name, size * depth) if name in self._rings else next(own.blocks[name])
            for name, size in (("a", m), ("b", n))
        )
        a, b = to_matrix(left, m), to_matrix(right, depth)
        sums = own.sums if own.block else np.zeros((len(a), m * PAGE, n * PAGE), np.float32)
        own.sums = steps.after(self._compute, sums, a, b, own.block)
        own.block = (own.block + 1) % steps.count
        if not own.block and not (steps.has_bias and "bias arrived" in self._rings):
            self._finish(own, next(own.blocks["bias"]) if steps.has_bias else None)

    def _finish(self, own: _MatmulProgress, bias: np.ndarray | None) -> None:
        row = None if bias is None else to_matrix(bias, 1)[:, :1]
        made = self._steps.finished(self._compute, own.sums, row)
        pages = list(to_pages(made, (PAGE, PAGE)).swapaxes(0, 1))
        if "out" in self._rings:
            own.finished += pages
        else:
            self._store(own, pages)

    def _store(self, own: _MatmulProgress, pages: Sequence[np.ndarray]) -> None:
        for page in pages:
            self._arrays.pages["result"][tuple(next(own.places))] = page
