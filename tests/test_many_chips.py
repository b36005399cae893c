"""Meshes that need processes of their own: 32 devices, and two hosts."""

import socket
import subprocess
import sys

import pytest

pytestmark = [pytest.mark.extended, pytest.mark.unoptimised]

GALAXY = """
import jax, numpy as np
import tessella as ts
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 32)

# Llama-70B's FF1 in decode: the weight's 28672 columns are split over the mesh's rows, and its
# inputs, here cut from 8192 to 64, over the mesh's columns.
hidden, mesh = 28672, jax.make_mesh((8, 4), ("row", "column"), (jax.sharding.AxisType.Auto,) * 2)
config = ts.planning.create_galaxy_ff1_out_reduce_scatter_memcfg(hidden, 8, 4)
random = np.random.default_rng(0)
x, w1 = (random.integers(-8, 8, shape).astype("float32") for shape in ((32, 64), (64, hidden)))

@jax.jit
@jax.shard_map(
    mesh=mesh,
    in_specs=(jax.P(None, "column"), jax.P("column", "row")),
    out_specs=jax.P(None, ("row", "column")),
)
def ff1(x, w1):
    return ts.reduce_scatter(x @ w1, "column", memory_config=config, device="galaxy")

y = ff1(x, w1)
np.testing.assert_array_equal(y, x @ w1)
(op,) = ts.profile(ff1)(x, w1).ops
print(y.memory_config == config, y.device.name, len(y.tiles), y.array.addressable_data(0).shape)
print(op.name, op.shape, op.bound)
"""

HOST = """
import sys
import jax, numpy as np
import tessella as ts
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_enable_compilation_cache", False)  # with a warm one, the two hang
address, rank = sys.argv[1], int(sys.argv[2])
jax.distributed.initialize(
    address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
)

mesh, spec = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Auto,)), jax.P(None, "d")
whole = np.random.default_rng(0).standard_normal((8, 128), "float32")
x = jax.make_array_from_callback(whole.shape, jax.NamedSharding(mesh, spec), whole.__getitem__)
norm = lambda x: ts.layer_norm(x, axis_name="d", device="n300")
spread = jax.jit(jax.shard_map(norm, mesh=mesh, in_specs=spec, out_specs=spec))
y, count = ts.measure(spread, "n300")(x)
(own,) = y.addressable_shards
expected = np.asarray(ts.reference.layer_norm(whole))
np.testing.assert_allclose(own.data, expected[own.index], atol=1e-5)
print(jax.process_count(), ts.elapsed(count).max() == ts.profile(spread)(x).cycles > 0)
"""


def start(*arguments):
    command = [sys.executable, "-c", *arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def printed(*processes):
    try:
        outputs = [process.communicate(timeout=300) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0] * len(processes), outputs
    return [stdout.splitlines() for stdout, _ in outputs]


def test_llama_70b_ff1_lands_in_its_planned_config_on_a_galaxy():
    assert printed(start(GALAXY)) == [
        ["True galaxy 28 (32, 896)", "reduce_scatter (32, 3584) link"]
    ]


def test_distributed_norm_on_two_processes():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    outputs = printed(start(HOST, address, "0"), start(HOST, address, "1"))
    assert [lines[-1] for lines in outputs] == ["2 True"] * 2
