"""Checks the options of `strategy="ttnn"`, and that ttnn's kernel can do what is asked."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from tessella._norm_options import NormOptions
from tessella.arrays._memory_config import TensorMemoryLayout
from tessella.core._arguments import checked_choice, checked_flag
from tessella.core._stock import FIDELITIES
from tessella.errors import UnsupportedError, _ArgumentError
from tessella.ops.norm._op import Norm
from tessella.ops.norm.ttnn._shards import split_of


def with_ttnn_options(call: Norm, options: NormOptions) -> Norm:
    """The defaults are ttnn's, which accumulates LayerNorm in float32 and RMSNorm in bfloat16."""
    accumulates = call.subtracts_mean
    defaults: dict[str, Any] = {"math_fidelity": "HiFi4", "fp32_accumulate": accumulates}
    defaults |= {"gamma_layout": "tile", "approximate": None}
    given = {n: value for n, value in options.items() if n in defaults and value is not None}
    if call.strategy != "ttnn":
        if given:
            raise _ArgumentError(
                f"{', '.join(given)} would change nothing with strategy {call.strategy!r}; pass "
                "strategy='ttnn', or leave that out"
            )
        return call
    lacks = {
        f"{call.device.name}, an IPU": call.device.family == "ipu",
        "a TileShardedArray": call.tiles is not None,
        "a gate": "gate" in call.roles,
        "a transpose": bool(call.transposed),
        "kcat_pages": call.kcat_pages is not None,
        "zero_centered_gamma": call.zero_centered_gamma,
        "axis_name": options["axis_name"] is not None,
        "interpret=True, since its tile program carries no data": call.interpret,
    }
    if lacking := next((what for what, asked in lacks.items() if asked), None):
        raise UnsupportedError(f"strategy 'ttnn' does not take {lacking}; use strategy='auto'")
    chosen = defaults | given
    is_fast = chosen["approximate"]
    return dataclasses.replace(
        call,
        math_fidelity=checked_choice("math_fidelity", chosen["math_fidelity"], FIDELITIES),
        fp32_accumulate=checked_flag("fp32_accumulate", chosen["fp32_accumulate"]),
        gamma_layout=checked_choice("gamma_layout", chosen["gamma_layout"], ("tile", "row_major")),
        approximate=None if is_fast is None else checked_flag("approximate", is_fast),
    )


def with_its_split(call: Norm, x: Any, shape: Sequence[int]) -> Norm:
    """Returns the call with the bits that x's shards give it, or raises if ttnn refuses those."""
    home = call.home("x")
    if call.strategy != "ttnn" or not (home and home.shard) or not math.prod(shape):
        return call
    if x.memory_config.memory_layout == TensorMemoryLayout.HEIGHT_SHARDED:
        raise UnsupportedError(
            "strategy 'ttnn' does not take height shards, which ttnn refuses; shard x by width or "
            "in blocks, interleave it, or use strategy='auto'"
        )
    if not (split := split_of(call.at(shape).operands[0], call.device)):
        raise UnsupportedError(
            "strategy 'ttnn' needs each row spread evenly and a shard on each core, as ttnn does, "
            f"but x of shape {tuple(shape)} has {x.memory_config}; use fewer cores or narrower "
            "shards, or strategy='auto'"
        )
    return dataclasses.replace(call, row_split=split)
