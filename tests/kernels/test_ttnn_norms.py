"""The rules, the buffers and the calls of ttnn's norms, GroupNorm and RoPE."""

import dataclasses
import functools

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import spellings

import tessella as ts
from tessella.core._timing import timing
from tessella.core._ttnn_calls import Loaded
from tessella.ops.group_norm._grid import Grid

from plans import assert_has_the_chips_bits, plan_of
from support import halved, normal, only_op, relative_error, shaped, sharded

TTNNS = halved(norm="ttnn")
half = functools.partial(shaped, dtype="bfloat16")


def launch_of(name, fn, *args, policy=TTNNS, **options):
    launches = plan_of(fn, *args, policy=policy, **options).launches()
    return next(each for each in launches if name in each.op.name)


def functions_of(launch):
    parts = [part for call in launch.calls() for part in (*call.parts(), call)]
    return [each.function for each in dict.fromkeys(parts) if hasattr(each, "function")]


def standardised(x):
    return jax.nn.standardize(x, -1)


def block(weights, x):
    h = x + x @ weights
    return h + standardised(h) @ weights


# LayerNorm and RMSNorm


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (sharded((128, 64), "height", 4), "height shards"),
        (sharded((128, 256), "width", 4), "a shard on each core"),
    ],
)
def test_shards_that_ttnn_refuses_are_refused(config, message):
    with pytest.raises(ts.UnsupportedError, match=message):
        only_op(ts.layer_norm, ts.grid_put(half(128, 64), config), strategy="ttnn")


def test_only_shards_that_ttnn_takes_are_ranked_with_it():
    ranked = ts.planning.rank_layouts((96, 64), "bfloat16", device="n150", ttnn=True)
    specs = (each.memory_config.shard_spec for each in ranked if each.strategy == "ttnn")
    assert {spec.shape for spec in specs if spec} == {(32, 32), (96, 32)}


def test_a_result_that_is_not_in_the_shards_of_x_takes_a_reshard():
    x = ts.grid_put(half(64, 256), sharded((64, 256), "block", 4, 2))
    fn = functools.partial(ts.layer_norm, strategy="ttnn", memory_config=ts.DRAM_MEMORY_CONFIG)
    assert [op.name for op in ts.profile(fn)(x).ops] == ["layer_norm", "reshard"]


@pytest.mark.parametrize(
    ("norm", "shape", "shards", "options", "captured"),
    [
        (ts.layer_norm, (32, 320), None, {}, 278_528),
        (ts.layer_norm, (32, 320), None, {"fp32_accumulate": False}, 262_144),
        (ts.layer_norm, (32, 16_384), None, {}, 913_408),
        (ts.rms_norm, (32, 16_384), None, {}, 555_008),
        (ts.layer_norm, (192, 640), (4, 2), {}, 249_856),
        (ts.layer_norm, (192, 600), (4, 2), {"fp32_accumulate": False}, 178_176),
        (ts.rms_norm, (192, 600), (4, 2), {"fp32_accumulate": True}, 208_896),
    ],
)
def test_its_buffers_are_those_that_ttnn_makes(norm, shape, shards, options, captured):
    """The sizes are from graph captures, of whichever of 0.66.0 and 0.76.0 runs and needs more."""
    config = sharded(shape, "block", *shards) if shards else ts.DRAM_MEMORY_CONFIG
    x = ts.grid_put(half(*shape), config, device="n150")
    parameters = [half(shape[-1])] * (2 if norm is ts.layer_norm else 1)
    op = only_op(norm, x, *parameters, device="n150", strategy="ttnn", **options)
    assert op.peak_tile_bytes == captured + (2 * 15 * 2048 if shards else 0)


def test_a_sum_that_others_read_stays_an_add():
    def names(fn):
        launches = plan_of(fn, half(64, 64), half(32, 64), policy=TTNNS).launches()
        return [each.op.name for each in launches]

    assert names(block) == ["matmul", "add", "layer_norm", "matmul", "add"]
    assert names(lambda w, x: standardised(x + x @ w)) == ["matmul", "residual_layer_norm"]


def test_a_public_norm_that_gives_h_is_two_calls():
    fn = lambda x: ts.residual_rms_norm(x, x * x, strategy="ttnn")
    assert functions_of(launch_of("norm", fn, half(32, 64))) == ["ttnn.add", "ttnn.rms_norm"]


def test_a_fused_norm_is_one_generated_call():
    (call,) = launch_of("norm", standardised, half(32, 64), policy=halved()).calls()
    assert call.generated.strategy != "ttnn"


def test_a_policys_approximate_reaches_the_norm():
    for approximate in (True, False):
        policy = halved(norm="ttnn", approximate=approximate)
        config = launch_of("norm", standardised, half(32, 64), policy=policy).op.config()
        assert f"math_approx_mode={approximate}" in config["compute_kernel_config"]


def test_a_norm_between_matmuls_is_sharded_with_each_sequence_padded():
    op = launch_of("norm", block, half(768, 768), half(8, 197, 768), optimize=True).op
    assert (op.operands[0].bands, op.operands[0].shard) == (56, (7, 3))
    assert "block_h=7, block_w=3" in op.config()["program_config"]


def test_a_norm_alone_is_not_sharded_at_a_loss():
    assert not launch_of("norm", standardised, half(8, 197, 768), optimize=True).op.split


@pytest.mark.extended
@pytest.mark.parametrize(
    "policy", [TTNNS, pytest.param(ts.Policy(norm="ttnn"), marks=pytest.mark.slow)]
)
def test_a_plan_keeps_to_the_shards_that_gave_the_norm_its_bits(policy):
    args = normal(512, 512) / 22, normal(5, 60, 512)
    assert launch_of("norm", block, *args, policy=policy, optimize=True).op.split.shard[0] > 1
    assert_has_the_chips_bits(block, *args, policy=policy, optimize=True)


# RoPE


def by_tokens(rotate, x):
    angles = np.outer(np.arange(x.shape[-2]), 0.9 ** np.arange(x.shape[-1] // 2))[None, None]
    return rotate(x, np.cos(angles).astype(x.dtype), np.sin(angles).astype(x.dtype))


def regrouped(x, cosines, sines):
    even, odd = x[..., ::2], x[..., 1::2]
    return jnp.concatenate([even * cosines - odd * sines, even * sines + odd * cosines], -1)


LLAMAS, IN_STEPS = "ttnn.experimental.rotary_embedding_llama", ["multiply_fast", "ttnn.matmul"]


@pytest.mark.parametrize(
    ("rotate", "width", "functions"),
    [
        (spellings.ROPE_HALVES[1], 64, ["ttnn.experimental.rotary_embedding"]),
        (spellings.ROPE_HALVES[0], 32, [LLAMAS]),
        (spellings.ROPE_PAIRS[0], 96, [LLAMAS]),
        (spellings.ROPE_HALVES[0], 80, [*IN_STEPS, "multiply_fast", "ttnn.add"]),
        (regrouped, 64, ["ttnn.matmul", "ttnn.experimental.rotary_embedding"]),
    ],
)
def test_rope_takes_a_kernel_that_suits_its_width(rotate, width, functions):
    launch = launch_of("rope", functools.partial(by_tokens, rotate), half(2, 4, 32, width))
    assert functions_of(launch) == functions
    assert len(launch.op.programs()) == len(functions)


@pytest.mark.extended
@pytest.mark.parametrize(
    "rotate", [regrouped, pytest.param(spellings.ROPE_PAIRS[1], marks=pytest.mark.slow)]
)
def test_rope_has_jaxs_values_in_any_spelling(rotate):
    fn, x = functools.partial(by_tokens, rotate), normal(1, 2, 20, 48)
    assert relative_error(ts.offload(fn, "n150", policy=TTNNS)(x), fn(x)) < 0.01


@pytest.mark.extended
def test_matmuls_pick_ttnns_tables_from_those_that_are_made_for_each_call():
    arrays = half(2, 32, 64), half(1, 32, 32), half(1, 32, 32)
    launch = launch_of("rope", spellings.ROPE_PAIRS[0], *arrays)
    assert functions_of(launch) == ["ttnn.concat", "ttnn.matmul", "ttnn.matmul", LLAMAS]
    assert len(launch.op.programs()) == 4
    (call,) = launch.calls()
    cosines, sines, _ = (each.make() for each in call.parts() if isinstance(each, Loaded))
    doubled = np.repeat(np.eye(32), 2, 1)
    np.testing.assert_array_equal(cosines + sines, np.concatenate([doubled, doubled]))
    assert not (cosines * sines).any()


# GroupNorm


def group_norm(shape, **options):
    model, x = linen.GroupNorm(8), shaped(*shape)
    weights = jax.eval_shape(model.init, jax.random.key(0), x)
    return launch_of("group_norm", model.apply, weights, x, **options)


def test_group_norm_gives_spare_cores_more_rows_while_that_saves_time():
    def timed(shape, **options):
        return timing(dataclasses.replace(group_norm(shape, **options).op, keeps_kernel=True))

    assert len(timed((1, 256, 256, 32)).tile_cycles) == 64
    small = timed((1, 64, 64, 32))
    assert len(small.tile_cycles) == 16
    assert small.cycles < timed((1, 64, 64, 32), max_cores=8).cycles


def test_group_norms_buffers_are_those_that_ttnn_makes(monkeypatch):
    """The size is from a graph capture of 0.66.0, on the whole grid."""
    op = group_norm((1, 64, 64, 32)).op
    op = dataclasses.replace(op, keeps_kernel=True, eps=0.5)  # no cache knows this one
    monkeypatch.setattr(type(op), "grid", Grid(columns=8, rows=8, across=1, team=64, blocks=1))
    assert op.buffer_bytes() == 315_392


def test_a_ragged_group_norm_is_priced_as_the_calls_that_it_takes():
    launch = group_norm((2, 7, 7, 64))
    functions = functions_of(launch)
    assert "ttnn.group_norm" not in functions
    assert len(launch.op.programs()) == len(functions) + functions.count("ttnn.mean")  # it fills


def by_channels_last(weights, x):
    y = jax.nn.standardize(x.reshape(len(x), 64, 8, -1), (1, 3), epsilon=1e-5)
    return y.reshape(x.shape) * weights[None, None, None]


def by_channels_first(weights, x):
    y = jax.nn.standardize(x.reshape(2, 8, 4, 8, 8), (2, 3, 4), epsilon=1e-5)
    return y.reshape(x.shape) * weights[None, :, None, None]


def test_group_norm_with_its_channels_first_takes_two_transposes():
    plan = plan_of(by_channels_first, half(32), half(2, 32, 8, 8), policy=TTNNS)
    names = [each.op.name for each in plan.launches()]
    assert (names.count("group_norm"), names.count("transpose")) == (1, 2)


def test_group_norms_kernel_costs_the_same_with_its_channels_first():
    first, last = (
        launch_of("group_norm", fn, half(32), half(*shape)).op
        for fn, shape in ((by_channels_first, (2, 32, 8, 8)), (by_channels_last, (2, 8, 8, 32)))
    )
    assert timing(first).cycles == timing(last).cycles


@pytest.mark.slow
def test_group_norm_has_the_same_bits_with_its_channels_first():
    weights, x = normal(32), normal(2, 32, 8, 8)
    wanted = ts.offload(by_channels_last, "n150", policy=TTNNS)(weights, np.moveaxis(x, 1, -1))
    found = ts.offload(by_channels_first, "n150", policy=TTNNS)(weights, x)
    ts.testing.assert_same_bits(jnp.moveaxis(found, 1, -1), wanted)
