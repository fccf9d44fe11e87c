// The stages of a support vector machine, with the conventions of libsvm.
#include <cmath>
#include <numeric>

#include "kernels/primitives/gemm.h"
#include "runtime/kernel.h"

namespace epkit {
namespace {

// The kernel function between each row and each support vector.
class SupportKernel final : public Kernel {
 public:
  explicit SupportKernel(const Setup& setup)
      : kind_(setup.choice<Kind>("kernel_type", {"LINEAR", "POLY", "RBF", "SIGMOID"})),
        gamma_(static_cast<float>(setup.real("gamma"))),
        offset_(static_cast<float>(setup.real("offset"))),
        degree_(static_cast<float>(setup.real("degree"))) {}

  // Input 1 has a column per vector.
  void run(Call& call) const override {
    const Tensor& x = call.input(0);
    const Tensor& vectors = call.input(1);
    const int64_t rows = x.dim(0), features = vectors.dim(0), count = vectors.dim(1);
    require(x.shape() == Shape{rows, features}, "expected rows of ", features,
            " features, got the shape ", x.shape());
    const Matrix<float> a{x.data<float>(), rows, features, features};
    const Matrix<float> b{vectors.data<float>(), features, count, count};
    float* y = call.output(0, DType::kFloat, {rows, count}).raw<float>();
    if (kind_ != Kind::kRadial) {
      multiply(call.run, a, b, y, count);
    }
    const double work = count * (kind_ == Kind::kRadial ? features / 2.0 + 2 : 4);
    call.run.parallel_ranges(rows, work, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        if (kind_ == Kind::kRadial) {
          square_distances(a.data + row * features, b, y + row * count);
        }
        finish(y + row * count, count);
      }
    });
  }

 private:
  enum class Kind { kLinear, kPolynomial, kRadial, kSigmoid };

  // Computed directly: using a matrix product would lose precision on features far from zero.
  static void square_distances(const float* x, const Matrix<float>& vectors, float* __restrict y) {
    std::fill_n(y, vectors.columns, 0.0f);
    for (int64_t feature = 0; feature < vectors.rows; ++feature) {
      const float* others = vectors.data + feature * vectors.columns;
      for (int64_t i = 0; i < vectors.columns; ++i) {
        y[i] += (x[feature] - others[i]) * (x[feature] - others[i]);
      }
    }
  }

  void finish(float* y, int64_t count) const {
    using Function = simd::Activation::Kind;
    if (kind_ == Kind::kLinear) {
      return;
    }
    const float factor = kind_ == Kind::kRadial ? -gamma_ : gamma_;
    const float offset = kind_ == Kind::kRadial ? 0 : offset_;
    std::transform(y, y + count, y, [=](float x) { return factor * x + offset; });
    if (kind_ != Kind::kPolynomial) {
      simd::table().activate({kind_ == Kind::kRadial ? Function::kExp : Function::kTanh}, y, y,
                             count);
    } else if (degree_ == 2 || degree_ == 3) {
      std::transform(y, y + count, y,
                     [cube = degree_ == 3](float x) { return x * x * (cube ? x : 1); });
    } else {
      std::transform(y, y + count, y, [&](float x) { return std::pow(x, degree_); });
    }
  }

  Kind kind_;
  float gamma_, offset_, degree_;
};

EPKIT_KERNEL(SupportKernel, "SupportKernel");

// One against one: from kernel values to a decision per pair of classes, and each class's votes.
class PairDecisions final : public Kernel {
 public:
  explicit PairDecisions(const Setup& setup)
      : starts_(setup.integers("starts")),
        coefficients_(setup.reals("coefficients")),
        offsets_(setup.reals("rho")),
        classes_(std::ssize(starts_) - 1) {
    require(classes_ >= 2 && starts_[0] == 0 && std::ranges::is_sorted(starts_),
            "vectors_per_class must count the vectors of two or more classes");
    require(std::ssize(coefficients_) == checked_mul(classes_ - 1, starts_.back()) &&
                std::ssize(offsets_) == classes_ * (classes_ - 1) / 2,
            "the coefficients or rho do not fit ", classes_, " classes with ", starts_.back(),
            " support vectors");
  }

  void run(Call& call) const override {
    const Tensor& x = call.input(0);
    const int64_t rows = x.dim(0), vectors = starts_.back(), pairs = std::ssize(offsets_);
    require(x.shape() == Shape{rows, vectors}, "expected a value per support vector");
    float* decisions = call.output(0, DType::kFloat, {rows, pairs}).raw<float>();
    float* votes = call.output(1, DType::kFloat, {rows, classes_}).raw<float>();
    call.run.parallel_ranges(rows, 1.0 * vectors * classes_, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        decide(x.data<float>() + row * vectors, decisions + row * pairs, votes + row * classes_);
      }
    });
  }

 private:
  void decide(const float* values, float* decisions, float* votes) const {
    const auto support = [&](int64_t owner, int64_t row) {
      return std::transform_reduce(values + starts_[owner], values + starts_[owner + 1],
                                   coefficients_.data() + row * starts_.back() + starts_[owner],
                                   0.0);
    };
    std::fill_n(votes, classes_, 0.0f);
    for (int64_t i = 0, pair = 0; i < classes_; ++i) {
      for (int64_t j = i + 1; j < classes_; ++j, ++pair) {
        const double decision = support(i, j - 1) + support(j, i) + offsets_[pair];
        decisions[pair] = static_cast<float>(decision);
        ++votes[decision > 0 ? i : j];
      }
    }
  }

  std::vector<int64_t> starts_;
  std::vector<double> coefficients_, offsets_;
  int64_t classes_;
};

EPKIT_KERNEL(PairDecisions, "PairDecisions");

// From the decisions to a probability per class: Platt's scaling for each pair, and then the second
// method of Wu, Lin and Weng, which minimises p' Q p.
class PairProbabilities final : public Kernel {
 public:
  explicit PairProbabilities(const Setup& setup)
      : slopes_(setup.reals("prob_a")),
        offsets_(setup.reals("prob_b")),
        classes_(setup.integer("classes")) {
    require(classes_ >= 2 && std::ssize(slopes_) == checked_mul(classes_, classes_ - 1) / 2 &&
                offsets_.size() == slopes_.size(),
            "prob_a and prob_b need one number per pair of classes");
  }

  void run(Call& call) const override {
    const Tensor& x = call.input(0);
    const int64_t rows = x.dim(0), pairs = std::ssize(slopes_), size = classes_ * (classes_ + 2);
    require(x.shape() == Shape{rows, pairs}, "expected a decision per pair of classes");
    float* y = call.output(0, DType::kFloat, {rows, classes_}).raw<float>();
    const int threads = call.run.threads_for(32.0 * rows * size);
    call.run.parallel(rows, threads, [&](int64_t row, Worker& worker) {
      const Scratch<double> q = quadratic(worker, x.data<float>() + row * pairs);
      std::ranges::copy(minimum(worker, q.span()).span(), y + row * classes_);
    });
  }

 private:
  Scratch<double> quadratic(Worker& worker, const float* decisions) const {
    constexpr double kLeast = 1e-7;
    const Scratch<double> q = worker.scratch<double>(classes_ * classes_);
    std::ranges::fill(q.span(), 0.0);
    for (int64_t i = 0, pair = 0; i < classes_; ++i) {
      for (int64_t j = i + 1; j < classes_; ++j, ++pair) {
        const double odds = std::exp(decisions[pair] * slopes_[pair] + offsets_[pair]);
        const double wins = std::clamp(1 / (1 + odds), kLeast, 1 - kLeast), loses = 1 - wins;
        q[i * classes_ + i] += loses * loses;
        q[j * classes_ + j] += wins * wins;
        q[i * classes_ + j] = q[j * classes_ + i] = -wins * loses;
      }
    }
    return q;
  }

  // Stops where libsvm does, since models were calibrated with that.
  Scratch<double> minimum(Worker& worker, std::span<const double> q) const {
    const Scratch<double> probabilities = worker.scratch<double>(classes_);
    const Scratch<double> slopes = worker.scratch<double>(classes_);
    double* const p = probabilities.data();
    double* const slope = slopes.data();
    std::fill_n(p, classes_, 1.0 / classes_);
    for (int64_t round = 0; round < std::max<int64_t>(100, classes_); ++round) {
      for (int64_t i = 0; i < classes_; ++i) {
        slope[i] = std::inner_product(p, p + classes_, &q[i * classes_], 0.0);
      }
      double value = std::inner_product(p, p + classes_, slope, 0.0);
      const auto steep = [&](double s) { return std::abs(s - value) >= 0.005 / classes_; };
      if (std::none_of(slope, slope + classes_, steep)) {
        break;
      }
      for (int64_t i = 0; i < classes_; ++i) {
        const double* row = &q[i * classes_];
        const double change = (value - slope[i]) / row[i], shrink = 1 / (1 + change);
        p[i] += change;
        value = (value + change * (change * row[i] + 2 * slope[i])) * shrink * shrink;
        for (int64_t j = 0; j < classes_; ++j) {
          slope[j] = (slope[j] + change * row[j]) * shrink;
          p[j] *= shrink;
        }
      }
    }
    return probabilities;
  }

  std::vector<double> slopes_, offsets_;
  int64_t classes_;
};

EPKIT_KERNEL(PairProbabilities, "PairProbabilities");

}  // namespace
}  // namespace epkit
