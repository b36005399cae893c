"""What JAX's device meshes mean for a kernel: counts are per chip."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.interpreters import mlir

from tessella.ops._arrays import is_symbolic
from tessella.ops._jax_versions import device_count
from tessella.ops._tags import Unpriced


def shape_on_chip(aval: Any) -> tuple[Any, ...]:
    """The shard's shape under explicit axes. Inside `shard_map`, shapes are the shard's already."""
    sizes = aval.sharding.mesh.shape
    names = ((axes,) if isinstance(axes, str) else axes or () for axes in aval.sharding.spec)
    ways = (math.prod(sizes[name] for name in axes) for axes in names)
    return tuple(size // way for size, way in zip(aval.shape, ways, strict=True))


def why_unpriced(ctx: mlir.LoweringRuleContext, whole_axes: Sequence[int]) -> Unpriced | None:
    """Whether the first operand's shard is unknown, or is cut along an axis that must be whole."""
    aval: Any = ctx.avals_in[0]
    mesh = aval.sharding.mesh
    if is_symbolic(aval.shape):
        return Unpriced(f"the shape {aval.shape} is symbolic; export with fixed shapes")
    known = math.prod(mesh.shape[axis] for axis in (*mesh.manual_axes, *mesh.explicit_axes))
    if device_count(ctx) > known:
        return Unpriced(
            f"the compiler chooses how a kernel is spread over {device_count(ctx)} devices; "
            "use shard_map or explicit mesh axes"
        )
    if any(shape_on_chip(aval)[axis] != aval.shape[axis] for axis in whole_axes):
        return Unpriced(
            f"a kernel sharded as {aval.sharding.spec} needs a collective between chips, which "
            "has no tile program; use shard_map, where each chip's kernel is counted"
        )
    return None


def with_free_sharding(ctx: mlir.LoweringRuleContext, compute: Callable[..., Any]) -> Any:
    """Leaves the sharding inside `compute` to the compiler, and fixes that of its results."""
    avals: Any = ctx.avals_out
    axes = avals[0].sharding.mesh.explicit_axes
    if not axes:
        return compute
    return jax.sharding.auto_axes(compute, axes=axes, out_sharding=[a.sharding for a in avals])


def parameter_sharding(x: Any, group_axes: int) -> Any:
    """How a [*groups, width] operand is sharded beside the aval `x`."""
    spec = tuple(x.sharding.spec)
    return x.sharding.update(spec=jax.P(*spec[:group_axes], spec[-1]))


def conformed(arrays: Sequence[jax.Array], shardings: Sequence[Any]) -> list[jax.Array]:
    """Gives all operands one mesh type. Under `shard_map`, the cast transposes to a psum."""
    varying = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    everywhere = frozenset().union(*varying)
    conforming = []
    for array, own, sharding in zip(arrays, varying, shardings, strict=True):
        if sharding.mesh.explicit_axes and jax.typeof(array).sharding.spec != sharding.spec:
            array = jax.sharding.reshard(array, sharding)
        if missing := tuple(sorted(everywhere - own)):
            array = jax.lax.pcast(array, missing, to="varying")
        conforming.append(array)
    return conforming
