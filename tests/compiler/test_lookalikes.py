"""Functions that resemble a fused kernel, and must be charged for all that they do besides."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import tessella as ts

from support import assert_close, normal, shaped

pytestmark = [pytest.mark.both_jax, pytest.mark.unoptimised]

half = functools.partial(shaped, dtype="bfloat16")
X, HEADS, SCORES = half(1024, 1024), half(8, 256, 64), half(8, 256, 256)


def report_of(fn, *args):
    return ts.profile(ts.offload(fn, "p150"), "p150")(*args)


def names(fn, *args):
    return [op.name for op in report_of(fn, *args).ops]


def scores(q):
    return jnp.einsum("hqd,hkd->hqk", q, q)


def test_a_router_is_no_attention():
    routed = lambda x, gates, experts: jax.nn.softmax(x @ gates) @ experts
    assert names(routed, X, half(1024, 8), half(8, 1024)) == ["matmul", "softmax", "matmul"]


def test_attention_does_not_hide_a_factor_after_its_softmax():
    weighted = lambda q, factor: (jax.nn.softmax(scores(q)) * factor) @ q
    assert names(weighted, HEADS, SCORES) == ["matmul", "softmax", "mul", "matmul"]


@pytest.mark.parametrize(
    "fn",
    [
        lambda q, *biases: jax.nn.softmax(sum(biases, scores(q))) @ q,
        lambda q, first, *biases: jax.nn.softmax(sum(biases, first)),
    ],
    ids=["attention", "softmax"],
)
def test_every_bias_is_read(fn):
    two, three = (report_of(fn, HEADS, *[SCORES] * count).cycles for count in (2, 3))
    assert three > 1.05 * two


def test_a_rotation_does_not_hide_more_products():
    def mixed(x, *tables):
        left, right = jnp.split(x, 2, -1)
        more = functools.reduce(jnp.multiply, tables, right)
        return jnp.concatenate([left * tables[0] - right * tables[1], more], -1)

    assert "rope" not in names(mixed, X, *[half(1024, 512)] * 4)


def test_a_long_chain_of_sums_is_no_rotation():
    def doubled(x, table):
        left, right = jnp.split(x, 2, -1)
        for _ in range(34):
            left += left
        return jnp.concatenate([left * table, right * table], -1)

    assert "rope" not in names(doubled, X, half(1024, 512))


def test_a_matmul_does_not_take_its_rows_apart_for_nothing():
    shuffled = lambda x: (x @ x).reshape(32, 32, 32, 32).transpose(3, 1, 2, 0)
    assert names(shuffled, X) == ["matmul", "transpose"]


def test_a_sum_needs_no_casts():
    assert report_of(lambda x: x.sum(1), X).cycles == (
        report_of(lambda x: lax.reduce_sum(x, (1,)), X).cycles
    )


@pytest.mark.parametrize(
    "fn",
    [lambda x: jnp.zeros((2048, 2048)), lambda x: jnp.sin(jnp.arange(1 << 22, dtype="float32"))],
    ids=["broadcast", "computed"],
)
def test_a_returned_constant_is_written_and_takes_room(fn):
    report = report_of(lambda x: fn(x).astype("float32"), X)
    assert [op.name for op in report.ops] == ["copy"]
    assert report.memory.dram_activations == 4 << 22


def test_a_fused_op_that_is_linear_has_a_transpose():
    gate, x = normal(4, 8), normal(4, 8, seed=1)
    gated = lambda value: jax.nn.silu(gate) * value
    assert_close(jax.linear_transpose(ts.offload(gated, "p150"), x)(x)[0], gated(x))


def test_a_complex_constant_is_priced():
    assert names(lambda x: x * 1j, shaped(64, 64, dtype="complex64")) == ["mul"]


def test_a_scalar_that_is_added_to_its_own_array_is_priced():
    fn = lambda x: ((jnp.trace(x @ x.T) + x) ** 2).sum()
    assert names(fn, shaped(32, 64)).count("reduce") == 2
