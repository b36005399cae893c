"""The stored form of a report. Every later release must read each version whole."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

from tessella.chips import _catalog
from tessella.chips._description import Device
from tessella.clock._memory import Memory
from tessella.core._arguments import opened
from tessella.errors import _ArgumentError
from tessella.profiling._op_report import OpReport, distinct

FORMAT, VERSION = "tessella.report", 4
"""The second adds `memory` and each op's `config`, the third its `bits`, and the fourth its
`cycles_range`. The earliest that holds the whole report is written."""
_ADDED = {"config": 2, "bits": 3, "cycles_range": 4}

_FIELDS = [field.name for field in dataclasses.fields(OpReport) if not field.name.startswith("_")]
_BY_TILE = ("tile_cycles", "tile_busy_cycles", "tile_bytes")
_TEXTS = ("name", "strategy", "dtype", "bound", "basis", "scope", "source")


def encode(
    device: Device,
    cycles: int,
    ops: Sequence[OpReport],
    starts: Sequence[int] | None,
    host_ops: Sequence[str],
    memory: Memory | None,
) -> str:
    sites = distinct(ops)
    needed = (added for name, added in _ADDED.items() if any(getattr(op, name) for op, _ in sites))
    version = max([2 if memory else 1, *needed])
    fields = [name for name in _FIELDS if _ADDED.get(name, 1) <= version]
    numbers = {id(op): number for number, (op, _) in enumerate(sites)}
    stored = {
        "format": FORMAT,
        "version": version,
        "device": stored_device(device),
        "cycles": cycles,
        "seconds": cycles / device.clock_hz,
        "host_ops": host_ops,
        "ops": [{name: getattr(op, name) for name in fields} | {"calls": n} for op, n in sites],
        "order": [numbers[id(op)] for op in ops],
        "starts": starts,
    }
    return json.dumps(stored | ({} if version == 1 else {"memory": memory and vars(memory)}))


def stored_device(device: Device) -> dict[str, Any]:
    """A release that does not know `system` reads the report as that of one such chip."""
    system = {} if device._full_name == device.name else {"system": device._full_name}
    return {"name": device.name, "grid": device.grid} | system


def decode(text: str | bytes) -> dict[str, Any]:
    """The fields of a `Report`."""
    stored = opened(text, FORMAT, VERSION, "a Tessella report", "Report.to_json")
    try:
        return _fields(stored)
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise _ArgumentError(f"the report is damaged ({error!r}); write it again") from None


def _fields(stored: dict[str, Any]) -> dict[str, Any]:
    chip = stored["device"]
    device = _catalog.restored(chip.get("system", chip["name"]), chip["grid"])
    sites = dict(enumerate(_op(op, device) for op in stored["ops"]))
    ops = tuple(sites[number] for number in stored["order"])
    starts = None if stored["starts"] is None else tuple(map(_integer, stored["starts"]))
    memory = stored.get("memory") or None
    if starts is not None and len(starts) != len(ops):
        raise ValueError(f"{len(starts)} starts for {len(ops)} ops")
    return {
        "device": device,
        "cycles": _integer(stored["cycles"], least=len(ops) and 1),
        "ops": ops,
        "starts": starts,
        "host_ops": tuple(map(str, stored["host_ops"])),
        "memory": memory and Memory(**{name: _integer(size) for name, size in memory.items()}),
    }


def _op(stored: dict[str, Any], device: Device) -> OpReport:
    fields: dict[str, Any] = {name: str(stored[name]) for name in _TEXTS}
    fields["error"] = None if stored["error"] is None else float(stored["error"])
    fields["bits"] = str(stored.get("bits", ""))
    fields["emulated"] = tuple(map(str, stored["emulated"]))
    fields["config"] = {name: str(text) for name, text in stored.get("config", {}).items()}
    fields["shape"] = tuple(map(_integer, stored["shape"]))
    fields["cycles"] = _integer(stored["cycles"], least=1)
    fields["cycles_range"] = None
    if bounds := stored.get("cycles_range"):
        low, high = map(_integer, bounds)
        fields["cycles_range"] = low, high
    fields["critical_path"] = {k: _integer(v) for k, v in stored["critical_path"].items()}
    tiles = list(stored["tile_cycles"])
    if not tiles or not all(0 <= int(tile) < device.num_tiles for tile in tiles):
        raise ValueError(f"an op is not on the tiles of {device}")
    fields |= {
        name: {int(tile): _integer(stored[name][tile]) for tile in tiles} for name in _BY_TILE
    }
    return OpReport(
        **{name: _integer(stored[name]) for name in _FIELDS if name not in fields}, **fields
    )


def _integer(value: Any, least: int = 0) -> Any:
    if type(value) is not int or value < least:
        raise ValueError(f"{value!r} is not a count")
    return value
