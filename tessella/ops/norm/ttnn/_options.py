"""Checks the options of `strategy="ttnn"`, and that ttnn's kernel can do what is asked."""

import dataclasses

from tessella._norm_options import NormOptions
from tessella.core._arguments import checked_choice, checked_flag
from tessella.core._stock import FIDELITIES
from tessella.errors import UnsupportedError, _ArgumentError
from tessella.ops.norm._op import Norm


def with_ttnn_options(call: Norm, options: NormOptions) -> Norm:
    """The defaults are ttnn's, which accumulates LayerNorm in float32 and RMSNorm in bfloat16."""
    accumulates = call.subtracts_mean
    defaults = {"math_fidelity": "HiFi4", "fp32_accumulate": accumulates, "gamma_layout": "tile"}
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
    return dataclasses.replace(
        call,
        math_fidelity=checked_choice("math_fidelity", chosen["math_fidelity"], FIDELITIES),
        fp32_accumulate=checked_flag("fp32_accumulate", chosen["fp32_accumulate"]),
        gamma_layout=checked_choice("gamma_layout", chosen["gamma_layout"], ("tile", "row_major")),
    )
