// What a kernel sees when it is compiled for the host: CUDA's built-ins, and the functions of `primitives.cuh`.
//
// The latter are written from the PTX manual, and have not been compared with a GPU.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>

#include "numbers.h"
#include "threads.h"
#include "traffic.h"

#define EMULATED
#ifdef COUNTING
// The hooks miss a struct that a call returns straight into memory.
#define DEVICE inline __attribute__((always_inline))
#else
#define DEVICE inline
#endif
#define UNROLL
#define NO_UNROLL
// Only one block runs at a time, so shared variables can be static. Their section is poisoned before each block.
#define __shared__ static __attribute__((section("shared_memory")))
extern char __start_shared_memory[], __stop_shared_memory[];

#define KERNEL(name, Params, threads, blocks)                                                            \
    static void name##_body(const Params& p);                                                            \
    extern "C" const emulator::Kernel name = {                                                           \
        [](const void* params) { name##_body(*static_cast<const Params*>(params)); }, sizeof(Params),    \
        threads, __start_shared_memory, __stop_shared_memory, #name};                                    \
    static void name##_body(const Params& p)

#define threadIdx (emulator::coordinates.thread)
#define blockIdx (emulator::coordinates.block)
#define blockDim (emulator::coordinates.threads)
#define gridDim (emulator::coordinates.blocks)

using std::max;
using std::min;

// Kernels are compiled to trap on a misaligned access, as a GPU does.
struct alignas(8) uint2 {
    unsigned x, y;
};

struct alignas(8) float2 {
    float x, y;
};

struct alignas(16) uint4 {
    unsigned x, y, z, w;
};

inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
inline unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }
inline float __fdividef(float a, float b) { return a / b; }
#define __expf expf
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline void __syncthreads() { emulator::meet_block(); }
inline unsigned atomicAdd(unsigned* sum, unsigned value) { return (*sum += value) - value; }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned choices) {
    const uint64_t bytes = uint64_t(high) << 32 | low;
    unsigned result = 0;
    for (int i = 0; i < 4; i++) result |= (bytes >> 8 * (choices >> 4 * i & 7) & 0xff) << 8 * i;
    return result;
}

// A warp-wide operation. Once every lane has arrived with its `operands`, `work` runs on them all and stores the
// results in them.
template <class Operands> void together(Operands& operands, void (*work)(Operands* const* lanes)) {
    emulator::meet_warp(&operands, reinterpret_cast<emulator::WarpWork>(work));
}

template <class T> T __shfl_xor_sync(unsigned mask, T value, int distance) {
    if (mask != 0xffffffff) emulator::fault("a shuffle leaves out some lanes");
    struct Shuffle {
        T given, taken;
        int distance;
    } own = {value, value, distance};
    together(own, +[](Shuffle* const* lanes) {
        for (int lane = 0; lane < 32; lane++) lanes[lane]->taken = lanes[lane ^ lanes[lane]->distance]->given;
    });
    return own.taken;
}

inline unsigned pack_bf16(float low, float high) { return to_bf16(low) | to_bf16(high) << 16; }
inline unsigned pack_fp8(float low, float high) { return to_fp8(low) | to_fp8(high) << 8; }
inline void* dynamic_shared() { return emulator::dynamic_shared; }

inline unsigned fma_bf16(unsigned a, unsigned b, unsigned c) {
    const auto half = [&](int shift) { return fmaf(from_bf16(a >> shift), from_bf16(b >> shift), from_bf16(c >> shift)); };
    return pack_bf16(half(0), half(16));
}

#ifdef COUNTING

__attribute__((no_sanitize_thread)) inline uint4 load_once(const void* address) {
    return emulator::count_bytes(sizeof(uint4)), *static_cast<const uint4*>(address);
}

inline void copy_later(void*, const void* from, bool present) {
    if (present) emulator::count_access(from, sizeof(uint4), false);
}

inline void stream_later(void*, const void*, bool present) { emulator::count_bytes(present * sizeof(uint4)); }
inline void await_copies() {}
inline void load_matrices(unsigned (&)[4], const uint16_t*) {}
inline void load_transposed_matrices(unsigned (&)[4], const uint16_t*) {}
// Using the operands keeps attention's loads from being optimised away. A product's are counted as they are copied, and
// decoding all its weights would triple the time.
inline void multiply_tiles(float (&)[4], const unsigned (&a)[4], unsigned b0, unsigned b1, const char* caller = __builtin_FUNCTION()) {
    if (__builtin_strncmp(caller, "multiply_piece", 14) != 0) asm volatile("" ::"r"(a[0] ^ a[1] ^ a[2] ^ a[3] ^ b0 ^ b1));
}

#else

inline uint4 load_once(const void* address) { return *static_cast<const uint4*>(address); }

// The destination holds NaN until the copy is awaited, so that reading it too early or too late is detected.
inline void copy_later(void* to, const void* from, bool present) {
    *static_cast<uint4*>(to) = {~0u, ~0u, ~0u, ~0u};
    const uint4 words = present ? *static_cast<const uint4*>(from) : uint4{};
    emulator::copies_under_way().push_back({to, std::bit_cast<std::array<unsigned, 4>>(words)});
}

inline void stream_later(void* to, const void* from, bool present) { copy_later(to, from, present); }

inline void await_copies() {
    for (const auto& [to, words] : emulator::copies_under_way()) memcpy(to, words.data(), sizeof words);
    emulator::copies_under_way().clear();
}

template <bool TRANSPOSED> void load_four_matrices(unsigned (&pairs)[4], const uint16_t* row) {
    if (reinterpret_cast<uintptr_t>(row) % 16 != 0) emulator::fault("a matrix's row is misaligned");
    struct Load {
        const uint16_t* row;
        unsigned* pairs;
    } own = {row, pairs};
    together(own, +[](Load* const* lanes) {
        for (int matrix = 0; matrix < 4; matrix++) {
            const auto at = [&](int row, int column) -> unsigned {
                return TRANSPOSED ? lanes[8 * matrix + column]->row[row] : lanes[8 * matrix + row]->row[column];
            };
            for (int lane = 0; lane < 32; lane++) {
                lanes[lane]->pairs[matrix] = at(lane / 4, lane % 4 * 2) | at(lane / 4, lane % 4 * 2 + 1) << 16;
            }
        }
    });
}

inline void load_matrices(unsigned (&pairs)[4], const uint16_t* row) { load_four_matrices<false>(pairs, row); }
inline void load_transposed_matrices(unsigned (&pairs)[4], const uint16_t* row) { load_four_matrices<true>(pairs, row); }

inline void multiply_tiles(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    emulator::Fragments own = {sums, a, {b0, b1}};
    together(own, emulator::multiply_fragments);
}

#endif
