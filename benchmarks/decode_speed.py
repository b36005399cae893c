"""Host time of a decode step on Tessella's norms, against the same model on plain jnp ops.

    python benchmarks/decode_speed.py [MODEL]

Timings are interleaved, and only ratios within the run are judged. Exits 1 if the target is missed.
"""

import statistics
import sys
import time

import jax

import tessella as ts
from tessella import llm

TARGET, ROUNDS, BATCHES = 1.5, 21, (1, 8)


def stepper(model, batch, ops):
    cache = llm.PagedKVCacheConfig(32, 4 * batch, "float32")
    warmup = llm.WarmupConfig((128,), (1,))
    config = llm.Llama3ExecutorConfig(llm.TraceConfig(), warmup, cache, True)
    generator = llm.Generator(llm.Executor(model, config, max_batch_size=batch, ops=ops))
    for _ in range(batch):
        generator.submit(list(range(100, 164)), 2 * ROUNDS)
    generator.step()

    def seconds():
        start = time.perf_counter()
        if not generator.step():
            raise SystemExit("the model stopped too early to be timed")
        return time.perf_counter() - start

    return seconds


def ratio(model, batch):
    ours, plain = (stepper(model, batch, ops) for ops in (ts, ts.reference))
    return statistics.median(ours() / plain() for _ in range(ROUNDS))


def main(source="HuggingFaceTB/SmolLM2-135M-Instruct"):
    model = llm.load_model(source)
    ratios = {batch: ratio(model, batch) for batch in BATCHES}
    print(f"JAX {jax.__version__}: decode as a ratio to plain jnp (target: at most {TARGET})")
    print(*(f"  batch {batch}: {each:.2f}" for batch, each in ratios.items()), sep="\n")
    return int(max(ratios.values()) > TARGET)


if __name__ == "__main__":
    raise SystemExit(main(*sys.argv[1:]))
