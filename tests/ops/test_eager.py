"""An eager call that is repeated compiles nothing, and still sees what has changed."""

import contextlib
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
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


def test_a_numpy_operand_may_be_overwritten_once_the_call_returns():
    x, w = normal(256, 512), jnp.asarray(normal(512, 64, seed=1))
    wanted = np.asarray(ts.matmul(x, w))
    memory = np.empty(x.size + 16, np.float32)
    start = -memory.ctypes.data % 64 // 4  # JAX copies an array that is not aligned
    buffer = memory[start : start + x.size].reshape(x.shape)
    for _ in range(5):
        buffer[:] = x
        y = ts.matmul(buffer, w)
        buffer[:] = 0
        assert_same_bits(y, wanted)


def test_an_export_from_before_the_profiler_is_loaded_names_the_users_line():
    script = """import jax, tessella as ts
x = jax.ShapeDtypeStruct((32, 32), "float32")
exported = jax.export.export(jax.jit(lambda x: ts.rms_norm(x)))(x)
(op,) = ts.profile(exported.call)(x).ops
assert op.source == "<string>:3", op.source
"""
    subprocess.run([sys.executable, "-c", script], check=True)
