"""The decoder's steps as the chip's kernels."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

import tessella as ts
from tessella.arrays._memory_config import MemoryConfig
from tessella.arrays._placement import plain_arrays
from tessella.core._tags import Included
from tessella.core._tensor import Tensor
from tessella.llm._attention import Places, Scoring
from tessella.llm._kernels import ROWS, DecoderKernels, Maker, Weights
from tessella.llm._layout import Weight
from tessella.llm.architectures._rope import RotaryEncoding
from tessella.llm.port import _matmuls, _norms
from tessella.llm.port._attention import HeadKernels
from tessella.llm.port._deployment import Deployment
from tessella.llm.port._placing import Placing, launched
from tessella.ops.collective._api import collective
from tessella.ops.collective._programs import Kind, result_shape
from tessella.ops.gather._op import Gather


def on_the_chip(
    fn: Callable[..., Any], deployment: Deployment, layout: Any, context: int, *, is_decode: bool
) -> Callable[..., Any]:
    """Offloads `fn(port, weights, pools, ...)`, for one chip's part of the weights and pools.

    Args:
        context: the keys that the step's last token sees.
    """
    chip, formats = deployment.system.chip, deployment.formats
    has_prefetcher = is_decode and _matmuls.prefetches(deployment)
    placing = Placing(chip=chip, is_decode=is_decode, has_prefetcher=has_prefetcher)
    cache = ts.L1_MEMORY_CONFIG if deployment.cache_in_l1 else ts.DRAM_MEMORY_CONFIG

    def with_port(*args: Any) -> Any:
        port = Port(deployment, placing, context)
        port.spreads_residual = ROWS in jax.tree.leaves(layout["first norm"][0].axes)
        return fn(port, *args)

    def loaded(x: jax.Array, weight: Weight) -> Any:
        config = _matmuls.weight_memory(placing, weight, x.shape)
        return placing.as_placed(x, config, getattr(formats, weight.group))

    cores = chip.num_tiles - chip._dram_banks if has_prefetcher else None
    offloaded = ts.offload(with_port, chip, values="chip", weight_argnums=0, max_cores=cores)

    def placed(weights: Weights, pools: Any, *inputs: Any) -> Any:
        pools = tuple(placing.as_placed(pool, cache, formats.kv_cache) for pool in pools)
        return offloaded(jax.tree.map(loaded, weights, layout), pools, *inputs)

    return placed


class Port(DecoderKernels):
    """Takes and returns plain arrays. It constrains the compiler to tt-metal's choices."""

    def __init__(self, deployment: Deployment, placing: Placing, context: int) -> None:
        super().__init__(deployment.padded, deployment.formats, mesh=deployment.mesh)
        self.deployment, self.chip, self.placing = deployment, placing.chip, placing
        self._heads = HeadKernels(placing, deployment, context)

    def placed(self, x: jax.Array) -> jax.Array:
        return self.placing.put(x, self.placing.stream(x.shape))

    def resumed(self, x: jax.Array) -> jax.Array:
        """The compiler would otherwise take what a loop carries to be in DRAM."""
        return self.placing.declared(x, self.placing.stream(x.shape))

    def prefetched(self, weights: Weights, turn: Any, y: jax.Array) -> tuple[Weights, Any]:
        """The buffer has room for each half's weights once the half before it has begun."""
        if not self.placing.has_prefetcher:
            return weights, turn
        weights, matrices = dict(weights), self.shapes.matrices(self.shapes.layers[0])
        for name, (group, _) in matrices.items():
            turn = turn if name in ("qkv", "out") else self.after(turn, y)
            with jax.named_scope("prefetch"):
                stored = getattr(self.formats, group)
                weights[name], turn = _matmuls.prefetched(self.placing, weights[name], stored, turn)
        return weights, turn

    def after(self, x: Any, earlier: jax.Array | None) -> Any:
        if not self.placing.has_prefetcher or earlier is None:
            return x
        return jax.lax.optimization_barrier((x, earlier))[0]

    def lookup(self, table: jax.Array, ids: jax.Array, mode: str) -> jax.Array:
        fn = functools.partial(super().lookup, mode=mode)
        return self._looked_up(fn, (*ids.shape, table.shape[-1]), table, ids)[0]

    def tables(self, rope: RotaryEncoding, places: Places) -> Sequence[jax.Array]:
        """A port has these tables for every position, and looks up their rows."""
        shape = *places.positions.shape, 4 * len(rope.frequencies)
        return self._looked_up(rope.tables, shape, places.positions, places.lengths)

    def _looked_up(
        self, fn: Callable[..., Any], shape: tuple[int, ...], *operands: jax.Array
    ) -> list[jax.Array]:
        rows = Tensor((math.prod(shape[:-1]), shape[-1]), self.formats.activation)
        result = self.placing.tensor(rows.shape, rows.dtype, self.placing.interleaved(shape))
        op = Gather(name="gather", operands=(rows,), result=result, device=self.chip)
        return jax.tree.leaves(launched(op, fn, *operands))

    def norm(self, weights: Sequence[jax.Array], *terms: jax.Array) -> Any:
        """ttnn adds the terms in a launch of its own."""
        placing, deployment, axes = self.placing, self.deployment, self.residual_axes
        if not placing.is_tensix:
            return super().norm(weights, *terms)
        h = self.placed(functools.reduce(jnp.add, map(self.placed, terms)))
        if axes:
            y = _norms.spread(placing, deployment, super().norm, weights, h, self.parts(axes[0]))
        else:
            y = self.normalised(weights, [h], **_norms.options(deployment))
        y = self.placed(y)
        return (h, y) if len(terms) > 1 else y

    def head_norm(self, weights: Sequence[jax.Array], x: jax.Array) -> Any:
        options = _norms.options(self.deployment)
        return self._heads.normalised(lambda x: self.normalised(weights, [x], **options), x)

    def linear(self, x: jax.Array, weight: Any, bias: Any, name: str, group: str) -> jax.Array:
        return _matmuls.linear(self.placing, self.deployment, x, weight, bias, name, group)

    def chosen(self, weight: jax.Array, experts: jax.Array) -> jax.Array:
        """Choosing is free, since the matmul reads the experts where they are."""
        return launched(Included(), super().chosen, weight, experts)  # type: ignore[no-any-return]

    def split_heads(self, qkv: jax.Array) -> Any:
        return self._heads.split(super().split_heads, qkv)

    def join_heads(self, x: jax.Array) -> Any:
        return self._heads.join(super().join_heads, x)

    def rotated(self, x: jax.Array, cos: jax.Array, sin: jax.Array) -> Any:
        return self._heads.rotated(super().rotated, x, cos, sin)

    def written(self, x: jax.Array, pool: jax.Array, layer: Any, places: Places) -> Any:
        return self._heads.written(super().written, x, pool, layer, places)

    def attended(
        self, scoring: Scoring, q: jax.Array, pools: Any, layer: Any, places: Places, *sinks: Any
    ) -> Any:
        return self._heads.attended(scoring, q, pools, layer, places, *sinks)

    def shared(
        self,
        name: Kind,
        x: jax.Array,
        over: str,
        axis: int = -1,
        *,
        made_by: Maker = "other",
        may_overlap: bool = False,
    ) -> Any:
        """The compiler cannot open a collective's memory, so both of its ends are fixed here."""
        if (chips := self.parts(over)) == 1:
            return x
        placing, shape = self.placing, result_shape(name, x.shape, axis, chips)
        source = self._memory_of(made_by, x.shape)
        if name == "all_gather":
            target = self._memory_of("gather", shape)
        elif name == "all_reduce" and over == ROWS:
            target = placing.stream(shape)
        else:
            target = placing.interleaved(shape)
        sharing = {
            "workers": placing.link_workers,
            "is_overlapped": may_overlap and placing.has_prefetcher,
        }
        with jax.named_scope("collectives"):
            operand = placing.as_placed(placing.put(x, source), source)
            return plain_arrays(collective(name, operand, over, axis, target, self.chip, **sharing))

    def _memory_of(self, maker: Maker, shape: tuple[int, ...]) -> MemoryConfig | None:
        """Returns where such a step leaves its result, on a mesh."""
        placing = self.placing
        if maker == "matmul" and placing.has_prefetcher:
            return placing.ring(shape)
        if maker == "residual" or (maker == "gather" and placing.has_prefetcher):
            return placing.stream(shape)
        return placing.interleaved(shape)
