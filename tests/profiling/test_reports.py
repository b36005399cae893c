import collections
import dataclasses
import html.parser
import io
import itertools
import json
import pathlib
import tempfile

import jax
import jax.numpy as jnp
import pytest
from absl.testing import parameterized
from jax import lax

import tessella as ts
from tessella import rows
from tessella.cli import main

from support import DATA, FAMILIES, STRATEGIES, normal, shaped

pytestmark = pytest.mark.unoptimised

CALIBRATION = pathlib.Path(ts.__file__).parent / "chips/_calibration.json"
NASTY = '<b id="x">$\\bad{^}$&\x1b[2J'


def model(x, name="head"):
    with jax.named_scope("body"):
        x = lax.fori_loop(0, 20, lambda _, x: ts.rms_norm(ts.layer_norm(x)), x)
    with jax.named_scope(name):
        return jax.jit(ts.layer_norm)(x[:32])


def trace_of(report, **options):
    with tempfile.TemporaryDirectory() as folder:
        report.save_trace(path := pathlib.Path(folder, "trace.json"), **options)
        return json.loads(path.read_text())


def tracks_of(trace):
    """Checks the trace-event format, and returns each track's slices in nanoseconds."""
    names, tracks = {}, collections.defaultdict(list)
    for event in trace["traceEvents"]:
        assert event["ph"] in ("M", "X") and isinstance(event["name"], str)
        assert isinstance(event["pid"], int)
        if event["name"] in ("process_name", "thread_name"):
            names[event["pid"], event.get("tid")] = event["args"]["name"]
        elif event["ph"] == "X":
            start, length = round(event["ts"] * 1000), round(event["dur"] * 1000)
            assert start >= 0 and length >= 0
            track = names[event["pid"], None], names[event["pid"], event["tid"]]
            tracks[track].append((start, start + length, event["name"]))
    for slices in tracks.values():
        assert all(a[1] <= b[0] for a, b in itertools.pairwise(sorted(slices)))
    return tracks


class ReportTest(parameterized.TestCase):
    @pytest.mark.both_jax
    def test_ops_know_their_scope_and_line(self):
        report = ts.profile(jax.value_and_grad(lambda x: model(x).sum()))(shaped(64, 64))
        self.assertEqual(list(report.by_scope()), ["body", "head"])
        self.assertEqual(sum(report.by_source().values()), sum(op.cycles for op in report.ops))
        self.assertEqual(report.ops[0].source, f"{__file__}:{model.__code__.co_firstlineno + 2}")

    @pytest.mark.both_jax
    def test_starts_in_a_loop_are_those_of_the_unrolled_program(self):
        def step(xs):
            return ts.layer_norm(xs[0]), ts.rms_norm(ts.rms_norm(xs[1]))

        def loop(xs, unroll):
            inner = lambda _, xs: lax.fori_loop(0, 5, lambda _, xs: step(xs), xs, unroll=unroll)
            return lax.fori_loop(0, 6, inner, xs, unroll=unroll)

        xs = tuple(ts.tile_put_sharded(shaped(1, 4, 64), [tile]) for tile in (0, 1))
        looped, unrolled = (ts.profile(loop)(xs, unroll) for unroll in (False, True))
        self.assertEqual(looped.starts, unrolled.starts)
        self.assertEqual(looped.starts[:2], (0, 0))
        self.assertContainsSubset(
            {"ops", "ops 2"}, {thread for _, thread in tracks_of(trace_of(looped))}
        )

    def test_each_tiles_busy_time_and_memory(self):
        (op,) = ts.profile(ts.layer_norm)(shaped(32, 256), strategy="split", lean=False).ops
        self.assertEqual(op.tile_bytes[0], op.peak_tile_bytes)
        self.assertLess(op.tile_bytes[1], op.tile_bytes[0])
        self.assertBetween(op.tile_busy_cycles[0], 2 * op.tile_busy_cycles[1], op.cycles)
        self.assertEqual(op.bytes_moved, 2 * 8 * 4096)

    @parameterized.product(device=FAMILIES, strategy=STRATEGIES)
    def test_the_trace_has_a_track_for_each_thread_and_ends_when_the_tiles_do(
        self, device, strategy
    ):
        report = ts.profile(ts.layer_norm, device)(
            shaped(40, 3000 if strategy == "stream" else 96), strategy=strategy
        )
        tracks, (op,) = tracks_of(trace_of(report)), report.ops
        threads = ("reader", "compute thread", "writer") if device == "p150" else ("supervisor",)
        for tile, cycles in op.tile_cycles.items():
            end = max(end for thread in threads for _, end, _ in tracks[f"tile {tile}", thread])
            self.assertEqual(end, round(cycles * 1e9 / report.device.clock_hz))

    def test_a_full_trace_keeps_every_op_and_says_so(self):
        with self.assertLogs(level="WARNING"):
            trace = trace_of(ts.profile(model)(shaped(64, 64)), max_events=500)
        self.assertLen(tracks_of(trace)["p150 (11x10)", "ops"], 41)
        self.assertBetween(trace["otherData"]["ops_without_tiles"], 1, 40)

    def test_the_command_writes_a_trace(self):
        with tempfile.TemporaryDirectory() as folder:
            path = pathlib.Path(folder, "trace.json")
            self.assertEqual(
                main(["norm", "--shape", "32x64", "--strategy", "split", "--trace", str(path)]), 0
            )
            slices = tracks_of(json.loads(path.read_text()))["tile 0", "writer"]
            self.assertIn("multicast", {name for *_, name in slices})
            self.assertEqual(main(["norm", "--trace", str(path / "below a file")]), 2)

    @pytest.mark.extended
    def test_a_users_names_stay_text(self):
        report, texts, tags = ts.profile(model)(shaped(64, 64), NASTY), [], set()
        parser = html.parser.HTMLParser()
        parser.handle_data, parser.handle_starttag = texts.append, lambda tag, _: tags.add(tag)
        parser.feed(report._repr_html_())
        self.assertNotIn("b", tags)
        self.assertIn(NASTY.replace("\x1b", "\\x1b"), texts)
        self.assertNotIn("\x1b", str(report))
        self.assertIn(
            NASTY, [e["args"].get("scope") for e in trace_of(report)["traceEvents"] if "args" in e]
        )
        figure = report.plot()
        figure.savefig(io.BytesIO())
        self.assertLen(figure.axes, 4)  # with the colour bar

    @pytest.mark.extended
    def test_no_timeline_where_data_decided(self):
        loop = lambda x, n: lax.fori_loop(0, n, lambda _, x: ts.layer_norm(x), x)
        report = ts.profile(loop)(normal(4, 4), jnp.int32(2))
        with self.assertRaisesRegex(ts.ClockError, "fixed length"):
            trace_of(report)
        for each in (report, ts.profile(jnp.sin)(shaped(4))):
            each.plot().savefig(io.BytesIO())
            self.assertEqual(ts.Report.from_json(each.to_json()), each)

    @pytest.mark.both_jax
    def test_json_keeps_everything(self):
        report = ts.profile(ts.offload(lambda x: model(x) @ x), ts.device("n150", grid=(3, 2)))(
            shaped(64, 64)
        )
        loaded = ts.Report.from_json(report.to_json())
        self.assertEqual((loaded, str(loaded)), (report, str(report)))
        self.assertEqual(
            vars(loaded.ops[-1]), vars(dataclasses.replace(report.ops[-1], _request=None))
        )
        self.assertIn(("tile 0", "all threads"), tracks_of(trace_of(loaded)))

    def test_a_report_stored_in_format_1_opens_whole(self):
        text = (DATA / "report_format_1.json").read_text()
        self.assertEqual(json.loads(ts.Report.from_json(text).to_json()), json.loads(text))

    @parameterized.parameters(
        (lambda stored: "report.json", "not a Tessella report"),
        (lambda stored: json.dumps(stored | {"version": 5}), "format 5.*upgrade"),
        (lambda stored: json.dumps(stored | {"order": [7]}), "damaged"),
        (lambda stored: json.dumps(stored | {"cycles": "9"}), "damaged"),
    )
    def test_bad_json(self, spoil, message):
        with self.assertRaisesRegex(ValueError, message):
            ts.Report.from_json(spoil(json.loads((DATA / "report_format_1.json").read_text())))


@pytest.mark.parametrize(
    ("fn", "basis"),
    [
        (ts.layer_norm, "calibrated"),
        (lambda x: ts.layer_norm(x, strategy="unfused"), "extrapolated"),
        (lambda x: ts.residual_layer_norm(x, x), "extrapolated"),
        (rows.kernel(lambda x: x - rows.sum(x)), "extrapolated"),
    ],
)
def test_only_the_ipu_norm_that_was_timed_is_calibrated(fn, basis):
    x = ts.tile_put_sharded(shaped(4, 2, 1024, dtype="float16"), range(4), "bow")
    assert ts.profile(fn)(x).ops[0].basis == basis


def test_an_op_is_calibrated_only_near_shapes_that_were_compared():
    def op_of(m, k, n):
        a, b = shaped(m, k, dtype="bfloat16"), shaped(k, n, dtype="bfloat16")
        return ts.profile(ts.matmul, "n150")(a, b).ops[0]

    near, far = op_of(512, 1024, 1024), op_of(32768, 32768, 32)
    assert (near.basis, far.basis, far.error) == ("calibrated", "extrapolated", None)
    calibration = json.loads(CALIBRATION.read_text())
    assert near.error == calibration["compared"]["Wormhole"]["matmul"]["error"]
