"""What a Tensix core does for a block of a matmul or of a convolution."""

import functools

from tessella.core._stock import StockOp
from tessella.core.programs._building import Code
from tessella.sim import _program as ir


def subblock(op: StockOp, m: int, n: int) -> tuple[int, int]:
    """The largest that divides a block of the result, and fits half of the registers."""
    return subblock_in(4 if op.fp32_accumulate else 8, m, n)


@functools.lru_cache(maxsize=4096)
def subblock_in(room: int, m: int, n: int) -> tuple[int, int]:
    fitting = ((h, w) for w in range(1, room + 1) for h in range(1, room // w + 1))
    dividing = (each for each in fitting if not m % each[0] and not n % each[1])
    return max(dividing, key=lambda each: (each[0] * each[1], each[1]))


def products(
    op: StockOp, dtypes: tuple[str, str], m: int, k: int, n: int, sub: tuple[int, int] | None = None
) -> ir.Operate:
    return product_of(dtypes, op.intermediate, op.phases, m, k, n, sub or subblock(op, m, n))


def product_of(
    dtypes: tuple[str, str], sums: str, phases: int, m: int, k: int, n: int, sub: tuple[int, int]
) -> ir.Operate:
    """A page of one operand is kept while a subblock's side of the other's passes."""
    inputs = dtypes[::-1] if sub[1] >= sub[0] else dtypes
    return ir.Operate("matmul", m * k * n, inputs, sums, phases, k, reuse=max(sub))


def reloaded(op: StockOp, pages: int) -> Code:
    """Unless the packer adds them up in L1, the sums so far are read back for each block of K."""
    return [] if op.packer_l1_acc else [ir.Operate("copy", pages, (op.intermediate,), None)]


def activation_of(op: StockOp, name: str) -> str:
    return "gelu_approx" if op.approximate and name.startswith("gelu") else name


def epilogue(op: StockOp, pages: int, has_bias: bool) -> Code:
    """The sums come back from L1 for the bias. The activation works on them in the registers."""
    bias = ir.Operate("add", pages, (op.intermediate, "bfloat16"), op.result.dtype)
    names = [activation_of(op, op.activation)] if op.activation not in (None, "relu") else []
    return [*[bias] * has_bias, *(ir.Operate(name, pages, (), None) for name in names)]


def shared(
    name: str,
    pages: int,
    size: int,
    *,
    sends: bool,
    senders: int,
    receivers: int,
    ends: tuple[ir.Span, ir.Cores] | None = None,
) -> Code:
    """One core of each of `senders` groups multicasts pages to the others.

    `ends` is where the pages are on each core, and a sender's receivers. The multicast's own cost
    includes waiting for their room.
    """
    if not sends:
        taken = [ir.Receive(name, ends[0], is_announced=True)] if ends else []
        return [ir.Await(name, senders, "team"), *taken]
    multicast = ir.Burst(name, pages, size, "multicast", readers=receivers)
    if ends:
        multicast = multicast.between(ends[0], ir.Channel(name, ends[1], is_announced=True))
    return [multicast, ir.Barrier(), ir.Signal(name), ir.Await(name, senders, "self")]
