"""The source text in a report's `config` has only names and keywords that the real ttnn takes."""

import ast
import functools
import inspect
import json

import jax
import jax.numpy as jnp
import pytest

import tessella as ts

from support import DATA, halved, shaped, sharded

TTNN = json.loads((DATA / "ttnn_names.json").read_text())
Parameter = inspect.Parameter
KINDS = {
    "position": Parameter.POSITIONAL_ONLY,
    "either": Parameter.POSITIONAL_OR_KEYWORD,
    "keyword": Parameter.KEYWORD_ONLY,
}
half = functools.partial(shaped, dtype="bfloat16")


def takes(overload, call):
    signature = inspect.Signature(
        Parameter(name, KINDS[kind], default=None if has_default else Parameter.empty)
        for name, kind, has_default in overload
    )
    try:
        signature.bind(*call.args, **{each.arg: each.value for each in call.keywords})
    except TypeError:
        return False
    return True


def refusals(text):
    """Yields each name in the expression that ttnn lacks, and each call that it cannot bind."""
    for node in ast.walk(ast.parse(text, mode="eval")):
        match node:
            case ast.Name(id=name) if name != "ttnn":
                yield name
            case ast.Attribute(ast.Name(), name) if name not in TTNN:
                yield name
            case ast.Attribute(ast.Attribute(attr=enum), name):
                if name not in TTNN.get(enum, {}).get("members", ()):
                    yield name
            case ast.Call(ast.Attribute(attr=name)):
                if not any(takes(each, node) for each in TTNN.get(name, {}).get("overloads", ())):
                    yield f"{name}(...)"


@pytest.mark.parametrize(
    "text",
    [
        "ttnn.bfloat4",
        "ttnn.MathFidelity.HiFi5",
        "MathFidelity.LoFi",
        "ttnn.WormholeComputeKernelConfig(fp32_accumulate=True)",
        "ttnn.SDPAProgramConfig(q_chunk_size=32, k_chunk_size=32)",
        "ttnn.CoreRangeSet([ttnn.CoreCoord(x=1, y=1)])",
    ],
)
def test_a_wrong_name_or_keyword_is_found(text):
    assert list(refusals(text))


def encoder(x, w):
    heads = (x @ w).reshape(*x.shape[:2], -1, 64)
    y = ts.attention(heads, heads, heads, is_causal=True).reshape(x.shape)
    return jax.nn.relu(ts.layer_norm(x + y, strategy="ttnn") @ w)


def planned(device):
    policy = halved(weights=ts.bfloat4_b, activations=ts.bfloat8_b)
    port = ts.offload(encoder, device, policy=policy, optimize=True, weight_argnums=1)
    return port, half(2, 256, 256), half(256, 256)


def from_banks(device):
    spec = sharded((1024, 1024), "width", 8).shard_spec
    banks = ts.MemoryConfig(ts.TensorMemoryLayout.WIDTH_SHARDED, ts.BufferType.DRAM, spec)
    config = ts.MatmulMultiCoreReuseMultiCastDRAMShardedProgramConfig(
        in0_block_w=4, per_core_M=1, per_core_N=4
    )
    weights = ts.grid_put(half(1024, 1024), banks, ts.bfloat8_b, device)
    return functools.partial(ts.matmul, program_config=config), half(32, 1024), weights


def sharded_norm(device):
    x = ts.grid_put(half(128, 256), sharded((128, 256), "block", 4, 4, "col_major"), None, device)
    return functools.partial(ts.layer_norm, strategy="ttnn"), x


CALLS = {
    "SDPAProgramConfig": planned,
    "MultiCastProgramConfig": lambda _: (ts.matmul, half(576, 1024), half(1024, 3072)),
    "MultiCast1DProgramConfig": lambda _: (ts.matmul, half(32, 1024), half(1024, 4096)),
    "ReuseProgramConfig": lambda _: (ts.matmul, half(64, 128, 64), half(64, 64, 128)),
    "DRAMShardedProgramConfig": from_banks,
    "LayerNormShardedMultiCoreProgramConfig": sharded_norm,
    "Conv2dConfig": lambda _: (ts.conv2d, half(1, 32, 32, 64), half(3, 3, 64, 32)),
    "int32": lambda device: (
        ts.offload(lambda x: jnp.exp(x).astype("int32"), device),
        half(64, 64),
    ),
}
"""Each is named for something that its report shows."""


def texts_of(name, device):
    fn, *args = CALLS[name](device)
    return {text for op in ts.profile(fn, device)(*args).ops for text in op.config.values()}


@pytest.mark.parametrize("device", ["n150", "p150"])
@pytest.mark.parametrize("name", CALLS)
def test_ttnn_takes_the_names_and_the_keywords(name, device):
    texts = texts_of(name, device)
    assert any(name in text for text in texts)
    assert {text: wrong for text in texts if (wrong := list(refusals(text)))} == {}
