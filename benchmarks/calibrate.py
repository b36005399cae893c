"""Fits the per-instruction costs to silicon: first to data/micro.csv, then to data/ops.csv.

    python benchmarks/calibrate.py [--write]

Each stage is a robust Gauss-Newton fit of log cycles, in which every cost is pulled toward where it
started. Cross-validation leaves out all rows of a shape together, solves for the costs without them
from the last linearisation, and then simulates them.
"""

import argparse
import collections
import concurrent.futures
import dataclasses
import json
import multiprocessing
import pathlib
import zlib

import micro
import numpy as np
import silicon
from scipy.optimize import least_squares

import tessella as ts
from tessella.chips import _graphcore, _tenstorrent
from tessella.chips._calibration import architecture_of
from tessella.chips._description import IpuCosts
from tessella.core._plans import plan, timing
from tessella.sim._engine import time_program

ROOT = pathlib.Path(__file__).parent.parent
FOLDS, PULL, KNEE, WIDEST = 5, 0.05, 0.15, 3.0
"""Past the KNEE a row loses its say (Cauchy's loss), since it probably ran another kernel. No cost
moves by more than a factor of WIDEST."""

TENSIX = (
    *("launch", "pass_init", "unpack_rate", "page_overhead", "row_fill", "scalar_fill"),
    *("multiply_phase", "reduce_phase", "matmul_phase", "sfpu_simple", "sfpu_exp"),
    *("sfpu_rough_exp", "dram_crossed_rate"),
    *("dram_page_issue", "piece_issue", "dram_latency", "dram_read_rate", "dram_write_rate"),
    *("dram_request", "queue_drain", "l1_latency", "l1_rate", "multicast_rate"),
)
IPU = (
    *("scaled_add_start", "gelu_start", "gelu_steps"),
    *("reduction_start", "column_steps", "reduction_stage", "amp_start", "amp_block"),
)
ARCHITECTURES = {
    "Blackhole": (_tenstorrent.BLACKHOLE, TENSIX),
    "Wormhole": (_tenstorrent.WORMHOLE, TENSIX),
    "IPU": (_graphcore.COSTS, IPU),
}


def limits(costs):
    """What the hardware allows."""
    if isinstance(costs, IpuCosts):
        return {}
    bank = (0, costs.dram_direct_rate)
    return {
        "dram_read_rate": bank,
        "dram_write_rate": bank,
        "multicast_rate": (0, costs.noc_rate),
        "queue_drain": (0, costs.dram_latency),
        "matmul_phase": (16, np.inf),
    }


@dataclasses.dataclass
class Case:
    device: ts.Device
    programs: list
    measured: float
    includes_launch: bool = True
    row: dict | None = None

    def cycles(self, costs):
        device = dataclasses.replace(
            self.device, _costs=dataclasses.replace(self.device._costs, **costs)
        )
        total = sum(time_program(program, device).cycles for program in self.programs)
        return total - (0 if self.includes_launch else device._costs.launch)


class Fit:
    """Works on the logarithms of one architecture's costs."""

    def __init__(self, architecture):
        self.start, self.names = ARCHITECTURES[architecture]
        self.origin = np.log([getattr(self.start, name) for name in self.names])
        low, high = np.array([limits(self.start).get(n, (0, np.inf)) for n in self.names]).T
        self.low = np.log(np.maximum(np.exp(self.origin) / WIDEST, low))
        self.high = np.log(np.minimum(np.exp(self.origin) * WIDEST, high))
        self.is_whole = {f.name: f.type is int for f in dataclasses.fields(self.start)}

    def costs(self, logs):
        values = zip(self.names, np.exp(logs).tolist(), strict=True)
        return {
            name: round(value) if self.is_whole[name] else round(value, 2) for name, value in values
        }

    def residuals(self, cases, logs):
        costs = self.costs(logs)
        return np.log([case.cycles(costs) / case.measured for case in cases])

    def linearised(self, cases, logs, step=0.15):
        here = self.residuals(cases, logs)
        moved = (self.residuals(cases, logs + step * unit) for unit in np.eye(len(logs)))
        return here, np.stack([(each - here) / step for each in moved], 1)

    def solved(self, logs, here, slopes, prior):
        def misfit(new):
            errors = here + slopes @ (new - logs)
            # Not SciPy's own Cauchy loss, which would soften the pull too.
            robust = np.sign(errors) * KNEE * np.sqrt(np.log1p((errors / KNEE) ** 2))
            return np.concatenate([robust, np.sqrt(PULL) * (new - prior)])

        return least_squares(misfit, logs.clip(self.low, self.high), bounds=(self.low, self.high)).x

    def fitted(self, cases, prior, rounds):
        """The costs, and the last linearisation."""
        logs, last = prior, None
        for _ in range(rounds if cases else 0):
            last = logs, *self.linearised(cases, logs)
            logs = self.solved(*last, prior)
        return logs, last


def op_cases(architecture):
    for row in silicon.read_rows(silicon.OPS):
        device = ts.device(row["device"])
        if architecture_of(device) != architecture or silicon.kind_of(row) == "collective":
            continue
        if report := silicon.report_of(row):
            programs = [p for op in report.ops for p in plan(timing(op._request).op).launches]
            yield Case(report.device, programs, float(row["cycles"]), row=row)


def fold_of(row):
    return zlib.crc32(row["shape"].lstrip("1x").encode()) % FOLDS


def calibrate(architecture):
    fit = Fit(architecture)
    small = [
        Case(d, [p], *rest) for d, p, *rest in micro.cases() if architecture_of(d) == architecture
    ]
    prior, _ = fit.fitted(small, fit.origin, rounds=3)
    cases = list(op_cases(architecture))
    logs, (around, here, slopes) = fit.fitted(cases, prior, rounds=4)
    held_out = []
    for fold in range(FOLDS):
        kept = np.array([fold_of(case.row) != fold for case in cases])
        costs = fit.costs(fit.solved(around, here[kept], slopes[kept], prior))
        held_out += [
            (c.row, c.cycles(costs)) for c, is_kept in zip(cases, kept, strict=True) if not is_kept
        ]
    return fit.costs(logs), held_out


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--write", action="store_true", help="update the package and the docs' plot"
    )
    arguments = parser.parse_args()
    with concurrent.futures.ProcessPoolExecutor(
        mp_context=multiprocessing.get_context("spawn")
    ) as pool:
        results = dict(zip(ARCHITECTURES, pool.map(calibrate, ARCHITECTURES), strict=True))

    stored = {"costs": {}, "errors": {}}
    for architecture, (costs, held_out) in results.items():
        start, errors = ARCHITECTURES[architecture][0], collections.defaultdict(list)
        print(
            f"{architecture}:",
            ", ".join(f"{n} {getattr(start, n)} -> {v}" for n, v in costs.items()),
        )
        for row, predicted in held_out:
            errors[silicon.kind_of(row)].append(abs(predicted / float(row["cycles"]) - 1))
        stored["costs"][architecture] = costs
        stored["errors"][architecture] = {
            k: round(float(np.median(e)), 3) for k, e in sorted(errors.items())
        }
    rows, predictions = map(
        list, zip(*(each for _, held_out in results.values() for each in held_out), strict=True)
    )
    print(f"\nOn shapes that were held out:\n{silicon.error_table(rows, predictions)}")
    if arguments.write:
        (ROOT / "tessella/chips/_calibration.json").write_text(json.dumps(stored, indent=2) + "\n")
        silicon.save_plot(
            rows, predictions, ROOT / "docs/accuracy.png", "Shapes held out of the fit"
        )


if __name__ == "__main__":
    main()
