"""The calls that stand for rows of convolutions, pools, GroupNorms and upsampling."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np
from jax import lax

from tessella._integers import ceil_div
from tessella.arrays._memory_config import DRAM_MEMORY_CONFIG, MemoryConfig
from tessella.checking._row import Launches, Row, Shape, priced
from tessella.chips._description import PAGE
from tessella.ops.conv._api import Conv2dConfig, conv2d
from tessella.ops.group_norm._op import GroupNorm

_LEAST_CHANNELS = 8
"""A narrower image is padded to so many."""


def _image(row: Row, shape: Shape, shard: Shape | None = None) -> Any:
    """Returns it as the row has it sharded. Without room for its halo, it comes from DRAM."""
    config: str | MemoryConfig = row["memory"]
    if row.is_loose:
        config = DRAM_MEMORY_CONFIG
    elif shard:
        config = row.in_shards(shape, shard)
    elif down := row.number("cores_nhw"):
        config = row.on_cores(shape, down, row.number("cores_c"))
    return row.array(shape, row["dtype"], config)


def convolved(
    row: Row, x: Any, width: int, dtype: str, launch: str, kernel: Shape = (), **options: Any
) -> Launches:
    groups = row.number("groups", 1)
    weights = row.array(
        (*(kernel or row.sizes("kernel")), x.shape[-1] // groups, width), dtype, "dram"
    )
    bias = [row.array((width,), "bfloat16", "dram")] * row.flag("bias", False)
    fn = functools.partial(
        conv2d,
        stride=row.sizes("stride", 1),
        padding=row.sizes("padding", "SAME"),
        dilation=row.sizes("dilation", 1),
        groups=groups,
        activation=row.settings.get("activation"),
        packer_l1_acc=row.flag("packer_l1_acc"),
        input_layout=row.settings.get("layout", "tile"),
        conv_config=Conv2dConfig(
            act_block_h_override=PAGE * row.sizes("act_block", [0])[0],
            enable_act_double_buffer=row.flag("act_double_buffer", False),
            enable_weights_double_buffer=row.flag("weights_double_buffer", False),
        ),
    )
    options = {"config": DRAM_MEMORY_CONFIG} | options
    return row.offloaded(fn, x, weights, *bias, launch=launch, **options)


def convolution(row: Row) -> Launches:
    x = _image(row, row.shape)
    return convolved(row, x, row.number("out_channels"), row["other_dtype"], "conv2d")


def halo(row: Row) -> Launches:
    """It is that of a convolution whose result is as small as it can be."""
    width = row.sizes("logical", row.shape)[-1]
    width = row.shape[-1] if width < _LEAST_CHANNELS else width
    x = _image(row, (row.number("batch"), *row.sizes("input_hw"), width), row.sizes("out_shard"))
    across = ceil_div(width, row.sizes("out_shard", [width])[-1])
    return convolved(row, x, PAGE * across, "bfloat4_b", "halo", data_format="bfloat4_b")


def pool(row: Row) -> Launches:
    sides = row.sizes("padding")
    padding = [sides[:2], sides[2:]] if len(sides) == 4 else [(n, n) for n in sides]
    start, combine = (-np.inf, lax.max) if row.op == "max_pool" else (0.0, lax.add)
    window, stride, dilation = (
        (1, *row.sizes(name), 1) for name in ("kernel", "stride", "dilation")
    )

    def fn(x: jax.Array) -> Any:
        pads = [(0, 0), *padding, (0, 0)]
        return lax.reduce_window(x, start, combine, window, stride, pads, None, dilation)

    return row.offloaded(fn, _image(row, row.shape), launch=row.op, config=DRAM_MEMORY_CONFIG)


def group_norm(row: Row) -> Launches:
    count = row.number("groups")

    def fn(x: jax.Array) -> jax.Array:
        groups = x.reshape(len(x), -1, count, x.shape[-1] // count)
        return jax.nn.standardize(groups, (1, 3)).reshape(x.shape)

    ops = (each._request for each in row.offloaded(fn, row.x) if each._request)
    own = (
        dataclasses.replace(op, keeps_kernel=True) if isinstance(op, GroupNorm) else op
        for op in ops
    )
    return [launch for op in own for launch in priced(op)]


def upsample(row: Row) -> Launches:
    height, width = row.sizes("scale")
    return row.offloaded(lambda x: x.repeat(height, 1).repeat(width, 2), row.x)
