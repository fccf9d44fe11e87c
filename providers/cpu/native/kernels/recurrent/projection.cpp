#include "kernels/recurrent/projection.h"

#include <numeric>

#include "kernels/primitives/gemm.h"

namespace epkit {
namespace {

GemmOutput output_of(const Projection<float>::Rows& rows) {
  return {.c = rows.y, .stride = rows.y_stride, .bias = rows.bias, .accumulate = !rows.bias};
}

class PackedProjection final : public Projection<float> {
 public:
  PackedProjection(const float* weights, int64_t outputs, int64_t inputs, Precision precision)
      : weights_({weights, inputs, outputs, 1, inputs}, nullptr, precision) {}

  void add_to(Worker& worker, const Rows& rows) const override {
    const MatrixRows x({rows.x, rows.count, weights_.depth(), weights_.depth()});
    gemm(worker, x, rows.count, weights_, output_of(rows));
  }

 private:
  PackedWeights weights_;
};

// For weights that are multiplied by a few rows many times. They are read in strips, alternately
// forwards and backwards, so that each product starts with what the last one left in the cache.
class StripedProjection final : public Projection<float> {
 public:
  StripedProjection(const float* weights, int64_t outputs, int64_t inputs, Precision precision)
      : inputs_(inputs),
        width_(round_up(ceil_div(kStripFloats, inputs),
                        simd::kPanelsAtOnce * simd::table().panel_width)) {
    for (int64_t first = 0; first < outputs; first += width_) {
      strips_.emplace_back(Matrix<float>{weights + first * inputs, inputs,
                                         std::min(width_, outputs - first), 1, inputs},
                           nullptr, precision);
    }
  }

  void add_to(Worker& worker, const Rows& rows) const override {
    const MatrixRows x({rows.x, rows.count, inputs_, inputs_});
    const int64_t strips = std::ssize(strips_);
    const double work = std::max<double>(rows.count, 4) * strips * width_ * inputs_ / 8;
    const int threads = std::min<int64_t>(worker.threads_for(work), strips);
    worker.parallel(threads, threads, [&](int64_t share, Worker& helper) {
      const int64_t first = strips * share / threads, last = strips * (share + 1) / threads;
      for (int64_t i = first; i < last; ++i) {
        const int64_t strip = rows.turn % 2 ? first + last - 1 - i : i;
        gemm(helper, x, rows.count, strips_[strip], output_of(rows).at(0, strip * width_));
      }
    });
  }

 private:
  static constexpr int64_t kStripFloats = 32 << 10;

  int64_t inputs_, width_;
  std::vector<PackedWeights> strips_;
};

class DoubleProjection final : public Projection<double> {
 public:
  DoubleProjection(const double* weights, int64_t outputs, int64_t inputs)
      : weights_(weights, weights + outputs * inputs), outputs_(outputs), inputs_(inputs) {}

  void add_to(Worker& worker, const Rows& rows) const override {
    worker.parallel_ranges(rows.count, 1.0 * outputs_ * inputs_, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const double* x = rows.x + row * inputs_;
        for (int64_t output = 0; output < outputs_; ++output) {
          double& y = rows.y[row * rows.y_stride + output];
          y = std::inner_product(x, x + inputs_, weights_.data() + output * inputs_,
                                 rows.bias ? rows.bias[output] : y);
        }
      }
    });
  }

 private:
  std::vector<double> weights_;
  int64_t outputs_, inputs_;
};

}  // namespace

template <class T>
std::unique_ptr<Projection<T>> dense_projection(const T* weights, int64_t outputs, int64_t inputs,
                                                Use use, Precision precision) {
  if constexpr (std::is_same_v<T, double>) {
    return std::make_unique<DoubleProjection>(weights, outputs, inputs);
  } else if (use == Use::kEveryStep) {
    return std::make_unique<StripedProjection>(weights, outputs, inputs, precision);
  } else {
    return std::make_unique<PackedProjection>(weights, outputs, inputs, precision);
  }
}

template std::unique_ptr<Projection<float>> dense_projection(const float*, int64_t, int64_t, Use,
                                                             Precision);
template std::unique_ptr<Projection<double>> dense_projection(const double*, int64_t, int64_t, Use,
                                                              Precision);

}  // namespace epkit
