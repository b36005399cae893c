"""Fits the per-instruction costs to silicon: first to data/micro.csv, then to data/ops.csv.

    python benchmarks/calibrate.py [--write] [--rounds N]

Each stage is a robust Gauss-Newton fit of log cycles, in which every cost is pulled toward its
sourced value. Cross-validation leaves out all rows of a source together, solves for the costs
without them from the last linearisation, and then simulates them. Their errors give the ranges.

- Each cost stays within a factor of 3 of its sourced value in tessella/chips/, and within the
  hardware's peak rates.
- The second stage starts from the stored costs, and moves only those that each take 1% off the
  loss. The rows cannot tell other values apart, and users' counts should not change for nothing.
- The loss is Cauchy's, so a row that ran another kernel has little say. A kind's say grows as the
  root of its rows, and is tripled for the five that nearly every model runs. SciPy's
  `least_squares` solves each linearised step.
"""

import argparse
import collections
import concurrent.futures
import dataclasses
import functools
import json
import multiprocessing
import pathlib

import held_out
import micro
import numpy as np
import silicon
from scipy.optimize import least_squares

import tessella as ts
from tessella.chips import _graphcore, _tenstorrent
from tessella.chips._calibration import architecture_of, calibrated
from tessella.chips._description import IpuCosts
from tessella.core._timing import programs_of, timing
from tessella.sim._engine import machine_of, time_program

ROOT = pathlib.Path(__file__).parent.parent
PULL, KNEE, WIDEST, LEAST_GAIN = 0.03, 0.1, 3.0, 0.01
"""Past the KNEE a row loses its say (Cauchy's loss), since it probably ran another kernel. No cost
moves by more than a factor of WIDEST."""
STEPS = (0.15, -0.1, 0.1)
"""How far each round moves a cost for its slope. Cycles bend, so later rounds try both sides."""
COMMON_KINDS, COMMON_SAY = ("norm", "matmul", "elementwise", "transpose", "softmax"), 3
"""Nearly every model runs these."""

TENSIX = (
    *("launch", "launch_spread", "pass_init", "unpack_rate", "page_overhead", "row_fill"),
    *("scalar_fill", "multiply_phase", "reduce_phase", "matmul_phase", "matmul_spill"),
    *("tilize_page", "pool_page", "sfpu_simple", "sfpu_rough_exp", "sfpu_flash_exp"),
    *("sfpu_column_exp", "sfpu_float32_exp", "sfpu_prepass", "sfpu_sort", "sfpu_merge"),
    *("dram_page_issue", "next_page_issue", "piece_issue", "piece_lookup", "row_issue"),
    *("dram_latency", "dram_read_rate", "dram_write_rate", "dram_crossed_rate"),
    *("queue_drain", "l1_drain", "l1_latency", "l1_rate", "write_latency", "row_read_rate"),
    *("row_write_rate", "row_neighbour_rate", "multicast_rate", "multicast_start"),
    *("multicast_receiver", "code_fetch", "dram_read_request"),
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
        **dict.fromkeys(("multicast_rate", "l1_rate"), (0, costs.noc_rate)),
        # The shortest launches that are published take 506 cycles on one core, and 788 on 64.
        "launch": (0, 300),
        "launch_spread": (0, 5),
        "code_fetch": (0, 480),  # all that a cold reduce takes to set up
        "matmul_phase": (16, np.inf),
    }


def start_of(program, device):
    (body,) = program.cohorts[0].threads.values()
    return device._costs.launch + machine_of(program, device).start(body)


class Watched:
    """Costs that note which of them are read."""

    def __init__(self, costs):
        vars(self).update(costs=costs, read=set())

    __class__ = property(lambda self: type(self.costs))

    def __getattr__(self, name):
        self.read.add(name)
        return getattr(self.costs, name)


@dataclasses.dataclass
class Case:
    device: ts.Device
    programs: list
    measured: float
    includes_launch: bool = True
    row: dict | None = None
    published_as: tuple = ()
    """The kind, the options and the extents of its longest launch."""

    def __post_init__(self):
        self._cycles(watched := Watched(self.device._costs))
        self.depends_on = watched.read

    def cycles(self, costs):
        return self._cycles(dataclasses.replace(self.device._costs, **costs))

    def _cycles(self, costs):
        device = dataclasses.replace(self.device, _costs=costs)
        programs = collections.Counter(self.programs).items()
        total = sum(time_program(program, device).cycles * count for program, count in programs)
        if self.includes_launch:
            return total
        return total - sum(start_of(program, device) for program in self.programs)


def slopes_of(costs, moved, case):
    """The logarithm of its error, and how much each of the `moved` costs changes that."""
    here = case.cycles(costs)
    others = (
        case.cycles(each) if name in case.depends_on else here for name, each in moved.items()
    )
    return [np.log(here / case.measured), *(np.log(cycles / here) for cycles in others)]


def weights_of(cases):
    """A kind's say grows as the root of its rows, so that one long sweep does not decide all."""
    kinds = [case.row and silicon.kind_of(case.row) for case in cases]
    rows = collections.Counter(kinds)
    squares = np.array([rows[k] ** -0.5 * (COMMON_SAY if k in COMMON_KINDS else 1) for k in kinds])
    return np.sqrt(squares / squares.mean())


def misfit(errors, weights, moves):
    # Not SciPy's own Cauchy loss, which would soften the pull too.
    robust = np.sign(errors) * KNEE * np.sqrt(np.log1p((errors / KNEE) ** 2))
    return np.concatenate([weights * robust, np.sqrt(PULL) * moves])


class Fit:
    """Works on the logarithms of one architecture's costs."""

    def __init__(self, architecture):
        self.start, self.names = ARCHITECTURES[architecture]
        self.origin, self.stored = (
            np.log([getattr(costs, name) for name in self.names])
            for costs in (self.start, calibrated(self.start, architecture))
        )
        low, high = np.array([limits(self.start).get(n, (0, np.inf)) for n in self.names]).T
        self.low = np.log(np.maximum(np.exp(self.origin) / WIDEST, low))
        self.high = np.log(np.minimum(np.exp(self.origin) * WIDEST, high))
        self.is_whole = {f.name: f.type is int for f in dataclasses.fields(self.start)}

    def costs(self, logs):
        values = zip(self.names, np.exp(logs).tolist(), strict=True)
        return {
            name: round(value) if self.is_whole[name] else round(value, 2) for name, value in values
        }

    def linearised(self, pool, cases, logs, step):
        """Each cost is moved only for the cases that read it."""
        moved = [self.costs(logs + step * unit) for unit in np.eye(len(logs))]
        job = functools.partial(
            slopes_of, self.costs(logs), dict(zip(self.names, moved, strict=True))
        )
        table = np.array(list(pool.map(job, cases, chunksize=4)))
        here = self.costs(logs)  # they are rounded, so a move is not quite a step
        steps = [np.log(each[n] / here[n]) for n, each in zip(self.names, moved, strict=True)]
        return table[:, 0], table[:, 1:] / steps, weights_of(cases)

    def solved(self, logs, here, slopes, weights, prior):
        def linear(new):
            return misfit(here + slopes @ (new - logs), weights, new - prior)

        return least_squares(linear, logs.clip(self.low, self.high), bounds=(self.low, self.high)).x

    def settled(self, logs, here, slopes, weights, prior):
        """Returns the stored costs, but for those that gain enough, which are freed one by one."""

        def best_with(free):
            def linear(new):
                whole = self.stored.copy()
                whole[free] = new
                return misfit(here + slopes @ (whole - logs), weights, whole - prior)

            low, high = self.low[free], self.high[free]
            return least_squares(linear, self.stored[free].clip(low, high), bounds=(low, high))

        found, free = self.stored.copy(), []
        loss = np.square(misfit(here + slopes @ (found - logs), weights, found - prior)).sum() / 2
        while others := [place for place in range(len(logs)) if place not in free]:
            tried = {place: best_with([*free, place]) for place in others}
            place = min(tried, key=lambda each: tried[each].cost)
            if tried[place].cost > loss * (1 - LEAST_GAIN):
                break
            free.append(place)
            found[free], loss = tried[place].x, tried[place].cost
        return found

    def loss(self, pool, cases, prior, logs):
        job = functools.partial(slopes_of, self.costs(logs), {})
        errors = np.ravel(list(pool.map(job, cases, chunksize=16)))
        return np.square(misfit(errors, weights_of(cases), logs - prior)).sum()

    def fitted(self, pool, cases, prior, logs, rounds, solve):
        """Returns the costs, and the last linearisation. A round that gains nothing moves none."""
        last = None
        for step in STEPS[:rounds] if cases else ():
            last = logs, *self.linearised(pool, cases, logs, step)
            solved = solve(*last, prior)
            tried = (logs + share * (solved - logs) for share in (1, 0.5, 0))
            logs = min(tried, key=functools.partial(self.loss, pool, cases, prior))
        return logs, last


def op_cases(architecture):
    for row in silicon.read_rows(silicon.OPS):
        is_fitted = silicon.kind_of(row) not in ("collective", "superseded")
        if architecture_of(ts.device(row["device"])) != architecture or not is_fitted:
            continue
        if ops := [op._request for op in silicon.launches_of(row)]:
            programs = [program for op in ops for program in programs_of(timing(op).op).launches]
            longest = timing(max(ops, key=lambda op: timing(op).cycles)).op
            published_as = longest.published_kind, longest.published_options, longest.extents
            yield Case(longest.device, programs, float(row["cycles"]), True, row, published_as)


def calibrate(pool, architecture, rounds):
    """Returns the costs, and each row's prediction by those that were fitted without its source."""
    fit = Fit(architecture)
    small = [
        Case(d, [p], *rest) for d, p, *rest in micro.cases() if architecture_of(d) == architecture
    ]
    prior, _ = fit.fitted(pool, small, fit.origin, fit.origin, len(STEPS), fit.solved)
    cases = list(op_cases(architecture))
    logs, (around, *linear) = fit.fitted(pool, cases, prior, fit.stored, rounds, fit.settled)
    sources, predictions = np.array([held_out.source_of(case.row) for case in cases]), []
    for source in np.unique(sources):
        kept = sources != source
        costs = fit.costs(fit.solved(around, *(each[kept] for each in linear), prior))
        predictions += [
            held_out.Prediction(case.row, case.device, case.cycles(costs), *case.published_as)
            for case, is_kept in zip(cases, kept, strict=True)
            if not is_kept
        ]
    return fit.costs(logs), predictions


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--write", action="store_true", help="update the package and the docs' plot"
    )
    parser.add_argument("--rounds", type=int, default=1, choices=range(1, len(STEPS) + 1))
    arguments = parser.parse_args()
    with concurrent.futures.ProcessPoolExecutor(
        mp_context=multiprocessing.get_context("spawn")
    ) as pool:
        results = {name: calibrate(pool, name, arguments.rounds) for name in ARCHITECTURES}

    for architecture, (costs, _) in results.items():
        before = calibrated(ARCHITECTURES[architecture][0], architecture)
        moved = (
            f"{n} {getattr(before, n)} -> {v}" for n, v in costs.items() if v != getattr(before, n)
        )
        print(f"{architecture}:", ", ".join(moved) or "no cost moves")
    predictions = [each for _, own in results.values() for each in own]
    print(f"\nOn rows whose source was held out:\n{held_out.table(predictions)}")
    if arguments.write:
        stored = {
            "costs": {architecture: costs for architecture, (costs, _) in results.items()},
            "compared": {name: held_out.compared(own) for name, (_, own) in results.items()},
            "ranges": held_out.ranges(predictions),
        }
        (ROOT / "tessella/chips/_calibration.json").write_text(json.dumps(stored, indent=2) + "\n")
        rows, cycles = [each.row for each in predictions], [each.cycles for each in predictions]
        silicon.save_plot(rows, cycles, ROOT / "docs/accuracy.png", "Sources held out of the fit")


if __name__ == "__main__":
    main()
