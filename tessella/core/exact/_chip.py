"""What a kernel's arithmetic is given, and how arrays enter and leave it."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tessella._frozen import Frozen
from tessella.chips._formats import BLOCK_FLOATS
from tessella.core._body import Body
from tessella.core._conversions import converted
from tessella.core.exact._products import ALU, compute_of
from tessella.numerics._block_float import round_on_host
from tessella.numerics.tensix._compute import ComputeUnits
from tessella.numerics.tensix._rounding import packed, rounded_even

if TYPE_CHECKING:
    from tessella.core._op import Op
    from tessella.core._stock import StockOp
    from tessella.core._tensor import Tensor

_Op_co = TypeVar("_Op_co", bound="Op", covariant=True)

Recipe = Callable[..., Sequence[jax.Array]]
"""Takes an `OnChip` and the operands, and gives float32 results. Equal ones are compiled once."""


class OnChip(Generic[_Op_co], Frozen):
    """A kernel as its recipe sees it."""

    op: _Op_co
    """The op, with its formats and its options settled."""
    converts: tuple[bool, ...] = ()
    """Whether the host has yet to bring each operand to its format."""
    block_axis: int = -1
    """The axis that is stored last, and so has a block float's blocks. It counts from the end."""

    def by_blocks(self, rounding: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
        """Applies a rounding that takes the blocks to be along the last axis."""
        if self.block_axis == -1 or x.ndim < -self.block_axis:
            return rounding(x)
        return jnp.moveaxis(rounding(jnp.moveaxis(x, self.block_axis, -1)), -1, self.block_axis)

    def working_format(self, first: jax.Array) -> str | None:
        """Returns the op's, for arrays that are stored with the axis of the blocks last.

        A plan's op has them so already, unlike the first operand that its recipe is given.
        """
        op, axis = self.op, self.block_axis
        if axis == -1 or not op.working_format or op.operands[0].shape[axis:] != first.shape[axis:]:
            return op.working_format

        def stored(x: "Tensor") -> "Tensor":
            if len(x.shape) < -axis:
                return x
            shape = (*x.shape[:axis], *x.shape[axis + 1 :], x.shape[axis])
            return dataclasses.replace(x, shape=shape)

        operands, results = (list(map(stored, xs)) for xs in (op.operands, op.results))
        return op.relocated(operands, results).working_format

    @property
    def is_ipu(self) -> bool:
        return bool(self.op.device.family == "ipu")

    @property
    def compute(self: "OnChip[StockOp]") -> ComputeUnits:
        return compute_of(self.op.device, self.op.phases, self.op.fp32_accumulate)

    @property
    def result_format(self) -> str:
        return str(self.op.results[-1].dtype)

    def loaded(self, operand: int, x: jax.Array) -> jax.Array:
        """Returns an operand as float32, with the values of its format."""
        if not any(self.converts[operand : operand + 1]):
            return widened(x)
        return self.by_blocks(lambda x: on_host(x, self.op.operands[operand].dtype), widened(x))

    def packed(self, dst: jax.Array) -> jax.Array:
        """Returns what Tensix's packer writes of its registers."""
        return self.by_blocks(lambda dst: packed(ALU, dst, self.result_format), dst)

    def cast(self, x: jax.Array) -> jax.Array:
        """Returns what a launch that only changes the format writes."""
        name = self.result_format
        if name in ("bfloat16", "bfloat8_b") and not self.is_ipu:  # which rounds only once
            return self.by_blocks(lambda x: widened(converted(x, name, on_device=True)), x)
        return self.stored(x)

    def stored(self, y: jax.Array) -> jax.Array:
        """Returns what is written of a result that is rounded to nearest even."""
        is_block = self.result_format in BLOCK_FLOATS
        y = on_host(y, "bfloat16" if is_block else self.result_format)
        return y if self.is_ipu else self.packed(y)


class RoundsItself(Frozen):
    """A recipe that brings its results to their format, whatever format its kernel works in."""


class Mapped(Frozen):
    recipe: Recipe
    in_axes: tuple[int | None, ...]

    def __call__(self, chip: "OnChip[Op]", *operands: jax.Array) -> Sequence[jax.Array]:
        return jax.vmap(functools.partial(self.recipe, chip), self.in_axes)(*operands)


class BoundKernel(Frozen):
    recipe: Recipe
    chip: "OnChip[Op]"
    dtypes: tuple[str, ...]
    """Those that JAX holds its results in."""

    @property
    def op(self) -> "Op":
        return self.chip.op

    @functools.partial(jax.jit, static_argnums=0)
    def __call__(self, *operands: jax.Array) -> list[jax.Array]:
        return self.values(*operands)

    def run(self, avals: tuple[Any, ...], operands: Sequence[Any]) -> list[jax.Array]:
        """Outside jit. Kernels whose options differ, but not their arithmetic, share a program."""
        return list(_run(_arithmetic(self, avals), *operands))

    def values(self, *operands: jax.Array) -> list[jax.Array]:
        with jax.numpy_rank_promotion("allow"):
            results = self._results(operands)
        # Or XLA copies each kernel into the next, and its compile time grows as depth squared.
        return list(ALU.settled(list(map(narrowed, results, self.dtypes))))

    def _results(self, operands: Sequence[jax.Array]) -> Sequence[jax.Array]:
        """A call that cannot write a narrower format than it reads is followed by a cast."""
        op, name = self.op, self.chip.working_format(operands[0])
        is_cast = name not in (None, self.chip.result_format) and "float" in self.chip.result_format
        if not (name and is_cast) or isinstance(self.recipe, RoundsItself):
            return self.recipe(self.chip, *operands)
        wide = op.relocated(op.operands, [dataclasses.replace(y, dtype=name) for y in op.results])
        made = self.recipe(dataclasses.replace(self.chip, op=wide), *operands)
        return list(map(self.chip.cast, made))


@functools.lru_cache(maxsize=4096)
def _arithmetic(kernel: BoundKernel, avals: tuple[Any, ...]) -> Body:
    return Body(jax.make_jaxpr(kernel.values)(*avals)).for_values()


@functools.partial(jax.jit, static_argnums=0)
def _run(body: Body, *operands: Any) -> list[jax.Array]:
    return body(*operands)


def widened(x: jax.Array) -> jax.Array:
    """By its bits, or XLA would skip the rounding that made it."""
    if x.dtype != jnp.bfloat16:
        return x if x.dtype == jnp.float32 else ALU.seal(x).astype(jnp.float32)
    bits = lax.bitcast_convert_type(x, np.uint16).astype(np.uint32)
    return lax.bitcast_convert_type(bits << 16, np.float32)


def narrowed(x: jax.Array, dtype: Any) -> jax.Array:
    if dtype != "bfloat16":
        return x.astype(dtype)
    bits = lax.bitcast_convert_type(rounded_even(ALU, x), np.uint32) >> 16
    return lax.bitcast_convert_type(bits.astype(np.uint16), jnp.bfloat16)


def on_host(x: jax.Array, name: str) -> jax.Array:
    """To nearest even. What is finite stays so, as a mask of float32's least value must."""
    if name in BLOCK_FLOATS:
        rounded: jax.Array = round_on_host(ALU, x, name)
        return rounded
    if jnp.dtype(name).itemsize >= 4:
        return x
    largest = np.float32(jnp.finfo(name).max)
    return widened(narrowed(jnp.where(jnp.isinf(x), x, jnp.clip(x, -largest, largest)), name))
