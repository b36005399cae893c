"""The kernels that are generated for the fused norms and for users' row kernels.

data/README.md says how the stored outputs and the counts of compiled instructions were made.
"""

import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tessella as ts
from tessella import rows
from tessella.compiler.plan._ir import Loop
from tessella.core._timing import timing
from tessella.sim import _program as ir

import kernel_cases
import mock_cards
from plans import plan_of
from support import DATA, only_op, shaped


def stored_outputs():
    with np.load(DATA / "ttsim_kernels.npz") as stored:
        return dict(stored)


def ported(case, device, folder):
    with mock_cards.without_values():
        return ts.port(case.offloaded(device), folder)(*case.arguments())


@pytest.mark.extended
@pytest.mark.parametrize("key", sorted({name.rpartition(" ")[0] for name in stored_outputs()}))
def test_a_kernel_has_the_bits_that_it_gave_on_ttsim(key):
    device, name = key.split()
    case, stored = kernel_cases.CHOSEN[name], stored_outputs()
    for place, found in enumerate(jax.tree.leaves(case.offloaded(device)(*case.arguments()))):
        ts.testing.assert_same_bits(found, stored[f"{key} {place}"].view(found.dtype))


@pytest.mark.parametrize("interpret", [False, True])
def test_in_bfloat16_nan_becomes_infinity_and_a_zero_loses_its_sign(interpret):
    x = np.array([[np.nan, -0.0, -np.inf, 1]], jnp.bfloat16)
    y = rows.kernel(lambda x: -x)(x, device="p150", interpret=interpret)
    ts.testing.assert_same_bits(y, np.array([[-np.inf, 0.0, np.inf, -1]], jnp.bfloat16))
    y = ts.layer_norm(x, device="p150", interpret=interpret)
    ts.testing.assert_same_bits(y, np.full_like(x, np.inf))


@pytest.mark.unoptimised
def test_the_gated_norms_source_is_as_it_was_when_it_ran(tmp_path):
    """After a change, run the port on ttsim and store its source anew."""
    folder = ported(kernel_cases.CHOSEN["with_source"], "p150", tmp_path / "port")
    source = (folder / "kernels.py").read_text()
    own = source[source.index("def residual_layer_norm") :]
    assert own == (DATA / "gated_norm_source.txt").read_text()


def routines_of(case, device):
    (launch,) = plan_of(case.fn, *case.arguments(), device=device, policy=None).launches()
    (program,) = timing(launch.op).op.programs()
    code = [step for cohort in program.cohorts for step in cohort.threads["compute thread"]]
    computes = (each for each, _ in ir.executions(code) if isinstance(each, ir.Compute))
    return {a.name: a for each in computes for a in each.actions if isinstance(a, ir.Routine)}


@pytest.mark.unoptimised
@pytest.mark.parametrize("key", json.loads((DATA / "compiled_instructions.json").read_text()))
def test_the_priced_instructions_are_within_a_tenth_of_those_compiled(key):
    device, name = key.split()
    compiled = json.loads((DATA / "compiled_instructions.json").read_text())[key]
    routines = routines_of(kernel_cases.CHOSEN[name], device)
    priced = {name: each.instructions for name, each in routines.items()}
    assert priced.keys() == compiled.keys()
    assert sum(priced.values()) == pytest.approx(sum(compiled.values()), rel=0.1)


def test_a_residual_norm_of_8x512x768_takes_at_most_60_us_on_p100():
    x, row = shaped(8, 512, 768, dtype="bfloat16"), shaped(768, dtype="bfloat16")
    report = ts.profile(ts.residual_layer_norm, "p100")(x, x, row, row, write_h=False)
    assert 42e-6 < report.seconds <= 60e-6  # DRAM alone takes the first


def test_the_gated_norm_takes_at_most_half_the_cycles_of_the_library_design():
    x, row = shaped(352, 256), shaped(256)
    generated = only_op(ts.residual_layer_norm, x, x, row, row, gate=row, device="p150")
    assert generated.cycles <= 31_193 / 2  # which is what commit 3f9763c counted


@pytest.mark.ttnn
@pytest.mark.unoptimised
@pytest.mark.parametrize(
    ("device", "names", "seeds"),
    [
        ("p150", [*kernel_cases.CHOSEN, *kernel_cases.IN_MODELS], range(2)),
        ("n150", [name for name in kernel_cases.CHOSEN if "bfloat16" in name], range(2, 6)),
        pytest.param("p150", [], range(6, 60), marks=pytest.mark.slow),
        pytest.param("n150", list(kernel_cases.CHOSEN), range(60, 100), marks=pytest.mark.slow),
    ],
)
def test_a_mock_card_accepts_each_launch(device, names, seeds, tmp_path):
    cases = {name: (kernel_cases.CHOSEN | kernel_cases.IN_MODELS)[name] for name in names}
    cases |= {str(seed): kernel_cases.drawn(seed) for seed in seeds}
    folders = [ported(case, device, tmp_path / name) for name, case in cases.items()]
    for folder, outcome in mock_cards.outcomes(device, folders).items():
        assert outcome["error"] is None, folder.name
        assert any("Generic" in name for name in outcome["kernels"]), folder.name


@pytest.mark.unoptimised
def test_a_row_kernel_keeps_its_dtypes_under_a_policy():
    case = kernel_cases.IN_MODELS["between_matmuls"]
    plan = plan_of(case.fn, *case.arguments(), device="p150", policy=case.policy)
    _, cast, kernel, down = plan.launches()
    assert (cast.op.name, cast.inputs[0].format) == ("cast", "bfloat16")
    assert [x.format for x in kernel.inputs] == ["float32"]
    assert down.settled.operands[0].dtype == down.inputs[0].format == "float32"


@pytest.mark.unoptimised
def test_a_loop_carries_a_row_kernels_result_in_the_policys_format():
    case = kernel_cases.IN_MODELS["carried"]
    plan = plan_of(case.fn, *case.arguments(), device="p150", policy=case.policy)
    (loop,) = (step for step in plan.body if isinstance(step, Loop))
    ends = (*loop.inputs, *loop.bodies[1].results)
    assert [x.format for x in ends if x.shape == (8, 32)] == ["bfloat16"] * 2


@pytest.mark.unoptimised
def test_a_row_kernels_result_stays_wide_when_it_is_joined_to_a_narrow_one():
    def joined(x, w):
        return jnp.concatenate([kernel_cases.swiglu(x), x @ w]) @ w.T

    policy = ts.Policy(activations="bfloat16")
    *_, last = plan_of(
        joined, shaped(32, 64), shaped(64, 32), device="p150", policy=policy
    ).launches()
    assert last.settled.operands[0].dtype == last.inputs[0].format == "float32"


def test_a_port_owns_up_to_a_row_kernel_that_finds_its_operand_rounded(tmp_path):
    """A loop carries the policy's format, which the kernel's values in JAX know nothing of."""

    @rows.kernel
    def thirds(x):
        return x / 3

    def twice(x):
        return jax.lax.scan(lambda x, _: (thirds(x), None), x, length=2)[0]

    offloaded = ts.offload(twice, "p150", policy=ts.Policy(activations="bfloat16"))
    folder = ts.port(offloaded, tmp_path / "port")(np.ones((2, 8), "f"))
    assert json.loads((folder / "port.json").read_text())["inexact"] == ["thirds"]


@rows.kernel
def nine_arrays(a, b, c, d, e, f, g, h, i):
    return a + b + c + d + e + f + g + h + i


def on_shards(x):
    return ts.layer_norm(ts.tile_put_sharded(x.reshape(2, 16, 64), (0, 1))).array


@pytest.mark.unoptimised
@pytest.mark.parametrize(
    ("fn", "device", "message"),
    [
        (ts.layer_norm, "bow", "Tenstorrent"),
        (lambda x: ts.layer_norm(x, lean=False), "p150", "only priced; leave them out"),
        (lambda x: ts.rms_norm(x, sfpu_broadcast=True), "n150", "only priced; leave them out"),
        (lambda x: jax.jvp(ts.layer_norm, [x], [x]), "p150", "forward pass"),
        (
            lambda x: kernel_cases.many_live_values(x, 45, strategy="rows"),
            "p150",
            "more than 39 values alive at once",
        ),
        (
            lambda x: nine_arrays(*(x + i for i in range(9)), strategy="rows"),
            "p150",
            "needs 9 pages at once, and Dst holds 8",
        ),
        (rows.kernel(lambda x: x[..., 3:35] * 2), "p150", "starts 3 columns into a page"),
        (on_shards, "p150", "TileShardedArray"),
    ],
)
def test_what_cannot_be_generated_is_refused_when_the_port_is_written(
    fn, device, message, tmp_path
):
    with pytest.raises(ts.UnsupportedError, match=re.escape(message)):
        ts.port(ts.offload(fn, device), tmp_path / "port")(np.ones((32, 64), "f"))
    assert not list(tmp_path.iterdir())


def test_auto_takes_a_strategy_that_can_be_generated():
    arrays = [shaped(32, 64)] * 9
    assert only_op(nine_arrays, *arrays).strategy == "unfused"
    assert (
        only_op(nine_arrays, *arrays, strategy="rows").cycles < only_op(nine_arrays, *arrays).cycles
    )
