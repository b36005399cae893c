"""The steps that the decoder is made of, with XLA's arithmetic for all but the norms."""

import dataclasses
from collections.abc import Sequence
from types import ModuleType
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import tessella as ts
from tessella.llm import _attention
from tessella.llm._attention import Places, Scoring
from tessella.llm._formats import Formats
from tessella.llm.architectures._description import Architecture
from tessella.llm.architectures._rope import RotaryEncoding
from tessella.ops.collective._programs import Kind

ROWS, COLUMNS = "rows", "columns"
"""A mesh's axes. Its rows share the heads and the MLP, and its columns the width."""

Weights = dict[str, Any]
Maker = Literal["matmul", "gather", "residual", "other"]
"""The kind of step that made an array. `residual` is any whose result lies as the residual does."""


@dataclasses.dataclass
class DecoderKernels:
    """A `Port` has the same steps as the chip's kernels."""

    shapes: Architecture
    formats: Formats
    ops: ModuleType = ts
    mesh: tuple[int, int] = (1, 1)
    spreads_residual: bool = False
    """Then the rows share its width too, and only its norms are gathered."""

    def parts(self, axis: str) -> int:
        return self.mesh[axis == COLUMNS]

    @property
    def residual_axes(self) -> tuple[str, ...]:
        return (COLUMNS,) * (self.parts(COLUMNS) > 1) + (ROWS,) * self.spreads_residual

    def placed(self, x: jax.Array) -> jax.Array:
        """x, where the residual stream is kept."""
        return x

    def resumed(self, x: jax.Array) -> jax.Array:
        """x, which the layer before left there."""
        return x

    def prefetched(self, weights: Weights, turn: Any, y: jax.Array) -> tuple[Weights, Any]:
        """A layer's weights, and when the next layer's may come. y is the layer's input."""
        return weights, turn

    def after(self, x: Any, earlier: jax.Array | None) -> Any:
        """x, for work that must wait for `earlier`."""
        return x

    def lookup(self, table: jax.Array, ids: jax.Array, mode: str) -> jax.Array:
        return table.at[ids].get(mode=mode, wrap_negative_indices=False)

    def norm(self, weights: Sequence[jax.Array], *terms: jax.Array) -> Any:
        """Of one term; or the sum of two, and its norm."""
        across = {"axis_name": self.residual_axes} if self.residual_axes else {}
        return self.normalised(weights, terms, **across)

    def head_norm(self, weights: Sequence[jax.Array], x: jax.Array) -> Any:
        return self.normalised(weights, [x])

    def normalised(self, weights: Sequence[jax.Array], terms: Sequence[Any], **options: Any) -> Any:
        norm = getattr(self.ops, "residual_" * (len(terms) - 1) + self.shapes.norm)
        return norm(*terms, *weights, eps=self.shapes.eps, **options)

    def linear(self, x: jax.Array, weight: Any, bias: Any, name: str, group: str) -> jax.Array:
        """A weight's batch axis goes with x's first. The head's result is float32."""
        y = _attention.product("...k,kn->...n" if weight.ndim == 2 else "etk,ekn->etn", x, weight)
        if bias is not None:
            y += bias.astype(y.dtype).reshape(-1, *[1] * (y.ndim - 2), y.shape[-1])
        return y if name == "head" else y.astype(x.dtype)

    def chosen(self, weight: jax.Array, experts: jax.Array) -> jax.Array:
        return weight[experts.ravel()]

    def split_heads(self, qkv: jax.Array) -> list[jax.Array]:
        """Queries, keys and values, each [rows, length, heads, size]."""
        shapes = self.shapes
        heads = qkv.reshape(*qkv.shape[:2], -1, shapes.head_size)
        own = heads.shape[2] * shapes.kv_heads // (shapes.heads + 2 * shapes.kv_heads)
        return jnp.split(heads, [heads.shape[2] - 2 * own, heads.shape[2] - own], 2)

    def join_heads(self, x: jax.Array) -> jax.Array:
        return x.reshape(*x.shape[:2], -1)

    def tables(self, rope: RotaryEncoding, places: Places) -> Sequence[jax.Array]:
        return rope.tables(places.positions, places.lengths)

    def rotated(self, x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
        """The two halves of what is turned pair up."""
        cos, sin, pairs = cos[:, :, None], sin[:, :, None], cos.shape[-1]
        first, second, rest = jnp.split(x.astype(np.float32), [pairs, 2 * pairs], axis=-1)
        turned = first * cos - second * sin, second * cos + first * sin
        return jnp.concatenate([*turned, rest], -1).astype(x.dtype)

    def written(self, x: jax.Array, pool: jax.Array, layer: Any, places: Places) -> jax.Array:
        return _attention.written(self.formats.kv_cache, x, pool, layer, places)

    def attended(
        self, scoring: Scoring, q: jax.Array, pools: Any, layer: Any, places: Places, *sinks: Any
    ) -> jax.Array:
        return _attention.attend_in_pages(scoring, q, pools, layer, places, *sinks)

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
        """Returns the result of a collective over that axis of the mesh.

        Args:
            made_by: tells a port in which memory to read x. If x is elsewhere, that costs a copy.
            may_overlap: whether the next kernel leaves the result unread.
        """
        if self.parts(over) == 1:
            return x
        if name == "all_gather":
            return lax.all_gather(x, over, axis=axis % x.ndim, tiled=True)
        if name == "reduce_scatter":
            return lax.psum_scatter(x, over, scatter_dimension=axis % x.ndim, tiled=True)
        return lax.psum(x, over)
