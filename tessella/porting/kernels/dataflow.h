// What every reader and writer uses. A page is ttnn's tile of 32 x 32 elements.
#include "api/dataflow/dataflow_api.h"

// A core's arguments. Its team's rectangles take three words each. A leader then has the members.
enum Argument { FIRST_BAND, FIRST_COLUMN, LEADER, RECTANGLE_COUNT, RECTANGLES };
inline uint32_t argument(uint32_t place) { return get_arg_val<uint32_t>(place); }

struct Buffer {
    uint32_t id, page_bytes;
    uint32_t front() const { return get_read_ptr(id); }
    uint32_t back() const { return get_write_ptr(id); }
};

#define TENSOR(place, arguments, page_bytes) \
    TensorAccessor(TensorAccessorArgs<arguments>(), get_common_arg_val<uint32_t>(place), page_bytes)

// Starts reading `count` pages, `step` apart, or else only the first `bytes` of each.
template <typename Tensor>
void read(const Tensor& source, uint32_t first, uint32_t step, uint32_t count, Buffer target,
          uint32_t bytes = 0) {
    for (uint32_t i = 0; i < count; ++i)
        noc_async_read(source.get_noc_addr(first + i * step), target.back() + i * target.page_bytes,
                       bytes ? bytes : target.page_bytes);
}

template <typename Tensor>
void write(const Tensor& target, uint32_t first, uint32_t step, uint32_t count, Buffer source) {
    for (uint32_t i = 0; i < count; ++i)
        noc_async_write(source.front() + i * source.page_bytes,
                        target.get_noc_addr(first + i * step), source.page_bytes);
}

// A core is given as x * 256 + y, in the NoC's coordinates.
inline uint64_t on_core(uint32_t core, uint32_t address) {
    return get_noc_addr(core >> 8, core & 255, address);
}

// Starts reading pages of a buffer that each member of the team has `each` pages of.
inline void gather(Buffer source, uint32_t each, uint32_t first, uint32_t count, Buffer target) {
    const uint32_t members = RECTANGLES + 3 * argument(RECTANGLE_COUNT), size = source.page_bytes;
    for (uint32_t page = first; page < first + count; ++page)
        noc_async_read(on_core(argument(members + page / each), source.front() + page % each * size),
                       target.back() + (page - first) * size, size);
}

// Calls `send` with each rectangle of the team, and the number of other cores in it.
template <typename Send> void to_the_others(uint32_t address, Send send) {
    for (uint32_t i = 0, at = RECTANGLES; i < argument(RECTANGLE_COUNT); ++i, at += 3) {
        // The second NoC runs the other way round.
        const uint32_t from = argument(at + noc_index), to = argument(at + 1 - noc_index);
        send(get_noc_multicast_addr(from >> 8, from & 255, to >> 8, to & 255, address),
             argument(at + 2));
    }
}

// Every core has a buffer at the same address.
inline void multicast(Buffer source, uint32_t pages, Buffer target) {
    const uint32_t bytes = pages * source.page_bytes;
    if (source.id != target.id) noc_async_write(source.front(), get_noc_addr(target.back()), bytes);
    to_the_others(target.back(), [&](uint64_t rectangle, uint32_t cores) {
        noc_async_write_multicast(source.front(), rectangle, bytes, cores);
    });
}

// It only ever counts up, so each thread remembers how far it has got.
struct Semaphore {
    uint32_t address, sent = 0, seen = 0;
    explicit Semaphore(uint32_t id) : address(get_semaphore(id)) {}
    volatile tt_l1_ptr uint32_t* word() const {
        return reinterpret_cast<volatile tt_l1_ptr uint32_t*>(address);
    }
    void wait_for(uint32_t signals) { noc_semaphore_wait_min(word(), seen += signals); }
    void signal_leader() const { noc_semaphore_inc(on_core(argument(LEADER), address), 1); }
    void signal_team() {
        noc_semaphore_set(word(), ++sent);
        to_the_others(address, [&](uint64_t rectangle, uint32_t cores) {
            noc_semaphore_set_multicast(address, rectangle, cores);
        });
    }
};

// A kernel must not end while a signal is on its way.
inline void finish() { noc_async_write_barrier(), noc_async_atomic_barrier(); }
