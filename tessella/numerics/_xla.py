"""Evaluates expressions in XLA, over all tiles at once, with the interpreter's bits."""

import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from tessella.chips._description import Family
from tessella.numerics._alu import XlaAlu
from tessella.numerics._arithmetic import arithmetic_of
from tessella.numerics._expression import Extent, Node, ancestry

_UNROLL = 8
"""More makes XLA share small arrays between threads, which costs more than it saves."""


def evaluate_exactly(
    results: Sequence[tuple[Node, str]],
    operands: Mapping[str, jax.Array],
    *,
    shape: tuple[int, ...],
    group_axes: int,
    family: Family,
    on_cpu: bool,
    orders_column_sums: bool,
) -> list[jax.Array]:
    """Computes each (node, dtype).

    Args:
        operands: by name, each with the rank of `shape`, which is [*groups, *rows, width].
        group_axes: how many leading axes a column sum keeps apart.
        on_cpu: whether the program is for XLA's CPU backend alone.
        orders_column_sums: if False XLA chooses their order, and can add up each device's rows.
    """
    # XLA's constant folder neither flushes denormals nor keeps the order of operations.
    hidden = lax.optimization_barrier(dict(operands))
    roots = [node for node, _ in results]
    evaluator = _Evaluator(roots, hidden, shape, group_axes, family, on_cpu, orders_column_sums)
    return [evaluator.result(node, dtype) for node, dtype in results]


class _Evaluator:
    """Keeps per-row and per-column values, and computes most full-size ones again in each pass."""

    def __init__(
        self,
        roots: Sequence[Node],
        operands: Mapping[str, jax.Array],
        shape: tuple[int, ...],
        group_axes: int,
        family: Family,
        on_cpu: bool,
        orders_column_sums: bool,
    ) -> None:
        self.orders_column_sums = orders_column_sums
        self.shape, self.group_axes = shape, group_axes
        self.alu = XlaAlu(on_cpu=on_cpu)
        self.arithmetic = arithmetic_of(family, self.alu)
        nodes = ancestry(roots)
        # A product needs no seal if it only feeds other products.
        self.need_seal = {
            *roots,
            *(argument for n in nodes if n.operation != "mul" for argument in n.arguments),
        }
        broadcast = {a for node in nodes if node.extent == Extent.FULL for a in node.arguments}
        summed = {node.arguments[0] for node in nodes if node.folds_row}
        self.kept: dict[Node, jax.Array] = {}
        self.stored = {node: operands[node.name] for node in nodes if node.operation == "input"}
        for node in nodes:
            if node in summed and _merges_operands(node):
                self.stored[node] = self.result(node, node.dtype)
            if node.extent in (Extent.PER_ROW, Extent.PER_COLUMN):
                value = self._small_value(node)
                self.kept[node] = self.alu.pin(value) if node in broadcast else value

    def result(self, node: Node, dtype: str) -> jax.Array:
        if node in self.stored and dtype == node.dtype:
            return self.stored[node]
        value = self._elementwise(node)
        if node.extent == Extent.FULL:
            value = jnp.broadcast_to(value, self.shape)
        stored: jax.Array = self.arithmetic.result(node, value, dtype)
        return stored

    def _small_value(self, node: Node) -> jax.Array:
        if not node.is_sum:
            return self._elementwise(node)
        (term,) = node.arguments
        leaves = self._leaves(term)
        is_max = node.operation == "row_max"
        if is_max or jnp.broadcast_shapes(*(a.shape for a in leaves.values())) != self.shape:
            leaves = {term: jnp.broadcast_to(self._elementwise(term), self.shape)}
        if node.folds_row:
            lanes = leaves[term] if is_max else self._fold(term, leaves, -1)
            finished: jax.Array = self.arithmetic.finish(node, lanes, self.shape[-1])
            return finished
        if not self.orders_column_sums:
            row_axes = tuple(range(self.group_axes, len(self.shape) - 1))
            return self._elementwise(term, leaves).sum(row_axes, keepdims=True)
        lanes = self._fold(term, {n: self._flatten_rows(a) for n, a in leaves.items()}, -2)
        total: jax.Array = self.arithmetic.combine_lanes(jnp.moveaxis(lanes, -2, -1))
        return jnp.moveaxis(total, -1, -2)

    def _flatten_rows(self, array: jax.Array) -> jax.Array:
        rows = math.prod(array.shape[self.group_axes : -1])
        return array.reshape(*array.shape[: self.group_axes], rows, array.shape[-1])

    def _leaves(self, root: Node) -> dict[Node, jax.Array]:
        """The arrays that `root` is computed from."""
        known = self.stored | self.kept
        return {node: known[node] for node in ancestry([root], known) if node in known}

    def _elementwise(
        self, root: Node, leaves: Mapping[Node, jax.Array] | None = None, *, in_loop: bool = False
    ) -> jax.Array:
        values = dict(self._leaves(root) if leaves is None else leaves)
        for node in ancestry([root], set(values)):
            if node in self.kept:
                continue
            if node in values and node not in self.stored:
                continue
            if node.operation == "constant":  # else XLA would fold (x + 1) + 2 into x + 3
                values[node] = lax.optimization_barrier(self.arithmetic.apply(node))
            elif node in self.stored:
                # Nothing fuses into a loop, so there a float32 operand needs no seal.
                if not (in_loop and self.alu.on_cpu and node.dtype == "float32"):
                    values[node] = self.alu.widen(values[node])
            elif node.operation == "mul" and node not in self.need_seal and self.alu.on_cpu:
                values[node] = values[node.arguments[0]] * values[node.arguments[1]]
            else:
                # The CPU flushes what it adds or multiplies, but not what is read as bits.
                reads_bits = node.operation not in ("add", "sub", "mul")
                arguments = (
                    self.alu.flush(values[a]) if reads_bits and a in self.stored else values[a]
                    for a in node.arguments
                )
                values[node] = self.arithmetic.apply(node, *arguments)
        return values[root]

    def _fold(self, term: Node, leaves: Mapping[Node, jax.Array], axis: int) -> jax.Array:
        """Adds the terms along `axis` into the chip's lanes, which take that axis's place."""
        lanes = self.arithmetic.lanes
        size = jnp.broadcast_shapes(*(array.shape for array in leaves.values()))[axis]
        if not isinstance(size, int):  # a symbolic number of rows, under jax.export
            return self._fold_padded(self._elementwise(term, leaves), axis)
        blocks, tail = divmod(size, lanes)
        cut = {n: _Blocks(a, axis, lanes) for n, a in leaves.items() if a.shape[axis] == size}

        def block(index: int | jax.Array) -> jax.Array:
            parts = {node: array[index] for node, array in cut.items()}
            return self._elementwise(term, {**leaves, **parts}, in_loop=not isinstance(index, int))

        def add_block(index: int | jax.Array, total: jax.Array) -> jax.Array:
            added: jax.Array = self.alu.add(total, block(index))
            return added

        last = _padded(block(blocks), axis, lanes - tail) if tail else None
        total = jnp.full_like(block(0) if last is None else last, -0.0)
        unroll = min(_UNROLL, blocks // 2)  # XLA removes a loop of one trip
        looped = blocks - blocks % unroll if unroll else 0
        if looped:
            total = lax.fori_loop(0, looped, add_block, total, unroll=unroll)
        for index in range(looped, blocks):
            total = add_block(index, total)
        folded: jax.Array = total if last is None else self.alu.add(total, last)
        return folded

    def _fold_padded(self, terms: jax.Array, axis: int) -> jax.Array:
        lanes = self.arithmetic.lanes
        blocks = (terms.shape[axis] + lanes - 1) // lanes
        terms = _padded(terms, axis, blocks * lanes - terms.shape[axis])

        def block(index: int | jax.Array) -> jax.Array:
            return lax.dynamic_slice_in_dim(terms, index * lanes, lanes, axis % terms.ndim)

        start = jnp.full_like(block(0), -0.0)
        total: jax.Array = lax.fori_loop(0, blocks, lambda i, t: self.alu.add(t, block(i)), start)
        return total


def _merges_operands(node: Node) -> bool:
    """Whether it is, like h, cheaper to store once than to compute from its operands each time."""
    nodes = ancestry([node])
    full_operands = sum(n.operation == "input" and n.extent == Extent.FULL for n in nodes)
    return full_operands > 1 and not any(n.is_sum for n in nodes)


class _Blocks:
    """An array cut along `axis` into blocks of `lanes`. The last may be short."""

    def __init__(self, array: jax.Array, axis: int, lanes: int) -> None:
        self._array, self._axis, self._lanes = array, axis % array.ndim, lanes
        before, (size, *after) = array.shape[: self._axis], array.shape[self._axis :]
        # Indexing a split axis is the faster form, if the split is made outside the loop.
        self._split = None if size % lanes else array.reshape(*before, size // lanes, lanes, *after)

    def __getitem__(self, index: int | jax.Array) -> jax.Array:
        array, axis, lanes = self._array, self._axis, self._lanes
        if isinstance(index, int):
            end = min((index + 1) * lanes, array.shape[axis])
            return lax.slice_in_dim(array, index * lanes, end, axis=axis)
        if self._split is None:
            start = index * lanes
            return lax.dynamic_slice_in_dim(array, start, lanes, axis, allow_negative_indices=False)
        block: jax.Array = lax.dynamic_index_in_dim(
            self._split, index, axis, keepdims=False, allow_negative_indices=False
        )
        return block


def _padded(array: jax.Array, axis: int, zeros: int) -> jax.Array:
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, zeros)
    # XLA drops an add of zeros that it can see, although -0 + 0 is not -0.
    padded: jax.Array = lax.optimization_barrier(jnp.pad(array, widths))
    return padded
