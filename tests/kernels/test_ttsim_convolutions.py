"""Convolutions and pools against ttsim, bit for bit. tests/data/README.md has the provenance."""

import functools
import json

import jax
import numpy as np
import pytest
from flax import linen

import tessella as ts
from tessella.testing import assert_same_bits

from support import DATA

STORED = np.load(DATA / "ttsim_convolutions.npz")
CASES = json.loads(str(STORED["cases"]))
IN_CI = (
    *("n150-3x3_block_bf16", "p150-3x3_height_bfp8", "n150-7x7s2_height_bf16", "p150-width"),
    *("p150-depthwise_block", "p150-wide_sums", "p150-folded", "n150-average_3x3s1p1"),
    *("p150-max_blocks", "p150-average_global"),
)


def each_case(*, is_pool):
    names = [name for name, case in CASES.items() if ("by" in case) == is_pool]
    marks = (pytest.mark.extended if name in IN_CI else pytest.mark.slow for name in names)
    return pytest.mark.parametrize(
        "name", [pytest.param(name, marks=mark) for name, mark in zip(names, marks, strict=True)]
    )


def arrays_of(case):
    def floats(bits):
        return (bits.astype(np.uint32) << (16 if bits.dtype == np.uint16 else 0)).view(np.float32)

    return {role: floats(STORED[key]) for role, key in case["arrays"].items()}


def assert_ttsims(found, expected):
    assert_same_bits(np.float32(found).ravel() + 0, expected.ravel() + 0)


@each_case(is_pool=False)
def test_a_convolution_has_every_bit(name):
    case, device = CASES[name], name.partition("-")[0]
    given = arrays_of(case)
    convolve = functools.partial(
        ts.conv2d,
        **{key: case[key] for key in ("stride", "padding", "dilation", "groups", "activation")},
        math_fidelity=case["fidelity"],
        fp32_accumulate=case["wide"],
        packer_l1_acc=case["l1"],
        conv_config=ts.Conv2dConfig(
            shard_layout=ts.TensorMemoryLayout[f"{case['layout']}_SHARDED"]
        ),
    )
    weights = {key: given[key] for key in ("w", "bias") if key in given}
    if case["groups"] > 1:  # ttnn rounds the weights once it has expanded them
        x = ts.grid_put(given["x"], ts.DRAM_MEMORY_CONFIG, case["input"], device)
        policy = ts.Policy(weights=case["weights"], activations=case["dtype"])
        fn = ts.offload(lambda weights, x: convolve(x, **weights), device, policy=policy)
        found = fn(weights, x)
    else:
        formats = {"x": case["input"], "w": case["weights"], "bias": "bfloat16"}
        placed = {
            role: ts.grid_put(x, ts.DRAM_MEMORY_CONFIG, formats[role], device)
            for role, x in {"x": given["x"], **weights}.items()
        }
        found = convolve(**placed, data_format=case["dtype"]).array
    assert_ttsims(found, given["y"])


@each_case(is_pool=True)
def test_a_pool_has_every_bit(name):
    case, device = CASES[name], name.partition("-")[0]
    pool = functools.partial(
        getattr(linen, f"{case['by']}_pool"),
        window_shape=(case["kernel"],) * 2,
        strides=(case["stride"],) * 2,
        padding=[(case["padding"],) * 2] * 2,
    )
    given, policy = arrays_of(case), ts.Policy(activations=case["dtype"], math_fidelity="LoFi")
    offloaded = ts.offload(pool, device, policy=policy)
    with jax.numpy_dtype_promotion("standard"):  # Flax divides by an integer
        assert_ttsims(offloaded(given["x"]), given["y"])
        (kernel,) = (op for op in ts.profile(offloaded)(given["x"]).ops if "pool" in op.name)
    assert kernel.bits == "matches ttsim"
