"""The bits of `strategy="ttnn"`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from tessella.core._stock import FIDELITIES
from tessella.core.exact._chip import narrowed, widened
from tessella.core.exact._products import ALU, compute_of
from tessella.numerics.tensix._rounding import packed
from tessella.numerics.tensix._rows import NormSteps
from tessella.ops.norm.ttnn._buffers import has_long_rows
from tessella.ops.rows._values import aligned

if TYPE_CHECKING:
    from tessella.ops.norm._op import Norm


def ttnn_values(norm: Norm, operands: Sequence[jax.Array]) -> list[jax.Array]:
    stored = norm.at(operands[0].shape)
    compute = compute_of(norm.device, FIDELITIES[norm.math_fidelity], norm.fp32_accumulate)
    steps = NormSteps(compute, norm.eps, norm.subtracts_mean, norm.takes_fast_root)
    given = {role: widened(x) for role, x in aligned(norm, operands).items()}
    if split := stored.split:
        y = steps.sharded(given, split.shard[1], split.first_stage, split.combiners(stored.shape))
    else:
        y = steps.long_rows(given) if has_long_rows(stored) else steps.kept_rows(given)
    formats = dict(stored.outputs)
    made = {"y": packed(ALU, y, formats["y"])[..., : stored.shape[-1]]}
    if "h" in formats:
        made["h"] = _sum(stored, given["x"], given["residual"])
    return [narrowed(made[role], dtype) for role, dtype in norm.outputs]


def _sum(norm: Norm, x: jax.Array, residual: jax.Array) -> jax.Array:
    """Returns h as `ttnn.add` makes it, which takes the vector unit only if all is float32."""
    formats = dict(norm.inputs + norm.outputs)
    if {formats[role] for role in ("x", "residual", "h")} == {"float32"}:
        return jnp.asarray(ALU.add(x, residual))
    compute = compute_of(norm.device, FIDELITIES["HiFi4"], formats["h"] == "float32")
    return jnp.asarray(packed(ALU, compute.add(x, residual), formats["h"]))
