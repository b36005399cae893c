"""GPT-2 with its weights under Hugging Face's names, for changing or training them by name."""

import dataclasses
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

import tessella as ts
from tessella.frontends.hub._checkpoint import Checkpoint, Source
from tessella.llm._checkpoints import DEFAULT_MODEL
from tessella.llm._formats import Formats
from tessella.llm._kernels import DecoderKernels
from tessella.llm._layout import layer_layout, weight_layout
from tessella.llm._model import uncached_logits
from tessella.llm._tensors import HEAD, Tensors
from tessella.llm._weights import WeightReader
from tessella.llm.architectures._description import DecoderStage
from tessella.llm.architectures._reading import described
from tessella.llm.architectures._settings import ConfigValues

_BLOCK_PARTS = ("ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj")
_WORDS, _POSITIONS = "wte.weight", "wpe.weight"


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
        named, (vocabulary, width) = self.weights, self.weights[_WORDS].shape
        config = {"model_type": "gpt2", "n_layer": int(self.num_layers), "n_embd": width}
        config |= {"n_head": int(self.num_heads), "layer_norm_epsilon": float(self.eps)}
        config |= {"vocab_size": vocabulary, "n_positions": len(named[_POSITIONS])}
        shapes = described(config, "GPT2")
        reader = WeightReader(shapes, lambda name, *_: jnp.asarray(named[name]), named.__contains__)
        reader.ends = _WORDS, HEAD if HEAD in named else _WORDS
        # Each layer is a stage of its own, since stacking them would copy the weights.
        stages = tuple(
            DecoderStage(index, (layer,), 1) for index, layer in enumerate(shapes.layers)
        )
        layers = [[layer_layout(shapes, each.pattern[0], each.indices(0))] for each in stages]
        layout = weight_layout(shapes, vocabulary) | {"layers": layers}
        weights = jax.tree.map(lambda each: reader.array(each, (each.layers or [0])[0]), layout)
        kernels = DecoderKernels(shapes=shapes, formats=Formats.parse("float32"), ops=ops)
        return uncached_logits(kernels, weights, tokens, stages).astype(weights["head"].dtype)


def load_gpt2(source: Source = DEFAULT_MODEL) -> GPT2:
    """A GPT-2 in float32, from a hub name or a folder. An `Executor` takes `load_model`'s."""
    checkpoint = Checkpoint(source)
    config = checkpoint.config
    settings = ConfigValues(config, str(source))
    settings.require("activation_function", "gelu_new")
    shapes = described(config | {"model_type": settings.require("model_type", "gpt2")}, source)
    layers, tensors = len(shapes.layers), Tensors(checkpoint)
    modules = ["ln_f", *(f"h.{layer}.{part}" for layer in range(layers) for part in _BLOCK_PARTS)]
    names = [_POSITIONS, *(f"{module}.{part}" for module in modules for part in shapes.norm_parts)]
    words, head = map(tensors.read, tensors.ends(_WORDS, is_tied=shapes.is_tied))
    arrays = {_WORDS: words, **{name: tensors.read(name) for name in names}}
    arrays |= {} if shapes.is_tied and np.array_equal(words, head) else {HEAD: head}
    tensors.check_all_used("h")
    return GPT2(jax.tree.map(jnp.asarray, arrays), layers, shapes.heads, shapes.eps)
