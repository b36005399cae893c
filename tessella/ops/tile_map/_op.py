"""The op of `tile_map`, which holds the jaxpr of one shard.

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
from typing import Annotated, Any, Self

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.interpreters import ad, mlir

from tessella.chips._description import Device
from tessella.core import _meshes
from tessella.core._op import PrimitiveOp
from tessella.core._primitive import Batched, Pair, is_zero, zero_like
from tessella.core._tags import Tag, Unpriced
from tessella.core._tensor import Tensor, Tiles
from tessella.core.graph._from_jaxpr import dtype_name, from_jaxpr
from tessella.core.graph._graph import Value
from tessella.errors import ClockError, TileMemoryError, UnsupportedError
from tessella.ops.tile_map._passes import ShardWork, fullest, inlined, passes, work_of
from tessella.ops.tile_map._programs import Pass, bytes_on_tile, map_program
from tessella.sim._program import Program


class TileMap(PrimitiveOp):
    """Where and how a function is mapped. `apply` gives it the function."""

    kind, strategy, primitive_name = "map", "tile_map", "tile_map"
    name: Annotated[str, "name"]
    tiles: Annotated[Tiles, "tiles"]
    device: Annotated[Device, "device"]
    sync: Annotated[bool, "sync"] = False
    fetches: Annotated[bool, "fetches"] = False
    """The shards first come through the exchange, unless they are the program's inputs."""
    shape: Annotated[tuple[int, ...], "shape"] = ()
    """Of the largest shard."""
    dtype: Annotated[str, "dtype"] = ""
    passes: Annotated[tuple[Pass, ...], "passes"] = ()
    shard_bytes: Annotated[int, "shard_bytes"] = 0
    """Of one shard's operands and results."""
    other_bytes: Annotated[int, "other_bytes"] = 0
    """The most that a tile needs beside its shards: shared operands and temporaries."""
    jaxpr: Any = None
    shared: tuple[bool, ...] = ()
    is_tangent: bool = False

    def __repr__(self) -> str:
        return f"{self.name} on {len(self.tiles)} tiles of {self.device}"

    @property
    def results(self) -> tuple[Tensor, ...]:
        """The largest shard stands for them all."""
        return (Tensor(self.shape, self.dtype),)

    operands = results

    @property
    def only_loads(self) -> bool:
        return self.fetches

    @property
    def result_tiles(self) -> Tiles:
        return self.tiles

    @property
    def published_kind(self) -> str:
        if self.device.family != "ipu" or len(self.passes) != 1 or "float" not in self.dtype:
            return ""
        ((name, shape, *_),) = self.passes
        if name in ("add", "sub", "mul", "scaled_add"):
            return "elementwise"
        return name if name == "matmul" and min(shape[1:]) > 1 else ""

    @property
    def extents(self) -> tuple[int, ...]:
        name, shape, *_ = self.passes[0] if self.passes else ("", ())
        if name == "matmul":
            return shape[0] * shape[1], *shape[2:]
        return math.prod(shape[:-1]), math.prod(shape[-1:])

    def programs(self) -> list[Program]:
        return [map_program(self)]

    def apply(
        self, fn: Callable[..., Any], operands: Sequence[Any], shared: Sequence[bool]
    ) -> list[Any]:
        """`fn` returns a list. An operand has the tiles along axis 0, unless it is `shared`."""
        avals = [_shard(jax.typeof(x), *each) for x, *each in zip(operands, shared, strict=True)]
        closed = jax.make_jaxpr(fn)(*avals)
        if not any(isinstance(each, jax.core.Tracer) for each in closed.consts):
            return dataclasses.replace(self, jaxpr=closed, shared=tuple(shared)).bind(*operands)
        count = len(closed.consts)

        def opened(*arrays: Any) -> Any:
            return jaxpr_as_fun(ClosedJaxpr(closed.jaxpr, arrays[:count]))(*arrays[count:])

        return self.apply(opened, [*closed.consts, *operands], [*[True] * count, *shared])

    def _derived(self, mode: str) -> TileMap:
        name = self.name.removesuffix("_tangent") if self.is_tangent else self.name
        return dataclasses.replace(self, name=f"{name}_{mode}", is_tangent=mode == "tangent")

    def sized(self, *avals: Any) -> Tag:
        return self._tag

    @functools.cached_property
    def _tag(self) -> Tag:
        """Raises if the shards do not fit."""
        avals = [*self.jaxpr.in_avals, *self.jaxpr.out_avals]
        if any(_meshes.is_symbolic(aval.shape) for aval in avals):
            return Unpriced("a shard's shape is symbolic; export with fixed shapes")
        graph = from_jaxpr(self.jaxpr.jaxpr)
        constants = [value for each in graph.nested() for value in each.constants]
        work = work_of(inlined(graph))
        room = self._memory(work, constants)
        try:
            found = tuple(passes(work))
        except ClockError as error:
            return Unpriced(str(error))
        largest = max(avals, key=lambda aval: math.prod(aval.shape))
        where = self.name, self.tiles, self.device, self.sync, self.fetches
        return TileMap(*where, tuple(largest.shape), dtype_name(largest), found, *room)

    def _memory(self, work: ShardWork, constants: list[Value]) -> tuple[int, int]:
        device, graph = self.device, work.graph

        def size(value: Value) -> int:
            return bytes_on_tile(device, value.shape, value.origin.aval.dtype.itemsize)

        arguments = list(zip(graph.arguments, self.shared, strict=True))
        own = {v: f"operand {i}" for i, (v, is_shared) in enumerate(arguments) if not is_shared}
        other = {v: "a shared array" for v, is_shared in arguments if is_shared}
        other |= dict.fromkeys(constants, "a constant")
        own = {
            work.stored(v): "a result" for v in graph.results if work.stored(v) not in other
        } | own
        kept = {work.stored(v) for v in graph.results}
        other |= dict.fromkeys(fullest(work, kept, size), "a temporary")
        ((tile, shards),) = collections.Counter(self.tiles).most_common(1)
        sizes = {v: size(v) * (shards if v in own else 1) for v in own | other}
        if (total := sum(sizes.values())) > device._usable_memory:
            largest = (
                f"{(own | other)[v]}, {v.origin.aval.dtype} of shape {v.shape}, takes {taken:,}"
                for v, taken in collections.Counter(sizes).most_common(3)
            )
            raise TileMemoryError(
                f"tile_map of {self.name} needs {total:,} bytes on tile {tile}, and "
                f"{device} has {device._usable_memory:,}: {'; '.join(largest)}. Use more tiles, "
                "and shard what is replicated"
            )
        return sum(map(size, own)), sum(map(size, other))

    def check(self, *avals: Any) -> None:
        """Under grad a tangent is never launched, so its fit is checked when lowered."""
        if self.jaxpr.out_avals and not self.is_tangent:
            self.sized()

    def result_types(self, *avals: Any) -> list[Any]:
        return [_with_shape(aval, (len(self.tiles), *aval.shape)) for aval in self.jaxpr.out_avals]

    def values(self, *operands: jax.Array) -> Any:
        in_axes = tuple(None if each else 0 for each in self.shared)
        return jax.vmap(jaxpr_as_fun(self.jaxpr), in_axes, axis_size=len(self.tiles))(*operands)

    def run(self, *operands: Any) -> Any:
        """No clock runs outside jit, so nothing has to be compiled."""
        self.check()
        return self.values(*operands)

    def tag(self, ctx: mlir.LoweringRuleContext) -> Tag:
        tag, why = self.sized(), "the compiler chooses how tile_map is spread over devices"
        return Unpriced(f"{why}; use shard_map") if _meshes.is_left_to_compiler(ctx) else tag

    def batched(self, operands: Sequence[Any], dims: Sequence[Any]) -> Batched:
        """A batch is a new first axis of each shard."""
        moved = [
            x if dim is None else jnp.moveaxis(x, dim, 0 if is_shared else 1)
            for x, dim, is_shared in zip(operands, dims, self.shared, strict=True)
        ]
        batched = jax.vmap(jaxpr_as_fun(self.jaxpr), tuple(None if d is None else 0 for d in dims))
        results = self.apply(batched, moved, self.shared)
        return results, [1] * len(results)

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any]) -> Pair:
        results = self.bind(*primals)
        varies = [not is_zero(tangent) for tangent in tangents]
        is_smooth = [jnp.issubdtype(result.dtype, jnp.inexact) for result in results]

        def tangent(*arrays: Any) -> list[Any]:
            given, changes = arrays[: len(primals)], arrays[len(primals) :]

            def of_varying(*xs: Any) -> list[Any]:
                outputs = jaxpr_as_fun(self.jaxpr)(*_merged(varies, xs, given))
                return list(itertools.compress(outputs, is_smooth))

            return list(jax.jvp(of_varying, tuple(itertools.compress(given, varies)), changes)[1])

        changes = self._derived("tangent").apply(
            tangent,
            [*primals, *itertools.compress(tangents, varies)],
            [*self.shared, *itertools.compress(self.shared, varies)],
        )
        return results, _merged(is_smooth, changes, [zero_like(result) for result in results])

    def transpose(self, cotangents: Sequence[Any], *operands: Any) -> list[Any]:
        is_linear = [ad.is_undefined_primal(x) for x in operands]
        is_known, is_given = [not each for each in is_linear], [not is_zero(c) for c in cotangents]
        nothing, known = [None] * len(operands), list(itertools.compress(operands, is_known))

        def backward(*arrays: Any) -> list[Any]:
            def linear(*xs: Any) -> list[Any]:
                given = _merged(is_linear, xs, _merged(is_known, arrays, nothing))
                return list(itertools.compress(jaxpr_as_fun(self.jaxpr)(*given), is_given))

            avals = itertools.compress(self.jaxpr.in_avals, is_linear)
            return list(jax.linear_transpose(linear, *avals)(list(arrays[len(known) :])))

        results = self._derived("backward").apply(
            backward,
            [*known, *itertools.compress(cotangents, is_given)],
            [*itertools.compress(self.shared, is_known), *[False] * sum(is_given)],
        )
        each_tile = zip(results, itertools.compress(self.shared, is_linear), strict=True)
        summed = [x.sum(0) if is_shared else x for x, is_shared in each_tile]
        return _merged(is_linear, summed, nothing)

    def pruned(self, used: Sequence[bool]) -> Self:
        def kept(*shards: Any) -> list[Any]:
            return list(itertools.compress(jaxpr_as_fun(self.jaxpr)(*shards), used))

        return dataclasses.replace(self, jaxpr=jax.make_jaxpr(kept)(*self.jaxpr.in_avals))


def _shard(aval: Any, is_shared: bool) -> Any:
    if _meshes.cutting(aval, range(aval.ndim)):
        raise UnsupportedError(
            f"an operand of tile_map is sharded over chips as {aval.sharding.spec}; use shard_map, "
            "and place each chip's part inside it"
        )
    return aval if is_shared else _with_shape(aval, aval.shape[1:])


def _with_shape(aval: Any, shape: tuple[int, ...]) -> Any:
    return aval.update(shape=shape, sharding=aval.sharding.update(spec=jax.P(*[None] * len(shape))))


def _merged(is_new: Sequence[bool], new: Sequence[Any], old: Sequence[Any]) -> list[Any]:
    replacements = iter(new)
    return [next(replacements) if each else x for each, x in zip(is_new, old, strict=True)]
