"""What every registered op must do."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tessella as ts
from tessella.chips._formats import size_in_bytes
from tessella.core import _tags
from tessella.core._op import op_classes
from tessella.core._patterns import Selection, selections
from tessella.core._stock import StockOp
from tessella.core._timing import check_fit, programs_of, timing
from tessella.core.programs._row_passes import Sweep, rows_program
from tessella.sim._engine import time_program
from tessella.sim._workload import workload

from op_cases import CASES, X
from support import DATA, assert_close, normal, pulled_back, relative_error, shaped, unrounded

ROOT = DATA.parents[1]
ON_EACH_FAMILY = [(kind, device) for kind, case in CASES.items() for device in case.devices]
MOST_OPERATIONS = {
    **dict.fromkeys(("elementwise", "matmul", "conv2d", "quantize", "reduce"), 1.02),
    "attention": 1.5,
    "sampling": 1.5,
    "map": 2,
    "rope": 4,
    "softmax": 6,
    "pool": 8,
    "group_norm": 20,
    "scan": 65,
}
"""As multiples of a case's least. Tensix pads, and scans by a product with a triangle of 32."""
IN_PLACE_ON_AN_IPU = ("elementwise", "quantize", "scan")
"""Each tile works on what it holds, so nothing is exchanged."""
MOST_PASSES = 4
"""No Tensix kernel moves the bytes of its arrays more often. A GroupNorm reads x three times."""
each_call = pytest.mark.parametrize("kind", CASES)
each_op = pytest.mark.parametrize(("kind", "device"), ON_EACH_FAMILY)


@pytest.fixture(autouse=True)
def on_a_linked_chip():
    with ts.default_device("n300"):
        yield


def launches(kind, fn, *args):
    return [
        op._request for op in ts.profile(fn)(*args).ops if getattr(op._request, "kind", "") == kind
    ]


@functools.cache
def op_of(kind, device):
    with ts.default_device(device):
        (op,) = launches(kind, CASES[kind].call, X)
    return op


@functools.cache
def compiled(kind):
    return jax.jit(CASES[kind].call)


def assert_agree(case, fn, wanted, tolerance=1e-4):
    assert_close(unrounded(fn, X) if case.chips_error else fn(X), wanted, tolerance)
    assert not case.chips_error or 0 < relative_error(fn(X), wanted) < case.chips_error


def test_every_registered_op_has_a_case():
    """A mask is tested as part of attention and softmax, and users' kernels in tests/dataflow."""
    assert sorted(cls.kind for cls in op_classes()) == sorted([*CASES, "dataflow", "mask"])


def test_every_folder_of_ops_is_registered():
    folders = {path.parent.name for path in (ROOT / "tessella/ops").glob("*/_op.py")}
    assert folders - {cls.__module__.split(".")[2] for cls in op_classes()} == {"rows"}  # a base


@each_call
def test_it_is_close_to_its_reference(kind):
    case = CASES[kind]
    assert_agree(case, compiled(kind), case.reference(X), case.tolerance)


@each_call
def test_it_compiles_to_its_eager_bits_with_no_callback(kind):
    assert "callback" not in compiled(kind).lower(X).as_text()
    ts.testing.assert_same_bits(compiled(kind)(X), CASES[kind].call(X))


@pytest.mark.parametrize("kind", [kind for kind, case in CASES.items() if case.interpreted])
def test_its_timed_program_gives_the_compiled_bits(kind):
    interpreted = CASES[kind].interpreted(op_of(kind, "n300"), X)
    ts.testing.assert_same_bits(interpreted, compiled(kind)(X))


@each_op
def test_a_program_without_data_does_the_work_of_its_shapes(kind, device):
    op = op_of(kind, device)
    if CASES[kind].interpreted:
        assert not isinstance(op, StockOp)
        return
    works = [workload(program, op.device) for program in programs_of(timing(op).op).launches]
    least = CASES[kind].least_operations
    most = least * MOST_OPERATIONS[kind] if least else 0  # then it only rearranges
    assert least <= sum(work.operations for work in works) <= most
    stored = sum(size_in_bytes(t.size, t.dtype) for t in (*op.operands, *op.results))
    moved = sum(work.bytes_moved for work in works)
    if CASES[kind].reads_halo and device != "bow":
        moved = sum(each.bytes_moved for each in ts.profile(CASES[kind].call)(X).ops)
    is_ipu = op.device.family == "ipu"
    if op.result_tiles or (is_ipu and kind in IN_PLACE_ON_AN_IPU):
        assert moved == 0
    elif not least:  # an exchange puts each element in its place, and DRAM is read and written
        assert moved == pytest.approx(stored / 2 if is_ipu else stored, rel=0.02)
    elif kind in ("matmul", "conv2d", "attention") and is_ipu:  # tiles are sent the same panels
        assert moved >= stored
    elif is_ipu:
        assert 0 < moved <= 2 * stored
    else:
        assert stored <= moved <= MOST_PASSES * stored


@each_call
def test_a_batch_is_one_launch_with_each_members_bits(kind):
    batch, batched = normal(*X.shape, 2), jax.vmap(CASES[kind].call, -1)
    (op,) = launches(kind, jax.vmap(CASES[kind].call), shaped(2, *X.shape))
    assert op.results[0].size == 2 * op_of(kind, "n300").results[0].size
    members = np.stack([compiled(kind)(batch[..., i]) for i in range(2)])
    if isinstance(op, StockOp) and not CASES[kind].chips_error:  # XLA's sums go by the shapes
        assert_close(jax.jit(batched)(batch), members, 1e-5)
    else:
        ts.testing.assert_same_bits(jax.jit(batched)(batch), members)


@pytest.mark.extended
@each_call
def test_its_gradient_is_its_references_and_is_priced(kind):
    case = CASES[kind]
    if not case.has_derivative:
        with pytest.raises(ts.UnsupportedError, match="no derivative"):
            pulled_back(case.call, X)
        return
    both = jax.jit(functools.partial(pulled_back, case.call))
    assert_agree(case, both, pulled_back(case.reference, X))

    def with_cotangent(x, cotangent):
        y, pull_back = jax.vjp(case.call, x)
        return y, pull_back(cotangent)

    report = ts.profile(with_cotangent)(X, jax.eval_shape(case.call, X))
    assert kind == "reduce" or report.cycles > ts.profile(case.call)(X).cycles


@pytest.mark.both_jax
@each_call
def test_exported_it_keeps_its_bits_and_its_cycles(kind):
    stored = jax.export.export(compiled(kind))(X).serialize()
    exported = jax.export.deserialize(stored)
    x = jax.device_put(X, compiled(kind).lower(X).compile().input_shardings[0][0])
    assert ts.profile(exported.call)(x).ops == ts.profile(CASES[kind].call)(X).ops
    ts.testing.assert_same_bits(exported.call(x), compiled(kind)(X))


@each_op
def test_its_tag_holds_all_that_its_timing_depends_on(kind, device):
    op = op_of(kind, device)
    read = _tags.decode(_tags.encode(op), _tags.VERSION)
    assert type(read) is _tags.registered[kind]
    assert (read.name, read.operands, read.results) == (op.name, op.operands, op.results)
    assert timing(read).tile_cycles == timing(op).tile_cycles


@each_op
def test_it_is_frozen_and_its_shortcuts_change_no_count(kind, device):
    op = op_of(kind, device)
    assert hash(op) == hash(dataclasses.replace(op))
    with pytest.raises(dataclasses.FrozenInstanceError):
        op.device = None
    for program in programs_of(timing(op).op).launches:
        quick, full = (time_program(program, op.device, shortcuts=s) for s in (True, False))
        assert quick.finish == full.finish


@each_op
def test_it_fits_and_too_much_is_refused_with_a_way_out(kind, device):
    op = op_of(kind, device)
    assert 0 < timing(op).peak_tile_bytes <= op.device.tile_memory
    with pytest.raises(ts.TileMemoryError, match=r"needs [\d,]+ bytes on one tile.*; \w"):
        check_fit(dataclasses.replace(op, device=dataclasses.replace(op.device, tile_memory=0)))


@each_call
def test_a_call_that_no_chip_holds_has_no_count(kind):
    if CASES[kind].reads_halo:  # each slice of it fits
        with pytest.warns(UserWarning, match="does not fit.*DRAM"):
            assert not ts.profile(CASES[kind].call)(shaped(2**26, 64)).fits
        return
    with pytest.raises((ts.TileMemoryError, ts.ClockError), match=r"[\d,]{12} bytes"):
        ts.profile(CASES[kind].call)(shaped(2**28, 64))


def test_a_new_op_needs_nothing_but_its_class_and_a_pattern(monkeypatch):
    transformed = ts.offload(lambda x: jnp.fft.fft(x))
    with pytest.warns(UserWarning, match="no kernel for fft"):
        assert "fft" in ts.profile(transformed)(X.astype("complex64")).host_ops
    monkeypatch.setitem(_tags.registered, "fft", None)
    del _tags.registered["fft"]

    class Fourier(StockOp):
        kind = "fft"

        def tensix(self):
            return [rows_program(self, [Sweep([("matmul", 2)])])]

    def select(request):
        (x,), (y,) = request.inputs, request.outputs
        arrays = {"operands": (x.tensor(),), "result": y.tensor()}
        return Selection(Fourier.open(request.device, name="fft", **arrays))

    monkeypatch.setitem(selections, "fft", select)
    report = ts.profile(jax.vmap(transformed))(shaped(3, *X.shape, dtype="complex64"))
    assert [(op.name, op.shape) for op in report.ops] == [("fft", (3, *X.shape))]
    assert report.cycles > 0 and not report.host_ops


def test_two_ops_cannot_share_a_kind():
    with pytest.raises(TypeError, match="has the kind 'rope'"):
        type("Other", (StockOp,), {"kind": "rope"})


@pytest.mark.parametrize("name", ["_op.py", "_patterns.py", "_ttnn.py"])
def test_the_manual_shows_the_three_files_that_every_op_has(name):
    manual = (ROOT / "docs/architecture.md").read_text()
    assert (ROOT / "tessella/ops/transpose" / name).read_text() in manual
