"""What a launch computes. Its op says only how long that takes, and where the arrays are.

Equal layers with other scalars or offsets have equal ops, and so share one simulation. Their
meanings tell them apart.
"""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from tessella._frozen import Frozen
from tessella.core.graph._graph import Graph
from tessella.core.graph._lowered import graph_values, node_values

if TYPE_CHECKING:
    from tessella.core._op import PrimitiveOp

Arrays = Sequence[jax.Array]


class Meaning(Frozen, abc.ABC, eq=False):
    """A function of a step's inputs."""

    @property
    @abc.abstractmethod
    def name(self) -> str: ...

    @abc.abstractmethod
    def values(self, *operands: jax.Array) -> Arrays:
        """Computes it as the offloaded function does, if it has no kernel's values."""

    def exact(self, *operands: jax.Array) -> Arrays:
        """Computes it with none of the chip's roundings."""
        return self.values(*operands)

    def attributes(self) -> Mapping[str, object]:
        """Returns what a printed plan shows of it, beside its name and its operands."""
        return {}

    def around(self, function: Callable[..., Arrays], *operands: jax.Array) -> Arrays:
        """Calls a function that takes and gives the arrays as the model has them."""
        return function(*operands)

    @property
    def core(self) -> Meaning:
        """The meaning itself, without the orders in which its arrays are stored."""
        return self


class Ordinary(Meaning, eq=False):
    """One node of StableHLO's, with the scale or the activation that its kernel takes over."""

    node: str
    params: Mapping[str, Any]
    results: tuple[jax.ShapeDtypeStruct, ...]

    @property
    def name(self) -> str:
        return self.node

    def values(self, *operands: jax.Array) -> Arrays:
        return node_values(self.node, self.params, operands, self.results)

    def attributes(self) -> Mapping[str, object]:
        return {
            key: value
            for key, value in self.params.items()
            if value is not None and not callable(value) and key not in _UNSHOWN
        }


_UNSHOWN = ("sums_images", "is_total_order", "is_sought", "apart", "on_host")


class Fused(Meaning, eq=False):
    """The nodes that one kernel stands for. They are read only if they are asked for."""

    label: str
    read: Callable[[], Graph]
    describe: Callable[[Graph], Mapping[str, object]] | None = None
    shapes: tuple[tuple[int, ...], ...] = ()
    """The shapes of its results, if the kernel sees them otherwise than the nodes do."""

    @property
    def name(self) -> str:
        return self.label

    @functools.cached_property
    def body(self) -> Graph:
        return self.read()

    def values(self, *operands: jax.Array) -> Arrays:
        return self.around(functools.partial(graph_values, self.body), *operands)

    def exact(self, *operands: jax.Array) -> Arrays:
        return self.around(functools.partial(graph_values, self.body, is_exact=True), *operands)

    def attributes(self) -> Mapping[str, object]:
        return self.describe(self.body) if self.describe else {}

    def around(self, function: Callable[..., Arrays], *operands: jax.Array) -> Arrays:
        given = zip(operands, self.body.arguments, strict=True)
        made = function(*(x.reshape(each.shape) for x, each in given))
        return list(map(jnp.reshape, made, self.shapes)) if self.shapes else made


class OwnKernel(Meaning, eq=False):
    """One of Tessella's row kernels, whose op holds all of its arithmetic."""

    op: PrimitiveOp

    @property
    def name(self) -> str:
        return self.op.name

    def values(self, *operands: jax.Array) -> Arrays:
        return self.op.values(*operands)

    def exact(self, *operands: jax.Array) -> Arrays:
        wide = self.op.in_float32(*(x.astype(jnp.float32) for x in operands))
        return self.values(*operands) if wide is None else wide

    def attributes(self) -> Mapping[str, object]:
        return self.op.attributes()


class Stored(Meaning, eq=False):
    """The same array again, in the format in which it is stored."""

    rounding: Callable[[jax.Array], jax.Array] | None = None

    @property
    def name(self) -> str:
        return "copy"

    def values(self, *operands: jax.Array) -> Arrays:
        return [self.rounding(operands[-1]) if self.rounding else operands[-1]]

    def exact(self, *operands: jax.Array) -> Arrays:
        return operands[-1:]


class Viewed(Meaning, eq=False):
    """The same elements in another shape."""

    shape: tuple[int, ...]
    dtype: str

    @property
    def name(self) -> str:
        return "reshape"

    def values(self, *operands: jax.Array) -> Arrays:
        return [operands[0].reshape(self.shape).astype(self.dtype)]


class Permuted(Meaning, eq=False):
    """Each operand, with its axes in another order."""

    label: str
    orders: tuple[tuple[int, ...], ...]

    @property
    def name(self) -> str:
        return self.label

    def values(self, *operands: jax.Array) -> Arrays:
        return list(map(jnp.transpose, operands, self.orders))


class Reordered(Meaning, eq=False):
    """A function of the model's arrays, for arrays that are stored in other orders."""

    inner: Meaning
    operands: tuple[tuple[int, ...], ...]
    results: tuple[tuple[int, ...], ...]

    @property
    def name(self) -> str:
        return self.inner.name

    @property
    def core(self) -> Meaning:
        return self.inner

    def values(self, *operands: jax.Array) -> Arrays:
        return self._in_models_order(self.inner.values, *operands)

    def exact(self, *operands: jax.Array) -> Arrays:
        return self._in_models_order(self.inner.exact, *operands)

    def attributes(self) -> Mapping[str, object]:
        """Returns those of the model's function, with any axis as the one that is stored."""
        shown, order = dict(self.inner.attributes()), self.operands[0]
        if order and isinstance(axis := shown.get("axis"), int):
            shown["axis"] = order.index(axis)
        return shown

    def around(self, function: Callable[..., Arrays], *operands: jax.Array) -> Arrays:
        return self._in_models_order(functools.partial(self.inner.around, function), *operands)

    def _in_models_order(self, function: Callable[..., Arrays], *operands: jax.Array) -> Arrays:
        given = zip(operands, self.operands, strict=True)
        made = function(*(x.transpose(np.argsort(order)) if order else x for x, order in given))
        return [
            y.transpose(order) if order else y for y, order in zip(made, self.results, strict=True)
        ]
