"""What JAX's device meshes mean for a kernel: counts are per chip."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax.interpreters import mlir

from tessella._jax_versions import device_count
from tessella.core._tags import Unpriced
from tessella.errors import _ArgumentError

AxisName = str | tuple[str, ...]


def axis_names(axes: Any) -> tuple[str, ...]:
    if axes is None:
        return ()
    return tuple(axes) if isinstance(axes, tuple | list) else (axes,)


def checked_axis_size(axis_name: Any) -> int:
    try:
        return int(jax.lax.axis_size(axis_names(axis_name)))
    except (NameError, TypeError):
        raise _ArgumentError(
            f"axis_name={axis_name!r} is not bound; call this inside a jax.shard_map over that axis"
        ) from None


def is_mesh_axis(name: str) -> bool:
    """Whether `shard_map` binds it, and not `vmap`."""
    return name in jax.sharding.get_abstract_mesh().manual_axes


def shape_on_chip(aval: Any) -> tuple[Any, ...]:
    """The shard's shape under explicit axes. Inside `shard_map`, shapes are the shard's already."""
    sizes = aval.sharding.mesh.shape
    ways = (math.prod(sizes[name] for name in axis_names(axes)) for axes in aval.sharding.spec)
    return tuple(size // way for size, way in zip(aval.shape, ways, strict=True))


def cutting(aval: Any, axes: Iterable[int]) -> tuple[str, ...]:
    """The explicit mesh axes that cut any of the array's `axes`."""
    sizes = aval.sharding.mesh.shape
    return tuple(n for axis in axes for n in axis_names(aval.sharding.spec[axis]) if sizes[n] > 1)


def mesh_of(avals: Iterable[Any]) -> Any:
    """An array that was made outside any mesh is replicated over the others', or the context's."""
    meshes = (aval.sharding.mesh for aval in avals if not aval.sharding.mesh.empty)
    return next(meshes, jax.sharding.get_abstract_mesh())


def is_left_to_compiler(ctx: mlir.LoweringRuleContext) -> bool:
    mesh = mesh_of(ctx.avals_in)
    known = math.prod(mesh.shape[axis] for axis in (*mesh.manual_axes, *mesh.explicit_axes))
    return device_count(ctx) > known


def sees_whole_arrays(ctx: mlir.LoweringRuleContext) -> bool:
    """Whether no mesh axis is left to cut them: on one device, or in a `shard_map` over all."""
    mesh = mesh_of(ctx.avals_in)
    return device_count(ctx) == math.prod(mesh.shape[axis] for axis in mesh.manual_axes)


def why_unpriced(ctx: mlir.LoweringRuleContext, whole_axes: Iterable[int] = ()) -> Unpriced | None:
    """Whether the first operand's shard is unknown, or is cut along an axis that must be whole."""
    aval: Any = ctx.avals_in[0]
    if is_symbolic(aval.shape):
        return Unpriced(f"the shape {aval.shape} is symbolic; export with fixed shapes")
    if is_left_to_compiler(ctx):
        return Unpriced(
            f"the compiler chooses how a kernel is spread over {device_count(ctx)} devices; "
            "use shard_map or explicit mesh axes"
        )
    if cutting(aval, whole_axes):
        return Unpriced(
            f"the sharding {aval.sharding.spec} cuts an axis that one chip's tiles must hold; "
            "use shard_map, and place each chip's part inside it"
        )
    return None


def why_any_unpriced(ctx: mlir.LoweringRuleContext) -> Unpriced | None:
    """For a stock kernel, of which no mesh axis may cut any array."""
    avals: Any = [*ctx.avals_in, *ctx.avals_out]
    if not is_left_to_compiler(ctx) and not any(cutting(a, range(a.ndim)) for a in avals):
        return None
    return Unpriced(
        f"the compiler chooses how an offloaded op is spread over {device_count(ctx)} devices; "
        "use shard_map"
    )


def with_free_sharding(ctx: mlir.LoweringRuleContext, compute: Callable[..., Any]) -> Any:
    """Leaves the sharding inside `compute` to the compiler, and fixes that of its results."""
    avals: Any = ctx.avals_out
    axes = avals[0].sharding.mesh.explicit_axes
    if not axes:
        return compute
    return jax.sharding.auto_axes(compute, axes=axes, out_sharding=[a.sharding for a in avals])


def varying_alike(arrays: Sequence[jax.Array], axes: Iterable[str] = ()) -> list[jax.Array]:
    """Casts all to vary over `axes` and one another's manual axes. That transposes to a psum."""
    varying = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    everywhere = frozenset(axes).union(*varying)
    missing = (tuple(sorted(everywhere - own)) for own in varying)
    return [
        jax.lax.pcast(array, names, to="varying") if names else array
        for array, names in zip(arrays, missing, strict=True)
    ]


def per_chip(fn: Callable[..., Any], mesh: Any, in_specs: Any, out_specs: Any) -> Any:
    """`fn` on each chip's part of arrays that explicit axes shard."""
    specs = {"in_specs": in_specs, "out_specs": out_specs}
    return jax.shard_map(
        fn, mesh=mesh, axis_names=set(mesh.explicit_axes), check_vma=False, **specs
    )


def is_symbolic(shape: Sequence[Any]) -> bool:
    return any(map(jax.export.is_symbolic_dim, shape))
