"""Loops, updates in place and weights in a plan, and what `optimize=True` promises."""

import functools
import math
import warnings

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import tessella as ts
from tessella.compiler.passes import _layouts

from plans import plan_of
from random_programs import program
from support import mesh_of, normal, shaped

pytestmark = pytest.mark.unoptimised

half = functools.partial(shaped, dtype="bfloat16")


def report_of(fn, *args, device="n150", **options):
    return ts.profile(ts.offload(fn, device, **options))(*args)


def layer(x, w):
    return x + jnp.tanh(x @ w)


def scanned(w, x, layer=layer):
    return lax.scan(lambda x, w: (layer(x, w), None), x, w["layers"])[0]


def unrolled(w, x):
    return functools.reduce(layer, w["layers"], x)


def test_what_a_scan_stacks_takes_memory():
    args = {"layers": half(40, 1024, 1024)}, half(262144, 1024)
    around = functools.partial(scanned, layer=ts.offload(layer, "n150"))
    with warnings.catch_warnings(action="ignore"):  # that they do not fit
        inside, apart, outside = (
            ts.profile(jax.grad(lambda w, x, fn=fn: fn(w, x).sum()))(*args)
            for fn in (ts.offload(scanned, "n150"), ts.offload(unrolled, "n150"), around)
        )
    assert apart.memory.dram > 40 * 2**30 and not inside.fits
    for report in (inside, outside):
        assert report.memory.dram == pytest.approx(apart.memory.dram, rel=0.05)


@pytest.mark.parametrize(("rows", "width"), [(1024, 1024), (32, 2048), (8192, 1024)])
def test_a_scan_costs_about_what_its_layers_do(rows, width):
    args = {"layers": half(8, width, width)}, half(rows, width)
    loop, apart = (report_of(fn, *args, optimize=True) for fn in (scanned, unrolled))
    assert loop.fits and loop.cycles == pytest.approx(apart.cycles, rel=0.15)


@pytest.mark.extended
@pytest.mark.parametrize("trips", [0, 1, 5])
def test_a_loop_that_data_ends_is_no_slower_for_any_trips(trips):
    def fn(x, trips):
        return jax.jit(lambda x: lax.fori_loop(0, trips, lambda _, x: jnp.sin(x) * x, x))(x + 1) * 2

    x = normal(256, 256)
    plain, tuned = (
        ts.elapsed(ts.measure(ts.offload(fn, optimize=each))(x, jnp.int32(trips))[1]).max()
        for each in (False, True)
    )
    assert plain == ts.profile(ts.offload(lambda x: fn(x, trips)))(x).cycles
    assert tuned < plain if trips else tuned == plain


def test_a_loop_starts_from_its_argument_in_the_policys_format():
    policy = ts.Policy(weights=ts.bfloat8_b, activations=ts.bfloat8_b)
    plan = plan_of(
        scanned, {"layers": half(4, 1024, 1024)}, half(256, 1024), policy=policy, optimize=True
    )
    assert plan.arguments[1].format == plan.results[0].format == "bfloat8_b"


CACHE, LAYER, INDEX = half(16, 512, 1024), half(512, 1024), shaped(dtype="int32")


@pytest.mark.parametrize(
    "fn",
    [
        lambda c, y, i: c.at[i].set(y),
        lambda c, y, i: c.at[3].set(y),
        lambda c, y, i: c.at[2:3].set(y[None]),
        lambda c, y, i: c.at[i[None]].set(y[None]),
    ],
)
def test_setting_a_matrix_costs_what_an_update_does(fn):
    update = lambda c, y, i: lax.dynamic_update_index_in_dim(c, y, i, 0)
    assert (
        report_of(fn, CACHE, LAYER, INDEX).cycles == report_of(update, CACHE, LAYER, INDEX).cycles
    )


def test_adding_to_a_matrix_costs_an_add():
    added = report_of(lambda c, y, i: c.at[i].add(y), CACHE, LAYER, INDEX)
    assert added.cycles == report_of(jnp.add, LAYER, LAYER).cycles


@pytest.mark.parametrize(
    "fn", [lambda c, y: (c.at[1].set(y), -c), lambda c, y: jnp.zeros_like(c).at[1].set(y)]
)
def test_an_update_copies_what_it_may_not_change(fn):
    whole, part, *_ = report_of(fn, CACHE, LAYER).ops
    assert (whole.name, whole.shape, part.shape) == ("copy", CACHE.shape, (1, *LAYER.shape))


@pytest.mark.parametrize(
    ("fn", "copied"),
    [
        (
            lambda c: lax.fori_loop(
                0, 2, lambda i, s: (s[0].at[i].set(1), s[1].at[i].set(2)), (c, c)
            ),
            CACHE,
        ),
        (lambda c: lax.fori_loop(0, 2, lambda i, s: s.at[i].set(c[0] * 2), c), CACHE),
        (lambda c: (c[1].at[:32].set(0), c), LAYER),
        (lambda c: (c[1], c.at[1].set(0)), LAYER),
    ],
    ids=[
        "carried twice",
        "read as it was",
        "a layer of an array that is kept",
        "a layer that is kept",
    ],
)
def test_nothing_that_is_needed_is_overwritten(fn, copied):
    first = report_of(fn, CACHE).ops[0]
    assert (first.name, math.prod(first.shape)) == ("copy", copied.size)


def test_a_fill_writes_all_that_it_sets():
    (fill,) = report_of(lambda c, i: c.at[i].set(0), CACHE, INDEX).ops
    assert fill.bytes_moved >= 2 * LAYER.size


def test_a_layer_that_is_used_again_is_loaded_once():
    def weights(uses):
        dense = lambda w, x, _: x @ w["kernel"].astype(x.dtype).T + w["bias"].astype(x.dtype)
        fn = lambda w, x: functools.reduce(functools.partial(dense, w), range(uses), x)
        return report_of(
            fn, {"kernel": shaped(256, 256), "bias": shaped(1, 256)}, half(32, 256)
        ).memory.dram_weights

    assert weights(1) == weights(4)


def test_each_chip_holds_its_part_of_the_weights_once():
    def fn(w, x):
        specs = {"in_specs": (jax.P("d"), jax.P()), "out_specs": jax.P(None, "d")}
        return jax.shard_map(lambda w, x: x @ w.T, mesh=mesh_of(d=2), **specs)(w[0], x)

    policy = ts.Policy(weights=ts.bfloat8_b)
    report = report_of(
        fn, [half(1024, 256)], half(32, 256), device="n300", policy=policy, weight_argnums=0
    )
    assert report.memory.dram_weights == 512 * 256 * 17 // 16


def test_an_update_in_place_takes_no_more_memory():
    memory = report_of(lambda c, y: (-c).at[1].set(y) + 1, CACHE, LAYER).memory
    assert memory.dram_activations == 2 * (3 * CACHE.size + LAYER.size)


@pytest.mark.parametrize("fn", [lambda x, y: x + y * 1, lambda x, y: (x - 0) + y / 1.0])
@pytest.mark.parametrize("policy", [None, ts.Policy(activations=ts.bfloat8_b)])
def test_arithmetic_that_changes_nothing_is_no_launch(fn, policy):
    assert [op.name for op in report_of(fn, LAYER, LAYER, policy=policy).ops] == ["add"]


@pytest.mark.parametrize("weight_argnums", [0, ()])
def test_depthwise_weights_take_the_memory_that_is_read(weight_argnums):
    def fn(w, x):
        axes = ("NHWC", "HWIO", "NHWC")
        return lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, axes, 384)

    report = report_of(fn, half(7, 7, 1, 384), half(1, 14, 14, 384), weight_argnums=weight_argnums)
    (read,) = (op.bytes_moved for op in report.ops if op.name == "conv2d")
    assert report.memory.dram == pytest.approx(read, rel=0.05) and read > 2 * 49 * 384**2 - 1


def test_a_stack_of_weights_takes_its_memory_whatever_is_done_to_a_layer():
    args = {"layers": shaped(8, 256, 256)}, half(32, 256)
    cast = functools.partial(scanned, layer=lambda x, w: x @ w.astype(x.dtype).T)
    assert report_of(cast, *args).memory.dram_weights == 2 * 8 * 256 * 256


def test_an_export_is_priced_under_a_policy_but_has_no_chip_values():
    w, x = normal(64, 64), normal(64, 64, seed=1)
    exported, narrow = (
        jax.export.export(jax.jit(lambda x: x @ w))(x),
        ts.Policy(weights="bfloat4_b"),
    )
    offloaded = ts.offload(exported.call, "n150", policy=narrow)
    assert ts.profile(offloaded)(x).cycles == report_of(lambda x: x @ w, x, policy=narrow).cycles
    for run in (offloaded, ts.compare(offloaded)):
        with pytest.raises(ts.UnsupportedError, match=r"exported function.*values='xla'"):
            run(x)
    own = ts.offload(exported.call, "n150", policy=narrow, values="xla")(x)
    ts.testing.assert_same_bits(own, exported.call(x))


@pytest.mark.parametrize(("device", "is_sharded"), [("n150", True), ("p150", False)])
def test_weights_are_sharded_in_dram_where_that_is_faster(device, is_sharded):
    args, policy = ([half(4096, 14336)], half(32, 4096)), ts.Policy(weights=ts.bfloat8_b)
    plan = plan_of(lambda w, x: x @ w[0], *args, device=device, policy=policy, optimize=True)
    assert plan.arguments[0].in_banks == is_sharded


def swiglu(w, x):
    return (jax.nn.silu(x @ w[0]) * (x @ w[1])) @ w[2]


@pytest.mark.extended
@pytest.mark.parametrize(("shape", "hidden"), [((32, 1024, 4096), 1536), ((32, 1024, 1536), 4096)])
def test_a_block_of_k_that_suits_shards_costs_no_time(shape, hidden):
    up, down = half(shape[-1], hidden), half(hidden, shape[-1])
    plain, tuned = (
        report_of(swiglu, [up, up, down], half(*shape), device="p100", optimize=each)
        for each in (False, True)
    )
    assert tuned.cycles <= plain.cycles


@pytest.mark.extended
@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(i, marks=pytest.mark.slow) for i in range(4, 240))]
)
def test_a_plan_is_never_slower(seed):
    policy = [None, ts.Policy(weights=ts.bfloat8_b, activations=ts.bfloat8_b, norm="ttnn")][
        seed % 2
    ]
    options = {"device": ("n150", "p100", "p150")[seed % 3], "policy": policy, "weight_argnums": 0}
    plain, tuned = (report_of(*program(seed), optimize=each, **options) for each in (False, True))
    assert tuned.cycles <= plain.cycles


def test_the_search_holds_no_more_for_a_longer_program(monkeypatch):
    def stacked(x, steps):
        states = [x]
        for _ in range(steps):
            states.append(jnp.tanh(states[-1]))
        return jnp.stack(states)

    advanced, held = _layouts._Search._advanced, []

    def counted(self, beam, *args):
        held.append(sum(map(len, beam)))
        return advanced(self, beam, *args)

    monkeypatch.setattr(_layouts._Search, "_advanced", counted)
    most = []
    for steps in (40, 120):
        report_of(functools.partial(stacked, steps=steps), half(32, 256), optimize=True)
        most.append(max(held))
    assert 0 < most[1] <= 1.1 * most[0]
