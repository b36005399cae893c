"""`offload`: puts a function's ordinary JAX ops on the chip."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.extend.mlir import ir
from jax.typing import DTypeLike

from tessella._integers import checked_integer, checked_items
from tessella.arrays import _memory_config as memory
from tessella.arrays._grid_sharded import GridShardedArray, cores_of
from tessella.arrays._placement import block_float_of, device_of, is_placed, plain_arrays
from tessella.chips import _catalog
from tessella.chips._description import Device, DeviceLike
from tessella.chips._formats import BLOCK_FLOATS, BlockFloat
from tessella.compiler._first_stage import FirstStage, under
from tessella.compiler._from_stablehlo import from_stablehlo
from tessella.compiler._policy import FORMATS, Policy
from tessella.compiler._second_stage import lacking_bits, lacking_kernels, selected
from tessella.compiler._weights import leaves_of, weights_among
from tessella.core._arguments import Arguments, check_callable, checked_choice, checked_flag
from tessella.core._checks import show_as_written
from tessella.core._located import Locate, location
from tessella.core._scope import Settings, scoped
from tessella.core._state import apply_changes, tracked, unshared
from tessella.core._stock import FIDELITIES
from tessella.core._tags import Located
from tessella.core.exact._held import UNKNOWN, Held
from tessella.core.graph._from_jaxpr import from_jaxpr
from tessella.core.graph._graph import Graph
from tessella.errors import ClockError, UnsupportedError, _ArgumentError

_HIFI4 = "".join(("HiFi", "4"))
"""The default, which no caller's string is."""


class _NotAsked:
    """The default of `fp32_accumulate`, which leaves each kernel the sums that ttnn gives it."""

    def __repr__(self) -> str:
        return "False"


_NOT_ASKED: Any = _NotAsked()


def offload(
    fn: Callable[..., Any],
    device: DeviceLike = None,
    *,
    fuse: bool = True,
    math_fidelity: str = _HIFI4,
    fp32_accumulate: bool = _NOT_ASKED,
    max_cores: int | None = None,
    memory_config: memory.MemoryConfig | None = None,
    data_format: DTypeLike | BlockFloat | None = None,
    policy: Policy | None = None,
    optimize: bool = False,
    values: str | None = None,
    weight_argnums: int | Sequence[int] | None = None,
    strict: bool = False,
) -> Callable[..., Any]:
    """Makes a function like `fn` whose ordinary ops are priced as the kernels of a port.

    Under `jax.grad` the backward pass is priced too. An op that has no kernel makes each clock
    warn. `fn` is jitted, with all that is not an array static. It gets
    placed arguments as plain arrays, and the kernels read them where they are. Changes to nnx
    arguments are kept, as under `nnx.jit`.

    Args:
        device: the chip; if None, that of the placed arguments, else the default device.
        fuse: replace each LayerNorm and RMSNorm, with a residual add before it, by the fused
            primitive, which has the chip's bits.
        math_fidelity: `LoFi`, `HiFi2`, `HiFi3` or `HiFi4`, on Tensix.
        fp32_accumulate: keep partial sums in float32, or in 16 bits. If it is left out, the
            chip's values have ttnn's sums, which are float32 for reductions and float32 operands.
        max_cores: the most tiles that a stock kernel may use.
        memory_config: where the results go, on Tensix. They are then `GridShardedArray`s.
        data_format: the format of the floating-point results, as for `grid_put`.
        policy: formats and fidelity by scope, in place of `math_fidelity` and `fp32_accumulate`.
        optimize: on Tensix, choose layouts, what stays in L1 and program configs for the whole
            call. Otherwise what it computes on the way is in DRAM.
        values: `chip` gives each op its kernel's arithmetic. With `xla`, only the fused norms and
            Tessella's own primitives have it. If None, `chip` with a policy, and else `xla`.
        weight_argnums: the arguments that are weights, as are closed-over arrays. Work on weights
            alone is done when they are loaded. If None, they are inferred from how the function
            uses them, and then no product is taken for such work.
        strict: raise for an op that has no kernel or, under `chip`, that keeps XLA's values.
    """
    check_callable(fn, "offload")
    fuse, values = checked_flag("fuse", fuse), _checked_values(values, policy)
    accumulates = None if values == "chip" else False
    if fp32_accumulate is not _NOT_ASKED:
        accumulates = checked_flag("fp32_accumulate", fp32_accumulate)
    options: dict[str, Any] = {
        "math_fidelity": checked_choice("math_fidelity", math_fidelity, FIDELITIES),
        "fp32_accumulate": accumulates,
        "max_cores": None if max_cores is None else checked_integer("max_cores", max_cores, 1),
        "optimize": checked_flag("optimize", optimize),
        "strict": checked_flag("strict", strict),
        "values": values,
    }
    _check_policy(policy, has_options=math_fidelity is not _HIFI4 or bool(accumulates))
    argnums = _checked_argnums(weight_argnums)
    places_results = memory_config is not None or data_format is not None
    config = (
        memory.checked_config(memory_config or memory.DRAM_MEMORY_CONFIG)
        if places_results
        else None
    )

    @functools.cache
    def jitted(chip: Device) -> Callable[[Arguments], Any]:
        stored = None if data_format is None else chip._checked_dtype("data_format", data_format)
        block_float, settings = BLOCK_FLOATS.get(stored or ""), Settings(chip, **options)
        if config:
            cores_of(config, chip)
        if policy:
            _check_on_chip(policy, chip)
            settings = under(policy, settings)

        def result(array: Any) -> Any:
            if config is None or is_placed(array):
                return array
            converts = stored and jnp.issubdtype(array.dtype, jnp.floating)
            cast = array.astype(stored) if converts and not block_float else array
            placed = GridShardedArray(cast, config, chip)
            placed._block_float = block_float if converts else None
            return placed._holding(Locate(location(placed, is_result=True), "packer")(placed.array))

        def wanted(aval: Any) -> Held:
            if config is None:
                return UNKNOWN
            shaped = jax.ShapeDtypeStruct(aval.shape, aval.dtype)
            return Held(stored, where=location(GridShardedArray(shaped, config, chip)))

        def on_chip(arguments: Arguments) -> Any:
            stage = FirstStage(settings, policy, fuse)
            run = functools.partial(_run, tracked(fn), stage, settings, wanted, argnums)
            with _catalog.default_device(chip):
                results, changes = arguments.apply(run)
                return jax.tree.map(result, results, is_leaf=is_placed), changes

        function: Callable[[Arguments], Any] = scoped(on_chip, settings)
        return function

    @functools.wraps(fn, updated=())
    def offloaded(*args: Any, **kwargs: Any) -> Any:
        given, objects = unshared(args, kwargs)
        chip, arguments = device_of(given, device), Arguments(*given)
        with jax.disable_jit(False):
            results, changes = jitted(chip)(arguments)
        if arguments.is_checked:
            with _catalog.default_device(chip):
                plain = Arguments(*plain_arrays(given))
                show_as_written(lambda each: each.apply(tracked(fn)), plain)
        apply_changes(objects, changes)
        return results

    return offloaded


def _checked_values(values: Any, policy: Any) -> str:
    if values is None:
        return "chip" if policy else "xla"
    return checked_choice("values", values, ("xla", "chip"))


def _check_policy(policy: Any, *, has_options: bool) -> None:
    if policy is not None and not isinstance(policy, Policy):
        raise _ArgumentError(f"policy={policy!r} is not a Policy; pass tessella.Policy(...)")
    if policy and has_options:
        raise _ArgumentError(
            "a policy replaces math_fidelity and fp32_accumulate; give them to the Policy instead"
        )


def _check_on_chip(policy: Policy, chip: Device) -> None:
    for each in (policy, *(override for _, override in policy._nested())):
        for name in (name for name in FORMATS if getattr(each, name)):
            chip._checked_dtype(name, getattr(each, name))
        own = {"math_fidelity": each.math_fidelity, "packer_l1_acc": each.packer_l1_acc}
        own["norm"] = each.norm if each.norm == "ttnn" else None
        for name in (name for name in own if own[name] is not None and chip.family == "ipu"):
            raise UnsupportedError(
                f"{chip.name} is an IPU, and has no {name}={own[name]!r}; leave it out"
            )


def _checked_argnums(given: Any) -> tuple[int, ...] | None:
    if given is None:
        return None
    listed = given if isinstance(given, Sequence) and not isinstance(given, str) else [given]
    return tuple(
        checked_integer("weight_argnums", each, 0)
        for each in checked_items("weight_argnums", listed)
    )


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


def _run(
    fn: Callable[..., Any],
    stage: FirstStage,
    settings: Settings,
    wanted: Callable[[Any], Held],
    argnums: tuple[int, ...] | None,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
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
    if _calls_an_export(graph):
        graph = _lowered_graph(closed, settings)
    are_weights = weights_among(
        [leaves[i] for i in traced], graph, argnums, are_narrowed=stage.narrows_weights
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

    if settings.strict:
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


def _check_kernels(run: Callable[..., Any], settings: Settings, *arguments: Any) -> None:
    """Inside `shard_map` a function cannot be lowered alone, so there only the clock raises."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arguments)
        module: Any = jax.jit(run).lower(*shapes).compiler_ir("stablehlo")
        plain = dataclasses.replace(settings, optimize=False)
        graph = selected(ir.SymbolTable(module.operation), "main", plain)
        if lacking := lacking_kernels(graph) or (settings.values == "chip" and lacking_bits(graph)):
            raise UnsupportedError(lacking)
