"""What `benchmarks/calibrate.py` found: the fitted costs, and how far each kind of op is off."""

import dataclasses
import functools
import importlib.resources
import json
from collections.abc import Sequence
from typing import Any, TypeVar

from tessella.chips._description import Device, IpuCosts, TensixCosts

_Costs = TypeVar("_Costs", TensixCosts, IpuCosts)
_NEAR = 4
"""A factor."""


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


def known_error(device: Device, kind: str, extents: Sequence[int]) -> float | None:
    """The kind's median relative error against silicon, on shapes that were held out of the fit.

    None unless one that was compared is near in each of its extents.
    """
    compared = _results()["compared"].get(architecture_of(device), {}).get(kind, {})
    is_near = (
        all(max(a, b) <= _NEAR * min(a, b) for a, b in zip(extents, each, strict=True))
        for each in (
            tuple(map(int, text.split("x"))) for text in compared.get("extents", "").split()
        )
    )
    return float(compared["error"]) if any(is_near) else None
