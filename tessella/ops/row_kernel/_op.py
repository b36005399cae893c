"""A user's arithmetic along rows. Each derivative is another such kernel."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from tessella.core._primitive import Pair, is_zero, zero_like
from tessella.numerics import _derivatives
from tessella.numerics import _expression as ex
from tessella.numerics._expression import Extent, Formula, Node, from_formula, operand, to_formula
from tessella.ops.rows._op import Mode, RowOp

_EXTENTS = {"row": Extent.PER_ROW, "column": Extent.PER_COLUMN}


class RowKernel(RowOp, kw_only=True):
    """A role's first word gives its extent: `row`, `column`, or any other for a full array."""

    kind = "row_kernel"
    formula: Annotated[Formula, "formula"]
    label: Annotated[str, "label"]

    @property
    def name(self) -> str:
        return self.label if self.mode == "forward" else f"{self.label}_{self.mode}"

    @staticmethod
    def extent_of(role: str) -> Extent:
        return _EXTENTS.get(role.split()[0], Extent.FULL)

    def math(self) -> dict[str, list[Node]]:
        nodes = from_formula(self.formula)
        return {role: [ex.computed(nodes[role])] for role, _ in self.outputs}

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any]) -> Pair:
        results, named = self.bind(*primals), dict(zip(self.roles, primals, strict=True))
        # A longer mark than any so far, so that a tangent's tangent has a name of its own.
        mark = " " + "'" * (1 + max(role.count("'") for role in (*named, *dict(self.outputs))))
        given = {n: t for n, t in zip(self.roles, tangents, strict=True) if not is_zero(t)}
        inputs = {n: operand(n + mark, self.extent_of(n), t.dtype.name) for n, t in given.items()}
        nodes = {n + mark: node for n, node in _derivatives.tangents(self._nodes(), inputs).items()}
        homes = (*self.homes, *((role + mark, home) for role, home in self.homes))
        operands = named | {role + mark: change for role, change in given.items()}
        dtypes = {role + mark: dtype for role, dtype in self.outputs}
        found = dataclasses.replace(self, homes=homes)._derived("tangent", operands, nodes, dtypes)
        return results, [found.get(n, zero_like(r)) for n, r in zip(dtypes, results, strict=True)]

    def transpose(self, cotangents: Sequence[Any], *operands: Any) -> Sequence[Any]:
        named = dict(zip(self.roles, operands, strict=True))
        wanted = {n: x.aval.dtype.name for n, x in named.items() if ad.is_undefined_primal(x)}
        known = {role: x for role, x in named.items() if role not in wanted}
        inputs = {}
        for (role, dtype), cotangent in zip(self.outputs, cotangents, strict=True):
            if is_zero(cotangent):
                continue
            own = role
            if self.extent_of(role) == Extent.PER_ROW:  # as terms that add up to it
                own, widths = f"full {role}", [(0, 0)] * (cotangent.ndim - 1)
                cotangent = jnp.pad(cotangent, [*widths, (0, named["x"].shape[-1] - 1)])
            known[own], inputs[role] = cotangent, operand(own, self.extent_of(own), dtype)
        nodes = _derivatives.transposes(self._nodes(), inputs, wanted)
        found = self._derived("backward", known, nodes, wanted)
        return [found.get(role) for role in named]

    def _nodes(self) -> dict[str, Node]:
        nodes = from_formula(self.formula, keeps_stops=True)
        return {role: nodes[role] for role, _ in self.outputs}

    def _derived(
        self,
        mode: Mode,
        operands: Mapping[str, Any],
        nodes: Mapping[str, Node],
        dtypes: Mapping[str, str],
    ) -> dict[str, jax.Array]:
        stored = {
            n: ex.full(e) if self.extent_of(n) == Extent.FULL else e for n, e in nodes.items()
        }
        derived = dataclasses.replace(self, formula=to_formula(stored))
        return derived.launch(mode, operands, {n: dtypes[n] for n in nodes}) if nodes else {}
