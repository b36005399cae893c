"""A report's ranges, and its rows in the format of Tenstorrent's profiler."""

import csv
import json

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import tessella as ts
from tessella.cli import main

X, W = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in ((256, 512), (512, 1024)))


def layer(x, w):
    with jax.named_scope('=SUM(A1)\', "x" dim=0 UnaryOpType::EXP'):
        return jax.nn.relu(jax.nn.softmax(ts.layer_norm(x, strategy="ttnn") @ w))


@pytest.fixture(scope="module")
def report():
    return ts.profile(ts.offload(layer, "n150", weight_argnums=1))(X, W)


def test_a_report_s_range_is_that_of_its_ops(report):
    assert all(low < op.cycles < high for op in report.ops for low, high in [op.cycles_range])
    between = report.cycles - sum(op.cycles for op in report.ops)
    sums = (sum(op.cycles_range[side] for op in report.ops) + between for side in (0, 1))
    assert report.seconds_range == pytest.approx([cycles / 1e9 for cycles in sums])
    low, high = (f"{float(f'{each * 1e6:.2g}'):g} us" for each in report.seconds_range)
    assert repr(report).splitlines()[0].endswith(f"(likely {low} to {high})")
    assert ts.Report.from_json(report.to_json()).seconds_range == report.seconds_range


def test_an_op_is_calibrated_only_near_rows_with_its_options():
    def attention(**options):
        q = jax.ShapeDtypeStruct((1, 2560, 12, 64), jnp.bfloat16)
        mask = jax.ShapeDtypeStruct((1, 1, 2560, 2560), jnp.bfloat16)

        def fn(q, mask):
            chunks = {"q_chunk_size": 128, "k_chunk_size": 256}
            return ts.attention(q, q, q, mask=mask, **chunks, **options)

        return next(op for op in ts.profile(fn, "p150")(q, mask).ops if op.name == "attention")

    timed = attention(fp32_accumulate=True, exp_approx_mode=False)
    other = attention(fp32_accumulate=True, exp_approx_mode=True)
    assert (timed.basis, other.basis) == ("calibrated", "extrapolated")
    assert timed.cycles > 1.5 * other.cycles


def test_the_csv_has_a_row_for_each_launch(report, tmp_path):
    report.save_csv(path := tmp_path / "predicted.csv")
    with open(path, newline="") as file:
        rows = list(csv.DictReader(file))
    codes = [row["OP CODE"].removesuffix("DeviceOperation") for row in rows]
    assert codes == ["LayerNorm", "Matmul", "Softmax", "Unary"]
    times = ("DEVICE KERNEL DURATION [ns]", "OP TO OP LATENCY [ns]")
    assert sum(int(row[name]) for row in rows for name in times) == report.cycles  # at 1 GHz
    product = rows[1]
    assert [product[f"INPUT_1_{axis}_PAD[LOGICAL]"] for axis in "YX"] == ["512[512]", "1024[1024]"]
    assert product["INPUT_0_MEMORY"] == "DEV_0_DRAM_INTERLEAVED"
    assert "in0_block_w=" in product["ATTRIBUTES"] and "=SUM(A1)" in product["ATTRIBUTES"]
    assert not any(cell.startswith(("=", "+", "-", "@")) for row in rows for cell in row.values())


def test_checking_a_prediction_gives_it_back(report, tmp_path, capsys):
    report.save_csv(path := tmp_path / "predicted.csv")
    assert main(["check", str(path), "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert [row["predicted_ns"] for row in rows] == [op.cycles for op in report.ops]


def shaped(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16)


def summed(x):
    mesh = jax.sharding.AbstractMesh((8,), ("tp",), (jax.sharding.AxisType.Auto,))
    specs = {"in_specs": jax.P("tp"), "out_specs": jax.P()}
    return jax.shard_map(lambda x: lax.psum(x, "tp"), mesh=mesh, **specs)(x)


def attended(q, k):
    return ts.attention(q, k, k * 2)


def in_heads(x):
    shards = ts.create_sharded_memory_config((32, 32, 64), ts.CoreGrid(x=8, y=4), "height")
    placed = ts.grid_put(x, ts.DRAM_MEMORY_CONFIG, device="t3k")
    return ts.offload(lambda x: x.reshape(32, 32, 64), "t3k", memory_config=shards)(placed)


ROUND_TRIPS = {
    "rows that share pages": (ts.offload(jnp.add, "t3k"), shaped(32, 1, 512), shaped(32, 1, 512)),
    "decode": (ts.offload(attended, "t3k"), shaped(4, 1, 8, 64), shaped(4, 256, 2, 64)),
    "one token's heads": (in_heads, shaped(32, 2048)),
    "top_k": (ts.offload(lambda x: lax.top_k(x, 32), "t3k"), X),
    "columns' sums": (ts.offload(lambda x: x.max(0), "t3k"), X),
    "a ring": (summed, X),
}


@pytest.mark.parametrize("name", ROUND_TRIPS)
def test_a_row_says_all_that_its_time_depends_on(name, tmp_path, capsys):
    fn, *args = ROUND_TRIPS[name]
    ts.profile(fn, "t3k")(*args).save_csv(path := tmp_path / "predicted.csv")
    assert main(["check", str(path), "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["priced"], result["ratio"]) == (1, pytest.approx(1, abs=0.02))


def test_a_backward_kernel_is_not_written_as_the_forward_one(tmp_path):
    loss = jax.grad(lambda x: ts.softmax(x, device="n150").astype(jnp.float32)[0, 0])
    ts.profile(loss, "n150")(X).save_csv(path := tmp_path / "predicted.csv")
    codes = [line.partition("DeviceOperation")[0] for line in path.read_text().splitlines()[1:]]
    assert codes == ["GenericOp"]


def test_a_csv_that_cannot_be_written_leaves_the_file(report, tmp_path):
    (path := tmp_path / "kept.csv").write_text("kept")
    on_an_ipu = ts.profile(ts.layer_norm, "bow")(jnp.ones((8, 32)))
    for each, cause in ((on_an_ipu, "IPU"), (ts.Report.from_json(report.to_json()), "from_json")):
        with pytest.raises(ts.UnsupportedError, match=cause):
            each.save_csv(path)
    assert path.read_text() == "kept"
