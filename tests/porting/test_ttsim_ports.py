"""`offload` has every bit of what whole ports gave on ttsim. data/README.md has the provenance."""

import dataclasses
import itertools

import jax.numpy as jnp
import numpy as np
import pytest

import tessella as ts

import ported_models
from support import DATA

POLICIES = {
    "blocks": ported_models.BLOCKS,
    "halves": ported_models.HALVES,
    "fused": ported_models.FUSED,
    "fused_blocks": dataclasses.replace(ported_models.BLOCKS, norm=None),
}
WAYS = ("n150-blocks-optimised", "p150-halves-optimised")
FUSED_CASES = (("encoder", "p150-fused-optimised"), ("decoder", "n150-fused_blocks-optimised"))


def offloaded(name, way):
    device, policy, layouts = way.split("-")
    fn, args = ported_models.with_values(*ported_models.SMALL[name])
    return ts.offload(fn, device, policy=POLICIES[policy], optimize=layouts == "optimised"), args


@pytest.mark.extended
@pytest.mark.parametrize(
    ("name", "way"), [*itertools.product(ported_models.SMALL, WAYS), *FUSED_CASES]
)
def test_a_small_model_has_the_bits_of_its_port(name, way):
    fn, args = offloaded(name, way)
    with np.load(DATA / "ttsim_ports.npz") as stored:
        wanted = stored[f"{name}-{way}"].view(jnp.bfloat16).astype(np.float32)
    ts.testing.assert_same_bits(np.asarray(fn(*args)), wanted)
