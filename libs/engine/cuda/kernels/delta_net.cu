// Gated DeltaNet, in f32. `convolve` does all that is parallel over tokens, and `delta_rule` then takes each chain of
// runs through its tokens in order. Row operations normalise and gate the result.

DEVICE int channels(const DeltaLayout& layout) {
    return 2 * layout.key_heads * layout.key_size + layout.value_heads * layout.value_size;
}

// A state begins with the convolution's history, by age and channel. Its matrices follow.
DEVICE float* state_in(const DeltaNet& p, unsigned slot) { return p.states + slot * p.slot_floats; }

DEVICE void write_rates(const DeltaNet& p, int head) {
    const float* rates = row_of(p.rates, this_row());
    const float step = rates[p.layout.value_heads + head] + row_of(p.decay, 1)[head];
    const float log_decay = row_of(p.decay, 0)[head] * (fmaxf(step, 0.0f) + log1pf(expf(-fabsf(step))));
    const float decay = expf(log_decay < LEAST_LOG_DECAY ? LEAST_LOG_DECAY : log_decay);
    store_four(row_of(p.convolved, this_row()) + p.layout.rates_at + 4 * head, {{decay, sigmoid(rates[head])}});
}

// The grid is rows × groups of heads. Each warp takes one head of queries, keys or values.
KERNEL(convolve, DeltaNet, DELTA_THREADS, 4) {
    constexpr int PER_LANE = LARGEST_DELTA_HEAD / WARP;
    const DeltaLayout& layout = p.layout;
    const int head = blockIdx.y * warps() + warp(), value_head = head - 2 * layout.key_heads, past = layout.taps - 1;
    if (value_head >= layout.value_heads) return;
    const bool is_value = value_head >= 0;
    const int size = is_value ? layout.value_size : layout.key_size;
    const int channel = is_value ? 2 * layout.key_heads * layout.key_size + value_head * size : head * size;
    const ChainStart start = p.starts[this_row()];

    float sums[PER_LANE] = {};
    for (int tap = 0; tap <= past; tap++) {
        const int row = this_row() - past + tap;
        if (row < start.row && start.slot == NO_SLOT) continue;
        const float* inputs = row >= start.row ? row_of(p.projected, row) : state_in(p, start.slot) + (past + row - start.row) * channels(layout);
        const float* weights = row_of(p.convolution, tap);
        UNROLL for (int i = 0; i < PER_LANE; i++) {
            const int at = i * WARP + lane();
            if (at < size) sums[i] += inputs[channel + at] * weights[channel + at];
        }
    }
    float squares = 0;
    UNROLL for (int i = 0; i < PER_LANE; i++) sums[i] *= sigmoid(sums[i]), squares += sums[i] * sums[i];
    float scale = 1;
    if (!is_value) scale = rsqrtf((across_lanes(squares, Sum{}) + KEY_NORM_EPSILON) * (head < layout.key_heads ? size : 1));

    const int stride = is_value ? layout.value_stride : layout.key_stride;
    float* out = row_of(p.convolved, this_row()) + (is_value ? layout.values_at + value_head * stride : head * stride);
    UNROLL for (int i = 0; i < PER_LANE; i++) {
        if (i * WARP < stride) out[i * WARP + lane()] = sums[i] * scale;
    }
    if (is_value && lane() == 0) write_rates(p, value_head);
}

// A chain's blocks share out the channels. A thread keeps its channel through all the runs and moves the oldest input
// first, so a run may write the slot that it reads.
DEVICE void advance_history(const DeltaNet& p, const StateRun& run) {
    const int width = channels(p.layout), past = p.layout.taps - 1, threads = gridDim.y * gridDim.z * blockDim.x;
    for (int channel = (blockIdx.y * gridDim.z + blockIdx.z) * blockDim.x + threadIdx.x; channel < width; channel += threads) {
        for (int age = 0; age < past; age++) {
            const int row = run.end - past + age;
            float input = 0;
            if (row >= run.start) {
                input = row_of(p.projected, row)[channel];
            } else if (run.from != NO_SLOT) {
                input = state_in(p, run.from)[(past + row - run.start) * width + channel];
            }
            state_in(p, run.to)[age * width + channel] = input;
        }
    }
}

constexpr int COLUMN_LANES = 8, LANE_COLUMNS = STRIP_COLUMNS * COLUMN_LANES / DELTA_THREADS;
constexpr int STAGE_TOKENS = 8;

// What a block needs from one token. The rates are the decay and the strength.
template <int SIZE> struct TokenInputs {
    Four query[SIZE / 4], key[SIZE / 4];
    float values[STRIP_COLUMNS];
    Four rates;
};

template <int SIZE> using TokenStage = TokenInputs<SIZE>[STAGE_TOKENS];

template <int SIZE> DEVICE void fetch_tokens(const DeltaNet& p, TokenStage<SIZE>& stage, int first, int end) {
    const DeltaLayout& layout = p.layout;
    const int head = blockIdx.y, key_head = head / (layout.value_heads / layout.key_heads);
    for (int token = warp(); token < min(STAGE_TOKENS, end - first); token += DELTA_THREADS / WARP) {
        const float* row = row_of(p.convolved, first + token);
        for (int at = lane(); at < SIZE / 4; at += WARP) {
            copy_later(&stage[token].query[at], row + key_head * SIZE + 4 * at, true);
            copy_later(&stage[token].key[at], row + (layout.key_heads + key_head) * SIZE + 4 * at, true);
        }
        const float* values = row + layout.values_at + head * layout.value_stride + blockIdx.z * STRIP_COLUMNS;
        if (lane() < STRIP_COLUMNS / 4) copy_later(&stage[token].values[4 * lane()], values + 4 * lane(), true);
        if (lane() == 0) copy_later(&stage[token].rates, row + layout.rates_at + 4 * head, true);
    }
}

// One thread's share of a state, in registers. COLUMN_LANES adjacent lanes hold LANE_COLUMNS columns between them.
template <int SIZE> struct StateColumns {
    static constexpr int FOURS = SIZE / 4 / COLUMN_LANES;
    Four numbers[LANE_COLUMNS][FOURS];

    static DEVICE int in_strip(int column) { return threadIdx.x / COLUMN_LANES * LANE_COLUMNS + column; }
    static DEVICE int in_key(int four) { return four * COLUMN_LANES + lane() % COLUMN_LANES; }

    // A matrix is stored by column, so that those lanes read a whole cache line together.
    static DEVICE float* place(const DeltaNet& p, unsigned slot, int column, int four) {
        const int of_all = blockIdx.y * p.layout.value_stride + blockIdx.z * STRIP_COLUMNS + in_strip(column);
        return state_in(p, slot) + p.layout.matrices_at + of_all * SIZE + 4 * in_key(four);
    }

    DEVICE void load(const DeltaNet& p, unsigned slot) {
        UNROLL for (int column = 0; column < LANE_COLUMNS; column++) {
            UNROLL for (int four = 0; four < FOURS; four++) {
                numbers[column][four] = slot == NO_SLOT ? Four{} : load_four(place(p, slot, column, four));
            }
        }
    }

    DEVICE void save(const DeltaNet& p, unsigned slot) const {
        UNROLL for (int column = 0; column < LANE_COLUMNS; column++) {
            UNROLL for (int four = 0; four < FOURS; four++) store_four(place(p, slot, column, four), numbers[column][four]);
        }
    }

    // The query reads the old state, and the token's own change is added to that. All the sums across lanes are then
    // independent, so a token waits for shuffles only once.
    DEVICE void advance(const DeltaNet& p, const TokenInputs<SIZE>& token, int row) {
        float recalled[LANE_COLUMNS] = {}, read_out[LANE_COLUMNS] = {}, overlap = 0;
        Four keys[FOURS];
        UNROLL for (int four = 0; four < FOURS; four++) {
            const Four query = token.query[in_key(four)];
            keys[four] = token.key[in_key(four)];
            EACH_OF_FOUR(i) {
                overlap += query.at[i] * keys[four].at[i];
                UNROLL for (int column = 0; column < LANE_COLUMNS; column++) {
                    recalled[column] += numbers[column][four].at[i] * keys[four].at[i];
                    read_out[column] += numbers[column][four].at[i] * query.at[i];
                }
            }
        }
        overlap = across_lanes<COLUMN_LANES>(overlap, Sum{});
        UNROLL for (int column = 0; column < LANE_COLUMNS; column++) {
            recalled[column] = across_lanes<COLUMN_LANES>(recalled[column], Sum{});
            read_out[column] = across_lanes<COLUMN_LANES>(read_out[column], Sum{});
        }
        const float decay = token.rates.at[0], strength = token.rates.at[1];
        UNROLL for (int column = 0; column < LANE_COLUMNS; column++) {
            const float change = strength * (token.values[in_strip(column)] - decay * recalled[column]);
            UNROLL for (int four = 0; four < FOURS; four++) {
                EACH_OF_FOUR(i) numbers[column][four].at[i] = decay * numbers[column][four].at[i] + keys[four].at[i] * change;
            }
            const int in_head = blockIdx.z * STRIP_COLUMNS + in_strip(column);
            if (lane() % COLUMN_LANES == 0 && in_head < p.layout.value_size) {
                row_of(p.out, row)[blockIdx.y * p.layout.value_size + in_head] = decay * read_out[column] + overlap * change;
            }
        }
    }
};

// The grid is chains × value heads × strips, since a state's columns do not affect each other. The next tokens load
// while these are worked on.
template <int SIZE> DEVICE void delta_rule(const DeltaNet& p, TokenStage<SIZE> (&stages)[2]) {
    const int first_run = p.chains[blockIdx.x], end_run = p.chains[blockIdx.x + 1];
    if (first_run == end_run) return;
    StateColumns<SIZE> state;
    state.load(p, p.runs[first_run].from);
    int stage = 0;
    for (int index = first_run; index < end_run; index++) {
        const StateRun run = p.runs[index];
        fetch_tokens<SIZE>(p, stages[stage], run.start, run.end);
        advance_history(p, run);
        for (int first = run.start; first < run.end; first += STAGE_TOKENS, stage ^= 1) {
            // After this barrier, these tokens have arrived and every warp is done with the other stage.
            await_copies();
            __syncthreads();
            fetch_tokens<SIZE>(p, stages[stage ^ 1], first + STAGE_TOKENS, run.end);
            for (int token = 0; token < min(STAGE_TOKENS, run.end - first); token++) {
                state.advance(p, stages[stage][token], first + token);
            }
        }
        state.save(p, run.to);
    }
}

#define DELTA_RULE(SIZE)                                                       \
    KERNEL(delta_rule_##SIZE, DeltaNet, DELTA_THREADS, SIZE > 128 ? 2 : 4) {   \
        __shared__ TokenStage<SIZE> stages[2];                                 \
        delta_rule<SIZE>(p, stages);                                           \
    }

DELTA_RULE(64)
DELTA_RULE(128)
DELTA_RULE(256)
