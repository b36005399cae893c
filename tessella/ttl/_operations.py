"""The decorators that mark an operation and its threads, and what a thread may ask of the grid."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NoReturn

from tessella._integers import checked_integer
from tessella.core._arguments import checked_flag
from tessella.errors import _ArgumentError
from tessella.ttl._threads import Function, current_node, current_thread, users_line

_Body = Callable[..., Any]


class Operation:
    def __init__(
        self, body: _Body, grid: tuple[int, int] | None, is_wide: bool | None, takes_all: bool
    ) -> None:
        functools.update_wrapper(self, body)
        self.body, self.grid, self.is_wide, self.takes_all_of_dst = body, grid, is_wide, takes_all

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise _ArgumentError(
            f"{self.body.__name__} writes into its arguments, which JAX's arrays do not allow; "
            f"use ttl.call({self.body.__name__}, out_shape)(*inputs)"
        )


def operation(
    grid: str | tuple[int, int] = "full",
    fp32_dest_acc_en: bool | None = None,
    dst_full_sync_en: bool | None = None,
) -> Callable[[_Body], Operation]:
    """Marks a function of tensors, inputs first, that makes buffers and defines threads.

    Args:
        grid: the (columns, rows) of nodes that run it, or `full` for all that the chip has.
        fp32_dest_acc_en: whether Dst holds float32. If None, it does if a tensor is float32.
        dst_full_sync_en: whether a matmul takes all of Dst, and not half of it at a time.
    """
    sizes = None
    if not (isinstance(grid, str) and grid in ("full", "auto")):
        if not isinstance(grid, tuple | list) or len(grid) != 2:
            raise _ArgumentError(
                f"grid={grid!r}; use @ttl.operation(grid=(columns, rows)) or 'full'"
            )
        sizes = (
            checked_integer("grid's columns", grid[0], 1),
            checked_integer("grid's rows", grid[1], 1),
        )
    is_wide, takes_all = (
        None if value is None else checked_flag(name, value)
        for name, value in (
            ("fp32_dest_acc_en", fp32_dest_acc_en),
            ("dst_full_sync_en", dst_full_sync_en),
        )
    )
    return lambda body: Operation(body, sizes, is_wide, bool(takes_all))


def compute() -> Callable[[_Body], _Body]:
    """Marks the thread that works on blocks. An operation has one."""
    return functools.partial(_registered, is_compute=True)


def datamovement() -> Callable[[_Body], _Body]:
    """Marks a thread that copies blocks. An operation has two: a reader, and then a writer."""
    return functools.partial(_registered, is_compute=False)


def _registered(body: _Body, *, is_compute: bool) -> _Body:
    node = current_node("a thread")
    if node.thread:
        raise _ArgumentError(f"{users_line()}: define threads in the operation's body")
    node.functions.append(Function(body, is_compute))
    return body


def node(dims: int = 2) -> Any:
    """Returns this node's (column, row), or with `dims=1` its number, column * rows + row."""
    own = current_thread("ttl.node").node
    return _in_dims(dims, own.place, own.place[0] * own.launch.grid[1] + own.place[1], 0)


def grid_size(dims: int = 2) -> Any:
    """Returns the grid's (columns, rows), or with `dims=1` the number of its nodes."""
    grid = current_node("ttl.grid_size").launch.grid
    return _in_dims(dims, grid, grid[0] * grid[1], 1)


def _in_dims(dims: int, pair: tuple[int, int], flat: int, further: int) -> Any:
    return flat if checked_integer("dims", dims, 1) == 1 else (*pair, *[further] * (dims - 2))


def signpost(*names: Any, **options: Any) -> contextlib.AbstractContextManager[None]:
    """Marks a stretch of a thread for the vendor's profiler. It has no effect here."""
    return contextlib.nullcontext()
