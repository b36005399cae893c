"""A plan computes its function: with the chip's bits, and with exact arithmetic JAX's result."""

import dataclasses

import jax
import jax.numpy as jnp
import models
import numpy as np
import pytest
from jax import lax

import tessella as ts
from tessella.compiler.plan._ir import Launch
from tessella.ops.matmul._op import Matmul

from op_cases import CASES, X
from plans import assert_has_the_chips_bits, assert_is_jaxs_function, by_plans, gradient, plan_of
from random_programs import program
from support import normal

pytestmark = [pytest.mark.unoptimised, pytest.mark.extended]

BLOCKS = ts.Policy(weights=ts.bfloat8_b, activations=ts.bfloat8_b, math_fidelity="LoFi")
HALVED = ts.Policy(weights=ts.bfloat4_b, activations=jnp.bfloat16, norm="ttnn")


def seeds(quick, count=200):
    return [*range(quick), *(pytest.param(i, marks=pytest.mark.slow) for i in range(quick, count))]


def options_for(seed):
    policy, device = [(BLOCKS, "n150"), (None, "bow"), (HALVED, "p150"), (None, "n150")][seed % 4]
    return {"policy": policy, "device": device, "optimize": seed % 3 == 0, "weight_argnums": 0}


@pytest.mark.parametrize("seed", seeds(4))
def test_a_random_programs_plan_has_its_bits(seed):
    assert_has_the_chips_bits(*program(seed), **options_for(seed))


@pytest.mark.both_jax
@pytest.mark.parametrize("seed", seeds(4))
def test_a_random_programs_plan_is_its_function(seed):
    assert_is_jaxs_function(*program(seed), tolerance=1e-3, values="xla", **options_for(seed))


@pytest.mark.parametrize("seed", seeds(3, 60))
def test_a_random_programs_plans_are_its_gradient(seed):
    fn, *args = program(seed, length=4)
    offloaded = ts.offload(fn, **options_for(seed), values="xla")
    found = by_plans(gradient(offloaded), *args, is_exact=True)
    wanted = jax.tree.leaves(jax.jit(gradient(fn))(*args))
    # One scale for all, since a gradient that is zero but for rounding has none of its own.
    scale = max(1e-3, *(abs(each).max() for each in wanted))
    for got, expected in zip(found, wanted, strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-3 * scale)


@pytest.mark.parametrize("seed", [26, 46])
def test_an_update_in_place_follows_a_change_of_layout(seed):
    """In these, a scatter changes an array that a convolution or a copy has left in rows."""
    assert_has_the_chips_bits(*program(seed, length=4), weight_argnums=0)


@pytest.mark.parametrize("kind", [kind for kind in CASES if kind != "collective"])
def test_each_ops_plan_has_its_bits_and_is_its_function(kind):
    case = CASES[kind]
    call = case.reference if case.is_offloaded else case.call
    assert_has_the_chips_bits(call, X, device="n300", policy=BLOCKS if case.is_offloaded else None)
    (found,) = by_plans(ts.offload(call, "n300"), X, is_exact=True)
    np.testing.assert_allclose(found, case.reference(X), rtol=case.tolerance, atol=2e-4)


def test_a_plan_over_several_chips_says_that_it_cannot_be_evaluated():
    with pytest.raises(ts.UnsupportedError, match="over several chips"):
        by_plans(ts.offload(CASES["collective"].call, "n300"), X)


def sentences():
    rng = np.random.default_rng(0)
    return rng.integers(30522, size=(2, 32), dtype=np.int32), rng.random((2, 32)) < 0.8


@pytest.mark.parametrize(
    ("model", "inputs"),
    [
        (models.Bert(2, 128), sentences()),
        pytest.param(models.Bert(12, 768), sentences(), marks=pytest.mark.slow),
        pytest.param(models.Bert(24, 1024), sentences(), marks=pytest.mark.slow),
        pytest.param(models.ResNet50(), [normal(2, 64, 64, 3)], marks=pytest.mark.slow),
        pytest.param(models.Siglip(), [normal(1, 64, 64, 3)], marks=pytest.mark.slow),
    ],
    ids=["small bert", "bert base", "bert large", "resnet50", "siglip"],
)
def test_a_benchmark_models_plan_has_its_bits_and_is_its_function(model, inputs):
    weights = jax.jit(model.init)(jax.random.key(0), *inputs)
    options = {"policy": models.POLICY, "optimize": True}
    assert_has_the_chips_bits(model.apply, weights, *inputs, **options)
    assert_is_jaxs_function(model.apply, weights, *inputs, tolerance=1e-3, values="xla", **options)


def dense(w, x):
    return jax.nn.gelu(x @ w["kernel"] + w["bias"])


DENSE = {"kernel": normal(256, 64, seed=1) / 16, "bias": normal(1, 64, seed=2)}, normal(32, 256)


@pytest.mark.both_jax
def test_a_dense_layers_gradient_has_its_bits():
    assert_has_the_chips_bits(dense, *DENSE, policy=BLOCKS, transform=gradient)


@pytest.mark.parametrize(
    "change", [{"math_fidelity": "HiFi2"}, {"in0_block_w": 1}, {"fp32_accumulate": True}]
)
def test_the_bits_are_those_of_the_op_that_is_priced(change):
    def changed(step):
        is_product = isinstance(step, Launch) and isinstance(step.op, Matmul)
        op = dataclasses.replace(step.op, **change) if is_product else None
        return [dataclasses.replace(step, op=op) if op else step]

    offloaded = ts.offload(
        dense,
        "p150",
        policy=ts.Policy(activations="bfloat16", weights="bfloat16", math_fidelity="LoFi"),
    )
    (found,) = by_plans(offloaded, *DENSE, change=lambda plan: plan.with_steps(changed))
    assert (found != offloaded(*DENSE)).any()


def channels_first(w, x):
    x = jax.nn.silu(lax.conv(x, w["first"], (1, 1), "SAME"))
    gate = jax.nn.sigmoid(x.mean((2, 3), keepdims=True))
    return lax.conv(jax.nn.softplus(x * gate) + x, w["second"], (1, 1), "SAME")


@pytest.mark.parametrize("is_mapped", [False, True])
def test_blocks_and_sums_follow_the_order_that_is_stored(is_mapped):
    w = {name: normal(32, 32, 3, 3, seed=len(name)) / 16 for name in ("first", "second")}
    transform = (lambda fn: jax.vmap(fn, (None, 0))) if is_mapped else (lambda fn: fn)
    x = normal(2, 1, 32, 6, 6) if is_mapped else normal(2, 32, 6, 6)
    assert_has_the_chips_bits(channels_first, w, x, policy=BLOCKS, transform=transform)


@pytest.mark.parametrize("table_heads", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_rotation_of_heads_that_are_written_first_waits_until_they_are_apart(table_heads):
    def fn(w, x, cos, sin):
        q, k, v = ((x @ w[name]).reshape(2, 32, 2, 64).swapaxes(1, 2) for name in "qkv")
        q, k = (y * cos + jnp.concatenate([-y[..., 32:], y[..., :32]], -1) * sin for y in (q, k))
        return jax.nn.softmax(q @ k.mT / 8) @ v

    w = {name: normal(32, 128, seed=ord(name)) / 8 for name in "qkv"}
    args = w, normal(2, 32, 32), *normal(2, 1, table_heads, 32, 64)
    options = {"policy": HALVED, "weight_argnums": 0}
    launched = [each.op.name for each in plan_of(fn, *args, **options).launches()]
    assert table_heads > 1 or launched == ["matmul", "create_heads", "rope", "rope", "attention"]
    assert_has_the_chips_bits(fn, *args, **options)


def test_a_picture_that_the_host_transposes_has_its_bits():
    fn = lambda w, x: lax.conv(x, w, (2, 2), "SAME")
    args = normal(32, 3, 3, 3), normal(1, 3, 8, 8, seed=1)
    assert_has_the_chips_bits(fn, *args, policy=BLOCKS, weight_argnums=0)


@pytest.mark.parametrize(
    "mask", [None, np.tri(64, dtype=bool), normal(64, 64)], ids=["no", "band", "bias"]
)
def test_a_public_kernel_has_its_bits_under_vmap(mask):
    def fn(x, w):
        heads = jax.vmap(ts.matmul, (0, None))(x, w).reshape(-1, 64, 2, 32)
        return ts.softmax(jax.vmap(lambda x: ts.attention(x, x, x, mask=mask))(heads))

    assert_has_the_chips_bits(
        fn, normal(2, 64, 64), normal(64, 64, seed=1) / 8, policy=HALVED, weight_argnums=1
    )


def test_a_loop_that_carries_channels_last_has_its_bits():
    def fn(w, x):
        return lax.fori_loop(0, 2, lambda _, x: jax.nn.relu(lax.conv(x, w, (1, 1), "SAME")) + x, x)

    args = normal(32, 32, 3, 3) / 16, normal(2, 32, 8, 8, seed=1)
    assert_has_the_chips_bits(fn, *args, policy=BLOCKS, weight_argnums=0)


@pytest.mark.both_jax
def test_a_loop_that_data_ends_and_constants_of_16_bits():
    table = np.array([[1.5, -np.inf], [0.1, 3]], jnp.bfloat16)
    wide = normal(64, 2, dtype="bfloat16")

    def fn(x):
        halved = lax.while_loop(
            lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] / 2), (x.argmax() % 3, x)
        )
        return jnp.maximum(halved[1] * wide, jnp.tile(table, (32, 1)))

    x = normal(64, 2, seed=1, dtype="bfloat16")
    offloaded = ts.offload(fn, values="chip")
    ts.testing.assert_same_bits(by_plans(offloaded, x), [offloaded(x)])
