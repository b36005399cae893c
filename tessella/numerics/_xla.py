"""Evaluates expressions in XLA, over all tiles at once, with the interpreter's bits.

XLA would change the bits in these ways. A JAX release can change any of them, so
tests/ops/test_bits.py runs the kernels beside a user's multiplies, adds, matmuls and constants.

- It would contract `a * b + c`, turn `1 / sqrt` into rsqrt, or skip a bfloat16's rounding. A seal,
  the select `where(v != v, nan, v)`, on products and results stops that. `optimization_barrier`
  does not on JAX 0.10.
- It would contract a product into a large sum. On a CPU, the product gets a factor of 1 that LLVM
  cannot see. The FMA takes that exact product instead, which is quicker than a seal.
- It would contract across the kernel's boundary. On a CPU, each pass is in a branch that is always
  taken, which nothing fuses into. Other backends, 16-bit operands, tiny arrays and those that XLA
  partitions have seals on the operands.
- It would drop `x * 1`, and with it the flush of x. What meets a constant is flushed explicitly.
- It would pass over a NaN in a large maximum, on JAX 0.10. There is a separate test for NaN.
- It would fold constants without flushing, or reassociate them. The operands go through
  `optimization_barrier`.
- It would copy each recipe into the next, so that compiling takes minutes. A `fusion_barrier`
  follows each.
- It would choose a sum's order. `_fold.py` spells the sum out: in one pass for short rows, else in
  a loop.
- It would keep denormals, on other backends than the CPU. There each operation is flushed.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from tessella.chips._description import Family
from tessella.chips._formats import value_dtype
from tessella.numerics._alu import XlaAlu
from tessella.numerics._arithmetic import Arithmetic, arithmetic_of
from tessella.numerics._expression import Extent, Node, ancestry
from tessella.numerics._fold import MOST_TERMS_FOR_ONE_THREAD, Leaves, fold, fold_symbolic
from tessella.numerics._steering import apart, hidden_one, most_varying

_MOST_ELEMENTS_UNROLLED = 2**14
"""Inside a user's loop, LLVM may unroll a tiny kernel and see through any branch around it."""


def evaluate_exactly(
    results: Sequence[tuple[Node, str]],
    operands: Mapping[str, jax.Array],
    *,
    shape: tuple[int, ...],
    group_axes: int,
    family: Family,
    on_cpu: bool,
    is_partitioned: bool,
) -> list[jax.Array]:
    """Computes each (node, dtype).

    Args:
        operands: by name, each with the rank of `shape`, which is [*groups, *rows, width].
        group_axes: how many leading axes a column sum keeps apart.
        on_cpu: whether the program is for XLA's CPU backend alone.
        is_partitioned: whether XLA cuts the arrays over devices. It then chooses the order of
            column sums, because one order over all rows would make it all-gather them.
    """
    # XLA's constant folder neither flushes denormals nor keeps the order of operations.
    hidden = lax.optimization_barrier(dict(operands))
    roots = [node for node, _ in results]
    arithmetic = arithmetic_of(family, XlaAlu(on_cpu=on_cpu))
    evaluator = _Evaluator(roots, hidden, shape, group_axes, arithmetic, is_partitioned)
    return [evaluator.result(node, dtype) for node, dtype in results]


class _Evaluator:
    """Keeps per-row and per-column values, and computes most full-size ones again in each pass."""

    def __init__(
        self,
        roots: Sequence[Node],
        operands: Mapping[str, jax.Array],
        shape: tuple[int, ...],
        group_axes: int,
        arithmetic: Arithmetic,
        is_partitioned: bool,
    ) -> None:
        self.is_partitioned = is_partitioned
        self.shape, self.group_axes = shape, group_axes
        self.arithmetic, self.alu = arithmetic, arithmetic.alu
        nodes = ancestry(roots)
        # A product needs no seal if it only feeds other products.
        self.need_seal = {
            *roots,
            *(argument for n in nodes if n.operation != "mul" for argument in n.arguments),
        }
        self.stored = {node: operands[node.name] for node in nodes if node.operation == "input"}
        self.kept: dict[Node, jax.Array] = {}
        known_elements = math.prod(size for size in shape if isinstance(size, int))
        self.may_be_tiny = is_partitioned or known_elements <= _MOST_ELEMENTS_UNROLLED
        # XLA never compiles a sum on all threads into one function with a user's loop.
        self.can_hide_one = not is_partitioned and known_elements > MOST_TERMS_FOR_ONE_THREAD
        summed = {node.arguments[0] for node in nodes if node.folds_row}
        for node in nodes:
            if node in summed and _merges_operands(node):
                self.stored[node] = self.result(node, node.dtype)
            if _is_worth_keeping(node):
                self.kept[node] = self._small_value(node)

    def result(self, node: Node, dtype: str) -> jax.Array:
        if node in self.stored and dtype == node.dtype:
            return self.stored[node]
        if node.extent != Extent.FULL:
            small: jax.Array = self.arithmetic.result(node, self._elementwise(node), dtype)
            return small

        def compute() -> jax.Array:
            value = self._elementwise(node, is_apart=True)
            stored: jax.Array = self.arithmetic.result(
                node, jnp.broadcast_to(value, self.shape), dtype
            )
            return stored

        leaves = self._leaves(node).values()
        if not (self.alu.on_cpu and leaves):
            return compute()
        return apart(compute, jnp.zeros_like(most_varying(leaves), value_dtype(dtype), self.shape))

    def _small_value(self, node: Node) -> jax.Array:
        if not node.is_sum:
            return self._elementwise(node)
        if node.folds_row:
            finished: jax.Array = self.arithmetic.finish(node, self._lanes(node), self.shape[-1])
            return finished
        if self.is_partitioned:
            row_axes = tuple(range(self.group_axes, len(self.shape) - 1))
            return self._terms(node).sum(row_axes, keepdims=True)
        total: jax.Array = self.arithmetic.combine_lanes(jnp.moveaxis(self._lanes(node), -2, -1))
        return jnp.moveaxis(total, -1, -2)

    def _terms(self, total: Node) -> jax.Array:
        return jnp.broadcast_to(self._elementwise(total.arguments[0]), self.shape)

    def _lanes(self, total: Node) -> jax.Array:
        """A sum's lanes, in the place of the axis that it is along; a maximum's terms."""
        if total.operation == "row_max":
            return self._terms(total)
        (term,), lanes = total.arguments, self.arithmetic.lanes
        if total.folds_row and not isinstance(self.shape[-1], int):
            return fold_symbolic(self.alu, self._terms(total), -1, lanes)
        if not (total.folds_row or all(isinstance(n, int) for n in self.shape[self.group_axes :])):
            return fold_symbolic(self.alu, self._flatten_rows(self._terms(total)), -2, lanes)
        leaves = self._leaves(term)
        if jnp.broadcast_shapes(*(array.shape for array in leaves.values())) != self.shape:
            leaves = {term: self._terms(total)}
        if not total.folds_row:
            leaves = {node: self._flatten_rows(array) for node, array in leaves.items()}
        axis = -1 if total.folds_row else -2
        return fold(self.alu, self._terms_of_blocks(term, leaves), leaves, axis, lanes)

    def _terms_of_blocks(self, term: Node, leaves: Leaves) -> Callable[[Leaves], jax.Array]:
        value_of = functools.partial(self._elementwise, is_apart=True)
        is_product = term.operation == "mul" and term not in leaves and not _may_vanish(term)
        if not (is_product and self.can_hide_one and self.alu.on_cpu):
            return functools.partial(value_of, term)
        left, right = term.arguments
        one = hidden_one()

        def products(blocks: Leaves) -> jax.Array:
            first = value_of(left, blocks)
            return first * (first if right is left else value_of(right, blocks)) * one

        return products

    def _flatten_rows(self, array: jax.Array) -> jax.Array:
        rows = math.prod(array.shape[self.group_axes : -1])
        return array.reshape(*array.shape[: self.group_axes], rows, array.shape[-1])

    def _leaves(self, root: Node) -> dict[Node, jax.Array]:
        """The arrays that `root` is computed from."""
        known = self.stored | self.kept
        return {node: known[node] for node in ancestry([root], known) if node in known}

    def _elementwise(
        self, root: Node, leaves: Leaves | None = None, *, is_apart: bool = False
    ) -> jax.Array:
        values = dict(self._leaves(root) if leaves is None else leaves)
        for node in ancestry([root], set(values)):
            if node in self.kept or (node in values and node not in self.stored):
                continue
            elif node.operation == "constant":  # else XLA would fold (x + 1) + 2 into x + 3
                values[node] = lax.optimization_barrier(self.arithmetic.apply(node))
            elif node.operation == "iota":
                row = (*(1 for _ in self.shape[:-1]), self.shape[-1])
                values[node] = lax.optimization_barrier(
                    lax.broadcasted_iota(jnp.float32, row, len(row) - 1)
                )
            elif node in self.stored:
                if not (is_apart and self._needs_no_seal(node)):
                    wide = self.alu.widen(values[node])
                    is_input = node.operation == "input"
                    values[node] = self.arithmetic.operand(wide, node.dtype) if is_input else wide
            elif self._is_bare_product(node):
                values[node] = values[node.arguments[0]] * values[node.arguments[1]]
            else:
                # The CPU flushes what it adds or multiplies, but not what is read as bits.
                reads_bits = node.operation not in ("add", "sub", "mul") or _may_vanish(node)
                arguments = (
                    self.alu.flush(values[a]) if reads_bits and a in self.stored else values[a]
                    for a in node.arguments
                )
                values[node] = self.arithmetic.apply(node, *arguments)
        return values[root]

    def _is_bare_product(self, node: Node) -> bool:
        needs_care = node in self.need_seal or _may_vanish(node)
        return node.operation == "mul" and self.alu.on_cpu and not needs_care

    def _needs_no_seal(self, stored: Node) -> bool:
        """In a pass that nothing fuses into."""
        is_in_memory = stored.extent == Extent.FULL and not self.may_be_tiny
        is_bare = is_in_memory or stored not in self.need_seal
        return is_bare and self.alu.on_cpu and stored.dtype == "float32"


def _is_worth_keeping(node: Node) -> bool:
    is_float32_input = node.operation == "input" and node.dtype == "float32"
    return node.extent in (Extent.PER_ROW, Extent.PER_COLUMN) and not is_float32_input


def _may_vanish(node: Node) -> bool:
    """XLA drops an operation such as `x * 1`, and with it the flush of x."""
    return any(argument.extent == Extent.SCALAR for argument in node.arguments)


def _merges_operands(node: Node) -> bool:
    """Whether it is, like h, cheaper to store once than to compute from its operands each time."""
    nodes = ancestry([node])
    full_operands = sum(n.operation == "input" and n.extent == Extent.FULL for n in nodes)
    return full_operands > 1 and not any(n.is_sum for n in nodes)
