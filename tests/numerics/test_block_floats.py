import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized

import tessella as ts
from tessella.testing import assert_close_to_reference, assert_same_bits

from support import DATA, STRATEGIES, normal, only_op, pulled_back, shaped, sharded, slow_except

with np.load(DATA / "ttsim_block_floats.npz") as file:
    GOLDEN = dict(file)
DRAM, FORMATS = ts.DRAM_MEMORY_CONFIG, (ts.bfloat8_b, ts.bfloat4_b)


def stored(x, data_format):
    return ts.grid_put(x, DRAM, data_format)


@pytest.mark.both_jax
class RoundingTest(parameterized.TestCase):
    @parameterized.parameters(*FORMATS, "bfloat16")
    def test_the_hosts_rounding_is_ttnns(self, data_format):
        placed = jax.jit(stored, static_argnums=1)(GOLDEN["host_x"], data_format)
        self.assertEqual(placed.data_format, data_format)
        assert_same_bits(np.asarray(placed).astype("float32"), GOLDEN[f"host_{data_format}"])

    @parameterized.parameters(
        *((f, s) for f in FORMATS for s in ("float32", "bfloat16")), ("bfloat16", "float32")
    )
    def test_the_devices_rounding_is_ttsims(self, data_format, source):
        placed = stored(stored(GOLDEN["x"], source), data_format)
        assert_same_bits(
            np.asarray(placed).astype("float32"), GOLDEN[f"{data_format}_from_{source}"]
        )

    @parameterized.parameters(*FORMATS)
    def test_a_short_block_and_special_values(self, data_format):
        x = np.float32([[np.inf] + [1] * 15 + [np.nan] + [1] * 15 + [-3, 0.5]])
        expected = [[np.inf] + [0] * 15 + [np.nan] + [0] * 15 + [-3, 0.5]]
        for given in (x, stored(x, None)):
            np.testing.assert_array_equal(stored(given, data_format), expected)

    def test_the_gradient_passes_straight_through(self):
        convert = lambda x: stored(stored(x, ts.bfloat8_b), ts.bfloat4_b).array.sum()
        np.testing.assert_array_equal(jax.grad(convert)(normal(3, 20)), 1)


class StorageTest(parameterized.TestCase):
    @parameterized.parameters((ts.bfloat8_b, 1088), (ts.bfloat4_b, 576))
    def test_a_page_has_its_own_size(self, data_format, size):
        x = stored(shaped(32, 32), data_format)
        op = only_op(lambda x: ts.grid_put(x, sharded((32, 32), "width", 1)), x)
        self.assertEqual(
            (op.name, op.dtype, op.peak_tile_bytes, op.bytes_moved),
            ("reshard", str(data_format), size, size),
        )

    def test_converting_on_the_chip_costs_cycles(self):
        op = only_op(lambda x: stored(x, ts.bfloat8_b), stored(shaped(64, 64), None))
        self.assertEqual((op.name, op.bytes_moved), ("cast", 4 * (4096 + 1088)))

    @slow_except(ts.bfloat4_b)
    @parameterized.parameters(*FORMATS)
    @pytest.mark.extended
    def test_a_norm_keeps_the_format_on_every_road(self, data_format):
        args = (
            stored(normal(40, 70), data_format),
            stored(normal(40, 70, seed=1), ts.bfloat8_b),
            normal(70),
        )

        def run(**options):
            return jax.jit(
                functools.partial(pulled_back, functools.partial(ts.residual_layer_norm, **options))
            )(*args)

        (_, y), _ = compiled = run()
        assert_same_bits(compiled, *(run(strategy=each, interpret=True) for each in STRATEGIES))
        assert_same_bits(y, stored(y.array, data_format))

    @parameterized.parameters(*FORMATS)
    @pytest.mark.unoptimised
    @pytest.mark.extended
    def test_a_norm_is_near_its_twin(self, data_format):
        x = stored(normal(40, 70, dtype="bfloat16"), data_format)
        assert_close_to_reference(ts.residual_rms_norm, x, x)

    def test_refused(self):
        with self.assertRaisesRegex(ts.UnsupportedError, "y would be bfloat8_b.*bfloat16"):
            ts.layer_norm(stored(jnp.ones((4, 4)), ts.bfloat8_b), transpose_out=True)
        with self.assertRaisesRegex(ts.UnsupportedError, "not supported on bow"):
            ts.grid_put(jnp.ones(4), DRAM, ts.bfloat8_b, "bow")
