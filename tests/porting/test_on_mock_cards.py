"""The real ttnn runs whole ports on a mock card, which checks every call and all of L1."""

import collections
import itertools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tessella as ts

import mock_cards
import ported_models
import random_programs

pytestmark = [pytest.mark.ttnn, pytest.mark.unoptimised]
POLICIES = (ported_models.BLOCKS, ported_models.HALVES, ts.Policy(norm="ttnn"))


def errors(device, folders):
    found = mock_cards.outcomes(device, folders)
    return {folder.name: each["error"] for folder, each in found.items() if each["error"]}


@pytest.mark.parametrize("device", ["n150", "p150"])
@pytest.mark.parametrize("name", ported_models.WHOLE)
def test_a_whole_model_runs_optimised_and_not(name, device, tmp_path):
    fn, args = ported_models.with_zeros(*ported_models.WHOLE[name])
    folders = {tmp_path / "plain": False, tmp_path / "optimised": True}
    for folder, optimize in folders.items():
        offloaded = ts.offload(fn, device, policy=ported_models.BLOCKS, optimize=optimize)
        with mock_cards.without_values():
            ts.port(offloaded, folder)(*args)
    assert errors(device, list(folders)) == {}


@pytest.mark.parametrize(
    ("device", "seeds"),
    [
        ("n150", range(12)),
        ("p150", range(12, 24)),
        pytest.param("n150", range(24, 124), marks=pytest.mark.slow),
        pytest.param("p150", range(124, 224), marks=pytest.mark.slow),
    ],
)
def test_random_models_run_or_are_refused_when_they_are_written(device, seeds, tmp_path):
    folders = []
    for seed in seeds:
        fn, *args = random_programs.program(seed, 4)
        options = {"policy": POLICIES[seed % 3], "optimize": seed % 2 == 0, "weight_argnums": 0}
        try:
            with mock_cards.without_values():
                folders.append(
                    ts.port(ts.offload(fn, device, **options), tmp_path / str(seed))(*args)
                )
        except ts.UnsupportedError as error:
            assert "ttnn has no call" in str(error)
    assert len(folders) >= len(seeds) / 3  # these programs also sort, scatter and update
    assert errors(device, folders) == {}


IDS, STATES = np.zeros((2, 40), "i"), np.zeros((2, 40, 64), "f")
CALLS = {
    "std": (lambda x: x.std(-1), STATES),
    "logsumexp": (lambda x: jax.nn.logsumexp(x, -1), STATES),
    "argmax": (lambda x: x.argmax(-1), STATES),
    "argmin": (lambda ids: ids.argmin(0), IDS),
    "positions": (lambda table, ids: table[(ids != 1).cumsum(1)], STATES[0], IDS),
    "cumprod": (lambda x: jax.lax.cumprod(x, 1, reverse=True), STATES),
    "over_examples": (lambda x: x.cumsum(0), STATES),
    "over_heads": (lambda x: x.cumsum(1), STATES.reshape(2, 4, 10, 64)),
    "flip": (lambda x: x[..., ::-1], STATES),
    "bilinear": (lambda x: jax.image.resize(x, (4, 80, 64), "bilinear"), STATES),
    "heads": (lambda x: (x[0] @ STATES[0].T @ STATES[0]).reshape(40, 2, 32).swapaxes(0, 1), STATES),
    "scaled_values": (lambda x: jax.nn.dot_product_attention(x, x, x * 2), STATES),
}


def test_every_kernel_that_ttnn_launches_has_a_price(tmp_path):
    """ttnn's own record of a call has as many kernels as the report."""
    counts, folders = {}, []
    cases = {name: ported_models.with_zeros(*model) for name, model in ported_models.SMALL.items()}
    cases |= {name: (fn, args) for name, (fn, *args) in CALLS.items()}
    for name, (fn, args) in cases.items():
        offloaded = ts.offload(fn, "n150", policy=ported_models.HALVES, optimize=True)
        with mock_cards.without_values():
            folders.append(ts.port(offloaded, tmp_path / name)(*args))
        names = [op.name for op in ts.profile(offloaded)(*args).ops]
        # Unlike 0.76.0, this version does not scale attention's mask in a launch of its own.
        scalings = list(itertools.pairwise(names)).count(("mul", "attention"))
        counts[name] = len(names) - (scalings if name in ported_models.SMALL else 0)
    found = mock_cards.outcomes("n150", folders)
    assert not {folder.name: each["error"] for folder, each in found.items() if each["error"]}
    launched = {folder.name: each["kernels"] for folder, each in found.items()}
    assert {name: len(each) for name, each in launched.items()} == counts, {
        name: collections.Counter(each) for name, each in launched.items()
    }


def test_hidden_rows_long_rows_and_computed_indices_run(tmp_path):
    def attend(q, mask):
        scores = jnp.where(mask, jnp.einsum("bqhd,bkhd->bhqk", q, q), -jnp.inf)
        return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), q)

    x, mask = np.zeros((2, 40, 2, 32), "f"), np.zeros((2, 1, 40, 40), bool)
    cases = {
        "attention": (attend, x, mask),
        "softmax": (lambda x, mask: jax.nn.softmax(x, where=mask), np.float32(mask), mask),
        "lookup": (lambda table, ids: table[ids - 5], STATES[0], IDS),
        "integers": (lambda ids, mask: jnp.where(mask[:, :1], ids, 3), IDS, IDS > 0),
        "counts": (lambda ids: (ids > 0).sum(1, keepdims=True) / 3, IDS),
        "long_softmax": (lambda x: jax.nn.softmax(x / 3), np.zeros((2, 294 * 32), "f")),
        "long_rms_norm": (lambda x: ts.rms_norm(x, x[0], strategy="ttnn"), np.ones((2, 8192), "f")),
    }
    for name, (fn, *args) in cases.items():
        with mock_cards.without_values():
            ts.port(ts.offload(fn, "n150", policy=ported_models.HALVES), tmp_path / name)(*args)
    for name in ("attention", "softmax"):
        assert "= without_hidden_rows(" in (tmp_path / name / "model.py").read_text()
    assert errors("n150", [tmp_path / name for name in cases]) == {}


def dense(weights, x):
    with jax.named_scope("first"):
        x = jax.nn.gelu(x @ weights["first"])
    return x @ weights["second"], x[:, :3] > 0


def test_the_command_saves_its_results_and_names_the_first_launch_that_differs(tmp_path):
    """A mock card gives zeros."""
    weights, x = dict.fromkeys(("first", "second"), np.eye(64, dtype="f")), jnp.ones((40, 64), "f")
    port = ts.port(ts.offload(dense, "p150", policy=ported_models.HALVES), tmp_path / "port")
    model = port(weights, x) / "model.py"
    run = mock_cards.ttnn_python("p150", model, "--no-check", "--save", "y.npz", cwd=tmp_path)
    predicted = json.loads((model.parent / "port.json").read_text())["predicted_seconds"]
    assert run.returncode == 0 and f"predicted {predicted * 1e6:,.0f} us" in run.stdout
    with np.load(tmp_path / "y.npz") as saved:
        assert [(y.shape, y.dtype) for y in saved.values()] == [((40, 64), "f"), ((40, 3), "f")]
    run = mock_cards.ttnn_python("p150", model, cwd=tmp_path)
    assert run.returncode == 1 and "those of ttnn 0.76.0, and this is 0.66.0" in run.stdout
    assert "differs is number 1: the linear that makes first in forward()" in run.stdout
    run = mock_cards.ttnn_python("n150", model, "--no-check", cwd=tmp_path)
    assert run.returncode == 1 and "this port is for p150" in run.stderr
