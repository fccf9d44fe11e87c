// The one engine of the three tree ensemble operators: rows in, raw scores out.
#include "kernels/classical/trees.h"
#include "runtime/kernel.h"

namespace epkit {
namespace {

enum class Aggregate { kSum, kAverage, kMin, kMax };

// What the leaves add to the scores. Each votes for the same number of consecutive targets: one in
// a boosted model, all in a random forest.
class Votes {
 public:
  explicit Votes(const Setup& setup)
      : aggregate_(setup.choice<Aggregate>("aggregate", {"SUM", "AVERAGE", "MIN", "MAX"})),
        targets_(setup.integer("targets")),
        base_(setup.reals("base")) {
    const std::span leaves = setup.tensor("vote_leaves").span<int64_t>();
    const std::span targets = setup.tensor("vote_targets").span<int64_t>();
    const std::span weights = setup.tensor("vote_weights").span<double>();
    require(leaves.size() == targets.size() && leaves.size() == weights.size(),
            "the attributes of the leaves differ in length");
    require(targets_ > 0 && targets_ <= INT32_MAX, "there cannot be ", targets_, " targets");
    require(base_.empty() || std::ssize(base_) == targets_, "expected ", targets_,
            " base values, got ", base_.size());
    first_.assign(setup.integer("leaves"), static_cast<int32_t>(targets_));
    for (size_t vote = 0; vote < leaves.size(); ++vote) {
      require(targets[vote] >= 0 && targets[vote] < targets_, "a leaf votes for target ",
              targets[vote], " of ", targets_);
      int32_t& first = first_.at(leaves[vote]);
      first = std::min(first, static_cast<int32_t>(targets[vote]));
    }
    for (size_t vote = 0; vote < leaves.size(); ++vote) {
      width_ = std::max(width_, targets[vote] - first_[leaves[vote]] + 1);
    }
    for (int32_t& first : first_) {
      first = std::min(first, static_cast<int32_t>(targets_ - width_));
    }
    check_allocation(checked_mul(leaf_count() * sizeof(double), width_));
    weights_.assign(leaf_count() * width_, neutral());
    for (size_t vote = 0; vote < leaves.size(); ++vote) {
      double& weight = weights_[leaves[vote] * width_ + targets[vote] - first_[leaves[vote]]];
      weight = combined(weight, weights[vote]);
    }
  }

  int64_t leaf_count() const { return std::ssize(first_); }
  int64_t targets() const { return targets_; }
  double neutral() const {
    return aggregate_ == Aggregate::kMin ? INFINITY : aggregate_ == Aggregate::kMax ? -INFINITY : 0;
  }

  // Successive leaves go to scores that are `step` apart.
  template <class Key>
  void add(const Key* leaves, int64_t count, double* __restrict scores, int64_t step) const {
    const auto add_each = [&](int64_t width, auto combine) {
      for (int64_t i = 0; i < count; ++i) {
        double* score = scores + i * step + (width == targets_ ? 0 : first_[leaves[i]]);
        const double* weights = &weights_[leaves[i] * width];
        for (int64_t target = 0; target < width; ++target) {
          score[target] = combine(score[target], weights[target]);
        }
      }
    };
    if (neutral() != 0) {
      add_each(width_, [&](double a, double b) { return combined(a, b); });
    } else if (width_ == 1) {
      add_each(1, std::plus{});
    } else {
      add_each(width_, std::plus{});
    }
  }

  double finished(double score, int64_t target, int64_t trees) const {
    if (score == neutral()) {  // Nothing voted.
      score = 0;
    } else if (aggregate_ == Aggregate::kAverage) {
      score /= trees;
    }
    return base_.empty() ? score : score + base_[target];
  }

 private:
  double combined(double a, double b) const {
    return aggregate_ == Aggregate::kMin   ? std::min(a, b)
           : aggregate_ == Aggregate::kMax ? std::max(a, b)
                                           : a + b;
  }

  Aggregate aggregate_;
  int64_t targets_, width_ = 1;
  std::vector<double> base_, weights_;
  std::vector<int32_t> first_;
};

template <class Real>
class Forest final : public Kernel {
  using Key = typename Trees<Real>::Key;
  static constexpr int kWalks = Trees<Real>::kWalks;
  // A block of rows passes through one tree at a time, while both stay in the first-level cache.
  static constexpr int64_t kMaxBlockRows = 128;
  static constexpr int64_t kMaxBlockKeys = 64 << 10;
  static constexpr double kWorkPerWalk = 16;

 public:
  explicit Forest(const Setup& setup) : votes_(setup), trees_(setup, votes_.leaf_count()) {}

  void run(Call& call) const override {
    const Tensor& x = call.input(0);
    require(x.rank() == 2 && x.dim(1) >= trees_.features, "the trees need rows of at least ",
            trees_.features, " features, got the shape ", x.shape());
    const int64_t rows = x.dim(0), width = x.dim(1), targets = votes_.targets();
    const Real* features = x.data<Real>();
    Real* y = call.output(0, x.dtype(), {rows, targets}).template raw<Real>();

    const int threads = call.run.threads_for(kWorkPerWalk * rows * trees_.count);
    const int64_t groups = std::clamp<int64_t>(
        std::min(ceil_div(rows, kWalks * threads), kMaxBlockKeys / trees_.keys_per_group()), 1,
        kMaxBlockRows / kWalks);
    const int64_t block = groups * kWalks;
    call.run.parallel(ceil_div(rows, block), threads, [&](int64_t task, Worker& worker) {
      const int64_t first = task * block;
      predict(worker, features + first * width, std::min(block, rows - first), width,
              y + first * targets);
    });
  }

 private:
  // Trees vote in the same order on either path, so a row's result does not depend on its batch.
  void predict(Worker& worker, const Real* x, int64_t rows, int64_t width, Real* y) const {
    const int64_t targets = votes_.targets(), grouped = rows / kWalks * kWalks;
    const Scratch<Key> keys = worker.scratch<Key>(ceil_div(rows, kWalks) * trees_.keys_per_group());
    const Scratch<double> scores = worker.scratch<double>(rows * targets);
    const auto keys_of = [&](int64_t row) {
      return keys.data() + row / kWalks * trees_.keys_per_group() + row % kWalks;
    };
    for (int64_t row = 0; row < rows; ++row) {
      trees_.encode(x + row * width, keys_of(row));
    }
    std::ranges::fill(scores.span(), votes_.neutral());
    Key leaves[kMaxBlockRows];
    for (int64_t tree = 0; tree < trees_.count && grouped > 0; ++tree) {
      for (int64_t row = 0; row < grouped; row += kWalks) {
        walk<true>(tree, keys_of(row), leaves + row);
      }
      votes_.add(leaves, grouped, scores.data(), targets);
    }
    for (int64_t row = grouped; row < rows; ++row) {
      for (int64_t tree = 0; tree < trees_.count; tree += kWalks) {
        walk<false>(tree, keys_of(row), leaves);
        votes_.add(leaves, std::min<int64_t>(kWalks, trees_.count - tree), &scores[row * targets],
                   0);
      }
    }
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t target = 0; target < targets; ++target) {
        *y++ = static_cast<Real>(
            votes_.finished(scores[row * targets + target], target, trees_.count));
      }
    }
  }

  // Not inlined, since the tree walks need every register.
  template <bool kManyRows>
  [[gnu::noinline]] void walk(int64_t tree, const Key* keys, Key* leaves) const {
    trees_.template walk<kManyRows>(&trees_.roots[tree], keys, leaves);
  }

  Votes votes_;
  Trees<Real> trees_;
};

EPKIT_KERNEL(Forest<float>, "Forest");
EPKIT_KERNEL(Forest<double>, "ForestOfDoubles");

}  // namespace
}  // namespace epkit
