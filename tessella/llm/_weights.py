"""From a checkpoint's tensors to a model's weights."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tessella.core._conversions import converted
from tessella.errors import UnsupportedError
from tessella.frontends.hub._checkpoint import Checkpoint
from tessella.llm._formats import Formats
from tessella.llm._kernels import Weights
from tessella.llm._layout import Weight, weight_layout
from tessella.llm._tensors import Tensors
from tessella.llm.architectures._description import Architecture
from tessella.llm.architectures._families import FAMILIES
from tessella.planning import compute_padded_vocab_size


def read_weights(checkpoint: Checkpoint, shapes: Architecture, formats: Formats) -> Weights:
    """Each is rounded to its format."""
    if shapes.is_quantised:
        raise UnsupportedError(
            f"{checkpoint.name} has a quantization_config; use unquantised weights, or only "
            "estimate"
        )
    tensors = Tensors(checkpoint)
    reader = WeightReader(shapes, tensors.read, tensors.__contains__)
    reader.ends = tensors.ends(reader.ends[0], is_tied=shapes.is_tied)

    def stored(weight: Weight) -> Any:
        arrays = [reader.array(weight, layer) for layer in weight.layers or [0]]
        whole = jnp.asarray(np.stack(arrays) if len(arrays) > 1 else arrays[0])
        return converted(whole, getattr(formats, weight.group), on_device=False)

    layout = weight_layout(shapes, compute_padded_vocab_size(shapes.vocabulary, 1))
    weights: Weights = jax.tree.map(stored, layout)
    tensors.check_all_used(FAMILIES[shapes.family].names["layer"])
    return weights


class WeightReader:
    """`read` takes a tensor's name and the shape that it must have."""

    def __init__(
        self, shapes: Architecture, read: Callable[..., Any], has: Callable[[str], bool]
    ) -> None:
        self._shapes, self._read, self._has = shapes, read, has
        self._family = FAMILIES[shapes.family]
        self._names = self._family.names
        self.ends = (f"{self._names['words']}.weight",) * 2
        """The names of the embedding and the head."""

    def array(self, weight: Weight, layer: int) -> Any:
        name, shape, shapes = weight.name, weight.shape, self._shapes
        if name == "words":
            return self._read(self.ends[0], *shape)
        if name == "head":
            head = self._read(self.ends[1], shapes.vocabulary, shapes.width).T
            padding = shape[1] - shapes.vocabulary
            return np.pad(head, [(0, 0), (0, padding)]) if padding else head
        if name == "positions":
            return self._read(f"{self._names[name]}.weight", *shape)
        if name == "sinks":
            return self._read(self._module(name, layer), *shape)
        if name.endswith("norm"):
            return self._norm(weight, layer)
        if shapes.layers[layer].experts and name in ("gate", "up", "down"):
            return self._experts(weight, layer)
        return self._linear(weight, layer)

    def _module(self, name: str, layer: int) -> str:
        return f"{self._names['layer']}.{layer}.{self._names[name]}"

    def _norm(self, weight: Weight, layer: int) -> Any:
        name = "attention norm" if weight.name in ("first norm", "next norm") else weight.name
        layer += weight.name == "next norm"
        is_last = layer == len(self._shapes.layers)
        module = self._names["last norm"] if is_last else self._module(name, layer)
        array = self._read(f"{module}.{weight.part}", *weight.shape)
        return array + 1 if self._family.has_zero_centered_norms else array

    def _matrix(self, name: str, *shape: int) -> Any:
        if self._family.stores_inputs_first:
            return self._read(name, *shape)
        return self._read(name, *shape[::-1]).T

    def _linear(self, weight: Weight, layer: int) -> Any:
        name, (*k, n), shapes = weight.name, weight.shape, self._shapes

        def read(name: str, n: int) -> Any:
            return self._matrix(f"{self._module(name, layer)}.{weight.part}", *k, n)

        if name in ("gate", "up") and "gate and up" in self._names:
            return np.split(read("gate and up", 2 * n), 2, -1)[name == "up"]
        if name in self._names:
            return read(name, n)
        heads = zip("qkv", (shapes.heads, shapes.kv_heads, shapes.kv_heads), strict=True)
        return np.concatenate([read(each, count * shapes.head_size) for each, count in heads], -1)

    def _experts(self, weight: Weight, layer: int) -> Any:
        """They are stored one by one, or in two tensors as Transformers 5 holds them."""
        name, (count, *k, n), module = weight.name, weight.shape, self._module("experts", layer)
        n *= 1 if name == "down" else 2
        fused = f"{module}.{'down' if name == 'down' else 'gate_up'}_proj"
        if self._family.stores_experts_in_pairs:
            both = self._read(fused + "_bias" * (weight.part == "bias"), count, *k, n)
            return both if name == "down" else both[..., name == "up" :: 2]
        if self._has(fused):
            both = self._read(fused, count, n, *k).mT
            return both if name == "down" else np.split(both, 2, -1)[name == "up"]
        read = functools.partial(self._expert, module, self._names[f"expert {name}"])
        return np.stack([read(index, weight.shape[1:]) for index in range(count)])

    def _expert(self, module: str, name: str, index: int, shape: tuple[int, ...]) -> Any:
        return self._matrix(f"{module}.{index}.{name}.weight", *shape)
