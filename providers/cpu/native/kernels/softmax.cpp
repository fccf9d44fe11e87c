// Softmax, LogSoftmax and Hardmax.
#include <cmath>

#include "kernels/primitives/strided_copy.h"
#include "runtime/kernel.h"
#include "simd/table.h"

namespace epkit {
namespace {

class Softmax final : public Kernel {
 public:
  explicit Softmax(const Setup& setup)
      : kind_(setup.kernel() == "Softmax"      ? Kind::kSoftmax
              : setup.kernel() == "LogSoftmax" ? Kind::kLogSoftmax
                                               : Kind::kHardmax),
        axis_(setup.integer("axis")),
        flattens_(setup.integer("version") < 13) {}

  void run(Call& call) const override {
    const Tensor& x = call.input(0);
    const Shape shape = x.shape();
    const int axis = normalize_axis(axis_, x.rank());
    const int64_t outer = shape.count(0, axis);
    const int64_t length = flattens_ ? shape.count(axis, x.rank()) : shape[axis];
    const int64_t inner = flattens_ ? 1 : shape.count(axis + 1, x.rank());
    const Tensor& y = call.output_reusing(0, x.dtype(), shape, {0});
    if (y.empty()) {
      return;
    }
    if (inner == 1) {
      return apply(call.run, x, y, length);
    }
    const Tensor rows = call.run.temporary(x.dtype(), {outer, inner, length});
    transpose(call.run, x.reshaped({outer, length, inner}), {0, 2, 1}, rows);
    apply(call.run, rows, rows, length);
    transpose(call.run, rows, {0, 2, 1}, y.reshaped({outer, length, inner}));
  }

 private:
  enum class Kind { kSoftmax, kLogSoftmax, kHardmax };

  void apply(Run& run, const Tensor& x, const Tensor& y, int64_t length) const {
    dispatch(Floats{}, x.dtype(), [&]<class T>() {
      run.parallel_ranges(x.count() / length, 4.0 * length, [&](int64_t begin, int64_t end) {
        for (int64_t row = begin; row < end; ++row) {
          apply_to_row(x.raw<T>() + row * length, y.raw<T>() + row * length, length);
        }
      });
    });
  }

  template <class T>
  void apply_to_row(const T* x, T* y, int64_t length) const {
    if constexpr (std::is_same_v<T, float>) {
      if (kind_ == Kind::kSoftmax) {
        simd::table().softmax(x, 1, nullptr, y, length);
        return;
      }
    }
    const int64_t winner = std::max_element(x, x + length) - x;
    const T peak = x[winner];
    if (kind_ == Kind::kHardmax) {
      std::fill_n(y, length, T{0});
      y[winner] = 1;
      return;
    }
    // Leave out the largest element's term, which is 1: adding tiny terms to it would lose them.
    double others = std::isfinite(peak) ? 0 : NAN;
    for (int64_t i = 0; i < length; ++i) {
      others += i == winner ? 0 : std::exp(x[i] - peak);
    }
    const double total = 1 + others;
    const T log_total = static_cast<T>(std::log1p(others));
    for (int64_t i = 0; i < length; ++i) {
      y[i] = kind_ == Kind::kSoftmax ? std::exp(x[i] - peak) / total : x[i] - peak - log_total;
    }
  }

  Kind kind_;
  int64_t axis_;
  bool flattens_;  // Before opset 13, all axes from `axis` on form one row.
};

EPKIT_KERNEL(Softmax, "Softmax", "LogSoftmax", "Hardmax");

}  // namespace
}  // namespace epkit
