"""GPT-2 with its weights under Hugging Face's names, for changing or training them by name."""

import dataclasses
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

import tessella as ts
from tessella.llm._architecture import GPT2_SETTINGS, Settings
from tessella.llm._checkpoints import DEFAULT_MODEL
from tessella.llm._files import Source, fetch, read_json
from tessella.llm._model import checked_tokens
from tessella.llm._weights import Tensors

_EXACT = jax.lax.Precision.HIGHEST
_BLOCK_PARTS = ("ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj")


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
        ids = checked_tokens(tokens, len(words), len(positions))
        embedded = words.at[ids].get(mode="fill", wrap_negative_indices=False)
        return embedded + jnp.broadcast_to(positions[: ids.shape[-1]], embedded.shape)

    def _attend(self, y: jax.Array, block: str) -> jax.Array:
        projected = jnp.split(self._linear(y, f"{block}.attn.c_attn"), 3, axis=-1)
        q, k, v = (part.reshape(*y.shape[:-1], self.num_heads, -1) for part in projected)
        scores = jnp.einsum("...qhd,...khd->...hqk", q, k, precision=_EXACT) * q.shape[-1] ** -0.5
        causal = jnp.broadcast_to(jnp.tri(y.shape[-2], dtype=bool), scores.shape)
        attention = jax.nn.softmax(scores, where=causal)
        mixed = jnp.einsum("...hqk,...khd->...qhd", attention, v, precision=_EXACT)
        return self._linear(mixed.reshape(y.shape), f"{block}.attn.c_proj")


def load_gpt2(source: Source = DEFAULT_MODEL) -> GPT2:
    """A GPT-2 in float32, from a hub name or a folder. An `Executor` takes `load_model`'s."""
    settings = Settings(read_json(fetch(source, "config.json")), str(source))
    for key, wanted in (GPT2_SETTINGS | {"model_type": "gpt2"}).items():
        settings.require(key, wanted)
    layers, tensors = settings.size("n_layer", 12), Tensors(source)
    modules = ["ln_f", *(f"h.{layer}.{part}" for layer in range(layers) for part in _BLOCK_PARTS)]
    names = ["wte.weight", "wpe.weight", *(f"{m}.{p}" for m in modules for p in ("weight", "bias"))]
    names += [] if settings.get("tie_word_embeddings", bool, True) else ["lm_head.weight"]
    weights = {name: jnp.asarray(tensors.read(name)) for name in names}
    eps = settings.get("layer_norm_epsilon", float, 1e-5)
    return GPT2(weights, layers, settings.size("n_head", 12), eps)
