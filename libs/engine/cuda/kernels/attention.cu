// Paged attention for one tile of query rows and one key-value head, over a range of positions.
//
// A query row is one token and one of the query heads that share the key-value head. A tile holds a chunk of one
// prompt, or the candidates that share a prefix, or one candidate in its own tail. Each tile writes a partial result (a
// part): unnormalised sums, with their peak score and total weight. `merge` combines a token's parts.

constexpr float LOG2_E = 1.44269504f;

// For one row of a tile: its query, where its partial result goes, and which positions it sees.
struct QueryRow {
    const float* query;
    Offset part;
    int start, end;
};

DEVICE QueryRow query_row(const Attend& p, const QueryTile& tile, int row) {
    if (row >= tile.rows) return {};
    const int group = p.cache.query_heads / p.cache.key_heads;
    const int token = (tile.first_row + row) / group, head = blockIdx.y * group + (tile.first_row + row) % group;
    const int visible = p.visible[token];
    return {
        row_of(p.qkv, token) + head * p.cache.head_size,
        Offset(p.parts.first[token] + tile.part) * p.cache.query_heads + head,
        max(max(tile.start, p.first_visible[token]), visible - p.window),
        min(tile.end, visible),
    };
}

// The score is scaled by log2(e), so that the softmax can use `exp2f`.
DEVICE float score_of(const Attend& p, float product) {
    return (p.cap == 0 ? product * p.scale : p.cap * tanhf(product * p.scale / p.cap)) * LOG2_E;
}

// The peak is subtracted from scores, so it must be finite even if the row has seen no position.
DEVICE float finite_peak(float peak) { return peak == minus_infinity() ? 0.0f : peak; }

DEVICE const bf16* cached_at(const Attend& p, const QueryTile& tile, int position, int side) {
    const int block = p.tables[tile.table + position / BLOCK_TOKENS];
    return cached(p.cache, block, blockIdx.y, side) + position % BLOCK_TOKENS * p.cache.padded_size;
}

// The keys and values in shared memory. Each row is padded by one piece, so that eight rows fall in different banks.
template <int SIZE> struct alignas(16) SharedKv {
    static constexpr int POSITIONS = SIZE > 128 ? 32 : 64;
    bf16 sides[2][POSITIONS][SIZE + PIECE_COLUMNS];
};

// Positions past the tile's end may hold NaN, which a weight of zero would not cancel, so zeros are loaded instead.
template <int SIZE> DEVICE void fetch(const Attend& p, const QueryTile& tile, SharedKv<SIZE>& stage, int first, int side) {
    constexpr int PIECES = SIZE / PIECE_COLUMNS;
    const int column = threadIdx.x % PIECES * PIECE_COLUMNS;
    for (int row = threadIdx.x / PIECES; row < SharedKv<SIZE>::POSITIONS; row += ATTENTION_THREADS / PIECES) {
        const bf16* from = cached_at(p, tile, min(first + row, tile.end - 1), side);
        copy_later(&stage.sides[side][row][column], from + column, first + row < tile.end);
    }
}

// One warp's 16 rows. Each lane holds a quarter of two rows, in the layout that `multiply_tiles` describes.
template <int SIZE> struct WarpRows {
    static constexpr int POSITIONS = SharedKv<SIZE>::POSITIONS;
    unsigned queries[SIZE / 16][4];
    float mixed[SIZE / 8][4];
    float weights[POSITIONS / 8][4];
    float peak[2], total[2];
    int start[2], end[2];

    DEVICE QueryRow own_row(const Attend& p, const QueryTile& tile, int half) const {
        return query_row(p, tile, 16 * warp() + 8 * half + lane() / 4);
    }

    DEVICE void begin(const Attend& p, const QueryTile& tile) {
        UNROLL for (int half = 0; half < 2; half++) {
            const QueryRow row = own_row(p, tile, half);
            const auto query = [&](int at) { return row.query && at < p.cache.head_size ? row.query[at] : 0.0f; };
            UNROLL for (int piece = 0; piece < SIZE / 8; piece++) {
                const int at = 8 * piece + lane() % 4 * 2;
                queries[piece / 2][piece % 2 * 2 + half] = pack_bf16(query(at), query(at + 1));
                mixed[piece][2 * half] = mixed[piece][2 * half + 1] = 0;
            }
            start[half] = row.start, end[half] = row.end, peak[half] = minus_infinity(), total[half] = 0;
        }
    }

    DEVICE void score(const SharedKv<SIZE>& stage) {
        UNROLL for (int piece = 0; piece < POSITIONS / 8; piece++) EACH_OF_FOUR(i) weights[piece][i] = 0;
        UNROLL for (int depth = 0; depth < SIZE / 16; depth++) {
            UNROLL for (int piece = 0; piece < POSITIONS / 8; piece += 2) {
                unsigned keys[4];
                load_matrices(keys, &stage.sides[0][8 * (piece + lane() / 16) + lane() % 8][16 * depth + lane() / 8 % 2 * 8]);
                multiply_tiles(weights[piece], queries[depth], keys[0], keys[1]);
                multiply_tiles(weights[piece + 1], queries[depth], keys[2], keys[3]);
            }
        }
    }

    // The online softmax: turns scores into weights, and rescales the earlier sums to the new peak.
    DEVICE void weigh(const Attend& p, int first) {
        UNROLL for (int half = 0; half < 2; half++) {
            float highest = peak[half];
            UNROLL for (int i = 0; i < POSITIONS / 4; i++) {
                float& score = weights[i / 2][2 * half + i % 2];
                const int position = first + i / 2 * 8 + lane() % 4 * 2 + i % 2;
                score = position >= start[half] && position < end[half] ? score_of(p, score) : minus_infinity();
                highest = fmaxf(highest, score);
            }
            highest = across_lanes<4>(highest, Highest{});
            const float shrink = exp2f(peak[half] - finite_peak(highest));
            peak[half] = highest, total[half] *= shrink;
            UNROLL for (int i = 0; i < SIZE / 4; i++) mixed[i / 2][2 * half + i % 2] *= shrink;
            UNROLL for (int i = 0; i < POSITIONS / 4; i++) {
                float& weight = weights[i / 2][2 * half + i % 2];
                weight = exp2f(weight - finite_peak(highest));
                total[half] += weight;
            }
        }
    }

    DEVICE void mix(const SharedKv<SIZE>& stage) {
        UNROLL for (int depth = 0; depth < POSITIONS / 16; depth++) {
            unsigned pairs[4];
            EACH_OF_FOUR(i) {
                const float* pair = &weights[2 * depth + i / 2][i % 2 * 2];
                pairs[i] = pack_bf16(pair[0], pair[1]);
            }
            UNROLL for (int piece = 0; piece < SIZE / 8; piece += 2) {
                unsigned values[4];
                load_transposed_matrices(values, &stage.sides[1][16 * depth + lane() % 16][8 * (piece + lane() / 16)]);
                multiply_tiles(mixed[piece], pairs, values[0], values[1]);
                multiply_tiles(mixed[piece + 1], pairs, values[2], values[3]);
            }
        }
    }

    DEVICE void leave(const Attend& p, const QueryTile& tile) const {
        UNROLL for (int half = 0; half < 2; half++) {
            const QueryRow row = own_row(p, tile, half);
            const float whole = across_lanes<4>(total[half], Sum{});
            if (!row.query) continue;
            if (lane() % 4 == 0) p.parts.peaks[row.part] = peak[half], p.parts.totals[row.part] = whole;
            float2* out = reinterpret_cast<float2*>(p.parts.sums + row.part * SIZE) + lane() % 4;
            UNROLL for (int piece = 0; piece < SIZE / 8; piece++) {
                out[4 * piece] = {mixed[piece][2 * half], mixed[piece][2 * half + 1]};
            }
        }
    }
};

// Loads overlap with arithmetic: values load while keys are multiplied, and the next keys load while values are.
template <int SIZE> DEVICE void attend(const Attend& p, SharedKv<SIZE>& stage) {
    const QueryTile tile = p.tiles[blockIdx.x];
    if (tile.rows == 0) return;
    const bool has_rows = 16 * warp() < tile.rows;
    fetch(p, tile, stage, tile.start, 0);
    WarpRows<SIZE> rows;
    rows.begin(p, tile);
    for (int first = tile.start; first < tile.end; first += SharedKv<SIZE>::POSITIONS) {
        await_copies();
        __syncthreads();
        fetch(p, tile, stage, first, 1);
        if (has_rows) rows.score(stage), rows.weigh(p, first);
        // After this barrier, every warp is done with the keys and has fetched its values.
        await_copies();
        __syncthreads();
        if (first + SharedKv<SIZE>::POSITIONS < tile.end) fetch(p, tile, stage, first + SharedKv<SIZE>::POSITIONS, 0);
        if (has_rows) rows.mix(stage);
    }
    rows.leave(p, tile);
}

#define ATTEND(SIZE)                                      \
    KERNEL(attend_##SIZE, Attend, ATTENTION_THREADS, 2) { \
        __shared__ SharedKv<SIZE> stage;                  \
        attend(p, stage);                                 \
    }

ATTEND(64)
ATTEND(128)
ATTEND(256)

// The fallback, with no tensor cores or shared memory. Each thread takes one row, and sums directly into its part.
KERNEL(attend_plain, Attend, ATTENTION_THREADS, 1) {
    const QueryTile tile = p.tiles[blockIdx.x];
    const QueryRow row = query_row(p, tile, threadIdx.x);
    if (!row.query) return;
    float *sums = p.parts.sums + row.part * p.cache.padded_size, peak = minus_infinity(), total = 0;
    for (int at = 0; at < p.cache.padded_size; at++) sums[at] = 0;
    for (int position = row.start; position < row.end; position++) {
        const bf16 *key = cached_at(p, tile, position, 0), *value = cached_at(p, tile, position, 1);
        float product = 0;
        for (int at = 0; at < p.cache.head_size; at++) product += row.query[at] * low_half(key[at]);
        const float score = score_of(p, product), highest = fmaxf(peak, score);
        const float shrink = exp2f(peak - finite_peak(highest)), weight = exp2f(score - finite_peak(highest));
        for (int at = 0; at < p.cache.head_size; at++) sums[at] = sums[at] * shrink + weight * low_half(value[at]);
        peak = highest, total = total * shrink + weight;
    }
    p.parts.peaks[row.part] = peak, p.parts.totals[row.part] = total;
}

// The grid is key-value heads × (keys, values). A thread handles the same offsets in every block, so a copy can read
// what an earlier copy wrote without a barrier.
KERNEL(copy_blocks, CopyBlocks, ATTENTION_THREADS, 1) {
    for (int index = 0; index < p.count; index++) {
        const BlockCopy copy = p.copies[index];
        const Piece* from = reinterpret_cast<const Piece*>(cached(p.cache, copy.from, blockIdx.x, blockIdx.y));
        Piece* to = reinterpret_cast<Piece*>(cached(p.cache, copy.to, blockIdx.x, blockIdx.y));
        for (int at = threadIdx.x; at < copy.tokens * p.cache.padded_size / PIECE_COLUMNS; at += blockDim.x) to[at] = from[at];
    }
}
