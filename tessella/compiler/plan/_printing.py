"""Lists a plan as text, with a line for each launch.

Arrays are numbered in the order in which they first appear, and a view that only reshapes or
broadcasts is shown where it is read. So equal functions are listed alike, however they are spelled.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tessella.compiler.plan._ir import (
    Alias,
    Branch,
    Call,
    Control,
    Free,
    Host,
    Launch,
    Loop,
    Plan,
    Step,
)
from tessella.core._meaning import Ordinary
from tessella.core._stock import StockOp
from tessella.core._stored import Array
from tessella.core.graph._formulas import number, without_leading_ones

_ONLY_VIEWS = (
    *("reshape", "broadcast_in_dim", "cast", "copy", "sharding_constraint", "optimization_barrier"),
)
_MOST_ELEMENTS_SHOWN = 8
_INDENT = "  "


def listing(plan: Plan) -> str:
    return "\n".join(_Printer().whole(plan))


class _Printer:
    def __init__(self) -> None:
        self._names: dict[Array, str] = {}
        self._viewed: dict[Array, Array] = {}
        """The array that each view which has no line of its own shows."""

    def whole(self, plan: Plan) -> Iterator[str]:
        yield f"plan for {plan.device.name}"
        if plan.arguments:
            yield "arguments:"
            yield from (f"{_INDENT}{self._declared(x)}" for x in plan.arguments)
        yield from self._sections(plan, "")

    def _sections(self, plan: Plan, indent: str) -> Iterator[str]:
        if prelude := list(self._steps(plan.prelude, indent + _INDENT)):
            yield f"{indent}prelude:"
            yield from prelude
        yield f"{indent}body:"
        yield from self._body(plan, indent + _INDENT)

    def _body(self, plan: Plan, indent: str) -> Iterator[str]:
        yield from self._steps(plan.body, indent)
        if plan.results:
            yield f"{indent}return {self._operands(plan.results)}"

    def _steps(self, steps: Sequence[Step], indent: str) -> Iterator[str]:
        for step in steps:
            if isinstance(step, Control):
                yield from self._control(step, indent)
            elif isinstance(step, Free):
                if freed := [
                    self._names[x] for x in step.inputs if x in self._names and x.size > 1
                ]:
                    yield f"{indent}free {', '.join(freed)}"
            elif isinstance(step, Alias) and _only_views(step):
                views = zip(step.outputs, step.inputs, strict=False)
                self._viewed |= {y: self._viewed.get(x, x) for y, x in views}
            elif isinstance(step, Launch):
                yield indent + self._launch(step)
            elif isinstance(step, Alias | Host) and self._is_shown(step):
                kind = "view " if isinstance(step, Alias) else "host "
                call = self._call(step.meaning.name, step.inputs, _attributes(step))
                yield f"{indent}{self._assigned(step.outputs)}{kind}{call}"

    def _is_shown(self, step: Alias | Host) -> bool:
        """A number is shown where it is read."""
        return not step.outputs or any(y.scalar is None for y in step.outputs)

    def _launch(self, launch: Launch) -> str:
        op, meaning = launch.op, launch.meaning
        name = meaning.name if isinstance(meaning, Ordinary) else op.name
        call = self._call(name, launch.inputs, meaning.attributes())
        options = _options(launch)
        if (kernels := [each.name for each in launch.kernels]) != [name]:
            options = [f"runs {_counted(kernels) or 'nothing'}", *options]
        return (
            f"{self._assigned(launch.outputs)}{call}{'  # ' if options else ''}{', '.join(options)}"
        )

    def _control(self, step: Control, indent: str) -> Iterator[str]:
        inside, given = indent + _INDENT, self._operands(step.inputs)
        if isinstance(step, Call):
            yield from (indent + line for line in _Printer().whole(step.bodies[0]))
        elif isinstance(step, Loop):
            test, body = step.bodies
            carried = ", ".join(map(self._declared, body.arguments))
            self._viewed |= dict(zip(test.arguments, body.arguments, strict=True))
            how_often = "while" if step.trips is None else f"repeat {step.trips} times"
            yield f"{indent}{how_often}, carrying ({carried}) from ({given}):"
            if step.trips is None:
                yield from self._body(test, inside)
                yield f"{indent}do:"
            yield from self._body(body, inside)
            yield f"{indent}{self._assigned(step.outputs)}what it carries"
        elif isinstance(step, Branch):
            for place, body in enumerate(step.bodies):
                yield f"{indent}if {given} is {place}:"
                yield from self._body(body, inside)
            yield f"{indent}{self._assigned(step.outputs)}what it returns"
        else:
            parts = ", ".join(map(self._declared, step.bodies[0].arguments))
            yield f"{indent}on each chip, with its parts ({parts}) of ({given}):"
            yield from self._sections(step.bodies[0], inside)
            yield f"{indent}{self._assigned(step.outputs)}what they return"

    def _call(self, name: str, inputs: Sequence[Array], attributes: Mapping[str, object]) -> str:
        keywords = [f"{key}={_text(value)}" for key, value in attributes.items() if value != ()]
        return f"{name}({', '.join(filter(None, [self._operands(inputs), *keywords]))})"

    def _assigned(self, outputs: Sequence[Array]) -> str:
        return f"{', '.join(map(self._declared, outputs))} = " if outputs else ""

    def _declared(self, x: Array) -> str:
        self._names[x] = f"%{len(self._names)}"
        shape = x.extent if x.base is None else x.shape
        return " ".join([f"{self._names[x]}: {x.format}{list(shape)}", *self._notes(x)])

    def _notes(self, x: Array) -> Iterator[str]:
        # Any other order depends on how the function is spelled, and the shape shows it.
        if len(x.order) > 3 and x.order == (0, *range(2, len(x.order)), 1):
            yield "channels-last"
        if x.base:
            yield f"in {self._names.get(x.base, 'place')}"
            return
        if not x.is_tiled:
            yield "row-major"
        if x.is_weight:
            yield "weights"
        if x.in_banks:
            yield "DRAM-sharded"
        if x.tiles:
            yield f"on {len(x.tiles)} tiles"
        if home := x.home:
            shards = f", {home.shard[0]}x{home.shard[1]} pages each" if home.shard else ""
            yield f"L1({len(home.cores)} cores{shards})"

    def _operands(self, arrays: Sequence[Array]) -> str:
        return ", ".join(map(self._operand, arrays))

    def _operand(self, x: Array) -> str:
        shown = self._viewed.get(x, x)
        if (scalar := shown.scalar if x.scalar is None else x.scalar) is not None:
            return number(scalar)
        name = self._names.get(shown, "?")
        is_as_declared = without_leading_ones(x.extent) == without_leading_ones(shown.extent)
        return name if is_as_declared else f"{name}{list(x.extent)}"


def _only_views(step: Alias) -> bool:
    is_one_row = step.meaning.name == "bias" and step.meaning.attributes()["by"] == ("add",)
    return is_one_row or step.meaning.name in _ONLY_VIEWS


def _attributes(step: Alias | Host) -> Mapping[str, object]:
    meaning = step.meaning
    if isinstance(meaning, Ordinary) and meaning.name == "constant":
        is_small = step.outputs[0].size <= _MOST_ELEMENTS_SHOWN
        return {"data": np.asarray(meaning.params["data"]()).tolist()} if is_small else {}
    return meaning.attributes()


def _options(launch: Launch) -> list[str]:
    """Returns the options of a product, which decide its bits."""
    op = launch.op
    if not (isinstance(op, StockOp) and op.contracts and op.device.family == "tensix"):
        return []
    sums = "float32 sums" if op.fp32_accumulate else "16-bit sums"
    return [op.math_fidelity, sums, *op.blocks()]


def _counted(names: Sequence[str]) -> str:
    """A convolution in slices repeats its kernels."""
    distinct = dict.fromkeys(names)
    repeats = min((names.count(name) for name in distinct), default=1)
    once = " + ".join(names[: len(names) // repeats])
    return once if repeats == 1 else f"{repeats} x ({once})"


def _text(value: object) -> str:
    if isinstance(value, float):
        return number(value)
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_text, value))}{',' if len(value) == 1 else ''})"
    return str(value)
