"""Where a row op's arithmetic will run, and so which compiler gets it."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
from jax.interpreters import mlir

from tessella._frozen import Frozen
from tessella._jax_versions import is_for_export
from tessella.core import _meshes
from tessella.numerics._expression import Node
from tessella.numerics._xla import evaluate_exactly
from tessella.numerics.native._call import evaluate_natively
from tessella.ops.rows._backend import wants_native


class Host(Frozen):
    on_cpu: bool = False
    is_partitioned: bool = False
    is_native: bool = False

    @classmethod
    def of(cls, ctx: mlir.LoweringRuleContext) -> Self:
        avals: Sequence[Any] = ctx.avals_in
        on_cpu = tuple(ctx.platforms or ctx.module_context.platforms) == ("cpu",)
        # An exported program outlives this process, and XLA cannot cut a native call over devices.
        may_call = on_cpu and not is_for_export(ctx) and _meshes.sees_whole_arrays(ctx)
        may_call &= not any(_meshes.is_symbolic(aval.shape) for aval in avals)
        return cls(on_cpu, _meshes.is_left_to_compiler(ctx), may_call and wants_native())

    def evaluate(
        self, results: Sequence[tuple[Node, str]], operands: Mapping[str, jax.Array], **rows: Any
    ) -> list[jax.Array]:
        return (
            self.is_native and evaluate_natively(results, operands, **rows)
        ) or evaluate_exactly(
            results, operands, on_cpu=self.on_cpu, is_partitioned=self.is_partitioned, **rows
        )


ANY_HOST = Host()
