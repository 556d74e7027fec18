// The fused kernel for everything that happens to a token's row between two products. Each block takes one row.
//
// Each operation is optional, and reads what the previous one wrote while that is still in the cache. For example, one
// launch can add up a product's sums, add the residual, normalise, and round the row for the next product.

DEVICE void embed(const Embed& p) {
    unsigned id = p.ids[this_row()];
    if (id >= PLACEHOLDER) id = p.sampled[id - PLACEHOLDER];
    // A failed sample has no token. Its request has ended, but this row was already in flight, so any id will do.
    if (id >= PLACEHOLDER) id = 0;
    const float scale = p.scale * (p.table.row_scales ? p.table.row_scales[id] : 1.0f);
    EACH_COLUMN(column, p.out.width) {
        const Piece piece = piece_at(p.table, id, column / PIECE_COLUMNS * PIECE_COLUMNS);
        const bool upper = column % PIECE_COLUMNS != 0;
        const unsigned first = upper ? piece.pairs[2] : piece.pairs[0], second = upper ? piece.pairs[3] : piece.pairs[1];
        Four four = {{low_half(first), high_half(first), low_half(second), high_half(second)}};
        EACH_OF_FOUR(i) four.at[i] *= scale;
        write(p.out, this_row(), column, four, p.add);
    }
}

DEVICE float activate(float x, int activation, float cap) {
    // 2√(2/π), since (1 + tanh(y)) / 2 is the sigmoid of 2y.
    constexpr float SLOPE = 1.59576912f;
    switch (activation) {
        case SILU: return __fdividef(x, 1 + __expf(fminf(-x, 80.0f)));
        case GELU: return 0.5f * x * (1 + erff(x * 0.70710678f));
        case GELU_TANH: return __fdividef(x, 1 + __expf(fminf(-SLOPE * x * (1 + 0.044715f * x * x), 80.0f)));
        case RELU: return x < 0 ? 0.0f : x;
        case SOFT_CAP: return cap * tanhf(x / cap);
        default: return x;
    }
}

// Four outputs of a product, scaled, and with their adapter's update and their bias.
DEVICE Four outputs(const Epilogue& p, int column) {
    const Offset at = Offset(this_row()) * p.stride + column;
    Four sum = {};
    if (p.narrow_sums) {
        const uint2 pairs = *reinterpret_cast<const uint2*>(p.narrow_sums + at);
        sum = {{low_half(pairs.x), high_half(pairs.x), low_half(pairs.y), high_half(pairs.y)}};
    } else {
        for (int split = 0; split < p.splits; split++) {
            const Four part = load_four(p.sums + Offset(split) * gridDim.x * p.stride + at);
            EACH_OF_FOUR(i) sum.at[i] += part.at[i];
        }
    }
    if (p.weight_scales) {
        const Four scales = load_four(p.weight_scales + column);
        EACH_OF_FOUR(i) sum.at[i] *= scales.at[i] * (p.input_scales ? p.input_scales[this_row()] : 1.0f);
    }
    if (p.updates) {
        const Four updates = load_four(p.updates + at);
        EACH_OF_FOUR(i) sum.at[i] += updates.at[i];
    }
    if (p.bias) {
        const Four bias = load_four(p.bias + column);
        EACH_OF_FOUR(i) sum.at[i] += bias.at[i];
    }
    return sum;
}

DEVICE Four activated(const Epilogue& p, int column) {
    Four four = outputs(p, column);
    const Four gated = p.gated ? outputs(p, p.stride / 2 + column) : Four{{1, 1, 1, 1}};
    EACH_OF_FOUR(i) four.at[i] = activate(four.at[i], p.activation, p.cap) * gated.at[i];
    return four;
}

DEVICE void encode_bf16(const Encode& p, int column, const Four& four) {
    const Offset at = (Offset(this_row()) * p.columns + column) / 4;
    reinterpret_cast<uint2*>(p.out)[at] = {pack_bf16(four.at[0], four.at[1]), pack_bf16(four.at[2], four.at[3])};
}

DEVICE void epilogue(const Epilogue& p) {
    if (!p.only_encoded.out) {
        EACH_COLUMN(column, p.out.width) write(p.out, this_row(), column, activated(p, column), p.add);
        return;
    }
    EACH_COLUMN(column, p.only_encoded.columns) {
        Four four = column < p.out.width ? activated(p, column) : Four{};
        EACH_OF_FOUR(i) four.at[i] = column + i < p.out.width ? four.at[i] : 0.0f;
        encode_bf16(p.only_encoded, column, four);
    }
}

// Combines the partial results of a token's attention. Each warp takes one head.
DEVICE void merge(const Merge& p) {
    const int first = p.parts.first[this_row()], end = p.parts.first[this_row() + 1];
    for (int head = warp(); head < p.heads; head += warps()) {
        float peak = minus_infinity();
        for (int part = first + lane(); part < end; part += WARP) peak = fmaxf(peak, p.parts.peaks[Offset(part) * p.heads + head]);
        peak = finite_peak(across_lanes(peak, Highest{}));
        for (int column = 4 * lane(); column < p.head_size; column += 4 * WARP) {
            Four sums = {};
            float total = 0;
            for (int part = first; part < end; part++) {
                const Offset at = Offset(part) * p.heads + head;
                const float share = exp2f(p.parts.peaks[at] - peak);
                const Four own = load_four(p.parts.sums + at * p.padded_size + column);
                EACH_OF_FOUR(i) sums.at[i] += share * own.at[i];
                total += share * p.parts.totals[at];
            }
            float* out = row_of(p.out, this_row()) + head * p.head_size + column;
            EACH_OF_FOUR(i) if (column + i < p.head_size) out[i] = sums.at[i] / total;
        }
    }
}

DEVICE void gather_heads(const GatherHeads& p) {
    for (int column = threadIdx.x; column < p.out.width; column += blockDim.x) {
        row_of(p.out, this_row())[column] = row_of(p.input, this_row())[p.heads[column / p.size] * p.size + column % p.size];
    }
}

DEVICE void normalize(const Normalize& p) {
    const int width = p.input.width;
    float mean = 0, squares = 0;
    if (p.bias.values) {
        EACH_COLUMN(column, width) {
            const Four four = read(p.input, this_row(), column);
            EACH_OF_FOUR(i) mean += four.at[i];
        }
        mean = block_sum(mean) / width;
    }
    EACH_COLUMN(column, width) {
        const Four four = read(p.input, this_row(), column);
        EACH_OF_FOUR(i) squares += column + i < width ? (four.at[i] - mean) * (four.at[i] - mean) : 0.0f;
    }
    const float scale = rsqrtf(block_sum(squares) / width + p.epsilon);
    EACH_COLUMN(column, width) {
        Four four = read(p.input, this_row(), column);
        const Four weight = read(p.weight, 0, column), bias = read(p.bias, 0, column);
        EACH_OF_FOUR(i) four.at[i] = (four.at[i] - mean) * scale * weight.at[i] + bias.at[i];
        write(p.out, this_row(), column, four, p.add);
    }
}

DEVICE void normalize_heads(const NormalizeHeads& p) {
    const int size = p.weight.width;
    for (int head = warp(); head < p.heads; head += warps()) {
        float *values = row_of(p.out, this_row()) + head * size, squares = 0;
        for (int at = lane(); at < size; at += WARP) squares += values[at] * values[at];
        const float scale = rsqrtf(across_lanes(squares, Sum{}) / size + p.epsilon);
        for (int at = lane(); at < size; at += WARP) values[at] *= scale * row_of(p.weight, head)[at];
    }
}

// Element i of a head is rotated with element i + half.
DEVICE void rope(const ApplyRope& p) {
    const int half = p.angles.width / 2;
    const float* angles = row_of(p.angles, this_row());
    for (int pair = threadIdx.x; pair < p.heads * half; pair += blockDim.x) {
        float* values = row_of(p.out, this_row()) + (p.first_head + pair / half) * p.head_size + pair % half;
        const float a = values[0], b = values[half], cosine = angles[pair % half], sine = angles[half + pair % half];
        values[0] = a * cosine - b * sine;
        values[half] = b * cosine + a * sine;
    }
}

DEVICE void gate(const Gate& p) {
    const float* gates = row_of(p.gates, this_row()) + p.first;
    EACH_COLUMN(column, p.out.width) {
        Four four = read(p.out, this_row(), column);
        EACH_OF_FOUR(i) {
            const float by = gates[p.for_whole_row ? 0 : min(column + i, p.out.width - 1)];
            four.at[i] *= sigmoid(by) * (p.silu ? by : 1.0f);
        }
        write(p.out, this_row(), column, four, false);
    }
}

DEVICE void store(const Store& p) {
    const unsigned slot = p.slots[this_row()];
    if (slot == NO_SLOT) return;
    const CacheLayer& cache = p.cache;
    const int pairs = cache.padded_size / 2;
    for (int index = threadIdx.x; index < 2 * cache.key_heads * pairs; index += blockDim.x) {
        const int head = index / pairs, at = index % pairs * 2;
        const float* from = row_of(p.input, this_row()) + (cache.query_heads + head) * cache.head_size + at;
        bf16* block = cached(cache, slot / BLOCK_TOKENS, head % cache.key_heads, head / cache.key_heads);
        reinterpret_cast<unsigned*>(block)[slot % BLOCK_TOKENS * pairs + index % pairs] =
            pack_bf16(at < cache.head_size ? from[0] : 0.0f, at + 1 < cache.head_size ? from[1] : 0.0f);
    }
}

// Rounds a row to a product's input, padded with zeros: bf16, or E4M3 with a scale for the row.
DEVICE void encode(const Encode& p) {
    if (!p.scales) {
        EACH_COLUMN(column, p.columns) encode_bf16(p, column, read(p.input, this_row(), column));
        return;
    }
    const Offset first = Offset(this_row()) * p.columns / 4;
    float largest = 1e-20f;
    EACH_COLUMN(column, p.columns) {
        const Four four = read(p.input, this_row(), column);
        EACH_OF_FOUR(i) largest = fmaxf(largest, fabsf(four.at[i]));
    }
    const float scale = block_highest(largest) / 448, inverse = 1 / scale;
    if (threadIdx.x == 0) p.scales[this_row()] = scale;
    EACH_COLUMN(column, p.columns) {
        Four four = read(p.input, this_row(), column);
        EACH_OF_FOUR(i) four.at[i] *= inverse;
        p.out[first + column / 4] = pack_fp8(four.at[0], four.at[1]) | pack_fp8(four.at[2], four.at[3]) << 16;
    }
}

#define ROW_OP(name, rows)        \
    if (p.name.rows.values) {     \
        name(p.name);             \
        __syncthreads();          \
    }

KERNEL(each_row, EachRow, MOST_THREADS, 1) {
    ROW_OP(embed, out)
    ROW_OP(epilogue, out)
    ROW_OP(merge, out)
    ROW_OP(combine, out)
    ROW_OP(gather_heads, out)
    ROW_OP(normalize, out)
    ROW_OP(normalize_heads, out)
    ROW_OP(rope, out)
    ROW_OP(gate, out)
    ROW_OP(store, input)
    ROW_OP(route, scores)
    ROW_OP(encode, input)
}

KERNEL(gather, Gather, MOST_THREADS, 1) {
    EACH_COLUMN(column, p.out.width) write(p.out, this_row(), column, read(p.input, p.rows[this_row()], column), false);
}

// A row that only pads the launch has no input rows, and becomes zeros.
KERNEL(mean_rows, MeanRows, WARP, 1) {
    const int first = p.bounds[this_row()], end = p.bounds[this_row() + 1];
    EACH_COLUMN(column, p.out.width) {
        Four sum = {};
        for (int row = first; row < end; row++) {
            const Four four = read(p.input, row, column);
            EACH_OF_FOUR(i) sum.at[i] += four.at[i];
        }
        EACH_OF_FOUR(i) sum.at[i] /= max(end - first, 1);
        write(p.out, this_row(), column, sum, false);
    }
}
