// Exact products of 8-bit integers: cache blocking and threading around the SIMD tile.
#pragma once

#include "kernels/quantized/integer_result.h"
#include "kernels/quantized/integer_weights.h"

namespace epkit {

// Tiles and depthwise loops read up to this many bytes past the end of a segment.
constexpr int64_t kOperandSlack = 64;

inline int64_t element_bytes(simd::IntegerForm form) {
  return form == simd::IntegerForm::kWords ? 2 : 1;
}

// The form of a left-hand side about whose values nothing is known.
inline simd::IntegerForm operand_form(const IntegerWeights& b) {
  return b.form() == simd::IntegerForm::kWords ? simd::quantized_table().general_form : b.form();
}

// The distance at which to keep rows of `bytes`. Rows a large power of two apart would evict each
// other from the first-level cache.
inline int64_t cache_friendly_pitch(int64_t bytes) {
  return bytes % 512 == 0 ? bytes + kAlignment : bytes;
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

// Writes A * B to `result`, from (first_row, first_column) on.
void integer_gemm(Run& run, const IntegerRows& a, const IntegerWeights& b,
                  const IntegerResult& result, int64_t first_row, int64_t first_column);

}  // namespace epkit
