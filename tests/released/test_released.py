"""What users wrote against a release, or stored with one, still works and gives the same."""

import dataclasses
import json
import re

import jax
import numpy as np
import pytest

import tessella as ts
from tessella.core import _scope

import released_calls as calls

pytestmark = pytest.mark.both_jax

DATA = calls.DATA
COUNTS = json.loads((DATA / "counts.json").read_text())
EXPORTS = [
    pytest.param(commit, fn, id=f"{commit}-{fn.__name__}")
    for commit, functions in calls.PROGRAMS.items()
    for fn in functions
]
LATEST = pytest.mark.parametrize("fn", calls.ALL, ids=lambda fn: fn.__name__)
NOW_NONE = {
    "tessella.offload": {"math_fidelity": "'HiFi4'", "fp32_accumulate": "False"},
    "tessella.Policy.__init__": {"norm": "'fused'"},
}
"""Released defaults that None has replaced, where None means what leaving them out meant."""


def frozen_count(commit, fn):
    """An export holds the kernels that its own release found, which may be fewer than today's."""
    return COUNTS.get(f"{fn.__name__} from {commit}", COUNTS[fn.__name__])


def assert_frozen_results(fn, results, commit):
    commits = list(calls.PROGRAMS)
    is_corrected = fn in calls.CORRECTED and commit in commits[commits.index(calls.CORRECTION) :]
    if commit not in calls.RELEASES:
        commit = calls.CORRECTION if is_corrected else calls.RELEASES[0]
    with np.load(DATA / f"{commit}_results.npz") as stored:
        frozen = [stored[name] for name in stored if name.split()[0] == fn.__name__]
    results = jax.tree.leaves(results)
    if fn is calls.planned_model and not is_corrected:  # its values were XLA's, as its twin's are
        np.testing.assert_allclose(results[0], calls.plain_model(calls.X), rtol=1e-2, atol=1e-4)
    elif fn in calls.HAVE_XLAS_BITS:
        np.testing.assert_allclose(results, frozen, rtol=1e-2, atol=1e-4)
    else:
        ts.testing.assert_same_bits(results, frozen)


@pytest.mark.parametrize(("commit", "fn"), EXPORTS)
def test_an_exported_program_keeps_its_cycles(commit, fn):
    exported, x = calls.load(commit, fn)
    assert calls.summary(ts.profile(exported.call)(x)) == frozen_count(commit, fn)


@pytest.mark.extended
@pytest.mark.parametrize(("commit", "fn"), EXPORTS)
def test_an_exported_program_runs_and_can_be_measured(commit, fn):
    exported, x = calls.load(commit, fn)
    results, count = ts.measure(exported.call, ts.profile(exported.call)(x).device)(x)
    assert ts.elapsed(count).max() == frozen_count(commit, fn)["cycles"]
    if fn is calls.moves_and_reads:  # its reads are constants, from the costs of its own day
        results = results[:1], jax.jit(fn)(calls.X)[1:]
    assert_frozen_results(fn, results, commit)


def test_the_fixtures_hold_each_released_tag_format():
    modules = (
        calls.load(commit, calls.norm_gradient)[0].mlir_module() for commit in calls.PROGRAMS
    )
    versions = [set(re.findall(r'"tessella.op".*version = (\d+)', each)) for each in modules]
    assert versions == [{version} for version in (*"12234566789", "10")]


def test_an_offloaded_functions_name_keeps_its_spelling_and_holds_every_setting():
    name = "tessella_offload3_n150_4x2_LoFi__1__6__0__1__bfloat4_b__bfloat8_b__1__1__chip_end"
    fields = {
        "device": ts.device("n150", grid=(4, 2)),
        "math_fidelity": "LoFi",
        "fp32_accumulate": True,
        "max_cores": 6,
        "packer_l1_acc": False,
        "approximate": True,
        "weights": "bfloat4_b",
        "activations": "bfloat8_b",
        "optimize": True,
        "strict": True,
        "values": "chip",
    }
    assert fields.keys() == {field.name for field in dataclasses.fields(_scope.Settings)}
    assert _scope.function_name(_scope.Settings(**fields)) == name
    assert _scope.settings_of(name) == _scope.Settings(**fields)
    flags = ("fp32_accumulate", "packer_l1_acc", "approximate", "optimize", "strict")
    for flag, place in zip(flags, (1, 3, 4, 7, 8), strict=True):
        alone = _scope.Settings(fields["device"], **{flag: True})
        assert _scope.function_name(alone).split("__").index("1") == place


@LATEST
def test_a_call_keeps_its_cycles(fn):
    assert calls.summary(ts.profile(jax.jit(fn))(calls.X)) == COUNTS[fn.__name__]


@pytest.mark.extended
@LATEST
def test_a_call_keeps_its_bits(fn):
    results = jax.jit(fn)(calls.X)
    for commit in (calls.CORRECTION, calls.RELEASES[-1]):
        assert_frozen_results(fn, results, commit)


@pytest.mark.parametrize("name", calls.MODELS)
def test_a_model_keeps_its_cycles(name):
    assert calls.MODELS[name]() == COUNTS[name]


@pytest.mark.parametrize(
    ("commit", "version"),
    [("88ee9fe", 1), ("a88cb48", 2), ("49ba4c5", 3), ("3f9763c", 3), ("c00337b", 4)],
)
def test_a_report_opens_whole(commit, version):
    text = (DATA / f"{commit}_report.json").read_text()
    assert json.loads(text)["version"] == version
    assert json.loads(ts.Report.from_json(text).to_json()) == json.loads(text)


def test_a_policy_opens_whole():
    assert ts.Policy.from_json((DATA / "3f9763c_policy.json").read_text()) == calls.POLICY


@pytest.mark.parametrize("commit", calls.RELEASES)
def test_scaling_state_opens_whole(commit):
    fresh = ts.precision.init_scaling(ts.precision.fp16_with_fp8_mixed())
    state = ts.precision.state_from_json((DATA / f"{commit}_scaling.json").read_text(), fresh)
    ts.testing.assert_same_bits(state, jax.tree.map(lambda a: a + 1.5, fresh))


@pytest.mark.parametrize("commit", calls.RELEASES)
def test_every_public_name_takes_the_calls_that_it_took(commit):
    released, now = json.loads((DATA / f"{commit}_names.json").read_text()), calls.public_names()
    assert not released.keys() - now.keys()
    for name, frozen in released.items():
        if frozen is None:
            continue
        replaced = NOW_NONE.get(name, {}).items()
        before = [[n, kind, "None" if (n, d) in replaced else d] for n, kind, d in frozen]
        by_position = [each for each in before if each[1].startswith("POSITIONAL")]
        assert now[name][: len(by_position)] == by_position, name
        assert [each for each in now[name] if each in before] == before, name
        added = (each for each in now[name] if each not in before and "VAR" not in each[1])
        assert all(default != "_empty" for _, _, default in added), name
