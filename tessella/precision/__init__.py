"""Mixed-precision and FP8 recipes, by NeMo's names, that run on any JAX backend."""

from tessella.arrays._quantized import Quantized, Quantizer
from tessella.ops.quantize._api import quantize
from tessella.precision._collectives import all_gather_params, all_reduce_grads
from tessella.precision._config import MixedPrecisionConfig
from tessella.precision._delayed import Scaling, init_scaling, update_scaling
from tessella.precision._loss_scaling import LossScaleState, loss_scaling
from tessella.precision._matmul import attention, matmul, norm_dense
from tessella.precision._recipes import (
    RECIPES,
    bf16_mixed,
    bf16_with_bfloat4_b_mixed,
    bf16_with_bfloat8_b_mixed,
    bf16_with_fp8_current_scaling_mixed,
    bf16_with_fp8_mixed,
    bf16_with_fp8_subchannel_scaling_mixed,
    bf16_with_mxfp8_mixed,
    bf16_with_nvfp4_mixed,
    fp16_mixed,
    fp16_with_fp8_current_scaling_mixed,
    fp16_with_fp8_fnuz_mixed,
    fp16_with_fp8_mixed,
    fp16_with_fp8_subchannel_scaling_mixed,
    fp16_with_mxfp8_mixed,
    fp32,
)
from tessella.precision._saving import state_from_json, state_to_json
from tessella.precision._state import DelayedState

__all__ = [
    "RECIPES",
    "DelayedState",
    "LossScaleState",
    "MixedPrecisionConfig",
    "Quantized",
    "Quantizer",
    "Scaling",
    "all_gather_params",
    "all_reduce_grads",
    "attention",
    "bf16_mixed",
    "bf16_with_bfloat4_b_mixed",
    "bf16_with_bfloat8_b_mixed",
    "bf16_with_fp8_current_scaling_mixed",
    "bf16_with_fp8_mixed",
    "bf16_with_fp8_subchannel_scaling_mixed",
    "bf16_with_mxfp8_mixed",
    "bf16_with_nvfp4_mixed",
    "fp16_mixed",
    "fp16_with_fp8_current_scaling_mixed",
    "fp16_with_fp8_fnuz_mixed",
    "fp16_with_fp8_mixed",
    "fp16_with_fp8_subchannel_scaling_mixed",
    "fp16_with_mxfp8_mixed",
    "fp32",
    "init_scaling",
    "loss_scaling",
    "matmul",
    "norm_dense",
    "quantize",
    "state_from_json",
    "state_to_json",
    "update_scaling",
]
