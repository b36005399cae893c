"""`profile`: a function's kernels and cycles, from its lowered program."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
from jax.extend.mlir import ir

from tessella._garbage import rarely_collected
from tessella.arrays._placement import device_of
from tessella.chips import _catalog
from tessella.chips._description import Device, DeviceLike
from tessella.clock._counters import counting, elapsed
from tessella.clock._memory import checked_memory
from tessella.clock._schedule import Scheduler
from tessella.clock._steps import Schedule, possible_launches, refuse_respread_kernels
from tessella.clock._timeline import Moment, Timeline
from tessella.clock._times import DONE
from tessella.compiler import _hlo
from tessella.compiler.plan._ir import Call, Plan
from tessella.core._arguments import Arguments, check_callable
from tessella.core._emit import OUTLINE
from tessella.core._module_scopes import naming_modules
from tessella.core._op import Op
from tessella.core._state import tracked, unshared
from tessella.errors import ClockError
from tessella.profiling import _sites
from tessella.profiling._op_report import op_reports
from tessella.profiling._report import Report
from tessella.profiling._sites import CallSite

_MOST_LAUNCHES = 10_000_000


def profile(fn: Callable[..., Any], device: DeviceLike = None) -> Callable[..., Report]:
    """Makes a function that returns a `Report` of the kernels that `fn(*args)` launches.

    Arguments may be `jax.ShapeDtypeStruct`s and meshes `AbstractMesh`es. Python numbers are static.
    Nothing is compiled or run, unless data decides a loop or a branch that holds a kernel.

    Args:
        device: the chip, which is also the default device within `fn`. If None, the one that
            the kernels are on.
    """
    check_callable(fn, "profile")

    @rarely_collected()
    def profiled(*args: Any, **kwargs: Any) -> Report:
        given, _ = unshared(args, kwargs)
        chip, arguments = device_of(given, device), Arguments(*given)
        with _catalog.default_device(chip), jax.disable_jit(False):
            if isinstance(fn, jax.stages.Wrapped):  # it may read counters, so it stays outermost
                with naming_modules(()):
                    traced = fn.trace(*args, **kwargs)
            else:
                traced = jax.jit(_outline(tracked(fn))).trace(arguments)
            # With a platform named, a mesh may be abstract.
            lowered = traced.lower(lowering_platforms=(jax.default_backend(),))
        module: Any = lowered.compiler_ir("stablehlo")
        symbols = ir.SymbolTable(module.operation)
        scheduler = Scheduler(symbols, chip, counts_reads=False)
        possible = possible_launches(scheduler.function("main").steps)
        kernels = (each.request.device for each in possible if each.op is not each.collective)
        counted = next(kernels, chip) if device is None else chip
        if counted != chip:
            scheduler = scheduler.on(counted)
        schedule = scheduler.function("main")
        lowered_for = module.operation.attributes["mhlo.num_partitions"].value
        devices = max(lowered_for, _largest_mesh(module, symbols))
        refuse_respread_kernels(schedule.steps, devices)
        if schedule.is_static:
            _check_length(_sites.count(schedule))
            (cycles, starts), sites = _walk(schedule, counted), _sites.launched(schedule)
        else:
            _check_real(arguments, has_devices=devices == lowered_for <= jax.device_count())
            (cycles, sites), starts = _run(tracked(fn), arguments, schedule, chip, counted), None
        host_ops = tuple(sorted(scheduler.host_ops))
        return Report(
            device=counted,
            cycles=cycles,
            ops=op_reports(sites),
            starts=starts,
            host_ops=host_ops,
            memory=checked_memory(schedule.steps, schedule.results, counted),
            plan=_joined([replace(each, module=module) for each in scheduler.plans.values()]),
        )

    return profiled


def _joined(plans: Sequence[Plan]) -> Plan | None:
    """Returns the one plan, or one that lists several, as a gradient's forward and backward."""
    if len(plans) < 2:
        return next(iter(plans), None)
    calls = tuple(Call(inputs=(), bodies=(plan,)) for plan in plans)
    return Plan(device=plans[0].device, arguments=(), body=calls, results=())


def _check_length(launches: int) -> None:
    if launches > _MOST_LAUNCHES:
        raise ClockError(
            f"a report lists at most {_MOST_LAUNCHES:,} launches, and there are {launches:,}; "
            "profile a loop's body, or use measure for the total"
        )


def _largest_mesh(module: Any, symbols: Any) -> int:
    """JAX lowers for one device unless an argument names the mesh, if that is abstract."""
    sizes = (math.prod(mesh.values()) for mesh in _hlo.meshes(module.operation, symbols))
    current = jax.sharding.get_abstract_mesh()
    return int(max([math.prod(current.shape[axis] for axis in current.auto_axes), *sizes]))


def _check_real(arguments: Arguments, *, has_devices: bool) -> None:
    leaves, abstract = jax.tree.leaves(arguments), (jax.ShapeDtypeStruct, jax.core.Tracer)
    if not has_devices or any(isinstance(leaf, abstract) for leaf in leaves):
        raise ClockError(
            "cannot count cycles from shapes alone: data decides a loop or a branch that holds a "
            "kernel; pass real arrays, with a real mesh if any, or give the loop a fixed length"
        )


def _outline(fn: Callable[..., Any]) -> Callable[[Arguments], Any]:
    def outline(arguments: Arguments) -> Any:
        return arguments.apply(fn)

    outline.__name__ = outline.__qualname__ = OUTLINE
    return outline


def _walk(schedule: Schedule, device: Device) -> tuple[int, tuple[int, ...] | None]:
    timeline = Timeline(device)
    timeline.launch_starts = []
    now = Moment(timeline.start)
    timeline.advance(schedule.steps, now)
    return int(now.tiles[DONE].max()), tuple(timeline.launch_starts)


def _run(
    fn: Callable[..., Any],
    arguments: Arguments,
    schedule: Schedule,
    default: Device,
    device: Device,
) -> tuple[int, list[CallSite]]:
    """Only the number of launches of each op comes back, so equal ones are listed together."""

    def with_default(*args: Any, **kwargs: Any) -> Any:
        with _catalog.default_device(default):
            return fn(*args, **kwargs)

    sites: dict[Op, CallSite] = {}
    for site in _sites.possible(schedule):  # calls from several places cannot be told apart
        first = sites.get(site.request, site)
        scope, source = (
            new if new == old else ""
            for new, old in ((site.scope, first.scope), (site.source, first.source))
        )
        sites[site.request] = CallSite(site.request, scope, source)
    counts = elapsed(counting(with_default, tuple(sites))(arguments, device)[1]).tolist()
    _check_length(sum(counts[device.num_tiles :]))
    tallies = zip(sites.values(), counts[device.num_tiles :], strict=True)
    return max(counts[: device.num_tiles]), [s for s, calls in tallies for _ in range(calls)]
