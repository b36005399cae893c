"""Translates a row of data/ops.csv into a call of Tessella's public API. It holds no tuning."""

import collections
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import tessella as ts

UNSEEN = ("cycles", "ns", "gap_ns", "id", "notes", "model")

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
    "transpose": lambda x: jnp.swapaxes(x, -1, -2),
    "transpose_hc": lambda x: jnp.swapaxes(x, 1, 2),
    "transpose_cn": lambda x: with_two_batch_axes(x).swapaxes(0, 1),
}
NORMS = ("layer_norm", "rms_norm", "add_layer_norm")
SHARDED_ALIKE = (*ELEMENTWISE, "group_norm", "tilize", "untilize")
"""Their `out_shard` is that of their operands too."""
COLLECTIVES = ("all_gather", "reduce_scatter", "all_reduce")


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

    def __init__(self, row, *, is_sliced=False):
        self.is_sliced = is_sliced
        self.row = row = collections.defaultdict(
            str, {k: v or "" for k, v in row.items() if k not in UNSEEN}
        )
        self.device = ts.device(row["device"], grid=sizes(row["grid"]) if row["grid"] else None)
        if row["device"] == "p150" and not row["grid"] and int(row["cores"] or 0) > 110:
            self.device = ts.device("p150", grid=(13, 10))  # before firmware 19.5
        self.on_ipu = self.device.family == "ipu"
        self.cores = min(int(row["cores"] or self.device.num_tiles), self.device.num_tiles)
        self.shape = sizes(row["shape"])
        self.settings = dict(each.split("=", 1) for each in row["config"].split(";") if "=" in each)

    def number(self, name, default=None):
        return int(self.settings[name]) if name in self.settings else default

    def sizes(self, name, default=None):
        return sizes(self.settings[name]) if name in self.settings else default

    def flag(self, name, default=None):
        return self.settings[name] == "1" if name in self.settings else default

    @property
    def compute(self):
        """What the row says of the compute kernel's config."""
        row = self.row
        accumulates = row["fp32_acc"] == "1" if row["fp32_acc"] else None
        return {"math_fidelity": row["fidelity"] or None, "fp32_accumulate": accumulates}

    def in_shards(self, shape, shard):
        """Of about that size, in whole pages."""
        shard = [math.ceil(size / 32) * 32 for size in shard]
        whole = math.prod(shape[:-1]), shape[-1]
        return self.on_cores(
            shape, *(math.ceil(n / size) for n, size in zip(whole, shard, strict=True)), shard
        )

    def on_cores(self, shape, down, across, shard=None):
        grid, strategy, order = first_cores(down * across, self.device), "height", "row_major"
        if across > 1:
            strategy = "block" if down > 1 else "width"
        if strategy == "block":
            is_turned = across > self.device.grid[0] or down > self.device.grid[1]
            grid = ts.CoreGrid(x=down, y=across) if is_turned else ts.CoreGrid(x=across, y=down)
            order = "col_major" if is_turned else order
        return ts.create_sharded_memory_config(shard or shape, grid, strategy, order, bool(shard))

    def config(self, memory, shape, cores=None):
        if memory in ("", "dram", "l1"):
            return ts.L1_MEMORY_CONFIG if memory == "l1" else ts.DRAM_MEMORY_CONFIG
        if memory == "dram_sharded":
            spec = ts.create_sharded_memory_config(shape, ts.CoreGrid(x=8, y=1), "width").shard_spec
            return ts.MemoryConfig(ts.TensorMemoryLayout.WIDTH_SHARDED, ts.BufferType.DRAM, spec)
        strategy, cores = memory.removesuffix("_sharded"), cores or self.cores
        if "out_shard" in self.settings and self.row["op"] in SHARDED_ALIKE:
            return self.in_shards(shape, self.sizes("out_shard"))
        if strategy == "block" and "program_grid" in self.settings:
            return self.on_cores(shape, *self.sizes("program_grid")[::-1])
        if strategy == "block" and math.prod(shape[:-1]) <= 32:
            strategy = "width"
        bands = math.ceil(math.prod(shape[:-1]) / 32)
        if (
            strategy == "height"
            and bands.bit_count() == 1
            and self.row["op"] in (*ELEMENTWISE, "cast")
        ):
            cores = 1 << cores.bit_length() - 1  # these rows give the whole grid, not the shards'
        grid = (
            rectangle(cores, self.device)
            if strategy == "block"
            else first_cores(cores, self.device)
        )
        return ts.create_sharded_memory_config(shape, grid, strategy)

    def array(self, shape, dtype, memory):
        """`memory` is a row's word for one, or a config."""
        if self.on_ipu:
            shards = jax.ShapeDtypeStruct((self.cores, *shape), dtype)
            return ts.tile_put_sharded(shards, range(self.cores), self.device)
        block_float = getattr(ts, dtype) if dtype.endswith("_b") else None
        values = jax.ShapeDtypeStruct(shape, "bfloat16" if block_float else dtype)
        config = self.config(memory, shape) if isinstance(memory, str) else memory
        return ts.grid_put(values, config, block_float, self.device)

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

    def offloaded(self, fn, *arrays, data_format=None, config=None, fidelity="HiFi4"):
        row = self.row
        with ts.default_device(self.device):
            shape = jax.tree.leaves(jax.eval_shape(fn, *(each.array for each in arrays)))[0].shape
        keeps_format = row["dtype"].endswith("_b") and row["op"] != "cast"
        data_format = data_format or self.settings.get("out_dtype")
        return ts.offload(
            fn,
            self.device,
            fuse=False,
            math_fidelity=row["fidelity"] or fidelity,
            fp32_accumulate=row["fp32_acc"] == "1",
            max_cores=None if row["other_memory"] == "dram_sharded" else self.cores,
            memory_config=config or self.out_config(shape),
            data_format=data_format or (row["dtype"] if keeps_format else None),
        ), arrays

    def norm(self):
        row, width = self.row, self.shape[-1]
        names, *where = (row["affine"] or "none").split(":")
        memory, layout = where or ("dram", "row_major")
        dtype = "bfloat16" if row["dtype"].endswith("_b") else row["dtype"]
        count = 0 if names == "none" else len(names.split("_"))
        arrays = [self.x, *[self.array((width,), dtype, memory)] * count]
        # The published residual kernel adds the residual again in each pass.
        options = {"strategy": "stream" if row["op"] == "add_layer_norm" else "rows"}
        # What is not stated is as in tt-metal's language models, unless the row says `default`.
        is_default = self.settings.get("program") == "default"
        in_language_models = {"math_fidelity": "HiFi2", "fp32_accumulate": True}
        stated = {name: value for name, value in self.compute.items() if value is not None}
        if not self.on_ipu:
            options = {
                "strategy": "ttnn",
                **(self.compute if is_default else in_language_models | stated),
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
            if self.row["op"] == "all_reduce":
                return lax.psum(x, "chips")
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

    def binary(self):
        name, activation = self.row["op"], ACTIVATIONS[self.settings.get("activation")]
        if not self.row["other_shape"]:
            return self.offloaded(lambda x: ELEMENTWISE[name](x, 0.75), self.x)

        def fn(a, b):
            if name == "mul":
                return activation(a) * b.astype(a.dtype)
            return activation(ELEMENTWISE[name](a, b.astype(a.dtype)))

        return self.offloaded(fn, self.x, self.other)

    def softmax(self):
        stable = self.flag("numeric_stable", True)
        return self.offloaded(functools.partial(ts.softmax, numeric_stable=stable), self.x)

    def sum(self):
        first = next((i for i, size in enumerate(self.shape) if size > 1), 0)
        axes = (0, first + 1) if self.on_ipu else (first,)
        return self.offloaded(lambda x: lax.reduce_sum(x, axes), self.x)

    def matmul(self):
        if self.on_ipu:
            return self.offloaded(on_each_tile, self.x, self.other)
        (*_, m, _), (*batch, k, n) = self.shape, sizes(self.row["other_shape"])
        depth, config = self.number("in0_block_w"), "ttnn"
        if self.settings.get("program") == "mcast_2d" and "program_grid" in self.settings and depth:
            x, y = self.sizes("program_grid")
            rows = math.prod(self.shape[:-1]) if math.prod(batch) == 1 else m
            own_m, own_n = math.ceil(rows / 32 / y), math.ceil(n / 32 / x)
            height, width = self.sizes("out_subblock", (None, None))
            is_whole = height and not (own_m % height or own_n % width)
            config = ts.MatmulMultiCoreReuseMultiCastProgramConfig(
                compute_with_storage_grid_size=(x, y),
                in0_block_w=depth,
                per_core_M=own_m,
                per_core_N=own_n,
                **({"out_subblock_h": height, "out_subblock_w": width} if is_whole else {}),
            )
        elif self.settings.get("program") != "auto" and not self.may_be_ttnns():
            config = None  # it had one of its own, which the row does not give

        def fn(a, b, *bias):
            if math.prod(a.shape[:-2]) > math.prod(batch) > 1:  # several of a's share one of b's
                a = a.reshape(*batch, -1, k)
            return ts.matmul(
                a,
                b,
                *bias,
                activation=self.settings.get("activation"),
                packer_l1_acc=self.flag("packer_l1_acc"),
                in0_block_w=depth,
                program_config=config,
                math_fidelity=self.row["fidelity"] or "HiFi4",
            )

        bias = [self.array((n,), "bfloat16", "dram")] * self.flag("bias", False)
        return self.offloaded(fn, self.x, self.other, *bias)

    def may_be_ttnns(self):
        """A row that says nothing is taken to have ttnn's split if that is a line of cores.

        On a grid, callers mostly name their own. So did one whose cores share out a batch.
        """
        if self.settings or "sharded" in self.row["memory"]:
            return False
        a, b = (jax.ShapeDtypeStruct(x.shape[-2:], x.dtype) for x in (self.x, self.other))
        if (batch := math.prod(self.other.shape[:-2])) == 1:
            a = a.update(shape=self.shape)
        (op,) = ts.profile(functools.partial(ts.matmul, program_config="ttnn"), self.device)(
            a, b
        ).ops
        shares_batch = batch > 1 and self.cores > op.num_tiles and not self.cores % batch
        return "1D" in op.config["program_config"] and not shares_batch

    def sparse_matmul(self):
        *_, experts, k, n = sizes(self.row["other_shape"])
        rows = self.array((self.number("active_experts"), k), self.row["dtype"], self.row["memory"])
        weights = self.array((experts, k, n), self.row["other_dtype"], self.row["other_memory"])
        counts = self.array((experts,), "int32", "dram")
        return self.offloaded(lax.ragged_dot, rows, weights, counts)

    def attention(self):
        row, (batch, heads, rows, width) = self.row, self.shape
        _, key_heads, keys, _ = sizes(row["other_shape"])
        if row["op"].endswith("decode"):
            batch, heads, rows = heads, self.number("q_heads", rows), 1
            # Without a position, it is halfway to the most that it can be.
            keys = self.number("context", self.number("context_at_most", keys) // 2)
        value_width = self.number("v_head_dim", self.sizes("v_shape", [width])[-1])
        start, window = self.number("chunk_start", 0), self.number("window")
        q = self.array(
            (batch, rows, heads, width),
            row["dtype"],
            "l1" if "sharded" in row["memory"] else row["memory"],
        )
        k, v = (
            self.array((batch, keys, key_heads, size), row["other_dtype"], row["other_memory"])
            for size in (width, value_width)
        )
        has_mask = any(name.startswith("mask") for name in self.settings)
        mask = (
            self.sizes("mask_shape", (1, 1, rows, keys)),
            self.settings.get("mask_dtype", row["dtype"]),
        )
        masks = [self.array(*mask, self.settings.get("mask_memory", "dram"))] * has_mask

        def fn(q, k, v, mask=None):
            if start or window:
                lag = jnp.arange(start, start + rows)[:, None] - jnp.arange(keys)[None]
                mask = (lag >= 0) & (lag < (window or keys))
            return ts.attention(
                q,
                k,
                v if self.flag("separate_v", True) else k[..., :value_width],
                mask=mask,
                is_causal=self.flag("causal", False) and not start,
                q_chunk_size=self.number("q_chunk_size", 32),
                k_chunk_size=self.number("k_chunk_size", 32 if rows > 1 else None),
                exp_approx_mode=self.flag("exp_approx_mode"),
            )

        where = (
            ts.L1_MEMORY_CONFIG if row["out_memory"] not in ("", "dram") else ts.DRAM_MEMORY_CONFIG
        )
        return self.offloaded(fn, q, k, v, *masks, config=where, fidelity="HiFi2")

    def image(self, shape, shard=None):
        """As the row has it sharded. If that leaves no room for the halo, it comes from DRAM."""
        row, down = self.row, self.number("cores_nhw")
        if self.is_sliced:
            config = ts.DRAM_MEMORY_CONFIG
        elif shard:
            config = self.in_shards(shape, shard)
        else:
            config = self.on_cores(shape, down, self.number("cores_c")) if down else row["memory"]
        return self.array(shape, row["dtype"], config)

    def convolved(
        self, x, width, dtype, *, kernel=None, config=ts.DRAM_MEMORY_CONFIG, data_format=None
    ):
        groups = self.number("groups", 1)
        shape = (*(kernel or self.sizes("kernel")), x.shape[-1] // groups, width)
        bias = [self.array((width,), "bfloat16", "dram")] * self.flag("bias", False)
        fn = functools.partial(
            ts.conv2d,
            stride=self.sizes("stride", 1),
            padding=self.sizes("padding", "SAME"),
            dilation=self.sizes("dilation", 1),
            groups=groups,
            activation=self.settings.get("activation"),
            packer_l1_acc=self.flag("packer_l1_acc"),
            input_layout=self.settings.get("layout", "tile"),
            conv_config=ts.Conv2dConfig(
                act_block_h_override=32 * self.sizes("act_block", [0])[0],
                enable_act_double_buffer=self.flag("act_double_buffer", False),
                enable_weights_double_buffer=self.flag("weights_double_buffer", False),
            ),
        )
        weights = self.array(shape, dtype, "dram")
        return self.offloaded(fn, x, weights, *bias, config=config, data_format=data_format)

    def conv2d(self):
        x = self.image(self.shape)
        return self.convolved(x, self.number("out_channels"), self.row["other_dtype"])

    def halo(self):
        """That of a convolution whose result is as small as it can be."""
        width = self.sizes("logical", self.shape)[-1]
        width = self.shape[-1] if width < 8 else width
        shape = (self.number("batch"), *self.sizes("input_hw"), width)
        x = self.image(shape, self.sizes("out_shard"))
        across = math.ceil(width / self.sizes("out_shard", [width])[-1])
        return self.convolved(x, 32 * across, "bfloat4_b", data_format="bfloat4_b")

    def pool(self):
        padding = self.sizes("padding")
        padding = [padding[:2], padding[2:]] if len(padding) == 4 else [(n, n) for n in padding]
        start, combine = (-np.inf, lax.max) if self.row["op"] == "max_pool" else (0.0, lax.add)
        window, stride, dilation = (
            (1, *self.sizes(name), 1) for name in ("kernel", "stride", "dilation")
        )

        def fn(x):
            pads = [(0, 0), *padding, (0, 0)]
            return lax.reduce_window(x, start, combine, window, stride, pads, None, dilation)

        return self.offloaded(fn, self.image(self.shape), config=ts.DRAM_MEMORY_CONFIG)

    def reshard(self):
        row, shard = self.row, self.sizes("out_shard")
        memory = row["out_memory"] or "l1"
        target = (
            self.in_shards(self.shape, shard)
            if shard and "sharded" in memory
            else self.config(memory, self.shape)
        )
        if row["op"] == "to_sharded" and self.settings.get("layout") == "row_major":
            # Only a convolution takes such an input.
            image = (1, math.prod(self.shape[:-1]) // 32, 32, self.shape[-1])
            x = self.array(image, row["dtype"], row["memory"])
            return self.convolved(
                x, image[-1], "bfloat4_b", kernel=(1, 3), config=target, data_format="bfloat4_b"
            )
        source = self.config(row["memory"], self.shape)
        if source.shard_spec and source.shard_spec == target.shard_spec:  # `cores` is only one's
            source = self.config(row["memory"], self.shape, self.cores // 2 or 2)
        return lambda x: ts.grid_put(x, target), [self.array(self.shape, row["dtype"], source)]

    def relayout(self):
        """The launch of a reshape to rows of another width, or from them."""
        row, other = self.row, (math.prod(self.shape) // 16, 16)
        if row["op"] == "untilize":
            return self.offloaded(lambda x: x.reshape(other), self.x, config=ts.DRAM_MEMORY_CONFIG)
        return self.offloaded(
            lambda x: x.reshape(self.shape), self.array(other, row["dtype"], "dram")
        )

    def create_heads(self):
        row, size = self.row, self.number("head_dim") or self.sizes("out_shape")[-1]
        if not self.flag("decode"):
            return self.offloaded(
                lambda x: x.reshape(x.shape[0], x.shape[2], -1, size).swapaxes(1, 2), self.x
            )
        x = self.array((self.number("batch"), self.shape[-1]), row["dtype"], row["memory"])
        return self.offloaded(lambda x: x.reshape(len(x), -1, size), x)

    def concat_heads(self):
        row = self.row
        if not self.flag("decode"):
            return self.offloaded(
                lambda x: x.swapaxes(1, 2).reshape(len(x), x.shape[2], -1), self.x
            )
        shape = (self.number("batch"), self.number("q_heads"), self.shape[-1])
        return self.offloaded(
            lambda x: x.reshape(len(x), -1), self.array(shape, row["dtype"], row["memory"])
        )

    def rotary(self):
        row, (*_, rows, width) = self.row, self.shape

        def fn(x, cosines, sines):
            if self.settings.get("kernel") == "llama":
                turned = jnp.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(x.shape)
            else:
                turned = jnp.concatenate([-x[..., width // 2 :], x[..., : width // 2]], -1)
            return x * cosines + turned * sines

        memory = "l1" if "sharded" in row["memory"] else row["other_memory"]
        table = self.array((1, 1, rows, width), "bfloat16", memory)
        table = self.other if "sharded" in row["other_memory"] else table
        return self.offloaded(fn, self.x, table, table)

    def update_cache(self):
        row, shape = self.row, self.shape
        if row["op"] == "update_cache":
            shape = (self.number("batch"), self.number("kv_heads"), 1, shape[-1])
        cache = (*shape[:2], 32 + shape[2], shape[3])
        arrays = (
            self.array(cache, row["other_dtype"], "dram"),
            self.array(shape, row["dtype"], row["memory"]),
        )
        fn = functools.partial(lax.dynamic_update_slice, start_indices=(0, 0, 32, 0))
        return self.offloaded(
            fn, *arrays, data_format=row["other_dtype"], config=ts.DRAM_MEMORY_CONFIG
        )

    def embedding(self):
        row = self.row
        shape = (
            sizes(row["other_shape"])[-2:]
            if row["other_shape"]
            else (32, self.sizes("out_shape")[-1])
        )
        return self.offloaded(
            lambda table, ids: table[ids],
            self.array(shape, row["other_dtype"], row["other_memory"]),
            self.x,
        )

    def topk(self):
        return self.offloaded(lambda x: lax.top_k(x, self.number("k")), self.x)

    def concat(self):
        axis, count = self.number("dim"), self.number("inputs")
        shape = list(sizes(self.row["other_shape"]))
        if whole := self.sizes("out_shape"):
            shape[axis] = (whole[axis] - self.shape[axis]) // (count - 1)
        other = self.array(shape, self.row["other_dtype"], self.row["other_memory"])
        return self.offloaded(lambda *xs: jnp.concatenate(xs, axis), self.x, *[other] * (count - 1))

    def group_norm(self):
        def fn(x):
            groups = x.reshape(
                len(x), -1, self.number("groups"), x.shape[-1] // self.number("groups")
            )
            return jax.nn.standardize(groups, (1, 3)).reshape(x.shape)

        return self.offloaded(fn, self.x)

    def upsample(self):
        height, width = self.sizes("scale")
        return self.offloaded(lambda x: x.repeat(height, 1).repeat(width, 2), self.x)

    def function(self):
        """A function, its arguments, and the launch that the row is of. None is all of them."""
        name = self.row["op"]
        method, launch = METHODS.get(name, (name, None))
        if name in ("add", "sub", "mul", "div", "scaled_add"):
            return *self.binary(), None
        if name in ELEMENTWISE | OTHERS:
            return *self.offloaded((ELEMENTWISE | OTHERS)[name], self.x), None
        if name not in METHODS and name not in OWN_METHODS:
            raise ValueError(f"no call stands for {name}")
        return *getattr(self, method)(), launch


OWN_METHODS = (
    *(
        "cast",
        "softmax",
        "matmul",
        "sparse_matmul",
        "create_heads",
        "concat_heads",
        "rotary",
    ),
    *("update_cache", "topk", "concat", "group_norm", "upsample"),
)
METHODS = {
    **dict.fromkeys(NORMS, ("norm", None)),
    **dict.fromkeys(COLLECTIVES, ("collective", None)),
    **dict.fromkeys(("sdpa", "sdpa_decode", "mla", "mla_decode"), ("attention", "attention")),
    **dict.fromkeys(("reshard", "to_sharded", "to_interleaved"), ("reshard", "reshard")),
    **{name: ("pool", name) for name in ("max_pool", "avg_pool")},
    **{name: ("relayout", name) for name in ("tilize", "untilize")},
    **{name: (name, name) for name in ("conv2d", "halo")},
    "embedding": ("embedding", "gather"),
    "sum": ("sum", "reduce"),
    "fill_cache": ("update_cache", None),
}
ACTIVATIONS = {None: lambda x: x, "relu": jax.nn.relu, "silu": jax.nn.silu, "gelu": jax.nn.gelu}


def on_each_tile(a, b):
    batch = tuple(range(b.ndim - 2))
    return lax.dot_general(a, b, (((a.ndim - 1,), (b.ndim - 2,)), (batch, batch)))


def with_two_batch_axes(x):
    """ttnn copies the pages even if one axis has size 1, where a plan would launch nothing."""
    return x.reshape(2, -1, *x.shape[2:]) if 1 in x.shape[:2] else x
