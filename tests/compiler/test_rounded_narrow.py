"""An op that is priced in a narrow format reads and writes that format, recipe or none."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from jax import lax

import tessella as ts
from tessella.testing import assert_same_bits

from support import halved, normal, pcc, relative_error

pytestmark = [pytest.mark.both_jax, pytest.mark.unoptimised]

X = abs(normal(2, 8, 8, 32)) + 0.5
DROPOUT = linen.Dropout(0.3, deterministic=False)
UNKNOWN = {
    "power": lambda x: x**0.3,
    "mul": lambda x: x**3,
    "cumsum": lambda x: x.cumsum(-1),
    "reduce": lambda x: x.prod(1),
    "scatter": lambda x: x.at[np.array([0, 0])].add(x),
    "dropout": lambda x: DROPOUT.apply({}, x, rngs={"dropout": jax.random.key(0)}),
}


def to_bfloat16(x):
    return np.float32(np.asarray(x).astype(jnp.bfloat16))


@pytest.mark.parametrize("name", UNKNOWN)
@pytest.mark.extended
def test_an_op_without_a_recipe_is_xlas_between_two_roundings(name):
    fn = jax.jit(UNKNOWN[name])
    port = ts.offload(fn, "n150", policy=halved())
    once = lambda x: to_bfloat16(jax.jit(UNKNOWN[name])(to_bfloat16(x)))
    assert_same_bits(port(X), once(X))
    reported = {op.bits for op in ts.profile(port)(X).ops if op.name == name}
    listed = [op for op in ts.compare(port)(X).ops if op.name == name]
    assert reported == {op.bits for op in listed} == {"XLA's"}
    assert all(0.99 < op.local_pcc < 1 for op in listed)


@pytest.mark.parametrize("name", UNKNOWN)
def test_rounding_changes_no_count(name):
    fn = lambda x: UNKNOWN[name](x) * 0.25
    chips, xlas = (
        ts.profile(ts.offload(fn, "n150", policy=halved(activations="bfloat8_b"), values=values))(X)
        for values in ("chip", "xla")
    )
    assert [(op.name, op.cycles) for op in chips.ops] == [(op.name, op.cycles) for op in xlas.ops]


@pytest.mark.extended
@pytest.mark.parametrize("name", UNKNOWN)
def test_its_gradient_is_jaxs_and_is_rounded(name):
    loss = lambda fn: lambda x: ((y := fn(x)) * normal(*y.shape)).sum()
    port = ts.offload(UNKNOWN[name], "n150", policy=halved())
    found, wanted = (jax.jit(jax.grad(loss(fn)))(X) for fn in (port, UNKNOWN[name]))
    assert relative_error(found, wanted) < 0.02
    assert_same_bits(found, to_bfloat16(found))


@pytest.mark.parametrize(
    "fn",
    [jnp.floor, lambda x: x.argmax(-1), lambda x: lax.map(jnp.floor, x)],
)
def test_an_op_that_only_chooses_reads_a_rounded_argument(fn):
    x = np.float32([[1.999, 1.501, 2.001, 2.002]] * 2)
    assert_same_bits(ts.offload(fn, policy=halved())(x), jax.jit(fn)(to_bfloat16(x)))
    assert np.any(fn(x) != fn(to_bfloat16(x)))


def test_a_sentinel_in_an_argument_is_still_found():
    fn, x = lambda x: jnp.floor(jnp.where(x == -999, 0, x)), np.float32([[-999, 2.5]])
    assert ts.offload(fn, policy=halved())(x).tolist() == [[0, 2]]


def test_a_gradient_that_is_a_sum_is_rounded():
    port = ts.offload(lambda x: (jnp.tanh(x) + jnp.exp(x)).sum(), policy=halved())
    found = jax.grad(port)(X)
    assert_same_bits(found, to_bfloat16(found))


def test_ada_lns_modulation_is_rounded_with_its_norm():
    def ada_ln(x, scale, shift):
        return jax.nn.standardize(x) * (1 + scale) + shift

    arguments = normal(2, 32, 64), normal(2, 1, 64, seed=1), normal(2, 1, 64, seed=2)
    port = ts.offload(ada_ln, policy=halved(activations="bfloat4_b"))
    assert [op.name for op in ts.profile(port)(*arguments).ops] == ["layer_norm"]
    (op,) = ts.compare(port)(*arguments).ops
    assert 0.9 < op.local_pcc < 0.99


ROWS, EXPERTS = normal(128, 64), normal(4, 64, 96, seed=1) / 8


def experts(weights, x, sizes):
    return lax.ragged_dot(x, weights[0], sizes)


@pytest.mark.parametrize("fidelity", ["HiFi4", "LoFi"])
def test_experts_have_the_bits_of_their_einsum(fidelity):
    policy = halved(weights="bfloat4_b", math_fidelity=fidelity)
    dense = lambda weights, x: jnp.einsum("gmk,gkn->gmn", x, weights[0])
    found = ts.offload(experts, "n150", policy=policy)([EXPERTS], ROWS, np.int32([32] * 4))
    wanted = ts.offload(dense, "n150", policy=policy)([EXPERTS], ROWS.reshape(4, 32, 64))
    assert_same_bits(found, wanted.reshape(128, 96))
    assert 0.99 < pcc(found, experts([EXPERTS], ROWS, np.int32([32] * 4))) < 0.995


def test_experts_take_groups_of_any_size():
    port, rng = ts.offload(experts, "n150", policy=halved()), np.random.default_rng(0)
    uneven = [rng.multinomial(128, rng.dirichlet([0.3] * 4)) for _ in range(6)]
    for sizes in map(np.int32, [*uneven, [0, 0, 128, 0], [1, 33, 0, 65], [33, 33, 33, 29]]):
        assert relative_error(port([EXPERTS], ROWS, sizes), experts([EXPERTS], ROWS, sizes)) < 0.01


@pytest.mark.extended
def test_the_gradient_of_experts_reads_narrow_weights():
    def gradient(fn):
        return jax.grad(lambda x: (fn([EXPERTS], x, np.int32([8, 60, 0, 60])) * dy).sum())(ROWS)

    dy = normal(128, 96, seed=2)
    port = ts.offload(experts, "n150", policy=halved(weights="bfloat4_b"))
    assert 0.98 < pcc(gradient(port), gradient(experts)) < 0.996


def test_a_scaled_matmul_keeps_its_own_values():
    fn = lambda x, w: ts.precision.matmul(x, w, ts.precision.bf16_with_mxfp8_mixed())
    assert_same_bits(ts.offload(fn, values="chip")(ROWS, EXPERTS[0]), fn(ROWS, EXPERTS[0]))
