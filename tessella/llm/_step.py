"""One step of a model over its paged cache: what an executor runs, and an estimate traces."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from tessella.llm._attention import Places
from tessella.llm._decoder import hidden_states, logits_of
from tessella.llm._kernels import COLUMNS, ROWS, DecoderKernels, Weights

POOL_SPEC = PartitionSpec(None, COLUMNS, ROWS)
"""A column has the blocks of its own users."""

Row = tuple[Sequence[int], int, int, Sequence[int]]
"""The new tokens, the first one's position, the length after all chunks, and the blocks."""


def step_inputs(size: int, length: int, width: int, rows: Sequence[Row] = ()) -> tuple[Any, Places]:
    """Pads the rows to a program's fixed shapes."""
    tokens, table = np.zeros((size, length), np.int32), np.full((size, width), -1, np.int32)
    starts, ends, lengths = np.zeros((3, size), np.int32)
    for i, (ids, start, whole, blocks) in enumerate(rows):
        tokens[i, : len(ids)], table[i, : len(blocks)] = ids, blocks
        starts[i], ends[i], lengths[i] = start, start + len(ids), whole
    return tokens, Places(starts[:, None] + np.arange(length, dtype=np.int32), ends, lengths, table)


def step(
    kernels: DecoderKernels, weights: Weights, pools: Any, tokens: jax.Array, places: Places
) -> tuple[jax.Array, Any]:
    """This chip's logits after each row's last real token, and the pools."""
    y, pools = hidden_states(kernels, weights, tokens, places, pools)
    if tokens.shape[1] > 1:
        with jax.named_scope("head"):
            last = jnp.maximum(places.ends - places.positions[:, 0] - 1, 0)
            y = y[np.arange(len(y), dtype=np.int32), last][:, None]
    return logits_of(kernels, weights, y), pools


def gathered(kernels: DecoderKernels, x: jax.Array) -> Any:
    """Every chip's part of the last axis."""
    x = kernels.shared("all_gather", x, COLUMNS)
    return kernels.shared("all_gather", x, ROWS, made_by="gather")


def on_a_mesh(fn: Callable[..., Any], mesh: Any, layout: Any, *, shares_users: bool) -> Any:
    """For a function of one chip's weights, pools, tokens and places, as `step` is."""
    whole, specs = PartitionSpec(), jax.tree.map(lambda each: each.spec, layout)
    return jax.shard_map(
        fn,
        mesh=mesh,
        in_specs=(specs, POOL_SPEC, whole, PartitionSpec(COLUMNS) if shares_users else whole),
        out_specs=(whole, POOL_SPEC),
        check_vma=False,
    )
