"""Chooses where each array of a call lies, and each kernel's config, by simulating the choices.

It is a beam search in program order. A state is the arrays that are then in L1, with their homes.
An op's options depend only on where its operands are, so equal layers are simulated once.
"""

import dataclasses
import functools
import heapq
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tessella.chips._description import Device
from tessella.core._op import Op
from tessella.core._plans import timing
from tessella.core._tensor import Home, Tensor, interleaved_l1, usual_shardings
from tessella.core.graph._graph import Graph, GraphNode, Value
from tessella.errors import TileMemoryError, UnsupportedError
from tessella.ops.reshard._op import Reshard

_BEAM, _NEVER = 32, 2**60

_State = frozenset[tuple[Value, Home]]


class _Option(NamedTuple):
    cycles: int
    peak: int
    """The most L1 that one of its launches takes, with its own arrays."""
    op: Op
    launches: Sequence[Op]


class _Path(NamedTuple):
    cycles: int
    node: GraphNode | None = None
    option: _Option | None = None
    before: Any = None


def choose_layouts(body: Graph, device: Device) -> None:
    nodes = [node for node in body.flat() if node.op or not node.is_free]
    last_read = {x.stored: node for node in nodes for x in node.reads()}
    free = _free_values(nodes, body.results)
    placed = {x.stored for node in nodes for x in (*node.inputs, *node.outputs)} - free
    room = device._usable_memory - sum(_whole(each).bytes_on_a_core for each in placed)
    beam = {_State(): _Path(0)}
    for node in nodes:
        if node.op and not node.op.is_empty:
            beam = _advanced(beam, node, node.op, free, last_read, room)
        elif node.regions or node.name == "tagged":  # it may take all of L1
            beam = {_State(): beam[_State()]}
    path = beam[_State()]
    while path.node and path.option:
        path.node.op, path.node.launches = path.option.op, path.option.launches
        for value, tensor in zip(path.node.outputs, path.option.op.results, strict=False):
            if value in free:
                value.location = dataclasses.replace(value.location, home=tensor.home)
        path = path.before


def _free_values(nodes: Sequence[GraphNode], results: Sequence[Value]) -> set[Value]:
    """Those that kernels make whole, and that only kernels read."""
    moving = [node for node in nodes if node.op and node.can_move and not node.op.is_empty]
    made = {value for node in moving for value in node.outputs if value.matrix}
    fixed = (x.stored for node in set(nodes).difference(moving) for x in node.reads())
    changed = (node.inputs[1].stored for node in moving if getattr(node.op, "in_place", False))
    placed = (value for value in made if value.is_placed)
    return made.difference(fixed, changed, placed, (each.stored for each in results))


def _whole(value: Value) -> Tensor:
    return value.tensor(value.matrix.shape if value.matrix else None)


def _advanced(
    beam: dict[_State, _Path],
    node: GraphNode,
    op: Op,
    free: set[Value],
    last_read: dict[Value, GraphNode],
    room: int,
) -> dict[_State, _Path]:
    inputs = [each.stored for each in node.inputs[: len(op.operands)]]
    outputs = node.outputs[: len(op.results)]
    are_whole = tuple(t.size == x.size for t, x in zip(op.operands, inputs, strict=False))
    are_free = tuple(each in free for each in outputs)
    size = functools.cache(lambda value, home: _whole(value).at(home).bytes_on_a_core)

    @functools.cache
    def options(homes: tuple[Home | None, ...]) -> Sequence[_Option]:
        seen = zip(op.operands, inputs, homes, strict=False)
        found = [t.at(x.home_seen(home, t)) if x in free else t for t, x, home in seen]
        here = op.relocated([*found, *op.operands[len(found) :]], op.results) if any(homes) else op
        return _options(here, are_whole, are_free) if node.can_move else [_option(op, op, [], [])]

    best: dict[_State, _Path] = {}
    for state, path in beam.items():
        homes = dict(state)
        kept = {x: home for x, home in state if last_read.get(x, node) is not node}
        # An op counts its own operands, but only in the launches that read them.
        apart = sum(size(x, h) for x, h in state if x not in itertools.compress(inputs, are_whole))
        outlasting = sum(size(x, kept[x]) for x in set(inputs) if x in kept)
        for option in options(tuple(map(homes.get, inputs))):
            is_full = apart + option.peak + outlasting * (len(option.launches) > 1) > room
            if is_full and (state or option.op.results != op.results):
                continue
            made = zip(outputs, option.op.results, strict=False)
            new = ((x, t.home) for x, t in made if x in free and t.home and x in last_read)
            after, cycles = _State([*kept.items(), *new]), path.cycles + option.cycles
            if after not in best or cycles < best[after].cycles:
                best[after] = _Path(cycles, node, option, path)
    # The state with nothing in L1 always has a way on.
    cheapest = heapq.nsmallest(_BEAM, best, key=lambda state: best[state].cycles)
    return {state: best[state] for state in (*cheapest, _State())}


@functools.lru_cache(maxsize=4096)
def _options(op: Op, are_whole: tuple[bool, ...], are_free: tuple[bool, ...]) -> list[_Option]:
    """For each place of the results, those that no other beats in both time and room."""
    found: list[_Option] = []
    for placed in _placements(op, are_whole, are_free):
        before = _moves(op.operands, placed.operands, op.device)
        made = zip(placed.results, op.results, (*are_free, False), strict=False)
        results = [own if is_free else asked for own, asked, is_free in made]
        after = _moves(placed.results, results, op.device)
        for tuned in placed.tuned():
            ends = tuned.relocated(tuned.operands, results) if after else tuned
            found.append(_option(tuned, ends, before, after))
    kept: list[_Option] = []
    for each in sorted(found, key=lambda option: option[:2]):
        if not any(k.peak <= each.peak and k.op.results == each.op.results for k in kept):
            kept.append(each)
    return kept


def _option(op: Op, ends: Op, before: list[Op], after: list[Op]) -> _Option:
    """One that cannot run is taken only if none can, and then the clock says why."""
    launches = [*before, *op.expanded(), *after]
    try:
        timed = list(map(timing, launches))
    except (TileMemoryError, UnsupportedError):
        return _Option(_NEVER, _NEVER, ends, launches)
    cycles = sum(each.cycles + op.device._costs.launch_gap for each in timed)
    return _Option(cycles, max(each.peak_tile_bytes for each in timed), ends, launches)


def _placements(op: Op, are_whole: tuple[bool, ...], are_free: tuple[bool, ...]) -> Iterator[Op]:
    l1, wholes = interleaved_l1(op.device), (*are_whole, *[False] * len(op.operands))
    given = list(zip(op.operands, wholes, strict=False))
    operands = [x.at(l1) if x.shard and is_whole else x for x, is_whole in given]
    for home in dict.fromkeys((None, l1 if any(are_free) else None)):
        made = zip(op.results, (*are_free, False), strict=False)
        yield op.relocated(operands, [x.at(home) if is_free else x for x, is_free in made])
    if wholes[0] and not getattr(op, "in_place", False):
        first = op.operands[0]
        cores = min(getattr(op, "max_cores", None) or op.device.num_tiles, op.device.num_tiles)
        present = (x.home for x in op.operands if x.home and x.shard and x.shape == first.shape)
        homes = list(dict.fromkeys((*present, *usual_shardings(first, op.device, cores))))
        yield from op.sharded(homes)


def _moves(sources: Sequence[Tensor], targets: Sequence[Tensor], device: Device) -> list[Op]:
    pairs = dict.fromkeys(zip(sources, targets, strict=True))
    return [
        Reshard(a.home, b.home, device, a.dtype, shape=a.shape)
        for a, b in pairs
        if a.home != b.home
    ]
