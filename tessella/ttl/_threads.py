"""The node and the thread whose Python is running, and the instructions that it has made."""

from __future__ import annotations

import contextvars
import dataclasses
import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from tessella.chips._description import Device
from tessella.errors import UnsupportedError, _ArgumentError
from tessella.sim import _program as ir

if TYPE_CHECKING:
    from tessella.ttl._arithmetic import Units
    from tessella.ttl._buffers import DataflowBuffer
    from tessella.ttl._copies import CopyTransaction

MOST_INSTRUCTIONS, MOST_PAGES = 500_000, 4_000_000
"""Over all threads. The pages are counted for each instruction that reads or writes them."""

_Error = TypeVar("_Error", bound=Exception)


@dataclasses.dataclass
class Launch:
    """What all nodes share."""

    name: str
    device: Device
    grid: tuple[int, int]
    units: Units
    instructions: int = 0
    pages: int = 0

    def core(self, node: tuple[int, ...]) -> int:
        return node[1] * (self.device.grid or self.grid)[0] + node[0]


class Function(NamedTuple):
    body: Callable[[], Any]
    is_compute: bool


class Message(NamedTuple):
    channel: str
    cores: list[int]
    """Those that it is sent to, or none if it is received."""
    block: tuple[tuple[int, ...], str]
    line: str


@dataclasses.dataclass
class Node:
    launch: Launch
    place: tuple[int, int]
    buffers: list[DataflowBuffer] = dataclasses.field(default_factory=list)
    functions: list[Function] = dataclasses.field(default_factory=list)
    messages: list[Message] = dataclasses.field(default_factory=list)
    thread: Thread | None = None
    """It is None while the operation's own body runs."""


class Thread:
    def __init__(self, node: Node, name: str, *, is_compute: bool, is_writer: bool) -> None:
        self.node, self.launch, self.name = node, node.launch, name
        self.is_compute, self.is_writer = is_compute, is_writer
        self.code: list[ir.Instruction] = []
        self.lines: list[str] = []
        self.copies: dict[int, CopyTransaction] = {}
        """Those that are under way, by their handles."""
        self.operation = ""
        """What the compute units are set up for."""
        self._pages_of_dst = 0

    def emit(self, instruction: ir.Instruction, pages: int = 0, line: str = "") -> None:
        launch = self.launch
        launch.instructions += 1
        launch.pages += pages
        if launch.instructions > MOST_INSTRUCTIONS or launch.pages > MOST_PAGES:
            raise UnsupportedError(
                f"{launch.name} is past the limit of {MOST_INSTRUCTIONS:,} instructions, which "
                f"may read and write {MOST_PAGES:,} pages in all; call it on smaller arrays"
            )
        self.code.append(instruction)
        self.lines.append(line or users_line())

    def in_dst(self, pages: int) -> ir.Span:
        """Returns room for a value, which nothing else will take."""
        self._pages_of_dst += pages
        return ir.Span(_DST, self._pages_of_dst - pages, pages)

    def fault(self, kind: type[_Error], text: str, line: str = "") -> _Error:
        return kind(f"{line or users_line()}: {self.name}() on node {self.node.place} {text}")


_DST = ir.Buffer("the registers of Dst", "float32", 0)
"""No variable has that name, and so no buffer."""
running: contextvars.ContextVar[Node] = contextvars.ContextVar("the node that ttl records")


def current_node(what: str) -> Node:
    if (node := running.get(None)) is None:
        raise _ArgumentError(f"{what} belongs inside a ttl.operation, which ttl.call runs")
    return node


def current_thread(what: str, *, is_compute: bool | None = None) -> Thread:
    if (thread := current_node(what).thread) is None:
        raise _ArgumentError(
            f"{users_line()}: {what} belongs inside one of the operation's threads"
        )
    if is_compute not in (None, thread.is_compute):
        kind = "ttl.compute" if is_compute else "ttl.datamovement"
        raise thread.fault(_ArgumentError, f"has {what}, which belongs in a @{kind}() thread")
    return thread


def users_line() -> str:
    """Returns the file and the line that called into this package."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    return _line(frame.f_code.co_filename, frame.f_lineno)


@functools.lru_cache(maxsize=4096)
def _line(file: str, number: int) -> str:
    return f"{file}:{number}"
