"""Where in the user's code each launch comes from, by the lowered program's locations."""

import dataclasses
import os
import re
from collections.abc import Iterator
from typing import Any

from jax.extend import source_info_util

from tessella.kernels._request import Request
from tessella.ops._clock._hlo import Operation
from tessella.ops._clock._schedule import Flow, Launch, Schedule

# Locations then start at the caller's line, as they do for Flax and Equinox.
source_info_util.register_exclusion(os.path.dirname(os.path.dirname(__file__)) + os.sep)

_TRANSFORMATION = re.compile(r"(?:jvp|transpose|vmap)\((.*)\)", re.DOTALL)
_CONTROL_FLOW = re.compile(
    r"|jit\(.*\)|while|body|cond|branch_\d+_fun|closed_call|checkpoint|rematted_computation"
    r"|shard_map|call_exported"
)


@dataclasses.dataclass(frozen=True, eq=False)
class Site:
    request: Request
    scope: str
    source: str


def launched(schedule: Schedule, outer: tuple[str, ...] = ()) -> list[Site]:
    """What a static schedule launches, with its loops unrolled."""
    sites = []
    for step in schedule.steps:
        if isinstance(step, Launch):
            sites.append(_site(step, outer))
        elif isinstance(step, Flow) and step.runs:
            sites += launched(step.runs[0], _inside(step, outer)) * step.runs[1]
    return sites


def possible(schedule: Schedule, outer: tuple[str, ...] = ()) -> Iterator[Site]:
    for step in schedule.steps:
        if isinstance(step, Launch):
            yield _site(step, outer)
        elif isinstance(step, Flow):
            for body in step.bodies:
                yield from possible(body, _inside(step, outer))


def _site(launch: Launch, outer: tuple[str, ...]) -> Site:
    scope = "/".join((*outer, *_scopes(launch.op)))
    return Site(launch.request, scope, _source(launch.op.location))


def _inside(flow: Flow, outer: tuple[str, ...]) -> tuple[str, ...]:
    """Names start afresh in a function or a `shard_map`, but carry on into a loop or a branch."""
    return (*outer, *_scopes(flow.op)) if flow.kind in ("call", "shard_map") else outer


def _scopes(op: Operation) -> list[str]:
    *names, _primitive = str(getattr(op.location, "name_str", "")).split("/")
    return [name for name in map(_untransformed, names) if not _CONTROL_FLOW.fullmatch(name)]


def _untransformed(name: str) -> str:
    while match := _TRANSFORMATION.fullmatch(name):
        name = match[1]
    return name


def _source(location: Any) -> str:
    for inner in ("child_loc", "callee"):
        if hasattr(location, inner):
            return _source(getattr(location, inner))
    return f"{location.filename}:{location.start_line}" if hasattr(location, "filename") else ""
