// What several kernels share: conversions, four columns at a time, and reductions.

using Offset = long long;

DEVICE int lane() { return threadIdx.x % WARP; }
DEVICE int warp() { return threadIdx.x / WARP; }
DEVICE int warps() { return blockDim.x / WARP; }
DEVICE int this_row() { return blockIdx.x; }
DEVICE float sigmoid(float x) { return __fdividef(1, 1 + __expf(x < -80 ? 80.0f : -x)); }
DEVICE float minus_infinity() { return __uint_as_float(0xff800000); }
DEVICE float low_half(unsigned pair) { return __uint_as_float(pair << 16); }
DEVICE float high_half(unsigned pair) { return __uint_as_float(pair & 0xffff0000); }

// Four adjacent columns, which are loaded or stored in one memory access.
struct alignas(16) Four {
    float at[4];
};

#define EACH_OF_FOUR(i) UNROLL for (int i = 0; i < 4; i++)

DEVICE Four load_four(const float* values) { return *reinterpret_cast<const Four*>(values); }
DEVICE void store_four(float* values, Four four) { *reinterpret_cast<Four*>(values) = four; }
DEVICE float* row_of(const Values& rows, int row) { return rows.values + Offset(row) * rows.stride; }

// Columns past the width hold garbage, so they are read as zero.
DEVICE Four read(const Values& rows, int row, int column) {
    Four four = column < rows.width ? load_four(row_of(rows, row) + column) : Four{};
    EACH_OF_FOUR(i) four.at[i] = column + i < rows.width ? four.at[i] : 0.0f;
    return four;
}

DEVICE void write(const Values& rows, int row, int column, Four four, bool add) {
    if (add) {
        const Four before = read(rows, row, column);
        EACH_OF_FOUR(i) four.at[i] += before.at[i];
    }
    store_four(row_of(rows, row) + column, four);
}

// Loops over this thread's columns of a row. Blocks with different y split the row between them.
#define EACH_COLUMN(column, width) \
    for (int column = 4 * (blockIdx.y * blockDim.x + threadIdx.x); column < (width); column += 4 * blockDim.x * gridDim.y)

struct Sum {
    template <class T> DEVICE T operator()(T a, T b) const { return a + b; }
};

struct Highest {
    DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
};

// Reduces the values of each group of LANES adjacent lanes, and gives the result to all of them.
template <int LANES = WARP, class T, class Join> DEVICE T across_lanes(T value, Join join) {
    UNROLL for (int distance = LANES / 2; distance > 0; distance /= 2) {
        value = join(value, __shfl_xor_sync(0xffffffff, value, distance));
    }
    return value;
}

__shared__ unsigned warp_results[WARP];

// Reduces over the whole block. `nothing` is the identity of `join`.
template <class T, class Join> DEVICE T across_block(T value, Join join, T nothing) {
    T* results = reinterpret_cast<T*>(warp_results);
    value = across_lanes(value, join);
    __syncthreads();
    if (lane() == 0) results[warp()] = value;
    __syncthreads();
    return across_lanes(lane() < warps() ? results[lane()] : nothing, join);
}

template <class T> DEVICE T block_sum(T value) { return across_block(value, Sum{}, T(0)); }
DEVICE float block_highest(float value) { return across_block(value, Highest{}, minus_infinity()); }

// The 16 keys (side 0) or values (side 1) of one head in one block.
DEVICE bf16* cached(const CacheLayer& cache, int block, int head, int side) {
    return cache.numbers + ((Offset(block) * cache.key_heads + head) * 2 + side) * (BLOCK_TOKENS * cache.padded_size);
}
