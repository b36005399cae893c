"""What a report says: the answer first, and then kernels and modules by their share."""

from __future__ import annotations

import collections
import os
import textwrap
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING

from tessella.clock._memory import format_size
from tessella.profiling._modules import Launches, Module, folded
from tessella.profiling._op_report import OpReport, distinct, tile_totals
from tessella.profiling._sections import Section, Table
from tessella.profiling._table import format_shape

if TYPE_CHECKING:
    from tessella.profiling._report import Report

_ROWS_ON_A_SCREEN, _ROWS_ON_A_PAGE, _COLUMNS, _LONGEST_NAME = 8, 200, 100, 56
_FEW_LAUNCHES = 16
"""So few are listed with every column."""


def brief(report: Report) -> list[Section]:
    """It fits on a screen."""
    if not (launches := distinct(report.ops)):
        return [heading(report), "No kernels.", *_left_out(report)]
    is_small = len(report.ops) <= _FEW_LAUNCHES
    kernels = _every_column(launches, _FEW_LAUNCHES) if is_small else _kernels(launches)
    modules = _modules(launches, _ROWS_ON_A_SCREEN)
    return [heading(report), *answer(report), kernels, *modules, *_left_out(report)]


def details(report: Report) -> list[tuple[str, list[Section]]]:
    """Under their titles, for a page."""
    if not (launches := distinct(report.ops)):
        return []
    return [
        ("Modules", _modules(launches, _ROWS_ON_A_PAGE)),
        ("Kernels", [_every_column(launches, _ROWS_ON_A_PAGE), *_left_out(report)]),
        ("Source lines", [_sources(launches)]),
        ("Memory", [*[f"{report.memory}."] * bool(report.memory), _tiles(report)]),
    ]


def heading(report: Report) -> str:
    text = f"{report.device}: {report.cycles:,} cycles, {format_time(report.seconds)}"
    if not (report.ops and (bounds := report.seconds_range)):
        return text
    low, high = (format_time(float(f"{each:.2g}")) for each in bounds)
    return f"{text} (likely {_without_zeros(low)} to {_without_zeros(high)})"


def _without_zeros(time: str) -> str:
    number, unit = time.split()
    return f"{number.rstrip('0').rstrip('.')} {unit}"


def format_time(seconds: float) -> str:
    return f"{seconds * 1e3:,.2f} ms" if abs(seconds) >= 1e-3 else f"{seconds * 1e6:,.2f} us"


def answer(report: Report) -> list[Section]:
    if not (launches := distinct(report.ops)):
        return ["No kernels."]
    total = _cycles(launches)
    bits = _by(launches, lambda op: op.bits)
    known = ", ".join(f"{name} {_cycles(own) / total:.0%}" for name, own in bits.items() if name)
    gaps = max(1 - total / report.cycles, 0)
    facts = (
        _fit(report),
        f"Calibrated: {calibrated_share(report):.0%} of the kernels' cycles. "
        f"Launches: {len(report.ops):,}, with {gaps:.0%} of the time between them.",
        known and f"Bits: {known}.",
        emulation(report),
    )
    return [tuple(filter(None, facts)), _largest_costs(launches)]


def emulation(report: Report) -> str:
    lacking = " and ".join(sorted({name for op, _ in distinct(report.ops) for name in op.emulated}))
    return lacking and f"{report.device.name} has no {lacking}, which is emulated."


def calibrated_share(report: Report) -> float:
    launches = distinct(report.ops)
    known = [(op, calls) for op, calls in launches if op.basis == "calibrated"]
    return _cycles(known) / (_cycles(launches) or 1)


def largest_kernel(report: Report) -> str:
    launches = distinct(report.ops)
    for name, own in _by(launches, lambda op: op.name).items():
        return f"{name} {_share(_cycles(own), _cycles(launches))}, bound by {_causes(own)[0][0]}"
    return "-"


def grouped(ops: Sequence[OpReport], field: str) -> dict[str, int]:
    """The cycles for each value of the field, largest first."""
    groups = _by(distinct(ops), lambda op: getattr(op, field))
    return {str(name): _cycles(own) for name, own in groups.items()}


def _by(launches: Launches, key: Callable[[OpReport], Hashable]) -> dict[Hashable, Launches]:
    groups = collections.defaultdict(list)
    for op, calls in launches:
        groups[key(op)].append((op, calls))
    return dict(sorted(groups.items(), key=lambda item: -_cycles(item[1])))


def _cycles(launches: Launches) -> int:
    return sum(op.cycles * calls for op, calls in launches)


def _calls(launches: Launches) -> int:
    return sum(calls for _, calls in launches)


def _share(part: int, total: int) -> str:
    return f"{part / total:.0%}" if part >= total / 100 else "<1%"


def _fit(report: Report) -> str:
    if not (memory := report.memory):
        return ""
    pairs = ("DRAM", memory.dram, memory.dram_capacity), ("a tile", memory.l1, memory.l1_capacity)
    used = (f"{format_size(a)} of {format_size(b)} in {name}" for name, a, b in pairs if b)
    return f"{'It fits' if memory.fits else 'It does not fit'}: {', and '.join(used)}."


def _causes(launches: Launches) -> list[tuple[str, int]]:
    causes: collections.Counter[str] = collections.Counter()
    for op, calls in launches:
        causes.update({cause: cycles * calls for cause, cycles in op.critical_path.items()})
    return causes.most_common() or [(launches[0][0].bound, _cycles(launches))]


def _bound(launches: Launches, most: int) -> str:
    total = _cycles(launches)
    return ", ".join(f"{name} {cycles / total:.0%}" for name, cycles in _causes(launches)[:most])


def _short(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else "..." + name[3 - _LONGEST_NAME :]


def _trunk(root: Module) -> Module:
    """The innermost module that holds every launch."""
    while len(root.children) == 1 and root.children[0].cycles == root.cycles:
        root = root.children[0]
    return root


def _largest_costs(launches: Launches) -> Table:
    """Each is a kernel in a module, with the layers that are alike."""
    root, total = folded(launches), _cycles(launches)
    skipped = min(len(_trunk(root).path), 1)  # the model's own name says nothing
    paths = {id(op): each.path for each in root.walk() for op, _ in each.launches}
    costs = _by(launches, lambda op: (op.name, op.shape, paths[id(op)]))
    rows = []
    for own in list(costs.values())[:3]:
        op = own[0][0]
        where = "/".join(paths[id(op)][skipped:] or paths[id(op)]) or _file(op.source) or "-"
        kernel = f"{op.name} {format_shape(op.shape)}"
        rows.append((_share(_cycles(own), total), kernel, _short(where), _bound(own, 2)))
    return Table(("share", "largest costs", "where", "bound by"), rows, "rlll")


def _with_rest(
    groups: Sequence[Launches], most: int, row: Callable[[Launches], Sequence[object]], total: int
) -> list[Sequence[object]]:
    shown = groups if len(groups) <= most else groups[: most - 1]
    rows: list[Sequence[object]] = [(_share(_cycles(own), total), *row(own)) for own in shown]
    if rest := groups[len(shown) :]:
        share = _share(sum(map(_cycles, rest)), total)
        rows.append((share, f"{len(rest)} more", *[""] * (len(rows[0]) - 2)))
    return rows


def _kernels(launches: Launches) -> Table:
    def row(own: Launches) -> Sequence[object]:
        op, bases = own[0][0], {op.basis for op, _ in own}
        basis = "partly calibrated" if len(bases) > 1 else op.basis
        return op.name, format_shape(op.shape), op.dtype, _calls(own), _causes(own)[0][0], basis

    groups = list(_by(launches, lambda op: (op.name, op.shape, op.dtype)).values())
    rows = _with_rest(groups, _ROWS_ON_A_SCREEN, row, _cycles(launches))
    return Table(("share", "kernel", "shape", "dtype", "calls", "bound", "basis"), rows, "rlllrll")


def _every_column(launches: Launches, most: int) -> Table:
    def row(own: Launches) -> Sequence[object]:
        op = own[0][0]
        basis = op.basis if op.error is None else f"{op.basis}, {op.error:.0%} error"
        return (
            *(op.name, format_shape(op.shape), op.dtype, op.strategy, _calls(own), op.num_tiles),
            *(op.cycles, op.peak_tile_bytes, op.bound, basis),
        )

    header = "share", "kernel", "shape", "dtype", "strategy", "calls", "tiles", "cycles/call"
    rows = _with_rest(list(_by(launches, lambda op: op).values()), most, row, _cycles(launches))
    return Table((*header, "bytes/tile", "bound", "basis"), rows, "rllllrrrrll")


def _modules(launches: Launches, most: int) -> list[Section]:
    """The largest, as a tree. A module is never smaller than its child, so none is an orphan."""
    trunk = _trunk(folded(launches))
    _, *modules = trunk.walk()
    largest = set(sorted(modules, key=lambda each: -each.cycles)[:most])
    rows = [
        (
            _share(each.cycles, trunk.cycles),
            "  " * (len(each.path) - len(trunk.path) - 1) + _short(each.path[-1]),
            *(_calls(each.launches), each.cycles, _causes(each.launches)[0][0]),
        )
        for each in modules
        if each in largest
    ]
    title = _short(f"module of {'/'.join(trunk.path)}") if trunk.path else "module"
    return [Table(("share", title, "launches", "cycles", "bound"), rows, "rlrrl")] if rows else []


def _sources(launches: Launches) -> Table:
    groups = list(_by(launches, lambda op: op.source).values())

    def row(own: Launches) -> Sequence[object]:
        return _file(own[0][0].source) or "-", _calls(own), _cycles(own)

    rows = _with_rest(groups, 2 * _ROWS_ON_A_SCREEN, row, _cycles(launches))
    return Table(("share", "line", "launches", "cycles"), rows, "rlrr")


def _file(source: str) -> str:
    return os.path.basename(source)


def _left_out(report: Report) -> list[Section]:
    text = f"Left out, as host work: {', '.join(report.host_ops)}"
    return [tuple(textwrap.wrap(text, _COLUMNS))] if report.host_ops else []


def _tiles(report: Report) -> str:
    device, cycles = report.device, report.cycles
    busy, memory = zip(*tile_totals(report.ops).values(), strict=True)
    return (
        f"{len(busy):,} of {device.num_tiles:,} tiles work. They compute for "
        f"{sum(busy) / len(busy) / cycles:.0%} of the time, and the busiest for "
        f"{max(busy) / cycles:.0%}. The fullest uses {max(memory) / device._usable_memory:.0%} of "
        "its memory in one launch."
    )
