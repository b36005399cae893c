"""An eager call that is repeated compiles nothing, and still sees what has changed."""

import contextlib

import jax
import jax.numpy as jnp
import pytest

import tessella as ts
from tessella.testing import assert_same_bits

from support import normal

pytestmark = [pytest.mark.both_jax, pytest.mark.unoptimised]


@contextlib.contextmanager
def compiles():
    found = []

    def listener(event, *_, **__):
        found.extend([event] * event.endswith("jaxpr_to_mlir_module_duration"))

    jax.monitoring.register_event_duration_secs_listener(listener)
    yield found
    jax.monitoring.unregister_event_duration_listener(listener)


@pytest.mark.parametrize(
    "call",
    [
        lambda x, number: ts.residual_layer_norm(x, x, gate=number),
        lambda x, number: ts.softmax(x),
        lambda x, number: ts.softmax(ts.grid_put(x, ts.L1_MEMORY_CONFIG)),
    ],
    ids=["a gate", "plain", "placed"],
)
def test_a_second_call_compiles_nothing(call):
    x = jnp.asarray(normal(3, 37), jnp.bfloat16)
    with compiles() as first:
        call(x, 0.5)
    with compiles() as second:
        call(x, 0.25)
    assert first
    assert not second


def test_a_second_call_follows_the_environments_device(monkeypatch):
    x = normal(3, 100)
    for device in ("p150", "bow"):
        monkeypatch.setenv("TESSELLA_DEVICE", device)
        assert_same_bits(ts.layer_norm(x), ts.layer_norm(x, device=device, interpret=True))
