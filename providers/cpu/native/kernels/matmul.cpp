// Matrix products with numpy's rules for vectors and batches.
#include "kernels/movement/indices.h"
#include "kernels/primitives/epilogue.h"
#include "kernels/primitives/gemm.h"

namespace epkit {
namespace {

enum Input { kA, kB, kBias, kResidual };

// One operand as a stack of matrices.
struct Stack {
  // A vector counts as a row on the left, and as a column on the right.
  Stack(const Shape& shape, bool transposed, Input side) : is_vector(shape.rank() == 1) {
    require(shape.rank() >= 1, "a matrix product cannot take a scalar");
    if (is_vector) {
      rows = side == kA ? 1 : shape[0];
      columns = side == kA ? shape[0] : 1;
      return;
    }
    batch = shape.slice(0, shape.rank() - 2);
    rows = shape[shape.rank() - 2];
    columns = shape.back();
    flipped = transposed;
    if (flipped) {
      std::swap(rows, columns);
    }
  }

  template <class T>
  Matrix<T> matrix(const T* data, int64_t index = 0) const {
    data += index * rows * columns;
    return flipped ? Matrix<T>{data, rows, columns, 1, rows}
                   : Matrix<T>{data, rows, columns, columns};
  }

  bool is_vector;
  bool flipped = false;
  Shape batch;
  int64_t rows, columns;
};

// The pairs of matrices to multiply.
struct Pairs {
  Pairs(const Stack& left, const Stack& right)
      : a(left), b(right), batch(broadcast(a.batch, b.batch)), shape(batch) {
    require(a.columns == b.rows, "cannot multiply matrices of ", Shape{a.rows, a.columns}, " and ",
            Shape{b.rows, b.columns});
    if (!a.is_vector) {
      shape.push_back(a.rows);
    }
    if (!b.is_vector) {
      shape.push_back(b.columns);
    }
    shape.count();
    // Against a single B, all of A is one tall matrix.
    if (b.batch.count() == 1 && !a.flipped) {
      a.rows *= batch.count();
      batch = a.batch = b.batch = {};
    }
  }

  int64_t count() const { return batch.count(); }
  int64_t result_size() const { return a.rows * b.columns; }

  template <class T>
  Matrix<T> matrix(const Stack& side, const T* data, int64_t pair) const {
    return side.matrix(data, offset_of(pair, batch, broadcast_strides(side.batch, batch)));
  }

  Stack a, b;
  Shape batch, shape;
};

// Many small products, one per task, each packing its own B.
void multiply_each(Run& run, const Pairs& pairs, const float* a, const float* b, float* y,
                   Precision precision) {
  const int64_t depth = pairs.b.rows;
  const int64_t columns = pairs.b.columns;
  const double work = pairs.count() * (pairs.a.rows / 8.0 + 1) * depth * columns;
  run.parallel(pairs.count(), run.threads_for(work), [&](int64_t pair, Worker& worker) {
    const Matrix<float> left = pairs.matrix(pairs.a, a, pair);
    const Matrix<float> right = pairs.matrix(pairs.b, b, pair);
    float* const result = y + pair * pairs.result_size();
    if (left.rows == 1 && pairs.b.flipped) {
      simd::table().matrix_times_vector(right.data, depth, columns, depth, left.data, result);
    } else if (left.rows == 1) {
      simd::table().vector_times_matrix(right.data, columns, depth, columns, left.data, result);
    } else {
      multiply(worker, left, right, result, columns, false, precision);
    }
  });
}

// With constant float weights of rank 2, B is packed once and the result may get a `scale` per
// column, a bias, a residual and an activation.
class MatMul final : public Kernel {
 public:
  explicit MatMul(Setup& setup)
      : alpha_(setup.real("alpha")),
        transpose_a_(setup.flag("transA")),
        transpose_b_(setup.flag("transB")),
        epilogue_(setup, kResidual),
        precision_(precision_of(setup)) {
    const Tensor* b = setup.constant(kB);
    if (!b || b->dtype() != DType::kFloat || b->rank() != 2) {
      return;
    }
    const Matrix<float> matrix = Stack(b->shape(), transpose_b_, kB).matrix(b->data<float>());
    const float* scale = weight_scale(setup, matrix.columns);
    std::vector<float> factors;
    if (alpha_ != 1 && !b->empty()) {
      for (int64_t column = 0; column < matrix.columns; ++column) {
        factors.push_back(static_cast<float>(alpha_) * (scale ? scale[column] : 1));
      }
      scale = factors.data();
    }
    weights_.emplace(matrix, scale, precision_);
    packing::replaces(b->raw());
    setup.consume(kB);
  }

  void run(Call& call) const override {
    if (weights_) {
      return run_packed(call);
    }
    using Supported = Floats::With<int32_t, int64_t, uint32_t, uint64_t>;
    dispatch(Supported{}, call.input(kA).dtype(), [&]<class T>() { run_plain<T>(call); });
  }

 private:
  void run_packed(Call& call) const {
    const Tensor& a = call.input(kA);
    const int64_t columns = weights_->columns();
    const Pairs pairs(Stack(a.shape(), transpose_a_, kA),
                      Stack({weights_->depth(), columns}, false, kB));
    const float* bias = per_channel<float>(call.optional_input(kBias), columns, "bias");
    epilogue_.produce(call, pairs.shape,
                      [&](float* y, const float* residual, const auto& activation) {
                        const GemmOutput out{y, columns, bias, residual, activation};
                        for (int64_t pair = 0; pair < pairs.count(); ++pair) {
                          gemm(call.run, MatrixRows(pairs.a.matrix(a.data<float>(), pair)),
                               pairs.a.rows, *weights_, out.at(pair * pairs.a.rows, 0));
                        }
                      });
  }

  template <class T>
  void run_plain(Call& call) const {
    const Pairs pairs(Stack(call.input(kA).shape(), transpose_a_, kA),
                      Stack(call.input(kB).shape(), transpose_b_, kB));
    const T* a = call.input(kA).data<T>();
    const T* b = call.input(kB).data<T>();
    const std::span<T> y = call.output(0, dtype_of<T>, pairs.shape).template span<T>();
    if (y.empty()) {
      return;
    }
    multiply_pairs(call.run, pairs, a, b, y.data());
    if (alpha_ != 1) {
      require(std::is_floating_point_v<T>, "a product of integers cannot be scaled by ", alpha_);
      for (T& element : y) {
        element *= static_cast<T>(alpha_);
      }
    }
  }

  template <class T>
  void multiply_pairs(Run& run, const Pairs& pairs, const T* a, const T* b, T* y) const {
    if constexpr (std::is_same_v<T, float>) {
      constexpr double kLargeProduct = 1 << 28;
      const bool large = 1.0 * pairs.result_size() * pairs.b.rows > kLargeProduct;
      if (!large && (pairs.count() >= 2 * run.threads() || pairs.a.rows == 1)) {
        return multiply_each(run, pairs, a, b, y, precision_);
      }
    }
    for (int64_t pair = 0; pair < pairs.count(); ++pair) {
      multiply(run, pairs.matrix(pairs.a, a, pair), pairs.matrix(pairs.b, b, pair),
               y + pair * pairs.result_size(), pairs.b.columns, false, precision_);
    }
  }

  double alpha_;
  bool transpose_a_, transpose_b_;
  Epilogue epilogue_;
  Precision precision_;
  std::optional<PackedWeights> weights_;
};

// Gather from a table that is also a MatMul's weights. It packs them alike, so that the two can
// share one copy. Inputs: the indices and the weights.
class GatherColumns final : public Kernel {
 public:
  explicit GatherColumns(Setup& setup) {
    const Tensor* b = setup.constant(kB);
    require(b && b->rank() == 2, "the table must be a constant matrix");
    weights_ = PackedWeights(Stack(b->shape(), setup.flag("transB"), kB).matrix(b->data<float>()),
                             nullptr, precision_of(setup));
    packing::replaces(b->raw());
    setup.consume(kB);
  }

  void run(Call& call) const override {
    const Positions columns = axis_positions(call.run, call.input(0), weights_.columns());
    const int64_t depth = weights_.depth();
    Shape shape = call.input(0).shape();
    shape.push_back(depth);
    float* const y = call.output(0, DType::kFloat, shape).data<float>();
    call.run.parallel_ranges(columns.count(), 4.0 * depth, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        weights_.read_column(columns[row], y + row * depth);
      }
    });
  }

 private:
  PackedWeights weights_;
};

EPKIT_KERNEL(MatMul, "MatMul");
EPKIT_KERNEL(GatherColumns, "GatherColumns");

}  // namespace
}  // namespace epkit
