#include "traffic.h"

#include <cstdint>
#include <fstream>
#include <map>
#include <utility>
#include <vector>

#include "stream.h"

namespace emulator {

namespace {

constexpr size_t SECTOR = 32;
enum : uint8_t { CACHED = 1, DIRTY = 2 };

// A range of addresses. It has no states if it lies between the device's allocations.
struct Range {
    const char *start, *end;
    std::vector<uint8_t> states;
    bool is_touched;

    bool has(const char* address) const { return start <= address && address < end; }
};

std::map<const char*, Range> allocations;
// A kernel uses a few arrays at a time, and its stack.
Range* recent[4];
Range gaps[4];
size_t moved, misses;

Range& range_of(const char* address) {
    for (Range* range : recent) {
        if (range && range->has(address)) return *range;
    }
    const size_t slot = misses++ % 4;
    const auto after = allocations.upper_bound(address);
    Range* before = after == allocations.begin() ? nullptr : &std::prev(after)->second;
    if (before && before->has(address)) return *(recent[slot] = before);
    gaps[slot].start = before ? before->end : nullptr;
    gaps[slot].end = after == allocations.end() ? reinterpret_cast<const char*>(UINTPTR_MAX) : after->first;
    return *(recent[slot] = &gaps[slot]);
}

}  // namespace

bool counts_traffic() {
    static const bool counts = !setting("TRAFFIC", "").empty();
    return counts;
}

void track(const char* start, size_t bytes) {
    if (counts_traffic()) allocations[start] = {start, start + bytes, std::vector<uint8_t>(bytes / SECTOR + 1), false};
    for (Range*& range : recent) range = nullptr;
}

void forget(const char* start) {
    allocations.erase(start);
    for (Range*& range : recent) range = nullptr;
}

void count_bytes(size_t bytes) { moved += bytes; }

void count_access(const void* address, size_t bytes, bool is_write) {
    Range& range = range_of(static_cast<const char*>(address));
    if (range.states.empty()) return;
    const size_t offset = static_cast<const char*>(address) - range.start;
    range.is_touched = true;
    for (size_t sector = offset / SECTOR; sector <= (offset + bytes - 1) / SECTOR; sector++) {
        moved += range.states[sector] & (is_write ? DIRTY : CACHED) ? 0 : SECTOR;
        range.states[sector] |= is_write ? CACHED | DIRTY : CACHED;
    }
}

void end_launch(const char* name) {
    if (!counts_traffic()) return;
    std::ofstream(setting("TRAFFIC", ""), std::ios::app) << name << ' ' << std::exchange(moved, 0) << '\n';
    for (auto& [start, range] : allocations) {
        if (std::exchange(range.is_touched, false)) range.states.assign(range.states.size(), 0);
    }
}

}  // namespace emulator

#define HOOKS(bytes)                                                                                     \
    extern "C" void __tsan_read##bytes(void* address) { emulator::count_access(address, bytes, false); } \
    extern "C" void __tsan_write##bytes(void* address) { emulator::count_access(address, bytes, true); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
extern "C" void __tsan_read_range(void* address, size_t bytes) { emulator::count_access(address, bytes, false); }
extern "C" void __tsan_write_range(void* address, size_t bytes) { emulator::count_access(address, bytes, true); }
extern "C" void __tsan_init() {}
