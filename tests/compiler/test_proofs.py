"""A fusion is proved for every input. What only looks like one at some points stays unfused."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import spellings
from jax import lax

import tessella as ts
from tessella.testing import assert_pcc, assert_same_bits

from support import halved, normal, relative_error, shaped

pytestmark = [pytest.mark.both_jax, pytest.mark.unoptimised]


def port(fn, **options):
    return ts.offload(fn, "p150", **{"policy": halved()} | options)


def ops_of(fn, *args):
    return ts.profile(ts.offload(fn, "p150"))(*args).ops


def names(fn, *args):
    return [op.name for op in ops_of(fn, *args)]


def test_a_clamp_keeps_its_ceiling_even_if_strict():
    clamped = port(lambda x: lax.clamp(np.float32(0), x, np.float32(255)), strict=True)
    assert clamped(np.float32([[-3, 7, 920, 1e30]])).tolist() == [[0, 7, 255, 255]]


@pytest.mark.parametrize(
    ("name", "fn"),
    [
        ("relu", lambda x: jnp.where(x >= 1e-30, x, 0)),
        ("relu", lambda x: jnp.where(x == np.float32(0.30001), 5, jnp.maximum(x, 0))),
        ("relu", lambda x: jnp.where(abs(3 * x - 1) < 1e-6, 5, jnp.maximum(x, 0))),
        ("relu", lambda x: lax.clamp(np.float32(0), x, np.float32(1e38))),
        ("relu", lambda x: jnp.where(jnp.isfinite(x), jnp.maximum(x, 0), 0)),
        ("relu6", lambda x: jnp.clip(x, 0, 6.001)),
        ("sigmoid", lambda x: jax.nn.sigmoid(jnp.clip(x, -50, 50))),
        ("sigmoid", lambda x: jnp.maximum(jax.nn.sigmoid(x), 1e-30)),
        ("sigmoid", lambda x: jax.nn.sigmoid((x + 4e6) - 4e6)),
        ("sigmoid", lambda x: jnp.where(x != x, 0, jax.nn.sigmoid(x))),
        ("tanh", lambda x: jnp.where(abs(x) < 1e-6, 0, jnp.tanh(x))),
        ("gelu_tanh", lambda x: jnp.minimum(jax.nn.gelu(x), 1e4)),
        ("gelu_tanh", lambda x: x / 2 * (1 + jnp.tanh(0.79788456 * (x + 0.046 * x**3)))),
        ("reciprocal", lambda x: jnp.where(x == 0, 0, 1 / x)),
    ],
)
def test_no_threshold_hides_between_the_numbers_that_are_tried(name, fn):
    assert names(fn, shaped(64, 64)) != [name]


@pytest.mark.parametrize(
    ("name", "fn"),
    [
        ("relu", lambda x: x * (x > 0)),
        ("relu", lambda x: (x + abs(x)) / 2),
        ("relu", jax.checkpoint(lambda x: jnp.clip(x, 0))),
        ("relu6", jax.nn.relu6),
        ("sigmoid", lambda x: jnp.exp(x) / (1 + jnp.exp(x))),
        ("sigmoid", lambda x: 0.5 * (1 + jnp.tanh(x / 2))),
        ("tanh", lambda x: 2 * jax.nn.sigmoid(2 * x) - 1),
        ("gelu", lambda x: x * 0.5 * (1 + lax.erf(x / 1.41421))),
        ("gelu_tanh", lambda x: x * jax.nn.sigmoid(1.59577 * (x + 0.044715 * x**3))),
        ("softplus", lambda x: jnp.logaddexp(0, x)),
        ("hardswish", jax.nn.hard_swish),
        ("hardsigmoid", jax.nn.hard_sigmoid),
        ("mish", jax.nn.mish),
        ("elu", jax.nn.elu),
        ("softmax", lambda x: jax.nn.softmax(x / -0.7)),
        ("softmax", lambda x: (e := jnp.exp2(x - x.max(-1)[:, None])) / e.sum(-1)[:, None]),
        ("softmax", jax.checkpoint(jax.nn.softmax)),
    ],
)
def test_an_unusual_spelling_is_proved_too(name, fn):
    assert names(fn, shaped(64, 64)) == [name]


def test_an_activation_that_is_narrowed_takes_a_cast_since_ttnns_call_has_no_dtype():
    assert names(lambda x: jax.nn.silu(x).astype(jnp.bfloat16), shaped(64, 64)) == ["silu", "cast"]


@pytest.mark.parametrize("guarded", [lambda total: total + 1e-9, lambda total: total.clip(1)])
def test_a_guarded_softmax_gives_zeros_for_a_row_that_is_all_masked(guarded):
    def softmax(x, kept):
        e = jnp.exp(jnp.where(kept, x - x.max(-1, keepdims=True), -1e9))
        return e / guarded(e.sum(-1, keepdims=True))

    kept = np.repeat(np.arange(4) > 0, 64).reshape(4, 64)
    sums = port(softmax)(normal(4, 64), kept).sum(-1)
    np.testing.assert_allclose(sums, [0, 1, 1, 1], atol=0.02)


def test_a_guard_finds_the_nans_of_a_row_that_is_all_masked():
    fn = lambda x, kept: jnp.nan_to_num(jax.nn.softmax(jnp.where(kept, x, -jnp.inf)))
    kept = np.repeat(np.arange(4) > 0, 64).reshape(4, 64)
    np.testing.assert_allclose(port(fn)(normal(4, 64), kept).sum(-1), [0, 1, 1, 1], atol=0.05)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_mask_may_be_integers_and_scores_float64(dtype):
    fn = lambda x, hidden: jax.nn.softmax(lax.select_n(hidden, x / 2, jnp.full_like(x, -jnp.inf)))
    with jax.enable_x64():
        arguments = normal(4, 64, dtype=dtype), np.int32(normal(4, 64, seed=1) > 0)
        assert relative_error(port(fn)(*arguments), fn(*arguments)) < 0.04


ROUNDED_ON_THE_WAY = {
    "softmax": lambda cut, x: jax.nn.softmax(cut(x * 16)),
    "product": lambda cut, x: cut(x @ np.eye(64, dtype=np.float32)) + 1,
    "sum": lambda cut, x: cut(x.sum(-1)) * 2,
    "bias": lambda cut, x: jax.nn.softmax(x + cut(4 * x[0, ::-1] + 0.5)),
    "keys": lambda cut, x: jax.nn.softmax(x[None, :, ::-1] @ cut(x[None]).mT / 4) @ x[None],
}


@pytest.mark.parametrize("name", ROUNDED_ON_THE_WAY)
@pytest.mark.parametrize("dtype", [jnp.float8_e5m2, jnp.int32])
@pytest.mark.extended
def test_a_cast_that_rounds_is_kept(name, dtype):
    x, fn = np.float32(normal(64, 64, dtype="bfloat16")), ROUNDED_ON_THE_WAY[name]
    kept = functools.partial(fn, lambda y: y.astype(dtype).astype(y.dtype))
    found, dropped = port(kept)(x), jax.jit(functools.partial(fn, lambda y: y))(x)
    assert abs(found - jax.jit(kept)(x)).mean() < abs(found - dropped).mean() / 2


def test_attention_is_not_fused_over_probabilities_in_eight_bits():
    attend = lambda q: jax.nn.softmax(q @ q.mT).astype(jnp.float8_e4m3fn).astype(q.dtype) @ q
    assert "attention" not in names(attend, shaped(2, 64, 64))


def angles_of(positions):
    return jnp.float32(positions)[:, None] * np.float32(1e4 ** -np.linspace(0, 1, 32))


def turned(x, angles):
    return spellings.ROPE_HALVES[1](x, jnp.cos(angles), jnp.sin(angles))


def turned_in_a_loop(x, angles, trips):
    return lax.fori_loop(0, trips, lambda _, x: turned(x, angles), x)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, p: jax.checkpoint(turned)(x, angles_of(p)),
        lambda x, p: turned(x, jax.checkpoint(angles_of)(p)),
        lambda x, p: lax.cond(p[0] < 9, turned, lambda x, _: x, x, angles_of(p)),
        lambda x, p: lax.map(lambda own: turned(*own), (x, angles_of(p))),
        lambda x, p: turned_in_a_loop(x, angles_of(p), p[1]),
        lambda x, p: x[:, :32] * jnp.exp(1j * angles_of(p)).real,
        lambda x, p: turned(x, angles_of(p)[p]),
        lambda x, p: turned(x, angles_of(own := p / 3)) + own[:, None] / 1e3,
    ],
    ids=["sine inside", "sine outside", "cond", "scan", "while", "complex", "looked up", "shared"],
)
@pytest.mark.extended
def test_angles_are_not_rounded_wherever_their_sine_is(fn):
    x, positions = normal(1024, 64), np.arange(1024, dtype=np.int32)
    assert relative_error(port(fn)(x, positions), jax.jit(fn)(x, positions)) < 0.01


def test_a_draw_is_not_rounded_inside_a_body_that_shapes_it():
    def noisy(x, key):
        uniform = jax.random.uniform(key, x.shape, x.dtype, 1e-6)
        return x + jax.checkpoint(lambda u: -jnp.log(-jnp.log(u)))(uniform)

    arguments = normal(64, 256), jax.random.key(0)
    assert_pcc(port(noisy)(*arguments), noisy(*arguments), 0.9999)


def is_taken_for_causal(mask_of, tokens):
    def attend(q):
        return jax.nn.dot_product_attention(q, q, q, mask=mask_of(tokens)[None, None])

    def public(q):
        return ts.attention(q, q, q, mask=mask_of(tokens))

    q = shaped(1, tokens, 1, 32, dtype="bfloat16")
    own, publics = (ops_of(each, q)[-1] for each in (attend, public))
    assert own.config["is_causal"] == publics.config["is_causal"]
    return own.config["is_causal"] == "True"


def with_a_two_way_block(tokens):
    positions = jnp.arange(tokens)
    is_image = (positions >= 1100) & (positions < 1356)
    return (positions[:, None] >= positions) | (is_image[:, None] & is_image)


def made_in_many_steps(tokens):
    mask = earlier = jnp.tri(tokens, dtype=bool)
    for _ in range(40):
        mask = jnp.where(earlier, mask, ~mask & mask)
    return mask


def with_one_element_changed(tokens):
    mask = np.tri(tokens, dtype=bool)
    mask[tokens - 3, 5] = False
    return mask


@pytest.mark.parametrize(
    ("mask_of", "tokens", "is_causal"),
    [
        (with_a_two_way_block, 32768, False),
        (with_a_two_way_block, 2048, False),
        (lambda n: np.tri(n, dtype=bool) | (np.arange(n) == 1)[:, None], 2048, False),
        (with_one_element_changed, 2048, False),
        (lambda n: jnp.tri(n, dtype=bool) | jnp.eye(n, k=77, dtype=bool)[::-1], 512, False),
        (lambda n: (at := jnp.arange(n, dtype=jnp.bfloat16))[:, None] >= at, 512, False),
        (lambda n: np.tri(n, dtype=bool), 2048, True),
        (made_in_many_steps, 128, True),
        (lambda n: jnp.tri(n, dtype=bool), 32768, True),
        (lambda n: jnp.tri(2 * n, dtype=bool)[:n, :n], 32768, True),
        (lambda n: jnp.asarray(np.arange(n))[:, None] - np.arange(n) >= 0, 32768, True),
    ],
)
def test_a_constant_mask_is_causal_only_if_all_of_it_is(mask_of, tokens, is_causal):
    assert is_taken_for_causal(mask_of, tokens) == is_causal


@pytest.mark.parametrize(
    "masked",
    [
        lambda s, kept: jnp.where(kept, s, 0),
        lambda s, kept: jnp.where(kept, s, -2e3) / 1e3,
        lambda s, kept: 2 * jnp.tanh(jnp.where(kept, s, -1e9) / 2),
    ],
)
def test_a_mask_that_leaves_some_weight_is_read(masked):
    attend = lambda q: jax.nn.softmax(masked(q @ q.mT, np.tri(256, dtype=bool))) @ q
    plain = lambda q: jax.nn.softmax(q @ q.mT) @ q
    q = shaped(2, 256, 32, dtype="bfloat16")
    own, unmasked = (ops_of(each, q)[-1] for each in (attend, plain))
    assert own.config["is_causal"] == "False"
    assert own.bytes_moved > unmasked.bytes_moved


@pytest.mark.parametrize("fill", [-jnp.inf, -1e9])
@pytest.mark.parametrize("kept_of", [lambda mask: mask.any(-1, keepdims=True), lambda mask: mask])
@pytest.mark.extended
def test_attention_that_zeroes_empty_rows_has_the_kernels_bits(kept_of, fill):
    def attend(q, k, v, mask):
        weights = jax.nn.softmax(jnp.where(mask, q @ k.mT / 8, fill))
        return jnp.where(kept_of(mask), weights, 0) @ v

    qkv = [normal(2, 32, 64, seed=seed, dtype="bfloat16") for seed in range(3)]
    mask = (normal(32, 32) > 0) & (np.arange(32) > 3)[:, None]
    public = port(ts.attention)(*(x[:, :, None] for x in qkv), mask=mask)
    assert_same_bits(port(attend)(*qkv, mask), public[:, :, 0])


def test_a_rotation_with_a_wrong_sign_is_no_rope():
    def mixed(x, cosines, sines):
        a, b = jnp.split(x, 2, -1)
        return jnp.concatenate([a * cosines - b * sines, b * cosines - a * sines], -1)

    assert "rope" not in names(mixed, shaped(64, 64), *[shaped(64, 32)] * 2)


def test_a_group_norm_hides_no_clamp():
    def clamped(x):
        return jnp.clip(jax.nn.standardize(x, (1, 2)), -5, 5)

    assert names(clamped, shaped(2, 64, 64)) == ["group_norm", "maximum", "minimum"]


@pytest.mark.parametrize("device", ["n150", "p150"])
@pytest.mark.parametrize(
    ("fn", "shape", "tolerance"),
    [
        (lambda x: jax.nn.softmax(x).sum(-1), (4, 50257), 0.01),
        (lambda x: abs(x).sum(-1), (4, 50257), 0.002),
        (lambda x: abs(x) @ abs(x).T, (4, 8192), 0.002),
    ],
    ids=["softmax", "sum", "matmul"],
)
def test_float32_has_float32_sums_unless_others_are_asked_for(fn, shape, tolerance, device):
    x = normal(*shape)
    found, asked = (
        relative_error(ts.offload(fn, device, values="chip", **options)(x), fn(x))
        for options in ({}, {"fp32_accumulate": False})
    )
    assert found < tolerance < asked


def test_the_reciprocal_of_a_count_is_jaxs():
    fn = lambda x, mask: x * (1 / mask.sum(-1, keepdims=True))
    arguments = normal(8, 64), normal(8, 64, seed=1) > 0
    assert relative_error(port(fn)(*arguments), fn(*arguments)) < 0.005
