"""What `benchmarks/calibrate.py` found: the fitted costs, and how far each kind of op is off."""

import dataclasses
import functools
import importlib.resources
import json
import math
from collections.abc import Iterable, Sequence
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


def is_near(extents: Sequence[int], others: Iterable[Sequence[int]]) -> bool:
    """Returns whether one of the others is near in each extent."""
    return any(
        all(max(a, b) <= _NEAR * min(a, b) for a, b in zip(extents, each, strict=True))
        for each in others
    )


def known_error(
    device: Device, kind: str, options: Sequence[str], extents: Sequence[int]
) -> float | None:
    """Returns the kind's median relative error, on rows whose source was held out of the fit.

    It is None unless a row with the same options is near.
    """
    compared = _results()["compared"].get(architecture_of(device), {}).get(kind, {})
    listed = compared.get("extents", {}).get(", ".join(options), "").split()
    others = (tuple(map(int, text.split("x"))) for text in listed)
    return float(compared["error"]) if is_near(extents, others) else None


def range_names(device: Device, kind: str, *, is_calibrated: bool) -> tuple[str, str]:
    """Returns the group of rows that gives an op its range, and one for when that is too small."""
    basis = "calibrated" if is_calibrated else "extrapolated"
    return f"{basis} {kind} on {device.family}", basis


def cycles_range(cycles: int, names: Sequence[str]) -> tuple[int, int]:
    """Returns where four in five measurements fall, by the first of those groups that is known."""
    ranges = _results()["ranges"]
    low, high = next(ranges[name] for name in names if name in ranges)
    return math.floor(cycles * low), math.ceil(cycles * high)
