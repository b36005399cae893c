"""Gives instructions their effect on memory, as the engine reaches them."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from tessella.chips._description import Device
from tessella.errors import TileMemoryError
from tessella.sim import _program as ir
from tessella.sim._index import resolve
from tessella.sim._memory import Storage, TileMemory, poisoned
from tessella.sim._state import Thread, Tile
from tessella.sim._vector_unit import VectorUnit


class Interpreter:
    """A copy happens only once it is awaited, so a missing `Barrier` shows as an unwritten read."""

    def __init__(
        self, program: ir.Program, device: Device, tiles: Sequence[Tile], storage: Storage
    ) -> None:
        self._tiles, self._storage, self._page_shape = tiles, storage, program.page_shape
        self._memory = {t.ids[0]: TileMemory(t.ids[0], program, t.cohort, device) for t in tiles}
        self._units = {t.ids[0]: VectorUnit(device.family, program.page_shape) for t in tiles}
        for tile in tiles:
            for transfer in tile.cohort.resident_inputs:
                self._copy(tile.threads[0], transfer)()

    def finish(self) -> None:
        for tile in self._tiles:
            for transfer in tile.cohort.resident_outputs:
                self._copy(tile.threads[0], transfer)()

    def perform(self, thread: Thread, instruction: ir.Instruction) -> None:
        match instruction:
            case ir.Transfer():
                thread.deliveries.append(self._copy(thread, instruction))
            case ir.Multicast():
                thread.deliveries.append(self._multicast(thread, instruction))
            case ir.Send():
                thread.deliveries.append(lambda: self._send(thread, instruction))
            case ir.Barrier():
                for deliver in thread.deliveries:
                    deliver()
                thread.deliveries.clear()
            case ir.Pop(buffer, pages):
                ring = thread.tile.rings[buffer.name]
                freed = np.arange(ring.front - pages, ring.front) % ring.capacity
                self._memory[thread.tile.ids[0]].discard(buffer, freed)
            case ir.Fill(target, value):
                page = poisoned((1, *self._page_shape), target.buffer.dtype)
                page[..., 0] = value
                self._writer(thread, target, thread.variables())(page)
            case ir.Spread(source, target):
                variables = thread.variables()
                page = self._reader(thread, source, variables)()
                self._writer(thread, target, variables)(np.broadcast_to(page[..., :1], page.shape))
            case ir.Compute():
                self._compute(thread, instruction)

    def _compute(self, thread: Thread, compute: ir.Compute) -> None:
        variables = thread.variables()
        loaded = [self._reader(thread, span, variables)() for _, span in compute.loads]
        results = self._units[thread.tile.ids[0]].run(thread, compute, loaded)
        for (_, span), pages in zip(compute.stores, results, strict=True):
            self._writer(thread, span, variables)(pages)

    def _copy(self, thread: Thread, transfer: ir.Transfer) -> Callable[[], None]:
        """Fixes the addresses now, and moves the bytes when called."""
        variables = thread.variables()
        read = self._reader(thread, transfer.source, variables)
        write = self._writer(thread, transfer.target, variables)
        return lambda: write(read())

    def _multicast(self, thread: Thread, multicast: ir.Multicast) -> Callable[[], None]:
        variables = thread.variables()
        read = self._reader(thread, multicast.source, variables)
        writes = [self._writer(thread, multicast.target, variables, t) for t in thread.tile.team]

        def deliver() -> None:
            pages = read()
            for write in writes:
                write(pages)

        return deliver

    def _send(self, thread: Thread, send: ir.Send) -> None:
        source, offsets = self._memory[thread.tile.ids[0]], np.arange(send.pages)
        for start, tile, target in zip(send.starts, send.tiles, send.target_starts, strict=True):
            pages = source.read(thread, send.source.name, start + offsets)
            self._memory[tile].write(thread, send.target, target + offsets, pages)

    def _reader(
        self,
        thread: Thread,
        place: ir.Window | ir.Span | ir.TeamSpan,
        variables: Mapping[str, int],
        tile: Tile | None = None,
    ) -> Callable[[], np.ndarray]:
        if isinstance(place, ir.Window):
            return lambda: self._storage.read(thread, place, variables, self._page_shape)
        if isinstance(place, ir.TeamSpan):
            parts = _parts(thread, place, resolve(place.start, variables))
            reads = [self._reader(thread, span, variables, member) for member, span in parts]
            return lambda: np.concatenate([read() for read in reads])
        tile = tile or thread.tile
        pages, memory = _pages(thread, tile, place, variables, False), self._memory[tile.ids[0]]
        return lambda: memory.read(thread, place.buffer.name, pages)

    def _writer(
        self,
        thread: Thread,
        place: ir.Window | ir.Span,
        variables: Mapping[str, int],
        tile: Tile | None = None,
    ) -> Callable[[np.ndarray], None]:
        if isinstance(place, ir.Window):
            return lambda values: self._storage.write(thread, place, variables, values)
        tile = tile or thread.tile
        pages, memory = _pages(thread, tile, place, variables, True), self._memory[tile.ids[0]]
        return lambda values: memory.write(thread, place.buffer.name, pages, values)


def _parts(thread: Thread, span: ir.TeamSpan, start: int) -> Iterator[tuple[Tile, ir.Span]]:
    """Each member's part of the span."""
    team, end = thread.tile.team, start + span.pages
    if start < 0 or end > len(team) * span.per_member:
        raise TileMemoryError(
            f"{thread} is out of bounds in its team's {span.buffer.name!r}: pages {start} to "
            f"{end - 1}, of {span.per_member} on each of {len(team)} tiles"
        )
    while start < end:
        member, first = divmod(start, span.per_member)
        pages = min(span.per_member - first, end - start)
        yield team[member], ir.Span(span.buffer, first, pages)
        start += pages


def _pages(
    thread: Thread, tile: Tile, span: ir.Span, variables: Mapping[str, int], writing: bool
) -> np.ndarray:
    start, name = resolve(span.start, variables), span.buffer.name
    pages = np.arange(start, start + span.pages * span.stride, span.stride)
    if not span.buffer.circular:
        return pages
    ring = tile.rings[name]
    where = "" if tile is thread.tile else f" on tile {tile.ids[0]}"
    if writing and (start < 0 or pages[-1] >= ring.reserved):
        raise TileMemoryError(
            f"{thread} overflows buffer {name!r}{where}: it writes pages {start} to {pages[-1]}, "
            f"having reserved {ring.reserved}"
        )
    if not writing and (start < 0 or pages[-1] >= ring.filled):
        raise TileMemoryError(
            f"{thread} reads unwritten memory: pages {start} to {pages[-1]} of buffer {name!r}"
            f"{where}, which holds {ring.filled}"
        )
    return (ring.front + (ring.filled if writing else 0) + pages) % ring.capacity
