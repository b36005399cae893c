// What every compute kernel uses. Its source is compiled for the unpacker, the math and the packer.

// On Wormhole, the library follows a float32 page with a dummy row of zeros, which nothing reads,
// to avoid a fault of the chip. ttsim has no such fault and refuses that row, so there it is left out.
#if defined(ARCH_WORMHOLE) && defined(ON_TTSIM) && defined(TRISC_UNPACK)
#include "ckernel_ops.h"
#undef TT_UNPACR
#define TT_UNPACR(a, b, c, d, e, f, g, h, zeros, i, j, k, l) \
    if (!(zeros)) ckernel::instrn_buffer[0] = TT_OP_UNPACR(a, b, c, d, e, f, g, h, 0, i, j, k, l)
#endif

#include "api/compute/compute_kernel_api.h"
#include "api/compute/eltwise_unary/eltwise_unary.h"
#include "api/compute/tile_move_copy.h"
#include "api/compute/transpose_dest.h"

enum Argument { FIRST_BAND, FIRST_COLUMN };
inline uint32_t argument(uint32_t place) { return get_arg_val<uint32_t>(place); }

// Each format has pages of its own size.
struct Buffer {
    uint32_t id, page_bytes;
};
static uint32_t unpacker_format = 0, packer_format = 0;

inline void unpack(Buffer source, uint32_t page, uint32_t slot) {
    if (unpacker_format != source.page_bytes) {
        unpacker_format = source.page_bytes;
        reconfig_data_format_srca(source.id);
        copy_tile_init(source.id);
    }
    copy_tile(source.id, page, slot);
}

inline void transpose(uint32_t slot) {
    transpose_dest_init<true>();
    transpose_dest<true>(slot);
    unpacker_format = 0;
}

inline void pack(uint32_t slot, Buffer target, uint32_t page) {
    if (packer_format != target.page_bytes) {
        packer_format = target.page_bytes;
        pack_reconfig_data_format(target.id);
    }
    pack_tile<true>(slot, target.id, page);
}

// As tile_regs_release, but the statistics stay in Dst for the pages that follow.
inline void tile_regs_release_uncleared() {
#ifdef TRISC_PACK
    TTI_STALLWAIT(p_stall::STALL_MATH, p_stall::PACK);
    _llk_packer_set_math_semaphore_<p_stall::NONE>();
    if constexpr (DST_SYNC_MODE == DstSync::SyncHalf)
        flip_packer_dest_offset_id(), select_packer_dest_registers<DST_SYNC_MODE>();
#endif
}

#define RUN(call) MATH(_llk_math_eltwise_unary_sfpu_params_([=] { lanes::call; }, 0, VectorMode::None))

#ifdef TRISC_MATH
namespace lanes {
using namespace sfpi;
#define ROUTINE __attribute__((noinline)) static void
#define UNROLLED _Pragma("GCC unroll 8")
#define ROLLED _Pragma("GCC unroll 0")

// A vector holds 8 columns of a group of 4 rows. Parts 0 and 1 are the even and the odd columns
// below 16, and parts 2 and 3 are those from 16 on.
constexpr int first_column(int part) { return part / 2 * 16 + part % 2; }
constexpr int place(int slot, int group, int part) {
    return slot * 32 + group / 4 * 16 + group % 4 * 2 + part / 2 * 8 + part % 2;
}
sfpi_inline vFloat load(int slot, int group, int part) { return dst_reg[place(slot, group, part)]; }
sfpi_inline void store(int slot, int group, int part, vFloat v) { dst_reg[place(slot, group, part)] = v; }

// These keep every bit. A float's store flushes denormals, and so small integers.
sfpi_inline void put_aside(int slot, int i, vFloat v) { dst_reg[slot * 32 + i] = as<vUInt>(v); }
sfpi_inline vFloat take_back(int slot, int i) { return as<vFloat>(vUInt(dst_reg[slot * 32 + i])); }

// Gives the first group four copies of a parameter's row. The first transpose brings that row of
// each part together, and the second takes them apart.
sfpi_inline void spread_first_row(int slot) {
    vFloat a = load(slot, 0, 0), b = load(slot, 0, 1), c = load(slot, 0, 2), d = load(slot, 0, 3);
    subvec_transp(a, b, c, d);
    b = a, c = a, d = a;
    subvec_transp(a, b, c, d);
    put_aside(slot, place(0, 0, 0), a), put_aside(slot, place(0, 0, 1), b);
    put_aside(slot, place(0, 0, 2), c), put_aside(slot, place(0, 0, 3), d);
}

// The compiler would fuse a * b + c, but it leaves this alone. A product adds -0 to keep its sign.
sfpi_inline vFloat mad(vFloat a, vFloat b, vFloat c) {
    return __builtin_rvtt_sfpmad(a.get(), b.get(), c.get(), SFPMAD_MOD1_OFFSET_NONE);
}
sfpi_inline vFloat add(vFloat a, vFloat b) { return mad(a, 1.0f, b); }
sfpi_inline vFloat sub(vFloat a, vFloat b) { return mad(b, -1.0f, a); }
#ifdef ARCH_WORMHOLE  // which has no -0
sfpi_inline vFloat mul(vFloat a, vFloat b) { return mad(a, b, 0.0f); }
#else
sfpi_inline vFloat mul(vFloat a, vFloat b) { return mad(a, b, -vFloat(0.0f)); }
sfpi_inline vFloat shift_right_signed(vFloat a, int n) { return as<vFloat>(as<vInt>(a) >> n); }
#endif

// Any register is a vFloat here. These take its bits as an integer.
sfpi_inline vFloat bits(uint32_t word) { return as<vFloat>(vUInt(word)); }
sfpi_inline vFloat int_add(vFloat a, int b) { return as<vFloat>(as<vInt>(a) + b); }
sfpi_inline vFloat int_add(vFloat a, vFloat b) { return as<vFloat>(as<vInt>(a) + as<vInt>(b)); }
sfpi_inline vFloat int_sub(vFloat a, vFloat b) { return as<vFloat>(as<vInt>(a) - as<vInt>(b)); }
sfpi_inline vFloat bit_and(vFloat a, vFloat b) { return as<vFloat>(as<vInt>(a) & as<vInt>(b)); }
sfpi_inline vFloat bit_or(vFloat a, vFloat b) { return as<vFloat>(as<vInt>(a) | as<vInt>(b)); }
sfpi_inline vFloat bit_xor(vFloat a, vFloat b) { return as<vFloat>(as<vInt>(a) ^ as<vInt>(b)); }
sfpi_inline vFloat shift_left(vFloat a, int n) { return as<vFloat>(as<vUInt>(a) << n); }
sfpi_inline vFloat shift_right(vFloat a, int n) { return as<vFloat>(as<vUInt>(a) >> n); }
sfpi_inline vFloat to_float(vFloat a) {
    return copysgn(convert<vFloat>(abs(as<vInt>(a)), RoundMode::Nearest), a);
}
sfpi_inline vFloat even_columns() { return as<vFloat>(vInt(vConstTileId) & 15); }

template <int LANES> sfpi_inline vFloat rotated(vFloat v) {
    UNROLLED for (int i = 0; i < LANES; ++i) v = subvec_shflror1(v);
    return v;
}

// Gives every NaN the bits of Blackhole's.
sfpi_inline vFloat sealed(vFloat v) {
    const vFloat margin = int_sub(bits(0x7F800000), setsgn(v, 0));
    v_if (as<vInt>(margin) < 0) v = bits(0x7FC00000); v_endif;
    return v;
}

// Rounding to bfloat16. The packer would take a tie away from zero.
ROUTINE set_constants() {
    vConstIntPrgm0 = 1, vConstIntPrgm1 = 0x7FFF, vConstIntPrgm2 = 0xFFFF0000;
}
sfpi_inline vFloat round_to_even(vFloat v) {
    const vInt is_odd = as<vInt>(as<vUInt>(v) >> 16) & vConstIntPrgm0;
    return as<vFloat>((is_odd + as<vInt>(v) + vConstIntPrgm1) & vConstIntPrgm2);
}
// As the packer does, it makes an infinity of NaN, and +0 of -0.
sfpi_inline vFloat as_packed(vFloat v) { return convert<vFloat16b>(v, RoundMode::Nearest); }
}  // namespace lanes
#endif
