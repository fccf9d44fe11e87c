#include "kernels/quantized/low_bit_weights.h"

#include <cstring>

namespace epkit {
namespace {

template <class T>
packing::Array<T> zeroed(int64_t count) {
  packing::Array<T> items(count);
  std::fill_n(items.data(), count, T{});
  return items;
}

}  // namespace

LowBitLayout::LowBitLayout(int64_t depth, int64_t columns, int64_t bits, int64_t block_size)
    : depth(depth), columns(columns), bits(bits), block_size(block_size) {
  require(bits == 2 || bits == 4 || bits == 8, "weights have 2, 4 or 8 bits, not ", bits);
  require(block_size >= 16 && (block_size & (block_size - 1)) == 0,
          "the block size must be a power of two from 16 up, not ", block_size);
  require(depth >= 0 && columns >= 0, "K and N cannot be negative");
  blocks = ceil_div(depth, block_size);
  Shape{columns, blocks, block_size}.count();
}

LowBitWeights::LowBitWeights(const LowBitLayout& layout, const Tensor& b, const Tensor& scales,
                             const Tensor* zeros)
    : layout_(layout) {
  packing::pack_or_restore([&] { pack(b, scales, zeros); }, words_, scales_, zeros_);
  packing::replaces(b.raw());
  packing::replaces(scales.raw());
}

void LowBitWeights::read_column(int64_t column, float* y) const {
  const int64_t width = low_bit_panel_width(), lane = column % width;
  const int64_t bits = layout_.bits;
  const simd::LowBitPanel panel = part(column / width, 0, layout_.padded_depth());
  for (int64_t block = 0, k = 0; block < layout_.blocks; ++block) {
    const float scale = element_of(panel.scales, block * width + lane);
    const float zero = panel.zeros ? panel.zeros[block * width + lane] : 1 << (bits - 1);
    for (const int64_t end = std::min(k + layout_.block_size, layout_.depth); k < end; ++k) {
      const uint32_t word = panel.words[k * bits / 32 * width + lane];
      y[k] = ((word >> k * bits % 32 & ((1 << bits) - 1)) - zero) * scale;
    }
  }
}

void LowBitWeights::pack(const Tensor& b, const Tensor& scales, const Tensor* zeros) {
  const int64_t columns = layout_.columns, blocks = layout_.blocks, words = layout_.words();
  const bool packed_zeros = zeros && zeros->dtype() == DType::kUint8;
  const int64_t zeros_each = packed_zeros ? ceil_div(blocks * layout_.bits, 8) : blocks;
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
  const auto factors = zeroed<float>(padded_columns * blocks);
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
      factors.data()[at] = scales.data<float>()[column * blocks + block];
      if (packed_zeros) {
        const int64_t bit = block * layout_.bits;
        const uint8_t byte = zeros->raw<uint8_t>()[column * zeros_each + bit / 8];
        zeros_.data()[at] = (byte >> bit % 8) & ((1 << layout_.bits) - 1);
      } else if (zeros) {
        zeros_.data()[at] = zeros->data<float>()[column * blocks + block];
      }
    }
  }
  scales_ = StoredFloats(factors);
  scales_.try_to_narrow();
}

}  // namespace epkit
