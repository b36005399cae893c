"""The ranges come from the other sources' rows alone."""

import held_out
import numpy as np
import pytest

import tessella as ts


def predictions(source, ratios, options=()):
    rows = ({"source": f"{source}/timings:ops.csv", "cycles": 100 * each} for each in ratios)
    return [
        held_out.Prediction(row, ts.device("n150"), 100, "matmul", options, (8,)) for row in rows
    ]


def test_a_source_is_judged_by_the_others():
    usual = [each for name in "abcd" for each in predictions(name, np.linspace(0.8, 1.2, 21))]
    slow = predictions("e", [3] * 50)
    inside = held_out.are_in_range(usual + slow)
    assert not inside[len(usual) :].any()
    assert held_out.ranges(usual) == {"calibrated matmul on tensix": (0.83, 1.17)}  # 8.5th of 84


def test_rows_with_options_that_no_other_source_has_are_extrapolated():
    rows = predictions("a", [1]) + predictions("b", [1]) + predictions("b", [1], ("float32",))
    assert [basis for _, basis in held_out.groups_of(rows)] == [*["calibrated"] * 2, "extrapolated"]


@pytest.mark.parametrize(
    "sources",
    [
        ("o/r:a.csv", "https://github.com/o/r/blob/0123abc/b.json"),
        ("t/tt-metal:models/demos/blackhole/m/a.csv@01", "t/tt-metal:models/demos/m/doc/b.md"),
    ],
)
def test_the_files_of_one_model_are_one_source(sources):
    assert len({held_out.source_of({"source": each}) for each in sources}) == 1
