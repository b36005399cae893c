"""Reads the `ops_perf_results` files of Tenstorrent's profiler."""

import codecs
import csv
import io
import itertools
import math
import re
import statistics
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TextIO

from tessella._files import PathLike, user_path
from tessella.checking._row import Shape
from tessella.chips import _catalog
from tessella.chips._description import Device
from tessella.errors import UnsupportedError, _ArgumentError

MOST_ROWS = 1_000_000
_LONGEST_HEADER, _MOST_TITLE_LINES = 2**16, 10
_CODE, _DURATION = "OP CODE", "DEVICE KERNEL DURATION [ns]"
_OF_AN_ARRAY = (*"WZYX", "LAYOUT", "DATATYPE", "MEMORY")
_ARRAY = re.compile(r"((?:IN|OUT)PUT_\d+)_")
_ATTRIBUTE = re.compile(r"'(\w+)': '([^']*)'")
_SIZE = re.compile(r"(\d+)(?:[.,]0+)?(?:\[(\d+)\])?")
_GROUPED = re.compile(
    r"(?P<whole>\d{1,3}(?:(?P<mark>[^\dE])(?:\d\d(?P=mark))*\d{3})(?:(?P=mark)\d{3})*)"
    r"(?:(?!(?P=mark))[.,](?P<fraction>\d+))?"
)
"""Digits in threes, or in twos and then a three as in India."""
_UNGROUPED = re.compile(r"\d{4,}([.,])\d+")
_CLOCK_TOLERANCE = 0.03


class Operand(NamedTuple):
    padded: Shape
    logical: Shape
    """In an older file it is the padded shape."""
    dtype: str
    memory: str
    """As a row has it."""
    is_row_major: bool


class Timed(NamedTuple):
    """A row of the file that has a time on the device."""

    line: int
    """Its row in a spreadsheet, where the header is the first."""
    cells: Mapping[str, str]
    nanoseconds: float
    is_cut_short: bool
    """Whether it ends before its arrays do, as the last row of a partial download may."""

    @property
    def code(self) -> str:
        return self.cells[_CODE]

    @property
    def chip(self) -> int:
        return self.count_in("DEVICE ID")

    @property
    def cores(self) -> int:
        return self.count_in("CORE COUNT")

    def count_in(self, column: str) -> int:
        """Returns a number that is too small to have thousands, or 0 if its cell is empty."""
        return int(number(self.cells.get(column, ""), decimal_marks=".,") or 0)

    def attributes(self) -> dict[str, str]:
        """Older files end some of the names with an underscore, which is left out."""
        found = _ATTRIBUTE.findall(self.cells.get("ATTRIBUTES", ""))
        return {name.rstrip("_"): text for name, text in found}

    def arrays(self, side: str) -> list[Operand]:
        """Returns its `INPUT`s or its `OUTPUT`s, without the optional ones that it lacks."""
        found = (re.fullmatch(rf"{side}_(\d+)_DATATYPE", name) for name in self.cells)
        places = sorted(int(each[1]) for each in found if each)
        return [self._array(f"{side}_{place}") for place in places]

    def _array(self, name: str) -> Operand:
        cells, sizes = self.cells, []
        for axis in "WZYX":
            text = cells.get(f"{name}_{axis}_PAD[LOGICAL]") or cells.get(f"{name}_{axis}", "")
            if not (size := _SIZE.fullmatch(re.sub(r"\W(?=\d{3}\b)(?<!\[)", "", text))):
                raise UnsupportedError(f"{name}_{axis} is {text!r:.40}, which is no size")
            sizes.append((int(size[1]), int(size[2] or size[1])))
        padded, logical = zip(*sizes, strict=True)
        return Operand(
            padded,
            logical,
            cells[f"{name}_DATATYPE"].lower(),
            _memory(cells.get(f"{name}_MEMORY", "")),
            cells.get(f"{name}_LAYOUT") == "ROW_MAJOR",
        )


def _memory(text: str) -> str:
    if "DRAM" in text:
        return "dram_sharded" if "WIDTH_SHARDED" in text else "dram"
    sharded = re.search(r"(HEIGHT|WIDTH|BLOCK)_SHARDED", text)
    return sharded[0].lower() if sharded else "l1"


def number(text: str, decimal_marks: str = "") -> float | None:
    """Reads a number as a spreadsheet may have written it: 1,234 or 1.234,00 or 1,2E+03.

    A point or a comma before three digits marks thousands, unless it is among `decimal_marks`.
    """
    plain = text.replace(",", ".")
    if (grouped := _GROUPED.fullmatch(text)) and grouped["mark"] not in decimal_marks:
        plain = f"{grouped['whole'].replace(grouped['mark'], '')}.{grouped['fraction'] or 0}"
    try:
        value = float(plain)
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def read_profile(path: PathLike) -> list[Timed]:
    """Returns the launches. Signposts and the host's ops have no time on the device."""
    with open(user_path(path), "rb") as raw:
        is_wide = raw.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        file = io.TextIOWrapper(raw, "utf-16" if is_wide else "utf-8", "replace", newline="")
        try:
            rows = list(_rows(path, file))
        except csv.Error as error:
            raise _ArgumentError(f"{path} is damaged ({error}); save it again as a CSV") from None
    if not (launches := list(_timed(path, rows))):
        raise _ArgumentError(
            f"no row of {path} has a {_DURATION}; profile again with the device's profiler on"
        )
    timed_lines = {each.line for each in launches}
    lost = [each.line for each in rows if each.cores and each.line not in timed_lines]
    if lost:
        warnings.warn(
            f"launches without a {_DURATION} are left out: {len(lost):,} of them, from row "
            f"{lost[0]} on",
            stacklevel=2,
        )
    return launches


def _rows(path: PathLike, file: TextIO) -> Iterator[Timed]:
    """Yields the rows of ops, not yet timed. Files that were joined each have their own header."""
    first_line, header = _header(path, file)
    delimiter = max(",;\t", key=header.count)
    lines = itertools.chain([header.removeprefix("\ufeff")], file)
    names: list[str] = []
    for line, values in enumerate(csv.reader(lines, delimiter=delimiter), first_line):
        if line > MOST_ROWS:
            raise _ArgumentError(f"{path} has more than {MOST_ROWS:,} rows; check a part of it")
        if not names or _DURATION in values:
            names = [name.strip('\ufeff" ') for name in values]
            _check_columns(path, names)
            continue
        cells = dict(zip(names, map(str.strip, values), strict=False))
        cells = {name: text for name, text in cells.items() if text}
        # A total that was added below the rows has neither cores nor arrays.
        if _CODE in cells and ("CORE COUNT" in cells or any(map(_ARRAY.match, cells))):
            is_cut_short = any(map(_ARRAY.match, names[len(values) :]))
            yield Timed(line, cells, 0.0, is_cut_short)


def _header(path: PathLike, file: TextIO) -> tuple[int, str]:
    """Returns its line's number and its text. A title, or Excel's `sep=;`, may stand above it."""
    for line in range(1, _MOST_TITLE_LINES + 2):
        if _CODE in (text := file.readline(_LONGEST_HEADER)):
            return line, text
    raise _no_profile(path, _CODE)


def _no_profile(path: PathLike, column: str) -> _ArgumentError:
    return _ArgumentError(
        f"{path} is no profile: it has no column {column!r}; pass the ops_perf_results file of "
        "Tenstorrent's profiler, as a CSV with all its columns"
    )


def _check_columns(path: PathLike, names: Iterable[str]) -> None:
    """Raises unless they say all that a prediction depends on."""
    given = {name.removesuffix("_PAD[LOGICAL]") for name in names}
    arrays = {"INPUT_0", "OUTPUT_0", *(each[1] for each in map(_ARRAY.match, given) if each)}
    of_arrays = map("_".join, itertools.product(sorted(arrays), _OF_AN_ARRAY))
    for name in (_CODE, _DURATION, "ATTRIBUTES", "CORE COUNT", *of_arrays):
        if name not in given:
            raise _no_profile(path, name)


def _timed(path: PathLike, rows: Sequence[Timed]) -> Iterator[Timed]:
    texts = [row.cells.get(_DURATION, "") for row in rows]
    decimal_marks = "".join({each[1] for each in map(_UNGROUPED.fullmatch, texts) if each})
    for row, text in zip(rows, texts, strict=True):
        if not any(map(str.isdigit, text)):
            continue
        if (nanoseconds := number(text, decimal_marks)) is None or nanoseconds < 0:
            raise _ArgumentError(
                f"row {row.line} of {path} has {text!r:.40} as its {_DURATION}; mend it"
            )
        if nanoseconds:
            yield row._replace(nanoseconds=nanoseconds)


def device_of(launches: Sequence[Timed], name: str | None) -> Device:
    """Returns the card, with the grid that the file shows. `name` is the user's word for it."""
    stated, clock = _stated_card(launches), _clock(launches)
    card = _catalog.device(name) if name else stated or _card_with(clock)
    if card.grid is None:
        raise UnsupportedError(
            f"{card.name} is an IPU, and a profile is of a Tensix card; name one"
        )
    if stated and stated.architecture != card.architecture:
        raise _ArgumentError(
            f"the profile is of a {stated.architecture}, and {name} is a {card.architecture}; "
            "leave --device out, or name the card that ran it"
        )
    if clock and not _runs_at(card, clock):
        warnings.warn(
            f"the profile's card ran at {clock / 1e6:,.0f} MHz, and {card.name} is priced at "
            f"{card.clock_hz / 1e6:,.0f} MHz; check that it is the card that ran it",
            stacklevel=2,
        )
    chips = len({each.chip for each in launches})
    if not name and card.name == "n150" and card._links and chips > card._links.most_chips:
        card = _catalog.device("galaxy")
    return _catalog.device(card.name, grid=_grid(launches, card))


def _stated_card(launches: Sequence[Timed]) -> Device | None:
    """Returns the usual card of the architecture that the file names. An older file names none."""
    words = sorted({each.cells.get("DEVICE ARCH", "") for each in launches} - {""})
    if unknown := [word for word in words if _catalog.spelt(word) not in ("n150", "p150")]:
        raise UnsupportedError(
            f"the profile's DEVICE ARCH is {unknown[0]!r:.40}, and Tessella prices only Wormhole "
            "and Blackhole"
        )
    cards = {_catalog.device(word) for word in words}
    if len(cards) > 1:
        raise _ArgumentError(
            "the profile has rows of both Wormhole and Blackhole; check each card's rows apart"
        )
    return next(iter(cards), None)


def _clock(launches: Sequence[Timed]) -> float | None:
    """Returns the card's rate in hertz, from the firmware's times in cycles and in nanoseconds."""
    columns = ("DEVICE FW START CYCLE", "DEVICE FW END CYCLE", "DEVICE FW DURATION [ns]")
    texts = ([each.cells.get(name, "") for name in columns] for each in launches)
    whole = (map(number, each) for each in texts if "E" not in "".join(each).upper())
    rates = [(end - start) / ns * 1e9 for start, end, ns in whole if start and end and ns]
    if not rates:
        return None
    # Cycle counts that a spreadsheet has rounded give rates that disagree.
    middle = statistics.median(rates)
    agreeing = sum(abs(rate - middle) < _CLOCK_TOLERANCE * middle for rate in rates)
    return middle if 2 * agreeing > len(rates) else None


def _runs_at(card: Device, clock: float) -> bool:
    return abs(clock / card.clock_hz - 1) < _CLOCK_TOLERANCE


def _card_with(clock: float | None) -> Device:
    for card in map(_catalog.device, ("wormhole", "blackhole")):
        if clock and _runs_at(card, clock):
            return card
    raise _ArgumentError(
        "the profile does not say which card ran it, and its cycle counts do not show that; name "
        "the card, as in --device p150"
    )


def _grid(launches: Sequence[Timed], card: Device) -> tuple[int, int]:
    """It is the smallest that holds every core which the attributes name, or that took part."""
    texts = {each.cells.get("ATTRIBUTES", "") for each in launches}
    available = max(each.count_in("AVAILABLE WORKER CORE COUNT") for each in launches)
    whole_grids = (re.findall(r"'worker_grid': '[^']*\(x=(\d+);y=(\d+)\)", text) for text in texts)
    named = max(((int(x) + 1, int(y) + 1) for each in whole_grids for x, y in each), default=(0, 0))
    used = max(each.cores for each in launches)
    (columns, rows), cores = card.grid or (1, 1), available or max(used, card.num_tiles)
    most = card._largest_grid or (columns, rows)
    if math.prod(named) >= max(available, used, 1):
        if named[0] > most[0] or named[1] > most[1]:
            raise _ArgumentError(
                f"the profile has {named[0]}x{named[1]} cores, which no {card.name} has; name its "
                "card with --device"
            )
        return named
    grids = [(x, y) for x in range(1, most[0] + 1) for y in range(1, most[1] + 1)]
    if not (holding := [each for each in grids if math.prod(each) >= cores]):
        raise _ArgumentError(
            f"the profile has {cores} cores, which no {card.name} has; name its card with --device"
        )
    return min(holding, key=lambda g: (math.prod(g), abs(g[0] - columns) + abs(g[1] - rows), g[1]))
