import dataclasses

import pytest

import tessella as ts
from tessella import llm
from tessella.llm._prefill_plan import Wave, plan_prefill

CACHE = llm.PagedKVCacheConfig(32, 100, ts.bfloat8_b)
PARTS = {
    "trace": llm.TraceConfig(),
    "warmup": llm.WarmupConfig(),
    "paged_kv_cache": CACHE,
    "device_sampling_enabled": False,
}
DIAGNOSTICS = "allow_batched_prefill_with_device_sampling_for_diagnostics"


def test_fields_and_defaults():
    config = llm.Llama3ExecutorConfig(*PARTS.values())
    assert vars(config) == PARTS | {DIAGNOSTICS: False}
    assert dataclasses.astuple(config.warmup) == (None, (1, 2, 4, 8, 16, 32), False)
    assert list(vars(CACHE).items()) == [
        *(("block_size", 32), ("max_num_blocks", 100), ("dtype", ts.bfloat8_b)),
        *(("memory_config", ts.DRAM_MEMORY_CONFIG), ("num_blocks", None)),
    ]
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.trace.mode = "all"
    traces = map(llm.TraceConfig, ("none", config.trace.mode, "all"))
    enabled = [(trace.prefill_enabled, trace.decode_enabled) for trace in traces]
    assert enabled == [(False, False), (False, True), (True, True)]


def test_capacity():
    resolved = dataclasses.replace(CACHE, num_blocks=10)
    assert (CACHE.is_resolved(), CACHE.capacity_tokens, CACHE.max_capacity_tokens) == (
        0,
        None,
        3200,
    )
    assert (resolved.is_resolved(), resolved.capacity_tokens) == (True, 320)


def test_page_table_layout():
    assert llm.PageTableLayout.resolve(
        block_size=32,
        model_max_sequence_length=4096,
        physical_num_blocks=100,
        max_prefill_chunk_size=2048,
    ) == llm.PageTableLayout(32, 100, 168, 104)


def executor_config(**changes):
    return llm.Llama3ExecutorConfig(**PARTS | changes)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: llm.TraceConfig("prefill_only"), ValueError, "Unsupported trace mode"),
        (lambda: llm.WarmupConfig([128]), TypeError, "must be a tuple"),
        (lambda: llm.WarmupConfig(()), ValueError, "empty"),
        (lambda: llm.WarmupConfig(None, (1, 1)), ValueError, "repeats"),
        (lambda: llm.WarmupConfig((True,)), ValueError, "positive"),
        (lambda: dataclasses.replace(CACHE, block_size=True), ValueError, "block_size"),
        (lambda: dataclasses.replace(CACHE, max_num_blocks=0), ValueError, "max_num_blocks"),
        (lambda: dataclasses.replace(CACHE, num_blocks=101), ValueError, "exceeds max_num_blocks"),
        (lambda: dataclasses.replace(CACHE, dtype="int8"), ValueError, "dtype"),
        (lambda: llm.PageTableLayout(32, 100, 168, 100), ValueError, "decode_width"),
        (lambda: llm.PageTableLayout(32, 100, 96, 104), ValueError, "prefill_width"),
        (lambda: executor_config(device_sampling_enabled=1), TypeError, "must be bool"),
        (lambda: executor_config(**{DIAGNOSTICS: True}), ValueError, "device_sampling_enabled"),
        (
            lambda: executor_config(trace=type("Own", (llm.TraceConfig,), {})()),
            TypeError,
            "trace must be exactly TraceConfig",
        ),
        (lambda: llm.Sampling(top_p=0), ValueError, "top_p"),
        (lambda: llm.Sampling(temperature=float("nan")), ValueError, "temperature"),
    ],
)
def test_refusals(make, error, message):
    with pytest.raises(error, match=message):
        make()


@pytest.mark.parametrize(
    ("lengths", "cached", "waves"),
    [
        ([5, 129, 128, 9], [0] * 4, [Wave((0, 2, 3), 4, 128), Wave((1,), 1, 1024)]),
        ([5] * 9, [0] * 9, [Wave((row,), 1, 128) for row in range(9)]),
        ([40, 32, 9], [32, 32, 0], [Wave((0,), 1, 128, 32), Wave((2,), 1, 128)]),
        ([4200], [64], [Wave((0,), 1, 2048, start) for start in (64, 2112, 4160)]),
    ],
)
def test_prefill_plans(lengths, cached, waves):
    assert plan_prefill(lengths, cached, 2048, 8) == waves
