"""Functions that are easy to price wrongly, on p150 in bfloat16 unless they say otherwise."""

import dataclasses
import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import spellings
from flax import linen, nnx
from jax import lax
from jax.experimental import pallas

import tessella as ts
from tessella.sim._workload import peaks

from support import assert_close, jit_pulled_back, normal, shaped

pytestmark = [pytest.mark.both_jax, pytest.mark.unoptimised]

half = functools.partial(shaped, dtype="bfloat16")
each_family = pytest.mark.parametrize("device", ["p150", "bow"])


def report_of(fn, *args, device="p150", **options):
    report = ts.profile(ts.offload(fn, device, **options), device)(*args)
    assert not report.host_ops
    return report


def cycles(fn, *args, **options):
    return report_of(fn, *args, **options).cycles


def names(fn, *args, **options):
    return [op.name for op in report_of(fn, *args, **options).ops]


def of_linen(model, *args, **options):
    weights = jax.eval_shape(model.init, jax.random.key(0), *args)
    return names(model.apply, weights, *args, **options)


def trained(fn, *args, device="p150"):
    """The launches of the backward pass, for the first argument."""
    offloaded = ts.offload(fn, device)
    step = lambda dy, x, *rest: (lambda y, back: (y, back(dy)))(
        *jax.vjp(lambda x: offloaded(x, *rest), x)
    )
    ops = ts.profile(step, device)(jax.eval_shape(fn, *args), *args).ops
    return [op.name for op in ops[len(names(fn, *args, device=device)) :]]


def test_attention_has_one_price_with_the_public_kernel():
    functions = [functools.partial(fn, causal=False, window=None) for fn in spellings.ATTENTION]
    prices = {cycles(fn, *[half(1, 1024, 12, 64)] * 3) for fn in (*functions[:3], ts.attention)}
    assert len(prices) == 1 and prices.pop() < 400_000


def test_a_causal_mask_saves_work_a_window_more_and_any_other_mask_is_read():
    qkv, attend = [half(1, 2048, 8, 64)] * 3, jax.nn.dot_product_attention
    windowed, causal, masked = (
        report_of(fn, *qkv, *mask).ops
        for fn, *mask in (
            (functools.partial(attend, is_causal=True, local_window_size=(255, 0)),),
            (functools.partial(attend, is_causal=True),),
            (lambda q, k, v, m: attend(q, k, v, mask=m), shaped(1, 1, 2048, 2048, dtype=bool)),
        )
    )
    assert windowed[0].config["sliding_window_size"] == "256"
    assert 2 * windowed[0].operations < causal[0].operations < 0.6 * masked[-1].operations


@pytest.mark.parametrize(
    "mask", [np.tri(128).T, np.tri(128) * (np.arange(128) != 70), np.eye(128)[::-1]]
)
def test_a_mask_that_is_no_band_is_not_taken_for_one(mask):
    fn = functools.partial(jax.nn.dot_product_attention, mask=mask.astype(bool))
    *_, scaling, op = report_of(fn, *[half(1, 128, 2, 32)] * 3).ops
    assert scaling.name == "mul"
    assert op.config["is_causal"] == "False"


def test_weights_that_are_returned_are_stored():
    def fn(q, k, v):
        weights = jax.nn.softmax(q @ k.mT)
        return weights @ v, weights

    assert names(fn, *[half(4, 128, 64)] * 3) == ["transpose", "matmul", "softmax", "matmul"]


def test_decode_reads_each_key_once_for_a_group_of_heads():
    q, cache = half(8, 1, 32, 128), half(8, 2048, 8, 128)
    (op,) = report_of(jax.nn.dot_product_attention, q, cache, cache).ops
    assert 1 <= op.bytes_moved / (2 * 2 * cache.size) < 1.1


def test_a_mask_adds_only_its_own_cost_to_a_softmax():
    x, mask = half(8, 512, 512), shaped(8, 512, 512, dtype=bool)
    plain, masked = (
        cycles(jax.nn.softmax, x),
        report_of(lambda x, m: jax.nn.softmax(x, where=m), x, mask),
    )
    assert [op.name for op in masked.ops] == ["mask_keep", "softmax"]
    assert plain < masked.ops[1].cycles < 1.5 * plain


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: jnp.exp(x) / jnp.exp(x).sum(-1),
        lambda x: jnp.exp(x) / jnp.exp(x).mean(-1, keepdims=True),
        lambda x: jnp.exp(x) / jnp.exp(2 * x).sum(-1, keepdims=True),
    ],
)
def test_what_only_looks_like_a_softmax_is_not_one(fn):
    assert "softmax" not in names(fn, half(64, 64))


def test_a_tied_embedding_is_a_matmul():
    embed, x = linen.Embed(4096, 4096, param_dtype=jnp.bfloat16), half(32, 4096)
    weights = jax.eval_shape(embed.init, jax.random.key(0), shaped(1, dtype="int32"))
    tied = cycles(functools.partial(embed.apply, method="attend"), weights, x)
    assert tied == cycles(spellings.PRODUCT[1], x, half(4096, 4096), weight_argnums=1)


def test_contractions_that_are_no_matmuls():
    a, g = half(512, 1024), shaped(4096, 4096)
    assert cycles(functools.partial(jnp.einsum, "ij,ij->ij"), a, a) == cycles(jnp.multiply, a, a)
    assert cycles(jnp.vdot, g, g) == cycles(lambda a, b: (a * b).sum(), g, g)
    assert cycles(lambda g: g.reshape(-1).sum(), g) == cycles(jnp.sum, g)
    rowwise = functools.partial(jnp.einsum, "ij,ij->i")
    assert cycles(rowwise, a, a) == cycles(lambda a, b: lax.reduce_sum(a * b, [1]), a, a)


def test_one_more_row_is_no_cheaper_unless_ttnns_split_is_asked_for():
    def of(rows, **options):
        return cycles(functools.partial(ts.matmul, **options), half(rows, 1024), half(1024, 1024))

    assert of(513) > 0.9 * of(512)
    assert of(513, program_config="ttnn") < 0.7 * of(512, program_config="ttnn")


def test_a_result_that_is_a_broadcast_is_written():
    report = report_of(lambda row: jnp.broadcast_to(row, (8192, 8192)) * 2, half(8192))
    assert report.cycles > 2 * 8192**2 / peaks(report.device)[1]


def test_an_ipus_sums_have_no_dip():
    fewer, more = (cycles(lambda x: x.sum(1), shaped(n, 128), device="bow") for n in (7360, 8192))
    assert fewer <= more


@pytest.mark.parametrize("adds", [False, True])
def test_a_norm_that_feeds_three_layers_is_launched_once(adds):
    class Projections(linen.Module):
        @linen.compact
        def __call__(self, x):
            y = linen.LayerNorm()(x + x[::-1] if adds else x)
            return [linen.Dense(64, dtype=jnp.bfloat16)(y) for _ in range(3)]

    launches = of_linen(Projections(), shaped(64, 64))[adds:]
    assert launches == ["residual_" * adds + "layer_norm", "cast", *["matmul"] * 3]


def ada_ln(x, y, gate, scale, shift):
    h = x + gate * y
    return h, linen.LayerNorm(use_scale=False, use_bias=False).apply({}, h) * (1 + scale) + shift


@each_family
def test_ada_ln_is_one_launch_each_way(device):
    x, row = shaped(8, 256, 1152), shaped(8, 1, 1152)
    fused = lambda x, y, g, s, b: ts.residual_layer_norm(
        x, y, s, b, gate=g, zero_centered_gamma=True, eps=1e-6
    )
    args = (x, x, row, row, row)
    (found,), (direct,) = (
        report_of(ada_ln, *args, device=device).ops,
        ts.profile(fused, device)(*args).ops,
    )
    assert found == dataclasses.replace(direct, bits="modelled")  # its values are two ops'
    assert trained(ada_ln, *args, device=device) == ["residual_layer_norm_backward"]


@pytest.mark.extended
def test_ada_lns_values():
    args = [normal(*shape, seed=i) for i, shape in enumerate([(3, 8, 64)] * 2 + [(3, 1, 64)] * 3)]
    fused = lambda x, y, g, s, b: ts.residual_layer_norm(
        x, y, s, b, gate=g, zero_centered_gamma=True, eps=1e-6
    )
    for fn in (fused, ts.offload(ada_ln)):
        assert_close(jit_pulled_back(fn, *args), jit_pulled_back(ada_ln, *args))


def test_grid_put_inside_offload():
    def placing(config, data_format=None, before=jnp.exp):
        return lambda x, w: ts.grid_put(before(x), config, data_format).array @ w

    x, narrow = half(512, 512), (ts.DRAM_MEMORY_CONFIG, ts.bfloat8_b)
    made, moved = (report_of(placing(*narrow, f), x, x).ops for f in (jnp.exp, lambda x: x))
    assert [(op.name, op._request.result.dtype) for op in made[:-1]] == [("exp", "bfloat8_b")]
    assert [(op.name, op._request.result.dtype) for op in moved[:-1]] == [("copy", "bfloat8_b")]
    exp, product = report_of(placing(ts.L1_MEMORY_CONFIG), x, x).ops
    assert exp.config["memory_config"] == "ttnn.L1_MEMORY_CONFIG"
    assert (exp.bytes_moved, product.bytes_moved) == (2 * x.size, 4 * x.size)
    values, fn = normal(32, 32), lambda x: ts.grid_put(x, *narrow).array
    ts.testing.assert_same_bits(ts.offload(fn)(values), fn(values))


DROPOUTS = [
    lambda x, key: linen.Dropout(0.1, deterministic=False).apply({}, x, rngs={"dropout": key}),
    lambda x, key: nnx.Dropout(0.1)(x, rngs=nnx.Rngs(key)),
    lambda x, key: eqx.nn.Dropout(0.1)(x, key=jax.random.split(key)[1]),
    lambda x, key: x * jax.random.bernoulli(key, 0.9, x.shape) / 0.9,
]


@pytest.mark.parametrize("fn", DROPOUTS)
def test_dropout_is_one_launch_each_way(fn):
    x, key = half(512, 1024), jax.random.key(0)
    assert (names(fn, x, key), trained(fn, x, key)) == (["dropout"], ["dropout_backward"])


@pytest.mark.extended
def test_dropout_keeps_its_mask():
    x, fn = normal(32, 32), lambda x: DROPOUTS[0](x, jax.random.key(3))
    assert_close(jit_pulled_back(ts.offload(fn), x), jit_pulled_back(fn, x), 1e-6)


def test_each_row_of_a_ragged_dot_meets_one_matrix():
    args = half(4096, 512), half(8, 512, 512), shaped(8, dtype="int32")
    (op,) = report_of(lax.ragged_dot, *args).ops
    assert 1 <= op.operations / (2 * 4096 * 512 * 512) < 1.25  # with the padding of uneven shares
    assert trained(lax.ragged_dot, *args) == ["ragged_dot_backward"]


def convolved(x, w, stride=1, **options):
    axes = {3: ("NWC", "WIO", "NWC"), 4: ("NHWC", "HWIO", "NHWC"), 5: ("NDHWC", "DHWIO", "NDHWC")}
    strides = (stride,) * (x.ndim - 2)
    return lax.conv_general_dilated(
        x, w, strides, "SAME", dimension_numbers=axes[x.ndim], **options
    )


IDS, IMAGE = shaped(256, dtype="int32"), shaped(2, 28, 28, 64)
KERNELS = [
    ("conv2d", convolved, IMAGE, shaped(3, 3, 64, 64)),
    (
        "conv2d",
        functools.partial(convolved, stride=2, rhs_dilation=(2, 2)),
        IMAGE,
        shaped(3, 3, 64, 32),
    ),
    ("conv2d", functools.partial(convolved, feature_group_count=64), IMAGE, shaped(3, 3, 1, 64)),
    (
        "conv2d",
        functools.partial(convolved, feature_group_count=512),
        shaped(2, 300, 512),
        shaped(4, 1, 512),
    ),
    ("conv2d", convolved, shaped(2, 300, 80), shaped(3, 80, 96)),
    ("conv2d", convolved, shaped(1, 6, 12, 12, 32), shaped(3, 3, 3, 32, 32)),
    ("conv2d", lambda x, w: lax.conv_transpose(x, w, (2, 2), "SAME"), IMAGE, shaped(3, 3, 64, 32)),
    ("max_pool", lambda x: linen.max_pool(x, (3, 3), (2, 2), "SAME"), IMAGE),
    ("avg_pool", lambda x: linen.avg_pool(x, (2, 2), (2, 2)), IMAGE),
    ("argmax", lambda x: x.argmax(-1), shaped(256, 512)),
    ("cumsum", lambda x: x.cumsum(-1), shaped(256, 512)),
    ("sort", jnp.sort, shaped(256, 512)),
    ("sort", jnp.argsort, shaped(256, 512)),
    ("top_k", lambda x: lax.top_k(x, 8)[0], shaped(256, 512)),
    ("gather", lambda table, ids: table[ids], shaped(1000, 64), IDS),
    ("scatter", lambda x, ids, rows: x.at[ids].add(rows), shaped(1000, 64), IDS, shaped(256, 64)),
    (
        "update_cache",
        lambda c, x: lax.dynamic_update_slice(c, x, (0, 9, 0, 0)),
        shaped(8, 64, 4, 64),
        shaped(8, 1, 4, 64),
    ),
    ("gather", jnp.diagonal, shaped(256, 256)),
]


@each_family
@pytest.mark.parametrize("case", KERNELS, ids=lambda case: case[0])
def test_it_has_a_kernel_and_so_has_its_gradient(case, device):
    name, fn, *args = case
    launches = names(fn, *args, device=device)
    assert name in launches or (fn is jnp.diagonal and launches)
    if "float" in jax.eval_shape(fn, *args).dtype.name:
        floats = [i for i, x in enumerate(args) if "float" in x.dtype.name]
        step = jax.grad(lambda *xs: ts.offload(fn, device)(*xs).sum(), floats)
        assert ts.profile(step, device)(*args).cycles > 0  # an op with no kernel would warn


def test_an_embedding_is_one_launch_and_its_gradient_two():
    fn, args = lambda table, ids: jnp.take(table, ids, axis=0), (half(1000, 64), IDS)
    assert (names(fn, *args), trained(fn, *args)) == (["gather"], ["copy", "scatter"])


def test_a_measured_convolution_takes_its_profiles_cycles():
    fn, args = ts.offload(convolved), (normal(1, 8, 8, 32), normal(3, 3, 32, 32))
    assert ts.elapsed(ts.measure(fn)(*args)[1]).max() == ts.profile(fn)(*args).cycles > 0


def test_each_unary_function_has_a_price_of_its_own():
    x = ts.grid_put(half(2048, 2048), ts.L1_MEMORY_CONFIG)
    functions = (jnp.exp, jnp.log, jnp.sin, jnp.tan, jnp.arcsin, jnp.cbrt, lax.erf)
    prices = [cycles(fn, x, memory_config=ts.L1_MEMORY_CONFIG) for fn in functions]
    assert len(set(prices)) == len(functions)


def doubled_by_pallas(x):
    def kernel(x, y):
        y[...] = 2 * x[...]

    return pallas.pallas_call(kernel, shaped(*x.shape), interpret=True)(x)


@pytest.mark.parametrize(("name", "fn"), [("pallas_call", doubled_by_pallas), ("fft", jnp.fft.fft)])
def test_an_op_with_no_kernel_warns_on_every_clock_or_is_refused(name, fn):
    x, offloaded = normal(64, 64), ts.offload(lambda x: fn(x + 1).real)
    with pytest.warns(UserWarning, match=f"no kernel for .*{name}"):
        assert name in ts.profile(offloaded)(x).host_ops
    with pytest.warns(UserWarning, match=f"no kernel for .*{name}"):
        ts.measure(offloaded)(x)
    with pytest.warns(UserWarning, match=f"no kernel for .*{name}"):
        jax.jit(lambda x: ts.cycle_count(offloaded(x))).lower(x)
    with pytest.raises(ts.UnsupportedError, match=f"no kernel for .*{name}"):
        ts.offload(fn, strict=True)(x)


def test_a_gradient_inside_offload_warns():
    with pytest.warns(UserWarning, match=r"grad\(offload\(fn\)\)"):
        assert len(names(jax.grad(lambda x: jax.nn.gelu(x).sum()), shaped(64, 64))) > 2


class ConvBlock(linen.Module):
    @linen.compact
    def __call__(self, x):
        return linen.relu(linen.BatchNorm(use_running_average=True)(linen.Conv(64, (3, 3))(x)))


def test_an_inference_batch_norm_is_folded_into_its_convolution():
    alone = ["reshard", "halo", "conv2d", "reshard"]
    assert of_linen(ConvBlock(), IMAGE) == alone
    conv, norm = (
        nnx.Conv(64, 64, (3, 3), rngs=nnx.Rngs(0)),
        nnx.BatchNorm(64, use_running_average=True, rngs=nnx.Rngs(0)),
    )
    structure, state = nnx.split(nnx.Sequential(conv, norm, nnx.relu))
    assert names(lambda state, x: nnx.merge(structure, state)(x), state, IMAGE) == alone
    model = eqx.nn.Conv2d(64, 64, 3, padding=1, dtype=jnp.float32, key=jax.random.key(0))
    channels_first = names(lambda m, x: jax.nn.relu(jax.vmap(m)(x)), model, shaped(2, 64, 28, 28))
    assert channels_first == ["transpose", "tilize", *alone, "untilize", "transpose"]


def test_work_on_weights_is_done_at_load_time_unless_it_is_returned():
    fn, args = (
        lambda w, x: x @ (w["a"] + w["b"]).astype(x.dtype),
        ({"a": shaped(64, 64), "b": shaped(64, 64)}, half(64, 64)),
    )
    assert names(fn, *args) == ["matmul"]
    assert names(fn, *args, weight_argnums=()) == ["add", "cast", "matmul"]
    assert names(lambda w, x: (x @ (s := w["a"] + w["b"]), s), args[0], shaped(64, 64)) == [
        "add",
        "matmul",
    ]
    bare = lambda x, w: x @ jnp.exp(w)
    assert [names(bare, *[half(64, 64)] * 2, weight_argnums=n) for n in (None, 1)] == [
        ["exp", "matmul"],
        ["matmul"],
    ]


def test_a_larger_top_k_is_never_cheaper():
    def cycles(k):
        return ts.profile(ts.offload(lambda x: lax.top_k(x, k), "p150"))(x).cycles

    x = shaped(32, 32768, dtype="bfloat16")
    assert cycles(32) < cycles(64) < cycles(65) < cycles(512)


@each_family
def test_group_norm_is_one_launch_each_way(device):
    model = linen.GroupNorm(8)
    weights = jax.eval_shape(model.init, jax.random.key(0), IMAGE)
    fn = lambda x, weights: model.apply(weights, x)
    assert names(fn, IMAGE, weights, device=device) == ["group_norm"]
    assert trained(fn, IMAGE, weights, device=device) == ["group_norm_backward"]
    layer = nnx.GroupNorm(64, 8, rngs=nnx.Rngs(0))
    assert names(lambda x: layer(x), IMAGE, device=device) == ["group_norm"]


def test_self_attention_is_a_ports_launches_in_each_library():
    x, attention = shaped(2, 128, 128), [*["cast"] * 3, "attention", "cast"]  # it refuses float32
    wanted = ["matmul", "create_heads", *attention, "concat_heads", "matmul"]
    structure, state = nnx.split(nnx.MultiHeadAttention(4, 128, decode=False, rngs=nnx.Rngs(0)))
    layer = eqx.nn.MultiheadAttention(4, 128, dtype=jnp.float32, key=jax.random.key(0))
    assert of_linen(linen.SelfAttention(4), x) == wanted
    assert names(lambda state, x: nnx.merge(structure, state)(x), state, x) == wanted
    assert names(lambda layer, x: jax.vmap(layer)(x, x, x), layer, x) == wanted

    def by_hand(w, x):
        q, k, v = (a.reshape(2, 128, 4, 32).swapaxes(1, 2) for a in jnp.split(x @ w[0], 3, -1))
        return (jax.nn.softmax(q @ k.mT / 8) @ v).swapaxes(1, 2).reshape(x.shape) @ w[1]

    assert names(by_hand, [shaped(128, 384), shaped(128, 128)], x) == wanted


def test_a_mask_that_is_read_inside_the_softmax_is_attentions_operand():
    def attention(q, k, v, mask, is_inside):
        scores = q @ k.mT
        if not is_inside:
            return jax.nn.softmax(jnp.where(mask, scores, -jnp.inf)) @ v
        hidden = lambda: jnp.where(mask, scores, -jnp.inf)
        weights = jnp.exp(hidden() - hidden().max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True) @ v

    args = *[half(4, 256, 64)] * 3, shaped(256, 256, dtype="bool")
    inside, before = (report_of(functools.partial(attention, is_inside=i), *args) for i in (1, 0))
    assert [op.name for op in inside.ops] == ["mask_keep", "attention"]
    assert inside.ops[1].bytes_moved == before.ops[1].bytes_moved
    assert inside.cycles == before.cycles


def test_a_product_whose_algorithm_the_cpu_lacks_has_the_chips_values_and_cycles():
    named = lambda x: jnp.matmul(x, x, precision="TF32_TF32_F32")
    plain, x = lambda x: x @ x, jnp.eye(64) / 3
    on_chip = [ts.offload(fn, "n150", values="chip") for fn in (named, plain)]
    np.testing.assert_array_equal(*(fn(x) for fn in on_chip))
    assert len({ts.profile(fn)(x).cycles for fn in on_chip}) == 1
