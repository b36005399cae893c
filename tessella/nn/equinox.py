"""Drop-in norm layers for Equinox. They need the `equinox` extra."""

from typing import Any

import equinox
import jax

from tessella.errors import _ArgumentError
from tessella.nn._apply import normalise, values_of
from tessella.nn._norm_dense import call_norm_dense, init_norm_dense
from tessella.precision import MixedPrecisionConfig, Scaling

__all__ = ["LayerNorm", "NormDense", "RMSNorm"]

_NO_STATE: Any = object()


class LayerNorm(equinox.nn.LayerNorm):
    """`equinox.nn.LayerNorm`, on Tessella's kernel. Under `jax.vmap`, a batch is one launch."""

    def __call__(self, x: Any, state: Any = _NO_STATE, *, key: jax.Array | None = None) -> Any:
        return _call(self, x, state, subtracts_mean=True)


class RMSNorm(equinox.nn.RMSNorm):
    """`equinox.nn.RMSNorm`, with its bias, on Tessella's kernel."""

    def __call__(self, x: Any, state: Any = _NO_STATE, *, key: jax.Array | None = None) -> Any:
        return _call(self, x, state, subtracts_mean=False)


class NormDense(equinox.Module):
    """A norm and a dense layer under a precision recipe; see `tessella.precision.norm_dense`.

    Give it the whole batch, [..., in_features]. Under `jax.vmap`, each row is a tensor of its own.
    """

    parameters: dict[str, jax.Array]
    config: MixedPrecisionConfig = equinox.field(static=True)
    norm: str = equinox.field(static=True)
    eps: float = equinox.field(static=True)

    def __init__(
        self,
        in_features: int,
        out_features: int,
        config: MixedPrecisionConfig,
        *,
        norm: str = "layer",
        eps: float = 1e-5,
        use_bias: bool = True,
        key: jax.Array,
    ) -> None:
        self.parameters = init_norm_dense(key, in_features, out_features, norm, use_bias)
        self.config, self.norm, self.eps = config, norm, eps

    def __call__(
        self, x: jax.Array, scaling: Scaling | None = None, *, key: Any = None
    ) -> jax.Array:
        return call_norm_dense(x, self.parameters, self.config, scaling, self.norm, self.eps)


def _narrowed(parameter: Any) -> Any:
    """With `jax_enable_x64`, Equinox makes its parameters float64, which no chip has."""
    return parameter.astype("float32") if parameter.dtype == "float64" else parameter


def _call(layer: Any, x: Any, state: Any, *, subtracts_mean: bool) -> Any:
    values = values_of(x)
    if values.shape != layer.shape:
        raise _ArgumentError(
            f"{type(layer).__name__} has shape {layer.shape} but x has {values.shape}; they must "
            "be equal, so map over a batch with jax.vmap(layer)(x)"
        )
    axes = range(values.ndim)
    y = normalise(
        x,
        _narrowed(layer.weight) if layer.use_weight else None,
        _narrowed(layer.bias) if layer.use_bias else None,
        reduction_axes=axes,
        feature_axes=axes,
        dtype=values.dtype,
        eps=layer.eps,
        subtracts_mean=subtracts_mean,
    )
    return y if state is _NO_STATE else (y, state)
