// Random operators. Numbers are a function of a key and a position, so threads share no generator
// and a seeded result does not depend on how many there are.
#include <atomic>
#include <bit>
#include <cmath>
#include <numbers>

#include "platform/platform.h"
#include "runtime/kernel.h"
#include "simd/table.h"

namespace epkit {
namespace {

// SplitMix64, at any position.
class Stream {
 public:
  explicit Stream(uint64_t key) : key_(key) {}

  uint64_t bits(uint64_t position) const {
    uint64_t z = key_ + (position + 1) * 0x9e3779b97f4a7c15;
    z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9;
    z = (z ^ (z >> 27)) * 0x94d049bb133111eb;
    return z ^ (z >> 31);
  }

  // In [0, 1).
  template <class T>
  T uniform(uint64_t position) const {
    constexpr int kDigits = std::numeric_limits<T>::digits;
    return static_cast<T>(static_cast<int64_t>(bits(position) >> (64 - kDigits))) /
           (int64_t{1} << kDigits);
  }

 private:
  uint64_t key_;
};

// A new stream for each call. With a seed, every session sees the same series of them.
class Source {
 public:
  explicit Source(const Setup& setup) {
    if (setup.has("seed")) {
      keys_ = Stream(Stream(std::bit_cast<uint64_t>(setup.real("seed"))).bits(0));
    }
  }

  Stream next() const {
    if (keys_) {
      return Stream(keys_->bits(calls_.fetch_add(1, std::memory_order_relaxed)));
    }
    // Asked each time, so that forked workers do not repeat one another.
    uint64_t key;
    require(platform::fill_randomly(std::as_writable_bytes(std::span(&key, 1))),
            "the system gives no random seed");
    return Stream(key);
  }

 private:
  std::optional<Stream> keys_;
  mutable std::atomic<uint64_t> calls_ = 0;
};

void apply(simd::Elementary function, const float* x, float* y, int64_t count) {
  simd::table().elementary(function, x, y, count);
}

void apply(simd::Elementary function, const double* x, double* y, int64_t count) {
  std::transform(x, x + count, y, [=](double value) {
    return function == simd::Elementary::kLog   ? std::log(value)
           : function == simd::Elementary::kSin ? std::sin(value)
                                                : std::cos(value);
  });
}

// Like input 0 if there is one, else by the attribute `shape`.
class RandomTensor final : public Kernel {
 public:
  explicit RandomTensor(const Setup& setup)
      : source_(setup),
        normal_(setup.kernel().starts_with("RandomNormal")),
        shape_(setup.shape("shape")),
        offset_(setup.real(normal_ ? "mean" : "low")),
        spread_(normal_ ? setup.real("scale") : setup.real("high") - offset_) {
    if (setup.has("dtype")) {
      dtype_ = setup.dtype("dtype");
    }
  }

  void run(Call& call) const override {
    const Tensor* like = call.optional_input(0);
    const DType dtype = dtype_.value_or(like ? like->dtype() : DType::kFloat);
    const Tensor& y = call.output(0, dtype, like ? like->shape() : shape_);
    dispatch(Floats{}, dtype, [&]<class T>() {
      normal_ ? fill_normal(call.run, y.span<T>()) : fill_uniform(call.run, y.span<T>());
    });
  }

 private:
  template <class T>
  void fill_uniform(Run& run, std::span<T> y) const {
    const Stream stream = source_.next();
    run.parallel_ranges(std::ssize(y), 4, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        y[i] = static_cast<T>(offset_ + spread_ * stream.uniform<T>(i));
      }
    });
  }

  // Box and Muller's method makes two at a time: here, the two halves of a block.
  template <class T>
  void fill_normal(Run& run, std::span<T> y) const {
    constexpr int64_t kHalf = 64;
    const Stream stream = source_.next();
    const int64_t count = std::ssize(y);
    run.parallel_ranges(ceil_div(count, 2 * kHalf), 16 * kHalf, [&](int64_t begin, int64_t end) {
      for (int64_t first = 2 * kHalf * begin; first < 2 * kHalf * end; first += 2 * kHalf) {
        T logs[kHalf], waves[2 * kHalf];
        for (int64_t i = 0; i < kHalf; ++i) {
          logs[i] = static_cast<T>(1 - stream.uniform<double>(first + i));
          waves[i] = 2 * std::numbers::pi_v<T> * stream.uniform<T>(first + kHalf + i);
        }
        apply(simd::Elementary::kLog, logs, logs, kHalf);
        apply(simd::Elementary::kSin, waves, waves + kHalf, kHalf);
        apply(simd::Elementary::kCos, waves, waves, kHalf);
        for (int64_t i = 0; i < std::min(2 * kHalf, count - first); ++i) {
          y[first + i] =
              static_cast<T>(offset_ + spread_ * (std::sqrt(-2 * logs[i % kHalf]) * waves[i]));
        }
      }
    });
  }

  Source source_;
  bool normal_;
  Shape shape_;
  std::optional<DType> dtype_;
  double offset_, spread_;
};

EPKIT_KERNEL(RandomTensor, "RandomNormal", "RandomNormalLike", "RandomUniform",
             "RandomUniformLike");

class Multinomial final : public Kernel {
 public:
  explicit Multinomial(const Setup& setup)
      : source_(setup), samples_(setup.integer("sample_size")), dtype_(setup.dtype("dtype")) {}

  void run(Call& call) const override {
    const Tensor& x = call.input(0);
    require(x.rank() == 2 && x.dim(1) > 0, "expected logits of shape [batch, classes], got ",
            x.shape());
    const Tensor& y = call.output(0, dtype_, {x.dim(0), samples_});
    const int64_t classes = x.dim(1);
    const Scratch<double> totals = call.run.scratch<double>(classes);
    const Stream stream = source_.next();
    for (int64_t row = 0; row < x.dim(0); ++row) {
      dispatch(Floats{}, x.dtype(),
               [&]<class T>() { std::copy_n(x.raw<T>() + row * classes, classes, totals.data()); });
      accumulate(totals.span());
      call.run.poll();
      dispatch(Types<int32_t, int64_t>{}, dtype_, [&]<class T>() {
        call.run.parallel_ranges(samples_, 64, [&](int64_t begin, int64_t end) {
          for (int64_t i = row * samples_ + begin; i < row * samples_ + end; ++i) {
            const double drawn = stream.uniform<double>(i) * totals[classes - 1];
            const double* found = std::upper_bound(totals.data(), &totals[classes - 1], drawn);
            y.raw<T>()[i] = static_cast<T>(found - totals.data());
          }
        });
      });
    }
  }

 private:
  // From logits to the running total of their weights.
  static void accumulate(std::span<double> row) {
    const double greatest = std::ranges::max(row);
    double total = 0;
    for (double& entry : row) {
      entry = total += std::exp(entry - greatest);
    }
    require(total > 0, "a row of logits holds NaN or +infinity, or nothing but -infinity");
  }

  Source source_;
  int64_t samples_;
  DType dtype_;
};

EPKIT_KERNEL(Multinomial, "Multinomial");

}  // namespace
}  // namespace epkit
