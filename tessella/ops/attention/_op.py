"""Attention as one kernel, which never stores its scores."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Self

import numpy as np

from tessella._integers import ceil_div
from tessella.chips._description import PAGE
from tessella.core._op import Op
from tessella.core._scope import Settings
from tessella.core._stock import Choice, StockOp
from tessella.core._tensor import Tensor
from tessella.core._timing import cycles_of
from tessella.core._ttnn_text import call
from tessella.core.programs import _vertices as vertices
from tessella.core.programs._building import repeat
from tessella.ops.attention import _masks, _tensix
from tessella.ops.elementwise._op import Elementwise
from tessella.sim import _program as ir

CHUNKS = (Choice.Q_CHUNK_SIZE, Choice.K_CHUNK_SIZE)
_BACKWARD_CHUNKS = (Choice.BACKWARD_Q_CHUNK_SIZE, Choice.BACKWARD_K_CHUNK_SIZE)
_ROWS_IN_L1 = 16
"""Assumed: a chunk's page row is in L1 this often, over the kernel's double buffers."""
_OFFLOAD_CHUNK, _TRIED_CHUNKS = 128, (64, 128, 256, 512)
_IPU_KEYS = 128


class Attention(StockOp, kw_only=True):
    """It takes queries [heads, rows, width], keys and values [heads, keys, width], and masks.

    The heads are those of the whole batch. A backward kernel takes the result's cotangent first.
    """

    kind, contracts, has_heads = "attention", True, True
    is_causal: Annotated[bool, "is_causal"] = False
    offset: Annotated[int, "offset"] = 0
    """The position of the first query among the keys."""
    window: Annotated[int | None, "window"] = None
    q_chunk_size: Annotated[int, "q_chunk_size"] = PAGE
    k_chunk_size: Annotated[int, "k_chunk_size"] = PAGE
    exp_approx_mode: Annotated[bool, "exp_approx_mode"] = True
    splits: tuple[bool, ...] = ()
    """Which operands come with a token's heads side by side."""
    joins: bool = False
    """Whether the result is wanted so."""
    sequences: int = 1
    values_in_keys: bool = False
    """Whether the keys start with the values, as in latent attention's cache."""

    @classmethod
    def open(cls, device: Any, **fields: Any) -> Self:
        op = super().open(device, **fields)
        return dataclasses.replace(op, left_open=(*op.left_open, *CHUNKS))

    def in_band(self, band: _masks.Band | None) -> Self:
        """Returns the kernel that skips what lies outside the band."""
        if band is None or band.offset >= self.k.shape[1]:
            return self
        return dataclasses.replace(self, is_causal=True, **band._asdict())

    @property
    def _inputs(self) -> tuple[Tensor, ...]:
        return self.operands[1:] if self.is_backward else self.operands

    @property
    def q(self) -> Tensor:
        return self._inputs[0]

    @property
    def k(self) -> Tensor:
        return self._inputs[1]

    @property
    def v(self) -> Tensor:
        return self._inputs[:3][-1]

    @property
    def mask(self) -> Tensor | None:
        return self._inputs[3] if len(self._inputs) > 3 else None

    @property
    def is_decode(self) -> bool:
        return self.q.shape[1] < min(PAGE, self.k.shape[1])

    @property
    def chunks(self) -> tuple[int, int]:
        """The pages in a chunk of queries, and in one of keys."""
        sizes = (self.q_chunk_size, self.q.shape[1]), (self.k_chunk_size, self.k.shape[1])
        m, n = (ceil_div(min(each), PAGE) for each in sizes)
        return m, n

    @property
    def shape(self) -> tuple[int, ...]:
        """Its heads, queries, keys and width."""
        heads, rows, width = self.q.shape
        return heads, rows, self.k.shape[1], width

    @property
    def extents(self) -> tuple[int, ...]:
        return self.shape

    def defaults(self) -> dict[str, Any]:
        return {"math_fidelity": "HiFi2", "fp32_accumulate": False, "approximate": True}

    def within(self, settings: Settings) -> Self:
        """Wide heads take smaller chunks, so that they fit."""
        widest = max(self.k.page_bytes * self.k.columns, self.q.page_bytes * self.q.columns)
        pages = max(
            min(_OFFLOAD_CHUNK // PAGE, self.device._usable_memory // _ROWS_IN_L1 // widest), 1
        )
        sizes: Any = {name: pages * PAGE for name in self.left_open if name in CHUNKS}
        op = dataclasses.replace(super().within(settings), **sizes)
        plans = sizes and settings.optimize and self.device.family == "tensix" and not op.is_empty
        return min(op._with_even_chunks(), key=_cycles) if plans else op

    def pinned(self) -> Self:
        """The backward kernel's chunks change no bit here, and may have to be smaller."""
        op, pairs = super().pinned(), zip(CHUNKS, _BACKWARD_CHUNKS, strict=True)
        later = (pair[1] for pair in pairs if not set(pair).isdisjoint(self.left_open))
        return dataclasses.replace(op, left_open=(*op.left_open, *later))

    @property
    def is_like_ttsims(self) -> bool:
        is_plain = len(self.operands) == 3 and not (self.window or self.offset or self.is_decode)
        is_whole = not any(size % PAGE for size in self.shape[1:])
        is_usual = self.chunks == (1, 1) and not self.fp32_accumulate
        return self.is_bfloat16 and is_plain and is_whole and is_usual

    def _with_even_chunks(self) -> Iterator[Self]:
        def sizes(name: str, tokens: int, wanted: Sequence[int]) -> set[int]:
            if name not in self.left_open:
                return {getattr(self, name)}
            pages = ceil_div(tokens, PAGE)
            return {ceil_div(pages, ceil_div(tokens, most)) * PAGE for most in wanted}

        yield self
        for q in sorted(sizes("q_chunk_size", self.q.shape[1], _TRIED_CHUNKS)):
            for k in sorted(sizes("k_chunk_size", self.k.shape[1], (*_TRIED_CHUNKS[1:], 1024))):
                yield dataclasses.replace(self, q_chunk_size=q, k_chunk_size=k)

    def backward(self, varied: Sequence[bool]) -> Op | None:
        op = None if self.is_backward else self.differentiated(varied[: len(self.operands)])
        pairs = zip(CHUNKS, _BACKWARD_CHUNKS, strict=True)
        opened = (choice for choice, later in pairs if later in self.left_open)
        return op and dataclasses.replace(op, left_open=(*op.left_open, *opened))

    def expanded(self) -> Sequence[Op]:
        """Masks are added up first."""
        if further := self._inputs[4:]:
            mask = self._inputs[3]
            sums = (
                self.launching(Elementwise, name="add", operands=(mask, each), result=mask)
                for each in further
            )
            return [*sums, *self.relocated(self.operands[: -len(further)], self.results).expanded()]
        return [self]

    def tensix(self) -> list[ir.Program]:
        """Backward, one pass makes the queries' gradient, and one those of the keys and values."""
        return [_tensix.program(self, more) for more in ((1, 2) if self.is_backward else (0,))]

    def ipu_spread(self) -> vertices.SpreadWork:
        """Each tile takes some queries of one head, and is sent the keys and values in panels."""
        (heads, rows, keys, width), dtype, value_width = self.shape, self.q.dtype, self.v.shape[-1]
        own = min(ceil_div(rows, max(self.cores // heads, 1)), _IPU_KEYS // 2)
        panel, blocks = min(keys, _IPU_KEYS), heads * ceil_div(rows, own)
        partials = "float32" if self.fp32_accumulate else dtype
        size = vertices.bytes_of(self.k, panel * (width + value_width))
        softmax = ["row_sum", "scalar", "exp", "row_sum"]
        if self.mask:
            softmax.append("add")
        later_products = 4 if self.is_backward else 1  # the gradients of P, Q, K and V
        step = [
            *vertices.exchange("keys and values", size),
            *vertices.products(dtype, partials, 1, own, width, panel),
            *(ir.Operate(name, own * panel, (dtype,), dtype) for name in softmax),
            *vertices.products(dtype, partials, later_products, own, panel, value_width),
            ir.Operate("scaled_add", own * value_width, (partials,), partials),
        ]
        steps = int(np.ceil(_tensix.steps_of(self, own, panel).mean()))
        block = [
            *vertices.exchange("queries", vertices.bytes_of(self.q, own * width)),
            *repeat("panel", steps, lambda _: step),
            *vertices.exchange("result", vertices.bytes_of(self.q, own * value_width), writes=True),
        ]
        workers = min(blocks, self.cores)
        working = size + vertices.bytes_of(self.q, own * (panel + width + value_width))
        return vertices.SpreadWork(
            workers, working, [ir.Repeat("block", ceil_div(blocks, workers), block)]
        )

    def blocks(self) -> Sequence[str]:
        return [f"{name}={getattr(self, name)}" for name in CHUNKS]

    def config(self) -> dict[str, str]:
        if self.device.family == "ipu":
            return {}
        m, n = self.chunks
        fields = {
            "compute_with_storage_grid_size": self.device.grid,
            "q_chunk_size": m * PAGE,
            "k_chunk_size": n * PAGE,
            "exp_approx_mode": self.exp_approx_mode,
        }
        own = {
            "is_causal": str(self.is_causal and self.offset <= self.k.shape[1] - self.q.shape[1]),
            "program_config": call("SDPAProgramConfig", fields),
        }
        own |= {"sliding_window_size": str(self.window)} if self.window else {}
        return super().config() | own | {"compute_kernel_config": self.compute_config}


def _cycles(op: Attention) -> float:
    """Returns the cycles of the kernel alone."""
    return cycles_of(dataclasses.replace(op, splits=(), joins=False, sequences=1))
