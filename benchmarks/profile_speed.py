"""How long `profile` takes for an offloaded 12-layer transformer, from shapes alone.

Every timing starts with empty caches, and only ratios within the run are judged. Exits 1 if a
target is missed.
"""

import argparse
import functools
import statistics

import flax.linen as nn
import jax
import jax.numpy as jnp
from timing import cold_seconds

import tessella as ts

LAYERS, WIDTH, HEADS, TOKENS, VOCABULARY = 12, 768, 12, 512, 50_257
AGAINST_COMPILING, AGAINST_FEWER_ROWS = 1.0, 2.0


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        embedding = nn.Embed(VOCABULARY, WIDTH)
        x = embedding(tokens)
        for _ in range(LAYERS):
            x = x + nn.MultiHeadAttention(HEADS)(nn.LayerNorm()(x))
            x = x + nn.Dense(WIDTH)(nn.gelu(nn.Dense(4 * WIDTH)(nn.LayerNorm()(x))))
        return embedding.attend(nn.LayerNorm()(x))


def one_round(device):
    few, many = (jax.ShapeDtypeStruct((batch, TOKENS), jnp.int32) for batch in (1, 10))
    parameters = jax.eval_shape(Transformer().init, jax.random.key(0), few)

    def profile(tokens):
        return ts.profile(ts.offload(Transformer().apply), device)(parameters, tokens)

    compiling = cold_seconds(lambda: jax.jit(Transformer().apply).lower(parameters, few).compile())
    small, large = (cold_seconds(functools.partial(profile, each)) for each in (few, many))
    return small / compiling, large / small


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="p150")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    rounds = [one_round(arguments.device) for _ in range(arguments.rounds)]
    cost, growth = map(statistics.median, zip(*rounds, strict=True))
    print(f"JAX {jax.__version__}, simulating {arguments.device}")
    print(f"profiling / compiling: {cost:.2f} (target: at most {AGAINST_COMPILING})")
    print(f"ten times the rows:    {growth:.2f} (target: at most {AGAINST_FEWER_ROWS})")
    return int(cost > AGAINST_COMPILING or growth > AGAINST_FEWER_ROWS)


if __name__ == "__main__":
    raise SystemExit(main())
