"""The calls that stand for rows of matmuls and of attention."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tessella._integers import ceil_div
from tessella.arrays._memory_config import DRAM_MEMORY_CONFIG, L1_MEMORY_CONFIG
from tessella.checking._row import Launches, Row
from tessella.chips._description import PAGE
from tessella.ops.attention._api import attention as attention_call
from tessella.ops.matmul import _configs as configs
from tessella.ops.matmul._api import matmul as matmul_call
from tessella.ops.matmul._minimal import DEFAULT_BLOCK, Minimal, cores_across
from tessella.ops.matmul._op import Matmul


def matmul(row: Row) -> Launches:
    if row.on_ipu:
        return row.offloaded(_on_each_tile, row.x, row.other)
    if row.settings.get("program") == "minimal":
        return _minimal_matmul(row)
    (*batch, k, n), config = row.other_shape, None if row.is_loose else _program_config(row)
    activation = row.settings.get("activation")

    def fn(a: jax.Array, b: jax.Array, *bias: jax.Array) -> Any:
        if math.prod(a.shape[:-2]) > math.prod(batch) > 1:  # several of a's share one of b's
            a = a.reshape(*batch, -1, k)
        return matmul_call(
            a,
            b,
            *bias,
            activation=activation,
            packer_l1_acc=row.flag("packer_l1_acc"),
            in0_block_w=row.number("in0_block_w"),
            program_config=config,
            math_fidelity=row["fidelity"] or "HiFi4",
        )

    bias = [row.array((n,), "bfloat16", "dram")] * row.flag("bias", False)
    return row.offloaded(fn, row.x, row.other, *bias)


def _on_each_tile(a: jax.Array, b: jax.Array) -> jax.Array:
    batch = tuple(range(b.ndim - 2))
    return lax.dot_general(a, b, (((a.ndim - 1,), (b.ndim - 2,)), (batch, batch)))


def _program_config(row: Row) -> Any:
    """Returns None if it had one of its own, which the row does not give in full."""
    program = row.settings.get("program")
    if program == "auto" or _may_be_ttnns(row):
        return "ttnn"
    if not {"program_grid", "in0_block_w"} <= row.settings.keys():
        return None
    (x, y), (*batch, _, n) = row.sizes("program_grid"), row.other_shape
    is_fused = math.prod(batch) == 1
    bands = ceil_div(math.prod(row.shape[:-1]) if is_fused else row.shape[-2], PAGE)
    columns = ceil_div(n, PAGE)
    own_m = row.number("per_core_M", ceil_div(bands, y))
    own_n = row.number("per_core_N", ceil_div(columns, x))
    fields: dict[str, Any] = {
        "compute_with_storage_grid_size": (x, y),
        "in0_block_w": row.number("in0_block_w"),
        "per_core_M": own_m,
        "per_core_N": own_n,
    }
    for name in ("out_subblock", *["out_block"] * (program != "batched")):
        height, width = row.sizes(name, (0, 0))
        if height and not (own_m % height or own_n % width):
            fields |= {f"{name}_h": height, f"{name}_w": width}
    if program == "mcast_2d":
        is_turned = row.flag("transpose_mcast", False)
        return configs.MatmulMultiCoreReuseMultiCastProgramConfig(
            **fields, transpose_mcast=is_turned
        )
    if "per_core_M" not in row.settings:
        return None
    if program == "mcast_1d":
        is_wide = row.flag("mcast_in0", own_m >= bands)
        return configs.MatmulMultiCoreReuseMultiCast1DProgramConfig(**fields, mcast_in0=is_wide)
    return configs.MatmulMultiCoreReuseProgramConfig(**fields) if program == "batched" else None


def _may_be_ttnns(row: Row) -> bool:
    """A row that says nothing is taken to have ttnn's split if that is a line of cores.

    On a grid, callers mostly name their own. So did one whose cores share out a batch.
    """
    if row.settings or "sharded" in row["memory"]:
        return False
    a, b = (jax.ShapeDtypeStruct(x.shape[-2:], x.dtype) for x in (row.x, row.other))
    if (batch := math.prod(row.other_shape[:-2])) == 1:
        a = jax.ShapeDtypeStruct(row.shape, a.dtype)
    (op,) = row.profiled(functools.partial(matmul_call, program_config="ttnn"), a, b)
    shares_batch = batch > 1 and row.cores > op.num_tiles and not row.cores % batch
    return "1D" in op.config["program_config"] and not shares_batch


def _minimal_matmul(row: Row) -> Launches:
    rows, (k, n) = math.prod(row.shape[:-1]), row.other_shape[-2:]
    a = row.interleaved((1, rows, k), row["memory"])
    b = row.interleaved((1, k, n), row["other_memory"], row["other_dtype"])
    bias = [row.interleaved((1, n), "dram", "bfloat16")] if row.settings.get("bias") else []
    result = row.interleaved((1, rows, n), row["out_memory"], row.settings.get("out_dtype", ""))
    height, depth, width = row.sizes("block_mkn") or (DEFAULT_BLOCK,) * 3

    def kernel(**fields: Any) -> Matmul:
        op = Matmul(**fields)
        subblock: Any = row.sizes("out_subblock") or (2, 2)
        return dataclasses.replace(op, minimal=Minimal(cores_across(op), height, width, subblock))

    return row.launched(
        kernel,
        a,
        result,
        name="matmul",
        operands=(a, b, *bias),
        math_fidelity=row["fidelity"] or "HiFi2",
        fp32_accumulate=row["fp32_acc"] != "0",
        activation=row.settings.get("activation"),
        in0_block_w=depth,
    )


def sparse_matmul(row: Row) -> Launches:
    *_, experts, k, n = row.other_shape
    rows = row.array((row.number("active_experts"), k), row["dtype"], row["memory"])
    weights = row.array((experts, k, n), row["other_dtype"], row["other_memory"])
    return row.offloaded(lax.ragged_dot, rows, weights, row.array((experts,), "int32", "dram"))


def attention(row: Row) -> Launches:
    (batch, heads, rows, width), (_, key_heads, keys, _) = row.shape, row.other_shape
    if row.op.endswith("decode"):
        batch, heads, rows = heads, row.number("q_heads", rows), 1
        # Without a position, it is halfway to the most that it can be.
        keys = row.number("context", row.number("context_at_most", keys) // 2)
    value_width = row.number("v_head_dim", row.sizes("v_shape", [width])[-1])
    start, window = row.number("chunk_start", 0), row.number("window")
    memory = "l1" if "sharded" in row["memory"] else row["memory"]
    q = row.array((batch, rows, heads, width), row["dtype"], memory)
    k, v = (
        row.array((batch, keys, key_heads, size), row["other_dtype"], row["other_memory"])
        for size in (width, value_width)
    )
    masks = []
    if any(name.startswith("mask") for name in row.settings):
        shape = row.sizes("mask_shape", (1, 1, rows, keys))
        dtype = row.settings.get("mask_dtype", row["dtype"])
        masks.append(row.array(shape, dtype, row.settings.get("mask_memory", "dram")))
    # Where they are not stated, these are as in every row that states them.
    is_usual = row["fidelity"] == "HiFi4" and rows > 1
    accumulates = row["fp32_acc"] == "1" if row["fp32_acc"] else is_usual
    approximates = row.flag("exp_approx_mode", False if masks and accumulates else None)

    def fn(q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array | None = None) -> Any:
        if start or window:
            lag = jnp.arange(start, start + rows)[:, None] - jnp.arange(keys)[None]
            mask = (lag >= 0) & (lag < (window or keys))
        return attention_call(
            q,
            k,
            v if row.flag("separate_v", True) else k[..., :value_width],
            mask=mask,
            is_causal=row.flag("causal", False) and not start,
            q_chunk_size=row.number("q_chunk_size", PAGE),
            k_chunk_size=row.number("k_chunk_size", PAGE if rows > 1 else None),
            exp_approx_mode=approximates,
        )

    return row.offloaded(
        fn,
        *(q, k, v, *masks),
        launch="attention",
        config=DRAM_MEMORY_CONFIG if row["out_memory"] in ("", "dram") else L1_MEMORY_CONFIG,
        math_fidelity=row["fidelity"] or "HiFi2",
        fp32_accumulate=accumulates,
    )
