"""What `benchmarks/calibrate.py` found: the fitted costs, and how far each kind of op is off."""

import dataclasses
import functools
import importlib.resources
import json
from typing import Any, TypeVar

from tessella.chips._description import Device, IpuCosts, TensixCosts

_Costs = TypeVar("_Costs", TensixCosts, IpuCosts)


@functools.cache
def _results() -> Any:
    return json.loads(
        importlib.resources.files(__package__).joinpath("_calibration.json").read_text()
    )


def calibrated(costs: _Costs, architecture: str) -> _Costs:
    return dataclasses.replace(costs, **_results()["costs"].get(architecture, {}))


def architecture_of(device: Device) -> str:
    """Every IPU has the same costs."""
    return "IPU" if device.family == "ipu" else device.architecture


def known_error(device: Device, kind: str) -> float | None:
    """The median relative error against silicon, on shapes that were held out of the fit."""
    error: float | None = _results()["errors"].get(architecture_of(device), {}).get(kind)
    return error
