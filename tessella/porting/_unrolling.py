"""Follows a plan on the example's arrays, and writes down each ttnn call that it makes."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tessella.chips._formats import BLOCK_FLOATS
from tessella.compiler.plan._evaluating import outputs_of
from tessella.compiler.plan._ir import Alias, Branch, Free, Host, Launch, Loop, Step
from tessella.core._meaning import Stored
from tessella.core._stored import Array
from tessella.core._tags import TTSIM
from tessella.core._tensor import Tensor
from tessella.core._timing import cycles_of
from tessella.core._ttnn_calls import Operand
from tessella.core.exact._chip import widened
from tessella.errors import UnsupportedError
from tessella.porting import _host
from tessella.porting._calls import CallWriter, Tensors, Wanted
from tessella.porting._capture import Captured
from tessella.porting._checksums import checksum
from tessella.porting._refusals import check_indices, check_portable, check_width, refusal
from tessella.porting._sources import FromInput, Known, OnChip, OnHost, Source, worked_out
from tessella.porting._statements import Piece, Program, Statement, Variable, joined
from tessella.porting._weights import Weights, rounded
from tessella.porting.kernels._file import Kernels
from tessella.profiling._sites import scope_of

_MOST_STATEMENTS = 100_000
_COMPARISONS = ("compare", "maximum", "minimum", "clamp")


class Unrolled(NamedTuple):
    program: Program
    inputs: list[np.ndarray]
    expected: list[np.ndarray]
    inexact: list[str]
    """The kernels whose bits are not known to be ttsim's."""
    seconds: float
    """The prediction for one call."""


def unrolled(call: Captured, weights: Weights) -> Unrolled:
    check_portable(call.plan)
    # StableHLO has 64-bit integers whatever JAX's flag says, and no rules of promotion.
    with jax.enable_x64(True), jax.numpy_dtype_promotion("standard"):
        return _Unroller(call, weights).whole()


class _Unroller:
    def __init__(self, call: Captured, weights: Weights) -> None:
        self._call, self._program = call, Program([], [], [], [], [], Kernels(), {})
        self._sources: dict[Array, Source] = {}
        self._tensors = Tensors(self._program, weights, self._sources, call.plan.device)
        self._values: dict[Array, Any] = {}
        """The example's values of the arrays that are not known at loading."""
        self._inexact: set[str] = set()
        self._unrounded: set[Array] = set()
        """What the plan has widened, and whose values have more bits than the card has left."""
        self._guard_cycles = 0.0

    def whole(self) -> Unrolled:
        plan, inputs = self._call.plan, self._inputs()
        self._steps(plan.steps)
        results = [plan.results[place] for place in self._call.results]
        self._program.results.extend(map(self._result, results))
        expected = [_for_numpy(jnp.asarray(self._value(y), y.dtype)) for y in results]
        _add_frees(self._program)
        seconds = self._call.seconds + self._guard_cycles / plan.device.clock_hz
        return Unrolled(self._program, inputs, expected, sorted(self._inexact), seconds)

    def _inputs(self) -> list[np.ndarray]:
        """Notes the arguments. If one parameter has all the weights, their keys leave it out."""
        arguments = list(zip(self._call.plan.arguments, self._call.arguments, strict=True))
        parameters = {given.path[0] for x, given in arguments if x.is_weight and given.path}
        inputs: list[np.ndarray] = []
        for x, (value, path) in arguments:
            make = functools.partial(jnp.asarray, value, x.dtype)
            if x.is_weight:
                keys = path[1:] if len(parameters) == 1 and len(path) > 1 else path
                self._sources[x] = Known(make, keys, x)
            else:
                self._sources[x], self._values[x] = FromInput(len(inputs), ""), make()
                self._program.inputs.append(Variable("_".join(path) or "constant", x.shape))
                inputs.append(_for_numpy(self._values[x]))
        return inputs

    def _value(self, x: Array) -> Any:
        source = self._sources[x]
        return source.make() if isinstance(source, Known) else self._values[x]

    def _evaluate(self, step: Step) -> None:
        made = outputs_of(step, {x: self._value(x) for x in step.inputs}, is_exact=False)
        self._values |= dict(zip(step.outputs, made, strict=True))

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

    # Control flow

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
        if not isinstance(index := self._sources[branch.inputs[0]], Known):
            raise refusal(branch, "data decides which is taken; use jnp.where")
        place = int(index.make())
        body = branch.bodies[place if 0 <= place < len(branch.bodies) else -1]
        self._steps(body.steps)
        self._pass_on(body.results, branch.outputs)

    # The host's steps

    def _without_launch(self, step: Launch | Alias | Host) -> None:
        sources = [self._sources[x] for x in step.inputs]
        known = [each for each in sources if isinstance(each, Known)]
        if len(known) == len(sources):
            self._sources.update(zip(step.outputs, worked_out(step, known), strict=True))
            return
        self._evaluate(step)
        is_slice = step.meaning.name == "dynamic_slice"
        starts = [x.make() if isinstance(x, Known) else None for x in sources[1:] if is_slice]
        for x, y in zip(step.inputs, step.outputs, strict=False):
            source, text = self._sources[x], _host.view_text(step, x, y, starts)
            if text is None or step.meaning.name == "cast":
                check_width(step)
                if self._misses_rounding(x, y, is_view=text is not None):
                    self._inexact.add(step.meaning.name)
            if text is None:
                before, after = _host.arithmetic_text(step)
                operands = joined([self._on_host(step, each) for each in step.inputs])
                source = OnHost((before, *operands, after))
            elif isinstance(source, OnHost):
                source = OnHost((*source.pieces, text))
            elif not isinstance(source, Known):
                source = source._replace(text=source.text + text)
            self._sources[y] = source

    def _misses_rounding(self, x: Array, y: Array, *, is_view: bool) -> bool:
        """Returns whether a step of the host rounds to y's dtype, and the port does not."""
        if not is_view or y.dtype not in ("float16", "bfloat16"):
            return y.dtype == "float16"
        # Otherwise the upload rounds it, which a single number is spared.
        is_dropped = y.dtype == "float16" or y.format == "float32" or x.stored.size == 1
        before, after = self._value(x), self._values[y]
        return is_dropped and not np.array_equal(_for_numpy(before), _for_numpy(after))

    def _on_host(self, step: Step, x: Array) -> Sequence[Piece]:
        """Returns the text for one of the few numbers that the host computes with."""
        source, shaped = self._sources[x], f".reshape({x.extent})"
        if isinstance(source, Known):
            return [_host.literal(source.make(), x)]
        if isinstance(source, OnHost):
            return [*source.pieces, shaped]
        piece, text = self._whole(step, x)
        return ["harness.to_numpy(", piece, f"){text}{shaped}"]

    def _whole(self, step: Step, x: Array, *, is_exact: bool = False) -> tuple[Piece, str]:
        """Returns a tensor, and the text that makes the array's elements of its download."""
        if isinstance(source := self._sources[x], OnChip):
            return source
        is_rounded = isinstance(source, Known) or (
            isinstance(source, FromInput) and x.stored.size > 1
        )
        name = "float32" if "float" in x.dtype and (is_exact or not is_rounded) else x.format
        wanted = Wanted((1, 1, *x.extent), Tensor(x.shape, name))
        return self._tensors.of(step, x, wanted, ("number",))[0], ""

    def _result(self, y: Array) -> tuple[Piece, str]:
        """What is known at loading has its values already, as does an argument as it came."""
        is_exact = isinstance(self._sources[y], Known) or y in self._call.plan.arguments
        piece, text = self._whole(Step(inputs=()), y, is_exact=is_exact)
        cast = "" if "float" in y.dtype else f".astype({_host.numpy_type(y.dtype)})"
        return piece, f"{text}.reshape({y.shape}){cast}"

    # Launches

    def _launch(self, launch: Launch) -> None:
        statements, scope = self._program.statements, scope_of(launch.site) if launch.site else ()
        if len(statements) > _MOST_STATEMENTS:
            raise UnsupportedError(
                f"a port has at most {_MOST_STATEMENTS:,} calls; port the body of the longest loop"
            )
        self._evaluate(launch)
        if launch.meaning.name == "gather":
            self._check_lookup(launch)
        writer = CallWriter(self._tensors, launch, tuple(scope))
        first, outputs = len(statements), iter(launch.outputs)
        for call in launch.calls():
            made = {next(outputs): result.shape for result in call.results}
            shapes = [writer.shape(shape, math.prod(y.extent)) for y, shape in made.items()]
            statement = writer.statement(call, shapes)
            statement.checksums = tuple(checksum(launch, y, self._values[y]) for y in made)
            self._sources.update(zip(made, map(OnChip, statement.targets), strict=True))
        pieces = (piece for each in statements[first:] for piece in (*each.pieces, *each.targets))
        statements[-1].holds = tuple(each for each in pieces if isinstance(each, Variable))
        self._inexact |= {op.name for op in launch.kernels if op.rounds and op.known_bits != TTSIM}
        gap = launch.op.device._costs.launch_gap
        self._guard_cycles += sum(cycles_of(op) + gap for op in launch.op.guards())
        if launch.op.name == "cast" and isinstance(launch.meaning, Stored):
            x, value = launch.inputs[0], self._value(launch.inputs[0])
            is_lost = x.stored in self._unrounded or (
                "float" in x.dtype and not np.array_equal(rounded(value, x.format), value, True)
            )
            self._unrounded.update(launch.outputs * is_lost)
        if self._reads_other_values(launch):
            self._inexact.add(launch.op.name)

    def _check_lookup(self, launch: Launch) -> None:
        parts = (part for call in launch.calls() for part in call.parts())
        indices = next(each for each in parts if isinstance(each, Operand) and each.limit)
        x = launch.inputs[indices.place]
        wraps = indices.wraps and not isinstance(self._sources[x], OnChip)
        check_indices(launch, self._value(x), wraps=wraps)

    def _reads_other_values(self, launch: Launch) -> bool:
        """Returns whether the card has an operand rounded before the chip's values round it.

        Those round an argument where a kernel first computes with it. That comes to the same,
        unless it is compared first, or is moved or selected into other blocks of a block float, or
        a kernel that keeps its own dtypes reads it.
        """
        given = [x for x in launch.inputs if "float" in x.dtype and x.scalar is None]
        if not launch.can_move and any(x.stored in self._unrounded for x in given):
            return True
        is_ordering = launch.meaning.attributes().get("direction") in ("LT", "LE", "GT", "GE")
        is_rounded = launch.op.name in _COMPARISONS and not is_ordering
        if is_rounded and any(x.format != "float32" for x in given):
            numbers = [x.scalar for x in launch.inputs if x.scalar is not None]
            if not _are_bfloat16(np.array(numbers, np.float32)):
                return True
        # The table of a lookup is in bfloat16, unless it is a weight that is split into parts.
        if launch.op.name == "gather" and getattr(launch.op, "parts", 1) == 1:
            is_wide = launch.settings.activations in (None, "float32")
            if is_wide and not _are_bfloat16(self._value(launch.outputs[0])):
                return True
        if launch.op.name == "compare":
            values = ((self._value(x), x.format) for x in given)
            return not all(np.array_equal(rounded(*each), each[0]) for each in values)
        if launch.op.kind == "elementwise" and not launch.bound and given:
            made = ((self._value(y), y.format) for y in launch.outputs if y.format in BLOCK_FLOATS)
            return not all(np.array_equal(rounded(*each), each[0]) for each in made)
        asked = launch.settings.activations
        uploaded = (x for x in given if isinstance(self._sources[x], FromInput))
        is_wider = any(x.format != asked for x in uploaded)
        return is_wider and asked in BLOCK_FLOATS and not launch.op.rounds


def _are_bfloat16(x: Any) -> bool:
    return np.array_equal(rounded(x, "bfloat16"), x, equal_nan=True)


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
