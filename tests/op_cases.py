"""A case for each registered op, by its kind. `test_conformance.py` fails for an op with none."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import spellings
from flax import linen

import tessella as ts
from tessella.core.programs._layout import SOURCE, TARGET
from tessella.ops.collective._programs import collective_programs
from tessella.sim._engine import execute_program
from tessella.sim._storage import Storage

from support import mesh_of, normal

X, GAMMA = normal(64, 64), normal(64, seed=1)
TENSIX, BOTH = ("n300",), ("n300", "bow")


@dataclasses.dataclass(frozen=True)
class Case:
    call: Callable
    """A user's function of x, on the default device, that launches the op."""
    reference: Callable
    interpreted: Callable | None = None
    """Runs the op's timed program on x. Without it, the program is checked against the shapes."""
    least_operations: int = X.size
    devices: tuple[str, ...] = BOTH
    tolerance: float = 1e-5
    chips_error: float = 0
    """If it runs on the matrix unit. `tolerance` is then for the same ops in float32."""
    has_derivative: bool = True
    is_offloaded: bool = False
    """Whether the call is its reference under `offload`."""
    reads_halo: bool = False
    """Then other launches move its arrays to and from DRAM."""


def _stock(fn, least_operations=X.size):
    return Case(
        lambda x: ts.offload(fn, fuse=False)(x),
        fn,
        least_operations=least_operations,
        is_offloaded=True,
    )


def _row_op(call, reference):
    return Case(call, reference, lambda op, x: call(x, interpret=True))


def _executed(programs, device, sent):
    storage = Storage({SOURCE: sent})
    for program in programs:
        execute_program(program, device, storage)
    return storage.result(TARGET)


def _on_tiles(x, tiles=range(4)):
    return ts.tile_put_sharded(x.reshape(4, -1, x.shape[-1]), tiles)


def _gathered(x):
    specs = {"in_specs": jax.P("d"), "out_specs": jax.P("d")}
    return jax.shard_map(lambda x: ts.all_gather(x, "d", axis=0), mesh=mesh_of(d=2), **specs)(x)


def _dequantized(x):
    quantized = ts.precision.quantize(x, ts.precision.Quantizer(scaling="mxfp8"))
    return quantized.dequantize()


def _images(x):
    return x.reshape(-1, 8, 8, 64)


def _attention(attend):
    def fn(x):
        heads = x.reshape(-1, 64, 2, 32)
        return attend(heads, heads, heads, is_causal=True)

    return fn


def _grouped(x):
    return jax.nn.standardize(x.reshape(-1, 64, 4, 16), (1, 3)).reshape(x.shape)


def _rotated(x):
    return spellings.ROPE_HALVES[1](x, GAMMA[None, :32], GAMMA[None, 32:])


KERNEL = normal(3, 3, 64, 32, seed=2) / 24

CASES = {
    "attention": Case(
        _attention(ts.attention),
        _attention(ts.reference.attention),
        least_operations=3 * 64**3,
        chips_error=0.04,
    ),
    "conv2d": Case(
        lambda x: ts.conv2d(_images(x), KERNEL, padding=1),
        lambda x: ts.reference.conv2d(_images(x), KERNEL, padding=1),
        least_operations=2 * 64 * KERNEL.size,
        chips_error=0.02,
        reads_halo=True,
    ),
    "gather": _stock(lambda x: x[jnp.arange(len(x)) // 2], least_operations=0),
    "group_norm": _stock(_grouped),
    "heads": _stock(lambda x: x.reshape(-1, 64, 2, 32).swapaxes(1, 2), least_operations=0),
    "pool": dataclasses.replace(
        _stock(lambda x: linen.max_pool(_images(x), (2, 2), (2, 2))), reads_halo=True
    ),
    "upsample": dataclasses.replace(
        _stock(lambda x: _images(x).repeat(2, 1).repeat(2, 2), least_operations=0), devices=TENSIX
    ),
    "rope": _stock(_rotated),
    "sampling": _stock(lambda x: jax.lax.top_k(x, 8)[0]),
    "scan": _stock(lambda x: x.reshape(-1, 32, 32).cumsum(0)),
    "collective": Case(
        _gathered,
        lambda x: jnp.concatenate([x, x]),
        lambda op, x: _executed(collective_programs(op, simulated=2), op.device, x),
    ),
    "copy": _stock(lambda x: x[::2], least_operations=0),
    "elementwise": _stock(jnp.exp),
    "map": Case(
        lambda x: ts.tile_map(jnp.exp, _on_tiles(x)).array.reshape(x.shape),
        jnp.exp,
    ),
    "matmul": _stock(lambda x: x @ x[:64], least_operations=2 * 64**3),
    "move": Case(
        lambda x: ts.tile_put_sharded(_on_tiles(x), (7, 0, 5, 9)).array.reshape(x.shape),
        lambda x: x,
        lambda op, x: _executed(op.programs(), op.device, x.view(np.uint32)).view(x.dtype),
    ),
    "norm": _row_op(
        lambda x, **options: ts.rms_norm(x, GAMMA, **options),
        lambda x: ts.reference.rms_norm(x, GAMMA),
    ),
    "quantize": Case(_dequantized, lambda x: x, tolerance=2**-4, has_derivative=False),
    "reduce": _stock(functools.partial(jnp.sum, axis=1)),
    "reshard": Case(
        lambda x: ts.grid_put(ts.grid_put(x, ts.DRAM_MEMORY_CONFIG), ts.L1_MEMORY_CONFIG).array,
        lambda x: x,
        lambda op, x: _executed(op.programs(), op.device, x),
        devices=TENSIX,
    ),
    "row_kernel": _row_op(
        ts.rows.kernel(lambda x: x * ts.rows.sum(x)), lambda x: x * x.sum(-1, keepdims=True)
    ),
    "softmax": _stock(jax.nn.softmax),
    "transpose": _stock(jnp.transpose, least_operations=0),
}
