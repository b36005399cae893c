import contextlib
import functools
from unittest import mock

import jax
from absl.testing import parameterized

import tessella as ts
from tessella.planning import _timing
from tessella.sim import _interpreter

from support import FAMILIES, STRATEGIES, normal, only_op, shaped


class PlanTest(parameterized.TestCase):
    @parameterized.product(device=FAMILIES, shape=((352, 256), (32, 768), (4096, 4096), (2, 10**5)))
    def test_auto_is_the_fastest_that_fits(self, device, shape):
        fitting = []
        for strategy in STRATEGIES:
            with contextlib.suppress(ts.TileMemoryError):
                fitting += [
                    only_op(ts.layer_norm, shaped(*shape), strategy=strategy, device=device)
                ]
        best = min(fitting, key=lambda op: op.cycles)
        self.assertEqual(only_op(ts.layer_norm, shaped(*shape), device=device), best)

    def test_auto_ranks_the_batched_shape(self):
        single = only_op(ts.layer_norm, shaped(32, 1024))
        batched = only_op(jax.vmap(ts.layer_norm), shaped(110, 32, 1024))
        self.assertNotEqual(single.strategy, batched.strategy)
        self.assertEqual(batched.cycles, only_op(ts.layer_norm, shaped(3520, 1024)).cycles)

    def test_nothing_is_timed_until_someone_reads_the_clock_and_then_once(self):
        x = normal(7, 53)
        with mock.patch.object(_timing, "time_program", wraps=_timing.time_program) as engine:
            jax.jit(jax.grad(lambda x: ts.layer_norm(x, eps=0.123).sum()))(x)
            self.assertEqual(engine.call_count, 0)
            for _ in range(2):
                ts.profile(lambda x: ts.layer_norm(x, eps=0.123, strategy="rows"))(x)
            self.assertEqual(engine.call_count, 1)

    @parameterized.product(device=FAMILIES, strategy=STRATEGIES, width=(31, 160, 1000))
    def test_predicted_bytes_are_the_allocated_bytes(self, device, strategy, width):
        norm = functools.partial(ts.layer_norm, strategy=strategy, device=device, interpret=True)
        step = jax.value_and_grad(lambda x, gamma: norm(x, gamma).sum(), (0, 1))
        args, sizes, real = (normal(3, width), normal(width)), [], _interpreter.TileMemory

        def recording(*args):
            sizes.append((memory := real(*args)).bytes.nbytes)
            return memory

        with mock.patch.object(_interpreter, "TileMemory", recording):
            jax.block_until_ready(jax.jit(step)(*args))
        self.assertEqual(max(sizes), max(op.peak_tile_bytes for op in ts.profile(step)(*args).ops))

    def test_the_widest_row_that_fits_runs_and_the_next_does_not(self):
        norm = functools.partial(ts.layer_norm, strategy="rows", interpret=True)
        ts.testing.assert_close_to_reference(
            norm, normal(2, 92 * 32), reference=ts.reference.layer_norm
        )
        with self.assertRaisesRegex(ts.TileMemoryError, "1,544,192 bytes.*1,532,416.*'stream'"):
            jax.eval_shape(norm, shaped(2, 92 * 32 + 1))

    def test_backward_is_checked_at_trace_time_too(self):
        def gradient(strategy):
            loss = lambda x, gamma: ts.layer_norm(x, gamma, strategy=strategy).sum()
            return jax.eval_shape(jax.grad(loss, (0, 1)), shaped(32, 2048), shaped(2048))

        self.assertEqual(gradient("auto")[1].shape, (2048,))
        with self.assertRaisesRegex(ts.TileMemoryError, "layer_norm_backward"):
            gradient("rows")

    @parameterized.parameters(
        ("p150", (2**21, 4096), None, "DRAM.*split the rows"),
        ("gc2", (2**14, 4096), None, "on one tile.*split the rows"),
        ("bow", (2, 64, 2048), (0, 1), "more tiles"),
        ("n150", (2, 64, 4096), (0, 1), "more tiles"),
    )
    def test_an_array_too_large_for_the_chip(self, device, shape, tiles, message):
        x = shaped(*shape) if tiles is None else ts.tile_put_sharded(shaped(*shape), tiles, device)
        with self.assertRaisesRegex(ts.TileMemoryError, message):
            jax.eval_shape(functools.partial(ts.layer_norm, device=device), x)
