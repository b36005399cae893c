"""An elementwise kernel's values."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from tessella._frozen import Frozen
from tessella.chips._formats import BLOCK_FLOATS
from tessella.core._stock import StockOp
from tessella.core.exact._chip import OnChip, on_host, widened
from tessella.core.exact._products import ALU
from tessella.core.programs._products import activation_of
from tessella.numerics import _functions
from tessella.numerics._smooth_functions import activated_exactly
from tessella.numerics.tensix._rounding import packed
from tessella.numerics.tensix._unary import TABULATED, looked_up
from tessella.numerics.tensix._vector_unit import float32_exp

NARROW = ("bfloat16", *BLOCK_FLOATS)
BINARY = ("add", "sub", "mul", "div")
TTNN_NAMES = {
    "sine": "sin",
    "cosine": "cos",
    "log_plus_one": "log1p",
    "exponential_minus_one": "expm1",
}
"""Those of the tabulated functions whose nodes have another."""
IN_FLOAT32 = {
    **{name: getattr(jnp, name) for name in ("log", "log2", "log1p", "exp2", "expm1", "cbrt")},
    **{name: getattr(jnp, name) for name in ("sin", "cos", "tan", "asin", "acos", "atan")},
    **{name: getattr(lax, name) for name in ("sinh", "cosh", "rsqrt", "erf", "erfc")},
    **{name: getattr(jax.nn, name) for name in ("softplus", "mish", "elu")},
    "hardswish": jax.nn.hard_swish,
    "hardsigmoid": jax.nn.hard_sigmoid,
}
"""The functions of which only a table is known, each with its stand-in for other formats."""
UNARY = (*(name for name in TABULATED if name not in IN_FLOAT32), "relu", "relu6")


class Tabulated(Frozen):
    """The recipe for one of those."""

    name: str

    def __call__(self, chip: OnChip[StockOp], x: jax.Array) -> Sequence[jax.Array]:
        x = chip.loaded(0, x)
        if chip.op.result.dtype in NARROW and chip.op.dtype in NARROW and not chip.is_ipu:
            return [chip.stored(looked_up(chip.compute, self.name, x))]
        y = IN_FLOAT32[self.name](x)
        return [jnp.where(jnp.isnan(y), y, chip.stored(y))]


def elementwise(chip: OnChip[StockOp], *operands: jax.Array) -> Sequence[jax.Array]:
    op, (x, *others) = chip.op, [chip.loaded(*each) for each in enumerate(operands)]
    if op.name == "cast":
        return [chip.cast(x)]
    if op.name in UNARY:
        return [chip.stored(_unary(chip, op.name, x))]
    y = others[0] if others else x
    if op.activation and op.name == "mul":
        x = _unary(chip, op.activation, x)
        x = x if chip.is_ipu else chip.by_blocks(lambda x: packed(ALU, x, op.operands[0].dtype), x)
    formats = {each.dtype for each in (*op.operands, *op.results)}
    is_narrow = not chip.is_ipu and not formats.isdisjoint(NARROW)
    compute = chip.compute.with_unit(phases=4, fp32_accumulate=chip.result_format not in NARROW)
    if op.name in ("add", "sub"):
        y = -y if op.name == "sub" else y
        total = compute.add(x, y) if is_narrow else ALU.add(x, y)
        total = activated_exactly(ALU, op.activation, total)
        return [chip.packed(total) if is_narrow else chip.stored(total)]
    has_blocks = any(each.dtype in BLOCK_FLOATS for each in op.operands)
    if op.name == "mul" and (op.approximate or has_blocks) and is_narrow:  # on the matrix unit
        return [chip.packed(compute.multiply(x, y))]
    return [chip.stored(ALU.mul(x, y) if op.name == "mul" else ALU.flush(x / ALU.seal(y)))]


def scaled_add(chip: OnChip[StockOp], *operands: jax.Array) -> Sequence[jax.Array]:
    """Returns a + scale * b on an IPU, which rounds the product too."""
    a, b = (chip.loaded(*each) for each in enumerate(operands[:2]))
    scale = on_host(widened(operands[2]), chip.result_format)
    return [chip.stored(ALU.add(a, chip.stored(ALU.mul(scale, b))))]


def _unary(chip: OnChip[StockOp], name: str, x: jax.Array) -> jax.Array:
    name, is_narrow = activation_of(chip.op, name), chip.op.operands[0].dtype in NARROW
    y: jax.Array
    if name in TABULATED and is_narrow and not chip.is_ipu:
        is_fast = name == "exp" and chip.op.approximate
        y = looked_up(chip.compute, "exp_approx" if is_fast else name, x)
    elif name == "exp":
        y = _functions.exp(ALU, x) if chip.is_ipu else float32_exp(ALU, x)
    elif name in ("sqrt", "reciprocal"):
        y = jnp.sqrt(x) if name == "sqrt" else 1 / x
    else:
        y = activated_exactly(ALU, name, x)
    return y
