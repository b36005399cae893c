"""Predict each row of a real card's profile, and say how far off the predictions are."""

import argparse
import collections
from collections.abc import Iterable, Sequence
from typing import Any

from tessella.checking._calls import launches_of
from tessella.checking._op_codes import row_of
from tessella.checking._profiler_file import Timed, device_of, read_profile
from tessella.chips._description import Device
from tessella.errors import UnsupportedError
from tessella.profiling._summary import format_time
from tessella.profiling._table import format_cell, format_table

_WORST_ROWS, _KINDS, _LONGEST_REASON = 8, 12, 70
_Row = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE.csv", help="an ops_perf_results file")
    parser.add_argument(
        "--device", help="the card that ran it (default: an n150 or a p150, as the file shows)"
    )


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    launches = read_profile(arguments.file)
    device = device_of(launches, arguments.device)
    rows = [_checked(each, device) for each in launches]
    priced = [row for row in rows if row["predicted_ns"]]
    total = _measured(rows)
    return {
        "device": device.name,
        "grid": device.grid,
        "chips": len({row["chip"] for row in rows}),
        "measured_ns": total,
        "ratio": _predicted(priced) / _measured(priced) if priced else None,
        "priced": _measured(priced) / total,
        "in_range": _measured(row for row in priced if row["in_range"]) / total,
        "rows": rows,
    }


def _checked(timed: Timed, device: Device) -> _Row:
    known = {"row": timed.line, "op": timed.code, "chip": timed.chip}
    known |= {"measured_ns": timed.nanoseconds}
    try:
        fields = row_of(timed, device)
        ops = launches_of(fields)
    except UnsupportedError as error:
        unknown = dict.fromkeys(("shape", "predicted_ns", "range_ns", "in_range", "basis"))
        return known | unknown | {"unpriced": str(error)}
    cycles = zip(*((op.cycles, *(op.cycles_range or ())) for op in ops), strict=True)
    predicted, low, high = (sum(each) * 1e9 / device.clock_hz for each in cycles)
    return known | {
        "shape": fields["shape"],
        "predicted_ns": predicted,
        "range_ns": (low, high),
        "in_range": low <= timed.nanoseconds <= high,
        "basis": max(op.basis for op in ops),  # the less certain of the two
        "unpriced": None,
    }


def _measured(rows: Iterable[_Row]) -> float:
    return float(sum(row["measured_ns"] for row in rows))


def _predicted(rows: Iterable[_Row]) -> float:
    return float(sum(row["predicted_ns"] for row in rows))


def _grouped(rows: Iterable[_Row], *keys: str) -> list[list[_Row]]:
    """Returns the rows that agree in those keys, from the most time to the least."""
    groups = collections.defaultdict(list)
    for row in rows:
        groups[tuple(row[key] for key in keys)].append(row)
    return sorted(groups.values(), key=lambda each: -_measured(each))


def describe(result: dict[str, Any], arguments: argparse.Namespace) -> str:
    rows, chips, total = result["rows"], result["chips"], result["measured_ns"]
    priced = [row for row in rows if row["predicted_ns"]]

    def time(nanoseconds: float) -> str:
        return format_time(nanoseconds / chips / 1e9)

    def compared(own: Sequence[_Row]) -> tuple[str, ...]:
        measured, predicted = _measured(own), _predicted(own)
        return time(measured), time(predicted), f"{predicted / measured:.2f}"

    columns, lines = result["grid"]
    card = f"{result['device']} with {columns}x{lines} cores"
    card += f", the mean of {chips} chips" * (chips > 1)
    parts = [f"{card}: {time(total)} measured in {len(rows):,} launches, and none is priced."]
    if priced:
        measured, predicted, ratio = compared(priced)
        alike = _grouped(priced, "op", "shape", "predicted_ns")
        worst = sorted(alike, key=lambda own: -abs(_predicted(own) - _measured(own)))
        parts = [
            f"{card}: predicted {predicted} against {measured} measured, a ratio of {ratio}.\n"
            f"Priced: {result['priced']:.0%} of the {time(total)} in {len(rows):,} launches. "
            f"Within its range: {result['in_range']:.0%} of that time.",
            format_table(
                (
                    "worst rows",
                    "op",
                    "shape",
                    "launches",
                    "measured",
                    "predicted",
                    "ratio",
                    "basis",
                ),
                [
                    (
                        *(own[0][key] for key in ("row", "op", "shape")),
                        len(own),
                        *compared(own),
                        own[0]["basis"],
                    )
                    for own in worst[:_WORST_ROWS]
                ],
                align="rllrrrrl",
            ),
            format_table(
                ("share", "op", "launches", "measured", "predicted", "ratio"),
                [
                    (f"{_measured(own) / total:.1%}", own[0]["op"], len(own), *compared(own))
                    for own in _grouped(priced, "op")[:_KINDS]
                ],
                align="rlrrrr",
            ),
        ]
    if unpriced := _grouped((row for row in rows if row["unpriced"]), "op", "unpriced"):
        table = [
            (f"{_measured(own) / total:.1%}", own[0]["op"], len(own), _short(own[0]["unpriced"]))
            for own in unpriced[:_WORST_ROWS]
        ]
        parts.append(format_table(("share", "not priced", "launches", "why"), table, align="rlrl"))
    return "\n\n".join(parts)


def _short(reason: str) -> str:
    text = format_cell(reason.partition(";")[0])
    return text if len(text) <= _LONGEST_REASON else text[: _LONGEST_REASON - 3] + "..."
