"""Where a row op's arithmetic will run, and so which compiler gets it."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
from jax.interpreters import mlir

from tessella._frozen import Frozen
from tessella.core import _meshes
from tessella.core._backend import calls_native, is_on_cpu
from tessella.numerics._expression import Node
from tessella.numerics._xla import evaluate_exactly
from tessella.numerics.native._call import evaluate_natively


class HostCompiler(Frozen):
    on_cpu: bool = False
    is_partitioned: bool = False
    is_native: bool = False

    @classmethod
    def of(cls, ctx: mlir.LoweringRuleContext) -> Self:
        return cls(is_on_cpu(ctx), _meshes.is_left_to_compiler(ctx), calls_native(ctx))

    def evaluate(
        self, results: Sequence[tuple[Node, str]], operands: Mapping[str, jax.Array], **rows: Any
    ) -> list[jax.Array]:
        return (
            self.is_native and evaluate_natively(results, operands, **rows)
        ) or evaluate_exactly(
            results, operands, on_cpu=self.on_cpu, is_partitioned=self.is_partitioned, **rows
        )


ANY_HOST = HostCompiler()
