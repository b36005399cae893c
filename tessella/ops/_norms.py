"""The public norm functions."""

from typing import Any

import jax
from jax.typing import ArrayLike

from tessella.arrays._placement import check_same_tiles, common_device, is_placed
from tessella.arrays._tile_sharded import TileShardedArray
from tessella.chips._catalog import DeviceLike
from tessella.ops import _meshes
from tessella.ops import _norm_arguments as arguments
from tessella.ops._norm_primitives import NormCall

_Operand = ArrayLike | TileShardedArray


def layer_norm(
    x: _Operand,
    gamma: _Operand | None = None,
    beta: _Operand | None = None,
    *,
    eps: float = 1e-5,
    strategy: str = "auto",
    device: DeviceLike = None,
    interpret: bool = False,
    memory_config: None = None,
) -> Any:
    """y = (x - mean) / sqrt(variance + eps) * gamma + beta over the last axis, with a chip's bits.

    Args:
        x: any rank and width. A `TileShardedArray` is worked on by its own tiles, and a plain
            array by as many as the strategy can use.
        gamma: shape (width,), or a `TileShardedArray` with one such row on each of x's tiles.
        beta: as `gamma`.
        eps: a fixed number, not negative.
        strategy: `rows`, `stream`, `unfused`, or `auto` for the fastest that fits. It changes
            the cycles and never the bits.
        device: the chip; if None, that of the placed operands, else the default device.
        interpret: run the tile program on simulated memory. Much slower, with the same bits.
        memory_config: must be None.

    Returns:
        y, with the shape, dtype and placement of x.

    Raises:
        TileMemoryError: the plan does not fit.
        PlacementError: the operands are on different tiles or devices.
        UnsupportedError: the chip lacks an operand's dtype.
        ValueError: any other bad argument.
    """
    arguments.check_options(strategy, memory_config)
    parameters = {"gamma": gamma, "beta": beta}
    return _norm({"x": x}, parameters, ("y",), eps, strategy, device, interpret)[0]


def residual_layer_norm(
    x: _Operand,
    residual: _Operand,
    gamma: _Operand | None = None,
    beta: _Operand | None = None,
    *,
    gate: _Operand | None = None,
    write_h: bool = True,
    eps: float = 1e-5,
    strategy: str = "auto",
    device: DeviceLike = None,
    interpret: bool = False,
    memory_config: None = None,
) -> tuple[Any, Any]:
    """h = x + residual * gate and y = layer_norm(h), in one kernel.

    h is rounded to x's dtype before it is normalised. Other arguments are as for `layer_norm`.

    Args:
        residual: the shape of x.
        gate: as `gamma`, or a scalar.
        write_h: if False, h is not written back and None stands in its place.

    Returns:
        (h, y), each with the shape, dtype and placement of x.
    """
    arguments.check_options(strategy, memory_config)
    parameters = {"gate": gate, "gamma": gamma, "beta": beta}
    wanted = ("h", "y") if write_h else ("y",)
    results = _norm(
        {"x": x, "residual": residual}, parameters, wanted, eps, strategy, device, interpret
    )
    return results[0] if write_h else None, results[-1]


def _norm(
    full: dict[str, Any],
    parameters: dict[str, Any],
    results: tuple[str, ...],
    eps: float,
    strategy: str,
    device: DeviceLike,
    interpret: bool,
) -> list[Any]:
    x = full["x"]
    parameters = {name: value for name, value in parameters.items() if value is not None}
    operands = full | parameters
    chip = common_device(operands.items(), device)
    check_same_tiles(operands)
    arrays = [arguments.full_operand(name, value, chip) for name, value in full.items()]
    if "residual" in full:
        arguments.check_residual(x, full["residual"], arrays[0].shape, arrays[1].shape)

    aval = jax.typeof(arrays[0])
    groups = aval.shape[: x._tile_axis + 1] if any(map(is_placed, parameters.values())) else ()
    arrays += [arguments.parameter(n, p, aval.shape, groups, chip) for n, p in parameters.items()]
    shardings = [aval.sharding] * len(full)
    shardings += [_meshes.parameter_sharding(aval, len(groups))] * len(parameters)
    call = NormCall(
        mode="forward",
        operands=tuple(operands),
        results=tuple((name, aval.dtype.name) for name in results),
        group_axes=len(groups),
        tiles=x.tiles if is_placed(x) else None,
        tile_axis=x._tile_axis if is_placed(x) else 0,
        eps=arguments.checked_eps(eps),
        strategy=strategy,
        device=chip,
        interpret=bool(interpret),
    )
    outputs = call.bind(*_meshes.conformed(arrays, shardings))
    return [x._holding(output) for output in outputs] if is_placed(x) else outputs
