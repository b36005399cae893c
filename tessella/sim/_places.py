"""Finds the pages that an instruction reads and writes, as the engine reaches it."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tessella.errors import TileMemoryError
from tessella.sim import _program as ir
from tessella.sim._index import Variables, resolve
from tessella.sim._memory import Pages, bounds
from tessella.sim._state import Thread, Tile


class Space(NamedTuple):
    """A buffer of one tile, a channel's messages to one tile, or a tensor."""

    name: str
    tile: int | None = None
    is_channel: bool = False


class Region(NamedTuple):
    space: Space
    pages: Sequence[int]


class Effect(NamedTuple):
    reads: Sequence[Region] = ()
    writes: Sequence[Region] = ()


class Places:
    """It serves tiles that run one by one. Each instruction must be asked for once."""

    def __init__(self, program: ir.Program) -> None:
        self._page_shape = program.page_shape
        self._messages: collections.Counter[tuple[Space, bool]] = collections.Counter()
        self.columns: dict[str, int] = {}
        """Of pages, in each tensor that has been seen."""

    def effect(self, thread: Thread, instruction: ir.Instruction) -> Effect:
        sources: Sequence[ir.Place | ir.TeamSpan | None]
        targets: Sequence[ir.Place | None]
        match instruction:
            case ir.Burst(source=ir.Span() as source, target=ir.Channel(name, receivers)):
                cores = receivers.listed(thread.variables())
                sent = [self._message(name, core, source.pages, is_sent=True) for core in cores]
                return Effect(self._regions(thread, source, writing=False), sent)
            case ir.Receive(name, target):
                taken = self._message(name, thread.tile.ids[0], target.pages, is_sent=False)
                return Effect([taken], self._regions(thread, target, writing=True))
            case ir.Multicast(source, target):
                team = (t for t in thread.tile.team if t is not thread.tile or source != target)
                written = [self._on_tile(thread, tile, target, writing=True) for tile in team]
                return Effect(self._regions(thread, source, writing=False), written)
            case ir.Send():
                return _sent(thread, instruction)
            case ir.Burst(source=given, target=ir.Window() | ir.Stretch() | ir.Span() as made):
                sources, targets = [given], [made]
            case ir.Transfer() | ir.Spread():
                sources, targets = [instruction.source], [instruction.target]
            case ir.Fill():
                sources, targets = [], [instruction.target]
            case ir.Evaluate():
                sources, targets = instruction.sources, [instruction.target]
            case ir.Compute(loads, stores):
                sources, targets = [span for _, span in loads], [span for _, span in stores]
            case _:
                return Effect()
        return Effect(
            [r for each in sources if each for r in self._regions(thread, each, writing=False)],
            [r for each in targets if each for r in self._regions(thread, each, writing=True)],
        )

    def _message(self, channel: str, core: int, pages: int, *, is_sent: bool) -> Region:
        space = Space(channel, core, is_channel=True)
        first = self._messages[space, is_sent]
        self._messages[space, is_sent] += pages
        return Region(space, range(first, first + pages))

    def _regions(
        self, thread: Thread, place: ir.Place | ir.TeamSpan, *, writing: bool
    ) -> list[Region]:
        if isinstance(place, ir.Span):
            return [self._on_tile(thread, thread.tile, place, writing=writing)]
        if isinstance(place, ir.Window):
            return [self._in_tensor(thread, place)]
        start = int(resolve(place.start, thread.variables()))
        if isinstance(place, ir.Stretch):
            space, pages = self._in_tensor(thread, place.window)
            return [Region(space, pages[start : start + place.pages])]
        held = (divmod(page, place.per_member) for page in range(start, start + place.pages))
        return [
            self._on_tile(thread, thread.tile.team[member], ir.Span(place.buffer, page, 1))
            for member, page in held
        ]

    def _on_tile(self, thread: Thread, tile: Tile, span: ir.Span, writing: bool = False) -> Region:
        variables = {} if isinstance(span.start, int) else thread.variables()
        pages = in_ring(thread, tile, span, pages_of(span, variables), writing=writing)
        listed = pages if isinstance(pages, range) else pages.tolist()
        return Region(Space(span.buffer.name, tile.ids[0]), listed)

    def _in_tensor(self, thread: Thread, window: ir.Window) -> Region:
        name, variables = window.tensor.name, thread.variables()
        bands, columns = window.tensor.pages(self._page_shape)
        band, column = (int(resolve(each, variables)) for each in (window.band, window.column))
        if not (0 <= band <= bands - window.bands and 0 <= column <= columns - window.columns):
            raise TileMemoryError(
                f"{thread} is out of bounds in {name!r}: {window.bands}x{window.columns} pages "
                f"at ({band}, {column}), of {bands}x{columns}"
            )
        self.columns[name], rows = columns, range(band, band + window.bands)
        across = range(column, min(column + window.columns + bool(window.shift), columns))
        return Region(Space(name), [y * columns + x for y in rows for x in across])


def _sent(thread: Thread, send: ir.Send) -> Effect:
    def regions(name: str, tiles: Sequence[int], starts: np.ndarray) -> list[Region]:
        ends = zip(tiles, starts.tolist(), strict=True)
        return [Region(Space(name, t), range(start, start + send.pages)) for t, start in ends]

    return Effect(
        regions(send.source.name, thread.tile.ids * len(send.starts), send.starts),
        regions(send.target, send.tiles.tolist(), send.target_starts),
    )


def pages_of(span: ir.Span, variables: Variables) -> Pages:
    start, length = resolve(span.start, variables), span.pages * span.stride
    if isinstance(start, np.ndarray):
        return start + np.arange(0, length, span.stride)
    return range(start, start + length, span.stride)


def in_ring(
    thread: Thread, tile: Tile, span: ir.Span | ir.TeamSpan, pages: Pages, *, writing: bool
) -> Pages:
    """Where `pages` are. In a circular buffer they count from its back or its front."""
    if not span.buffer.circular:
        return pages
    name, (first, last) = span.buffer.name, bounds(pages)
    ring = tile.rings[name]
    if isinstance(span, ir.Span) and span.is_at_back is not None:
        writing = span.is_at_back
    where = "" if tile is thread.tile else f" on tile {tile.ids[0]}"
    if writing and (first < 0 or last >= ring.reserved):
        raise TileMemoryError(
            f"{thread} overflows buffer {name!r}{where}: it writes pages {first} to {last}, "
            f"having reserved {ring.reserved}"
        )
    if not writing and (first < 0 or last >= ring.filled):
        raise TileMemoryError(
            f"{thread} reads unwritten memory: pages {first} to {last} of buffer {name!r}"
            f"{where}, which holds {ring.filled}"
        )
    origin = (ring.front + (ring.filled if writing else 0)) % ring.capacity
    if isinstance(pages, range) and origin + last < ring.capacity:
        return range(origin + first, origin + last + 1, pages.step)
    wrapped: np.ndarray = (origin + np.asarray(pages)) % ring.capacity
    return wrapped
