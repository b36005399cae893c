"""The constraints that a port puts on `offload`, and tt-metal's rules for where an array goes.

The compiler knows where each array is, and a kernel whose memory is open reads it there. So a port
works on plain arrays, and only says where a result goes and how a weight is loaded.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax

import tessella as ts
from tessella._frozen import Frozen
from tessella._integers import ceil_div
from tessella.arrays._grid_sharded import GridShardedArray
from tessella.arrays._memory_config import MemoryConfig
from tessella.chips._description import PAGE, Device
from tessella.chips._formats import BLOCK_FLOATS
from tessella.core._body import Body
from tessella.core._located import Locate, location
from tessella.core._priced import Priced
from tessella.core._tags import Tag
from tessella.core._tensor import Tensor, home_of
from tessella.core.exact._chip import Recipe
from tessella.ops.collective._programs import workers_from
from tessella.planning._rules import even_shard_grid

RING = ts.CoreGrid(x=8, y=3)
"""On Galaxy, these cores get the prefetched weights and multiply by them."""
_LARGEST_SHARE_OF_L1 = 8
"""An activation takes at most one part in so many."""


class Placing(Frozen, kw_only=True):
    """The memories of one step. An IPU has no choice of memory, so there each config is None."""

    chip: Device
    is_decode: bool
    has_prefetcher: bool

    @property
    def is_tensix(self) -> bool:
        return self.chip.family == "tensix"

    def interleaved(self, shape: Sequence[int]) -> MemoryConfig | None:
        """Returns the usual memory of an activation: L1 for a small one in decode, else DRAM."""
        if not self.is_tensix:
            return None
        rows = math.prod(shape[:-2]) * ceil_div(shape[-2], PAGE) * PAGE if shape[-2] > 1 else 0
        size = 4 * max(rows, math.prod(shape[:-1])) * shape[-1] * _LARGEST_SHARE_OF_L1
        is_small = size <= self.chip.num_tiles * self.chip._usable_memory
        return ts.L1_MEMORY_CONFIG if self.is_decode and is_small else ts.DRAM_MEMORY_CONFIG

    def stream(self, shape: Sequence[int]) -> MemoryConfig | None:
        """Returns the memory of the residual, and of all that is added to it."""
        config = self.interleaved(shape)
        if config != ts.L1_MEMORY_CONFIG or shape[-1] % PAGE or not self.chip.grid:
            return config
        grid = even_shard_grid(shape[-1] // PAGE, self.chip.grid)
        is_narrow = shape[-1] // grid.num_cores <= PAGE * PAGE
        return _by_width(shape, grid) if is_narrow else config

    @property
    def link_workers(self) -> tuple[int, ...] | None:
        """The cores of a collective, if the usual ones are busy with prefetched weights."""
        return workers_from(RING.num_cores, self.chip) if self.has_prefetcher else None

    def ring(self, shape: Sequence[int]) -> MemoryConfig:
        """Returns the memory of a prefetched weight, and of a product by it."""
        return _by_width(shape, RING)

    def banks(self, shape: Sequence[int]) -> MemoryConfig:
        """Returns the memory of a weight of which each DRAM bank has some columns."""
        spec = _by_width(shape, ts.CoreGrid(x=self.chip._dram_banks, y=1)).shard_spec
        return MemoryConfig(ts.TensorMemoryLayout.WIDTH_SHARDED, ts.BufferType.DRAM, spec)

    def put(self, x: jax.Array, config: MemoryConfig | None) -> jax.Array:
        """Has the kernel that makes x write it to that memory, or else has x copied there."""
        return ts.grid_put(x, config, device=self.chip).array if config else x

    def declared(self, x: jax.Array, config: MemoryConfig | None) -> jax.Array:
        """Tells the compiler, at no cost, that x is in that memory already."""
        return Locate(location(self.as_placed(x, config)))(x) if config else x

    def as_placed(
        self, x: jax.Array, config: MemoryConfig | None, stored: str = ""
    ) -> jax.Array | GridShardedArray:
        """Wraps x for a call that takes placed arrays. Its values have that format already."""
        if config is None or not self.is_tensix:
            return x
        placed = GridShardedArray(x, config, self.chip)
        placed._block_float = BLOCK_FLOATS.get(stored)
        return placed

    def tensor(self, shape: Sequence[int], dtype: str, config: MemoryConfig | None) -> Tensor:
        """Describes an array of a kernel whose memory is fixed."""
        return Tensor(tuple(shape), dtype, home_of("x", config, self.chip, shape, 0))


def _by_width(shape: Sequence[int], grid: ts.CoreGrid) -> MemoryConfig:
    return ts.create_sharded_memory_config(shape, grid, ts.ShardStrategy.WIDTH)


def launched(
    price: Tag, fn: Callable[..., Any], *operands: Any, recipe: Recipe | None = None
) -> Any:
    """Returns `fn(*operands)`, priced as that one kernel. The kernel's own operands come first."""
    leaves, structure = jax.tree.flatten(operands)
    body = Body.of(
        lambda *given: jax.tree.leaves(fn(*jax.tree.unflatten(structure, given))), *leaves
    )
    results = Priced(price, body, recipe=recipe).bind(*leaves)
    return results if len(results) > 1 else results[0]
