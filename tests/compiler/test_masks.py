"""Attention and softmax get the one mask that ttnn takes, and only launches that it takes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tessella as ts

from plans import assert_has_the_chips_bits, assert_is_jaxs_function
from support import normal

attend = jax.nn.dot_product_attention
HALVED = ts.Policy(activations=jnp.bfloat16)


def heads(queries=64, keys=None, key_heads=2, width=32):
    shapes = [(2, queries, 4, width), *[(2, keys or queries, key_heads, width)] * 2]
    return [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]


def valid(keys):
    return np.arange(keys) < np.array([[keys - 3], [keys - 12]])


def padded(q, k, v, kept, **options):
    return attend(q, k, v, mask=kept[:, None, None], **options)


def with_a_bias(q, k, v, kept):
    return padded(q, k, v, kept, bias=normal(1, 4, 64, 64), scale=1)


def added(q, k, v, kept):
    return attend(q, k, v, bias=(1 - kept[:, None, None]) * np.finfo(np.float32).min)


CASES = {
    "ragged, padded and causal": (functools.partial(padded, is_causal=True), *heads(50), valid(50)),
    "a softmax with both": (lambda x, m: jax.nn.softmax(x / 5 + m), normal(2, 20, 75), normal(75)),
    "a constant bias": (with_a_bias, *heads(), valid(64)),
    "an added row": (added, *heads(), np.float32(valid(64))),
    "a bias for each head": (attend, *heads(), normal(2, 4, 64, 64)),
    "a lopsided window": (functools.partial(attend, local_window_size=(100, 10)), *heads(160)),
    "fewer causal queries": (functools.partial(attend, is_causal=True), *heads(32, 128)),
    "narrow heads": (attend, *heads(20, 77, width=48)),
    "decode": (padded, *heads(1, 100), valid(100)),
    "a softmax down columns": (functools.partial(jax.nn.softmax, axis=1), normal(2, 40, 64)),
}


def ops_of(fn, *args, policy=HALVED):
    offloaded = ts.offload(fn, "n150", policy=policy, weight_argnums=())
    return ts.profile(offloaded)(*args).ops


@pytest.mark.extended
@pytest.mark.parametrize(
    "name", [n if i == 0 else pytest.param(n, marks=pytest.mark.slow) for i, n in enumerate(CASES)]
)
def test_the_plan_is_the_function_with_the_chips_bits(name):
    assert_has_the_chips_bits(*CASES[name], policy=HALVED, weight_argnums=())
    assert_is_jaxs_function(*CASES[name], policy=HALVED, weight_argnums=())


@pytest.mark.slow
def test_a_softmax_down_columns_of_a_block_float_has_the_chips_bits():
    policy = ts.Policy(activations=ts.bfloat8_b)
    assert_has_the_chips_bits(*CASES["a softmax down columns"], policy=policy, weight_argnums=())


def test_layers_share_one_mask():
    def layers(q, k, v, kept):
        for _ in range(3):
            q = padded(q, k, v, kept, is_causal=True)
        return q

    names = [op.name for op in ops_of(layers, *heads(), valid(64))]
    assert names == ["mask_keep", "mask_keep", *["mul", "attention"] * 3]


@pytest.mark.parametrize("name", ["a lopsided window", "fewer causal queries"])
def test_a_band_that_ttnn_lacks_is_a_loaded_mask(name):
    scaling, op = ops_of(*CASES[name])
    assert scaling.name == "mul"
    assert op.config["is_causal"] == "False" and "sliding_window_size" not in op.config


def test_float32_is_cast_on_the_way_in_and_out():
    ops = ops_of(attend, *heads(), policy=ts.Policy())
    assert [op.name for op in ops] == [*["cast"] * 3, "attention", "cast"]
    assert ops[3].dtype == "bfloat16"


@pytest.mark.parametrize(
    ("tokens", "has_mask", "fidelity", "chunks"),
    [
        (96, False, "HiFi2", (128, 128)),  # 0.66.0 takes no chunk of three pages
        (96, True, "HiFi2", (32, 32)),  # nor, with a mask, a short one
        (197, False, "LoFi", (128, 128)),
        (257, False, "LoFi", (32, 128)),  # a last chunk of one page would hang
    ],
)
def test_chunks_are_those_that_ttnn_takes(tokens, has_mask, fidelity, chunks):
    args = *heads(tokens, width=64), *[valid(tokens)] * has_mask
    policy = ts.Policy(activations=jnp.bfloat16, math_fidelity=fidelity)
    op = ops_of(padded if has_mask else attend, *args, policy=policy)[-1]
    assert "q_chunk_size={}, k_chunk_size={},".format(*chunks) in op.config["program_config"]


def test_a_soft_cap_is_refused_by_name(tmp_path):
    capped = lambda q: jax.nn.softmax(30 * jnp.tanh(q @ q.mT / 30)) @ q
    with pytest.raises(ts.UnsupportedError, match="soft cap"):
        ts.port(ts.offload(capped, "n150", policy=HALVED), tmp_path / "port")(normal(2, 64, 32))
