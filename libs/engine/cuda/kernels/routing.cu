// Routing for a mixture of experts. Token t's r-th best expert is choice t × top_k + r, and that number is also its row
// in every buffer between the experts' products.

// Chooses a token's experts, with one warp. Keys order NaN too, so even a row of garbage gets top_k real experts.
DEVICE void route(const Route& p) {
    if (warp() != 0) return;
    const float* scores = row_of(p.scores, this_row());
    const int experts = p.scores.width, first = this_row() * p.top_k;
    Key chosen = ~Key(0);
    float highest = 0, total = 0;
    for (int rank = 0; rank < p.top_k; rank++) {
        Key best = 0;
        for (int expert = lane(); expert < experts; expert += WARP) {
            const Key key = key_of(scores[expert], expert);
            best = key < chosen && key > best ? key : best;
        }
        chosen = across_lanes(best, [](Key a, Key b) { return a > b ? a : b; });
        if (rank == 0) highest = logit_of(chosen);
        const float weight = expf(logit_of(chosen) - highest);
        if (rank % WARP == lane()) p.experts[first + rank] = id_of(chosen), p.weights[first + rank] = weight, total += weight;
    }
    if (!p.renormalised) total = 0;
    for (int expert = lane(); expert < experts; expert += WARP) {
        // The product with zero is NaN for a score that is not finite, which must reach the result.
        total += 0 * scores[expert] + (p.renormalised ? 0.0f : expf(scores[expert] - highest));
    }
    total = across_lanes(total, Sum{});
    for (int rank = lane(); rank < p.top_k; rank += WARP) p.weights[first + rank] /= total;
}

struct PrefixSum {
    unsigned before, all;
};

DEVICE PrefixSum prefix_sum_of_lanes(unsigned value) {
    PrefixSum sum = {0, value};
    UNROLL for (int distance = 1; distance < WARP; distance *= 2) {
        const unsigned others = __shfl_xor_sync(0xffffffff, sum.all, distance);
        sum = {sum.before + (lane() & distance ? others : 0), sum.all + others};
    }
    return sum;
}

DEVICE PrefixSum prefix_sum_of_threads(unsigned value) {
    const PrefixSum in_warp = prefix_sum_of_lanes(value);
    __syncthreads();
    if (lane() == 0) warp_results[warp()] = in_warp.all;
    __syncthreads();
    const unsigned of_warp = lane() < warps() ? warp_results[lane()] : 0;
    return {in_warp.before + across_lanes(lane() < warp() ? of_warp : 0, Sum{}), across_lanes(of_warp, Sum{})};
}

// A counting sort in one block, which has a thread for each expert. It also cuts each expert's choices into tiles.
//
// The order within an expert depends on the order in which threads run. No result does, because a choice's sums are the
// same wherever in a tile it is.
KERNEL(sort_choices, SortChoices, MOST_THREADS, 1) {
    __shared__ unsigned places[MOST_THREADS];
    const int expert = threadIdx.x, choices = *p.tokens * p.top_k;
    places[expert] = 0;
    __syncthreads();
    for (int choice = threadIdx.x; choice < choices; choice += blockDim.x) atomicAdd(&places[p.experts[choice]], 1u);
    __syncthreads();

    const int count = places[expert], own_tiles = (count + p.tile_size - 1) / p.tile_size;
    const int first = prefix_sum_of_threads(count).before;
    places[expert] = first;
    const PrefixSum tiles = prefix_sum_of_threads(own_tiles);
    for (int tile = 0; tile < own_tiles; tile++) {
        const int skipped = tile * p.tile_size;
        p.tiles[tiles.before + tile] = {expert, first + skipped, min(p.tile_size, count - skipped)};
    }
    for (int tile = tiles.all + threadIdx.x; tile < p.tile_count; tile += blockDim.x) p.tiles[tile] = {};
    for (int choice = threadIdx.x; choice < choices; choice += blockDim.x) {
        p.sorted[atomicAdd(&places[p.experts[choice]], 1u)] = choice;
    }
}

// Adds a token's weighted results to its row, always in the order of their ranks.
DEVICE void combine(const Combine& p) {
    EACH_COLUMN(column, p.out.width) {
        Four sum = {};
        for (int choice = this_row() * p.top_k; choice < (this_row() + 1) * p.top_k; choice++) {
            const Four result = read(p.results, choice, column);
            EACH_OF_FOUR(i) sum.at[i] += p.weights[choice] * result.at[i];
        }
        write(p.out, this_row(), column, sum, true);
    }
}
