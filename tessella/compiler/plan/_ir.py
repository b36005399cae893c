"""The records that a plan is made of. Its arrays are `core/_stored.py`'s."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import tessella.ops._ttnn  # noqa: F401
from tessella._frozen import Frozen
from tessella.chips._description import Device
from tessella.compiler.plan._filling import fills_of
from tessella.core._meaning import Meaning
from tessella.core._op import Op
from tessella.core._scope import Settings
from tessella.core._stored import Array
from tessella.core._tags import Computed, Tag
from tessella.core._tensor import Tensor
from tessella.core._timing import timing
from tessella.core._ttnn_calls import Call as TtnnCall
from tessella.core._ttnn_calls import CallRequest, calls_for
from tessella.core.exact._chip import Recipe
from tessella.core.graph._graph import Site

Arrays = tuple[Array, ...]
Changes = Mapping[Array, Mapping[str, Any]]
"""New values for the fields of some stored arrays."""


class Step(Frozen, kw_only=True, eq=False):
    inputs: Arrays
    outputs: Arrays = ()
    site: Site | None = None
    """Where it comes from, which gives its scope and its source line."""

    def reads(self) -> Iterator[Array]:
        """Yields every array that it reads, also within its bodies."""
        yield from self.inputs

    def with_each(self, change: Callable[[Array], Array]) -> Self:
        """Returns the step with other arrays."""
        inputs, outputs = tuple(map(change, self.inputs)), tuple(map(change, self.outputs))
        if (inputs, outputs) == (self.inputs, self.outputs):
            return self
        return dataclasses.replace(self, inputs=inputs, outputs=outputs)


class Launch(Step, kw_only=True, eq=False):
    """One call of a kernel."""

    op: Op
    meaning: Meaning
    settings: Settings
    operands: tuple[int, ...]
    """The place of each of the op's operands among the inputs."""
    results: tuple[int, ...]
    """The place of each of the op's results among the outputs."""
    can_move: bool = False
    """Whether the plan says where its arrays are. If not, its caller has."""
    bound: Computed | None = None
    """What the first stage settled for it, if it has the chip's values."""
    recipe: Recipe | None = None
    """The chip's arithmetic. A fused kernel's is found from its meaning, when it is needed."""
    orders: tuple[tuple[int, ...], ...] = ()
    """For a fused kernel that has heads, the order that it needs of each input and its output."""
    cleared: tuple[int, ...] = ()
    """The places of the inputs whose padding is zeroed before the call."""

    @property
    def read(self) -> list[Array]:
        """The arrays that are the op's operands."""
        return [self.inputs[place] for place in self.operands]

    @property
    def written(self) -> list[Array]:
        """The arrays that are the op's results."""
        return [self.outputs[place] for place in self.results]

    @property
    def kernels(self) -> Sequence[Op]:
        """What the chip runs for the call, such as a halo and then a convolution."""
        fills = (op for i in self.cleared for op in fills_of(self.inputs[i], self.op.device))
        return () if self.op.is_empty else [*fills, *self.op.expanded()]

    @property
    def settled(self) -> Op | None:
        """The op that the first stage settled, if the launch is that kernel."""
        kernel = self.bound.kernel if self.bound else None
        if not isinstance(kernel, Op):
            return None
        return kernel if (kernel.kind, kernel.name) == (self.op.kind, self.op.name) else None

    def calls(self, *, has_keywords: bool = True) -> Sequence[TtnnCall]:
        """Returns the ttnn calls that make it, or raises `NoCallError`."""
        op = self.op
        keywords = (
            (
                lambda: (
                    timing(op).op.config()
                    if not op.is_empty and op.expanded() == [op]
                    else op.config()
                )
            )
            if has_keywords
            else dict
        )
        return calls_for(
            CallRequest(op, self.meaning, self.inputs, self.outputs, self.operands, keywords)
        )

    def beside(
        self, op: Op, meaning: Meaning, inputs: Sequence[Array], outputs: Sequence[Array]
    ) -> Launch:
        """Returns a launch that a pass adds for this one's sake, with its scope and source line."""
        return Launch(
            op=op,
            meaning=meaning,
            inputs=tuple(inputs),
            outputs=tuple(outputs),
            operands=tuple(range(len(inputs))),
            results=tuple(range(len(outputs))),
            settings=self.settings,
            site=self.site,
            can_move=op.can_move,
        )

    def fitted(self) -> Self:
        """Returns the launch with an op that finds its arrays where they are."""
        if not self.can_move:
            return self
        operands = _found(self.op.operands, self.read)
        results = _found(self.op.results, self.written)
        for place, (own, array) in enumerate(zip(self.op.operands, self.read, strict=False)):
            if array.is_loaded:  # weights that two kernels want in two formats are loaded in both
                operands[place] = dataclasses.replace(operands[place], dtype=own.dtype)
            if array.is_loaded and results and own.shape == results[0].shape:  # and padded alike
                rows = results[0].matrix_rows
                operands[place] = dataclasses.replace(operands[place], matrix_rows=rows)
        op = self.op.relocated(operands, results)
        return self if op == self.op else dataclasses.replace(self, op=op)


def _found(tensors: Sequence[Tensor], arrays: Sequence[Array]) -> list[Tensor]:
    found = [x.tensor(each.shape) for each, x in zip(tensors, arrays, strict=False)]
    return [*found, *tensors[len(found) :]]


class Alias(Step, kw_only=True, eq=False):
    """Gives another view of memory that exists, and costs nothing."""

    meaning: Meaning


class Host(Step, kw_only=True, eq=False):
    """Work that the chip does not do: on weights, on constants, on scalars, or without a kernel."""

    meaning: Meaning
    lacks_kernel: bool = False
    """Whether a port would have to do it for each call. The count leaves it out."""
    tag: Tag | None = None
    """What the lowered program says of it, such as why it has no price."""
    is_upload: bool = False
    """Whether it only reorders an argument, so that its result is given to the chip like one."""


class Free(Step, kw_only=True, eq=False):
    """Gives back the memory of its inputs."""


class Control(Step, kw_only=True, eq=False):
    """A step that runs other plans. Those may read the arrays that exist around them."""

    bodies: tuple[Plan, ...]

    def reads(self) -> Iterator[Array]:
        yield from self.inputs
        for body in self.bodies:
            yield from body.results
            for step in body.steps:
                yield from step.reads()

    def with_each(self, change: Callable[[Array], Array]) -> Self:
        bodies = tuple(body.with_each(change) for body in self.bodies)
        return dataclasses.replace(super().with_each(change), bodies=bodies)


class Loop(Control, kw_only=True, eq=False):
    """Runs its second body while its first gives true. Its inputs are what it carries at first.

    Its outputs are the memory of what it carries, and the bodies' arguments stand for them.
    """

    trips: int | None
    """None if data decides."""


class Branch(Control, kw_only=True, eq=False):
    """Runs the body whose place is its input."""

    taken: int | None
    """That place, if it is a constant."""


class OnEachChip(Control, kw_only=True, eq=False):
    """Runs its body on each chip's part of its inputs, as `shard_map` does."""


class Call(Control, kw_only=True, eq=False):
    """Stands for one of several offloaded calls, in the plan of a report that has them."""


class Plan(Frozen, kw_only=True, eq=False):
    """The program of an offloaded function, or of a body within one. `str()` lists it."""

    device: Device
    arguments: Arrays
    prelude: tuple[Step, ...] = ()
    """The work on weights and constants, which is done once, when the model is loaded."""
    body: tuple[Step, ...]
    results: Arrays
    module: object = None
    """The lowered program, which the steps refer to. MLIR frees it once nothing holds this."""

    @property
    def steps(self) -> tuple[Step, ...]:
        return (*self.prelude, *self.body)

    @property
    def given(self) -> set[Array]:
        """The arrays that the host uploads, in whichever form their readers need."""
        uploads = (step for step in self.body if isinstance(step, Host) and step.is_upload)
        return {*self.arguments, *(y for step in uploads for y in step.outputs)}

    def nested(self) -> Iterator[Plan]:
        """Yields itself, and every body within it."""
        yield self
        for step in self.body:
            for body in step.bodies if isinstance(step, Control) else ():
                yield from body.nested()

    def launches(self) -> Iterator[Launch]:
        """Yields those of every body, each once."""
        return (step for plan in self.nested() for step in plan.body if isinstance(step, Launch))

    def with_each(self, change: Callable[[Array], Array]) -> Plan:
        """Returns the plan with other arrays."""
        return dataclasses.replace(
            self,
            arguments=tuple(map(change, self.arguments)),
            prelude=tuple(step.with_each(change) for step in self.prelude),
            body=tuple(step.with_each(change) for step in self.body),
            results=tuple(map(change, self.results)),
        )

    def with_arrays(self, changes: Changes) -> Plan:
        """Returns the plan with some stored arrays changed, and every view of them."""
        return self.with_each(changing(changes)) if changes else self

    def with_steps(self, replaced: Callable[[Step], Sequence[Step]]) -> Plan:
        """Returns the plan with other steps in place of each, in every body."""

        def entered(step: Step) -> Step:
            if not isinstance(step, Control):
                return step
            bodies = tuple(body.with_steps(replaced) for body in step.bodies)
            return dataclasses.replace(step, bodies=bodies)

        body = tuple(new for step in self.body for new in replaced(entered(step)))
        return dataclasses.replace(self, body=body)

    def fitted(self) -> Plan:
        """Returns the plan with ops that find their arrays where they now are."""
        return self.with_steps(lambda step: [step.fitted() if isinstance(step, Launch) else step])

    def __str__(self) -> str:
        from tessella.compiler.plan._printing import listing  # it reads these classes

        return listing(self)

    __repr__ = __str__


def changing(changes: Changes) -> Callable[[Array], Array]:
    """Returns a function that gives each array's replacement, and the same one each time."""
    made: dict[Array, Array] = {}

    def changed(x: Array) -> Array:
        if x.stored not in changes:
            return x
        if x not in made:
            made[x] = dataclasses.replace(
                x, **({"base": changed(x.base)} if x.base else changes[x])
            )
        return made[x]

    return changed


def last_reads(plan: Plan) -> dict[Array, int]:
    """Returns the place in the body of the last step that needs each stored array.

    A result is needed past the end. This is the liveness that frees and layouts both go by.
    """
    last = {
        x.stored: place
        for place, step in enumerate(plan.body)
        for x in (*step.outputs, *step.reads())
    }
    return last | {x.stored: len(plan.body) for x in plan.results}


def takes_memory(x: Array) -> bool:
    """Returns whether the step that makes the array has to find room for it."""
    return x.base is None and not (x.is_weight or x.is_constant) and min(x.shape, default=0) >= 0
