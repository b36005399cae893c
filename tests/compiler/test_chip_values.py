"""`offload(values="chip")`: ordinary ops get their kernels' bits, at the price that they had."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import spellings
from flax import linen

import tessella as ts
from tessella.testing import assert_pcc, assert_same_bits

from plans import assert_has_the_chips_bits
from support import HALF, jit_pulled_back, mesh_of, normal, relative_error, shaped

pytestmark = pytest.mark.unoptimised

half = functools.partial(normal, dtype="bfloat16")
HALVED = ts.Policy(weights=jnp.bfloat16, activations=jnp.bfloat16)
NARROW = ts.Policy(weights=ts.bfloat8_b, activations=jnp.bfloat16, math_fidelity="LoFi")
X, W, BIAS = half(40, 96), half(96, 48, seed=1) / 8, half(48, seed=2)
QKV = [half(1, 40, 2, 64, seed=seed) for seed in range(3)]


def on_chip(fn, policy=ts.Policy(), device="p150", **options):  # noqa: B008
    return ts.offload(fn, device, policy=policy, **options)


class Block(linen.Module):
    @linen.compact
    def __call__(self, x):
        mask = jnp.arange(x.shape[1]) < x.shape[1] - 3
        x += linen.MultiHeadDotProductAttention(2, name="attention")(
            linen.LayerNorm()(x), mask=mask[None, None, None]
        )
        hidden = linen.gelu(linen.Dense(128, name="up")(linen.LayerNorm()(x)))
        return x + linen.Dense(x.shape[-1], name="down")(hidden)


class Residual(linen.Module):
    @linen.compact
    def __call__(self, x):
        y = linen.Conv(16, (3, 3), 2, use_bias=False)(x)
        y = linen.relu(linen.BatchNorm(use_running_average=True)(y))
        y = linen.max_pool(linen.relu(y + linen.Conv(16, (1, 1))(y)), (2, 2), (2, 2))
        return jax.nn.softmax(linen.Dense(10)(y.mean((1, 2))))


MODELS = {"block": (Block(), normal(2, 32, 64)), "residual": (Residual(), normal(2, 16, 16, 3))}
each_model = pytest.mark.parametrize("name", MODELS)


@functools.cache
def model(name):
    module, x = MODELS[name]
    leaves, tree = jax.tree.flatten(jax.jit(module.init)(jax.random.key(0), x))
    moved = [w + normal(*w.shape, seed=i) / 16 for i, w in enumerate(leaves)]
    return module.apply, jax.tree.unflatten(tree, moved), x


@pytest.mark.both_jax
@pytest.mark.parametrize(
    "dense",
    [
        lambda p, x: jax.nn.silu(x @ p[0] + p[1]),
        lambda p, x: jax.nn.silu(p[1] + jnp.einsum("kn,mk->mn", p[0], x)),
        lambda p, x: jax.nn.silu((p[0].T @ x.T).T + p[1]),
    ],
)
def test_a_dense_layer_has_the_public_kernels_bits(dense):
    placed = ts.grid_put(W, ts.DRAM_MEMORY_CONFIG, ts.bfloat8_b, "p150")
    wanted = ts.matmul(X, placed, BIAS, activation="silu", math_fidelity="LoFi")
    assert_same_bits(on_chip(dense, NARROW)((W, BIAS), X), wanted)


def test_a_convolution_has_its_matmuls_bits():
    image, kernel = X.reshape(1, 5, 8, 96), W[None, None]
    conv = lambda k, x: jax.lax.conv_general_dilated(
        x, k[0], (1, 1), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )
    options = {"math_fidelity": "LoFi", "packer_l1_acc": False, "device": "p150"}
    public = ts.conv2d(image, kernel, **options)
    policy = ts.Policy(math_fidelity="LoFi", packer_l1_acc=False)
    assert_same_bits(on_chip(conv, policy)([kernel], image), public)
    assert_same_bits(public.reshape(40, 48), ts.matmul(X, W, in0_block_w=3, **options))


@pytest.mark.parametrize("softmax", spellings.SOFTMAX)
def test_each_spelling_of_softmax_has_the_kernels_bits(softmax):
    assert_same_bits(on_chip(softmax)(X), ts.softmax(X, device="p150"))


@pytest.mark.extended
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("attend", spellings.ATTENTION)
def test_each_spelling_of_attention_has_the_kernels_bits(attend, causal):
    spelled = on_chip(functools.partial(attend, causal=causal, window=None))
    assert_same_bits(spelled(*QKV), on_chip(ts.attention)(*QKV, is_causal=causal))


def test_a_mask_has_the_kernels_bits():
    mask = normal(1, 1, 40, 40) > -1
    attend = on_chip(lambda q, k, v, m: jax.nn.dot_product_attention(q, k, v, mask=m))
    assert_same_bits(attend(*QKV, mask), on_chip(ts.attention)(*QKV, mask=mask))
    kept = normal(40, 96, seed=4) > -1
    softmax = on_chip(lambda x, m: jax.nn.softmax(x, where=m))
    assert_same_bits(softmax(X, kept), ts.softmax(X, mask=kept, device="p150"))


def test_todays_arguments_keep_todays_values():
    wanted = jax.jit(jnp.matmul)(X, W)
    assert_same_bits(ts.offload(jnp.matmul, math_fidelity="LoFi")(X, W), wanted)
    assert_same_bits(on_chip(jnp.matmul, NARROW, values="xla")(X, W), wanted)
    chips = ts.offload(jnp.matmul, "p150", math_fidelity="LoFi", values="chip")(X, W)
    assert_same_bits(chips, ts.matmul(X, W, math_fidelity="LoFi", device="p150"))


@pytest.mark.extended
@each_model
def test_a_model_is_less_accurate_at_a_lower_fidelity(name):
    fn, *args = model(name)
    exact = jax.jit(fn)(*args)
    high, low = (on_chip(fn, policy, strict=True)(*args) for policy in (HALVED, NARROW))
    assert_pcc(high, exact, 0.999)
    assert_pcc(low, exact, 0.99)
    assert 0 < abs(high - exact).mean() < abs(low - exact).mean() / 1.5


@pytest.mark.extended
@pytest.mark.parametrize("transform", ["call", "grad", "vmap", "optimize"])
@pytest.mark.parametrize(("device", "policy"), [("n150", NARROW), ("bow", ts.Policy())])
@each_model
def test_the_price_is_that_of_xlas_values(name, device, policy, transform):
    fn, weights, x = model(name)

    def priced(values):
        f = on_chip(fn, policy, device, values=values, optimize=transform == "optimize")
        called = {
            "grad": jax.grad(lambda w, x: f(w, x).sum()),
            "vmap": lambda w, x: jax.vmap(f, (None, 0))(w, jnp.stack([x] * 3)),
        }
        ops = ts.profile(called.get(transform, f), device)(weights, x).ops
        if transform == "grad":  # a fused activation then has its matmul's scope
            return sorted((op.name, op.shape, op.cycles) for op in ops)
        return [(op.name, op.scope, op.shape, op.cycles) for op in ops]

    assert priced("chip") == priced("xla")


@pytest.mark.extended
@pytest.mark.parametrize(("device", "policy"), [("n150", NARROW), ("bow", ts.Policy())])
@each_model
def test_the_kernels_that_are_priced_give_the_values(name, device, policy):
    assert_has_the_chips_bits(*model(name), device=device, policy=policy, optimize=True)


def test_each_op_says_how_its_bits_are_known():
    def fn(w, x):
        return jnp.log(jnp.cumsum(jnp.abs(x @ w[0]), 1))

    def bits(device="p150", x=X, **options):
        report = ts.profile(ts.offload(fn, device, **options), device)([W.astype(x.dtype)], x)
        assert ts.Report.from_json(report.to_json()).ops == report.ops
        assert report.ops[0].bits in str(report)
        return {op.name: op.bits for op in report.ops}

    assert set(bits().values()) == {"XLA's"}
    found = bits(values="chip")
    assert found["matmul"] == found["log"] == "matches ttsim"
    assert (found["abs"], found["cumsum"]) == ("modelled", "XLA's")
    assert bits("bow", X.astype("float16"), values="chip")["matmul"] == "modelled"
    with pytest.raises(ts.UnsupportedError, match=r"arithmetic for .*cumsum is not known"):
        on_chip(fn, strict=True)([W], X)


def test_an_ipu_rounds_its_partial_sums():
    a, b = normal(16, 2048, dtype="float16"), normal(2048, 16, seed=1, dtype="float16")
    exact = a.astype(np.float64) @ b.astype(np.float64)
    narrow, wide = (
        on_chip(jnp.matmul, ts.Policy(fp32_accumulate=flag), "bow")(a, b) for flag in (False, True)
    )
    assert (wide == exact.astype(np.float16)).mean() > 0.99
    assert abs(narrow - exact).mean() > 3 * abs(wide - exact).mean()


@pytest.mark.both_jax
def test_gradients_run_on_the_same_kernels():
    dy, policy = half(40, 48, seed=5), ts.Policy(math_fidelity="LoFi")
    dx, dw = jax.vjp(on_chip(jnp.matmul, policy), X, W)[1](dy)
    product = functools.partial(ts.matmul, math_fidelity="LoFi", device="p150")
    assert_same_bits((dx, dw), (product(dy, W.T), product(X.T, dy)))
    assert_same_bits((dx, dw), jax.vjp(product, X, W)[1](dy))


@pytest.mark.extended
@each_model
def test_a_models_gradients_are_close(name):
    fn, *args = model(name)
    found, wanted = (
        jit_pulled_back(each, *args)[1] for each in (on_chip(fn, ts.Policy(weights="bfloat16")), fn)
    )
    joined = lambda tree: np.concatenate([np.ravel(each) for each in jax.tree.leaves(tree)])
    assert_pcc(joined(found), joined(wanted), 0.99)


@pytest.mark.extended
def test_training_works():
    layers = linen.Sequential([linen.Dense(64), linen.gelu, linen.Dense(4)])
    x, optimiser = normal(64, 16), optax.adam(0.02)
    labels, weights = x[:, :4].argmax(1), layers.init(jax.random.key(0), x)
    fn = on_chip(layers.apply, NARROW)

    @jax.jit
    def step(weights, state):
        loss = lambda w: optax.softmax_cross_entropy_with_integer_labels(fn(w, x), labels).mean()
        value, gradients = jax.value_and_grad(loss)(weights)
        updates, state = optimiser.update(gradients, state)
        return optax.apply_updates(weights, updates), state, value

    state, losses = optimiser.init(weights), []
    for _ in range(40):
        weights, state, loss = step(weights, state)
        losses.append(loss)
    assert losses[-1] < losses[0] / 10


def layer(w, x):
    return jnp.tanh(x @ w[0]) + x


SQUARE = half(96, 96, seed=1) / 8


def scanned(w, x):
    return jax.lax.scan(lambda x, w: (layer([w], x), None), x, jnp.stack([w[0]] * 2))[0]


def looped(w, x):
    return jax.lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, layer(w, c[1])), (0, x))[1]


def branched(w, x):
    return jax.lax.cond(x[0, 0] < 100, lambda: layer(w, layer(w, x)), lambda: x)


def with_own_rule(w, x):
    own = jax.custom_vjp(layer)
    own.defvjp(lambda *xs: jax.vjp(layer, *xs), lambda back, dy: back(dy))
    return own(w, own(w, x))


def rematerialised(w, x):
    return jax.checkpoint(layer)(w, jax.jit(layer)(w, x))


@pytest.mark.both_jax
@pytest.mark.parametrize("fn", [scanned, looped, branched, with_own_rule, rematerialised])
def test_control_flow_changes_no_bit(fn):
    plain = on_chip(lambda w, x: layer(w, layer(w, x)), NARROW)
    assert_same_bits(on_chip(fn, NARROW)([SQUARE], X), plain([SQUARE], X))


@pytest.mark.extended
@pytest.mark.both_jax
@pytest.mark.parametrize("fn", [scanned, branched, with_own_rule, rematerialised])
def test_control_flow_has_the_chips_gradients(fn):
    def gradient(f):
        return jax.jit(jax.grad(lambda x: f([SQUARE], x).astype("float32").sum()))(X)

    found = gradient(on_chip(fn, NARROW))
    plain = gradient(on_chip(lambda w, x: layer(w, layer(w, x)), NARROW))
    exact = gradient(fn)
    assert abs(found - plain).mean() < abs(found - exact).mean() / 3


@pytest.mark.both_jax
def test_vmap_shard_map_and_export_change_no_bit():
    fn = on_chip(layer, NARROW)
    wanted = fn([SQUARE], X)
    assert_same_bits(
        jax.vmap(fn, (None, 0))([SQUARE], X.reshape(2, 20, 96)).reshape(40, 96), wanted
    )
    specs = {"mesh": mesh_of(d=2), "in_specs": (jax.P(), jax.P("d")), "out_specs": jax.P("d")}
    assert_same_bits(jax.jit(jax.shard_map(fn, **specs))([SQUARE], X), wanted)
    exported = jax.export.deserialize(jax.export.export(jax.jit(fn))([SQUARE], X).serialize())
    assert_same_bits(exported.call([SQUARE], X), wanted)
    again, first = (ts.profile(each, "p150")([SQUARE], X) for each in (exported.call, fn))
    assert again.ops == first.ops


def test_a_layout_changes_no_bit():
    fn, *args = model("block")
    first, other = (on_chip(fn, NARROW, max_cores=cores)(*args) for cores in (None, 3))
    assert_same_bits(first, other)


def test_symbolic_shapes_are_refused_with_a_way_out():
    x = shaped(*jax.export.symbolic_shape("n, 96"), dtype="bfloat16")
    with pytest.raises(ts.UnsupportedError, match="values='xla'"):
        jax.export.export(jax.jit(on_chip(layer)))([SQUARE], x)


@pytest.mark.extended
@pytest.mark.both_jax
def test_the_compiled_program_grows_in_step_with_depth():
    def size(depth):
        def blocks(w, x):
            for _ in range(depth):
                x = ts.reference.layer_norm(x + x @ w[0], w[0][0], w[0][1])
            return x

        f = on_chip(blocks, ts.Policy(activations=jnp.bfloat16, norm="ttnn"))
        return len(jax.jit(f).lower([shaped(32, 32)], shaped(32, 32)).compile().as_text())

    assert size(3) < 3.5 * size(1)


def test_layers_with_a_custom_derivative_share_one_recipe():
    def layers(depth, x):
        for _ in range(depth):
            scores = jnp.einsum("bqhd,bkhd->bhqk", x, x)
            x = jnp.einsum("bhqk,bkhd->bqhd", softmax(scores), x)
        return x

    softmax = jax.custom_jvp(lambda x: jax.nn.softmax(x))
    softmax.defjvp(lambda primals, tangents: jax.jvp(jax.nn.softmax, primals, tangents))
    ports = (jax.jit(on_chip(functools.partial(layers, depth))) for depth in (2, 4))
    two, four = (len(each.lower(QKV[0]).as_text()) for each in ports)
    assert four < 1.2 * two


@pytest.mark.parametrize(("device", "wanted"), [("p150", "float32"), ("bow", "float16")])
def test_a_format_that_the_models_dtype_cannot_hold_warns(device, wanted):
    port = on_chip(lambda x: x * x + x, ts.Policy(activations=wanted), device)
    jax.eval_shape(port, X.astype(np.float32))
    with pytest.warns(UserWarning, match=f"bfloat16 arrays.*policy's {wanted} activations"):
        jax.eval_shape(port, X)


@pytest.mark.both_jax
@pytest.mark.parametrize("draw", [jax.random.normal, jax.random.gumbel, jax.random.laplace])
def test_random_numbers_are_rounded_only_once_they_are_drawn(draw):
    noisy = lambda x, key: x + draw(key, x.shape, x.dtype)
    arguments = normal(64, 256), jax.random.key(0)
    assert_pcc(on_chip(noisy, HALVED)(*arguments), noisy(*arguments), 0.9999)


@pytest.mark.parametrize(
    "product", [lambda a, b: a[:, None] * b[None], lambda a, b: a[:, None] @ b[None]]
)
def test_angles_are_not_rounded(product):
    rates = np.float32(1e4 ** -np.linspace(0, 1, 64))
    turned = lambda x, positions: x * jnp.cos(product(jnp.float32(positions), rates))
    arguments = normal(32, 64), np.arange(1000, 1032)
    assert_pcc(on_chip(turned, HALVED)(*arguments), turned(*arguments), 0.9999)


def test_a_dense_layer_before_a_sine_is_still_the_chips():
    dense = lambda p, x: x @ p[0] + p[1][None]
    wanted = jnp.sin(on_chip(dense, NARROW)((W, BIAS), X))
    assert_same_bits(on_chip(lambda p, x: jnp.sin(dense(p, x)), NARROW)((W, BIAS), X), wanted)


def test_a_tiny_floor_is_no_relu():
    assert np.isfinite(on_chip(lambda x: jnp.log(jnp.maximum(x, 1e-15)), HALVED)(X)).all()


@pytest.mark.both_jax
def test_a_weight_has_its_format_whichever_index_picks_it():
    stack, narrow = half(2, 96, 48) / 8, ts.Policy(weights=ts.bfloat4_b)
    picked = on_chip(lambda p, x, i: x @ p[0][i], narrow)([stack], X, jnp.int32(1))
    assert_same_bits(picked, on_chip(lambda p, x: x @ p[0], narrow)([stack[1]], X))


def test_rows_of_a_table_keep_its_format():
    table, ids = normal(50, 64), np.arange(32)
    rows = on_chip(lambda p, ids: p[0][ids], ts.Policy(activations=ts.bfloat8_b))([table], ids)
    assert_same_bits(rows, table[ids].astype(jnp.bfloat16).astype(np.float32))


@pytest.mark.both_jax
@pytest.mark.parametrize("device", ["p150", "bow"])
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.var(-1),
        lambda x: x / x.std(0, keepdims=True),
        lambda x: jnp.einsum("ij,ij->i", x, x[::-1]),
        lambda x: jnp.einsum("i,j->ij", x[0], x[:, 0]),
        lambda x: jnp.broadcast_to(x, (2, *x.shape)),
    ],
)
def test_statistics_and_products_of_vectors_are_the_chips(fn, device):
    x, policy = normal(40, 96), ts.Policy(activations=HALF[device])
    assert 1e-5 < relative_error(on_chip(fn, policy, device, strict=True)(x), fn(x)) < 0.01


@pytest.mark.parametrize("activations", [jnp.bfloat16, ts.bfloat8_b])
def test_the_gradient_of_a_maximum_finds_where_it_was(activations):
    loss = lambda x: x.max(-1).sum() + (x + x).min(0).sum()
    x, port = normal(40, 96), on_chip(loss, ts.Policy(activations=activations))
    assert_pcc(jax.grad(port)(x), jax.grad(loss)(x), 0.95)
