// Running totals along an axis.
#include "kernels/elementwise/mapping.h"
#include "kernels/primitives/axis.h"

namespace epkit {
namespace {

constexpr int64_t kColumns = 256;

struct Sweep {
  bool reverse = false;
  bool exclusive = false;  // A total leaves out the element at its own place.
};

template <class T, class Total, class Combine>
void sweep_columns(const T* x, T* y, int64_t rows, int64_t stride, int64_t width, bool exclusive,
                   Total start, Combine combine) {
  const auto advance = [=](Total& total, int64_t at) {
    const Total before = std::exchange(total, combine(total, x[at]));
    y[at] = static_cast<T>(exclusive ? before : total);
  };
  if (width == 1) {
    for (int64_t row = 0; row < rows; ++row) {
      advance(start, row * stride);
    }
    return;
  }
  Total totals[kColumns];
  std::fill_n(totals, width, start);
  for (int64_t row = 0; row < rows; ++row) {
    EPKIT_INDEPENDENT
    for (int64_t i = 0; i < width; ++i) {
      advance(totals[i], row * stride + i);
    }
  }
}

template <class T, class Total, class Combine>
void accumulate(Call& call, int64_t axis, Sweep sweep, Total start, double work, Combine combine) {
  const Tensor& input = call.input(0);
  const AroundAxis sizes(input.shape(), normalize_axis(axis, input.rank()));
  const T* x = input.raw<T>();
  T* y = call.output_reusing(0, input.dtype(), input.shape(), {0}).raw<T>();
  if (input.empty()) {
    return;
  }
  const int64_t bands = ceil_div(sizes.inner, kColumns);
  const int64_t stride = sweep.reverse ? -sizes.inner : sizes.inner;
  const double band_work = work * sizes.length * sizes.inner / bands;
  call.run.parallel_ranges(sizes.outer * bands, band_work, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t first_row =
          task / bands * sizes.length + (sweep.reverse ? sizes.length - 1 : 0);
      const int64_t column = task % bands * kColumns;
      const int64_t at = first_row * sizes.inner + column;
      sweep_columns(x + at, y + at, sizes.length, stride, std::min(kColumns, sizes.inner - column),
                    sweep.exclusive, start, combine);
    }
  });
}

// Totals are kept in the elements' own type and order, so they round as numpy's and onnxruntime's
// do.
class Cumulative final : public Kernel {
 public:
  explicit Cumulative(const Setup& setup)
      : multiplies_(setup.kernel() == "CumProd"),
        sweep_{setup.flag("reverse"), setup.flag("exclusive")} {}

  void run(Call& call) const override {
    const int64_t axis = call.input(1).to_integer();
    const DType dtype = without_sign(call.input(0).dtype());
    dispatch(Floats::With<uint32_t, uint64_t>{}, dtype, [&]<class T>() {
      if (multiplies_) {
        accumulate<T>(call, axis, sweep_, T{1}, 1, [](T a, T b) { return a * b; });
      } else {
        accumulate<T>(call, axis, sweep_, T{0}, 1, [](T a, T b) { return a + b; });
      }
    });
  }

 private:
  bool multiplies_;
  Sweep sweep_;
};

double log_add_exp(double a, double b) {
  const double larger = greater_of(a, b);
  return std::isfinite(larger) ? larger + std::log1p(std::exp(-std::fabs(a - b))) : larger;
}

class LogCumSumExp final : public Kernel {
 public:
  explicit LogCumSumExp(const Setup& setup) : axis_(setup.integer("axis")) {}

  void run(Call& call) const override {
    dispatch(Floats{}, call.input(0).dtype(), [&]<class T>() {
      accumulate<T>(call, axis_, {}, bottom_value<double>(), 2 * kLibraryCallWork, log_add_exp);
    });
  }

 private:
  int64_t axis_;
};

EPKIT_KERNEL(Cumulative, "CumSum", "CumProd");
EPKIT_KERNEL(LogCumSumExp, "LogCumSumExp");

}  // namespace
}  // namespace epkit
