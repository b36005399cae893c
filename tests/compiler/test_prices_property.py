"""A price follows the function and its size: not its spelling, and never past the chip's peaks."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import spellings

import tessella as ts
from tessella.sim._workload import peaks

from support import assert_close, jit_pulled_back, normal, shaped

pytestmark = [pytest.mark.both_jax, pytest.mark.unoptimised]

DEVICES = ("n150", "p150", "bow")


def schedule(fn, device, *args):
    report = ts.profile(fn, device)(*args)
    assert not report.host_ops
    return [(op.name, op.cycles) for op in report.ops]


def with_gradient(fn, count):
    def both(*args):
        y, pull_back = jax.vjp(lambda *varied: fn(*varied, *args[count:-1]), *args[:count])
        return y, pull_back(args[-1])

    return both


def rows(rng):
    return [(int(rng.integers(2, 5)), *(32 * int(n) for n in rng.integers(1, 9, 2)))]


def matrices(rng):
    m, n, k = (32 * int(size) for size in rng.choice(np.arange(1, 30), 3, replace=False))
    return [(m, k), (n, k)]


def heads(rng):
    batch, tokens, group = (
        int(rng.integers(1, 3)),
        64 * int(rng.integers(2, 6)),
        int(rng.choice([1, 3])),
    )
    return [(batch, tokens, 2 * group, 32), *[(batch, tokens, 2, 32)] * 2]


def rotated(rng):
    tokens = 32 * int(rng.integers(1, 5))
    return [(2, 4, tokens, 64), (tokens, 32), (tokens, 32)]


def attending(causal, window):
    return [functools.partial(fn, causal=causal, window=window) for fn in spellings.ATTENTION]


FUNCTIONS = {
    "softmax": (spellings.SOFTMAX, rows, 1),
    "gelu": (spellings.GELU, rows, 1),
    "gelu_tanh": (spellings.TANH_GELU, rows, 1),
    "silu": (spellings.SILU, rows, 1),
    "relu": (spellings.RELU, rows, 1),
    "mul gated": (spellings.GATED, lambda rng: rows(rng) * 2, 2),
    "matmul": (spellings.PRODUCT, matrices, 2),
    "attention": (attending(False, None), heads, 3),
    "attention causal": (attending(True, None), heads, 3),
    "attention windowed": (attending(True, 48), heads, 3),
    "rope halves": (spellings.ROPE_HALVES, rotated, 1),
    "rope pairs": (spellings.ROPE_PAIRS, rotated, 1),
}
"""By the kernel's name: the spellings, their shapes, and how many arguments have a gradient."""


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(i, marks=pytest.mark.slow) for i in range(2, 6))]
)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_spellings_of_a_function_and_of_its_gradient_get_one_schedule(name, seed):
    (functions, shapes, count), rng = FUNCTIONS[name], np.random.default_rng([seed, len(name)])
    device, kernel = DEVICES[(seed + len(name)) % 3], name.split()[0]
    dtype = rng.choice(["float32", ts.device(device).dtypes[1]])
    args = [shaped(*shape, dtype=dtype) for shape in shapes(rng)]
    offloaded = [ts.offload(lambda *xs, fn=fn: fn(*xs).astype(dtype), device) for fn in functions]
    forward = [schedule(fn, device, *args) for fn in offloaded]
    assert forward == forward[:1] * len(functions)
    is_product = kernel == "matmul"  # its second operand comes transposed
    kernels = [each for each, _ in forward[0]]
    around = {"cast", "mul", "fill_pad", "slice"} if kernel == "attention" else set()
    own = [each for each in kernels if each not in around]
    assert own == (["transpose", kernel] if is_product else [kernel])
    cotangent = jax.eval_shape(offloaded[0], *args)
    both = [
        sorted(schedule(with_gradient(fn, count), device, *args, cotangent)) for fn in offloaded
    ]
    assert both == both[:1] * len(functions)
    backward = (
        ["matmul", "matmul", "transpose", "transpose"] if is_product else [f"{kernel}_backward"]
    )
    beside = [each for each in kernels if each in around]
    assert [each for each, _ in both[0]] == sorted([kernel, *backward, *beside])


@pytest.mark.extended
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_fused_function_keeps_xlas_values_and_gradients(name):
    functions, shapes, _ = FUNCTIONS[name]
    args = [normal(*shape, seed=i) for i, shape in enumerate(shapes(np.random.default_rng(0)))]
    for fn in functions[:2]:
        ts.testing.assert_same_bits(ts.offload(fn)(*args), jax.jit(fn)(*args))
    assert_close(jit_pulled_back(ts.offload(fn), *args), jit_pulled_back(fn, *args))


def convolution(x, w):
    return jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))


SIZED = {
    "matmul": (jnp.matmul, lambda m, k, n: [(m, k), (k, n)], (1100, 1100, 1100)),
    "batch of matmuls": (jnp.matmul, lambda b, m, n: [(b, m, 64), (b, 64, n)], (24, 400, 400)),
    "softmax": (jax.nn.softmax, lambda m, n: [(m, n)], (6000, 1500)),
    "sum": (lambda x: x.sum(1), lambda m, n: [(m, n)], (12000, 300)),
    "attention": (jax.nn.dot_product_attention, lambda t, h: [(1, t, h, 64)] * 3, (900, 20)),
    "convolution": (convolution, lambda s, c, n: [(2, s, s, c), (3, 3, c, n)], (48, 200, 200)),
}
"""A function, its shapes for some sizes, and the largest of those."""


def test_a_prime_number_of_pages_is_one_block_since_ttnns_blocks_divide_k():
    operands = shaped(320, 29 * 32), shaped(29 * 32, 1024)
    (whole,) = ts.profile(ts.offload(jnp.matmul, "p150"))(*operands).ops
    by_pages = ts.offload(lambda a, b: ts.matmul(a, b, in0_block_w=1), "p150")
    assert "in0_block_w=29" in whole.config["program_config"]
    assert whole.cycles < ts.profile(by_pages)(*operands).cycles


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(i, marks=pytest.mark.slow) for i in range(1, 12))]
)
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", SIZED)
def test_more_work_is_never_much_cheaper_and_nothing_beats_the_roofline(name, device, seed):
    (fn, shapes, largest), rng = SIZED[name], np.random.default_rng([seed, len(name)])
    sizes, dtype, before = (
        rng.integers(np.divide(largest, 4), largest),
        ts.device(device).dtypes[1],
        0,
    )
    # At LoFi, ttnn's attention hangs on some lengths unless it takes the smallest chunks.
    fidelity = "HiFi2" if name == "attention" else "LoFi"
    for _ in range(4):
        args = [shaped(*map(int, shape), dtype=dtype) for shape in shapes(*sizes)]
        report = ts.profile(ts.offload(fn, math_fidelity=fidelity), device)(*args)
        assert report.cycles > 0.8 * before, sizes
        operations, moved = peaks(report.device)
        arrays = (*args, jax.eval_shape(fn, *args))
        assert device == "bow" or report.cycles > sum(2 * x.size for x in arrays) / moved
        flops = jax.jit(fn).lower(*(shaped(*x.shape) for x in args)).cost_analysis()["flops"]
        assert report.cycles > flops / operations
        before, axis = max(before, report.cycles), rng.integers(len(sizes))
        sizes[axis] += rng.choice([1, max(sizes[axis] // 8, 1)])
