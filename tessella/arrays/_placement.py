"""The rules for which device and tiles a call's operands put it on."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeGuard

import jax

from tessella.arrays._tile_sharded import TileShardedArray, describe_tiles
from tessella.chips import _catalog
from tessella.chips._catalog import DeviceLike
from tessella.chips._description import Device
from tessella.errors import PlacementError


def is_placed(value: object) -> TypeGuard[TileShardedArray]:
    return isinstance(value, TileShardedArray)


def common_device(operands: Iterable[tuple[str, Any]], device: DeviceLike) -> Device:
    """The device that the placed operands and `device` agree on, else the default."""
    claims = [(f"{name} is on", x.device) for name, x in operands if is_placed(x)]
    if device is not None:
        claims.append(("the call asks for", _catalog.device(device)))
    if not claims:
        return _catalog.device()
    first_claim, first = claims[0]
    for claim, other in claims:
        if other != first:
            raise PlacementError(
                f"{first_claim} {first} but {claim} {other}; use one device for all, as in "
                f"tile_put_sharded(array, tiles, device={first.name!r})"
            )
    return first


def device_of(tree: Any, device: DeviceLike) -> Device:
    """The `common_device` of a pytree's arrays."""
    leaves = jax.tree.leaves(tree, is_leaf=is_placed)
    return common_device(((f"argument {i}", leaf) for i, leaf in enumerate(leaves)), device)


def check_same_tiles(operands: Mapping[str, Any]) -> None:
    """Placed operands must be where `x` is. The host copies plain ones there."""
    x = operands["x"]
    for name, operand in operands.items():
        if not is_placed(operand):
            continue
        tiles = describe_tiles(operand.tiles)
        if not is_placed(x):
            raise PlacementError(
                f"{name} is on tiles {tiles} but x is a plain array; "
                f"place x with tile_put_sharded, or pass {name} as a plain array"
            )
        if operand.tiles != x.tiles:
            raise PlacementError(
                f"{name} is on tiles {tiles} but x is on {describe_tiles(x.tiles)}; "
                f"move it with tile_put_sharded({name}, x.tiles)"
            )
