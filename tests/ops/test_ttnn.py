import functools

import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized

import tessella as ts

from support import DATA, float64_norm, normal, only_op, pulled_back, shaped, sharded

ttnn = functools.partial(ts.layer_norm, strategy="ttnn")
CALLS = {
    "ln_default": lambda x, r, g, b, **o: ts.layer_norm(x, g, b, **o),
    "ln_noaffine": lambda x, r, g, b, **o: ts.layer_norm(x, **o),
    "ln_residual": lambda x, r, g, b, **o: ts.residual_layer_norm(x, r, g, b, **o)[1],
    "rms_default": lambda x, r, g, b, **o: ts.rms_norm(x, g, eps=1e-5, **o),
    "rms_hifi": lambda x, r, g, b, **o: ts.rms_norm(x, g, eps=1e-5, fp32_accumulate=True, **o),
}


class TtnnTest(parameterized.TestCase):
    @parameterized.product(
        dtype=("bfloat16", "float32"), offset=("", "_offset100"), name=list(CALLS)
    )
    @pytest.mark.both_jax
    @pytest.mark.extended
    def test_it_has_ttsims_bits(self, dtype, offset, name):
        with np.load(DATA / f"ttsim_ttnn_{dtype}{offset}.npz") as golden:
            names = "x", "residual", "gamma", "beta", name
            *args, theirs = (golden[each].astype(jnp.dtype(dtype)) for each in names)
        ts.testing.assert_same_bits(CALLS[name](*args, strategy="ttnn"), theirs)

    @pytest.mark.extended
    def test_a_lower_fidelity_is_faster_and_less_accurate(self):
        x, errors, cycles = normal(32, 200), [], []
        for options in ({}, {"math_fidelity": "LoFi", "fp32_accumulate": False}):
            errors.append(np.abs(np.asarray(ttnn(x, **options)) - float64_norm(x)).max())
            cycles.append(only_op(ttnn, x, **options).cycles)
        self.assertBetween(errors[0], 1e-4, errors[1] / 5)
        self.assertGreater(cycles[0], cycles[1])

    def test_auto_never_picks_it_although_it_is_faster(self):
        x = ts.grid_put(shaped(32, 4096), sharded((32, 4096), "width", 8, 4))
        self.assertLess(only_op(ttnn, x).cycles, only_op(ts.layer_norm, x).cycles)

    def test_its_variants(self):
        def op(shape, config=ts.DRAM_MEMORY_CONFIG, **options):
            return only_op(
                ttnn,
                ts.grid_put(shaped(*shape, dtype="bfloat16"), config),
                shaped(shape[-1], dtype="bfloat16"),
                **options,
            )

        self.assertEqual(op((32, 1024)).bytes_moved, 3 * 32 * 2048)
        self.assertEqual(op((32, 8192)).bytes_moved, 5 * 256 * 2048)  # x is read three times
        self.assertEqual(op((32, 1024), gamma_layout="row_major").bytes_moved, 32 * (2 * 2048 + 64))
        for layout in ("width", "block"):
            spread = op((64, 1024), sharded((64, 1024), layout, 4, 2))
            self.assertEqual(spread.num_tiles, 8)
            self.assertLess(spread.cycles, op((64, 1024)).cycles)
        self.assertEqual(op((32, 1024)).basis, "calibrated")

    @pytest.mark.extended
    def test_its_gradient_is_the_fused_kernels(self):
        args = normal(3, 40), normal(40)
        ts.testing.assert_same_bits(
            pulled_back(ttnn, *args)[1], pulled_back(ts.layer_norm, *args)[1]
        )

    @parameterized.parameters(
        ({"device": "bow"}, "does not take bow"),
        ({"interpret": True}, "carries no data"),
        ({"transpose_out": True}, "a transpose"),
        ({"math_fidelity": "HiFi9"}, "LoFi, HiFi2"),
        ({"math_fidelity": "LoFi", "strategy": "rows"}, "would change nothing"),
    )
    def test_refused(self, options, message):
        with self.assertRaisesRegex(ValueError, message):
            ttnn(normal(4, 4), **options)
