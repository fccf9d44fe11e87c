// Weights of 2, 4 or 8 bits with a scale for each block of rows, packed no larger than they came.
#pragma once

#include "kernels/primitives/stored_floats.h"
#include "runtime/value.h"
#include "simd/quantized_table.h"

namespace epkit {

inline int64_t low_bit_panel_width() {
  return simd::quantized_table().low_bit_panel_width;
}

// A matrix of `depth` by `columns`, in MatMulNBits' terms K by N.
struct LowBitLayout {
  LowBitLayout(int64_t depth, int64_t columns, int64_t bits, int64_t block_size);

  int64_t padded_depth() const { return blocks * block_size; }
  int64_t words() const { return padded_depth() / (32 / bits); }

  int64_t depth, columns, bits, block_size, blocks;
};

class LowBitWeights {
 public:
  // The tensors are laid out as MatMulNBits has them. The zero points are optional, and are either
  // floats or packed like the weights.
  LowBitWeights(const LowBitLayout& layout, const Tensor& b, const Tensor& scales,
                const Tensor* zeros);

  const LowBitLayout& layout() const { return layout_; }

  // The depths [k, k + depth) of a panel. They are whole blocks, or lie within one.
  simd::LowBitPanel part(int64_t panel, int64_t k, int64_t depth) const {
    const int64_t at = (panel * layout_.blocks + k / layout_.block_size) * low_bit_panel_width();
    const int64_t word = panel * layout_.words() + k / (32 / layout_.bits);
    return {.bits = layout_.bits,
            .block_size = std::min(layout_.block_size, depth),
            .blocks = ceil_div(depth, layout_.block_size),
            .words = words_.data() + word * low_bit_panel_width(),
            .scales = advanced(scales_.view(), at),
            .zeros = zeros_.data() ? zeros_.data() + at : nullptr};
  }

  // Writes the `depth` floats that one column stands for.
  void read_column(int64_t column, float* y) const;

 private:
  void pack(const Tensor& b, const Tensor& scales, const Tensor* zeros);

  LowBitLayout layout_;
  packing::Array<uint32_t> words_;
  StoredFloats scales_;
  packing::Array<float> zeros_;
};

}  // namespace epkit
