#include "kernels/recurrent/projection.h"

#include <numeric>

#include "kernels/primitives/gemm.h"

namespace epkit {
namespace {

class PackedProjection final : public Projection<float> {
 public:
  PackedProjection(const float* weights, int64_t outputs, int64_t inputs)
      : weights_({weights, inputs, outputs, 1, inputs}) {}

  void add_to(const Rows& rows, Run* run) const override {
    const MatrixRows x({rows.x, rows.count, weights_.depth(), weights_.depth()});
    const GemmOutput y{.c = rows.y, .stride = rows.y_stride, .accumulate = true};
    if (run) {
      gemm(*run, x, rows.count, weights_, y);
    } else {
      gemm_serial(x, rows.count, weights_, y);
    }
  }

 private:
  PackedWeights weights_;
};

class DoubleProjection final : public Projection<double> {
 public:
  DoubleProjection(const double* weights, int64_t outputs, int64_t inputs)
      : weights_(weights, weights + outputs * inputs), outputs_(outputs), inputs_(inputs) {}

  void add_to(const Rows& rows, Run* run) const override {
    const auto add_rows = [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const double* x = rows.x + row * inputs_;
        for (int64_t output = 0; output < outputs_; ++output) {
          double& y = rows.y[row * rows.y_stride + output];
          y = std::inner_product(x, x + inputs_, weights_.data() + output * inputs_, y);
        }
      }
    };
    if (run) {
      run->parallel_ranges(rows.count, 1.0 * outputs_ * inputs_, add_rows);
    } else {
      add_rows(0, rows.count);
    }
  }

 private:
  std::vector<double> weights_;
  int64_t outputs_, inputs_;
};

}  // namespace

template <class T>
std::unique_ptr<Projection<T>> dense_projection(const T* weights, int64_t outputs, int64_t inputs) {
  using Class = std::conditional_t<std::is_same_v<T, float>, PackedProjection, DoubleProjection>;
  return std::make_unique<Class>(weights, outputs, inputs);
}

template std::unique_ptr<Projection<float>> dense_projection(const float*, int64_t, int64_t);
template std::unique_ptr<Projection<double>> dense_projection(const double*, int64_t, int64_t);

}  // namespace epkit
