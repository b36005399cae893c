"""Ordinary JAX code is ported with its own numbers, is listed as inexact, or is refused."""

import json
import operator
import re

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


def test_a_flip_looks_its_rows_up_backwards(tmp_path):
    folder = ts.port(offloaded(lambda x: jnp.flip(x, 1)), tmp_path)(X[:6].reshape(2, 3, 32))
    assert [each.ravel().tolist() for each in stored(folder, "weights")] == [[2, 1, 0, 5, 4, 3]]


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_a_running_sum_leaves_its_result_in_its_own_rows(axis, tmp_path):
    """The division must know that its rows end inside a block."""
    fn = offloaded(lambda x: x.cumsum(axis) / 3, ported_models.BLOCKS)
    x = X.reshape(16, 32, 2)
    expected = stored(ts.port(fn, tmp_path)(x), "example")[-1]
    ts.testing.assert_same_bits(expected, np.asarray(fn(x)))


def test_block_floats_are_selected_in_bfloat16_under_a_broadcast_mask():
    """ttnn's where gives wrong values for them."""
    fn = offloaded(lambda x, mask: jnp.where(mask, x @ W, x @ V), ported_models.BLOCKS)
    (op,) = (op for op in ts.profile(fn)(X, X[0] > 0).ops if op.name == "select")
    assert op.dtype == "bfloat16"


def test_arguments_that_are_returned_are_not_rounded(tmp_path):
    fn = offloaded(lambda weights, x: (weights[0], x, x @ weights[0]))
    folder = ts.port(fn, tmp_path)([W], X)
    assert "x.reshape(1, 1, 32, 32), ttnn.float32)" in (folder / "model.py").read_text()
    assert any(np.array_equal(each[0, 0], W) for each in stored(folder, "weights"))
    np.testing.assert_array_equal(stored(folder, "example")[1:3], [W, X])


def test_a_broadcast_constant_can_be_a_result(tmp_path):
    folder = ts.port(offloaded(lambda x: (-x, jnp.ones((2, 20)))), tmp_path)(X)
    assert [each.shape for each in stored(folder, "weights")] == [(1, 1, 2, 20)]


def test_the_host_rounds_its_bfloat16_numbers(tmp_path):
    fn = offloaded(lambda x, s: x * (s + 1 - 1).astype("float32"))
    folder = ts.port(fn, tmp_path)(X, jnp.bfloat16(0.003))
    assert (folder / "model.py").read_text().count("harness.bfloat16(") == 2
    assert harness.bfloat16(np.float32(1.003)) == 1


@pytest.mark.parametrize("number", [0.3, -0.3, 0.5, 0.0])
@pytest.mark.parametrize("name", ["lt", "le", "gt", "ge"])
def test_every_bfloat16_compares_with_the_written_number_as_with_the_models(name, number, tmp_path):
    compare = getattr(operator, name)
    folder = ts.port(offloaded(lambda x: compare(x @ W, number)), tmp_path)(X)
    call = re.search(rf"ttnn\.{name}\(\s*\w+,\s*([^,]+),", (folder / "model.py").read_text())
    written, every = np.float32(call[1]), (np.arange(2**16, dtype="u4") << 16).view("f")
    assert written == written.astype(jnp.bfloat16)
    assert np.array_equal(compare(every, written), compare(every, np.float32(number)))


def test_an_input_that_is_clipped_does_not_count_from_the_end(tmp_path):
    fn = offloaded(lambda table, ids: table.take(ids, 0, mode="clip"))
    assert "wraps=False" in (ts.port(fn, tmp_path)(X, IDS) / "model.py").read_text()
    with pytest.raises(IndexError, match="from -1 to -1"):
        harness.indices(np.array([-1]), 5, wraps=False)


@pytest.mark.parametrize("hidden", [-np.inf, -1e9])
def test_a_port_makes_rows_of_minus_infinity_zeros_and_counts_that(hidden, tmp_path):
    fn = offloaded(lambda x, mask: jax.nn.softmax(jnp.where(mask, x @ W.T, hidden)) @ V)
    folder = ts.port(fn, tmp_path)(X, X > 0)
    seconds = json.loads((folder / "port.json").read_text())["predicted_seconds"]
    assert ("without_hidden_rows(" in (folder / "model.py").read_text()) == (hidden == -np.inf)
    assert (seconds > ts.profile(fn)(X, X > 0).seconds) == (hidden == -np.inf)


@pytest.mark.parametrize(
    ("fn", "args", "name"),
    [
        (offloaded(lambda x: jnp.maximum(x @ W, 0.3)), [X], "maximum"),
        (offloaded(lambda x: x @ W == 0.3), [X], "compare"),
        (offloaded(lambda x: x @ W < 0.3), [X], None),
        (offloaded(lambda x: x.astype("float16").astype("float32") @ W), [X], "cast"),
        (offloaded(lambda table, ids: table[ids], ts.Policy()), [X, IDS], "gather"),
        (offloaded(lambda x, ids: (x @ W)[ids], ts.Policy()), [X, IDS], "gather"),
        (offloaded(lambda x: (x @ W).cumsum(0)), [X], "cumsum"),
        (offloaded(lambda ids: (ids > 3).cumsum(0)), [IDS], None),
        (offloaded(lambda x: jnp.maximum(x @ W, 0.5)), [X], None),
    ],
)
def test_other_roundings_are_listed(fn, args, name, tmp_path):
    port = json.loads((ts.port(fn, tmp_path)(*args) / "port.json").read_text())
    assert port["inexact"] == ([name] if name else [])


@pytest.mark.parametrize(
    ("fn", "args", "message"),
    [
        (offloaded(lambda ids: jnp.where(ids > 20, ids, 0)), [np.uint32(IDS)], "select in int32"),
        (offloaded(lambda table, ids: table[ids + 5]), [X, IDS], "from 5 to 36"),
        (offloaded(lambda table, ids: table.take(ids, 0, mode="clip")), [X, -IDS], "from -31"),
        (offloaded(jnp.flip, ts.Policy()), [X], "round its float32"),
        (offloaded(lambda x: x + x), [BYTES], "holds uint8"),
        (offloaded(lambda x: x.astype("int8")), [X], "holds int8"),
        (offloaded(lambda x: x.astype("float8_e4m3fn").astype("float32") @ W), [X], "holds float8"),
        (offloaded(lambda x: jnp.concatenate([x[:, :0], -x], 1)), [X], "are empty"),
    ],
)
def test_what_would_be_wrong_is_refused(fn, args, message, tmp_path):
    with pytest.raises(ts.UnsupportedError, match=message):
        ts.port(fn, tmp_path)(*args)
