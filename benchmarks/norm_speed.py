"""The compiled and interpreted norms against a copy, Flax, PyTorch and Pallas's TPU interpreter.

Timings are interleaved, and only ratios within the run are judged. Exits 1 if a target is missed.
"""

import argparse
import functools
import math
import os
import statistics
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import rivals
from timing import cold_seconds, peak_bytes, ratios, seconds

import tessella as ts

SHAPES = [(32, 768), (352, 256), (1024, 1024), (2048, 768), (32, 8192), (4096, 4096)]
TARGETS = {"Flax": 0.8, "copy": 1.25, "PyTorch": 1.15, "+ backward": 0.7, "residual": 0.7}
AGAINST_FLAX, WORST_SHAPE = ("Flax", "+ backward", "residual"), 1.3
LARGE, TEN_TIMES = (4096, 4096), (40960, 4096)
GROWING = [((256, 1024), (65536, 1024)), ((256, 4096), (256, 65536))]


def arrays(*shapes):
    random = np.random.default_rng(0)
    return [jnp.asarray(random.standard_normal(shape, np.float32)) for shape in shapes]


def types(shape):
    return [jax.ShapeDtypeStruct(each, jnp.float32) for each in (shape, shape[1:], shape[1:])]


def bound(function, args):
    run = functools.partial(jax.jit(function).lower(*args).compile(), *args)
    jax.block_until_ready(run())
    return run


def check_close(ours, theirs):
    for a, b in zip(jax.tree.leaves(ours()), jax.tree.leaves(theirs()), strict=True):
        np.testing.assert_allclose(a, np.asarray(b), atol=1e-4 * float(abs(a).max()))


def race(ours, others, shape, rounds):
    """A turn is several calls, so that it is long against the clock and a thread's waking."""
    calls = max(2, 8_000_000 // math.prod(shape))
    return ratios(ours, others, rounds, functools.partial(seconds, calls=calls))


def with_gradients(norm):
    def both(x, gamma, beta, dy):
        y, pull_back = jax.vjp(norm, x, gamma, beta)
        return y, pull_back(dy)

    return both


def compiled_row(shape, rounds):
    x, other, gamma, beta = arrays(shape, shape, shape[1:], shape[1:])
    functions = ts.layer_norm, rivals.flax_norm, rivals.copy
    ours, flax, copy = (bound(function, (x, gamma, beta)) for function in functions)
    if "callback" in ours.func.as_text():
        raise SystemExit("the compiled program holds a host callback")
    check_close(ours, flax)
    row = dict(zip(("copy", "Flax"), race(ours, [copy, flax], shape, rounds), strict=True))
    with ts.cpu_backend("xla"):
        portable = bound(ts.layer_norm, (x, gamma, beta))
    ts.testing.assert_same_bits(ours(), portable())
    (row["XLA's, to Flax"],) = race(portable, [flax], shape, rounds)
    pairs = {
        "+ backward": (map(with_gradients, functions[:2]), (x, gamma, beta, other)),
        "residual": ((ts.residual_layer_norm, rivals.flax_add_and_norm), (x, other, gamma, beta)),
    }
    for name, (pair, args) in pairs.items():
        own, theirs = (bound(function, args) for function in pair)
        check_close(own, theirs)
        (row[name],) = race(own, [theirs], shape, rounds)
    # PyTorch's threads spin after a call, which would slow whatever came next in a longer list.
    if torch := rivals.torch_norm(x, gamma, beta):
        check_close(ours, torch)
        (row["PyTorch"],) = race(ours, [torch], shape, rounds)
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
    """Prints it, and returns whether its targets are met."""
    means = {name: statistics.geometric_mean(row[name] for row in rows) for name in rows[0]}
    labelled = {f"{r}x{c}": row for (r, c), row in zip(SHAPES, rows, strict=True)}
    print(f"\n{title}\n{'':16}" + "".join(f"{name:>15}" for name in means))
    for label, row in (labelled | {"geometric mean": means, "target": targets}).items():
        print(f"{label:16}" + "".join(f"{row[n]:15.2f}" if n in row else " " * 15 for n in means))
    return all(means[name] <= target for name, target in targets.items() if name in means)


def line(title, ratio, target):
    print(f"{title:58}{ratio:6.2f} (target: at most {target})", flush=True)
    return ratio <= target


def report(device, rounds):
    print(f"JAX {jax.__version__} on {jax.default_backend()}, simulating {device}")
    # A child starts with its parent's peak, so this comes first. No IPU holds so large an array.
    memory = in_new_process("native", "p150", "--peak-memory")
    rows = [compiled_row(shape, rounds) for shape in SHAPES]
    for shape, row in zip(SHAPES, rows, strict=True):
        runs = ((backend, device, "--first-call", *shape) for backend in ("native", "xla"))
        row["first call"] = ratio_of_processes(*runs)
    title = "Compiled, as a ratio to a copy, to Flax and to PyTorch; a first call, to XLA's"
    yield table(title, rows, TARGETS | {"first call": 1})
    worst = max(row[name] for row in rows for name in AGAINST_FLAX)
    yield line("the worst of those against Flax", worst, WORST_SHAPE)
    rows = [interpreted_row(shape, rounds) for shape in SHAPES]
    yield table("Interpreted, as a ratio to Pallas's TPU interpreter", rows, {"32-row blocks": 1})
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
    parser.add_argument("--rounds", type=int, default=31)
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
        with ts.cpu_backend("native"):
            met = list(report(arguments.device, arguments.rounds))
    return int(not all(met))


if __name__ == "__main__":
    raise SystemExit(main())
