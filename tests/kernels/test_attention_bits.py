"""Every bit of ttnn's attention and softmax on ttsim, through public calls.

The cases are from ttnn 0.76.0 on ttsim 1.10.0, in slow dispatch with SFPLOADMACRO disabled. A third
party's repackaged SFPI 7.67.0 compiled the kernels.
"""

import json
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tessella as ts

from support import DATA

with np.load(DATA / "ttsim_attention.npz") as stored:
    ARRAYS = dict(stored)
CASES = json.loads(ARRAYS["cases"].tobytes())
DEVICES = {"wormhole": "n150", "blackhole": "p150"}
OPTIONS = {
    "math_fidelity": "math_fidelity",
    "fp32_dest_acc_en": "fp32_accumulate",
    "math_approx_mode": "approximate",
}
ONE_OF_EACH_KERNEL = (
    "bh_sdpa_bias-scale",
    "wh_sdpa_q128-k256-ragged",
    "bh_sdpa_causal-acc32-hifi2",
    "bh_maskedsoftmax_full-acc32-h32",
    "wh_softmax_long",
)


def array(case, name):
    bits = ARRAYS[case["arrays"][name]]
    return bits.view(np.float32 if case["dtypes"][name] == "float32" else jnp.bfloat16)


def options_of(step):
    given = step["compute"] or {}
    return {own: given[name] for name, own in OPTIONS.items() if name in given}


def softmax(step, x, mask=None):
    if mask is None:
        return ts.softmax(x, numeric_stable=step["numeric_stable"], **options_of(step))
    return jax.nn.softmax(x.astype(np.float32) * step["scale"] + mask.astype(np.float32))


def attention(step, q, k, v, mask=None):
    names = ("q_chunk_size", "k_chunk_size", "exp_approx_mode", "scale", "is_causal")
    options = {name: step[name] for name in names if name in step} | options_of(step)
    k, v, window = k.swapaxes(1, 2), v.swapaxes(1, 2), step.get("sliding_window_size")
    keys = np.arange(k.shape[1])
    if "cur_pos" not in step:
        mask = keys[:, None] - keys < window if window else mask
        return ts.attention(q.swapaxes(1, 2), k, v, mask=mask, **options).swapaxes(1, 2)
    if mask is not None:  # decode adds its mask before it scales
        mask = mask.swapaxes(1, 2) / math.sqrt(q.shape[-1])
    elif window:
        mask = ((keys <= step["cur_pos"]) & (keys > step["cur_pos"] - window))[None]
    else:
        k, v = k[:, : step["cur_pos"] + 1], v[:, : step["cur_pos"] + 1]
    return ts.attention(q.swapaxes(0, 1), k, v, mask=mask, **options).swapaxes(0, 1)


@pytest.mark.extended
@pytest.mark.parametrize(
    "name",
    [n if n in ONE_OF_EACH_KERNEL else pytest.param(n, marks=pytest.mark.slow) for n in CASES],
)
def test_it_has_every_bit_of_ttsims(name):
    case, step = CASES[name], CASES[name]["step"]
    fn, result = softmax if "softmax" in name else attention, case["dtypes"]["y"]
    options = {"activations": getattr(ts, result)} if result.endswith("_b") else {}
    if "maskedsoftmax" in name:
        options = {"activations": result, **options_of(step)}
    offloaded = ts.offload(
        lambda *xs: fn(step, *xs),
        DEVICES[case["chip"]],
        policy=ts.Policy(**options),
        weight_argnums=(),
        max_cores=math.prod(step["grid"]) if "grid" in step else None,
    )
    y = offloaded(*(array(case, each) for each in case["inputs"]))
    ts.testing.assert_same_bits(np.float32(y), np.float32(array(case, "y")))


@pytest.mark.extended
def test_a_chunk_of_keys_that_is_given_keeps_a_head_on_one_core():
    case = CASES["wh_sdpadecode_k64_1x1x8x64"]
    with ts.default_device("n150"):
        y = jax.jit(lambda *xs: attention(case["step"], *xs))(*(array(case, n) for n in "qkv"))
    ts.testing.assert_same_bits(y, array(case, "y"))
