"""ttnn's rotary embeddings. The reader waits for each page of x and of the tables."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Annotated, Literal, Self

from tessella.chips._description import PAGE
from tessella.core._meaning import Meaning
from tessella.core._op import Op
from tessella.core._scope import Settings
from tessella.core._stock import StockOp, one_shard_each
from tessella.core._stored import Array
from tessella.core._tags import MODELLED, TTSIM
from tessella.core._tensor import Tensor, Tiles
from tessella.core._timing import programs_of, timing
from tessella.core.programs import _pieces as pieces
from tessella.core.programs._building import Code
from tessella.core.programs._rings import emptied, filled, ring
from tessella.core.programs._row_passes import filling
from tessella.ops.copy._op import Copy
from tessella.ops.elementwise._op import Elementwise
from tessella.ops.matmul._op import Matmul
from tessella.ops.rope._tables import layout_of, rows_shape
from tessella.sim import _program as ir

_WIDEST_WITH_MATRIX, _WIDEST_WITH_WIDE_SUMS = 256, 128
"""Those of rotary_embedding_llama, which holds a row in Dst."""


class Rope(StockOp, kw_only=True):
    """Its operands are x and the tables. One table may stand for both."""

    kind, keeps_format = "rope", True
    pairs_neighbours: Annotated[bool, "pairs_neighbours"] = True
    """Whether neighbours pair up, which a matmul swaps. If not, the halves are read crosswise."""
    regroups: Annotated[bool, "regroups"] = False
    """Whether x has its pairs in the other way, so that a matmul must first move them."""
    table_rows: int = 0
    """The rows of the cosines and of the sines, if matmuls make those from the tables each time."""
    broadcasts: bool = False
    """Whether tables that are made each time need a broadcast which no kernel for RoPE has."""

    @property
    def is_ttnns(self) -> bool:
        """Whether it is a forward rotation on Tensix that `offload` has found."""
        return self.device.family == "tensix" and self.can_move and not self.is_backward

    @property
    def kernel(self) -> Literal["halves", "matrix", "elementwise"]:
        """Which of ttnn's kernels it takes. What suits neither is a matmul and elementwise ops."""
        width = self.shape[-1]
        if self.broadcasts:
            return "elementwise"
        if not (self.pairs_neighbours or width % (2 * PAGE)):
            return "halves"
        keeps_to_pages = not width % PAGE if self.pairs_neighbours else width == PAGE
        takes_matrix = keeps_to_pages and width <= _WIDEST_WITH_MATRIX and not self._has_float32
        return "matrix" if takes_matrix else "elementwise"

    @property
    def _has_float32(self) -> bool:
        return "float32" in (self.operands[0].dtype, self.result.dtype)

    @property
    def writes_its_operands_format(self) -> bool:
        return self.is_ttnns

    @property
    def working_format(self) -> str | None:
        """Only the kernel for halves takes block floats."""
        name = super().working_format
        takes_any = self.kernel == "halves" and not self.regroups
        return name if takes_any or name in (None, "float32") else "bfloat16"

    @property
    def table_format(self) -> str:
        """The format of the cosines and the sines, and so of the products with them."""
        own = self.operands[1].dtype
        keeps_own = self.kernel == "halves" and own in self.device.dtypes and "float" in own
        return own if keeps_own else "float32" if self._has_float32 else "bfloat16"

    def within(self, settings: Settings) -> Self:
        """Only the kernel with a matrix obeys its options. That for halves mostly ignores them."""
        op = super().within(settings)
        if op.is_ttnns and op.kernel != "matrix":
            return dataclasses.replace(op, **op.defaults())
        is_too_wide = op.is_ttnns and op.shape[-1] > _WIDEST_WITH_WIDE_SUMS
        return dataclasses.replace(op, fp32_accumulate=False) if is_too_wide else op

    def for_launch(self, meaning: Meaning, inputs: Sequence[Array]) -> Self:
        if not self.is_ttnns or all(x.is_loaded for x in inputs[1:]):
            return self
        layout = layout_of(meaning, inputs[0].shape, self.shape[-1], self.device)
        op = dataclasses.replace(
            self,
            table_rows=0 if layout.whole_tables else math.prod(layout.varying),
            broadcasts=math.prod(layout.varying) < layout.tokens,
        )
        is_usual = self.is_bfloat16 and (self.phases, self.fp32_accumulate) == (4, False)
        keeps_bits = op.kernel == self.kernel or is_usual
        return op if keeps_bits or self.bits != TTSIM else op.known_as(MODELLED)

    @property
    def is_like_ttsims(self) -> bool:
        if self._has_float32:
            return self.is_ttnns and self.kernel == "halves" and not self.regroups
        return self.is_ttnns and "bfloat4_b" not in (self.dtype, self.result.dtype)

    def config(self) -> dict[str, str]:
        has_options = self.is_ttnns and self.kernel != "elementwise"
        own = {"compute_kernel_config": self.compute_config} if has_options else {}
        return super().config() | own

    @property
    def rounds(self) -> bool:
        return True

    def backward(self, varied: Sequence[bool]) -> Op | None:
        """The opposite rotation."""
        op = None if self.is_backward or any(varied[1:]) else self.differentiated(varied[:1])
        return op and op.relocated(op.operands[:1], op.results)

    def takes_order(self, order: tuple[int, ...], shape: tuple[int, ...]) -> bool:
        """It takes its rows in any order. Pairs that are an axis of their own stay in the row."""
        within_rows = len(shape) - len(rows_shape(shape, self.shape[-1])) + 1
        return self.can_move and order[-within_rows:] == tuple(range(len(order)))[-within_rows:]

    def keeps_to_tiles(self, first_axes: Sequence[int], tiles: Tiles) -> bool:
        return one_shard_each(first_axes, tiles)

    @property
    def operations(self) -> list[str]:
        return ["copy", "mul", "mul", "add"]

    def selecting(
        self, rows: int, columns: int, dtype: str, source: Tensor | None = None
    ) -> Matmul:
        """Returns the matmul that picks a row's elements from so many columns, with signs."""
        width = self.shape[-1]
        a = Tensor((1, rows, columns), dtype, source.home if source and not source.shard else None)
        return Matmul(
            name="matmul",
            operands=(a, Tensor((1, columns, width), "bfloat16")),
            result=Tensor((1, rows, width), dtype),
            device=self.device,
            fp32_accumulate=dtype == "float32",
            packer_l1_acc=False,
            max_cores=self.max_cores,
        )

    def tensix(self) -> list[ir.Program]:
        if not self.is_ttnns:
            return [self._rotation()]
        programs = [p for each in self._others() for p in programs_of(timing(each).op).launches]
        return programs if self.kernel == "elementwise" else [*programs, self._rotation()]

    def _others(self) -> Iterator[Op]:
        """Yields the kernels of one call, but for ttnn's own rotation."""
        x, width = self.operands[0], self.shape[-1]
        if rows := self.table_rows:
            parts = tuple(
                Tensor((rows, max(t.size // rows, 1)), t.dtype) for t in self.operands[1:]
            )
            joined = Tensor((rows, sum(t.shape[-1] for t in parts)), self.table_format)
            if len(parts) > 1:
                yield self.launching(Copy, name="concat", operands=parts, result=joined)
            yield from [self.selecting(rows, joined.shape[-1], joined.dtype)] * 2
        moves = self.regroups + (self.kernel == "elementwise")
        yield from [self.selecting(x.bands * PAGE, width, x.dtype, x)] * moves
        if self.kernel == "elementwise":
            term, own = self.result.at(None), {"approximate": not self._has_float32}
            for source in (x, term):
                yield self.launching(
                    Elementwise, name="mul", operands=(source, term), result=term, **own
                )
            yield self.launching(Elementwise, name="add", operands=(term, term), result=self.result)

    def _buffer_bytes(self) -> int:
        """Returns the size of the kernel's circular buffers, as graph captures show them."""
        x, table, width = self.result.page_bytes, self.operands[-1].page_bytes, self.result.columns
        if self.kernel == "matrix":
            return (12 * width + 1) * x
        scalar = Tensor((), "bfloat16").page_bytes
        return (6 * width + 1) * x + (4 * width + 2) * table + scalar

    def _rotation(self) -> ir.Program:
        x, table, width = self.operands[0], self.operands[-1], self.result.columns
        has_matrix = self.pairs_neighbours or (self.is_ttnns and self.kernel == "matrix")
        swap = ("matmul", 1) if has_matrix else ("mul", 2)
        work = [swap, ("mul", 2), ("mul", 2), ("add", 2)]
        if x.shard and x.home == self.result.home:
            at_once = width if has_matrix else 1
            code: Code = (
                []
                if table.shard
                else [pieces.burst("tables", table, 2 * width, awaited=width), ir.Barrier()]
            )
            code += [
                ir.Repeat(
                    "pages", math.prod(x.shard) // at_once, pieces.passes(self, work, at_once)
                )
            ]
            cohort = pieces.cohort(self, list(x.shards), [], pieces.threads([], code, []))
            return pieces.program(self, [cohort])
        pipe, out = ring("in", x.dtype, 2), ring("out", self.result.dtype, 2)
        read = [x, table, table] if has_matrix else [x, table, table, x]
        reads: Code = [s for each in read for s in (pieces.burst("x", each, 1), ir.Barrier())]
        compute = emptied([pipe], 1, filled([out], 1, pieces.passes(self, work, 1)))
        page = pieces.threads(
            filled([pipe], 1, reads), compute, pieces.written(out, self.result, 1)
        )
        buffers = filling([pipe, out], self._buffer_bytes())
        return pieces.dealt(self, x.bands, buffers, pieces.looped(width, page))
