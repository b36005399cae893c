"""For seeded random kernels, the shortcuts change no count, and nothing beats the roofline."""

import random

import jax
import jax.numpy as jnp
import pytest

import tessella as ts
from tessella.core._timing import programs_of, timing
from tessella.sim._engine import time_program

from support import STRATEGIES, shaped

# The most bytes and multiply-adds in a cycle, from the vendors' data sheets: 288 and 512 GB/s of
# DRAM, 2048 on a Tensix matrix unit, and on an IPU tile 8 bytes of exchange and 64.
ROOFS = {"n150": (288, 64 * 2048), "p150": (380, 110 * 2048), "bow": (1472 * 8, 1472 * 64)}


def random_ops(seed):
    choose = random.Random(seed)
    device, strategy = choose.choice(list(ROOFS)), choose.choice(STRATEGIES)
    dtype = choose.choice(ts.device(device).dtypes[:2])
    m, k, n = (int(2 ** choose.uniform(0, 9.5)) for _ in range(3))

    def block(x, weight):
        y = jax.nn.gelu(ts.layer_norm(x, strategy=strategy) @ weight)
        return jnp.sum(jax.nn.softmax(y.T) * y.T)

    operands = shaped(m, k, dtype=dtype), shaped(k, n, dtype=dtype)
    return device, ts.profile(jax.grad(ts.offload(block), (0, 1)), device)(*operands).ops


@pytest.mark.parametrize(
    "seed", [*range(12), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(12, 40))]
)
def test_no_op_beats_the_roofline(seed):
    device, ops = random_ops(seed)
    most_bytes, most_products = ROOFS[device]
    assert sum(op.operations for op in ops) and sum(op.bytes_moved for op in ops)
    for op in ops:
        assert op.cycles >= max(op.bytes_moved / most_bytes, op.operations / 2 / most_products)


@pytest.mark.parametrize("seed", range(8))
def test_shortcuts_change_no_count(seed):
    device, ops = random_ops(seed)
    for op in set(ops):
        for program in programs_of(timing(op._request).op).launches:
            quick, full = (time_program(program, ts.device(device), shortcuts=s) for s in (1, 0))
            assert quick.finish == full.finish, op
