"""Norms that are written with powers, PyTorch's guarded softmax, and what a causal mask costs."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import tessella as ts
from tessella.ops.attention import _tensix
from tessella.testing import assert_same_bits

from support import halved, jit_pulled_back, normal, relative_error, shaped

pytestmark = pytest.mark.unoptimised

EPS = 2**-4
"""It is large, so that a kernel with another eps has other values, and bfloat16 holds it."""
half = functools.partial(shaped, dtype="bfloat16")


def launches(fn, *args, device="p150", **options):
    report = ts.profile(ts.offload(fn, device, **options))(*args)
    return [(op.name, op.cycles) for op in report.ops]


def port(fn):
    return ts.offload(fn, "p150", policy=halved(), weight_argnums=())


def plainly(x, total, d):
    return x * lax.rsqrt(total(x * x) / d + EPS)


POWERS = {
    "float exponent": lambda x, total, d: x * lax.rsqrt(total(x**2.0) / d + EPS),
    "power": lambda x, total, d: x / jnp.power(total(jnp.power(x, 2.0)) / d + EPS, 0.5),
    "inverse root": lambda x, total, d: x * (total(x**2) / d + EPS) ** -0.5,
    "reciprocal": lambda x, total, d: x * ((total(x**2.0) / d + EPS) ** 0.5) ** -1,
    "float reciprocal": lambda x, total, d: x * jnp.sqrt(total(x**2.0) / d + EPS) ** -1.0,
    "exponent as an array": lambda x, total, d: (
        x * lax.rsqrt(total(lax.pow(x, jnp.full_like(x, 2))) / d + EPS)
    ),
    "length over a root": lambda x, total, d: x / ((total(x**2.0) + d * EPS) ** 0.5 / d**0.5),
    "times a root": lambda x, total, d: x * (total(x**2.0) + d * EPS) ** -0.5 * d**0.5,
    "root in JAX": lambda x, total, d: x / jnp.sqrt(total(x * x) + d * EPS) * jnp.sqrt(float(d)),
}
NORMS = {"rms_norm": (-1,), "layer_norm": (-1,), "group_norm": (1, 2)}


def norm_by(spelling, name):
    axes = NORMS[name]

    def fn(x):
        d = int(np.prod([x.shape[axis] for axis in axes]))
        total = lambda terms: terms.sum(axes, keepdims=True)
        return spelling(x if name == "rms_norm" else x - total(x) / d, total, d)

    return fn


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("spelling", POWERS)
def test_a_norm_by_powers_is_the_one_kernel(spelling, name, dtype):
    x = shaped(2, 32, 96, dtype=dtype)  # no dtype holds the root of that width
    (wanted,) = launches(norm_by(plainly, name), x)
    assert wanted[0] == name
    assert launches(norm_by(POWERS[spelling], name), x) == [wanted]


@pytest.mark.extended
@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("spelling", ["power", "length over a root", "times a root"])
def test_a_norm_by_powers_keeps_its_values_and_its_gradient(spelling, name):
    fn, x = norm_by(POWERS[spelling], name), normal(2, 32, 96) / 4
    wide = ts.offload(fn, "p150", policy=ts.Policy(math_fidelity="HiFi4"))
    assert relative_error(jit_pulled_back(wide, x), jit_pulled_back(fn, x)) < 5e-3


@pytest.mark.parametrize(
    "spelling",
    [
        lambda x, total, d: x * (total(x**2.0) / d + EPS) ** 0.5,
        lambda x, total, d: x * (total(x**4.0) / d + EPS) ** -0.5,
        lambda x, total, d: x * (total(x ** jnp.linspace(2, 4, d)) / d + EPS) ** -0.5,
        lambda x, total, d: x * (EPS - total(x**2.0) / -d * -1) ** -0.5,
        lambda x, total, d: x / (total(x**2.0) ** 0.5 / d**0.5 + EPS),
        lambda x, total, d: x * (total(x**2.0) + EPS) ** -0.5 * (d - 1) ** 0.5,
    ],
    ids=["root", "fourth", "exponents", "negative", "eps outside", "other width"],
)
def test_other_powers_are_no_norm(spelling):
    names = [name for name, _ in launches(norm_by(spelling, "rms_norm"), shaped(2, 32, 96))]
    assert "reduce" in names and "rms_norm" not in names


def decomposed(s, p):
    """PyTorch's own decomposition has no `all`."""
    sees = jnp.logical_not(s == -jnp.inf).any(-1, keepdims=True)
    return jnp.where(jnp.logical_not(sees), jnp.zeros_like(p), p)


GUARDS = {
    "all": lambda s, p: jnp.where(jnp.all(s == -jnp.inf, -1, keepdims=True), 0, p),
    "isneginf": lambda s, p: jnp.where(jnp.isneginf(s).all(-1)[..., None], 0.0, p),
    "decomposed": decomposed,
    "any": lambda s, p: jnp.where((s != -jnp.inf).any(-1, keepdims=True), p, 0),
    "above": lambda s, p: jnp.where(lax.lt(s.dtype.type(-np.inf), s).any(-1)[..., None], p, 0),
    "largest": lambda s, p: jnp.where(s.max(-1, keepdims=True) == -jnp.inf, 0, p),
}
TOKENS = 64
KEPT = (normal(TOKENS, TOKENS) > 0) & (np.arange(TOKENS) > 3)[:, None]
MASKS = {
    "none": lambda s, kept: s,
    "booleans": lambda s, kept: jnp.where(kept, s, -jnp.inf),
    "added": lambda s, kept: s + jnp.where(kept, 0, -jnp.inf).astype(s.dtype),
    "causal": lambda s, kept: jnp.where(jnp.tri(TOKENS, dtype=bool), s, -jnp.inf),
}
SOFTMAXES = {
    "narrow": jax.nn.softmax,
    "wide": lambda s: jax.nn.softmax(s.astype("float32")).astype(s.dtype),
}


def unguarded(s, p):
    return p


def attention_by(guard, mask, softmax=jax.nn.softmax):
    def attend(q, k, v, kept):
        s = MASKS[mask](q @ k.mT / 8, kept)
        return guard(s, softmax(s)) @ v

    return attend


@pytest.mark.parametrize("softmax", SOFTMAXES.values(), ids=SOFTMAXES)
@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("guard", GUARDS.values(), ids=GUARDS)
def test_a_guard_for_empty_rows_costs_attention_nothing(guard, mask, softmax):
    args = *[half(2, 4, TOKENS, 64)] * 3, shaped(TOKENS, TOKENS, dtype="bool")
    wanted = launches(attention_by(unguarded, mask), *args)
    assert wanted[-1][0] == "attention"
    found = launches(attention_by(guard, mask, softmax), *args)
    assert len(found) == len(wanted) and found[-1] == wanted[-1]
    assert all(own[1] <= other[1] for own, other in zip(found, wanted, strict=True))


def as_pytorch_decomposes_it(q, k, v, bias):
    batch, heads, tokens, width = q.shape
    q, k = q * width**-0.25, k.mT * width**-0.25
    s = q.reshape(-1, tokens, width) @ k.reshape(-1, width, tokens)
    s = s.reshape(batch, heads, tokens, tokens) + bias
    p = decomposed(s, jax.nn.softmax(s)).reshape(-1, tokens, tokens)
    return (p @ v.reshape(-1, tokens, width)).reshape(v.shape)


def guarded_in_float32(q, k, v, bias):
    s = jnp.einsum("bhqd,bhkd->bhqk", q, k, preferred_element_type="float32") / 8 + bias
    return GUARDS["all"](s, jax.nn.softmax(s).astype(v.dtype)) @ v


def guarded_before_the_scale(q, k, v, bias):
    s = q @ k.mT + bias
    return GUARDS["all"](s, jax.nn.softmax(s / 8)) @ v


def guarded_twice(q, k, v, bias):
    """With no NaN in the softmax, there is none in the gradient."""
    s = q @ k.mT / 8 + bias
    empty = (s == -jnp.inf).all(-1, keepdims=True)
    return jnp.where(empty, 0, jax.nn.softmax(jnp.where(empty, 0, s))) @ v


@pytest.mark.extended
@pytest.mark.parametrize(
    "fn", [as_pytorch_decomposes_it, guarded_in_float32, guarded_before_the_scale, guarded_twice]
)
def test_guarded_attention_has_jaxs_values(fn):
    qkv = [normal(2, 2, TOKENS, 64, seed=seed, dtype="bfloat16") for seed in range(3)]
    args = *qkv, np.where(KEPT, 0, -np.inf).astype(jnp.bfloat16)
    *of_the_mask, last = [name for name, _ in launches(fn, *args)]
    assert last == "attention" and all(name.startswith(("mask_", "mul")) for name in of_the_mask)
    y = np.float32(port(fn)(*args))
    assert not y[:, :, :4].any()
    assert relative_error(y, jax.jit(fn)(*map(np.float32, args))) < 0.035


@pytest.mark.parametrize(
    ("guard", "mask"),
    [
        pytest.param(*each, marks=pytest.mark.slow if i % 5 else pytest.mark.extended)
        for i, each in enumerate(itertools.product(GUARDS, MASKS))
    ],
)
def test_guarded_attention_has_the_kernels_bits(guard, mask):
    qkv = [normal(2, TOKENS, 64, seed=seed, dtype="bfloat16") for seed in range(3)]
    options = {"none": {}, "causal": {"is_causal": True}}.get(mask, {"mask": KEPT})
    public = port(functools.partial(ts.attention, **options))(*(x[:, :, None] for x in qkv))
    assert_same_bits(port(attention_by(GUARDS[guard], mask))(*qkv, KEPT), public[:, :, 0])


def test_a_guarded_softmax_is_one_kernel_with_zeros_in_its_empty_rows():
    fn = lambda s: decomposed(s, jax.nn.softmax(s))
    s = np.where(KEPT, normal(TOKENS, TOKENS), -np.inf).astype(jnp.bfloat16)
    assert launches(fn, s) == launches(jax.nn.softmax, s)
    y = np.float32(port(fn)(s))
    assert not y[:4].any()
    assert relative_error(y, jax.jit(fn)(np.float32(s))) < 0.035


@pytest.mark.parametrize("guard", [unguarded, decomposed])
def test_a_softmax_takes_in_the_mask_before_it(guard):
    def fn(x, kept):
        s = jnp.where(kept, x, -jnp.inf)
        return guard(s, jax.nn.softmax(s))

    found = launches(fn, half(TOKENS, TOKENS), KEPT)
    assert [name for name, _ in found] == ["mask_keep", "softmax"]


def test_a_shift_that_is_guarded_still_cancels():
    def softmax(s):
        largest = s.max(-1, keepdims=True)
        e = jnp.exp(s - jnp.where(largest == -jnp.inf, 0, largest))
        return e / e.sum(-1, keepdims=True)

    assert launches(softmax, half(64, 64)) == launches(jax.nn.softmax, half(64, 64))


@pytest.mark.parametrize(
    "guard",
    [
        lambda s, p: jnp.where((s == -jnp.inf).any(-1, keepdims=True), 0, p),
        lambda s, p: jnp.where((s == -jnp.inf).all(-1, keepdims=True), 1, p),
        lambda s, p: jnp.where((s == -jnp.inf).all(-1, keepdims=True), p, 0),
        lambda s, p: jnp.where((s == -jnp.inf).all(-2, keepdims=True), 0, p),
        lambda s, p: jnp.where((s == -jnp.inf).all(-1)[..., None, :], 0, p),
        lambda s, p: jnp.where((s >= -jnp.inf).all(-1, keepdims=True), 0, p),
        lambda s, p: jnp.where((-s == -jnp.inf).all(-1, keepdims=True), 0, p),
        lambda s, p: jnp.where((s <= -50).all(-1, keepdims=True), 0, p),
    ],
    ids=["any", "ones", "swapped", "axis", "misplaced", "always", "negated", "threshold"],
)
def test_another_guard_is_launched(guard):
    names = [n for n, _ in launches(attention_by(guard, "none"), *[half(2, 64, 64)] * 3, KEPT)]
    assert "select" in names and "attention" not in names


def attention_op(shape, device, **options):
    fn = functools.partial(jax.nn.dot_product_attention, **options)
    (op,) = ts.profile(ts.offload(fn, device))(*[half(*shape)] * 3).ops
    return op


def test_a_causal_mask_saves_cycles_where_its_pairs_have_an_odd_number_of_steps():
    causal, whole = (attention_op((4, 512, 10, 96), "n150", is_causal=c) for c in (True, False))
    assert causal.cycles < whole.cycles


def steps_by_core(steps, heads, cores):
    """Deals the chunks one by one, as tt-metal's program factory does."""
    count = len(steps)
    zigzag = [steps[count - 1 - i // 2] if i % 2 else steps[i // 2] for i in range(count)]
    hands = np.reshape(zigzag * heads, (-1, 1 if count % 2 else 2))
    return [int(own.sum()) for own in np.array_split(hands, cores)]


@pytest.mark.parametrize("seed", range(8))
def test_causal_chunks_are_dealt_as_ttnn_deals_them(seed):
    rng, device = np.random.default_rng(seed), ("n150", "n300", "p100", "p150")[seed % 4]
    chunks, heads = int(rng.integers(2, 12)), int(rng.integers(70, 200))
    reach = int(rng.integers(1, chunks)) if seed > 4 else chunks
    window = {"local_window_size": (128 * reach, 0)} if reach < chunks else {}
    op = attention_op((1, 128 * chunks, heads, 64), device, is_causal=True, **window)._request
    wanted = steps_by_core([min(i, reach) + 1 for i in range(chunks)], heads, op.cores)
    loads = _tensix._loads(op, _tensix.steps_of(op, 128, 128), heads)
    found = [sum(n * each for n, each in load.runs()) for load in loads for _ in load.cores]
    assert max(found) == max(wanted)
    assert abs(sum(found) - sum(wanted)) <= op.cores / 2
