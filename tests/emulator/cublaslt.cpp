// Stands in for libcublasLt.so, with plain loops. It takes only Aᵀ × B, and checks what the manual requires of that.

#include <cstring>
#include <numeric>
#include <vector>

#include "numbers.h"
#include "stream.h"
#include "traffic.h"

namespace {

enum Status { SUCCESS = 0, INVALID_VALUE = 7, EXECUTION_FAILED = 13, NOT_SUPPORTED = 15 };
enum Type { F32 = 0, BF16 = 14, E4M3 = 28 };
constexpr int COMPUTE_F32 = 68, TRANSPOSE_A = 3, MOST_WORKSPACE = 1, REDUCTIONS = 3;
// A split product may add up its parts in place or in the type of its output. Both are allowed unless they are ruled out.
constexpr unsigned ALL_REDUCTIONS = 7, IN_OUTPUT_TYPE = 1 | 4;
constexpr size_t SPLIT_COLUMNS = 32;
constexpr size_t HEURISTIC_BYTES = 96;

// Column-major.
struct Layout {
    int type;
    uint64_t rows, columns;
    int64_t stride;

    size_t element_bytes() const { return type == F32 ? 4 : type == BF16 ? 2 : 1; }

    size_t bytes() const { return columns * stride * element_bytes(); }

    bool is_at(const void* start) const {
        return reinterpret_cast<uintptr_t>(start) % 256 == 0 && emulator::on_device(start, bytes());
    }

    std::vector<float> read(const void* start) const {
        float of_fp8[256];
        for (int code = 0; code < 256; code++) of_fp8[code] = from_fp8(code);
        std::vector<float> values(columns * stride);
        for (size_t at = 0; at < values.size(); at++) {
            values[at] = type == BF16 ? from_bf16(static_cast<const uint16_t*>(start)[at]) : of_fp8[static_cast<const uint8_t*>(start)[at]];
        }
        return values;
    }
};

struct Description {
    int transpose_a;
};

bool is_supported(const Description& description, const Layout& a, const Layout& b, const Layout& c, const Layout& d) {
    const bool has_fp8 = stoi(emulator::setting("CAPABILITY", "90")) >= 89;
    const bool types = a.type == b.type && (a.type == BF16 || (a.type == E4M3 && has_fp8)) && c.type == d.type && d.type != E4M3;
    const auto is_aligned = [](const Layout& of) { return of.rows * of.element_bytes() % 16 == 0 && of.stride == int64_t(of.rows); };
    const bool shapes = a.rows == b.rows && d.rows == a.columns && d.columns == b.columns;
    const bool is_declined = emulator::setting("DECLINES", "") == std::to_string(a.columns);
    return !is_declined && description.transpose_a == 1 && types && shapes && is_aligned(a) && is_aligned(b) && is_aligned(d);
}

}  // namespace

extern "C" size_t cublasLtGetVersion() { return stoi(emulator::setting("CUBLAS", "130000")); }
API cublasLtCreate(intptr_t* handle) { return *handle = 1, SUCCESS; }
API cublasLtDestroy(intptr_t) { return SUCCESS; }

API cublasLtMatrixLayoutCreate(Layout** out, int type, uint64_t rows, uint64_t columns, int64_t stride) {
    return *out = new Layout{type, rows, columns, stride}, SUCCESS;
}

API cublasLtMatrixLayoutDestroy(Layout* layout) { return delete layout, SUCCESS; }

API cublasLtMatmulDescCreate(Description** out, int compute, int scale) {
    return *out = new Description{}, compute == COMPUTE_F32 && scale == F32 ? SUCCESS : NOT_SUPPORTED;
}

API cublasLtMatmulDescSetAttribute(Description* description, int attribute, const int* value, size_t bytes) {
    return attribute == TRANSPOSE_A && bytes == 4 ? description->transpose_a = *value, SUCCESS : INVALID_VALUE;
}

API cublasLtMatmulDescDestroy(Description* description) { return delete description, SUCCESS; }
API cublasLtMatmulPreferenceCreate(unsigned** reductions) { return *reductions = new unsigned(ALL_REDUCTIONS), SUCCESS; }
API cublasLtMatmulPreferenceDestroy(unsigned* reductions) { return delete reductions, SUCCESS; }

API cublasLtMatmulPreferenceSetAttribute(unsigned* reductions, int attribute, const unsigned* value, size_t bytes) {
    if (attribute == REDUCTIONS && bytes == 4) return *reductions = *value, SUCCESS;
    return attribute == MOST_WORKSPACE && bytes == 8 ? SUCCESS : INVALID_VALUE;
}

API cublasLtMatmulAlgoGetHeuristic(intptr_t, const Description* description, const Layout* a, const Layout* b, const Layout* c,
                                   const Layout* d, const unsigned* reductions, int, unsigned* results, int* count) {
    memset(results, 0, HEURISTIC_BYTES);
    // The algorithm is the least exact that the preference allows.
    *results = *reductions & IN_OUTPUT_TYPE;
    return *count = is_supported(*description, *a, *b, *c, *d), SUCCESS;
}

API cublasLtMatmul(intptr_t, const Description* description, const float* alpha, const void* a, const Layout* a_layout,
                   const void* b, const Layout* b_layout, const float* beta, const void*, const Layout* c_layout, void* d,
                   const Layout* d_layout, const unsigned* algorithm, void* workspace, size_t workspace_bytes, emulator::Stream* stream) {
    const Layout left = *a_layout, right = *b_layout, out = *d_layout;
    if (!is_supported(*description, left, right, *c_layout, out) || *beta != 0) return NOT_SUPPORTED;
    if (!left.is_at(a) || !right.is_at(b) || !out.is_at(d) || !emulator::on_device(workspace, workspace_bytes)) return INVALID_VALUE;
    const float factor = emulator::setting("BROKEN", "") == (left.type == E4M3 ? "fp8" : "bf16") ? -*alpha : *alpha;
    const bool adds_in_bf16 = *algorithm && out.type == BF16;
    const auto multiply = [=] {
        if (emulator::counts_traffic()) {
            emulator::count_bytes(left.bytes() + right.bytes() + out.bytes());
            return emulator::end_launch("cublasLt"), true;
        }
        const std::vector<float> lefts = left.read(a), rights = right.read(b);
        for (size_t at = 0; at < out.rows * out.columns; at++) {
            const float *row = &lefts[at % out.rows * left.stride], *column = &rights[at / out.rows * right.stride];
            // Rows are aligned to at least 8 numbers, and separate sums vectorise.
            float sums[8] = {};
            for (size_t depth = 0; depth < left.rows; depth += 8) {
                for (int i = 0; i < 8; i++) sums[i] += row[depth + i] * column[depth + i];
                if (adds_in_bf16 && depth % SPLIT_COLUMNS == 0) {
                    for (float& sum : sums) sum = from_bf16(to_bf16(sum));
                }
            }
            const float sum = std::accumulate(sums, sums + 8, 0.0f);
            out.type == F32 ? static_cast<float*>(d)[at] = factor * sum : static_cast<uint16_t*>(d)[at] = to_bf16(factor * sum);
        }
        return true;
    };
    return emulator::enqueue(stream, multiply) == 0 ? SUCCESS : EXECUTION_FAILED;
}
