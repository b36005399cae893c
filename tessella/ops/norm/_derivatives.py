"""The norms' rules for JAX's derivatives."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from tessella.core._primitive import Linear, Pair, is_zero, zero_like
from tessella.core._tags import Unpriced
from tessella.numerics._smooth import evaluate_smoothly
from tessella.ops.collective._mesh_reshard import conformed
from tessella.ops.norm._kcat import join_kcat
from tessella.ops.rows._op import Mode
from tessella.ops.rows._values import evaluated

if TYPE_CHECKING:
    from tessella.ops.norm._op import Norm

_PRIMALS = ("x", "residual", "gate", "gamma")
"""What a derivative needs of the forward kernel's operands."""
_PARTS_OF_DH = ("dx", "dresidual", "dgate")
_PARTS_OF_DY = ("dy", "dy again")
"""A kcat operand holds y_hi twice. y_lo, like any rounding error, has no derivative."""


class _Uncounted(Linear):
    """An identity that makes any count which covers it raise `ClockError`."""

    primitive_name = "unpriced"

    def tag(self, ctx: object) -> Unpriced:
        return Unpriced(
            "a second derivative of a kernel has no tile program; count the first derivative alone"
        )


_UNCOUNTED = _Uncounted()


def first(op: Norm, primals: Sequence[Any], tangents: Sequence[Any]) -> Pair:
    results = op.bind(*primals)
    named = dict(zip(op.roles, primals, strict=True))
    changes = {f"d{n}": t for n, t in zip(op.roles, tangents, strict=True) if not is_zero(t)}
    h_changes = not changes.keys().isdisjoint(_PARTS_OF_DH)
    wanted = {f"d{name}": dtype for name, dtype in op.outputs if name == "y" or h_changes}
    wanted |= dict.fromkeys(_PARTS_OF_DY, wanted["dy"]) if op.kcat_pages else {}
    needed = {name: named[name] for name in _PRIMALS if name in named}
    # ttnn has no derivatives, so it gets a fused one.
    fused = dataclasses.replace(op, strategy="auto") if op.strategy == "ttnn" else op
    found = fused.launch("tangent", needed | changes, wanted) if changes else {}
    if found and op.kcat_pages:
        parts = [*(found[name] for name in _PARTS_OF_DY), jnp.zeros_like(primals[0])]
        parts = conformed(parts, [jax.typeof(results[-1]).sharding] * len(parts), op.device)
        found["dy"] = join_kcat(parts, op.kcat_pages, ones=0)
    names = (f"d{name}" for name, _ in op.outputs)
    return results, [found.get(n, zero_like(r)) for n, r in zip(names, results, strict=True)]


def higher(op: Norm, primals: Sequence[Any], tangents: Sequence[Any]) -> Pair:
    """Higher derivatives are ordinary JAX: right in value, but not the chip's bits or cycles."""
    tangents = [ad.instantiate_zeros(tangent) for tangent in tangents]
    smoothly = functools.partial(evaluate_smoothly, chip_axes=op.chip_axes)
    _, changes = jax.jvp(lambda *xs: evaluated(op, xs, smoothly), list(primals), tangents)
    return op.bind(*primals), [_UNCOUNTED(change) for change in changes]


def transposed(op: Norm, cotangents: Sequence[Any], operands: Sequence[Any]) -> list[Any]:
    """The tangent and backward kernels are each other's transpose."""
    named = dict(zip(op.roles, operands, strict=True))
    given = {n: c for (n, _), c in zip(op.outputs, cotangents, strict=True) if not is_zero(c)}
    wanted = {n: x.aval.dtype.name for n, x in named.items() if ad.is_undefined_primal(x)}
    if given.keys().isdisjoint(_PARTS_OF_DH):
        wanted.pop("dh", None)
    if op.mode == "tangent" and given.keys().isdisjoint(_PARTS_OF_DY):
        wanted = {name: dtype for name, dtype in wanted.items() if name not in ("dgamma", "dbeta")}
    # Without a gate, x and a residual that is stored like it have one gradient, written once.
    x, residual = (
        (wanted.get(n), op.stored_as(n, ""), op.is_transposed(n), op.home(n))
        for n in _PARTS_OF_DH[:2]
    )
    shared = "gate" not in named and "dx" in wanted and x == residual
    if shared:
        del wanted["dresidual"]
    found = {}
    if given and wanted:
        needed = {name: named[name] for name in _PRIMALS if name in named}
        mode: Mode = "backward" if op.mode == "tangent" else "tangent"
        found = op.launch(mode, needed | given, wanted)
    return [found.get("dx" if shared and name == "dresidual" else name) for name in named]
