"""Host time and memory of the chip's values: one matmul, DistilBERT, and tuning that.

    python benchmarks/chip_values_speed.py

It needs the `torch` extra, and downloads DistilBERT. Exits 1 if a target is missed.
"""

import functools
import itertools
import statistics
import time

import jax
import jax.numpy as jnp
import transformers
from timing import ratios, seconds

import tessella as ts

DISTILBERT = "distilbert/distilbert-base-uncased"
TEXT = """The lighthouse keeper climbed the stairs each evening, trimmed the wick, and wrote the
weather in a green ledger. Ships that passed the headland rarely thought of him, but their captains
steered by his lamp. In winter the supply boat came only twice, bringing flour, oil, newspapers and
letters from his sister, who taught mathematics in the capital. He read every page slowly, because
there would be nothing new until spring. When the automatic beacon was installed, he packed his
books, locked the door, and rowed across the bay for the last time. Years later a museum asked for
the ledgers, and scientists found in them the longest record of storms on that whole coast."""
MATMULS = [(256, 768, 768), (32, 768, 3072), (1000, 300, 1000), (1024, 1024, 1024)]
ROUNDS, MIN_PCC = 21, 0.998
PLAIN = ts.Policy(weights=jnp.bfloat16, activations=jnp.bfloat16, math_fidelity="HiFi4")


def exact_matmul(device):
    return jax.jit(functools.partial(ts.matmul, math_fidelity="HiFi2", device=device))


def operands(m, k, n):
    return [jax.random.normal(jax.random.key(0), s, jnp.bfloat16) for s in ((m, k), (k, n))]


def matmul_ratio(device, backend, shape=(256, 768, 768)):
    """To `jnp.matmul` in float32."""
    halves = operands(*shape)
    plain = functools.partial(jax.jit(jnp.matmul), *map(jnp.float32, halves))
    with ts.cpu_backend(backend):
        ours = functools.partial(exact_matmul(device), *halves)
        for run in (ours, plain):
            seconds(run)
        return ratios(ours, [plain], ROUNDS)[0]


def temporaries(scale):
    """As a ratio to the operands' bytes."""
    lowered = exact_matmul("n150").lower(*operands(256 * scale, 768 * scale, 768 * scale))
    memory = lowered.compile().memory_analysis()
    return memory.temp_size_in_bytes / memory.argument_size_in_bytes


def tokens(count):
    *ids, separator = ts.llm.load_tokenizer(DISTILBERT).encode(TEXT)
    return jnp.array([[*ids[: count - 1], separator]])


def figures():
    """Each with its target, or None."""
    for device, shape in itertools.product(("n150", "p150"), MATMULS):
        name = "matmul of {}x{}x{} on {}, as a ratio to XLA's".format(*shape, device)
        yield name, matmul_ratio(device, "native", shape), 6
    yield "the first without native code", matmul_ratio("p150", "xla"), None
    yield "its temporaries, as a ratio to its operands", (small := temporaries(1)), None
    yield "that ratio at 4 times each extent, over the first", temporaries(4) / small, 1.1

    model, weights = ts.from_torch(transformers.AutoModel.from_pretrained(DISTILBERT), tokens(32))
    short = weights, tokens(32)
    start = time.perf_counter()
    tuned = ts.tune(model, "n150", MIN_PCC, progress=False)(*short)
    yield "seconds to tune DistilBERT on 32 tokens", time.perf_counter() - start, 180
    port = ts.offload(model, "n150", policy=PLAIN, optimize=True)
    share = tuned.report.cycles / ts.profile(port)(*short).cycles
    yield "its cycles, over those of bfloat16 at HiFi4", share, 0.9

    seconds(run := functools.partial(port, weights, tokens(128)))
    yield "seconds to run it on 128 tokens", statistics.median(seconds(run) for _ in range(5)), 10


def main():
    print(f"JAX {jax.__version__}")
    missed = False
    for name, value, target in figures():
        print(f"  {name}: {value:.2f}", f"(target: at most {target})" if target else "", flush=True)
        missed |= bool(target and value > target)
    return int(missed)


if __name__ == "__main__":
    raise SystemExit(main())
