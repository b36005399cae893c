"""How much a program does, whenever it does it."""

import dataclasses
import math
from collections.abc import Iterator

from tessella.chips._description import Device, TensixCosts
from tessella.sim import _program as ir
from tessella.sim._engine import machine_of
from tessella.sim._state import Cause

_FLOAT32_BYTES = 4


@dataclasses.dataclass(frozen=True)
class Workload:
    busy: dict[int, int]
    """For how long each tile's compute units work."""
    operations: int
    """Arithmetic on one element each, padding included."""
    bytes_moved: int
    """To and from DRAM on Tensix, and to and from plain arrays on an IPU."""


def workload(program: ir.Program, device: Device) -> Workload:
    machine, page = machine_of(program, device), math.prod(program.page_shape)
    busy: dict[int, int] = {}
    operations = moved = 0
    for cohort in program.cohorts:
        prices = ((*machine.price(step), times) for step, times in _executions(cohort))
        cycles = sum(each * times for each, cause, times in prices if cause == Cause.COMPUTE)
        busy |= dict.fromkeys(cohort.arguments, cycles)
        for step, times in _executions(cohort):
            times *= len(cohort.arguments)
            if isinstance(step, ir.Compute):
                arithmetic = (
                    n for n in step.steps() if n.operation in ("add", "sub", "mul", "rsqrt")
                )
                each = len([*arithmetic, *step.accumulates])
                operations += times * each * step.bands * step.columns * page
            elif (
                isinstance(step, ir.Transfer)
                and (window := step.window)
                and not window.tensor.holders
            ):
                moved += times * window.pages * program.page_bytes(window.tensor.dtype)
    return Workload(busy, operations, moved)


def peaks(device: Device) -> tuple[float, float]:
    """The most operations, and the most bytes moved, in one cycle of the whole chip."""
    costs = device._costs
    if isinstance(costs, TensixCosts):
        each = math.prod(device._page_shape) / costs.sfpu_binary
        return device.num_tiles * each, device._dram_banks * costs.dram_bank_rate
    multiply_accumulate = 2 * costs.accumulator_bytes / _FLOAT32_BYTES
    return device.num_tiles * multiply_accumulate, device.num_tiles * 2 * costs.exchange_rate


def _executions(cohort: ir.Cohort) -> Iterator[tuple[ir.Instruction, int]]:
    return (each for body in cohort.threads.values() for each in ir.executions(body))
