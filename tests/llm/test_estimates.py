import dataclasses
import functools
import itertools
import json
import pickle

import pytest
from language_models import layer_ratio, published_rates, rate_ratio

import tessella as ts
from tessella import llm
from tessella.chips._systems import system_of
from tessella.llm._formats import Formats
from tessella.llm.architectures._reading import described
from tessella.llm.port._deployment import Deployment
from tessella.llm.pricing._cycles import StepRun, cycles_of
from tessella.llm.pricing._reports import report_of

from support import error_line, run_json
from tiny_models import CONFIGS

estimate = functools.cache(llm.estimate)
QWEN_7B = {"model_type": "qwen2", "hidden_size": 3584, "intermediate_size": 18944}
QWEN_7B |= {"num_hidden_layers": 28, "num_attention_heads": 28, "num_key_value_heads": 4}
QWEN_7B |= {"vocab_size": 152064}


@pytest.fixture
def saved(tmp_path):
    def save(config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return tmp_path

    return save


@pytest.mark.parametrize("trace", ["llama_3.1_8b_decode_n150", "llama_3.2_1b_decode_p150"])
def test_a_decode_layer_is_near_its_trace(trace):
    assert layer_ratio(trace) == pytest.approx(1, abs=0.15)


@pytest.mark.extended
def test_decode_rates_are_near_the_vendors():
    errors = sorted(abs(rate_ratio(row) - 1) for row in published_rates("Nov 2025"))
    assert len(errors) == 6 and errors[3] < 0.15 and errors[-1] < 0.35


def test_the_command_takes_a_name_as_people_spell_it(capsys):
    (found,) = run_json(capsys, "estimate", "meta-llama/Llama-3.1-8B-Instruct", "--device", "n150")
    assert found["tokens_per_second_per_user"] == pytest.approx(26, rel=0.2)
    assert found["ttft_ms"] == pytest.approx(104, rel=0.2)


@pytest.mark.parametrize("name", ["llama-3-18b", "Llama-3-170B", "llama-3.14-05b", "~nobody/x"])
def test_a_name_that_is_not_built_in(capsys, monkeypatch, name):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_: open(""))  # noqa: SIM115
    assert "built in are" in error_line(capsys, "estimate", name)


@pytest.mark.both_jax
def test_the_report_is_the_devices_time(tmp_path):
    found = estimate("llama_3.2_1b", "n150")
    assert found.report.seconds * 1e3 == pytest.approx(found.device_ms)
    assert found.device_ms + found.host_ms == pytest.approx(1e3 / found.tokens_per_second_per_user)
    assert (
        found.prefill_report.cycles
        == sum(found.prefill_cycles.values()) - (found.prefill_cycles["host"])
    )
    assert not found.report.host_ops and any("20 us" in each for each in found.assumptions)
    weights = found.report.memory.dram_weights
    assert weights == pytest.approx(found.memory_bytes["weights"], rel=0.01)
    found.report.save_trace(tmp_path / "trace.json", max_events=0)
    json.dumps(dataclasses.asdict(found))
    assert pickle.loads(pickle.dumps(found)) == found


@pytest.mark.parametrize(
    ("name", "device", "batch"),
    [
        ("gpt2", "bowx8", 3),
        ("mixtral", "galaxy", 32),
        ("gpt_oss", "p150x3", 1),
        ("gemma3", "t3k", 33),
        *(pytest.param(name, "n300", 32, marks=pytest.mark.slow) for name in CONFIGS),
    ],
)
@pytest.mark.extended
def test_every_launch_of_every_architecture_is_priced_under_a_part(saved, name, device, batch):
    found = llm.estimate(saved(CONFIGS[name]), device, batch=batch, context=40)
    assert found.fits and found.decode_cycles["collectives"] > 0
    for report in (found.report, found.prefill_report):
        assert not report.host_ops and all(op.scope for op in report.ops)


@pytest.mark.extended
def test_one_token_reads_only_its_own_experts(saved):
    def read(batch):
        ops = llm.estimate(saved({"model_type": "mixtral"}), "t3k", batch=batch).report.ops
        return sum(op.bytes_moved for op in ops if op.scope.endswith("mlp matmuls"))

    assert read(32) / read(1) == pytest.approx(8 / 2, rel=0.1)


@pytest.mark.extended
def test_one_trace_serves_every_context():
    shapes = described(CONFIGS["gemma2"], "")
    deployment = Deployment(shapes, Formats.parse("vendor"), system_of("n300"), "")
    call = StepRun.of_decode(deployment, 32, 3000, None, is_traced=False)
    report = report_of(dataclasses.replace(call.step, context=call.context))
    assert call.cycles() == cycles_of(call, report)
    assert (
        call.cycles()["attention"] > 2 * dataclasses.replace(call, context=32).cycles()["attention"]
    )


@pytest.mark.extended
def test_one_trace_serves_every_context_while_weights_are_prefetched():
    shapes = described(CONFIGS["llama"], "")
    deployment = Deployment(shapes, Formats.parse("vendor"), system_of("galaxy"), "")
    call = StepRun.of_decode(deployment, 32, 3000, "argmax", is_traced=True)
    report = report_of(dataclasses.replace(call.step, context=call.context))
    assert any(op.name == "prefetch" for op in report.ops)
    assert call.cycles() == cycles_of(call, report)


@pytest.mark.both_jax
def test_galaxy_fetches_weights_and_scatters_beside_other_kernels():
    report = estimate("llama-3.1-70b", "galaxy").report
    spans = [(op, at, at + op.cycles) for op, at in zip(report.ops, report.starts, strict=True)]

    def of(name):
        return [(start, end) for op, start, end in spans if op.name == name]

    fetches, products, scatters = of("prefetch"), of("matmul")[:-1], of("reduce_scatter")
    assert len(fetches) == len(products) == 5 * 80
    assert all(fetch[1] < own[0] for fetch, own in zip(fetches, products, strict=True))
    assert all(later[0] > own[0] for later, own in zip(fetches[5:], products, strict=False))
    for serial in (fetches, scatters):
        assert all(a[1] < b[0] for a, b in itertools.pairwise(serial))
    assert scatters[1][0] < products[3][1] and products[3][0] < scatters[1][1]
    assert report.cycles < 0.8 * sum(op.cycles for op in report.ops)


@pytest.mark.extended
@pytest.mark.parametrize(
    ("device", "chips", "topology"),
    [("T3K", 8, "ring"), ("p300", 2, "line"), ("p150ax4", 4, "ring"), ("n300x2", 4, "line")],
)
def test_systems(device, chips, topology):
    found = estimate("llama-3.2-1b", device)
    assert found.chips == chips
    assert {op.strategy for op in found.report.ops if op.name == "all_reduce"} == {topology}
    assert any(each.endswith(f"joined as a {topology}") for each in found.assumptions)


@pytest.mark.parametrize(
    ("model", "device"), [("llama-3.1-70b", "galaxy"), ("llama-3.2-1b", "T3K")]
)
def test_decode_finds_each_operand_where_the_step_before_left_it(model, device):
    ops = estimate(model, device).report.ops
    copied_for = {op.scope.rpartition("/")[2] for op in ops if op.name == "copy"}
    assert copied_for <= {"embedding", "sampling"}
    for op in (op for op in ops if op.name == "matmul"):
        x, weight = op._request.operands
        assert x.home and op._request.result.home and (weight.in_banks or weight.shard)


def test_heads_that_do_not_divide_are_named(saved):
    said = "\n".join(llm.estimate(saved(QWEN_7B), "t3k").assumptions)
    assert "4x2 chips, joined as a line and a line" in said
    assert "4 key-value heads do not divide over 8 chips" in said


@pytest.mark.extended
def test_the_traced_step_decides_what_fits(saved):
    """The vendor serves gpt-oss-120b on these chips."""
    config = {"model_type": "gpt_oss", "num_hidden_layers": 36, "num_local_experts": 128}
    found = llm.estimate(saved(config), "t3k", batch=1, context=256)
    assert found.fits and sum(found.memory_bytes.values()) <= found.capacity_bytes


def test_other_names_of_the_same_system():
    assert ts.device("p100a") == ts.device("p100")
    rates = {estimate("llama-3.2-1b", name).device_ms for name in ("T3K", "quietbox")}
    assert len(rates) == 1


def test_vendor_formats_have_qwens_exception(saved):
    found = llm.estimate(saved(QWEN_7B), "n150", context=2048)
    assert "wqkv=bfloat16,wo=bfloat16,ff1_3=bfloat8_b,ff2=bfloat8_b" in found.formats
    assert not found.fits
    assert sum(found.memory_bytes.values()) / 2**30 == pytest.approx(12.5, abs=0.05)


def test_planned_readers_apply_where_planning_says():
    p150, p100 = (estimate("llama-3.1-8b", device) for device in ("p150", "p100"))
    assert p150.tokens_per_second_with_planned_readers > 1.15 * p150.tokens_per_second_per_user
    assert p100.tokens_per_second_with_planned_readers == p100.tokens_per_second_per_user


def test_no_step_beats_reading_its_weights_and_its_cache():
    found = llm.estimate("llama-3.1-8b", "p150", batch=32, context=4096, dram_readers=3)
    read = found.memory_bytes["weights"] - 128256 * 4096 * 2 + found.memory_bytes["kv_cache"]
    assert found.memory_bytes["kv_cache"] == 32 * 4096 * 32 * 2 * 1024 * 17 // 16
    assert 0.4 < found.tokens_per_second_per_user * read / 512e9 < 1


def test_a_model_that_does_not_fit_has_no_times(capsys):
    small, large = run_json(capsys, "estimate", "llama-3.1-70b", "--device", "n150,galaxy")
    assert (small["fits"], small["ttft_ms"], small["tokens_per_second_per_user"]) == (0, None, None)
    assert large["fits"] and large["chips"] == 32 and large["decode_cycles"]["collectives"] > 0


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--device n150,,p150", "unknown device"),
        ("--device p100x2", "cannot be joined"),
        ("--batch 0", "batch"),
        ("--context 200000", "too long"),
        ("--formats int4", "int4"),
        ("--formats ff3=bfloat16", "ff3"),
        ("--formats vendor --device bow", "bow has no bfloat8_b"),
        ("--dram-readers 2 --device n150", "Blackhole"),
    ],
)
def test_bad_estimates(capsys, words, message):
    assert message in error_line(capsys, "estimate", "llama-3.2-1b", *words.split())


def test_one_users_cache_is_not_split_over_a_meshs_columns():
    one, three = (llm.estimate("llama-3.2-1b", device, batch=1) for device in ("p150", "p150x3"))
    assert three.memory_bytes["kv_cache"] == one.memory_bytes["kv_cache"]
