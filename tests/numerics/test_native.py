"""The native back end: the same bits as XLA's and the interpreter's, wherever it is called from."""

import concurrent.futures
import functools
import os
import subprocess
import sys
import types

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

import tessella as ts
from tessella import rows
from tessella.numerics.native import _call, _library
from tessella.numerics.native._runtime import runtime_source
from tessella.testing import assert_same_bits

from support import DATA, FAMILIES, HALF, mesh_of, normal, pulled_back, shaped

pytestmark = pytest.mark.both_jax

LARGE = (700, 1100)
"""It is shared among threads."""
SPECIAL = np.float32([0, -0.0, 1e-45, -1e-40, 1.2e-38, -2e-38, 6e-8, 7e4, 3e38, np.inf, -np.inf])
NANS = np.uint32([0x7FC00000, 0xFFC01234, 0x7F800001, 0x7FFFFFFF]).view(np.float32)


@pytest.fixture(autouse=True)
def native():
    with ts.cpu_backend("native"):
        yield


def native_calls(fn, *args):
    return jax.jit(fn).lower(*args).as_text().count(_library.TARGET)


def by(backend, fn, *args):
    with ts.cpu_backend(backend):
        assert bool(native_calls(fn, *args)) == (backend == "native")
        return jax.jit(fn)(*args)


@pytest.mark.parametrize("backend", ["native", "xla"])
@pytest.mark.parametrize("name", ["32x256", "32x256_offset100", "32x72", "8x1024"])
def test_both_have_ttsims_bits(name, backend):
    file = np.load(DATA / f"ttsim_layer_norm_{name}.npz")
    norm = functools.partial(ts.layer_norm, eps=file["eps"])
    assert_same_bits(by(backend, norm, file["x"], file["gamma"], file["beta"]), file["y"])


def awkward(rng, shape, dtype):
    """Most rows are ordinary, since one NaN would hide all else in its row."""
    scales = rng.choice(np.float32([1, 1, 1, 300, 1e-4, 1e-19, 1e-38, 1e19]), (*shape[:-1], 1))
    values = rng.standard_normal(shape, np.float32) * scales
    share = rng.choice([0, 0.1, 0.5]) / (shape[-1] if len(shape) > 1 else 2)
    values = np.where(rng.random(shape) < share, rng.choice([*SPECIAL, *NANS], shape), values)
    with np.errstate(all="ignore"):
        return np.where(rng.random(shape) < 0.05, rng.choice(SPECIAL[:6], shape), values).astype(
            jnp.dtype(dtype)
        )


@rows.kernel
def every_operation(x, y, gamma, *, narrow):
    largest = rows.max(rows.maximum(x, y * gamma))
    total = rows.log(rows.sum(rows.exp(x - largest))) + largest
    z = rows.where(x > y, rows.log(y), rows.minimum(-y, 0.5) / gamma) * 1
    bare = x * 1, x + 0, rows.rsqrt(x), rows.where(x, y, gamma), x.astype(narrow) - y, rows.max(x)
    return z * rows.rsqrt(rows.mean(x * x)), total, *bare


def gated_norm(x, y, gamma, *, narrow, **options):
    return ts.residual_layer_norm(x, y, gamma, gamma[::-1], gate=gamma, **options)


def bare_norms(x, y, gamma, *, narrow, **options):
    pair = ts.residual_rms_norm(x, y, gamma, write_h=False, zero_centered_gamma=True, **options)
    return ts.layer_norm(x, eps=0.0, **options), pair[1]


@pytest.mark.parametrize(
    ("count", "backends"),
    [
        pytest.param(24, ["native"], marks=pytest.mark.extended),
        pytest.param(3, ["native", "xla"], marks=pytest.mark.extended),
        pytest.param(120, ["native", "xla"], marks=pytest.mark.slow),
    ],
)
def test_any_width_dtype_and_value_has_the_interpreters_bits(count, backends):
    @hypothesis.seed(count)
    @hypothesis.settings(max_examples=count, database=None, deadline=None, phases=["generate"])
    @hypothesis.given(st.integers(0, 2**32))
    def check(seed):
        rng = np.random.default_rng([seed, count])
        kernel, device = rng.choice([every_operation, gated_norm, bare_norms]), rng.choice(FAMILIES)
        dtype = rng.choice(["float32", HALF[device]])
        width = int(
            rng.choice([1, 16, 24, 32, 256, *rng.integers(2, 80, 4), rng.integers(80, 1100)])
        )
        shape = (int(rng.choice([1, 8, 24, 32, *rng.integers(2, 70, 4)])), width)
        args = [awkward(rng, each, dtype) for each in (shape, shape, shape[1:])]

        def run(*args, **road):
            fn = functools.partial(kernel, narrow=HALF[device], device=str(device), **road)
            return pulled_back(fn, *args)

        wanted = jax.jit(functools.partial(run, interpret=True, strategy="stream"))(*args)
        for backend in backends:
            assert_same_bits(by(backend, run, *args), wanted)

    check()


@pytest.mark.extended
@pytest.mark.parametrize("device", FAMILIES)
@pytest.mark.parametrize("shape", [(1, *LARGE), (2, 35, 9000), (900, 3, 300)], ids=str)
def test_work_that_threads_share_with_parameters_for_each_group(device, shape):
    def run(x, gamma):
        norm = jax.vmap(lambda x, g: ts.layer_norm(x, g, g, device=device))
        return pulled_back(norm, x, gamma)

    args = normal(*shape), normal(shape[0], shape[-1], seed=1)
    assert_same_bits(by("native", run, *args), by("xla", run, *args))


def test_one_kernel_serves_any_number_of_rows():
    jax.jit(ts.layer_norm).lower(shaped(5, 77))
    before = len(_library._library().keys)
    assert native_calls(ts.layer_norm, shaped(3, 900, 77)) == 1
    assert len(_library._library().keys) == before


def test_the_callers_thread_keeps_its_denormals():
    ts.layer_norm(normal(4, 40)).block_until_ready()
    assert np.float32(1e-38) * np.float32(0.25) > 0


def test_calls_and_compiles_from_many_threads():
    inputs = [normal(LARGE[0], LARGE[1] + i % 4, seed=i) for i in range(8)]

    def run(x):
        with ts.cpu_backend("native"):
            return [ts.rms_norm(x) for _ in range(10)]

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        for x, results in zip(inputs, list(pool.map(run, inputs)), strict=True):
            assert_same_bits(*results, ts.rms_norm(x, interpret=True))


def test_in_shard_map_on_every_device_at_once():
    x, gamma = normal(4 * LARGE[0], LARGE[1]), normal(LARGE[1])
    specs = {"in_specs": (jax.P("d"), jax.P()), "out_specs": jax.P("d")}
    mapped = jax.shard_map(ts.layer_norm, mesh=mesh_of(d=4), **specs)
    assert_same_bits(by("native", mapped, x, gamma), ts.layer_norm(x, gamma))


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_an_array_that_xla_cuts_is_not_gathered(kind):
    x = jax.device_put(normal(64, 40), jax.NamedSharding(mesh_of(kind, d=4), jax.P("d")))
    assert "all-gather" not in jax.jit(ts.layer_norm).lower(x).compile().as_text()
    assert_same_bits(ts.layer_norm(x), ts.layer_norm(np.asarray(x)))


def test_donated_operands_and_a_loops_carry():
    x, residual = normal(2, *LARGE)
    step = lambda x, residual: ts.residual_layer_norm(x, residual)[::-1]
    donating = jax.jit(step, donate_argnums=(0, 1))
    assert_same_bits(donating(jnp.array(x), jnp.array(residual)), step(x, residual))
    looped = jax.lax.fori_loop(0, 2, lambda _, pair: step(*pair), (x, residual))
    assert_same_bits(looped, step(*step(x, residual)))


def test_an_export_holds_no_native_call():
    norm, x = jax.jit(ts.layer_norm), normal(4, 40)
    wanted, exported = norm(x), jax.export.export(norm)(x)
    assert _library.TARGET not in exported.mlir_module()
    assert_same_bits(exported.call(x), wanted)


def test_the_clock_sees_native_kernels_where_data_decides():
    def loop(x, count):
        return jax.lax.fori_loop(0, count, lambda _, x: ts.layer_norm(x), x)

    x = normal(64, 40)
    _, ticks = by("native", ts.measure(loop), x, np.int32(3))
    with ts.cpu_backend("xla"):
        assert ts.elapsed(ticks).max() == ts.profile(loop)(x, 3).cycles > 0


def test_block_floats_are_left_to_xla():
    x = ts.grid_put(normal(32, 64), ts.DRAM_MEMORY_CONFIG, ts.bfloat8_b)
    assert native_calls(ts.layer_norm, x) == 0


def test_a_full_table_leaves_new_kernels_to_xla(monkeypatch):
    assert native_calls(ts.layer_norm, shaped(2, 91)) == 1
    monkeypatch.setattr(_library, "_MOST_KERNELS", 1)
    assert [native_calls(ts.layer_norm, shaped(3, width)) for width in (91, 9191)] == [1, 0]


def test_a_program_whose_kernel_this_process_lacks_raises(monkeypatch):
    ts.layer_norm(normal(2, 8))
    monkeypatch.setattr(_call, "installed", lambda source: 12345)
    with pytest.raises(jax.errors.JaxRuntimeError, match="exists only in a process that has"):
        jax.jit(lambda x: ts.layer_norm(x))(normal(2, 93)).block_until_ready()


def llvmlite_of_version(llvm, check=lambda: None):
    return types.SimpleNamespace(llvm_version_info=(llvm, 0, 7), check_jit_execution=check)


def forbidden():
    raise OSError("no executable memory")


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("_llvm", llvmlite_of_version(15), "needs llvmlite 0.45 or newer"),
        ("_llvm", llvmlite_of_version(22, forbidden), "llvmlite cannot run: no executable"),
        ("_ffi_version", (1, 0), "does not know the FFI"),
        ("_host", ("riscv64", "", ""), "no code for riscv64"),
        ("_host", ("x86_64", "sandybridge", "+avx,-f16c"), "F16C"),
    ],
)
def test_where_it_cannot_run_it_falls_back_or_says_why(monkeypatch, request, name, value, reason):
    monkeypatch.setattr(_library, name, lambda: value)
    _library.why_unavailable.cache_clear()
    request.addfinalizer(_library.why_unavailable.cache_clear)
    with ts.cpu_backend("auto"):
        assert native_calls(lambda x: ts.layer_norm(x), shaped(2, 8)) == 0
    with pytest.raises(ts.UnsupportedError, match=reason), ts.cpu_backend("native"):
        pass


def test_the_setting_is_part_of_jits_key_and_is_checked():
    norm = jax.jit(ts.layer_norm)
    for name, count in (("native", 1), (" XLA", 0), ("auto", 1)):
        with ts.cpu_backend(name):
            assert norm.lower(shaped(2, 8)).as_text().count(_library.TARGET) == count
    with pytest.raises(ValueError, match="'llvm'; use one of auto, native, xla"):
        ts.cpu_backend("llvm").__enter__()


def test_the_setting_is_refused_where_it_would_do_nothing():
    with pytest.raises(ts.UnsupportedError, match="around the outermost call"):
        jax.jit(ts.cpu_backend("xla")(ts.layer_norm))(normal(2, 8))


def test_symbolic_rows_are_left_to_xla():
    assert native_calls(ts.layer_norm, shaped(*jax.export.symbolic_shape("rows, 40"))) == 0


@pytest.mark.extended
@pytest.mark.parametrize(
    ("triple", "processor"),
    [
        ("aarch64-unknown-linux-gnu", "generic"),
        ("arm64-apple-darwin", "apple-m1"),
        ("x86_64-unknown-linux-gnu", "ivybridge"),
        ("x86_64-unknown-linux-gnu", "sapphirerapids"),
    ],
)
def test_other_processors_get_code_with_no_fused_multiply_add_or_call(
    monkeypatch, triple, processor
):
    sources, llvm = [], _library._llvm()
    monkeypatch.setattr(_call, "installed", lambda source: sources.append(source) or 1)
    for device in FAMILIES:
        fn = functools.partial(every_operation, narrow=HALF[device], device=device)
        args = (shaped(*shape, dtype=HALF[device]) for shape in ((3, 50), (3, 50), (50,)))
        jax.jit(functools.partial(pulled_back, fn)).lower(*args)
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    architecture = "x86_64" if "x86" in triple else "aarch64"
    assert _library.object_code(
        runtime_source(architecture, (0, 3), is_linux=True), triple, processor, ""
    )
    assert len(sources) == 4
    for source in sources:
        text = _library._machine(triple, processor, "").emit_assembly(llvm.parse_assembly(source))
        used = {line.split()[0].split(".")[0] for line in text.splitlines() if line.strip()}
        assert used & {"vmulps", "fmul"}
        assert not [
            each for each in used if each.startswith(("vfm", "vfnm", "fmla", "fmls", "fmadd"))
        ]
        assert not used & {"callq", "bl", "blr"}


CACHED = """
import sys, jax, numpy as np, tessella as ts
hits = []
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event))
x = np.random.default_rng(0).standard_normal((700, 1100), np.float32)
norm = jax.jit(ts.layer_norm)
print("tessella_rows" in norm.lower(x).as_text(), np.asarray(norm(x)).view(np.uint32).sum())
print(sum(event.endswith("cache_hits") for event in hits))
for _ in range(20):
    norm(x)  # and exit while they may be running
"""


@pytest.mark.extended
def test_new_processes_with_a_persistent_cache_and_without_llvmlite(tmp_path):
    def run(prelude="", backend=""):
        settings = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "TESSELLA_CPU_BACKEND": backend}
        command = [sys.executable, "-c", prelude + CACHED]
        done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
        return done.stdout.split() if done.returncode == 0 else done.stderr

    is_native, checksum, hits = run()
    assert (is_native, hits) == ("True", "0")
    assert run() == ["True", checksum, "1"]
    hidden = "import sys; sys.modules['llvmlite'] = None"
    assert run(hidden) == ["False", checksum, "0"]
    assert run(backend="xla") == ["False", checksum, "1"]
    assert 'pip install ".[fast]"' in run(hidden, "native")
