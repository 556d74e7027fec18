// Runs a kernel on the host: one block at a time, and each of its threads on a stack of its own.
#pragma once

#include <array>
#include <cstddef>
#include <utility>
#include <vector>

namespace emulator {

struct Size {
    unsigned x, y, z;
};

struct Kernel {
    void (*run)(const void* params);
    size_t params_bytes;
    unsigned most_threads;
    char *shared_start, *shared_end;
    const char* name;
};

// CUDA's built-in indexes and sizes, for the thread that is running.
struct Coordinates {
    Size thread, block, threads, blocks;
};
extern Coordinates coordinates;

// This is the most that sm_86 and sm_89 give a block.
constexpr size_t MOST_DYNAMIC_BYTES = 99 << 10;
alignas(16) extern char dynamic_shared[MOST_DYNAMIC_BYTES];

// Returns false if the kernel faulted.
bool launch(const Kernel& kernel, Size blocks, Size threads, size_t dynamic_bytes, const void* params);
[[noreturn]] void fault(const char* cause);

using WarpWork = void (*)(void* const* lanes);
void meet_warp(void* operands, WarpWork work);
void meet_block();
std::vector<std::pair<void*, std::array<unsigned, 4>>>& copies_under_way();

// One lane's share of a tensor core's operands.
struct Fragments {
    float* sums;
    const unsigned* a;
    unsigned b[2];
};
void multiply_fragments(Fragments* const* lanes);

}  // namespace emulator
