"""Predicts published silicon timings through Tessella's public API.

    python benchmarks/silicon.py [CSV] [--json] [--plot FILE]

The CSV has the columns of data/ops.csv. A prediction never sees `cycles`, `id` or `notes`.
"""

import argparse
import collections
import csv
import functools
import json
import math
import pathlib
import sys

import jax
import jax.numpy as jnp
import numpy as np

import tessella as ts

OPS = pathlib.Path(__file__).parent / "data" / "ops.csv"
UNSEEN = ("cycles", "id", "notes")

ELEMENTWISE = {
    "add": jnp.add,
    "sub": jnp.subtract,
    "mul": jnp.multiply,
    "div": jnp.divide,
    "exp": jnp.exp,
    "relu": jax.nn.relu,
    "sqrt": jnp.sqrt,
    "silu": jax.nn.silu,
    "gelu": jax.nn.gelu,
    "scaled_add": lambda a, b: a + 0.75 * b,
}
OTHERS = {
    "softmax": jax.nn.softmax,
    "transpose": lambda x: jnp.swapaxes(x, -1, -2),
    "transpose_hc": lambda x: jnp.swapaxes(x, 1, 2),
    "transpose_cn": lambda x: jnp.swapaxes(x, 0, 1),
}
NORMS = ("layer_norm", "rms_norm", "add_layer_norm")
COLLECTIVES = ("all_gather", "reduce_scatter")
IPU_CARDS = ("gc2", "gc200", "bow", "c600")


def read_rows(path):
    with open(path, newline="", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file, restval=""))
    if missing := [
        name for name in ("id", "device", "op", "shape", "dtype") if rows and name not in rows[0]
    ]:
        raise ValueError(f"it has no column {', '.join(missing)}; see {OPS.parent / 'README.md'}")
    return rows


def kind_of(row):
    if row["op"] in (*ELEMENTWISE, "cast"):
        return "elementwise"
    if row["op"].startswith("transpose"):
        return "transpose"
    return "norm" if row["op"] in NORMS else "collective" if row["op"] in COLLECTIVES else row["op"]


def sizes(text):
    return tuple(int(size) for size in text.lower().split("x"))


def rectangle(cores, device):
    """The widest one of exactly so many cores, or the most that fit."""
    columns, rows = device.grid
    fitting = ((x, y) for x in range(1, columns + 1) for y in range(1, rows + 1) if x * y <= cores)
    x, y = max(fitting, key=lambda each: (each[0] * each[1], -abs(each[0] - each[1]), each[0]))
    return ts.CoreGrid(x=x, y=y)


def first_cores(cores, device):
    columns = device.grid[0]
    corners = [
        (ts.CoreCoord(0, y), ts.CoreCoord(min(columns, cores - y * columns) - 1, y))
        for y in range(math.ceil(cores / columns))
    ]
    return ts.CoreRangeSet(ts.CoreRange(*each) for each in corners)


class Call:
    """One row's arrays, without its measurement."""

    def __init__(self, row):
        self.row = row = collections.defaultdict(
            str, {k: v or "" for k, v in row.items() if k not in UNSEEN}
        )
        self.device = ts.device(row["device"], grid=sizes(row["grid"]) if row["grid"] else None)
        if row["device"] == "p150" and not row["grid"] and int(row["cores"] or 0) > 110:
            self.device = ts.device("p150", grid=(13, 10))  # before firmware 19.5
        self.on_ipu = self.device.family == "ipu"
        self.cores = min(int(row["cores"] or self.device.num_tiles), self.device.num_tiles)
        self.shape = sizes(row["shape"])

    def config(self, memory, shape):
        if memory in ("", "dram", "l1"):
            return ts.L1_MEMORY_CONFIG if memory == "l1" else ts.DRAM_MEMORY_CONFIG
        if memory == "dram_sharded":
            spec = ts.create_sharded_memory_config(shape, ts.CoreGrid(x=8, y=1), "width").shard_spec
            return ts.MemoryConfig(ts.TensorMemoryLayout.WIDTH_SHARDED, ts.BufferType.DRAM, spec)
        strategy, cores = memory.removesuffix("_sharded"), self.cores
        bands = math.ceil(math.prod(shape[:-1]) / 32)
        if strategy == "height" and bands.bit_count() == 1 and kind_of(self.row) == "elementwise":
            cores = 1 << cores.bit_length() - 1  # these rows give the whole grid, not the shards'
        grid = (
            rectangle(cores, self.device)
            if strategy == "block"
            else first_cores(cores, self.device)
        )
        return ts.create_sharded_memory_config(shape, grid, strategy)

    def array(self, shape, dtype, memory):
        if self.on_ipu:
            shards = jax.ShapeDtypeStruct((self.cores, *shape), dtype)
            return ts.tile_put_sharded(shards, range(self.cores), self.device)
        block_float = getattr(ts, dtype) if dtype.endswith("_b") else None
        values = jax.ShapeDtypeStruct(shape, "bfloat16" if block_float else dtype)
        return ts.grid_put(values, self.config(memory, shape), block_float, self.device)

    @property
    def x(self):
        return self.array(self.shape, self.row["dtype"], self.row["memory"])

    @property
    def other(self):
        row = self.row
        return self.array(
            sizes(row["other_shape"]), row["other_dtype"] or row["dtype"], row["other_memory"]
        )

    def out_config(self, shape):
        """If it is not stated, a sharded x's result is sharded, and any other is in DRAM."""
        memory = self.row["memory"]
        memory = self.row["out_memory"] or (memory if memory.endswith("_sharded") else "dram")
        return None if self.on_ipu else self.config(memory, shape)

    def offloaded(self, fn, *arrays, data_format=None):
        row = self.row
        shape = jax.eval_shape(fn, *(each.array for each in arrays)).shape
        keeps_format = row["dtype"].endswith("_b") and row["op"] != "cast"
        return ts.offload(
            fn,
            self.device,
            fuse=False,
            math_fidelity=row["fidelity"] or "HiFi4",
            fp32_accumulate=row["fp32_acc"] == "1",
            max_cores=None if row["other_memory"] == "dram_sharded" else self.cores,
            memory_config=self.out_config(shape),
            data_format=data_format or (row["dtype"] if keeps_format else None),
        ), arrays

    def norm(self):
        row, width = self.row, self.shape[-1]
        names, *where = (row["affine"] or "none").split(":")
        memory, layout = where or ("dram", "tile")
        dtype = "bfloat16" if row["dtype"].endswith("_b") else row["dtype"]
        count = 0 if names == "none" else len(names.split("_"))
        arrays = [self.x, *[self.array((width,), dtype, memory)] * count]
        # The published residual kernel adds the residual again in each pass.
        options = {"strategy": "stream" if row["op"] == "add_layer_norm" else "rows"}
        if not self.on_ipu:
            options = {  # what is not stated is as in tt-metal's language models
                "strategy": "ttnn",
                "math_fidelity": row["fidelity"] or "HiFi2",
                "fp32_accumulate": row["fp32_acc"] != "0",
                "gamma_layout": layout,
                "memory_config": self.out_config(self.shape),
            }
        if row["op"] != "add_layer_norm":
            return functools.partial(getattr(ts, row["op"]), **options), arrays
        arrays.insert(1, self.array(self.shape, row["dtype"], row["residual_memory"]))
        return functools.partial(ts.residual_layer_norm, write_h=False, **options), arrays

    def collective(self):
        chips = int(self.row["chips"])
        mesh = jax.sharding.AbstractMesh((chips,), ("chips",), (jax.sharding.AxisType.Auto,))
        dtype = self.row["dtype"]

        def each_chip(x):
            op = functools.partial(
                getattr(ts, self.row["op"]), axis_name="chips", device=self.device
            )
            if self.on_ipu:
                return op(x)
            placed = ts.grid_put(x, self.config(self.row["memory"], self.shape), dtype, self.device)
            return op(
                placed,
                memory_config=ts.L1_MEMORY_CONFIG
                if self.row["out_memory"] == "l1"
                else ts.DRAM_MEMORY_CONFIG,
            )

        whole, values = jax.P(), "bfloat16" if dtype.endswith("_b") else dtype
        x = jax.ShapeDtypeStruct(self.shape, values, sharding=jax.NamedSharding(mesh, whole))
        return jax.shard_map(
            each_chip, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False
        ), [x]

    def cast(self):
        target = self.row["other_dtype"]
        if self.on_ipu or "uint32" in (target, self.row["dtype"]):
            values, stored = ("bfloat16", target) if target.endswith("_b") else (target, None)
            return self.offloaded(lambda x: x.astype(values), self.x, data_format=stored)
        config = self.out_config(self.shape)
        return lambda x: ts.grid_put(x, config, target), [self.x]

    def function(self):
        """A function, and its arguments."""
        name = self.row["op"]
        if name in NORMS:
            return self.norm()
        if name in COLLECTIVES:
            return self.collective()
        if name == "cast":
            return self.cast()
        if name == "sum":
            first = next((i for i, size in enumerate(self.shape) if size > 1), 0)
            axes = (0, first + 1) if self.on_ipu else first
            return self.offloaded(
                lambda x: jax.lax.reduce_sum(x, np.atleast_1d(axes).tolist()), self.x
            )
        if name == "matmul":
            return self.offloaded(functools.partial(matmul, self.on_ipu), self.x, self.other)
        if name in ("add", "sub", "mul", "div", "scaled_add"):
            if not self.row["other_shape"]:
                return self.offloaded(lambda x: ELEMENTWISE[name](x, 0.75), self.x)
            return self.offloaded(functools.partial(binary, name), self.x, self.other)
        return self.offloaded((ELEMENTWISE | OTHERS)[name], self.x)


def binary(name, a, b):
    return ELEMENTWISE[name](a, b.astype(a.dtype))


def matmul(on_tiles, a, b):
    if math.prod(b.shape[:-2]) == 1 and not on_tiles:
        return jnp.tensordot(a, b.reshape(b.shape[-2:]), 1)
    batch = tuple(range(b.ndim - 2))
    if math.prod(a.shape[:-2]) > math.prod(
        b.shape[:-2]
    ):  # several of a's matrices share one of b's
        a = a.reshape(*b.shape[:-2], -1, a.shape[-1])
    a = jnp.broadcast_to(a, (*b.shape[:-2], *a.shape[-2:]))
    return jax.lax.dot_general(a, b, (((a.ndim - 1,), (b.ndim - 2,)), (batch, batch)))


def report_of(row):
    """None if Tessella cannot say."""
    try:
        call = Call(row)
        fn, arrays = call.function()
        report = ts.profile(fn, call.device)(*arrays)
    except Exception as error:  # one row must not cost the others their predictions
        print(f"{row['op']} {row['shape']}: no prediction: {error!r}", file=sys.stderr)
        return None
    return report if report.ops else None


def predict(row):
    report = report_of(row)
    return report and sum(op.cycles for op in report.ops)


def group_of(row):
    return "IPU" if row["device"] in IPU_CARDS else kind_of(row)


def error_table(rows, predictions):
    errors = collections.defaultdict(list)
    for row, predicted in zip(rows, predictions, strict=True):
        if predicted and row.get("cycles"):
            for key in ((kind_of(row), row["device"]), (group_of(row), "all")):
                errors[key].append(abs(predicted / float(row["cycles"]) - 1))
    lines = [f"{'kind':12} {'chip':6} {'rows':>4} {'median':>7} {'90th':>7} {'worst':>7}"]
    for (kind, chip), each in sorted(
        errors.items(), key=lambda item: (item[0][1] != "all", item[0])
    ):
        figures = " ".join(f"{value:7.1%}" for value in np.percentile(each, [50, 90, 100]))
        lines.append(f"{kind:12} {chip:6} {len(each):4} {figures}")
    return "\n".join([*lines, f"{predictions.count(None)} of {len(rows)} rows have no prediction"])


def save_plot(rows, predictions, path, title):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 5.4), layout="constrained")
    axes, points = figure.subplots(), collections.defaultdict(list)
    for row, predicted in zip(rows, predictions, strict=True):
        if predicted and row.get("cycles"):
            points[group_of(row)].append((float(row["cycles"]), predicted))
    line = np.array([2e2, 1e7])
    axes.fill_between(line, line / 1.25, line * 1.25, color="0.88", label="within 1.25x")
    for (group, each), marker in zip(sorted(points.items()), "os^DvP*Xph", strict=False):
        axes.loglog(*zip(*each, strict=True), marker, markersize=4, alpha=0.8, label=group)
    axes.set(xlabel="measured cycles", ylabel="predicted cycles", title=title)
    axes.legend()
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("csv", nargs="?", default=OPS)
    parser.add_argument("--json", action="store_true", help="print each row's id and prediction")
    parser.add_argument("--plot", metavar="FILE", help="draw predicted against measured cycles")
    arguments = parser.parse_args()
    try:
        rows = read_rows(arguments.csv)
    except (OSError, ValueError, csv.Error) as error:
        parser.error(f"cannot read {arguments.csv}: {error}")
    jax.config.update("jax_platforms", "cpu")
    predictions = [predict(row) for row in rows]
    if arguments.plot:
        save_plot(rows, predictions, arguments.plot, "Tessella against silicon")
    if arguments.json:
        print(
            json.dumps(
                [{"id": r["id"], "predicted": p} for r, p in zip(rows, predictions, strict=True)]
            )
        )
    else:
        print(error_table(rows, predictions))


if __name__ == "__main__":
    main()
