"""A port's matmuls, with the configs of tt-metal's tt_transformers and of its Galaxy port."""

import functools
import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp

import tessella as ts
from tessella import _textbook
from tessella._integers import ceil_div
from tessella.arrays._memory_config import MemoryConfig
from tessella.arrays._placement import plain_arrays
from tessella.chips._description import PAGE, Device
from tessella.chips._formats import size_in_bytes
from tessella.core._calls import PublicCall
from tessella.core._tensor import Tensor
from tessella.llm._layout import Weight
from tessella.llm.port._deployment import Deployment
from tessella.llm.port._placing import RING, Placing, launched
from tessella.ops.copy._op import Copy
from tessella.ops.matmul._op import Matmul
from tessella.ops.matmul._splits import Split
from tessella.ops.matmul._values import Broadcasting
from tessella.planning._rules import even_shard_grid
from tessella.precision._products import lossless_fidelity

_PREFETCH_BYTES = 728 * 1088
"""Each core of the ring has a buffer of this size (llama3_70b_galaxy/tt/prefetcher_common.py)."""
_LARGEST_BLOCK, _LARGEST_SIDE = 8, 8
_BUFFERS_SHARE_OF_L1 = Fraction(2, 3)
"""Assumed: a DRAM reader's buffers leave a third of its L1 to the activations.

tt_transformers instead limits the head's columns to counts that were found to fit.
"""


def prefetches(deployment: Deployment) -> bool:
    """Returns whether it is a Galaxy whose buffer holds either half of a dense layer."""
    if not deployment.system.is_galaxy or any(each.experts for each in deployment.shapes.layers):
        return False
    shapes, halves = deployment.padded, [0, 0]
    for name, (group, shape) in shapes.matrices(shapes.layers[0]).items():
        sharers = deployment.mesh[:: 1 if name in ("out", "down") else -1]
        k, n = (ceil_div(size, PAGE * parts) for size, parts in zip(shape, sharers, strict=True))
        elements = k * ceil_div(n, RING.num_cores) * PAGE * PAGE
        halves[name in ("qkv", "out")] += size_in_bytes(
            elements, getattr(deployment.formats, group)
        )
    return max(halves) <= _PREFETCH_BYTES


def prefetched(
    placing: Placing, weight: jax.Array, stored: str, turn: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns the weight in the ring's L1 once it is its turn, and the next weight's turn."""
    op = Copy(
        name="prefetch",
        operands=(Tensor(weight.shape, stored, in_banks=True),),
        result=placing.tensor(weight.shape, stored, placing.ring(weight.shape)),
        device=placing.chip,
    )
    weight, turn = launched(op, lambda *given: given, weight, turn)
    return weight, turn


def weight_memory(placing: Placing, weight: Weight, shape: tuple[int, ...]) -> MemoryConfig:
    """Returns the memory that one chip's part of the weight is loaded into.

    The matrices of attention, of a dense MLP and of the head are sharded over the DRAM banks.
    """
    is_sharded = placing.is_tensix and weight.group != "activation" and len(weight.shape) == 2
    return placing.banks(shape) if is_sharded else ts.DRAM_MEMORY_CONFIG


def linear(
    placing: Placing,
    deployment: Deployment,
    x: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    name: str,
    group: str,
) -> jax.Array:
    """Returns `x @ weight + bias`. Only attention's sums and the router's are float32."""
    chip, formats = placing.chip, deployment.formats
    stored, shape = getattr(formats, group), (*x.shape[:-1], weight.shape[-1])
    is_wide = formats.activation == "float32" or name in ("qkv", "out", "router")
    options: dict[str, Any] = {"fp32_accumulate": is_wide}
    if placing.is_tensix:
        options["math_fidelity"] = lossless_fidelity(stored)
    matmul: Callable[..., jax.Array] = functools.partial(ts.matmul, device=chip, **options)
    if placing.has_prefetcher and name != "head":
        return placing.put(matmul(x, weight, bias), placing.ring(shape))
    if weight.ndim > 2:
        y = _by_experts(placing, matmul, x, weight, stored)
        return y if bias is None else y + bias[:, None]
    if name == "down":  # the activation function writes its result there
        x = placing.put(x, placing.interleaved(x.shape))
    joins_stream = name in ("out", "down") and deployment.system.chips == 1
    config = placing.stream(shape) if joins_stream else placing.interleaved(shape)
    if name == "router" or not placing.is_tensix or math.prod(shape[:-1]) > PAGE:
        return placing.put(matmul(x, weight, bias), config)
    depth, readers = _k_block(deployment, name, *weight.shape), deployment.readers(group, shape[-1])
    matmul = functools.partial(_dram_sharded_matmul, chip, depth, readers, options)
    launches = ceil_div(shape[-1], readers * _most_columns(deployment, stored, depth))
    if launches == 1:
        return placing.put(matmul(x, weight, bias), config)
    width = ceil_div(shape[-1], launches * PAGE) * PAGE
    cuts = (slice(first, first + width) for first in range(0, shape[-1], width))
    parts = (matmul(x, weight[:, cut], None if bias is None else bias[cut]) for cut in cuts)
    return jnp.concatenate([placing.put(y, placing.interleaved(shape)) for y in parts], -1)


def _by_experts(
    placing: Placing, matmul: Callable[..., Any], x: jax.Array, weight: jax.Array, stored: str
) -> jax.Array:
    """Multiplies each of a batch of inputs by its own expert.

    Its memories are fixed, because the compiler loses the format of what `Port.chosen` picks.
    """
    source = placing.interleaved(x.shape)
    y: jax.Array = plain_arrays(
        matmul(
            placing.as_placed(placing.put(x, source), source),
            placing.as_placed(weight, ts.DRAM_MEMORY_CONFIG, stored),
            memory_config=placing.interleaved((*x.shape[:-1], weight.shape[-1])),
        )
    )
    return y


def _dram_sharded_matmul(
    chip: Device,
    depth: int,
    readers: int,
    options: dict[str, Any],
    x: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
) -> jax.Array:
    """Binds the kernel of ttnn's DRAM-sharded config, with its memory open.

    `ts.matmul` takes that config only with a placed weight, which would fix every array's memory.
    """
    rows, (k, n) = math.prod(x.shape[:-1]), weight.shape
    y: jax.Array = PublicCall({"a": x, "b": weight, "bias": bias}, chip, interpret=False).bound(
        Matmul,
        functools.partial(_textbook.matmul, activation=None),
        lambda op: Broadcasting(op.takes_batched_kernel),
        {"a": (1, rows, k), "b": (1, k, n), "bias": (1, n)},
        (1, rows, n),
        options,
        memory_config=None,
        name="matmul",
        split=Split(1, ceil_div(n, PAGE), "banks"),
        in0_block_w=depth,
        dram_readers=readers,
    )
    return y


def _most_columns(deployment: Deployment, stored: str, depth: int) -> int:
    """Returns how many columns one launch can make, with one reader for each bank.

    A reader buffers three blocks of K and the result for each of its columns.
    """
    chip, activation = deployment.system.chip, deployment.formats.activation
    weight_page, result_page = (size_in_bytes(PAGE * PAGE, name) for name in (stored, activation))
    pages = chip._usable_memory * _BUFFERS_SHARE_OF_L1 // (3 * depth * weight_page + result_page)
    return pages * PAGE * chip._dram_banks


def _k_block(deployment: Deployment, name: str, k: int, n: int) -> int:
    """Returns a block of K that divides each core's share of the input in tt_transformers."""
    k, n = ceil_div(k, PAGE), ceil_div(n, PAGE)
    if name == "out":
        share = ceil_div(deployment.shapes.head_size, PAGE)
    elif name == "qkv":
        share = k // even_shard_grid(k, deployment.system.chip.grid or (1, 1)).num_cores
    else:
        pages, sides = k if name == "head" else math.gcd(k, n), range(1, _LARGEST_SIDE + 1)
        share = k // max(x * y for x in sides for y in sides if not pages % (x * y))
    return next(size for size in range(_LARGEST_BLOCK, 0, -1) if not share % size)
