"""What a type checker, and so an editor, knows of a call."""

import inspect
import re

import pytest
from mypy import api

import tessella as ts

from support import DATA, normal

NORMS = ("layer_norm", "rms_norm", "residual_layer_norm", "residual_rms_norm")
PROGRAM = """
from typing import assert_type
import jax, numpy as np
import tessella as ts
from tessella.precision import Quantized, Quantizer

def calls(x: jax.Array, tiled: ts.TileShardedArray, grid: ts.GridShardedArray) -> None:
    assert_type(ts.layer_norm(x, x, x, eps=1e-6, strategy="rows"), jax.Array)
    assert_type(ts.rms_norm(np.ones(3)), jax.Array)
    assert_type(ts.rms_norm(tiled, x), ts.TileShardedArray)
    assert_type(ts.layer_norm(grid, memory_config=ts.L1_MEMORY_CONFIG), ts.GridShardedArray)
    assert_type(ts.rms_norm(x, quantize=Quantizer()), Quantized)
    assert_type(ts.residual_layer_norm(x, x, gate=0.5), tuple[jax.Array, jax.Array])
    assert_type(ts.residual_rms_norm(x, x, write_h=False), tuple[None, jax.Array])
    assert_type(ts.residual_rms_norm(grid, grid)[1], ts.GridShardedArray)
    ts.layer_norm(x, epsilon=1e-6)  # wrong
    ts.rms_norm(x, eps="small")  # wrong
    ts.reference.layer_norm(x, interpret="no")  # wrong
"""


@pytest.mark.extended
def test_mypy_knows_what_a_norm_returns_and_which_options_it_takes(monkeypatch):
    monkeypatch.chdir(DATA.parents[1])
    printed, _, _ = api.run(["--config-file=", "--follow-imports=silent", "-c", PROGRAM])
    wrong = {n for n, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")}
    assert set(map(int, re.findall(r"<string>:(\d+): error", printed))) == wrong, printed


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_and_its_twin_show_each_option_and_refuse_any_other(name):
    op, twin, x = getattr(ts, name), getattr(ts.reference, name), normal(2, 8)
    own, twins = (inspect.signature(fn).parameters for fn in (op, twin))
    assert {n: p.default for n, p in own.items()} == {n: p.default for n, p in twins.items()}
    assert (own["strategy"].default, own["strategy"].annotation) == ("auto", str)
    for fn in (op, twin):
        with pytest.raises(TypeError, match=rf"{name}\(\) got an unexpected keyword .*'epsilon'"):
            fn(x, x if "residual" in name else None, epsilon=1e-6)
