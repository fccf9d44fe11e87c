// Einsum, as a series of batched matrix products.
#include <array>
#include <bit>

#include "kernels/primitives/gemm.h"
#include "kernels/primitives/strided_copy.h"
#include "kernels/primitives/walk.h"
#include "runtime/kernel.h"

namespace epkit {
namespace {

// Labels are numbered in ASCII order, and the axes under an ellipsis come after the letters.
constexpr int kLetters = 52;
constexpr int kLabels = 64;
constexpr int64_t kEllipsis = -1;
// Below this many multiplications, a product is not worth packing.
constexpr double kSmallProduct = 512;

using LabelSet = uint64_t;
using Labels = std::vector<int64_t>;

constexpr LabelSet only(int64_t label) {
  return LabelSet{1} << label;
}

Labels parse_term(std::string_view text) {
  Labels labels;
  for (size_t at = 0; at < text.size(); ++at) {
    const char letter = text[at];
    if (letter >= 'A' && letter <= 'Z') {
      labels.push_back(letter - 'A');
    } else if (letter >= 'a' && letter <= 'z') {
      labels.push_back(letter - 'a' + 26);
    } else {
      require(text.substr(at, 3) == "..." && std::ranges::count(labels, kEllipsis) == 0,
              "the term '", text, "' is not letters with at most one ellipsis");
      labels.push_back(kEllipsis);
      at += 2;
    }
  }
  return labels;
}

struct Equation {
  explicit Equation(std::string text) {
    std::erase(text, ' ');
    const size_t arrow = text.find("->");
    const std::string left = text.substr(0, arrow) + ',';
    std::array<int, kLetters> uses = {};
    for (size_t at = 0, comma; (comma = left.find(',', at)) != left.npos; at = comma + 1) {
      for (int64_t label : inputs.emplace_back(parse_term(left.substr(at, comma - at)))) {
        if (label != kEllipsis) {
          ++uses[label];
        }
      }
    }
    if (arrow == text.npos) {
      output.push_back(kEllipsis);
      for (int label = 0; label < kLetters; ++label) {
        if (uses[label] == 1) {
          output.push_back(label);
        }
      }
      return;
    }
    output = parse_term(text.substr(arrow + 2));
    for (int64_t label : output) {
      require(label == kEllipsis || std::exchange(uses[label], 0) > 0, "the output of '", text,
              "' repeats a letter, or has one that no input has");
    }
  }

  std::vector<Labels> inputs;
  Labels output;
};

// One label per axis. Ellipses are aligned at their ends, as in broadcasting.
Shape expanded(const Labels& term, int64_t ellipsis_rank) {
  Shape labels;
  for (int64_t label : term) {
    if (label != kEllipsis) {
      labels.push_back(label);
    }
    for (int64_t axis = ellipsis_rank; label == kEllipsis && axis > 0; --axis) {
      labels.push_back(kLabels - axis);
    }
  }
  return labels;
}

// A strided view with an axis per label. Axes of size one are left out, which makes them broadcast,
// and a repeated label has the sum of its strides, which walks the diagonal.
struct Factor {
  Tensor tensor;
  Shape labels = {};
  std::array<int64_t, kLabels> strides = {};

  LabelSet set() const {
    LabelSet all = 0;
    for (int64_t label : labels) {
      all |= only(label);
    }
    return all;
  }

  // Those of its labels that are in `chosen`, in its own order.
  Shape among(LabelSet chosen) const {
    Shape result;
    for (int64_t label : labels) {
      if (chosen & only(label)) {
        result.push_back(label);
      }
    }
    return result;
  }

  Shape strides_of(Shape some) const {
    std::ranges::transform(some, some.begin(), [&](int64_t label) { return strides[label]; });
    return some;
  }
};

Shape joined(Shape first, const Shape& second, const Shape& third = {}) {
  first.extend(second);
  first.extend(third);
  return first;
}

// Products of matrices that lie at strided offsets, into a dense result.
template <class T>
struct Batch {
  Shape shape, a_strides, b_strides;
  Matrix<T> a, b;
  Precision precision = {};

  void run(Run& run, T* c) const {
    const int64_t count = shape.count(), size = a.rows * b.columns;
    const double products = 1.0 * size * a.columns;
    if (products < kSmallProduct || size == 1) {
      return run_unpacked(run, c, products);
    }
    if constexpr (std::is_same_v<T, float>) {
      if (a.rows == 1 && a.column_stride == 1 && std::min(b.row_stride, b.column_stride) == 1) {
        return run_on_vectors(run, c);
      }
      if (b.columns == 1 && b.row_stride == 1 && std::min(a.row_stride, a.column_stride) == 1) {
        return Batch{shape, b_strides, a_strides, b.transposed(), a.transposed()}.run_on_vectors(
            run, c);
      }
      if (count >= 2 * run.threads()) {
        return run_side_by_side(run, c, run.threads_for(count * products / 4));
      }
    }
    for (int64_t i = 0; i < count; ++i) {
      run.poll();
      multiply(run, at(a, a_strides, i), at(b, b_strides, i), c + i * size, b.columns, false,
               precision);
    }
  }

  Matrix<T> at(Matrix<T> matrix, const Shape& strides, int64_t index) const {
    matrix.data += offset_of(index, shape, strides);
    return matrix;
  }

  void run_unpacked(Run& run, T* c, double products) const {
    const int64_t size = a.rows * b.columns;
    const Walk<3> walk(shape, {a_strides, b_strides, shape.strides()});
    walk.visit(run, products, [&](const Walk<3>::Offsets& offsets, int64_t length) {
      const T *x = a.data + offsets[0], *y = b.data + offsets[1];
      T* z = c + offsets[2] * size;
      const int64_t x_step = walk.step(0), y_step = walk.step(1);
      if (products == 1) {
        for (int64_t i = 0; i < length; ++i) {
          z[i] = x[i * x_step] * y[i * y_step];
        }
        return;
      }
      for (int64_t i = 0; i < length; ++i, x += x_step, y += y_step) {
        for (int64_t row = 0; row < a.rows; ++row) {
          for (int64_t column = 0; column < b.columns; ++column) {
            *z++ = dot(x + row * a.row_stride, y + column * b.column_stride);
          }
        }
      }
    });
  }

  // A row of `a` by a column of `b`. Long sums of floats are carried in double precision.
  T dot(const T* x, const T* y) const {
    std::conditional_t<std::is_integral_v<T>, T, double> sum = 0;
    for (int64_t k = 0; k < a.columns; ++k) {
      sum += x[k * a.column_stride] * y[k * b.row_stride];
    }
    return static_cast<T>(sum);
  }

  // Where `a` is one dense row, `b` is read once and so is not packed.
  void run_on_vectors(Run& run, float* c) const {
    const simd::Table& table = simd::table();
    run.parallel_ranges(shape.count(), b.rows * (b.columns / 4.0), [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        const float *x = at(a, a_strides, i).data, *matrix = at(b, b_strides, i).data;
        if (b.column_stride == 1) {
          table.vector_times_matrix(matrix, b.row_stride, b.rows, b.columns, x, c + i * b.columns);
        } else {
          table.matrix_times_vector(matrix, b.column_stride, b.columns, b.rows, x,
                                    c + i * b.columns);
        }
      }
    });
  }

  // Runs each product on a single thread, several at a time.
  void run_side_by_side(Run& run, float* c, int threads) const {
    run.parallel(shape.count(), threads, [&](int64_t i, Worker& worker) {
      multiply(worker, at(a, a_strides, i), at(b, b_strides, i), c + i * a.rows * b.columns,
               b.columns, false, precision);
    });
  }
};

// The evaluation of one call.
class Contraction {
 public:
  Contraction(Run& run, DType dtype, Precision precision)
      : run_(run), dtype_(dtype), precision_(precision) {
    sizes_.fill(1);
  }

  void add(const Tensor& tensor, const Shape& labels) {
    require(tensor.dtype() == dtype_, "the operands mix ", dtype_, " and ", tensor.dtype());
    for (int axis = 0; axis < labels.rank(); ++axis) {
      const int64_t size = tensor.dim(axis);
      const int64_t first = std::ranges::find(labels, labels[axis]) - labels.begin();
      require(size == tensor.dim(first), "the shape ", tensor.shape(), " has no such diagonal");
      int64_t& known = sizes_[labels[axis]];
      require(size == known || size == 1 || known == 1, "axis ", axis, " of the operand ",
              tensor.shape(), " does not match the size ", known, " that its label has elsewhere");
      known = size == 1 ? known : size;
    }
    has_empty_ |= tensor.empty();
    factors_.push_back(view(tensor, labels));
  }

  void finish(Call& call, const Shape& labels) {
    const Shape shape = sizes_of(labels);
    if (has_empty_) {
      return call.output(0, dtype_, shape).fill_zero();
    }
    for (int64_t label : labels) {
      wanted_ |= only(label);
    }
    for (size_t i = 0; i < factors_.size(); ++i) {
      sum_unneeded(i);
    }
    while (factors_.size() > 1) {
      contract_cheapest_pair(labels);
    }
    const Factor& result = factors_[0];
    if (result.tensor.count() == shape.count() && stride_over(result, dense_order(labels)) == 1) {
      return call.set_output(0, result.tensor.reshaped(shape));
    }
    strided_copy(run_, shape, {result.tensor, result.strides_of(labels)},
                 {call.output(0, dtype_, shape), shape.strides()});
  }

 private:
  static Factor view(const Tensor& tensor, const Shape& labels) {
    Factor factor{tensor};
    const Shape strides = tensor.shape().strides();
    for (int axis = 0; axis < labels.rank(); ++axis) {
      if (tensor.dim(axis) > 1) {
        if (!(factor.set() & only(labels[axis]))) {
          factor.labels.push_back(labels[axis]);
        }
        factor.strides[labels[axis]] += strides[axis];
      }
    }
    return factor;
  }

  Shape sizes_of(Shape labels) const {
    std::ranges::transform(labels, labels.begin(), [&](int64_t label) { return sizes_[label]; });
    return labels;
  }

  Shape dense_order(const Shape& labels) const {
    Shape order;
    std::ranges::for_each(labels, [&](int64_t label) {
      if (sizes_[label] > 1) {
        order.push_back(label);
      }
    });
    return order;
  }

  Factor allocate(const Shape& labels) const {
    return view(run_.temporary(dtype_, sizes_of(labels)), labels);
  }

  // The one stride that walks several axes as if they were one, or 0 if there is none.
  int64_t stride_over(const Factor& factor, const Shape& labels) const {
    for (int i = 1; i < labels.rank(); ++i) {
      if (factor.strides[labels[i - 1]] != factor.strides[labels[i]] * sizes_[labels[i]]) {
        return 0;
      }
    }
    return labels.rank() == 0 ? 1 : factor.strides[labels.back()];
  }

  // Copies the factor only if strides cannot present it as matrices.
  template <class T>
  Matrix<T> as_matrices(Factor& factor, const Shape& batch, const Shape& rows,
                        const Shape& columns) const {
    if (!stride_over(factor, rows) || !stride_over(factor, columns)) {
      const Shape labels = joined(batch, rows, columns);
      Factor copy = allocate(labels);
      strided_copy(run_, sizes_of(labels), {factor.tensor, factor.strides_of(labels)},
                   {copy.tensor, copy.strides_of(labels)});
      factor = std::move(copy);
    }
    return {factor.tensor.raw<T>(), sizes_of(rows).count(), sizes_of(columns).count(),
            stride_over(factor, rows), stride_over(factor, columns)};
  }

  // Sums over the shared labels that are not `kept`.
  Factor contract(Factor a, Factor b, LabelSet kept) const {
    const LabelSet shared = a.set() & b.set();
    const Shape batch = a.among(shared & kept), inner = a.among(shared & ~kept);
    const Shape rows = a.among(~shared), columns = b.among(~shared);
    Factor result = allocate(joined(batch, rows, columns));
    dispatch(Summable{}, dtype_, [&]<class T>() {
      const Matrix<T> left = as_matrices<T>(a, batch, rows, inner);
      const Matrix<T> right = as_matrices<T>(b, batch, inner, columns);
      Batch<T>{sizes_of(batch), a.strides_of(batch), b.strides_of(batch), left, right, precision_}
          .run(run_, result.tensor.raw<T>());
    });
    return result;
  }

  LabelSet needed_beyond(size_t first, size_t second) const {
    LabelSet needed = wanted_;
    for (size_t i = 0; i < factors_.size(); ++i) {
      needed |= i == first || i == second ? 0 : factors_[i].set();
    }
    return needed;
  }

  // A label that only one factor has is summed by a product with ones.
  void sum_unneeded(size_t index) {
    const LabelSet needed = needed_beyond(index, index);
    const Shape lone = factors_[index].among(~needed);
    if (lone.rank() > 0) {
      const Factor ones = allocate(lone);
      dispatch(Summable{}, dtype_,
               [&]<class T>() { std::ranges::fill(ones.tensor.span<T>(), T{1}); });
      factors_[index] = contract(factors_[index], ones, needed);
    }
  }

  void contract_cheapest_pair(const Shape& output) {
    size_t first = 0, second = 1;
    double least = -1;
    for (size_t j = 1; j < factors_.size(); ++j) {
      for (size_t i = 0; i < j; ++i) {
        double cost = 1;
        for (LabelSet rest = factors_[i].set() | factors_[j].set(); rest; rest &= rest - 1) {
          cost *= sizes_[std::countr_zero(rest)];
        }
        if (least < 0 || cost < least) {
          std::tie(least, first, second) = std::tuple(cost, i, j);
        }
      }
    }
    // The factor with the output's innermost axis goes on the right, which often saves a transpose.
    const LabelSet innermost = output.rank() > 0 ? only(output.back()) : 0;
    const bool swaps = factors_[first].set() & ~factors_[second].set() & innermost;
    factors_[first] = contract(factors_[swaps ? second : first], factors_[swaps ? first : second],
                               needed_beyond(first, second));
    factors_.erase(factors_.begin() + second);
  }

  // The lowering converts other integers, which wrap around in the same way.
  using Summable = Types<float, double, int32_t, int64_t>;

  Run& run_;
  DType dtype_;
  Precision precision_;
  std::array<int64_t, kLabels> sizes_;
  std::vector<Factor> factors_;
  LabelSet wanted_ = 0;
  bool has_empty_ = false;
};

class Einsum final : public Kernel {
 public:
  explicit Einsum(const Setup& setup)
      : equation_(setup.text("equation")), precision_(precision_of(setup)) {
    require(std::ssize(equation_.inputs) == setup.input_count(), "the equation has ",
            equation_.inputs.size(), " terms for ", setup.input_count(), " operands");
  }

  void run(Call& call) const override {
    Contraction contraction(call.run, call.input(0).dtype(), precision_);
    int64_t ellipsis_rank = 0;
    for (int i = 0; i < call.input_count(); ++i) {
      const Labels& term = equation_.inputs[i];
      const Tensor& operand = call.input(i);
      const int64_t ellipses = std::ranges::count(term, kEllipsis);
      const int64_t unnamed = operand.rank() - (std::ssize(term) - ellipses);
      require(ellipses ? unnamed >= 0 : unnamed == 0, "term ", i,
              " of the equation does not fit the shape ", operand.shape());
      require(unnamed <= kLabels - kLetters, "an ellipsis stands for at most ", kLabels - kLetters,
              " axes");
      ellipsis_rank = std::max(ellipsis_rank, unnamed);
      contraction.add(operand, expanded(term, unnamed));
    }
    contraction.finish(call, expanded(equation_.output, ellipsis_rank));
  }

 private:
  Equation equation_;
  Precision precision_;
};

EPKIT_KERNEL(Einsum, "Einsum");

}  // namespace
}  // namespace epkit
