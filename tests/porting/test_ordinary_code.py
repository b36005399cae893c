"""Ordinary JAX code is ported with its own numbers, is listed as inexact, or is refused."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tessella as ts
from tessella.porting import harness

import ported_models

pytestmark = [pytest.mark.extended, pytest.mark.unoptimised]
RNG = np.random.default_rng(0)
X, W, V = RNG.standard_normal((3, 32, 32), np.float32)
IDS = np.arange(32, dtype=np.int32)
BYTES = np.full((32, 32), 200, np.uint8)


def offloaded(fn, policy=ported_models.HALVES):
    return ts.offload(fn, "n150", policy=policy)


def stored(folder, name):
    with np.load(folder / f"{name}.npz") as arrays:
        return list(arrays.values())


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: (x + V[:1]) @ W,
        lambda x: jax.jit(lambda y: y @ W)(x @ V),
        lambda x: jax.jit(lambda y: y @ W)(x) @ V,
    ],
    ids=["small first", "inner jit last", "inner jit first"],
)
def test_constants_that_are_closed_over_keep_their_places(fn, tmp_path):
    fn = offloaded(fn)
    expected = stored(ts.port(fn, tmp_path)(X), "example")[-1]
    ts.testing.assert_same_bits(expected, np.asarray(fn(X)))


def test_constant_indices_count_from_the_end(tmp_path):
    folder = ts.port(offloaded(lambda x: (-x)[np.array([3, -1, 0])]), tmp_path)(X)
    assert [each.ravel().tolist() for each in stored(folder, "weights")] == [[3, 31, 0]]


def test_a_broadcast_constant_can_be_a_result(tmp_path):
    folder = ts.port(offloaded(lambda x: (-x, jnp.ones((2, 20)))), tmp_path)(X)
    assert [each.shape for each in stored(folder, "weights")] == [(1, 1, 2, 20)]


def test_the_host_rounds_its_bfloat16_numbers(tmp_path):
    fn = offloaded(lambda x, s: x * (s + 1 - 1).astype("float32"))
    folder = ts.port(fn, tmp_path)(X, jnp.bfloat16(0.003))
    assert (folder / "model.py").read_text().count("harness.bfloat16(") == 2
    assert harness.bfloat16(np.float32(1.003)) == 1


@pytest.mark.parametrize(
    ("fn", "args", "name"),
    [
        (offloaded(lambda x: jnp.maximum(x @ W, 0.3)), [X], "maximum"),
        (offloaded(lambda x: x @ W < 0.3), [X], "compare"),
        (offloaded(lambda x: x.astype("float16").astype("float32") @ W), [X], "cast"),
        (offloaded(lambda table, ids: table[ids], ts.Policy()), [X, IDS], "gather"),
        (offloaded(lambda x: jnp.maximum(x @ W, 0.5)), [X], None),
    ],
)
def test_other_roundings_are_listed(fn, args, name, tmp_path):
    port = json.loads((ts.port(fn, tmp_path)(*args) / "port.json").read_text())
    assert port["inexact"] == ([name] if name else [])


@pytest.mark.parametrize(
    ("fn", "args", "message"),
    [
        (
            offloaded(lambda x, mask: jnp.where(mask, x @ W, x @ V), ported_models.BLOCKS),
            [X, X[0] > 0],
            "broadcast mask",
        ),
        (offloaded(lambda ids: jnp.where(ids > 20, ids, 0)), [IDS], "no integers"),
        (offloaded(lambda table, ids: table[ids - 5]), [X, IDS], "from -5 to 26"),
        (offloaded(lambda table, ids: table.take(ids, 0, mode="clip")), [X, -IDS], "from -31"),
        (offloaded(lambda x: x + x), [BYTES], "holds uint8"),
        (offloaded(lambda x: x.astype("int8")), [X], "holds int8"),
        (offloaded(lambda x: x.astype("float8_e4m3fn").astype("float32") @ W), [X], "holds float8"),
        (offloaded(lambda x: jnp.concatenate([x[:, :0], -x], 1)), [X], "are empty"),
    ],
)
def test_what_would_be_wrong_is_refused(fn, args, message, tmp_path):
    with pytest.raises(ts.UnsupportedError, match=message):
        ts.port(fn, tmp_path)(*args)
