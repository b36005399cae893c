"""Traces one call of an offloaded function, marks its weights, and runs the first stage on it."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.extend.mlir import ir

from tessella.arrays._placement import block_float_of, is_placed
from tessella.compiler._first_stage import FirstStage
from tessella.compiler._from_stablehlo import from_stablehlo
from tessella.compiler._second_stage import lacking_bits, lacking_kernels, planned
from tessella.compiler._weights import leaves_of, weights_among
from tessella.core._located import Locate, location
from tessella.core._scope import Settings
from tessella.core._tags import Located
from tessella.core.exact._held import UNKNOWN, Held
from tessella.core.graph._from_jaxpr import from_jaxpr
from tessella.core.graph._graph import Graph
from tessella.core.graph._vocabulary import COLLECTIVES
from tessella.errors import ClockError, UnsupportedError, _ArgumentError


def _marked(x: Any, is_weight: bool, *, is_guessed: bool = False) -> Any:
    marks: dict[str, Any] = {"is_weight": is_weight, "is_guessed": is_weight and is_guessed}
    if is_placed(x):
        return Locate(location(x, **marks))(x.array)
    is_value = hasattr(x, "dtype") and not isinstance(x, jax.Ref)
    has_numbers = is_value and jnp.issubdtype(x.dtype, jnp.number)
    return Locate(Located(**marks))(x) if has_numbers else x


def _held(x: Any, is_weight: bool, *, is_guessed: bool) -> Held:
    held = Held(is_weight=is_weight, is_guessed=is_weight and is_guessed)
    if not is_placed(x):
        return held
    stored = str(block_float_of(x) or x.array.dtype)
    return dataclasses.replace(held, format=stored, where=location(x))


def run_rewritten(
    fn: Callable[..., Any],
    stage: FirstStage,
    settings: Settings,
    wanted: Callable[[Any], Held],
    argnums: tuple[int, ...] | None,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Calls `fn` as the stage rewrites it. `wanted` says how a result of some type is stored."""
    given, structure = jax.tree.flatten((args, kwargs), is_leaf=is_placed)
    if argnums and max(argnums) >= len(args):
        raise _ArgumentError(
            f"weight_argnums has {max(argnums)}, but the call has {len(args)} positional "
            "arguments; count them from 0"
        )
    values = [x.array if is_placed(x) else x for x in given]
    traced = [i for i, value in enumerate(values) if isinstance(value, jax.Array)]

    def of_arrays(*arrays: jax.Array) -> Any:
        replaced = dict(zip(traced, arrays, strict=True))
        args, kwargs = jax.tree.unflatten(
            structure, [replaced.get(i, v) for i, v in enumerate(values)]
        )
        return fn(*args, **kwargs)

    closed, shapes = jax.make_jaxpr(of_arrays, return_shape=True)(*(values[i] for i in traced))
    graph = from_jaxpr(closed.jaxpr)
    if any(node.name == "cycle_count" for each in graph.nested() for node in each.nodes):
        raise ClockError(
            "a counter inside offload cannot see the offloaded ops; write "
            "measure(offload(fn)), or read the counter outside"
        )
    leaves, given = leaves_of(fn, args, kwargs), [given[i] for i in traced]
    uses = _lowered_graph(closed, settings) if _calls_an_export(graph) else graph
    are_weights = weights_among(
        [leaves[i] for i in traced], uses, argnums, are_narrowed=stage.narrows_weights
    )
    marked, held = (
        functools.partial(each, is_guessed=argnums is None) for each in (_marked, _held)
    )
    arrays = list(map(marked, given, are_weights))
    placed = {place: x for place, x in enumerate(given) if is_placed(x)}
    results, changes = map(jax.tree.leaves, shapes)
    stored = [*map(wanted, results), *[UNKNOWN] * len(changes)]
    closed = stage.run(closed, placed, list(map(held, given, are_weights)), stored)
    if stage.is_differentiated:
        warnings.warn(
            "the function takes a gradient itself, so its derivatives are ordinary ops and are not "
            "fused; write grad(offload(fn)), not offload(grad(fn))",
            stacklevel=2,
        )
    if stage.too_narrow:
        own, asked = stage.too_narrow
        warnings.warn(
            f"the function has {own} arrays, which cannot hold the policy's {asked} activations, "
            f"so its values are less accurate than the chip's; give the model {asked} throughout",
            stacklevel=2,
        )

    def run(consts: Any, arrays: Any) -> Any:
        weights = [_marked(each, is_weight=True) for each in consts]
        return jaxpr_as_fun(ClosedJaxpr(closed.jaxpr, weights))(*arrays)

    def run_alone(consts: Any, arrays: Any) -> Any:
        return run(consts, list(map(marked, arrays, are_weights)))

    if settings.strict and not _names_an_axis(graph):
        _check_kernels(run_alone, settings, closed.consts, arrays)
    return jax.tree.unflatten(jax.tree.structure(shapes), run(closed.consts, arrays))


def _calls_an_export(graph: Graph) -> bool:
    """Returns whether it does, on one device. Only then can it be lowered alone."""
    exports = [node.params.get("exported") for each in graph.nested() for node in each.nodes]
    devices = {each.nr_devices for each in exports if each}
    return devices == {1} and not jax.sharding.get_abstract_mesh().manual_axes


def _lowered_graph(closed: Any, settings: Settings) -> Graph:
    """An exported function has no jaxpr, so only StableHLO shows how it uses its arguments."""
    lowered = jax.jit(jaxpr_as_fun(closed), keep_unused=True).lower(*closed.in_avals)
    module: Any = lowered.compiler_ir("stablehlo")
    graph = from_stablehlo(ir.SymbolTable(module.operation), "main", settings)
    graph.arguments = graph.arguments[len(graph.arguments) - len(closed.in_avals) :]  # less tokens
    return graph


def _names_an_axis(graph: Graph) -> bool:
    """Returns whether it uses an axis of a `vmap` or a `shard_map` around it."""
    return any(
        node.name in (*COLLECTIVES, "axis_index") or any(map(_names_an_axis, node.regions))
        for node in graph.nodes
        if node.name != "shard_map"
    )


def _check_kernels(run: Callable[..., Any], settings: Settings, *arguments: Any) -> None:
    """Under a named axis a function cannot be lowered alone, so there only the clock raises."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arguments)
        module: Any = jax.jit(run).lower(*shapes).compiler_ir("stablehlo")
        plain = dataclasses.replace(settings, optimize=False)
        plan = planned(ir.SymbolTable(module.operation), "main", plain)
        if lacking := lacking_kernels(plan) or (settings.values == "chip" and lacking_bits(plan)):
            raise UnsupportedError(lacking)
