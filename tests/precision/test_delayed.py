"""The largest amax of many uses, and the room that a short history has for it."""

import copy
import functools
import json
import pickle

import equinox
import flax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import tessella as ts
from tessella import precision
from tessella.precision import DelayedState, Scaling
from tessella.testing import assert_same_bits

from support import DATA, mesh_of, shaped

pytestmark = [pytest.mark.unoptimised, pytest.mark.both_jax]

DEFAULT = precision.MixedPrecisionConfig(fp8="hybrid")
EXAMPLE = np.float32([1] * 7 + [3])


def with_history(length):
    return precision.MixedPrecisionConfig(fp8="hybrid", fp8_amax_history_len=length)


def loss(config, scaling, amax):
    return precision.matmul(amax.reshape(1, 1), np.ones((1, 1), "f"), config, scaling).sum()


@functools.cache
def gradient_function(config):
    gradient = jax.grad(functools.partial(loss, config))
    return jax.jit(functools.partial(gradient, precision.init_scaling(config)))


def gradients(config, amaxes):
    return [jax.device_get(gradient_function(config)(amax)) for amax in np.float32(amaxes)]


def merged(config, amaxes, merge=np.sum):
    return jax.tree.map(lambda *each: merge(np.stack(each), axis=0), *gradients(config, amaxes))


@functools.partial(jax.jit, static_argnums=0)
def read(config, seen):
    """Returns the input's amax, from the history if that keeps one, since a scale is rounded."""
    state = precision.update_scaling(config, precision.init_scaling(config), seen).input
    return state.amax_history[-1] if config.fp8_amax_history_len > 1 else 448 / state.scale


@pytest.mark.parametrize(
    "length", [1, 1024, *(pytest.param(n, marks=pytest.mark.extended) for n in (2, 7, 1023, 5000))]
)
def test_the_largest_is_exact_however_the_gradients_are_merged(length):
    config = with_history(length)
    for amaxes in (EXAMPLE, [3, 2.99, 0, 2.98], [1] * 255 + [1.001], EXAMPLE * 2.0**-80, [9, 2e25]):
        wanted = (
            read(config, (np.float32(max(amaxes)),) * 3) if length == 1 else np.float32(max(amaxes))
        )
        for merge in (np.sum, np.mean, np.max):
            assert read(config, merged(config, amaxes, merge)) == wanted, (amaxes, merge)


def random_amaxes(cases, uses):
    """Each row is a case, of amaxes that are close, equal but for one, spread, or some of each."""
    rng = np.random.default_rng(uses)
    flat, gap = rng.uniform(size=(cases, uses)), np.geomspace(1e-5, 0.1, cases)[:, None]
    one_above = 1 + gap * (np.arange(uses) == 0)
    close, wide = 1 + gap * flat, 2 ** (-40 * flat)
    mixed = np.where(np.arange(uses) % 2, close, wide)
    kinds = np.concatenate([close, one_above, 1 + flat, flat, wide, mixed])
    return np.float32(kinds * 2 ** rng.uniform(-15, 15, (len(kinds), 1)))


@pytest.mark.extended
@pytest.mark.parametrize(
    ("length", "uses", "error"), [(1, 8, 2e-5), (1, 500, 7e-4), (1024, 8, 2e-4), (1024, 500, 3e-3)]
)
def test_random_amaxes_give_the_largest_within_the_stated_error(length, uses, error):
    config, amaxes = with_history(length), random_amaxes(40, uses)

    def of_case(case):
        total = lambda scaling: jax.lax.map(functools.partial(loss, config, scaling), case).sum()
        seen = jax.grad(total)(precision.init_scaling(config))
        return [read(config, each) for each in (seen, jax.tree.map(lambda g: g / uses, seen))]

    for found in jax.lax.map(of_case, amaxes):
        np.testing.assert_allclose(found, amaxes.max(1), rtol=error)


def test_clipping_keeps_the_amax_and_the_room_adds_little_to_the_norm():
    seen = merged(DEFAULT, EXAMPLE)
    clipped = jax.jit(lambda g: optax.clip_by_global_norm(0.01).update(g, None)[0])(seen)
    assert read(DEFAULT, clipped) == pytest.approx(3, rel=1e-6)
    norm = lambda tree: np.linalg.norm(np.hstack(jax.tree.leaves(tree)))
    assert norm(seen) < 1.01 * norm([each.scale for each in seen])


def test_a_gradient_whose_fields_are_changed():
    (one,), many = gradients(DEFAULT, [3]), merged(DEFAULT, EXAMPLE)
    assert (many.input.scale, many.input.amax_history.shape) == (10, (1,))
    with_scale = lambda seen, scale: seen._replace(
        input=seen.input._replace(scale=np.float32(scale))
    )
    assert read(DEFAULT, with_scale(one, 7)) == 7
    assert read(DEFAULT, with_scale(many, 10 / 8)) == 3
    for special in (np.inf, np.nan):
        assert read(DEFAULT, merged(DEFAULT, [1, special, 3])) == 448


@pytest.mark.parametrize("amaxes", [[7], [7, 7, 7], [2, 7]])
def test_a_gradient_that_is_added_field_by_field_still_gives_a_few_amaxes(amaxes):
    roles = zip(*gradients(DEFAULT, amaxes), strict=True)
    seen = Scaling(*(DelayedState(*map(sum, zip(*uses, strict=True))) for uses in roles))
    assert read(DEFAULT, seen) == pytest.approx(7, rel=1e-5)


@pytest.mark.parametrize("length", [1, 1024])
def test_a_state_is_a_named_tuple_of_two(length):
    fresh = precision.init_scaling(with_history(length)).input
    scale, history = fresh
    assert fresh._fields == tuple(fresh._asdict()) == ("scale", "amax_history")
    assert fresh[1] is history and history.shape == (length,)
    assert repr(fresh) == f"DelayedState(scale={scale!r}, amax_history={history!r})"
    for built in (
        DelayedState(np.float32(1), amax_history=np.zeros(length, "f")),
        DelayedState._make(fresh),
        DelayedState(scale, np.zeros(2000, "f"))._replace(amax_history=history),
        fresh._replace(scale=np.float32(1)),
        copy.deepcopy(fresh),
        pickle.loads(pickle.dumps(fresh)),
        flax.serialization.from_bytes(fresh, flax.serialization.to_bytes(fresh)),
        equinox.combine(*equinox.partition(fresh, lambda leaf: leaf.ndim == 0)),
    ):
        assert type(built) is DelayedState
        assert jax.tree.structure(built) == jax.tree.structure(fresh)
        assert_same_bits(built, fresh)
    assert DelayedState(shaped(), shaped(length)) == jax.eval_shape(lambda: fresh)
    assert jax.tree.leaves(DelayedState(shaped(), shaped(length))) == [
        shaped(*leaf.shape) for leaf in jax.tree.leaves(fresh)
    ]


def test_the_room_is_not_stored():
    text = (DATA / "scaling_format_1.json").read_text()
    fresh = precision.init_scaling(with_history(3))
    state = precision.state_from_json(text, fresh)
    assert jax.tree.structure(state) == jax.tree.structure(fresh)
    assert json.loads(precision.state_to_json(state)) == json.loads(text)


def test_layers_that_are_stacked_for_a_scan_keep_their_own_amaxes():
    stacked = Scaling(*[DelayedState(np.ones(2, "f"), np.zeros((2, 1), "f"))] * 3)

    @jax.jit
    def step(scaling, amaxes):
        layer = lambda pair: jax.vmap(functools.partial(loss, DEFAULT, pair[0]))(pair[1])
        seen = jax.grad(lambda scaling: jax.lax.map(layer, (scaling, amaxes)).sum())(scaling)
        return precision.update_scaling(DEFAULT, scaling, seen)

    updated = step(stacked, np.stack([EXAMPLE, 2 * EXAMPLE]))
    np.testing.assert_array_equal(updated.input.scale, 448 / np.float32([3, 6]))
    assert jax.tree.structure(updated) == jax.tree.structure(precision.init_scaling(DEFAULT))


def test_microbatches_across_chips_with_a_spec_for_each_field():
    def total(scaling, amaxes):
        return jax.lax.psum(
            jax.lax.map(functools.partial(loss, DEFAULT, scaling), amaxes).sum(), "d"
        )

    specs = Scaling(*[DelayedState(jax.P(), jax.P())] * 3), jax.P("d")
    mapped = jax.shard_map(total, mesh=mesh_of(d=2), in_specs=specs, out_specs=jax.P())
    assert read(DEFAULT, jax.jit(jax.grad(mapped))(precision.init_scaling(DEFAULT), EXAMPLE)) == 3


@pytest.mark.extended
def test_a_layer_gives_the_largest_amax_of_its_norm():
    layer = ts.nn.nnx.NormDense(32, 8, DEFAULT, rngs=nnx.Rngs(0))
    xs = np.random.default_rng(0).standard_normal((8, 4, 32), np.float32)
    each = jax.vmap(jax.grad(lambda scaling, x: layer(x, scaling).sum()), (None, 0))
    seen = jax.jit(each)(precision.init_scaling(DEFAULT), xs)
    found = read(DEFAULT, jax.tree.map(lambda g: jnp.sum(g, 0), seen))
    assert found == pytest.approx(float(seen.input.scale.max()), rel=1e-6)
