"""Drop-in norm layers for `flax.linen`. They need the `flax` extra."""

from typing import Any

import jax
from flax import linen

from tessella.nn._apply import call_flax_layer, sorted_axes, values_of
from tessella.nn._norm_dense import call_norm_dense, norm_dense_shapes
from tessella.precision import MixedPrecisionConfig, Scaling

__all__ = ["LayerNorm", "NormDense", "RMSNorm"]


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


class NormDense(linen.Module):
    """A norm and a dense layer under a precision recipe; see `tessella.precision.norm_dense`."""

    features: int
    config: MixedPrecisionConfig
    norm: str = "layer"
    epsilon: float = 1e-6
    use_bias: bool = True
    kernel_init: Any = linen.initializers.lecun_normal()

    @linen.compact
    def __call__(self, x: jax.Array, scaling: Scaling | None = None) -> jax.Array:
        shapes = norm_dense_shapes(x.shape[-1], self.features, self.norm, self.use_bias)
        initializers = {"kernel": self.kernel_init, "scale": linen.initializers.ones}
        parameters = {
            name: self.param(name, initializers.get(name, linen.initializers.zeros), shape, "f")
            for name, shape in shapes.items()
        }
        return call_norm_dense(x, parameters, self.config, scaling, self.norm, self.epsilon)


def _parameter(layer: Any, name: str, initializer: Any, x: Any) -> Any:
    shape = values_of(x).shape
    features = tuple(shape[axis] for axis in sorted_axes(layer.feature_axes, len(shape)))
    return layer.param(name, initializer, features, layer.param_dtype)
