import concurrent.futures
import contextlib
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import tessella as ts
from tessella import llm
from tessella.llm._kernels import DecoderKernels
from tessella.llm._layout import weight_layout
from tessella.llm._step import gathered, on_a_mesh, step, step_inputs
from tessella.llm.serving import _programs, _sampling
from tessella.llm.serving._sampling import sample, settings_of

from support import DATA, mesh_of, normal, relative_error
from tiny_models import CONFIGS, TOKENS, VOCABULARY, save_model

pytestmark = pytest.mark.unoptimised

PROMPTS = [TOKENS[:3], TOKENS, TOKENS[5:14], TOKENS[::-1] * 6, TOKENS[9:10]]
RANDOM = llm.Sampling(temperature=1.5, top_k=20, top_p=0.95, seed=3)
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return functools.cache(lambda name: llm.load_model(save_model(folder / name, name)))


@pytest.fixture
def model(models):
    return models("llama")


def executor_of(model, trace="none", on_device=True, batches=False, cache=(), lens=(128,), **rest):
    pool = llm.PagedKVCacheConfig(
        **{"block_size": 8, "max_num_blocks": 24, "dtype": "f"} | dict(cache)
    )
    warmup = llm.WarmupConfig(lens, (1, 4), rest.pop("top_k", True))
    config = llm.Llama3ExecutorConfig(llm.TraceConfig(trace), warmup, pool, on_device, batches)
    return llm.Executor(model, config, **{"max_batch_size": 4} | rest)


def bound(model, **options):
    executor = executor_of(model, **options)
    executor.configure_kv_cache(executor._config.paged_kv_cache.max_num_blocks)
    return executor, executor.allocate_kv_cache()


def plain_run(model, prompt, count, padded=160):
    """With no cache. The padding comes after, where no token sees it."""
    ids = list(prompt)
    for _ in range(count):
        logits = jax.jit(llm.Model.__call__)(model, np.pad(ids, (0, padded - len(ids))))
        ids.append(int(np.asarray(logits)[len(ids) - 1].argmax()))
    return ids[len(prompt) :]


@contextlib.contextmanager
def compilations():
    seen = []
    listener = lambda event, *_, **__: seen.extend([event] * ("backend_compile" in event))
    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)


@pytest.mark.extended
@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in ("llama", "qwen2", "gpt2")),
        *(slow(name, {}) for name in ("biased", "mistral", "yarn", "qwen3", "mixtral", "gemma2")),
        slow("llama", {"on_device": False}),
        ("llama", {"trace": "all", "batches": True, "lens": (128, 1024)}),
        ("llama", {"cache": {"block_size": 200, "memory_config": ts.L1_MEMORY_CONFIG}}),
        ("llama", {"device": "bow"}),
    ],
)
def test_paged_batched_and_traced_runs_are_a_plain_run(models, name, options):
    generator = llm.Generator(executor_of(models(name), **options))
    assert generator.generate(PROMPTS, 6) == [plain_run(models(name), p, 6) for p in PROMPTS]
    assert generator.free_blocks == 24


@pytest.mark.extended
@pytest.mark.parametrize(
    "name", [n if n in ("phi3", "gpt_oss", "dynamic") else slow(n) for n in CONFIGS]
)
def test_tokens_are_transformers_own(models, name):
    executor = executor_of(models(name), max_batch_size=1)
    wanted = np.load(DATA / "transformers_logits.npz")[f"{name} tokens"]
    assert llm.Generator(executor).generate([TOKENS[:9]], 12) == [wanted.tolist()]


@pytest.mark.extended
def test_an_executor_warns_when_long_rope_outdates_its_cache(models):
    model = models("phi3")
    short = CONFIGS["phi3"]["original_max_position_embeddings"]
    executor, cache = bound(model, on_device=False, max_batch_size=1)
    executor.decode([1], [short - 1], [[0, 1, 2]], cache)
    with pytest.warns(UserWarning, match="prefill all of it again"):
        executor.decode([1], [short], [[0, 1, 2]], cache)


def prefilled_then_decoded(model, **options):
    executor, cache = bound(model, on_device=False, max_batch_size=2, **options)
    table = [[3, 1, 4], [0, 2, 5]]
    first = executor.prefill([TOKENS[:20], TOKENS[:17]], table, cache)
    return np.concatenate(
        [first, executor.decode([TOKENS[20], TOKENS[17]], [20, 17], table, cache)]
    )


@pytest.mark.extended
@pytest.mark.parametrize(
    ("name", "device"),
    [
        slow("gpt_oss", "p150"),
        *(slow(name, "n150") for name in CONFIGS if name != "dynamic"),
        slow("qwen3", "bow"),
    ],
)
def test_the_chips_values_are_near_and_are_not_xlas(models, name, device):
    found = prefilled_then_decoded(models(name), device=device, values="chip")
    wanted = models(name)(TOKENS)[np.int32([19, 16, 20, 17]), :]
    assert (1e-4 if device != "bow" else 0) < relative_error(found, wanted) < 0.06


@pytest.mark.extended
@pytest.mark.parametrize("name", ["gpt_oss", *map(slow, ("gemma3", "biased", "qwen3_moe"))])
def test_the_program_that_is_priced_on_a_mesh_gives_the_logits(models, name):
    """An executor's mesh has no columns, so the step is called directly."""
    model, _ = _programs.split_over(models(name), mesh_of(tp=2), "xla")
    shapes, mesh = model._architecture, mesh_of(rows=2, columns=2)
    weights = jax.tree.map(np.asarray, model._weights)
    weights["head"] = np.pad(weights["head"], [(0, 0), (0, 64)])
    pools = (np.zeros((len(shapes.layers), 8, 2, 32, shapes.head_size), np.float32),) * 2

    def run(pools, rows, spreads):
        kernels = DecoderKernels(shapes, model._formats, mesh=(2, 2), spreads_residual=spreads)
        layout = weight_layout(shapes, 128, 4, kernels.residual_axes)

        def whole(*given):
            logits, pools = step(kernels, *given)
            return gathered(kernels, logits), pools

        length = len(rows[0][0])
        fn = on_a_mesh(whole, mesh, layout, shares_users=length == 1)
        return jax.jit(fn)(weights, pools, *step_inputs(2, length, 1, rows))

    texts = TOKENS[:9], TOKENS[9:18]
    _, pools = run(pools, [(ids[:8], 0, 8, [i]) for i, ids in enumerate(texts)], True)
    logits, _ = run(pools, [(ids[8:], 8, 9, [i]) for i, ids in enumerate(texts)], False)
    np.testing.assert_allclose(logits[:, 0, :VOCABULARY], models(name)(texts)[:, -1], atol=1e-4)


@pytest.mark.slow
def test_the_chips_values_on_a_mesh(model):
    found = prefilled_then_decoded(model, mesh=mesh_of(tp=2), values="chip")
    assert 1e-4 < relative_error(found, model(TOKENS)[np.int32([19, 16, 20, 17]), :]) < 0.06


@pytest.mark.extended
@pytest.mark.parametrize(
    ("name", "kind"), [slow("biased", AxisType.Auto), ("gpt2", AxisType.Explicit)]
)
def test_tensor_parallel(models, name, kind):
    wanted, mesh = [plain_run(models(name), p, 4) for p in PROMPTS[:2]], mesh_of(kind, tp=2)
    with jax.set_mesh(mesh):
        executor = executor_of(models(name), mesh=mesh)
        generator = llm.Generator(executor)
        assert generator.generate(PROMPTS[:2], 4) == wanted
    assert generator.generate(PROMPTS[:2], 4) == wanted
    with pytest.raises(ValueError, match="p150x4 has 4 chips"):
        executor_of(models(name), mesh=mesh, device="p150x4")
    keys = generator._cache.pools[0]
    assert keys.addressable_shards[0].data.shape[2] * 2 == keys.shape[2]
    assert executor.cycles["collectives"] > 0


@pytest.mark.extended
def test_chunks_and_a_cached_prefix(model):
    prompt = np.random.default_rng(0).integers(VOCABULARY, size=2100).tolist()
    executor, cache = bound(model, cache={"block_size": 64, "max_num_blocks": 35})
    table, wanted = [list(range(33, 0, -1))], model(prompt)[-1]
    np.testing.assert_allclose(executor.prefill([prompt], table, cache)[0], wanted, atol=1e-4)
    shared, first = [[*table[0][:-1], 34]], executor.seconds
    again = executor.prefill([prompt], shared, cache, cached=[2048])
    np.testing.assert_allclose(again[0], wanted, atol=1e-4)
    with_prefix = executor.seconds
    executor.prefill([prompt[:2048]], [table[0][:32]], cache)
    of_one_chunk = executor.seconds - with_prefix
    assert with_prefix - first == pytest.approx(of_one_chunk) and of_one_chunk < first


@pytest.mark.extended
def test_a_freed_block_leaks_nothing_and_stale_entries_are_not_written(model):
    executor, cache = bound(model)
    cache.pools = tuple(jnp.full_like(pool, np.nan) for pool in cache.pools)
    executor.prefill([TOKENS[:10]], [[5, 2, 7]], cache)
    logits = executor.decode([TOKENS[10]], [10], [[5, 2, 7]], cache)
    np.testing.assert_allclose(logits[0], model(TOKENS)[10], atol=1e-4)
    written = np.isfinite(cache.pools[1]).all((0, 2, 4)).sum(-1)
    assert {block: n for block, n in enumerate(written) if n} == {5: 8, 2: 3}


@pytest.mark.extended
@pytest.mark.parametrize("dtype", ["float32", slow(jnp.bfloat16), ts.bfloat8_b])
def test_the_cache_has_its_format_and_is_updated_in_place(model, dtype):
    stored = []
    for each in ("float32", dtype):
        executor, cache = bound(model, cache={"dtype": each})
        before = cache.pools[0].unsafe_buffer_pointer()
        executor.prefill([TOKENS], [[0, 1, 2]], cache)
        assert cache.pools[0].unsafe_buffer_pointer() == before
        stored.append(np.asarray(cache.pools[0][0], np.float32))
    wide, narrow = stored
    np.testing.assert_array_equal(
        ts.grid_put(narrow, ts.DRAM_MEMORY_CONFIG, data_format=dtype).array, narrow
    )
    assert np.abs(narrow - wide).max() < np.abs(wide).max() / 100
    assert (narrow == wide).all() == (dtype == "float32")


@pytest.mark.extended
@pytest.mark.parametrize("on_device", [True, False])
def test_nothing_compiles_after_warm_up(model, on_device):
    with compilations() as seen:
        executor = executor_of(
            model, "all", on_device, on_device, {"max_num_blocks": 9 + on_device}
        )
        generator = llm.Generator(executor)
        assert seen
        seen.clear()
        executor.warmup()
        for sampling in (llm.Sampling(), RANDOM):
            generator.generate(PROMPTS[:3], 5, sampling)
            generator.generate(PROMPTS[:2], 5, sampling)
        assert not seen


@pytest.mark.extended
def test_a_call_without_a_trace_is_refused_before_any_work(model):
    executor, cache = bound(model, trace="all", top_k=False)
    with pytest.raises(llm.TraceCoverageError, match="call warmup"):
        executor.prefill([TOKENS], [range(3)], cache)
    executor.warmup()
    with pytest.raises(llm.TraceCoverageError, match="1024 tokens"):
        executor.prefill([TOKENS, PROMPTS[3]], [range(3), range(3, 24)], cache)
    with pytest.raises(llm.TraceCoverageError, match="include_decode_top_k"):
        executor.decode([1], [0], [[0]], cache, sampling=[RANDOM])
    assert executor.seconds == 0 and not np.any(cache.pools)


@pytest.mark.extended
def test_fields_show_in_the_cycles(model):
    def cycles(**options):
        executor = executor_of(model, **options)
        llm.Generator(executor).generate(PROMPTS[:3], 2)
        return executor.cycles

    eager, decode_only, traced = (cycles(trace=mode) for mode in ("none", "decode_only", "all"))
    assert eager["host"] > decode_only["host"] > traced["host"]
    assert eager - traced == {"host": eager["host"] - traced["host"]}
    assert cycles(batches=True)["norms"] < eager["norms"]
    assert cycles(cache={"memory_config": ts.L1_MEMORY_CONFIG})["kv cache"] != eager["kv cache"]


@pytest.mark.extended
def test_a_seed_decides_the_tokens_whatever_the_batch_or_the_sampler(model):
    on_device, on_host = (
        llm.Generator(executor_of(model, on_device=each)) for each in (True, False)
    )
    together = on_device.generate(PROMPTS[:3], 8, RANDOM)
    assert together == [on_host.generate([prompt], 8, RANDOM)[0] for prompt in PROMPTS[:3]]
    assert together != on_device.generate(PROMPTS[:3], 8, dataclasses.replace(RANDOM, seed=4))


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({}, [2, 4, 1, 3]),
        ({"temperature": 0.5}, [4, 16, 1, 9]),
        ({"top_k": 3}, [2, 4, 0, 3]),
        ({"top_p": 0.6}, [0, 4, 0, 3]),
        ({"top_k": 2, "top_p": 0.5}, [0, 1, 0, 0]),
    ],
)
def test_shares_of_the_draws_and_padding_is_never_one(settings, weights):
    logits, draws = np.log(np.float32([2, 4, 1, 3, *[1e9] * 28])), 4000
    own = settings_of([llm.Sampling(**{"temperature": 1} | settings)] * draws, draws)
    draw = jax.jit(sample, static_argnums=(0, 1))
    tokens = draw("top_k", 4, np.tile(logits, (draws, 1)), jnp.arange(draws), own)
    shares = np.bincount(tokens, minlength=4) / draws
    np.testing.assert_allclose(shares, np.divide(weights, sum(weights)), rtol=0.25)
    assert draw("argmax", 4, logits[None], None, None) == 1


@pytest.mark.extended
def test_refusals_leave_running_requests_unharmed(model):
    generator = llm.Generator(executor_of(model, max_sequence_length=400))
    running, other = generator.submit(TOKENS, 8), generator.submit(TOKENS, 100)
    generator.step()
    for prompt, count, message in (
        (TOKENS, 40, "cache is full"),
        (TOKENS, 300, "whole cache"),
        (TOKENS * 20, 1, "too long"),
        ([VOCABULARY], 1, "no token has id"),
        ([1, [2, 3]], 1, "ids"),
        ([], 1, "one token id or more"),
    ):
        with pytest.raises(ts.TessellaError, match=message):
            generator.submit(prompt, count)
    with pytest.raises(RuntimeError, match="needs a new Executor"):
        llm.Generator(generator._executor)
    generator.cancel(other)
    late = generator.submit(PROMPTS[0], 8)
    while generator.step():
        pass
    assert [running.tokens, late.tokens] == [plain_run(model, p, 8) for p in (TOKENS, PROMPTS[0])]
    assert (running.finish_reason, other.finish_reason) == ("length", "cancelled")


@pytest.mark.extended
def test_threads_share_a_generator(model):
    generator = llm.Generator(executor_of(model, max_batch_size=2))
    alone = generator.generate(PROMPTS, 12)
    with concurrent.futures.ThreadPoolExecutor(len(PROMPTS)) as pool:
        together = list(pool.map(lambda prompt: generator.generate([prompt], 12)[0], PROMPTS))
    assert together == alone
    assert generator.free_blocks == 24


def test_a_stop_token_ends_a_request(model, tmp_path):
    first, second = plain_run(model, TOKENS, 2)
    stopping = llm.load_model(save_model(tmp_path, eos_token_id=[99, second]))
    assert llm.Generator(executor_of(stopping)).generate([TOKENS], 9) == [[first, second]]


@pytest.mark.extended
def test_logits_that_are_not_finite_give_no_token(model):
    broken = jax.tree.map(lambda weight: weight * np.nan, model)
    with pytest.raises(ts.TessellaError, match="not finite"):
        llm.Generator(executor_of(broken)).generate([TOKENS], 2)


@pytest.mark.parametrize("variant", ["argmax", "top_k"])
@pytest.mark.unoptimised(False)
@pytest.mark.both_jax
@pytest.mark.extended
def test_one_nan_in_a_large_vocabulary_gives_no_token(variant):
    logits = np.array(normal(2, 50257))
    logits[0, 5], logits[1, 5:7] = np.nan, (99, -np.inf)
    sample = jax.jit(_sampling.sample, static_argnums=(0, 1))
    settings = _sampling.settings_of([], 2)
    assert sample(variant, 50257, logits, np.int32([0, 0]), settings).tolist() == [-1, 5]


def test_an_earlier_count_stays_as_it_was(model):
    generator = llm.Generator(executor := executor_of(model))
    before = executor.cycles
    generator.generate([TOKENS], 2)
    assert before.total() < executor.cycles.total()


def test_the_caches_life(model):
    executor = executor_of(model)
    with pytest.raises(RuntimeError, match="unresolved"):
        executor.allocate_kv_cache()
    with pytest.raises(ValueError, match="exceeds max_num_blocks"):
        executor.configure_kv_cache(25)
    executor.configure_kv_cache(4)
    with pytest.raises(RuntimeError, match="configured"):
        executor.configure_kv_cache(4)
    cache = executor.allocate_kv_cache()
    for table, handle, message in (
        ([[0], [1]], bound(model)[1], "not this executor's"),
        ([[0], [4]], cache, "from 0 to 3"),
        ([[1], [1]], cache, "twice"),
    ):
        with pytest.raises(ValueError, match=message):
            executor.prefill([[1], [2]], table, handle)
    executor.release()
    with pytest.raises(RuntimeError, match="released"):
        executor.prefill([[1]], [[0]], cache)
    with pytest.raises(ts.TileMemoryError, match="does not fit on p150"):
        bound(model, cache={"max_num_blocks": 2**25})
