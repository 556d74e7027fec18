// Low-rank updates, in two kernels. Each token finds its own adapter in a list, so a launch has the same shape for any
// mix of adapters. The product's epilogue adds the result.

// Returns the token's factors for this product. Their rank is 0 if it has none.
DEVICE LoraSite site_of_token(const LoraProduct& p) {
    const LoraSite* sites = p.tokens[this_row()].sites;
    return sites ? sites[p.site] : LoraSite{};
}

DEVICE float widen(bf16 number) { return low_half(number); }

// Multiplies by A. The grid is tokens × groups of ranks, and each warp takes one row of A at a time.
KERNEL(lora_reduce, LoraProduct, PRODUCT_THREADS, 1) {
    const LoraSite site = site_of_token(p);
    const float* inputs = row_of(p.input, this_row());
    for (int rank = blockIdx.y * warps() + warp(); rank < site.rank; rank += gridDim.y * warps()) {
        const bf16* weights = site.a + Offset(rank) * p.input.width;
        float sum = 0;
        for (int column = lane(); column < p.input.width; column += WARP) sum += inputs[column] * widen(weights[column]);
        sum = across_lanes(sum, Sum{});
        if (lane() == 0) p.reduced[Offset(this_row()) * p.most_ranks + rank] = sum * site.scales[rank];
    }
}

// Multiplies by B. The grid is tokens × groups of the matrix's rows, and each thread takes one row.
KERNEL(lora_expand, LoraProduct, PRODUCT_THREADS, 1) {
    const LoraSite site = site_of_token(p);
    const int row = blockIdx.y * blockDim.x + threadIdx.x;
    if (row >= p.rows) return;
    const float* reduced = p.reduced + Offset(this_row()) * p.most_ranks;
    const int first = site.rank > 0 ? site.first_ranks[row] : 0;
    float sum = 0;
    for (int rank = 0; rank < min(site.depth, site.rank - first); rank++) {
        sum += reduced[first + rank] * widen(site.b[Offset(rank) * p.rows + row]);
    }
    p.updates[Offset(this_row()) * p.rows + row] = sum;
}
