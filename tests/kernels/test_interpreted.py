"""The timed matmul and softmax programs, run on data, give the compiled path's bits."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import pytest

import tessella as ts
from tessella.core import _timing
from tessella.ops.matmul import _tensix
from tessella.sim import _program as ir
from tessella.testing import assert_same_bits

from support import normal, shaped, sharded

pytestmark = pytest.mark.unoptimised

half = functools.partial(normal, dtype="bfloat16")
GRID = {"compute_with_storage_grid_size": (8, 8), "in0_block_w": 2}
BANKS = ts.MemoryConfig(
    ts.TensorMemoryLayout.WIDTH_SHARDED,
    ts.BufferType.DRAM,
    sharded((224, 256), "width", 8).shard_spec,
)


def check(fn, *args, **options):
    with ts.default_device("n150"):
        args = [each() if callable(each) else each for each in args]
        assert_same_bits(fn(*args, **options, interpret=True), fn(*args, **options))


def put(x, config, data_format=None):
    return lambda: ts.grid_put(x, config, data_format)


def two_d(**fields):
    return ts.MatmulMultiCoreReuseMultiCastProgramConfig(**GRID, **fields)


A, B, BIAS = half(128, 224), half(224, 256, seed=1), half(256, seed=2)
MATMULS = {
    "ragged edges": (half(70, 200), half(200, 90, seed=1), BIAS[:90], {"activation": "gelu"}),
    "a short last block": (A, B, {"in0_block_w": 3, "packer_l1_acc": False}),
    "one core": (A, B, BIAS, {"program_config": two_d(per_core_M=4, per_core_N=8)}),
    "rounds": (
        *(A, B, BIAS),
        {"program_config": two_d(per_core_M=2, per_core_N=6, out_block_h=1, out_block_w=2)},
    ),
    "a batch": (half(70, 32, 160), half(70, 160, 32, seed=1), {"fp32_accumulate": True}),
    "a batch in turn": (half(3, 64, 96), half(3, 96, 64, seed=1), {"program_config": "ttnn"}),
    "A in place": (put(A, sharded((128, 224), "height", 4)), B, BIAS, {}),
    "all in place": (
        *(put(A, sharded((128, 224), "block", 7, 2)), B),
        {"memory_config": sharded((128, 256), "block", 4, 2)},
    ),
    "weights in place": (
        *(A[:32], put(B, sharded((224, 256), "width", 4))),
        {"memory_config": sharded((32, 256), "width", 4)},
    ),
    "weights in banks": (A[:32], put(B, BANKS, ts.bfloat8_b), BIAS, {}),
    "weights in banks, many rows": (A, put(B, BANKS, ts.bfloat4_b), {"data_format": ts.bfloat8_b}),
}


@pytest.mark.parametrize("case", MATMULS)
def test_matmul(case):
    *args, options = MATMULS[case]
    check(ts.matmul, *args, **{"math_fidelity": "LoFi"} | options)


@pytest.mark.parametrize(
    ("x", "options"),
    [
        (half(3, 30, 300), {"mask": normal(3, 30, 300, seed=1) > -1}),
        (half(2200, 40), {"numeric_stable": False, "mask": normal(1, 40, seed=1)}),
        (normal(8, 12000), {"approximate": False}),  # too long to be kept
        (put(half(128, 64), sharded((128, 64), "height", 4), ts.bfloat8_b), {}),
    ],
)
def test_softmax(x, options):
    check(ts.softmax, x, **options)


@pytest.mark.both_jax
def test_under_vmap_grad_and_a_policy():
    def fn(a, b, interpret):
        y = ts.softmax(ts.matmul(a, b, interpret=interpret), interpret=interpret)
        return y[:, 0].astype(jnp.float32).sum()

    def step(interpret):
        policy = ts.Policy(math_fidelity="LoFi")
        port = ts.offload(functools.partial(fn, interpret=interpret), "p150", policy=policy)
        return jax.jit(jax.vmap(jax.value_and_grad(port), (0, None)))(half(2, 8, 64), B[:64, :32])

    assert_same_bits(step(True), step(False))


def test_a_fault_in_the_timed_program_shows(monkeypatch):
    def without_barriers(op, split):
        program = made(op, split)
        return dataclasses.replace(program, cohorts=list(map(changed, program.cohorts)))

    def changed(cohort):
        return dataclasses.replace(cohort, threads={n: cut(c) for n, c in cohort.threads.items()})

    def cut(code):
        kept = (step for step in code if not isinstance(step, ir.Barrier))
        return [dataclasses.replace(s, body=cut(s.body)) if hasattr(s, "body") else s for s in kept]

    made = _tensix.multicast_program
    monkeypatch.setattr("tessella.ops.matmul._op.multicast_program", without_barriers)
    try:
        with pytest.raises(ts.RaceError, match="the reader of tile 0 writes it"):
            ts.matmul(A[:7, :31], B[:31, :5], interpret=True)
    finally:
        _timing._programs.cache_clear()
        _timing.timing.cache_clear()


def test_what_is_too_large_is_refused_at_once():
    with pytest.raises(ts.UnsupportedError, match=r"products.*interpret=False"):
        jax.jit(functools.partial(ts.matmul, interpret=True)).lower(*[shaped(2048, 2048)] * 2)
