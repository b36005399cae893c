"""The public matmul."""

import functools
import math
from typing import Any, Literal

import jax
import numpy as np
from jax.typing import DTypeLike

from tessella import _textbook
from tessella._integers import checked_integer
from tessella.arrays._memory_config import MemoryConfig
from tessella.chips._description import DeviceLike
from tessella.chips._formats import BlockFloat
from tessella.core._calls import PublicCall, checked_activation
from tessella.core._eager import jitted_if_eager
from tessella.errors import UnsupportedError, _ArgumentError
from tessella.ops.elementwise._op import Elementwise
from tessella.ops.matmul._configs import ProgramConfig, configured, unconfigured
from tessella.ops.matmul._interpreted import InterpretedMatmul
from tessella.ops.matmul._op import Matmul
from tessella.ops.matmul._values import Broadcasting


@jitted_if_eager
def matmul(
    a: Any,
    b: Any,
    bias: Any = None,
    *,
    activation: str | None = None,
    math_fidelity: str | None = None,
    fp32_accumulate: bool | None = None,
    packer_l1_acc: bool | None = None,
    in0_block_w: int | None = None,
    program_config: ProgramConfig | Literal["ttnn"] | None = None,
    data_format: DTypeLike | BlockFloat | None = None,
    memory_config: MemoryConfig | None = None,
    device: DeviceLike = None,
    interpret: bool = False,
) -> Any:
    """activation(a @ b + bias), as one kernel. It has the chip's bits.

    A setting that is None is that of the `offload` around the call, or else ttnn's default.

    Args:
        a: [..., M, K], plain or placed.
        b: [K, N], or [..., K, N] with batch axes that broadcast against a's.
        bias: [N].
        activation: `relu`, `relu6`, `gelu`, `gelu_tanh`, `gelu_approx`, `silu`, `sigmoid` or
            `tanh`.
        math_fidelity: `LoFi`, `HiFi2`, `HiFi3` or `HiFi4`.
        fp32_accumulate: keep partial sums in float32.
        packer_l1_acc: add up the blocks of K in L1.
        in0_block_w: the pages of K in a block. By default 2 for a small product, as in ttnn, and 4
            for a large one; or one nearby that divides K.
        program_config: one of the `Matmul...ProgramConfig`s, or `ttnn` for the split that ttnn
            takes when it is given none. If None, the fastest of a few splits.
        data_format: the result's; if None, a's.
        memory_config: where the result goes, on Tensix. If None, a's memory, or DRAM for shards.
        device: the chip; if None, that of the placed operands, else the default device.
        interpret: on Tensix, run the tile program itself. It is slow, and gives the same bits.
    """
    call = PublicCall({"a": a, "b": b, "bias": bias}, device, interpret)
    (*batch, m, k), (*own, _, n) = _checked_shapes(**call.arrays)
    if program_config is not None and call.chip.family == "ipu":
        raise UnsupportedError(f"{call.chip} is an IPU, and has no program configs; leave it out")
    config = program_config if isinstance(program_config, ProgramConfig) else None
    if not config and program_config not in (None, "ttnn"):
        raise _ArgumentError(
            f"program_config={program_config!r} is no config; pass 'ttnn', or one such as "
            "MatmulMultiCoreReuseMultiCastProgramConfig(...)"
        )
    if config and in0_block_w not in (None, config.in0_block_w):
        raise _ArgumentError(
            f"in0_block_w={in0_block_w}, but the config has {config.in0_block_w}; leave one out"
        )
    fused = checked_activation(getattr(config, "fused_activation", None))
    activation = checked_activation(activation) or fused
    if fused not in (None, activation):
        raise _ArgumentError(
            f"activation={activation!r}, but the config has {fused!r}; leave one out"
        )
    matrices, whole = math.prod(own), math.prod(np.broadcast_shapes(tuple(batch), tuple(own)))
    rows = whole * m // max(matrices, 1)
    if config and math_fidelity is None:  # as ttnn has it
        math_fidelity = "LoFi"

    def recipe(op: Matmul) -> Broadcasting:
        is_batched = op.takes_batched_kernel
        return InterpretedMatmul(is_batched, op) if call.interpret else Broadcasting(is_batched)

    return call.bound(
        Matmul,
        functools.partial(_textbook.matmul, activation=None),
        recipe,
        {"a": (matrices, rows, k), "b": (matrices, k, n), "bias": (1, n)},
        (matrices, rows, n),
        {
            "math_fidelity": math_fidelity,
            "fp32_accumulate": fp32_accumulate,
            "packer_l1_acc": packer_l1_acc,
        },
        memory_config=memory_config,
        data_format=data_format,
        finish=lambda op: configured(op, config) if config else unconfigured(op),
        activates=Elementwise,
        name="matmul",
        activation=activation,
        splits_as_ttnn=program_config == "ttnn",
        in0_block_w=None if in0_block_w is None else checked_integer("in0_block_w", in0_block_w, 1),
    )


def _checked_shapes(a: jax.Array, b: jax.Array, bias: jax.Array | None = None) -> Any:
    left = a.shape if a.ndim > 1 else (1, *a.shape)
    sizes = zip(left[-3::-1], b.shape[-3::-1], strict=False)
    if (
        not a.ndim
        or b.ndim < 2
        or left[-1] != b.shape[-2]
        or any(1 != x != y != 1 for x, y in sizes)
    ):
        raise _ArgumentError(
            f"a has shape {a.shape} and b {b.shape}; give them [..., M, K] and [..., K, N], with "
            "batch axes that broadcast"
        )
    if bias is not None and (bias.shape[-1:] != b.shape[-1:] or bias.size != b.shape[-1]):
        raise _ArgumentError(f"bias has shape {bias.shape} but b {b.shape}; give it {b.shape[-1:]}")
    return left, b.shape
