"""A report's tables, as text and as HTML."""

import collections
import dataclasses
import html
import os
from collections.abc import Sequence

from tessella.chips._description import Device
from tessella.clock._memory import Memory
from tessella.profiling._op_report import OpReport, distinct, tile_totals
from tessella.profiling._table import format_cell, format_shape, format_table

_MOST_GROUPS = 12


@dataclasses.dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    align: str


Section = str | Table


def sections(
    device: Device,
    cycles: int,
    ops: Sequence[OpReport],
    host_ops: Sequence[str],
    memory: Memory | None,
) -> list[Section]:
    found: list[Section] = [
        f"{device}: {cycles:,} cycles, {cycles / device.clock_hz * 1e6:,.2f} us"
    ]
    found += [_kernels(ops) if ops else "No kernels."]
    for field in ("scope", "source"):
        if len(groups := grouped(ops, field)) > 1:
            found += [_groups(field, groups)]
    found += [_tiles(device, cycles, ops)] if ops else []
    if ops and memory:
        found += [f"Memory: {memory}.{'' if memory.fits else ' It does not fit.'}"]
    return found + ([f"Left out, as host work: {', '.join(host_ops)}"] if host_ops else [])


def grouped(ops: Sequence[OpReport], field: str) -> list[tuple[str, int, int]]:
    """Each value of the field, with its calls and their cycles, largest first."""
    calls: collections.Counter[str] = collections.Counter()
    cycles: collections.Counter[str] = collections.Counter()
    for op, count in distinct(ops):
        calls[getattr(op, field)] += count
        cycles[getattr(op, field)] += count * op.cycles
    return [(name, calls[name], total) for name, total in cycles.most_common()]


def _kernels(ops: Sequence[OpReport]) -> Table:
    equal: collections.Counter[OpReport] = collections.Counter()
    for op, calls in distinct(ops):
        equal[op] += calls
    header = (
        *("op", "shape", "dtype", "strategy", "calls", "tiles"),
        *("cycles/call", "peak bytes/tile", "bound", "basis", "bits", "critical path"),
    )
    rows = [
        (
            *(op.name, format_shape(op.shape), op.dtype, op.strategy, calls, op.num_tiles),
            *(op.cycles, op.peak_tile_bytes, op.bound, _basis(op), op.bits or "-"),
            _largest_parts(op),
        )
        for op, calls in equal.items()
    ]
    return Table(header, rows, "llllrrrrllll")


def _basis(op: OpReport) -> str:
    if op.emulated:
        return f"{op.basis}, emulated {' and '.join(op.emulated)}"
    return op.basis if op.error is None else f"{op.basis}, {op.error:.0%} error"


def _largest_parts(op: OpReport) -> str:
    parts = collections.Counter(op.critical_path).most_common(3)
    return ", ".join(f"{cause} {cycles / op.cycles:.0%}" for cause, cycles in parts)


def _groups(field: str, groups: list[tuple[str, int, int]]) -> Table:
    total, rest = sum(cycles for _, _, cycles in groups), groups[_MOST_GROUPS:]
    name_of = _short if field == "source" else str
    shown = [(name_of(name), calls, cycles) for name, calls, cycles in groups[:_MOST_GROUPS]]
    if rest:
        shown += [(f"{len(rest)} more", sum(row[1] for row in rest), sum(row[2] for row in rest))]
    rows = [(name or "-", calls, cycles, f"{cycles / total:.0%}") for name, calls, cycles in shown]
    return Table((field, "calls", "cycles", "share"), rows, "lrrr")


def _short(source: str) -> str:
    """The file, and the folder that it is in."""
    return os.sep.join(source.split(os.sep)[-2:])


def _tiles(device: Device, cycles: int, ops: Sequence[OpReport]) -> str:
    busy, memory = zip(*tile_totals(ops).values(), strict=True)
    return (
        f"Tiles: {len(busy):,} of {device.num_tiles:,} work. They compute for "
        f"{sum(busy) / len(busy) / cycles:.0%} of the time, and the busiest for "
        f"{max(busy) / cycles:.0%}. The fullest uses {max(memory) / device._usable_memory:.0%} of "
        "its memory in one launch."
    )


def as_text(parts: Sequence[Section]) -> str:
    heading, *rest = (
        format_cell(part)
        if isinstance(part, str)
        else format_table(part.header, part.rows, align=part.align)
        for part in parts
    )
    return heading + "\n" + "\n\n".join(rest)


def as_html(parts: Sequence[Section]) -> str:
    def row(cells: Sequence[object], tag: str, align: str) -> str:
        sides = ("right" if side == "r" else "left" for side in align)
        each = zip(map(_escaped, cells), sides, strict=True)
        return (
            "<tr>"
            + "".join(f'<{tag} style="text-align:{s}">{c}</{tag}>' for c, s in each)
            + "</tr>"
        )

    def section(part: Section) -> str:
        if isinstance(part, str):
            return f"<p>{_escaped(part)}</p>"
        head = row(part.header, "th", part.align)
        body = "".join(row(cells, "td", part.align) for cells in part.rows)
        return f"<table><thead>{head}</thead><tbody>{body}</tbody></table>"

    # The classes keep a notebook from reading dollar signs as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(map(section, parts))}</div>'


def _escaped(cell: object) -> str:
    return html.escape(format_cell(cell))
