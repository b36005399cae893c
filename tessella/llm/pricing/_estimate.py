"""How fast a model would run, and whether it fits, from its shapes alone."""

import dataclasses
from typing import Any

from tessella._integers import ceil_div
from tessella.chips._description import DeviceLike
from tessella.chips._systems import system_of
from tessella.errors import TileMemoryError, _ArgumentError
from tessella.frontends.hub._checkpoint import Checkpoint, Source
from tessella.llm._configs import check_positive
from tessella.llm._formats import Formats
from tessella.llm._prefill_plan import CHUNK_UNIT, chunk_length, plan_prefill
from tessella.llm.architectures._built_in import built_in_or_read
from tessella.llm.architectures._description import Architecture
from tessella.llm.port._deployment import Deployment
from tessella.llm.port._matmuls import prefetches
from tessella.llm.pricing._cycles import HOST, HOST_ASSUMPTIONS, Cycles, StepRun, cycles_of
from tessella.llm.pricing._reports import report_of
from tessella.ops.matmul._configs import checked_readers
from tessella.profiling._report import Report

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
    device_ms: float | None = None
    """The chips' part of a decode step."""
    host_ms: float | None = None
    """The host's, which rests on `assumptions`."""
    assumptions: tuple[str, ...] = ()

    # The reports are no fields, so that `dataclasses.asdict` gives plain data.
    @property
    def report(self) -> Report | None:
        """One chip's launches in a decode step, of at most 32 users."""
        return vars(self).get("_report")

    @property
    def prefill_report(self) -> Report | None:
        """The same for the prompt, or for its last chunk."""
        return vars(self).get("_prefill_report")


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
        device: a card, several as in `p150x4`, or a system such as `t3k`.
        formats: as for `load_model`. By default `vendor`, or on an IPU float16.
        dram_readers: cores for each DRAM bank in decode.
        device_sampling: if False, the logits go to the host. By default they do on one or two
            chips, as in the vendor's deployments (tt-metal's pull request 47342).
    """
    shapes = built_in_or_read(Checkpoint(source))
    return estimate_shapes(shapes, device, batch, context, formats, dram_readers, device_sampling)


def estimate_shapes(
    shapes: Architecture,
    device: DeviceLike,
    batch: int,
    context: int,
    formats: Any,
    dram_readers: int = 1,
    device_sampling: bool | None = None,
) -> Estimate:
    system = system_of(device)
    check_positive("batch", batch)
    check_positive("context", context)
    if context > shapes.max_positions:
        raise _ArgumentError(
            f"a context of {context} is too long for {shapes.name}; "
            f"give at most {shapes.max_positions}"
        )
    default = "vendor" if system.chip.family == "tensix" else "float16"
    chosen = Formats.parse(default if formats is None else formats, shapes)
    readers = checked_readers(dram_readers, system.chip)
    deployment = Deployment(shapes, chosen, system, shapes.name, readers)
    held = batch, ceil_div(context, BLOCK_SIZE) * BLOCK_SIZE, chunk_length(context, CHUNK_UNIT)
    on_device = system.chips > 2 if device_sampling is None else device_sampling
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
        needs = found.memory_bytes
        if needs["weights"] + needs["kv_cache"] > system.memory:  # else a traced step decides
            deployment.check_fit(needs)
        return _timed(found, deployment, batch, context)
    except TileMemoryError as error:
        return dataclasses.replace(found, reason=str(error))


def _timed(found: Estimate, deployment: Deployment, batch: int, context: int) -> Estimate:
    variant, hertz = "argmax" if found.device_sampling else None, deployment.system.chip.clock_hz
    prefill, prefill_report = _prefill(deployment, context, variant)
    planned, _ = decode, report = _decode(deployment, batch, context, variant)
    if (as_planned := deployment.with_planned_readers()) != deployment:
        planned, _ = _decode(as_planned, batch, context, variant)
    peaks = filter(None, (report.memory, prefill_report.memory))
    traced = max(each.dram_activations or each.l1_activations for each in peaks)
    needs = found.memory_bytes | {"activations": min(traced, found.memory_bytes["activations"])}
    deployment.check_fit(needs)
    timed = dataclasses.replace(
        found,
        fits=True,
        memory_bytes=needs,
        tokens_per_second_per_user=hertz / decode.total(),
        tokens_per_second_with_planned_readers=hertz / planned.total(),
        ttft_ms=prefill.total() / hertz * 1e3,
        decode_cycles=dict(decode.most_common()),
        prefill_cycles=dict(prefill.most_common()),
        device_ms=(decode.total() - decode[HOST]) / hertz * 1e3,
        host_ms=decode[HOST] / hertz * 1e3,
        assumptions=_assumptions(deployment),
    )
    vars(timed).update(_report=report, _prefill_report=prefill_report)
    return timed


def _prefill(deployment: Deployment, context: int, variant: str | None) -> tuple[Cycles, Report]:
    *earlier, last = plan_prefill([context], [0], CHUNK_UNIT, 1)
    cycles, report = _reported(StepRun.of_wave(deployment, last, True, variant, is_traced=False))
    for wave in earlier:
        cycles += StepRun.of_wave(deployment, wave, False, None, is_traced=False).cycles()
    return cycles, report


def _decode(
    deployment: Deployment, batch: int, context: int, variant: str | None
) -> tuple[Cycles, Report]:
    """Users past a step's slots take their turn in further steps."""
    steps, rest = divmod(batch, users := min(batch, MOST_SLOTS))
    each, report = _reported(StepRun.of_decode(deployment, users, context, variant, is_traced=True))
    cycles = Cycles({part: steps * own for part, own in each.items()})
    if rest:
        cycles += StepRun.of_decode(deployment, rest, context, variant, is_traced=True).cycles()
    return cycles, report


def _reported(call: StepRun) -> tuple[Cycles, Report]:
    report = report_of(dataclasses.replace(call.step, context=call.context))
    if not report.fits:
        deployment = call.step.deployment
        raise TileMemoryError(
            f"{deployment.name} does not fit on {deployment.system.name}: {report.memory}; use "
            "more chips, narrower formats or a smaller cache"
        )
    return cycles_of(call, report), report


def _assumptions(deployment: Deployment) -> tuple[str, ...]:
    system, (rows, columns) = deployment.system, deployment.mesh
    kinds = ("ring" if system.chip._is_ring(n) else "line" for n in deployment.mesh if n > 1)
    joined = " and ".join(f"a {kind}" for kind in kinds)
    heads = deployment.shapes.kv_heads
    own = {
        f"{system.name} has {rows}x{columns} chips, joined as {joined}": system.chips > 1,
        f"{heads} key-value heads do not divide over {system.chips} chips, so the width is split "
        "too, which takes more collectives and may be slower than fewer chips": columns > 1,
        "a layer with a window keeps its whole cache": any(
            x.window for x in deployment.shapes.layers
        ),
        f"{system.name} prefetches weights, and overlaps a collective": prefetches(deployment),
        "tokens choose different experts": deployment.shapes.active_experts,
    }
    return *HOST_ASSUMPTIONS, *(text for text, holds in own.items() if holds)
