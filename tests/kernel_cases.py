"""Calls of the generated kernels: some chosen for what they reach, and any number drawn by seed."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import tessella as ts
from tessella import rows

SPECIALS = (np.nan, np.inf, -np.inf, -0.0, 0.0, 1e-40, -1e-39, 3e38, -3e38, 1e-20, 1e19)
STRATEGIES = ("rows", "stream", "split", "unfused")


class Case(NamedTuple):
    fn: Callable
    shapes: tuple
    dtype: str
    has_specials: bool = False
    policy: ts.Policy | None = None

    def offloaded(self, device):
        return ts.offload(self.fn, device, policy=self.policy)

    def arguments(self):
        """They are the same on every machine. Special values are in every third row of x."""
        rng = np.random.default_rng(0)
        arrays = [np.float32(rng.integers(-(2**23), 2**23, s) / 2**21) for s in self.shapes]
        if self.has_specials:
            some = arrays[0].reshape(-1, arrays[0].shape[-1])[::3]
            for row, value in zip(some, SPECIALS * 2, strict=False):
                row[rng.integers(len(row)) if rng.integers(3) else ...] = value
        return [array.astype(jnp.dtype(self.dtype)) for array in arrays]


def gated(x, residual, gamma, beta, gate, **options):
    results = ts.residual_layer_norm(x, residual, gamma, beta, gate=gate, **options)
    return [each for each in results if each is not None]


def gated_case(shape, dtype, has_specials=False, row=None, policy=None, **options):
    residual = (*shape[:-2], *shape[:-3:-1]) if options.get("transpose_residual") else shape
    shapes = shape, residual, *[row or shape[-1:]] * 3
    return Case(functools.partial(gated, **options), shapes, dtype, has_specials, policy)


@rows.kernel
def log_softmax(x):
    x = x - rows.max(x)
    total = rows.log(rows.sum(rows.exp(x)))
    return x - total, total


@rows.kernel
def swiglu(x):
    half = x.shape[-1] // 2
    return rows.silu(x[..., :half]) * x[..., half:]


@rows.kernel
def functions(x):
    return rows.sqrt(x), 1 / x, rows.rsqrt(x), rows.tanh(x), rows.gelu(x), rows.sigmoid(x)


@rows.kernel
def many_live_values(x, count=12):
    powers = [x]
    for _ in range(count):
        powers.append(powers[-1] * x * 0.25 + 0.5)
    return functools.reduce(lambda so_far, power: so_far * 0.5 - power, powers[::-1])


@rows.kernel
def many_arrays(a, b, c, d, e):
    mixed = a * b + c * d - e
    return mixed - rows.mean(mixed), rows.max(a * e)


def cross_entropy(logits, **options):
    @rows.kernel
    def loss(logits, labels):
        logits = logits - rows.max(logits)
        picked = rows.sum(rows.where(rows.iota(logits) == labels, logits, 0))
        return rows.log(rows.sum(rows.exp(logits))) - picked

    return loss(logits, np.arange(len(logits), dtype=np.int32)[:, None], **options)


def _with(fn, **options):
    return functools.partial(fn, **options)


CHOSEN = {
    **{
        f"gated-{strategy}-{dtype}": gated_case((40, 200), dtype, True, strategy=strategy)
        for strategy in STRATEGIES
        for dtype in ("float32", "bfloat16")
    },
    "with_source": gated_case((352, 256), "bfloat16", strategy="rows"),
    "without_h": gated_case((33, 96), "bfloat16", write_h=False),
    "gate_for_each_example": gated_case((3, 20, 72), "bfloat16", row=(3, 1, 72)),
    "transposes": gated_case((2, 40, 72), "bfloat16", transpose_residual=True, transpose_out=True),
    "kcat": Case(_with(ts.layer_norm, kcat_pages=8), ((40, 64), (64,), (64,)), "float32"),
    "rms_in_l1": Case(
        _with(ts.residual_rms_norm, memory_config=ts.L1_MEMORY_CONFIG),
        ((64, 100), (64, 100), (100,)),
        "bfloat16",
    ),
    "whole_chip": gated_case((4096, 96), "bfloat16", write_h=False),
    "log_softmax": Case(_with(log_softmax, strategy="split"), ((35, 200),), "float32", True),
    "cross_entropy": Case(_with(cross_entropy, strategy="stream"), ((40, 100),), "bfloat16"),
    "swiglu": Case(_with(swiglu, strategy="rows"), ((33, 128),), "bfloat16", True),
    "functions": Case(_with(functions, strategy="rows"), ((64, 32),), "float32", True),
    "many_live_values": Case(_with(many_live_values, strategy="rows"), ((32, 40),), "float32"),
    "many_arrays": Case(_with(many_arrays, strategy="rows"), ((40, 100),) * 5, "bfloat16"),
}


@rows.kernel
def doubled(x, labels):
    return x * 2, labels * 2


def integers_in_a_team(x):
    """Only the core with a row's first columns reads them, for many bands."""
    labels = np.arange(len(x), dtype=np.int32)[:, None]
    return doubled(x, labels, strategy="split")


def on_own_shards(x):
    shards = ts.create_sharded_memory_config(x.shape, ts.CoreGrid(x=2, y=2), ts.ShardStrategy.BLOCK)
    return ts.layer_norm(ts.grid_put(x, shards)).array


_NARROW = ts.Policy(activations="bfloat16")
IN_MODELS = {
    "between_matmuls": Case(
        lambda x, up, down: swiglu(x @ up) @ down,
        ((2, 20, 32), (32, 64), (32, 32)),
        "float32",
        policy=_NARROW,
    ),
    "between_batched_matmuls": Case(
        lambda q, v: log_softmax(q @ v.mT)[0] @ v, ((2, 20, 32),) * 2, "bfloat16", policy=_NARROW
    ),
    "transposed_between_launches": Case(
        lambda x, w: ts.layer_norm(x * 2, transpose_out=True) @ w,
        ((2, 20, 40), (20, 32)),
        "float32",
        policy=_NARROW,
    ),
    "carried": Case(
        lambda x, w: jax.lax.scan(lambda x, w: (swiglu(x @ w), None), swiglu(x), w)[0],
        ((8, 64), (2, 32, 64)),
        "float32",
        policy=_NARROW,
    ),
    "after_a_branch": Case(
        lambda x, w: swiglu(jax.lax.cond(True, lambda x: x @ w, jnp.negative, x)),
        ((8, 64), (64, 64)),
        "float32",
        policy=_NARROW,
    ),
    "own_scale_and_shared_shift": Case(
        lambda x, scale, shift: jax.nn.standardize(x) * (1 + scale) + shift,
        ((2, 20, 32), (2, 1, 32), (1, 1, 32)),
        "bfloat16",
    ),
    "reads_nothing": Case(rows.kernel(rows.iota), ((8, 40),), "float32"),
    "integers_in_a_team": Case(integers_in_a_team, ((256, 1792),), "bfloat16"),
    "on_own_shards": Case(on_own_shards, ((64, 64),), "bfloat16"),
}


def drawn(seed, dtypes=("float32", "bfloat16")):
    """Even seeds give a norm, and odd ones a row kernel."""
    rng = np.random.default_rng(seed)

    def one_of(*choices):
        return choices[rng.integers(len(choices))]

    width = one_of(int(rng.integers(1, 300)), 32 * int(rng.integers(1, 12)))
    shape = *one_of((), (int(rng.integers(1, 4)),)), int(rng.integers(1, 100)), width
    dtype, has_specials = one_of(*dtypes), one_of(False, True)
    options = {"strategy": one_of(*STRATEGIES[:3], *STRATEGIES[:3], "unfused", "auto")}
    if seed % 2:
        kernel = rows.kernel(functools.partial(_drawn_arithmetic, seed=seed))
        shapes = shape, shape, shape[-1:], (*shape[:-1], 1)
        return Case(_with(kernel, **options), shapes, dtype, has_specials)
    options |= one_of({}, {}, {"transpose_out": True}, {"zero_centered_gamma": True})
    options |= one_of({}, {"memory_config": ts.L1_MEMORY_CONFIG})
    row = (shape[0], 1, width) if len(shape) == 3 and one_of(False, True) else (width,)
    if one_of(False, True):
        options |= one_of({}, {"write_h": False}, {"transpose_residual": True})
        return gated_case(shape, dtype, has_specials, row, **options)
    fn, *shapes = one_of(
        (ts.layer_norm, shape, row, row),
        (ts.layer_norm, shape),
        (ts.rms_norm, shape, row),
        (ts.residual_rms_norm, shape, shape, row),
    )
    return Case(_with(fn, **options), tuple(shapes), dtype, has_specials)


_STEPS = (
    lambda a, b: a + b,
    lambda a, b: a - b * 0.3,
    lambda a, b: a * b,
    lambda a, b: a / (abs(b) + 1),
    lambda a, b: rows.where(a < b, a, -b),
    lambda a, b: (a >= b) + (a != 0) * b,
    lambda a, b: rows.maximum(a, b) - rows.minimum(b, 0.5),
    lambda a, b: rows.exp(-abs(a)) + b,
    lambda a, b: rows.log(a * a + 1) - b,
    lambda a, b: rows.rsqrt(abs(a)) * b,
    lambda a, b: rows.tanh(a) + rows.sqrt(abs(b)),
    lambda a, b: a.astype(jnp.bfloat16) * b,
    lambda a, b: a - rows.mean(a * b),
    lambda a, b: a - rows.max(a + b),
    lambda a, b: a * rows.sum(a * 0.01) + rows.iota(a) / 64 + b,
)


def _drawn_arithmetic(x, y, row, column, *, seed):
    rng, made = np.random.default_rng(seed), [y, row, column, x]
    for _ in range(rng.integers(2, 7)):
        step, other = _STEPS[rng.integers(len(_STEPS))], made[rng.integers(len(made))]
        made.append(step(made[-1], other))
    return [made[-1], made[-2] + x, rows.sum(made[-2])][: rng.integers(1, 4)]
