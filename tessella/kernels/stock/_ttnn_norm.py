"""The launches of `strategy="ttnn"`."""

import dataclasses

from tessella.kernels._request import NormRequest
from tessella.kernels.stock._request import Array, StockRequest
from tessella.kernels.stock._row_passes import norm_sweeps, rows_program
from tessella.kernels.stock._sharded_norm import sharded_norm_program
from tessella.kernels.stock._streams import elementwise_program
from tessella.sim._program import Program


def ttnn_programs(norm: NormRequest) -> list[Program]:
    """ttnn's kernel does not write h, so that takes an add of its own."""
    inputs, outputs = (
        {
            name: Array(norm.shape_of(name, norm.shape), dtype, norm.home(name))
            for name, dtype in typed
        }
        for typed in (norm.operands, norm.results)
    )
    request = StockRequest(
        name=norm.name,
        operands=tuple(inputs.values()),
        result=outputs["y"],
        device=norm.device,
        math_fidelity=norm.math_fidelity,
        fp32_accumulate=norm.fp32_accumulate,
    )
    x, full = inputs["x"], 1 + ("residual" in inputs)
    sweeps, row_major = (
        norm_sweeps(norm.subtracts_mean, list(inputs)[full:]),
        norm.gamma_layout == "row_major",
    )
    shards = x.home.shards(x.bands, x.columns) if x.home else {}
    if shards:
        programs = [sharded_norm_program(request, shards, sweeps, full, row_major)]
    else:
        programs = [rows_program(request, sweeps, full, row_major)]
    if "h" not in outputs:
        return programs
    add = dataclasses.replace(
        request, name="add", operands=request.operands[:2], result=outputs["h"]
    )
    return [elementwise_program(add), *programs]
