"""The predictions for published timings, and the script that makes them."""

import collections
import csv
import json
import pathlib
import subprocess
import sys

import numpy as np
import pytest
import silicon

ROOT = pathlib.Path(__file__).parent.parent
ROWS = silicon.read_rows(silicon.OPS)
CEILINGS = {
    "IPU": (0.02, 0.11),
    "attention": (0.07, 0.16),
    "cache": (0.1, 0.21),
    "collective": (0.14, 0.39),
    "concat": (0.1, 0.4),
    "convolution": (0.07, 0.17),
    "elementwise": (0.05, 0.26),
    "embedding": (0.22, 0.32),
    "group_norm": (0.15, 0.48),
    "halo": (0.19, 0.59),
    "heads": (0.06, 0.27),
    "matmul": (0.09, 0.36),
    "norm": (0.09, 0.23),
    "reshard": (0.19, 0.58),
    "rotary": (0.11, 0.56),
    "softmax": (0.05, 0.55),
    "sum": (0.03, 0.03),
    "superseded": (0.45, 0.7),
    "tilize": (0.09, 0.25),
    "topk": (0.02, 0.23),
    "transpose": (0.04, 0.31),
    "upsample": (0.05, 0.05),
}
"""Of the error's median and 90th percentile. Lower one when a change betters it; raise none for the
same rows."""
CEILINGS_WITHOUT_CONFIGS = {
    "IPU": (0.02, 0.11),
    "collective": (0.08, 0.17),
    "elementwise": (0.04, 0.24),
    "matmul": (0.12, 0.54),
    "norm": (0.07, 0.19),
    "softmax": (0.3, 0.62),
    "sum": (0.03, 0.03),
    "superseded": (0.41, 0.56),
    "transpose": (0.04, 0.31),
}
"""The same for the 283 rows that say nothing of the kernel's program config."""


def assert_under(ceilings, predicted_rows):
    errors = collections.defaultdict(list)
    for row, predicted in predicted_rows:
        errors[silicon.group_of(row)].append(abs(predicted / float(row["cycles"]) - 1))
    assert errors.keys() == ceilings.keys()
    for kind, each in errors.items():
        assert (np.percentile(each, [50, 90]) <= ceilings[kind]).all(), kind


@pytest.mark.extended
def test_every_row_keeps_its_count_and_its_kind_keeps_its_accuracy():
    predictions = [silicon.predict(row) for row in ROWS]
    pairs = list(zip(ROWS, predictions, strict=True))
    assert_under(CEILINGS, pairs)
    assert_under(
        CEILINGS_WITHOUT_CONFIGS, [p for p in pairs if p[0]["id"][:3] not in ("tt2", "tt4")]
    )

    frozen = json.loads((ROOT / "tests/released/data/silicon.json").read_text())
    assert dict(zip((row["id"] for row in ROWS), predictions, strict=True)) == frozen

    printed = silicon.error_table(ROWS, predictions).splitlines()
    assert printed[-1] == "0 of 841 rows have no prediction"
    summary = "\n".join(line for line in printed if line.split()[1] in ("chip", "all"))
    assert summary in (ROOT / "docs/accuracy.md").read_text()


def test_upsampling_is_near_its_one_timing_but_not_called_calibrated():
    (row,) = (each for each in ROWS if silicon.group_of(each) == "upsample")
    (launch,) = silicon.launches_of(row)
    assert (launch.name, launch.basis) == ("upsample", "extrapolated")
    assert launch.cycles == pytest.approx(float(row["cycles"]), rel=0.1)


@pytest.mark.extended
def test_the_traces_total_what_silicon_took():
    traces = silicon.trace_rows(silicon.TRACES)
    replays = {name: silicon.replayed(rows) for name, rows in traces.items()}
    assert len(replays) == 9
    for name, replay in replays.items():
        assert replay["priced"] >= 0.9 and 0.85 <= replay["ratio"] <= 1.15, name
    assert silicon.trace_table(replays) in (ROOT / "docs/accuracy.md").read_text()


@pytest.mark.extended
def test_a_prediction_needs_no_measurement(tmp_path):
    rows = ROWS[::40]
    blind = [row | {"id": f"row {i}", "cycles": "", "notes": ""} for i, row in enumerate(rows)]
    with open(path := tmp_path / "rows.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows([*rows, *blind, rows[0] | {"op": "convolution"}])
    command = [sys.executable, silicon.__file__, path, "--json"]
    *known, unknown = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    predictions = [each["predicted"] for each in known]
    assert all(predictions) and predictions[: len(rows)] == predictions[len(rows) :]
    assert unknown == {"id": rows[0]["id"], "predicted": None}
