import functools
import io
import subprocess
import sys

import equinox as eqx
import flax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from flax import linen, nnx

import tessella as ts

from support import assert_close, mesh_of, normal, only_op, pulled_back, slow_except

pytestmark = pytest.mark.unoptimised

X = normal(3, 5, 40) + 1
LAYERS = {"LayerNorm": "layer_norm", "RMSNorm": "rms_norm"}


def trained(parameters):
    return jax.tree.map(lambda p: p + normal(*p.shape, seed=p.size, dtype=p.dtype), parameters)


class LayerTestCase(parameterized.TestCase):
    def setUp(self):
        # The libraries' own layers, which these are compared with, promote freely.
        self.enterContext(jax.numpy_dtype_promotion("standard"))
        self.enterContext(jax.numpy_rank_promotion("allow"))


@pytest.mark.extended
class LinenTest(LayerTestCase):
    @slow_except(
        {"name": "LayerNorm", "options": {}},
        {"name": "RMSNorm", "options": {"use_scale": False, "epsilon": 0.1}},
        {"name": "RMSNorm", "options": {"reduction_axes": (1, 2), "feature_axes": (1, 2)}},
        {"name": "LayerNorm", "options": {"reduction_axes": 0, "use_fast_variance": False}},
    )
    @parameterized.product(
        name=list(LAYERS),
        options=(
            {},
            {"use_scale": False, "epsilon": 0.1},
            {"reduction_axes": (1, 2), "feature_axes": (1, 2)},
            {"reduction_axes": (-2, -1)},
            {"reduction_axes": 1, "feature_axes": 1},
            {"reduction_axes": 0, "use_fast_variance": False},
        ),
    )
    def test_a_checkpoint_loads_and_gives_the_same_values(self, name, options):
        theirs, ours = (getattr(library, name)(**options) for library in (linen, ts.nn.linen))
        saved = trained(theirs.init(jax.random.key(0), X))
        loaded = flax.serialization.from_bytes(
            ours.init(jax.random.key(0), X), flax.serialization.to_bytes(saved)
        )
        assert_close(
            pulled_back(jax.jit(ours.apply), loaded, X),
            pulled_back(jax.jit(theirs.apply), saved, X),
        )
        self.assertEqual(only_op(ours.apply, loaded, X).name, LAYERS[name])

    def test_a_parent_gives_it_the_same_name(self):
        def parameters(library):
            class Block(linen.Module):
                @linen.compact
                def __call__(self, x):
                    return library.RMSNorm()(library.LayerNorm()(x))

            return Block().init(jax.random.key(0), X)

        ts.testing.assert_same_bits(parameters(ts.nn.linen), parameters(linen))

    @slow_except(
        {"x": "int32", "dtype": None, "param_dtype": "bfloat16"},
        {"x": "bfloat16", "dtype": None},
        {"x": "float32", "dtype": "bfloat16", "param_dtype": "float32"},
    )
    @parameterized.product(
        x=("float32", "bfloat16", "int32"),
        dtype=(None, "bfloat16"),
        param_dtype=("float32", "bfloat16"),
    )
    def test_dtypes(self, x, **options):
        theirs, ours = (
            library.LayerNorm(**options).init_with_output(
                jax.random.key(0), (X * 9).astype(jnp.dtype(x))
            )[0]
            for library in (linen, ts.nn.linen)
        )
        self.assertEqual(ours.dtype, theirs.dtype)
        assert_close(ours, theirs, 2**-7)

    def test_axis_name(self):
        layer, spec = ts.nn.linen.LayerNorm(axis_name="d"), jax.P(None, None, "d")
        parameters = trained(linen.LayerNorm().init(jax.random.key(0), X))
        spread = jax.shard_map(
            layer.apply, mesh=mesh_of(d=2), in_specs=(jax.P("d"), spec), out_specs=spec
        )
        assert_close(jax.jit(spread)(parameters, X), linen.LayerNorm().apply(parameters, X))

    def test_several_axes_of_an_explicitly_sharded_input(self):
        layers = (library.LayerNorm(reduction_axes=(1, 2)) for library in (ts.nn.linen, linen))
        with jax.set_mesh(mesh_of(jax.sharding.AxisType.Explicit, d=2)):
            x = jax.device_put(X, jax.P(None, None, "d"))
            ours, theirs = (layer.init_with_output(jax.random.key(0), x)[0] for layer in layers)
        assert_close(ours, theirs)
        self.assertEqual(jax.typeof(ours), jax.typeof(theirs))

    def test_a_mask_is_refused(self):
        with self.assertRaisesRegex(ts.UnsupportedError, "no mask"):
            ts.nn.linen.LayerNorm().init(jax.random.key(0), X, mask=X > 0)


class NnxTest(LayerTestCase):
    @slow_except(
        {"name": "LayerNorm", "options": {}}, {"name": "RMSNorm", "options": {"dtype": "bfloat16"}}
    )
    @parameterized.product(
        name=list(LAYERS), options=({}, {"use_scale": False}, {"dtype": "bfloat16"})
    )
    @pytest.mark.extended
    def test_a_checkpoint_loads_and_gives_the_same_values(self, name, options):
        theirs, ours = (
            getattr(library, name)(40, rngs=nnx.Rngs(0), **options) for library in (nnx, ts.nn.nnx)
        )
        ts.testing.assert_same_bits(nnx.state(ours), nnx.state(theirs))
        for layer, state in zip((theirs, ours), [trained(nnx.state(theirs))] * 2, strict=True):
            nnx.update(layer, state)
        self.assertEqual(ours(X).dtype, theirs(X).dtype)
        step = nnx.jit(nnx.value_and_grad(lambda layer: jnp.sin(layer(X).astype("float32")).mean()))
        assert_close(
            (ours(X), step(ours)), (theirs(X), step(theirs)), 2**-7 if "dtype" in options else 1e-5
        )
        self.assertEqual(only_op(lambda x: ours(x), X).name, LAYERS[name])

    def test_it_runs_where_its_input_is(self):
        layer = ts.nn.nnx.LayerNorm(40, rngs=nnx.Rngs(0))
        y = layer(ts.tile_put_sharded(X, (4, 5, 6), "bow"))
        ts.testing.assert_placement(y, (4, 5, 6), "bow")
        ts.testing.assert_same_bits(
            y.array, ts.layer_norm(X, layer.scale[...], layer.bias[...], eps=1e-6, device="bow")
        )
        with self.assertRaisesRegex(ValueError, r"40 features.*\(30,\)"):
            layer(X[..., :30])


class EquinoxTest(LayerTestCase):
    @slow_except(
        {"name": "LayerNorm", "shape": (5, 40), "use_bias": False},
        {"name": "RMSNorm", "shape": 40, "use_bias": True},
    )
    @parameterized.product(name=list(LAYERS), shape=(40, (5, 40)), use_bias=(True, False))
    @pytest.mark.extended
    def test_a_checkpoint_loads_and_gives_the_same_values(self, name, shape, use_bias):
        theirs, file = trained(getattr(eqx.nn, name)(shape, use_bias=use_bias)), io.BytesIO()
        eqx.tree_serialise_leaves(file, theirs)
        file.seek(0)
        ours = eqx.tree_deserialise_leaves(
            file, getattr(ts.nn.equinox, name)(shape, use_bias=use_bias)
        )
        x, batched = X.reshape(-1, *np.atleast_1d(shape)), lambda layer, x: jax.vmap(layer)(x)
        step = jax.jit(functools.partial(pulled_back, batched))
        assert_close(*(jax.tree.leaves(step(layer, x)) for layer in (ours, theirs)))
        op = only_op(batched, ours, x)
        self.assertEqual((op.name, op.shape[0]), (LAYERS[name], len(x)))

    def test_state_dtype_and_shape(self):
        layer = ts.nn.equinox.LayerNorm(40)
        y, state = layer(X[0, 0].astype(jnp.bfloat16), None)
        self.assertEqual((y.dtype, state), (jnp.bfloat16, None))
        self.assertEqual(eqx.nn.Sequential([layer])(X[0, 0]).shape, (40,))
        with self.assertRaisesRegex(ValueError, r"\(40,\).*\(3, 5, 40\).*vmap"):
            layer(X)


@pytest.mark.extended
def test_neither_library_is_imported_until_it_is_used():
    code = "import sys, tessella.nn; sys.exit('flax' in sys.modules or 'equinox' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
