"""Random nestings of JAX's transformations have the count of a walk over their jaxpr.

Tessella counts from StableHLO, so the walk shares nothing with it but single kernels' prices.
"""

import random

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.interpreters import partial_eval

import tessella as ts

from support import FAMILIES, normal, only_op

pytestmark = [pytest.mark.both_jax, pytest.mark.unoptimised]

KERNELS = (
    lambda x, flag: ts.layer_norm(x),
    lambda x, flag: ts.rms_norm(x),
    lambda x, flag: ts.residual_layer_norm(x, jnp.sin(x))[1],
)


def nesting(choose, depth, may_grad=True):
    if not depth:
        return choose.choice(KERNELS)
    kind = choose.choice(["scan", "cond", "vmap", "remat", "jit", "then", *["grad"] * 2 * may_grad])
    f, g = (nesting(choose, d, may_grad and kind != "grad") for d in (depth - 1, depth // 2))
    trips = choose.randint(1, 3)
    return {
        "scan": lambda x, flag: lax.scan(lambda c, _: (f(c, flag), None), x, length=trips)[0],
        "cond": lambda x, flag: lax.cond(flag, f, g, x, flag),
        "vmap": lambda x, flag: jax.vmap(f, (0, None))(jnp.stack([x, 2 * x]), flag).sum(0),
        "grad": jax.grad(lambda x, flag: jnp.sin(f(x, flag)).sum()),
        "remat": jax.checkpoint(f),
        "jit": jax.jit(f),
        "then": lambda x, flag: g(f(x, flag), flag),
    }[kind]


def launches(jaxpr, flag):
    for equation in jaxpr.eqns:
        primitive, params = equation.primitive, equation.params
        if "norm" in primitive.name:
            shapes = [jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in equation.invars]
            yield only_op(lambda *xs, p=primitive, k=params: p.bind(*xs, **k), *shapes).cycles
        elif primitive.name == "cond":
            yield from launches(params["branches"][flag].jaxpr, flag)
        else:
            for inner in jax.extend.core.jaxprs_in_params(params):
                yield from list(launches(inner, flag)) * params.get("length", 1)


@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(8, 16))]
)
@pytest.mark.extended
def test_a_random_nesting(seed):
    choose = random.Random(seed)
    fn, flag, x = nesting(choose, 3), choose.random() < 0.5, normal(4, 32)
    with ts.default_device(choose.choice(FAMILIES)) as chip:
        jaxpr = jax.make_jaxpr(fn)(x, np.bool(flag)).jaxpr
        each = list(launches(partial_eval.dce_jaxpr(jaxpr, [True])[0], flag))
        report = ts.profile(fn)(x, np.array(flag))
    assert sorted(op.cycles for op in report.ops) == sorted(each)
    assert report.cycles == sum(each) + chip._costs.launch_gap * (len(each) - 1)
