"""How fast a model would run, and whether it fits, from its shapes alone."""

import dataclasses
from typing import Any

from tessella._integers import ceil_div
from tessella.chips._description import DeviceLike
from tessella.errors import TileMemoryError, UnsupportedError, _ArgumentError
from tessella.llm._architecture import built_in_or_read
from tessella.llm._configs import check_positive
from tessella.llm._files import Source
from tessella.llm._formats import Formats
from tessella.llm._prefill_plan import CHUNK_UNIT, chunk_length, plan_prefill
from tessella.llm.pricing._cycles import Cycles, decode_cycles, wave_cycles
from tessella.llm.pricing._deployment import Deployment, system_of

BLOCK_SIZE, MOST_SLOTS = 32, 32


@dataclasses.dataclass(frozen=True, kw_only=True)
class Estimate:
    """The times are None if the model does not fit, and `reason` then says why."""

    device: str
    tokens_per_second_per_user: float | None = None
    ttft_ms: float | None = None
    """For one user, whose prompt is the whole context."""
    tokens_per_second_with_planned_readers: float | None = None
    """With the DRAM readers that `planning.dram_sharded_matmul_num_workers` gives."""
    fits: bool
    reason: str = ""
    chips: int
    formats: str
    device_sampling: bool
    memory_bytes: dict[str, int]
    """On one chip, as is the capacity."""
    capacity_bytes: int
    decode_cycles: dict[str, int] = dataclasses.field(default_factory=dict)
    """Of one step, by the part of the model."""
    prefill_cycles: dict[str, int] = dataclasses.field(default_factory=dict)


def estimate(
    source: Source,
    device: DeviceLike = None,
    *,
    batch: int = 32,
    context: int = 128,
    formats: Any = None,
    dram_readers: int = 1,
    device_sampling: bool | None = None,
) -> Estimate:
    """Simulates one user's prefill, and a traced, greedy decode step of `batch` users.

    Args:
        source: a Llama 3 size such as `llama-3.1-8b`, a hub name, a folder or a config.json.
        device: a card, or several, as in `p150x4`.
        formats: as for `load_model`. By default `vendor`, or on an IPU float16.
        dram_readers: cores for each DRAM bank in decode.
        device_sampling: if False, the logits go to the host. By default they do on one or two
            chips, as in the vendor's deployments (tt-metal's pull request 47342).
    """
    shapes, system = built_in_or_read(source), system_of(device)
    check_positive("batch", batch)
    check_positive("context", context)
    if context > shapes.max_positions:
        raise _ArgumentError(
            f"a context of {context} is too long for {shapes.name}; "
            f"give at most {shapes.max_positions}"
        )
    if dram_readers not in range(1, 4 if system.chip.architecture == "Blackhole" else 2):
        raise UnsupportedError(
            f"{system.name} cannot have {dram_readers!r} readers for a bank; Blackhole takes 1 to 3"
        )
    default = "vendor" if system.chip.family == "tensix" else "float16"
    chosen = Formats.parse(default if formats is None else formats)
    deployment = Deployment(shapes, chosen, system, shapes.name, dram_readers)
    held = batch, ceil_div(context, BLOCK_SIZE) * BLOCK_SIZE, chunk_length(context, CHUNK_UNIT)
    on_device = system.chips > 2 if device_sampling is None else device_sampling
    variant = "argmax" if on_device else None
    found = Estimate(
        device=system.name,
        fits=False,
        chips=system.chips,
        formats=str(chosen),
        device_sampling=on_device,
        memory_bytes=deployment.memory(*held),
        capacity_bytes=system.memory,
    )
    try:
        deployment.check_fit(*held)
        prefill = _prefill(deployment, context, variant)
        decode = _decode(deployment, batch, context, variant)
        as_planned = dataclasses.replace(deployment, dram_readers=None)
        planned = _decode(as_planned, batch, context, variant)
    except TileMemoryError as error:
        return dataclasses.replace(found, reason=str(error))
    return dataclasses.replace(
        found,
        fits=True,
        tokens_per_second_per_user=system.chip.clock_hz / decode.total(),
        tokens_per_second_with_planned_readers=system.chip.clock_hz / planned.total(),
        ttft_ms=prefill.total() / system.chip.clock_hz * 1e3,
        decode_cycles=dict(decode.most_common()),
        prefill_cycles=dict(prefill.most_common()),
    )


def _prefill(deployment: Deployment, context: int, variant: str | None) -> Cycles:
    cycles, waves = Cycles(), plan_prefill([context], [0], CHUNK_UNIT, 1)
    for wave in waves:
        cycles += wave_cycles(deployment, wave, wave is waves[-1], variant, is_traced=False)
    return cycles


def _decode(deployment: Deployment, batch: int, context: int, variant: str | None) -> Cycles:
    """Users past a step's slots take their turn in further steps."""
    cycles = Cycles()
    for first in range(0, batch, MOST_SLOTS):
        users = min(batch - first, MOST_SLOTS)
        cycles += decode_cycles(deployment, users, context, variant, is_traced=True)
    return cycles
