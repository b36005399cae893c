"""The public attention."""

import functools
import math
import numbers
from typing import Any

import jax

from tessella import _textbook
from tessella._integers import checked_integer
from tessella.arrays._memory_config import MemoryConfig
from tessella.chips._description import PAGE, DeviceLike
from tessella.core._arguments import checked_flag
from tessella.core._calls import PublicCall, check_mask
from tessella.core._eager import jitted_if_eager
from tessella.errors import _ArgumentError
from tessella.ops.attention._op import Attention
from tessella.ops.attention._values import ByHeads


@jitted_if_eager
def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    mask: Any = None,
    is_causal: bool = False,
    scale: float | None = None,
    math_fidelity: str | None = None,
    fp32_accumulate: bool | None = None,
    approximate: bool | None = None,
    q_chunk_size: int | None = None,
    k_chunk_size: int | None = None,
    exp_approx_mode: bool | None = None,
    memory_config: MemoryConfig | None = None,
    device: DeviceLike = None,
    interpret: bool = False,
) -> Any:
    """Flash attention, as one kernel with a fused backward. It has the chip's bits.

    Args:
        q: [batch, queries, heads, width], as for `jax.nn.dot_product_attention`. The batch axis
            may be left out.
        k: [batch, keys, key heads, width]. The key heads must divide the heads.
        v: as k, of any width.
        mask: as for `softmax`, for scores of [batch, heads, queries, keys].
        is_causal: query i sees the keys up to i.
        scale: of the scores; if None, 1 / sqrt(width).
        approximate: take the fast reciprocal at the end, as by default.
        q_chunk_size: the queries that a core takes at a time, in multiples of 32. By default 32,
            as in ttnn, and 128 inside `offload`.
        k_chunk_size: the same for the keys. One query takes ttnn's decode kernel, in which several
            cores share the keys of a head, unless this is given.
        exp_approx_mode: rescale earlier sums with the fast exponential, as by default.

    Other arguments are as for `matmul`.
    """
    call = PublicCall({"q": q, "k": k, "v": v, "mask": mask}, device, interpret)
    call.refuse_to_interpret()
    (batch, rows, heads, width), (_, keys, key_heads, value_width) = _checked_shapes(**call.arrays)
    if scale is not None and not isinstance(scale, numbers.Real):
        raise _ArgumentError(f"scale={scale!r} is not a number; pass a float, or scale q yourself")
    shapes: dict[str, Any] = {
        "q": (batch * heads, rows, width),
        "k": (batch * key_heads, keys, width),
        "v": (batch * key_heads, keys, value_width),
    }
    if mask is not None:
        check_mask(own := call.arrays["mask"], (batch, heads, rows, keys))
        shapes["mask"] = math.prod(own.shape[:-1]), keys
    chunks = {"q_chunk_size": q_chunk_size, "k_chunk_size": k_chunk_size}
    for name, size in chunks.items():
        if size is not None and checked_integer(name, size, 1) % PAGE:
            raise _ArgumentError(f"{name}={size} is not whole pages; use a multiple of {PAGE}")
    options = {
        "math_fidelity": math_fidelity,
        "fp32_accumulate": fp32_accumulate,
        "approximate": approximate,
        "exp_approx_mode": exp_approx_mode,
    }
    is_causal = checked_flag("is_causal", is_causal)
    return call.bound(
        Attention,
        functools.partial(_textbook.attention, is_causal=is_causal, scale=scale),
        lambda _: ByHeads(
            is_causal, 1 / math.sqrt(max(width, 1)) if scale is None else float(scale)
        ),
        shapes,
        (batch * heads, rows, value_width),
        options | chunks,
        memory_config=memory_config,
        name="attention",
        is_causal=is_causal,
        shares_keys=k_chunk_size is None,
    )


def _checked_shapes(q: jax.Array, k: jax.Array, v: jax.Array, mask: Any = None) -> Any:
    own, keys, values = ((1, *x.shape)[-4:] for x in (q, k, v))
    is_right = q.ndim == k.ndim == v.ndim in (3, 4) and keys[:3] == values[:3] and keys[2]
    if not is_right or (own[0], own[3]) != (keys[0], keys[3]) or own[2] % keys[2]:
        raise _ArgumentError(
            f"q, k and v have shapes {q.shape}, {k.shape} and {v.shape}; give q [batch, queries, "
            "heads, width], and k and v [batch, keys, key heads, width], with key heads that "
            "divide the heads"
        )
    return own, values
