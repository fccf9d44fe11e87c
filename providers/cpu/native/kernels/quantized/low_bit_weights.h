// Weights of 2, 4 or 8 bits with a scale for each block of rows, packed no larger than they came.
#pragma once

#include <cstring>

#include "runtime/packing.h"
#include "runtime/setup.h"
#include "simd/quantized_table.h"

namespace epkit {

inline int64_t low_bit_panel_width() {
  return simd::quantized_table().low_bit_panel_width;
}

struct LowBitLayout {
  explicit LowBitLayout(const Setup& setup)
      : depth(setup.integer("K")),
        columns(setup.integer("N")),
        bits(setup.integer("bits")),
        block_size(setup.integer("block_size")) {
    require(bits == 2 || bits == 4 || bits == 8, "weights have 2, 4 or 8 bits, not ", bits);
    require(block_size >= 16 && (block_size & (block_size - 1)) == 0,
            "the block size must be a power of two from 16 up, not ", block_size);
    require(depth >= 0 && columns >= 0, "K and N cannot be negative");
    blocks = ceil_div(depth, block_size);
    Shape{columns, blocks, block_size}.count();
  }

  int64_t padded_depth() const { return blocks * block_size; }
  int64_t words() const { return padded_depth() / (32 / bits); }

  int64_t depth, columns, bits, block_size, blocks;
};

class LowBitWeights {
 public:
  LowBitWeights(const LowBitLayout& layout, const Tensor& b, const Tensor& scales,
                const Tensor* zeros)
      : layout_(layout) {
    packing::pack_or_restore([&] { pack(layout, b, scales, zeros); }, words_, scales_, zeros_);
    packing::replaces(b.raw());
    packing::replaces(scales.raw());
  }

  const LowBitLayout& layout() const { return layout_; }

  // The depths [k, k + depth) of a panel. They are whole blocks, or lie within one.
  simd::LowBitPanel part(int64_t panel, int64_t k, int64_t depth) const {
    const int64_t at = (panel * layout_.blocks + k / layout_.block_size) * low_bit_panel_width();
    const int64_t word = panel * layout_.words() + k / (32 / layout_.bits);
    return {.bits = layout_.bits,
            .block_size = std::min(layout_.block_size, depth),
            .blocks = ceil_div(depth, layout_.block_size),
            .words = words_.data() + word * low_bit_panel_width(),
            .scales = scales_.data() + at,
            .zeros = zeros_.data() ? zeros_.data() + at : nullptr};
  }

 private:
  void pack(const LowBitLayout& layout, const Tensor& b, const Tensor& scales,
            const Tensor* zeros) {
    const int64_t columns = layout.columns, blocks = layout.blocks, words = layout.words();
    const bool packed_zeros = zeros && zeros->dtype() == DType::kUint8;
    const int64_t zeros_each = packed_zeros ? ceil_div(blocks * layout.bits, 8) : blocks;
    const auto check = [&](const Tensor& tensor, int64_t each, const char* name) {
      require(tensor.count() == columns * each, "the ", name, " have the shape ", tensor.shape(),
              ", but K, N, bits and block_size call for ", each, " elements in each of ", columns,
              " columns");
    };
    check(b, 4 * words, "weights");
    check(scales, blocks, "scales");
    const int64_t width = low_bit_panel_width();
    const int64_t padded_columns = round_up(columns, width);
    words_ = zeroed<uint32_t>(padded_columns * words + 1);
    scales_ = zeroed<float>(padded_columns * blocks);
    if (zeros) {
      check(*zeros, zeros_each, "zero points");
      zeros_ = zeroed<float>(padded_columns * blocks);
    }
    for (int64_t column = 0; column < columns && blocks > 0; ++column) {
      const int64_t first = column / width * width, lane = column % width;
      const uint8_t* const source = b.data<uint8_t>() + 4 * column * words;
      for (int64_t word = 0; word < words; ++word) {
        std::memcpy(words_.data() + first * words + word * width + lane, source + 4 * word, 4);
      }
      for (int64_t block = 0; block < blocks; ++block) {
        const int64_t at = first * blocks + block * width + lane;
        scales_.data()[at] = scales.data<float>()[column * blocks + block];
        if (packed_zeros) {
          const int64_t bit = block * layout.bits;
          const uint8_t byte = zeros->raw<uint8_t>()[column * zeros_each + bit / 8];
          zeros_.data()[at] = (byte >> bit % 8) & ((1 << layout.bits) - 1);
        } else if (zeros) {
          zeros_.data()[at] = zeros->data<float>()[column * blocks + block];
        }
      }
    }
  }

  template <class T>
  static packing::Array<T> zeroed(int64_t count) {
    packing::Array<T> items(count);
    std::fill_n(items.data(), count, T{});
    return items;
  }

  LowBitLayout layout_;
  packing::Array<uint32_t> words_;
  packing::Array<float> scales_, zeros_;
};

}  // namespace epkit
