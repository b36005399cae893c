"""How much a program does, whenever it does it."""

import math
from collections.abc import Iterator

from tessella._frozen import Frozen
from tessella.chips._description import PAGE, Device, TensixCosts
from tessella.sim import _program as ir
from tessella.sim._engine import machine_of
from tessella.sim._state import Cause

_NO_ARITHMETIC = ("constant", "copy", "transpose", "round", "gather", "sequential", "tilize")
_WITHIN_L1 = ("multicast", "local", "neighbour")


class Workload(Frozen):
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
            operations += times * len(cohort.arguments) * _operations(step, device) * page
            moved += times * len(cohort.arguments) * _bytes_moved(step, program)
    return Workload(busy, operations, moved)


def least_cycles(program: ir.Program, device: Device) -> int:
    """No run is shorter than its busiest thread, or than its transfers at the peak rate."""
    machine, busiest, moved = machine_of(program, device), 0, 0
    for cohort in program.cohorts:
        for body in cohort.threads.values():
            steps = list(ir.executions(body))
            busiest = max(busiest, sum(times * machine.price(step)[0] for step, times in steps))
            moved += len(cohort.arguments) * sum(n * _bytes_moved(s, program) for s, n in steps)
    return device._costs.launch + max(busiest, int(moved / peaks(device)[1]))


def _operations(step: ir.Instruction, device: Device) -> int:
    """For each element of a page."""
    if isinstance(step, ir.Compute):
        arithmetic = (n for n in step.steps if n.operation not in _NO_ARITHMETIC and not n.is_sum)
        return len([*arithmetic, *step.accumulates]) * step.bands * step.columns
    if not isinstance(step, ir.Operate) or step.operation in _NO_ARITHMETIC:
        return 0
    products, depth = (PAGE, 1) if device.family == "tensix" else (16 * 16, step.depth)
    return step.pages * depth * (2 * products if step.operation == "matmul" else 1)


def _bytes_moved(step: ir.Instruction, program: ir.Program) -> int:
    if isinstance(step, ir.Transfer) and (window := step.window) and not window.tensor.holders:
        return window.pages * program.bytes_of_each(step)
    if isinstance(step, ir.Burst) and not step.holders and step.kind not in _WITHIN_L1:
        return step.count * step.size
    return 0


def peaks(device: Device) -> tuple[float, float]:
    """The most operations, on the matrix units, and the most bytes moved, in one cycle."""
    costs = device._costs
    if isinstance(costs, TensixCosts):
        each = 2 * PAGE**3 / costs.matmul_phase
        return device.num_tiles * each, device._dram_banks * max(
            costs.dram_direct_rate, costs.dram_read_rate
        )
    return device.num_tiles * 2 * costs.amp_rate, device.num_tiles * 2 * costs.exchange_rate


def _executions(cohort: ir.Cohort) -> Iterator[tuple[ir.Instruction, int]]:
    return (each for body in cohort.threads.values() for each in ir.executions(body))
