"""ttnn's kernels around a paged attention. In decode, a core has each user's heads."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import tessella as ts
from tessella._frozen import Frozen
from tessella._integers import ceil_div
from tessella.chips._description import PAGE
from tessella.core._scope import Settings
from tessella.core._tensor import Tensor, interleaved_l1, sharded_home
from tessella.core.exact._chip import OnChip, widened
from tessella.llm import _attention
from tessella.llm._attention import Places, Scoring
from tessella.llm.port._deployment import Deployment
from tessella.llm.port._placing import Placing, launched
from tessella.ops.attention._op import CHUNKS, Attention
from tessella.ops.attention._values import attended, products
from tessella.ops.copy._op import Copy
from tessella.ops.gather._op import Gather
from tessella.ops.heads._op import Heads
from tessella.ops.rope._op import Rope
from tessella.precision._products import lossless_fidelity


class HeadKernels:
    """Each method takes arrays of [rows, length, heads, size], and the function for its values.

    These kernels have fixed memories, because their layouts in decode do not join up: each is
    priced on the layout that ttnn's takes, and no launch converts between them.
    """

    def __init__(self, placing: Placing, deployment: Deployment, context: int) -> None:
        self._placing, self._deployment, self._context = placing, deployment, context
        self._chip, self._dtype = placing.chip, deployment.formats.activation
        self._are_sharded = placing.is_decode and placing.is_tensix

    def split(self, fn: Callable[..., Any], qkv: jax.Array) -> Any:
        qkv = self._placing.put(qkv, self._placing.interleaved(qkv.shape))
        shapes = [each.shape for each in jax.eval_shape(fn, qkv)]
        first, *more = map(self._heads, shapes)
        fields: Any = {"result": first, "more_results": tuple(more)}
        fields["operands"] = tuple(map(self._apart, shapes))
        op = Heads(name="create_heads", sequences=len(qkv), device=self._chip, **fields)
        return launched(op, fn, qkv)

    def join(self, fn: Callable[..., Any], x: jax.Array) -> Any:
        source, own = self._heads(x.shape), self._apart(x.shape)
        op = Heads(
            name="concat_heads", operands=(source,), result=own, sequences=len(x), device=self._chip
        )
        return launched(op, fn, x)

    def normalised(self, fn: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
        """The norm takes no shards by height, so decode moves the heads out and back."""
        if not self._are_sharded:
            return fn(x)
        ends = (own := self._by_user(x.shape)), own.at(interleaved_l1(self._chip))
        out, back = (
            Copy(name="copy", operands=(a,), result=b, device=self._chip)
            for a, b in (ends, ends[::-1])
        )
        y = self._placing.put(fn(launched(out, lambda x: x, x)), ts.L1_MEMORY_CONFIG)
        return launched(back, lambda y: y, y)  # type: ignore[no-any-return]

    def rotated(self, fn: Callable[..., Any], x: jax.Array, *tables: jax.Array) -> Any:
        own = self._by_user(x.shape)
        table = own if self._are_sharded else Tensor((x.shape[1], x.shape[3]), self._dtype)
        op = Rope(name="rope", operands=(own, table), result=own, device=self._chip)
        return launched(op, fn, x, *tables)

    def written(self, fn: Callable[..., Any], x: jax.Array, *others: Any) -> Any:
        rows = self._apart(x.shape)
        fields: dict[str, Any] = {"device": self._chip, "in_place": True}
        if not self._placing.is_decode:
            op = Copy(name="copy", operands=(rows,), result=self._cached(*rows.shape), **fields)
            return launched(op, fn, x, *others)
        shape = len(x) * x.shape[2], x.shape[3]
        fields |= {"operands": (Tensor(shape, self._dtype, rows.home),), "sequences": len(x)}
        return launched(
            Gather(name="update_cache", result=self._cached(*shape), **fields), fn, x, *others
        )

    def attended(
        self, scoring: Scoring, q: jax.Array, pools: Any, layer: Any, places: Places, *sinks: Any
    ) -> Any:
        """It is priced as if every row had the step's whole context."""
        queries, keys = (
            self._heads(q.shape),
            self._cached(len(q) * pools[0].shape[2], 1, q.shape[3]),
        )
        is_narrow = self._placing.is_decode and self._dtype != "float32"
        op = Attention(
            name="attention",
            operands=(queries, keys, keys),
            result=self._apart(q.shape),
            device=self._chip,
            is_causal=True,
            window=scoring.window,
            math_fidelity=lossless_fidelity("bfloat8_b" if is_narrow else "float32"),
            fp32_accumulate=True,
            exp_approx_mode=False,
        )
        op = dataclasses.replace(with_context(op, self._context), left_open=CHUNKS)
        op = op.within(Settings(self._chip)).leaving_open(())  # it keeps the compiler's chunks
        fn = functools.partial(_attention.attend_in_pages, scoring)
        return launched(op, fn, q, pools, layer, places, *sinks, recipe=_PagedFlash(scoring))

    def _apart(self, shape: Sequence[int]) -> Tensor:
        """A matrix for each head."""
        rows, length, heads, size = shape
        config = self._placing.interleaved((rows, length, heads * size))
        return self._placing.tensor((rows * heads, length, size), self._dtype, config)

    def _heads(self, shape: Sequence[int]) -> Tensor:
        """The same where ttnn's kernels for heads have it, which in decode is in shards by user."""
        return self._apart(shape).at(self._by_user(shape).home)

    def _by_user(self, shape: Sequence[int]) -> Tensor:
        if not self._are_sharded:
            return self._apart(shape)
        rows, _, heads, size = shape
        tensor = Tensor((rows * ceil_div(heads, PAGE) * PAGE, size), self._dtype)
        shard = ceil_div(tensor.bands, min(rows, self._chip.num_tiles)), tensor.columns
        return tensor.at(sharded_home(tensor, shard, self._chip))

    def _cached(self, *shape: int) -> Tensor:
        home = interleaved_l1(self._chip) if self._deployment.cache_in_l1 else None
        return Tensor(shape, self._deployment.formats.kv_cache, home)


def with_context(op: Attention, context: int) -> Attention:
    keys = dataclasses.replace(op.k, shape=(op.k.shape[0], context, op.k.shape[2]))
    offset = max(context - op.q.shape[1], 0)
    return dataclasses.replace(op, operands=(op.q, keys, keys), offset=offset)


class _PagedFlash(Frozen):
    """The chip's values. A soft cap is applied in float32, and a sink is one more key."""

    scoring: Scoring

    def __call__(
        self, chip: OnChip[Attention], q: jax.Array, *others: jax.Array
    ) -> Sequence[jax.Array]:
        scoring, (*pools, layer), places = self.scoring, others[:3], Places(*others[3:7])
        where, keys, values = _attention.read(pools, layer, places, 0, places.table.shape[1])
        queries = _attention.grouped(widened(q), keys.shape[2])
        rows, length, kv_heads, group, size = queries.shape

        def as_matrices(x: jax.Array) -> jax.Array:
            return x.transpose(0, 2, 3, 1, 4).reshape(rows * kv_heads, group * length, -1)

        k, v = (
            widened(x).swapaxes(1, 2).reshape(rows * kv_heads, -1, size) for x in (keys, values)
        )
        scale, scores = np.float32(scoring.scale), products(chip, as_matrices(queries), k.mT)
        scores = scoring.capped(scores * scale) / scale if scoring.cap else scores
        visible = scoring.visible(places.positions, where)
        visible = jnp.broadcast_to(visible, (*queries.shape[:-1], len(where)))
        scores = jnp.where(as_matrices(visible), scores, -np.inf)
        for sinks in others[7:]:
            own = as_matrices(_attention.sink_scores(widened(sinks), queries)) / scale
            gap = -len(where) % chip.op.k_chunk_size
            scores = jnp.pad(scores, ((0, 0), (0, 0), (0, gap)), constant_values=-np.inf)
            scores, v = (
                jnp.concatenate([scores, own], -1),
                jnp.pad(v, ((0, 0), (0, gap + 1), (0, 0))),
            )
        y = attended(chip, scores, v, scoring.scale).reshape(rows, kv_heads, group, length, size)
        return [y.transpose(0, 3, 1, 2, 4).reshape(q.shape)]
