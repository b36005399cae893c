"""Seeded random functions of weights and one array, made of every kind of op that has a kernel."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

SIZES = (1, 2, 3, 8, 16, 24, 32, 64)
MOST_ELEMENTS = 30_000


class Draws:
    """Makes a step's random choices, and the weights that it asks for."""

    def __init__(self, seed):
        self.rng, self.weights = np.random.default_rng(seed), {}

    def of(self, options):
        return options[self.rng.integers(len(options))]

    def axis(self, x):
        return int(self.rng.integers(x.ndim))

    def order(self, rank):
        return tuple(map(int, self.rng.permutation(rank)))

    def weight(self, *shape, terms=1):
        name = f"w{len(self.weights):02}"
        self.weights[name] = self.rng.standard_normal(shape, np.float32) / np.float32(terms**0.5)
        return lambda w: w[name]

    def row(self, x, axis):
        return self.weight(*(n if i == axis % x.ndim else 1 for i, n in enumerate(x.shape)))


def transposed(draw, x):
    order = draw.order(x.ndim)
    return lambda w, x: x.transpose(order)


def reshaped(draw, x):
    axis = draw.axis(x)
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if x.ndim > 2 and after and draw.of([True, False]):
        return lambda w, x: x.reshape(*before, -1, *after[1:])
    part = draw.of([n for n in (1, 2, 4) if not size % n])
    return lambda w, x: x.reshape(*before, part, -1, *after) if x.ndim < 4 else x


def unary(draw, x):
    functions = [jax.nn.relu, jax.nn.gelu, jax.nn.silu, jnp.tanh, jnp.abs, jax.nn.softplus]
    functions += [lambda x: 0.5 * x + 1, lambda x: x * 1, lambda x: jnp.log(x * x + 1)]
    function = draw.of([*functions, lambda x: jnp.clip(x, -1, 2), lambda x: jnp.tanh(x) ** 3])
    return lambda w, x: function(x)


def with_a_row(draw, x):
    row, combine = draw.row(x, draw.axis(x)), draw.of([jnp.add, jnp.multiply, jnp.subtract])
    return lambda w, x: combine(x, row(w))


def dense(draw, x):
    axis, width = draw.of([x.ndim - 1, draw.axis(x)]), draw.of(SIZES)
    matrix = draw.weight(x.shape[axis], width, terms=x.shape[axis])
    bias, then = draw.weight(*[1] * (x.ndim - 1), width), draw.of([jax.nn.relu, lambda y: y])
    if draw.of([True, False]):
        return lambda w, x: then(jnp.tensordot(x, matrix(w), (axis, 0)) + bias(w))
    return lambda w, x: jnp.moveaxis(jnp.tensordot(matrix(w).T, x, (1, axis)), 0, axis)


def gram(draw, x):
    spelling = draw.of(["...ij,...kj->...ik", "...ji,...jk->...ik", "...ij,...kj->...ki"])
    return lambda w, x: jnp.einsum(spelling, x, jnp.tanh(x)) / max(x.shape[-2:])


def convolved(draw, x):
    if x.ndim not in (3, 4):
        return dense(draw, x)
    order, plane = (
        draw.of([tuple(range(x.ndim)), (0, x.ndim - 1, *range(1, x.ndim - 1))]),
        x.ndim - 2,
    )
    channels, size = x.shape[order[1]], draw.of([1, 2, 3])
    groups = draw.of([1, 1, channels])
    width = channels if groups > 1 else draw.of([8, 32, channels])
    kernel = draw.weight(width, channels // groups, *[size] * plane, terms=channels * size)
    axes, stride = lax.ConvDimensionNumbers(order, tuple(range(x.ndim)), order), draw.of([1, 1, 2])
    return lambda w, x: lax.conv_general_dilated(
        x, kernel(w), [stride] * plane, "SAME", dimension_numbers=axes, feature_group_count=groups
    )


def pooled(draw, x):
    axes, is_a_sum = {draw.axis(x), draw.axis(x)}, draw.of([True, False])
    window = [min(2, n) if axis in axes else 1 for axis, n in enumerate(x.shape)]
    if is_a_sum:
        return lambda w, x: lax.reduce_window(x, 0.0, lax.add, window, window, "SAME") / 4
    return lambda w, x: lax.reduce_window(x, -np.inf, lax.max, window, window, "VALID")


def reduced(draw, x):
    axes, function = tuple({draw.axis(x), draw.axis(x)}), draw.of([jnp.mean, jnp.max, jnp.mean])
    return lambda w, x: x - function(x, axes, keepdims=True) / 2


def rearranged(draw, x):
    axis = draw.axis(x)
    size, padding = x.shape[axis], [(0, int(i == axis) * 2) for i in range(x.ndim)]
    function = draw.of(
        [
            lambda x: jnp.flip(x, axis),
            lambda x: lax.slice_in_dim(x, size // 3, size, axis=axis),
            lambda x: jnp.concatenate([x, jnp.tanh(x)], axis),
            lambda x: jnp.pad(x, padding),
            lambda x: jnp.repeat(x, 2, axis),
            lambda x: jnp.take(x, np.arange(size)[::-2], axis),
            lambda x: x.at[0].set(x[-1] * 2),
            lambda x: jnp.cumsum(x, axis) / size,
        ]
    )
    return lambda w, x: function(x)


def normalised(draw, x):
    axis, gamma = draw.axis(x), draw.row(x, -1)
    if x.shape[-1] < 8 or draw.of([True, False]):
        return lambda w, x: jax.nn.softmax(x, axis) * 4
    return lambda w, x: x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-2) * gamma(w)


def attended(draw, x):
    if x.ndim != 3:
        return gram(draw, x)
    heads, width, is_causal = draw.of([1, 2]), draw.of([16, 32]), draw.of([True, False])
    size = x.shape[2]
    up, down = draw.weight(size, 3 * heads * width, terms=size), draw.weight(heads * width, size)

    def layer(w, x):
        q, k, v = (y.reshape(*x.shape[:2], heads, width) for y in jnp.split(x @ up(w), 3, -1))
        y = jax.nn.dot_product_attention(q, k, v, is_causal=is_causal)
        return y.reshape(*x.shape[:2], -1) @ down(w) / 4

    return layer


def residual(draw, x):
    """Returns a block that keeps its shape: once, repeated in a loop, or under a condition."""
    block = chain(draw, x, 2)
    if shape_after(draw, block, x).shape != x.shape:
        return block
    step = lambda w, x: jnp.tanh(x + block(w, x))
    return draw.of(
        [
            step,
            lambda w, x: lax.fori_loop(0, 3, lambda _, x: step(w, x), x),
            lambda w, x: lax.scan(lambda x, _: (step(w, x),) * 2, x, length=2)[1].mean(0),
            lambda w, x: lax.cond(True, lambda x: step(w, x), jnp.negative, x),
        ]
    )


STEPS = (
    *(transposed, transposed, reshaped, unary, unary, with_a_row, dense, dense, gram, convolved),
    *(convolved, pooled, reduced, rearranged, normalised, attended, residual, residual),
)


def shape_after(draw, step, x):
    return jax.eval_shape(step, draw.weights, x)


def chain(draw, x, length):
    steps = []
    while len(steps) < length:
        step = draw.of(STEPS)(draw, x)
        if 1 < (y := shape_after(draw, step, x)).size <= MOST_ELEMENTS:
            x, steps = y, [*steps, step]

    def fn(w, x):
        for step in steps:
            x = step(w, x)
        return x

    return fn


def program(seed, length=6):
    """Returns a function, its weights and its array."""
    draw, shape = Draws(seed), ()
    while not 64 <= math.prod(shape) <= MOST_ELEMENTS // 4:
        shape = tuple(draw.of(SIZES) for _ in range(draw.of([2, 3, 3, 4, 4])))
    fn = chain(draw, jax.ShapeDtypeStruct(shape, np.float32), length)
    return fn, draw.weights, draw.rng.standard_normal(shape, np.float32)
