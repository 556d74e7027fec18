// Matrix multiplication for few tokens, where reading the weights dominates. Weights are decoded to bf16 in registers.
//
// The weights are the tensor cores' 16-row operand, so 8 tokens fill a tile. Columns can be summed in any order, so
// each lane multiplies the pieces that it loaded, and nothing goes through shared memory until the end. A block takes
// PRODUCT_ROWS rows, and its warps take alternate steps along them.

constexpr int PRODUCT_WARPS = PRODUCT_THREADS / WARP;
// Each lane loads every eighth row.
constexpr int LANE_ROWS = PRODUCT_ROWS / 8;
constexpr int HALF_BAND = PRODUCT_ROWS / 2;

// The rows that a warp multiplies. The second half of them begins `distance` after the first.
struct Band {
    int first, distance;

    DEVICE int row(int index) const { return first + index % HALF_BAND + index / HALF_BAND * distance; }
};

struct LoadedStep {
    uint4 codes[LANE_ROWS];
    uint2 scales[LANE_ROWS];
};

template <class Format> DEVICE LoadedStep load_step(const PackedWeights& weights, Band band, int step) {
    LoadedStep loaded;
    UNROLL for (int i = 0; i < LANE_ROWS; i++) {
        const int row = band.row(8 * i) + lane() / 4;
        loaded.codes[i] = load_once(step_of<Format>(weights, row, step) + lane() % 4 * 4);
        loaded.scales[i] = Format::scales(weights, row, step);
    }
    return loaded;
}

// Multiplies one of a step's pieces by every tile of tokens. `input_of` gives this lane's piece of a tile.
template <class Format, int TILES, class InputOf>
DEVICE void multiply_piece(float (&sums)[TILES][LANE_ROWS / 2][4], const LoadedStep& step, int piece, InputOf input_of) {
    Piece weights[LANE_ROWS];
    UNROLL for (int i = 0; i < LANE_ROWS; i++) {
        const unsigned words[4] = {step.codes[i].x, step.codes[i].y, step.codes[i].z, step.codes[i].w};
        weights[i] = Format::unpack(words + piece * (4 / Format::PIECES), step.scales[i], piece);
    }
    UNROLL for (int tile = 0; tile < TILES; tile++) {
        const Piece input = input_of(tile);
        UNROLL for (int pair = 0; pair < 4; pair += 2) {
            UNROLL for (int i = 0; i < LANE_ROWS; i += 2) {
                const unsigned *upper = weights[i].pairs + pair, *lower = weights[i + 1].pairs + pair;
                const unsigned a[4] = {upper[0], lower[0], upper[1], lower[1]};
                multiply_tiles(sums[tile][i / 2], a, input.pairs[pair], input.pairs[pair + 1]);
            }
        }
    }
}

template <class Format, int TILES>
DEVICE void multiply_step(float (&sums)[TILES][LANE_ROWS / 2][4], const LoadedStep& step, const bf16* inputs, const int (&rows)[TILES]) {
    UNROLL for (int piece = 0; piece < Format::PIECES; piece++) {
        const bf16* own = inputs + Format::column(lane() % 4, piece);
        multiply_piece<Format>(sums, step, piece, [&](int tile) { return *reinterpret_cast<const Piece*>(own + rows[tile]); });
    }
}

// Four spare columns keep a warp's stores in different banks.
template <int TOKENS> using WarpSums = float[PRODUCT_WARPS][TOKENS][PRODUCT_ROWS + 4];

__shared__ WarpSums<8> warp_sums_8;
__shared__ WarpSums<16> warp_sums_16;
__shared__ WarpSums<32> warp_sums_32;

// Multiplies a band over every `stride`-th step, and leaves the sums in this warp's part of `of_warps`. `rows` has where
// this lane's tokens begin among the inputs, because offsets take half the registers that pointers would.
template <class Format, int TOKENS>
DEVICE void multiply_band(WarpSums<TOKENS>& of_warps, const PackedWeights& weights, Band band, const bf16* inputs,
                          const int (&rows)[TOKENS / 8], int first_step, int stride) {
    constexpr int TILES = TOKENS / 8;
    const int steps = weights.columns / STEP_COLUMNS<Format>;
    float sums[TILES][LANE_ROWS / 2][4] = {};
    LoadedStep next = load_step<Format>(weights, band, min(first_step, steps - 1));
    for (int step = first_step; step < steps; step += stride) {
        const LoadedStep current = next;
        if (step + stride < steps) next = load_step<Format>(weights, band, step + stride);
        multiply_step<Format>(sums, current, inputs + step * STEP_COLUMNS<Format>, rows);
    }

    UNROLL for (int tile = 0; tile < TILES; tile++) {
        UNROLL for (int i = 0; i < LANE_ROWS; i++) {
            UNROLL for (int odd = 0; odd < 2; odd++) {
                of_warps[warp()][8 * tile + lane() % 4 * 2 + odd][8 * i + lane() / 4] = sums[tile][i / 2][i % 2 * 2 + odd];
            }
        }
    }
}

// The grid is tokens × rows × splits of the columns. Each split writes its own sums, which `epilogue` adds up.
template <class Format, int TOKENS> DEVICE void product(const Product& p, WarpSums<TOKENS>& of_warps) {
    const int first_token = blockIdx.x * TOKENS;
    int rows[TOKENS / 8];
    UNROLL for (int tile = 0; tile < TOKENS / 8; tile++) {
        rows[tile] = min(first_token + 8 * tile + lane() / 4, p.tokens - 1) * p.weights.columns;
    }
    const Band band = {int(blockIdx.y) * PRODUCT_ROWS, HALF_BAND};
    const int first_step = blockIdx.z * PRODUCT_WARPS + warp(), stride = gridDim.z * PRODUCT_WARPS;
    multiply_band<Format, TOKENS>(of_warps, p.weights, band, p.inputs, rows, first_step, stride);
    __syncthreads();
    for (int token = warp(); token < min(TOKENS, p.tokens - first_token); token += PRODUCT_WARPS) {
        float sum = 0;
        UNROLL for (int from = 0; from < PRODUCT_WARPS; from++) sum += of_warps[from][token][lane()];
        const Offset row = Offset(blockIdx.z) * p.tokens + first_token + token;
        p.sums[row * p.weights.rows + blockIdx.y * PRODUCT_ROWS + lane()] = sum;
    }
}

// The sums of 32 tokens leave no registers for a second block.
#define PRODUCT(name, Format, TOKENS)                                        \
    KERNEL(name##_##TOKENS, Product, PRODUCT_THREADS, TOKENS < 32 ? 2 : 1) { \
        product<Format, TOKENS>(p, warp_sums_##TOKENS);                      \
    }
#define PRODUCTS(name, Format) PRODUCT(name, Format, 8) PRODUCT(name, Format, 16) PRODUCT(name, Format, 32)

PRODUCTS(product_bf16, Bf16)
PRODUCTS(product_fp8, Fp8)
PRODUCTS(product_int8, Int8)
PRODUCTS(product_int4, Int4)

// One row times one token, across a warp and with no tensor cores.
DEVICE float plain_product(const PackedWeights& weights, int row, const bf16* inputs) {
    float sum = 0;
    for (int column = lane() * PIECE_COLUMNS; column < weights.columns; column += WARP * PIECE_COLUMNS) {
        const Piece piece = piece_at(weights, row, column), input = *reinterpret_cast<const Piece*>(inputs + column);
        EACH_OF_FOUR(i) {
            sum += low_half(piece.pairs[i]) * low_half(input.pairs[i]);
            sum += high_half(piece.pairs[i]) * high_half(input.pairs[i]);
        }
    }
    return across_lanes(sum, Sum{});
}

// The fallback: one warp for each token and row.
KERNEL(product_plain, Product, PRODUCT_THREADS, 1) {
    const int token = blockIdx.x, row = blockIdx.y * PRODUCT_WARPS + warp();
    const float sum = plain_product(p.weights, row, p.inputs + Offset(token) * p.weights.columns);
    if (lane() == 0) p.sums[Offset(token) * p.weights.rows + row] = sum;
}

// Decodes a whole matrix to bf16 for cuBLASLt. Each block takes one row.
KERNEL(expand, Expand, MOST_THREADS, 1) {
    Piece* out = reinterpret_cast<Piece*>(p.out + Offset(blockIdx.x) * p.weights.columns);
    for (int piece = threadIdx.x; piece < p.weights.columns / PIECE_COLUMNS; piece += blockDim.x) {
        out[piece] = piece_at(p.weights, blockIdx.x, piece * PIECE_COLUMNS);
    }
}
