// The grouped product of a mixture of experts. Each block takes one tile of choices, and reads only its expert's weights.
//
// A warp takes a band of PRODUCT_ROWS rows, as in `product.cu`. With few tiles, several warps split a band's columns to
// fill the GPU. With many, each has a band of its own, and they share the tile's inputs in the L1 cache. A gated band is
// half gates and half the rows that they multiply, so the activation is applied here.

DEVICE PackedWeights weights_of(const ExpertProduct& p, int expert) {
    PackedWeights weights = p.weights;
    weights.codes += expert * p.expert_words;
    weights.group_scales += expert * p.expert_group_scales;
    return weights;
}

DEVICE float row_scale(const ExpertProduct& p, int expert, int row) {
    return p.weights.row_scales ? p.weights.row_scales[Offset(expert) * p.weights.rows + row] : 1.0f;
}

// The next product multiplies the columns past the outputs too, so they must be zero.
DEVICE void write_output(const ExpertProduct& p, int choice, int column, float sum, float gated) {
    const float value = column < p.outputs ? activate(sum, p.activation, p.cap) * gated : 0.0f;
    const Offset at = Offset(choice) * p.stride + column;
    if (p.narrow_out) {
        p.narrow_out[at] = bf16(pack_bf16(value, 0));
    } else {
        p.out[at] = value;
    }
}

// A warp's band, and its place among the warps that split the band's columns.
struct BandShare {
    int split, width, first_column;
    bool has_weights;
    Band band;
};

DEVICE BandShare share_of(const ExpertProduct& p, int own_warp) {
    const int width = p.gated ? HALF_BAND : PRODUCT_ROWS, first = (blockIdx.y * PRODUCT_WARPS + own_warp) / p.splits * width;
    const bool has_weights = first < p.outputs;
    return {own_warp % p.splits, width, first, has_weights, {has_weights ? first : 0, p.gated ? p.weights.rows / 2 : HALF_BAND}};
}

template <class Format, int TOKENS> DEVICE void multiply_share(const ExpertProduct& p, WarpSums<TOKENS>& of_warps) {
    const ExpertTile tile = p.tiles[blockIdx.x];
    const BandShare share = share_of(p, warp());
    if (!share.has_weights) return;
    int rows[TOKENS / 8];
    UNROLL for (int part = 0; part < TOKENS / 8; part++) {
        rows[part] = p.sorted[tile.first + min(8 * part + lane() / 4, tile.count - 1)] / p.choices_per_input * p.weights.columns;
    }
    multiply_band<Format, TOKENS>(of_warps, weights_of(p, tile.expert), share.band, p.inputs, rows, share.split, p.splits);
}

// The warps go in the other order here, so that the compiler keeps nothing for this in registers during the product.
template <int TOKENS> DEVICE void write_share(const ExpertProduct& p, const WarpSums<TOKENS>& of_warps) {
    const ExpertTile tile = p.tiles[blockIdx.x];
    const int own_warp = PRODUCT_WARPS - 1 - warp();
    const BandShare share = share_of(p, own_warp);
    if (share.first_column >= p.stride) return;
    const float scale = row_scale(p, tile.expert, share.band.row(lane()));
    for (int token = share.split; token < tile.count; token += p.splits) {
        float sum = 0;
        for (int from = 0; from < p.splits && share.has_weights; from++) sum += of_warps[own_warp - share.split + from][token][lane()];
        sum *= scale;
        const float gated = p.gated ? __shfl_xor_sync(0xffffffff, sum, HALF_BAND) : 1.0f;
        if (lane() < share.width) write_output(p, p.sorted[tile.first + token], share.first_column + lane(), sum, gated);
    }
}

// The grid is tiles × groups of bands.
template <class Format, int TOKENS> DEVICE void expert_product(const ExpertProduct& p, WarpSums<TOKENS>& of_warps) {
    if (p.tiles[blockIdx.x].count == 0) return;
    multiply_share<Format, TOKENS>(p, of_warps);
    __syncthreads();
    write_share<TOKENS>(p, of_warps);
}

#define EXPERT_PRODUCT(name, Format, TOKENS)                                       \
    KERNEL(name##_##TOKENS, ExpertProduct, PRODUCT_THREADS, TOKENS < 32 ? 2 : 1) { \
        expert_product<Format, TOKENS>(p, warp_sums_##TOKENS);                     \
    }
#define EXPERT_PRODUCTS(name, Format) \
    EXPERT_PRODUCT(name, Format, 8) EXPERT_PRODUCT(name, Format, 16) EXPERT_PRODUCT(name, Format, 32)

EXPERT_PRODUCTS(experts_bf16, Bf16)
EXPERT_PRODUCTS(experts_fp8, Fp8)
EXPERT_PRODUCTS(experts_int8, Int8)
EXPERT_PRODUCTS(experts_int4, Int4)

// The fallback, with no tensor cores: one warp for each tile and column of the output.
KERNEL(experts_plain, ExpertProduct, PRODUCT_THREADS, 1) {
    const ExpertTile tile = p.tiles[blockIdx.x];
    const int column = blockIdx.y * PRODUCT_WARPS + warp();
    for (int token = 0; token < tile.count; token++) {
        const int choice = p.sorted[tile.first + token];
        const bf16* inputs = p.inputs + Offset(choice / p.choices_per_input) * p.weights.columns;
        float sum = 0, gated = 1;
        for (int side = 0; side <= p.gated && column < p.outputs; side++) {
            const int row = side * p.weights.rows / 2 + column;
            const float product = plain_product(weights_of(p, tile.expert), row, inputs) * row_scale(p, tile.expert, row);
            if (side == 0) sum = product;
            if (side == 1) gated = product;
        }
        if (lane() == 0) write_output(p, choice, column, sum, gated);
    }
}
