"""A step's cycles: its kernels one after another, and what the host adds."""

import collections
import functools

from tessella._integers import ceil_div
from tessella.chips._description import PAGE
from tessella.chips._formats import size_in_bytes
from tessella.core._plans import timing
from tessella.llm._prefill_plan import Wave
from tessella.llm.pricing._deployment import Deployment
from tessella.llm.pricing._launches import Step

Cycles = collections.Counter[str]
"""By the part of the model."""

_DISPATCH_SECONDS = 20e-6  # assumed: tt-metal's issue 11386 has gaps of 2 to 22 us between ops
_READ_BACK_RATE = 1.9e9  # bytes a second, from Wormhole's DRAM (tt-metal's pull request 7759)


def decode_cycles(
    deployment: Deployment, users: int, context: int, variant: str | None, is_traced: bool
) -> Cycles:
    """`variant` is the device's sampling, or None if the logits go to the host."""
    step = Step(deployment, users, 1, ceil_div(context, PAGE) * PAGE)
    return _cycles(step, True, variant, is_traced).copy()


def wave_cycles(
    deployment: Deployment, wave: Wave, is_last: bool, variant: str | None, is_traced: bool
) -> Cycles:
    step = Step(deployment, wave.size, wave.length, wave.start + wave.length)
    return _cycles(step, is_last, variant, is_traced).copy()


@functools.lru_cache(maxsize=1024)
def _cycles(step: Step, has_head: bool, variant: str | None, is_traced: bool) -> Cycles:
    """The host dispatches ahead of the chip, which waits only if it runs out of work."""
    deployment, cycles, now = step.deployment, Cycles(), 0
    chip = deployment.system.chip
    dispatch = round(_DISPATCH_SECONDS * chip.clock_hz)
    is_one_program = is_traced or chip.family == "ipu"
    launches = [*step.layers(), *((*step.head(), *step.sampling(variant)) if has_head else ())]
    for index, (part, request) in enumerate(launches):
        waiting = max(dispatch * (1 if is_one_program else index + 1) - now, 0)
        own = timing(request).cycles + chip._costs.launch_gap
        cycles.update({"host": waiting, part: own})
        now += waiting + own
    if has_head:
        logits = size_in_bytes(deployment.padded_vocabulary, deployment.formats.activation)
        size = step.users * (4 if variant else logits // deployment.system.chips)
        cycles["host"] += dispatch + round(size / _READ_BACK_RATE * chip.clock_hz)
    return cycles
