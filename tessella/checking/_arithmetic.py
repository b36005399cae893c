"""The calls that stand for rows of elementwise ops, norms, softmaxes and reductions."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tessella.checking._row import Launches, Row
from tessella.compiler._policy import Policy
from tessella.ops.norm import _api as norms
from tessella.ops.reshard._api import grid_put
from tessella.ops.scan._op import Scan
from tessella.ops.softmax._api import softmax as softmax_call

_NUMBER = 0.75
"""It stands for a scalar whose value does not affect the time."""
BINARY: dict[str, Callable[..., Any]] = {
    "add": jnp.add,
    "sub": jnp.subtract,
    "mul": jnp.multiply,
    "div": jnp.divide,
    "scaled_add": lambda a, b: a + _NUMBER * b,
    "maximum": jnp.maximum,
    "minimum": jnp.minimum,
    "compare": jnp.greater,
}
UNARY: dict[str, Callable[..., Any]] = {
    **{name: getattr(jnp, name) for name in ("exp", "sqrt", "tanh", "log", "abs", "square")},
    **{name: getattr(jnp, name) for name in ("sin", "cos", "negative", "reciprocal", "floor")},
    **{name: getattr(jax.nn, name) for name in ("relu", "relu6", "silu", "sigmoid", "hard_swish")},
    "rsqrt": lax.rsqrt,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": jax.nn.gelu,
    "gelu_approx": jax.nn.gelu,
}
NORMS = {
    "layer_norm": norms.layer_norm,
    "rms_norm": norms.rms_norm,
    "add_layer_norm": functools.partial(norms.residual_layer_norm, write_h=False),
    "add_rms_norm": functools.partial(norms.residual_rms_norm, write_h=False),
}


def unary(row: Row) -> Launches:
    """ttnn's GELU is the exact one, unless the row names another. An IPU's is by tanh."""
    name = row.settings.get("activation", row.op) if row.op == "gelu" else row.op
    name = "gelu_tanh" if name == "gelu" and row.on_ipu else name
    options: Any = {"policy": Policy(approximate=True), "values": "xla"} if "approx" in name else {}
    return row.offloaded(UNARY[name], row.x, **options)


def binary(row: Row) -> Launches:
    """The activation of a product is that of its first operand, and any other's of its result."""
    combine = BINARY[row.op]
    activated: Any = (
        UNARY[row.settings["activation"]] if "activation" in row.settings else lambda x: x
    )
    if not row["other_shape"]:
        return row.offloaded(lambda x: combine(x, _NUMBER), row.x)

    def fn(a: jax.Array, b: jax.Array) -> Any:
        b = b.astype(a.dtype)
        return combine(activated(a), b) if row.op == "mul" else activated(combine(a, b))

    return row.offloaded(fn, row.x, row.other)


def cast(row: Row) -> Launches:
    target = row["other_dtype"]
    if row.on_ipu or "int" in target + row["dtype"]:
        values, stored = ("bfloat16", target) if target.endswith("_b") else (target, None)
        return row.offloaded(lambda x: x.astype(values), row.x, data_format=stored)
    config: Any = row.result_config(row.shape)
    return row.profiled(lambda x: grid_put(x, config, target), row.x)


def norm(row: Row) -> Launches:
    """What is not stated is as in tt-metal's language models, unless the row says `default`."""
    names, *where = (row["affine"] or "none").split(":")
    memory, layout = where or ("dram", "row_major")
    dtype = "bfloat16" if row["dtype"].endswith("_b") else row["dtype"]
    count = 0 if names == "none" else len(names.split("_"))
    parameters = [row.array(row.shape[-1:], dtype, memory)] * count
    has_residual = row.op.startswith("add_")
    residuals = [row.array(row.shape, row["dtype"], row["residual_memory"])] if has_residual else []
    options: dict[str, Any]
    if row.on_ipu:  # the published residual kernel adds the residual again in each pass
        options = {"strategy": "stream" if has_residual else "rows"}
    else:
        is_default = row.settings.get("program") == "default"
        fidelity, accumulates = (None, None) if is_default else ("HiFi2", True)
        options = {
            "strategy": "ttnn",
            "math_fidelity": row["fidelity"] or fidelity,
            "fp32_accumulate": row["fp32_acc"] == "1" if row["fp32_acc"] else accumulates,
            "gamma_layout": layout,
            "memory_config": row.result_config(row.shape),
        }
    call: Any = NORMS[row.op]
    return row.profiled(functools.partial(call, **options), row.x, *residuals, *parameters)


def softmax(row: Row) -> Launches:
    is_stable, is_rough = row.flag("numeric_stable", True), row.flag("math_approx_mode")

    def fn(x: jax.Array, mask: jax.Array | None = None) -> Any:
        return softmax_call(x, mask=mask, numeric_stable=is_stable, approximate=is_rough)

    masks = [row.other] if row["other_shape"] else []
    return row.offloaded(fn, row.x, *masks, launch="softmax")


def reduction(row: Row) -> Launches:
    """Without a `dim`, it is over the first axis that is longer than 1."""
    first = next((axis for axis, size in enumerate(row.shape) if size > 1), 0)
    axes = (0, first + 1) if row.on_ipu else row.sizes("dim", (first,))
    reduce = lax.reduce_max if row.op == "max" else lax.reduce_sum
    return row.offloaded(lambda x: reduce(x, axes), row.x, launch="reduce")


def running_total(row: Row) -> Launches:
    """ttnn's kernel goes along the first axis. The permutations around it are rows of their own."""
    x, y = (row.interleaved(row.shape, row[column]) for column in ("memory", "out_memory"))
    return row.launched(Scan, x, y, name=row.op, view=row.shape)


def top_k(row: Row) -> Launches:
    return row.offloaded(lambda x: lax.top_k(x, row.number("k")), row.x)
