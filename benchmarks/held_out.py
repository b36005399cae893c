"""What the rows say when each is predicted without its source: the errors, and the ranges."""

import collections
import re
from typing import NamedTuple

import numpy as np
import silicon

from tessella import Device
from tessella.chips._calibration import architecture_of, is_near, range_names

LEAST_ROWS, LEAST_SOURCES = 20, 4
"""A smaller group shares the range of all rows with its basis."""


class Prediction(NamedTuple):
    row: dict
    device: Device
    cycles: int
    kind: str
    options: tuple
    extents: tuple

    @property
    def source(self):
        return source_of(self.row)

    @property
    def measured(self):
        """The measurement, as a multiple of the prediction."""
        return float(self.row["cycles"]) / self.cycles


def source_of(row):
    """Returns a name that rows share if they may share a fault.

    That is their repository, or within the vendor's large ones, their model's folder or their file.
    A thread and a paper are sources of their own.
    """
    text = re.sub(r"^https://github.com/|/blob/\w+(?=/)|@\w+| Table.*", "", row["source"])
    owner, name, *path = *re.split("[/:]", text), ""
    if name == "tt-perf-report":  # two of its files are traces of one model
        return re.sub("bh20_oft.*|ops_perf_results_2025_09_18.*", "oft", path[2])
    if name not in ("tt-metal", "polaris"):
        return f"{owner}/{name}"
    folders = [each for each in path if each not in ("blackhole", "wormhole")]
    return "/".join([name, *(folders[:3] if folders[0] == "models" else folders)])


def groups_of(predictions):
    """Returns the names of each one's range, by the basis that the other sources would give it."""
    alike = collections.defaultdict(list)
    keys = [(architecture_of(each.device), each.kind, each.options) for each in predictions]
    for key, each in zip(keys, predictions, strict=True):
        alike[key].append((each.source, each.extents))
    names = []
    for key, each in zip(keys, predictions, strict=True):
        others = (extents for source, extents in alike[key] if source != each.source)
        is_calibrated = bool(each.kind) and is_near(each.extents, others)
        names.append(range_names(each.device, each.kind, is_calibrated=is_calibrated))
    return names


def ranges(predictions, groups=None):
    """Returns each group's range, as multiples of a prediction. It always holds the prediction."""
    members = collections.defaultdict(list)
    for each, (own, _) in zip(predictions, groups := groups or groups_of(predictions), strict=True):
        members[own].append(each)
    large = {
        name: own
        for name, own in members.items()
        if len(own) >= LEAST_ROWS and len({each.source for each in own}) >= LEAST_SOURCES
    }
    for each, (own, shared) in zip(predictions, groups, strict=True):
        if own not in large:
            large.setdefault(shared, []).append(each)
    found = {}
    for name, own in sorted(large.items()):
        # Weibull's quantiles are those that a further measurement passes with that chance.
        low, high = np.quantile([each.measured for each in own], [0.1, 0.9], method="weibull")
        found[name] = round(min(float(low), 1), 2), round(max(float(high), 1), 2)
    usual = found.get("calibrated", (1, 1))
    for name in [each for each in found if each.startswith("extrapolated")]:
        # Less is known of these, so their range is no narrower.
        sure = found.get(name.replace("extrapolated", "calibrated"), usual)
        found[name] = min(found[name][0], sure[0]), max(found[name][1], sure[1])
    return found


def are_in_range(predictions):
    """Returns whether each falls in the range that the other sources' rows give it."""
    groups, sources = groups_of(predictions), np.array([each.source for each in predictions])
    inside = np.zeros(len(predictions), bool)
    for source in np.unique(sources):
        others = np.flatnonzero(sources != source)
        known = ranges([predictions[i] for i in others], [groups[i] for i in others])
        for place in np.flatnonzero(sources == source):
            low, high = next(known[name] for name in groups[place] if name in known)
            inside[place] = low <= predictions[place].measured <= high
    return inside


def compared(predictions):
    """Returns each kind's median error, and the extents of its rows for each set of options."""
    kinds = collections.defaultdict(list)
    for each in predictions:
        kinds[each.kind].append(each)

    def described(own):
        extents = collections.defaultdict(set)
        for each in own:
            extents[", ".join(each.options)].add("x".join(map(str, each.extents)))
        error = np.median([abs(1 / each.measured - 1) for each in own])
        listed = {options: " ".join(sorted(extents[options])) for options in sorted(extents)}
        return {"error": round(float(error), 3), "extents": listed}

    return {kind: described(kinds[kind]) for kind in sorted(filter(None, kinds))}


def table(predictions):
    groups = collections.defaultdict(list)
    for each, is_inside in zip(predictions, are_in_range(predictions), strict=True):
        for name in (silicon.group_of(each.row), "all"):
            groups[name].append((abs(1 / each.measured - 1), is_inside, each.source))
    lines = [f"{'kind':12} {'rows':>4} {'sources':>7} {'median':>7} {'90th':>7} {'in range':>8}"]
    for name in sorted(groups, key=lambda name: (name == "all", -len(groups[name]))):
        errors, inside, sources = zip(*groups[name], strict=True)
        figures = " ".join(f"{value:7.1%}" for value in np.percentile(errors, [50, 90]))
        lines.append(
            f"{name:12} {len(errors):4} {len(set(sources)):7} {figures} {np.mean(inside):8.0%}"
        )
    return "\n".join(lines)
