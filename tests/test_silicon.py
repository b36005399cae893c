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
    "IPU": (0.02, 0.12),
    "collective": (0.07, 0.11),
    "elementwise": (0.04, 0.21),
    "matmul": (0.13, 0.55),
    "norm": (0.08, 0.19),
    "softmax": (0.31, 0.65),
    "sum": (0.17, 0.17),
    "transpose": (0.06, 0.36),
}
"""Of the error's median and 90th percentile. Lower one when a change betters it; raise none."""


def test_every_row_keeps_its_count_and_its_kind_keeps_its_accuracy():
    predictions, errors = [silicon.predict(row) for row in ROWS], collections.defaultdict(list)
    for row, predicted in zip(ROWS, predictions, strict=True):
        errors[silicon.group_of(row)].append(abs(predicted / float(row["cycles"]) - 1))
    assert errors.keys() == CEILINGS.keys()
    for kind, each in errors.items():
        assert (np.percentile(each, [50, 90]) <= CEILINGS[kind]).all(), kind

    frozen = json.loads((ROOT / "tests/released/data/silicon.json").read_text())
    assert dict(zip((row["id"] for row in ROWS), predictions, strict=True)) == frozen

    printed = silicon.error_table(ROWS, predictions).splitlines()
    assert printed[-1] == "0 of 283 rows have no prediction"
    summary = "\n".join(line for line in printed if line.split()[1] in ("chip", "all"))
    assert summary in (ROOT / "docs/accuracy.md").read_text()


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
