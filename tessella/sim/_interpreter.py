"""Gives instructions their effect on memory, as the engine reaches them.

A `Tile` may stand for several. Each has its own memory and addresses, and NumPy serves all at once.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from tessella.chips._description import Device
from tessella.errors import TileMemoryError
from tessella.sim import _program as ir
from tessella.sim._index import Variables, resolve
from tessella.sim._memory import TileMemory, poisoned
from tessella.sim._places import in_ring, pages_of
from tessella.sim._state import Thread, Tile
from tessella.sim._storage import Storage
from tessella.sim._vector_unit import VectorUnit

_Homes = Mapping[int, tuple[Tile, int]]
"""By a tile's id, what stands for it, and its place there."""


class Interpreter:
    """A copy happens only once it is awaited, so a missing `Barrier` shows as an unwritten read."""

    def __init__(
        self, program: ir.Program, device: Device, tiles: Sequence[Tile], storage: Storage
    ) -> None:
        self._tiles, self._storage, self._page_shape = tiles, storage, program.page_shape
        self._memory = {t: TileMemory(t, program, device._usable_memory) for t in tiles}
        self._units = {t: VectorUnit(device.family, len(t.ids), program.page_shape) for t in tiles}
        self._arguments = {tile: _arguments(tile) for tile in tiles}
        self._homes = {each: (t, place) for t in tiles for place, each in enumerate(t.ids)}
        teams = {each: team for team in program.teams for each in team}
        self._teams = {tile: _Team(tile, teams, self._homes) for tile in tiles if tile.team}
        for tile in tiles:
            for transfer in tile.cohort.resident_inputs:
                self._copy(tile.threads[0], transfer)()

    def synchronise(self) -> None:
        """A sync moves nothing."""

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
                freed = np.arange(ring.front, ring.front + pages) % ring.capacity
                self._memory[thread.tile].discard(buffer.name, freed)
            case ir.Fill(target, value):
                page = poisoned((1, 1, *self._page_shape), target.buffer.dtype)
                page[..., 0] = value
                self._writer(thread, target)(page)
            case ir.Spread(source, target):
                self._writer(thread, target)(self._reader(thread, source)()[..., :1])
            case ir.Compute():
                loaded = [self._reader(thread, span)() for _, span in instruction.loads]
                column = resolve(instruction.first_column, self._variables(thread))
                results = self._units[thread.tile].run(thread, instruction, loaded, column)
                for (_, span), values in zip(instruction.stores, results, strict=True):
                    self._writer(thread, span)(values)

    def _variables(self, thread: Thread) -> Variables:
        counters = {frame.loop.variable: frame.counter for frame in thread.frames}
        return {**self._arguments[thread.tile], **counters}

    def _copy(self, thread: Thread, transfer: ir.Transfer) -> Callable[[], None]:
        """Fixes the addresses now, and moves the bytes when called."""
        read, write = self._reader(thread, transfer.source), self._writer(thread, transfer.target)
        return lambda: write(read())

    def _multicast(self, thread: Thread, multicast: ir.Multicast) -> Callable[[], None]:
        read, target = self._reader(thread, multicast.source), multicast.target
        pages = pages_of(target, self._variables(thread))
        members = np.arange(len(thread.tile.team))
        ends = [
            (self._memory[tile], in_ring(thread, tile, target, pages, writing=True), among)
            for tile, _, among in self._teams[thread.tile].locate(members)
            if tile is not thread.tile or multicast.source != target
        ]

        def deliver() -> None:
            values = read()[:, None].copy()
            for memory, places, among in ends:
                memory.write(thread, target.buffer.name, places, values, among[..., None])

        return deliver

    def _send(self, thread: Thread, send: ir.Send) -> None:
        source, offsets = self._memory[thread.tile], np.arange(send.pages)
        for start, each, target in zip(send.starts, send.tiles, send.target_starts, strict=True):
            (pages,) = source.read(thread, send.source.name, start + offsets)
            tile, place = self._homes[each]
            self._memory[tile].write(thread, send.target, target + offsets, pages, np.array(place))

    def _reader(
        self, thread: Thread, place: ir.Window | ir.Span | ir.TeamSpan
    ) -> Callable[[], np.ndarray]:
        tile, variables = thread.tile, self._variables(thread)
        if isinstance(place, ir.Window):
            tiles = len(tile.ids)
            return lambda: self._storage.read(thread, place, variables, tiles, self._page_shape)
        if isinstance(place, ir.TeamSpan):
            return self._team_reader(thread, place, int(resolve(place.start, variables)))
        pages = in_ring(thread, tile, place, pages_of(place, variables), writing=False)
        read = functools.partial(self._memory[tile].read, thread, place.buffer.name)
        if not place.shift:
            return lambda: read(pages)
        # Past the buffer's last page there is only padding.
        following = np.minimum(np.asarray(pages) + 1, place.buffer.pages - 1)
        return lambda: np.concatenate(
            [read(pages)[..., place.shift :], read(following)[..., : place.shift]], -1
        )

    def _writer(self, thread: Thread, place: ir.Window | ir.Span) -> Callable[[np.ndarray], None]:
        tile, variables = thread.tile, self._variables(thread)
        if isinstance(place, ir.Window):
            return lambda values: self._storage.write(thread, place, variables, values)
        pages = in_ring(thread, tile, place, pages_of(place, variables), writing=True)
        return lambda values: self._memory[tile].write(thread, place.buffer.name, pages, values)

    def _team_reader(
        self, thread: Thread, span: ir.TeamSpan, start: int
    ) -> Callable[[], np.ndarray]:
        team, end, name = thread.tile.team, start + span.pages, span.buffer.name
        if start < 0 or end > len(team) * span.per_member:
            raise TileMemoryError(
                f"{thread} is out of bounds in its team's {name!r}: pages {start} to "
                f"{end - 1}, of {span.per_member} on each of {len(team)} tiles"
            )
        members, pages = np.divmod(np.arange(start, end), span.per_member)
        parts = [
            (tile, held, in_ring(thread, tile, span, pages[held], writing=False), among)
            for tile, held, among in self._teams[thread.tile].locate(members)
        ]

        def gather() -> np.ndarray:
            shape = (len(thread.tile.ids), span.pages, *self._page_shape)
            gathered = poisoned(shape, span.buffer.dtype)
            for tile, held, places, among in parts:
                gathered[:, held] = self._memory[tile].read(thread, name, places, among)
            return gathered

        return gather


class _Team:
    """Where the members of a `Tile`'s teams are, among the tiles that are like each."""

    def __init__(self, tile: Tile, teams: Mapping[int, tuple[int, ...]], homes: _Homes) -> None:
        own = list(dict.fromkeys(teams[each][0] for each in tile.ids))
        rows = {leader: row for row, leader in enumerate(own)}
        self._places = np.array([[homes[each][1] for each in teams[leader]] for leader in own])
        self._rows = np.array([[rows[teams[each][0]]] for each in tile.ids])
        self._stands_for = {
            other: np.array([member is other for member in tile.team])
            for other in dict.fromkeys(tile.team)
        }

    def locate(self, members: np.ndarray) -> Iterator[tuple[Tile, np.ndarray, np.ndarray]]:
        """Each `Tile` that stands for some of `members`, for which, and where they are in it.

        Args:
            members: places in the team. The last result has a row for each of the tile's ids.
        """
        for other, stands_for in self._stands_for.items():
            if (held := stands_for[members]).any():
                yield other, held, self._places[self._rows, members[held]]


def _arguments(tile: Tile) -> Variables:
    """A number where all the tiles agree, and otherwise a column."""
    each = [tile.cohort.arguments[i] for i in tile.ids]
    columns = {name: [own[name] for own in each] for name in each[0]}
    return {n: v[0] if len(set(v)) == 1 else np.array(v)[:, None] for n, v in columns.items()}
