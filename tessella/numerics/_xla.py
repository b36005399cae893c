"""Evaluates expressions in XLA, over all tiles at once, with the interpreter's bits."""

import math
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tessella.chips._description import Family
from tessella.numerics._alu import XlaAlu
from tessella.numerics._arithmetic import arithmetic_of
from tessella.numerics._expression import Extent, Node, ancestry

_UNROLL = 8

_Cut = Callable[[jax.Array], jax.Array]


def evaluate_exactly(
    results: Sequence[tuple[Node, str]],
    operands: Mapping[str, jax.Array],
    *,
    shape: tuple[int, ...],
    group_axes: int,
    family: Family,
    on_cpu: bool,
) -> list[jax.Array]:
    """Computes each (node, dtype).

    Args:
        operands: by name, each with the rank of `shape`, which is [*groups, *rows, width].
        group_axes: how many leading axes a column sum keeps apart.
        on_cpu: whether the program is for XLA's CPU backend alone.
    """
    # XLA's constant folder neither flushes denormals nor keeps the order of operations.
    hidden = lax.optimization_barrier(dict(operands))
    evaluator = _Evaluator([node for node, _ in results], hidden, shape, group_axes, family, on_cpu)
    return [evaluator.result(node, dtype) for node, dtype in results]


class _Evaluator:
    """Keeps per-row and per-column values, and computes full-size ones again in each pass."""

    def __init__(
        self,
        roots: Sequence[Node],
        operands: Mapping[str, jax.Array],
        shape: tuple[int, ...],
        group_axes: int,
        family: Family,
        on_cpu: bool,
    ) -> None:
        self.operands, self.shape, self.group_axes = operands, shape, group_axes
        self.alu = XlaAlu(on_cpu=on_cpu)
        self.arithmetic = arithmetic_of(family, self.alu)
        nodes = ancestry(roots)
        # A product needs no seal if it only feeds other products.
        self.need_seal = {
            *roots,
            *(argument for n in nodes if n.operation != "mul" for argument in n.arguments),
        }
        broadcast = {a for node in nodes if node.extent == Extent.FULL for a in node.arguments}
        self.kept: dict[Node, jax.Array] = {}
        for node in nodes:
            if node.extent in (Extent.PER_ROW, Extent.PER_COLUMN):
                value = self._small_value(node)
                self.kept[node] = self.alu.pin(value) if node in broadcast else value

    def result(self, node: Node, dtype: str) -> jax.Array:
        value = self._elementwise(node)
        if node.extent == Extent.FULL:
            value = jnp.broadcast_to(value, self.shape)
        stored: jax.Array = self.arithmetic.result(node, value, dtype)
        return stored

    def _small_value(self, node: Node) -> jax.Array:
        if node.operation == "row_mean":
            total = self._sum(node.arguments[0], lambda array: array, axis=-1, size=self.shape[-1])
            inverse = np.float32(1 / self.shape[-1])
            mean: jax.Array = self.alu.mul(total, inverse)
            return mean
        if node.operation == "column_sum":
            rows = math.prod(self.shape[self.group_axes : -1])
            return self._sum(node.arguments[0], self._flatten_rows, axis=-2, size=rows)
        return self._elementwise(node)

    def _flatten_rows(self, array: jax.Array) -> jax.Array:
        rows = math.prod(array.shape[self.group_axes : -1])
        return array.reshape(*array.shape[: self.group_axes], rows, array.shape[-1])

    def _elementwise(
        self, root: Node, cut: _Cut = lambda array: array, *, in_loop: bool = False
    ) -> jax.Array:
        """The part of `root` that `cut` selects."""
        values: dict[Node, jax.Array] = {}
        for node in ancestry([root], self.kept):
            if node in self.kept:
                values[node] = cut(self.kept[node])
            elif node.operation == "input":
                value = cut(self.operands[node.name])
                # Nothing fuses into a loop, so there a float32 operand needs no seal.
                is_safe = in_loop and self.alu.on_cpu and node.dtype == "float32"
                values[node] = value if is_safe else self.alu.widen(value)
            elif node.operation == "mul" and node not in self.need_seal and self.alu.on_cpu:
                values[node] = values[node.arguments[0]] * values[node.arguments[1]]
            else:
                values[node] = self.arithmetic.apply(node, *(values[a] for a in node.arguments))
        return values[root]

    def _sum(self, term: Node, arrange: _Cut, axis: int, size: int) -> jax.Array:
        """The sum along `axis`, which stays with size 1, in the chip's order."""
        lanes = self.arithmetic.lanes
        if not isinstance(size, int):  # a symbolic number of rows, under jax.export
            return self._sum_of_padded(arrange(self._elementwise(term)), axis)
        blocks, tail = divmod(size, lanes)

        def part(start: int | jax.Array, count: int, in_loop: bool = False) -> jax.Array:
            def cut(array: jax.Array) -> jax.Array:
                array = arrange(array)
                if array.shape[axis] != size:  # broadcast along the axis
                    return array
                return _block(array, axis, start, lanes, count)

            return self._elementwise(term, cut, in_loop=in_loop)

        last = _padded(part(blocks, tail), axis, lanes - tail) if tail else None
        total = jnp.full_like(part(0, lanes) if last is None else last, -0.0)
        # XLA removes a loop of one trip, so a short sum is spelled out.
        looped = blocks - blocks % _UNROLL if blocks >= 2 * _UNROLL else 0
        if looped:
            add_block = lambda i, total: self.alu.add(total, part(i, lanes, True))  # noqa: E731
            total = lax.fori_loop(0, looped, add_block, total, unroll=_UNROLL)
        for block in range(looped, blocks):
            total = self.alu.add(total, part(block, lanes))
        if last is None:
            return self._combine(total, axis)
        total = self._combine(self.alu.add(total, last), axis)
        return jnp.where(total == 0, 0, total)  # XLA drops the padding's +0, which outweighs -0

    def _sum_of_padded(self, terms: jax.Array, axis: int) -> jax.Array:
        lanes = self.arithmetic.lanes
        blocks = (terms.shape[axis] + lanes - 1) // lanes
        terms = _padded(terms, axis, blocks * lanes - terms.shape[axis])

        def block(index: int | jax.Array) -> jax.Array:
            return lax.dynamic_slice_in_dim(terms, index * lanes, lanes, axis % terms.ndim)

        start = jnp.full_like(block(0), -0.0)
        total = lax.fori_loop(0, blocks, lambda i, total: self.alu.add(total, block(i)), start)
        return self._combine(total, axis)

    def _combine(self, lanes: jax.Array, axis: int) -> jax.Array:
        total: jax.Array = self.arithmetic.combine_lanes(jnp.moveaxis(lanes, axis, -1))
        return jnp.moveaxis(total, -1, axis)


def _block(
    array: jax.Array, axis: int, index: int | jax.Array, lanes: int, count: int
) -> jax.Array:
    """The first `count` entries of block `index` along `axis`."""
    axis %= array.ndim
    if isinstance(index, int):
        return lax.slice_in_dim(array, index * lanes, index * lanes + count, axis=axis)
    blocks, tail = divmod(array.shape[axis], lanes)
    if tail:
        return lax.dynamic_slice_in_dim(
            array, index * lanes, count, axis, allow_negative_indices=False
        )
    split = array.reshape(*array.shape[:axis], blocks, lanes, *array.shape[axis + 1 :])
    block: jax.Array = lax.dynamic_index_in_dim(
        split, index, axis, keepdims=False, allow_negative_indices=False
    )
    return block


def _padded(array: jax.Array, axis: int, zeros: int) -> jax.Array:
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, zeros)
    return jnp.pad(array, widths)
