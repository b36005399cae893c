"""The calls whose results are frozen. They use public names only, so any release can run them."""

import dataclasses
import enum
import functools
import importlib
import inspect
import json
import pathlib
import zlib

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import tessella as ts

MODULES = (
    *("", ".reference", ".testing", ".rows", ".planning", ".precision", ".llm", ".compat"),
    *(".compat.tessellate_ipu", ".nn.linen", ".nn.nnx", ".nn.equinox"),
)
DATA = pathlib.Path(__file__).parent / "data"
X = (np.arange(4 * 72).reshape(4, 72) ** 2 % 101 / 16 - 3).astype(np.float32)
GAMMA, W = X[1] / 4, np.resize(X, (72, 72)) / 8


def load(commit, fn):
    stored = (DATA / f"{commit}_{fn.__name__}.exported").read_bytes()
    exported = jax.export.deserialize(bytearray(stored))
    return exported, jax.device_put(X, _replicated(exported.nr_devices))


def _replicated(devices):
    auto = (jax.sharding.AxisType.Auto,)
    mesh = jax.make_mesh((devices,), ("d",), auto, devices=jax.devices()[:devices])
    return jax.NamedSharding(mesh, jax.P())


def summary(report):
    """A report's total, and a checksum of all that it says of cycles and memory."""
    stored = json.loads(report.to_json())
    ops = [{k: op[k] for k in op.keys() - {"source", "scope", "bits"}} for op in stored["ops"]]
    text = json.dumps([[ops[i] for i in stored["order"]], stored["starts"]], sort_keys=True)
    return {"cycles": report.cycles, "launches": len(report.ops), "crc": zlib.crc32(text.encode())}


@jax.custom_jvp
def _softmax(x):
    return jax.nn.softmax(x)


@_softmax.defjvp
def _softmax_jvp(primals, tangents):
    """JAX's own is other ops in each version, and so has another count."""
    y, (dx,) = _softmax(*primals), tangents
    return y, y * (dx - (y * dx).sum(-1, keepdims=True))


def norm_gradient(x):
    norm = lambda x, g: ts.residual_layer_norm(x, x, g, g, gate=g, device="p150")
    results, pull_back = jax.vjp(norm, x, GAMMA)
    return *results, *pull_back(results)


def moves_and_reads(x):
    placed, start = ts.cycle_count(ts.tile_put_sharded(x, range(4), "bow"))
    moved = ts.tile_put_sharded(placed, (7, 1, 2, 9))
    y, end = ts.cycle_count(ts.layer_norm(moved, GAMMA), sync=True)
    return y.array, start.array, end.array


def layouts(x):
    config = ts.create_sharded_memory_config(x.shape, ts.CoreGrid(x=3, y=1), "width")
    placed = ts.grid_put(ts.grid_put(x, ts.L1_MEMORY_CONFIG, device="n150"), config)
    return ts.rms_norm(placed, GAMMA, transpose_out=True, lean=False).array


def formats(x):
    narrow = ts.grid_put(ts.grid_put(x, ts.L1_MEMORY_CONFIG), ts.DRAM_MEMORY_CONFIG, ts.bfloat8_b)
    fused = ts.rms_norm(x, quantize=ts.precision.Quantizer(scaling="mxfp8"))
    apart = ts.precision.quantize(x, ts.precision.Quantizer())
    parts = (a.astype(np.float32) for a in jax.tree.leaves((fused, apart)))
    return ts.layer_norm(narrow, strategy="ttnn").array, *parts


def own_kernels(x):
    softmax = ts.rows.kernel(lambda x: (e := ts.rows.exp(x - ts.rows.max(x))) / ts.rows.sum(e))
    placed = ts.tile_gather(ts.tile_put_sharded(x, range(4), "bow"), (0, 0, 3), (5, 6, 7))
    y, pull_back = jax.vjp(functools.partial(softmax, device="bow"), x)
    return ts.tile_map(lambda a: jnp.abs(a) + 2 * a, placed).array, y, *pull_back(x)


def offloaded_gradient(x):
    weights = ts.grid_put(W, ts.DRAM_MEMORY_CONFIG, ts.bfloat8_b)
    layer = ts.offload(
        lambda x, w: _softmax(jax.nn.standardize(x + jax.nn.relu(x @ w))),
        math_fidelity="HiFi2",
        memory_config=ts.L1_MEMORY_CONFIG,
    )
    return jax.grad(lambda x: (layer(x, weights).array * x).sum())(x)


def recipe(x):
    return ts.precision.matmul(x, W, ts.precision.bf16_with_mxfp8_mixed()).astype(np.float32)


def collectives(x):
    mesh = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Auto,), devices=jax.devices()[:2])

    @jax.shard_map(mesh=mesh, in_specs=jax.P(None, "d"), out_specs=jax.P(None, "d"))
    def spread(x):
        y = ts.layer_norm(x, axis_name="d", device="n300")
        return ts.all_gather(y, "d", device="n300")

    return spread(x)


def planned_model(x):
    def model(weights, x):
        q = ts.conv2d(x[None, :, None], weights["w"][None, None], activation="relu")
        with jax.named_scope("attention"):
            y = jax.nn.dot_product_attention(q, q, q, is_causal=True)[0, :, 0]
        config = ts.MatmulMultiCoreReuseMultiCast1DProgramConfig(
            compute_with_storage_grid_size=(3, 1), in0_block_w=1, per_core_M=1, per_core_N=1
        )
        return ts.softmax(ts.matmul(jax.nn.silu(y), weights["w"], program_config=config))

    overrides = {"attention": ts.Policy(math_fidelity="HiFi4")}
    policy = ts.Policy(weights=ts.bfloat8_b, math_fidelity="LoFi", overrides=overrides)
    return ts.offload(model, "n150", policy=policy, optimize=True)({"w": W}, x)


def plain_model(x):
    q = jax.nn.relu(x @ W)[:, None]
    y = jax.nn.dot_product_attention(q, q, q, is_causal=True)[:, 0]
    return jax.nn.softmax(jax.nn.silu(y) @ W)


_FIRST = [norm_gradient, moves_and_reads]
_RELEASED = [*_FIRST, layouts, formats, own_kernels, offloaded_gradient, recipe, collectives]
ALL = [*_RELEASED, planned_model]
PROGRAMS = {"2326c92": _FIRST, "ce8d15c": _FIRST, "88ee9fe": _RELEASED, "bb63608": _RELEASED}
PROGRAMS |= {"a88cb48": ALL, "49ba4c5": ALL, "73cb4a8": ALL, "3f9763c": ALL, "8cc0496": ALL}
PROGRAMS |= {"973c39e": ALL, "796a73f": ALL, "7995298": ALL}
"""What each commit exported, as functions of `X`."""
CORRECTION, CORRECTED = "49ba4c5", (formats, planned_model)
"""From that commit on, ttnn's norm has all of its bits, and a policy has the chip's."""
RELEASES = "88ee9fe", "3f9763c"
"""The commits whose results, names and stored files are frozen too."""
POLICY = ts.Policy(
    weights=ts.bfloat8_b,
    fp32_accumulate=False,
    overrides={
        "mlp/*": ts.Policy(weights=ts.bfloat4_b, overrides={"*up": ts.Policy(norm="ttnn")}),
        "*/down": ts.Policy(weights=jnp.bfloat16, math_fidelity="HiFi4"),
    },
)
"""Its overrides overlap, and are not in the alphabet's order."""
HAVE_XLAS_BITS = (offloaded_gradient, recipe)


def _dense(x, w):
    return jnp.einsum("...k,kn->...n", x, w)


def _layer_norm(x, gamma):
    centred = x - x.mean(-1, keepdims=True)
    return centred * lax.rsqrt((centred * centred).mean(-1, keepdims=True) + 1e-5) * gamma


def _attend(x, qkv):
    q, k, v = (a.reshape(*x.shape[:2], 4, -1) for a in jnp.split(_dense(x, qkv), 3, -1))
    weights = _softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k) * 0.125)
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(x.shape)


def encoder(w, x, activation=jax.nn.gelu):
    for i in range(2):
        x = _layer_norm(x + _attend(x, w["qkv"][i]), w["gamma"][i])
        hidden = activation(_dense(x, w["up"][i]))
        x = _layer_norm(x + _dense(hidden, w["down"][i]), w["gamma"][i])
    return x


def relu_encoder(w, x):
    """For training, since GELU's derivative is other ops in each version of JAX."""
    return encoder(w, x, jax.nn.relu)


def scanned_decoder(w, x):
    def layer(x, w):
        y = x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * w["gamma"]
        up = _dense(y + 0.5 * _attend(y, w["qkv"]), w["up"])
        return x + _dense(jax.nn.silu(up) * up, w["down"]), None

    return lax.scan(layer, x, w)[0]


def _model_report(model, device, dtype, is_training):
    shapes = {"qkv": (256, 768), "up": (256, 512), "down": (512, 256), "gamma": (256,)}
    w = {name: jax.ShapeDtypeStruct((2, *shape), dtype) for name, shape in shapes.items()}
    fn = ts.offload(model, device)
    step = jax.grad(lambda w, x: fn(w, x).sum()) if is_training else fn
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        return summary(ts.profile(step)(w, jax.ShapeDtypeStruct((2, 64, 256), dtype)))


def _mapped_report(device):
    def on_tile(a, b):
        step = lambda c, row: (c - 0.5 * jnp.tanh(row), None)
        return lax.scan(step, (a @ b).max(0), b)[0] ** 3, jnp.cumsum(a.T.reshape(-1))

    a = ts.tile_put_sharded(jax.ShapeDtypeStruct((4, 32, 32), "float32"), (0, 1, 1, 5), device)
    return summary(ts.profile(functools.partial(ts.tile_map, on_tile))(a, a))


def _gpt2_report(dtype):
    sizes = {"attn.c_attn": (64, 192), "attn.c_proj": (64, 64), "mlp.c_fc": (64, 256)}
    sizes |= {"mlp.c_proj": (256, 64), "ln_1": (64,), "ln_2": (64,)}
    sizes = {f"h.{i}.{name}": shape for i in range(2) for name, shape in sizes.items()}
    weights = {
        f"{name}.{part}": jax.ShapeDtypeStruct(shape if part == "weight" else shape[-1:], dtype)
        for name, shape in (sizes | {"ln_f": (64,), "wte": (100, 64), "wpe": (32, 64)}).items()
        for part in ("weight", "bias")
    }
    run = ts.offload(lambda model, tokens: model(tokens), "n150")
    return summary(ts.profile(run)(ts.llm.GPT2(weights, 2, 4), np.zeros((1, 32), np.int32)))


def _estimate(*args, **kwargs):
    estimate = ts.llm.estimate(*args, **kwargs)
    return {"decode": estimate.decode_cycles, "prefill": estimate.prefill_cycles}


MODELS = {
    f"{model.__name__} on {device}{', training' * is_training}": functools.partial(
        _model_report, model, device, dtype, is_training
    )
    for model, is_training in (
        (encoder, False),
        (relu_encoder, True),
        (scanned_decoder, False),
        (scanned_decoder, True),
    )
    for device, dtype in (("n150", "bfloat16"), ("bow", "float32"))
} | {
    "tile_map on bow": functools.partial(_mapped_report, "bow"),
    "tile_map on p150": functools.partial(_mapped_report, "p150"),
    "GPT2 on n150": functools.partial(_gpt2_report, "bfloat16"),
    "llama-3.2-1b on n300": functools.partial(
        _estimate, "llama-3.2-1b", "n300", device_sampling=True
    ),
}


def _parameters(fn):
    """Each one's kind and default. Annotations are no part of the promise."""

    def shown(default):
        text = getattr(default, "__name__", None) or repr(default)
        return "..." if " at 0x" in text else text

    parameters = inspect.signature(fn).parameters.values()
    return [[p.name, p.kind.name, shown(p.default)] for p in parameters if p.name[0] != "_"]


def _is_ours(value):
    return str(getattr(value, "__module__", "")).startswith("tessella")


def _members(cls):
    if issubclass(cls, enum.Enum):
        return dict.fromkeys(cls.__members__)
    own = {n: v for base in cls.__mro__[::-1] if _is_ours(base) for n, v in vars(base).items()}
    fields = [f.name for f in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    members = dict.fromkeys(fields) | {
        name: _parameters(getattr(cls, name)) if inspect.isroutine(getattr(cls, name)) else None
        for name in own
    }
    public = (n for n in members if n[0] != "_" or n in ("__init__", "__call__"))
    return {name: members[name] for name in public}


def public_names():
    """Each public name, with its parameters if it is a function."""
    names = {}
    for path in (f"tessella{module}" for module in MODULES):
        module = importlib.import_module(path)
        for name in module.__all__:
            value = getattr(module, name)
            is_function = inspect.isroutine(value) and _is_ours(value)
            names[f"{path}.{name}"] = _parameters(value) if is_function else None
            if inspect.isclass(value) and _is_ours(value):
                names |= {f"{path}.{name}.{n}": each for n, each in _members(value).items()}
    return names
