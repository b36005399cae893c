"""`offload`: puts a function's ordinary JAX ops on the chip."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from tessella._integers import checked_integer, checked_items
from tessella.arrays import _memory_config as memory
from tessella.arrays._grid_sharded import GridShardedArray, cores_of
from tessella.arrays._placement import device_of, is_placed, plain_arrays
from tessella.chips import _catalog
from tessella.chips._description import Device, DeviceLike
from tessella.chips._formats import BLOCK_FLOATS, BlockFloat
from tessella.compiler import _batches
from tessella.compiler._first_stage import FirstStage, under
from tessella.compiler._policy import FORMATS, Policy
from tessella.compiler._tracing import run_rewritten
from tessella.core._arguments import Arguments, check_callable, checked_choice, checked_flag
from tessella.core._checks import show_as_written
from tessella.core._located import Locate, location
from tessella.core._scope import Settings, scoped
from tessella.core._state import apply_changes, tracked, unshared
from tessella.core._stock import FIDELITIES
from tessella.core.exact._held import UNKNOWN, Held
from tessella.errors import UnsupportedError, _ArgumentError


def offload(
    fn: Callable[..., Any],
    device: DeviceLike = None,
    *,
    fuse: bool = True,
    math_fidelity: str | None = None,
    fp32_accumulate: bool | None = None,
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
        math_fidelity: `LoFi`, `HiFi2`, `HiFi3` or `HiFi4`, on Tensix. If None, `HiFi4`.
        fp32_accumulate: keep partial sums in float32, or in 16 bits. If None, they have 16 bits,
            but the chip's values have ttnn's sums: float32 for reductions and float32 operands.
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
    if fp32_accumulate is not None:
        accumulates = checked_flag("fp32_accumulate", fp32_accumulate)
    fidelity = "HiFi4" if math_fidelity is None else math_fidelity
    options: dict[str, Any] = {
        "math_fidelity": checked_choice("math_fidelity", fidelity, FIDELITIES),
        "fp32_accumulate": accumulates,
        "max_cores": None if max_cores is None else checked_integer("max_cores", max_cores, 1),
        "optimize": checked_flag("optimize", optimize),
        "strict": checked_flag("strict", strict),
        "values": values,
    }
    _check_policy(policy, has_options=math_fidelity is not None or bool(accumulates))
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
            run = functools.partial(run_rewritten, tracked(fn), stage, settings, wanted, argnums)
            with _catalog.default_device(chip):
                results, changes = arguments.apply(run)
                return jax.tree.map(result, results, is_leaf=is_placed), changes

        function: Callable[[Arguments], Any] = scoped(on_chip, settings)
        return function

    @functools.cache
    def for_sharded(chip: Device) -> Callable[[Arguments], Any]:
        def plain(arguments: Arguments) -> Any:
            with _catalog.default_device(chip):
                return arguments.apply(tracked(fn))

        return jax.jit(functools.partial(_batches.on_each_part, chip, jitted(chip), plain))

    @functools.wraps(fn, updated=())
    def offloaded(*args: Any, **kwargs: Any) -> Any:
        given, objects = unshared(args, kwargs)
        chip, arguments = device_of(given, device), Arguments(*given)
        places_arrays = places_results or any(map(is_placed, jax.tree.leaves(given, is_placed)))
        may_split = not places_arrays and _batches.is_sharded(arguments)
        with jax.disable_jit(False):
            results, changes = (for_sharded if may_split else jitted)(chip)(arguments)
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
