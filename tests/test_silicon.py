"""The predictions for published timings, and the script that makes them."""

import csv
import json
import pathlib
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

BENCHMARKS = pathlib.Path(__file__).parent.parent / "benchmarks"


def silicon(*arguments):
    command = [sys.executable, BENCHMARKS / "silicon.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_the_documented_errors_are_the_scripts():
    printed = silicon().splitlines()
    assert printed[-1] == "0 of 283 rows have no prediction"
    summary = "\n".join(line for line in printed if line.split()[1] in ("chip", "all"))
    assert summary in (BENCHMARKS.parent / "docs/accuracy.md").read_text()


def test_a_prediction_needs_no_measurement(tmp_path):
    with open(BENCHMARKS / "data/ops.csv", newline="") as file:
        rows = list(csv.DictReader(file))[::40]
    blind = [row | {"id": f"row {i}", "cycles": "", "notes": ""} for i, row in enumerate(rows)]
    with open(path := tmp_path / "rows.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows([*rows, *blind, rows[0] | {"op": "convolution"}])
    *known, unknown = json.loads(silicon(path, "--json"))
    predictions = [each["predicted"] for each in known]
    assert all(predictions) and predictions[: len(rows)] == predictions[len(rows) :]
    assert unknown == {"id": rows[0]["id"], "predicted": None}
