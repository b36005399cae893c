"""From the arguments of a user's row kernel to its primitive, and back to placed results."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tessella.arrays import _placement as placement
from tessella.chips._description import Device, DeviceLike
from tessella.core._arguments import checked_choice, checked_flag
from tessella.core._arrays import as_array, check_type
from tessella.errors import UnsupportedError, _ArgumentError
from tessella.numerics._expression import Extent, Node, full, operand, to_formula
from tessella.ops.row_kernel._op import RowKernel
from tessella.ops.rows._binding import bound, full_operand, with_homes
from tessella.ops.rows._op import STRATEGIES, typed


def row_kernel(
    label: str,
    body: Callable[[Mapping[str, Node]], list[Node]],
    given: Mapping[str, Any],
    *,
    strategy: Any = "auto",
    device: DeviceLike = None,
    interpret: Any = False,
    sfpu_broadcast: Any = False,
) -> list[Any]:
    """`given` has the arrays by the user's names, x first. `body` makes results of their nodes."""
    (first, x), *others = given.items()
    chip = placement.common_device(given.items(), device)
    placement.check_same_tiles(
        {"x": x} | {name if name != "x" else "x ": each for name, each in others}
    )
    if name := next((name for name, each in given.items() if placement.block_float_of(each)), None):
        raise UnsupportedError(
            f"{name} is {given[name].data_format}, and a row kernel takes no block float; convert "
            "it with grid_put(..., data_format=jnp.bfloat16) first"
        )
    arrays = {"x": full_operand(first, x, chip)}
    shape = arrays["x"].shape
    is_column = {name: _is_per_column(name, each, shape) for name, each in others}
    has_own = any(placement.is_on_tiles(each) and is_column[name] for name, each in others)
    groups = shape[: x._tile_axis + 1] if has_own else ()
    for i, (name, each) in enumerate(others, 1):
        kind = "column" if is_column[name] else "full"
        arrays[f"{kind} {i}"] = _operand(
            name, each, shape, groups if is_column[name] else None, chip
        )

    inputs = (
        operand(name, RowKernel.extent_of(name), array.dtype.name) for name, array in arrays.items()
    )
    nodes = body(dict(zip(given, inputs, strict=True)))
    results = {
        f"{'row' if node.extent == Extent.PER_ROW else 'result'} {i}": node
        for i, node in enumerate(nodes)
    }
    call = RowKernel(
        inputs=typed(arrays),
        outputs=tuple((name, _dtype(node, arrays["x"], chip)) for name, node in results.items()),
        group_axes=len(groups),
        tiles=x.tiles if placement.is_on_tiles(x) else None,
        tile_axis=x._tile_axis if placement.is_on_tiles(x) else 0,
        strategy=checked_choice("strategy", strategy, ("auto", *STRATEGIES)),
        device=chip,
        interpret=checked_flag("interpret", interpret),
        sfpu_broadcast=checked_flag("sfpu_broadcast", sfpu_broadcast),
        label=label,
        formula=to_formula({n: _stored(node) for n, node in results.items()}),
    )
    configs = {
        name: placement.result_config(x, None, keeps_shape=RowKernel.extent_of(name) == Extent.FULL)
        for name in results
    }
    # An operand that was broadcast is no longer where it was placed.
    placed = {
        name: each if name.startswith("column") or np.shape(each) == shape else arrays[name]
        for name, each in zip(arrays, given.values(), strict=True)
    }
    outputs = bound(with_homes(call, placed, configs, jax.typeof(arrays["x"])), arrays)
    return [
        placement.placed_like(x, *each, chip)
        for each in zip(outputs, configs.values(), strict=True)
    ]


def _is_per_column(name: str, given: Any, shape: tuple[int, ...]) -> bool:
    own = as_array(name, given).shape
    row = own[given._tile_axis + 1 :] if placement.is_on_tiles(given) else own
    return own != shape and all(size == 1 for size in row[:-1])


def _operand(
    name: str, given: Any, shape: tuple[int, ...], groups: tuple[int, ...] | None, chip: Device
) -> jax.Array:
    """With the shape of x, or as a row for each of the `groups`."""
    array = as_array(name, given)
    array = array.astype(jnp.float32) if array.dtype == bool else array
    check_type(name, array, chip)
    if placement.is_on_tiles(given):  # its tile axis lines up with that of x
        shard = array.ndim - given._shard_rank
        array = jnp.expand_dims(array, range(shard, shard + len(shape) - array.ndim))
    sizes = zip(array.shape[::-1], shape[::-1], strict=False)
    if array.ndim > len(shape) or any(size not in (1, wanted) for size, wanted in sizes):
        raise _ArgumentError(
            f"{name} has shape {np.shape(given)}, which does not broadcast to the first array's, "
            f"{shape}; reshape it, or put the largest array first"
        )
    if groups is None:
        return array if array.shape == shape else jnp.broadcast_to(array, shape)
    own_groups = array.shape[: len(groups)] if placement.is_on_tiles(given) else ()
    row = array.reshape(*own_groups, *array.shape[-1:] or (1,))
    return jnp.broadcast_to(row, (*groups, shape[-1]))


def _dtype(node: Node, x: jax.Array, chip: Device) -> str:
    """x's, unless the result ends with an `astype`."""
    return chip._checked_dtype("astype", node.dtype) if node.operation == "round" else x.dtype.name


def _stored(node: Node) -> Node:
    node = node.arguments[0] if node.operation == "round" else node  # storing rounds it
    return node if node.extent == Extent.PER_ROW else full(node)
