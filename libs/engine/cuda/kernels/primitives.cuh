// All the inline PTX, so that the kernels need no CUDA toolkit header. The emulator has its own version of each
// function.
#ifndef EMULATED

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
// A kernel takes one struct, `p`. The compiler limits its registers so that `blocks` blocks fit on a multiprocessor.
#define KERNEL(name, Params, threads, blocks) \
    extern "C" __global__ void __launch_bounds__(threads, blocks) name(const __grid_constant__ Params p)

// Rounds two floats to bf16.
DEVICE unsigned pack_bf16(float low, float high) {
    unsigned pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

// a × b + c, for each of two bf16 numbers.
DEVICE unsigned fma_bf16(unsigned a, unsigned b, unsigned c) {
    unsigned pair;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
    return pair;
}

// Rounds two floats to E4M3. The host calls for this only on GPUs that multiply in fp8.
DEVICE unsigned pack_fp8(float low, float high) {
    unsigned short pair = 0;
#if __CUDA_ARCH__ >= 890
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
#else
    asm volatile("trap;");
#endif
    return pair;
}

// Reads 16 bytes that this launch will not need again, bypassing the L1 cache.
DEVICE uint4 load_once(const void* address) {
    uint4 words;
    asm("ld.global.nc.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
        : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
        : "l"(address));
    return words;
}

DEVICE unsigned shared_address(const void* pointer) {
    return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

// Starts an asynchronous copy of 16 bytes to shared memory. It writes zeros if `present` is false.
DEVICE void copy_later(void* to, const void* from, bool present) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
                 "r"(present ? 16 : 0)
                 : "memory");
}

// As `copy_later`, for bytes that this launch will not need again. The 256 bytes around them are prefetched into L2.
DEVICE void stream_later(void* to, const void* from, bool present) {
    asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
                 "r"(present ? 16 : 0)
                 : "memory");
}

// The shared memory whose size the launch gave.
DEVICE void* dynamic_shared() {
    extern __shared__ uint4 dynamic_words[];
    return dynamic_words;
}

// Waits for this thread's own copies.
DEVICE void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Loads four 8 × 8 matrices of bf16. Lane i points at row i % 8 of matrix i / 8, and of each matrix it gets pair
// i % 4 of row i / 4.
DEVICE void load_matrices(unsigned (&pairs)[4], const bf16* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "r"(shared_address(row))
                 : "memory");
}

DEVICE void load_transposed_matrices(unsigned (&pairs)[4], const bf16* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "r"(shared_address(row))
                 : "memory");
}

// sums (16 × 8) += a (16 × 16) × b (16 × 8), across a warp. With g = lane / 4 and q = lane % 4, a lane holds
//   of a:    pair q of rows g and g + 8, then pair q + 4 of both;
//   of b:    pairs q and q + 4 of column g;
//   of sums: pair q of rows g and g + 8.
DEVICE void multiply_tiles(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9},"
        " {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

#endif
