"""Row kernels' activations, slices, iota and integers."""

import functools
import math
import pathlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import tessella as ts
from tessella import rows
from tessella.testing import assert_same_bits

from support import (
    FAMILIES,
    HALF,
    STRATEGIES,
    assert_close,
    jit_pulled_back,
    mesh_of,
    normal,
    only_op,
    pulled_back,
    shaped,
    sharded,
)

pytestmark = pytest.mark.both_backends
on_both_chips = pytest.mark.parametrize("device", FAMILIES)

ACTIVATIONS = {
    "sigmoid": (rows.sigmoid, jax.nn.sigmoid),
    "tanh": (rows.tanh, jnp.tanh),
    "sqrt": (lambda x: rows.sqrt(x * x + 1), lambda x: jnp.sqrt(x * x + 1)),
    "silu": (rows.silu, jax.nn.silu),
    "gelu_tanh": (rows.gelu, jax.nn.gelu),
    "gelu": tuple(functools.partial(f, approximate=False) for f in (rows.gelu, jax.nn.gelu)),
}


@rows.kernel
def activations(x):
    return [own(x) for own, _ in ACTIVATIONS.values()]


@rows.kernel
def cross_entropy(logits, labels):
    logits = logits - rows.stop_gradient(rows.max(logits))
    picked = rows.sum(rows.where(rows.iota(logits) == labels, logits, 0))
    return rows.log(rows.sum(rows.exp(logits))) - picked


def optax_cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels[..., 0])[..., None]


def gated(silu, x):
    n = x.shape[-1] // 2
    return silu(x[..., :n]) * x[..., n:]


swiglu = rows.kernel(lambda x: gated(rows.silu, x))
jax_swiglu = functools.partial(gated, jax.nn.silu)


def labels_for(*shape):
    return np.random.default_rng(3).integers(0, shape[-1], (*shape[:-1], 1), np.int32)


def assert_on_every_road(kernel, expected, *args, device, strategies=STRATEGIES):
    compiled = pulled_back(functools.partial(kernel, device=device), *args)
    assert_close(compiled, jit_pulled_back(expected, *args))
    for strategy in strategies:
        run = functools.partial(kernel, device=device, strategy=strategy, interpret=True)
        assert_same_bits(pulled_back(run, *args), compiled)


@on_both_chips
@pytest.mark.extended
def test_activations_and_their_gradients(device):
    def expected(x):
        return [jaxs(x) for _, jaxs in ACTIVATIONS.values()]

    x = 3 * normal(5, 70)
    assert_on_every_road(activations, expected, x, device=device, strategies=["rows"])


@pytest.mark.parametrize("name", ["gelu", "gelu_tanh"])
@pytest.mark.extended
@pytest.mark.unoptimised
def test_a_second_derivative_of_an_activation(name):
    own, jaxs = ACTIVATIONS[name]
    second = (jax.hessian(lambda x, f=f: f(x).sum()) for f in (rows.kernel(own), jaxs))
    assert_close(*(jax.jit(f)(2 * normal(6)) for f in second))


def test_the_activations_units_in_the_last_place():
    x = np.float32([*np.linspace(-3, 20, 20_001), *np.geomspace(1e-30, 1, 1000)])
    wide = np.float64(x)

    def sigmoid(x):
        return 1 / (1 + np.exp(-x))

    bent = math.sqrt(8 / math.pi) * (wide + 0.044715 * wide**3)
    gates = sigmoid(wide), sigmoid(bent), np.vectorize(math.erfc)(-wide / math.sqrt(2)) / 2
    exact = sigmoid(wide), np.tanh(wide), np.sqrt(wide * wide + 1), *(wide * g for g in gates)
    for got, wanted, ulps in zip(activations(x), exact, (2, 2, 1, 3, 16, 16), strict=True):
        np.testing.assert_array_max_ulp(got, np.float32(wanted), ulps)


@on_both_chips
@pytest.mark.both_jax
def test_activations_of_special_values(device):
    x = np.float32(
        [np.nan, np.inf, -np.inf, 0, -0.0, 1e-40, -1e-40, 3e38, -3e38, -87.5, -13, 2e-38]
    )
    kernel = rows.kernel(lambda x: [rows.sqrt(x), *activations.__wrapped__(x)])
    compiled = kernel(x, device=device)
    assert_same_bits(compiled, kernel(x, device=device, interpret=True))
    assert_close(
        compiled, [jnp.sqrt(x), *(f(jnp.asarray(x)) for _, f in ACTIVATIONS.values())], 1e-6
    )


@pytest.mark.parametrize("name", ["sigmoid", "tanh", "silu", "gelu", "gelu_tanh"])
def test_in_the_library_design_an_activation_costs_what_the_chips_own_does(name):
    options = {"device": "p150", "strategy": "rows", "sfpu_broadcast": True}
    one, other = (
        only_op(rows.kernel(f), shaped(32, 32), **options).cycles
        for f in (ACTIVATIONS[name][0], rows.sqrt)
    )
    costs = ts.device("p150")._costs
    assert one - other == int(getattr(costs, f"sfpu_{name}")) - int(costs.sfpu_sqrt)


@on_both_chips
@pytest.mark.parametrize("width", [128, 140])
@pytest.mark.extended
def test_swiglu(device, width):
    assert_on_every_road(swiglu, jax_swiglu, normal(35, width), device=device)


@on_both_chips
@pytest.mark.extended
def test_cross_entropy(device):
    labels = labels_for(35, 170)
    own, expected = (
        functools.partial(f, labels=labels) for f in (cross_entropy, optax_cross_entropy)
    )
    assert_on_every_road(own, expected, normal(35, 170), device=device)


@pytest.mark.parametrize("sfpu_broadcast", [False, True])
@pytest.mark.extended
def test_a_team_that_has_many_bands_of_integers(sfpu_broadcast):
    x, labels = normal(130, 96), labels_for(130, 96)
    late = rows.kernel(lambda x, labels: (rows.max(x) * labels, labels + 1))
    options = {"device": ts.device("p150", grid=(3, 1)), "sfpu_broadcast": sfpu_broadcast}
    for kernel in (cross_entropy, late):
        split = kernel(x, labels, strategy="split", interpret=True, **options)
        assert_same_bits(split, kernel(x, labels))


def cut_up(total, iota, x, y, gamma, bias):
    """Slices that overlap, leave gaps and are sliced again, of every kind of operand."""
    h = x * gamma + bias + iota(x) / 64
    z = (h[:, 3:][:, :32] - h[:, 4:36]) * x[..., -32:] + y[..., 32:64] * iota(x[:, 5:37])
    return z * total(z * z) / 4096, total(x[:, 32:64])


@on_both_chips
@pytest.mark.extended
def test_slices_of_anything(device):
    def expected(x, y, gamma, bias):
        total = functools.partial(jnp.sum, axis=-1, keepdims=True)
        iota = lambda x: jnp.arange(x.shape[-1], dtype=x.dtype)[None]
        return cut_up(total, iota, x, y, gamma[None], bias)

    kernel = rows.kernel(lambda x, y, g, b: cut_up(rows.sum, rows.iota, x, y, g, b))
    args = normal(3, 75), normal(3, 96, seed=1), normal(75, seed=2), normal(3, 1, seed=3)
    assert_on_every_road(kernel, expected, *(each / 8 for each in args), device=device)


@pytest.mark.parametrize("count", [32, 256, 1024])
def test_swiglu_uses_as_many_cores_fused_as_unfused(count):
    fused, unfused = (
        only_op(swiglu, shaped(count, 8192), strategy=s) for s in ("stream", "unfused")
    )
    assert fused.num_tiles == unfused.num_tiles
    assert fused.cycles < unfused.cycles


def test_a_slice_is_read_in_place_and_its_gradient_written_whole():
    def step(x):
        y, pull_back = jax.vjp(swiglu, x)
        return pull_back(y)

    x = shaped(64, 256)
    assert {e.primitive.name for e in jax.make_jaxpr(step)(x).eqns} == {"row_kernel"}
    quarter = rows.kernel(lambda x: x[..., 64:128] * 2)
    assert only_op(quarter, x).bytes_moved == 2 * 64 * 64 * 4
    off_a_page = rows.kernel(lambda x: x[..., 65:129] * 2)
    assert only_op(off_a_page, x).cycles > only_op(quarter, x).cycles


@on_both_chips
@pytest.mark.parametrize("interpret", [False, True])
@pytest.mark.extended
def test_integers_are_exact_beside_halves(device, interpret):
    labels = np.int32([[50_000], [50_001], [0], [50_256]])
    x = np.zeros((4, 50_257), jnp.dtype(HALF[device]))
    np.put_along_axis(x, labels, 7, -1)

    @rows.kernel
    def pick(x, labels):
        column = rows.iota(x)
        argmax = rows.max(rows.where(x == rows.max(x), column, -1))
        return rows.sum(rows.where(column == labels, x, 0)), argmax

    picked, argmax = pick(x, labels, device=device, interpret=interpret)
    assert_same_bits((picked, argmax), (np.full((4, 1), 7, x.dtype), np.float32(labels)))


@on_both_chips
@pytest.mark.parametrize(
    ("shape", "dtype"), [((), "int8"), ((40,), "uint16"), ((2, 3, 40), "int32"), ((3, 1), "uint32")]
)
@pytest.mark.extended
def test_integers_of_any_shape_and_type(device, shape, dtype):
    n = np.random.default_rng(0).integers(0, 40, shape, dtype)
    kernel = rows.kernel(lambda x, n: rows.where(rows.iota(x) < n, x * n, 0))

    def expected(x):
        full = np.broadcast_to(np.float32(n), x.shape)
        return jnp.where(np.arange(40) < full, x * full, 0)

    assert_on_every_road(functools.partial(kernel, n=n), expected, normal(2, 3, 40), device=device)


@pytest.mark.parametrize("interpret", [False, True])
def test_a_traced_integer_that_is_too_large_gives_nan(interpret):
    same = jax.jit(functools.partial(rows.kernel(lambda x, a, b: a == b), interpret=interpret))
    a = np.uint32([[2**24 - 1], [2**24 + 1], [2**32 - 1], [2**24 - 2]])
    b = np.int32([[2**24 - 1], [2**24], [-1], [2**24 - 1]])
    np.testing.assert_array_equal(same(normal(4, 8), a, b)[:, 0], [1, np.nan, np.nan, 0])


@pytest.mark.extended
@pytest.mark.unoptimised
def test_transformations():
    x, labels = normal(4, 3, 64), labels_for(4, 3, 32)

    def own(x, labels):
        return cross_entropy(swiglu(x), labels)

    def expected(x, labels):
        return optax_cross_entropy(jax_swiglu(x), labels)

    wanted = jit_pulled_back(expected, x, labels)
    mapped = jax.shard_map(own, mesh=mesh_of(d=2), in_specs=jax.P("d"), out_specs=jax.P("d"))
    for f in (jax.vmap(jax.vmap(own)), mapped, ts.offload(own, "n150")):
        got = jit_pulled_back(f, x, labels)
        assert_close((got[0], got[1][0]), (wanted[0], wanted[1][0]))
    second = (jax.hessian(lambda x, f=f: f(x, labels[0, 0])[0]) for f in (own, expected))
    assert_close(*(jax.jit(f)(x[0, 0]) for f in second))
    twice = (
        jax.grad(lambda x, f=f: jax.grad(lambda x: f(x).sum())(x).var())
        for f in (swiglu, jax_swiglu)
    )
    assert_close(*(jax.jit(f)(x[0, 0]) for f in twice), 1e-6)


@pytest.mark.extended
@pytest.mark.unoptimised
def test_rows_that_a_mesh_cuts():
    x, labels, mesh = normal(4, 64), labels_for(4, 64), mesh_of(jax.sharding.AxisType.Explicit, d=2)
    for spec in (jax.P("d"), jax.P(None, "d")):
        cut = jax.device_put(x, jax.NamedSharding(mesh, spec))
        for f in (swiglu, functools.partial(cross_entropy, labels=labels)):
            step = jax.jit(jax.value_and_grad(lambda x, f=f: f(x).sum()))
            with jax.set_mesh(mesh):
                got = step(cut)
            assert_close(got, step(x))


@on_both_chips
@pytest.mark.parametrize("width", [64, 80])
@pytest.mark.extended
@pytest.mark.unoptimised
def test_on_tiles(device, width):
    x, labels = normal(3, 4, width), labels_for(3, 4, width // 2)
    place = functools.partial(ts.tile_put_sharded, tiles=(5, 2, 5), device=device)

    def loss(x, labels, **options):
        return cross_entropy(swiglu(x, **options), labels, **options)

    got = pulled_back(functools.partial(loss, labels=place(labels), interpret=True), place(x))
    ts.testing.assert_placement(got[0], tiles=(5, 2, 5), device=device)
    wanted = pulled_back(functools.partial(loss, labels=labels, device=device), x)
    assert_same_bits(jax.tree.leaves(got), jax.tree.leaves(wanted))


@pytest.mark.parametrize("layout", ["height", "width"])
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.extended
@pytest.mark.unoptimised
def test_on_a_grid(layout, strategy):
    x = normal(128, 128)
    placed = ts.grid_put(x, sharded(x.shape, layout, 4))
    for f in (swiglu, functools.partial(cross_entropy, labels=labels_for(128, 128))):
        got = pulled_back(functools.partial(f, strategy=strategy, interpret=True), placed)
        assert_same_bits(jax.tree.leaves(got), jax.tree.leaves(pulled_back(f, x)))


@pytest.mark.both_jax
def test_export():
    def loss(x, labels):
        return cross_entropy(swiglu(x), labels)

    args = normal(4, 80), labels_for(4, 40)
    exported = jax.export.deserialize(jax.export.export(jax.jit(loss))(*args).serialize())
    assert_same_bits(exported.call(*args), loss(*args))
    assert ts.profile(exported.call)(*args).cycles == ts.profile(loss)(*args).cycles
    batch, width = jax.export.symbolic_shape("batch, width")
    labels = shaped(batch, 1, dtype="int32")
    for f, x in ((loss, shaped(batch, 80)), (cross_entropy, shaped(batch, width))):
        assert_same_bits(jax.export.export(jax.jit(f))(x, labels).call(*args), f(*args))
    with pytest.raises(ts.UnsupportedError, match="symbol width; export with a fixed"):
        jax.export.export(jax.jit(rows.kernel(lambda x: x[..., :4])))(shaped(4, width))


def test_no_rows():
    y, (gradient,) = pulled_back(swiglu, normal(0, 64))
    assert (y.shape, gradient.shape) == ((0, 32), (0, 64))
    assert cross_entropy(normal(0, 64), labels_for(0, 64)).shape == (0, 1)


@pytest.mark.parametrize(
    ("fn", "others", "message"),
    [
        (lambda x: x[..., 3], (), r"indexed with \(Ellipsis, 3\).*rows.iota"),
        (lambda x: x[:2, :4], (), "take a slice"),
        (lambda x: x[..., ::2], (), "step 2"),
        (lambda x: x[..., 9:], (), "9:None of a row of width 8 is empty"),
        (lambda x: x[..., : x.shape[-1] / 2], (), r"\(None, 4.0\); use Python integers"),
        (lambda x, n: x[..., :n], (np.int32(3),), "use Python integers"),
        (lambda x: x[..., :3] * x[..., 3:], (), "width 3 and a slice has width 5"),
        (lambda x: x[..., :4] / rows.sum(x), (), "widths 4 and 8"),
        (lambda x: (x, x[..., :4]), (), "widths 4 and 8"),
        (lambda x: rows.sum(x)[..., :1], (), "no columns to slice"),
        (lambda x: rows.iota(rows.sum(x)), (), "a row to count along"),
        (lambda x, y: y, (normal(8, 9),), r"y has shape \(8, 9\)"),
        (lambda x, n: x * n, (np.arange(3),), r"n has shape \(3,\).*\[..., None\]"),
        (lambda x, n: x * n, (np.arange(8),), r"n\[..., None\].*n\[None\]"),
        (lambda x, n: x * n, (np.int32(2**24),), "n holds 16,777,216"),
        (lambda x, n: x * n, (np.int64([-(2**32)]),), "n holds -4,294,967,296"),
        (lambda x: rows.gelu(x, "tanh"), (), "approximate"),
    ],
)
def test_refused(fn, others, message):
    with pytest.raises(ts.TessellaError, match=message):
        rows.kernel(fn)(normal(8, 8), *others)


@pytest.mark.parametrize("device", ["n150", "p150", "bow"])
def test_the_documented_cycles(device):
    page = (pathlib.Path(__file__).parent.parent / "docs/kernels.md").read_text()
    (line,) = re.findall(rf"^\| {device} \|(.*)\|$", page, re.MULTILINE)
    logits, labels = shaped(4096, 8192), shaped(4096, 1, dtype="int32")
    cycles = [
        only_op(*call, device=device, strategy=strategy).cycles
        for call in ((cross_entropy, logits, labels), (swiglu, logits))
        for strategy in ("auto", "unfused")
    ]
    assert line.split("|") == [f" {each:,} " for each in cycles]
