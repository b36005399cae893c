"""The rows of data/micro.csv that Tessella's instructions can express, as small tile programs."""

import csv
import pathlib
import re

import tessella as ts
from tessella.core._tensor import Tensor
from tessella.core.programs._streams import elementwise_program
from tessella.ops.elementwise._op import Elementwise
from tessella.sim import _program as ir

MICRO = pathlib.Path(__file__).parent / "data" / "micro.csv"
HALF = "bfloat16"


def cases():
    """Yields (device, program, measured cycles, whether they include the launch)."""
    with open(MICRO, newline="") as file:
        rows = list(csv.DictReader(file))
    for row in rows:
        family, _, card = row["chip"].partition("_")
        if family not in ("wormhole", "blackhole"):
            continue
        device = ts.device(card or family)
        if built := _program(row, device):
            cycles = float(row["value"]) * (device.clock_hz / 1e9 if row["unit"] == "ns" else 1)
            yield device, built[0], cycles, built[1]


def _on_one_core(*code):
    return ir.Program((32, 32), [ir.Cohort({0: {}}, [], {"thread": code})])


def _program(row, device):
    op, config = row["op"], row["config"]
    settings = dict(re.findall(r"(\w+)=([^;]+)", config))
    sizes = [int(size) for size in re.findall(r"\d+", row["shape"])]
    if op == "stream_relu":
        array = Tensor(tuple(sizes), row["dtype"])
        request = Elementwise(
            name="relu", operands=(array,), result=array, device=device, max_cores=int(row["cores"])
        )
        return elementwise_program(
            request, int(settings["tiles_per_barrier"]), int(settings["cb_depth_blocks"])
        ), True
    if (
        op == "dram_read_latency"
        and settings["memory"] == "dram_interleaved"
        and 512 <= sizes[1] <= 4096
    ):
        return _on_one_core(ir.Burst("x", *sizes, "read"), ir.Barrier()), False
    if (name := op.removeprefix("llk_sfpu_").replace("recip", "reciprocal")) != op and hasattr(
        device._costs, f"sfpu_{name}"
    ):
        is_whole = settings.get("scope", "whole_tile") == "whole_tile"
        return (_on_one_core(ir.Operate(name, 1, (), None)), False) if is_whole else None
    if op in ("llk_pass_sqrt", "llk_pass_exp"):
        return _on_one_core(
            ir.Operate(op.removeprefix("llk_pass_"), sizes[0], (HALF,), HALF)
        ), False
    if op in ("llk_pass_fpu_add", "llk_pass_fpu_mul"):
        return _on_one_core(ir.Operate(op[-3:], sizes[0], (HALF, HALF), HALF, 4)), False
    if op == "llk_fpu_add_then_mul":
        passes = [ir.Operate(name, sizes[0], (HALF, HALF), HALF, 4) for name in ("add", "mul")]
        return _on_one_core(ir.Configure(), passes[0], ir.Configure(), passes[1]), False
    if op == "llk_row_mean" and settings["method"] == "fpu_reduce":
        return _on_one_core(
            ir.Configure(), ir.Operate("reduce", sizes[1] // 32, (row["dtype"],), None, 4)
        ), False
    return None
