"""The op of a user's dataflow kernel, which `tessella.ttl` has recorded as a tile program.

Such a program is too large for a tag, so the tag names it, and only this process can price it.
"""

import functools
import uuid
import weakref
from collections.abc import Sequence
from typing import Annotated, Any

import jax
import jax.numpy as jnp
from jax.interpreters import mlir

from tessella.chips._description import Device
from tessella.chips._formats import BLOCK_FLOATS
from tessella.core import _meshes
from tessella.core._emit import emit_tagged, is_outline, placeholders
from tessella.core._evaluating import evaluated, matrices_of, pages_of
from tessella.core._op import PrimitiveOp
from tessella.core._primitive import Batched, Pair
from tessella.core._tags import MODELLED
from tessella.core._tensor import Tensor
from tessella.core.exact._chip import narrowed, widened
from tessella.errors import ClockError, UnsupportedError
from tessella.sim._batches import Steps, steps_of
from tessella.sim._checking import provenance_of
from tessella.sim._program import PagedArray, Program

_recordings: weakref.WeakValueDictionary[str, "Recording"] = weakref.WeakValueDictionary()


class Recording:
    """A program that has no race and no deadlock, and that writes all of its results."""

    def __init__(
        self,
        program: Program,
        device: Device,
        inputs: Sequence[PagedArray],
        outputs: Sequence[PagedArray],
    ) -> None:
        self.program, self.inputs, self.outputs = program, inputs, outputs
        self._run = provenance_of(program, device, inputs)
        self._results = list(map(self._run.result, outputs))
        self.key = uuid.uuid4().hex
        _recordings[self.key] = self

    @functools.cached_property
    def steps(self) -> Steps:
        return steps_of(self._run, self._results)


class Dataflow(PrimitiveOp, kw_only=True):
    kind, strategy, primitive_name = "dataflow", "ttl", "ttl_call"
    has_large_programs = True
    name: Annotated[str, "name"]
    device: Annotated[Device, "device"]
    operands: Annotated[tuple[Tensor, ...], "operands"]
    results: Annotated[tuple[Tensor, ...], "results"]
    key: Annotated[str, "key"]

    def __post_init__(self) -> None:
        """An op keeps its recording alive, for as long as a jaxpr or a report has the op."""
        object.__setattr__(self, "_kept", _recordings.get(self.key))

    def __repr__(self) -> str:
        return f"{self.name} on {self.device}"

    @property
    def recording(self) -> Recording:
        if self.key not in _recordings:
            raise ClockError(
                f"cannot count cycles: an export does not hold the threads of {self.name}; "
                "profile the function itself"
            )
        return _recordings[self.key]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.results[0].shape

    @property
    def dtype(self) -> str:
        return self.results[0].dtype

    @property
    def best_bits(self) -> str:
        return MODELLED

    def programs(self) -> list[Program]:
        return [self.recording.program]

    def way_out(self) -> str:
        return "use smaller arrays"

    def check(self, *avals: Any) -> None:
        """It was checked when it was recorded."""

    def result_types(self, *avals: Any) -> list[Any]:
        like = avals[0] if avals else jax.core.ShapedArray((), jnp.float32)
        return [
            like.update(
                shape=y.shape,
                dtype=jnp.dtype(_held_in(y)),
                sharding=like.sharding.update(spec=jax.P(*[None] * len(y.shape))),
                weak_type=False,
            )
            for y in self.results
        ]

    def tag(self, ctx: mlir.LoweringRuleContext) -> Any:
        return super().tag(ctx) if ctx.avals_in else self

    def lower(self, ctx: mlir.LoweringRuleContext, *args: Any) -> Any:
        if is_outline(ctx):
            return emit_tagged(ctx, args, self.tag(ctx), lambda *_: placeholders(ctx))
        return super().lower(ctx, *args)

    def values(self, *operands: jax.Array) -> list[jax.Array]:
        recording = self.recording
        pages = [
            pages_of(widened(x).reshape(_matrices(tensor)), tensor)
            for x, tensor in zip(operands, recording.inputs, strict=True)
        ]
        made = zip(evaluated(recording.steps, pages), recording.outputs, self.results, strict=True)
        results = [
            narrowed(matrices_of(own, tensor, _matrices(tensor)), _held_in(y)).reshape(y.shape)
            for own, tensor, y in made
        ]
        return _meshes.varying_alike([*results, *operands])[: len(results)]

    def batched(self, operands: Sequence[Any], dims: Sequence[Any]) -> Batched:
        """Each member is a launch, since the threads were written for one."""
        pairs = list(zip(operands, dims, strict=True))

        def member(mapped: list[Any]) -> list[jax.Array]:
            own = iter(mapped)
            return self.bind(*(x if dim is None else next(own) for x, dim in pairs))

        moved = [jnp.moveaxis(x, dim, 0) for x, dim in pairs if dim is not None]
        return jax.lax.map(member, moved), [0] * len(self.results)

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any]) -> Pair:
        raise UnsupportedError(
            f"{self.name} has no derivative; give it one with jax.custom_vjp, whose backward "
            "function may be another ttl.call"
        )


def _held_in(result: Tensor) -> str:
    return "float32" if result.dtype in BLOCK_FLOATS else result.dtype


def _matrices(tensor: PagedArray) -> tuple[int, int, int]:
    return tensor.groups, tensor.rows, tensor.width
