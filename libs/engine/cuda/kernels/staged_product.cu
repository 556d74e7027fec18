// Matrix multiplication of quantized weights by up to a few hundred tokens, which reads each weight once.
//
// A block takes STAGED_ROWS rows and TOKENS tokens. It goes along the columns in stages of 64, and copies the next stage's
// inputs and codes to shared memory while it multiplies this one. Each warp takes a band of 32 rows and half the tokens,
// and decodes its weights in registers, as `product` does.

constexpr int STAGED_BANDS = STAGED_ROWS / PRODUCT_ROWS;
constexpr int STAGE_PIECES = 2;
static_assert(2 * STAGED_BANDS == PRODUCT_WARPS);

// Both arrays are in the order in which a warp's lanes read them, so no two lanes meet in a bank.
template <int TOKENS> struct Stages {
    // These are indexed by token and then by quarter. Four spare pieces keep the two planes' stores in different banks.
    Piece inputs[2][STAGE_PIECES][4 * TOKENS + 4];
    // These are indexed by band, by a lane's row, and then by lane.
    uint4 codes[2][STAGED_BANDS][LANE_ROWS][WARP];
    uint4 scales[2][STAGED_ROWS / 2];
};

template <class Format, int TOKENS> struct StagedProduct {
    // A step of int4 is two stages wide.
    static constexpr int STAGES_IN_STEP = Format::PIECES / STAGE_PIECES;
    static constexpr int TILES = TOKENS / 16;
    static_assert(sizeof(Stages<TOKENS>) == STAGED_FIXED_BYTES + STAGED_TOKEN_BYTES * TOKENS);

    const Product& p;
    Stages<TOKENS>& shared;

    DEVICE int first_token() const { return blockIdx.x * TOKENS; }
    DEVICE int first_row() const { return blockIdx.y * STAGED_ROWS; }

    // Unrolled, the loops that fetch would keep each pass's address in registers that the sums need.
    DEVICE void fetch_inputs(int stage) const {
        const int quarter = threadIdx.x % 4, plane = threadIdx.x / 4 % STAGE_PIECES;
        const int piece = stage % STAGES_IN_STEP * STAGE_PIECES + plane;
        const bf16* column = p.inputs + stage / STAGES_IN_STEP * STEP_COLUMNS<Format> + Format::column(quarter, piece);
        NO_UNROLL for (int own = threadIdx.x / 8; own < TOKENS; own += PRODUCT_THREADS / 8) {
            const int token = first_token() + own;
            const bf16* from = column + min(token, p.tokens - 1) * p.weights.columns;
            copy_later(&shared.inputs[stage % 2][plane][4 * own + quarter], from, token < p.tokens);
        }
    }

    // A lane gets four adjacent rows, so that it can store a token's four sums at once.
    DEVICE void fetch_weights(int step) const {
        NO_UNROLL for (int pass = 0; pass < 4 * STAGED_ROWS / PRODUCT_THREADS; pass++) {
            const int band = (pass * PRODUCT_WARPS + warp()) / LANE_ROWS, index = warp() % LANE_ROWS;
            const int row = first_row() + band * PRODUCT_ROWS + lane() / 4 * LANE_ROWS + index;
            const unsigned* from = step_of<Format>(p.weights, min(row, p.weights.rows - 1), step) + lane() % 4 * 4;
            stream_later(&shared.codes[step % 2][band][index][lane()], from, row < p.weights.rows);
        }
        if constexpr (Format::GROUPS > 0) {
            constexpr int ROWS_IN_COPY = 8 / Format::GROUPS;
            const int row = first_row() + threadIdx.x * ROWS_IN_COPY;
            if (threadIdx.x < STAGED_ROWS / ROWS_IN_COPY) {
                const Offset at = Offset(step) * p.weights.rows + min(row, p.weights.rows - ROWS_IN_COPY);
                stream_later(&shared.scales[step % 2][threadIdx.x], p.weights.group_scales + at * Format::GROUPS, row < p.weights.rows);
            }
        }
    }

    DEVICE int band() const { return warp() % STAGED_BANDS; }
    DEVICE int own_row() const { return band() * PRODUCT_ROWS + lane() / 4 * LANE_ROWS; }
    DEVICE int own_first_token() const { return warp() / STAGED_BANDS * (TOKENS / 2); }

    DEVICE LoadedStep read_weights(int step) const {
        PackedWeights staged = {};
        staged.group_scales = reinterpret_cast<bf16*>(shared.scales[step % 2]);
        LoadedStep loaded;
        UNROLL for (int i = 0; i < LANE_ROWS; i++) {
            loaded.codes[i] = shared.codes[step % 2][band()][i][lane()];
            loaded.scales[i] = Format::scales(staged, own_row() + i, 0);
        }
        return loaded;
    }

    DEVICE void store(const float (&sums)[TILES][LANE_ROWS / 2][4]) const {
        const int row = first_row() + own_row();
        UNROLL for (int tile = 0; tile < TILES; tile++) {
            UNROLL for (int odd = 0; odd < 2; odd++) {
                const int token = first_token() + own_first_token() + 8 * tile + lane() % 4 * 2 + odd;
                if (token >= p.tokens || row >= p.weights.rows) continue;
                const Four four = {{sums[tile][0][odd], sums[tile][0][2 + odd], sums[tile][1][odd], sums[tile][1][2 + odd]}};
                const Offset at = (Offset(blockIdx.z) * p.tokens + token) * p.weights.rows + row;
                if (p.narrow_sums) {
                    *reinterpret_cast<uint2*>(p.narrow_sums + at) = {pack_bf16(four.at[0], four.at[1]), pack_bf16(four.at[2], four.at[3])};
                } else {
                    store_four(p.sums + at, four);
                }
            }
        }
    }

    // The grid is tokens × rows × splits of the columns, as for `product`.
    DEVICE void run() const {
        const int steps = p.weights.columns / STEP_COLUMNS<Format>;
        const int first = steps * blockIdx.z / gridDim.z, end = steps * (blockIdx.z + 1) / gridDim.z;
        float sums[TILES][LANE_ROWS / 2][4] = {};
        fetch_weights(first);
        fetch_inputs(first * STAGES_IN_STEP);
        for (int step = first; step < end; step++) {
            LoadedStep weights;
            UNROLL for (int part = 0; part < STAGES_IN_STEP; part++) {
                const int stage = step * STAGES_IN_STEP + part;
                // After this barrier the stage is whole, and no warp still reads the buffers that are filled next.
                await_copies();
                __syncthreads();
                if (part == 0 && step + 1 < end) fetch_weights(step + 1);
                if (stage + 1 < end * STAGES_IN_STEP) fetch_inputs(stage + 1);
                if (part == 0) weights = read_weights(step);
                UNROLL for (int plane = 0; plane < STAGE_PIECES; plane++) {
                    const Piece* inputs = &shared.inputs[stage % 2][plane][4 * own_first_token() + lane()];
                    multiply_piece<Format>(sums, weights, part * STAGE_PIECES + plane, [&](int tile) { return inputs[tile * WARP]; });
                }
            }
        }
        store(sums);
    }
};

#define STAGED_PRODUCT(name, Format, TOKENS)                                                         \
    KERNEL(name##_##TOKENS, Product, PRODUCT_THREADS, TOKENS <= STAGED_TOKENS_IN_PAIRS ? 2 : 1) {    \
        StagedProduct<Format, TOKENS>{p, *static_cast<Stages<TOKENS>*>(dynamic_shared())}.run();     \
    }
#define STAGED_PRODUCTS(name, Format) \
    STAGED_PRODUCT(name, Format, 64) STAGED_PRODUCT(name, Format, 128) STAGED_PRODUCT(name, Format, 192) STAGED_PRODUCT(name, Format, 256)

STAGED_PRODUCTS(staged_fp8, Fp8)
STAGED_PRODUCTS(staged_int8, Int8)
STAGED_PRODUCTS(staged_int4, Int4)
