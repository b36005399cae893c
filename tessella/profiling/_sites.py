"""Where in the user's code each launch comes from, by the lowered program's locations."""

import dataclasses
import functools
import re
from collections.abc import Iterator
from typing import Any

from tessella.clock._steps import FlowStep, LaunchStep, Schedule
from tessella.compiler import _hlo
from tessella.compiler._hlo import Operation
from tessella.core._module_scopes import shown
from tessella.core._op import Op
from tessella.core.graph._graph import Site

_LIBRARY = re.compile(r"[/\\](?:site|dist)-packages[/\\](?:flax|equinox|haiku|optax|chex)[/\\]")
_TRANSFORMATION = re.compile(r"(?:jvp|transpose|vmap)\((.*)\)", re.DOTALL)
_BRANCH = re.compile(r"(?:^|(?<=/))(?:while/(?:body|cond)|cond/branch_\d+_fun)/")
_WRAPPER = re.compile(
    r"|jit\(.*\)|closed_call|checkpoint|rematted_computation|shard_map|call_exported"
)


@dataclasses.dataclass(frozen=True, eq=False)
class CallSite:
    request: Op
    scope: str
    source: str


@dataclasses.dataclass(frozen=True)
class _Caller:
    scopes: tuple[str, ...] = ()
    lines: tuple[str, ...] = ()
    """The call stack, innermost first."""

    def of(self, op: Operation) -> "_Caller":
        return _Caller((*self.scopes, *_scopes(op)), (*_lines(op.location), *self.lines))

    def inside(self, flow: FlowStep) -> "_Caller":
        """Names start afresh in a function or a `shard_map`, but not in a loop or a branch."""
        return self.of(flow.op) if flow.kind in ("call", "shard_map") else self

    def site(self, launch: LaunchStep) -> CallSite:
        here = functools.reduce(_Caller.of, (*launch.callers, launch.op), self)
        own = (line for line in here.lines if not _LIBRARY.search(line))
        return CallSite(
            launch.request, "/".join(shown(here.scopes)), next(own, "".join(here.lines[:1]))
        )


_OUTERMOST = _Caller()


def launched(schedule: Schedule, outer: _Caller = _OUTERMOST) -> list[CallSite]:
    """What a static schedule launches, with its loops unrolled."""
    sites = []
    for step in schedule.steps:
        if isinstance(step, LaunchStep):
            sites.append(outer.site(step))
        elif isinstance(step, FlowStep) and step.runs:
            sites += launched(step.runs[0], outer.inside(step)) * step.runs[1]
    return sites


def scope_of(site: Site) -> list[str]:
    """Returns the names of the modules around a step of a plan."""
    return shown(name for op in (*site.callers, site.op) for name in _scopes(op))


def count(schedule: Schedule) -> int:
    """The length of `launched`, without building it."""
    loops = (step.runs for step in schedule.steps if isinstance(step, FlowStep) and step.runs)
    own = sum(isinstance(step, LaunchStep) for step in schedule.steps)
    return own + sum(count(body) * trips for body, trips in loops)


def possible(schedule: Schedule, outer: _Caller = _OUTERMOST) -> Iterator[CallSite]:
    for step in schedule.steps:
        if isinstance(step, LaunchStep):
            yield outer.site(step)
        elif isinstance(step, FlowStep):
            for body in step.bodies:
                yield from possible(body, outer.inside(step))


def _scopes(op: Operation) -> list[str]:
    path = "/".join(map(_untransformed, str(getattr(op.location, "name_str", "")).split("/")))
    is_search = op.name == "func.call" and _hlo.callee(op).startswith(("argmax", "argmin"))
    *names, _primitive = _BRANCH.sub("", path + "/" * is_search).split("/")  # JAX names none there
    return [name for name in names if not _WRAPPER.fullmatch(name)]


def _untransformed(name: str) -> str:
    while match := _TRANSFORMATION.fullmatch(name):
        name = match[1]
    return name


def _lines(location: Any) -> list[str]:
    if hasattr(location, "child_loc"):
        return _lines(location.child_loc)
    if hasattr(location, "callee"):
        return _lines(location.callee) + _lines(location.caller)
    return [f"{location.filename}:{location.start_line}"] if hasattr(location, "filename") else []
