"""Matmuls that follow a recipe, forward and backward."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from tessella._norm_options import NormOptions
from tessella.arrays._quantized import Quantizer
from tessella.chips import _catalog
from tessella.chips._description import Device, DeviceLike
from tessella.chips._formats import held_format
from tessella.core import _meshes
from tessella.core._arguments import checked_choice
from tessella.core._arrays import as_array
from tessella.core._checkpoints import saveable
from tessella.core._tensor import Tensor
from tessella.errors import _ArgumentError
from tessella.ops.norm._binding import norm as fused_norm
from tessella.ops.quantize._api import cast_by_neighbour, quantize
from tessella.precision._amaxes import AmaxGradient
from tessella.precision._config import ROLES, MixedPrecisionConfig, checked_config
from tessella.precision._delayed import Scaling
from tessella.precision._products import Operand, product, rotated
from tessella.precision._state import DelayedState


def matmul(
    x: Any,
    weight: Any,
    config: MixedPrecisionConfig,
    scaling: Scaling | None = None,
    *,
    device: DeviceLike = None,
) -> jax.Array:
    """x [..., K] @ weight [K, N], with each of its three matmuls in the recipe's formats.

    The result has `config.pipeline_dtype`. Keep the weight in float32: it is the master copy.

    Args:
        scaling: under delayed scaling, this matmul's state from `init_scaling`. The gradient with
            respect to it is what `update_scaling` takes.
    """
    return _applied(_Layer(checked_config(config), _catalog.device(device)), x, (), weight, scaling)


def norm_dense(
    x: Any,
    gamma: Any,
    beta: Any,
    weight: Any,
    config: MixedPrecisionConfig,
    scaling: Scaling | None = None,
    *,
    norm: str = "layer",
    eps: float = 1e-6,
    device: DeviceLike = None,
) -> jax.Array:
    """`matmul` of a `layer` or `rms` norm of x, whose kernel quantises its own result."""
    kind = checked_choice("norm", norm, ("layer", "rms"))
    layer = _Layer(checked_config(config), _catalog.device(device), kind, eps)
    parameters = (p if p is None else as_array("a parameter", p).astype("f") for p in (gamma, beta))
    return _applied(layer, x, tuple(parameters), weight, scaling)


def attention(
    query: Any,
    key: Any,
    value: Any,
    config: MixedPrecisionConfig,
    *,
    is_causal: bool = False,
    device: DeviceLike = None,
) -> jax.Array:
    """Scaled dot-product attention over [batch, tokens, heads, size], with a float32 softmax.

    Several query heads may share a key's and a value's, and the batch axis may be left out.
    Its matmuls are in FP8 under `fp8_dot_product_attention`, with current scaling for each head in
    place of delayed. Under `fp8_multi_head_attention` its result is rounded to FP8 too.
    """
    inner = dataclasses.replace(
        checked_config(config),
        fp8_recipe="tensorwise" if config._is_delayed else config.fp8_recipe,
    )
    layer = _Layer(
        inner, _catalog.device(device), uses_fp8=config.fp8_dot_product_attention, has_weights=False
    )

    def head(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        scores = _applied(layer, q, (), k.T, None).astype(jnp.float32) / math.sqrt(q.shape[-1])
        if is_causal:
            scores = jnp.where(jnp.tri(len(q), len(k), dtype=bool), scores, -jnp.inf)
        return _applied(layer, jax.nn.softmax(scores), (), v, None)

    query, key, value = map(as_array, ("query", "key", "value"), (query, key, value))
    if not (
        query.ndim == key.ndim == value.ndim
        and query.ndim in (3, 4)
        and key.shape[:-1] == value.shape[:-1]
        and (query.shape[:-3], query.shape[-1]) == (key.shape[:-3], key.shape[-1])
        and key.shape[-2]
        and query.shape[-2] % key.shape[-2] == 0
    ):
        raise _ArgumentError(
            f"the query, key and value have shapes {query.shape}, {key.shape} and {value.shape}; "
            "pass [batch, tokens, heads, size], with a multiple of the key's heads in the query"
        )
    if (group := query.shape[-2] // key.shape[-2]) > 1:
        key, value = key.repeat(group, -2), value.repeat(group, -2)
    heads = jax.vmap(head, 1, 1)
    result: jax.Array = (jax.vmap(heads) if query.ndim == 4 else heads)(query, key, value)
    if config.fp8_multi_head_attention and (quantizer := inner.quantizer("input")):
        fixed = jax.lax.stop_gradient(result)
        result = (result - fixed) + quantize(fixed, quantizer, device=device).dequantize(
            result.dtype
        )
    return result


@dataclasses.dataclass(frozen=True)
class _Layer:
    config: MixedPrecisionConfig
    chip: Device
    norm: str | None = None
    eps: float = 0
    uses_fp8: bool = True
    has_weights: bool = True

    def quantizer(self, role: str, scaling: Scaling | None) -> Quantizer | None:
        scale = None if scaling is None else getattr(scaling, role).scale
        role = "input" if role == "weight" and not self.has_weights else role
        return self.config.quantizer(role, scale) if self.uses_fp8 else None

    def quantized(self, x: jax.Array, quantizer: Quantizer | None) -> Operand:
        return x if quantizer is None else quantize(x, quantizer, device=self.chip)

    def normalised(self, x: jax.Array, parameters: Any, quantizer: Quantizer | None = None) -> Any:
        """For an x that `held` made."""
        dtype, (gamma, beta) = jnp.dtype(self.config.compute_dtype), parameters
        formats = {} if x.dtype == dtype else dict.fromkeys(("x", "y"), held_format(dtype.name, 0))
        options = NormOptions(eps=self.eps, device=self.chip, quantize=quantizer)
        operands = {"x": x, "gamma": gamma, "beta": beta}
        return fused_norm(operands, options, centres=self.norm == "layer", emulated=formats)[1]

    def held(self, x: jax.Array) -> Any:
        """A 16-bit type that the chip lacks is held in float32, and priced as 16 bits."""
        return x if x.dtype.name in self.chip.dtypes else cast_by_neighbour(x, "f", self.chip)

    def released(self, x: jax.Array) -> Any:
        dtype = self.config.compute_dtype
        return x if x.dtype == dtype else cast_by_neighbour(x, dtype, self.chip)

    def input(self, x: jax.Array, parameters: Any, quantizer: Quantizer | None) -> Any:
        if self.norm is None:
            return self.quantized(x, quantizer)
        y = self.normalised(self.held(x), parameters, quantizer)
        return y if quantizer else self.released(y)


def _applied(layer: _Layer, x: Any, parameters: Any, weight: Any, scaling: Any) -> jax.Array:
    x, weight, config = as_array("x", x), as_array("weight", weight), layer.config
    if weight.ndim != 2 or x.shape[-1:] != weight.shape[:1]:
        raise _ArgumentError(
            f"x has shape {x.shape} and the weight {weight.shape}; pass [..., K] and [K, N]"
        )
    if config._is_delayed and not isinstance(scaling, Scaling):
        raise _ArgumentError(
            f"delayed scaling needs this matmul's state, not {type(scaling).__name__}; pass "
            "init_scaling(config)"
        )
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1]).astype(config.compute_dtype)
    leaves, structure = jax.tree.flatten(
        (rows, parameters, weight, scaling if config._is_delayed else None)
    )
    y = _dense(layer, *jax.tree.unflatten(structure, _meshes.varying_alike(leaves)))
    return y.reshape(*x.shape[:-1], weight.shape[1])


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _dense(
    layer: _Layer, x: jax.Array, parameters: Any, weight: jax.Array, scaling: Any
) -> jax.Array:
    y: jax.Array = _forward(layer, x, parameters, weight, scaling)[0]
    return y


def _forward(layer: _Layer, x: jax.Array, parameters: Any, weight: jax.Array, scaling: Any) -> Any:
    of_input, of_weight = (layer.quantizer(role, scaling) for role in ROLES[:2])
    turns = _has_row_blocks(of_weight)
    working = weight.astype(layer.config.compute_dtype)
    a = layer.input(x, parameters, of_input)
    b = layer.quantized(working.T if turns else working, of_weight)
    y = product(a, b, layer.config.pipeline_dtype, layer.chip, (False, not turns))
    return y, (x, parameters, weight, scaling, a, b)


def _has_row_blocks(quantizer: Quantizer | None) -> bool:
    """Then a transpose has other blocks, and is quantised again from the wide original."""
    return bool(quantizer and quantizer.block and not quantizer.square_blocks)


def _backward(layer: _Layer, saved: Any, cotangent: jax.Array) -> Any:
    x, parameters, weight, scaling, a, b = saved
    config, chip, dtype = layer.config, layer.chip, layer.config.compute_dtype
    of_input, of_weight, of_gradient = (layer.quantizer(role, scaling) for role in ROLES)
    wide = cotangent.astype(dtype)
    g = layer.quantized(wide, of_gradient)
    w = layer.quantized(weight.astype(dtype), of_weight) if _has_row_blocks(of_weight) else b
    dx = product(g, w, dtype, chip)

    operands: tuple[Operand, Operand]
    if of_input and not config.fp8_wgrad:
        operands, turned = (layer.input(x, parameters, None), wide), True
    elif _has_row_blocks(of_input):
        columns = [layer.input(x, parameters, None).T, wide.T]
        left, right = (rotated(each, chip) if config.fp4 else each for each in columns)
        operands = layer.quantized(left, of_input), layer.quantized(right, of_gradient)
        turned = False
    else:
        operands, turned = (a, g), True
    dweight = product(*operands, config._gradient_dtype, chip, (turned, turned)).astype(
        weight.dtype
    )

    if layer.norm:
        _, pull_back = jax.vjp(layer.normalised, layer.held(x), parameters)
        dx, parameters = pull_back(layer.held(dx))
        dx = layer.released(dx)
    return (
        dx,
        parameters,
        dweight,
        scaling and Scaling(*map(_observed, [chip] * 3, scaling, (a, b, g))),
    )


def _observed(chip: Device, state: DelayedState, tensor: Any) -> DelayedState:
    """Under shard_map JAX sums this over the chips, so each gives its share of the largest."""
    axes = tuple(jax.typeof(tensor.amax).manual_axis_type.varying)
    amax = jax.lax.pmax(tensor.amax, axes) if axes else tensor.amax
    (_, *sketches), structure = jax.tree.flatten(state)
    op = AmaxGradient(
        name="cast",
        operands=(Tensor((1,), "float32"),),
        result=Tensor(state.amax_history.shape, "float32"),
        device=chip,
        is_included=True,
        lengths=tuple(map(len, sketches)),
        share=1 / jax.lax.axis_size(axes) if axes else 1,
    )
    leaves = _meshes.varying_alike([*op.bind(amax), tensor.amax])[:-1]
    gradient: DelayedState = jax.tree.unflatten(structure, leaves)
    return gradient


def _saved_forward(layer: _Layer, *arguments: Any) -> Any:
    y, saved = _forward(layer, *arguments)
    return saveable(y, has_batch_axes=not layer.has_weights), saved


_dense.defvjp(_saved_forward, _backward)
