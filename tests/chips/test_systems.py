"""A system's chips and their topology, wherever it is named."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import tessella as ts
from tessella import llm
from tessella.chips._systems import system_of

from support import normal, shaped


def summed(chips, fn=lambda x: lax.psum(x, "d")):
    mesh = jax.sharding.AbstractMesh((chips,), ("d",), (jax.sharding.AxisType.Auto,))
    return jax.shard_map(fn, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)


X = shaped(32, 256, dtype="bfloat16")


def test_a_report_says_that_it_is_for_one_of_the_chips():
    report = ts.profile(ts.softmax, "t3k")(X)
    assert str(report).startswith("t3k (8x8, 1 of 8 chips): ")
    assert report.cycles == ts.profile(ts.softmax, "n300")(X).cycles
    assert ts.Report.from_json(report.to_json()).device == ts.device("t3k")
    assert json.loads(report.to_json())["device"]["name"] == "n300"


@pytest.mark.parametrize(
    ("device", "chips", "topology"),
    [
        ("t3k", 8, "ring"),
        ("n150x8", 8, "ring"),
        ("p150x4", 4, "ring"),
        ("galaxy", 4, "ring"),
        ("t3k", 4, "line"),
        ("n300x2", 4, "line"),
        ("p150", 4, "line"),
    ],
)
def test_a_collective_goes_the_way_of_its_system(device, chips, topology):
    fns = (
        lambda x: lax.psum(x, "d"),
        ts.offload(lambda x: lax.psum(x, "d"), device),
        lambda x: ts.all_gather(x, "d", device=device),
    )
    ops = ts.profile(summed(chips, lambda x: [fn(x) for fn in fns]), device)(X).ops
    assert [op.strategy for op in ops] == [topology] * 3


def test_a_psum_costs_what_a_language_models_does():
    ops = llm.estimate("llama-3.2-1b", "t3k").prefill_report.ops
    theirs = next(op for op in ops if op.name == "all_reduce")
    (own,) = ts.profile(summed(8), "t3k")(shaped(*theirs.shape, dtype=theirs.dtype)).ops
    assert (own.strategy, own.cycles) == (theirs.strategy, theirs.cycles)


@pytest.mark.parametrize("optimize", [False, True])
def test_the_planner_places_a_collective_and_gives_it_the_policys_format(optimize):
    def fn(x):
        return jnp.tanh(lax.psum(jnp.exp(x), "d"))

    options = {"optimize": optimize, "policy": ts.Policy(activations="bfloat16")}
    report = ts.profile(summed(4, ts.offload(fn, "p150x4", **options)))(shaped(256, 256))
    _, launch, _ = report.plan.launches()
    ends = (*launch.op.operands, *launch.op.results)
    assert [(x.dtype, bool(x.home)) for x in ends] == [("bfloat16", optimize)] * 2


def test_a_sum_that_is_priced_narrow_is_rounded():
    fn = ts.offload(lambda x: lax.psum(x, "d"), "p150x4", policy=ts.Policy(activations="bfloat16"))
    mesh = jax.make_mesh((4,), ("d",), (jax.sharding.AxisType.Auto,))
    y = jax.jit(jax.shard_map(fn, mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P()))(normal(8, 32))
    np.testing.assert_array_equal(y, y.astype("bfloat16").astype(y.dtype))


@pytest.mark.both_jax
def test_an_export_keeps_its_system():
    exported = jax.export.export(jax.jit(ts.offload(jax.nn.relu, "p150x4")))(X)
    assert ts.profile(exported.call)(X).device == ts.device("p150x4")


def test_a_collective_over_more_chips_than_the_system_has():
    with pytest.raises(ts.ClockError, match="spans 8 chips, and p150x4 has 4"):
        ts.profile(summed(8), "p150x4")(X)


def test_a_grid_of_more_cores_than_the_card_has():
    with pytest.raises(ts.TessellaError, match="n300, which has 64 cores"):
        ts.device("n300", grid=(8, 10))
    assert ts.device("galaxy", grid=(8, 10)).num_tiles == 80


def test_a_stored_report_keeps_such_a_grid():
    stored = json.loads(ts.profile(lambda x: x, "n300")(X).to_json())
    stored["device"]["grid"] = [8, 10]
    assert ts.Report.from_json(json.dumps(stored)).device.grid == (8, 10)


def test_a_card_that_is_named_alone_may_be_in_any_system():
    def placed(device):
        return lambda x: ts.softmax(
            ts.grid_put(x, ts.L1_MEMORY_CONFIG, device=device), device="t3k"
        )

    assert ts.profile(placed("n300"))(X).device == ts.device("t3k")
    with pytest.raises(ts.PlacementError, match=r"t3k.*n300x2|n300x2.*t3k"):
        jax.eval_shape(placed("n300x2"), X)


def test_a_device_stands_for_its_system_only_if_that_was_named():
    assert [system_of(ts.device(name)).chips for name in ("t3k", "n300", "galaxy")] == [8, 1, 1]
    assert system_of("p150").with_chips(4) == system_of("p150x4")


def test_a_permutation_costs_what_its_routes_cost():
    def cycles(device, places):
        pairs = [(chip, (chip + places) % 8) for chip in range(8)]
        fn = summed(8, lambda x: lax.ppermute(x, "d", pairs))
        return ts.profile(fn, device)(shaped(2048, 2048, dtype="bfloat16")).cycles

    assert cycles("t3k", 1) == cycles("t3k", 7)
    assert 2.5 < cycles("t3k", 3) / cycles("t3k", 1) < 3.1
    assert cycles("bow", 3) > cycles("bow", 1)
    assert cycles("n300", 1) > cycles("t3k", 1)  # on a line, the last chip is far from the first


def test_a_batch_over_more_chips_than_the_system_has_is_refused():
    mesh = jax.sharding.AbstractMesh((8,), ("d",), (jax.sharding.AxisType.Explicit,))
    x = jax.ShapeDtypeStruct((256, 64), "float32", sharding=jax.NamedSharding(mesh, jax.P("d")))
    with pytest.raises(ts.UnsupportedError, match="over 8 devices, and p150x4 has 4 chips"):
        ts.profile(ts.offload(jax.nn.softmax, "p150x4"))(x)


def test_an_untiled_all_to_all_sends_what_a_tiled_one_does():
    def cycles(**options):
        fn = summed(8, lambda x: lax.all_to_all(x, "d", 0, 2, **options))
        return ts.profile(fn, "t3k")(shaped(8, 128, 4096, dtype="bfloat16")).cycles

    assert cycles(tiled=False) == cycles(tiled=True)
