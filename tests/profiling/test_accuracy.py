"""`compare` and `tune`."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import tessella as ts

from support import mesh_of, normal, pcc, shaped

pytestmark = pytest.mark.unoptimised

HALVED = {"weights": jnp.bfloat16, "activations": jnp.bfloat16, "math_fidelity": "HiFi4"}
KEY = jax.random.key(0)
X, WEIGHTS = normal(32, 128), [normal(128, 128, seed=seed) / 11 for seed in (1, 2, 3)]


def layers(weights, x):
    for depth, w in enumerate(weights):
        with jax.named_scope(f"layer{depth}"):
            x = jax.nn.relu(x @ w)
    return x


def port(fn, **overrides):
    narrow = {scope: ts.Policy(weights=weights) for scope, weights in overrides.items()}
    return ts.offload(fn, "n150", policy=ts.Policy(**HALVED, overrides=narrow))


@functools.cache
def spoiled():
    return ts.compare(port(layers, layer1=ts.bfloat4_b))(WEIGHTS, X)


@pytest.mark.both_jax
def test_the_whole_is_the_compiled_function_against_float32():
    actual, expected = port(layers, layer1=ts.bfloat4_b)(WEIGHTS, X), layers(WEIGHTS, X)
    assert spoiled().pcc == pytest.approx(pcc(actual, expected), abs=1e-7)
    assert spoiled().max_abs_error == pytest.approx(np.abs(actual - expected).max(), rel=1e-4)
    assert spoiled().ops[-1].pcc == pytest.approx(spoiled().pcc, abs=1e-12)


def test_only_the_narrow_layer_has_an_error_of_its_own():
    first, narrow, last = (op for op in spoiled().ops if op.name == "matmul")
    assert [op.scope for op in (first, narrow, last)] == ["layer0", "layer1", "layer2"]
    assert min(first.pcc, first.local_pcc, last.local_pcc) > 0.9999
    assert max(narrow.local_pcc, narrow.pcc, last.pcc) < 0.995
    assert "layer1" in str(spoiled()).splitlines()[2]
    so_far, own, *_ = spoiled().plot().axes[0].lines
    assert list(so_far.get_ydata()) == [1 - op.pcc for op in spoiled().ops]
    assert list(own.get_ydata()) == [1 - op.local_pcc for op in spoiled().ops]


def test_a_model_in_bfloat16_is_compared_with_float32():
    weights, x = jax.tree.map(jnp.bfloat16, (WEIGHTS, X))
    f, exact = port(layers), layers(*jax.tree.map(jnp.float32, (weights, x)))
    assert ts.compare(f)(weights, x).pcc == pytest.approx(pcc(f(weights, x), exact), abs=1e-8)


def step(x, w):
    return jax.nn.relu(x @ w)


LOOPS = {
    "scan": lambda ws, x: jax.lax.scan(lambda x, w: (step(x, w), None), x, jnp.stack(ws))[0],
    "while": lambda ws, x: jax.lax.while_loop(
        lambda held: held[0] < 3, lambda held: (held[0] + 1, step(held[1], ws[0])), (0, x)
    )[1],
    "cond": lambda ws, x: jax.lax.cond(x[0, 0] < 9, layers, lambda _, x: x, ws, x),
    "checkpoint": jax.checkpoint(layers),
}


@pytest.mark.both_jax
@pytest.mark.parametrize("name", LOOPS)
def test_each_trip_and_the_branch_taken_are_compared(name):
    found = ts.compare(port(LOOPS[name]))(WEIGHTS, X)
    products = [op for op in found.ops if op.name == "matmul"]
    assert len(products) == 3
    assert 0.9999 < found.pcc < 1
    assert products[-1].pcc == pytest.approx(found.pcc, abs=1e-6)


@pytest.mark.parametrize(
    "make",
    [lambda: nnx.Linear(128, 32, rngs=nnx.Rngs(0)), lambda: eqx.nn.MLP(128, 32, 64, 1, key=KEY)],
    ids=["nnx", "equinox"],
)
def test_a_module_is_an_argument(make):
    module, apply = make(), lambda module, x: jax.vmap(module)(x)
    wanted = pcc(port(apply)(module, X), apply(module, X))
    assert ts.compare(port(apply))(module, X).pcc == pytest.approx(wanted, abs=1e-7)


def test_a_gradient_is_compared():
    loss = lambda weights, x: jnp.mean(layers(weights, x) ** 2)
    found = ts.compare(jax.grad(port(loss)))(WEIGHTS, X)
    assert sum(op.name == "matmul" for op in found.ops) == 8
    assert 0.99 < found.pcc < 1


def test_a_public_kernel_needs_no_offload():
    a, b = jnp.bfloat16(X), jnp.bfloat16(WEIGHTS[0])
    product = lambda phases: lambda a, b: ts.matmul(a, b, math_fidelity=phases, device="n150")
    low, high = (ts.compare(product(each))(a, b) for each in ("LoFi", "HiFi4"))
    assert low.max_abs_error > 3 * high.max_abs_error > 0


def test_xlas_values_are_pointed_out():
    assert "values='chip'" in str(ts.compare(ts.offload(layers))(WEIGHTS, X))
    assert "values='chip'" not in str(spoiled())


def test_a_scope_stays_text():
    name = "<b>$\\x{$"
    found = ts.compare(port(jax.named_scope(name)(layers)))(WEIGHTS, X)
    assert "<b>" not in found._repr_html_()
    assert "&lt;b&gt;" in found._repr_html_()
    found.plot().draw_without_rendering()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ts.compare(layers)(WEIGHTS, X), r"write compare\(offload"),
        (lambda: ts.compare(port(layers))(WEIGHTS, shaped(32, 128)), "pass real arrays"),
        (lambda: jax.jit(ts.compare(port(layers)))(WEIGHTS, X), "outside jit"),
        (lambda: ts.compare(port(lambda x: x.argmax(-1)))(X), "return the logits"),
        (lambda: ts.compare(X), "compare"),
        (lambda: ts.tune(layers, "n150", 99), "min_pcc=99 must be above 0 and at most 1"),
        (lambda: ts.tune(layers, "n150", budget=0), "budget"),
        (lambda: ts.tune(port(layers), "n150")(WEIGHTS, X), "offloaded already"),
        (lambda: ts.tune(layers, "n150")(WEIGHTS, shaped(32, 128)), "pass real arrays"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(ts.TessellaError, match=message):
        call()


def test_a_shard_map_is_refused():
    mesh = mesh_of(chips=2)
    spread = jax.shard_map(port(jnp.tanh), mesh=mesh, in_specs=jax.P(), out_specs=jax.P())
    with pytest.raises(ts.UnsupportedError, match="pass the function for one chip"):
        ts.compare(spread)(jax.device_put(X, jax.NamedSharding(mesh, jax.P())))


WIDE = [normal(128, 2048, seed=seed) / 11 for seed in (1, 2)]


def branches(weights, x):
    """The faint one hardly touches the result, so it can take any format."""
    with jax.named_scope("strong"):
        strong = x @ weights[0]
    with jax.named_scope("faint"):
        faint = x @ weights[1]
    return strong + faint / 64


@pytest.mark.extended
def test_tune_narrows_the_scope_that_can_bear_it(capsys):
    tuned = ts.tune(branches, "n150", 0.9995)(WIDE, X)
    f = ts.offload(branches, "n150", policy=tuned.policy, optimize=True)
    assert tuned.comparison.pcc == pytest.approx(pcc(f(WIDE, X), branches(WIDE, X)), abs=1e-7)
    assert tuned.comparison.pcc >= 0.9995
    assert tuned.report.cycles == ts.profile(f)(WIDE, X).cycles
    own = {op.scope: op.local_pcc for op in tuned.comparison.ops}
    assert own["faint"] < 0.995 < 0.9995 < own["strong"]
    assert ts.Policy.from_json(tuned.policy.to_json()) == tuned.policy

    cycles, pccs, _ = zip(*tuned.frontier, strict=True)
    assert (list(cycles), list(pccs)) == (sorted(set(cycles)), sorted(set(pccs)))
    assert tuned.report.cycles == min(each.cycles for each in tuned.frontier if each.pcc >= 0.9995)
    assert tuned.report.cycles < 0.9 * cycles[-1]
    assert list(tuned.plot().axes[0].lines[1].get_xdata()) == list(cycles)
    assert f"{tuned.report.cycles:,} cycles" in str(tuned)
    assert f"{cycles[-1]:,} cycles, PCC" in capsys.readouterr().err


def test_tune_keeps_to_its_budget_and_says_what_it_reached(capsys):
    with pytest.warns(UserWarning, match=r"None of the 2 policies .* The best has PCC 0\.9999"):
        tuned = ts.tune(layers, "n150", 1, budget=2, progress=False)(WEIGHTS, X)
    assert tuned.comparison.pcc == max(each.pcc for each in tuned.frontier) < 1
    assert not capsys.readouterr().err


@pytest.mark.parametrize(("min_pcc", "dtype"), [(0.999, "float16"), (1 - 1e-10, "float32")])
def test_an_ipu_is_tuned_among_its_own_formats(min_pcc, dtype):
    tuned = ts.tune(layers, "bow", min_pcc, progress=False)(WEIGHTS, X)
    assert tuned.policy.weights == dtype
    assert tuned.comparison.pcc >= min_pcc


def test_a_mask_that_rounds_to_infinity_is_not_blamed():
    def masked(x, kept):
        hidden = (1 - kept) * jnp.finfo(jnp.float32).min
        return jax.nn.softmax(x + hidden), hidden

    f = ts.offload(masked, "n150", policy=ts.Policy(activations=ts.bfloat8_b))
    found = ts.compare(f)(X, np.float32(np.arange(128) < 96)[None])
    assert min(found.pcc, *(op.local_pcc for op in found.ops)) > 0.999
