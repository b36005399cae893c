"""Helpers that several test files share."""

import hashlib
import json
import math
import os
import pathlib
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tessella as ts
from tessella.cli import main
from tessella.core._arguments import Arguments
from tessella.profiling.accuracy._walk import Traced

DATA = pathlib.Path(__file__).parent / "data"
STRATEGIES = ("rows", "stream", "split", "unfused")
FAMILIES = ("p150", "bow")
HALF = {"p150": "bfloat16", "bow": "float16"}


def halved(**changes):
    """Returns the policy of bfloat16 at HiFi4, with these changes."""
    own = {"weights": "bfloat16", "activations": "bfloat16", "math_fidelity": "HiFi4"}
    return ts.Policy(**own | changes)


def pcc(actual, expected):
    return np.corrcoef(np.float64(actual).ravel(), np.float64(expected).ravel())[0, 1]


def slow_except(*kept):
    """Marks a `parameterized` sweep's cases as slow, which absl has no `pytest.param` for.

    CI still runs those in `kept`, each given by a dict of some keywords, or by its first value.
    """

    def is_given_by(case, given):
        if isinstance(case, dict):
            return all(case[name] == value for name, value in given.items())
        return (case[0] if isinstance(case, tuple) else case) == given

    def mark(sweep):
        for given in kept:
            assert any(is_given_by(case, given) for case in sweep.testcases), f"no case is {given}"
        return [
            test if any(is_given_by(case, given) for given in kept) else pytest.mark.slow(test)
            for case, test in zip(sweep.testcases, sweep, strict=True)
        ]

    return mark


def normal(*shape, seed=0, dtype="float32"):
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(jnp.dtype(dtype))


def shaped(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


def only_op(fn, *args, device=None, **kwargs):
    (op,) = ts.profile(fn, device)(*args, **kwargs).ops
    return op


def float64_norm(x, eps=1e-5):
    x = np.asarray(x).astype(np.float64)
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps)


def assert_close(got, wanted, tolerance=1e-4):
    got, wanted = jax.tree.map(lambda a: np.asarray(a).astype(np.float64), (got, wanted))
    chex.assert_trees_all_close(got, wanted, atol=tolerance, rtol=tolerance)


def relative_error(got, wanted):
    """The largest over the arrays, of the error's norm over the array's."""
    pairs = zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True)
    return max(np.linalg.norm(np.subtract(x, y)) / np.linalg.norm(y) for x, y in pairs)


def unrounded(fn, *args):
    """With float32 for each kernel's arithmetic, so that all else can be checked closely."""
    run = lambda: Traced(fn, Arguments(args, {})).in_float32()
    return jax.tree.unflatten(jax.tree.structure(jax.eval_shape(fn, *args)), jax.jit(run)())


def pulled_back(fn, *args):
    """fn's result, and its gradients for a fixed, random cotangent."""
    result, pull_back = jax.vjp(fn, *args)
    return result, pull_back(
        jax.tree.map(lambda a: normal(*a.shape, seed=9, dtype=a.dtype), result)
    )


def jit_pulled_back(fn, *args):
    """As one program. Op by op, XLA compiles each op of plain JAX code and of its gradient."""
    return jax.jit(lambda *args: pulled_back(fn, *args))(*args)


def assert_strategies_share_a_program(fn, *args):
    """XLA is given the same code for each `fn(*args, strategy=...)`, so one compile tests all."""

    def untagged(strategy):
        text = jax.jit(lambda *args: fn(*args, strategy=strategy)).lower(*args).as_text()
        assert "tessella.op" in text
        return re.sub(r'description = "[^"]*"', "", text)

    assert len(set(map(untagged, STRATEGIES))) == 1


def sharded(shape, strategy, x, y=1, orientation=None):
    return ts.create_sharded_memory_config(shape, ts.CoreGrid(x=x, y=y), strategy, orientation)


def mesh_of(kind=jax.sharding.AxisType.Auto, **sizes):
    devices = jax.devices()[: math.prod(sizes.values())]
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), (kind,) * len(sizes), devices=devices)


def require_model(model="distilbert/distilgpt2", *files):
    """Downloads the model, or some files. Without the hub that skips the test, except in CI."""
    import huggingface_hub

    try:
        for name in files or ("config.json", "model.safetensors", "tokenizer.json"):
            huggingface_hub.hf_hub_download(model, name)
    except Exception as error:  # the hub's HTTP client has exception classes of its own
        reason = f"{model} could not be downloaded: {error}"
        in_ci = os.environ.get("CI", "").lower() not in ("", "0", "false")
        (pytest.fail if in_ci else pytest.skip)(reason)


def run_json(capsys, *words):
    assert main([*words, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def error_line(capsys, *words):
    assert main(list(words)) == 2
    out, err = capsys.readouterr()
    assert out == ""
    assert err.count("\n") == 1
    return err


def checksum(result):
    return hashlib.sha256(np.asarray(result, np.float32).tobytes()).hexdigest()
