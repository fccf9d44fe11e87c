#include "kernels/quantized/byte_sum.h"

#include "kernels/primitives/walk.h"
#include "kernels/quantized/bytes.h"

namespace epkit {
namespace {

DType byte_type(const Tensor& zero) {
  require(zero.dtype() == DType::kUint8 || zero.dtype() == DType::kInt8,
          "the sum must be of type int8 or uint8, not ", zero.dtype());
  return zero.dtype();
}

}  // namespace

ByteSum::ByteSum(const Tensor& scale, const Tensor& zero, const simd::Activation& clip)
    : dtype_(byte_type(zero)),
      scale_(static_cast<float>(scale.to_real())),
      rounding_(clipped(byte_rounding(dtype_, zero.to_integer()), clip, scale_)) {}

simd::ByteSource ByteSum::term(const Tensor& x, float scale, const Tensor* zero) const {
  return byte_source(x, relative(scale), zero);
}

void ByteSum::add(Run& run, simd::ByteSource a, const Shape& a_shape, simd::ByteSource b,
                  const Shape& b_shape, const Tensor& y) const {
  const Shape& shape = y.shape();
  const Walk<3> walk(shape, {broadcast_strides(a_shape, shape), broadcast_strides(b_shape, shape),
                             shape.strides()});
  walk.visit(run, 0.5, [&](const auto& at, int64_t length) {
    constexpr int64_t kChunk = 1024;
    uint8_t repeated[2][kChunk];
    const auto part = [&](simd::ByteSource source, int side, int64_t start) {
      source.data += at[side] + start * walk.step(side);
      if (walk.step(side) == 0) {
        std::fill_n(repeated[side], std::min(kChunk, length), *source.data);
        source.data = repeated[side];
      }
      return source;
    };
    for (int64_t start = 0; start < length; start += kChunk) {
      simd::quantized_table().add_bytes(part(a, 0, start), part(b, 1, start), rounding_,
                                        y.raw<uint8_t>() + at[2] + start,
                                        std::min(kChunk, length - start));
    }
  });
}

}  // namespace epkit
