"""GPT-2 in plain JAX, with every norm and residual add on Tessella's kernels."""

import dataclasses
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

import tessella as ts
from tessella.errors import _ArgumentError

_EXACT = jax.lax.Precision.HIGHEST


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class GPT2:
    """A callable pytree of weights: pass it to `jax.jit` and `jax.grad` as an argument."""

    weights: dict[str, Any] = dataclasses.field(repr=False)
    """By their Hugging Face names, such as `h.0.ln_1.weight`."""
    num_layers: int = dataclasses.field(metadata={"static": True})
    num_heads: int = dataclasses.field(metadata={"static": True})
    eps: float = dataclasses.field(default=1e-5, metadata={"static": True})

    def __call__(self, tokens: ArrayLike, *, ops: ModuleType = ts) -> jax.Array:
        """Logits [..., length, vocabulary] for token ids [..., length].

        Args:
            tokens: under `jax.jit`, where it cannot be refused, an unknown id gives NaN.
            ops: `tessella`, on the default device, or `tessella.reference`.
        """
        h = self._embed(tokens)
        y = ops.layer_norm(h, *self._pair("h.0.ln_1"), eps=self.eps)
        for layer in range(self.num_layers):
            block, is_last = f"h.{layer}", layer == self.num_layers - 1
            h, y = ops.residual_layer_norm(
                h, self._attend(y, block), *self._pair(f"{block}.ln_2"), eps=self.eps
            )
            hidden = jax.nn.gelu(self._linear(y, f"{block}.mlp.c_fc"), approximate=True)
            h, y = ops.residual_layer_norm(
                h,
                self._linear(hidden, f"{block}.mlp.c_proj"),
                *self._pair("ln_f" if is_last else f"h.{layer + 1}.ln_1"),
                eps=self.eps,
                write_h=not is_last,
            )
        head = self.weights.get("lm_head.weight", self.weights["wte.weight"])
        return jnp.einsum("...w,vw->...v", y, head, precision=_EXACT)

    def _pair(self, name: str) -> tuple[jax.Array, jax.Array]:
        return self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]

    def _linear(self, x: jax.Array, name: str) -> jax.Array:
        weight, bias = self._pair(name)
        product = jnp.matmul(x, weight, precision=_EXACT)
        return product + jnp.broadcast_to(bias, product.shape)

    def _embed(self, tokens: ArrayLike) -> jax.Array:
        words, positions = jnp.asarray(self.weights["wte.weight"]), self.weights["wpe.weight"]
        is_traced = any(isinstance(t, jax.core.Tracer) for t in jax.tree.leaves(tokens))
        ids = jnp.asarray(tokens) if is_traced else np.asarray(tokens)
        length = ids.shape[-1] if ids.ndim else 0
        if not jnp.issubdtype(ids.dtype, jnp.integer) or not 1 <= length <= len(positions):
            raise _ArgumentError(
                f"tokens is {ids.dtype} of shape {ids.shape}; pass integer ids with a last axis "
                f"of 1 to {len(positions)}"
            )
        if not is_traced and (unknown := ids[(ids < 0) | (ids >= len(words))]).size:
            raise _ArgumentError(
                f"no token has id {unknown[0]}; use ids from 0 to {len(words) - 1}"
            )
        embedded = words.at[ids].get(mode="fill", wrap_negative_indices=False)
        return embedded + jnp.broadcast_to(positions[:length], embedded.shape)

    def _attend(self, y: jax.Array, block: str) -> jax.Array:
        projected = jnp.split(self._linear(y, f"{block}.attn.c_attn"), 3, axis=-1)
        q, k, v = (part.reshape(*y.shape[:-1], self.num_heads, -1) for part in projected)
        scores = jnp.einsum("...qhd,...khd->...hqk", q, k, precision=_EXACT) * q.shape[-1] ** -0.5
        causal = jnp.broadcast_to(jnp.tri(y.shape[-2], dtype=bool), scores.shape)
        attention = jax.nn.softmax(scores, where=causal)
        mixed = jnp.einsum("...hqk,...khd->...qhd", attention, v, precision=_EXACT)
        return self._linear(mixed.reshape(y.shape), f"{block}.attn.c_proj")
