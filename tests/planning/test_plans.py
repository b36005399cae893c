import contextlib
import functools
import itertools
from unittest import mock

import jax
import numpy as np
import pytest
from absl.testing import parameterized

import tessella as ts
from tessella.core import _timing
from tessella.ops.rows import _values
from tessella.sim import _interpreter

from support import FAMILIES, STRATEGIES, normal, only_op, shaped, sharded, slow_except


class _DoesNotFit(Exception):
    pass


@contextlib.contextmanager
def allocations():
    """Records the size of each tile memory that the interpreter makes."""
    sizes, real = [], _interpreter.TileMemory

    def recording(*args):
        sizes.append((memory := real(*args)).bytes[0].nbytes)
        return memory

    with mock.patch.object(_interpreter, "TileMemory", recording):
        yield sizes


def predicted_bytes(fn, *args):
    """Lowering an interpreted kernel also runs it, on zeros."""
    try:
        jax.eval_shape(fn, *args)
    except ts.TileMemoryError:
        raise _DoesNotFit from None
    return only_op(fn, *args).peak_tile_bytes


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

    @slow_except(
        {"device": "p150", "op": ts.layer_norm, "strategy": "rows"},
        {"device": "p150", "op": ts.rms_norm, "strategy": "stream"},
        {"device": "bow", "op": ts.rms_norm, "strategy": "split"},
    )
    @parameterized.product(device=FAMILIES, strategy=STRATEGIES, op=(ts.layer_norm, ts.rms_norm))
    @pytest.mark.extended
    def test_predicted_bytes_are_the_allocated_bytes(self, device, strategy, op):
        """tenstorrent/tt-metal#49389 undercounted only at about 130 to 160 pages."""
        norm = functools.partial(op, strategy=strategy, device=device, interpret=True)
        backward = jax.grad(lambda x, gamma: norm(x, gamma).sum(), (0, 1))
        checked = 0
        for width, fn in itertools.product((31, 128, 129, 1000, 4544, 5120), (norm, backward)):
            args = shaped(1, width), shaped(width)
            _values.rehearse.cache_clear()
            with contextlib.suppress(_DoesNotFit), allocations() as sizes:
                self.assertEqual(predicted_bytes(fn, *args), max(sizes))
                checked += 1
        self.assertEqual(checked, 8 if (device, strategy) == ("p150", "rows") else 12)

    @parameterized.parameters("height", "width", "block")
    def test_predicted_bytes_include_the_shards(self, layout):
        x = ts.grid_put(shaped(70, 170), sharded((70, 170), layout, 2, 2))
        step = jax.grad(lambda x: ts.layer_norm(x, interpret=True).array.sum())
        with allocations() as sizes:
            self.assertEqual(predicted_bytes(step, x), max(sizes))

    def test_supported_says_why_not(self):
        self.assertEqual(ts.supported(shaped(352, 256), strategy="split"), (True, ""))
        wide = ts.supported(shaped(32, 8192), strategy="rows")
        self.assertFalse(wide)
        self.assertRegex(wide.reason, "needs 2,105,344 bytes.*use strategy='stream'")
        self.assertTrue(ts.supported(shaped(32, 8192), gamma=shaped(8192), eps=np.float32(1e-3)))
        on_tiles = ts.tile_put_sharded(shaped(2, 8, 64), (0, 1))
        self.assertIn("own tile", ts.supported(on_tiles, strategy="split").reason)
        self.assertIn("bfloat16", ts.supported(shaped(8, dtype="bfloat16"), device="bow").reason)

    def test_supported_counts_the_other_operands(self):
        x, row = shaped(32, 2048), shaped(2048)
        self.assertTrue(ts.supported(x, row, strategy="rows", op=ts.rms_norm))
        self.assertFalse(ts.supported(x, x, row, row, strategy="rows", op=ts.residual_layer_norm))
        with self.assertRaisesRegex(ValueError, "unknown strategy"):
            ts.supported(x, strategy="fast")

    def test_the_widest_row_that_fits_runs_and_the_next_does_not(self):
        norm = functools.partial(ts.layer_norm, strategy="rows", interpret=True)
        ts.testing.assert_close_to_reference(
            norm, normal(2, 176 * 32), reference=ts.reference.layer_norm
        )
        with self.assertRaisesRegex(ts.TileMemoryError, "1,470,464 bytes.*1,461,120.*'stream'"):
            jax.eval_shape(norm, shaped(2, 176 * 32 + 1))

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
