"""Trains one small transformer under every precision recipe, and prices a step of each.

    python benchmarks/train_recipes.py [--steps N] [--plot FILE] [RECIPE ...]

The text comes from a random second-order Markov source, so nothing is downloaded and no batch is
seen twice. Exits 1 if a recipe ends more than 5% from float32's loss.
"""

import argparse
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import tessella as ts
from tessella import precision
from tessella.nn.linen import NormDense

LAYERS, WIDTH, HEADS, VOCABULARY, BATCH, TOKENS = 3, 64, 2, 16, 16, 32
PRICED_WIDTH, PRICED_BATCH = 1024, 64
"""So small a model is all launches, so cycles are for the same one at this size."""
TOLERANCE, LAST_STEPS, CHIPS = 0.05, 50, ("p150", "c600")


class Transformer(nn.Module):
    config: precision.MixedPrecisionConfig
    width: int = WIDTH

    @nn.compact
    def __call__(self, tokens, scaling):
        def dense(x, name, config, state):
            weight = self.param(name, nn.initializers.lecun_normal(), (x.shape[-1], self.width))
            return precision.matmul(x, weight, config, state)

        positions = self.param("positions", nn.initializers.normal(0.3), (1, TOKENS, self.width))
        x = (nn.Embed(VOCABULARY, self.width)(tokens) + positions).astype(
            self.config.pipeline_dtype
        )
        for i, states in enumerate(scaling):
            config = self.config.for_layer(i, LAYERS)
            qkv = NormDense(3 * self.width, config)(x, states[0])
            heads = (each.reshape(*x.shape[:2], HEADS, -1) for each in jnp.split(qkv, 3, -1))
            mixed = precision.attention(*heads, config, is_causal=True).reshape(x.shape)
            x += dense(mixed, f"out {i}", config, states[1])
            hidden = nn.gelu(NormDense(2 * self.width, config)(x, states[2]))
            x += dense(hidden, f"down {i}", config, states[3])
        return nn.Dense(VOCABULARY)(ts.layer_norm(x.astype(jnp.float32)))


def text(steps):
    random = np.random.default_rng(0)
    effects = random.standard_normal((2, VOCABULARY, VOCABULARY)) * 1.5
    tokens = random.integers(VOCABULARY, size=(steps, BATCH, TOKENS + 1), dtype=np.int32)
    for i in range(2, TOKENS + 1):
        logits = effects[0, tokens[..., i - 1]] + effects[1, tokens[..., i - 2]]
        tokens[..., i] = (logits + random.gumbel(size=logits.shape)).argmax(-1)
    return tokens


def start(model):
    scaling = [[precision.init_scaling(model.config)] * 4] * LAYERS
    return model.init(jax.random.key(0), jnp.zeros((1, TOKENS), jnp.int32), scaling), scaling


def scaled_loss(model, parameters, scaling, tokens, scale):
    logits = model.apply(parameters, tokens[:, :-1], scaling)
    wanted = jax.nn.one_hot(tokens[:, 1:], VOCABULARY)
    loss = optax.softmax_cross_entropy(logits, wanted).mean()
    return loss * scale, loss


def losses(config, batches):
    model, rate = Transformer(config), optax.cosine_decay_schedule(3e-3, len(batches))
    optimiser = precision.loss_scaling(optax.adamw(rate), config)
    gradient = jax.grad(functools.partial(scaled_loss, model), (0, 1), has_aux=True)

    def step(state, tokens):
        parameters, scaling, own = state
        (grads, amaxes), loss = gradient(parameters, scaling, tokens, own.scale)
        updates, own = optimiser.update(grads, own, parameters)
        scaling = precision.update_scaling(config, scaling, amaxes, skip=own.skipped)
        return (optax.apply_updates(parameters, updates), scaling, own), loss

    parameters, scaling = jax.jit(start, static_argnums=0)(model)
    return np.asarray(
        jax.lax.scan(step, (parameters, scaling, optimiser.init(parameters)), batches)[1]
    )


def cycles(config, chip):
    """Forward and backward, with a star if the chip lacks a format."""
    model = Transformer(config, PRICED_WIDTH)
    state = jax.eval_shape(functools.partial(start, model))
    tokens = jax.ShapeDtypeStruct((PRICED_BATCH, TOKENS + 1), jnp.int32)
    loss = ts.offload(functools.partial(scaled_loss, model))
    report = ts.profile(jax.value_and_grad(loss, (0, 1), has_aux=True), chip)(*state, tokens, 1.0)
    return f"{report.cycles:,}{'*' if any(op.emulated for op in report.ops) else ' '}"


def save_plot(curves, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 4.5), layout="constrained")
    axes = figure.subplots()
    for i, (name, curve) in enumerate(curves.items()):
        smoothed = np.convolve(curve, np.full(10, 0.1), "valid")
        axes.plot(smoothed, "--" if "fp16" in name else "-", color=f"C{(i + 1) // 2}", label=name)
    axes.set(xlabel="step", ylabel="loss, as a mean over 10 steps")
    figure.legend(loc="outside right", fontsize="small")
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("recipes", nargs="*", metavar="RECIPE", help="default: all")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--plot", metavar="FILE", help="draw the loss curves")
    arguments = parser.parse_args()
    if unknown := set(arguments.recipes) - set(precision.RECIPES):
        parser.error(f"unknown recipe {unknown.pop()}; use {', '.join(precision.RECIPES)}")
    batches, curves, worst = text(arguments.steps), {}, 0
    print(f"{'recipe':40} {'loss':>6} {'ratio':>6}", *(f"{chip:>12}" for chip in CHIPS))
    for name in dict.fromkeys(["fp32", *(arguments.recipes or precision.RECIPES)]):
        config = precision.RECIPES[name]()
        curves[name] = losses(config, batches)
        final, wanted = (curves[each][-LAST_STEPS:].mean() for each in (name, "fp32"))
        worst = np.maximum(worst, abs(final / wanted - 1))
        counts = (f"{cycles(config, chip):>12}" for chip in CHIPS)
        print(f"{name:40} {final:6.3f} {final / wanted:6.3f}", *counts, flush=True)
    print("Cycles are for one step. * marks a format that is emulated.")
    if arguments.plot:
        save_plot(curves, arguments.plot)
    return int(not worst <= TOLERANCE)


if __name__ == "__main__":
    raise SystemExit(main())
