// ArgMax and ArgMin. As in numpy, NaN beats every number in both.
#include "kernels/primitives/axis.h"
#include "kernels/primitives/convert.h"
#include "kernels/primitives/scalar.h"
#include "runtime/kernel.h"

namespace epkit {
namespace {

constexpr int64_t kColumns = 256;
constexpr int64_t kBlock = 64;

template <class T, bool largest>
struct Search {
  static bool beats(T challenger, T best) {
    const bool no_better = largest ? challenger <= best : challenger >= best;
    return !no_better & (best == best);
  }

  // Without a branch, which would often be mispredicted.
  static void challenge(T challenger, int64_t position, T& best, int64_t& winner) {
    winner += (position - winner) & -static_cast<int64_t>(beats(challenger, best));
    best = largest ? greater_of(best, challenger) : lesser_of(best, challenger);
  }

  // Ties go to the element that is met first: the last, if `backwards`.
  static int64_t row(const T* x, int64_t length, bool backwards) {
    int64_t winner = backwards ? length - 1 : 0;
    T best = x[winner];
    for (int64_t done = 0; done < length; done += kBlock) {
      const int64_t count = std::min(kBlock, length - done);
      const int64_t first = backwards ? length - done - count : done;
      // This loop vectorises, and rules out most blocks.
      int challengers = done == 0;
      for (int64_t i = 0; i < count && done > 0; ++i) {
        challengers += beats(x[first + i], best);
      }
      for (int64_t i = 0; i < count && challengers > 0; ++i) {
        const int64_t at = first + (backwards ? count - 1 - i : i);
        challenge(x[at], at, best, winner);
      }
    }
    return winner;
  }

  static void columns(const T* x, int64_t rows, int64_t stride, int64_t width, bool backwards,
                      int64_t* winners) {
    const int64_t first = backwards ? rows - 1 : 0;
    T best[kColumns];
    std::copy_n(x + first * stride, width, best);
    std::fill_n(winners, width, first);
    for (int64_t step = 1; step < rows; ++step) {
      const int64_t row = backwards ? first - step : step;
      EPKIT_INDEPENDENT
      for (int64_t i = 0; i < width; ++i) {
        challenge(x[row * stride + i], row, best[i], winners[i]);
      }
    }
  }

  static void all(Run& run, const T* x, const AroundAxis& sizes, bool backwards, int64_t* y) {
    const int64_t bands = ceil_div(sizes.inner, kColumns);
    const double work = 0.5 * sizes.length * sizes.inner / bands + 8;
    run.parallel_ranges(sizes.outer * bands, work, [&](int64_t begin, int64_t end) {
      for (int64_t task = begin; task < end; ++task) {
        if (sizes.inner == 1) {
          y[task] = row(x + task * sizes.length, sizes.length, backwards);
          continue;
        }
        const int64_t outer = task / bands;
        const int64_t first = task % bands * kColumns;
        columns(x + outer * sizes.length * sizes.inner + first, sizes.length, sizes.inner,
                std::min(kColumns, sizes.inner - first), backwards,
                y + outer * sizes.inner + first);
      }
    });
  }
};

class ArgExtreme final : public Kernel {
 public:
  explicit ArgExtreme(const Setup& setup)
      : axis_(setup.integer("axis")),
        largest_(setup.kernel() == "ArgMax"),
        keeps_axis_(setup.flag("keepdims")),
        last_(setup.flag("select_last_index")) {}

  void run(Call& call) const override {
    const Tensor x = as_numbers(call.run, call.input(0));
    const int axis = normalize_axis(axis_, x.rank());
    const AroundAxis sizes(x.shape(), axis);
    Shape shape = with_size(x.shape(), axis, 1);
    if (!keeps_axis_) {
      shape.erase(axis);
    }
    if (shape.count() == 0) {
      call.output(0, DType::kInt64, shape);
      return;
    }
    require(sizes.length > 0, "axis ", axis, " of ", x.shape(), " has no element to choose");
    int64_t* y = call.output(0, DType::kInt64, shape).raw<int64_t>();
    dispatch(Numbers{}, x.dtype(), [&]<class T>() {
      const auto search = largest_ ? Search<T, true>::all : Search<T, false>::all;
      search(call.run, x.raw<T>(), sizes, last_, y);
    });
  }

 private:
  int64_t axis_;
  bool largest_, keeps_axis_, last_;
};

EPKIT_KERNEL(ArgExtreme, "ArgMax", "ArgMin");

}  // namespace
}  // namespace epkit
