import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import tessella as ts

from support import normal

X = normal(2, 4, 64)
put = ts.tile_put_sharded

BAD = {
    "gamma_width": (
        lambda x: ts.layer_norm(x, x[0, 0, :32]),
        ValueError,
        r"\(32,\).*shape \(64,\)",
    ),
    "gamma_of_one": (
        lambda x: ts.layer_norm(x, x[0, 0, :1]),
        ValueError,
        r"gamma has shape \(1,\)",
    ),
    "beta_per_row": (lambda x: ts.layer_norm(x, None, x[0]), ValueError, r"beta.*\(4, 64\).*vmap"),
    "gate_width": (lambda x: ts.residual_layer_norm(x, x, gate=x[0, 0, :3]), ValueError, "gate"),
    "residual_shape": (lambda x: ts.residual_layer_norm(x, x[0]), ValueError, r"\(4, 64\).*\(2, 4"),
    "no_residual": (
        lambda x: ts.residual_layer_norm(x, None),
        ValueError,
        "residual is a NoneType",
    ),
    "scalar": (lambda x: ts.layer_norm(x.sum()), ValueError, "scalar"),
    "text": (lambda x: ts.layer_norm("x"), ValueError, "x is a str"),
    "integers": (lambda x: ts.layer_norm(x.astype("i")), ts.UnsupportedError, "int32.*astype"),
    "integer_gamma": (
        lambda x: ts.layer_norm(x, np.arange(64)),
        ts.UnsupportedError,
        "gamma is int",
    ),
    "bfloat16_on_ipu": (
        lambda x: ts.layer_norm(x.astype(jnp.bfloat16), device="bow"),
        ts.UnsupportedError,
        "bfloat16, and bow computes in float32 or float16",
    ),
    "float16_on_tensix": (
        lambda x: ts.layer_norm(x.astype("float16")),
        ts.UnsupportedError,
        "p150",
    ),
    "negative_eps": (lambda x: ts.layer_norm(x, eps=-1e-5), ValueError, "eps=-1e-05.*not negative"),
    "nan_eps": (lambda x: ts.layer_norm(x, eps=float("nan")), ValueError, "eps=nan"),
    "text_eps": (lambda x: ts.layer_norm(x, eps="1e-5"), ValueError, "not a number"),
    "traced_eps": (lambda x: ts.layer_norm(x, eps=x.sum()), ValueError, "static_argnames"),
    "strategy": (lambda x: ts.layer_norm(x, strategy="fast"), ValueError, "'fast'.*auto, rows"),
    "memory_config": (
        lambda x: ts.layer_norm(x, memory_config="l1"),
        ValueError,
        "'l1'.*L1_MEMORY_CONFIG",
    ),
    "config_on_ipu": (
        lambda x: ts.layer_norm(x, memory_config=ts.L1_MEMORY_CONFIG, device="bow"),
        ts.UnsupportedError,
        "bow is an IPU",
    ),
    "config_on_tiles": (
        lambda x: ts.layer_norm(put(x, (0, 1)), memory_config=ts.L1_MEMORY_CONFIG),
        ts.PlacementError,
        "leave out memory_config",
    ),
    "split_on_tiles": (
        lambda x: ts.layer_norm(put(x, (0, 1)), strategy="split"),
        ts.UnsupportedError,
        "own tile.*x.array",
    ),
    "few_kcat_pages": (
        lambda x: ts.layer_norm(x, kcat_pages=3),
        ValueError,
        "kcat_pages=3 is too few.*or more",
    ),
    "kcat_float": (lambda x: ts.layer_norm(x, kcat_pages=30.0), ValueError, "fixed integer"),
    "kcat_transposed": (
        lambda x: ts.layer_norm(x, kcat_pages=30, transpose_out=True),
        ValueError,
        "leave one out",
    ),
    "transposed_vector": (
        lambda x: ts.rms_norm(x.ravel(), transpose_out=True),
        ValueError,
        "last two axes",
    ),
    "untransposed_residual": (
        lambda x: ts.residual_rms_norm(x, x, transpose_residual=True),
        ValueError,
        "with transpose_residual.*must have",
    ),
    "transposed_residual": (
        lambda x: ts.residual_rms_norm(x, x.mT),
        ValueError,
        "pass transpose_residual=True",
    ),
    "traced_flag": (lambda x: ts.layer_norm(x, lean=x.sum() > 0), ValueError, "lean is traced"),
    "text_flag": (lambda x: ts.layer_norm(x, transpose_out="no"), ValueError, "'no' is not a flag"),
    "last_tile": (lambda x: put(x, (0, 1472), "bow"), ts.PlacementError, "no tile 1472.*1471"),
    "two_devices": (
        lambda x: ts.residual_layer_norm(put(x, (0, 1), "bow"), put(x, (0, 1), "p150")),
        ts.PlacementError,
        "x is on bow but residual is on p150",
    ),
    "device_argument": (
        lambda x: ts.layer_norm(put(x, (0, 1)), device="bow"),
        ts.PlacementError,
        "p150.*asks for bow",
    ),
    "other_tiles": (
        lambda x: ts.layer_norm(put(x, (0, 1)), put(x[:, 0], (1, 0))),
        ts.PlacementError,
        r"gamma is on tiles \(1, 0\) but x is on \(0, 1\).*tile_put_sharded",
    ),
    "plain_x": (
        lambda x: ts.layer_norm(x, put(x[:, 0], (0, 1))),
        ts.PlacementError,
        "x is a plain",
    ),
    "row_over_tiles": (lambda x: ts.layer_norm(put(x[0, 0], range(64))), ts.PlacementError, "row"),
    "l1": (
        lambda x: ts.layer_norm(jnp.tile(x, 256), strategy="rows"),
        ts.TileMemoryError,
        "4,202,496 bytes.*1,461,120.*strategy='stream'",
    ),
}


class ArgumentTest(parameterized.TestCase):
    @parameterized.named_parameters((name, *case) for name, case in BAD.items())
    def test_bad_input_raises_at_trace_time(self, call, kind, message):
        with self.assertRaisesRegex(kind, message) as caught:
            jax.eval_shape(call, X)
        self.assertIsInstance(caught.exception, ts.TessellaError)

    def test_float64_is_refused_with_x64(self):
        with jax.enable_x64(), self.assertRaisesRegex(ts.UnsupportedError, "float64"):
            ts.layer_norm(X.astype(np.float64))
