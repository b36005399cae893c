"""Every bit of ttnn on ttsim, through public calls. data/README.md has the cases' provenance."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized

import tessella as ts

from support import DATA, slow_except

with np.load(DATA / "ttsim_matrix_unit.npz") as stored:
    ARRAYS = dict(stored)
CASES = json.loads(ARRAYS["cases"].tobytes())
DEVICES = {"wormhole": "n150", "blackhole": "p150"}
OPTIONS = {
    "math_fidelity": "math_fidelity",
    "fp32_dest_acc_en": "fp32_accumulate",
    "packer_l1_acc": "packer_l1_acc",
    "math_approx_mode": "approximate",
}
FUNCTIONS = {
    "add": lambda a, b: a + jnp.broadcast_to(b, a.shape),
    "subtract": jnp.subtract,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "sigmoid": jax.nn.sigmoid,
    "silu": jax.nn.silu,
}


def array(case, name):
    bits = ARRAYS[case["arrays"][name]]
    if bits.dtype == np.int16:  # a table, as differences
        bits = np.cumsum(bits.view(np.uint16), dtype=np.uint16)
    wide = (bits.astype(np.uint32) << 32 - 8 * bits.itemsize).view(np.float32)
    return bits.view(jnp.bfloat16) if case["dtypes"][name] == "bfloat16" else wide


def operand(case, name):
    if name not in case["arrays"]:  # every bfloat16
        return np.arange(2**16, dtype=np.uint16).view(jnp.bfloat16).reshape(256, 256)
    x, stored_as = array(case, name), case["dtypes"][name]
    if not stored_as.endswith("_b"):
        return x
    return ts.grid_put(x, ts.DRAM_MEMORY_CONFIG, stored_as, device=DEVICES[case["chip"]])


def performed(step, device, *xs, **more):
    op, given = step["op"], step.get("compute") or {}

    def options(*without):
        own = {OPTIONS[name]: value for name, value in given.items()}
        return {name: value for name, value in own.items() if name not in without}

    if op in ("matmul", "linear"):
        activation = step["activation"] and step["activation"].replace("-fast", "_approx")
        more |= {"activation": activation, "in0_block_w": step["in0_block_w"]}
        return ts.matmul(*xs, data_format=step["dtype"], **more, **options("approximate"))
    if op == "softmax":
        more |= options("packer_l1_acc")
        return ts.softmax(*xs, numeric_stable=step["numeric_stable"], **more)
    if op == "layer_norm":
        own = options("packer_l1_acc", "approximate")
        return ts.layer_norm(*xs, eps=step["epsilon"], strategy="ttnn", **own)
    if op == "scaled_dot_product_attention":
        own = {n: step[n] for n in ("is_causal", "exp_approx_mode", "q_chunk_size", "k_chunk_size")}
        y = ts.attention(*(x.swapaxes(1, 2) for x in xs), **own, **options("packer_l1_acc"))
        return y.swapaxes(1, 2)
    is_fast = step.get("fast_and_approximate_mode") or step.get("variant") == "FastLut"
    policy = ts.Policy(**options() | ({"approximate": True} if is_fast else {}))
    return ts.offload(ordinary(step), device, policy=policy, strict=True)(*xs)


def ordinary(step):
    if "dim" in step:
        return functools.partial(getattr(jnp, step["op"]), axis=step["dim"], keepdims=True)
    if "scalar" in step:
        return lambda x: x * step["scalar"]
    if step.get("variant") == "Tanh":
        return jax.nn.gelu
    moves = {
        "split_heads": lambda x: x.reshape(len(x), step["heads"], -1).swapaxes(0, 1)[None],
        "merge_heads": lambda x: x[0].swapaxes(0, 1).reshape(x.shape[2], -1),
        "transpose": jnp.matrix_transpose,
    }
    return (FUNCTIONS | moves).get(step["op"]) or getattr(jnp, step["op"])


def check(name, **more):
    case = CASES[name]
    device, outputs = DEVICES[case["chip"]], [step["output"] for step in case["steps"]]

    @jax.jit
    def chained(known):
        for step in case["steps"]:
            xs = (known[each] for each in step["inputs"])
            known[step["output"]] = performed(step, device, *xs, **more)
        return {each: getattr(known[each], "array", known[each]) for each in outputs}

    with ts.default_device(device):
        made = chained({each: operand(case, each) for each in case["inputs"]})
    wanted = {each: array(case, each).reshape(made[each].shape) for each in outputs}
    ts.testing.assert_same_bits(made, wanted)


def named(*kinds):
    return [name for name in CASES if name.split("_")[1] in kinds]


class BitsTest(parameterized.TestCase):
    @parameterized.parameters(*CASES)
    @pytest.mark.extended
    def test_compiled(self, name):
        check(name)

    @parameterized.parameters(
        "wh_matmul_bf16-bf16-fp32-hifi4-acc32-l1off-w4-cancel_32x128x32",
        "bh_matmul_bf16-bf16-bf16-hifi4-acc16-l1off-w4-special_32x128x32",
        "bh_linear_bf16-bf16-bf16-default-wauto_32x128x32",
        "wh_sdpa_default-causal_1x1x64x32",
        "bh_softmax_default_32x128",
    )
    @pytest.mark.both_jax
    @pytest.mark.both_backends
    def test_on_each_jax_and_back_end(self, name):
        check(name)

    @slow_except("bh_matmul_bf16-bf16-bf16-hifi4-acc32-l1off-w4-special_32x128x32")
    @parameterized.parameters(*named("matmul", "linear", "softmax", "sdpa", "reduce"))
    @pytest.mark.extended
    def test_without_native_code(self, name):
        with ts.cpu_backend("xla"):
            check(name)

    @parameterized.parameters(*named("matmul", "linear", "softmax"))
    @pytest.mark.extended
    def test_interpreted(self, name):
        check(name, interpret=True)
