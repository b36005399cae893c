"""Functions that resemble a fused kernel, and must be charged for all that they do besides."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import tessella as ts

from support import assert_close, halved, normal, relative_error, shaped

pytestmark = [pytest.mark.both_jax, pytest.mark.unoptimised]

half = functools.partial(shaped, dtype="bfloat16")
X, HEADS, SCORES = half(1024, 1024), half(8, 256, 64), half(8, 256, 256)


def report_of(fn, *args):
    return ts.profile(ts.offload(fn, "p150"), "p150")(*args)


def names(fn, *args):
    return [op.name for op in report_of(fn, *args).ops]


def scores(q):
    return jnp.einsum("hqd,hkd->hqk", q, q)


def routed(x, gates, experts):
    return jax.nn.softmax(x @ gates) @ experts


def weighted(q, factor):
    return (jax.nn.softmax(scores(q)) * factor) @ q


def attention_with_biases(q, *biases):
    return jax.nn.softmax(sum(biases, scores(q))) @ q


def softmax_with_biases(q, first, *biases):
    return jax.nn.softmax(sum(biases, first))


def mixed(x, *tables):
    left, right = jnp.split(x, 2, -1)
    more = functools.reduce(jnp.multiply, tables, right)
    return jnp.concatenate([left * tables[0] - right * tables[1], more], -1)


def doubled(x, table):
    left, right = jnp.split(x, 2, -1)
    for _ in range(34):
        left += left
    return jnp.concatenate([left * table, right * table], -1)


def shuffled(x):
    return (x @ x).reshape(-1, len(x) // 32, 32, len(x) // 32).transpose(3, 1, 2, 0)


def with_its_trace(x):
    return ((jnp.trace(x @ x.T) + x) ** 2).sum()


SMALL_HEADS, SMALL_SCORES = (2, 64, 32), (2, 64, 64)
SHAPES = {
    routed: [(32, 640), (640, 8), (8, 640)],
    weighted: [SMALL_HEADS, SMALL_SCORES],
    attention_with_biases: [SMALL_HEADS, *[SMALL_SCORES] * 3],
    softmax_with_biases: [SMALL_HEADS, *[SMALL_SCORES] * 3],
    mixed: [(32, 64), *[(32, 32)] * 4],
    doubled: [(32, 64), (32, 32)],
    shuffled: [(64, 64)],
    with_its_trace: [(32, 64)],
}
WITH_A_SOFTMAX = (routed, weighted, attention_with_biases, softmax_with_biases)
"""The kernels' exponential is rough, so these are further from JAX's values."""


@pytest.mark.extended
@pytest.mark.parametrize("fn", SHAPES, ids=lambda fn: fn.__name__)
def test_under_a_policy_it_keeps_its_own_values(fn):
    scale = 0.2 if fn is routed else 0.5
    args = [scale * normal(*shape, seed=seed) for seed, shape in enumerate(SHAPES[fn])]
    port = ts.offload(fn, "p150", policy=halved(fp32_accumulate=True), weight_argnums=())
    error = relative_error(port(*args), jax.jit(fn)(*args))
    assert 0 < error < (0.035 if fn in WITH_A_SOFTMAX else 0.01)


def test_a_router_is_no_attention():
    assert names(routed, X, half(1024, 8), half(8, 1024)) == ["matmul", "softmax", "matmul"]


def test_attention_does_not_hide_a_factor_after_its_softmax():
    assert names(weighted, HEADS, SCORES) == ["transpose", "matmul", "softmax", "mul", "matmul"]


@pytest.mark.parametrize("fn", [attention_with_biases, softmax_with_biases])
def test_every_bias_is_read(fn):
    two, three = (report_of(fn, HEADS, *[SCORES] * count).cycles for count in (2, 3))
    assert three > 1.05 * two


def test_a_rotation_does_not_hide_more_products():
    assert "rope" not in names(mixed, X, *[half(1024, 512)] * 4)


def test_a_long_chain_of_sums_is_no_rotation():
    assert "rope" not in names(doubled, X, half(1024, 512))


def test_a_matmul_does_not_take_its_rows_apart_for_nothing():
    """Its result is split along the last axis, which ttnn does to rows, not to pages."""
    assert names(shuffled, X) == ["matmul", "untilize", "reshape", "tilize", "transpose"]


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
    assert names(with_its_trace, shaped(32, 64)).count("reduce") == 2
