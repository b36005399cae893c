"""Copies between a block and a slice of a tensor, or a pipe."""

from typing import Any

from tessella.errors import TileMemoryError, UnsupportedError, _ArgumentError
from tessella.sim import _program as ir
from tessella.ttl._buffers import HeldBlock
from tessella.ttl._pipes import Pipe
from tessella.ttl._tensors import Slice, Tensor
from tessella.ttl._threads import Message, Thread, current_thread, users_line


class CopyTransaction:
    """A copy that is under way until `wait` returns."""

    def __init__(self, thread: Thread, source: Any, target: Any) -> None:
        self.source, self.target, self.line = source, target, users_line()
        self._thread, self._handle = thread, len(thread.code) + 1
        self._ending: ir.Instruction = ir.Barrier(self._handle)
        self._block: HeldBlock = source if isinstance(source, HeldBlock) else target

    def wait(self) -> None:
        """Waits for the copy. Only then may its block be used again."""
        if current_thread("a copy's wait()") is not self._thread:
            raise _ArgumentError(f"{users_line()}: another thread started the copy at {self.line}")
        if self._thread.copies.pop(self._handle, None):
            del self._block._copies[self._handle]
            self._thread.emit(self._ending)

    @property
    def is_completed(self) -> bool:
        return self._handle not in self._thread.copies


class GroupTransfer:
    """Copies that are waited for together."""

    def __init__(self) -> None:
        self._copies: list[CopyTransaction] = []

    def add(self, xf: CopyTransaction) -> None:
        self._copies.append(xf)

    def wait_all(self) -> None:
        for each in self._copies:
            each.wait()


def copy(src: Any, dst: Any) -> CopyTransaction:
    """Starts a copy between a block of a buffer and a slice of a tensor or a pipe.

    Call the result's `wait()` before the block is used, pushed or popped.
    """
    thread = current_thread("ttl.copy", is_compute=False)
    src, dst = (x.whole if isinstance(x, Tensor) else x for x in (src, dst))
    made = CopyTransaction(thread, src, dst)
    match src, dst:
        case Slice(), HeldBlock():
            _move(thread, src, dst._write(thread), made._handle, writes=False)
        case HeldBlock(), Slice():
            _move(thread, dst, src._read(thread), made._handle, writes=True)
        case HeldBlock(), Pipe():
            _send(thread, src, dst, made._handle)
        case Pipe(), HeldBlock():
            made._ending = _expect(thread, src, dst)
        case _:
            raise thread.fault(
                _ArgumentError,
                f"copies from a {type(src).__name__} to a {type(dst).__name__}; one end must be a "
                "block of a buffer, and the other a slice of a tensor or a pipe",
            )
    thread.copies[made._handle] = made._block._copies[made._handle] = made
    return made


def _move(thread: Thread, part: Slice, span: ir.Span, handle: int, *, writes: bool) -> None:
    """The first data-movement thread has the NoC that suits reads, and the second the other."""
    tensor, buffer = part.tensor, span.buffer
    if (part.pages, tensor.stored.dtype) != (span.pages, buffer.dtype):
        raise thread.fault(
            _ArgumentError,
            f"copies between {part.pages} {tensor.stored.dtype} tiles of {tensor.name} and "
            f"{span.pages} {buffer.dtype} tiles of {buffer.name}; give both one size and format",
        )
    if writes and not tensor.is_result:
        raise thread.fault(
            TileMemoryError, f"writes to {tensor.name}, which is an input; add it to out_shape"
        )
    for place, window in enumerate(part.windows()):
        own = ir.Span(buffer, place * window.pages, window.pages, is_at_back=span.is_at_back)
        burst = ir.Burst(
            tensor.name,
            window.pages,
            tensor.stored.page_bytes,
            "write" if writes else "read",
            tensor.paged.holders,
            crossed=writes != thread.is_writer,
            source=own if writes else window,
            target=window if writes else own,
            handle=handle,
        )
        thread.emit(burst, 2 * window.pages)


def _send(thread: Thread, block: HeldBlock, pipe: Pipe, handle: int) -> None:
    launch, span = thread.launch, block._read(thread)
    source, nodes = pipe._ends(launch.grid)
    if source != thread.node.place:
        raise thread.fault(_ArgumentError, f"sends through {pipe}, which starts elsewhere")
    (left, top), (right, bottom), cores = nodes[0], nodes[-1], list(map(launch.core, nodes))
    receivers = ir.Cores(cores[0], right - left + 1, bottom - top + 1, launch.core((0, 1)))
    if receivers.listed({}) != cores:
        raise thread.fault(UnsupportedError, f"multicasts through {pipe}; give it a rectangle")
    name, size = str(pipe), block._buffer.page_bytes
    ends: dict[str, Any] = {"source": span, "target": ir.Channel(name, receivers), "handle": handle}
    burst = ir.Burst(name, span.pages, size, "multicast", readers=len(cores), **ends)
    thread.emit(burst, span.pages * (1 + len(cores)))
    thread.node.messages.append(Message(name, cores, (block.shape, block._format), users_line()))


def _expect(thread: Thread, pipe: Pipe, block: HeldBlock) -> ir.Receive:
    if thread.node.place not in pipe._ends(thread.launch.grid)[1]:
        raise thread.fault(_ArgumentError, f"receives from {pipe}, which leads elsewhere")
    name, span = str(pipe), block._write(thread)
    thread.emit(ir.Expect(name), span.pages)
    thread.node.messages.append(Message(name, [], (block.shape, block._format), users_line()))
    return ir.Receive(name, span)
