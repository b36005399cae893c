"""The compiled and interpreted norms against a copy, Flax, PyTorch and Pallas's TPU interpreter.

Beside its fixed shapes, it draws some of 0.1 to 3 million elements from `--seed`. It needs the
`torch` extra. Timings are interleaved, and only ratios within the run are judged. Exits 1 if a
target is missed.
"""

import argparse
import functools
import math
import os
import statistics
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import rivals
from timing import cold_seconds, peak_bytes, ratios, seconds

import tessella as ts

SHAPES = [(32, 768), (352, 256), (1024, 1024), (2048, 768), (32, 8192)]
LARGE, TEN_TIMES = (4096, 4096), (40960, 4096)
DTYPES = ("float32", "bfloat16")
TARGETS = {"PyTorch": 0.9, "gated": 0.8, "copy": 1.1, "Flax": 0.5, "+ backward": 0.5}
"""For the geometric mean, which leaves out the large shape."""
WORST_AGAINST_PYTORCH = 1.15
IN_PYTORCH = ("PyTorch", "gated", "eager")
GROWING = [((256, 1024), (65536, 1024)), ((256, 4096), (256, 65536))]


def drawn_shapes(seed, count):
    """Their sizes and their widths are spread evenly on a logarithmic scale."""
    logs = np.random.default_rng(seed).uniform(np.log([1e5, 64]), np.log([3e6, 8192]), (count, 2))
    return [(size // width, width) for size, width in sorted(np.exp(logs).astype(int).tolist())]


def arrays(*shapes, dtype="float32"):
    random = np.random.default_rng(0)
    return [jnp.asarray(random.standard_normal(shape, np.float32), dtype) for shape in shapes]


def types(shape):
    return [jax.ShapeDtypeStruct(each, jnp.float32) for each in (shape, shape[1:], shape[1:])]


def bound(function, args):
    run = functools.partial(jax.jit(function).lower(*args).compile(), *args)
    jax.block_until_ready(run())
    return run


def check_close(ours, theirs):
    for a, b in zip(jax.tree.leaves(ours()), jax.tree.leaves(theirs()), strict=True):
        share = 1e-4 if a.dtype == jnp.float32 else 0.05
        a, b = np.float32(a), np.float32(b if isinstance(b, jax.Array) else b.float())
        np.testing.assert_allclose(a, b, atol=share * abs(a).max())


def race(ours, others, shape, rounds, pause=0.0):
    """A turn is calls back to back, so that it is long against the clock and a thread's waking."""

    def turn(run):
        time.sleep(pause)
        return seconds(run, calls=max(2, 16_000_000 // math.prod(shape)))

    return ratios(ours, others, rounds, turn)


def gated_norm(x, residual, gamma, beta, gate):
    return ts.residual_layer_norm(x, residual, gamma, beta, gate=gate)


def with_gradients(norm):
    def both(x, gamma, beta, dy):
        y, pull_back = jax.vjp(norm, x, gamma, beta)
        return y, pull_back(dy)

    return both


def compiled_row(shape, dtype, rounds, pause):
    x, other, gamma, beta, gate = arrays(shape, shape, *[shape[1:]] * 3, dtype=dtype)
    plain, gated = (x, gamma, beta), (x, other, gamma, beta, gate)
    ours, flax = bound(ts.layer_norm, plain), bound(rivals.flax_norm, plain)
    if "callback" in ours.func.as_text():
        raise SystemExit("the compiled program holds a host callback")
    with ts.cpu_backend("xla"):
        portable = bound(ts.layer_norm, plain)
    ts.testing.assert_same_bits(ours(), portable())
    in_torch = functools.partial(rivals.torch_norm, *rivals.tensors(*plain))
    pairs = {
        "PyTorch": (ours, in_torch),
        "gated": (
            bound(gated_norm, gated),
            functools.partial(rivals.torch_gated_norm, *rivals.tensors(*gated)),
        ),
        "eager": (functools.partial(ts.layer_norm, *plain), in_torch),
        "copy": (ours, bound(rivals.copy, plain)),
        "Flax": (ours, flax),
        "+ backward": [
            bound(with_gradients(norm), (*plain, other))
            for norm in (ts.layer_norm, rivals.flax_norm)
        ],
        "XLA's to Flax": (portable, flax),
    }
    row = {}
    for name, (own, theirs) in pairs.items():
        if name != "copy":
            check_close(own, theirs)
        (row[name],) = race(own, [theirs], shape, rounds, pause * (name in IN_PYTORCH))
    return row


def first_call_seconds(shape):
    """In a process that has compiled something else, but no kernel."""
    args = arrays(shape, shape[1:], shape[1:])
    bound(rivals.copy, args)
    return seconds(lambda: jax.jit(ts.layer_norm)(*args))


def first_compile_seconds(shape):
    jax.jit(rivals.copy).lower(*types(shape)).compile()
    return seconds(compiling(shape))


def in_new_process(backend, device, *words):
    """Native code is never freed, so only a new process compiles it again."""
    command = [sys.executable, __file__, "--device", device, *map(str, words)]
    settings = os.environ | {"TESSELLA_CPU_BACKEND": backend}
    return float(subprocess.run(command, stdout=subprocess.PIPE, env=settings, check=True).stdout)


def ratio_of_processes(ours, other):
    return ratios(ours, [other], 3, clock=lambda words: in_new_process(*words))[0]


def interpreted_row(shape, rounds):
    args = arrays(shape, shape[1:], shape[1:])
    ours = bound(functools.partial(ts.layer_norm, interpret=True), args)
    blocks = {"32-row blocks": 32, "one block": shape[0]}
    pallas = [
        bound(functools.partial(rivals.pallas_norm, block_rows=n), args) for n in blocks.values()
    ]
    check_close(ours, pallas[0])
    return dict(zip(blocks, ratios(ours, pallas, max(3, rounds // 8)), strict=True))


def counters_ratio(rounds):
    def counted(x, gamma, beta):
        x, before = ts.cycle_count(x)
        return *ts.cycle_count(ts.layer_norm(x, gamma, beta)), before

    args = arrays((1024, 1024), (1024,), (1024,))
    return race(bound(counted, args), [bound(ts.layer_norm, args)], (1024, 1024), 9 * rounds)[0]


def compiling(shape):
    return lambda: jax.jit(ts.layer_norm).lower(*types(shape)).compile()


def pricing_ratio():
    def pricing():
        return ts.profile(ts.layer_norm)(*types(LARGE)).cycles

    return ratios(pricing, [compiling(LARGE)], 5, cold_seconds)[0]


def peak_memory_ratio():
    """The whole process's peak, while it runs and counts a norm, over the input and the output."""
    x = jax.jit(lambda: jnp.sin(jax.lax.broadcasted_iota(jnp.float32, TEN_TIMES, 1)))()
    gamma, beta = arrays(TEN_TIMES[1:], TEN_TIMES[1:])
    y, _ = jax.block_until_ready(ts.measure(ts.layer_norm)(x, gamma, beta))
    return peak_bytes() / (x.nbytes + y.nbytes)


def table(title, rows, targets):
    """Prints a row for each shape, and returns whether the targets are met."""
    usual = [row for shape, row in rows.items() if shape != LARGE]
    means = {name: statistics.geometric_mean(row[name] for row in usual) for name in usual[0]}
    labelled = {f"{height}x{width}": row for (height, width), row in rows.items()}
    print(f"\n{title}\n{'':16}" + "".join(f"{name:>14}" for name in means))
    for label, row in (labelled | {"geometric mean": means, "target": targets}).items():
        print(f"{label:16}" + "".join(f"{row[n]:14.2f}" if n in row else " " * 14 for n in means))
    return all(means[name] <= target for name, target in targets.items())


def line(title, ratio, target):
    print(f"{title:58}{ratio:6.2f} (target: at most {target})", flush=True)
    return ratio <= target


def against_rivals(shapes, rounds, pause):
    for dtype in DTYPES:
        rows = {shape: compiled_row(shape, dtype, rounds, pause) for shape in shapes}
        yield table(f"In {dtype}, as a ratio to PyTorch, to a copy and to Flax", rows, TARGETS)
        worst = max(row["PyTorch"] for row in rows.values())
        yield line("the worst shape against PyTorch", worst, WORST_AGAINST_PYTORCH)


def other_costs(device, rounds, memory):
    rows = {}
    for shape in SHAPES:
        runs = ((backend, device, "--first-call", *shape) for backend in ("native", "xla"))
        rows[shape] = {"first call": ratio_of_processes(*runs), **interpreted_row(shape, rounds)}
    title = "A first call, as a ratio to XLA's; interpreted, to Pallas's TPU interpreter"
    yield table(title, rows, {"first call": 1, "32-row blocks": 1})
    print()
    yield line("1024x1024 between two counter reads, to without", counters_ratio(rounds), 1.05)
    yield line("pricing 4096x4096, to compiling it", pricing_ratio(), 1)
    yield line("peak memory at 40960x4096 on p150, to input and output", memory, 3)
    for small, large in GROWING:
        runs = (("native", device, "--compile", *shape) for shape in (large, small))
        title = "compiling {}x{}, to {}x{}".format(*large, *small)
        yield line(title, ratio_of_processes(*runs), 1.5)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="p150")
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--pause",
        type=float,
        default=0.02,
        help="seconds between turns against PyTorch, whose idle threads spin on a core at first",
    )
    parser.add_argument("--rivals-only", action="store_true", help="print the first two tables")
    parser.add_argument("--peak-memory", action="store_true", help="print that ratio alone")
    for flag in ("--first-call", "--compile"):
        parser.add_argument(flag, type=int, nargs=2, metavar="N", help="print its seconds alone")
    arguments = parser.parse_args()
    with ts.default_device(arguments.device):
        if arguments.peak_memory:
            print(peak_memory_ratio())
            return 0
        if arguments.first_call:
            print(first_call_seconds(arguments.first_call))
            return 0
        if arguments.compile:
            print(first_compile_seconds(arguments.compile))
            return 0
        print(f"JAX {jax.__version__} on {jax.default_backend()}, simulating {arguments.device}")
        # A child starts with its parent's peak, so this comes first. No IPU holds such an array.
        memory = arguments.rivals_only or in_new_process("native", "p150", "--peak-memory")
        with ts.cpu_backend("native"):
            shapes = [*SHAPES, *drawn_shapes(arguments.seed, 8), LARGE]
            met = list(against_rivals(shapes, arguments.rounds, arguments.pause))
            if not arguments.rivals_only:
                met += other_costs(arguments.device, arguments.rounds, memory)
    return int(not all(met))


if __name__ == "__main__":
    raise SystemExit(main())
