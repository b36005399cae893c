"""An offloaded function is a jit whose name holds its options. Transformations keep that name."""

import dataclasses
import re

from tessella.chips import _catalog
from tessella.chips._description import Device

_NAME = re.compile(r"tessella_offload1_([a-z0-9]+)_(\d+)x(\d+)_(\w+?)_([01])_(\d+)_end")


@dataclasses.dataclass(frozen=True)
class Scope:
    device: Device
    math_fidelity: str
    fp32_accumulate: bool
    max_cores: int | None

    @property
    def name(self) -> str:
        columns, rows = self.device.grid or (0, 0)
        options = f"{self.math_fidelity}_{int(self.fp32_accumulate)}_{self.max_cores or 0}"
        return f"tessella_offload1_{self.device.name}_{columns}x{rows}_{options}_end"


def scope_of(function_name: str) -> Scope | None:
    if (match := _NAME.search(function_name)) is None:
        return None
    name, columns, rows, fidelity, accumulates, cores = match.groups()
    device = _catalog.device(name, grid=(int(columns), int(rows)) if int(columns) else None)
    return Scope(device, fidelity, accumulates == "1", int(cores) or None)


def without_scope(function_name: str) -> str:
    return _NAME.sub("shadow", function_name)
