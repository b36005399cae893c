"""The rules for which device and tiles a call's operands put it on."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeGuard

import jax

from tessella.arrays._grid_sharded import GridShardedArray
from tessella.arrays._memory_config import DRAM_MEMORY_CONFIG, MemoryConfig, checked_config
from tessella.arrays._placed import PlacedArray
from tessella.arrays._tile_sharded import TileShardedArray, describe_tiles
from tessella.chips import _catalog
from tessella.chips._description import Device, DeviceLike
from tessella.chips._formats import BlockFloat
from tessella.errors import PlacementError


def is_placed(value: object) -> TypeGuard[PlacedArray]:
    return isinstance(value, PlacedArray)


def is_on_tiles(value: object) -> TypeGuard[TileShardedArray]:
    return isinstance(value, TileShardedArray)


def plain_arrays(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.array if is_placed(x) else x, tree, is_leaf=is_placed)


def common_device(operands: Iterable[tuple[str, Any]], device: DeviceLike) -> Device:
    """The device that the placed operands and `device` agree on, else the default."""
    claims = [(f"{name} is on", x.device) for name, x in operands if is_placed(x)]
    if device is not None:
        claims.append(("the call asks for", _catalog.device(device)))
    if not claims:
        return _catalog.device()
    first_claim, first = next((each for each in claims if each[1]._system), claims[0])
    for claim, other in claims:
        if not other._agrees_with(first):
            raise PlacementError(
                f"{first_claim} {first} but {claim} {other}; use one device for all, as in "
                f"tile_put_sharded(..., device={first._full_name!r}) or grid_put"
            )
    return first


def device_of(tree: Any, device: DeviceLike) -> Device:
    """The `common_device` of a pytree's arrays."""
    leaves = jax.tree.leaves(tree, is_leaf=is_placed)
    return common_device(((f"argument {i}", leaf) for i, leaf in enumerate(leaves)), device)


def check_same_tiles(operands: Mapping[str, Any]) -> None:
    """Operands on tiles must be where `x` is. Those on a grid are read wherever they are."""
    x = operands["x"]
    for name, operand in operands.items():
        if not is_placed(operand) or not (is_on_tiles(x) or is_on_tiles(operand)):
            continue
        if not is_on_tiles(operand):
            raise PlacementError(
                f"{name} is {operand._whereabouts} but x is {x._whereabouts}; pass {name}.array"
            )
        if not is_on_tiles(x):
            raise PlacementError(
                f"{name} is {operand._whereabouts} but x is "
                f"{x._whereabouts if is_placed(x) else 'a plain array'}; "
                f"place x with tile_put_sharded, or pass {name} as a plain array"
            )
        if operand.tiles != x.tiles:
            raise PlacementError(
                f"{name} is {operand._whereabouts} but x is on {describe_tiles(x.tiles)}; "
                f"move it with tile_put_sharded({name}, x.tiles)"
            )


def placed_like(
    x: Any, values: jax.Array, memory_config: MemoryConfig | None, device: Device
) -> Any:
    """A result of x's kind and format."""
    return placed_as(x, values, memory_config, device, block_float_of(x))


def placed_as(
    x: Any,
    values: jax.Array,
    config: MemoryConfig | None,
    device: Device,
    block_float: BlockFloat | None,
) -> Any:
    """A plain result is in interleaved DRAM, so another config or a block float places it."""
    if is_on_tiles(x):
        return x._holding(values)
    if not block_float and (config is None or (config == DRAM_MEMORY_CONFIG and not is_placed(x))):
        return values
    rank = values.ndim - (x._batch_axes if isinstance(x, GridShardedArray) else 0)
    return GridShardedArray._unchecked(
        values, config or DRAM_MEMORY_CONFIG, device, rank, block_float
    )


def block_float_of(x: Any) -> BlockFloat | None:
    return x._block_float if isinstance(x, GridShardedArray) else None


def result_config(x: Any, asked: Any, *, keeps_shape: bool = True) -> MemoryConfig | None:
    """Where a result goes: as asked, else where x is, unless x's shards have the wrong shape."""
    if asked is not None:
        if is_on_tiles(x):
            raise PlacementError(
                f"x is {x._whereabouts}, and so is the result; leave out memory_config, or pass "
                "x.array"
            )
        return checked_config(asked)
    if not isinstance(x, GridShardedArray):
        return None
    config = x.memory_config
    return config if keeps_shape or not config.is_sharded() else DRAM_MEMORY_CONFIG
