"""Runs a function with each offloaded call's plan in place of that call."""

import functools

import equinox as eqx
import jax
import numpy as np
from jax.extend.core import ClosedJaxpr
from jax.interpreters import partial_eval

import tessella as ts
from tessella.compiler.plan._evaluating import evaluate
from tessella.core._scope import settings_of
from tessella.core.graph._widened import bound, run


def plan_of(fn, *args, device="n150", **options):
    """Returns the plan, which conftest.py has had verified."""
    return ts.profile(ts.offload(fn, device, **options), device)(*args).plan


def by_plans(fn, *args, is_exact=False, change=lambda plan: plan):
    """Returns the leaves of `fn(*args)`, where `fn` calls offloaded functions or differentiates."""
    arrays, others = eqx.partition(args, eqx.is_array)
    closed = jax.make_jaxpr(lambda arrays: fn(*eqx.combine(arrays, others)))(arrays)
    wanted = [True] * len(closed.out_avals)
    pruned, _ = partial_eval.dce_jaxpr(closed.jaxpr, wanted, instantiate=True)
    plans = []

    def bind(eqn, *operands):
        if not settings_of(eqn.params.get("name", "")):
            return bound(eqn, *operands)
        operands = list(map(jax.numpy.asarray, operands))
        plans.append(change(ts.profile(functools.partial(bound, eqn))(*operands).plan))
        # JAX may pass a function the constants that it closes over, before its own operands.
        constants = eqn.params["jaxpr"].consts[: len(plans[-1].arguments) - len(operands)]
        return evaluate(plans[-1], *constants, *operands, is_exact=is_exact)

    results = run(ClosedJaxpr(pruned, closed.consts), jax.tree.leaves(arrays), bind)
    assert plans
    return results


def assert_has_the_chips_bits(fn, *args, device="n150", transform=lambda fn: fn, **options):
    offloaded = transform(ts.offload(fn, device, values="chip", **options))
    wanted = jax.tree.leaves(eqx.filter_jit(offloaded)(*args))
    ts.testing.assert_same_bits(by_plans(offloaded, *args), wanted)


def assert_is_jaxs_function(
    fn, *args, device="n150", transform=lambda fn: fn, tolerance=1e-4, **options
):
    found = by_plans(transform(ts.offload(fn, device, **options)), *args, is_exact=True)
    expected = jax.tree.leaves(eqx.filter_jit(transform(fn))(*args))
    for got, wanted in zip(found, expected, strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        got, wanted = np.float32(got), np.float32(wanted)
        scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance * scale)


def gradient(fn):
    """Returns the gradient of a weighted sum of all results, for every array of floats."""

    def loss(args):
        leaves = filter(eqx.is_inexact_array, jax.tree.leaves(fn(*args)))
        weighted = (y * np.cos(np.arange(y.size)).reshape(y.shape).astype(y.dtype) for y in leaves)
        return sum(y.astype("float32").sum() for y in weighted)

    return lambda *args: eqx.filter_grad(loss)(args)
