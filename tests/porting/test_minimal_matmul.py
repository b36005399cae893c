"""ttnn's `minimal_matmul`: when a plan takes it, its bits, and its call."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tessella as ts
from tessella.ops.matmul._minimal import Minimal
from tessella.ops.matmul._op import Matmul

import mock_cards
from support import DATA, checksum, shaped

HALVES = ts.Policy(weights=jnp.bfloat16, activations=jnp.bfloat16)
MIXED = ts.Policy(weights=ts.bfloat8_b, activations=jnp.bfloat16)
WIDE_SUMS = dataclasses.replace(HALVES, fp32_accumulate=True)
BLOCKS = ts.Policy(weights=ts.bfloat8_b, activations=ts.bfloat8_b)


def plain(weights, x):
    return x @ weights["kernel"]


def dense(weights, x):
    return jax.nn.silu(x @ weights["kernel"] + weights["bias"])


def rectified(weights, x):
    return jax.nn.relu(x @ weights["kernel"] + weights["bias"])


CASES = {
    "plain": (plain, "n150", HALVES, 40),
    "dense": (dense, "p150", MIXED, 40),
    "wide sums": (plain, "p150", WIDE_SUMS, 40),
    "wide sums and a bias": (rectified, "p150", WIDE_SUMS, 40),
    "block floats, turned": (rectified, "n150", BLOCKS, 800),
    "turned": (plain, "p150", HALVES, 800),
}


def with_small_blocks(op):
    """The planner takes the kernel only for arrays that would take minutes to compute."""
    return dataclasses.replace(op, in0_block_w=1, minimal=Minimal(min(op.device.grid), 2, 1))


def offloaded(name):
    fn, device, policy, rows = CASES[name]
    random = np.random.default_rng(0)
    kernel, bias, x = (
        random.standard_normal(shape, np.float32) for shape in [(128, 704), (1, 704), (rows, 128)]
    )
    own = ts.offload(lambda *args: fn(*args), device, policy=policy, optimize=True)
    return own, ({"kernel": kernel, "bias": bias}, x)


@pytest.mark.extended
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (i > 1)) for i, n in enumerate(CASES)]
)
def test_it_has_the_bits_of_ttsim(name, monkeypatch):
    monkeypatch.setattr(Matmul, "_with_faster_kernel", with_small_blocks)
    fn, args = offloaded(name)
    wanted = json.loads((DATA / "ttsim_minimal_matmul.json").read_text())
    assert checksum(fn(*args)) == wanted[name]


def planned(rows, **options):
    weights = {"kernel": shaped(1024, 1024), "bias": shaped(1, 1024)}
    return ts.offload(rectified, "n150", policy=MIXED, **options), (weights, shaped(rows, 1024))


@pytest.mark.parametrize(
    ("rows", "optimize", "is_taken"),
    [(32768, True, True), (32768, False, False), (4096, True, False)],
)
def test_an_optimised_plan_takes_it_for_arrays_that_l1_cannot_hold(rows, optimize, is_taken):
    fn, args = planned(rows, optimize=optimize)
    configs = [op.config.get("config", "") for op in ts.profile(fn)(*args).ops]
    assert any("ttnn.MinimalMatmulConfig" in each for each in configs) == is_taken


@pytest.mark.ttnn
def test_a_mock_card_runs_its_port(tmp_path):
    fn, args = planned(32768, optimize=True)
    with mock_cards.without_values():
        ts.port(fn, tmp_path / "port")(*jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), args))
    assert "minimal_matmul" in (tmp_path / "port/model.py").read_text()
    (outcome,) = mock_cards.outcomes("n150", [tmp_path / "port"]).values()
    assert not outcome["error"]
