"""The race detector, on Tessella's own kernels and on those kernels with a part taken out."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

import tessella as ts
from tessella.core._timing import programs_of, timing
from tessella.ops.collective._op import Collective
from tessella.ops.collective._programs import collective_programs
from tessella.sim import _program as ir
from tessella.sim._checking import check_races
from tessella.sim._engine import execute_program
from tessella.sim._storage import Storage

import kernel_cases
from op_cases import CASES, X
from support import FAMILIES, STRATEGIES, normal, only_op, pulled_back, shaped, sharded

pytestmark = pytest.mark.unoptimised
CHIP = ts.device("p150", grid=(4, 2))
PAGE = ir.Buffer("page", "float32", 1)
SHARED = ir.Window(ir.PagedArray("shared", "float32", 1, 32, 32), 0, 0, 1, 1)
OWN = ir.Span(PAGE, 0, 1)
WRITE = [ir.Transfer(OWN, SHARED), ir.Barrier()]
READ = [ir.Transfer(SHARED, OWN), ir.Barrier()]


def check_all(fn, *args, device):
    ops = {op._request for op in ts.profile(fn, device)(*args).ops}
    assert ops
    for op in ops:
        if isinstance(op, Collective):  # which is timed on one chip that sends to itself
            programs = collective_programs(op, simulated=2)
        else:
            programs = programs_of(timing(op).op).launches
        for program in programs:
            check_races(program, op.device)


@pytest.mark.parametrize(
    ("kind", "device"), [(kind, device) for kind, case in CASES.items() for device in case.devices]
)
def test_no_op_has_a_race(kind, device):
    check_all(CASES[kind].call, X, device=device)


@pytest.mark.parametrize("name", kernel_cases.CHOSEN)
def test_no_generated_kernel_has_a_race(name):
    case = kernel_cases.CHOSEN[name]
    check_all(case.fn, *(shaped(*shape, dtype=case.dtype) for shape in case.shapes), device="p150")


@pytest.mark.parametrize(
    ("device", "lean"), [(CHIP, True), (CHIP, False), (FAMILIES[1], True)], ids=str
)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_no_norm_and_no_gradient_has_a_race(strategy, device, lean):
    norm = functools.partial(kernel_cases.gated, strategy=strategy, lean=lean)
    x, row = shaped(200 if device is CHIP else 3, 100), shaped(100)
    check_all(functools.partial(pulled_back, norm), x, x, row, row, row, device=device)


def test_ttnns_sharded_norm_and_a_multicast_matmul_with_a_bias_have_no_race():
    def fn(x, w, bias):
        y = ts.matmul(x, w, bias, memory_config=sharded((128, 256), "block", 4, 2))
        return ts.layer_norm(y, strategy="ttnn")

    check_all(
        fn, *(shaped(*s, dtype="bfloat16") for s in ((128, 512), (512, 256), (256,))), device="n150"
    )


def program_of(*threads):
    cohorts = [ir.Cohort({i: {}}, [PAGE], {"reader": code}) for i, code in enumerate(threads)]
    return ir.Program((32, 32), cohorts, teams=[tuple(range(len(threads)))])


@pytest.mark.parametrize("delays", [(0, 20), (20, 0)])
@pytest.mark.parametrize("second", [READ, WRITE])
def test_a_race_is_found_whoever_is_first(second, delays):
    early, late = ([ir.Configure()] * each for each in delays)
    with pytest.raises(ts.RaceError, match=r"page \(0, 0\) of shared") as found:
        check_races(program_of(early + WRITE, late + second), CHIP)
    assert all(f"the reader of tile {tile}" in str(found.value) for tile in (0, 1))
    signal, wait = ir.Signal("done", "next"), ir.Await("done", 1)
    check_races(program_of([*early, *WRITE, signal], [*late, wait, *second]), CHIP)
    with pytest.raises(ts.RaceError):  # the signal leaves before the write has ended
        check_races(program_of([*early, WRITE[0], signal, *late, WRITE[1]], [wait, *second]), CHIP)


def test_a_signal_that_another_could_stand_in_for_orders_nothing():
    signal, slow = ir.Signal("done", "leader"), [ir.Configure()] * 50
    threads = [*WRITE, signal], [*slow, signal]
    check_races(program_of([ir.Await("done", 2), *READ], *threads), CHIP)
    with pytest.raises(ts.RaceError):
        check_races(program_of([ir.Await("done", 1), *READ], *threads), CHIP)


def without_one(code, kinds):
    """Yields the code with each instruction of those kinds taken out in turn."""
    for place, step in enumerate(code):
        if isinstance(step, kinds):
            yield [*code[:place], *code[place + 1 :]]
        elif isinstance(step, ir.Repeat):
            for body in without_one(step.body, kinds):
                yield [*code[:place], dataclasses.replace(step, body=body), *code[place + 1 :]]


def with_thread(program, place, name, code):
    cohorts = list(program.cohorts)
    threads = {**cohorts[place].threads, name: code}
    cohorts[place] = dataclasses.replace(cohorts[place], threads=threads)
    return dataclasses.replace(program, cohorts=cohorts)


@pytest.mark.extended
def test_each_removal_that_some_schedule_shows_is_reported():
    """The interpreter, with each thread held back in turn, shows whether a removal matters."""
    chip, x = ts.device("p150", grid=(2, 1)), normal(64, 64)
    op = only_op(ts.rms_norm, x, strategy="split", device=chip)._request
    (program,), rng = programs_of(timing(op).op).launches, np.random.default_rng(0)
    threads = [(i, name) for i, cohort in enumerate(program.cohorts) for name in cohort.threads]

    def result(program):
        storage = Storage({"x": x})
        try:
            execute_program(program, chip, storage, shortcuts=False)
            return storage.result("y").tobytes()
        except ts.TessellaError:
            return None

    def goes_wrong(program):
        for i, name in rng.permutation(np.array(threads, object)):
            late = [ir.Repeat("delay", 200, [ir.Configure()]), *program.cohorts[i].threads[name]]
            if result(with_thread(program, i, name, late)) != wanted:
                return True
        return False

    wanted, outcomes = result(program), []
    assert wanted == np.asarray(jax.jit(ts.rms_norm)(x)).tobytes()
    kinds = ir.Barrier | ir.Await | ir.Wait | ir.Reserve | ir.Signal
    for i, name in threads:
        for code in without_one(program.cohorts[i].threads[name], kinds):
            changed = with_thread(program, i, name, code)
            try:
                check_races(changed, chip)
                outcomes.append("sound")
                assert not goes_wrong(changed), (i, name, code)
            except (ts.RaceError, ts.DeadlockError, ts.TileMemoryError) as error:
                outcomes.append(type(error).__name__)
    assert outcomes.count("RaceError") >= 6 and outcomes.count("sound") < len(outcomes) / 4
