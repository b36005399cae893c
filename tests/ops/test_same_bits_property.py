"""Every strategy, compiled or interpreted, gives the same bits for any call."""

import functools

import hypothesis
import jax
import pytest
from hypothesis import strategies as st

import tessella as ts

from support import STRATEGIES, assert_strategies_share_a_program, normal, pulled_back, sharded

pytestmark = [pytest.mark.extended, pytest.mark.both_backends]

DEVICES = [ts.device("p150"), ts.device("n150", grid=(3, 2)), ts.device("bow"), ts.device("gc2")]


@st.composite
def calls(draw):
    name = draw(
        st.sampled_from(["residual_layer_norm", "layer_norm", "residual_rms_norm", "rms_norm"])
    )
    device = draw(st.sampled_from(DEVICES))
    width = draw(st.sampled_from([1, 32, 33, 64, 256]) | st.integers(2, 400))
    rows = st.integers(1, 70 if device.grid else 6)
    shape = (*draw(st.lists(st.integers(1, 2), max_size=1)), draw(rows), width)
    seed, dtype = draw(st.integers(0, 99)), draw(st.sampled_from(device.dtypes[:2]))

    flags = ["zero_centered_gamma", "lean", "sfpu_broadcast"]
    flags += ["transpose_residual", "write_h"] if "residual" in name else []
    options = {flag: draw(st.booleans()) for flag in flags} | {"device": device}
    pages = 3 * -(-width // 32) + draw(st.integers(1, 3))
    options |= draw(st.sampled_from([{}, {"transpose_out": True}, {"kcat_pages": pages}]))

    parameters = ["gamma", *["beta"] * ("layer" in name), *["gate"] * ("residual" in name)]
    shapes = {each: (width,) for each in parameters if draw(st.booleans())} | {"x": shape}
    if "residual" in name:
        turned = (*shape[:-2], width, shape[-2])
        shapes["residual"] = turned if options["transpose_residual"] else shape
    operands = {
        n: normal(*s, seed=seed + i, dtype=dtype) for i, (n, s) in enumerate(shapes.items())
    }
    if device.grid and (layout := draw(st.sampled_from([None, "height", "width", "block"]))):
        config = sharded(shape, layout, draw(st.integers(1, 3)), 2)
        operands["x"] = ts.grid_put(operands["x"], config, device=device)
    return functools.partial(getattr(ts, name), **options), operands


def check(call, transform):
    op, operands = call

    def transformed(operands, **road):
        return transform(lambda given: op(**given, **road), operands)

    def run(**road):
        return jax.jit(functools.partial(transformed, **road))(operands)

    assert_strategies_share_a_program(transformed, operands)
    interpreted = (run(strategy=strategy, interpret=True) for strategy in STRATEGIES)
    ts.testing.assert_same_bits(run(strategy="rows"), *interpreted)


def check_some(count, seed, transform):
    @hypothesis.seed(seed)
    @hypothesis.settings(max_examples=count, database=None, deadline=None)
    @hypothesis.given(calls())
    def check_one(call):
        check(call, transform)

    check_one()


@pytest.mark.parametrize("count", [4, pytest.param(25, marks=pytest.mark.slow)])
def test_forward(count):
    check_some(count, 3, lambda fn, operands: fn(operands))


@pytest.mark.parametrize("count", [2, pytest.param(10, marks=pytest.mark.slow)])
def test_backward(count):
    check_some(count, 4, lambda fn, operands: pulled_back(fn, operands)[1])
