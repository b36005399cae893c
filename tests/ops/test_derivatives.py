import functools
import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from jax.test_util import check_grads

import tessella as ts

from support import FAMILIES, HALF, normal, slow_except

ARGS = (*normal(2, 3, 4, 40), *normal(3, 40, seed=1))


def gated(ops, **options):
    return lambda x, r, g, b, gate: ops.residual_layer_norm(x, r, g, b, gate=gate, **options)


def loss(fn, outputs=(0, 1)):
    def total(*args):
        results = jax.tree.leaves(fn(*args))
        return sum(jnp.sin(results[i].astype(np.float32)).sum() for i in outputs)

    return total


class DerivativeTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    @parameterized.parameters(*FAMILIES)
    @pytest.mark.unoptimised
    def test_gradients_match_the_reference(self, device):
        gradient = lambda ops: jax.grad(loss(gated(ops, device=device)), range(5))
        expected = jax.jit(gradient(ts.reference))(*ARGS)
        chex.assert_trees_all_close(self.variant(gradient(ts))(*ARGS), expected, atol=3e-5)

    @slow_except({"operand": 4, "outputs": (0,)})
    @parameterized.product(operand=(0, 1, 2, 3, 4), outputs=((0,), (1,)))
    @pytest.mark.extended
    @pytest.mark.unoptimised
    def test_each_operand_and_each_result_alone(self, operand, outputs):
        def derivatives(ops, **options):
            fn = lambda a: gated(ops, **options)(*ARGS[:operand], a, *ARGS[operand + 1 :])
            both = lambda a: (jax.grad(loss(fn, outputs))(a), jax.jvp(fn, (a,), (a[..., ::-1],))[1])
            return jax.jit(both)(ARGS[operand])

        compiled = derivatives(ts)
        chex.assert_trees_all_close(compiled, derivatives(ts.reference), atol=3e-5)
        for device, strategy in itertools.product(FAMILIES, ("rows", "unfused")):
            interpreted = derivatives(ts, device=device, strategy=strategy, interpret=True)
            chex.assert_trees_all_close(interpreted, compiled, atol=3e-5)

    @slow_except({"write_h": True, "gate": None}, {"write_h": False, "gate": 0.5})
    @parameterized.product(write_h=(True, False), gate=(None, 0.5))
    @pytest.mark.extended
    @pytest.mark.unoptimised
    def test_without_a_gate_or_with_a_scalar(self, write_h, gate):
        def gradient(ops):
            fn = lambda x, r, gate: ops.residual_layer_norm(x, r, gate=gate, write_h=write_h)
            return jax.jit(jax.grad(loss(fn, range(1 + write_h)), (0, 1, 2)))(*ARGS[:2], gate)

        chex.assert_trees_all_close(gradient(ts), gradient(ts.reference), atol=3e-5)

    @slow_except("bow")
    @parameterized.parameters(*FAMILIES)
    @pytest.mark.unoptimised
    @pytest.mark.extended
    def test_gradients_have_their_operands_dtypes(self, device):
        args = (ARGS[0].astype(jnp.dtype(HALF[device])), *ARGS[1:])
        got, wanted = (
            jax.jit(jax.grad(loss(gated(ops, device=device)), range(5)))(*args)
            for ops in (ts, ts.reference)
        )
        chex.assert_trees_all_equal_dtypes(got, args)
        wide = functools.partial(jax.tree.map, lambda a: a.astype(np.float32))
        chex.assert_trees_all_close(wide(got), wide(wanted), atol=0.05, rtol=0.02)

    @pytest.mark.both_jax
    def test_backward_is_one_kernel(self):
        report = ts.profile(jax.grad(loss(gated(ts)), range(5)))(*ARGS)
        names = [op.name for op in report.ops]
        self.assertEqual(names, ["residual_layer_norm", "residual_layer_norm_backward"])
        self.assertGreater(report.ops[1].cycles, report.ops[0].cycles)

    @slow_except(2)
    @parameterized.parameters(range(5))
    @pytest.mark.extended
    @pytest.mark.both_jax
    def test_a_discarded_gradient_is_neither_computed_nor_priced(self, kept):
        asked = jax.grad(loss(gated(ts)), kept)
        picked = lambda *args: jax.grad(loss(gated(ts)), range(5))(*args)[kept]
        self.assertEqual(ts.profile(picked)(*ARGS).ops, ts.profile(asked)(*ARGS).ops)
        ts.testing.assert_same_bits(jax.jit(picked)(*ARGS), jax.jit(asked)(*ARGS))

    @pytest.mark.extended
    @pytest.mark.unoptimised
    def test_second_order_against_finite_differences(self):
        args = tuple(jnp.asarray(a[..., :8]) for a in ARGS)
        check_grads(gated(ts), args, order=2, modes=("fwd", "rev"), atol=5e-2, rtol=5e-2, eps=1e-3)

    @slow_except({"outer": jax.jacfwd, "inner": jax.jacrev})
    @parameterized.product(outer=(jax.jacfwd, jax.jacrev), inner=(jax.jacfwd, jax.jacrev))
    @pytest.mark.extended
    @pytest.mark.unoptimised
    def test_hessians_match_the_reference(self, outer, inner):
        args = (ARGS[0][0, :2, :6], ARGS[1][0, :2, :6], *(a[:6] for a in ARGS[2:]))
        every = tuple(range(5))
        got, wanted = (
            jax.jit(outer(inner(loss(gated(ops)), every), every))(*args)
            for ops in (ts, ts.reference)
        )
        chex.assert_trees_all_close(got, wanted, atol=1e-4, rtol=1e-4)

    @pytest.mark.unoptimised
    @pytest.mark.extended
    def test_transposing_the_backward_kernel_gives_the_tangent(self):
        results, pull_back = jax.vjp(gated(ts), *ARGS)
        (pushed,) = jax.linear_transpose(pull_back, results)(ARGS)
        tangent = jax.jit(lambda *args: jax.jvp(gated(ts.reference), args, args)[1])
        chex.assert_trees_all_close(pushed, tangent(*ARGS), atol=3e-5)

    @pytest.mark.unoptimised
    @pytest.mark.extended
    def test_per_example_gradients(self):
        def gradients(ops):
            one = jax.grad(loss(ops.layer_norm, (0,)), (1, 2))
            return jax.jit(jax.vmap(one, (0, None, None)))(ARGS[0], ARGS[2], ARGS[3])

        chex.assert_trees_all_close(gradients(ts), gradients(ts.reference), atol=3e-5)
