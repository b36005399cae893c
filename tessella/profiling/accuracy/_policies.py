"""The policies that `tune` chooses from: levels of precision, and a level for each scope."""

import dataclasses
import glob
import itertools
from collections.abc import Collection, Mapping

from tessella.chips._description import Device
from tessella.compiler._policy import Policy

REST = ""
"""The group of all that is in no other."""
_MOST_GROUPS = 48


def _level(weights: str, activations: str, fidelity: str | None, *, is_wide: bool) -> Policy:
    return Policy(
        weights=weights, activations=activations, math_fidelity=fidelity, fp32_accumulate=is_wide
    )


def levels(device: Device) -> tuple[list[Policy], list[Policy]]:
    """Those from plain 16 bits down, and the more accurate ones, for when that is not enough."""
    if device.family == "ipu":
        halves = [_level("float16", "float16", None, is_wide=wide) for wide in (True, False)]
        return halves, [_level("float32", "float32", None, is_wide=True)]
    # Wormhole has a fault in HiFi4 with float32 sums, and ttnn advises HiFi3 there.
    highest = "HiFi3" if device.architecture == "Wormhole" else "HiFi4"
    faster = [
        _level("bfloat16", "bfloat16", "HiFi4", is_wide=False),
        _level("bfloat8_b", "bfloat16", "HiFi2", is_wide=False),
        _level("bfloat8_b", "bfloat8_b", "LoFi", is_wide=False),
        _level("bfloat8_b", "bfloat8_b", "HiFi2", is_wide=True),
        _level("bfloat4_b", "bfloat8_b", "LoFi", is_wide=False),
    ]
    exact = (_level(each, each, highest, is_wide=True) for each in ("bfloat16", "float32"))
    return faster, [dataclasses.replace(each, approximate=False) for each in exact]


def groups_of(scopes: Collection[str]) -> list[str]:
    """The scopes, cut short until they are few enough to be measured one by one."""
    paths = [each.split("/") for each in scopes if each]
    for depth in range(max(map(len, paths), default=0), 0, -1):
        groups = list(dict.fromkeys("/".join(path[:depth]) for path in paths))
        if len(groups) <= _MOST_GROUPS or depth == 1:
            return [REST, *groups]
    return [REST]


def group_at(scope: str, groups: Collection[str]) -> str:
    """The innermost that holds it."""
    paths = itertools.accumulate(scope.split("/"), lambda outer, name: f"{outer}/{name}")
    return next((each for each in reversed(list(paths)) if each in groups), REST)


def mixed(chosen: Mapping[str, Policy]) -> Policy:
    """With an override for each group that differs from the one around it."""
    overrides = {}
    for group in sorted(chosen, key=lambda each: each.count("/")):
        around = chosen[group_at(group.rpartition("/")[0], chosen)]._stated()
        own = {name: v for name, v in chosen[group]._stated().items() if around.get(name) != v}
        if own:
            overrides[glob.escape(group)] = Policy(**own)
    return dataclasses.replace(chosen[REST], overrides=overrides)


def described(policy: Policy) -> str:
    """Returns a line of progress, which only counts the overrides."""
    whole = dataclasses.replace(policy, overrides=None)
    return f"{whole!r} with {len(policy.overrides)} overrides" if policy.overrides else repr(whole)
