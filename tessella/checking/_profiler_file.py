"""Reads the `ops_perf_results` files of Tenstorrent's profiler."""

import csv
import math
import re
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tessella._files import PathLike, user_path
from tessella.checking._row import Shape
from tessella.chips import _catalog
from tessella.chips._description import Device
from tessella.errors import UnsupportedError, _ArgumentError

MOST_ROWS = 1_000_000
_LONGEST_HEADER = 2**16
_CODE, _DURATION = "OP CODE", "DEVICE KERNEL DURATION [ns]"
_ATTRIBUTE = re.compile(r"'(\w+)': '([^']*)'")
_SIZE = re.compile(r"(\d+)(?:[.,]0+)?(?:\[(\d+)\])?")
_THOUSANDS = re.compile(r"\d{1,3}(?:[^\dE]\d{3})+")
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

    @property
    def code(self) -> str:
        return self.cells[_CODE]

    @property
    def chip(self) -> int:
        return int(number(self.cells.get("DEVICE ID", "")) or 0)

    @property
    def cores(self) -> int:
        return int(number(self.cells.get("CORE COUNT", "")) or 0)

    def attributes(self) -> dict[str, str]:
        """Older files end some of the names with an underscore, which is left out."""
        found = _ATTRIBUTE.findall(self.cells.get("ATTRIBUTES", ""))
        return {name.rstrip("_"): text for name, text in found}

    def arrays(self, side: str) -> list[Operand]:
        """Returns its `INPUT`s or its `OUTPUT`s, without the optional ones that it lacks."""
        names = (
            name.removesuffix("_DATATYPE") for name in self.cells if name.endswith("_DATATYPE")
        )
        given = (name for name in names if self.cells[f"{name}_DATATYPE"])
        return [self._array(name) for name in given if name.startswith(side)]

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


def number(text: str) -> float | None:
    """Reads a whole number as a spreadsheet may have written it: 1,234 or 1.234 or 1,2E+03."""
    plain = re.sub(r"\D", "", text) if _THOUSANDS.fullmatch(text) else text.replace(",", ".")
    try:
        value = float(plain)
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def read_profile(path: PathLike) -> list[Timed]:
    """Returns the launches. Signposts and the host's ops have no time on the device."""
    with open(user_path(path), encoding="utf-8-sig", errors="replace", newline="") as file:
        header = file.readline(_LONGEST_HEADER)
        if missing := [name for name in (_CODE, _DURATION, "INPUT_0_") if name not in header]:
            raise _ArgumentError(
                f"{path} is no profile: it has no column {missing[0].rstrip('_')!r}; pass the "
                "ops_perf_results file of Tenstorrent's profiler, as a CSV in UTF-8"
            )
        try:
            delimiter = csv.Sniffer().sniff(header, ",;\t").delimiter
            names = [name.strip() for name in next(csv.reader([header], delimiter=delimiter))]
            launches = list(_launches(path, names, csv.reader(file, delimiter=delimiter)))
        except csv.Error as error:
            raise _ArgumentError(f"{path} is damaged ({error}); save it again as a CSV") from None
    if not launches:
        raise _ArgumentError(
            f"no row of {path} has a {_DURATION}; profile again with the device's profiler on"
        )
    return launches


def _launches(path: PathLike, names: Sequence[str], rows: Iterator[list[str]]) -> Iterator[Timed]:
    for line, values in enumerate(rows, 2):
        if line > MOST_ROWS:
            raise _ArgumentError(f"{path} has more than {MOST_ROWS:,} rows; check a part of it")
        cells = {name: text.strip() for name, text in zip(names, values, strict=False) if text}
        text = cells.get(_DURATION, "")
        if _CODE not in cells or not any(map(str.isdigit, text)):
            continue
        if (nanoseconds := number(text)) is None or nanoseconds < 0:
            raise _ArgumentError(
                f"row {line} of {path} has {text!r:.40} as its {_DURATION}; mend it"
            )
        if nanoseconds:
            yield Timed(line, cells, nanoseconds)


def device_of(launches: Sequence[Timed], name: str | None) -> Device:
    """Returns the card, with the grid that the file shows. `name` is the user's word for it."""
    stated = {each.cells.get("DEVICE ARCH") for each in launches} - {None}
    card = _catalog.device(name or min(filter(None, stated), default=None) or _by_clock(launches))
    if card.grid is None:
        raise UnsupportedError(
            f"{card.name} is an IPU, and a profile is of a Tensix card; name one"
        )
    for architecture in filter(None, stated):
        if (own := _catalog.device(architecture)).architecture != card.architecture:
            raise _ArgumentError(
                f"the profile is of a {own.architecture}, and {card.name} is a "
                f"{card.architecture}; leave --device out, or name the card that ran it"
            )
    return _catalog.device(card.name, grid=_grid(launches, card))


def _by_clock(launches: Sequence[Timed]) -> str:
    """An older file names no architecture, but gives its firmware's time in cycles as well."""
    columns = ("DEVICE FW START CYCLE", "DEVICE FW END CYCLE", "DEVICE FW DURATION [ns]")
    texts = ([each.cells.get(name, "") for name in columns] for each in launches)
    whole = (map(number, each) for each in texts if "E" not in "".join(each).upper())
    rates = [(end - start) / ns * 1e9 for start, end, ns in whole if start and end and ns]
    for name in ("wormhole", "blackhole") if rates else ():
        if abs(statistics.median(rates) / _catalog.device(name).clock_hz - 1) < _CLOCK_TOLERANCE:
            return name
    raise _ArgumentError(
        "the profile does not say which card ran it, and has no whole cycle counts that show its "
        "clock; name the card, as in --device p150"
    )


def _grid(launches: Sequence[Timed], card: Device) -> tuple[int, int]:
    """It is the smallest that holds every core which the attributes name, or that took part."""
    texts = {each.cells.get("ATTRIBUTES", "") for each in launches}
    column = "AVAILABLE WORKER CORE COUNT"
    available = max(int(number(each.cells.get(column, "")) or 0) for each in launches)
    whole_grids = (re.findall(r"'worker_grid': '[^']*\(x=(\d+);y=(\d+)\)", text) for text in texts)
    named = max(((int(x) + 1, int(y) + 1) for each in whole_grids for x, y in each), default=(0, 0))
    used = max(each.cores for each in launches)
    if math.prod(named) >= max(available, used, 1):
        return named
    (columns, rows), cores = card.grid or (1, 1), available or max(used, card.num_tiles)
    most = card._largest_grid or (columns, rows)
    grids = [(x, y) for x in range(1, most[0] + 1) for y in range(1, most[1] + 1)]
    if not (holding := [each for each in grids if math.prod(each) >= cores]):
        raise _ArgumentError(
            f"the profile has {cores} cores, which no {card.name} has; name its card with --device"
        )
    return min(holding, key=lambda g: (math.prod(g), abs(g[0] - columns) + abs(g[1] - rows), g[1]))
