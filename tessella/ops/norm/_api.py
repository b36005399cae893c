"""The public norm functions."""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeVar, Unpack, overload

import jax
from jax.typing import ArrayLike

from tessella._norm_options import NormOptions, Options, PlacingOptions, with_options
from tessella.arrays._grid_sharded import GridShardedArray
from tessella.arrays._placed import PlacedArray
from tessella.arrays._quantized import Quantized, Quantizer
from tessella.arrays._tile_sharded import TileShardedArray
from tessella.core._arguments import Arguments
from tessella.core._eager import jitted_if_eager
from tessella.errors import PlacementError, TileMemoryError, UnsupportedError, _ArgumentError
from tessella.ops.norm._binding import OPERANDS, norm

_Placed = TypeVar("_Placed", bound=TileShardedArray | GridShardedArray)
_Operand = ArrayLike | PlacedArray
_Row = _Operand | None
_Result = jax.Array | TileShardedArray | GridShardedArray


# fmt: off
@overload
def layer_norm(x: ArrayLike, gamma: _Row = None, beta: _Row = None,
    **options: Unpack[Options]) -> jax.Array: ...
@overload
def layer_norm(x: _Placed, gamma: _Row = None, beta: _Row = None,
    **options: Unpack[PlacingOptions]) -> _Placed: ...
@overload
def layer_norm(x: _Operand, gamma: _Row = None, beta: _Row = None, *,
    quantize: Quantizer, **options: Unpack[PlacingOptions]) -> Quantized: ...
@overload
def layer_norm(x: _Operand, gamma: _Row = None, beta: _Row = None,
    **options: Unpack[NormOptions]) -> _Result | Quantized: ...
# fmt: on
@jitted_if_eager
@with_options(eps=1e-5)
def layer_norm(
    x: _Operand, gamma: _Row = None, beta: _Row = None, **options: Unpack[NormOptions]
) -> Any:
    """y = (x - mean) / sqrt(variance + eps) * gamma + beta over the last axis, with a chip's bits.

    Args:
        x: any rank and width. An array that is sharded, over tiles or a grid, is worked on by its
            own tiles, and any other by as many as the strategy can use.
        gamma: shape (width,); or (examples, 1, width) for a plain x of three axes, as adaLN has it;
            or a `TileShardedArray` with one row on each of x's tiles.
        beta: as `gamma`.
        eps: a fixed number, not negative.
        strategy: `rows`, `stream`, `split`, `unfused`, or `auto` for the fastest that fits. It
            changes the cycles and never the bits. `ttnn` models Tenstorrent's own kernel, with its
            rounding, which depends on the shards; `auto` never picks it.
        device: the chip; if None, that of the placed operands, else the default device.
        interpret: run the tile program on simulated memory. Much slower, with the same bits.
        memory_config: where the results go, on Tensix. If None, where x is; but a result that x's
            shards do not fit, being transposed or a kcat operand, goes to DRAM.
        zero_centered_gamma: scale by 1 + gamma.
        transpose_out: x is [..., rows, width], and y leaves as [..., width, rows].
        kcat_pages: in place of y, return [y_hi | y_hi | y_lo | ones | zeros], so many pages of 32
            wide. See `kcat_weights`.
        lean: if False, price Tensix's library design, which makes a call for each operation, in
            place of the generated kernel, and set its compute units up for each page. Timing only.
        sfpu_broadcast: if True, price the library design too, with the vector unit spreading the
            row statistics over their pages, and not a scalar core. Timing only.
        math_fidelity: for `ttnn`: `LoFi`, `HiFi2`, `HiFi3` or, by default, `HiFi4`.
        fp32_accumulate: for `ttnn`. By default True for LayerNorm and False for RMSNorm.
        approximate: for `ttnn`: its `math_approx_mode`, which takes the fast square root. By
            default True only for RMSNorm with 16-bit sums.
        gamma_layout: for `ttnn`: `tile`, the default, pads gamma and beta to whole pages, and
            `row_major` does not. Timing only.
        quantize: a `tessella.precision.Quantizer`. In place of y, return it as `Quantized`, from
            the same launch. That has no derivative; `precision.norm_dense` has.
        axis_name: inside `jax.shard_map`, the mesh axes over which each row is spread. x, gamma
            and beta are then this chip's columns.

    Returns:
        y, with the shape, dtype and placement of x unless an option says otherwise.

    Raises:
        TileMemoryError: the plan does not fit.
        PlacementError: the operands are on different tiles or devices, or shards do not cover one.
        UnsupportedError: the chip lacks an operand's dtype, or the strategy does not apply.
        ValueError: any other bad argument.
    """
    return norm({"x": x, "gamma": gamma, "beta": beta}, options, centres=True)[1]


# fmt: off
@overload
def rms_norm(x: ArrayLike, gamma: _Row = None,
    **options: Unpack[Options]) -> jax.Array: ...
@overload
def rms_norm(x: _Placed, gamma: _Row = None,
    **options: Unpack[PlacingOptions]) -> _Placed: ...
@overload
def rms_norm(x: _Operand, gamma: _Row = None, *,
    quantize: Quantizer, **options: Unpack[PlacingOptions]) -> Quantized: ...
@overload
def rms_norm(x: _Operand, gamma: _Row = None,
    **options: Unpack[NormOptions]) -> _Result | Quantized: ...
# fmt: on
@jitted_if_eager
@with_options(eps=1e-6)
def rms_norm(x: _Operand, gamma: _Row = None, **options: Unpack[NormOptions]) -> Any:
    """y = x / sqrt(mean(x * x) + eps) * gamma over the last axis. Otherwise as `layer_norm`."""
    return norm({"x": x, "gamma": gamma}, options, centres=False)[1]


# fmt: off
@overload
def residual_layer_norm(x: ArrayLike, residual: _Operand, gamma: _Row = None, beta: _Row = None, *,
    gate: _Row = None, write_h: Literal[True] = True, transpose_residual: bool = False,
    **options: Unpack[Options]) -> tuple[jax.Array, jax.Array]: ...
@overload
def residual_layer_norm(x: _Placed, residual: _Operand, gamma: _Row = None, beta: _Row = None, *,
    gate: _Row = None, write_h: Literal[True] = True, transpose_residual: bool = False,
    **options: Unpack[PlacingOptions]) -> tuple[_Placed, _Placed]: ...
@overload
def residual_layer_norm(x: ArrayLike, residual: _Operand, gamma: _Row = None, beta: _Row = None, *,
    gate: _Row = None, write_h: Literal[False], transpose_residual: bool = False,
    **options: Unpack[Options]) -> tuple[None, jax.Array]: ...
@overload
def residual_layer_norm(x: _Operand, residual: _Operand, gamma: _Row = None, beta: _Row = None, *,
    gate: _Row = None, write_h: bool = True, transpose_residual: bool = False,
    **options: Unpack[NormOptions]) -> tuple[_Result | None, _Result | Quantized]: ...
# fmt: on
@jitted_if_eager
@with_options(eps=1e-5)
def residual_layer_norm(
    x: _Operand,
    residual: _Operand,
    gamma: _Row = None,
    beta: _Row = None,
    *,
    gate: _Row = None,
    write_h: bool = True,
    transpose_residual: bool = False,
    **options: Unpack[NormOptions],
) -> Any:
    """h = x + residual * gate and y = layer_norm(h), in one kernel.

    h is rounded to x's dtype before it is normalised. Other arguments are as for `layer_norm`.

    Args:
        residual: the shape of x.
        gate: as `gamma`, or a scalar.
        write_h: if False, h is not written back and None stands in its place.
        transpose_residual: x is [..., rows, width], and the residual arrives as [..., width, rows].

    Returns:
        (h, y). h has the shape and dtype of x.
    """
    operands = {"x": x, "residual": residual, "gate": gate, "gamma": gamma, "beta": beta}
    return norm(operands, options, centres=True, write_h=write_h, turns_residual=transpose_residual)


# fmt: off
@overload
def residual_rms_norm(x: ArrayLike, residual: _Operand, gamma: _Row = None, *,
    gate: _Row = None, write_h: Literal[True] = True, transpose_residual: bool = False,
    **options: Unpack[Options]) -> tuple[jax.Array, jax.Array]: ...
@overload
def residual_rms_norm(x: _Placed, residual: _Operand, gamma: _Row = None, *,
    gate: _Row = None, write_h: Literal[True] = True, transpose_residual: bool = False,
    **options: Unpack[PlacingOptions]) -> tuple[_Placed, _Placed]: ...
@overload
def residual_rms_norm(x: ArrayLike, residual: _Operand, gamma: _Row = None, *,
    gate: _Row = None, write_h: Literal[False], transpose_residual: bool = False,
    **options: Unpack[Options]) -> tuple[None, jax.Array]: ...
@overload
def residual_rms_norm(x: _Operand, residual: _Operand, gamma: _Row = None, *,
    gate: _Row = None, write_h: bool = True, transpose_residual: bool = False,
    **options: Unpack[NormOptions]) -> tuple[_Result | None, _Result | Quantized]: ...
# fmt: on
@jitted_if_eager
@with_options(eps=1e-6)
def residual_rms_norm(
    x: _Operand,
    residual: _Operand,
    gamma: _Row = None,
    *,
    gate: _Row = None,
    write_h: bool = True,
    transpose_residual: bool = False,
    **options: Unpack[NormOptions],
) -> Any:
    """h = x + residual * gate and y = rms_norm(h). Otherwise as `residual_layer_norm`."""
    operands = {"x": x, "residual": residual, "gate": gate, "gamma": gamma}
    return norm(
        operands, options, centres=False, write_h=write_h, turns_residual=transpose_residual
    )


class Support(NamedTuple):
    """True if the call would work. Otherwise `reason` says why not, and what to do."""

    ok: bool
    reason: str

    def __bool__(self) -> bool:
        return self.ok


def supported(
    x: Any,
    *operands: Any,
    strategy: str = "auto",
    op: Callable[..., Any] = layer_norm,
    **options: Any,
) -> Support:
    """Whether `op(x, *operands, strategy=strategy, **options)` applies and fits on the chip.

    Nothing is allocated or simulated, and `jax.ShapeDtypeStruct`s will do. It answers for the
    forward kernel; a backward one needs more memory.

    Returns:
        (ok, reason), which is true if `ok` is.

    Raises:
        ValueError: an argument is wrong on any chip, such as an unknown strategy.
    """
    if not callable(op):
        raise _ArgumentError(f"op={op!r} is not a function; pass one such as tessella.rms_norm")
    named = {name: options.pop(name) for name in OPERANDS if name in options}
    call = functools.partial(op, strategy=strategy, **options)
    try:
        jax.eval_shape(lambda traced: traced.apply(call), Arguments((x, *operands), named))
    except (PlacementError, TileMemoryError, UnsupportedError) as error:
        return Support(False, str(error))
    return Support(True, "")
