"""An offloaded function of a batch that explicit mesh axes shard."""

import jax
import jax.numpy as jnp
import pytest
from flax import linen
from jax import lax

import tessella as ts

from support import assert_close, normal

pytestmark = pytest.mark.both_jax
W, X = normal(32, 32), normal(8, 32, 32)


def sharded(x):
    mesh = jax.make_mesh((4,), ("batch",), (jax.sharding.AxisType.Explicit,))
    return jax.device_put(x, jax.NamedSharding(mesh, jax.P("batch")))


def dense(w, x):
    return jax.nn.relu(x @ w + w[0])


def attending(w, x):
    q = ts.layer_norm(x) @ w
    scores = jax.nn.softmax(jnp.einsum("bqd,bkd->bqk", q, x) / x.shape[-1])
    return jnp.concatenate([scores @ x, jax.nn.gelu(x[:, :, :16])], -1).mean(1)


def pooling(w, x):
    y = lax.conv(x[:, None], w[None, None, :3, :3], (1, 1), "SAME")
    return linen.max_pool(y.transpose(0, 2, 3, 1), (2, 2), (2, 2)).reshape(len(x), -1)


@pytest.mark.parametrize("fn", [dense, attending, pooling])
def test_each_chip_is_priced_for_its_own_examples(fn):
    offloaded = ts.offload(fn, "p150x4")
    report, alone = (ts.profile(offloaded)(W, x) for x in (sharded(X), X[:2]))
    assert report.cycles == alone.cycles > 0


def test_values_and_gradients_are_those_of_the_whole_batch():
    def step(fn):
        return jax.jit(jax.value_and_grad(lambda w, x: (fn(w, x) ** 2).mean()))

    x, own = sharded(X), step(ts.offload(dense, "p150x4"))
    with jax.set_mesh(x.sharding.mesh):
        got, ops = own(W, x), ts.profile(own)(W, x).ops
    for each, expected in zip(got, step(dense)(W, X), strict=True):
        assert_close(each, expected, 1e-5)
    assert [op.strategy for op in ops if op.name == "all_reduce"] == ["ring"]


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x - x.mean(0),
        lambda x: x / len(x),
        lambda x: x * jnp.arange(len(x), dtype=x.dtype)[:, None, None],
        lambda x: x.reshape(8, -1) + 1,
        lambda x: jnp.concatenate([x, -x]),
        lambda x: -x if len(x) == 8 else x * x,
    ],
)
def test_what_depends_on_the_whole_batch_keeps_its_values_and_has_no_count(fn):
    x, offloaded = sharded(X), ts.offload(fn, "p150x4")
    with jax.set_mesh(x.sharding.mesh):
        got = offloaded(x)
        with pytest.raises(ts.ClockError, match="use shard_map"):
            ts.profile(offloaded)(x)
    assert_close(got, fn(X), 1e-5)
