// Dropout that may be training. A fourth input holds a uniform random number for each element.
#include "kernels/primitives/scalar.h"
#include "runtime/kernel.h"

namespace epkit {
namespace {

void dropout(Call& call) {
  const Tensor& x = call.input(0);
  const double asked = call.optional_input(1) ? call.input(1).to_real() : 0.5;
  const double ratio = is_true(call.input(2)) ? asked : 0;
  require(ratio >= 0 && ratio < 1, "the ratio must be in [0, 1), not ", ratio);
  const Tensor noise = call.input(3).reshaped(x.shape());
  Truth* kept = call.output(1, DType::kBool, x.shape()).raw<Truth>();
  dispatch(Floats{}, x.dtype(), [&]<class T>() {
    const T* drawn = noise.data<T>();
    const T scale = static_cast<T>(1 / (1 - ratio));
    T* y = call.output_reusing(0, x.dtype(), x.shape(), {0}).raw<T>();
    call.run.parallel_ranges(x.count(), 1, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        kept[i] = drawn[i] >= ratio;
        y[i] = x.raw<T>()[i] * (kept[i] * scale);
      }
    });
  });
}

EPKIT_FUNCTION(dropout, "Dropout");

}  // namespace
}  // namespace epkit
