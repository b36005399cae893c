"""Writes a launch's ttnn calls as statements, with the weights and the inputs that they read."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from tessella.chips._description import Device
from tessella.chips._formats import BLOCK_FLOATS
from tessella.compiler.plan._ir import Launch, Step
from tessella.core._stored import Array
from tessella.core._tensor import Tensor
from tessella.core._ttnn_calls import ANY_SHAPE, Argument, Call, Loaded, Operand, Pages, Shape
from tessella.core._ttnn_text import dtype_text, memory_config
from tessella.core.exact._chip import widened
from tessella.porting._refusals import refusal
from tessella.porting._sources import FromInput, Known, OnHost, Source
from tessella.porting._statements import Path, Piece, Program, Statement, Variable, joined
from tessella.porting._weights import Weights, rounded


class Wanted(NamedTuple):
    """How a call wants an array."""

    shape: Shape
    tensor: Tensor
    """It has the format and the memory."""
    is_tiled: bool = True
    rounded_to: str | None = None
    """A format that a weight's values are rounded to first."""
    limit: int | None = None
    wraps: bool = False
    spacing: tuple[int, int] | None = None


class Tensors:
    """Gives the text for each array as a ttnn tensor, and loads or uploads it if need be."""

    def __init__(
        self, program: Program, weights: Weights, sources: Mapping[Array, Source], device: Device
    ) -> None:
        self.program, self._weights, self._sources, self._device = program, weights, sources, device
        self._uploaded: dict[tuple[int, str], Variable] = {}

    def of(self, step: Step, x: Array, wanted: Wanted, name: Path) -> list[Piece]:
        """`name` is the scope of the step, and then what it calls the array."""
        source, shape = self._sources[x], wanted.shape
        if isinstance(source, Known):
            return [self._weight(source, x, wanted, name)]
        if isinstance(source, FromInput):
            return [self._input(source, x, wanted)]
        if isinstance(source, OnHost):
            before, after = self._uploading(x, wanted)
            made = Variable(name[-1], shape)
            statement = Statement((made,), (*before, *source.pieces, after), name[:-1], "to_device")
            self.program.statements.append(statement)
            return [made]
        held = source.variable
        pages = [Pages.of(each, is_tiled=wanted.is_tiled) for each in (held.shape, shape)]
        is_view = pages[0] == pages[1] and math.prod(held.shape) == math.prod(shape)
        if source.text or not is_view or x.stored.is_tiled != wanted.is_tiled:
            raise refusal(
                step,
                f"it needs as {list(shape)} what is stored as {list(held.shape)}; place no array "
                "yourself, and slice no activation inside a loop",
            )
        return [held] if held.shape == shape else ["ttnn.reshape(", held, f", {shape})"]

    def _weight(self, source: Known, x: Array, wanted: Wanted, name: Path) -> Path:
        def make() -> Any:
            value = jnp.asarray(source.make())
            value = (
                value[tuple(map(slice, x.extent))] if math.prod(wanted.shape) < x.size else value
            )
            value = value.astype(jnp.int32) % wanted.limit if wanted.limit else value
            value = rounded(value, wanted.rounded_to) if wanted.rounded_to else value
            return value.reshape(wanted.shape)

        key, tensor = (source.identity, x.is_broadcast and x.extent, wanted), wanted.tensor
        layout = "tiled" if wanted.is_tiled else "row_major"
        path = self._weights.add(key, source.path or name, make, tensor.dtype, layout)
        if tensor.home or tensor.in_banks:
            self.program.weight_memory[path] = memory_config(tensor, self._device)
        return path

    def loaded(self, launch: Launch, loaded: Loaded, name: Path) -> Path:
        sources = [self._sources[launch.inputs[place]] for place in loaded.places]
        known = [each for each in sources if isinstance(each, Known)]
        if len(known) < len(sources):
            raise refusal(
                launch,
                f"its {loaded.name} must be known when the model is loaded; make it of weights "
                "alone, and name those with weight_argnums",
            )

        def make() -> Any:
            values = (jnp.asarray(each.make()) for each in known)
            return loaded.make(*(widened(x) if "float" in x.dtype.name else x for x in values))

        layout = "host" if loaded.is_on_host else "tiled" if loaded.is_tiled else "row_major"
        path = next((each.path for each in known if each.path), name)
        key = launch.meaning.core, launch.op, loaded.name, *(each.identity for each in known)
        return self._weights.add(key, path, make, loaded.dtype, layout)

    def _input(self, source: FromInput, x: Array, wanted: Wanted) -> Variable:
        before, after = self._uploading(x, wanted)
        after = source.text + after
        if (source.place, after) not in self._uploaded:
            variable = Variable(self.program.inputs[source.place].hint, wanted.shape, is_input=True)
            self._uploaded[source.place, after] = variable
            self.program.uploads.append((variable, source.place, "".join(before), after))
        return self._uploaded[source.place, after]

    def _uploading(self, x: Array, wanted: Wanted) -> tuple[list[str], str]:
        """Returns the text before and after a NumPy array that has the elements of x's extent."""
        before, after, tensor = "", "", wanted.tensor
        if math.prod(wanted.shape) > math.prod(x.extent):
            before, after = "np.broadcast_to(", f".reshape{x.extent or (1,)}, {x.shape})"
        if wanted.limit:
            option = "" if wanted.wraps else ", wraps=False"
            before, after = f"harness.indices({before}", f"{after}, {wanted.limit}{option})"
        options = [dtype_text(tensor.dtype)]
        if not wanted.is_tiled:
            options.append("ttnn.ROW_MAJOR_LAYOUT")
        if tensor.home or tensor.in_banks:
            options.append(f"memory_config={memory_config(tensor, self._device)}")
        after += f".reshape{wanted.shape}"
        if wanted.spacing:
            channels, padded = wanted.spacing
            before, after = f"harness.pixels({before}", f"{after}, {channels}, {padded})"
        after += f", {', '.join(options)})"
        return ["harness.to_device(", "device", f", {before}"], after


class CallWriter:
    """Writes the statements of one launch."""

    def __init__(self, tensors: Tensors, launch: Launch, scope: Path) -> None:
        self._tensors, self._launch, self._scope = tensors, launch, scope
        self._nested: dict[Call, Statement] = {}

    def shape(self, asked: Shape, size: int) -> Shape:
        """A shape that the call leaves open follows that of its result."""
        if asked[0] >= 0:
            return asked
        made = self._launch.outputs[0].stored
        width = math.prod((made.matrix or made.extent)[-1:]) if asked == ANY_SHAPE else asked[-1]
        return Pages(width, made.matrix_rows).shape(size)

    def statement(self, call: Call, shapes: Sequence[Shape]) -> Statement:
        kernel = call.function if call.generated else call.function.rpartition(".")[2]
        targets = tuple(Variable(kernel, shape) for shape in shapes)
        statement = Statement(targets, self._call(call), self._scope, kernel)
        self._tensors.program.statements.append(statement)
        return statement

    def _call(self, call: Call) -> tuple[Piece, ...]:
        definitions = self._tensors.program.definitions
        given = map(str.strip, call.definition.split("\n\n\n"))
        definitions += [each for each in given if each and each not in definitions]
        named = ([f"{key}=", *self._argument(value)] for key, value in call.keywords.items())
        function = call.function
        if call.generated:
            function = f"kernels.{self._tensors.program.kernels.name_of(call.generated)}"
        return f"{function}(", *joined([*map(self._argument, call.arguments), *named]), ")"

    def _argument(self, argument: Argument) -> Sequence[Piece]:
        if isinstance(argument, str):
            return [argument]
        if isinstance(argument, list):
            return ["[", *joined(list(map(self._argument, argument))), "]"]
        if isinstance(argument, Call) and argument.is_view:
            return self._call(argument)
        if isinstance(argument, Call):
            if argument not in self._nested:  # one that is an argument twice is made once
                self._nested[argument] = self.statement(argument, [()])
            return self._nested[argument].targets
        name = *self._scope, argument.name
        if isinstance(argument, Loaded):
            return [self._tensors.loaded(self._launch, argument, name)]
        x = self._launch.inputs[argument.place]
        tensor = self._tensors.of(self._launch, x, self._wanted(argument, x), name)
        if argument.place in self._launch.cleared:
            return ["ttnn.fill_implicit_tile_padding(", *tensor, ", 0.0)"]
        return tensor

    def _wanted(self, operand: Operand, x: Array) -> Wanted:
        op, shape = self._launch.op, self.shape(operand.shape, operand.size_of(x))
        if op.kind == "copy" and operand.shape == ANY_SHAPE and x.is_loaded and x.is_broadcast:
            # A copy broadcasts nothing, so the constant is loaded as large as the result.
            shape = self.shape(ANY_SHAPE, math.prod(self._launch.outputs[0].extent))
        tensors = dict(zip(self._launch.operands, op.operands, strict=False))
        tensor, first = tensors.get(operand.place) or x.tensor(), None
        name = operand.dtype or tensor.dtype
        if x.is_loaded and "float" in x.dtype and op.name == "concat":
            name, first = op.results[0].dtype, x.format
        if name in BLOCK_FLOATS and not operand.is_tiled:
            name, first = "bfloat16", name
        tensor = dataclasses.replace(tensor, dtype=name)
        return Wanted(
            shape, tensor, operand.is_tiled, first, operand.limit, operand.wraps, operand.spacing
        )
