"""Shard planning: tt-metal's rules, and a planner that ranks layouts by simulating them."""

from tessella.planning._layouts import RankedLayout, rank_layouts
from tessella.planning._rules import (
    TensorGroup,
    compute_galaxy_padded_vocab_size,
    compute_galaxy_width_shard_cores,
    compute_padded_vocab_size,
    create_galaxy_ff1_out_reduce_scatter_memcfg,
    dram_sharded_matmul_num_workers,
    should_pad_sampling_logits_to_power_of_2,
)

__all__ = [
    "RankedLayout",
    "TensorGroup",
    "compute_galaxy_padded_vocab_size",
    "compute_galaxy_width_shard_cores",
    "compute_padded_vocab_size",
    "create_galaxy_ff1_out_reduce_scatter_memcfg",
    "dram_sharded_matmul_num_workers",
    "rank_layouts",
    "should_pad_sampling_logits_to_power_of_2",
]
