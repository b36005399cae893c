"""From arrays as users give them to a bound row op."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

import jax

from tessella.arrays._memory_config import MemoryConfig
from tessella.arrays._placement import is_on_tiles
from tessella.chips._description import Device
from tessella.core import _meshes
from tessella.core._arrays import as_array, check_type, home, home_beside
from tessella.errors import PlacementError, UnsupportedError, _ArgumentError
from tessella.ops.collective._mesh_reshard import conformed
from tessella.ops.rows._op import RowOp

_Op = TypeVar("_Op", bound=RowOp)


def full_operand(name: str, operand: Any, device: Device) -> jax.Array:
    array = as_array(name, operand)
    check_type(name, array, device)
    if array.ndim == 0:
        raise _ArgumentError(f"{name} is a scalar; give it a last axis to normalise over")
    if is_on_tiles(operand) and operand._shard_rank == 0:
        raise PlacementError(
            f"{name} of shape {array.shape} has one number on each tile, and a row must be on one "
            "tile; place an array of shape [tiles, ..., width]"
        )
    return array


def with_homes(
    op: _Op, operands: Mapping[str, Any], results: Mapping[str, MemoryConfig | None], x: Any
) -> _Op:
    homes = {name: home(name, operand) for name, operand in operands.items()}
    for name, config in results.items():
        shape = op.shape_of(name, _meshes.shape_on_chip(x))
        subject = "h, which memory_config places too unless write_h=False" if name == "h" else name
        homes[name] = home_beside(operands["x"], subject, config, op.device, shape)
    if any(homes.values()) and _meshes.cutting(x, [-1]):
        raise UnsupportedError(
            "explicit mesh axes cut the rows of an array in L1; use shard_map, with axis_name="
        )
    return dataclasses.replace(op, homes=tuple((n, each) for n, each in homes.items() if each))


def bound(
    op: RowOp, arrays: Mapping[str, jax.Array], chip_axes: tuple[str, ...] = ()
) -> list[jax.Array]:
    """The operands come to vary over the manual `chip_axes` too."""
    mesh = _meshes.mesh_of(map(jax.typeof, arrays.values()))
    # Without a mesh context, only a jit over all operands knows which devices to reshard one to.
    needs_jit = mesh.explicit_axes and jax.sharding.get_abstract_mesh().empty
    return list(
        (_jitted_conform_and_bind if needs_jit else _conform_and_bind)(
            op, chip_axes, *arrays.values()
        )
    )


def _conform_and_bind(op: RowOp, chip_axes: tuple[str, ...], *arrays: jax.Array) -> list[jax.Array]:
    x, mesh = jax.typeof(arrays[0]), _meshes.mesh_of(map(jax.typeof, arrays))
    shardings = [jax.NamedSharding(mesh, op.spec_of(n, x.sharding.spec)) for n in op.roles]
    for name, array, sharding in zip(op.roles, arrays, shardings, strict=True):
        own = jax.typeof(array).sharding.spec
        if op.home(name) and own != sharding.spec:
            raise PlacementError(
                f"{name} is in L1 and sharded over the mesh as {own}, but beside x it must be "
                f"{sharding.spec}; reshard it before grid_put"
            )
    return op.bind(*conformed(arrays, shardings, op.device, chip_axes))


_jitted_conform_and_bind = jax.jit(_conform_and_bind, static_argnums=(0, 1))
