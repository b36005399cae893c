"""The launches of `strategy="ttnn"`."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tessella.core.programs._row_passes import SQUARE, Sweep, rows_program
from tessella.core.programs._streams import elementwise_program
from tessella.ops.elementwise._op import Elementwise
from tessella.ops.norm.ttnn._buffers import interleaved_buffers, sharded_bytes
from tessella.ops.norm.ttnn._sharded import sharded_norm_program
from tessella.sim._program import Program

if TYPE_CHECKING:
    from tessella.ops.norm._op import Norm


def ttnn_programs(norm: Norm) -> list[Program]:
    """ttnn's kernel does not write h, so that takes an add of its own."""
    inputs = dict(zip(norm.roles, norm.operands, strict=True))
    outputs = dict(zip(dict(norm.outputs), norm.results, strict=True))
    op = Elementwise(  # the builders of row programs take a stock op
        name=norm.name,
        operands=norm.operands,
        result=outputs["y"],
        more_results=norm.results[:-1],
        device=norm.device,
        math_fidelity=norm.math_fidelity,
        fp32_accumulate=norm.fp32_accumulate,
    )
    x, full = inputs["x"], 1 + ("residual" in inputs)
    sweeps = _sweeps(norm.subtracts_mean, list(inputs)[full:])
    row_major = norm.gamma_layout == "row_major"
    if x.shard:
        first_stage = norm.split.first_stage
        size = sharded_bytes(norm, x, first_stage)
        programs = [sharded_norm_program(op, sweeps, full, row_major, first_stage, size)]
    else:
        programs = [rows_program(op, sweeps, full, row_major, interleaved_buffers(norm))]
    if "h" not in outputs:
        return programs
    add = dataclasses.replace(op, name="add").relocated(op.operands[:2], [outputs["h"]])
    return [elementwise_program(add), *programs]


def _sweeps(subtracts_mean: bool, parameters: Sequence[str]) -> list[Sweep]:
    centre = [("add", 1)] if subtracts_mean else []
    affine = [("mul" if name == "gamma" else "add", 2) for name in parameters]
    return [
        *([Sweep([("reduce", 1)], ["simple"])] if subtracts_mean else []),
        Sweep([*centre, SQUARE, ("reduce", 1)], ["add", "column_rsqrt"]),
        Sweep([("mul", 1), *affine], again=centre or [("copy", 1)]),
    ]
