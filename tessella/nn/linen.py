"""Drop-in norm layers for `flax.linen`. They need the `flax` extra."""

from typing import Any

import jax
from flax import linen

from tessella.nn._apply import call_flax_layer, sorted_axes, values_of

__all__ = ["LayerNorm", "RMSNorm"]


class LayerNorm(linen.LayerNorm):
    """`flax.linen.LayerNorm`, on Tessella's kernel."""

    @linen.compact
    def __call__(self, x: Any, *, mask: jax.Array | None = None) -> Any:
        scale = _parameter(self, "scale", self.scale_init, x) if self.use_scale else None
        bias = _parameter(self, "bias", self.bias_init, x) if self.use_bias else None
        return call_flax_layer(self, x, scale, bias, mask, subtracts_mean=True)


class RMSNorm(linen.RMSNorm):
    """`flax.linen.RMSNorm`, on Tessella's kernel."""

    @linen.compact
    def __call__(self, x: Any, *, mask: jax.Array | None = None) -> Any:
        scale = _parameter(self, "scale", self.scale_init, x) if self.use_scale else None
        return call_flax_layer(self, x, scale, None, mask, subtracts_mean=False)


def _parameter(layer: Any, name: str, initializer: Any, x: Any) -> Any:
    shape = values_of(x).shape
    features = tuple(shape[axis] for axis in sorted_axes(layer.feature_axes, len(shape)))
    return layer.param(name, initializer, features, layer.param_dtype)
