"""`matmul`, `softmax`, `attention` and `conv2d`: their values, placements, configs and errors."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tessella as ts
from tessella.testing import assert_same_bits

from support import (
    assert_close,
    jit_pulled_back,
    mesh_of,
    normal,
    only_op,
    pulled_back,
    relative_error,
    shaped,
    sharded,
    unrounded,
)

pytestmark = pytest.mark.unoptimised

half = functools.partial(shaped, dtype="bfloat16")
A, B, BIAS = normal(2, 40, 64), normal(64, 96, seed=1) / 8, normal(96, seed=2)
Q, K, V = normal(2, 8, 4, 16), normal(2, 12, 2, 16, seed=1), normal(2, 12, 2, 16, seed=2)
MASK = normal(2, 1, 8, 12, seed=3) > -1
IMAGE, KERNEL = normal(2, 9, 8, 4), normal(3, 2, 2, 6, seed=1)
GRID = {"compute_with_storage_grid_size": (8, 8), "in0_block_w": 4}


def convolved(x, w, b):
    axes = ("NHWC", "HWIO", "NHWC")
    y = jax.lax.conv_general_dilated(x, w, (2, 1), [(1, 0), (2, 1)], None, (1, 2), axes, 2)
    return jax.nn.relu(y + b[None, None, None])


CALLS = {
    "matmul": (
        {"activation": "silu"},
        lambda a, b, bias: jax.nn.silu(jnp.einsum("bmk,kn->bmn", a, b) + bias[None, None]),
        (A, B, BIAS),
    ),
    "softmax": (
        {"mask": MASK[0, 0]},
        lambda x: jax.nn.softmax(x, where=MASK[:1, 0]),
        (Q.reshape(-1, 8, 4)[:3].repeat(3, 2),),
    ),
    "attention": (
        {"mask": MASK, "is_causal": False, "scale": 0.3},
        functools.partial(jax.nn.dot_product_attention, mask=MASK, scale=0.3),
        (Q, K, V),
    ),
    "conv2d": (
        {
            "stride": (2, 1),
            "padding": (1, 0, 2, 1),
            "dilation": (1, 2),
            "groups": 2,
            "activation": "relu",
        },
        convolved,
        (IMAGE, KERNEL, BIAS[:6]),
    ),
}
CHIPS_ERROR = {"matmul": 2e-3, "softmax": 0.04, "attention": 0.04, "conv2d": 0.02}
"""With ttnn's defaults. Only matmul's are float32 sums, and the exponentials are the fast one."""
each_function = pytest.mark.parametrize("name", CALLS)


@pytest.mark.extended
@each_function
def test_it_and_its_twin_have_jaxs_values_and_gradients(name):
    options, plain, args = CALLS[name]
    wanted = jit_pulled_back(plain, *args)
    ours, twin = (functools.partial(getattr(each, name), **options) for each in (ts, ts.reference))
    assert_close(jit_pulled_back(twin, *args), wanted)
    assert_close(unrounded(functools.partial(pulled_back, ours), *args), wanted)
    assert 1e-4 < relative_error(jit_pulled_back(ours, *args), wanted) < CHIPS_ERROR[name]


@pytest.mark.extended
@each_function
def test_forward_mode_and_second_derivatives(name):
    options, plain, (x, *rest) = CALLS[name]

    def derivatives(fn):
        loss = lambda x: (fn(x, *rest) ** 2).sum()
        return jax.jit(lambda x: (jax.jvp(loss, [x], [x]), jax.jvp(jax.grad(loss), [x], [x])))

    ours = derivatives(functools.partial(getattr(ts, name), **options))
    assert_close(unrounded(ours, x), wanted := derivatives(plain)(x), 1e-3)
    assert relative_error(ours(x), wanted) < 2 * CHIPS_ERROR[name]


@pytest.mark.parametrize("device", ["n150", "bow"])
@each_function
def test_it_is_one_primitive_and_its_gradient_is_priced(name, device):
    options, _, args = CALLS[name]
    fn = functools.partial(getattr(ts, name), **options, device=device)
    assert [eqn.primitive.name for eqn in jax.make_jaxpr(fn)(*args).eqns] == [name]
    forward = ts.profile(fn)(*args)
    assert name in [op.name for op in forward.ops]
    assert device != "bow" or {op.basis for op in forward.ops} == {"extrapolated"}
    both = ts.profile(jax.value_and_grad(lambda *xs: fn(*xs).sum(), range(len(args))))(*args)
    assert both.cycles > 1.5 * forward.cycles


def test_results_follow_the_first_operand_unless_told_otherwise():
    a = ts.grid_put(A, ts.L1_MEMORY_CONFIG, ts.bfloat8_b)
    for options in (
        {},
        {"data_format": jnp.bfloat16, "memory_config": sharded((80, 96), "width", 3)},
    ):
        y, twin = (module.matmul(a, B, **options) for module in (ts, ts.reference))
        assert (
            y.memory_config == twin.memory_config == options.get("memory_config", a.memory_config)
        )
        assert y.data_format == twin.data_format == options.get("data_format", ts.bfloat8_b)
        assert_close(y.array, twin.array, 2**-5)
    assert only_op(ts.matmul, a, B).bytes_moved < only_op(ts.matmul, A, B).bytes_moved


def test_on_an_ipus_tiles():
    x = ts.tile_put_sharded(normal(3, 16, 16), (4, 9, 11), "bow")
    for fn, args in ((ts.matmul, (x, x)), (ts.softmax, (x,))):
        assert fn(*args).tiles == tuple(only_op(fn, *args).tile_cycles) == x.tiles


def test_in_shard_map_a_shared_weights_gradient_is_summed_and_counted():
    specs = {"in_specs": (jax.P("d"), jax.P()), "out_specs": jax.P("d")}
    fn = jax.shard_map(functools.partial(ts.matmul, device="n300"), mesh=mesh_of(d=2), **specs)
    step = jax.grad(lambda b: fn(A, b).sum())
    on_one_chip = jax.jit(jax.grad(lambda b, a: ts.matmul(a, b, device="n300").sum()))
    assert_same_bits(jax.jit(step)(B), on_one_chip(B, A[:1]) + on_one_chip(B, A[1:]))
    assert "all_reduce" in [op.name for op in ts.profile(step, "n300")(B).ops]


def test_ttnns_defaults():
    def fidelity(a, b, **options):
        text = only_op(ts.matmul, a, b, **options).config["compute_kernel_config"]
        return text.split("MathFidelity.")[1].split(",")[0]

    narrow = ts.grid_put(half(256, 256), ts.DRAM_MEMORY_CONFIG, ts.bfloat8_b)
    config = ts.MatmulMultiCoreReuseMultiCastProgramConfig(**GRID, per_core_M=1, per_core_N=1)
    assert fidelity(half(256, 256), narrow) == "HiFi2"
    assert (
        fidelity(narrow, narrow)
        == fidelity(half(256, 256), narrow, program_config=config)
        == "LoFi"
    )
    assert fidelity(shaped(256, 256), shaped(256, 256)) == "HiFi4"
    assert (
        "q_chunk_size=32"
        in only_op(ts.attention, *[half(1, 256, 2, 64)] * 3).config["program_config"]
    )


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((576, 1024), (1024, 3072)),
        ((32, 1024), (1024, 4096)),
        ((8192, 64), (64, 64)),
        ((64, 128, 64), (64, 64, 128)),
    ],
)
def test_the_config_that_is_shown_asks_for_the_same_kernel(a, b):
    chosen = only_op(ts.matmul, half(*a), half(*b), device="n150")
    config = eval(chosen.config["program_config"], {"ttnn": ts})
    asked = only_op(
        functools.partial(ts.matmul, program_config=config, math_fidelity="HiFi2"),
        half(*a),
        half(*b),
        device="n150",
    )
    assert asked.cycles == chosen.cycles and asked.config == chosen.config


@pytest.mark.parametrize(
    "config",
    [
        sharded((640, 256), "height", 10, 2),
        ts.create_sharded_memory_config((640, 256), ts.CoreGrid(x=5, y=4), "block", "col_major"),
        sharded((640, 256), "block", 4, 5),
    ],
)
def test_the_memory_config_that_is_shown_is_the_one_asked_for(config):
    text = only_op(ts.matmul, half(640, 64), half(64, 256), memory_config=config).config
    assert eval(text["memory_config"], {"ttnn": ts}) == config


def test_dram_sharded_weights_are_read_by_the_cores_beside_the_banks():
    spec = sharded((4096, 4096), "width", 8).shard_spec
    banks = ts.MemoryConfig(ts.TensorMemoryLayout.WIDTH_SHARDED, ts.BufferType.DRAM, spec)
    config = ts.MatmulMultiCoreReuseMultiCastDRAMShardedProgramConfig(
        in0_block_w=4, per_core_M=1, per_core_N=4
    )
    b = ts.grid_put(half(4096, 4096), banks, ts.bfloat8_b, "n150")
    product = functools.partial(ts.matmul, program_config=config)
    ops = ts.profile(product, "n150")(half(32, 4096), b).ops
    assert [op.name for op in ops] == ["reshard", "matmul", "reshard"]
    assert ops[1].num_tiles == 12


def test_an_image_too_large_for_l1_is_taken_in_slices():
    ops = ts.profile(functools.partial(ts.conv2d, padding=1), "n150")(
        half(4, 512, 512, 128), half(3, 3, 128, 128)
    ).ops
    kernels = [op for op in ops if op.name == "conv2d"]
    assert len(kernels) > 1
    assert 1 <= sum(op.operations for op in kernels) / (2 * 4 * 512**2 * 9 * 128**2) < 1.2


def two_d(**fields):
    return ts.MatmulMultiCoreReuseMultiCastProgramConfig(**GRID | fields)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ts.matmul(A, B.T), r"a has shape \(2, 40, 64\) and b \(96, 64\)"),
        (lambda: ts.matmul(A, B, BIAS[:5]), r"bias has shape \(5,\).*\(96,\)"),
        (lambda: ts.matmul(A, B, activation="swish"), "unknown activation 'swish'.*silu"),
        (lambda: ts.matmul(A, B, math_fidelity="HiFi9"), "unknown math_fidelity"),
        (lambda: ts.matmul(A.astype(np.int32), B), "a is int32.*cast"),
        (lambda: ts.matmul(A, B, program_config=types.SimpleNamespace()), "is no config"),
        (lambda: ts.matmul(A, B, program_config="ttnn", device="bow"), "is an IPU"),
        (lambda: ts.attention(Q, K, V, interpret=True), "cannot be interpreted"),
        (lambda: two_d(per_core_M=0, per_core_N=1), "per_core_M must be >= 1"),
        (
            lambda: ts.matmul(
                A,
                B,
                program_config=two_d(
                    per_core_M=1, per_core_N=1, compute_with_storage_grid_size=(2, 2)
                ),
            ),
            "3x3 shares.*2x2 grid",
        ),
        (
            lambda: ts.matmul(
                A,
                B,
                program_config=two_d(
                    per_core_M=3, per_core_N=1, out_subblock_h=2, out_subblock_w=1
                ),
            ),
            "must divide 3x1",
        ),
        (lambda: ts.softmax(A, mask=MASK), "mask has shape.*broadcasts to"),
        (lambda: ts.softmax(A, mask=np.ones(64, np.int32)), r"astype\(bool\)"),
        (lambda: ts.attention(Q[:, :, :3], K, V), "key heads that divide"),
        (lambda: ts.attention(Q, K, V, q_chunk_size=48), "multiple of 32"),
        (lambda: ts.conv2d(IMAGE, KERNEL), "groups=1"),
        (lambda: ts.conv2d(IMAGE, KERNEL, groups=2, padding=(1, 2, 3)), "has 3 sizes"),
        (lambda: ts.conv2d(IMAGE, KERNEL, groups=2, stride=0), "stride must be >= 1"),
    ],
)
def test_a_bad_argument_is_named(call, message):
    with pytest.raises(ts.TessellaError, match=message):
        call()


def test_empty_arrays_take_no_launch():
    for fn, args in (
        (ts.matmul, (A[:0], B)),
        (ts.softmax, (A[:0],)),
        (ts.attention, (Q[:0], K[:0], V[:0])),
    ):
        assert_same_bits(fn(*args), getattr(ts.reference, fn.__name__)(*args))
        assert not ts.profile(fn)(*args).ops


@pytest.mark.parametrize("activation", ["relu", "silu"])
def test_a_gradient_repeats_no_product_and_fuses_the_activations(activation):
    def step(a, b, dy):
        y, back = jax.vjp(functools.partial(ts.matmul, activation=activation, device="p150"), a, b)
        return y, back(dy)

    report = ts.profile(step, "p150")(*[half(256, 256)] * 3)
    names = ["matmul", activation, f"{activation}_backward", *["transpose", "matmul"] * 2]
    assert [op.name for op in report.ops] == names


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("compute_with_storage_grid_size", 8),
        ("compute_with_storage_grid_size", (2.5, 2)),
        ("per_core_M", None),
        ("transpose_mcast", "no"),
    ],
)
def test_a_config_names_the_field_that_is_wrong(field, value):
    fields = GRID | {"per_core_M": 1, "per_core_N": 1, field: value}
    with pytest.raises(ts.TessellaError, match=field):
        ts.MatmulMultiCoreReuseMultiCastProgramConfig(**fields)


def test_two_activations_are_refused():
    config = ts.MatmulMultiCoreReuseMultiCastProgramConfig(
        **GRID, per_core_M=1, per_core_N=1, fused_activation="gelu"
    )
    with pytest.raises(ts.TessellaError, match="'relu', but the config has 'gelu'"):
        ts.matmul(A, B, activation="relu", program_config=config, device="p150")
