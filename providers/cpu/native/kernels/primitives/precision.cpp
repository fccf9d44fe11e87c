#include "kernels/primitives/precision.h"

#include "kernels/primitives/convert.h"

namespace epkit {
namespace {

// The portable loops round as the instructions do, and then multiply in float32, where a product of
// two bfloat16 is exact. They show a model's error on any processor, and are slower than float32.
constexpr int64_t kGroup = 4;

void round_rows(const float* x, int64_t x_stride, float* y, int64_t y_stride, int64_t rows,
                int64_t columns) {
  for (int64_t row = 0; row < rows; ++row, x += x_stride, y += y_stride) {
    uint16_t* const rounded = reinterpret_cast<uint16_t*>(y);
    std::transform(x, x + columns, rounded, [](float element) { return to_bfloat16(element); });
    std::fill(rounded + columns, rounded + round_up(columns, kGroup), 0);
  }
}

// Calls visit(k, column, where that element lies in the panel).
template <class Visit>
void for_each_in_panel(int64_t depth, int64_t width, Visit visit) {
  for (int64_t k = 0; k < depth; ++k) {
    for (int64_t column = 0; column < width; ++column) {
      visit(k, column, (k - k % kGroup) * width + column * kGroup + k % kGroup);
    }
  }
}

void pack_panel(const float* x, int64_t x_stride, float* panel, int64_t depth, int64_t columns) {
  for_each_in_panel(round_up(depth, kGroup), round_up(columns, simd::table().lanes),
                    [=](int64_t k, int64_t column, int64_t at) {
                      const bool inside = k < depth && column < columns;
                      reinterpret_cast<uint16_t*>(panel)[at] =
                          inside ? to_bfloat16(x[k * x_stride + column]) : 0;
                    });
}

void widen_row(const float* words, int64_t count, const simd::Gaps& gaps, float* y) {
  for (int64_t piece = gaps.first; count > 0; piece = gaps.each) {
    const int64_t taken = std::min(piece, count);
    simd::table().read_stored({words, simd::StoredFormat::kBfloat16}, y, 2 * taken);
    words += taken + gaps.skip;
    y += 2 * taken;
    count -= taken;
  }
}

void gemm(const simd::GemmBlock& words) {
  const int64_t depth = 2 * words.depth, width = round_up(words.columns, simd::table().lanes);
  const HeapArray<float> a(words.rows * depth);
  const HeapArray<uint32_t> b(depth * width);
  for (int64_t row = 0; row < words.rows; ++row) {
    widen_row(words.a + row * words.a_stride, words.depth, words.a_gaps, a.data() + row * depth);
  }
  for_each_in_panel(depth, width, [&](int64_t k, int64_t column, int64_t at) {
    b.data()[k * width + column] = uint32_t{static_cast<const uint16_t*>(words.b)[at]} << 16;
  });
  simd::GemmBlock floats = words;
  floats.depth = floats.a_stride = depth;
  floats.a = a.data();
  floats.a_gaps = {};
  floats.b = b.data();
  simd::table().gemm(floats);
}

void gemm_row(const simd::GemmBlock* blocks, int64_t count) {
  std::for_each(blocks, blocks + count, gemm);
}

constexpr simd::Bfloat16Table kPortableLoops = {kGroup, round_rows, pack_panel, gemm, gemm_row};

}  // namespace

Precision precision_of(const Setup& setup) {
  if (!setup.has("bfloat16")) {
    return {};
  }
  enum class Method { kWeights, kPortable, kInstructions };
  const auto method = setup.choice<Method>("bfloat16", {"weights", "portable", "instructions"});
  if (method == Method::kInstructions) {
    require(simd::bfloat16_table(), "this processor has no bfloat16 instructions");
    return {true, simd::bfloat16_table()};
  }
  return {true, method == Method::kPortable ? &kPortableLoops : nullptr};
}

}  // namespace epkit
