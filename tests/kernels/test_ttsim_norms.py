"""Every bit of ttnn's norms, GroupNorm and RoPE on ttsim. data/README.md has their provenance."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tessella as ts

from support import DATA

with np.load(DATA / "ttsim_norms.npz") as stored:
    ARRAYS = dict(stored)
CASES = json.loads(ARRAYS["cases"].tobytes())
IN_CI = (
    "n150 layer_norm width 3x2 576 bfloat16 HiFi2 16",
    "n150 rms_norm width 4x1 200 bfloat16 LoFi 16",
    "p150 residual_layer_norm long 3200 bfloat8_b LoFi 32",
    "p150 rope halves 64 bfloat8_b",
    "p150 rope neighbours 32 bfloat16",
    "n150 group_norm interleaved 1x1x2176x32 HiFi3",
    "p150 group_norm height 1x1x64x64",
)
"""Between them these take each kernel. The others are the rest of the sweep."""


def cases_of(*kinds):
    names = (name for name, case in CASES.items() if case["kind"] in kinds)
    marks = {True: pytest.mark.extended, False: pytest.mark.slow}
    return pytest.mark.parametrize(
        "name", [pytest.param(n, marks=marks[n in IN_CI]) for n in names]
    )


def arrays_of(case):
    def widened(bits):
        return (bits.astype(np.uint32) << 32 - 8 * bits.itemsize).view(np.float32)

    return {role: widened(ARRAYS[key]) for role, key in case["arrays"].items()}


def placed(case, role, x):
    config, shards = ts.DRAM_MEMORY_CONFIG, case["sharded"]
    if shards and role in ("x", "residual"):
        last = ts.CoreCoord(*(size - 1 for size in shards["grid"]))
        cores = ts.CoreRangeSet([ts.CoreRange(ts.CoreCoord(0, 0), last)])
        spec = ts.ShardSpec(cores, shards["shape"], ts.ShardOrientation[shards["orientation"]])
        layout = ts.TensorMemoryLayout[f"{shards['strategy']}_SHARDED"]
        config = ts.MemoryConfig(layout, ts.BufferType.L1, spec)
    name = case["formats"][role]
    x, block_float = (x, name) if name.endswith("_b") else (jnp.asarray(x, name), None)
    return ts.grid_put(x, config, block_float, case["device"])


def assert_has(y, wanted):
    ts.testing.assert_same_bits(np.asarray(getattr(y, "array", y), np.float32), wanted)


def test_ci_has_its_cases():
    assert CASES.keys() >= set(IN_CI)


@cases_of("layer_norm", "rms_norm")
def test_a_norm(name):
    case, given = CASES[name], arrays_of(CASES[name])
    wanted, norm = given.pop("y"), getattr(ts, case["kind"])
    if "residual" in given:
        residual_norm = getattr(ts, f"residual_{case['kind']}")
        norm = lambda **keywords: residual_norm(**keywords)[1]
    operands = {role: placed(case, role, x) for role, x in given.items()}
    assert_has(norm(**operands, eps=1e-5, strategy="ttnn", **case["options"]), wanted)


def rotated(pairs, x, cosines, sines):
    if pairs == "halves":
        first, second = jnp.split(x, 2, -1)
        return x * cosines + jnp.concatenate([-second, first], -1) * sines
    return x * cosines + jnp.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(x.shape) * sines


@cases_of("rope")
def test_rope(name):
    case, given = CASES[name], arrays_of(CASES[name])
    policy = ts.Policy(activations=case["formats"]["x"], **case["options"])
    fn = functools.partial(rotated, case["pairs"])
    port = ts.offload(fn, case["device"], policy=policy, weight_argnums=(1, 2))
    assert_has(port(given["x"], given["cos"], given["sin"]), given["y"])


@cases_of("group_norm")
def test_group_norm(name):
    case, given = CASES[name], arrays_of(CASES[name])

    def fn(weights, x):
        groups = x.reshape(*x.shape[:-1], case["groups"], -1)
        y = jax.nn.standardize(groups, (1, 2, 4), epsilon=1e-5).reshape(x.shape)
        y = y * weights["gamma"] if "gamma" in weights else y
        return y + weights["beta"] if "beta" in weights else y

    weights = {
        role: jnp.bfloat16(given[role]).reshape(1, 1, 1, -1)
        for role in ("gamma", "beta")
        if role in given
    }
    policy = ts.Policy(**case["options"])
    port = ts.offload(fn, case["device"], policy=policy, max_cores=case["cores"], weight_argnums=0)
    assert_has(port(weights, placed(case, "x", given["x"])), given["y"])
