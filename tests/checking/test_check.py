"""`tessella check`, on profiles that are written here in the profiler's format."""

import csv
import io
import json

import jax
import jax.numpy as jnp
import pytest

import tessella as ts
from tessella.cli import main

DURATION = "DEVICE KERNEL DURATION [ns]"
CONFIG = (
    "{'compute_kernel_config': 'ComputeKernelConfig(math_fidelity=HiFi2;math_approx_mode=0;"
    "fp32_dest_acc_en=0;packer_l1_acc=1)'; 'program_config': "
    "'MatmulMultiCoreReuseMultiCastProgramConfig(compute_with_storage_grid_size=(x=4;y=2);"
    "in0_block_w=4;out_subblock_h=1;out_subblock_w=2;out_block_h=4;out_block_w=2;per_core_M=4;"
    "per_core_N=2;transpose_mcast=0;fused_activation=std::nullopt;fuse_batch=1)'}"
)


def launch(code, nanoseconds, *shapes, attributes="{}", layout="TILE", cores=8, chip=0):
    """Its last shape is the result's."""
    row = {"OP CODE": code, "OP TYPE": "tt_dnn_device", "DEVICE ID": chip}
    row |= {"DEVICE ARCH": "blackhole", "ATTRIBUTES": attributes, "MATH FIDELITY": "HiFi2"}
    row |= {"CORE COUNT": cores, DURATION: nanoseconds, "DEVICE FW DURATION [ns]": nanoseconds}
    row |= {"DEVICE FW START CYCLE": 10**12}
    row |= {"DEVICE FW END CYCLE": 10**12 + round(nanoseconds * 1.35)}
    names = [*(f"INPUT_{i}" for i in range(len(shapes) - 1)), "OUTPUT_0"]
    for name, shape in zip(names, shapes, strict=True):
        for axis, size in zip("WZYX", (1, 1, *shape)[-4:], strict=True):
            padded = -(-size // 32) * 32 if axis in "YX" and layout == "TILE" else size
            row[f"{name}_{axis}_PAD[LOGICAL]"] = f"{padded}[{size}]"
        row |= {f"{name}_LAYOUT": layout, f"{name}_DATATYPE": "BFLOAT16"}
        row[f"{name}_MEMORY"] = f"DEV_{chip}_DRAM_INTERLEAVED"
    return row


def matmul(nanoseconds=30_000, **options):
    shapes = (256, 512), (512, 256), (256, 256)
    return launch("MatmulDeviceOperation", nanoseconds, *shapes, attributes=CONFIG, **options)


def relu(nanoseconds=10_000):
    chain = "{'op_chain': '{UnaryWithParam(op_type=UnaryOpType::RELU;param={})}'}"
    return launch("UnaryDeviceOperation", nanoseconds, (256, 256), (256, 256), attributes=chain)


SIGNPOST = {"OP CODE": "layer, 0", "OP TYPE": "signpost"}
ROWS = [SIGNPOST, matmul(), relu(), launch("GridSample", 60_000, (32, 32), (32, 32))]


def as_text(rows, **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, list({name: 0 for row in rows for name in row}), **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


@pytest.fixture
def check(tmp_path, capsys):
    def run(text, *flags, status=0):
        path = tmp_path / "ops_perf_results.csv"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        assert main(["check", str(path), *flags]) == status
        out, err = capsys.readouterr()
        return err if status else json.loads(out) if "--json" in flags else out

    return run


def test_a_matmul_is_priced_as_the_public_call_with_its_config(check):
    config = ts.MatmulMultiCoreReuseMultiCastProgramConfig(
        compute_with_storage_grid_size=(4, 2),
        in0_block_w=4,
        per_core_M=4,
        per_core_N=2,
        out_subblock_h=1,
        out_subblock_w=2,
        out_block_h=4,
        out_block_w=2,
    )
    a, b = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in ((256, 512), (512, 256)))
    options = {"program_config": config, "math_fidelity": "HiFi2", "packer_l1_acc": True}
    report = ts.profile(lambda a, b: ts.matmul(a, b, **options), "p150")(a, b)

    result = check(as_text(ROWS), "--json")
    product, activation, unknown = result["rows"]
    assert product["predicted_ns"] == pytest.approx(report.ops[0].cycles / 1.35)
    assert [row["row"] for row in result["rows"]] == [3, 4, 5]
    assert (unknown["predicted_ns"], unknown["unpriced"]) == (None, "Tessella has no such kernel")
    assert result["priced"] == 0.4
    predicted = product["predicted_ns"] + activation["predicted_ns"]
    assert result["ratio"] == pytest.approx(predicted / 40_000)


def test_in_range_is_a_share_of_all_the_measured_time(check):
    (row,) = check(as_text([matmul()]), "--json")["rows"]
    near = round(row["predicted_ns"])
    assert check(as_text([matmul(near), matmul(9 * near)]), "--json")["in_range"] == 0.1


def test_it_leads_with_the_total_the_share_and_the_worst_row(check):
    lines = check(as_text([relu(), matmul(10**6), matmul(10**6, chip=1)])).splitlines()
    assert "the mean of 2 chips" in lines[0] and "1.01 ms measured" in lines[0]
    assert lines[1].startswith("Priced: 100%")
    assert lines[4].split()[:4] == ["3", "MatmulDeviceOperation", "1x1x256x512", "2"]


def older(row):
    """It has neither the architecture nor the logical sizes, and a shorter code."""
    renamed = {
        name.removesuffix("_PAD[LOGICAL]"): str(text).partition("[")[0] if "PAD" in name else text
        for name, text in row.items()
        if name != "DEVICE ARCH"
    }
    return renamed | {"OP CODE": row["OP CODE"].replace("MatmulDeviceOperation", "Matmul")}


def without(prefix, row):
    return {name: text for name, text in row.items() if not name.startswith(prefix)}


def with_times(spelt):
    return [row | {DURATION: spelt(row[DURATION])} if DURATION in row else row for row in ROWS]


SAVED = {
    "an older file": as_text(list(map(older, ROWS))),
    "a mark and quotes": "\ufeff" + as_text(ROWS, quoting=csv.QUOTE_ALL),
    "semicolons": as_text(with_times(lambda ns: f"{ns},0"), delimiter=";"),
    "tabs": as_text(ROWS, delimiter="\t", lineterminator="\r"),
    "thousands": as_text(with_times("{:,}".format)),
    "thousands by points": as_text(with_times(lambda n: f"{n:,}".replace(",", ".")), delimiter=";"),
    "exponents": as_text(with_times("{:.2E}".format)),
    "two decimals": as_text(with_times("{:,.2f}".format)),
    "three decimals": as_text(with_times("{:.3f}".format)),
    "UTF-16": as_text(ROWS, delimiter="\t").encode("utf-16"),
    "a line above the header": "sep=;\r\n" + as_text(ROWS, delimiter=";"),
    "columns in another order": as_text([dict(reversed(row.items())) for row in ROWS[::-1]]),
    "a total": as_text([*ROWS, {"OP CODE": "Total", DURATION: 100_000}]),
    "two files joined": as_text(ROWS[:2]) + "\ufeff" + as_text(list(map(older, ROWS[2:]))),
    "no fidelity": as_text([SIGNPOST, without("MATH FIDELITY", matmul()), *ROWS[2:]]),
    "empty rows": as_text([{}, *ROWS, {}]) + "\n\n",
    "another encoding": as_text([{"OP CODE": "d\xe9but"}, *ROWS]).encode("cp1252"),
}


@pytest.mark.parametrize("text", SAVED.values(), ids=SAVED)
def test_a_file_as_people_save_it_gives_the_same_result(check, text):
    def figures(result):
        return [result[name] for name in ("device", "ratio", "priced", "in_range")]

    assert figures(check(text, "--json")) == figures(check(as_text(ROWS), "--json"))


ROUNDED = {"DEVICE FW START CYCLE": "1E+12", "DEVICE FW END CYCLE": "1E+12"}
REFUSED = {
    "is no profile": ("name,age\nAda,36\n", ()),
    "has no column": (b"\x89PNG\r\n\x1a\n\x00\xff" * 99, ()),
    "no row of": (as_text([matmul() | {DURATION: ""}]), ()),
    "row 2 of": (as_text([matmul() | {DURATION: "1 or 2"}]), ()),
    "name the card": (as_text([older(matmul()) | ROUNDED]), ()),
    "of a Blackhole": (as_text(ROWS), ("--device", "n150")),
    "is an IPU": (as_text(ROWS), ("--device", "bow")),
    "no column 'ATTRIBUTES'": (as_text([without("ATTRIBUTES", matmul())]), ()),
    "no column 'OUTPUT_0_W'": (as_text([without("OUTPUT", matmul())]), ()),
    "no column 'INPUT_1_MEMORY'": (as_text([without("INPUT_1_MEMORY", matmul())]), ()),
    "both Wormhole": (as_text([matmul(), matmul() | {"DEVICE ARCH": "wormhole_b0"}]), ()),
    "'grayskull'": (as_text([matmul() | {"DEVICE ARCH": "grayskull"}]), ()),
    "500 cores": (as_text([matmul(cores=500)]), ()),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_be_checked_is_refused_in_one_line(check, cause):
    text, flags = REFUSED[cause]
    (line,) = check(text, *flags, status=2).splitlines()
    assert cause in line


@pytest.mark.parametrize(
    ("text", "durations"),
    [("1,234.00", ()), ("1.234,00", ()), ("1'234", ()), ("1.234", ()), ("1,234", ("9876.5",))],
)
def test_thousands_are_not_taken_for_decimals(check, text, durations):
    rows = [relu() | {DURATION: each} for each in (text, "12,34,567", *durations)]
    measured = [row["measured_ns"] for row in check(as_text(rows), "--json")["rows"]]
    assert measured[:2] == [1234, 1_234_567]


DOUBTFUL = {
    "left out: 1 of them, from row 3": ([relu(), relu() | {DURATION: ""}, SIGNPOST], ()),
    "ran at 1,350 MHz": ([older(relu())], ("--device", "n150")),
}


@pytest.mark.filterwarnings("default")
@pytest.mark.parametrize("cause", DOUBTFUL)
def test_what_would_mislead_is_warned_of(tmp_path, capsys, cause):
    rows, flags = DOUBTFUL[cause]
    (path := tmp_path / "profile.csv").write_text(as_text(rows))
    assert main(["check", str(path), *flags]) == 0
    assert cause in capsys.readouterr().err


SQUARE = (256, 256)
WINDOW = (
    "{'sliding_window_config': 'SlidingWindowConfig(batch_size=1; input_hw=(16;16); "
    "window_hw=(2;2); stride_hw=(2;2); padding=((0; 0); (0; 0)); dilation_hw=(1;1)%s)'}"
)
STAGE = "{'distributed_norm_stage': 'DistributedLayerNormStage::PRE_ALL_GATHER'}"
PAGED = launch(
    "SdpaDecodeDeviceOperation",
    9000,
    *[(1, 1, 8, 64), (99, 1, 32, 64), (99, 1, 32, 64), (1, 99), (1, 1, 8, 64)],
    attributes="{'is_causal': 'false'}",
)
OTHER_KERNELS = {
    "gather_in0": matmul() | {"ATTRIBUTES": CONFIG.replace("transpose_mcast=0", "gather_in0=1")},
    "MatmulMultiCoreProgramConfig": matmul()
    | {"ATTRIBUTES": "{'program_config': 'MatmulMultiCoreProgramConfig()'}"},
    "distributed norm": launch("LayerNorm", 9000, SQUARE, (256, 64), attributes=STAGE),
    "transposed": launch("Halo", 9000, SQUARE, SQUARE, attributes=WINDOW % "; is_transpose=true"),
    "transposed convolution": launch(
        "Conv2d", 9000, SQUARE, (1024, 256), (1024, 256), attributes=WINDOW % ""
    ),
    "how much of its cache": PAGED | {"INPUT_3_DATATYPE": "INT32"},
    "order of its axes": launch("Transpose", 9000, SQUARE, SQUARE),
}


@pytest.mark.parametrize("cause", OTHER_KERNELS)
def test_another_kernel_under_a_known_code_is_not_priced(check, cause):
    (row,) = check(as_text([OTHER_KERNELS[cause]]), "--json")["rows"]
    assert cause in row["unpriced"]


def test_a_row_that_is_cut_short_is_not_priced(check):
    text = as_text([relu(), matmul()])
    whole, cut = check(text[: text.rindex(",TILE")], "--json")["rows"]
    assert whole["predicted_ns"] and cut["unpriced"] == "its row is cut short"


def predictions(check, rows):
    return [row["predicted_ns"] for row in check(as_text(rows), "--json")["rows"]]


def test_a_softmax_pays_for_its_mask_and_for_the_exact_exponential(check):
    exact = "{'compute_kernel_config': 'ComputeKernelConfig(math_approx_mode=0)'}"
    plain, *others = predictions(
        check,
        [
            launch("Softmax", 9000, SQUARE, SQUARE),
            launch("Softmax", 9000, SQUARE, SQUARE, SQUARE),
            launch("Softmax", 9000, SQUARE, SQUARE, attributes=exact),
        ],
    )
    assert min(others) > plain


def test_the_fast_gelu_is_priced_below_the_exact_one(check):
    chain = "{'op_chain': '{UnaryWithParam(op_type=UnaryOpType::GELU;param={%d})}'}"
    rows = [launch("Unary", 9000, SQUARE, SQUARE, attributes=chain % fast) for fast in (0, 1)]
    exact, fast = predictions(check, rows)
    assert fast < exact


def test_both_operands_may_be_broadcast(check):
    kind = "{'binary_op_type': 'BinaryOpType::ADD'}"
    assert all(
        predictions(check, [launch("BinaryNg", 9000, (256, 1), (1, 256), SQUARE, attributes=kind)])
    )


def test_the_residual_of_one_page_of_rows_is_not_taken_for_gamma(check):
    x, gamma = (32, 1024), (1, 1024)
    kind = "{'norm_type': 'LayerNormType::RMSNORM'}"
    operands = (x, gamma), (x, x, gamma)
    rows = [launch("LayerNorm", 9000, *each, x, attributes=kind) for each in operands]
    plain, with_residual = predictions(check, rows)
    assert plain < with_residual


def test_a_matmul_s_operand_may_have_been_transposed_before_it(check):
    flag = "{'transpose_b': 'true'}"
    shapes = (512, 128), (128, 512)
    rows = [launch("Matmul", 9000, (256, 512), b, (256, 128), attributes=flag) for b in shapes]
    before, within = predictions(check, rows)
    assert before and before == within


def all_gather(links=2, topology="Linear", dim=3, chip=0):
    attributes = {"dim": dim, "num_links": links, "ring_size": 4, "topology": f"T::{topology}"}
    text = "; ".join(f"'{name}': '{value}'" for name, value in attributes.items())
    return launch("AllGatherAsync", 9000, (1024, 512), (1024, 2048), attributes=text, chip=chip)


def test_a_collective_has_the_links_and_the_topology_of_its_row(check):
    rows = [all_gather(), all_gather(dim=1), all_gather(links=1), all_gather(topology="Ring")]
    usual, of_two_axes, one_link, ring = predictions(check, rows)
    assert ring < usual == of_two_axes < one_link / 1.5


def test_a_reduce_scatter_s_result_follows_its_buffer(check):
    plain = launch("ReduceScatterMinimalAsync", 9000, (64, 512), (64, 128))
    result = {k.replace("OUTPUT_0", "OUTPUT_1"): v for k, v in plain.items()}
    buffer = launch("ReduceScatterMinimalAsync", 9000, (64, 512), (2, 1, 64, 512))
    first, second = predictions(check, [plain, buffer | result])
    assert first and first == second


def test_more_wormholes_than_cards_can_join_are_a_galaxy(check):
    wormhole = {"DEVICE ARCH": "wormhole_b0", "DEVICE FW DURATION [ns]": 13_500}
    rows = [relu() | wormhole | {"DEVICE ID": chip} for chip in range(32)]
    assert check(as_text(rows), "--json")["device"] == "galaxy"


def test_a_damaged_row_costs_only_its_own_prediction(check):
    sizes = ("?", "0[0]", "999999999999[999999999999]", "96[96]")
    damaged = [matmul() | {"INPUT_1_Y_PAD[LOGICAL]": size} for size in sizes]
    *others, whole = check(as_text([*damaged, matmul()]), "--json")["rows"]
    assert whole["predicted_ns"] and all(row["unpriced"] for row in others)


def test_a_reshape_of_short_rows_waits_for_each_of_them(check):
    def predicted(width):
        shapes = (2**18 // width, width), (2**10, 2**8)
        row = launch("ReshapeDeviceOperation", 10_000, *shapes, layout="ROW_MAJOR")
        return check(as_text([row]), "--json")["rows"][0]["predicted_ns"]

    latency = ts.device("p150")._costs.dram_latency / 1.35
    assert 2**15 / 8 * latency < predicted(8) < 2**15 / 8 * latency * 2
    assert predicted(8) > 10 * predicted(128)
