"""Predicts published silicon timings with the translation that `tessella check` uses.

    python benchmarks/silicon.py [CSV] [--json] [--plot FILE]
    python benchmarks/silicon.py --traces [FOLDER] [--json]

The CSV has the columns of data/ops.csv. A prediction never sees `cycles`, `ns`,
`id`, `source`, `notes` or `model`.

Where a row does not say, it assumes HiFi2 with a float32 accumulator for a norm, as tt-metal's
language models have it, HiFi2 for attention, HiFi4 or the op's default for others, and gamma in
DRAM pages. Prefill at HiFi4 has float32 sums, and with those and a mask, the exact exponential.
"""

import argparse
import collections
import csv
import json
import pathlib
import sys

import jax
import numpy as np

import tessella as ts
from tessella.checking import _arithmetic, _calls, _moves

OPS = pathlib.Path(__file__).parent / "data" / "ops.csv"
TRACES = OPS.parent / "traces"
IPU_CARDS = ("gc2", "gc200", "bow", "c600")
KINDS = {
    "elementwise": (*_calls.ELEMENTWISE, "cast"),
    "transpose": ("transpose", "transpose_hc", "transpose_cn"),
    "norm": _arithmetic.NORMS,
    "collective": _moves.COLLECTIVES,
    "matmul": ("matmul", "sparse_matmul"),
    "attention": ("sdpa", "sdpa_decode", "mla", "mla_decode"),
    "convolution": ("conv2d", "max_pool", "avg_pool"),
    "reshard": ("reshard", "to_sharded", "to_interleaved"),
    "heads": ("create_heads", "concat_heads"),
    "cache": ("update_cache", "fill_cache"),
    "tilize": ("tilize", "untilize"),
}


def read_rows(path, needed=("id", "device", "op", "shape", "dtype")):
    with open(path, newline="", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file, restval=""))
    if missing := [name for name in needed if rows and name not in rows[0]]:
        raise ValueError(f"it has no column {', '.join(missing)}; see {OPS.parent / 'README.md'}")
    return rows


def kind_of(row):
    if "kernel=superseded" in row.get("config", ""):
        return "superseded"
    return next((kind for kind, ops in KINDS.items() if row["op"] in ops), row["op"])


def launches_of(row):
    """The reports of the launches that the row is of. Empty if Tessella cannot say."""
    try:
        return _calls.launches_of(row)
    except ts.UnsupportedError as error:
        print(f"{row['op']} {row['shape']}: no prediction: {error}", file=sys.stderr)
        return []


def predict(row):
    return sum(op.cycles for op in launches_of(row)) or None


def trace_rows(folder):
    """Each trace's rows that have a shape, with their chip and their cycles, by its name."""
    traces = {}
    for trace in read_rows(pathlib.Path(folder) / "index.csv", ("file", "device")):
        rows = read_rows(pathlib.Path(folder) / trace["file"], ("op", "shape", "ns", "repeat"))
        chip, hertz = (
            {"device": trace["device"], "grid": trace["grid"]},
            ts.device(trace["device"]).clock_hz,
        )
        traces[trace["file"].removesuffix(".csv")] = [
            chip | row | {"cycles": float(row["ns"]) * hertz / 1e9} for row in rows if row["shape"]
        ]
    return traces


def replayed(rows):
    """The share of their time that has a prediction, and its ratio to what was measured."""
    times = np.array([(predict(row) or 0, row["cycles"]) for row in rows])
    times *= np.array([[int(row["repeat"])] for row in rows])
    predicted, measured = times[times[:, 0] > 0].sum(0)
    return {"priced": measured / times[:, 1].sum(), "ratio": predicted / measured}


def trace_table(replays):
    lines = (
        f"{name:34} {each['priced']:6.1%} {each['ratio']:6.2f}" for name, each in replays.items()
    )
    return "\n".join([f"{'trace':34} {'priced':>6} {'ratio':>6}", *lines])


def group_of(row):
    return "IPU" if row["device"] in IPU_CARDS else kind_of(row)


def error_table(rows, predictions):
    errors = collections.defaultdict(list)
    for row, predicted in zip(rows, predictions, strict=True):
        if predicted and row.get("cycles"):
            for key in ((kind_of(row), row["device"]), (group_of(row), "all")):
                errors[key].append(abs(predicted / float(row["cycles"]) - 1))
    lines = [f"{'kind':12} {'chip':6} {'rows':>4} {'median':>7} {'90th':>7} {'worst':>7}"]
    for (kind, chip), each in sorted(
        errors.items(), key=lambda item: (item[0][1] != "all", item[0])
    ):
        figures = " ".join(f"{value:7.1%}" for value in np.percentile(each, [50, 90, 100]))
        lines.append(f"{kind:12} {chip:6} {len(each):4} {figures}")
    return "\n".join([*lines, f"{predictions.count(None)} of {len(rows)} rows have no prediction"])


def save_plot(rows, predictions, path, title):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 5.4), layout="constrained")
    axes, points = figure.subplots(), collections.defaultdict(list)
    for row, predicted in zip(rows, predictions, strict=True):
        if predicted and row.get("cycles"):
            points[group_of(row)].append((float(row["cycles"]), predicted))
    line = np.array([2e2, 1e7])
    axes.fill_between(line, line / 1.25, line * 1.25, color="0.88", label="within 1.25x")
    for (group, each), marker in zip(sorted(points.items()), "os^DvP*Xph<>8Hd+x123", strict=False):
        axes.loglog(*zip(*each, strict=True), marker, markersize=4, alpha=0.8, label=group)
    axes.set(xlabel="measured cycles", ylabel="predicted cycles", title=title)
    axes.legend(fontsize="x-small", ncols=2)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("csv", nargs="?", default=OPS)
    parser.add_argument("--json", action="store_true", help="print each row's id and prediction")
    parser.add_argument("--plot", metavar="FILE", help="draw predicted against measured cycles")
    parser.add_argument(
        "--traces", nargs="?", const=TRACES, metavar="FOLDER", help="replay those of its index.csv"
    )
    arguments = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    try:
        rows = trace_rows(arguments.traces) if arguments.traces else read_rows(arguments.csv)
    except (OSError, ValueError, csv.Error) as error:
        parser.error(f"cannot read {arguments.traces or arguments.csv}: {error}")
    if arguments.traces:
        replays = {name: replayed(each) for name, each in rows.items()}
        print(json.dumps(replays) if arguments.json else trace_table(replays))
        return
    predictions = [predict(row) for row in rows]
    if arguments.plot:
        save_plot(rows, predictions, arguments.plot, "Tessella against silicon")
    if arguments.json:
        print(
            json.dumps(
                [{"id": r["id"], "predicted": p} for r, p in zip(rows, predictions, strict=True)]
            )
        )
    else:
        print(error_table(rows, predictions))


if __name__ == "__main__":
    main()
