"""Host time of a decode step on Tessella's norms, against the same model on plain jnp ops.

    python benchmarks/decode_speed.py [MODEL]

Timings are interleaved, and only ratios within the run are judged. Exits 1 if the target is missed.
"""

import sys

import jax
from timing import ratios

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

    def step():
        if not generator.step():
            raise SystemExit("the model stopped too early to be timed")

    return step


def ratio(model, batch):
    ours, plain = (stepper(model, batch, ops) for ops in (ts, ts.reference))
    return ratios(ours, [plain], ROUNDS)[0]


def main(source="HuggingFaceTB/SmolLM2-135M-Instruct"):
    model = llm.load_model(source)
    by_batch = {batch: ratio(model, batch) for batch in BATCHES}
    print(f"JAX {jax.__version__}: decode as a ratio to plain jnp (target: at most {TARGET})")
    print(*(f"  batch {batch}: {each:.2f}" for batch, each in by_batch.items()), sep="\n")
    return int(max(by_batch.values()) > TARGET)


if __name__ == "__main__":
    raise SystemExit(main(*sys.argv[1:]))
