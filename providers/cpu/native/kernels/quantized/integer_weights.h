// The right-hand side of an integer product, packed.
#pragma once

#include <vector>

#include "runtime/packing.h"
#include "simd/quantized_table.h"

namespace epkit {

// A matrix of int8 or uint8 less a zero point for each column. Its depth is cut into equal
// segments, which the left-hand side need not keep next to each other.
struct IntegerMatrix {
  const uint8_t* data;
  bool is_signed;
  int64_t columns, segments, segment_length;
  int64_t column_stride, depth_stride;
  const uint8_t* zeros;  // Of the same type as the data. May be null.
  int64_t zero_step;

  int64_t depth() const { return segments * segment_length; }
};

// Panels of columns, each in the order in which a tile reads it. Each weight takes one byte.
class IntegerWeights {
 public:
  // If the weights are `reused`, it is worth checking whether they fit the faster form.
  IntegerWeights(const IntegerMatrix& source, bool reused);

  simd::IntegerForm form() const { return form_; }
  int64_t columns() const { return std::ssize(column_sums_); }
  int64_t depth() const { return depth_; }
  // The sum of each column's weights, after subtracting their zero point.
  const int32_t* column_sums() const { return column_sums_.data(); }
  // Whether the forms for small inputs can stand in for kWords.
  bool suits_small_inputs() const {
    return form_ == simd::IntegerForm::kWords && simd::quantized_table().has_byte_forms &&
           symmetric_;
  }
  // Whether a product needs the sum of each row of A, to account for zero points.
  bool needs_row_sums() const {
    return form_ == simd::IntegerForm::kDots &&
           (simd::quantized_table().weight_lift || !symmetric_);
  }

  // Fills in the block's side of B, with the panel that starts at `column`.
  void select_panel(int64_t column, simd::IntegerBlock& block) const;

 private:
  struct Panel {
    int64_t first_byte, first_stretch, stretch_count;
  };

  void add_stretches(const IntegerMatrix& source, int64_t step_depth);
  void pack_general(const IntegerMatrix& source);
  bool pack_bytes(const IntegerMatrix& source);

  simd::IntegerForm form_ = simd::IntegerForm::kSmallWeights;
  int64_t depth_;
  bool symmetric_ = false;
  packing::Array<int8_t> bytes_;
  std::vector<Panel> panels_;
  std::vector<simd::IntegerStretch> stretches_;
  std::vector<int16_t> zeros_;
  std::vector<int32_t> column_sums_;
};

}  // namespace epkit
