"""State, checks and checkpoints: JAX's and Flax's transformations around the chip's ops."""

import subprocess
import sys

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from jax.experimental import checkify

import tessella as ts
from tessella import precision

pytestmark = [pytest.mark.both_jax, pytest.mark.unoptimised]

X = np.random.default_rng(0).standard_normal((32, 32), np.float32)
WRAPPERS = {
    "offload": ts.offload,
    "measure": lambda fn: lambda *args: ts.measure(fn)(*args)[0],
    "both": lambda fn: lambda *args: ts.measure(ts.offload(fn))(*args)[0],
}


class Stateful(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.linear = nnx.Linear(32, 32, use_bias=False, rngs=rngs)
        self.tied = self.linear
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.norm = nnx.BatchNorm(32, rngs=rngs)
        self.calls = jnp.zeros((), jnp.int32)

    def __call__(self, x):
        self.calls += 1
        return self.norm(self.dropout(self.tied(self.linear(x))))


def numbers(*objects):
    state = nnx.state(objects, nnx.Not(nnx.RngKey))
    return jax.tree.map(np.asarray, nnx.to_pure_dict(state))


def train(model, optimiser, x):
    loss, grads = nnx.value_and_grad(lambda model: jnp.sin(model(x)).mean())(model)
    optimiser.update(model, grads)
    return loss


@pytest.mark.filterwarnings("ignore:the function takes a gradient itself")
@pytest.mark.parametrize("wrapper", WRAPPERS.values(), ids=WRAPPERS)
def test_a_training_step_updates_as_under_nnx_jit(wrapper):
    found = []
    for step in (nnx.jit(train), wrapper(train)):
        model = Stateful()
        optimiser = nnx.Optimizer(model, optax.sgd(0.1, momentum=0.9), wrt=nnx.Param)
        found.append(([step(model, optimiser, X) for _ in range(2)], numbers(model, optimiser)))
        assert model.tied is model.linear
        assert (model.calls, optimiser.step[...]) == (2, 2)
    chex.assert_trees_all_close(*found, atol=1e-5)


@pytest.mark.parametrize("wrapper", WRAPPERS.values(), ids=WRAPPERS)
def test_dropout_draws_a_new_mask(wrapper):
    ours, theirs = (nnx.Dropout(0.5, rngs=nnx.Rngs(0)) for _ in range(2))
    call = wrapper(lambda layer, x: layer(x))
    for _ in range(2):
        np.testing.assert_array_equal(call(ours, X), theirs(X))


def test_a_new_variable_is_kept_and_only_results_are_placed():
    def call(layer, x):
        layer.seen = nnx.Intermediate(x + 1)
        return x * 2

    layer = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    y = ts.offload(call, data_format=ts.bfloat4_b, values="chip")(layer, X)
    assert isinstance(y, ts.GridShardedArray)
    np.testing.assert_allclose(layer.seen[...], X + 1, atol=1e-6)


def test_a_profile_prices_the_changes_and_makes_none():
    def bump(variable):
        variable[...] += 1

    variable = nnx.Variable(jnp.asarray(X))
    assert [op.name for op in ts.profile(ts.offload(bump))(variable).ops] == ["add"]
    np.testing.assert_array_equal(variable[...], X)


def test_what_cannot_be_kept_is_named():
    layer = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
    with pytest.raises(ts.TessellaError, match="pass the object in"):
        ts.offload(layer)(X)
    with pytest.warns(UserWarning, match="RngCount is dropped"):
        y = jax.jit(lambda x: ts.offload(lambda layer, x: layer(x))(layer, x))(X)
    np.testing.assert_array_equal(y, layer(X))
    layer.parent = nnx.Sequential(layer)
    with pytest.raises(ts.TessellaError, match="Dropout holds itself"):
        ts.measure(lambda layer, x: layer(x))(layer, X)


def restructure(model, x):
    model.eval()
    model.cache = nnx.Cache(x.sum())
    model.head = nnx.Sequential(nnx.Linear(2, 2, rngs=nnx.Rngs(1)), model.linear)
    model.norm.scale, model.norm.bias = model.norm.bias, model.norm.scale
    del model.calls


@pytest.mark.parametrize("wrapper", WRAPPERS.values(), ids=WRAPPERS)
def test_changes_of_structure_are_kept(wrapper):
    ours, theirs = Stateful(), Stateful()
    ours.cache, theirs.cache = nnx.data(None), nnx.data(None)
    wrapper(restructure)(ours, X), restructure(theirs, jnp.asarray(X))
    assert ours.dropout.deterministic
    assert ours.head.layers[1] is ours.linear is ours.tied
    chex.assert_trees_all_close(numbers(ours), numbers(theirs), atol=1e-4)
    ours.head.layers[0].bias[...] += 1  # it belongs to this trace


def test_a_model_that_is_only_read_may_come_from_an_outer_trace():
    teacher, student = nnx.Linear(32, 32, rngs=nnx.Rngs(0)), Stateful()
    loss = ts.offload(lambda teacher, student: (teacher(X) * student(X)).sum())
    nnx.grad(lambda student: loss(teacher, student))(student)
    assert student.calls == 1


def test_compare_changes_no_module():
    model = Stateful()
    assert ts.compare(ts.offload(lambda model, x: model(x), values="chip"))(model, X).pcc > 0.99
    chex.assert_trees_all_equal(numbers(model), numbers(Stateful()))


@pytest.mark.parametrize("wrapper", WRAPPERS.values(), ids=WRAPPERS)
def test_a_ref_is_changed_in_place(wrapper):
    def bump(count, x):
        count[...] += 1
        return x * count[...]

    counts, call = [jax.new_ref(jnp.float32(n)) for n in (0, 5)], wrapper(bump)
    for count in counts:
        call(count, X)
    np.testing.assert_array_equal(wrapper(lambda x: bump(counts[0], x))(X), X * 2)
    assert [count[...] for count in counts] == [2, 6]


def test_functional_state_and_unchanged_modules_are_left_alone():
    structure, state = nnx.split(nnx.Dropout(0.5, rngs=nnx.Rngs(0)))
    call = ts.offload(lambda state, x: nnx.merge(structure, state)(x))
    np.testing.assert_array_equal(call(state, X), call(state, X))
    layer = nnx.Linear(32, 32, rngs=nnx.Rngs(0))
    y = jax.jit(lambda x: ts.offload(lambda layer, x: layer(x))(layer, x))(X)
    np.testing.assert_allclose(y, layer(X), atol=1e-5)


def by_hand(x):
    centred = x - x.mean(-1, keepdims=True)
    return centred * jax.lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True))


CHECKED = {
    "layer_norm": (lambda x: ts.layer_norm(x, eps=0), 0),
    "rms_norm on an IPU": (lambda x: ts.rms_norm(x, eps=0, device="bow"), 0),
    "a norm's gradient": (jax.grad(lambda x: jnp.sin(ts.layer_norm(x, eps=0)).sum()), 0),
    "a fused norm": (ts.offload(by_hand), 0),
    "a fused softmax": (ts.offload(jax.nn.softmax), -np.inf),
    "measure": (lambda x: ts.measure(lambda x: ts.layer_norm(x, eps=0))(x)[0], 0),
    "a row kernel": (ts.rows.kernel(lambda x: x / ts.rows.sum(x)), 0),
}


@pytest.mark.parametrize(("fn", "bad"), CHECKED.values(), ids=CHECKED)
def test_checkify_reports_a_kernels_nan(fn, bad):
    checked = jax.jit(checkify.checkify(fn, checkify.nan_checks))
    error, y = checked(X)
    assert error.get() is None
    np.testing.assert_allclose(y, fn(X), atol=1e-5)
    assert "nan generated" in checked(jnp.asarray(X).at[3].set(bad))[0].get()


def look_up(table, ids):
    return table[ids].sum()


BAD_AT_99 = {
    "a gather": ts.offload(look_up),
    "its gradient": jax.grad(ts.offload(look_up)),
    "in a loop": ts.offload(lambda x, ids: jax.lax.map(lambda i: look_up(x, i), ids[None])),
    "a divisor": ts.offload(lambda x, ids: x / (ids[0] - 99).astype("f"), policy=ts.Policy()),
}


@pytest.mark.parametrize("fn", BAD_AT_99.values(), ids=BAD_AT_99)
def test_checkify_reports_an_offloaded_index_or_divisor(fn):
    checked = jax.jit(checkify.checkify(fn, checkify.index_checks | checkify.div_checks))
    assert [checked(X, np.int32([i]))[0].get() is None for i in (3, 99)] == [True, False]


@pytest.mark.extended
def test_checkify_is_left_alone_until_the_program_imports_it():
    script = """
import sys
import jax.numpy as jnp
import tessella as ts

norm, x = lambda x: ts.layer_norm(x, eps=0), jnp.zeros((32, 32))
ts.offload(norm)(x)
assert "jax.experimental.checkify" not in sys.modules
from jax.experimental import checkify

for fn in (norm, ts.offload(norm)):
    assert "nan generated" in checkify.checkify(fn, checkify.nan_checks)(x)[0].get()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_checkify_repeats_no_side_effect():
    count = jax.new_ref(jnp.float32(0))

    def bump(x):
        count[...] += 1
        return x

    with pytest.warns(UserWarning, match="side effects"):
        checkify.checkify(ts.offload(bump), checkify.index_checks)(X)
    assert count[...] == 1


def test_checkify_says_when_a_jit_hides_a_kernel():
    jitted, port = jax.jit(lambda x: ts.layer_norm(x, eps=0)), ts.offload(by_hand)
    jitted(X), port(X)
    checkify.checkify(jitted)(X)
    with pytest.warns(UserWarning, match="cannot check layer_norm"):
        checkify.checkify(jitted, checkify.float_checks)(X)
    assert "nan generated" in checkify.checkify(port, checkify.nan_checks)(X * 0)[0].get()


def test_a_trace_that_was_checked_has_the_same_report():
    port = jax.jit(ts.offload(lambda x: jax.nn.softmax(by_hand(x))))
    checkify.checkify(port, checkify.nan_checks)(X)
    report, wanted = ts.profile(port)(X), ts.profile(port.__wrapped__)(X)
    assert (report.ops, report.by_scope()) == (wanted.ops, wanted.by_scope())


POLICIES = jax.checkpoint_policies
MATMULS = {
    "precision": lambda x, w: precision.matmul(x, w, precision.bf16_with_mxfp8_mixed()),
    "public": ts.matmul,
    "chip's values": ts.offload(jnp.matmul, values="chip"),
}


@pytest.mark.parametrize("matmul", MATMULS.values(), ids=MATMULS)
def test_dot_policies_save_a_matmul(matmul):
    def count(policy):
        loss = lambda x, a, b: jnp.sin(matmul(jnp.sin(matmul(x, a)), b)).sum()
        step = jax.value_and_grad(jax.checkpoint(loss, policy=policy), (0, 1, 2))
        return sum(op.name.startswith("matmul") for op in ts.profile(step)(X, X, X).ops)

    everything = count(POLICIES.everything_saveable)
    assert count(POLICIES.nothing_saveable) == everything + 2
    assert count(POLICIES.dots_saveable) == everything
    assert count(POLICIES.dots_with_no_batch_dims_saveable) == everything


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_layers_take_parameters_of_a_type_that_the_chip_lacks(dtype):
    x, close = jnp.asarray(X, dtype), {"atol": 0.02, "rtol": 0.02}
    ours, theirs = (own.LayerNorm(param_dtype=jnp.float16) for own in (ts.nn.linen, linen))
    parameters = ours.init(jax.random.key(0), x)
    layers = (own.RMSNorm(32, dtype=jnp.float16) for own in (ts.nn.equinox, eqx.nn))
    with jax.numpy_dtype_promotion("standard"):
        pairs = [[layer.apply(parameters, x) for layer in (ours, theirs)]]
        pairs.append([jax.vmap(layer)(x) for layer in layers])
    for ours, theirs in pairs:
        assert ours.dtype == theirs.dtype
        np.testing.assert_allclose(ours.astype("f"), theirs.astype("f"), **close)
