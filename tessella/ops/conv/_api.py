"""The public convolution."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.typing import DTypeLike

from tessella import _textbook
from tessella._integers import checked_integer
from tessella.arrays._memory_config import MemoryConfig, TensorMemoryLayout
from tessella.chips._description import PAGE, DeviceLike
from tessella.chips._formats import BlockFloat
from tessella.core._arguments import checked_choice, checked_flag
from tessella.core._calls import PublicCall, checked_activation
from tessella.core._eager import jitted_if_eager
from tessella.errors import _ArgumentError
from tessella.ops.conv._op import Conv
from tessella.ops.conv._shards import BLOCK, HEIGHT, WIDTH
from tessella.ops.conv._values import Convolution
from tessella.ops.elementwise._op import Elementwise

_LAYOUTS = {
    TensorMemoryLayout.HEIGHT_SHARDED: HEIGHT,
    TensorMemoryLayout.BLOCK_SHARDED: BLOCK,
    TensorMemoryLayout.WIDTH_SHARDED: WIDTH,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Conv2dConfig:
    """How a core takes its share of a convolution, with ttnn's names."""

    shard_layout: TensorMemoryLayout | None = None
    """How x is cut over the cores, unless it is sharded already. With None, in the fastest way.

    It affects the result's bits, which the other fields do not.
    """
    act_block_h_override: int = 0
    """The pixels of a block, in multiples of 32. With 0, as many as fit."""
    enable_act_double_buffer: bool = False
    enable_weights_double_buffer: bool = False

    def __post_init__(self) -> None:
        if self.shard_layout is not None and self.shard_layout not in list(_LAYOUTS):
            raise _ArgumentError(
                f"shard_layout={self.shard_layout!r} is no sharding; pass "
                "TensorMemoryLayout.HEIGHT_SHARDED, BLOCK_SHARDED or WIDTH_SHARDED"
            )
        if checked_integer("act_block_h_override", self.act_block_h_override, 0) % PAGE:
            raise _ArgumentError(
                f"act_block_h_override={self.act_block_h_override} is not whole pages; use a "
                f"multiple of {PAGE}"
            )
        for name in ("enable_act_double_buffer", "enable_weights_double_buffer"):
            object.__setattr__(self, name, checked_flag(name, getattr(self, name)))


@jitted_if_eager
def conv2d(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    stride: int | Sequence[int] = 1,
    padding: int | str | Sequence[Any] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    activation: str | None = None,
    math_fidelity: str | None = None,
    fp32_accumulate: bool | None = None,
    packer_l1_acc: bool | None = None,
    conv_config: Conv2dConfig | None = None,
    input_layout: str = "tile",
    data_format: DTypeLike | BlockFloat | None = None,
    memory_config: MemoryConfig | None = None,
    device: DeviceLike = None,
    interpret: bool = False,
) -> Any:
    """activation(convolution + bias), with its halo and its reshards.

    Args:
        x: [batch, height, width, channels]. If it is sharded, its cores do the work.
        w: [kernel height, kernel width, channels / groups, result channels].
        padding: one number; (height, width); (top, bottom, left, right), flat or as two pairs; or
            `SAME` or `VALID`.
        input_layout: x's, `tile` or `row_major`. With up to 8 channels it is always row-major.

    Other arguments are as for `matmul`.
    """
    call = PublicCall({"x": x, "w": w, "bias": bias}, device, interpret)
    call.refuse_to_interpret()
    groups = checked_integer("groups", groups, 1)
    _check_shapes(groups, **call.arrays)
    config = Conv2dConfig() if conv_config is None else conv_config
    if not isinstance(config, Conv2dConfig):
        raise _ArgumentError(f"conv_config={config!r} is no config; pass Conv2dConfig(...)")
    window: dict[str, Any] = {
        "stride": _textbook.pair("stride", stride),
        "dilation": _textbook.pair("dilation", dilation),
    }
    activation = checked_activation(activation)
    values = functools.partial(
        _textbook.conv2d, padding=padding, groups=groups, activation=None, **window
    )
    shapes = {name: array.shape for name, array in call.arrays.items()} | {
        "bias": (1, call.arrays["w"].shape[-1])
    }
    traced = jax.make_jaxpr(values)(call.arrays["x"], call.arrays["w"])
    convolution = traced.eqns[-1]
    return call.bound(
        Conv,
        values,
        lambda _: Convolution.of(convolution.params),
        shapes,
        convolution.outvars[0].aval.shape,
        {
            "math_fidelity": math_fidelity,
            "fp32_accumulate": fp32_accumulate,
            "packer_l1_acc": packer_l1_acc,
        },
        memory_config=memory_config,
        data_format=data_format,
        finish=functools.partial(_with_layout, config.shard_layout),
        activates=Elementwise,
        padding=tuple(map(tuple, convolution.params["padding"])),
        name="conv2d",
        kernel=shapes["w"][:2],
        groups=groups,
        activation=activation,
        is_row_major=checked_choice("input_layout", input_layout, ("tile", "row_major")) != "tile",
        act_block_h=config.act_block_h_override // PAGE or None,
        act_double_buffer=config.enable_act_double_buffer,
        weights_double_buffer=config.enable_weights_double_buffer,
        **window,
    )


def _with_layout(layout: TensorMemoryLayout | None, op: Conv) -> Conv:
    x = op.operands[0]
    if op.device.family == "ipu" or op.is_empty:
        return op
    if x.home and x.shard:
        return dataclasses.replace(op, cut=op.cut_at(x.home))
    if layout is None:
        return op
    op = dataclasses.replace(op, is_folded=op.windows_are_tiles)
    return dataclasses.replace(op, cut=op.cut_for(_LAYOUTS[layout]))


def _check_shapes(groups: int, x: jax.Array, w: jax.Array, bias: jax.Array | None = None) -> None:
    if x.ndim != 4 or w.ndim != 4 or x.shape[3] != w.shape[2] * groups or w.shape[3] % groups:
        raise _ArgumentError(
            f"x has shape {x.shape} and w {w.shape}, with groups={groups}; give them [batch, "
            "height, width, channels] and [height, width, channels / groups, a multiple of groups]"
        )
    if bias is not None and (bias.shape[-1:] != w.shape[-1:] or bias.size != w.shape[-1]):
        raise _ArgumentError(f"bias has shape {bias.shape} but w {w.shape}; give it {w.shape[-1:]}")
