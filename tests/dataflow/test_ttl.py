"""Kernels in tt-lang: their values, their cycles, and JAX's transformations of them."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

import tessella as ts
from tessella import compat, ttl
from tessella.testing import assert_same_bits

import ttl_kernels
from support import assert_close, normal, relative_error, shaped

pytestmark = pytest.mark.unoptimised
X, Y = normal(64, 64), normal(64, 64, seed=1)


def computed(expression, *inputs, outputs=1, out_shape=None, **options):
    operation = ttl_kernels.of_whole_arrays(ttl, expression, **options)
    return ttl.call(operation, out_shape or [inputs[0]] * outputs)(*inputs)


def product(a, b):
    return computed(lambda a, b: [a * b], a, b)[0]


def stock_matmul(grid, depth, a, b, **options):
    config = ts.MatmulMultiCoreReuseMultiCastProgramConfig(
        compute_with_storage_grid_size=grid,
        in0_block_w=depth,
        per_core_M=len(a) // 32 // grid[1],
        per_core_N=b.shape[1] // 32 // grid[0],
    )
    return ts.matmul(
        a, b, program_config=config, math_fidelity="HiFi4", packer_l1_acc=False, **options
    )


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_multicast_matmul_has_the_stock_kernels_bits(dtype):
    a, b = normal(128, 192, dtype=dtype), normal(192, 96, seed=1, dtype=dtype)
    own = ttl.call(ttl_kernels.multicast_matmul(ttl, (3, 2), 2), shaped(128, 96, dtype=dtype))
    assert_same_bits(own(a, b), stock_matmul((3, 2), 2, a, b, fp32_accumulate=dtype == "float32"))


@pytest.mark.parametrize("device", ["n150", "p150"])
def test_it_comes_within_a_quarter_of_the_stock_kernels_cycles(device):
    x = shaped(1024, 1024, dtype="bfloat16")
    own = ts.profile(ttl.call(ttl_kernels.multicast_matmul(ttl, (8, 8), 4), x), device)(x, x)
    stock = ts.profile(functools.partial(stock_matmul, (8, 8), 4), device)(x, x)
    assert own.cycles == pytest.approx(stock.cycles, rel=0.25)
    (op,) = own.ops
    assert (op.name, op.num_tiles, op.bits, op.basis) == ("matmul", 64, "modelled", "extrapolated")
    assert (op.peak_tile_bytes, op.bytes_moved) == (8 * 16 * 2048, 3 * 2**21)


def softplus(x):
    return np.where(2 * x > 1, x, np.log1p(np.exp(2 * x)) / 2)


def elu(x, alpha):
    return np.where(x > 0, x, alpha * np.expm1(x))


UNARY = {
    **{n: getattr(np, n) for n in ("abs", "exp", "exp2", "expm1", "log", "sqrt", "square")},
    **{n: getattr(np, n) for n in ("tan", "tanh", "sin", "cos")},
    **{n: getattr(np, n) for n in ("floor", "ceil", "trunc", "sign", "signbit")},
    **{f"a{n}": getattr(np, f"arc{n}") for n in ("tan", "tanh", "sin", "sinh", "cos", "cosh")},
    "neg": np.negative,
    "logp1": np.log1p,
    "rsqrt": lambda x: x**-0.5,
    "recip": np.reciprocal,
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": scipy.special.expit,
    "gelu": lambda x: x * scipy.special.ndtr(x),
    "silu": lambda x: x * scipy.special.expit(x),
    "softsign": lambda x: x / (1 + abs(x)),
    "hardsigmoid": lambda x: np.clip(x / 6 + 0.5, 0, 1),
    "selu": lambda x: 1.050700987 * elu(x, 1.673263242),
    "frac": lambda x: np.modf(x)[0],
}
M, B = ttl.math, ttl.block
OTHERS = [
    (lambda x, y: M.rsub(x, 3), lambda x, y: 3 - x),
    (lambda x, y: M.relu_max(x, 1), lambda x, y: np.clip(x, 0, 1)),
    (lambda x, y: M.relu_min(x, lower_limit=1), lambda x, y: np.maximum(x, 1)),
    (
        lambda x, y: M.leaky_relu(x, 0.1) + M.prelu(y, 2),
        lambda x, y: np.maximum(x, x / 10) + np.minimum(y, 2 * y),
    ),
    (lambda x, y: M.elu(x, 2) + M.celu(y, 2, 0.5), lambda x, y: elu(x, 2) + 2 * elu(y / 2, 1)),
    (lambda x, y: M.softplus(x, 2, 0.5, 1), lambda x, y: softplus(x)),
    (
        lambda x, y: M.hardtanh(x, -1, 2) - M.clamp(y, 0, 1),
        lambda x, y: np.clip(x, -1, 2) - np.clip(y, 0, 1),
    ),
    (lambda x, y: M.threshold(x, 1, 7), lambda x, y: np.where(x > 1, 7, x)),
    (lambda x, y: M.round(x, 1), lambda x, y: np.round(x, 1)),
    (lambda x, y: M.max(x, y) / M.min(x, y), lambda x, y: np.maximum(x, y) / np.minimum(x, y)),
    (lambda x, y: M.eq(x, abs(x)) + M.ne(y, -abs(y)), lambda x, y: 1.0 * (x >= 0) + (y > 0)),
    (lambda x, y: x // y, np.floor_divide),
    (lambda x, y: x % y, np.mod),
    (lambda x, y: 2 + abs(x) ** y - y**3, lambda x, y: 2 + abs(x) ** y - y**3),
    (lambda x, y: B.mask(x, M.gt(x, y)), lambda x, y: np.where(x > y, 0, x)),
    (lambda x, y: B.mask_posinf(x, M.lt(x, y)), lambda x, y: np.where(x < y, np.inf, x)),
    (lambda x, y: B.where(M.round(x), x, y), lambda x, y: np.where(np.round(x) == 1, x, y)),
    (lambda x, y: B.squeeze(B.unsqueeze(B.transpose(x), [0, -1]), [0, 3]), lambda x, y: x.T),
]


@pytest.mark.extended
@pytest.mark.parametrize("half", [slice(26), slice(26, None)])  # since a core has 32 buffers
def test_every_function_of_elements_in_float32(half):
    def everything(x, y):
        return [*(getattr(M, name)(x) for name in UNARY), *(f(x, y) for f, _ in OTHERS)][half]

    with np.errstate(all="ignore"):
        x, y = np.float64(X), np.float64(Y)
        wanted = [*(f(x) for f in UNARY.values()), *(f(x, y) for _, f in OTHERS)][half]
    for place, found in enumerate(computed(everything, X, Y, outputs=len(wanted))):
        np.testing.assert_allclose(found, wanted[place], 1e-4, 1e-4, err_msg=str(place))


def test_in_bfloat16_a_kernel_has_the_bits_of_ttnns_calls():
    x, y = X.astype(jnp.bfloat16), Y.astype(jnp.bfloat16)
    found = computed(lambda x, y: [M.exp(x), x + y], x, y, outputs=2)
    stock = ts.offload(lambda x, y: [jnp.exp(x), x + y], values="chip")(x, y)
    assert_same_bits(found, stock)


def test_reductions_broadcasts_and_products_of_three_axes():
    x = normal(2, 64, 96)

    def expression(x):
        sums = M.reduce_sum(x, [-1], (2, 2, 1)), M.reduce_sum(x, [0, 1], (1, 1, 3))
        largest = B.broadcast(M.reduce_max(x, [1, 2], (2, 1, 1)), [1, 2], x.shape)
        return *sums, largest, x @ B.fill(0.5, (3, 1))

    shapes = shaped(2, 64, 32), shaped(1, 32, 96), x, shaped(2, 64, 32)
    rows, columns, largest, halves = computed(expression, x, out_shape=shapes)
    assert relative_error(rows[..., 0], x.sum(2)) < 2e-3 and not rows[..., 1:].any()
    assert relative_error(columns[0, 0], x.sum((0, 1))) < 2e-3 and not columns[0, 1:].any()
    assert relative_error(largest, np.broadcast_to(x.max((1, 2), keepdims=True), x.shape)) < 2e-3
    assert relative_error(halves[..., 7], x.sum(2) / 2) < 2e-3


def test_ragged_arrays_are_padded_and_placed_ones_keep_their_format():
    x = ts.grid_put(normal(40, 50), ts.L1_MEMORY_CONFIG, ts.bfloat8_b)
    like = ts.grid_put(shaped(40, 50), ts.DRAM_MEMORY_CONFIG, ts.bfloat4_b)
    same, narrow, plain = computed(lambda x: [x] * 3, x, out_shape=[x, like, shaped(40, 50)])
    assert (same.memory_config, same.data_format) == (ts.L1_MEMORY_CONFIG, ts.bfloat8_b)
    assert_same_bits([same.array, plain], [x.array + 0] * 2)
    assert_same_bits(narrow.array, ts.grid_put(x, ts.DRAM_MEMORY_CONFIG, ts.bfloat4_b).array)


def test_a_token_through_a_pipe_orders_a_write_and_a_read():
    x = normal(32, 96)
    scratch, y = ttl.call(ttl_kernels.relay(ttl, 3), (x, shaped(64, 96)))(x)
    assert_same_bits([scratch, y], [2 * x, np.tile(np.roll(2 * x, 32, 1), (2, 1))])


@pytest.mark.both_jax
def test_under_jit_vmap_and_custom_vjp():
    fn = jax.custom_vjp(product)
    fn.defvjp(lambda *xs: (product(*xs), xs), lambda xs, g: (product(g, xs[1]), product(g, xs[0])))
    step = jax.vmap(jax.value_and_grad(lambda x, y: fn(x, y).sum(), (0, 1)), (0, None))
    values, gradients = jax.jit(step)(np.stack([X, Y]), Y)
    assert_close(
        [values, *gradients],
        [np.float32([(X * Y).sum(), (Y * Y).sum()]), np.stack([Y, Y]), np.stack([X, Y])],
    )
    assert len(ts.profile(step)(shaped(2, 64, 64), Y).ops) == 5  # the members share one
    with pytest.raises(ts.UnsupportedError, match="custom_vjp"):
        jax.grad(lambda x: product(x, Y).sum())(X)


def test_it_has_cycles_and_a_trace_alone_and_inside_offload(tmp_path):
    alone = ts.profile(product)(X, Y)
    assert ts.elapsed(ts.measure(product)(X, Y)[1]).max() == alone.cycles
    alone.save_trace(tmp_path / "trace.json")
    trace = json.dumps(json.loads((tmp_path / "trace.json").read_text()))
    assert all(name in trace for name in ("read tensors[0]", "wait for", "write tensors[2]"))

    model = ts.offload(lambda w, x: jnp.tanh(product(x @ w, x)), optimize=True)
    ops = {op.name: op for op in ts.profile(model)(Y, X).ops}
    assert list(ops) == ["matmul", "whole", "tanh"] and ops["whole"].cycles == alone.cycles
    assert_close(model(Y, X), np.tanh(X @ Y * X))
    narrow = ts.offload(model.__wrapped__, policy=ts.Policy(activations="bfloat16"))
    assert relative_error(narrow(Y, X), np.tanh(X @ Y * X)) < 0.05
    assert "whole" in [op.name for op in ts.profile(narrow)(Y, X).ops]
    with pytest.raises(ts.UnsupportedError, match="whole"):
        ts.port(model, tmp_path / "port")(Y, X)


def test_a_wait_for_a_pipe_costs_what_its_distance_does():
    def cycles(column):
        @ttl.operation()
        def send(x, y):
            pipe = ttl.Pipe((0, 0), (column, 0))
            net, dfb = ttl.PipeNet([pipe]), ttl.make_dataflow_buffer_like(x, (1, 1))

            @ttl.datamovement()
            def move():
                with dfb.reserve() as block:
                    source, target = (x, pipe) if net.is_src() else (pipe, y)
                    ttl.copy(source, block).wait()
                    ttl.copy(block, target).wait()

        (op,) = ts.profile(ttl.call(send, shaped(32, 32)), "p150")(shaped(32, 32)).ops
        assert op.num_tiles == 2  # the nodes that are on no net do not run
        return op.cycles

    assert cycles(5) - cycles(1) == 4 * ts.device("p150")._costs.noc_hop


def test_a_change_to_a_variable_that_the_threads_read_is_seen():
    factor = 2
    scaled = ttl.call(ttl_kernels.of_whole_arrays(ttl, lambda x: [x * B.fill(factor, x.shape)]), X)
    assert_same_bits(scaled(X), 2 * X)
    factor = 4
    assert_same_bits(scaled(X), 4 * X)


def test_install_makes_import_ttl_work_until_it_is_undone():
    with compat.install("ttl"):
        assert (__import__("ttl"), __import__("ttl.math").math) == (ttl, ttl.math)
    with pytest.raises(ModuleNotFoundError):
        __import__("ttl")


@pytest.mark.both_jax
def test_an_operation_without_inputs():
    def threes():
        return computed(lambda: [B.fill(3, (2, 2))], out_shape=[X])[0]

    assert_same_bits(threes(), np.full_like(X, 3))
    assert [op.name for op in ts.profile(threes)().ops] == ["whole"]


def test_the_work_of_computing_values_grows_only_as_the_kernel_does():
    def expression(x):
        wide = [abs(B.fill(-i, (1, 1))) for i in range(100)]
        return [functools.reduce(M.max, wide, x)]

    x = 100 * X[:32, :32]
    (equation,) = jax.make_jaxpr(lambda x: computed(expression, x))(x).eqns
    steps = equation.params["op"].recording.steps
    assert len(steps.kinds) == 4  # whatever the values that are filled in
    assert len(steps.order) * max(kind.targets[0].size for kind in steps.kinds) < 5 * 301
    assert_same_bits(computed(expression, x), [np.maximum(x, 99)])


def test_a_slice_has_a_shape_and_may_be_sliced_again():
    @ttl.operation(grid=(1, 1))
    def corner(x, y):
        band = x[1, 0:2]
        assert band.shape == (32, 64)
        dfb = ttl.make_dataflow_buffer_like(band, (1, 1))

        @ttl.datamovement()
        def move():
            with dfb.reserve() as block:
                ttl.copy(band[0, 1], block).wait()
                ttl.copy(block, y).wait()

    assert_same_bits(ttl.call(corner, shaped(32, 32))(X), X[32:, 32:])


def test_a_numpy_array_means_as_an_output_what_it_does_as_an_input():
    assert jax.eval_shape(lambda: product(np.float64(X), Y)).dtype == np.float32
