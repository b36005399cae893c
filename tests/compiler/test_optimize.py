"""`optimize=True`, and the memory of a whole program."""

import functools
import pathlib

import jax
import jax.numpy as jnp
import models
import pytest

import tessella as ts
from tessella.core import _timing

from support import normal, shaped, sharded

pytestmark = pytest.mark.unoptimised

half = functools.partial(shaped, dtype="bfloat16")


def encoder(layers, batch=2, width=256, device="n150", **options):
    model, inputs = models.Bert(layers, width), models.sentences(batch)
    weights = jax.eval_shape(model.init, jax.random.key(0), *inputs)
    return ts.profile(ts.offload(model.apply, device, **options))(weights, *inputs)


@pytest.mark.xfail(strict=True, reason="the norms are settled in shards that no matmul can read")
def test_a_plan_saves_a_fifth_of_a_small_encoders_time():
    plain, tuned = (encoder(2, policy=models.POLICY, optimize=each) for each in (False, True))
    assert tuned.cycles < 0.8 * plain.cycles


def test_a_plan_is_faster_keeps_activations_in_l1_and_stays_within_it():
    plain, tuned = (encoder(2, policy=models.POLICY, optimize=each) for each in (False, True))
    assert tuned.cycles < plain.cycles
    assert (plain.memory.l1_activations, plain.fits, tuned.fits) == (0, True, True)
    assert (
        tuned.memory.l1_activations > 0
        and tuned.memory.dram_activations < plain.memory.dram_activations
    )
    assert tuned.memory.dram_weights == plain.memory.dram_weights
    assert any("ShardSpec" in op.config["memory_config"] for op in tuned.ops)
    assert tuned.ops[-1].config["memory_config"] == "ttnn.DRAM_MEMORY_CONFIG"
    assert ts.Report.from_json(tuned.to_json()) == tuned


@pytest.mark.extended
def test_equal_layers_are_simulated_once():
    encoder(3, policy=models.POLICY, optimize=True)
    before = _timing.timing.cache_info().misses
    assert len(encoder(9, policy=models.POLICY, optimize=True).ops) > 9 * 9
    assert _timing.timing.cache_info().misses == before


@pytest.mark.parametrize("rows", [1024, 8192, 32768])
def test_arrays_that_are_alive_together_share_l1(rows):
    def fn(x):
        parts = [jnp.exp(x), jnp.abs(x), -x]
        return parts[0] * parts[1] + parts[2] * parts[0] + parts[1]

    plain, tuned = (
        ts.profile(ts.offload(fn, "n150", optimize=o))(half(rows, 1024)) for o in (False, True)
    )
    assert tuned.fits and tuned.cycles <= plain.cycles
    assert (
        tuned.memory.l1_activations + tuned.memory.dram_activations // 64 >= 4 * rows * 2048 // 64
    )


def test_it_changes_no_value_and_every_clock_agrees():
    def fn(w, x):
        layer = lambda x, w: (x + jax.nn.relu(jax.nn.standardize(x) @ w), None)
        return jax.lax.scan(layer, jnp.exp(x), w["layers"])[0] * 2

    args, tuned = ({"layers": normal(2, 64, 64) / 8}, normal(64, 64)), ts.offload(fn, optimize=True)
    y, count = ts.measure(tuned)(*args)
    ts.testing.assert_same_bits(y, ts.offload(fn)(*args))
    assert (
        ts.elapsed(count).max()
        == ts.profile(tuned)(*args).cycles
        < ts.profile(ts.offload(fn))(*args).cycles
    )


def test_placed_arrays_stay_where_they_are():
    config = sharded((640, 64), "height", 10, 2)
    fn = ts.offload(lambda x: jnp.exp(x) + x, optimize=True, memory_config=config)
    report = ts.profile(fn)(ts.grid_put(half(640, 64), config))
    assert eval(report.ops[-1].config["memory_config"], {"ttnn": ts}) == config
    assert not any(op.bytes_moved for op in report.ops)


@pytest.mark.extended
@pytest.mark.parametrize(
    "row",
    [
        pytest.param(
            r,
            id=f"{r['model']}-{r['device']}",
            marks=[pytest.mark.slow] * r["model"].startswith(("sentence", "vgg")),
        )
        for r in models.tuned_rows()
    ],
)
def test_whole_models_against_their_tuned_ports(row):
    report = models.report_of(row["model"], row["device"], int(row["batch"]))
    ratio = int(row["batch"]) / report.seconds / models.published_rate(row)
    assert report.fits and not report.host_ops
    assert 0.75 <= ratio <= 1.5 or "sentence" in row["model"]
    manual = (pathlib.Path(__file__).parents[2] / "docs/accuracy.md").read_text()
    assert f"| {ratio * models.published_rate(row):,.0f} | {ratio:.2f} |" in manual


@pytest.mark.both_jax
def test_a_split_into_one_part_is_free():
    whole = ts.offload(lambda x: jnp.split(x * 2, 1, -1)[0] + 1)
    assert [op.name for op in ts.profile(whole)(half(64, 64)).ops] == ["mul", "add"]


def test_memory_is_by_liveness():
    def chain(w, x):
        for each in w:
            x = x @ each
        return x

    size = 2 * 1024 * 1024
    memory = ts.profile(ts.offload(chain))([half(1024, 1024)] * 6, half(1024, 1024)).memory
    assert (memory.dram_weights, memory.dram_activations) == (6 * size, 3 * size)
    narrow = ts.offload(chain, policy=ts.Policy(weights=ts.bfloat4_b))
    assert (
        ts.profile(narrow)([half(1024, 1024)] * 6, half(1024, 1024)).memory.dram_weights
        == 6 * size * 9 // 32
    )


def test_a_backward_pass_keeps_the_forwards_activations_unless_they_are_made_again():
    def activations(wrap):
        def loss(x):
            for _ in range(8):
                x = wrap(lambda x: jnp.sin(jnp.sin(jnp.sin(x))))(x)
            return x.sum()

        return (
            ts.profile(jax.grad(ts.offload(loss)))(half(1024, 1024)).memory.dram_activations / 2**21
        )

    assert 24 <= activations(lambda fn: fn) <= 30
    assert 8 <= activations(jax.checkpoint) <= 15


def scanned(w, x):
    return jax.lax.scan(lambda x, each: (x @ each, None), x, w["layers"])[0]


@pytest.mark.parametrize(
    ("fn", "args", "message"),
    [
        (
            lambda w, x: functools.reduce(jnp.matmul, w, x),
            ([half(16384, 16384)] * 100, half(32, 16384)),
            r"DRAM 50.0 GiB of 32.0 GiB.*Policy\(weights=",
        ),
        (scanned, ({"layers": half(100, 16384, 16384)}, half(32, 16384)), "weights 50.0 GiB"),
        (
            lambda table, ids: table[ids],
            (half(2**28, 4096), shaped(8, dtype="int32")),
            "DRAM 2.0 TiB",
        ),
    ],
)
def test_too_much_for_dram_warns_with_the_numbers(fn, args, message):
    with pytest.warns(UserWarning, match=f"does not fit on p150.*{message}"):
        report = ts.profile(ts.offload(fn, "p150"))(*args)
    assert report.fits is False and "does not fit" in repr(report)
    with pytest.warns(UserWarning, match="does not fit on p150"):
        jax.jit(ts.measure(ts.offload(fn, "p150"))).lower(*args)


def test_an_ipu_holds_its_weights_on_its_tiles():
    policy = ts.Policy(weights=jnp.float16, activations=jnp.float16)
    assert encoder(2, 1, 1024, "gc2", policy=policy).fits
    with pytest.warns(UserWarning, match="does not fit on gc2.*each tile"):
        assert not encoder(12, 1, 1024, "gc2", policy=policy).fits


def test_placed_arrays_that_fit_l1_only_one_by_one_warn():
    arrays = [ts.grid_put(half(8192, 4096), ts.L1_MEMORY_CONFIG)] * 3
    with pytest.warns(UserWarning, match="keep some of the placed arrays in DRAM"):
        ts.profile(ts.offload(lambda xs: [jnp.exp(x) for x in xs]))(arrays)
