"""`compare`, `tune` and `assert_pcc` vouch for no bad port, and blame no good one."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from jax import lax

import tessella as ts
from tessella.cli._policies import read_policy
from tessella.core._arguments import Arguments
from tessella.profiling.accuracy._search import Search, Trial
from tessella.profiling.accuracy._walk import Loops, Traced
from tessella.testing import assert_pcc

from support import halved, normal, pcc

pytestmark = pytest.mark.unoptimised

X, WEIGHTS = normal(32, 64), [normal(64, 256, seed=1) / 8]
IS_BANNED = np.arange(256) < 6


def port(fn, **changes):
    return ts.offload(fn, "n150", policy=halved(**changes))


def logits(weights, x):
    return x @ weights[0]


def banned(weights, x):
    return jnp.where(IS_BANNED, -1e9, logits(weights, x))


def assert_scores(actual, expected, wanted):
    assert_pcc(actual, expected, wanted - 1e-6)
    with pytest.raises(AssertionError):
        assert_pcc(actual, expected, min(wanted + 1e-6, 1))


MASKS = {
    "filled": lambda y: np.where(IS_BANNED, -1e9, y),
    "least": lambda y: np.where(IS_BANNED, np.finfo(np.float32).min, y),
    "infinite": lambda y: np.where(IS_BANNED, -np.inf, y),
    "small": lambda y: np.where(IS_BANNED, -30, y),
    "distance": lambda y: np.where(IS_BANNED, 1e6, y),
    "added": lambda y: y - 1e4 * IS_BANNED,
    "added, small": lambda y: y - 100 * IS_BANNED,
    "added twice": lambda y: y - 1e9 * IS_BANNED - 1e9 * (np.arange(256) < 2),
    "two kinds": lambda y: y - 1e4 * IS_BANNED - 1e9 * (np.arange(256) < 2),
    "tiny": lambda y: np.where(IS_BANNED, -15, y),
    "counted": lambda y: y - 1e9 * IS_BANNED * np.arange(1, 257),
}


@pytest.mark.parametrize("name", MASKS)
def test_masked_positions_do_not_count(name):
    y = np.float64(normal(32, 256))
    noisy = y + normal(32, 256, seed=1) / 4
    wanted = pcc(noisy[:, ~IS_BANNED], y[:, ~IS_BANNED])
    assert_scores(MASKS[name](noisy), MASKS[name](y), wanted)
    with pytest.raises(AssertionError):
        assert_pcc(np.roll(MASKS[name](y), 1, 1), MASKS[name](y), 0.9)


@pytest.mark.parametrize(
    "of",
    [
        *(jax.nn.relu, jax.nn.softmax, lambda y: jax.nn.log_softmax(20 * y), lambda y: y * 1e6),
        lambda y: np.where(IS_BANNED, 0, 1 + y / 100),
        lambda y: np.int8(y * 16),
    ],
)
def test_what_has_no_mask_has_pearsons_pcc(of):
    y = normal(32, 256)
    noisy, exact = of(y + normal(32, 256, seed=1) / 16), of(y)
    assert_scores(noisy, exact, pcc(noisy, exact))


def test_compare_and_tune_see_past_a_mask():
    narrow = port(banned, weights="bfloat4_b")
    wanted = pcc(narrow(WEIGHTS, X)[:, 6:], banned(WEIGHTS, X)[:, 6:])
    found = ts.compare(narrow)(WEIGHTS, X)
    assert found.pcc == pytest.approx(wanted, abs=1e-6) == found.ops[-1].pcc
    assert wanted < 0.995 and found.max_abs_error < 1
    tuned = ts.tune(banned, "n150", 0.999, progress=False)(WEIGHTS, X)
    assert tuned.policy.weights != ts.bfloat4_b


def test_a_sparse_mask_that_is_lost_fails():
    with pytest.raises(AssertionError):
        assert_pcc(np.zeros((256, 256), bool), np.eye(256, dtype=bool))


@pytest.mark.parametrize("count", [2, 3, 10])
def test_a_few_logits_must_be_near_and_not_only_in_line(count):
    y = normal(1, count)
    assert_pcc(y.astype(jnp.bfloat16), y, 0.9999)
    with pytest.raises(AssertionError, match=r"PCC of 0\.991"):
        assert_pcc(1.14 * y, y, 0.9999)


@pytest.mark.parametrize("with_floats", [False, True])
def test_the_share_of_ids_that_agree_counts_and_is_shown(with_floats):
    def ids(weights, x):
        return {"ids": logits(weights, x).argmax(-1), "x": x if with_floats else None}

    narrow = port(ids, weights="bfloat4_b", activations="bfloat4_b")
    share = np.mean(narrow(WEIGHTS, X)["ids"] == ids(WEIGHTS, X)["ids"])
    found = ts.compare(narrow)(WEIGHTS, X)
    assert found.pcc == share < 0.9
    assert "result['ids']" in str(found) and f"{share:.2%} agree" in str(found)
    assert_scores(np.int32([900, 901, 5, 6]), np.int32([900, 902, 5, 7]), 0.5)


@pytest.mark.parametrize("kept", [0, 250])
def test_a_reference_of_nans_is_refused(kept):
    fn = lambda weights, x: jnp.where(np.arange(256) < kept, 0, logits(weights, x) * np.nan)
    for call in (ts.compare(port(fn)), ts.tune(fn, "n150", progress=False)):
        with pytest.raises(ts.TessellaError, match=r"result is NaN in .* check the inputs"):
            call(WEIGHTS, X)
    with pytest.raises(AssertionError, match="is NaN"):
        assert_pcc(fn(WEIGHTS, X), fn(WEIGHTS, X))


@pytest.mark.extended
def test_a_gradient_that_is_zero_but_for_noise_is_not_blamed():
    layer, x = linen.MultiHeadDotProductAttention(2), normal(2, 32, 64)
    weights = layer.init(jax.random.key(0), x)
    loss = lambda weights, x: (layer.apply(weights, x) * normal(2, 32, 64, seed=1)).sum()
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        found = ts.compare(gradient := jax.grad(port(loss)))(weights, x)
        actual, expected = gradient(weights, x), jax.grad(loss)(weights, x)
    real = jax.tree.leaves_with_path(jax.tree.map(pcc, actual, expected))
    (_, noise), (path, least), *_ = sorted(real, key=lambda each: each[1])
    assert noise < 0.5 and found.pcc == pytest.approx(least, abs=1e-5) and least > 0.99
    assert f"in result{jax.tree_util.keystr(path)} " in str(found).splitlines()[0]
    assert min(op.local_pcc for op in found.ops) > 0.99
    assert_pcc(actual, expected, 0.99)


def test_a_small_result_that_is_wrong_is_no_noise():
    with pytest.raises(AssertionError, match=r"tree\[1\]"):
        assert_pcc([X, 1e-9 * X[::-1]], [X, 1e-9 * X])
    for garbage, small in ((X[::-1] / 10, 1e-7 * X), (X[::-1] / 100, 0 * X), (1e-3, 1e-9)):
        with pytest.raises(AssertionError, match=r"tree\[1\]"):
            assert_pcc([X, garbage], [X, small])
    both = lambda x: [x + x, ((x + 300) - 300) * 1e-9]
    assert ts.compare(port(both))(X).pcc < 0.9


def test_compare_says_which_results_rest_on_xlas_values():
    fn = lambda x: {"known": jnp.tanh(x), "unknown": jax.lax.cummax(jnp.log(abs(x)), 1)}
    found = ts.compare(port(fn))(X)
    assert [op.name for op in found.ops] == [op.name for op in ts.profile(port(fn))(X).ops]
    assert "1 of 4 ops (25%) keep XLA's values: cummax" in str(found)
    marked = [line for line in str(found).splitlines() if line.endswith("XLA's values")]
    assert [line.split()[0] for line in marked] == ["result['unknown']"]
    assert "XLA" not in str(ts.compare(port(jnp.tanh))(X))


def test_a_function_with_a_ref_or_a_callback_is_compared():
    def fn(x):
        ref = jax.new_ref(jnp.tanh(x))
        ref[0] += 1
        return jax.pure_callback(np.negative, jax.ShapeDtypeStruct(x.shape, x.dtype), ref[...])

    assert 0.999 < ts.compare(port(fn))(X.astype(jnp.bfloat16)).pcc < 1


def test_the_gradient_of_a_narrow_embedding_is_compared():
    layer, ids = linen.Embed(50, 64, param_dtype=jnp.bfloat16), np.arange(64) % 40
    loss = lambda w, ids: (layer.apply(w, ids).astype("float32") * normal(64, 64)).sum()
    found = ts.compare(jax.grad(port(loss)))(layer.init(jax.random.key(0), ids), ids)
    assert 0.9999 < found.pcc < 1
    assert "scatter" in [op.name for op in found.ops]


def test_tune_gains_nothing_from_xlas_values():
    fn, x = lambda x: jax.lax.cummax(jax.lax.cummin(x, 1), 1), abs(normal(256, 512)) + 1
    plain, narrow = (ts.profile(port(fn, activations=f))(x) for f in ("bfloat16", "bfloat8_b"))
    assert narrow.cycles < 0.95 * plain.cycles
    tuned = ts.tune(fn, "n150", 0.9, progress=False)(x)
    assert tuned.policy.activations == "bfloat16"


def until_settled(tolerance):
    def solve(weights, x):
        def step(state):
            new = jnp.tanh(state[0] @ weights[0] + x)
            return new, abs(new - state[0]).max()

        return lax.while_loop(lambda state: state[1] > tolerance, step, (x, np.float32(1)))[0]

    return solve


@pytest.mark.extended
def test_a_loop_that_never_settles_in_a_format_is_given_up():
    weights, solve = [normal(64, 64, seed=1) / 10], until_settled(1e-4)
    with pytest.raises(ts.UnsupportedError, match=r"while_loop had not ended.*loosen it"):
        ts.compare(port(solve))(weights, X)
    with pytest.raises(ts.UnsupportedError, match="while_loop had not ended"):
        ts.tune(solve, "n150", budget=1, progress=False)(weights, X)
    assert ts.tune(solve, "bow", progress=False)(weights, X).policy.activations == "float32"


def with_a_small_head(weights, x):
    with jax.named_scope("body"):
        y = x @ weights[0]
    with jax.named_scope("faint"):
        return y, (y[:, :32] @ weights[1]) / 1e3 + y[:, :32]


@pytest.mark.extended
def test_an_override_that_gains_little_is_left_out_and_rows_can_be_typed_back():
    arguments = [normal(512, 4096) / 22, normal(32, 32, seed=1)], normal(32, 512, seed=2)
    tuned = ts.tune(with_a_small_head, "n150", 0.999, progress=False)(*arguments)
    assert not any(each.policy.overrides for each in tuned.frontier)
    rows = [line[line.index("Policy(") :] for line in str(tuned).splitlines()[2:]]
    assert list(map(read_policy, rows)) == [each.policy for each in tuned.frontier]
    assert [eval(row, vars(ts)) for row in rows] == [each.policy for each in tuned.frontier]


@pytest.mark.parametrize(("min_pcc", "cycles"), [(0.999, 445), (0.998, 450), (0.9995, 505)])
def test_a_simple_policy_that_misses_the_target_hides_none_that_holds_it(min_pcc, cycles):
    narrow = ts.Policy(weights=ts.bfloat8_b)
    trials = [
        Trial(505, 0.9996, ts.Policy()),
        Trial(445, 0.9992, ts.Policy(overrides={"a": narrow})),
        Trial(450, 0.9987, narrow),
    ]
    search = Search(None, None, ts.device("n150"), min_pcc, 3, print)
    search.trials = {each.policy: each for each in trials}
    search.reports = dict.fromkeys(search.trials, types.SimpleNamespace(fits=True, ops=()))
    assert search.best().cycles == cycles


def test_a_scopes_measurement_reads_a_ref_afresh():
    def twice_halved(x):
        trips = jax.new_ref(jnp.float32(0))

        def body(x):
            trips[...] += 1
            return x / 2

        return lax.while_loop(lambda _: trips[...] < 2, body, x)

    run = Traced(twice_halved, Arguments([X], {})).partly_on_chip(lambda: Loops(2))
    np.testing.assert_array_equal(run(lambda _: False)[0], X / 4)
