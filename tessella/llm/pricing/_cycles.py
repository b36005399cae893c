"""A step's cycles by the part of the model, with what the host adds."""

import collections
import functools

from tessella._frozen import Frozen
from tessella._integers import ceil_div
from tessella.chips._description import PAGE
from tessella.chips._formats import size_in_bytes
from tessella.core._timing import timing
from tessella.llm._prefill_plan import Wave
from tessella.llm.port._attention import with_context
from tessella.llm.port._deployment import Deployment
from tessella.llm.pricing._reports import StepShapes, report_of
from tessella.ops.attention._op import Attention
from tessella.profiling._op_report import OpReport
from tessella.profiling._report import Report

Cycles = collections.Counter[str]
"""By the part of the model."""

HOST = "host"
_DISPATCH_SECONDS = 20e-6  # assumed: tt-metal's issue 11386 has gaps of 2 to 22 us between ops
_READ_BACK_RATE = 1.9e9  # bytes a second, from Wormhole's DRAM (tt-metal's pull request 7759)
HOST_ASSUMPTIONS = (
    f"the host takes {_DISPATCH_SECONDS * 1e6:g} us to start a traced step, or an op of a prefill",
    f"it reads {_READ_BACK_RATE / 1e9:g} GB/s from each chip, and its own sampling is free",
)


class StepRun(Frozen):
    """One run of a step. Its context changes only attention, so one trace serves for all."""

    step: StepShapes
    context: int
    is_traced: bool

    @classmethod
    def of_decode(
        cls, deployment: Deployment, users: int, context: int, variant: str | None, is_traced: bool
    ) -> "StepRun":
        step = StepShapes(deployment, users, 1, PAGE, variant)
        return cls(step, ceil_div(context, PAGE) * PAGE, is_traced)

    @classmethod
    def of_wave(
        cls, deployment: Deployment, wave: Wave, is_last: bool, variant: str | None, is_traced: bool
    ) -> "StepRun":
        step = StepShapes(deployment, wave.size, wave.length, wave.length, variant, is_last)
        return cls(step, wave.start + wave.length, is_traced)

    def cycles(self) -> Cycles:
        return _remembered(self).copy()


@functools.lru_cache(maxsize=1024)
def _remembered(call: StepRun) -> Cycles:
    return cycles_of(call, _traced(call.step))


_traced = functools.lru_cache(maxsize=32)(report_of)


def cycles_of(call: StepRun, report: Report) -> Cycles:
    """Returns the call's cycles by part, from a report of its step at any context.

    A launch counts for as long as it holds the clock up. The host dispatches ahead of the chip,
    which waits only if it runs out of work.
    """
    step, chip, cycles, before, now = call.step, report.device, Cycles(), 0, 0
    dispatch = round(_DISPATCH_SECONDS * chip.clock_hz)
    is_one_program = call.is_traced or chip.family == "ipu"
    for index, (op, start) in enumerate(zip(report.ops, report.starts or (), strict=True)):
        if op._request and op._request.runs_beside:
            continue
        end = max(start + op.cycles, before)
        duration, before = end - before + _added_by_context(op, call.context), end
        waiting = max(dispatch * (1 if is_one_program else index + 1) - now, 0)
        cycles.update({HOST: waiting, op.scope.rpartition("/")[2]: duration})
        now += waiting + duration
    if step.has_head:
        deployment = step.deployment
        logits = size_in_bytes(deployment.padded_vocabulary, deployment.formats.activation)
        size = step.users * (4 if step.variant else logits // deployment.system.chips)
        cycles[HOST] += dispatch + round(size / _READ_BACK_RATE * chip.clock_hz)
    return cycles


def _added_by_context(op: OpReport, context: int) -> int:
    """Returns how much longer the launch takes at that context than at the one it was traced for.

    The clock cannot replace one launch of a schedule, and a new trace would be far slower.
    """
    if not isinstance(op._request, Attention):
        return 0
    return timing(with_context(op._request, context)).cycles - op.cycles
