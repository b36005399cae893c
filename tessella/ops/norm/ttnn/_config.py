"""The keywords of ttnn's norms."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tessella.core._ttnn_text import call, compute_config, grid_size, memory_options
from tessella.core.programs._rings import BLOCK

if TYPE_CHECKING:
    from tessella.ops.norm._op import Norm

FORMATS = ("float32", "bfloat16", "bfloat8_b")
"""Those that ttnn takes for x."""


def ttnn_config(kernel: Norm) -> dict[str, str]:
    compute = compute_config(
        kernel.math_fidelity, kernel.fp32_accumulate, approximate=kernel.takes_fast_root
    )
    config = memory_options(kernel.results[-1], kernel.device) | {"compute_kernel_config": compute}
    if (home := kernel.home("x")) and home.shard:
        fields = {
            "compute_with_storage_grid_size": grid_size(home, kernel.device),
            "subblock_w": max(n for n in range(1, BLOCK + 1) if not home.shard[1] % n),
            "block_h": home.shard[0],
            "block_w": home.shard[1],
            "inplace": False,
        }
        config["program_config"] = call("LayerNormShardedMultiCoreProgramConfig", fields)
    return config
