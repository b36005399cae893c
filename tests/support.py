"""Helpers that several test files share."""

import os
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tessella as ts

DATA = pathlib.Path(__file__).parent / "data"
STRATEGIES = ("rows", "stream", "unfused")
FAMILIES = ("p150", "bow")
HALF = {"p150": "bfloat16", "bow": "float16"}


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


def require_distilgpt2():
    """Downloads the model. Without the hub that skips the test, except in CI."""
    import huggingface_hub

    try:
        for name in ("config.json", "model.safetensors", "tokenizer.json"):
            huggingface_hub.hf_hub_download("distilbert/distilgpt2", name)
    except Exception as error:  # the hub's HTTP client has exception classes of its own
        reason = f"distilbert/distilgpt2 could not be downloaded: {error}"
        in_ci = os.environ.get("CI", "").lower() not in ("", "0", "false")
        (pytest.fail if in_ci else pytest.skip)(reason)
