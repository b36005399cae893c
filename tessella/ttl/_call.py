"""Makes a JAX function of an operation."""

import functools
import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from tessella.arrays import _placement as placement
from tessella.arrays._grid_sharded import GridShardedArray
from tessella.arrays._placed import PlacedArray
from tessella.chips._description import Device, DeviceLike
from tessella.core import _meshes
from tessella.core._arrays import as_array, check_type, home_beside
from tessella.core._tensor import Tensor as Stored
from tessella.errors import PlacementError, UnsupportedError, _ArgumentError
from tessella.ops.dataflow._op import Dataflow
from tessella.ttl._operations import Operation
from tessella.ttl._recording import recorded
from tessella.ttl._tensors import Tensor
from tessella.ttl._threads import MOST_PAGES

_ARRAYS = jax.Array | np.ndarray | jax.ShapeDtypeStruct | PlacedArray


def call(operation: Operation, out_shape: Any, device: DeviceLike = None) -> Callable[..., Any]:
    """Returns a JAX function that launches a `ttl.operation`, as `pallas_call` does a kernel.

    The function takes the operation's inputs. Arguments that are not arrays are handed on as they
    are. Each call records the threads and checks them, so errors come while it is traced.

    Args:
        operation: it takes the inputs, and then the outputs.
        out_shape: a `jax.ShapeDtypeStruct` or an array for the output, or a pytree of them for
            several. One that `grid_put` has placed also gives the output's memory and format.
        device: the Tensix chip; if None, that of the placed arrays, else the default device.

    Raises:
        RaceError: two threads use a page, one of them writes it, and nothing orders them.
        DeadlockError: some threads wait for ever.
        TileMemoryError: a block is misused, a result is left unwritten, or the buffers pass L1.
    """
    if not isinstance(operation, Operation):
        raise _ArgumentError(f"{operation!r} is no operation; decorate it with @ttl.operation()")
    outputs, tree = jax.tree.flatten(out_shape, is_leaf=placement.is_placed)
    if not outputs or not all(isinstance(each, _ARRAYS) for each in outputs):
        raise _ArgumentError(
            f"out_shape={out_shape!r}; pass a jax.ShapeDtypeStruct(shape, dtype) for each output"
        )

    @functools.wraps(operation.body, ("__module__", "__name__", "__doc__"))
    def launch(*inputs: Any, **static: Any) -> Any:
        names = _names(operation, len(inputs), len(outputs), static)
        given = dict(zip(names, (*inputs, *outputs), strict=True))
        chip = placement.common_device(given.items(), device)
        if chip.family != "tensix":
            raise UnsupportedError(f"tt-lang is for Tensix, and {chip} is an IPU; use a p150")
        operands = {
            name: as_array(name, x)
            for name, x in zip(names, inputs, strict=False)
            if isinstance(x, _ARRAYS)
        }
        tensors = {
            name: Tensor(name, _stored(name, x, operands.get(name), chip), is_result=is_result)
            for place, (name, x) in enumerate(given.items())
            if (is_result := place >= len(inputs)) or name in operands
        }
        arguments = [tensors.get(name, x) for name, x in given.items()]
        recording = recorded(
            operation, chip, list(tensors.values()), lambda: operation.body(*arguments, **static)
        )
        stored = tuple(each.stored for each in tensors.values())
        op = Dataflow(
            name=operation.body.__name__.lstrip("_"),
            device=chip,
            operands=stored[: len(operands)],
            results=stored[len(operands) :],
            key=recording.key,
        )
        results = op.bind(*_meshes.varying_alike(list(operands.values())))
        return jax.tree.unflatten(tree, map(functools.partial(_placed, chip), results, outputs))

    del launch.__wrapped__  # whose signature has the outputs too
    return launch


def _names(operation: Operation, inputs: int, outputs: int, static: dict[str, Any]) -> list[str]:
    name = operation.body.__name__
    if arrays := [key for key, value in static.items() if isinstance(value, _ARRAYS)]:
        raise _ArgumentError(f"{name} got the array {arrays[0]} by keyword; pass it by position")
    try:
        bound = inspect.signature(operation.body).bind(*range(inputs + outputs), **static)
    except TypeError as error:
        raise _ArgumentError(
            f"{name} was given {inputs} inputs and {outputs} outputs: {error}"
        ) from None

    def names() -> Iterator[str]:
        for key, value in bound.arguments.items():
            is_rest = bound.signature.parameters[key].kind == inspect.Parameter.VAR_POSITIONAL
            yield from (f"{key}[{i}]" for i in range(len(value))) if is_rest else [key]

    return list(names())[: inputs + outputs]


def _stored(name: str, x: Any, operand: jax.Array | None, chip: Device) -> Stored:
    if placement.is_on_tiles(x):
        raise PlacementError(
            f"{name} is a TileShardedArray; place it with grid_put, or pass .array"
        )
    array = operand if operand is not None else x.array if placement.is_placed(x) else x
    shape = tuple(array.shape)
    if operand is not None:
        if not shape and getattr(x, "weak_type", False):
            raise _ArgumentError(
                f"{name} is a Python number that JAX has made an array; keep it a number with "
                "functools.partial or static_argnums, or give it a dtype to make it a tensor"
            )
        check_type(name, operand, chip)
        if _meshes.cutting(jax.typeof(operand), range(len(shape))):
            raise UnsupportedError(f"{name} is sharded over chips; call it inside jax.shard_map")
    held = jax.dtypes.canonicalize_dtype(array.dtype)
    dtype = chip._checked_dtype(f"the dtype of {name}", placement.block_float_of(x) or held)
    if _meshes.is_symbolic(shape) or not math.prod(shape):
        raise _ArgumentError(f"{name} has shape {shape}; give it a fixed one with some elements")
    config = x.memory_config if isinstance(x, GridShardedArray) else None
    home = home_beside(x, name, config, chip, shape)
    stored = Stored(shape, dtype, home, matrix_rows=shape[-2] if len(shape) > 2 else 0)
    if stored.pages > MOST_PAGES // 2:
        raise UnsupportedError(
            f"{name} has {stored.pages:,} pages, and ttl.call takes {MOST_PAGES // 2:,}; call it "
            "on a part"
        )
    return stored


def _placed(chip: Device, y: jax.Array, like: Any) -> Any:
    if not isinstance(like, GridShardedArray):
        return y
    return placement.placed_as(like, y, like.memory_config, chip, placement.block_float_of(like))
