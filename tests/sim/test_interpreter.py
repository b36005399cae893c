"""Alike tiles take each step together, which must change nothing."""

import functools
from unittest import mock

import jax
import pytest

import tessella as ts
from tessella.ops.rows import _values
from tessella.sim._engine import execute_program

from support import FAMILIES, STRATEGIES, normal


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("device", FAMILIES)
def test_together_or_one_by_one(device, strategy):
    x, gamma = normal(70 if device == "p150" else 5, 150), normal(150, seed=1)
    norm = functools.partial(ts.layer_norm, device=device, strategy=strategy, interpret=True)

    @jax.jit
    def both(x, gamma):
        y, pull_back = jax.vjp(norm, x, gamma)
        return y, pull_back(x)

    def run(shortcuts):
        runs = []

        def execute(*args):
            runs.append(execute_program(*args, shortcuts=shortcuts))

        with mock.patch.object(_values, "execute_program", execute):
            return jax.block_until_ready(both(x, gamma)), runs

    jax.block_until_ready(both(x, gamma))  # lowering rehearses the plans
    (together, few), (one_by_one, many) = run(True), run(False)
    ts.testing.assert_same_bits(together, one_by_one)
    assert sorted(each.cycles for each in few) == sorted(each.cycles for each in many)
    assert sum(each.events for each in few) < sum(each.events for each in many)
