"""Wormhole and Blackhole cards, one chip each.

Sources: ISA is tenstorrent/tt-isa-documentation, METAL tenstorrent/tt-metal, LLK
tenstorrent/tt-llk, NPE tenstorrent/tt-npe, and EXAMPLES is METAL's
ttnn/ttnn/operations/examples. "Derived" is a slope or difference of published timings.
These costs are where calibration starts; `_calibration.json` has those that it changed.
"""

import dataclasses

from tessella.chips._calibration import calibrated
from tessella.chips._description import Device, Links, TensixCosts

_GIB = 2**30
_DTYPES = ("float32", "bfloat16", "bfloat8_b", "bfloat4_b")

WORMHOLE = TensixCosts(
    launch=120,  # fitted: a one-page program costs 500 ns over its math (EXAMPLES sfpu_tile_scope)
    launch_spread=4,  # assumed: Galaxy's cores start 0.1 us or more apart (METAL's perf targets)
    launch_gap=625,  # middle of 0.55 to 0.7 us, the op-to-op column of METAL's perf reports
    counter_read=26,  # assumed: no measurement is published
    sync=270,  # NPE: a round trip over both axes
    pass_init=320,  # derived: EXAMPLES master.md, 1.6 us over five phases
    unpack_rate=64,  # ISA UNPACR_Regular.md
    pack_rate=64,  # ISA L1.md: four packers at 16 bytes
    format_change=30,  # assumed: the stores that program the unpacker's and the copy's macros
    sfpu_call=18,  # assumed equal to Blackhole's
    sfpu_binary=189,  # derived: 253 less a copy of 64 (EXAMPLES tensix_all_reduce_compute)
    sfpu_rsqrt=1139,  # EXAMPLES sfpu_tile_scope
    sfpu_row_sum=240,  # LLK ckernel_sfpu_reduce.h: 176 instructions, 64 of them two cycles long
    sfpu_spread=240,  # assumed equal to a row sum, whose lane shifts it takes in reverse
    scalar_store=5,  # ISA L1.md
    scalar_compare=25,  # assumed equal to Blackhole's
    sfpu_sort=5830,  # assumed equal to Blackhole's
    sfpu_simple=146,  # assumed equal to Blackhole's
    sfpu_exp=720,  # derived: EXAMPLES compute_fusion
    sfpu_sqrt=925,  # derived, as above
    sfpu_rough_exp=221,  # assumed equal to Blackhole's
    sfpu_reciprocal=563,  # EXAMPLES sfpu_tile_scope
    sfpu_div=1475,  # this and the next two: per-page timings in METAL's pull requests
    sfpu_tanh=792,
    sfpu_silu=1432,
    sfpu_sigmoid=1247,  # this and the next three: assumed equal to Blackhole's
    sfpu_gelu=2847,
    sfpu_gelu_tanh=2012,
    sfpu_to_integer=1000,
    multiply_phase=24,  # assumed equal to Blackhole's
    reduce_phase=39,  # derived: EXAMPLES row_reduce_accumulate
    matmul_phase=19.3,  # 16 at best, and 83% of that is reached (METAL GEMM_FLOPS.md)
    page_overhead=5,  # assumed
    row_fill=1280,  # assumed: 256 stores
    scalar_fill=1280,  # assumed, as above
    piece_issue=29,  # mesham/tt-sim, perfbench: with preset state
    dram_crossed_rate=6.7,  # ISA DRAMTile: about 80 GB/s when reading over NoC 1
    dram_direct_rate=22.2,  # ISA DRAMTile
    multicast_receiver=10,  # assumed: a hop
    dram_request=8,  # assumed
    dram_read_request=16,  # assumed: twice a write's
    sfpu_float32_exp=1080,  # assumed: half as much again as for bfloat16
    sfpu_prepass=1000,  # assumed: two more set-ups, a copy, and the product on the vector unit
    queue_drain=200,  # assumed: half of DRAM's latency
    l1_latency=270,  # NPE: a round trip over both axes
    l1_rate=15,  # assumed: half of a link, since other traffic shares it
    transfer_issue=47,  # mesham/tt-sim, perfbench
    dram_page_issue=123,  # fitted: one reader takes 220 to 250 a page (EXAMPLES double_buffer)
    dram_latency=358,  # METAL data_movement/common/common.cpp
    write_latency=270,  # NPE: a round trip over both axes
    dram_read_rate=22.2,  # ISA DRAMTile
    dram_write_rate=11.6,  # derived: a copy reaches 183 GB/s in all (EXAMPLES double_buffer)
    noc_rate=30,  # NPE
    noc_latency=40,  # NPE
    noc_hop=10,  # NPE
    loopback_latency=70,  # NPE
    multicast_rate=22,  # assumed: the bound on a linked multicast in METAL's test_bounds.yaml
    code_fetch=160,  # derived: a cold reduce takes 480 to set up (METAL's thread 49715)
    l1_drain=135,  # assumed: half of a round trip
    multicast_start=270,  # assumed: a round trip
    row_read_rate=24,  # this and the next: assumed, 80% and half of a link
    row_write_rate=15,
    row_neighbour_rate=40,  # assumed: most of a link on each NoC
    sfpu_step=64,  # ISA SFPMAD.md: 32 vectors, and a result cannot be read on the next cycle
    sfpu_flash_exp=77,  # METAL's thread 57292, on Blackhole
    sfpu_column_exp=360,  # assumed: half a page of exp
    sfpu_gelu_approx=221,  # METAL's pull request 49926, on Blackhole
    sfpu_merge=1650,  # derived: the multi-core top-k on a p100, from 32 to 64 cores
    matmul_spill=16,  # assumed
    tilize_page=64,  # assumed: the time to unpack and to pack a page of bfloat16
    pool_page=150,  # derived: 300 cycles for a 3x3 window of 64 channels on Blackhole
    row_issue=29,  # mesham/tt-sim, perfbench: with preset state
    next_page_issue=47,  # assumed equal to a plain transfer's
    piece_lookup=94,  # assumed: two plain transfers
    noc_size=(10, 12),  # METAL soc_descriptors, as are the coordinates
    worker_x=(1, 2, 3, 4, 6, 7, 8, 9),
    worker_y=(1, 2, 3, 4, 5, 7, 8, 9, 10, 11),
)

BLACKHOLE = TensixCosts(
    launch=260,  # fitted: a one-page program costs 250 to 400 ns over its math (as above)
    launch_spread=4,  # assumed, as above
    launch_gap=710,  # middle of 0.45 to 0.6 us, as above
    counter_read=26,  # assumed
    sync=329,  # NPE
    pass_init=160,  # derived: EXAMPLES compute_fusion
    unpack_rate=64,  # assumed equal to Wormhole's
    pack_rate=64,  # assumed equal to Wormhole's
    format_change=30,  # assumed, as above
    # Derived: abs takes 146 for 128 instructions (METAL's pull requests), and a product 210 for 160
    # instructions and 32 stalls (moritztng/tt-bio, projprobe/e8h_prim_rate.json).
    sfpu_call=18,
    sfpu_binary=189,  # assumed equal to Wormhole's: LLK has the same four instructions a vector
    sfpu_rsqrt=1042,  # middle of 1010 to 1074, EXAMPLES sfpu_tile_scope
    sfpu_row_sum=240,  # LLK, as above
    sfpu_spread=240,  # assumed, as above
    scalar_store=5,  # assumed equal to Wormhole's
    scalar_compare=25,  # ttnn.argmax's scalar loop (METAL pull request 54105)
    sfpu_sort=5830,  # derived: top-k of 2047 pages on one core of a p100
    sfpu_simple=146,  # this and the next four: per-page timings in METAL's pull requests
    sfpu_tanh=764,
    sfpu_sigmoid=1247,
    sfpu_gelu=2847,
    sfpu_gelu_tanh=2012,
    sfpu_rough_exp=221,  # assumed equal to GELU by table (METAL's pull requests)
    sfpu_reciprocal=279,  # EXAMPLES sfpu_tile_scope
    sfpu_exp=720,  # this and the next three: assumed equal to Wormhole's
    sfpu_sqrt=925,
    sfpu_div=1475,
    sfpu_silu=1432,
    sfpu_to_integer=1000,  # assumed
    multiply_phase=24,  # derived: EXAMPLES compute_fusion, 97 at HiFi4
    reduce_phase=25,  # between Wormhole's and the 12 derived from EXAMPLES for late 2026
    matmul_phase=21.6,  # 16 at best, and 74% of that is reached (METAL GEMM_FLOPS.md)
    page_overhead=5,  # assumed
    row_fill=1280,  # assumed, as above
    scalar_fill=1280,  # assumed, as above
    piece_issue=29,  # mesham/tt-sim, as above
    dram_crossed_rate=15,  # assumed: the same share of the usual rate as on Wormhole
    dram_direct_rate=46.5,  # mesham/tt-sim, perfbench
    multicast_receiver=11,  # assumed, as above
    dram_request=8,  # assumed
    dram_read_request=16,  # this and the next two: assumed, as above
    sfpu_float32_exp=1080,
    sfpu_prepass=1000,
    queue_drain=200,  # assumed: half of DRAM's latency
    l1_latency=329,  # NPE
    l1_rate=30,  # assumed, as above
    transfer_issue=47,  # mesham/tt-sim, perfbench
    dram_page_issue=47,  # assumed equal to a plain transfer's
    dram_latency=419,  # fitted: one 4 KiB read takes 653 (mesham/tt-sim, perfbench)
    write_latency=329,  # NPE
    dram_read_rate=46.5,  # mesham/tt-sim, perfbench
    dram_write_rate=27.7,  # derived: interleaved streams reach 340 to 410 GB/s in all
    noc_rate=60.9,  # NPE
    noc_latency=40,  # NPE
    noc_hop=11,  # NPE
    loopback_latency=65,  # NPE
    multicast_rate=39,  # assumed, as above
    code_fetch=160,  # this and the next five: assumed, as above
    l1_drain=165,
    multicast_start=329,
    row_read_rate=49,
    row_write_rate=30,
    row_neighbour_rate=60,
    sfpu_step=64,  # this and the next ten: as above
    sfpu_flash_exp=77,
    sfpu_column_exp=360,
    sfpu_gelu_approx=221,
    sfpu_merge=1650,
    matmul_spill=16,
    tilize_page=64,
    pool_page=150,
    row_issue=29,
    next_page_issue=47,
    piece_lookup=94,
    noc_size=(17, 12),  # METAL soc_descriptors, as are the coordinates
    worker_x=(*range(1, 8), *range(10, 17)),
    worker_y=tuple(range(2, 12)),
)

# Rates are ISA's, and Wormhole's times are from METAL's BasicEthernetGuide.md. The counts are those
# that METAL's get_num_links gives a collective, and the rings those of `ccl_topology` in its
# tt_transformers.
_WORMHOLE_LINKS = Links(
    count=1,
    rate=12.5,
    page_start=80,
    latency=650,
    most_chips=8,  # four n300 cards; assumed for the n150 too
    barrier=23_600,  # fitted: four small reduce-scatters over eight chips (METAL pull 41522)
    rings=(8,),
)
# Galaxy's port keeps its connections open, and so needs no barrier.
_GALAXY_LINKS = dataclasses.replace(
    _WORMHOLE_LINKS, count=4, most_chips=32, barrier=0, is_torus=True
)
_BLACKHOLE_LINKS = Links(
    count=2,
    rate=37,  # 50 GB/s
    page_start=76,  # fitted: all-gathers and reduce-scatters over four p150s (tt-perf-report)
    latency=878,  # assumed equal to Wormhole's 650 ns
    most_chips=8,  # as in that report
    barrier=18_400,  # fitted: the three collectives of Llama's prefill on a ring of four p150s
    rings=(4, 8),
)


# Memory sizes are from METAL's soc_descriptors. What is left free is what ttnn's allocator has
# after a default `open_device`. The grids that an op sees are from moritztng/tt-bio,
# docs/part-l1-budgets.md.
def _wormhole(name: str, grid: tuple[int, int], rows: int, links: Links) -> Device:
    return Device(
        name=name,
        family="tensix",
        architecture="Wormhole",
        num_tiles=grid[0] * grid[1],
        grid=grid,
        clock_hz=1.0e9,
        tile_memory=1_499_136,
        dtypes=_DTYPES,
        _reserved_memory=1_499_136 - 1_393_312,
        _dram_banks=12,
        _dram_bytes=12 * _GIB,
        _costs=calibrated(WORMHOLE, "Wormhole"),
        _links=links,
        _largest_grid=(8, rows),
    )


def _blackhole(name: str, columns: int, dram_banks: int, links: Links | None) -> Device:
    return Device(
        name=name,
        family="tensix",
        architecture="Blackhole",
        num_tiles=110,
        grid=(11, 10),
        clock_hz=1.35e9,
        tile_memory=1_572_864,
        dtypes=_DTYPES,
        _reserved_memory=1_572_864 - 1_461_120,
        _dram_banks=dram_banks,
        _dram_bytes=dram_banks * 4 * _GIB,
        _costs=calibrated(BLACKHOLE, "Blackhole"),
        _links=links,
        _largest_grid=(columns, 10),
    )


# A largest grid has the cores of Tenstorrent's product pages, and p150's those of early firmware.
CARDS = (
    _wormhole("n150", (8, 8), 9, _WORMHOLE_LINKS),
    _wormhole("n300", (8, 8), 8, _WORMHOLE_LINKS),
    dataclasses.replace(
        _wormhole("galaxy", (8, 9), 10, _GALAXY_LINKS), _system="galaxy", _system_chips=32
    ),
    _blackhole("p100", columns=12, dram_banks=7, links=None),
    _blackhole("p150", columns=14, dram_banks=8, links=_BLACKHOLE_LINKS),
)
