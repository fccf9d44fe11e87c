// What classical models do with their raw scores: choose a label, and turn them into probabilities.
#include <cmath>
#include <numbers>

#include "runtime/kernel.h"

namespace epkit {
namespace {

enum class Transform { kNone, kSoftmax, kLogistic, kSoftmaxZero, kProbit };

Transform read_transform(const Setup& setup) {
  return setup.choice<Transform>("post_transform",
                                 {"NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"});
}

// The quantile of the normal distribution: Winitzki's estimate, then Newton's method.
double probit(double p) {
  const double tail = std::min(p, 1 - p);
  if (!(tail > 0)) {
    return tail == 0 ? std::copysign(INFINITY, p - 0.5) : NAN;
  }
  constexpr double kShape = 0.147;
  const double log = std::log(4 * tail * (1 - tail));
  const double middle = 2 / (std::numbers::pi * kShape) + log / 2;
  double z = std::sqrt(std::max(std::sqrt(middle * middle - log / kShape) - middle, 0.0));
  for (int step = 0; step < 3; ++step) {
    z += (std::erfc(z) - 2 * tail) * std::exp(z * z) / (2 * std::numbers::inv_sqrtpi);
  }
  return std::copysign(std::numbers::sqrt2 * z, p - 0.5);
}

template <class T>
void softmax(std::span<T> row, bool skips_zeros) {
  const auto skipped = [&](T score) { return skips_zeros && std::abs(score) <= T{1e-7}; };
  T greatest = -INFINITY, sum = 0;
  for (T score : row) {
    greatest = skipped(score) ? greatest : std::max(greatest, score);
  }
  for (T& score : row) {
    sum += score = skipped(score) ? 0 : std::exp(score - greatest);
  }
  for (T& score : row) {
    score = sum == 0 ? T{1} / row.size() : score / sum;
  }
}

template <class T>
void apply(Transform transform, std::span<T> row) {
  if (transform == Transform::kSoftmax || transform == Transform::kSoftmaxZero) {
    softmax(row, transform == Transform::kSoftmaxZero);
  } else if (transform != Transform::kNone) {
    for (T& score : row) {
      score = transform == Transform::kLogistic ? 1 / (1 + std::exp(-score)) : probit(score);
    }
  }
}

const Tensor& score_matrix(const Call& call) {
  const Tensor& scores = call.input(0);
  require(scores.rank() == 2 && scores.dim(1) > 0, "expected rows of scores, got ", scores.shape());
  return scores;
}

class TransformScores final : public Kernel {
 public:
  explicit TransformScores(const Setup& setup) : transform_(read_transform(setup)) {}

  void run(Call& call) const override {
    const Tensor& x = score_matrix(call);
    const Tensor& y = call.output_reusing(0, x.dtype(), x.shape(), {0});
    y.copy_from(x);
    const int64_t width = x.dim(1);
    dispatch(Floats{}, x.dtype(), [&]<class T>() {
      call.run.parallel_ranges(x.dim(0), 16.0 * width, [&](int64_t begin, int64_t end) {
        for (int64_t row = begin; row < end; ++row) {
          apply(transform_, y.span<T>().subspan(row * width, width));
        }
      });
    });
  }

 private:
  Transform transform_;
};

EPKIT_KERNEL(TransformScores, "TransformScores");

// From a binary model's one score to those of both classes, which add up to `total`.
class PairScores final : public Kernel {
 public:
  explicit PairScores(const Setup& setup) : total_(static_cast<float>(setup.real("total"))) {}

  void run(Call& call) const override {
    const Tensor& x = score_matrix(call);
    require(x.dim(1) == 1, "expected one score per row, got ", x.shape());
    float* y = call.output(0, DType::kFloat, {x.dim(0), 2}).raw<float>();
    for (float score : x.span<float>()) {
      *y++ = total_ - score;
      *y++ = score;
    }
  }

 private:
  float total_;
};

EPKIT_KERNEL(PairScores, "PairScores");

// Per row, the label of the first greatest score. Labels are int64 or strings.
void best_label(Call& call) {
  const Tensor& x = score_matrix(call);
  const Tensor& labels = call.input(1);
  const int64_t width = x.dim(1);
  require(labels.count() == width && size_of(labels.dtype()) == 8, "there are ", labels.count(),
          " labels for ", width, " scores");
  uint64_t* y = call.output(0, labels.dtype(), {x.dim(0)}).raw<uint64_t>();
  const float* scores = x.data<float>();
  for (int64_t row = 0; row < x.dim(0); ++row, scores += width) {
    int64_t best = 0;
    for (int64_t i = 1; i < width; ++i) {
      best = scores[i] > scores[best] ? i : best;
    }
    y[row] = labels.raw<uint64_t>()[best];
  }
}

EPKIT_FUNCTION(best_label, "BestLabel");

}  // namespace
}  // namespace epkit
