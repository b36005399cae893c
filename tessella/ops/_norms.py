"""The public norm functions."""

from typing import Any

from jax.typing import ArrayLike

from tessella.arrays._memory_config import MemoryConfig
from tessella.arrays._placed import PlacedArray
from tessella.arrays._quantized import Quantizer
from tessella.chips._catalog import DeviceLike
from tessella.ops._meshes import AxisName
from tessella.ops._norm_binding import norm

_Operand = ArrayLike | PlacedArray


def layer_norm(
    x: _Operand,
    gamma: _Operand | None = None,
    beta: _Operand | None = None,
    *,
    eps: float = 1e-5,
    strategy: str = "auto",
    device: DeviceLike = None,
    interpret: bool = False,
    memory_config: MemoryConfig | None = None,
    zero_centered_gamma: bool = False,
    transpose_out: bool = False,
    kcat_pages: int | None = None,
    lean: bool = True,
    sfpu_broadcast: bool = False,
    math_fidelity: str | None = None,
    fp32_accumulate: bool | None = None,
    gamma_layout: str | None = None,
    quantize: Quantizer | None = None,
    axis_name: AxisName | None = None,
) -> Any:
    """y = (x - mean) / sqrt(variance + eps) * gamma + beta over the last axis, with a chip's bits.

    Args:
        x: any rank and width. An array that is sharded, over tiles or a grid, is worked on by its
            own tiles, and any other by as many as the strategy can use.
        gamma: shape (width,), or a `TileShardedArray` with one such row on each of x's tiles.
        beta: as `gamma`.
        eps: a fixed number, not negative.
        strategy: `rows`, `stream`, `split`, `unfused`, or `auto` for the fastest that fits. It
            changes the cycles and never the bits. `ttnn` models Tenstorrent's own kernel, with its
            rounding; `auto` never picks it.
        device: the chip; if None, that of the placed operands, else the default device.
        interpret: run the tile program on simulated memory. Much slower, with the same bits.
        memory_config: where the results go, on Tensix. If None, where x is; but a result that x's
            shards do not fit, being transposed or a kcat operand, goes to DRAM.
        zero_centered_gamma: scale by 1 + gamma.
        transpose_out: x is [..., rows, width], and y leaves as [..., width, rows].
        kcat_pages: in place of y, return [y_hi | y_hi | y_lo | ones | zeros], so many pages of 32
            wide. See `kcat_weights`.
        lean: set up Tensix's compute units once for each pass, not for each page. Timing only.
        sfpu_broadcast: Tensix's vector unit spreads the row statistics over their pages, and not
            a scalar core. Timing only.
        math_fidelity: for `ttnn`: `LoFi`, `HiFi2`, `HiFi3` or, by default, `HiFi4`.
        fp32_accumulate: for `ttnn`. By default True for LayerNorm and False for RMSNorm.
        gamma_layout: for `ttnn`: `tile`, the default, or `row_major`. Timing only.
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
    return norm(**locals(), subtracts_mean=True)[1]


def rms_norm(
    x: _Operand,
    gamma: _Operand | None = None,
    *,
    eps: float = 1e-6,
    strategy: str = "auto",
    device: DeviceLike = None,
    interpret: bool = False,
    memory_config: MemoryConfig | None = None,
    zero_centered_gamma: bool = False,
    transpose_out: bool = False,
    kcat_pages: int | None = None,
    lean: bool = True,
    sfpu_broadcast: bool = False,
    math_fidelity: str | None = None,
    fp32_accumulate: bool | None = None,
    gamma_layout: str | None = None,
    quantize: Quantizer | None = None,
    axis_name: AxisName | None = None,
) -> Any:
    """y = x / sqrt(mean(x * x) + eps) * gamma over the last axis. Otherwise as `layer_norm`."""
    return norm(**locals(), subtracts_mean=False)[1]


def residual_layer_norm(
    x: _Operand,
    residual: _Operand,
    gamma: _Operand | None = None,
    beta: _Operand | None = None,
    *,
    gate: _Operand | None = None,
    write_h: bool = True,
    eps: float = 1e-5,
    strategy: str = "auto",
    device: DeviceLike = None,
    interpret: bool = False,
    memory_config: MemoryConfig | None = None,
    zero_centered_gamma: bool = False,
    transpose_residual: bool = False,
    transpose_out: bool = False,
    kcat_pages: int | None = None,
    lean: bool = True,
    sfpu_broadcast: bool = False,
    math_fidelity: str | None = None,
    fp32_accumulate: bool | None = None,
    gamma_layout: str | None = None,
    quantize: Quantizer | None = None,
    axis_name: AxisName | None = None,
) -> tuple[Any, Any]:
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
    return norm(**locals(), subtracts_mean=True)


def residual_rms_norm(
    x: _Operand,
    residual: _Operand,
    gamma: _Operand | None = None,
    *,
    gate: _Operand | None = None,
    write_h: bool = True,
    eps: float = 1e-6,
    strategy: str = "auto",
    device: DeviceLike = None,
    interpret: bool = False,
    memory_config: MemoryConfig | None = None,
    zero_centered_gamma: bool = False,
    transpose_residual: bool = False,
    transpose_out: bool = False,
    kcat_pages: int | None = None,
    lean: bool = True,
    sfpu_broadcast: bool = False,
    math_fidelity: str | None = None,
    fp32_accumulate: bool | None = None,
    gamma_layout: str | None = None,
    quantize: Quantizer | None = None,
    axis_name: AxisName | None = None,
) -> tuple[Any, Any]:
    """h = x + residual * gate and y = rms_norm(h). Otherwise as `residual_layer_norm`."""
    return norm(**locals(), subtracts_mean=False)
