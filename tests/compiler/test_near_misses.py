"""A function that is nearly a fused kernel's keeps its own values and gradients under a policy.

Each family spells one kernel's pattern, with one of several changes. A change is large enough to
show beside the chip's rounding, on inputs that are chosen to reach it.
"""

import functools
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import tessella as ts

from support import jit_pulled_back

pytestmark = pytest.mark.unoptimised

WIDE = ts.Policy(math_fidelity="HiFi4", approximate=False)
HALVED = ts.Policy(weights="bfloat16", activations="bfloat16", math_fidelity="HiFi4")
SIZE = 32
FLOAT8 = jnp.float8_e5m2


def drawn(rng, *shape, scale=1):
    """Bfloat16 holds these, so no threshold is crossed by rounding an argument."""
    return np.float32((scale * rng.standard_normal(shape)).astype(jnp.bfloat16))


def rounded(x, dtype=FLOAT8):
    return x.astype(dtype).astype(x.dtype)


def activation(change, rng):
    near, far = float(rng.uniform(0.02, 0.2)), float(rng.uniform(40, 200))
    smooth = [jax.nn.gelu, jax.nn.silu, jax.nn.relu][rng.integers(3)]
    fn, scale = {
        "constant": (lambda x: jax.nn.softplus(far * x) / far, 1 / far),
        "guard": (lambda x: jnp.where(x >= near, x, 0), near),
        "clamp": (lambda x: lax.clamp(np.float32(0), x, np.float32(far)), 2 * far),
        "far guard": (lambda x: jnp.where(x > far, 0, smooth(x)), 2 * far),
        "cast": (lambda x: smooth(rounded(x)), 2),
    }[change]
    return fn, [drawn(rng, SIZE, SIZE, scale=scale)]


def gated(change, rng):
    fn, (x,) = activation(change, rng)
    return lambda x, up: fn(x) * up, [x, drawn(rng, SIZE, SIZE)]


def dense(change, rng):
    fn, (x,) = activation(change, rng)
    w = np.eye(SIZE, dtype=np.float32)[rng.permutation(SIZE)]  # so that the product is exact
    return lambda x, w: fn(x @ w), [x, w]


def near_softmax(change, rng):
    """Returns a function of scores and of a mask, which has some rows with nothing in them."""
    guard, most = float(10 ** rng.uniform(-12, -7)), float(rng.uniform(31, 50))

    def softmax(x, kept):
        x = {"cast": rounded, "clamp": lambda x: jnp.minimum(x + most, most + 0.5)}.get(
            change, lambda x: x
        )(x)
        shift = lax.stop_gradient(x.max(-1, keepdims=True))
        e = jnp.exp(jnp.where(kept, x - shift, -100.0) if "guard" in change else x - shift)
        total = e.sum(0 if change == "axis" else -1, keepdims=True)
        if change == "guard":
            return e / (total + guard)
        if change == "other guard":
            return e / jnp.maximum(total, guard)
        if change == "zeroed":
            return jnp.where(kept, e / total, 0)
        return e / (total + 1 if change == "constant" else total)

    kept = rng.random((SIZE, SIZE)) < 0.7
    kept[rng.choice(SIZE, 8, replace=False)] = False
    return softmax, kept


def softmax(change, rng):
    fn, kept = near_softmax(change, rng)
    return lambda x: fn(x, kept), [drawn(rng, SIZE, SIZE, scale=3)]


def attention(change, rng):
    softmax, kept = near_softmax("" if change.startswith("of ") else change, rng)

    def attend(q, k, v):
        v = rounded(v) if change == "of cast values" else v
        scores = q @ k.mT
        if change == "of filled rows":
            return jnp.where(kept, jax.nn.softmax(jnp.where(kept, scores, -1e9)), 0) @ v
        return jax.vmap(softmax, (0, None))(scores, kept) @ v

    q, k = (np.float32(rng.integers(-1, 2, (2, SIZE, SIZE))) for _ in "qk")  # exact scores
    return attend, [q * 0.75, k, drawn(rng, 2, SIZE, SIZE)]


def guarded(change, rng, *, attends=False):
    """PyTorch's guard for rows that see nothing, with a test that picks other rows or weights."""
    kept = rng.random((SIZE, SIZE)) < 0.7
    kept[:, 0], kept[: SIZE // 4], kept[SIZE // 2 :, -2:] = True, True, False
    other = kept & (np.arange(SIZE) % 3 > 0)[:, None]

    def softmax(x):
        scores = jnp.where(kept, x, -jnp.inf)
        hidden = scores == -jnp.inf
        if change == "refilled":  # its empty rows have equal weights
            scores = jnp.where(other, x, -jnp.inf)
            return jax.nn.softmax(jnp.where((scores == -jnp.inf).all(-1, keepdims=True), 0, scores))
        empty = {
            "any": lambda: hidden.any(-1, keepdims=True),
            "inverted": lambda: ~hidden[:, ::-1].any(-1, keepdims=True),
            "threshold": lambda: (scores <= 3).all(-1, keepdims=True),
            "least": lambda: scores.min(-1, keepdims=True) == -jnp.inf,
            "axis": lambda: (jnp.where(other.T, x, -jnp.inf) == -jnp.inf).all(0, keepdims=True),
            "other mask": lambda: jnp.isneginf(jnp.where(other, x, -jnp.inf)).all(1, keepdims=True),
            "shifted": lambda: (scores + scores.min(-1, keepdims=True) == -jnp.inf).all(-1)[
                :, None
            ],
        }[change]()
        return jnp.where(empty, 0, jax.nn.softmax(scores))

    if not attends:
        return softmax, [drawn(rng, SIZE, SIZE, scale=1.5)]
    q, k = (np.float32(rng.integers(-1, 2, (SIZE, SIZE))) for _ in "qk")
    return lambda q, k, v: softmax(q @ k.T) @ v, [q * 0.5, k, drawn(rng, SIZE, SIZE)]


def powers(change, rng, axes=(-1,)):
    """A norm that is written with powers."""
    width = SIZE ** len(axes)

    def fn(x):
        squares = (abs(x) ** 2.5 if change == "exponent" else x**2.0).sum(axes, keepdims=True)
        if change == "eps outside":
            return x / (squares**0.5 / width**0.5 + 0.25)
        root = (squares + 1e-5) ** (-0.45 if change == "root" else -0.5)
        return x * root * (width * 1.25 if change == "width" else width) ** 0.5

    centred = lambda x: fn(x - x.mean(axes, keepdims=True))
    return fn if len(axes) == 1 else centred, [drawn(rng, 4, SIZE, SIZE)]


def norm(change, rng, axes=(-1,)):
    floor, most = float(rng.uniform(2, 4)), float(rng.uniform(3.1, 4))

    def fn(x):
        mean = x.mean((0,) if change == "axis" else axes, keepdims=True)
        centred = x - (rounded(mean, jnp.bfloat16) if change == "cast" else mean)
        variance = (centred * centred).mean(axes, keepdims=True)
        variance = {"guard": jnp.maximum(variance, floor), "constant": variance * floor}.get(
            change, variance
        )
        y = centred * lax.rsqrt(variance + 1e-5)
        return jnp.clip(y, -most, most) if change == "clamp" else y

    x = drawn(rng, 4, SIZE, SIZE) + (1001.0 if change == "cast" else 0)
    x[:, ::4, 0] += 40 if change == "clamp" else 0
    return fn, [x]


def rope(change, rng):
    def fn(x, cosines, sines):
        a, b = jnp.split(rounded(x) if change == "cast" else x, 2, 0 if change == "axis" else -1)
        if change == "axis":
            a, b = (each.reshape(cosines.shape) for each in (a, b))
        first = a * cosines - b * sines
        second = {
            "constant": lambda: 2 * a * sines + b * cosines,
            "sign": lambda: b * cosines - a * sines,
            "clamp": lambda: jnp.clip(a * sines + b * cosines, -1, 1),
        }.get(change, lambda: a * sines + b * cosines)()
        return jnp.concatenate([first, second], -1)

    return fn, [drawn(rng, SIZE, 2 * SIZE), drawn(rng, SIZE, SIZE), drawn(rng, SIZE, SIZE)]


_OF_ONE_NUMBER = ("constant", "guard", "far guard", "clamp", "cast")
_OF_ROWS = ("constant", "guard", "other guard", "zeroed", "clamp", "cast", "axis")
_OF_NORMS = ("constant", "guard", "clamp", "cast", "axis")
_OF_GUARDS = ("any", "inverted", "threshold", "least", "axis", "other mask", "shifted", "refilled")
_OF_POWERS = ("exponent", "eps outside", "root", "width")
FAMILIES = {
    "activation": (activation, _OF_ONE_NUMBER),
    "gated": (gated, _OF_ONE_NUMBER),
    "dense": (dense, _OF_ONE_NUMBER),
    "softmax": (softmax, _OF_ROWS),
    "attention": (attention, (*_OF_ROWS, "of cast values", "of filled rows")),
    "norm": (norm, _OF_NORMS),
    "group norm": (functools.partial(norm, axes=(1, 2)), _OF_NORMS),
    "rope": (rope, ("constant", "sign", "clamp", "cast", "axis")),
    "guarded softmax": (guarded, _OF_GUARDS),
    "guarded attention": (functools.partial(guarded, attends=True), _OF_GUARDS),
    "norm by powers": (powers, _OF_POWERS),
    "group norm by powers": (functools.partial(powers, axes=(1, 2)), _OF_POWERS),
}
AROUND = {
    "flat": lambda fn: fn,
    "scan": lambda fn: lambda *xs: lax.map(lambda own: fn(*own), [x[None] for x in xs])[0],
    "cond": lambda fn: lambda *xs: lax.cond(xs[0].sum() < 1e30, fn, lambda *ys: -fn(*ys), *xs),
    "checkpoint": jax.checkpoint,
}
CASES = [(family, change) for family, (_, changes) in FAMILIES.items() for change in changes]


def error(got, wanted):
    return np.linalg.norm(np.float64(got) - wanted) / max(np.linalg.norm(wanted), 1e-30)


def near_miss(family, change, around, seed):
    """Returns the function on the chip and in JAX, with its arguments."""
    rng = np.random.default_rng([seed, zlib.crc32(f"{family} {change}".encode())])
    fn, args = FAMILIES[family][0](change, rng)
    # These add a large number to x, which leaves bfloat16 too few bits.
    is_offset = change == ("cast" if "norm" in family else "clamp")
    policy = WIDE if is_offset or seed % 2 else HALVED
    port = ts.offload(AROUND[around](fn), "p150", policy=policy, weight_argnums=())
    return port, jax.jit(fn), args


def tolerance(family):
    """The kernels' exponential is rough. A rounding to FP8's two bits moves 5% or more."""
    return 0.035 if family.endswith(("softmax", "attention")) else 0.015


def sweep(first):
    """CI runs each case inside one kind of control flow, and `make test` a third of those."""
    for number, (family, change) in enumerate(CASES):
        for place, around in enumerate(AROUND):
            marks = pytest.mark.extended if number % 3 else ()
            own = marks if place == (first + number) % len(AROUND) else pytest.mark.slow
            yield pytest.param(family, change, around, first + place, marks=own)


@pytest.mark.extended
@pytest.mark.parametrize(("family", "change", "around", "seed"), list(sweep(0)))
def test_it_has_jaxs_values(family, change, around, seed):
    port, fn, args = near_miss(family, change, around, seed)
    assert error(port(*args), fn(*args)) < tolerance(family)


@pytest.mark.extended
@pytest.mark.parametrize(("family", "change", "around", "seed"), list(sweep(5)))
def test_it_has_jaxs_gradients(family, change, around, seed):
    port, fn, args = near_miss(family, change, around, seed)
    found, wanted = (jit_pulled_back(each, *args)[1] for each in (port, fn))
    # A cast rounds the gradient too, and a small error before that moves some by a whole step.
    steps = 0.04 if "cast" in change else 0
    assert max(map(error, found, wanted)) < 2 * tolerance(family) + steps
