"""Drop-in norm layers for `flax.nnx`. They need the `flax` extra."""

from typing import Any

import jax
from flax import nnx

from tessella.arrays._placement import is_placed
from tessella.nn._apply import call_flax_layer, values_of

__all__ = ["LayerNorm", "RMSNorm"]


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


def _promoted(layer: Any, x: Any, *parameters: Any) -> list[Any]:
    arrays = (values_of(x), *(None if each is None else each[...] for each in parameters))
    values, *rest = layer.promote_dtype(arrays, dtype=layer.dtype)
    return [x._holding(values) if is_placed(x) else values, *rest]
