#include "kernels/primitives/convert.h"
#include "runtime/kernel.h"

namespace epkit {
namespace {

// Without the attribute `to`, the type is that of the second input.
class Cast final : public Kernel {
 public:
  explicit Cast(const Setup& setup)
      : to_(setup.kernel() == "Cast" ? setup.dtype("to") : DType::kUndefined),
        rounding_{.saturate = setup.flag("saturate"),
                  .mode = setup.choice<RoundMode>("round_mode", {"up", "down", "nearest"}),
                  .infinity_is_nan = setup.integer("version") < 24} {}

  void run(Call& call) const override {
    const Tensor& x = call.input(0);
    const DType to = to_ == DType::kUndefined ? call.input(1).dtype() : to_;
    if (x.dtype() == to) {
      call.set_output(0, call.take(0));
    } else {
      convert(call.run, x, call.output_reusing(0, to, x.shape(), {0}), rounding_);
    }
  }

 private:
  DType to_;
  Rounding rounding_;
};

int64_t bits_of(DType dtype) {
  if (const auto format = integer_format(dtype)) {
    return format->bits;
  }
  const auto format = float_format(dtype);
  return format ? 1 + format->exponent_bits + format->mantissa_bits : 8 * size_of(dtype);
}

class BitCast final : public Kernel {
 public:
  explicit BitCast(const Setup& setup) : to_(setup.dtype("to")) {}

  void run(Call& call) const override {
    const Tensor& x = call.input(0);
    require(bits_of(x.dtype()) == bits_of(to_), x.dtype(), " and ", to_, " differ in width");
    call.set_output(0, x.reinterpreted(to_));
  }

  bool is_view() const override { return true; }

 private:
  DType to_;
};

EPKIT_KERNEL(Cast, "Cast", "CastLike");
EPKIT_KERNEL(BitCast, "BitCast");

}  // namespace
}  // namespace epkit
