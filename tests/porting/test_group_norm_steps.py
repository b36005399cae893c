"""A GroupNorm that takes ordinary launches: when it does, and its bits."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen

import tessella as ts

from support import DATA, checksum, shaped

HALVES = ts.Policy(weights=jnp.bfloat16, activations=jnp.bfloat16)
BLOCKS = ts.Policy(weights=ts.bfloat8_b, activations=ts.bfloat8_b)
CASES = {
    "narrow groups": ("n150", HALVES, (1, 20, 16, 64), 32),
    "ragged": ("p150", HALVES, (2, 7, 7, 48), 4),
    "one channel in a group": ("p150", HALVES, (2, 32, 32, 32), 32),
    "block floats": ("p150", BLOCKS, (3, 5, 9, 320), 32),
}


def offloaded(name):
    (device, policy, shape, groups), random = CASES[name], np.random.default_rng(0)
    x, scale, bias = (random.normal(1, 2, s).astype("f") for s in (shape, shape[-1:], shape[-1:]))
    fn = ts.offload(linen.GroupNorm(groups).apply, device, policy=policy, strict=True)
    return fn, ({"params": {"scale": scale, "bias": bias}}, x)


@pytest.mark.extended
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (i > 1)) for i, n in enumerate(CASES)]
)
def test_it_has_the_bits_of_ttsim(name):
    fn, args = offloaded(name)
    assert (
        checksum(fn(*args)) == json.loads((DATA / "ttsim_group_norm_steps.json").read_text())[name]
    )


@pytest.mark.parametrize("groups", [8, 32])
def test_few_channels_are_no_dearer_than_many(groups):
    def cycles(channels):
        model, x = linen.GroupNorm(groups), shaped(1, 64, 64, channels)
        weights = jax.eval_shape(model.init, jax.random.key(0), x)
        return ts.profile(ts.offload(model.apply, "n150", policy=HALVES))(weights, x).cycles

    assert cycles(32) < cycles(512)
