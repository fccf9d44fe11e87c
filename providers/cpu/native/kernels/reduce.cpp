// Reductions over any set of axes, as one pass for each run of neighbouring axes.
#include "kernels/primitives/axis.h"
#include "kernels/primitives/column_sums.h"
#include "kernels/primitives/convert.h"
#include "kernels/primitives/scalar.h"
#include "runtime/kernel.h"
#include "simd/table.h"

namespace epkit {
namespace {

enum class Reduction { kSum, kMean, kSumOfMagnitudes, kSumOfSquares, kProduct, kMax, kMin };

// Columns are folded this many at a time, so that their totals stay in the first-level cache.
constexpr int64_t kColumns = 256;
// A shorter row is not worth a call of a vector loop.
constexpr int64_t kShortRow = 12;
// Floats are added in float for this many rows, and those sums in double.
constexpr int64_t kRowsPerBlock = 16;
// Longer rows are cut into pieces for the threads to share. The size is fixed so that the result
// does not depend on the number of threads.
constexpr int64_t kPiece = 16 << 10;
constexpr double kWorkPerElement = 0.25;
constexpr double kWorkPerRow = 8;

constexpr simd::RowFold as_row_fold(Reduction kind) {
  return kind == Reduction::kMax               ? simd::RowFold::kMax
         : kind == Reduction::kMin             ? simd::RowFold::kMin
         : kind == Reduction::kSumOfSquares    ? simd::RowFold::kSumOfSquares
         : kind == Reduction::kSumOfMagnitudes ? simd::RowFold::kSumOfMagnitudes
                                               : simd::RowFold::kSum;
}

template <class T, Reduction kind>
struct Fold {
  static constexpr bool kAdds = kind <= Reduction::kSumOfSquares;
  using Total = std::conditional_t<kAdds && std::is_same_v<T, float>, double, T>;
  // What combines the results of this fold.
  using Outer = Fold<T, kAdds ? Reduction::kSum : kind>;

  static constexpr T kStart = kAdds                         ? 0
                              : kind == Reduction::kProduct ? 1
                              : kind == Reduction::kMax     ? bottom_value<T>()
                                                            : top_value<T>();

  static T term(T x) {
    return kind == Reduction::kSumOfMagnitudes ? absolute(x)
           : kind == Reduction::kSumOfSquares  ? x * x
                                               : x;
  }

  template <class U>
  static U combine(U a, U b) {
    return kAdds                         ? a + b
           : kind == Reduction::kProduct ? a * b
           : kind == Reduction::kMax     ? greater_of(a, b)
                                         : lesser_of(a, b);
  }

  // Of at most kColumns columns.
  static void columns(const T* x, int64_t rows, int64_t stride, int64_t width, Total* totals) {
    std::fill_n(totals, width, kStart);
    for (int64_t first = 0; first < rows; first += kRowsPerBlock) {
      T block[kColumns];
      std::fill_n(block, width, kStart);
      for (int64_t row = first; row < std::min(rows, first + kRowsPerBlock); ++row) {
        EPKIT_INDEPENDENT
        for (int64_t i = 0; i < width; ++i) {
          block[i] = combine(block[i], term(x[row * stride + i]));
        }
      }
      EPKIT_INDEPENDENT
      for (int64_t i = 0; i < width; ++i) {
        totals[i] = combine<Total>(totals[i], block[i]);
      }
    }
  }

  static Total row(const T* x, int64_t length) {
    if constexpr (std::is_same_v<T, float> && kind != Reduction::kProduct) {
      if (length >= kShortRow) {
        return static_cast<Total>(simd::table().fold(as_row_fold(kind), x, length));
      }
    }
    Total total = kStart;
    for (int64_t i = 0; i < length; ++i) {
      total = combine<Total>(total, term(x[i]));
    }
    return total;
  }
};

// The loops of a Fold, so that the code around them is compiled once per type.
template <class T, class Total>
struct Loops {
  template <class F>
  explicit Loops(F) : row(F::row), outer_row(F::Outer::row), columns(F::columns) {}

  Total (*row)(const T*, int64_t);
  Total (*outer_row)(const T*, int64_t);
  void (*columns)(const T*, int64_t, int64_t, int64_t, Total*);
};

// y[outer, inner] = fold(x[outer, :, inner]) / divisor
template <class T, class Total>
void fold_axis(Run& run, const Loops<T, Total>& loops, const T* x, const AroundAxis& sizes,
               int64_t divisor, T* y) {
  const int64_t length = sizes.length;
  const int64_t inner = sizes.inner;
  const auto finish = [divisor](Total total) {
    return static_cast<T>(divisor == 1 ? total : total / static_cast<Total>(divisor));
  };
  if (inner > 1) {
    const int64_t bands = ceil_div(inner, kColumns);
    const double work = length * (kWorkPerElement * inner / bands + 1) + kWorkPerRow;
    run.parallel_ranges(sizes.outer * bands, work, [&](int64_t begin, int64_t end) {
      for (int64_t task = begin; task < end; ++task) {
        const int64_t outer = task / bands;
        const int64_t first = task % bands * kColumns;
        const int64_t width = std::min(kColumns, inner - first);
        Total totals[kColumns];
        loops.columns(x + outer * length * inner + first, length, inner, width, totals);
        std::transform(totals, totals + width, y + outer * inner + first, finish);
      }
    });
  } else if (length <= kPiece) {
    const double work = kWorkPerElement * length + kWorkPerRow;
    run.parallel_ranges(sizes.outer, work, [&](int64_t begin, int64_t end) {
      for (int64_t outer = begin; outer < end; ++outer) {
        y[outer] = finish(loops.row(x + outer * length, length));
      }
    });
  } else {
    const int64_t pieces = ceil_div(length, kPiece);
    const Scratch<T> partial = run.scratch<T>(sizes.outer * pieces);
    const double work = kWorkPerElement * kPiece;
    run.parallel_ranges(sizes.outer * pieces, work, [&](int64_t begin, int64_t end) {
      for (int64_t task = begin; task < end; ++task) {
        const int64_t first = task % pieces * kPiece;
        const T* piece = x + task / pieces * length + first;
        partial[task] = static_cast<T>(loops.row(piece, std::min(kPiece, length - first)));
      }
    });
    for (int64_t outer = 0; outer < sizes.outer; ++outer) {
      y[outer] = finish(loops.outer_row(&partial[outer * pieces], pieces));
    }
  }
}

template <class T>
void fold_axis(Run& run, Reduction kind, const T* x, const AroundAxis& sizes, int64_t divisor,
               T* y) {
  const auto apply = [&]<class F>(F fold) {
    fold_axis(run, Loops<T, typename F::Total>(fold), x, sizes, divisor, y);
  };
  switch (kind) {
    case Reduction::kSum:
    case Reduction::kMean:
      if constexpr (std::is_same_v<T, float>) {
        if (sizes.inner >= kShortRow && sizes.length >= kRowsPerBlock) {
          return sum_columns(run, x, sizes, divisor, y);
        }
      }
      return apply(Fold<T, Reduction::kSum>{});
    case Reduction::kSumOfMagnitudes:
      return apply(Fold<T, Reduction::kSumOfMagnitudes>{});
    case Reduction::kSumOfSquares:
      return apply(Fold<T, Reduction::kSumOfSquares>{});
    case Reduction::kProduct:
      return apply(Fold<T, Reduction::kProduct>{});
    case Reduction::kMax:
      return apply(Fold<T, Reduction::kMax>{});
    case Reduction::kMin:
      return apply(Fold<T, Reduction::kMin>{});
  }
}

// Fills `y`, which is not empty and has the type of `x`.
void reduce(Run& run, Reduction kind, Tensor x, uint32_t axes, const Tensor& y) {
  const int64_t divisor = kind == Reduction::kMean ? x.count() / y.count() : 1;
  const Shape shape = x.shape();
  int end = shape.rank();
  do {
    // Axes of size one go with their neighbours, whether those are reduced or kept.
    while (end > 0 && (shape[end - 1] == 1 || !(axes >> (end - 1) & 1))) {
      --end;
    }
    int begin = end;
    while (begin > 0 && (shape[begin - 1] == 1 || (axes >> (begin - 1) & 1))) {
      --begin;
    }
    const int64_t outer = shape.count(0, begin);
    const int64_t length = shape.count(begin, end);
    const AroundAxis sizes(outer, length, x.count() / outer / length);
    const bool last = outer * sizes.inner == y.count();
    Tensor next = last ? y : run.temporary(x.dtype(), {outer * sizes.inner});
    dispatch(Numbers{}, x.dtype(), [&]<class T>() {
      fold_axis(run, kind, x.raw<T>(), sizes, last ? divisor : 1, next.raw<T>());
    });
    x = std::move(next);
    kind = kind <= Reduction::kSumOfSquares ? Reduction::kSum : kind;
    end = begin;
  } while (x.count() > y.count());
}

// The result of reducing no elements.
void fill_neutral(Reduction kind, const Tensor& y) {
  dispatch(Numbers::With<bool>{}, y.dtype(), [&]<class T>() {
    const T value = kind == Reduction::kMean  ? std::numeric_limits<T>::quiet_NaN()
                    : kind == Reduction::kMax ? bottom_value<T>()
                    : kind == Reduction::kMin ? top_value<T>()
                                              : static_cast<T>(kind == Reduction::kProduct);
    std::fill_n(y.raw<T>(), y.count(), value);
  });
}

class Reduce : public Kernel {
 public:
  Reduce(const Setup& setup, Reduction kind)
      : kind_(kind),
        keeps_axes_(setup.flag("keepdims")),
        default_axes_(setup.flag("noop_with_empty_axes") ? 0 : ~0u) {}

  void run(Call& call) const final {
    const Tensor& x = call.input(0);
    const uint32_t axes = reduced_axes(call.optional_input(1), x.rank());
    Shape shape;
    for (int axis = 0; axis < x.rank(); ++axis) {
      const bool reduced = axes >> axis & 1;
      if (!reduced || keeps_axes_) {
        shape.push_back(reduced ? 1 : x.shape()[axis]);
      }
    }
    const Tensor& y = call.output(0, x.dtype(), shape);
    if (x.empty()) {
      return fill_neutral(kind_, y);
    }
    const Tensor terms = terms_of(call.run, x);
    const Tensor totals = terms.dtype() == y.dtype() ? y : call.run.temporary(terms.dtype(), shape);
    reduce(call.run, kind_, terms, axes, totals);
    convert(call.run, totals, y);
  }

 private:
  Tensor terms_of(Run& run, const Tensor& x) const {
    const bool picks = kind_ == Reduction::kMax || kind_ == Reduction::kMin;
    if (x.dtype() == DType::kBool && picks) {
      return x.reinterpreted(DType::kUint8);
    }
    // Other results wrap around, but a mean must be taken of the whole sum.
    const bool short_integers = contains(Integers{}, x.dtype()) && size_of(x.dtype()) < 8;
    return kind_ == Reduction::kMean && short_integers ? converted(run, x, DType::kInt64)
                                                       : as_numbers(run, x);
  }

  uint32_t reduced_axes(const Tensor* listed, int rank) const {
    if (!listed || listed->empty()) {
      return default_axes_;
    }
    uint32_t axes = 0;
    for (int64_t axis : listed->to_shape()) {
      axes |= 1u << normalize_axis(axis, rank);
    }
    return axes;
  }

  Reduction kind_;
  bool keeps_axes_;
  uint32_t default_axes_;
};

template <Reduction kind>
struct ReduceBy final : Reduce {
  explicit ReduceBy(const Setup& setup) : Reduce(setup, kind) {}
};

EPKIT_KERNEL(ReduceBy<Reduction::kSum>, "ReduceSum");
EPKIT_KERNEL(ReduceBy<Reduction::kMean>, "ReduceMean");
EPKIT_KERNEL(ReduceBy<Reduction::kSumOfMagnitudes>, "ReduceL1");
EPKIT_KERNEL(ReduceBy<Reduction::kSumOfSquares>, "ReduceSumSquare");
EPKIT_KERNEL(ReduceBy<Reduction::kProduct>, "ReduceProd");
EPKIT_KERNEL(ReduceBy<Reduction::kMax>, "ReduceMax");
EPKIT_KERNEL(ReduceBy<Reduction::kMin>, "ReduceMin");

}  // namespace
}  // namespace epkit
