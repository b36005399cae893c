"""A case for each registered op, by its kind. `test_conformance.py` fails for an op with none."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import tessella as ts
from tessella.core._tensor import Tensor
from tessella.core.programs._layout import SOURCE, TARGET
from tessella.ops.attention._op import Attention
from tessella.ops.collective._programs import collective_programs
from tessella.ops.rope._op import Rope
from tessella.ops.sampling._op import Sampling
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
    has_derivative: bool = True


def _stock(fn, least_operations=X.size):
    return Case(lambda x: ts.offload(fn, fuse=False)(x), fn, least_operations=least_operations)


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


CASES = {
    "collective": Case(
        _gathered,
        lambda x: jnp.concatenate([x, x]),
        lambda op, x: _executed(collective_programs(op, simulated=2), op.device, x),
    ),
    "copy": _stock(lambda x: x[::-1], least_operations=0),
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


def _priced(cls, name, result, *operands):
    result, *operands = (Tensor(shape, "bfloat16") for shape in (result, *operands))
    return cls(name=name, operands=tuple(operands), result=result, device=ts.device("n300"))


PRICED_ONLY = {
    "attention": (_priced(Attention, "attention", *[(1, 64, 64)] * 3), 2 * 2 * 64**3),
    "rope": (_priced(Rope, "rope", X.shape, X.shape), 3 * X.size),
    "sampling": (_priced(Sampling, "top_k", (64, 32), X.shape), X.size),
}
"""Those that only `llm.estimate` launches, each with the least arithmetic that it must do."""
