"""From a public norm's arguments to its primitive, and back to placed results."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax

from tessella._norm_options import DEFAULTS, NormOptions
from tessella.arrays import _placement as placement
from tessella.arrays._placement import block_float_of, is_on_tiles, is_placed
from tessella.chips._description import PAGE, Device
from tessella.chips._formats import block_of
from tessella.core import _meshes
from tessella.core._arguments import checked_choice, checked_flag
from tessella.core._arrays import home
from tessella.errors import UnsupportedError, _ArgumentError
from tessella.ops.norm import _arguments as arguments
from tessella.ops.norm._kcat import checked_kcat_pages
from tessella.ops.norm._op import Norm
from tessella.ops.norm.ttnn._options import with_its_split, with_ttnn_options
from tessella.ops.quantize import _api as _quantize
from tessella.ops.rows._binding import bound, full_operand, with_homes
from tessella.ops.rows._op import STRATEGIES, typed

_PARAMETERS = ("gate", "gamma", "beta")
OPERANDS = ("x", "residual", *_PARAMETERS)
_TRANSPOSES = {"residual": "transpose_residual", "y": "transpose_out"}


def norm(
    given: Mapping[str, Any],
    options: NormOptions,
    *,
    centres: bool,
    write_h: bool = False,
    turns_residual: bool = False,
    emulated: Mapping[str, str] | None = None,
    is_between_matmuls: bool = False,
) -> tuple[Any, Any]:
    """Returns (h, y).

    Args:
        given: the operands by their roles, in the order of `OPERANDS`.
        emulated: formats that the chip lacks, for arrays whose values are held as float32.
        is_between_matmuls: whether matmuls make x and read y.
    """
    options, write_h = DEFAULTS | options, checked_flag("write_h", write_h)
    memory_config, kcat_pages = options["memory_config"], options["kcat_pages"]
    quantize, axis_name = options["quantize"], options["axis_name"]
    operands = {n: x for n, x in given.items() if x is not None or n not in _PARAMETERS}
    x, chip = operands["x"], placement.common_device(operands.items(), options["device"])
    placement.check_same_tiles(operands)
    turns = {"residual": turns_residual, "y": options["transpose_out"]}
    transposed = tuple(n for n, asked in turns.items() if checked_flag(_TRANSPOSES[n], asked))
    arrays, group_axes = _checked_arrays(operands, transposed, chip)
    shape, dtype = arrays["x"].shape, arrays["x"].dtype.name
    if kcat_pages is not None:
        kcat_pages = checked_kcat_pages(kcat_pages, shape[-1])
        if "y" in transposed:
            raise _ArgumentError("kcat_pages and transpose_out each replace y; leave one out")
    is_zero_centered = checked_flag("zero_centered_gamma", options["zero_centered_gamma"])
    call = Norm(
        inputs=typed(arrays),
        outputs=tuple((name, dtype) for name in (("h", "y") if write_h else ("y",))),
        group_axes=group_axes,
        tiles=x.tiles if is_on_tiles(x) else None,
        tile_axis=x._tile_axis if is_on_tiles(x) else 0,
        eps=arguments.checked_eps(options["eps"]),
        strategy=checked_choice("strategy", options["strategy"], ("auto", *STRATEGIES, "ttnn")),
        device=chip,
        interpret=checked_flag("interpret", options["interpret"]),
        subtracts_mean=centres,
        zero_centered_gamma=is_zero_centered and "gamma" in arrays,
        transposed=transposed,
        kcat_pages=kcat_pages,
        is_between_matmuls=is_between_matmuls,
        lean=checked_flag("lean", options["lean"]),
        sfpu_broadcast=checked_flag("sfpu_broadcast", options["sfpu_broadcast"]),
        formats=_block_floats(operands, (*transposed, *["y"] * bool(kcat_pages))),
    )
    call = _storing(call, emulated or {})
    if quantize is not None:
        call = _quantising(call, quantize, x, axis_name)

    keeps_shape = {"h": True, "y": not (kcat_pages or "y" in transposed)}
    configs = {
        n: placement.result_config(x, memory_config, keeps_shape=keeps_shape[n])
        for n, _ in call.outputs
    }
    call = with_ttnn_options(call, options)
    call = with_homes(call, operands, configs, jax.typeof(arrays["x"]))
    call = with_its_split(call, x, _meshes.shape_on_chip(jax.typeof(arrays["x"])))

    names, chips = _meshes.axis_names(axis_name), _meshes.checked_axis_size(axis_name)
    if chips > 1 and not all(map(_meshes.is_mesh_axis, names)):
        if kcat_pages or is_placed(x) or memory_config or any(map(_meshes.is_mesh_axis, names)):
            raise UnsupportedError(
                f"axis_name={axis_name!r} is bound by vmap, which here takes no mesh axis beside "
                "it, placed array or kcat_pages; use jax.shard_map"
            )
        outputs = _over_vmap_axis(call, arrays, names)
    else:
        spread = dataclasses.replace(call, chip_axes=names if chips > 1 else (), chips=chips)
        outputs = bound(spread, arrays, spread.chip_axes)
    results = [
        placement.placed_like(x, *each, chip)
        for each in zip(outputs, configs.values(), strict=True)
    ]
    y = results[-1] if quantize is None else _quantize.finished(results[-1], quantize, chip)
    return results[0] if write_h else None, y


def _storing(call: Norm, formats: Mapping[str, str]) -> Norm:
    return dataclasses.replace(call, formats=tuple({**dict(call.formats), **formats}.items()))


def _quantising(call: Norm, quantizer: Any, x: Any, axis_name: Any) -> Norm:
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
    results = (*call.outputs[:-1], ("y", "float32"))
    return _storing(dataclasses.replace(call, outputs=results), {"y": stored})


def _checked_arrays(
    operands: dict[str, Any], transposed: tuple[str, ...], chip: Device
) -> tuple[dict[str, jax.Array], int]:
    """The operands in the primitive's form, and how many leading axes have their own parameters."""
    x, parameters = operands["x"], {n: p for n, p in operands.items() if n in _PARAMETERS}
    arrays = {n: full_operand(n, a, chip) for n, a in operands.items() if n not in parameters}
    shape = arrays["x"].shape
    for name in transposed:
        arguments.check_transposable(x, shape, _TRANSPOSES[name])
    if "residual" in arrays:
        given = arrays["residual"].shape
        arguments.check_residual(x, operands["residual"], shape, given, "residual" in transposed)
    groups = shape[: x._tile_axis + 1] if any(map(is_on_tiles, parameters.values())) else ()
    if not is_placed(x):
        groups = shape[
            : max((arguments.example_axes(p, shape) for p in parameters.values()), default=0)
        ]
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


def _over_vmap_axis(
    call: Norm, parts: dict[str, jax.Array], names: tuple[str, ...]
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
        for (name, _), y in zip(call.outputs, bound(call, whole), strict=True)
    ]
