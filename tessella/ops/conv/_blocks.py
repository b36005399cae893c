"""The product of a convolution's windows and its weights, in the blocks of ttnn's kernel.

A block has one core's channels of one kernel row, or with width shards of the whole window. The
rows are outermost, and each block is padded to whole pages. ttnn expands groups to dense weights.
A page of zeros changes no sum, so each page of results takes only the pages that meet its groups.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

from tessella._integers import ceil_div
from tessella.chips._description import PAGE
from tessella.core.exact._chip import OnChip, on_host
from tessella.core.exact._products import ALU
from tessella.core.programs._products import activation_of
from tessella.numerics.tensix._compute import FACE
from tessella.numerics.tensix._matmul import Blocking
from tessella.numerics.tensix._rounding import packed
from tessella.ops.conv import _tensix
from tessella.ops.conv._op import Conv
from tessella.ops.matmul._values import blocking

_NOTHING = -1
"""The place of a term that is padding."""


def blocked_product(
    chip: OnChip[Conv], windows: jax.Array, w: jax.Array, bias: jax.Array | None
) -> jax.Array:
    """Returns [pixels, N] for windows of all channels, and weights that have a group's."""
    op, (channels, n) = chip.op, (chip.op.operands[0].shape[-1], w.shape[1])
    blocks, terms = _blocks_of(op)
    # The padding is computed too, since it shares a block float's exponents with the last results.
    columns = np.arange(ceil_div(n, FACE) * FACE)[None]
    terms = terms[None]
    if op.groups > 1:
        columns = np.arange(ceil_div(n, PAGE) * PAGE).reshape(-1, PAGE)
        terms = _meeting(terms[0], columns // (n // op.groups), channels, channels // op.groups)
    places = terms.reshape(len(columns), -1).astype(np.int32)

    a = _taken(windows, places, 1).swapaxes(0, 1)
    if op.has_halo:
        a = packed(ALU, chip.compute.unpacked(a), op.result.dtype)
    b = _weights(w, places, columns.astype(np.int32), channels, op.groups)
    if any(chip.converts[1:2]) or op.groups > 1:
        b = on_host(b, op.operands[1].dtype)
    if bias is not None:
        bias = jnp.pad(bias, (0, columns.size - n)).reshape(len(columns), 1, -1)
    blocks = dataclasses.replace(blocks, depth=terms.shape[2], k=places.shape[1])
    y: jax.Array = blocks.matmul(chip.compute, a, b, bias)
    return y.swapaxes(0, 1).reshape(-1, columns.size)[:, :n]


def _blocks_of(op: Conv) -> tuple[Blocking, np.ndarray]:
    """Returns how it adds up, and each term's place in a window as [blocks, pages, 32]."""
    whole = op.operands[0].shape[-1]
    if not op.has_halo:
        blocks = blocking(op.as_matmul(), is_batched=False)
        k, size = math.prod(op.kernel) * whole, blocks.depth * PAGE
        places = np.arange(ceil_div(k, size) * size).reshape(-1, blocks.depth, PAGE)
        return blocks, np.where(places < k, places, _NOTHING)
    own, together, depth = op.channels, _tensix.rows_in_a_block(op), _tensix.depth_of(op)
    blocks = Blocking(
        depth=depth,
        k=0,
        has_bias=len(op.operands) > 2,
        packer_l1_acc=_tensix.adds_in_l1(op),
        is_batched=True,
        activation=op.activation and activation_of(op, op.activation),
        result=op.result.dtype,
        spills_narrow=True,
    )
    taps = np.arange(op.kernel[0] * op.kernel[1]).reshape(-1, 1, together * op.kernel[1], 1)
    channel = np.arange(ceil_div(whole, own) * own).reshape(1, -1, 1, own)
    terms = np.where(channel < whole, taps * whole + channel, _NOTHING)
    terms = terms.reshape(-1, together * op.kernel[1] * own)
    terms = np.pad(terms, [(0, 0), (0, depth * PAGE - terms.shape[1])], constant_values=_NOTHING)
    return blocks, terms.reshape(-1, depth, PAGE)


def _meeting(terms: np.ndarray, groups: np.ndarray, channels: int, depth: int) -> np.ndarray:
    """Returns the blocks and pages that meet each row of `groups`, with empty ones before them.

    The last block stays the last, and three stay three, since the kernel treats those otherwise.
    """
    own = np.where(terms == _NOTHING, _NOTHING, terms % channels // depth)
    meets = np.stack([np.isin(own, each).any(-1) for each in groups])
    needed = meets.any(-1) | (np.arange(len(terms)) == len(terms) - 1)
    count, pages = max(needed.sum(1).max(), min(len(terms), 3)), meets.sum(-1).max()
    blocks = np.argsort(needed, 1, kind="stable")[:, -count:]
    meets = np.take_along_axis(meets, blocks[..., None], 1)
    chosen = np.argsort(meets, 2, kind="stable")[..., -pages:]
    is_met = np.take_along_axis(meets, chosen, 2)
    return np.where(is_met[..., None], terms[blocks[..., None], chosen], _NOTHING)


def _taken(x: jax.Array, places: np.ndarray, axis: int) -> jax.Array:
    """Returns x at those places of an axis, with zeros for the padding."""
    beyond = np.where(places == _NOTHING, np.int32(x.shape[axis]), places)
    return jnp.take(x, beyond, axis, mode="fill", fill_value=0)


def _weights(
    w: jax.Array, places: np.ndarray, columns: np.ndarray, channels: int, groups: int
) -> jax.Array:
    """Returns the dense weights at each row of those places and of those columns."""
    depth, n = channels // groups, w.shape[1]
    rows = np.where(places == _NOTHING, places, places // channels * depth + places % depth)
    w = jnp.pad(w, [(0, 0), (0, columns.size - n)]).reshape(len(w), *columns.shape)
    if groups == 1:
        return _taken(w[:, 0], rows, 0)
    b = w[np.maximum(rows, 0), np.arange(len(columns), dtype=np.int32)[:, None]]
    group = np.where(places == _NOTHING, places, places % channels // depth)
    return jnp.where(
        jnp.equal(group[..., None], columns[:, None] // (n // groups)), b, np.float32(0)
    )
