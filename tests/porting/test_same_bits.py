"""A port's calls keep its bits from depending on padding, or on which kernel is the fastest."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.nn import dot_product_attention, sigmoid, softmax

import tessella as ts

from support import DATA

pytestmark = pytest.mark.unoptimised
BLOCKS = ts.Policy(weights=ts.bfloat8_b, activations=ts.bfloat8_b)
RAGGED, TOKENS = (40, 40), (1, 40, 1, 32)


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32).astype(jnp.bfloat16)


def source(fn, folder, *args):
    return (ts.port(fn, folder)(*args) / "model.py").read_text()


def looped(x):
    return jax.lax.fori_loop(0, 2, lambda _, y: 1 / softmax(y), x)


@pytest.mark.parametrize(
    ("fn", "shapes", "policy", "cleared"),
    [
        (lambda x: softmax((1 / x).T), [(40, 32)], None, ["softmax"]),
        (lambda x: softmax(1 / x), [(40, 32)], None, []),
        (lambda x: softmax(jnp.tanh(x + 1) @ x), [RAGGED], None, []),
        (lambda x: (softmax(x), x.min(1)), [RAGGED], None, ["softmax"]),
        (looped, [RAGGED], None, ["softmax"]),
        (lambda x: dot_product_attention(x, jnp.log(x), x), [TOKENS], None, ["attention"]),
        (lambda x: dot_product_attention(1 / x, x, 1 / x), [TOKENS], None, []),
        (lambda a, b: sigmoid(a) @ sigmoid(b), [(32, 48), (48, 32)], BLOCKS, ["matmul"]),
        (lambda a, b: softmax(a) @ sigmoid(b), [(32, 48), (48, 32)], BLOCKS, []),
        (lambda a, b: sigmoid(a) @ sigmoid(b), [(32, 48), (48, 32)], None, []),
    ],
)
def test_padding_is_cleared_only_where_it_can_spoil_a_kernel(fn, shapes, policy, cleared):
    fn = ts.offload(fn, "p150", policy=policy, weight_argnums=())
    plan = ts.profile(fn)(*(jnp.ones(shape, jnp.float32) for shape in shapes)).plan
    launches = [each for each in plan.launches() if each.cleared]
    assert [each.op.kind for each in launches] == cleared
    assert all("fill_pad" in [op.name for op in each.kernels] for each in launches)


def test_a_port_gives_the_softmax_what_it_has_cleared(tmp_path):
    fn = ts.offload(lambda x: softmax(1 / x), "p150", values="chip")
    assert "fill_implicit_tile_padding(reciprocal, 0.0)," in source(fn, tmp_path, normal(*RAGGED))


@pytest.mark.parametrize("name", ["mcast_in0", "without_l1_acc"])
def test_two_blocks_of_k_have_the_bits_of_the_kernel_that_a_port_calls(name, tmp_path):
    """Only a kernel that its caller has chosen keeps the first block in bfloat16."""
    config = ts.MatmulMultiCoreReuseMultiCast1DProgramConfig(
        compute_with_storage_grid_size=(2, 1), in0_block_w=2, per_core_M=1, per_core_N=1
    )
    is_chosen = name == "mcast_in0"
    options = {"program_config": config} if is_chosen else {"math_fidelity": "LoFi"}

    def product(x, w):
        return ts.matmul(x, w, data_format=ts.bfloat8_b, **options)

    fn = ts.offload(product, "p150", values="chip")
    text = source(fn, tmp_path, normal(1, 128), normal(128, 64))
    assert "mcast_in0=True" in text
    assert f"packer_l1_acc={is_chosen}" in text
    with np.load(DATA / "ttsim_two_blocks.npz") as ttsim, np.load(tmp_path / "example.npz") as own:
        np.testing.assert_array_equal(np.float32(own["result_0"]), ttsim[name])
