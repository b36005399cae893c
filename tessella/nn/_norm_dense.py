"""What the three `NormDense` layers share. Their parameters are float32 master copies."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp

from tessella.precision import MixedPrecisionConfig, Scaling, norm_dense


def norm_dense_shapes(
    width: int, features: int, norm: str, use_bias: bool
) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {"scale": (width,), "kernel": (width, features)}
    shapes |= {"ln_bias": (width,)} if norm == "layer" else {}
    return shapes | ({"bias": (features,)} if use_bias else {})


def init_norm_dense(
    key: jax.Array, width: int, features: int, norm: str, use_bias: bool
) -> dict[str, jax.Array]:
    shapes = norm_dense_shapes(width, features, norm, use_bias)
    made = {name: jnp.full(shape, name == "scale", jnp.float32) for name, shape in shapes.items()}
    return made | {"kernel": jax.nn.initializers.lecun_normal()(key, shapes["kernel"], jnp.float32)}


def call_norm_dense(
    x: jax.Array,
    parameters: Mapping[str, jax.Array],
    config: MixedPrecisionConfig,
    scaling: Scaling | None,
    norm: str,
    eps: float,
) -> jax.Array:
    gamma, beta, kernel = map(parameters.get, ("scale", "ln_bias", "kernel"))
    y = norm_dense(x, gamma, beta, kernel, config, scaling, norm=norm, eps=eps)
    if "bias" not in parameters:
        return y
    return y + jnp.broadcast_to(parameters["bias"].astype(y.dtype), y.shape)
