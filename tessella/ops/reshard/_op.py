"""An array on a Tensix chip goes from one home to another. Its values stay as they are."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated, Any, Self

import jax

from tessella.chips._description import PAGE, Device
from tessella.core import _meshes
from tessella.core._op import Op, PrimitiveOp
from tessella.core._primitive import Linear
from tessella.core._tensor import Home, Tensor
from tessella.core.programs import _building, _layout, _work
from tessella.core.programs._building import FIRST_BAND, FIRST_COLUMN, Code, Share
from tessella.core.programs._layout import SOURCE, TARGET, Layout
from tessella.core.programs._rings import BLOCK, drain, fetch, ring
from tessella.ops.elementwise._op import Elementwise
from tessella.sim import _program as ir
from tessella.sim._index import Index


class Reshard(PrimitiveOp, Linear):
    kind = name = "reshard"
    strategy, primitive_name, only_moves = "copy", "grid_reshard", True
    source: Annotated[Home | None, "source"]
    target: Annotated[Home | None, "target"]
    device: Annotated[Device, "device"]
    dtype: Annotated[str, "dtype"]
    becomes: str | None = None
    """Another format, for which a cast is launched in its place."""
    shape: Annotated[tuple[int, ...], "shape"] = ()
    matrix_rows: int = 0
    """As for a `Tensor`."""

    @property
    def operands(self) -> tuple[Tensor, ...]:
        return (Tensor(self.shape, self.dtype, self.source, matrix_rows=self.matrix_rows),)

    @property
    def results(self) -> tuple[Tensor, ...]:
        dtype = self.becomes or self.dtype
        return (Tensor(self.shape, dtype, self.target, matrix_rows=self.matrix_rows),)

    @property
    def published_kind(self) -> str:
        return self.kind

    def programs(self) -> list[ir.Program]:
        return [_program(self)]

    def is_idle(self, x: Any) -> bool:
        return self.source == self.target and not self.becomes

    def in_float32(self, *operands: jax.Array) -> Sequence[jax.Array]:
        return operands

    def sized(self, *avals: Any) -> Op:
        op = dataclasses.replace(self, shape=_meshes.shape_on_chip(avals[0]))
        if not op.becomes:
            return op
        return Elementwise(
            name="cast", operands=op.operands, result=op.results[0], device=op.device
        )

    def for_batch(self, x: Any) -> Self:
        size = _meshes.shape_on_chip(jax.typeof(x))[0]
        source, target = (each and each.batched(size) for each in (self.source, self.target))
        return dataclasses.replace(self, source=source, target=target)

    def reverse(self, aval: Any) -> "Reshard":
        formats = self.becomes or self.dtype, self.becomes and self.dtype
        return Reshard(self.target, self.source, self.device, *formats)


def _program(op: Reshard) -> ir.Program:
    """The cores with the new shards read them. Failing that, those with the old ones write."""
    device = op.device
    shape = (op.operands[0].bands * PAGE, op.shape[-1]) if op.matrix_rows else op.shape
    source = _layout.matrix(SOURCE, shape, op.dtype, op.source)
    target = _layout.matrix(TARGET, shape, op.dtype, op.target)
    homes = {source: op.source, target: op.target}
    in_l1 = {tensor: home for tensor, home in homes.items() if home}
    local = next((end for end in (target, source) if end in in_l1 and in_l1[end].shard), None)

    def cohort(share: Share, arguments: dict[int, dict[str, int]]) -> ir.Cohort:
        if local is None:
            pipe = ring("pipe", op.dtype, 2 * BLOCK)
            buffers = [pipe, *_layout.l1_set_aside(in_l1.items())]
            return ir.Cohort(arguments, buffers, _relay(share, source, pipe, target))
        shard = ir.Buffer(f"shard of {local.name}", op.dtype, share.bands * share.columns)
        span = ir.Span(shard, 0, shard.pages)
        buffers = [shard, *_layout.l1_set_aside(in_l1.items(), [shard])]
        block = FIRST_BAND, FIRST_COLUMN, share.bands, share.columns
        read = ir.Transfer(ir.Window(source, *block), span)
        write = ir.Transfer(span, ir.Window(target, *block))
        if local is target:
            return ir.Cohort(arguments, buffers, {"reader": [read, ir.Barrier()]}, [], [write])
        return ir.Cohort(arguments, buffers, {"writer": [write, ir.Barrier()]}, [read])

    layout = Layout(
        (source.rows, source.width), device, 0, homes={"x": in_l1[local]} if local else {}
    )
    shares = _building.group_by_share(_work.any_pages(layout).blocks, {}, source.width, PAGE)
    cohorts = [cohort(share, arguments) for share, arguments in shares.items()]
    dram_bytes = sum(_layout.tensor_bytes(end, (PAGE, PAGE)) for end in homes if end not in in_l1)
    interleaves = not all(home and home.shard for home in homes.values())
    return ir.Program((PAGE, PAGE), cohorts, synchronises_chip=interleaves, dram_bytes=dram_bytes)


def _relay(
    share: Share, source: ir.PagedArray, pipe: ir.Buffer, target: ir.PagedArray
) -> dict[str, Code]:
    def each_block(tensor: ir.PagedArray) -> Code:
        def copy(band: Index, block: Index, pages: int) -> Code:
            window = ir.Window(tensor, FIRST_BAND + band, FIRST_COLUMN + block * BLOCK, 1, pages)
            return fetch([(window, pipe)]) if tensor is source else drain([(pipe, window)])

        def copy_band(band: Index) -> Code:
            return _building.in_chunks("block", share.columns, BLOCK, lambda i, n: copy(band, i, n))

        return _building.repeat("band", share.bands, copy_band)

    return {"reader": each_block(source), "writer": each_block(target)}
