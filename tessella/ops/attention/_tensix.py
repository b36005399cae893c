"""ttnn's flash attention: keys pass a chunk of queries in chunks, and the softmax is kept running.

In prefill each core takes the next few chunks of queries. Causal ones are in zigzag order, an early
one and then a late one, and go in pairs if a head has an even number of them. Without a causal
mask, the first core of each head reads the keys, and each passes them on to the next. With one,
every core reads its own, so where DRAM is the limit the mask can cost more than it saves. All that
is as in tt-metal's sdpa_program_factory.cpp, but chunks that each have a core are not paired here.

In decode, the heads that share keys are the rows of one chunk. If there are more cores than chunks,
a team shares one chunk's keys, and each of its cores is priced as the one that merges the results.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tessella._integers import ceil_div
from tessella.chips._description import PAGE
from tessella.core._tensor import Tensor
from tessella.core.programs import _pieces as pieces
from tessella.core.programs._building import Code, repeat
from tessella.core.programs._products import products
from tessella.core.programs._rings import emptied, filled, ring
from tessella.ops.attention import _rules
from tessella.sim import _program as ir

if TYPE_CHECKING:
    from tessella.ops.attention._op import Attention

_BYTES_IN_FLIGHT = 512 * 1152
"""All readers together wait after so many (tt-metal's get_barrier_read_threshold)."""


def steps_of(op: Attention, queries: int, keys: int) -> np.ndarray:
    """How many chunks of so many keys each chunk of so many queries meets."""
    (_, rows, _), length = op.q.shape, op.k.shape[1]
    first = np.arange(0, rows, queries) + op.offset
    end = np.clip(first + queries, 1, length) if op.is_causal else np.full_like(first, length)
    start = np.clip(first - op.window + 1, 0, end - 1) if op.window else 0 * first
    steps: np.ndarray = -(-end // keys) - start // keys
    return steps


class _Load(NamedTuple):
    """The work of each of some cores."""

    chunks: int
    steps: int
    """Those of all its chunks of queries together."""
    cores: list[int]

    def runs(self) -> list[tuple[int, int]]:
        """Returns numbers of chunks with the steps of each, as even as their total allows."""
        each, longer = divmod(self.steps, self.chunks)
        return [run for run in ((self.chunks - longer, each), (longer, each + 1)) if run[0]]


def _loads(op: Attention, steps: np.ndarray, heads: int) -> list[_Load]:
    chunks, mean, most = heads * len(steps), int(np.ceil(steps.mean())), int(steps.max())
    if chunks <= op.cores:
        busiest = chunks if mean == most else ceil_div(chunks, 2)
        groups = [(most, range(busiest)), (max(2 * mean - most, 1), range(busiest, chunks))]
        return [_Load(1, count, list(cores)) for count, cores in groups if cores]
    together = 2 if op.is_causal and len(steps) % 2 == 0 else 1
    zigzag = np.stack([steps, steps[::-1]], 1).ravel()[: len(steps)]
    before = np.cumsum([0, *zigzag])
    loads, dealt = [], 0
    for share, cores in pieces.by_share(chunks // together, range(op.cores)).items():
        own = share * together
        whole_heads, rest = np.divmod(dealt + own * np.arange(len(cores) + 1), len(steps))
        totals = np.sort(np.diff(whole_heads * before[-1] + before[rest]))
        dealt += own * len(cores)
        # The busiest decide when it ends. The others only load DRAM, so they take their mean.
        others = int(np.argmax(totals))
        loads.append(_Load(own, int(totals[-1]), cores[others:]))
        if others:
            loads.append(_Load(own, round(totals[:others].mean()), cores[:others]))
    return loads


def program(op: Attention, more_products: int = 0) -> ir.Program:
    """A backward pass takes `more_products` in each step."""
    (heads, rows, _), key_heads = op.q.shape, op.k.shape[0]
    width, value_width = op.q.columns, op.v.columns
    m, n = op.chunks
    steps, team = steps_of(op, m * PAGE, n * PAGE), 1
    if op.is_decode:
        heads, steps = key_heads * ceil_div(heads // key_heads * rows, PAGE), steps[-1:]
        team = min(max(op.cores // heads, 1), int(steps[0]), op.team)
        heads, steps = heads * team, -(-steps // team)
    masks = [op.mask] if op.mask else []
    mask_pages = n * (m if op.mask and op.mask.shape[0] >= rows else 1)
    queries, key_ring, value_ring, out, *mask_rings = rings = [
        ring("q", op.q.dtype, 2 * m * width),
        ring("k", op.k.dtype, 2 * n * width),
        ring("v", op.v.dtype, 2 * n * value_width),
        ring("out", op.result.dtype, m * value_width),
        *(ring("mask", each.dtype, 2 * mask_pages) for each in masks),
    ]
    rest = max(_rules.buffer_bytes(op) - pieces.bytes_of(rings), 1)
    scratch = ir.Buffer("scores and sums", "uint8", ceil_div(rest, PAGE * PAGE))
    passes = functools.partial(pieces.passes, op)
    exp = [("column_exp", 1)] * (1 if op.exp_approx_mode else 2)  # the exact one is refined once
    rescale = passes([("maximum", 1), *exp, ("mul", 2)], m) + passes([("mul", 2)], m * value_width)
    scores: Code = [ir.Configure(), products(op, (op.q.dtype, op.k.dtype), m, width, n)]
    weighted: Code = [
        ir.Configure(),
        products(op, (op.intermediate, op.v.dtype), m, n, value_width),
    ]
    # A maximum takes no phases. With 16-bit sums, the scores stay in the registers for the rest.
    softmax = passes([("copy", 1), *[("add", 1)] * op.fp32_accumulate], m * n)
    first, *others = ("binary", "float32_exp") if op.has_accurate_scores else ("flash_exp",)
    softmax += [ir.Operate(first, m * n, (op.intermediate,) * op.fp32_accumulate, None)]
    softmax += [ir.Operate(name, m * n, (), None) for name in others]
    step = [
        *emptied([key_ring], n * width, scores),
        *emptied(mask_rings, mask_pages, passes([("add", 2)] * len(masks), m * n)),
        *softmax,
        *passes([("add", 1), ("mul", 2)] * bool(more_products), m * n),
        *emptied([value_ring], n * value_width, weighted * (1 + more_products)),
        *rescale,
    ]
    if not op.fp32_accumulate:  # that kernel streams, and sets a step up once
        step = [ir.Configure(), *(each for each in step if not isinstance(each, ir.Configure))]
    divide = passes([("reduce", 1), ("reciprocal", 1)], m) + passes([("mul", 2)], m * value_width)
    loads = _loads(op, steps, heads)
    working = sum(len(load.cores) for load in loads)

    def read(buffer: ir.Buffer, array: Tensor, pages: int) -> Code:
        at_once = max(_BYTES_IN_FLIGHT // working // array.page_bytes, 1)
        return pieces.read(buffer, array, pages, buffer.name, at_once)

    def threads(count: int, is_sent: bool, sends: bool) -> dict[str, Code]:
        """Returns the code for one chunk of queries that takes so many steps."""

        def fetch(buffer: ir.Buffer, array: Tensor, pages: int) -> Code:
            if buffer is value_ring and op.values_in_keys:
                return filled([buffer], pages, [])
            passed: Code = [
                ir.Burst(buffer.name, pages, array.page_bytes, "neighbour"),
                ir.Barrier(),
            ]
            if is_sent:
                return filled([buffer], pages, passed)
            return read(buffer, array, pages) + passed * sends

        each = fetch(key_ring, op.k, n * width)
        each += [
            code for pair in zip(mask_rings, masks, strict=True) for code in read(*pair, mask_pages)
        ]
        each += fetch(value_ring, op.v, n * value_width)
        compute = [
            *emptied([queries], m * width, repeat("step", count, lambda _: step)),
            *repeat("member", (team - 1).bit_length(), lambda _: rescale),
            *filled([out], m * value_width, divide),
        ]
        reader = read(queries, op.q, m * width) + repeat("step", count, lambda _: each)
        return pieces.threads(reader, compute, pieces.written(out, op.result, m * value_width))

    def cohort(load: _Load, cores: list[int], is_sent: bool, sends: bool) -> ir.Cohort:
        runs = [pieces.looped(n, threads(count, is_sent, sends)) for n, count in load.runs()]
        code = {name: [each for run in runs for each in run[name]] for name in runs[0]}
        return pieces.cohort(op, cores, [*rings, scratch], code)

    cohorts = []
    for load in loads:
        cores, passes_on = load.cores, not (op.is_causal or op.is_decode)
        reading = ceil_div(len(cores), max(len(steps) // load.chunks, 1) if passes_on else 1)
        groups = ((cores[:reading], False), (cores[reading:], True))
        cohorts += [cohort(load, *each, reading < len(cores)) for each in groups if each[0]]
    return pieces.program(op, cohorts)
