"""Convolutions, pools and upsampling as ttnn runs them: their shards, their L1 and their calls."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from jax import lax

import tessella as ts
from tessella.compiler.plan._evaluating import evaluate
from tessella.testing import assert_same_bits

import mock_cards
from support import halved, normal, relative_error, shaped

AXES = ("NHWC", "HWIO", "NHWC")
BLOCKS = ts.Policy(weights="bfloat8_b", activations="bfloat8_b", math_fidelity="LoFi")


def convolved(weights, x, stride=1, padding="SAME", **options):
    return lax.conv_general_dilated(
        x, weights["kernel"], (stride, stride), padding, dimension_numbers=AXES, **options
    )


def transposed(weights, x):
    return lax.conv_transpose(x, weights["kernel"], (2, 2), "SAME")


def report_of(fn, kernel, image, policy=BLOCKS, **options):
    offloaded = ts.offload(fn, "n150", policy=policy, **options)
    return ts.profile(offloaded)({"kernel": shaped(*kernel)}, shaped(*image))


def windowed(report):
    return [each.op for each in report.plan.launches() if each.op.kind in ("conv2d", "pool")]


@pytest.mark.parametrize(
    ("layout", "image", "width", "name", "tensors", "buffers"),
    [
        ("HEIGHT", (1, 16, 16, 48), 40, "bfloat16", [4096, 9216, 4096], 53376),
        ("BLOCK", (1, 16, 16, 64), 256, "bfloat8_b", [1088, 4608, 1088], 20992),
        ("BLOCK", (1, 16, 16, 256), 256, "bfloat16", [2048, 4608, 2048], 20608),
        ("WIDTH", (1, 8, 8, 256), 128, "bfloat16", [4096, 6400, 4096], 131264),
    ],
)
def test_it_takes_the_l1_that_ttnn_allocates(layout, image, width, name, tensors, buffers):
    """The input's shard, the halo, the result's shard and the buffers are from ttnn 0.66.0."""
    config = ts.Conv2dConfig(shard_layout=ts.TensorMemoryLayout[f"{layout}_SHARDED"])

    def fn(weights, x):
        kernel = weights["kernel"]
        return ts.conv2d(x, kernel, kernel[0, 0, 0], padding=1, conv_config=config)

    (op,) = windowed(report_of(fn, (3, 3, image[-1], width), image, halved(activations=name)))
    assert list(op.temporaries()) == tensors
    assert buffers <= op.buffer_bytes() <= buffers + 1024


@pytest.mark.parametrize("has_bias", [False, True])
def test_the_packer_adds_no_sums_where_that_ruins_ttnns_result(has_bias):
    def fn(weights, x):
        y = convolved(weights, x)
        return y + weights["kernel"][:1, :1, :1] if has_bias else y

    (op,) = windowed(report_of(fn, (3, 3, 32, 32), (1, 8, 8, 32)))
    assert f"packer_l1_acc={has_bias}" in op.config()["compute_config"]


def test_a_shard_layout_must_be_a_sharding():
    for layout in (ts.TensorMemoryLayout.INTERLEAVED, "height", []):
        with pytest.raises(ValueError, match="HEIGHT_SHARDED"):
            ts.Conv2dConfig(shard_layout=layout)


@pytest.mark.extended
def test_a_sharded_input_decides_the_bits_by_itself():
    x, w = normal(1, 8, 8, 64, dtype="bfloat16"), normal(3, 3, 64, 64, dtype="bfloat16")
    blocks = ts.create_sharded_memory_config(
        (64, 64), ts.CoreGrid(x=2, y=2), ts.ShardStrategy.BLOCK
    )

    def with_layout(x, layout):
        config = ts.Conv2dConfig(shard_layout=ts.TensorMemoryLayout[f"{layout}_SHARDED"])
        y = ts.conv2d(x, w, padding=1, conv_config=config, device="n150")
        return np.asarray(getattr(y, "array", y))

    sharded = with_layout(ts.grid_put(x, blocks, device="n150"), "HEIGHT")
    assert_same_bits(sharded, with_layout(x, "BLOCK"))
    assert (sharded != with_layout(x, "HEIGHT")).any()


def test_the_planner_keeps_the_cut_that_gave_the_values():
    def twice(weights, x):
        return convolved(weights, convolved(weights, x))

    plain, optimised = (
        report_of(twice, (3, 3, 512, 512), (2, 14, 14, 512), optimize=flag)
        for flag in (False, True)
    )
    assert {op.cut.layout for op in windowed(plain)} == {"BLOCK"}
    assert [op.cut for op in windowed(optimised)] == [op.cut for op in windowed(plain)]
    assert optimised.cycles < plain.cycles


@pytest.mark.extended
@pytest.mark.parametrize(("taps", "padding"), [(7, "SAME"), (4, [(1, 2), (3, 0)])])
def test_a_narrow_images_stride_is_folded_into_its_channels(taps, padding):
    fn = functools.partial(convolved, stride=2, padding=padding)
    args = {"kernel": normal(taps, taps, 3, 8)}, normal(1, 10, 12, 3)
    offloaded = ts.offload(fn, "n150", policy=halved())
    (op,) = windowed(ts.profile(offloaded)(*args))
    assert (op.shape, op.stride) == ((1, 10, 6, 6), (2, 1))
    assert relative_error(offloaded(*args), fn(*args)) < 0.02


def channels_first(x):
    images = x.transpose(0, 3, 1, 2)
    return lax.reduce_window(images, 0.0, lax.add, (1, 1, 2, 3), (1, 1, 2, 1), "SAME") / 6


@pytest.mark.extended
@pytest.mark.parametrize("mean", [lambda x: x.mean((1, 2)), channels_first])
def test_a_networks_mean_is_a_pool_whose_plan_has_its_bits(mean):
    def fn(weights, x):
        return mean(convolved(weights, x))

    args = {"kernel": normal(1, 1, 32, 32) / 6}, normal(2, 5, 5, 32)
    offloaded = ts.offload(fn, "n150", policy=halved(activations="bfloat8_b"))
    report = ts.profile(offloaded)(*args)
    assert [op.name for op in windowed(report)] == ["avg_pool"]
    assert_same_bits(evaluate(report.plan, *jax.tree.leaves(args))[0], offloaded(*args))
    np.testing.assert_allclose(offloaded(*args), fn(*args), atol=0.06)


UPSAMPLINGS = {
    "repeat": lambda x: x.repeat(2, 1).repeat(3, 2),
    "resize": lambda x: jax.image.resize(x, (2, 8, 15, 32), "nearest"),
    "broadcast": lambda x: jnp.broadcast_to(x[:, :, None, :, None], (2, 4, 2, 5, 3, 32)).reshape(
        2, 8, 15, 32
    ),
    "channels first": lambda x: x.transpose(0, 3, 1, 2).repeat(2, 2).repeat(3, 3),
}
NEAR_MISSES = {
    "tiled": lambda x: jnp.tile(x, (1, 2, 3, 1)),
    "one axis": lambda x: x.repeat(2, 2),
    "uneven": lambda x: jax.image.resize(x, (2, 8, 12, 32), "nearest"),
    "other rows": lambda x: jnp.take(x, np.arange(8) % 4, 1, mode="clip").repeat(3, 2),
}


@pytest.mark.parametrize("name", [*UPSAMPLINGS, *NEAR_MISSES])
def test_only_a_repeat_of_each_pixel_is_an_upsampling(name):
    fn, x = (UPSAMPLINGS | NEAR_MISSES)[name], normal(2, 4, 5, 32)
    report = ts.profile(ts.offload(fn, "n150"))(x)
    assert [op.name for op in report.ops].count("upsample") == (name in UPSAMPLINGS)
    if name in UPSAMPLINGS:
        assert_same_bits(evaluate(report.plan, x, is_exact=True)[0], fn(x))


def pooled(start, combine, padding="VALID"):
    return lambda _, x: lax.reduce_window(x, start, combine, (1, 2, 2, 1), (1, 1, 1, 1), padding)


@pytest.mark.parametrize(
    ("fn", "policy", "why"),
    [
        (functools.partial(convolved, padding=[(-1, 0), (0, 0)]), BLOCKS, "negative padding"),
        (
            functools.partial(convolved, stride=2, padding=[(1, 1)] * 2, lhs_dilation=(2, 2)),
            BLOCKS,
            "second stride",
        ),
        (pooled(np.inf, lax.min), BLOCKS, "only sums from 0 and maxima"),
        (pooled(-np.inf, lax.max, [(0, 0), (2, 0), (0, 0), (0, 0)]), BLOCKS, "half of its window"),
        (pooled(-np.inf, lax.max), ts.Policy(), "pools bfloat16"),
    ],
)
def test_what_ttnn_cannot_do_is_refused(fn, policy, why, tmp_path):
    port = ts.port(ts.offload(fn, "n150", policy=policy), tmp_path / "port")
    with pytest.raises(ts.UnsupportedError, match=why):
        port({"kernel": normal(3, 3, 32, 32)}, normal(1, 8, 8, 32))


def test_a_long_sound_is_taken_in_slices_that_cover_it():
    report = report_of(convolved, (1, 3, 512, 512), (1, 1, 64_000, 512))
    kernels = [op for op in windowed(report)[0].expanded() if op.name == "conv2d"]
    assert len(kernels) > 1 and sum(op.result.shape[2] for op in kernels) == 64_000
    assert all(op.padded(1) == op.result.shape[2] + 2 for op in kernels)


def test_a_window_too_wide_for_ttnns_kernel_is_a_matmul_for_each_group():
    positions = functools.partial(convolved, feature_group_count=16)
    _, product = report_of(positions, (1, 128, 48, 768), (1, 1, 64, 768)).ops
    assert (product.name, product.shape) == ("matmul", (16, 64, 128 * 48, 48))


ON_A_MOCK_CARD = {
    "slices_of_images": (convolved, (3, 3, 64, 64), (48, 112, 112, 64)),
    "slices_of_rows": (transposed, (3, 3, 128, 128), (1, 256, 256, 128)),
    "slices_of_columns": (convolved, (1, 3, 512, 512), (2, 1, 40_001, 512)),
    "pooled_slices_of_columns": (
        lambda _, x: linen.max_pool(x, (1, 3), (1, 2), "SAME"),
        (1,),
        (1, 1, 80_000, 512),
    ),
    "uploaded_slices": (convolved, (3, 3, 3, 128), (32, 224, 224, 3)),
    "computed_image": (lambda weights, x: convolved(weights, -x), (5, 5, 3, 24), (2, 30, 30, 3)),
    "patches": (functools.partial(convolved, stride=16), (16, 16, 3, 96), (2, 64, 64, 3)),
    "one_row": (
        functools.partial(convolved, feature_group_count=96),
        (1, 4, 1, 96),
        (2, 1, 80, 96),
    ),
    "large_pool": (lambda _, x: linen.max_pool(x, (3, 3), (2, 2), "SAME"), (1,), (4, 512, 512, 64)),
}


@pytest.mark.parametrize("device", ["n150", "p150"])
@pytest.mark.slow
def test_ttnn_runs_slices_patches_and_narrow_images(device, tmp_path):
    mock_cards.ttnn_python(device, "--version", cwd=tmp_path)  # which skips without ttnn
    for name, (fn, *shapes) in ON_A_MOCK_CARD.items():
        kernel, x = (np.broadcast_to(np.float32(0), shape) for shape in shapes)
        with mock_cards.without_values():
            ts.port(ts.offload(fn, device, policy=BLOCKS), tmp_path / name)({"kernel": kernel}, x)
        assert ("in_slices(" in (tmp_path / name / "model.py").read_text()) == (
            "slices" in name or "large" in name
        )
    found = mock_cards.outcomes(device, [tmp_path / name for name in ON_A_MOCK_CARD])
    assert {folder.name: each["error"] for folder, each in found.items() if each["error"]} == {}
