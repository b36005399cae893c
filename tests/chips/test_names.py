"""Dtypes and devices, as people type them."""

import jax
import pytest

import tessella as ts
from tessella.chips._systems import system_of
from tessella.llm._formats import Formats


@pytest.mark.parametrize(
    ("name", "spellings"),
    [
        ("float32", ["f32", "FP32", "np.float32", "single"]),
        ("bfloat16", ["bf16", " BF16 ", "torch.bfloat16", "jnp.bfloat16", "DataType.BFLOAT16"]),
        ("float16", ["f16", "fp16", "half", "Float16", "torch.half"]),
        ("bfloat8_b", ["bf8_b", "BFP8", "ttnn.bfloat8_b"]),
        ("bfloat4_b", ["bf4_b", "bfp4_b"]),
    ],
)
def test_dtypes(name, spellings):
    for typed in spellings:
        assert ts.Policy(weights=typed) == ts.Policy(weights=name)
        assert Formats.parse(f"Vendor, WO = {typed}").wo == name


def test_arrays_made_on_tiles_take_those_names():
    def made(key):
        drawn = (
            draw(key, [0], 2, "bf16") for draw in (ts.tile_random_normal, ts.tile_random_uniform)
        )
        return ts.tile_fill(2, 1, "bf16", [0]), *drawn

    assert {x.dtype.name for x in jax.eval_shape(made, jax.random.key(0))} == {"bfloat16"}
    with pytest.raises(ts.TessellaError, match="not a JAX dtype"):
        ts.tile_fill(2, 1, "bfp8", [0])


@pytest.mark.parametrize(
    ("typed", "chip", "chips"),
    [
        ("p100a", "p100", 1),
        (" P150a", "p150", 1),
        ("p150b", "p150", 1),
        ("wormhole_b0", "n150", 1),
        ("GC-200", "gc200", 1),
        ("n300s", "n300", 2),
        ("p300", "p150", 2),
        ("T3K", "n300", 8),
        ("Quiet Box", "n300", 8),
        ("p150a x 4", "p150", 4),
    ],
)
def test_devices_mean_the_same_however_they_are_given(monkeypatch, typed, chip, chips):
    assert (ts.device(typed).name, system_of(typed).chips) == (chip, chips)
    with ts.default_device(typed):
        assert (ts.device(), system_of(None)) == (ts.device(typed), system_of(typed))
    monkeypatch.setenv("TESSELLA_DEVICE", typed)
    assert (ts.device(), system_of(None)) == (ts.device(typed), system_of(typed))


def test_a_rule_for_one_board_knows_its_other_names():
    def readers(board):
        return ts.planning.dram_sharded_matmul_num_workers("Llama-3.1-8B", board, "wo", 4096)

    assert [readers(board) for board in ("p150", "P150a", "p150x4", "t3k")] == [2, 2, 1, 1]
