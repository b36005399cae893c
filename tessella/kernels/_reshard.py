"""Copying an array on a Tensix chip from one home to another."""

import math

from tessella.chips._description import PAGE
from tessella.kernels import _work
from tessella.kernels._building import (
    FIRST_BAND,
    FIRST_COLUMN,
    Code,
    Share,
    group_by_share,
    in_chunks,
    repeat,
)
from tessella.kernels._homes import Home
from tessella.kernels._layout import Layout, at_home
from tessella.kernels._move import SOURCE, TARGET
from tessella.kernels._request import ReshardRequest
from tessella.kernels._shards import l1_set_aside, tensor_bytes
from tessella.kernels._tensix_rings import BLOCK, drain, fetch, ring
from tessella.sim import _program as ir
from tessella.sim._index import Index


def matrix(name: str, shape: tuple[int, ...], dtype: str, home: Home | None = None) -> ir.Tensor:
    tensor = ir.Tensor(name, dtype, 1, math.prod(shape[:-1]), math.prod(shape[-1:]))
    return at_home(tensor, home)


def reshard_program(request: ReshardRequest) -> ir.Program:
    """The cores with the new shards read them. Failing that, those with the old ones write."""
    device = request.device
    source = matrix(SOURCE, request.shape, request.dtype, request.source)
    target = matrix(TARGET, request.shape, request.dtype, request.target)
    homes = {source: request.source, target: request.target}
    in_l1 = {tensor: home for tensor, home in homes.items() if home}
    local = next((end for end in (target, source) if end in in_l1 and in_l1[end].shard), None)

    def cohort(share: Share, arguments: dict[int, dict[str, int]]) -> ir.Cohort:
        if local is None:
            pipe = ring("pipe", request.dtype, 2 * BLOCK)
            buffers = [pipe, *l1_set_aside(in_l1.items())]
            return ir.Cohort(arguments, buffers, _relay(share, source, pipe, target))
        shard = ir.Buffer(f"shard of {local.name}", request.dtype, share.bands * share.columns)
        span, buffers = (
            ir.Span(shard, 0, shard.pages),
            [shard, *l1_set_aside(in_l1.items(), [shard])],
        )
        block = FIRST_BAND, FIRST_COLUMN, share.bands, share.columns
        read = ir.Transfer(ir.Window(source, *block), span)
        write = ir.Transfer(span, ir.Window(target, *block))
        if local is target:
            return ir.Cohort(arguments, buffers, {"reader": [read, ir.Barrier()]}, [], [write])
        return ir.Cohort(arguments, buffers, {"writer": [write, ir.Barrier()]}, [read])

    layout = Layout(
        (source.rows, source.width), device, 0, homes={"x": in_l1[local]} if local else {}
    )
    shares = group_by_share(_work.any_pages(layout).blocks, {}, source.width, PAGE)
    cohorts = [cohort(share, arguments) for share, arguments in shares.items()]
    dram_bytes = sum(tensor_bytes(end, (PAGE, PAGE)) for end in homes if end not in in_l1)
    interleaves = not all(home and home.shard for home in homes.values())
    return ir.Program((PAGE, PAGE), cohorts, synchronises_chip=interleaves, dram_bytes=dram_bytes)


def _relay(share: Share, source: ir.Tensor, pipe: ir.Buffer, target: ir.Tensor) -> dict[str, Code]:
    def each_block(tensor: ir.Tensor) -> Code:
        def copy(band: Index, block: Index, pages: int) -> Code:
            window = ir.Window(tensor, FIRST_BAND + band, FIRST_COLUMN + block * BLOCK, 1, pages)
            return fetch([(window, pipe)]) if tensor is source else drain([(pipe, window)])

        def copy_band(band: Index) -> Code:
            return in_chunks("block", share.columns, BLOCK, lambda i, n: copy(band, i, n))

        return repeat("band", share.bands, copy_band)

    return {"reader": each_block(source), "writer": each_block(target)}
