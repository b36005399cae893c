"""Has the host put a picture's channels last as it uploads it.

The host lays such an argument out for its convolution in any case, since a pixel of a few channels
is too short to be a transfer. On the chip, the same transpose would move single elements.
"""

import collections
import dataclasses

from tessella.compiler.plan._ir import Alias, Host, Launch, Plan, Step
from tessella.core._stored import Array
from tessella.ops.conv._op import Conv
from tessella.ops.transpose._op import Transpose

_MOST_CHANNELS = 4


def with_pictures(plan: Plan) -> Plan:
    """Returns the plan that launches no transpose of an argument which is only convolved."""
    readers = collections.defaultdict[Array, list[Step]](list)
    for step in plan.body:
        for x in step.reads():
            readers[x.stored].append(step)
    returned = {y.stored for y in plan.results}

    def uploaded(step: Step) -> Step:
        if not (isinstance(step, Launch) and isinstance(step.op, Transpose) and step.can_move):
            return step
        (x,), (y,) = step.inputs, step.outputs
        is_given = x.stored in plan.arguments and x.size == x.stored.size
        is_free = not (x.is_broadcast or x.stored.is_placed or y.is_placed or y in returned)
        users = [each for each in readers[y] if not isinstance(each, Alias)]
        if not (is_given and is_free and all(_convolves(each, y) for each in users)):
            return step
        return Host(meaning=step.meaning, inputs=(x,), outputs=(y,), site=step.site, is_upload=True)

    return dataclasses.replace(plan, body=tuple(map(uploaded, plan.body)))


def _convolves(step: Step, picture: Array) -> bool:
    if not (isinstance(step, Launch) and isinstance(step.op, Conv) and step.can_move):
        return False
    is_image = step.read[0].stored is picture and picture.shape[-1] <= _MOST_CHANNELS
    return is_image and not step.op.is_pointwise  # which reads pages
