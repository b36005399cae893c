"""Attention as one kernel, which never stores its scores."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Self

import numpy as np

from tessella._integers import ceil_div
from tessella.chips._description import PAGE
from tessella.chips._formats import BLOCK_FLOATS
from tessella.core._op import Op
from tessella.core._scope import Settings
from tessella.core._stock import Choice, StockOp
from tessella.core._tensor import Home, Tensor
from tessella.core._timing import cycles_of
from tessella.core._ttnn_text import call
from tessella.core.programs import _vertices as vertices
from tessella.core.programs._building import repeat
from tessella.ops.attention import _masks, _rules, _tensix
from tessella.ops.copy._op import Copy
from tessella.ops.elementwise._op import Elementwise
from tessella.ops.mask._hidden_rows import clearing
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
    shares_keys: Annotated[bool, "shares_keys"] = True
    """Whether in decode several cores may share the keys of one head, which affects the bits."""
    scales_mask: bool = True
    """Whether the mask is first divided by the scale, as it is unless that is 1."""
    clears_rows: bool = False
    """Whether its mask may hide a whole row, which a port then makes zeros."""
    users: int = 0
    """The batch that its heads are cut into, if its mask decides that."""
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
        return self.q.shape[1] == 1 < self.k.shape[1]

    @property
    def team(self) -> int:
        """The cores that share the keys of one head in decode.

        Merging takes five pages of Dst, which has only four of float32. ttnn then gives nonsense.
        """
        if self.fp32_accumulate and self.can_move:
            return 1
        most = _rules.LARGEST_TEAM if self.shares_keys or self.max_cores else 1
        return min(max(self.cores // max(self.k.shape[0], 1), 1), most)

    @property
    def band(self) -> _masks.Band | None:
        return _masks.Band(self.offset, self.window) if self.is_causal else None

    @property
    def needs_mask(self) -> bool:
        """Whether it has masks, or a band that ttnn cannot make by itself.

        On ttsim, ttnn's own windows let wrong keys through if they look ahead, and with a 32-bit
        Dst unless they are whole pages.
        """
        is_square = self.q.shape[1] == self.k.shape[1] and not self.offset
        has_edge_in_a_page = self.fp32_accumulate and self.window and self.window % PAGE
        is_usual = self.is_decode or (is_square and not has_edge_in_a_page)
        return bool(self.mask) or (self.is_causal and not is_usual and self.can_move)

    @property
    def chunks(self) -> tuple[int, int]:
        """The pages that it works on in a chunk of queries, and in one of keys."""
        rows, keys = ceil_div(self.q.shape[1], PAGE), ceil_div(self.k.shape[1], PAGE)
        whole_rows = 1 << (rows - 1).bit_length() if self.device.family == "tensix" else rows
        return min(self.q_chunk_size // PAGE, whole_rows), min(self.k_chunk_size // PAGE, keys)

    @property
    def is_padded(self) -> bool:
        """Whether its heads are first padded, since ttnn takes one width of whole pages."""
        width, value_width = self.q.shape[2], self.v.shape[2]
        return self.can_move and bool(width % PAGE or width != value_width)

    def taken(self) -> list[Tensor]:
        """Returns q, k and v as ttnn's kernel takes them.

        That refuses float32, and in decode a block float of queries. It writes the format of q.
        Padding refuses block floats.
        """
        given = [self.q, self.k, self.v]
        if self.device.family == "ipu" or self.is_backward:
            return given
        width = max(self.q.columns, self.v.columns) * PAGE
        for place, x in enumerate(given):
            shape = (*x.shape[:2], width) if self.is_padded else x.shape
            is_narrow = (self.is_decode and self.can_move) or x.dtype != self.result.dtype
            needs_bfloat16 = shape != x.shape or (is_narrow and not place)
            if x.dtype != "bfloat16" and (needs_bfloat16 or x.dtype not in BLOCK_FLOATS):
                given[place] = dataclasses.replace(x, dtype="bfloat16", home=None)
            given[place] = dataclasses.replace(given[place], shape=shape)
            if x.columns != given[place].columns:
                given[place] = given[place].at(None)
        return given

    def written(self) -> Tensor:
        """Returns the result of ttnn's kernel. If more kernels follow, it is in DRAM."""
        q, _, v = self.taken()
        own = dataclasses.replace(self.result, shape=(*q.shape[:2], v.shape[2]), dtype=q.dtype)
        return own if own == self.result else own.at(None)

    def with_mask(self, matrices: int = 1) -> Self:
        """Returns the kernel that has one whole mask, in place of its masks and its band."""
        rows, keys = (ceil_div(size, PAGE) * PAGE for size in self.shape[1:3])
        mask = Tensor((matrices * rows, keys), "bfloat16")
        unbanded: Any = {"is_causal": False, "offset": 0, "window": None}
        return dataclasses.replace(self, operands=(*self.operands[:3], mask), **unbanded)

    @property
    def shape(self) -> tuple[int, ...]:
        """Its heads, queries, keys and width."""
        heads, rows, width = self.q.shape
        return heads, rows, self.k.shape[1], width

    @property
    def extents(self) -> tuple[int, ...]:
        return self.shape

    @property
    def has_accurate_scores(self) -> bool:
        """Whether it is priced with the accurate exponential of every score, as in ttnn 0.81.

        The published timings show that only where there is a mask. Those without one are older.
        """
        is_exact = self.fp32_accumulate and not self.exp_approx_mode
        return is_exact and bool(self.mask) and not self.is_decode

    @property
    def published_options(self) -> tuple[str, ...]:
        options = {
            "decode": self.is_decode,
            "causal": self.is_causal and not self.is_decode,
            "mask": self.mask,
            "float32 sums": self.fp32_accumulate,
            "accurate scores": self.has_accurate_scores,
        }
        return tuple(name for name, is_set in options.items() if is_set)

    def defaults(self) -> dict[str, Any]:
        return {"math_fidelity": "HiFi2", "fp32_accumulate": False, "approximate": True}

    def within(self, settings: Settings) -> Self:
        """Wide heads take smaller chunks, so that they fit."""
        widest = max(self.k.page_bytes * self.k.columns, self.q.page_bytes * self.q.columns)
        pages = max(
            min(_OFFLOAD_CHUNK // PAGE, self.device._usable_memory // _ROWS_IN_L1 // widest), 1
        )
        op, most = super().within(settings), pages * PAGE
        is_paged = not (self.can_move or settings.optimize)  # its chunks serve every context
        if self.device.family == "ipu" or op.is_empty or is_paged:
            sizes: Any = {name: most for name in self.left_open if name in CHUNKS}
            return dataclasses.replace(op, **sizes)
        usual = next(op._with_chunks([most], [most]))
        if not settings.optimize or set(CHUNKS).isdisjoint(self.left_open):
            return usual
        others = op._with_chunks(_TRIED_CHUNKS, (*_TRIED_CHUNKS[1:], 1024))
        return min([usual, *others], key=_cycles)

    def pinned(self) -> Self:
        """The backward kernel's chunks change no bit here, and may have to be smaller."""
        op, pairs = super().pinned(), zip(CHUNKS, _BACKWARD_CHUNKS, strict=True)
        later = (pair[1] for pair in pairs if not set(pair).isdisjoint(self.left_open))
        return dataclasses.replace(op, left_open=(*op.left_open, *later))

    @property
    def is_like_ttsims(self) -> bool:
        """A language model's paged cache is modelled after the plain kernels."""
        is_paged = self.is_causal and self.q.shape[1] != self.k.shape[1] and not self.can_move
        return self.device.family == "tensix" and not (self.is_backward or is_paged)

    def _with_chunks(self, queries: Sequence[int], keys: Sequence[int]) -> Iterator[Self]:
        """Yields it with open chunks of at most those sizes, as ttnn takes them."""

        def sizes(name: str, tokens: int, wanted: Sequence[int]) -> list[int]:
            if name not in self.left_open:
                return [getattr(self, name)]
            return sorted({_rules.chunk_for(self, most, tokens) for most in wanted})

        for q in sizes("q_chunk_size", self.q.shape[1], queries):
            for k in sizes("k_chunk_size", self.k.shape[1], keys):
                op = dataclasses.replace(self, q_chunk_size=q, k_chunk_size=k)
                while Choice.Q_CHUNK_SIZE in self.left_open and _rules.hangs(op):
                    size = _rules.chunk_for(self, op.q_chunk_size - PAGE, self.q.shape[1])
                    op = dataclasses.replace(op, q_chunk_size=size)
                yield op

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
        return self._in_ttnn()

    def guards(self) -> Sequence[Op]:
        return clearing(self, self.mask) if self.clears_rows and self.mask else ()

    def _in_ttnn(self) -> list[Op]:
        """Returns the kernel, with those that bring its arrays to what it takes, and back."""
        if self.device.family == "ipu" or self.is_backward or self.is_empty:
            return [self]
        taken, written, kernels = self.taken(), self.written(), list[Op]()

        def add(cls: type[StockOp], name: str, x: Tensor, y: Tensor) -> Tensor:
            kernels.append(self.launching(cls, name=name, operands=(x,), result=y))
            return y

        for x, wanted in zip(self.operands, taken, strict=False):
            own = x
            if x.dtype != wanted.dtype:
                own = add(Elementwise, "cast", x, dataclasses.replace(x.at(None), dtype="bfloat16"))
            if x.shape != wanted.shape and x.shape[2] % PAGE:  # in place, in each row's last page
                edge = dataclasses.replace(own, shape=(*x.shape[:2], PAGE), home=None)
                add(Copy, "fill_pad", edge, edge)
            if x.columns != wanted.columns:
                add(Copy, "pad", own, wanted)
        if self.mask and self.scales_mask:
            add(Elementwise, "mul", self.mask, self.mask.at(None))
        kernel = self.relocated([*taken, *self.operands[3:]], [written])
        kernels.append(dataclasses.replace(kernel, scales_mask=False) if self.mask else kernel)
        if written.shape != self.result.shape:
            is_last = written.dtype == self.result.dtype
            sliced = dataclasses.replace(written, shape=self.result.shape)
            written = add(Copy, "slice", written, self.result if is_last else sliced)
        if written != self.result:
            add(Elementwise, "cast", written, self.result)
        return kernels

    @property
    def takes_interleaved(self) -> bool:
        """Decode reads nothing that is interleaved in L1."""
        return not self.is_decode or self.is_backward

    def sharded(self, homes: Sequence[Home]) -> Iterator[Self]:
        """It takes no shards. For decode, this brings all its arrays to DRAM."""
        if not self.takes_interleaved:
            yield self.relocated([x.at(None) for x in self.operands], [self.result.at(None)])

    def temporaries(self) -> Sequence[int]:
        """All that its call makes on the way is in DRAM."""
        return ()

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
        fields = {
            "compute_with_storage_grid_size": _rules.grid(self) or self.device.grid,
            "q_chunk_size": self.q_chunk_size,
            "k_chunk_size": self.k_chunk_size,
            "exp_approx_mode": self.exp_approx_mode,
        }
        own = {"is_causal": str((self.is_causal or self.is_decode) and not self.needs_mask)}
        if self.window and not self.needs_mask:
            own["sliding_window_size"] = str(self.window)
        own["program_config"] = call("SDPAProgramConfig", fields)
        return super().config() | own | {"compute_kernel_config": self.compute_config}


def _cycles(op: Attention) -> float:
    """Returns the cycles of the kernel alone."""
    op = op.with_mask() if op.needs_mask and not op.is_backward else op
    return cycles_of(dataclasses.replace(op, splits=(), joins=False, sequences=1))
