"""A profile of many chips needs no JAX device for each."""

import contextlib
import math

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AbstractMesh, AxisType

import tessella as ts

from support import mesh_of, shaped

pytestmark = pytest.mark.both_jax

ROWS, COLUMNS = jax.P("d"), jax.P(None, "d")


def spread_norm(mesh):
    @jax.shard_map(mesh=mesh, in_specs=COLUMNS, out_specs=COLUMNS)
    def norm(x):
        return ts.layer_norm(x, axis_name="d")

    return norm, shaped(32, 8192)


def offloaded_layer(mesh):
    @jax.shard_map(mesh=mesh, in_specs=ROWS, out_specs=jax.P())
    @ts.offload
    def layer(x):
        return jax.lax.psum(jnp.exp(x).T @ x, "d")

    return jax.grad(lambda x: layer(x).sum()), shaped(1024, 64)


def jitted_with_a_counter(mesh):
    norm, x = spread_norm(mesh)
    return jax.jit(ts.measure(norm)), x


def sharded_argument(mesh):
    x = jax.ShapeDtypeStruct((1024, 256), "float32", sharding=jax.NamedSharding(mesh, ROWS))
    return ts.rms_norm, x


def report(program, mesh, is_current=False):
    fn, x = program(mesh)
    current = jax.sharding.use_abstract_mesh(mesh) if is_current else contextlib.nullcontext()
    with current:
        return ts.profile(fn, "galaxy")(x)


@pytest.mark.parametrize("is_current", [False, True])
@pytest.mark.parametrize(
    ("program", "kind"),
    [
        (spread_norm, AxisType.Auto),
        (offloaded_layer, AxisType.Auto),
        (jitted_with_a_counter, AxisType.Auto),
        (sharded_argument, AxisType.Explicit),
    ],
)
def test_it_gives_the_report_of_a_real_mesh_and_goes_past_the_devices(program, kind, is_current):
    real = report(program, mesh_of(kind, d=4))
    four, many = (report(program, AbstractMesh((n,), ("d",), (kind,)), is_current) for n in (4, 32))
    assert (four.cycles, four.ops) == (real.cycles, real.ops)
    assert jax.device_count() < 32
    assert [op.name for op in many.ops] == [op.name for op in real.ops]
    assert 8 * math.prod(many.ops[0].shape) == math.prod(real.ops[0].shape)


def norm_before(mesh):
    norm, x = spread_norm(mesh)
    return lambda x: norm(ts.rms_norm(x)), x


def offload_after(mesh):
    norm, x = spread_norm(mesh)
    return lambda x: ts.offload(jnp.exp)(norm(x)), x


@pytest.mark.parametrize(
    ("program", "is_current"),
    [
        (sharded_argument, False),
        (norm_before, False),
        (offload_after, False),
        (lambda mesh: (ts.rms_norm, shaped(32, 64)), True),
    ],
)
def test_what_is_left_to_the_compiler_has_no_count_as_on_a_real_mesh(program, is_current):
    with pytest.raises(ts.ClockError, match=r"over 32 devices; .*shard_map"):
        report(program, AbstractMesh((32,), ("d",), (AxisType.Auto,)), is_current)


@pytest.mark.parametrize("chips", [4, 32])
def test_a_loop_that_data_decides_needs_real_arrays(chips):
    mesh = AbstractMesh((chips,), ("d",), (AxisType.Auto,))
    norm, x = spread_norm(mesh)
    looped = lambda x: jax.lax.while_loop(lambda x: x.max() > 9, norm, x)
    with pytest.raises(ts.ClockError, match="pass real arrays"):
        ts.profile(looped, "galaxy")(x)
    with pytest.raises(ts.ClockError, match="real mesh"):
        ts.profile(looped, "galaxy")(jnp.ones(x.shape, x.dtype))
