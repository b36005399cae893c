"""Ordinary Flax models under `offload`, against the rates of Tenstorrent's tuned ports.

    python benchmarks/models.py [NAME ...]

The published rates are from the sources in data/models.csv. Nothing was fitted to them. Exits 1 if
planning misses a target for its own time or memory.
"""

import csv
import dataclasses
import functools
import pathlib
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
from timing import cold_seconds, peak_bytes, ratios

import tessella as ts

PUBLISHED = pathlib.Path(__file__).parent / "data" / "models.csv"
POLICY = ts.Policy(
    weights=ts.bfloat8_b, activations=ts.bfloat8_b, math_fidelity="LoFi", norm="ttnn"
)
POLICIES = {
    "vit_base": dataclasses.replace(POLICY, approximate=True),
    "vgg11": ts.Policy(weights=jnp.bfloat16, activations=jnp.bfloat16, math_fidelity="LoFi"),
}
"""Those of the published ports that have another."""
MOST_SECONDS, MOST_GIB, MOST_GROWTH = 10, 1e9 / 2**30, 12
gelu = functools.partial(nn.gelu, approximate=False)


class Layer(nn.Module):
    heads: int
    norms_first: bool

    @nn.compact
    def __call__(self, x, mask=None):
        def attend(x):
            return nn.MultiHeadDotProductAttention(self.heads)(x, mask=mask)

        def mlp(x):
            return nn.Dense(x.shape[-1])(gelu(nn.Dense(4 * x.shape[-1])(x)))

        for part in (attend, mlp):
            x = x + part(nn.LayerNorm()(x)) if self.norms_first else nn.LayerNorm()(x + part(x))
        return x


class Bert(nn.Module):
    layers: int
    width: int

    @nn.compact
    def __call__(self, ids, is_token):
        x = nn.Embed(30522, self.width)(ids)
        x += nn.Embed(512, self.width)(jnp.arange(ids.shape[1])[None])
        x = nn.LayerNorm()(x + nn.Embed(2, self.width)(jnp.zeros_like(ids)))
        for _ in range(self.layers):
            x = Layer(self.width // 64, norms_first=False)(x, is_token[:, None, None, :])
        return nn.Dense(2)(x)


class Siglip(nn.Module):
    """ViT-L/16, with the projector that the published port has."""

    @nn.compact
    def __call__(self, images):
        x = nn.Conv(1024, (16, 16), 16, "VALID")(images).reshape(len(images), -1, 1024)
        x += self.param("positions", nn.initializers.normal(), (1, *x.shape[1:]))
        for _ in range(24):
            x = Layer(16, norms_first=True)(x)
        return nn.Dense(4096)(gelu(nn.Dense(4096)(nn.LayerNorm()(x))))


class Vit(nn.Module):
    """ViT-base/16, with its class token and its classifier."""

    layers: int = 12

    @nn.compact
    def __call__(self, images):
        x = nn.Conv(768, (16, 16), 16, "VALID")(images).reshape(len(images), -1, 768)
        token = self.param("token", nn.initializers.normal(), (1, 1, 768))
        x = jnp.concatenate([jnp.broadcast_to(token, (len(x), 1, 768)), x], 1)
        x += self.param("positions", nn.initializers.normal(), (1, *x.shape[1:]))
        for _ in range(self.layers):
            x = Layer(12, norms_first=True)(x)
        return nn.Dense(1000)(nn.LayerNorm()(x)[:, 0])


class Vgg11(nn.Module):
    @nn.compact
    def __call__(self, x):
        for widths in ((64,), (128,), (256, 256), (512, 512), (512, 512)):
            for width in widths:
                x = nn.relu(nn.Conv(width, (3, 3))(x))
            x = nn.max_pool(x, (2, 2), (2, 2))
        x = nn.relu(nn.Dense(4096)(x.reshape(len(x), -1)))
        return nn.Dense(1000)(nn.relu(nn.Dense(4096)(x)))


class ResNet50(nn.Module):
    @nn.compact
    def __call__(self, x):
        def conv(x, width, size, stride=1):
            x = nn.Conv(width, (size, size), stride, size // 2, use_bias=False)(x)
            return nn.BatchNorm(use_running_average=True)(x)

        x = nn.max_pool(nn.relu(conv(x, 64, 7, 2)), (3, 3), (2, 2), ((1, 1), (1, 1)))
        for stage, blocks in enumerate((3, 4, 6, 3)):
            for block in range(blocks):
                width, stride = 64 << stage, 2 if stage and not block else 1
                y = nn.relu(conv(nn.relu(conv(x, width, 1)), width, 3, stride))
                y = conv(y, 4 * width, 1)
                x = nn.relu(y + (x if block else conv(x, 4 * width, 1, stride)))
        return nn.Dense(1000)(x.mean((1, 2)))


def sentences(batch):
    return [jax.ShapeDtypeStruct((batch, 384), dtype) for dtype in ("int32", "bool")]


def images(batch, side):
    return [jax.ShapeDtypeStruct((batch, side, side, 3), "float32")]


MODELS = {
    "bert_large": (Bert(24, 1024), sentences),
    "sentence_bert_base": (Bert(12, 768), sentences),
    "resnet50": (ResNet50(), functools.partial(images, side=224)),
    "vit_base": (Vit(), functools.partial(images, side=224)),
    "vgg11": (Vgg11(), functools.partial(images, side=224)),
    "siglip_l": (Siglip(), functools.partial(images, side=384)),
}


def tuned_rows():
    with open(PUBLISHED, newline="", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    is_one_chip = ("n150", "p150").__contains__
    rows = [r for r in rows if r["model"] in MODELS]
    return [r for r in rows if r["how"] == "hand-tuned" and is_one_chip(r["device"])]


def report_of(name, device, batch):
    return _planned(*MODELS[name], device, batch, POLICIES.get(name, POLICY))


def _planned(model, inputs, device, batch, policy=POLICY):
    weights = jax.eval_shape(model.init, jax.random.key(0), *inputs(batch))
    fn = ts.offload(model.apply, device, policy=policy, optimize=True)
    return ts.profile(fn, device)(weights, *inputs(batch))


def published_rate(row):
    """Examples a second."""
    value = float(row["value"])
    return int(row["batch"]) * 1e3 / value if row["metric"] == "latency" else value


def growth_with_depth():
    """The time to plan ten times the layers, as a ratio."""
    deep, shallow = (
        functools.partial(_planned, Bert(layers, 1024), sentences, "n150", 8) for layers in (60, 6)
    )
    return ratios(deep, [shallow], rounds=3, clock=cold_seconds)[0]


def recurrent(weights, inputs):
    """An unrolled RNN that stacks its states, all of which could stay in L1."""
    states = [inputs[0]]
    for x in inputs:
        states.append(jnp.tanh(states[-1] @ weights["state"] + x @ weights["input"]))
    return jnp.stack(states)


def growth_with_steps():
    """The time to plan ten times the unrolled steps, as a ratio."""

    def planned(steps):
        matrix, inputs = (
            jax.ShapeDtypeStruct(s, "bfloat16") for s in [(256, 256), (steps, 32, 256)]
        )
        fn = ts.offload(recurrent, "n150", optimize=True)
        return ts.profile(fn)({"state": matrix, "input": matrix}, inputs)

    long, short = (functools.partial(planned, steps) for steps in (500, 50))
    return ratios(long, [short], rounds=3, clock=cold_seconds)[0]


def main():
    longest = 0
    print(f"{'model':20} {'card':5} {'batch':>5} {'ours/s':>8} {'port/s':>8} {'ratio':>6} {'s':>5}")
    for row in (r for r in tuned_rows() if r["model"] in (sys.argv[1:] or MODELS)):
        batch, theirs = int(row["batch"]), published_rate(row)
        plan = functools.cache(functools.partial(report_of, row["model"], row["device"], batch))
        longest = max(longest, took := cold_seconds(plan))
        ours = batch / plan().seconds
        figures = f"{ours:8.1f} {theirs:8.1f} {ours / theirs:6.2f} {took:5.1f}"
        print(f"{row['model']:20} {row['device']:5} {batch:5} {figures}")
    peak, growths = (
        peak_bytes() / 2**30,
        {"layers": growth_with_depth(), "steps": growth_with_steps()},
    )
    print(f"peak memory: {peak:.2f} GiB")
    for name, growth in growths.items():
        print(f"ten times the {name}: {growth:.1f} (target: at most {MOST_GROWTH})")
    return int(longest > MOST_SECONDS or peak > MOST_GIB or max(growths.values()) > MOST_GROWTH)


if __name__ == "__main__":
    raise SystemExit(main())
