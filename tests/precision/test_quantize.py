"""The worked examples follow Transformer Engine's rules. gfloat is the independent oracle."""

import functools
import math

import gfloat
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from gfloat import formats

import tessella as ts
from tessella.precision import Quantizer, quantize
from tessella.testing import assert_same_bits

from support import (
    FAMILIES,
    HALF,
    STRATEGIES,
    assert_close,
    normal,
    only_op,
    shaped,
    sharded,
    slow_except,
)

E4M3, E5M2 = jnp.float8_e4m3fn, jnp.float8_e5m2
ORACLE = {E4M3: formats.format_info_ocp_e4m3, E5M2: formats.format_info_ocp_e5m2}
QUANTIZERS = {
    "delayed": Quantizer(E4M3, "delayed", 100.0),
    "tensorwise": Quantizer(E5M2),
    "blockwise": Quantizer(E4M3, "blockwise"),
    "mxfp8": Quantizer(E4M3, "mxfp8"),
    "ocp": Quantizer(E5M2, "mxfp8", scale_rounding="floor"),
    "fnuz": Quantizer(jnp.float8_e4m3fnuz, "delayed", 64.0),
    "bfloat8_b": Quantizer(ts.bfloat8_b),
    "bfloat4_b": Quantizer(ts.bfloat4_b),
}
each_quantizer = parameterized.named_parameters(*QUANTIZERS.items())


def oracle(dtype, values):
    return gfloat.round_ndarray(ORACLE[dtype], np.float64(values), sat=True).astype(np.float32)


def wide_range(*shape):
    exponents = np.random.default_rng(1).integers(-140, 120, (shape[0], 1))
    return np.ldexp(normal(*shape) ** 3, exponents).astype(np.float32)


class OracleTest(parameterized.TestCase):
    @parameterized.parameters(E4M3, E5M2)
    def test_every_tie_and_its_neighbours(self, dtype):
        exact = np.arange(2**16, dtype=np.uint32) << 16
        values = np.concatenate([exact, exact + 1, exact - 1]).view(np.float32)
        values = values[~np.isnan(values)]
        data = quantize(values, Quantizer(dtype, "delayed", 1.0)).data
        assert_same_bits(np.float32(data), oracle(dtype, values))

    @parameterized.product(dtype=(E4M3, E5M2), scaling=("tensorwise", "blockwise"))
    @pytest.mark.extended
    def test_current_scales(self, dtype, scaling):
        x, largest = normal(5, 300) ** 3, np.float32(ORACLE[dtype].max)
        found = quantize(x, Quantizer(dtype, scaling))
        scale = spread = largest / abs(x).max()
        if scaling == "blockwise":
            amax = np.maximum.reduceat(abs(x), [0, 128, 256], axis=1)
            scale = np.float32(2) ** np.floor(np.log2(largest / amax))
            spread = scale.repeat(128, 1)[:, :300]
        assert_same_bits(
            (np.float32(found.data), found.scale, found.amax),
            (oracle(dtype, x * spread), scale, abs(x).max()),
        )

    @parameterized.product(dtype=(E4M3, E5M2), rounding=("floor", "up"))
    @pytest.mark.extended
    def test_mxfp8(self, dtype, rounding):
        x, element = wide_range(200, 40), ORACLE[dtype]

        def scale_of(block):
            if rounding == "floor":
                return gfloat.compute_scale_amax(element.emax, block)
            return 2.0 ** max(math.ceil(math.log2(abs(block).max() / element.max)), -127)

        found = quantize(x, Quantizer(dtype, "mxfp8", scale_rounding=rounding))
        scales = np.array(
            [[scale_of(block) for block in np.split(row, [32])] for row in np.float64(x)]
        )
        np.testing.assert_array_equal(np.asarray(found.scale).astype(np.float64), scales)
        assert_same_bits(np.float32(found.data), oracle(dtype, x / scales.repeat(32, 1)[:, :40]))

    def test_square_blocks(self):
        x = normal(130, 200)
        x[129, 0] = 1000
        found = quantize(x, Quantizer(E4M3, "blockwise", square_blocks=True))
        self.assertEqual(found.scale.tolist(), [[64, 64], [0.25, 128]])
        np.testing.assert_array_equal(
            found.dequantize()[128:, :128], oracle(E4M3, x[128:, :128] / 4) * 4
        )

    @parameterized.parameters(ts.bfloat8_b, ts.bfloat4_b)
    def test_block_floats_are_the_packers(self, data_format):
        x = normal(9, 40) ** 3
        packed = ts.grid_put(
            ts.grid_put(x, ts.DRAM_MEMORY_CONFIG), ts.DRAM_MEMORY_CONFIG, data_format
        )
        assert_same_bits(quantize(x, Quantizer(data_format)).dequantize(), packed.array)


class RuleTest(parameterized.TestCase):
    @parameterized.parameters(
        (150, "floor", 126, 144),
        (150, "up", 126, 144),
        (500, "floor", 127, 448),
        (500, "up", 128, 512),
        (1.9, "floor", 119, 1.75),
        (1.9, "up", 120, 1.875),
        (0, "up", 0, 0),
        (np.nan, "up", 255, np.nan),
        (np.inf, "up", 254, np.finfo(np.float32).max),
    )
    def test_worked_mxfp8(self, value, rounding, byte, back):
        found = quantize(np.float32([value]), Quantizer(E4M3, "mxfp8", scale_rounding=rounding))
        self.assertEqual(np.asarray(found.scale).view(np.uint8), byte)
        np.testing.assert_array_equal(found.dequantize(), np.float32([back]))

    def test_it_clips_first(self):
        for dtype, past, largest in (
            (E4M3, 465, 448),
            (E5M2, 61440, 57344),
            (jnp.float8_e4m3fnuz, 250, 240),
        ):
            data = quantize(
                np.float32([past, -np.inf, np.nan]), Quantizer(dtype, "delayed", 1.0)
            ).data
            np.testing.assert_array_equal(np.float32(data), [largest, -largest, np.nan])

    @parameterized.parameters(
        (0, {}, 1),
        (np.inf, {}, 1),
        (np.nan, {}, 1),
        (1e-38, {}, np.finfo(np.float32).max),
        (3, {"power_of_two": True}, 128),
        (0, {"amax_epsilon": 2.0}, 224),
    )
    def test_tensorwise_scale(self, amax, options, scale):
        self.assertEqual(quantize(np.float32([0, amax]), Quantizer(E4M3, **options)).scale, scale)

    @each_quantizer
    @pytest.mark.extended
    def test_finite_stays_finite_at_any_width(self, quantizer):
        x = wide_range(64, 133)
        x[0], x[1, 0], x[2] = 0, np.finfo(np.float32).max, 1e-45
        back = quantize(x, quantizer).dequantize()
        self.assertTrue(np.isfinite(back).all() and not back[0].any())
        self.assertEqual(quantize(x[:0], quantizer).dequantize().shape, (0, 133))

    @parameterized.parameters(
        (lambda: Quantizer(jnp.float16), "cannot quantise"),
        (lambda: Quantizer(ts.bfloat8_b, "mxfp8"), "leave it out"),
        (lambda: Quantizer(E4M3, "mxfp8", square_blocks=True), "is for blockwise"),
        (lambda: quantize(normal(4), Quantizer(E4M3, "delayed")), "takes one scalar scale"),
        (lambda: quantize(np.arange(4, dtype=np.int32), Quantizer()), "x is int32"),
        (lambda: ts.rms_norm(normal(4), quantize=E4M3), "in place of a quantizer"),
        (
            lambda: ts.rms_norm(normal(4, 4), quantize=Quantizer(), transpose_out=True),
            "transpose_out",
        ),
        (
            lambda: jax.grad(lambda x: quantize(x, Quantizer()).dequantize().sum())(normal(4)),
            "no derivative",
        ),
    )
    def test_refused(self, call, message):
        with self.assertRaisesRegex(ValueError, message):
            call()


def afterwards(x, *parameters, quantize, **options):
    return ts.precision.quantize(ts.layer_norm(x, *parameters, **options), quantize)


class FusedTest(parameterized.TestCase):
    @slow_except("delayed", "mxfp8")
    @each_quantizer
    @pytest.mark.extended
    def test_same_bits_as_quantising_afterwards(self, quantizer):
        x, gamma = normal(33, 200, dtype="bfloat16"), normal(200, seed=1)
        fused = jax.jit(ts.layer_norm)(x, gamma, quantize=quantizer)
        assert_same_bits(fused, afterwards(np.float32(x), gamma, quantize=quantizer))
        twin = ts.reference.layer_norm(x, gamma, quantize=quantizer)
        assert_close((fused.scale, fused.amax), (twin.scale, twin.amax))
        self.assertGreater((np.float32(fused.data) == np.float32(twin.data)).mean(), 0.99)

    @parameterized.product(device=FAMILIES, strategy=STRATEGIES)
    def test_every_strategy_interprets_to_the_same_bits(self, device, strategy):
        x = normal(3, 300, dtype=HALF[device])
        norm = functools.partial(
            ts.residual_rms_norm, x, x, quantize=QUANTIZERS["blockwise"], device=device
        )
        assert_same_bits(norm(strategy=strategy, interpret=True), norm())

    @slow_except("delayed", "tensorwise")
    @each_quantizer
    @pytest.mark.extended
    def test_fewer_cycles(self, quantizer):
        for device in ("n150", "p150", "c600"):
            for shape in ((32, 4096), (352, 256), (2048, 768)):
                args = shaped(*shape), shaped(shape[1])
                fused, apart = (
                    ts.profile(f, device)(*args, quantize=quantizer)
                    for f in (ts.layer_norm, afterwards)
                )
                self.assertLen(fused.ops, 1 + (quantizer.scaling == "tensorwise"))
                self.assertLess(fused.cycles, apart.cycles)
                self.assertEqual(fused.host_ops, ())

    @parameterized.parameters(
        ("p150", "mxfp8", ("float8_e4m3fn",)),
        ("p150", "bfloat8_b", ()),
        ("c600", "fnuz", ()),
        ("bow", "fnuz", ("float8_e4m3fnuz",)),
        ("c600", "bfloat4_b", ("bfloat4_b",)),
    )
    def test_a_format_that_the_chip_lacks_is_marked(self, device, name, emulated):
        report = ts.profile(ts.rms_norm, device)(shaped(32, 64), quantize=QUANTIZERS[name])
        self.assertEqual(report.ops[0].emulated, emulated)
        self.assertEqual("emulated" in str(report), bool(emulated))
        self.assertEqual(ts.Report.from_json(report.to_json()), report)

    def test_a_block_stays_on_one_core(self):
        norm = functools.partial(ts.rms_norm, quantize=QUANTIZERS["blockwise"], strategy="split")
        self.assertEqual(only_op(norm, shaped(32, 1024)).num_tiles, 8)
        with self.assertRaisesRegex(ts.UnsupportedError, "64 wide.*blocks of 128"):
            norm(ts.grid_put(normal(32, 512), sharded((32, 512), "width", 8)))

    @pytest.mark.extended
    @pytest.mark.unoptimised
    def test_placement_and_vmap(self):
        x, norm = (
            normal(2, 3, 40),
            functools.partial(ts.rms_norm, quantize=QUANTIZERS["tensorwise"]),
        )
        ts.testing.assert_placement(norm(ts.tile_put_sharded(x, (4, 1))).dequantize(), tiles=(4, 1))
        assert_same_bits(jax.vmap(norm)(x).dequantize()[1], norm(x[1]).dequantize())
