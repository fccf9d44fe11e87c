// Exact products of 8-bit integers: cache blocking and threading around the SIMD tile.
#pragma once

#include "kernels/quantized/integer_result.h"
#include "kernels/quantized/integer_weights.h"

namespace epkit {

using simd::kStripColumns;

// Tiles and depthwise loops read up to this many bytes past the end of a segment.
constexpr int64_t kOperandSlack = 64;

inline int64_t element_bytes(simd::IntegerForm form) {
  return form == simd::IntegerForm::kWords ? 2 : 1;
}

// The distance at which to keep rows of `bytes`. Rows a large power of two apart would evict each
// other from the first-level cache.
inline int64_t cache_friendly_pitch(int64_t bytes) {
  return bytes % 512 == 0 ? bytes + kAlignment : bytes;
}

// Whether a product can read rows of bytes where they lie, with no slack after the last. Steps must
// end with the row, and the rows of a tile must not all fall into one set of the first-level cache.
inline bool readable_in_place(int64_t depth, uint8_t flip, simd::IntegerForm form) {
  const bool plain = form == simd::IntegerForm::kDots || form == simd::IntegerForm::kSmallWeights;
  return plain && !flip && depth % (2 * simd::kGroupDepth) == 0 && depth % 4096 != 0;
}

// The left-hand side, as uint8 in an IntegerForm that the weights support. Rows may overlap, so a
// convolution can be a product without copying its windows.
struct IntegerRows {
  const uint8_t* data;
  int64_t count;
  const int64_t* row_offsets;  // These two are in bytes.
  const int64_t* segment_offsets;
  simd::IntegerForm form;
  const simd::Outliers* outliers = nullptr;  // Null if there are none.
};

// The sum of each row, if the weights need that. Else empty.
Scratch<int32_t> row_sums_for(Worker& worker, const IntegerRows& a, const IntegerWeights& b);

// sums[row][kStripColumns] of some rows, and of the strip that starts at `column`.
void multiply_strip(const IntegerRows& a, const Scratch<int32_t>& row_sums, int64_t row,
                    int64_t rows, const IntegerWeights& b, int64_t column, int32_t* sums);

// Writes A * B to `result`, from (first_row, first_column) on.
void integer_gemm(Run& run, const IntegerRows& a, const IntegerWeights& b,
                  const IntegerResult& result, int64_t first_row, int64_t first_column);

}  // namespace epkit
