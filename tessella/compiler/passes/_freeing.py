"""Frees each array after the last step that needs it."""

import collections
import dataclasses

from tessella.compiler.plan._ir import Control, Free, Plan, Step, last_reads, takes_memory
from tessella.core._stored import Array


def with_frees(plan: Plan) -> Plan:
    """A body frees what it makes, but for its results. Arguments and weights stay."""
    last, ending = last_reads(plan), collections.defaultdict[int, list[Array]](list)
    for step in plan.body:
        for y in (each for each in step.outputs if takes_memory(each)):
            ending[last[y]].append(y)
    body: list[Step] = []
    for place, step in enumerate(plan.body):
        if isinstance(step, Control):
            body.append(dataclasses.replace(step, bodies=tuple(map(with_frees, step.bodies))))
        else:
            body.append(step)
        if ending[place]:
            body.append(Free(inputs=tuple(ending[place])))
    return dataclasses.replace(plan, body=tuple(body))
