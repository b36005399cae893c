"""Drop-in norm layers for `flax.nnx`. They need the `flax` extra."""

from typing import Any

import jax
from flax import nnx

from tessella.arrays._placement import is_placed
from tessella.nn._apply import call_flax_layer, values_of
from tessella.nn._norm_dense import call_norm_dense, init_norm_dense
from tessella.precision import MixedPrecisionConfig, Scaling

__all__ = ["LayerNorm", "NormDense", "RMSNorm"]


class LayerNorm(nnx.LayerNorm):
    """`flax.nnx.LayerNorm`, on Tessella's kernel."""

    def __call__(self, x: Any, *, mask: jax.Array | None = None) -> Any:
        x, scale, bias = _promoted(self, x, self.scale, self.bias)
        return call_flax_layer(self, x, scale, bias, mask, subtracts_mean=True)


class RMSNorm(nnx.RMSNorm):
    """`flax.nnx.RMSNorm`, on Tessella's kernel."""

    def __call__(self, x: Any, mask: jax.Array | None = None) -> Any:
        x, scale = _promoted(self, x, self.scale)
        return call_flax_layer(self, x, scale, None, mask, subtracts_mean=False)


class NormDense(nnx.Module):
    """A norm and a dense layer under a precision recipe; see `tessella.precision.norm_dense`."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        config: MixedPrecisionConfig,
        *,
        norm: str = "layer",
        epsilon: float = 1e-6,
        use_bias: bool = True,
        rngs: nnx.Rngs,
    ) -> None:
        self.config, self.norm, self.epsilon = config, norm, epsilon
        made = init_norm_dense(rngs.params(), in_features, out_features, norm, use_bias)
        self.names = tuple(made)
        for name, values in made.items():
            setattr(self, name, nnx.Param(values))

    def __call__(self, x: jax.Array, scaling: Scaling | None = None) -> jax.Array:
        parameters = {name: getattr(self, name)[...] for name in self.names}
        return call_norm_dense(x, parameters, self.config, scaling, self.norm, self.epsilon)


def _promoted(layer: Any, x: Any, *parameters: Any) -> list[Any]:
    arrays = (values_of(x), *(None if each is None else each[...] for each in parameters))
    values, *rest = layer.promote_dtype(arrays, dtype=layer.dtype)
    return [x._holding(values) if is_placed(x) else values, *rest]
