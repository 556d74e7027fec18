//! The kernels' parameter structs and constants, declared once for both Rust and C++.

use gauntlet_engine::{BLOCK_TOKENS, PLACEHOLDER};
use half::bf16;

use crate::encoding::{Encoded, Ptr, structs};

macro_rules! constants {
    ($($(#[$doc:meta])* $name:ident: $kind:ty = $value:expr;)*) => {
        $($(#[$doc])* pub const $name: $kind = $value;)*

        fn constants() -> String {
            [
                constant("BLOCK_TOKENS", BLOCK_TOKENS),
                constant("PLACEHOLDER", PLACEHOLDER),
                $(constant(stringify!($name), $name),)*
            ].concat()
        }
    };
}

fn constant<T: Encoded + std::fmt::Display>(name: &str, value: T) -> String {
    format!("constexpr {} {name} = {value};\n", T::kind())
}

pub fn declarations() -> String {
    format!("using bf16 = unsigned short;\n{}{}", constants(), structs())
}

constants! {
    WARP: usize = 32;
    MOST_THREADS: usize = 1024;
    PRODUCT_THREADS: usize = 256;
    /// The rows of weights that one block takes. Each lane writes the sum of one row.
    PRODUCT_ROWS: usize = WARP;
    /// The rows of weights that one block of the staged product takes.
    STAGED_ROWS: usize = 4 * PRODUCT_ROWS;
    /// Its shared memory is this many bytes, and this many more for each token.
    STAGED_FIXED_BYTES: usize = 18_688;
    STAGED_TOKEN_BYTES: usize = 256;
    /// With up to this many tokens, two of its blocks fit on a multiprocessor.
    STAGED_TOKENS_IN_PAIRS: usize = 64;
    /// Each warp takes 16 query rows.
    ATTENTION_THREADS: usize = 128;
    DELTA_THREADS: usize = 128;
    /// The columns of a recurrent state that one block takes.
    STRIP_COLUMNS: usize = WARP;
    LARGEST_DELTA_HEAD: usize = 256;
    KEY_NORM_EPSILON: f32 = gauntlet_engine::KEY_NORM_EPSILON;
    LEAST_LOG_DECAY: f32 = gauntlet_engine::LEAST_LOG_DECAY;
    /// The slot of a padding row, whose keys and values are not stored, and of a state that is still zero.
    NO_SLOT: u32 = u32::MAX;
    NO_TOKEN: u32 = u32::MAX;

    FORMAT_BF16: usize = 0;
    FORMAT_FP8: usize = 1;
    FORMAT_INT8: usize = 2;
    FORMAT_INT4: usize = 3;

    SILU: usize = 1;
    GELU: usize = 2;
    GELU_TANH: usize = 3;
    RELU: usize = 4;
    SOFT_CAP: usize = 5;
}

structs! {
    /// Rows of floats. The stride is a multiple of four.
    struct Values {
        values: Ptr<f32>,
        width: usize,
        stride: usize,
    }

    /// Laid out as `formats.cuh` says, and padded with zeros.
    struct PackedWeights {
        codes: Ptr<u32>,
        group_scales: Ptr<bf16>,
        /// Only fp8 weights have these.
        row_scales: Ptr<f32>,
        format: usize,
        rows: usize,
        columns: usize,
    }

    /// One layer of the KV cache, indexed by block, head, keys or values, token and dimension.
    struct CacheLayer {
        numbers: Ptr<bf16>,
        query_heads: usize,
        key_heads: usize,
        head_size: usize,
        padded_size: usize,
    }

    struct Product {
        weights: PackedWeights,
        inputs: Ptr<bf16>,
        tokens: usize,
        /// Indexed by split, token and row of weights.
        sums: Ptr<f32>,
        /// If this is not null, the staged product writes its sums here instead.
        narrow_sums: Ptr<bf16>,
    }

    /// An adapter's factors for one product. The matrices of a stack have their rows of A end to end.
    struct LoraSite {
        a: Ptr<bf16>,
        /// One for each row of A.
        scales: Ptr<f32>,
        /// Indexed by rank and then by row of weights. Matrices of a lower rank than `depth` are padded with zeros.
        b: Ptr<bf16>,
        /// For each row of weights, the row of A that its first rank belongs to.
        first_ranks: Ptr<u32>,
        rank: usize,
        depth: usize,
    }

    struct TokenAdapter {
        /// This is null for a token with no adapter.
        sites: Ptr<LoraSite>,
    }

    struct LoraProduct {
        input: Values,
        tokens: Ptr<TokenAdapter>,
        site: usize,
        most_ranks: usize,
        /// The padded rows of the base's weights.
        rows: usize,
        reduced: Ptr<f32>,
        updates: Ptr<f32>,
    }

    struct Expand {
        weights: PackedWeights,
        out: Ptr<bf16>,
    }

    /// A run of query rows, and the positions that they read together. Rows are numbered by token, and then by query
    /// head within the key-value head. A tile with no rows is padding.
    struct QueryTile {
        first_row: usize,
        rows: usize,
        table: usize,
        start: usize,
        end: usize,
        /// The index, among each token's partial results, of the one that this tile writes.
        part: usize,
    }

    /// Attention's partial results, by part and head.
    struct AttentionPartials {
        /// The index of each token's first part, followed by the total number of parts.
        first: Ptr<usize>,
        sums: Ptr<f32>,
        peaks: Ptr<f32>,
        totals: Ptr<f32>,
    }

    struct Attend {
        qkv: Values,
        cache: CacheLayer,
        tiles: Ptr<QueryTile>,
        tables: Ptr<u32>,
        /// For each token, the first position that it sees, and the end of those that it sees.
        first_visible: Ptr<usize>,
        visible: Ptr<usize>,
        parts: AttentionPartials,
        scale: f32,
        /// The soft cap on scores, or 0 for none.
        cap: f32,
        window: usize,
    }

    struct BlockCopy {
        from: u32,
        to: u32,
        tokens: usize,
    }

    struct CopyBlocks {
        cache: CacheLayer,
        copies: Ptr<BlockCopy>,
        count: usize,
    }

    /// Up to a tile's size of one expert's choices, as a range of the sorted list. A tile with none is padding.
    struct ExpertTile {
        expert: usize,
        first: usize,
        count: usize,
    }

    struct SortChoices {
        experts: Ptr<usize>,
        /// This points to the number of rows that are not padding. Only their choices are sorted.
        tokens: Ptr<usize>,
        top_k: usize,
        tile_size: usize,
        tile_count: usize,
        sorted: Ptr<usize>,
        tiles: Ptr<ExpertTile>,
    }

    struct ExpertProduct {
        /// These are the first expert's. The next two fields are the distances to the next expert's.
        weights: PackedWeights,
        expert_words: u64,
        expert_group_scales: u64,
        tiles: Ptr<ExpertTile>,
        sorted: Ptr<usize>,
        inputs: Ptr<bf16>,
        choices_per_input: usize,
        /// How many warps share a band.
        splits: usize,
        activation: usize,
        cap: f32,
        gated: bool,
        outputs: usize,
        /// Exactly one of `out` and `narrow_out` is set. It has a row for each choice.
        out: Ptr<f32>,
        narrow_out: Ptr<bf16>,
        stride: usize,
    }

    struct DeltaLayout {
        key_heads: usize,
        value_heads: usize,
        key_size: usize,
        value_size: usize,
        taps: usize,
        /// The sizes of a key and of a value, padded with zeros.
        key_stride: usize,
        value_stride: usize,
        /// A convolved row has the queries and the keys, then the values, then four floats of rates for each value head.
        values_at: usize,
        rates_at: usize,
        /// Where a state's matrices begin.
        matrices_at: usize,
    }

    struct StateRun {
        start: usize,
        end: usize,
        from: u32,
        to: u32,
    }

    /// The first row of a chain of runs, and the slot that it continues from.
    struct ChainStart {
        row: usize,
        slot: u32,
    }

    struct DeltaNet {
        layout: DeltaLayout,
        projected: Values,
        rates: Values,
        convolution: Values,
        decay: Values,
        /// This layer's state in the first slot.
        states: Ptr<f32>,
        slot_floats: u64,
        /// One for each row.
        starts: Ptr<ChainStart>,
        /// The index of each chain's first run, followed by the total number of runs.
        chains: Ptr<usize>,
        runs: Ptr<StateRun>,
        convolved: Values,
        out: Values,
    }

    struct Embed {
        table: PackedWeights,
        ids: Ptr<u32>,
        /// The most recently sampled tokens, which placeholder ids refer to.
        sampled: Ptr<u32>,
        scale: f32,
        add: bool,
        out: Values,
    }

    struct Encode {
        input: Values,
        columns: usize,
        out: Ptr<u32>,
        /// Each row's scale for fp8, or null for bf16.
        scales: Ptr<f32>,
    }

    struct Epilogue {
        /// Exactly one of `sums` and `narrow_sums` is set.
        sums: Ptr<f32>,
        narrow_sums: Ptr<bf16>,
        splits: usize,
        stride: usize,
        weight_scales: Ptr<f32>,
        input_scales: Ptr<f32>,
        /// What adapters add, laid out as one split of the sums.
        updates: Ptr<f32>,
        bias: Ptr<f32>,
        /// The activation's code, or 0 for none.
        activation: usize,
        cap: f32,
        /// Whether the activated first half of the sums multiplies the second half.
        gated: bool,
        add: bool,
        out: Values,
        /// If this is set, the outputs go straight to the next product as bf16, and `out` is not written.
        only_encoded: Encode,
    }

    struct Merge {
        parts: AttentionPartials,
        heads: usize,
        head_size: usize,
        padded_size: usize,
        out: Values,
    }

    struct Combine {
        results: Values,
        weights: Ptr<f32>,
        top_k: usize,
        out: Values,
    }

    struct GatherHeads {
        input: Values,
        heads: Ptr<u32>,
        size: usize,
        out: Values,
    }

    struct Normalize {
        input: Values,
        weight: Values,
        /// Null for an RMS norm.
        bias: Values,
        epsilon: f32,
        add: bool,
        out: Values,
    }

    struct NormalizeHeads {
        weight: Values,
        heads: usize,
        epsilon: f32,
        out: Values,
    }

    struct ApplyRope {
        angles: Values,
        first_head: usize,
        heads: usize,
        head_size: usize,
        out: Values,
    }

    struct Gate {
        gates: Values,
        /// The column of the first gate.
        first: usize,
        for_whole_row: bool,
        /// Whether the factor is the gate's SiLU, rather than its sigmoid.
        silu: bool,
        out: Values,
    }

    struct Route {
        scores: Values,
        top_k: usize,
        renormalised: bool,
        /// Each choice's expert and weight.
        experts: Ptr<usize>,
        weights: Ptr<f32>,
    }

    struct Store {
        input: Values,
        slots: Ptr<u32>,
        cache: CacheLayer,
    }

    /// The row operations, in the order in which they run. An operation whose rows are null is skipped.
    struct EachRow {
        embed: Embed,
        epilogue: Epilogue,
        merge: Merge,
        combine: Combine,
        gather_heads: GatherHeads,
        normalize: Normalize,
        normalize_heads: NormalizeHeads,
        rope: ApplyRope,
        gate: Gate,
        store: Store,
        route: Route,
        encode: Encode,
    }

    struct Gather {
        input: Values,
        rows: Ptr<u32>,
        out: Values,
    }

    struct MeanRows {
        input: Values,
        /// Row i is the mean of the rows from `bounds[i]` up to `bounds[i + 1]`.
        bounds: Ptr<u32>,
        out: Values,
    }

    struct SamplerParams {
        /// This is false for an entry that only pads the list.
        wanted: bool,
        row: usize,
        temperature: f32,
        top_k: usize,
        top_p: f32,
        min_p: f32,
        presence_penalty: f32,
        frequency_penalty: f32,
        repetition_penalty: f32,
        uniform: f32,
        history: usize,
        history_length: usize,
        /// The prompt's penalised tokens follow the history, in rising order.
        prompt_length: usize,
    }

    struct SampleTokens {
        logits: Values,
        vocabulary: usize,
        samplers: Ptr<SamplerParams>,
        histories: Ptr<u32>,
        sampled: Ptr<u32>,
        tokens: Ptr<u32>,
    }

    struct FillRandomly {
        words: Ptr<u32>,
        count: u64,
        seed: u32,
        random_bits: u32,
        set_bits: u32,
    }

    struct ReadThrough {
        words: Ptr<u32>,
        count: u64,
    }
}
