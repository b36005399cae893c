"""`offload`: puts a function's ordinary JAX ops on the chip."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.typing import DTypeLike

from tessella._integers import checked_integer
from tessella.arrays._grid_sharded import GridShardedArray, cores_of
from tessella.arrays._memory_config import (
    DRAM_MEMORY_CONFIG,
    BufferType,
    MemoryConfig,
    checked_config,
)
from tessella.arrays._placement import block_float_of, device_of, is_on_tiles, is_placed
from tessella.chips import _catalog
from tessella.chips._catalog import DeviceLike
from tessella.chips._description import Device
from tessella.chips._formats import BLOCK_FLOATS, BlockFloat
from tessella.errors import UnsupportedError
from tessella.kernels.stock._request import FIDELITIES
from tessella.ops._clock._offloaded._scope import Scope
from tessella.ops._counted_calls import Arguments, check_callable
from tessella.ops._grid_put import home
from tessella.ops._located import located
from tessella.ops._norm_arguments import checked_choice, checked_flag
from tessella.ops._tags import Located
from tessella.profiling._norm_fusion import check_no_counters, with_fused_norms


def offload(
    fn: Callable[..., Any],
    device: DeviceLike = None,
    *,
    fuse: bool = True,
    math_fidelity: str = "HiFi4",
    fp32_accumulate: bool = False,
    max_cores: int | None = None,
    memory_config: MemoryConfig | None = None,
    data_format: DTypeLike | BlockFloat | None = None,
) -> Callable[..., Any]:
    """Makes a function like `fn` whose ordinary ops are priced as the vendor's stock kernels.

    Their values stay XLA's. Under `jax.grad` the backward pass is priced too, and `profile` lists
    the ops that have no kernel. `fn` is jitted, with all that is not an array static. It gets
    placed arguments as plain arrays, and the kernels read them where they are. What it computes on
    the way is in DRAM on Tensix.

    Args:
        device: the chip; if None, that of the placed arguments, else the default device.
        fuse: replace each LayerNorm and RMSNorm, with a residual add before it, by the fused
            primitive, which has the chip's bits.
        math_fidelity: `LoFi`, `HiFi2`, `HiFi3` or `HiFi4`, on Tensix. Timing only.
        fp32_accumulate: keep partial sums in float32. Timing only.
        max_cores: the most tiles that a stock kernel may use.
        memory_config: where the results go, on Tensix. They are then `GridShardedArray`s.
        data_format: the format of the floating-point results, as for `grid_put`.
    """
    check_callable(fn, "offload")
    fuse, accumulates = checked_flag("fuse", fuse), checked_flag("fp32_accumulate", fp32_accumulate)
    fidelity = checked_choice("math_fidelity", math_fidelity, FIDELITIES)
    cores = None if max_cores is None else checked_integer("max_cores", max_cores, 1)
    places_results = memory_config is not None or data_format is not None
    config = checked_config(memory_config or DRAM_MEMORY_CONFIG) if places_results else None

    @functools.cache
    def jitted(chip: Device) -> Callable[[Arguments], Any]:
        stored = None if data_format is None else chip._checked_dtype("data_format", data_format)
        block_float = BLOCK_FLOATS.get(stored or "")
        if config:
            cores_of(config, chip)

        def result(array: Any) -> Any:
            if config is None or is_placed(array):
                return array
            if not (stored and jnp.issubdtype(array.dtype, jnp.floating)):
                placed = GridShardedArray(array, config, chip)
            else:
                placed = GridShardedArray(
                    array if block_float else array.astype(stored), config, chip
                )
                placed._block_float = block_float
            where = dataclasses.replace(_location(placed), is_result=True)
            return placed._holding(located(placed.array, where, rounds=True))

        def on_chip(arguments: Arguments) -> Any:
            with _catalog.default_device(chip):
                return jax.tree.map(result, _run(fn, arguments, chip, fuse), is_leaf=is_placed)

        on_chip.__name__ = on_chip.__qualname__ = Scope(chip, fidelity, accumulates, cores).name
        return jax.jit(on_chip)

    @functools.wraps(fn, updated=())
    def offloaded(*args: Any, **kwargs: Any) -> Any:
        with jax.disable_jit(False):
            return jitted(device_of((args, kwargs), device))(Arguments(args, kwargs))

    return offloaded


def _location(placed: Any) -> Located:
    if is_on_tiles(placed):
        if placed.device.family != "ipu":
            raise UnsupportedError(
                f"an argument is {placed._whereabouts} of {placed.device}, and ttnn's kernels take "
                "memory configs; place it with grid_put, or pass its .array"
            )
        return Located(tiles=placed.tiles) if placed._tile_axis == 0 else Located()
    config, block_float = placed.memory_config, block_float_of(placed)
    return Located(
        home=home("an argument or result", placed),
        block_float=str(block_float) if block_float else None,
        in_banks=config.is_sharded() and config.buffer_type == BufferType.DRAM,
    )


def _run(fn: Callable[..., Any], arguments: Arguments, chip: Device, fuse: bool) -> Any:
    def plain(*args: Any, **kwargs: Any) -> Any:
        given, structure = jax.tree.flatten((args, kwargs), is_leaf=is_placed)
        values = [
            located(each.array, _location(each)) if is_placed(each) else each for each in given
        ]
        traced = [i for i, value in enumerate(values) if isinstance(value, jax.Array)]

        def of_arrays(*arrays: jax.Array) -> Any:
            replaced = dict(zip(traced, arrays, strict=True))
            args, kwargs = jax.tree.unflatten(
                structure, [replaced.get(i, v) for i, v in enumerate(values)]
            )
            return fn(*args, **kwargs)

        arrays = [values[i] for i in traced]
        closed, shapes = jax.make_jaxpr(of_arrays, return_shape=True)(*arrays)
        check_no_counters(closed.jaxpr)
        if fuse:
            variables = closed.jaxpr.invars[len(closed.jaxpr.invars) - len(traced) :]
            placed = {
                var: given[i]
                for var, i in zip(variables, traced, strict=True)
                if is_placed(given[i])
            }
            closed = ClosedJaxpr(with_fused_norms(closed.jaxpr, chip, placed), closed.consts)
        return jax.tree.unflatten(jax.tree.structure(shapes), jaxpr_as_fun(closed)(*arrays))

    return arguments.apply(plain)
