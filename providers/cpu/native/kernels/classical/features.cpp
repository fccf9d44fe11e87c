// Preparing rows of features.
#include <cmath>

#include "kernels/primitives/strided_copy.h"
#include "runtime/kernel.h"

namespace epkit {
namespace {

// A vector is one row. With more axes, the first counts the rows and the rest are features.
Shape as_rows(const Shape& shape) {
  const int first = shape.rank() > 1 ? 1 : 0;
  return {shape.count(0, first), shape.count(first, shape.rank())};
}

struct AsRows final : Kernel {
  void run(Call& call) const override {
    call.set_output(0, call.input(0).reshaped(as_rows(call.input(0).shape())));
  }
  bool is_view() const override { return true; }
};

EPKIT_KERNEL(AsRows, "AsRows");

void extract_features(Call& call) {
  const Tensor& x = call.input(0);
  const std::span wanted = call.input(1).span<int64_t>();
  const int64_t width = x.dim(-1), count = std::ssize(wanted);
  for (int64_t index : wanted) {
    require(index >= 0 && index < width, "feature ", index, " is out of range for ", x.shape());
  }
  Shape shape = x.rank() == 1 ? Shape{1, width} : x.shape();
  shape.back() = count;
  const Tensor& y = call.output(0, x.dtype(), shape);
  dispatch_by_size(x.dtype(), [&]<class T>() {
    call.run.parallel_ranges(count ? y.count() / count : 0, count, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        std::ranges::transform(wanted, y.raw<T>() + row * count,
                               [&](int64_t index) { return x.raw<T>()[row * width + index]; });
      }
    });
  });
}

EPKIT_FUNCTION(extract_features, "ArrayFeatureExtractor");

// Joins float inputs side by side, each cut or padded to its stated width.
class FeatureVectorizer final : public Kernel {
 public:
  explicit FeatureVectorizer(const Setup& setup) : widths_(setup.integers("inputdimensions")) {
    require(std::ssize(widths_) == setup.input_count(), "there are ", widths_.size(),
            " input dimensions for ", setup.input_count(), " inputs");
    for (int64_t width : widths_) {
      require(width >= 0, "the input dimension ", width, " is negative");
      total_ = checked_add(total_, width);
    }
  }

  void run(Call& call) const override {
    const int64_t rows = as_rows(call.input(0).shape())[0];
    const Tensor& y = call.output(0, DType::kFloat, {rows, total_});
    y.fill_zero();
    int64_t column = 0;
    for (int i = 0; i < call.input_count(); column += widths_[i++]) {
      const Shape shape = as_rows(call.input(i).shape());
      require(shape[0] == rows, "input ", i, " has ", shape[0], " rows, not ", rows);
      strided_copy(call.run, {rows, std::min(shape[1], widths_[i])}, {call.input(i), {shape[1], 1}},
                   {y, {total_, 1}, column});
    }
  }

 private:
  std::vector<int64_t> widths_;
  int64_t total_ = 0;
};

EPKIT_KERNEL(FeatureVectorizer, "FeatureVectorizer");

class Normalizer final : public Kernel {
 public:
  explicit Normalizer(const Setup& setup)
      : norm_(setup.choice<Norm>("norm", {"MAX", "L1", "L2"})) {}

  void run(Call& call) const override {
    const Tensor& x = call.input(0);
    const Shape shape = as_rows(x.shape());
    const float* source = x.data<float>();
    float* y = call.output_reusing(0, DType::kFloat, x.shape(), {0}).raw<float>();
    const int64_t width = shape[1];
    call.run.parallel_ranges(width ? shape[0] : 0, 4.0 * width, [&](int64_t begin, int64_t end) {
      for (int64_t first = begin * width; first < end * width; first += width) {
        const float norm = norm_of({source + first, source + first + width});
        std::transform(source + first, source + first + width, y + first,
                       [divisor = norm == 0 ? 1 : norm](float value) { return value / divisor; });
      }
    });
  }

 private:
  enum class Norm { kMax, kL1, kL2 };

  // ONNX's MAX is the greatest value, not the greatest magnitude.
  float norm_of(std::span<const float> row) const {
    if (norm_ == Norm::kMax) {
      return std::ranges::max(row);
    }
    double sum = 0;
    for (double value : row) {
      sum += norm_ == Norm::kL1 ? std::abs(value) : value * value;
    }
    return static_cast<float>(norm_ == Norm::kL1 ? sum : std::sqrt(sum));
  }

  Norm norm_;
};

EPKIT_KERNEL(Normalizer, "Normalizer");

}  // namespace
}  // namespace epkit
