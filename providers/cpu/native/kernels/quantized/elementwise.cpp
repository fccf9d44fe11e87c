// Elementwise operators from bytes to bytes.
#include "kernels/primitives/activation.h"
#include "kernels/quantized/byte_sum.h"
#include "runtime/kernel.h"

namespace epkit {
namespace {

// Inputs: a, its scale and its zero point; the same for b; the scale and the zero point of the sum.
class QuantizedAdd final : public Kernel {
 public:
  explicit QuantizedAdd(const Setup& setup) : clip_(read_activation(setup)) {}

  void run(Call& call) const override {
    constexpr int kA = 0, kB = 3;
    const ByteSum sum(call.input(6), call.input(7), clip_);
    const auto term = [&](int first) {
      return sum.term(call.input(first), static_cast<float>(call.input(first + 1).to_real()),
                      call.optional_input(first + 2));
    };
    const simd::ByteSource a = term(kA), b = term(kB);
    const Shape &a_shape = call.input(kA).shape(), &b_shape = call.input(kB).shape();
    const Tensor& y = call.output_reusing(0, sum.dtype(), broadcast(a_shape, b_shape), {kA, kB});
    sum.add(call.run, a, a_shape, b, b_shape, y);
  }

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
