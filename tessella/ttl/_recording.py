"""Runs an operation's Python once for each node, and makes a tile program of what it did."""

import collections
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tessella._frozen import Frozen
from tessella.chips._description import PAGE, Device
from tessella.errors import PlacementError, TileMemoryError, _ArgumentError
from tessella.ops.dataflow._op import Recording
from tessella.sim import _program as ir
from tessella.ttl._arithmetic import Units
from tessella.ttl._buffers import DataflowBuffer
from tessella.ttl._operations import Operation
from tessella.ttl._pipes import PipeNet
from tessella.ttl._tensors import Tensor
from tessella.ttl._threads import Launch, Message, Node, Thread, running

_MOST_BUFFERS = 32


class _Code(Frozen):
    """All that a recording depends on, so that an equal one need not be checked again."""

    device: Device
    inputs: tuple[ir.PagedArray, ...]
    outputs: tuple[ir.PagedArray, ...]
    dram_bytes: int
    nodes: tuple[tuple[int, str, tuple[ir.Buffer, ...], Any], ...]
    """Each one's core, name and buffers, and each thread's name, instructions and lines."""


def recorded(
    operation: Operation, device: Device, tensors: Sequence[Tensor], run: Callable[[], Any]
) -> Recording:
    """`run` calls the operation's body. Each node has its own call, and so its own closures."""
    is_wide = any(each.stored.dtype == "float32" for each in tensors)
    is_wide = is_wide if operation.is_wide is None else operation.is_wide
    units = Units(device, is_wide, operation.takes_all_of_dst)
    launch = Launch(operation.body.__name__, device, _grid(operation, device), units)
    first = _defined(launch, (0, 0), run)
    buffers = _buffers(first, tensors)
    places = _active(operation, first)
    nodes = [first if place == (0, 0) else _defined(launch, place, run) for place in places]
    code = tuple(
        (launch.core(node.place), f"node {node.place}", buffers, tuple(_threads(node)))
        for node in nodes
    )
    _check_messages(nodes)
    inputs, outputs = (tuple(x.paged for x in tensors if x.is_result == r) for r in (False, True))
    in_dram = sum(x.stored.pages * x.stored.page_bytes for x in tensors if not x.stored.home)
    return _checked(_Code(device, inputs, outputs, in_dram, code))


@functools.lru_cache(maxsize=16)
def _checked(code: _Code) -> Recording:
    cohorts = [
        ir.Cohort(
            {core: {}},
            buffers,
            {name: instructions for name, instructions, _ in threads},
            name=node,
            lines={name: lines for name, _, lines in threads},
        )
        for core, node, buffers, threads in code.nodes
    ]
    program = ir.Program((PAGE, PAGE), cohorts, True, code.dram_bytes)
    return Recording(program, code.device, code.inputs, code.outputs)


def _grid(operation: Operation, device: Device) -> tuple[int, int]:
    (columns, rows), asked = device.grid or (0, 0), operation.grid
    if asked and (asked[0] > columns or asked[1] > rows):
        raise PlacementError(
            f"{operation.body.__name__} has a grid of {asked}, and {device} has {columns} columns "
            f"and {rows} rows; use a smaller grid, or 'full'"
        )
    return asked or (columns, rows)


def _defined(launch: Launch, place: tuple[int, int], run: Callable[[], Any]) -> Node:
    """Returns the node with its buffers and its threads' functions."""
    node = Node(launch, place)
    with _running(node):
        run()
    computes = sum(each.is_compute for each in node.functions)
    if not node.functions or computes > 1 or len(node.functions) - computes > 2:
        raise _ArgumentError(
            f"{launch.name} has {computes} compute and {len(node.functions) - computes} "
            "data-movement threads; a core runs one of the first and two of the second"
        )
    variables = list(_variables(f.body for f in node.functions))
    listed = [
        (f"{name}[{place}]", each)
        for name, value in variables
        if isinstance(value, list | tuple) and len(value) <= _MOST_BUFFERS
        for place, each in enumerate(value)
    ]
    names = {id(value): name for name, value in (*listed, *variables)}
    taken: set[str] = set()
    for place_in_list, buffer in enumerate(node.buffers):
        name = names.get(id(buffer))
        name = name if name and name not in taken else f"buffer {place_in_list}"
        buffer.ring = dataclasses.replace(buffer.ring, name=name)
        taken.add(name)
    return node


@contextlib.contextmanager
def _running(node: Node) -> Iterator[None]:
    token = running.set(node)
    try:
        yield
    finally:
        running.reset(token)


def _variables(functions: Any) -> Iterator[tuple[str, Any]]:
    """Yields what the functions take from the scopes around them."""
    for function in functions:
        names, cells = function.__code__.co_freevars, function.__closure__ or ()
        for name, cell in zip(names, cells, strict=True):
            with contextlib.suppress(ValueError):  # the variable has no value
                yield name, cell.cell_contents


def _active(operation: Operation, node: Node) -> list[tuple[int, int]]:
    """As in tt-lang-sim, nets count if the threads name them or their module holds them."""
    functions, grid = [operation.body, *(f.body for f in node.functions)], node.launch.grid
    seen = [value for _, value in _variables(functions)]
    seen += [value for each in functions for value in list(each.__globals__.values())]
    nets = [value for value in seen if isinstance(value, PipeNet)]
    on_nets = set().union(*(net._nodes(grid) for net in nets))
    every = ((x, y) for y, x in itertools.product(range(grid[1]), range(grid[0])))
    return [place for place in every if not nets or place in on_nets]


def _buffers(node: Node, tensors: Sequence[Tensor]) -> tuple[ir.Buffer, ...]:
    """Returns them with room for the arrays in L1. Raises unless they fit."""
    launch, own = node.launch, sorted(node.buffers, key=_bytes, reverse=True)
    if len(own) > _MOST_BUFFERS:
        raise TileMemoryError(
            f"{node.buffers[_MOST_BUFFERS].line}: {launch.name} has {len(own)} buffers, and a core "
            f"has {_MOST_BUFFERS}; use some of them twice"
        )
    in_l1 = [x for x in tensors if x.stored.home]
    arrays, room = sum(x.stored.bytes_on_a_core for x in in_l1), launch.device._usable_memory
    if (total := arrays + sum(map(_bytes, own))) > room:
        largest = [f"{each.line}: {each.ring.name} takes {_bytes(each):,}" for each in own[:3]]
        largest += [f"the tensors in L1 take {arrays:,}"] * bool(arrays)
        heading = (
            f"{launch.name} needs {total:,} bytes of each core's L1, and {launch.device} has "
            f"{room:,}; use smaller blocks, or a lower block_count"
        )
        raise TileMemoryError("\n  ".join([heading, *largest]))
    held = (
        ir.Buffer(
            f"room for {x.name}", x.stored.dtype, x.stored.bytes_on_a_core // x.stored.page_bytes
        )
        for x in in_l1
    )
    return *held, *(each.ring for each in node.buffers)


def _bytes(buffer: DataflowBuffer) -> int:
    return buffer.ring.pages * buffer.page_bytes


def _threads(node: Node) -> Iterator[tuple[str, tuple[ir.Instruction, ...], tuple[str, ...]]]:
    names: list[str] = []
    movers = [each for each in node.functions if not each.is_compute]
    for function in node.functions:
        name = function.body.__name__
        names.append(f"{name}_{len(names)}" if name in names else name)
        kind = {"is_compute": function.is_compute, "is_writer": function in movers[1:]}
        node.thread = thread = Thread(node, names[-1], **kind)
        with _running(node):
            function.body()
            for copy in thread.copies.values():
                text = "starts a copy that is never awaited; call its wait()"
                raise thread.fault(TileMemoryError, text, copy.line)
            for buffer in node.buffers:
                buffer.release(thread)
        yield thread.name, tuple(thread.code), tuple(thread.lines)


def _check_messages(nodes: Sequence[Node]) -> None:
    """Raises unless each block that goes through a pipe is received into one like it."""
    launch = nodes[0].launch
    sent: dict[tuple[str, int], collections.deque[Message]]
    sent = collections.defaultdict(collections.deque)
    cores = {launch.core(node.place) for node in nodes}
    for message in (each for node in nodes for each in node.messages):
        if not cores.issuperset(message.cores):
            raise PlacementError(
                f"{message.line}: {message.channel} leads to a node that does not run, since it is "
                "on no PipeNet that a thread names; put the pipe in one, and name that in a thread"
            )
        for core in message.cores:
            sent[message.channel, core].append(message)
    for node in nodes:
        for taken in (each for each in node.messages if not each.cores):
            queue = sent[taken.channel, launch.core(node.place)]
            if queue and (given := queue.popleft()).block != taken.block:
                raise _ArgumentError(
                    f"{taken.line}: node {node.place} receives {taken.block[0]} {taken.block[1]} "
                    f"tiles through {taken.channel}, and {given.line} sends {given.block[0]} "
                    f"{given.block[1]} tiles; give both buffers one shape and format"
                )
