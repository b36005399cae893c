"""From a public norm's arguments to its primitive, and back to placed results."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax

from tessella.arrays._memory_config import MemoryConfig
from tessella.arrays._placement import (
    block_float_of,
    check_same_tiles,
    common_device,
    is_on_tiles,
    is_placed,
    placed_like,
    result_config,
)
from tessella.chips._catalog import DeviceLike
from tessella.chips._description import PAGE, Device
from tessella.chips._formats import block_of
from tessella.errors import PlacementError, UnsupportedError, _ArgumentError
from tessella.ops import _meshes, _quantize
from tessella.ops import _norm_arguments as arguments
from tessella.ops._grid_put import home, home_beside
from tessella.ops._mesh_reshard import conformed
from tessella.ops._norm_call import NormCall, is_parameter
from tessella.ops._norm_primitives import bind
from tessella.ops._ttnn_options import with_ttnn_options

OPERANDS = ("x", "residual", "gate", "gamma", "beta")
_TRANSPOSES = {"residual": "transpose_residual", "y": "transpose_out"}
_FLAGS = {
    "write_h": False,
    "interpret": False,
    "zero_centered_gamma": False,
    "transpose_residual": False,
    "transpose_out": False,
    "lean": True,
    "sfpu_broadcast": False,
}


def norm(
    *,
    subtracts_mean: bool,
    eps: Any,
    strategy: Any = "auto",
    device: DeviceLike = None,
    memory_config: Any = None,
    kcat_pages: Any = None,
    axis_name: Any = None,
    quantize: Any = None,
    emulated: Mapping[str, str] | None = None,
    **others: Any,
) -> tuple[Any, Any]:
    """Returns (h, y). `others` are the operands and the flags, by their public names.

    Args:
        emulated: formats that the chip lacks, for arrays whose values are held as float32.
    """
    flags = {n: arguments.checked_flag(n, others.get(n, default)) for n, default in _FLAGS.items()}
    operands = {
        name: others[name]
        for name in OPERANDS
        if name in others and (others[name] is not None or not is_parameter(name))
    }
    x, chip = operands["x"], common_device(operands.items(), device)
    check_same_tiles(operands)
    transposed = tuple(name for name, option in _TRANSPOSES.items() if flags[option])
    arrays, group_axes = _checked_arrays(operands, transposed, chip)
    shape, dtype = arrays["x"].shape, arrays["x"].dtype.name
    if kcat_pages is not None:
        kcat_pages = arguments.checked_kcat_pages(kcat_pages, shape[-1])
        if flags["transpose_out"]:
            raise _ArgumentError("kcat_pages and transpose_out each replace y; leave one out")
    call = NormCall(
        mode="forward",
        operands=tuple(arrays),
        results=tuple((name, dtype) for name in (("h", "y") if flags["write_h"] else ("y",))),
        group_axes=group_axes,
        tiles=x.tiles if is_on_tiles(x) else None,
        tile_axis=x._tile_axis if is_on_tiles(x) else 0,
        eps=arguments.checked_eps(eps),
        strategy=arguments.checked_strategy(strategy),
        device=chip,
        interpret=flags["interpret"],
        subtracts_mean=subtracts_mean,
        zero_centered_gamma=flags["zero_centered_gamma"] and "gamma" in arrays,
        transposed=transposed,
        kcat_pages=kcat_pages,
        lean=flags["lean"],
        sfpu_broadcast=flags["sfpu_broadcast"],
        block_floats=_block_floats(operands, (*transposed, *["y"] * bool(kcat_pages))),
    )
    call = _storing(call, emulated or {})
    if quantize is not None:
        call = _quantising(call, quantize, x, axis_name)

    keeps_shape = {"h": True, "y": not (kcat_pages or flags["transpose_out"])}
    configs = {
        n: result_config(x, memory_config, keeps_shape=keeps_shape[n]) for n, _ in call.results
    }
    call = with_ttnn_options(call, others, axis_name)
    call = with_homes(call, operands, configs, jax.typeof(arrays["x"]))

    names, chips = _meshes.axis_names(axis_name), _meshes.checked_axis_size(axis_name)
    if chips > 1 and not all(map(_meshes.is_mesh_axis, names)):
        if kcat_pages or is_placed(x) or memory_config or any(map(_meshes.is_mesh_axis, names)):
            raise UnsupportedError(
                f"axis_name={axis_name!r} is bound by vmap, which here takes no mesh axis beside "
                "it, placed array or kcat_pages; use jax.shard_map"
            )
        outputs = _over_vmap_axis(call, arrays, names)
    else:
        outputs = bound(call, arrays, names if chips > 1 else (), chips)
    results = [placed_like(x, *each, chip) for each in zip(outputs, configs.values(), strict=True)]
    y = results[-1] if quantize is None else _quantize.finished(results[-1], quantize, chip)
    return results[0] if flags["write_h"] else None, y


def _storing(call: NormCall, formats: Mapping[str, str]) -> NormCall:
    return dataclasses.replace(
        call, block_floats=tuple({**dict(call.block_floats), **formats}.items())
    )


def _quantising(call: NormCall, quantizer: Any, x: Any, axis_name: Any) -> NormCall:
    """y is not rounded to x's dtype first."""
    shard = (where := home("x", x)) and where.shard
    conflicts = {
        "transpose_out": "y" in call.transposed,
        "kcat_pages": call.kcat_pages,
        "axis_name": axis_name is not None,
        "strategy='ttnn'": call.strategy == "ttnn",
        "a block-float x": block_float_of(x),
    }
    stored = _quantize.norm_format(quantizer, conflicts)
    if shard and shard[1] * PAGE < x.shape[-1] and shard[1] * PAGE % (block_of(stored) or 1):
        raise UnsupportedError(
            f"x's shards are {shard[1] * PAGE} wide, which cuts the blocks of {block_of(stored)} "
            "that share a scale; use shards that are a multiple of that"
        )
    results = (*call.results[:-1], ("y", "float32"))
    return _storing(dataclasses.replace(call, results=results), {"y": stored})


def _checked_arrays(
    operands: dict[str, Any], transposed: tuple[str, ...], chip: Device
) -> tuple[dict[str, jax.Array], int]:
    """The operands in the primitive's form, and how many leading axes have their own parameters."""
    x, parameters = operands["x"], {n: p for n, p in operands.items() if is_parameter(n)}
    arrays = {
        n: arguments.full_operand(n, a, chip) for n, a in operands.items() if n not in parameters
    }
    shape = arrays["x"].shape
    for name in transposed:
        arguments.check_transposable(x, shape, _TRANSPOSES[name])
    if "residual" in arrays:
        given = arrays["residual"].shape
        arguments.check_residual(x, operands["residual"], shape, given, "residual" in transposed)
    groups = shape[: x._tile_axis + 1] if any(map(is_on_tiles, parameters.values())) else ()
    arrays |= {n: arguments.parameter(n, p, shape, groups, chip) for n, p in parameters.items()}
    return arrays, len(groups)


def _block_floats(
    operands: dict[str, Any], reshaped: tuple[str, ...]
) -> tuple[tuple[str, str], ...]:
    arrays = operands | dict.fromkeys(("h", "y"), operands["x"])
    formats = {name: str(each) for name, array in arrays.items() if (each := block_float_of(array))}
    if name := next((name for name in reshaped if name in formats), None):
        raise UnsupportedError(
            f"{name} would be {formats[name]}, whose blocks can be neither transposed nor made a "
            "kcat operand; convert it with grid_put(..., data_format=jnp.bfloat16) first"
        )
    return tuple(formats.items())


def with_homes(
    call: NormCall, operands: dict[str, Any], results: dict[str, MemoryConfig | None], x: Any
) -> NormCall:
    homes = {name: home(name, operand) for name, operand in operands.items()}
    for name, config in results.items():
        shape = call.shape_of(name, _meshes.shape_on_chip(x))
        subject = "h, which memory_config places too unless write_h=False" if name == "h" else name
        homes[name] = home_beside(operands["x"], subject, config, call.device, shape)
    if any(homes.values()) and _meshes.cutting(x, [-1]):
        raise UnsupportedError(
            "explicit mesh axes cut the rows of an array in L1; use shard_map, with axis_name="
        )
    return dataclasses.replace(call, homes=tuple((n, each) for n, each in homes.items() if each))


def bound(
    call: NormCall, arrays: dict[str, jax.Array], chip_axes: tuple[str, ...] = (), chips: int = 1
) -> list[jax.Array]:
    call = dataclasses.replace(call, chip_axes=chip_axes, chips=chips)
    mesh = _meshes.mesh_of(map(jax.typeof, arrays.values()))
    # Without a mesh context, only a jit over all operands knows which devices to reshard one to.
    needs_jit = mesh.explicit_axes and jax.sharding.get_abstract_mesh().empty
    return list(
        (_jitted_conform_and_bind if needs_jit else _conform_and_bind)(call, *arrays.values())
    )


def _conform_and_bind(call: NormCall, *arrays: jax.Array) -> list[jax.Array]:
    x, mesh = jax.typeof(arrays[0]), _meshes.mesh_of(map(jax.typeof, arrays))
    shardings = [jax.NamedSharding(mesh, call.spec_of(n, x.sharding.spec)) for n in call.operands]
    for name, array, sharding in zip(call.operands, arrays, shardings, strict=True):
        own = jax.typeof(array).sharding.spec
        if call.home(name) and own != sharding.spec:
            raise PlacementError(
                f"{name} is in L1 and sharded over the mesh as {own}, but beside x it must be "
                f"{sharding.spec}; reshard it before grid_put"
            )
    return bind(call, *conformed(arrays, shardings, call.device, call.chip_axes))


_jitted_conform_and_bind = jax.jit(_conform_and_bind, static_argnums=0)


def _over_vmap_axis(
    call: NormCall, parts: dict[str, jax.Array], names: tuple[str, ...]
) -> list[jax.Array]:
    """The members of a batch are on one chip, so their rows are simply put together."""
    whole = {
        n: jax.lax.all_gather(a, names, axis=call.width_axis(n, a), tiled=True)
        for n, a in parts.items()
    }
    width = parts["x"].shape[-1]
    return [
        jax.lax.dynamic_slice_in_dim(
            y, jax.lax.axis_index(names) * width, width, call.width_axis(name, y)
        )
        for (name, _), y in zip(call.results, bound(call, whole), strict=True)
    ]
