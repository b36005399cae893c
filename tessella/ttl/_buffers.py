"""Dataflow buffers, and the rules for the blocks that a thread takes from them."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, Self

from tessella._integers import checked_integer
from tessella.chips._description import PAGE
from tessella.chips._formats import size_in_bytes
from tessella.errors import TileMemoryError, _ArgumentError
from tessella.sim import _program as ir
from tessella.ttl import _arithmetic as arithmetic
from tessella.ttl._blocks import Block, compute_thread, evaluated, pack
from tessella.ttl._tensors import Slice, Tensor
from tessella.ttl._threads import Thread, current_node, current_thread, users_line

if TYPE_CHECKING:
    from tessella.ttl._copies import CopyTransaction


def make_dataflow_buffer_like(
    likeness_tensor: Any, shape: tuple[int, ...], block_count: int = 2
) -> DataflowBuffer:
    """Returns a queue of blocks in each node's L1, in the tensor's format.

    Args:
        shape: of a block. Its last two axes count in tiles of 32x32.
        block_count: how many blocks it holds. With two, one is filled while the other is used.
    """
    node, line = current_node("make_dataflow_buffer_like"), users_line()
    if node.thread:
        raise _ArgumentError(f"{line}: make buffers in the operation's body, not in a thread")
    if isinstance(likeness_tensor, Slice):
        likeness_tensor = likeness_tensor.tensor
    if not isinstance(likeness_tensor, Tensor):
        raise _ArgumentError(f"{line}: {likeness_tensor!r} is none of the operation's tensors")
    if not isinstance(shape, tuple | list) or len(shape) != len(likeness_tensor.shape):
        raise _ArgumentError(
            f"{line}: shape={shape!r} needs a size for each axis of {likeness_tensor!r}"
        )
    sizes = tuple(checked_integer(f"{line}: each size of shape", each, 1) for each in shape)
    count = checked_integer(f"{line}: block_count", block_count, 1)
    node.buffers.append(DataflowBuffer(likeness_tensor.stored.dtype, sizes, count, line))
    return node.buffers[-1]


class DataflowBuffer:
    def __init__(self, dtype: str, shape: tuple[int, ...], block_count: int, line: str) -> None:
        self.shape, self.block_count, self.line = shape, block_count, line
        self.ring = ir.Buffer("", dtype, math.prod(shape) * block_count, circular=True)
        """It gets its name once the operation's body has run."""
        self.page_bytes = size_in_bytes(PAGE * PAGE, dtype)
        self._taken: dict[bool, HeldBlock] = {}

    def reserve(self, name: str | None = None) -> HeldBlock:
        """Waits for a free block, which must be written and then pushed."""
        return self._take(is_reserved=True)

    def wait(self, name: str | None = None) -> HeldBlock:
        """Waits for a block that has been pushed, which must be read and then popped."""
        return self._take(is_reserved=False)

    def release(self, thread: Thread) -> None:
        """Pushes and pops the blocks that a thread still has when it ends."""
        for block in list(self._taken.values()):
            block._release(thread, block._line)

    def _take(self, *, is_reserved: bool) -> HeldBlock:
        thread = current_thread("a buffer's reserve() or wait()")
        if earlier := self._taken.get(is_reserved):
            earlier._release(thread, users_line())
        block = self._taken[is_reserved] = HeldBlock(thread, self, is_reserved)
        thread.emit(
            (ir.Reserve if is_reserved else ir.Wait)(self.ring, len(block)), line=block._line
        )
        return block


class HeldBlock(Block):
    """A block of a buffer, from when it is reserved or waited for until it is pushed or popped."""

    def __init__(self, thread: Thread, buffer: DataflowBuffer, is_reserved: bool) -> None:
        span = ir.Span(buffer.ring, 0, math.prod(buffer.shape), is_at_back=is_reserved)
        super().__init__(thread, buffer.shape, span)
        self._buffer, self._is_reserved, self._line = buffer, is_reserved, users_line()
        self._is_written, self._is_read, self._released_at = not is_reserved, False, ""
        self._copies: dict[int, CopyTransaction] = {}
        """Those that are under way: one that writes it, or any number that read it."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if failure is None:
            self._release(self._thread, self._line)

    def push(self) -> None:
        """Hands a reserved block to the consumer."""
        self._check_end(is_reserved=True)

    def pop(self) -> None:
        """Frees a block that was waited for."""
        self._check_end(is_reserved=False)

    def store(self, items: Block) -> None:
        """Writes the value of an expression, rounded to the buffer's format."""
        thread = compute_thread(items)
        if len(items) != len(self):
            raise thread.fault(
                _ArgumentError,
                f"stores {items.shape} tiles in a block of {self.shape}; use ttl.block.broadcast",
            )
        dtype = self._span.buffer.dtype
        items._read(thread)  # before this block counts as written, in case they are the same
        evaluated(thread, self.shape, arithmetic.stored, [items], dtype, target=self._write(thread))
        pack(thread, items, dtype)

    def __iadd__(self, other: Block) -> Block:
        raise self._misuse(self._thread, "adds in place to", "; write block.store(block + other)")

    @property
    def _format(self) -> str:
        return self._span.buffer.dtype

    def _read(self, thread: Thread) -> ir.Span:
        self._check_free(thread, "reads", writes=False)
        if not self._is_written:
            raise self._misuse(thread, "reads", " before it is written")
        self._is_read = True
        return self._span

    def _write(self, thread: Thread) -> ir.Span:
        self._check_free(thread, "writes", writes=True)
        self._is_written, self._version = True, self._version + 1
        return self._span

    def _check_end(self, *, is_reserved: bool) -> None:
        thread = current_thread("a block's push() or pop()")
        if is_reserved != self._is_reserved:
            verb, other = ("pushes", "pop") if is_reserved else ("pops", "push")
            raise self._misuse(thread, verb, f"; call {other}()")
        self._release(thread, users_line())

    def _release(self, thread: Thread, line: str) -> None:
        verb = "pushes" if self._is_reserved else "pops"
        self._check_free(thread, verb, writes=True, line=line)
        if not (self._is_written if self._is_reserved else self._is_read):
            needed = "written" if self._is_reserved else "read"
            raise self._misuse(thread, verb, f" before it is {needed}", line)
        self._released_at, self._version = line, self._version + 1
        del self._buffer._taken[self._is_reserved]
        moved = (ir.Push if self._is_reserved else ir.Pop)(self._span.buffer, len(self))
        thread.emit(moved, line=line)

    def _check_free(self, thread: Thread, verb: str, *, writes: bool, line: str = "") -> None:
        super()._read(thread)
        if self._released_at:
            done = "pushed" if self._is_reserved else "popped"
            raise self._misuse(thread, verb, f", which was {done} at {self._released_at}", line)
        copy = next(iter(self._copies.values()), None)
        if copy and (writes or copy.target is self):
            raise self._misuse(thread, verb, _under_way(copy), line)

    def _misuse(self, thread: Thread, verb: str, rest: str, line: str = "") -> TileMemoryError:
        text = f"{verb} a block of {self._span.buffer.name}{rest}"
        return thread.fault(TileMemoryError, text, line)


def _under_way(copy: CopyTransaction) -> str:
    return f" while the copy at {copy.line} has not been awaited; call its wait() first"
