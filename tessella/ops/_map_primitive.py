"""The primitive of `tile_map`. Its parameter holds the jaxpr of one shard.

Each rule transforms that jaxpr and binds the primitive again. So, as with the norms, a derivative
computes again what it needs of the forward pass.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, JaxprEqn, jaxpr_as_fun
from jax.interpreters import ad, mlir

from tessella.chips._description import Device
from tessella.errors import ClockError, TileMemoryError, UnsupportedError
from tessella.kernels._map import MapRequest, bytes_on_tile
from tessella.ops import _meshes
from tessella.ops._arrays import is_symbolic
from tessella.ops._map_passes import Body, Value, dtype_name
from tessella.ops._register import define_primitive, is_zero, zero_like
from tessella.ops._tags import Unpriced, lower_tagged


@dataclasses.dataclass(frozen=True)
class Mapping:
    """Where and how a function is mapped."""

    name: str
    tiles: tuple[int, ...]
    device: Device
    sync: bool = False
    fetches: bool = False
    is_tangent: bool = False

    def apply(
        self, fn: Callable[..., Any], operands: Sequence[Any], shared: Sequence[bool]
    ) -> list[Any]:
        """`fn` returns a list. An operand has the tiles along axis 0, unless it is `shared`."""
        avals = [_shard(jax.typeof(x), *each) for x, *each in zip(operands, shared, strict=True)]
        closed = jax.make_jaxpr(fn)(*avals)
        if not any(isinstance(each, jax.core.Tracer) for each in closed.consts):
            return list(_map_p.bind(*operands, call=_Call(self, closed, tuple(shared))))
        count = len(closed.consts)

        def opened(*arrays: Any) -> Any:
            return jaxpr_as_fun(ClosedJaxpr(closed.jaxpr, arrays[:count]))(*arrays[count:])

        return self.apply(opened, [*closed.consts, *operands], [*[True] * count, *shared])

    def derived(self, mode: str) -> Mapping:
        name = self.name.removesuffix("_tangent") if self.is_tangent else self.name
        return dataclasses.replace(self, name=f"{name}_{mode}", is_tangent=mode == "tangent")


def _shard(aval: Any, is_shared: bool) -> Any:
    if _meshes.cutting(aval, range(aval.ndim)):
        raise UnsupportedError(
            f"an operand of tile_map is sharded over chips as {aval.sharding.spec}; use shard_map, "
            "and place each chip's part inside it"
        )
    return aval if is_shared else _with_shape(aval, aval.shape[1:])


def _with_shape(aval: Any, shape: tuple[int, ...]) -> Any:
    return aval.update(shape=shape, sharding=aval.sharding.update(spec=jax.P(*[None] * len(shape))))


@dataclasses.dataclass(frozen=True, eq=False)
class _Call:
    mapping: Mapping
    jaxpr: Any
    shared: tuple[bool, ...]

    def __repr__(self) -> str:
        return f"{self.mapping.name} on {len(self.mapping.tiles)} tiles of {self.mapping.device}"

    def on_every_tile(self, *operands: Any) -> Any:
        in_axes, tiles = [None if each else 0 for each in self.shared], len(self.mapping.tiles)
        return jax.vmap(jaxpr_as_fun(self.jaxpr), tuple(in_axes), axis_size=tiles)(*operands)

    @functools.cached_property
    def tag(self) -> MapRequest | Unpriced:
        """Raises if the shards do not fit."""
        avals = [*self.jaxpr.in_avals, *self.jaxpr.out_avals]
        if any(is_symbolic(aval.shape) for aval in avals):
            return Unpriced("a shard's shape is symbolic; export with fixed shapes")
        body, mapping = Body(self.jaxpr.jaxpr), self.mapping
        shard_bytes, other_bytes = self._memory(body)
        try:
            passes = body.passes()
        except ClockError as error:
            return Unpriced(str(error))
        largest = max(avals, key=lambda aval: math.prod(aval.shape))
        return MapRequest(
            shape=tuple(largest.shape),
            dtype=dtype_name(largest),
            passes=tuple(map(tuple, passes)),
            shard_bytes=shard_bytes,
            other_bytes=other_bytes,
            **{name: value for name, value in vars(mapping).items() if name != "is_tangent"},
        )

    def _memory(self, body: Body) -> tuple[int, int]:
        device = self.mapping.device

        def size(value: Value) -> int:
            return bytes_on_tile(device, value.aval.shape, value.aval.dtype.itemsize)

        arguments = list(zip(body.arguments[::-1], self.shared[::-1], strict=False))[::-1]
        own = {v: f"operand {i}" for i, (v, is_shared) in enumerate(arguments) if not is_shared}
        other = {v: "a shared array" for v, is_shared in arguments if is_shared}
        other |= dict.fromkeys(body.constants, "a constant")
        own = {v.stored: "a result" for v in body.results if v.stored not in other} | own
        other |= dict.fromkeys(body.temporaries(size), "a temporary")
        ((tile, shards),) = collections.Counter(self.mapping.tiles).most_common(1)
        sizes = {v: size(v) * (shards if v in own else 1) for v in own | other}
        if (total := sum(sizes.values())) > device._usable_memory:
            largest = (
                f"{(own | other)[v]}, {v.aval.dtype} of shape {v.aval.shape}, takes {taken:,}"
                for v, taken in collections.Counter(sizes).most_common(3)
            )
            raise TileMemoryError(
                f"tile_map of {self.mapping.name} needs {total:,} bytes on tile {tile}, and "
                f"{device} has {device._usable_memory:,}: {'; '.join(largest)}. Use more tiles, "
                "and shard what is replicated"
            )
        return sum(map(size, own)), sum(map(size, other))


def _abstract_eval(*operands: Any, call: _Call) -> list[Any]:
    if call.jaxpr.out_avals and not call.mapping.is_tangent:
        _ = call.tag  # under grad a tangent is never launched, so its fit is checked when lowered
    tiles = len(call.mapping.tiles)
    return [_with_shape(aval, (tiles, *aval.shape)) for aval in call.jaxpr.out_avals]


def _lowering(ctx: mlir.LoweringRuleContext, *args: Any, call: _Call) -> Any:
    tag = call.tag
    if _meshes.is_left_to_compiler(ctx):
        tag = Unpriced("the compiler chooses how tile_map is spread over devices; use shard_map")
    return lower_tagged(ctx, args, tag, call.on_every_tile)


def _impl(*operands: Any, call: _Call) -> Any:
    """No clock runs outside jit, so nothing has to be compiled."""
    _abstract_eval(call=call)
    return call.on_every_tile(*operands)


def _batch(operands: Sequence[Any], dims: Sequence[int | None], *, call: _Call) -> Any:
    """A batch is a new first axis of each shard."""
    moved = [
        x if dim is None else jnp.moveaxis(x, dim, 0 if is_shared else 1)
        for x, dim, is_shared in zip(operands, dims, call.shared, strict=True)
    ]
    batched = jax.vmap(jaxpr_as_fun(call.jaxpr), tuple(None if d is None else 0 for d in dims))
    results = call.mapping.apply(batched, moved, call.shared)
    return results, [1] * len(results)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, call: _Call) -> Any:
    results = _map_p.bind(*primals, call=call)
    varies = [not is_zero(tangent) for tangent in tangents]
    is_smooth = [jnp.issubdtype(result.dtype, jnp.inexact) for result in results]

    def tangent(*arrays: Any) -> list[Any]:
        given, changes = arrays[: len(primals)], arrays[len(primals) :]

        def of_varying(*xs: Any) -> list[Any]:
            outputs = jaxpr_as_fun(call.jaxpr)(*_merged(varies, xs, given))
            return list(itertools.compress(outputs, is_smooth))

        return list(jax.jvp(of_varying, tuple(itertools.compress(given, varies)), changes)[1])

    changes = call.mapping.derived("tangent").apply(
        tangent,
        [*primals, *itertools.compress(tangents, varies)],
        [*call.shared, *itertools.compress(call.shared, varies)],
    )
    return results, _merged(is_smooth, changes, [zero_like(result) for result in results])


def _transpose(cotangents: Sequence[Any], *operands: Any, call: _Call) -> list[Any]:
    is_linear = [ad.is_undefined_primal(x) for x in operands]
    is_known, is_given = [not each for each in is_linear], [not is_zero(c) for c in cotangents]
    nothing, known = [None] * len(operands), list(itertools.compress(operands, is_known))

    def backward(*arrays: Any) -> list[Any]:
        def linear(*xs: Any) -> list[Any]:
            given = _merged(is_linear, xs, _merged(is_known, arrays, nothing))
            return list(itertools.compress(jaxpr_as_fun(call.jaxpr)(*given), is_given))

        avals = itertools.compress(call.jaxpr.in_avals, is_linear)
        return list(jax.linear_transpose(linear, *avals)(list(arrays[len(known) :])))

    results = call.mapping.derived("backward").apply(
        backward,
        [*known, *itertools.compress(cotangents, is_given)],
        [*itertools.compress(call.shared, is_known), *[False] * sum(is_given)],
    )
    each_tile = zip(results, itertools.compress(call.shared, is_linear), strict=True)
    return _merged(is_linear, [x.sum(0) if is_shared else x for x, is_shared in each_tile], nothing)


def _merged(is_new: Sequence[bool], new: Sequence[Any], old: Sequence[Any]) -> list[Any]:
    replacements = iter(new)
    return [next(replacements) if each else x for each, x in zip(is_new, old, strict=True)]


def _drop_dead_results(used: list[bool], eqn: JaxprEqn) -> tuple[list[bool], JaxprEqn | None]:
    if all(used) or not any(used):
        return [any(used)] * len(eqn.invars), eqn if any(used) else None
    call = eqn.params["call"]
    with eqn.ctx.manager:
        pruned = jax.make_jaxpr(
            lambda *xs: list(itertools.compress(jaxpr_as_fun(call.jaxpr)(*xs), used))
        )(*call.jaxpr.in_avals)
    outvars = list(itertools.compress(eqn.outvars, used))
    params = {"call": dataclasses.replace(call, jaxpr=pruned)}
    return [True] * len(eqn.invars), eqn.replace(outvars=outvars, params=params)


_map_p = define_primitive(
    "tile_map",
    impl=_impl,
    abstract_eval=_abstract_eval,
    lowering=_lowering,
    batch=_batch,
    jvp=_jvp,
    transpose=_transpose,
    dce=_drop_dead_results,
)
