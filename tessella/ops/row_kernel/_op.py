"""A user's arithmetic along rows. Each derivative is another such kernel."""

import dataclasses
import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Self

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from tessella.core._primitive import Pair, is_zero, zero_like
from tessella.numerics import _derivatives
from tessella.numerics import _expression as ex
from tessella.numerics._expression import Extent, Formula, Node, from_formula, operand, to_formula
from tessella.numerics._windows import located, window, windows_read
from tessella.ops.row_kernel._integers import is_inexact, is_integer
from tessella.ops.rows._host import ANY_HOST, HostCompiler
from tessella.ops.rows._op import Mode, RowOp
from tessella.ops.rows._values import aligned

_EXTENTS = {"row": Extent.PER_ROW, "column": Extent.PER_COLUMN}


class RowKernel(RowOp, kw_only=True):
    """A role's first word gives its extent: `row`, `column`, or any other for a full array.

    The formula names windows of the roles. Those of a result lie side by side.
    """

    kind = "row_kernel"
    formula: Annotated[Formula, "formula"]
    label: Annotated[str, "label"]
    width: Annotated[int | None, "width"] = None
    """Of the slices that it works on, if it takes any. `shape` then ends with it."""
    widths: Annotated[tuple[tuple[str, int], ...], "widths"] = ()
    """Of the arrays that are wider than that."""

    @property
    def name(self) -> str:
        return self.label if self.mode == "forward" else f"{self.label}_{self.mode}"

    @staticmethod
    def extent_of(role: str) -> Extent:
        return _EXTENTS.get(role.split()[0], Extent.FULL)

    def own_width(self, role: str) -> int | None:
        return dict(self.widths).get(role)

    def first_column(self, part: int) -> int:
        return part * self.shape[-1]

    def shape_of(self, role: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        return super().shape_of(role, self._worked_on(shape))

    def spec_of(self, role: str, x_spec: Sequence[Any]) -> Any:
        """A row that is sliced is whole on each chip."""
        return super().spec_of(role, (*tuple(x_spec)[:-1], None) if self.width else x_spec)

    def at(self, shape: Sequence[int]) -> Self:
        return super().at(self._worked_on(shape))

    def _worked_on(self, shape: Sequence[int]) -> tuple[int, ...]:
        return *shape[:-1], self.width or shape[-1]

    def _parts(self, role: str) -> list[str]:
        """A result's windows."""
        return [window(role, i) for i in range(0, self.own_width(role) or 1, self.width or 1)]

    def math(self) -> dict[str, list[Node]]:
        nodes = from_formula(self.formula)
        if self.device.architecture == "Wormhole":
            nodes = ex.with_unsigned_poles(nodes)
        return {r: [ex.computed(nodes[name]) for name in self._parts(r)] for r, _ in self.outputs}

    def joined(self, role: str, parts: Sequence[jax.Array]) -> jax.Array:
        return jnp.concatenate(parts, -1) if len(parts) > 1 else parts[0]

    def values(self, *operands: jax.Array, host: HostCompiler = ANY_HOST) -> Sequence[jax.Array]:
        """A traced integer cannot be refused, so one that is too large gives its row NaNs."""
        results = super().values(*operands, host=host)
        if not any(map(is_integer, operands)):
            return results
        integers = filter(is_integer, aligned(self, operands).values())
        spoilt = functools.reduce(
            operator.or_, (is_inexact(each).any(-1, keepdims=True) for each in integers)
        )
        in_group = spoilt.any(range(self.group_axes, spoilt.ndim - 1))
        return [
            jnp.where(in_group if self.is_parameter(role) else spoilt, jnp.nan, result)
            for (role, _), result in zip(self.outputs, results, strict=True)
        ]

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any]) -> Pair:
        results, named = self.bind(*primals), dict(zip(self.roles, primals, strict=True))
        # A longer mark than any so far, so that a tangent's tangent has a name of its own.
        mark = " " + "'" * (1 + max(role.count("'") for role in (*named, *dict(self.outputs))))
        changes = zip(self.roles, tangents, strict=True)
        given = {n: t for n, t in changes if not (is_zero(t) or is_integer(named[n]))}

        def marked(name: str) -> str:
            role, start = located(name)
            return window(role + mark, start)

        own = self._nodes()
        inputs = {
            name: operand(marked(name), node.extent, change.dtype.name)
            for name, node in windows_read(own.values()).items()
            if (change := given.get(located(name)[0])) is not None
        }
        nodes = {marked(name): node for name, node in _derivatives.tangents(own, inputs).items()}
        homes = (*self.homes, *((role + mark, home) for role, home in self.homes))
        widths = (*self.widths, *((role + mark, width) for role, width in self.widths))
        operands = named | {role + mark: change for role, change in given.items()}
        dtypes = {role + mark: dtype for role, dtype in self.outputs}
        tangent = dataclasses.replace(self, homes=homes, widths=widths)
        found = tangent._derived("tangent", operands, nodes, dtypes)
        return results, [found.get(n, zero_like(r)) for n, r in zip(dtypes, results, strict=True)]

    def transpose(self, cotangents: Sequence[Any], *operands: Any) -> Sequence[Any]:
        named = dict(zip(self.roles, operands, strict=True))
        wanted = {n: x.aval.dtype.name for n, x in named.items() if ad.is_undefined_primal(x)}
        known = {role: x for role, x in named.items() if role not in wanted}
        inputs, width = {}, self._worked_on(named["x"].shape)[-1]
        for (role, dtype), cotangent in zip(self.outputs, cotangents, strict=True):
            if is_zero(cotangent):
                continue
            own = role
            if self.extent_of(role) == Extent.PER_ROW:  # as terms that add up to it
                own, cotangent = f"full {role}", _padded(cotangent, 0, width)
                if (sharding := jax.typeof(named["x"]).sharding).spec[-1]:
                    cotangent = jax.sharding.reshard(cotangent, sharding)
            known[own] = cotangent
            for name in self._parts(role):
                inputs[name] = operand(window(own, located(name)[1]), self.extent_of(own), dtype)
        results = self._nodes()
        linear = {name for name in windows_read(results.values()) if located(name)[0] in wanted}
        nodes = _derivatives.transposes(results, inputs, linear)
        found = self._gradients(known, nodes, wanted)
        return [found.get(role) for role in named]

    def _gradients(
        self, operands: Mapping[str, Any], nodes: Mapping[str, Node], dtypes: Mapping[str, str]
    ) -> dict[str, jax.Array]:
        """Windows that cannot be written side by side are results of their own, and are added."""
        places = {name: located(name) for name in nodes}
        untidy = {role for role, start in places.values() if not self._can_write(role, start)}
        apart = {n: f"{role} from {start}" for n, (role, start) in places.items() if role in untidy}
        dtypes = {**dtypes, **{own: dtypes[places[name][0]] for name, own in apart.items()}}
        renamed = {apart.get(name, name): node for name, node in nodes.items()}
        found = self._derived("backward", operands, renamed, dtypes)
        for name, own in apart.items():
            role, start = places[name]
            part = _padded(found[own], start, dict(self.widths)[role])
            found[role] = found[role] + part if role in found else part
        return found

    def _can_write(self, role: str, start: int) -> bool:
        whole, width = self.own_width(role), self.width or 1
        return not whole or not (
            start % width or whole % width or width % self.device._page_shape[1]
        )

    def _nodes(self) -> dict[str, Node]:
        nodes = from_formula(self.formula, keeps_stops=True)
        return {name: nodes[name] for role, _ in self.outputs for name in self._parts(role)}

    def _derived(
        self,
        mode: Mode,
        operands: Mapping[str, Any],
        nodes: Mapping[str, Node],
        dtypes: Mapping[str, str],
    ) -> dict[str, jax.Array]:
        outputs = {role: dtypes[role] for role, _ in map(located, nodes)}
        parts = {n: nodes.get(n, ex.constant(0)) for role in outputs for n in self._parts(role)}
        stored = {
            n: ex.full(e) if self.extent_of(n) == Extent.FULL else e for n, e in parts.items()
        }
        derived = dataclasses.replace(self, formula=to_formula(stored))
        return derived.launch(mode, operands, outputs) if nodes else {}


def _padded(part: jax.Array, start: int, width: int) -> jax.Array:
    return jnp.pad(part, [*[(0, 0)] * (part.ndim - 1), (start, width - start - part.shape[-1])])
