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
from tessella.arrays import _memory_config as memory
from tessella.arrays._grid_sharded import GridShardedArray, cores_of
from tessella.arrays._placement import block_float_of, device_of, is_on_tiles, is_placed
from tessella.chips import _catalog
from tessella.chips._description import Device, DeviceLike
from tessella.chips._formats import BLOCK_FLOATS, BlockFloat
from tessella.compiler._located import Locate
from tessella.compiler._scope import function_name
from tessella.compiler._substitution import substituted
from tessella.core._arguments import Arguments, check_callable, checked_choice, checked_flag
from tessella.core._arrays import home
from tessella.core._stock import FIDELITIES
from tessella.core._tags import Located
from tessella.core.graph._from_jaxpr import from_jaxpr
from tessella.core.graph._graph import Settings
from tessella.errors import ClockError, UnsupportedError


def offload(
    fn: Callable[..., Any],
    device: DeviceLike = None,
    *,
    fuse: bool = True,
    math_fidelity: str = "HiFi4",
    fp32_accumulate: bool = False,
    max_cores: int | None = None,
    memory_config: memory.MemoryConfig | None = None,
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
    config = (
        memory.checked_config(memory_config or memory.DRAM_MEMORY_CONFIG)
        if places_results
        else None
    )

    @functools.cache
    def jitted(chip: Device) -> Callable[[Arguments], Any]:
        stored = None if data_format is None else chip._checked_dtype("data_format", data_format)
        block_float = BLOCK_FLOATS.get(stored or "")
        if config:
            cores_of(config, chip)

        def result(array: Any) -> Any:
            if config is None or is_placed(array):
                return array
            converts = stored and jnp.issubdtype(array.dtype, jnp.floating)
            cast = array.astype(stored) if converts and not block_float else array
            placed = GridShardedArray(cast, config, chip)
            placed._block_float = block_float if converts else None
            where = dataclasses.replace(_location(placed), is_result=True)
            return placed._holding(Locate(where, rounds=True)(placed.array))

        def on_chip(arguments: Arguments) -> Any:
            with _catalog.default_device(chip):
                return jax.tree.map(result, _run(fn, arguments, chip, fuse), is_leaf=is_placed)

        settings = Settings(chip, fidelity, accumulates, cores)
        on_chip.__name__ = on_chip.__qualname__ = function_name(settings)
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
        in_banks=config.is_sharded() and config.buffer_type == memory.BufferType.DRAM,
    )


def _run(fn: Callable[..., Any], arguments: Arguments, chip: Device, fuse: bool) -> Any:
    def plain(*args: Any, **kwargs: Any) -> Any:
        given, structure = jax.tree.flatten((args, kwargs), is_leaf=is_placed)
        values = [
            Locate(_location(each))(each.array) if is_placed(each) else each for each in given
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
        graph = from_jaxpr(closed.jaxpr)
        if any(node.name == "cycle_count" for each in graph.nested() for node in each.nodes):
            raise ClockError(
                "a counter inside offload cannot see the offloaded ops; write "
                "measure(offload(fn)), or read the counter outside"
            )
        if fuse:
            own = zip(graph.arguments, traced, strict=True)
            placed = {value: given[i] for value, i in own if is_placed(given[i])}
            closed = ClosedJaxpr(substituted(graph, chip, placed), closed.consts)
        return jax.tree.unflatten(jax.tree.structure(shapes), jaxpr_as_fun(closed)(*arrays))

    return arguments.apply(plain)
