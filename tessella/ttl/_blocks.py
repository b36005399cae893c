"""Blocks, and how the compute thread's expressions on them become instructions.

Each operation is priced as one call of the vendor's library over the whole block. Two blocks of
buffers are added or multiplied on the matrix unit, unless one is float32. A sum with a product goes
on accumulating in Dst. All else is on the vector unit.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from tessella.core.programs._products import product_of, subblock_in
from tessella.errors import _ArgumentError
from tessella.sim import _program as ir
from tessella.ttl import _arithmetic as arithmetic
from tessella.ttl._arithmetic import PHASES, Shape, Step
from tessella.ttl._threads import Thread, current_thread

_ARITHMETIC = "arithmetic on blocks"


class Block:
    """Pages that are worked on together. This one is the value of an expression, in Dst."""

    def __init__(self, thread: Thread, shape: Shape, span: ir.Span) -> None:
        self.shape, self._thread, self._span = shape, thread, span
        self._maker: int | None = None
        """Where the `Operate` that makes it is, in the thread's code."""
        self._factors: Sequence[tuple[Block, int]] = ()
        """If it is a product, they are its operands, each with its `_version`."""
        self._version = 0

    def __len__(self) -> int:
        return self._span.pages

    def __repr__(self) -> str:
        return f"a block of {self.shape} tiles"

    @property
    def _format(self) -> str | None:
        """It is None in Dst."""
        return None

    def _read(self, thread: Thread) -> ir.Span:
        if thread is not self._thread:
            raise thread.fault(
                _ArgumentError, "uses a block of another thread; pass it in a buffer"
            )
        return self._span

    def _reshaped(self, shape: Shape) -> Block:
        thread = compute_thread(self)
        made = Block(thread, shape, thread.in_dst(len(self)))
        thread.emit(ir.Evaluate(None, (self._read(thread),), made._span), len(self))
        made._maker = _operate(thread, "copy", len(self), [self]) if self._format else self._maker
        return made

    def __add__(self, other: Block) -> Block:
        for so_far, product in ((self, other), (other, self)):
            factors = getattr(product, "_factors", ())
            if factors and all(block._version == version for block, version in factors):
                return _accumulated(so_far, product)
        return _binary("add", self, other)

    def __radd__(self, other: float) -> Block:
        return mapped("binary", operator.add, [self], other)

    def __sub__(self, other: Block) -> Block:
        return _binary("sub", self, other)

    def __mul__(self, other: Block) -> Block:
        return _binary("mul", self, other)

    def __truediv__(self, other: Block) -> Block:
        return mapped("reciprocal binary", operator.truediv, [self, other])

    def __floordiv__(self, other: Block) -> Block:
        return mapped("reciprocal binary floor", operator.floordiv, [self, other])

    def __mod__(self, other: Block) -> Block:
        return mapped("remainder", operator.mod, [self, other])

    def __pow__(self, other: Block | int) -> Block:
        if isinstance(other, int):
            return mapped("power", jnp.power, [self], other)
        return mapped("power", jnp.power, [self, other])

    def __neg__(self) -> Block:
        return mapped("negate", operator.neg, [self])

    def __abs__(self) -> Block:
        return mapped("abs", jnp.abs, [self])

    def __matmul__(self, other: Block) -> Block:
        thread = compute_thread(self, other)
        shape, units = _product_shape(thread, self.shape, other.shape), thread.launch.units
        (left, right), (*batch, m, n) = unpacked_by_matrix_unit(thread, self, other), shape
        made = evaluated(thread, shape, arithmetic.product, [self, other])
        sub, sizes = subblock_in(units.room, m, n), (math.prod(batch) * m, self.shape[-1], n)
        made._maker = _emitted(thread, product_of((left, right), units.dtype, PHASES, *sizes, sub))
        made._factors = [(each, each._version) for each in (self, other)]
        return made


def compute_thread(*blocks: Any) -> Thread:
    thread = current_thread(_ARITHMETIC, is_compute=True)
    for each in blocks:
        if not isinstance(each, Block):
            raise thread.fault(
                _ArgumentError,
                f"has {each!r} where a block belongs; ttl.block.fill(value, shape) makes one of a "
                "number",
            )
    return thread


def checked_axes(thread: Thread, dims: Any, rank: int) -> Shape:
    """Returns them in order, and counted from the front."""
    if not isinstance(dims, list | tuple) or not dims or not set(dims) <= set(range(-rank, rank)):
        raise thread.fault(_ArgumentError, f"has dims={dims!r}; list some of a block's {rank} axes")
    return tuple(sorted({axis % rank for axis in dims}))


def evaluated(
    thread: Thread,
    shape: Shape,
    function: Callable[..., Any],
    blocks: Sequence[Block],
    *constants: Any,
    target: ir.Span | None = None,
    number: int = 0,
) -> Block:
    sources = tuple(block._read(thread) for block in blocks)
    made = Block(thread, shape, target or thread.in_dst(math.prod(shape)))
    step = _step(function, thread.launch.units, tuple(block.shape for block in blocks), constants)
    thread.emit(ir.Evaluate(step, sources, made._span, number), len(made) + sum(map(len, blocks)))
    return made


_step = functools.lru_cache(maxsize=1024)(Step)


def mapped(
    prices: str, function: Callable[..., Any], blocks: Sequence[Block], *given: Any, table: str = ""
) -> Block:
    """Applies a function to each element, on the vector unit.

    `prices` names the library's operations that it takes, and `table` ttnn's results for it.
    """
    thread = _with_one_shape(blocks)
    if others := [each for each in given if not isinstance(each, numbers.Real)]:
        raise thread.fault(_ArgumentError, f"has {others[0]!r} where a number belongs")
    constants = table, function, tuple(map(float, given))
    made = evaluated(thread, blocks[0].shape, arithmetic.on_vector_unit, blocks, *constants)
    for place, name in enumerate(prices.split()):
        made._maker = _operate(thread, name, len(made), () if place else blocks)
    return made


def priced(made: Block, name: str, pages: int, formats: Sequence[str], depth: int = 1) -> Block:
    """Returns the block, once the operation that makes it has been added to its thread."""
    made._maker = _emitted(
        made._thread, ir.Operate(name, pages, tuple(formats), None, PHASES, depth)
    )
    return made


def unpacked_by_matrix_unit(thread: Thread, *blocks: Block) -> list[str]:
    """Returns their formats. That unit reads only L1, so a value in Dst is packed first."""
    dtype = thread.launch.units.dtype
    for block in blocks:
        if not block._format:
            pack(thread, block, dtype)
    return [block._format or dtype for block in blocks]


def pack(thread: Thread, block: Block, dtype: str) -> None:
    """The packer works beside the operation that makes the block, if it has no other to write."""
    if block._maker is None:
        formats = (block._format,) if block._format else ()
        _emitted(thread, ir.Operate("copy", len(block), formats, dtype))
        return
    maker: Any = thread.code[block._maker]
    thread.code[block._maker], block._maker = dataclasses.replace(maker, output=dtype), None


def _operate(thread: Thread, name: str, pages: int, blocks: Sequence[Block]) -> int:
    formats = tuple(block._format for block in blocks if block._format)
    return _emitted(thread, ir.Operate(name, pages, formats, None, PHASES))


def _emitted(thread: Thread, work: ir.Operate) -> int:
    if work.operation != thread.operation:
        thread.operation = work.operation
        thread.emit(ir.Configure())
    thread.emit(work)
    return len(thread.code) - 1


def _with_one_shape(blocks: Sequence[Block]) -> Thread:
    thread = compute_thread(*blocks)
    if len({block.shape for block in blocks}) > 1:
        shapes = " and ".join(str(block.shape) for block in blocks)
        raise thread.fault(
            _ArgumentError, f"combines blocks of {shapes} tiles; use ttl.block.broadcast first"
        )
    return thread


def _binary(name: str, x: Block, y: Block) -> Block:
    thread = _with_one_shape([x, y])
    if not {x._format, y._format}.isdisjoint((None, "float32")):
        return mapped("binary", getattr(operator, name), [x, y])
    made = evaluated(thread, x.shape, arithmetic.on_matrix_unit, [x, y], name)
    made._maker = _operate(thread, name, len(made), [x, y])
    return made


def _accumulated(so_far: Block, product: Block) -> Block:
    """The product's price stands, and the sums come back from L1 unless Dst has held them all."""
    thread, (a, b) = _with_one_shape([so_far, product]), (block for block, _ in product._factors)
    made, units = (
        evaluated(thread, so_far.shape, arithmetic.product, [a, b, so_far]),
        thread.launch.units,
    )
    if so_far._format or len(so_far) > units.room:
        thread.emit(ir.Operate("copy", len(so_far), (so_far._format or units.dtype,), None))
    made._maker, product._maker, product._factors = product._maker, None, ()
    return made


def _product_shape(thread: Thread, a: Shape, b: Shape) -> Shape:
    sizes = zip(a[-3::-1], b[-3::-1], strict=False)
    if min(len(a), len(b)) < 2 or a[-1] != b[-2] or any(1 != x != y != 1 for x, y in sizes):
        raise thread.fault(
            _ArgumentError, f"multiplies blocks of {a} and {b} tiles; make them (M, K) and (K, N)"
        )
    return *np.broadcast_shapes(a[:-2], b[:-2]), a[-2], b[-1]
