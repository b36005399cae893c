"""An offloaded function is a jit whose name holds its options. Transformations keep that name."""

import re

from tessella.chips import _catalog
from tessella.core.graph._graph import Settings

_NAME = re.compile(r"tessella_offload1_([a-z0-9]+)_(\d+)x(\d+)_(\w+?)_([01])_(\d+)_end")


def function_name(settings: Settings) -> str:
    device, (columns, rows) = settings.device, settings.device.grid or (0, 0)
    options = f"{settings.math_fidelity}_{int(settings.fp32_accumulate)}_{settings.max_cores or 0}"
    return f"tessella_offload1_{device.name}_{columns}x{rows}_{options}_end"


def settings_of(function: str) -> Settings | None:
    if (match := _NAME.search(function)) is None:
        return None
    name, columns, rows, fidelity, accumulates, cores = match.groups()
    device = _catalog.device(name, grid=(int(columns), int(rows)) if int(columns) else None)
    return Settings(device, fidelity, accumulates == "1", int(cores) or None)


def without_settings(function: str) -> str:
    return _NAME.sub("shadow", function)
