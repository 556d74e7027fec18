// Stands in for libcublasLt.so, with plain loops. It takes only Aᵀ × B, and checks what the manual requires of that.

#include <cstring>
#include <numeric>
#include <vector>

#include "numbers.h"
#include "stream.h"

namespace {

enum Status { SUCCESS = 0, INVALID_VALUE = 7, EXECUTION_FAILED = 13, NOT_SUPPORTED = 15 };
enum Type { F32 = 0, BF16 = 14, E4M3 = 28 };
constexpr int COMPUTE_F32 = 68, TRANSPOSE_A = 3, MOST_WORKSPACE = 1;
constexpr size_t HEURISTIC_BYTES = 96;

// Column-major.
struct Layout {
    int type;
    uint64_t rows, columns;
    int64_t stride;

    size_t element_bytes() const { return type == F32 ? 4 : type == BF16 ? 2 : 1; }

    bool is_at(const void* start) const {
        return reinterpret_cast<uintptr_t>(start) % 256 == 0 && emulator::on_device(start, columns * stride * element_bytes());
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
    return description.transpose_a == 1 && types && shapes && is_aligned(a) && is_aligned(b) && is_aligned(d);
}

}  // namespace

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
API cublasLtMatmulPreferenceCreate(intptr_t* out) { return *out = 1, SUCCESS; }
API cublasLtMatmulPreferenceDestroy(intptr_t) { return SUCCESS; }

API cublasLtMatmulPreferenceSetAttribute(intptr_t, int attribute, const void*, size_t bytes) {
    return attribute == MOST_WORKSPACE && bytes == 8 ? SUCCESS : INVALID_VALUE;
}

API cublasLtMatmulAlgoGetHeuristic(intptr_t, const Description* description, const Layout* a, const Layout* b, const Layout* c,
                                   const Layout* d, intptr_t, int, void* results, int* count) {
    memset(results, 0, HEURISTIC_BYTES);
    return *count = is_supported(*description, *a, *b, *c, *d), SUCCESS;
}

API cublasLtMatmul(intptr_t, const Description* description, const float* alpha, const void* a, const Layout* a_layout,
                   const void* b, const Layout* b_layout, const float* beta, const void*, const Layout* c_layout, void* d,
                   const Layout* d_layout, const void*, void* workspace, size_t workspace_bytes, emulator::Stream* stream) {
    const Layout left = *a_layout, right = *b_layout, out = *d_layout;
    if (!is_supported(*description, left, right, *c_layout, out) || *beta != 0) return NOT_SUPPORTED;
    if (!left.is_at(a) || !right.is_at(b) || !out.is_at(d) || !emulator::on_device(workspace, workspace_bytes)) return INVALID_VALUE;
    const float factor = emulator::setting("BROKEN", "") == (left.type == E4M3 ? "fp8" : "bf16") ? -*alpha : *alpha;
    const auto multiply = [=] {
        const std::vector<float> lefts = left.read(a), rights = right.read(b);
        for (size_t at = 0; at < out.rows * out.columns; at++) {
            const float *row = &lefts[at % out.rows * left.stride], *column = &rights[at / out.rows * right.stride];
            // Rows are aligned to at least 8 numbers, and separate sums vectorise.
            float sums[8] = {};
            for (size_t depth = 0; depth < left.rows; depth += 8) {
                for (int i = 0; i < 8; i++) sums[i] += row[depth + i] * column[depth + i];
            }
            const float sum = std::accumulate(sums, sums + 8, 0.0f);
            out.type == F32 ? static_cast<float*>(d)[at] = factor * sum : static_cast<uint16_t*>(d)[at] = to_bf16(factor * sum);
        }
        return true;
    };
    return emulator::enqueue(stream, multiply) == 0 ? SUCCESS : EXECUTION_FAILED;
}
