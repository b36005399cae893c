"""Checks the arguments of a norm, and brings them into the primitives' form."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tessella.arrays._placement import is_placed
from tessella.chips._description import Device
from tessella.errors import PlacementError, UnsupportedError, _ArgumentError
from tessella.ops._arrays import as_array
from tessella.planning._plan import STRATEGIES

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


def check_options(strategy: Any, memory_config: Any) -> None:
    if not isinstance(strategy, str) or strategy not in ("auto", *STRATEGIES):
        raise _ArgumentError(
            f"unknown strategy {strategy!r}; use one of auto, {', '.join(STRATEGIES)}"
        )
    if memory_config is not None:
        raise UnsupportedError(
            f"memory_config={memory_config!r} is not supported; leave it None, "
            "and the result is placed as x is"
        )


def full_operand(name: str, operand: Any, device: Device) -> jax.Array:
    array = as_array(name, operand)
    _check_dtype(name, array, device)
    if array.ndim == 0:
        raise _ArgumentError(f"{name} is a scalar; give it a last axis to normalise over")
    if is_placed(operand) and operand._shard_rank == 0:
        raise PlacementError(
            f"{name} of shape {array.shape} has one number on each tile, and a row must be on one "
            "tile; place an array of shape [tiles, ..., width]"
        )
    return array


def check_residual(x: Any, residual: Any, expected: _Shape, shape: _Shape) -> None:
    if shape != expected:
        raise _ArgumentError(
            f"residual has shape {shape} but x has {expected}; they must be equal, "
            "so use jnp.broadcast_to if you mean to broadcast"
        )
    if is_placed(residual) and residual._tile_axis != x._tile_axis:
        raise PlacementError(
            f"residual has its tiles along axis {residual._tile_axis} but x along axis "
            f"{x._tile_axis}; pass residual.array"
        )


def parameter(
    name: str, operand: Any, x_shape: _Shape, groups: _Shape, device: Device
) -> jax.Array:
    """gamma, beta or the gate, with shape [*groups, width]."""
    array, width = as_array(name, operand), x_shape[-1]
    is_scalar_gate = name == "gate" and array.ndim == 0
    if is_scalar_gate and not isinstance(operand, bool) and jax.typeof(array).weak_type:
        array = array.astype(np.float32)
    _check_dtype(name, array, device)
    own_groups = array.shape[: operand._tile_axis + 1] if is_placed(operand) else ()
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


def _check_dtype(name: str, array: jax.Array, device: Device) -> None:
    if array.dtype.name not in device.dtypes:
        raise UnsupportedError(
            f"{name} is {array.dtype.name}, and {device.name} computes in "
            f"{' or '.join(device.dtypes)}; cast it, as in {name}.astype(jnp.float32)"
        )
