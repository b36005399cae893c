"""Follows a plan on the example's arrays, and writes down each ttnn call that it makes.

An array is one of four things here. What rests on weights and constants alone is `_Known`, and is
worked out when a launch needs it. What the host makes of an input is `_FromInput`. What a launch
makes is `_OnChip`, and what the host then makes of that is `_FromChip`.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tessella.chips._formats import BLOCK_FLOATS
from tessella.compiler.plan._evaluating import outputs_of
from tessella.compiler.plan._ir import Alias, Branch, Free, Host, Launch, Loop, Plan, Step
from tessella.core._meaning import Meaning, Permuted
from tessella.core._stored import Array
from tessella.core._tags import TTSIM
from tessella.core._tensor import Tensor
from tessella.core._ttnn_calls import (
    ANY_SHAPE,
    Argument,
    Call,
    Loaded,
    NoCallError,
    Operand,
    Pages,
    Shape,
)
from tessella.core._ttnn_text import dtype_text, memory_config
from tessella.core.exact._chip import widened
from tessella.errors import UnsupportedError
from tessella.porting._capture import SEVERAL_CHIPS, Captured, Path
from tessella.porting._checksums import checksum
from tessella.porting._statements import Piece, Program, Statement, Variable
from tessella.porting._weights import Weights, rounded
from tessella.profiling._sites import scope_of

_MOST_STATEMENTS = 100_000
_SAME_ELEMENTS = (
    *("reshape", "broadcast_in_dim", "cast", "copy", "sharding_constraint", "optimization_barrier"),
)


class _Known(NamedTuple):
    make: Callable[[], Any]
    path: Path
    """The keys of the weight that it mostly comes from, if that has any."""
    identity: object
    """The same for views of the same elements."""


class _FromInput(NamedTuple):
    place: int
    text: str
    """What follows the input's name, to give the elements of the array's extent."""


class _OnChip(NamedTuple):
    variable: Variable


class _FromChip(NamedTuple):
    variable: Variable
    text: str


_Source = _Known | _FromInput | _OnChip | _FromChip


class Unrolled(NamedTuple):
    program: Program
    inputs: list[np.ndarray]
    expected: list[np.ndarray]
    inexact: list[str]
    """The kernels whose bits are not known to be ttsim's."""


def unrolled(call: Captured, weights: Weights) -> Unrolled:
    check_portable(call.plan)
    # StableHLO has 64-bit integers whatever JAX's flag says, and no rules of promotion.
    with jax.enable_x64(True), jax.numpy_dtype_promotion("standard"):
        return _Unroller(weights).whole(call)


def check_portable(plan: Plan) -> None:
    """Raises for a step that a port cannot have, before any value is worked out."""
    for step in (step for body in plan.nested() for step in body.body):
        if isinstance(step, Launch) and step.kernels:
            if step.op.joins_chips or step.op.kind == "collective":
                raise UnsupportedError(SEVERAL_CHIPS)
            try:
                step.calls(has_keywords=False)
            except NoCallError as error:
                raise _refusal(step, str(error)) from None
            if step.op.working_format not in (None, step.op.results[-1].dtype):
                raise _refusal(step, "it cannot write the data_format asked for; leave that out")
        elif isinstance(step, Host) and step.lacks_kernel and step.outputs[0].size > 1:
            raise _refusal(step, "write it with other ops, or call it outside offload")
        elif isinstance(step, Loop) and step.trips is None:
            raise _refusal(step, "data decides its trips; give it a fixed length, as scan does")
        elif not isinstance(step, Launch | Alias | Host | Free | Loop | Branch):
            raise UnsupportedError(SEVERAL_CHIPS)


def _refusal(step: Step, why: str) -> UnsupportedError:
    is_work = isinstance(step, Launch | Alias | Host)
    name = step.meaning.name if is_work else type(step).__name__.lower()  # type: ignore[attr-defined]
    scope = "/".join(scope_of(step.site)) if step.site else ""
    return UnsupportedError(f"ttnn has no call for the {name}{scope and f' in {scope!r}'}: {why}")


class _Unroller:
    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._program = Program([], [], [], [], [], {})
        self._sources: dict[Array, _Source] = {}
        self._values: dict[Array, Any] = {}
        """The example's values of the arrays that are not known at loading."""
        self._uploaded: dict[tuple[int, str], Variable] = {}
        self._inexact: set[str] = set()

    def whole(self, call: Captured) -> Unrolled:
        plan, inputs = call.plan, list[np.ndarray]()
        self._device = plan.device
        roots = {
            each.path[:1]
            for x, each in zip(plan.arguments, call.arguments, strict=True)
            if x.is_weight
        }
        for x, (value, path) in zip(plan.arguments, call.arguments, strict=True):
            make = functools.partial(jnp.asarray, value, x.dtype)
            if x.is_weight:
                own = path[1:] if len(roots - {()}) == 1 and len(path) > 1 else path
                self._sources[x] = _Known(make, own, x)
                continue
            self._sources[x], self._values[x] = _FromInput(len(inputs), ""), make()
            self._program.inputs.append("_".join(path) or "constant")
            inputs.append(_for_numpy(self._values[x]))
        self._steps(plan.steps)
        results = [plan.results[place] for place in call.results]
        self._program.results.extend(map(self._result, results))
        expected = [_for_numpy(jnp.asarray(self._value(y), y.dtype)) for y in results]
        _add_frees(self._program)
        return Unrolled(self._program, inputs, expected, sorted(self._inexact))

    def _value(self, x: Array) -> Any:
        source = self._sources[x]
        return source.make() if isinstance(source, _Known) else self._values[x]

    # Steps

    def _steps(self, steps: Sequence[Step]) -> None:
        for step in steps:
            if isinstance(step, Free):
                gone = set(step.inputs)
                self._values = {x: v for x, v in self._values.items() if x.stored not in gone}
            elif isinstance(step, Loop):
                self._loop(step)
            elif isinstance(step, Branch):
                self._branch(step)
            elif isinstance(step, Launch) and step.kernels:
                self._launch(step)
            elif isinstance(step, Launch | Alias | Host):
                self._without_launch(step)

    def _pass_on(self, sources: Sequence[Array], targets: Sequence[Array]) -> None:
        given = [(self._sources[x], self._values.get(x)) for x in sources]
        for y, (source, value) in zip(targets, given, strict=True):
            self._sources[y], self._values[y] = source, value

    def _loop(self, loop: Loop) -> None:
        body = loop.bodies[1]
        self._pass_on(loop.inputs, body.arguments)
        for _ in range(loop.trips or 0):
            self._steps(body.steps)
            self._pass_on(body.results, body.arguments)
        self._pass_on(body.arguments, loop.outputs)

    def _branch(self, branch: Branch) -> None:
        if not isinstance(index := self._sources[branch.inputs[0]], _Known):
            raise _refusal(branch, "data decides which is taken; use jnp.where")
        place = int(index.make())
        body = branch.bodies[place if 0 <= place < len(branch.bodies) else -1]
        self._steps(body.steps)
        self._pass_on(body.results, branch.outputs)

    def _without_launch(self, step: Launch | Alias | Host) -> None:
        sources = [self._sources[x] for x in step.inputs]
        known = [each for each in sources if isinstance(each, _Known)]
        if len(known) == len(sources):
            self._sources |= dict(zip(step.outputs, _worked_out(step, known), strict=True))
            return
        self._evaluate(step)
        for place, y in enumerate(step.outputs):
            x = step.inputs[place if len(step.outputs) > 1 else 0]
            source, text = self._sources[x], self._host_text(step, x, y)
            if isinstance(source, _FromInput):
                self._sources[y] = source._replace(text=source.text + text)
            elif isinstance(source, _FromChip):
                self._sources[y] = source._replace(text=source.text + text)
            elif isinstance(source, _OnChip):
                self._sources[y] = _FromChip(source.variable, text) if text else source
            else:
                self._sources[y] = source

    def _host_text(self, step: Launch | Alias | Host, x: Array, y: Array) -> str:
        """Returns the NumPy that makes the elements of y from those of x."""
        meaning: Any = step.meaning
        params, whole = getattr(meaning, "params", {}), f".reshape{x.extent or (1,)}"
        is_one_row = meaning.name == "bias" and meaning.attributes()["by"] == ("add",)
        is_same_kind = ("float" in x.dtype) == ("float" in y.dtype) or x.dtype == "bool"
        if (meaning.name in _SAME_ELEMENTS or is_one_row) and is_same_kind:
            return ""
        if meaning.name == "transpose":
            order = _permutation(meaning)
            axes = [axis for axis in order if x.extent[axis] > 1]
            return "" if axes == sorted(axes) else f"{whole}.transpose{order}"
        starts = [self._sources[each] for each in step.inputs[1:]]
        if meaning.name == "slice":
            bounds = zip(
                *(params[n] for n in ("start_indices", "limit_indices", "strides")), strict=True
            )
        elif meaning.name == "dynamic_slice" and all(isinstance(each, _Known) for each in starts):
            sizes = zip(step.inputs[1:], x.shape, y.shape, strict=True)
            firsts = [int(np.clip(self._value(at), 0, old - new)) for at, old, new in sizes]
            bounds = zip(firsts, np.add(firsts, y.shape).tolist(), [1] * len(firsts), strict=True)
        else:
            raise _refusal(step, "the host would have to do it between launches; leave it out")
        cuts = (f"{a}:{b}:{step}".removesuffix(":1" if step == 1 else "") for a, b, step in bounds)
        return f"{whole}[{', '.join(cut if size > 1 else ':' for cut, size in zip(cuts, x.extent, strict=True))}]"

    def _evaluate(self, step: Step) -> None:
        made = outputs_of(step, {x: self._value(x) for x in step.inputs}, is_exact=False)
        self._values |= dict(zip(step.outputs, made, strict=True))

    # Launches

    def _launch(self, launch: Launch) -> None:
        statements, scope = self._program.statements, scope_of(launch.site) if launch.site else ()
        if len(statements) > _MOST_STATEMENTS:
            raise UnsupportedError(
                f"a port has at most {_MOST_STATEMENTS:,} calls; port the body of the longest loop"
            )
        self._evaluate(launch)
        writer = _CallWriter(self, launch, tuple(scope))
        first, outputs = len(statements), iter(launch.outputs)
        for call in launch.calls():
            made = [next(outputs) for _ in call.results]
            shapes = [
                writer.shape(each.shape, math.prod(y.extent))
                for each, y in zip(call.results, made, strict=True)
            ]
            statement = writer.statement(call, shapes)
            statement.checksums = tuple(checksum(launch, y, self._values[y]) for y in made)
            self._sources |= dict(zip(made, map(_OnChip, statement.targets), strict=True))
        pieces = (piece for each in statements[first:] for piece in (*each.pieces, *each.targets))
        statements[-1].holds = tuple(each for each in pieces if isinstance(each, Variable))
        self._inexact.update([launch.op.name] if self._reads_other_values(launch) else [])
        self._inexact.update(
            op.name for op in launch.kernels if op.rounds and op.known_bits != TTSIM
        )

    def _reads_other_values(self, launch: Launch) -> bool:
        """Returns whether the card has an operand rounded before the chip's values round it.

        Those round an argument where a kernel first computes with it. That comes to the same,
        unless it is compared first, or is moved to other blocks of a block float.
        """
        given = [x for x in launch.inputs if "float" in x.dtype and x.scalar is None]
        if launch.op.name == "compare":
            values = ((self._value(x), x.format) for x in given)
            return not all(np.array_equal(rounded(*each), each[0]) for each in values)
        uploaded = (x for x in given if isinstance(self._sources[x], _FromInput))
        is_by_rows = any(x.format != launch.settings.activations for x in uploaded)
        return is_by_rows and launch.settings.activations in BLOCK_FLOATS and not launch.op.rounds

    def tensor(self, step: Step, x: Array, shape: Shape, form: _Stored, name: Path) -> list[Piece]:
        """Returns the text for an array in that shape, and loads or uploads it if need be."""
        source = self._sources[x]
        if isinstance(source, _Known):
            return [self._weight(source, x, shape, form, name)]
        if isinstance(source, _FromInput):
            return [self._upload(source, x, shape, form)]
        held = source.variable
        pages = [Pages.of(each, is_tiled=form.is_tiled) for each in (held.shape, shape)]
        is_view = pages[0] == pages[1] and math.prod(held.shape) == math.prod(shape)
        if isinstance(source, _FromChip) or not is_view or x.stored.is_tiled != form.is_tiled:
            raise _refusal(
                step,
                f"it needs as {list(shape)} what is stored as {list(held.shape)}; place no array "
                "yourself, and slice no activation inside a loop",
            )
        return [held] if held.shape == shape else ["ttnn.reshape(", held, f", {shape})"]

    def _weight(self, source: _Known, x: Array, shape: Shape, form: _Stored, name: Path) -> Path:
        def make() -> Any:
            value = jnp.asarray(source.make())
            value = value[tuple(map(slice, x.extent))] if math.prod(shape) < x.size else value
            return (
                rounded(value, form.rounded_to).reshape(shape)
                if form.rounded_to
                else value.reshape(shape)
            )

        layout = "tiled" if form.is_tiled else "row_major"
        key = source.identity, x.extent if x.is_broadcast else (), shape, form
        path = self._weights.add(key, source.path or name, make, form.tensor.dtype, layout)
        if form.tensor.home or form.tensor.in_banks:
            self._program.weight_memory[path] = memory_config(form.tensor, self._device)
        return path

    def loaded(self, step: Launch, loaded: Loaded, name: Path) -> Path:
        arrays = [step.inputs[place] for place in loaded.places]
        known = [each for x in arrays if isinstance(each := self._sources[x], _Known)]
        if len(known) < len(arrays):
            raise _refusal(
                step,
                f"its {loaded.name} must be known when the model is loaded; make it of weights "
                "alone, and name those with weight_argnums",
            )

        def make() -> Any:
            values = (jnp.asarray(each.make()) for each in known)
            return loaded.make(*(widened(x) if "float" in x.dtype.name else x for x in values))

        layout = "host" if loaded.is_on_host else "tiled" if loaded.is_tiled else "row_major"
        path = next((each.path for each in known if each.path), name)
        key = step.meaning.core, step.op.shape, loaded.name, *(each.identity for each in known)
        return self._weights.add(key, path, make, loaded.dtype, layout)

    def _upload(self, source: _FromInput, x: Array, shape: Shape, form: _Stored) -> Variable:
        before, after = "", source.text
        if math.prod(shape) > math.prod(x.extent):
            before, after = "np.broadcast_to(", f"{after}.reshape{x.extent or (1,)}, {x.shape})"
        if form.limit:
            before, after = f"harness.indices({before}", f"{after}, {form.limit})"
        options = [dtype_text(form.tensor.dtype), *["ttnn.ROW_MAJOR_LAYOUT"] * (not form.is_tiled)]
        if form.tensor.home or form.tensor.in_banks:
            options.append(f"memory_config={memory_config(form.tensor, self._device)}")
        after = f"{after}.reshape{shape}"
        if form.spacing:
            before, after = (
                f"harness.pixels({before}",
                f"{after}, {', '.join(map(str, form.spacing))})",
            )
        before, after = f"harness.to_device(device, {before}", f"{after}, {', '.join(options)})"
        if (source.place, after) not in self._uploaded:
            variable = Variable(self._program.inputs[source.place], shape, is_input=True)
            self._uploaded[source.place, after] = variable
            self._program.uploads.append((variable, source.place, before, after))
        return self._uploaded[source.place, after]

    def define(self, call: Call) -> None:
        for definition in filter(None, map(str.strip, call.definition.split("\n\n\n"))):
            if definition not in self._program.definitions:
                self._program.definitions.append(definition)

    def add(self, statement: Statement) -> None:
        self._program.statements.append(statement)

    def _result(self, y: Array) -> tuple[Piece, str]:
        source, shape = self._sources[y], (1, *y.shape)
        if isinstance(source, _OnChip | _FromChip):
            text = source.text if isinstance(source, _FromChip) else ""
            piece: Piece = source.variable
        else:
            step = Step(inputs=())
            form = _Stored(Tensor(shape, y.format), is_tiled=True)
            (piece,), text = self.tensor(step, y, shape, form, ("result",)), ""
        kind = "bool" if y.dtype == "bool" else "np.int32" if "int" in y.dtype else ""
        return piece, f"{text}.reshape({y.shape})" + (kind and f".astype({kind})")


class _Stored(NamedTuple):
    """How a call wants a weight or an input."""

    tensor: Tensor
    is_tiled: bool
    rounded_to: str | None = None
    """A format that its values are rounded to first."""
    limit: int | None = None
    spacing: tuple[int, int] | None = None


@dataclasses.dataclass
class _CallWriter:
    """Writes the statements of one launch."""

    unroller: _Unroller
    launch: Launch
    scope: Path

    def shape(self, asked: Shape, size: int) -> Shape:
        """A shape that the call leaves open is that of its result."""
        if asked[0] >= 0:
            return asked
        made = self.launch.outputs[0].stored
        width = math.prod((made.matrix or made.extent)[-1:]) if asked == ANY_SHAPE else asked[-1]
        return Pages(width, made.matrix_rows).shape(size)

    def statement(self, call: Call, shapes: Sequence[Shape]) -> Statement:
        kernel = call.function.rpartition(".")[2]
        targets = tuple(Variable(kernel, shape) for shape in shapes)
        self.unroller.add(statement := Statement(targets, self._call(call), self.scope, kernel))
        return statement

    def _call(self, call: Call) -> tuple[Piece, ...]:
        self.unroller.define(call)
        named = ([f"{key}=", *self._argument(value)] for key, value in call.keywords.items())
        return f"{call.function}(", *_joined([*map(self._argument, call.arguments), *named]), ")"

    def _argument(self, argument: Argument) -> Sequence[Piece]:
        if isinstance(argument, str):
            return [argument]
        if isinstance(argument, list):
            return ["[", *_joined(list(map(self._argument, argument))), "]"]
        if isinstance(argument, Call):
            return self._call(argument) if argument.is_view else self._nested(argument)
        if isinstance(argument, Loaded):
            return [self.unroller.loaded(self.launch, argument, (*self.scope, argument.name))]
        x = self.launch.inputs[argument.place]
        shape, name = self.shape(argument.shape, argument.size_of(x)), (*self.scope, argument.name)
        return self.unroller.tensor(self.launch, x, shape, self._stored(argument, x), name)

    @functools.cached_property
    def _made(self) -> dict[Call, Statement]:
        return {}

    def _nested(self, call: Call) -> Sequence[Piece]:
        """A call that is an argument twice is made once."""
        if call not in self._made:
            self._made[call] = self.statement(call, [()])
        return self._made[call].targets

    def _stored(self, operand: Operand, x: Array) -> _Stored:
        launch, op = self.launch, self.launch.op
        tensors = dict(zip(launch.operands, op.operands, strict=False))
        tensor, first = tensors.get(operand.place) or x.tensor(), None
        if x.is_loaded and "float" in x.dtype and op.name == "concat":
            tensor, first = dataclasses.replace(tensor, dtype=op.results[0].dtype), x.format
        name = operand.dtype or tensor.dtype
        if name in BLOCK_FLOATS and not operand.is_tiled:
            name, first = "bfloat16", name
        return _Stored(
            dataclasses.replace(tensor, dtype=name),
            operand.is_tiled,
            first,
            operand.limit,
            operand.spacing,
        )


def _joined(parts: Sequence[Sequence[Piece]]) -> list[Piece]:
    return [piece for part in parts for piece in (", ", *part)][1:]


def _permutation(meaning: Meaning) -> tuple[int, ...]:
    own: Any = meaning
    return tuple(own.orders[0] if isinstance(meaning, Permuted) else own.params["permutation"])


def _worked_out(step: Launch | Alias | Host, given: Sequence[_Known]) -> list[_Known]:
    """Large arrays are made anew each time, so that only one is held. Small ones are kept."""

    def make() -> Sequence[Any]:
        known = {x: each.make() for x, each in zip(step.inputs, given, strict=True)}
        return outputs_of(step, known, is_exact=False)

    if all(y.size == 1 for y in step.outputs):  # such as a loop's counter, which would nest deeply
        make = functools.partial(list, make())
    paths = [each.path for each in given if each.path]
    path = paths[0] if paths else ()
    if step.meaning.name == "concatenate" and len(set(paths)) > 1:
        parts = [dict.fromkeys(keys) for keys in zip(*paths, strict=False)]
        path = tuple("_".join(keys) for keys in parts)
    elif step.meaning.name == "dynamic_slice" and path and len(given) > 1:
        path = (f"layer_{int(given[1].make())}", *path)
    is_view = isinstance(step, Alias) and step.meaning.name in ("reshape", "sharding_constraint")
    return [
        _Known(lambda place=place: make()[place], path, given[0].identity if is_view else object())  # type: ignore[misc]
        for place in range(len(step.outputs))
    ]


def _for_numpy(x: jax.Array) -> np.ndarray:
    return np.asarray(widened(x) if "float" in x.dtype.name else x)


def _add_frees(program: Program) -> None:
    """Frees each tensor after the last launch that needs it, as the plan does."""
    last: dict[Variable, Statement] = {}
    for statement in program.statements:
        used = (*statement.targets, *statement.pieces, *statement.holds)
        last |= {each: statement for each in used if isinstance(each, Variable)}
    results = [piece for piece, _ in program.results]
    for variable, statement in last.items():
        if not variable.is_input and variable not in results:
            statement.frees += (variable,)
