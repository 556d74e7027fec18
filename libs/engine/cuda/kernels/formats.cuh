// Decodes stored weights to bf16, one piece (eight adjacent columns) at a time.
//
// Every format is row-major. Four lanes read 64 bytes of a row together, which is called a step, and each lane finds
// PIECES pieces in its 16 bytes. A step has GROUPS scales. They are ordered by step and then row, so that the rows of a
// tile share a cache line.

struct alignas(16) Piece {
    unsigned pairs[4];
};

constexpr int PIECE_COLUMNS = 8;
constexpr int STEP_WORDS = 16;
constexpr unsigned ONES = 0x3f803f80;
constexpr unsigned MINUS_ZEROS = 0x80008000;

// For formats whose pieces lie in the order of their columns.
template <int COUNT> struct InOrder {
    static constexpr int PIECES = COUNT, GROUPS = 0;
    static DEVICE int column(int quarter, int piece) { return (quarter * PIECES + piece) * PIECE_COLUMNS; }
    static DEVICE int word(int column) { return column / PIECE_COLUMNS * (4 / PIECES); }
    static DEVICE uint2 scales(const PackedWeights&, int, int) { return {}; }
};

struct Bf16 : InOrder<1> {
    static DEVICE Piece unpack(const unsigned* words, uint2, int) { return {{words[0], words[1], words[2], words[3]}}; }
};

// The row's scale is not applied here, but to the sums in the epilogue.
struct Fp8 : InOrder<2> {
    static DEVICE Piece unpack(const unsigned* words, uint2, int) {
        // The bits are read as a bf16, whose exponent bias is 120 higher, so the value is multiplied by 2¹²⁰.
        constexpr unsigned TWO_TO_120 = 0x7b807b80;
        Piece piece;
        EACH_OF_FOUR(i) {
            const unsigned high_bytes = __byte_perm(words[i / 2], 0, i % 2 == 0 ? 0x1404 : 0x3424);
            piece.pairs[i] = fma_bf16((high_bytes & MINUS_ZEROS) | (high_bytes >> 4 & 0x07f007f0), TWO_TO_120, MINUS_ZEROS);
        }
        return piece;
    }
};

// A code is stored plus 128, and a step has one scale.
struct Int8 : InOrder<2> {
    static constexpr int GROUPS = 1;

    static DEVICE uint2 scales(const PackedWeights& weights, int row, int step) {
        return {weights.group_scales[Offset(step) * weights.rows + row], 0};
    }

    static DEVICE Piece unpack(const unsigned* words, uint2 scales, int) {
        Piece piece;
        EACH_OF_FOUR(i) {
            const float low = code(words[i / 2], i % 2 * 2), high = code(words[i / 2], i % 2 * 2 + 1);
            piece.pairs[i] = pack_bf16(low * low_half(scales.x), high * low_half(scales.x));
        }
        return piece;
    }

    // Puts the byte in the low mantissa bits of 2²³ and subtracts, which is faster than a conversion instruction.
    static DEVICE float code(unsigned word, int byte) {
        return __uint_as_float(__byte_perm(word, 0x4b000000, 0x7440 + byte)) - (8388608.0f + 128.0f);
    }
};

// A code is stored plus 8, and a step has four groups. A lane has one piece of each group, so that four lanes read
// neighbouring inputs. A word holds its even columns in its low half.
struct Int4 {
    static constexpr int PIECES = 4, GROUPS = 4;
    static DEVICE int column(int quarter, int piece) { return (piece * 4 + quarter) * PIECE_COLUMNS; }
    static DEVICE int word(int column) { return column / PIECE_COLUMNS % 4 * 4 + column / (4 * PIECE_COLUMNS); }

    static DEVICE uint2 scales(const PackedWeights& weights, int row, int step) {
        return reinterpret_cast<const uint2*>(weights.group_scales)[Offset(step) * weights.rows + row];
    }

    static DEVICE Piece unpack(const unsigned* words, uint2 scales, int group) {
        // The last bit of 128 in bf16 is worth 1, so OR-ing a code into it gives 128 + code.
        constexpr unsigned BOTH_128 = 0x43004300, BOTH_MINUS_136 = 0xc308c308;
        const unsigned scale = __byte_perm(scales.x, scales.y, 0x1010 + 0x2222 * group);
        Piece piece;
        EACH_OF_FOUR(i) {
            const unsigned codes = fma_bf16((words[0] >> 4 * i & 0x000f000f) | BOTH_128, ONES, BOTH_MINUS_136);
            piece.pairs[i] = fma_bf16(codes, scale, MINUS_ZEROS);
        }
        return piece;
    }
};

template <class Format> constexpr int STEP_COLUMNS = 4 * Format::PIECES * PIECE_COLUMNS;

template <class Format> DEVICE const unsigned* step_of(const PackedWeights& weights, int row, int step) {
    return weights.codes + (Offset(row) * (weights.columns / STEP_COLUMNS<Format>) + step) * STEP_WORDS;
}

template <class Format> DEVICE Piece piece_in(const PackedWeights& weights, int row, int column) {
    const int step = column / STEP_COLUMNS<Format>, within = column % STEP_COLUMNS<Format>;
    const unsigned* words = step_of<Format>(weights, row, step) + Format::word(within);
    return Format::unpack(words, Format::scales(weights, row, step), within / (4 * PIECE_COLUMNS));
}

// Decodes a single piece of any format, for kernels that do not stream through a matrix.
DEVICE Piece piece_at(const PackedWeights& weights, int row, int column) {
    switch (weights.format) {
        case FORMAT_BF16: return piece_in<Bf16>(weights, row, column);
        case FORMAT_INT4: return piece_in<Int4>(weights, row, column);
        case FORMAT_INT8: return piece_in<Int8>(weights, row, column);
        case FORMAT_FP8: return piece_in<Fp8>(weights, row, column);
        default: return {};
    }
}
