"""Which arguments `offload` takes for weights, when `weight_argnums` does not say."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import tessella as ts
from tessella.testing import assert_same_bits

from support import halved, mesh_of, normal, shaped

pytestmark = [pytest.mark.both_jax, pytest.mark.unoptimised]

NARROW = halved(weights="bfloat4_b")
X, A, B = normal(32, 64), normal(64, 64, seed=1) / 8, normal(64, 64, seed=2) / 8


def launches(fn, *args, policy=None, weight_argnums=None, **kwargs):
    port = ts.offload(fn, "n150", policy=policy, weight_argnums=weight_argnums)
    return ts.profile(port)(*args, **kwargs).ops


def matrix_formats(*args, **kwargs):
    ops = launches(*args, policy=NARROW, **kwargs)
    return [[x.dtype for x in op._request.operands[:2]] for op in ops if op.name == "matmul"]


def two_layers(x, a, b):
    return jnp.tanh(x @ a) @ b


CALLS = {
    "first": (lambda p, d: two_layers(d, *p), [A, B], X),
    "second": (lambda d, p: two_layers(d, *p), X, [A, B]),
    "bare": (two_layers, X, A, B),
    "bare, before the data": (lambda w1, w2, x: two_layers(x, w1, w2), A, B, X),
    "two containers": (lambda p, q, d: two_layers(d, p[0], q[0]), [A], [B, A[0]], X),
    "after a batch": (lambda d, p: two_layers(d["v"], *p), {"v": X}, [A, B]),
    "closed over": (lambda d, t: two_layers(d["v"], A, B) * t, {"v": X}, np.float32(1)),
    "beside closed ones": (lambda d, w: two_layers(d, A, w), X, B),
    "around closed data": (lambda p: two_layers(X, *p), [A, B]),
    "on the left": (lambda d, p: jax.vmap(lambda v: p[1] @ jnp.tanh(p[0] @ v))(d), X, [A.T, B.T]),
    "as columns": (lambda w1, w2, x: (w2 @ jnp.tanh(w1 @ x.T)).T, A.T, B.T, X),
    "in a checkpoint": (jax.checkpoint(two_layers), X, A, B),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_policy_finds_the_weights_wherever_they_are_passed(name):
    fn, *args = CALLS[name]
    assert matrix_formats(fn, *args) == [["bfloat16", "bfloat4_b"]] * 2
    named = ts.offload(two_layers, "n150", policy=NARROW, weight_argnums=(1, 2))
    assert_same_bits(ts.offload(fn, "n150", policy=NARROW)(*args), named(X, A, B))


def test_weights_may_be_a_keyword_a_stack_or_sharded():
    fn = lambda x, *, p: lax.scan(lambda x, w: (x @ w, None), x, p["stack"])[0]
    wanted = [["bfloat16", "bfloat4_b"]] * 2
    assert matrix_formats(fn, X, p={"stack": np.stack([A, B])}) == wanted
    specs = {"mesh": mesh_of(d=2), "in_specs": (jax.P(), jax.P("d")), "out_specs": jax.P("d")}
    plain = CALLS["first"][0]
    sharded = jax.shard_map(plain, **specs)
    assert matrix_formats(sharded, [A, B], X) == wanted
    on_chip = (ts.offload(each, "n150", policy=NARROW)([A, B], X) for each in (sharded, plain))
    assert_same_bits(*on_chip)


def test_a_batch_that_comes_first_is_no_weights():
    fn = lambda batch, t: two_layers(jnp.exp(batch["x"]), A, B) * t[:, None]
    arguments = {"x": shaped(32, 64)}, shaped(32)
    assert launches(fn, *arguments) == launches(fn, *arguments, weight_argnums=())
    exported = jax.export.export(jax.jit(fn))(*arguments)
    assert launches(exported.call, *arguments) == launches(fn, *arguments)


@pytest.mark.parametrize("optimizer", [optax.adam(0.1), optax.contrib.muon(0.1)])
def test_gradients_are_no_weights(optimizer):
    params = {"kernel": A, "bias": A[0]}
    arguments = params, optimizer.init(params), params
    assert launches(optimizer.update, *arguments) == launches(
        optimizer.update, *arguments, weight_argnums=()
    )


@pytest.mark.parametrize(
    "fn",
    [
        lambda p, x: x @ p[0] + p[1][:32] @ p[2],
        lambda p, x: x @ p[0] + jnp.sin(jnp.arange(32.0 * 64).reshape(32, 64)) @ p[2],
        lambda p, x: x @ (p[0] + p[1] @ p[2]),
    ],
    ids=["latents", "a constant", "LoRA"],
)
def test_a_product_of_weights_is_free_only_if_they_were_named(fn):
    guessed, named = (launches(fn, [A, A, B], X, weight_argnums=each) for each in (None, 0))
    assert [sum(op.name == "matmul" for op in ops) for ops in (guessed, named)] == [2, 1]


def test_attentions_operands_are_no_weights():
    fn = lambda q, k, v: ((weights := jax.nn.softmax(q @ k.mT)) @ v, weights)
    assert matrix_formats(fn, *[shaped(2, 32, 64)] * 3) == [["bfloat16"] * 2] * 2


BESIDE_WEIGHTS = {
    "documents": lambda p, d: (d["a"] @ p[0]) @ (d["b"] / d["b"].sum(-1, keepdims=True)).T,
    "a graph": lambda p, d: d["b"][None, :, :32] @ (d["a"] @ p[0])[None],
    "a pooling": lambda p, d: jnp.einsum("bt,bd->btd", d["b"][:, :2], d["a"] @ p[0]),
    "experts": lambda p, d: jnp.einsum("td,tdf->tf", d["a"], p[1][(d["a"] @ p[0]).argmax(-1) % 2]),
    "a cache": lambda p, d: jax.nn.softmax((d["a"] @ p[0]) @ jnp.tanh(d["b"]).T) @ d["b"],
    "two towers": lambda p, d: p[0][d["a"].argmax(-1)] @ p[0][d["b"].argmax(-1)].T,
}


@pytest.mark.parametrize("name", BESIDE_WEIGHTS)
def test_data_that_meets_an_activation_is_no_weights(name):
    arguments = BESIDE_WEIGHTS[name], [A, np.stack([A, B])], {"a": X, "b": X[::-1]}
    guessed, named = (launches(*arguments, policy=NARROW, weight_argnums=n) for n in (None, 0))
    assert guessed == named


def test_a_matrix_keeps_its_format_where_its_product_would_have_been_free():
    unrolled = lambda p, x: jnp.tanh(jnp.zeros_like(x) @ p[0] + x) @ p[0]
    assert [each[1] for each in matrix_formats(unrolled, [A], X)] == ["bfloat4_b"] * 2


def test_a_batch_of_any_size_can_be_exported():
    fn = ts.offload(lambda p, x: jnp.sin(x @ p[0]))
    exported = jax.export.export(jax.jit(fn))([A], shaped(*jax.export.symbolic_shape("n, 64")))
    np.testing.assert_allclose(exported.call([A], X), fn([A], X), atol=1e-5)


def test_a_batch_norms_rows_are_weights_without_any_product():
    fn = lambda p, x: x * (p[0] * lax.rsqrt(p[1]))
    assert [op.name for op in launches(fn, [A[0], B[0]], X)] == ["mul"]


def trained_in_a_scan(p, xs):
    return lax.scan(lambda w, x: (w - (x @ w).mean(), None), p[0], xs)[0]


@pytest.mark.parametrize(
    ("fn", "args", "cause"),
    [
        (lambda p, x: x @ (p[0] + p[1] @ p[2]), ([A, A, B], X), r"a product of p\[0\], p\[1\]"),
        (lambda c, d: c[0] @ d[0], ([X], [A]), r"either of c\[0\] and d\[0\]"),
        (lambda params: params[0] @ X.T, ([A],), "pass the data as an argument"),
        (lambda p, d, q: two_layers(d, p[0], q[0]), ([A], X, [B]), r"q\[0\] may be weights"),
        (lambda p, x, t: x @ (p[0] * t), ([A], X, np.float32(2)), "made of weights alone"),
        (lambda g, x, a: g @ jnp.tanh(x @ a), (A[:32, :32], X, A), "g may be weights or data"),
        (trained_in_a_scan, ([A], np.stack([X, X])), "made of weights alone"),
        (lambda both: both[0] @ both[1], ([X, A],), "made of weights alone"),
    ],
)
def test_what_is_ambiguous_is_refused_if_the_format_depends_on_it(fn, args, cause):
    with pytest.raises(ts.TessellaError, match=f"{cause}.*weight_argnums"):
        launches(fn, *args, policy=NARROW)
    assert launches(fn, *args, policy=halved())
    assert launches(fn, *args, policy=NARROW, weight_argnums=())


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("collective", [lax.psum, lax.pmean, lax.all_gather])
def test_a_collective_is_priced_without_a_warning_even_of_weights(collective, strict):
    fn = lambda p, x: x @ p[0] + collective(p[0], "d").sum()
    specs = {"mesh": mesh_of(d=2), "in_specs": jax.P("d"), "out_specs": jax.P("d")}
    options = {"device": "n300", "policy": halved(), "strict": strict}
    inside = jax.shard_map(ts.offload(fn, **options), **specs)
    for port in (inside, ts.offload(jax.shard_map(fn, **specs), **options)):
        ops = ts.profile(port, "n300")([shaped(128, 64)], shaped(64, 64)).ops
        assert sum(op.name.startswith("all_") for op in ops) == 1


def test_a_sum_over_a_vmaps_axis_is_not_refused():
    port = ts.offload(lambda x: lax.psum(x, "members"), strict=True)
    np.testing.assert_allclose(jax.vmap(port, axis_name="members")(X)[0], X.sum(0), atol=1e-5)


@pytest.mark.parametrize("strict", [False, True])
def test_a_step_around_an_offloaded_gradient_is_quiet(strict):
    model = ts.offload(lambda p, x: two_layers(x, *p), strict=strict)

    def step(p, x, model=model):
        gradients = jax.grad(lambda p: (model(p, x) ** 2).mean())(p)
        return jax.tree.map(lambda w, g: w - 0.1 * g, p, gradients)

    with warnings.catch_warnings(action="error"):
        assert ts.profile(ts.offload(step, strict=strict))([A, B], X).cycles
    with pytest.warns(UserWarning, match="takes a gradient itself"):
        partly = lambda p, x: model(p, x) @ p[0]
        jax.eval_shape(ts.offload(lambda p, x: step(p, x, partly)), [A, B], X)
