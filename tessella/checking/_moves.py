"""The calls that stand for rows which only move elements, within a chip or between chips."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tessella._integers import ceil_div
from tessella.arrays._memory_config import DRAM_MEMORY_CONFIG, L1_MEMORY_CONFIG
from tessella.checking._images import convolved
from tessella.checking._other_kernels import TiledReshape, WaitingTilize
from tessella.checking._row import Launches, Row, priced
from tessella.chips._description import PAGE
from tessella.core._tensor import Tensor, interleaved_l1, sharded_home
from tessella.ops.collective import _api as collectives
from tessella.ops.collective._op import Collective
from tessella.ops.copy._op import Copy
from tessella.ops.reshard._api import grid_put
from tessella.ops.transpose._op import Transpose
from tessella.profiling._op_report import OpReport

TRANSPOSES = {"transpose": (-1, -2), "transpose_hc": (1, 2), "transpose_cn": (0, 1)}
"""The axes that each swaps."""
COLLECTIVES = ("all_gather", "reduce_scatter", "all_reduce")


def _source(row: Row) -> Tensor:
    return row.interleaved(row.sizes("logical", row.shape), row["memory"])


def _result(row: Row) -> Tensor:
    return row.interleaved(row.sizes("out_shape", row.shape), row["out_memory"] or row["memory"])


def transpose(row: Row) -> Launches:
    if row.op == "transpose_hc" and "sharded" not in row["memory"]:
        # Its shape is padded, so moving every row also stands for filling the result's padding.
        first, second, rows, width = row.shape
        y = row.interleaved((first, rows, ceil_div(second, PAGE) * PAGE, width), row["out_memory"])
        return row.launched(Transpose, _source(row), y, name="transpose", permutation=(0, 2, 1, 3))

    def fn(x: jax.Array) -> jax.Array:
        # ttnn copies the pages even if an axis has size 1, where a plan would launch nothing.
        if row.op == "transpose_cn" and 1 in x.shape[:2]:
            x = x.reshape(2, -1, *x.shape[2:])
        return x.swapaxes(*TRANSPOSES[row.op])

    return row.offloaded(fn, row.x)


def permute(row: Row) -> Launches:
    x, order = _source(row), row.sizes("dims")
    y = row.interleaved(tuple(x.shape[axis] for axis in order), row["out_memory"])
    fields = {"name": "transpose", "permutation": order, "by_rows": row.is_row_major}
    return row.launched(Transpose, x, y, **fields)


def reshape(row: Row) -> Launches:
    cls = Copy if row.is_row_major else TiledReshape
    return row.launched(cls, _source(row), _result(row), name="reshape")


def copy(row: Row) -> Launches:
    """A slice, a pad or a move reads as much as it writes."""
    y = _result(row)
    if row.op == "move" and "sharded" in row["memory"]:  # each core copies its own shard
        shard = Tensor((ceil_div(y.size, row.cores * PAGE), PAGE), y.dtype)
        shard = shard.at(sharded_home(shard, (shard.bands, 1), row.device))
        return row.launched(Copy, shard, shard, name="copy")
    name = row.op if row.op in ("move", "concat") else "copy"
    x = row.interleaved(y.shape, row["memory"])
    return row.launched(Copy, x, y, name=name, by_rows=row.is_row_major)


def concat(row: Row) -> Launches:
    if row.is_row_major or row.number("inputs") == 1:  # a prediction lists only the largest
        return copy(row)
    axis, count, shape = row.number("dim"), row.number("inputs"), list(row.other_shape)
    if whole := row.sizes("out_shape"):
        shape[axis] = (whole[axis] - row.shape[axis]) // (count - 1)
    other = row.array(shape, row["other_dtype"], row["other_memory"])
    return row.offloaded(lambda *xs: jnp.concatenate(xs, axis), row.x, *[other] * (count - 1))


def relayout(row: Row) -> Launches:
    """One of shards is the launch of a reshape to rows of another width, or from them."""
    if row.is_loose or "sharded" not in row["memory"] + row["out_memory"]:
        x = _source(row)
        y = row.interleaved(x.shape, row["out_memory"], row.settings.get("out_dtype", ""))
        return row.launched(WaitingTilize if row.flag("waits") else Copy, x, y, name=row.op)
    other = (math.prod(row.shape) // 16, 16)
    if row.op == "untilize":
        options: Any = {"launch": row.op, "config": DRAM_MEMORY_CONFIG}
        return row.offloaded(lambda x: x.reshape(other), row.x, **options)
    narrow = row.array(other, row["dtype"], "dram")
    return row.offloaded(lambda x: x.reshape(row.shape), narrow, launch=row.op)


def reshard(row: Row) -> Launches:
    is_for_a_halo = row.op == "to_sharded" and row["memory"] == "l1" and row.shape[-1] >= PAGE
    if row.is_row_major and row.op != "reshard" and not is_for_a_halo:
        return copy(row)
    shape, shard, memory = row.shape, row.sizes("out_shard"), row["out_memory"] or "l1"
    is_stated = shard and "sharded" in memory
    target = row.in_shards(shape, shard) if is_stated else row.memory_config(memory, shape)
    if row.is_row_major and is_for_a_halo:  # only a convolution launches that kernel
        image = (1, math.prod(shape[:-1]) // PAGE, PAGE, shape[-1])
        x, narrow = row.array(image, row["dtype"], row["memory"]), "bfloat4_b"
        options = {"config": target, "data_format": narrow}
        return convolved(row, x, image[-1], narrow, "reshard", (1, 3), **options)
    source = row.memory_config(row["memory"], shape)
    if source.shard_spec and source.shard_spec == target.shard_spec:  # `cores` is only one's
        source = row.memory_config(row["memory"], shape, row.cores // 2 or 2)
    x = row.array(shape, row["dtype"], source)
    return row.profiled(lambda x: grid_put(x, target), x, launch="reshard")


def create_heads(row: Row) -> Launches:
    size = row.number("head_dim") or row.sizes("out_shape")[-1]
    if not row.flag("decode"):
        return row.offloaded(
            lambda x: x.reshape(len(x), x.shape[2], -1, size).swapaxes(1, 2), row.x
        )
    x = row.array((row.number("batch"), row.shape[-1]), row["dtype"], row["memory"])
    return row.offloaded(lambda x: x.reshape(len(x), -1, size), x)


def concat_heads(row: Row) -> Launches:
    if not row.flag("decode"):
        return row.offloaded(lambda x: x.swapaxes(1, 2).reshape(len(x), x.shape[2], -1), row.x)
    shape = (row.number("batch"), row.number("q_heads"), row.shape[-1])
    return row.offloaded(
        lambda x: x.reshape(len(x), -1), row.array(shape, row["dtype"], row["memory"])
    )


def rotary(row: Row) -> Launches:
    *_, rows, width = row.shape

    def fn(x: jax.Array, cosines: jax.Array, sines: jax.Array) -> jax.Array:
        if row.settings.get("kernel") == "llama":
            turned = jnp.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(x.shape)
        else:
            turned = jnp.concatenate([-x[..., width // 2 :], x[..., : width // 2]], -1)
        return x * cosines + turned * sines

    if "sharded" in row["other_memory"]:
        table = row.other
    else:
        memory = "l1" if "sharded" in row["memory"] else row["other_memory"]
        table = row.array((1, 1, rows, width), "bfloat16", memory)
    return row.offloaded(fn, row.x, table, table)


def update_cache(row: Row) -> Launches:
    shape = row.shape
    if row.op == "update_cache":
        shape = (row.number("batch"), row.number("kv_heads"), 1, shape[-1])
    cache = row.array((*shape[:2], PAGE + shape[2], shape[3]), row["other_dtype"], "dram")
    fn = functools.partial(lax.dynamic_update_slice, start_indices=(0, 0, PAGE, 0))
    new = row.array(shape, row["dtype"], row["memory"])
    return row.offloaded(fn, cache, new, data_format=row["other_dtype"], config=DRAM_MEMORY_CONFIG)


def embedding(row: Row) -> Launches:
    shape = row.other_shape[-2:] if row["other_shape"] else (PAGE, row.sizes("out_shape")[-1])
    table = row.array(shape, row["other_dtype"], row["other_memory"])
    return row.offloaded(lambda table, ids: table[ids], table, row.x, launch="gather")


def collective(row: Row) -> Launches:
    """It takes the links and the topology that the row states, and otherwise its card's own."""
    launches: list[OpReport] = []
    for launch in _on_usual_links(row):
        op, links = launch._request, row.device._links
        if not (isinstance(op, Collective) and links):
            launches.append(launch)
            continue
        links = dataclasses.replace(links, count=row.number("num_links", links.count))
        topology = row.settings.get("topology")
        is_ring = topology in ("Ring", "Torus") and op.chips > 2 if topology else op.is_ring
        device = dataclasses.replace(op.device, _links=links)
        launches += priced(dataclasses.replace(op, device=device, is_ring=is_ring))
    return launches


def _on_usual_links(row: Row) -> Launches:
    if row.op == "all_reduce" and "sharded" in row["memory"]:
        # That kernel's buffers persist, so it has no barrier. Only a language model launches it.
        home, chips = interleaved_l1(row.device), int(row["chips"])
        op = Collective(
            "all_reduce",
            len(row.shape) - 1,
            row.device,
            (),
            home,
            home,
            row["dtype"],
            row.shape,
            chips,
        )
        return priced(dataclasses.replace(op.routed(), has_barrier=False))
    auto = (jax.sharding.AxisType.Auto,)
    mesh, dtype = jax.sharding.AbstractMesh((int(row["chips"]),), ("chips",), auto), row["dtype"]

    def each_chip(x: jax.Array) -> Any:
        if row.op == "all_reduce":
            return lax.psum(x, "chips")
        options = {"axis_name": "chips", "axis": row.number("dim", -1), "device": row.device}
        op = functools.partial(getattr(collectives, row.op), **options)
        if row.on_ipu:
            return op(x)
        placed = grid_put(x, row.memory_config(row["memory"], row.shape), dtype, row.device)
        is_in_l1 = row["out_memory"] == "l1"
        return op(placed, memory_config=L1_MEMORY_CONFIG if is_in_l1 else DRAM_MEMORY_CONFIG)

    whole, values = jax.P(), "bfloat16" if dtype.endswith("_b") else dtype
    x = jax.ShapeDtypeStruct(row.shape, values, sharding=jax.NamedSharding(mesh, whole))
    fn = jax.shard_map(each_chip, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)
    return row.profiled(fn, x)
