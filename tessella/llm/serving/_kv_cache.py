"""The pools of a paged KV cache, and the page tables that point into them."""

import collections
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tessella._integers import ceil_div
from tessella.errors import _ArgumentError
from tessella.llm.architectures._description import Architecture


class KVCache:
    """From `Executor.allocate_kv_cache`. Each step updates the pools in place.

    Attributes:
        pools: K's and V's, each [layers, blocks, key-value heads, block size, head size]. A block
            float's values are held in bfloat16, which is exact.
    """

    def __init__(
        self, shapes: Architecture, blocks: int, block_size: int, dtype: str, sharding: Any
    ) -> None:
        shape = len(shapes.layers), blocks, shapes.kv_heads, block_size, shapes.head_size
        self.pools: tuple[jax.Array, ...] = tuple(
            jnp.zeros(shape, dtype, device=sharding) for _ in "kv"
        )
        # Penalties depend on the earlier tokens, which decode is not given again.
        self._ids = np.full((blocks, block_size), -1, np.int32)

    def _record(self, ids: Sequence[int], start: int, blocks: Sequence[int]) -> None:
        columns, offsets = np.divmod(start + np.arange(len(ids)), self._ids.shape[1])
        self._ids[np.asarray(blocks)[columns], offsets] = ids

    def _ids_before(self, end: int, blocks: Sequence[int]) -> np.ndarray:
        """Returns a request's tokens, without any position that was never written."""
        ids: np.ndarray = self._ids[blocks].ravel()[:end]
        return ids[ids >= 0]


def live_entries(
    page_table: Any, starts: Sequence[int], ends: Sequence[int], blocks: int, block_size: int
) -> list[list[int]]:
    """The blocks that hold each row's tokens. The rest of a row may be stale, and is dropped.

    Rows may share the blocks of a prefix, but none that is written from `starts` on.
    """
    if not hasattr(page_table, "__len__") or len(page_table) != len(ends):
        raise _ArgumentError(
            f"the page table is {page_table!r:.60}; give a row for each of {len(ends)} requests"
        )
    live = []
    for index, (row, end) in enumerate(zip(page_table, ends, strict=True)):
        needed = ceil_div(end, block_size)
        own = np.atleast_1d(row)[:needed]
        if own.shape != (needed,) or own.dtype.kind not in "iu" or any((own < 0) | (own >= blocks)):
            raise _ArgumentError(
                f"row {index} of the page table starts {own.tolist()}; its {end} tokens need "
                f"{needed} blocks, each from 0 to {blocks - 1}"
            )
        live.append(own.tolist())
    uses = collections.Counter(block for row in live for block in row)
    for row, start in zip(live, starts, strict=True):
        if shared := [block for block in row[start // block_size :] if uses[block] > 1]:
            raise _ArgumentError(
                f"block {shared[0]} is written, and is in the page table twice; "
                "give each request blocks of its own"
            )
    return live
