import dataclasses
import os
import subprocess
import sys
from unittest import mock

import jax
import pytest
from absl.testing import parameterized

import tessella as ts

from support import normal


class CatalogTest(parameterized.TestCase):
    def test_lists_the_nine_chips(self):
        self.assertEqual(
            [(chip.name, chip.num_tiles, chip.clock_hz / 1e6) for chip in ts.devices()],
            [
                *(("n150", 64, 1000), ("n300", 64, 1000), ("galaxy", 72, 1000)),
                *(("p100", 110, 1350), ("p150", 110, 1350), ("gc2", 1216, 1600)),
                *(("gc200", 1472, 1330), ("bow", 1472, 1850), ("c600", 1472, 1500)),
            ],
        )

    @parameterized.parameters(
        ("P150", "p150"), ("Wormhole", "n150"), ("BLACKHOLE", "p150"), ("ipu", "gc200")
    )
    def test_names_and_aliases_in_any_case(self, given, name):
        self.assertEqual(ts.device(given).name, name)

    def test_is_frozen_and_edits_are_refused(self):
        with self.assertRaises(dataclasses.FrozenInstanceError):
            ts.device("bow").num_tiles = 2
        with self.assertRaisesRegex(ts.UnsupportedError, "edited"):
            ts.device(dataclasses.replace(ts.device("p150"), clock_hz=1.0))

    def test_grid_sets_the_number_of_cores(self):
        small = ts.device("p150", grid=(2, 3))
        self.assertEqual(ts.profile(ts.layer_norm, small)(normal(352, 64)).ops[0].num_tiles, 6)

    @parameterized.parameters(
        ("p150", (15, 10)), ("p150", (0, 1)), ("p150", 8), ("p150", (2.5, 2)), ("bow", (2, 2))
    )
    def test_bad_grid(self, name, grid):
        with self.assertRaisesRegex(ValueError, "grid="):
            ts.device(name, grid=grid)

    @parameterized.parameters("h100", "", 7)
    def test_unknown_name_lists_the_known(self, name):
        with self.assertRaisesRegex(ts.TessellaError, f"{name!r}.*n150.*c600"):
            ts.device(name)

    def test_default_is_context_then_environment_then_p150(self):
        self.assertEqual(ts.device().name, "p150")
        with mock.patch.dict(os.environ, TESSELLA_DEVICE="GC2"):
            self.assertEqual(ts.device().name, "gc2")
            with ts.default_device("bow"):
                self.assertEqual(ts.device().name, "bow")
        with (
            mock.patch.dict(os.environ, TESSELLA_DEVICE="tpu"),
            self.assertRaisesRegex(ValueError, "TESSELLA_DEVICE 'tpu'"),
        ):
            ts.device()

    def test_default_is_part_of_the_jit_cache_key(self):
        norm, x = jax.jit(ts.layer_norm), normal(8, 96)
        on_p150 = norm(x)
        with ts.default_device("bow"):
            on_bow = norm(x)
        self.assertTrue((on_bow != on_p150).any())
        ts.testing.assert_same_bits(on_bow, ts.layer_norm(x, device="bow"))

    @pytest.mark.extended
    def test_import_starts_no_backend(self):
        code = "import tessella as ts; ts.device(); ts.testing; ts.llm"
        broken = os.environ | {"JAX_PLATFORMS": "absent"}
        self.assertEqual(subprocess.run([sys.executable, "-c", code], env=broken).returncode, 0)
