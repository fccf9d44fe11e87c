// Elementwise operators from bytes to bytes.
#include "kernels/primitives/activation.h"
#include "kernels/primitives/walk.h"
#include "kernels/quantized/bytes.h"
#include "runtime/kernel.h"

namespace epkit {
namespace {

// Inputs: a, its scale and its zero point; the same for b; the scale and the zero point of the sum.
void add(Call& call, const simd::Activation& clip) {
  const Tensor& a = call.input(0);
  const Tensor& b = call.input(3);
  const Tensor& y_zero = call.input(7);
  const auto scale_at = [&](int input) { return static_cast<float>(call.input(input).to_real()); };
  const simd::ByteSource left = byte_source(a, scale_at(1) / scale_at(6), call.optional_input(2));
  const simd::ByteSource right = byte_source(b, scale_at(4) / scale_at(6), call.optional_input(5));
  const simd::ByteRounding rounding =
      clipped(byte_rounding(y_zero.dtype(), y_zero.to_integer()), clip, scale_at(6));
  const Shape shape = broadcast(a.shape(), b.shape());
  uint8_t* const y = call.output_reusing(0, y_zero.dtype(), shape, {0, 3}).raw<uint8_t>();

  const Walk<3> walk(shape, {broadcast_strides(a.shape(), shape),
                             broadcast_strides(b.shape(), shape), shape.strides()});
  walk.visit(call.run, 0.5, [&](const auto& at, int64_t length) {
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
      simd::quantized_table().add_bytes(part(left, 0, start), part(right, 1, start), rounding,
                                        y + at[2] + start, std::min(kChunk, length - start));
    }
  });
}

class QuantizedAdd final : public Kernel {
 public:
  explicit QuantizedAdd(const Setup& setup) : clip_(read_activation(setup)) {}

  void run(Call& call) const override { add(call, clip_); }

 private:
  simd::Activation clip_;
};

// Any function of one byte. Inputs: x, and the result for each of the 256 bit patterns.
void look_up_bytes(Call& call) {
  const Tensor& x = call.input(0);
  const Tensor& table = call.input(1);
  require(size_of(x.dtype()) == 1 && size_of(table.dtype()) == 1 && table.count() == 256,
          "expected bytes, and a table of 256 bytes");
  const uint8_t* const source = x.raw<uint8_t>();
  const uint8_t* const results = table.raw<uint8_t>();
  uint8_t* const y = call.output_reusing(0, table.dtype(), x.shape(), {0}).raw<uint8_t>();
  call.run.parallel_ranges(x.count(), 1, [=](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      y[i] = results[source[i]];
    }
  });
}

EPKIT_KERNEL(QuantizedAdd, "QuantizedAdd");
EPKIT_FUNCTION(look_up_bytes, "LookUpBytes");

}  // namespace
}  // namespace epkit
