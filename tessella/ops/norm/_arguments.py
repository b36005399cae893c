"""Checks the arguments of a norm, and brings them into the primitives' form."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tessella.arrays._placement import is_on_tiles
from tessella.chips._description import Device
from tessella.core._arrays import as_array, check_type
from tessella.errors import PlacementError, _ArgumentError

_Shape = tuple[int, ...]

_LARGEST_EPS = float(np.finfo(np.float32).max)


def checked_eps(eps: Any) -> float:
    if isinstance(eps, jax.core.Tracer):
        raise _ArgumentError(
            "eps is traced, but it is compiled into the kernel; pass a Python float, "
            "with static_argnames if it is an argument of a jitted function"
        )
    value = (
        eps.item() if isinstance(eps, np.ndarray | np.generic | jax.Array) and not eps.ndim else eps
    )
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise _ArgumentError(f"eps={eps!r} is not a number; pass a float such as 1e-5")
    if not 0 <= float(value) <= _LARGEST_EPS:
        raise _ArgumentError(f"eps={value} must be finite and not negative; 1e-5 is usual")
    return float(value)


def check_transposable(x: Any, shape: _Shape, option: str) -> None:
    if (x._shard_rank if is_on_tiles(x) else len(shape)) < 2:
        subject = "each shard of x" if is_on_tiles(x) else "x"
        raise _ArgumentError(
            f"{option} swaps the last two axes, but {subject} has one, of size {shape[-1]}; give "
            "it shape [..., rows, width]"
        )


def check_residual(x: Any, residual: Any, x_shape: _Shape, shape: _Shape, transposed: bool) -> None:
    swapped = (*x_shape[:-2], *x_shape[-2:][::-1])
    if transposed and shape != swapped:
        raise _ArgumentError(
            f"residual has shape {shape}, but with transpose_residual and x of shape {x_shape} it "
            f"must have {swapped}"
        )
    if not transposed and shape != x_shape:
        fix = "use jnp.broadcast_to if you mean to broadcast"
        raise _ArgumentError(
            f"residual has shape {shape} but x has {x_shape}; they must be equal, so "
            f"{'pass transpose_residual=True' if shape == swapped else fix}"
        )
    if is_on_tiles(residual) and residual._tile_axis != x._tile_axis:
        raise PlacementError(
            f"residual has its tiles along axis {residual._tile_axis} but x along axis "
            f"{x._tile_axis}; pass residual.array"
        )


def example_axes(operand: Any, x_shape: _Shape) -> int:
    """How many of x's leading axes a parameter of shape [examples..., 1, width] has rows for."""
    shape = tuple(getattr(operand, "shape", ()))
    is_aligned = len(shape) == len(x_shape) > 2 and shape[-2] == 1
    if not is_aligned or any(own not in (1, n) for own, n in zip(shape, x_shape, strict=True)):
        return 0
    return max((axis + 1 for axis, size in enumerate(shape[:-1]) if size != 1), default=0)


def parameter(
    name: str, operand: Any, x_shape: _Shape, groups: _Shape, device: Device
) -> jax.Array:
    """gamma, beta or the gate, with shape [*groups, width]."""
    array, width = as_array(name, operand), x_shape[-1]
    is_scalar_gate = name == "gate" and array.ndim == 0
    if is_scalar_gate and not isinstance(operand, bool) and jax.typeof(array).weak_type:
        array = array.astype(np.float32)
    check_type(name, array, device)
    own_groups = array.shape[: operand._tile_axis + 1] if is_on_tiles(operand) else ()
    if (
        not own_groups
        and 0 < example_axes(array, x_shape) <= len(groups)
        and array.shape[-1] == width
    ):
        return jnp.broadcast_to(array.reshape(*array.shape[: len(groups)], width), (*groups, width))
    row = array.shape[len(own_groups) :]
    if not is_scalar_gate and (
        row[-1:] != (width,)
        or any(size != 1 for size in row[:-1])
        or array.ndim > len(x_shape) + len(own_groups)
    ):
        subject = f"each shard of {name}" if own_groups else name
        fix = "; jax.vmap gives each example its own" if row[-1:] == (width,) else ""
        raise _ArgumentError(
            f"{subject} has shape {row} but x, of shape {x_shape}, has rows of width {width}; "
            f"give it shape ({width},){fix}"
        )
    if own_groups and own_groups != groups[-len(own_groups) :]:
        raise _ArgumentError(
            f"{name} has batch and tile axes {own_groups} but x has {groups}; make them equal"
        )
    if len(row) > 1:
        array = array.reshape(*own_groups, width)
    return array if array.shape == (*groups, width) else jnp.broadcast_to(array, (*groups, width))
