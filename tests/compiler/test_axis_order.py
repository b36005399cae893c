"""A permutation is launched, unless it cancels or falls on weights."""

import functools
import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from flax import linen
from jax import lax

import tessella as ts

from support import shaped

pytestmark = pytest.mark.unoptimised

half = functools.partial(shaped, dtype="bfloat16")
SQUARE = half(1024, 1024)
BLOCKS = ts.Policy(weights=ts.bfloat8_b, activations=ts.bfloat8_b)


def ops_of(fn, *args, **options):
    return ts.profile(ts.offload(fn, "n150", **options))(*args).ops


def names(fn, *args, **options):
    return [op.name for op in ops_of(fn, *args, **options)]


def cycles(fn, *args):
    return sum(op.cycles for op in ops_of(fn, *args))


def swapped(x):
    return x.reshape(32, 32, 1024).transpose(1, 0, 2)


@pytest.mark.parametrize("move", [jnp.transpose, swapped, lambda x: x.reshape(-1, 16)])
def test_a_move_after_a_product_costs_what_it_does_alone(move):
    """An argument would be uploaded in the layout that the move needs, so a launch makes it."""
    alone = cycles(lambda x: move(-x), SQUARE) - cycles(jnp.negative, SQUARE)
    apart = cycles(jnp.matmul, SQUARE, SQUARE) + alone
    assert cycles(lambda a, b: move(a @ b), SQUARE, SQUARE) == apart


@pytest.mark.parametrize("fn", [lambda a, b: a.T @ b, jnp.inner])
def test_a_transposed_operand_is_launched_unless_it_is_a_weight(fn):
    assert names(fn, SQUARE, SQUARE) == ["transpose", "matmul"]
    assert names(lambda x, w: x @ w.T, SQUARE, SQUARE, weight_argnums=1) == ["matmul"]


@pytest.mark.parametrize(
    ("fn", "wanted"),
    [
        (lambda a, b: (b.T @ a.T).T, ["matmul"]),
        (lambda a, b: swapped(swapped(a @ b).reshape(1024, 1024)), ["matmul"]),
        (lambda a, b: (jnp.exp(a.T) * b.T).T, ["exp", "mul"]),
        (lambda a, b: (jnp.exp(t := a.T), jnp.sin(t)), ["transpose", "exp", "sine"]),
        (lambda a, b: a.T @ b + (a.T @ a), ["transpose", "matmul", "matmul", "add"]),
    ],
)
def test_inverse_permutations_cancel_and_none_is_repeated(fn, wanted):
    assert names(fn, SQUARE, SQUARE) == wanted


def test_axes_that_stay_together_move_as_one():
    flat = lambda x, dy: x.reshape(-1, 1024).T @ dy.reshape(-1, 1024)
    summed, batch = functools.partial(jnp.einsum, "bti,btj->ij"), half(32, 32, 1024)
    wanted = cycles(lambda a, b: a.T @ b, SQUARE, SQUARE)
    assert cycles(flat, batch, batch) == cycles(summed, batch, batch) == wanted


def convolved(x, w):
    return lax.conv(x, w, (1, 1), "SAME")


def channels_first(w, x):
    x = jax.nn.gelu(convolved(x, w["kernel"]) * w["scale"] + w["scale"])
    x = jax.nn.relu(convolved(x, w["kernel"]) + x)
    x *= jax.nn.sigmoid(x.mean((2, 3), keepdims=True))
    x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID")
    groups = x.reshape(len(x), 8, -1, *x.shape[2:])
    x = jax.nn.standardize(groups, (2, 3, 4)).reshape(x.shape)
    x = jnp.concatenate([x[:, :32], jax.nn.softplus(x[:, 32:])], 1)
    return convolved(jnp.pad(x, ((0, 0), (0, 0), (1, 1), (1, 1))), w["kernel"])


def looped(w, x):
    step = lambda _, x: jax.nn.relu(convolved(x, w["kernel"]) + x)
    return lax.fori_loop(0, 3, step, x)


@pytest.mark.parametrize("policy", [None, BLOCKS])
@pytest.mark.parametrize("fn", [channels_first, looped])
def test_a_network_that_is_channels_first_pays_once_at_each_end(fn, policy):
    w = {"kernel": shaped(64, 64, 3, 3), "scale": shaped(1, 64, 1, 1)}
    launches = names(fn, w, shaped(2, 64, 16, 16), policy=policy)
    # Images of 16x16 would be padded as pages, so ttnn permutes their rows.
    assert launches[:2] + launches[-2:] == ["transpose", "tilize", "untilize", "transpose"]
    assert "transpose" not in launches[2:-2]
    # Only the padding and the gate's reshape take rows in between.
    before_tilizes = {a for a, b in itertools.pairwise(launches[2:]) if b == "tilize"}
    assert before_tilizes <= {"copy", "reshape"}


def test_it_is_otherwise_the_network_that_is_channels_last():
    keys = jax.random.split(jax.random.key(0), 2)
    first = [eqx.nn.Conv2d(64, 64, 3, padding=1, dtype=jnp.float32, key=key) for key in keys]
    last = linen.Sequential([linen.Conv(64, (3, 3)), linen.relu, linen.Conv(64, (3, 3))])
    weights = jax.eval_shape(last.init, jax.random.key(0), shaped(2, 28, 28, 64))
    fn = lambda m, x: jax.vmap(lambda x: m[1](jax.nn.relu(m[0](x))))(x)
    assert ops_of(fn, first, shaped(2, 64, 28, 28))[2:-2] == ops_of(
        last.apply, weights, shaped(2, 28, 28, 64)
    )


@pytest.mark.parametrize(("size", "stride"), [(7, 2), (8, 8)], ids=["windows", "patches"])
def test_the_host_puts_a_pictures_channels_last_unless_more_reads_it(size, stride):
    def stem(order, w, x):
        axes = order, "OIHW", "NHWC"
        return lax.conv_general_dilated(x, w["kernel"], (stride,) * 2, "SAME", None, None, axes)

    first, last = (functools.partial(stem, order) for order in ("NCHW", "NHWC"))
    w, picture = {"kernel": shaped(32, 3, size, size)}, shaped(2, 3, 32, 32)
    wanted = ops_of(last, w, shaped(2, 32, 32, 3), policy=BLOCKS)
    assert ops_of(first, w, picture, policy=BLOCKS) == wanted
    assert "transpose" in names(lambda w, x: first(w, -x), w, picture)
    assert "transpose" in names(lambda w, x: (first(w, x), x.transpose(0, 2, 3, 1)), w, picture)


def test_patches_become_tokens_without_a_move():
    def embedded(w, x):
        patches = lax.conv(x, w["kernel"], (4, 4), "VALID")
        return jax.nn.standardize(patches.reshape(2, 64, -1).swapaxes(1, 2))

    launches = names(embedded, {"kernel": shaped(64, 32, 4, 4)}, shaped(2, 32, 32, 32))
    assert launches.count("transpose") == 1


def test_attention_takes_its_tokens_before_or_after_its_heads_and_in_no_other_order():
    heads, attend = half(2, 128, 4, 64), jax.nn.dot_product_attention
    assert names(lambda *xs: attend(*xs).swapaxes(1, 2), *[heads] * 3) == ["attention"]
    swapping = lambda *xs: attend(*xs).mT
    assert names(swapping, *[heads] * 3) == ["attention", "untilize", "transpose"]
    turned = lambda q, k, v: attend(q.mT, k, v)
    assert names(turned, half(2, 128, 64, 4), heads, heads) == ["transpose", "tilize", "attention"]


def attended(q, k, v):
    return jax.nn.softmax(q @ k.mT) @ v


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: jax.nn.softmax(x + x.mT),
        lambda x: jax.nn.standardize(x.mT.reshape(4, 64, 4, 16), (1, 3)).reshape(x.shape),
        lambda x: attended(-x, x, x).transpose(2, 1, 0),
        lambda x: attended(x, x, x).mT,
    ],
)
def test_a_fused_kernel_hides_no_transpose(fn):
    assert names(fn, half(4, 64, 64)).count("transpose") == 1


def test_a_softmax_over_another_axis_turns_it_last_and_back():
    launches = names(lambda x: jax.nn.softmax(x, 1), half(4, 64, 64))
    assert launches == ["transpose", "softmax", "transpose"]


def test_a_bias_of_attention_is_read_as_it_lies():
    biased = lambda q, kv, bias: jax.nn.dot_product_attention(q, kv, kv, bias=bias)
    arrays = half(2, 64, 4, 32), half(2, 64, 2, 32), half(2, 4, 64, 64)
    kernels = ["mask_floor", "mul", "attention"]
    assert names(biased, *arrays) == kernels
    assert names(lambda q, kv, bias: biased(q, kv, bias.mT), *arrays) == ["transpose", *kernels]


@pytest.mark.parametrize("values", ["xla", "chip"])
def test_a_mean_in_16_bits_keeps_the_channels_last(values):
    def fn(w, x):
        x = convolved(x, w["kernel"])
        return convolved(x * jax.nn.sigmoid(x.mean((2, 3), keepdims=True)), w["kernel"])

    launches = names(fn, {"kernel": half(32, 32, 3, 3)}, half(2, 32, 8, 8), values=values)
    assert launches.count("transpose") == 2


def test_a_transpose_leaves_a_loop_but_not_a_branch():
    looped = lambda a, b: lax.fori_loop(0, 3, lambda _, b: a.T @ b, b)
    assert names(looped, SQUARE, SQUARE) == ["transpose", *["matmul"] * 3]
    branched = lambda a, b: -lax.cond(False, lambda: a.T @ b, lambda: b)
    assert names(branched, SQUARE, SQUARE) == ["negate"]
