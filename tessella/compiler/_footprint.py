"""How much memory a program takes at its fullest, by when each array is made and last read."""

from __future__ import annotations

import collections
import contextlib
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from tessella._integers import ceil_div
from tessella.chips._description import Device
from tessella.chips._formats import size_in_bytes
from tessella.core._op import Op
from tessella.core._plans import timing
from tessella.core._tensor import Tensor
from tessella.core.graph._graph import Graph, GraphNode, Value
from tessella.errors import TileMemoryError, UnsupportedError


class Bytes(NamedTuple):
    """Those of L1, or of an IPU's memory, are for one tile."""

    dram_weights: int = 0
    dram_activations: int = 0
    l1_weights: int = 0
    l1_activations: int = 0
    l1_buffers: int = 0

    def plus(self, other: Bytes, times: int = 1) -> Bytes:
        return Bytes(*(a + times * b for a, b in zip(self, other, strict=True)))

    def fuller(self, other: Bytes) -> Bytes:
        """Each memory from whichever has more in it."""
        return Bytes(*max(self[:2], other[:2], key=sum), *max(self[2:], other[2:], key=sum))

    @property
    def weights(self) -> Bytes:
        return Bytes(dram_weights=self.dram_weights, l1_weights=self.l1_weights)


Held = Sequence[tuple[Hashable, Bytes]]


class Event(NamedTuple):
    reads: Held
    writes: Held
    meanwhile: Bytes
    """What it takes besides those."""


class Footprint(NamedTuple):
    arguments: list[Bytes]
    results: list[Bytes]
    own: Bytes
    """The most that it takes besides its arguments."""


def footprint(
    arguments: Sequence[Hashable], events: Sequence[Event], results: Sequence[Hashable]
) -> Footprint:
    """What no event writes is there throughout."""
    sizes: dict[Hashable, Bytes] = {}
    for key, size in (each for event in events for each in (*event.writes, *event.reads)):
        sizes[key] = size if key not in sizes or any(size.weights) else sizes[key]
    written = {key for event in events for key, _ in event.writes}
    last = {key: i for i, event in enumerate(events) for key, _ in (*event.writes, *event.reads)}
    freed = collections.defaultdict(list)
    for key in written.difference(results):
        freed[last[key]].append(key)
    unwritten = set(written)
    now = most = _total(sizes[key] for key in sizes.keys() - written - set(arguments))
    for i, event in enumerate(events):
        now = now.plus(_total(sizes[key] for key, _ in event.writes if key in unwritten))
        unwritten.difference_update(key for key, _ in event.writes)
        most = most.fuller(now.plus(event.meanwhile))
        now = now.plus(_total(sizes[key] for key in freed[i]), -1)
    passed, returned = ([sizes.get(key, Bytes()) for key in keys] for keys in (arguments, results))
    return Footprint(passed, returned, most)


def _total(sizes: Iterable[Bytes]) -> Bytes:
    return Bytes(*map(sum, zip(*sizes, strict=True)))


def bytes_of(tensor: Tensor, device: Device, is_weight: bool = False) -> Bytes:
    dram, l1 = 0, tensor.bytes_on_a_core
    if device.family == "ipu":
        l1 = ceil_div(size_in_bytes(tensor.size, tensor.dtype), device.num_tiles)
    elif not tensor.home:
        dram = tensor.pages * tensor.page_bytes
    return Bytes(dram, 0, l1) if is_weight else Bytes(0, dram, 0, l1)


def buffers_of(launches: Iterable[Op], held: Iterable[Bytes]) -> Bytes:
    """What the launches take of a tile beyond the arrays that are `held` for them."""
    peak = 0
    for each in dict.fromkeys(launches):
        with contextlib.suppress(TileMemoryError, UnsupportedError):  # the clock refuses that
            peak = max(peak, 0 if each.is_empty else timing(each).peak_tile_bytes)
    return Bytes(l1_buffers=max(peak - sum(_total(held)[2:]), 0))


def footprint_of(graph: Graph, device: Device) -> Footprint:
    def held(values: Iterable[Value]) -> list[tuple[Hashable, Bytes]]:
        found = dict.fromkeys(each.stored for each in values)
        whole = ((x, x.tensor(x.matrix.shape if x.matrix else x.stored_shape())) for x in found)
        return [(x, bytes_of(t, device, x.is_weight)) for x, t in whole if not x.is_constant]

    def events(body: Graph) -> list[Event]:
        return [event for node in body.flat() for event in of_node(node)]

    def of_node(node: GraphNode) -> list[Event]:
        tag = node.params.get("tag")
        launches = node.launches or ([tag] if isinstance(tag, Op) and not node.is_free else [])
        if not launches and (node.is_free or node.name == "fused"):
            return []
        reads, writes = held(node.inputs), held(node.outputs)
        if node.name == "while" or getattr(node.op, "in_place", False):  # so is what a loop carries
            writes = [(key, Bytes()) for key, _ in writes]
        inside = [event for region in node.regions for event in events(region)]
        if not node.regions:
            return [
                Event(reads, writes, buffers_of(launches, (size for _, size in reads + writes)))
            ]
        carried = [(x, Bytes()) for r in node.regions for x in r.arguments if x not in node.inputs]
        return [Event([], carried, Bytes()), *inside, Event(reads, writes, Bytes())]

    # A broadcast or a constant takes room only if it is returned.
    spread = [x for x in graph.results if x.stored.is_constant or x.size > math.prod(x.view.shape)]
    whole: Held = [((x,), bytes_of(x.written_out(), device)) for x in dict.fromkeys(spread)]
    results = [(x,) if x in spread else x.stored for x in graph.results]
    arguments = [x.stored for x in graph.arguments]
    return footprint(arguments, [*events(graph), Event([], whole, Bytes())], results)
