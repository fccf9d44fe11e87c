// Operators that make a tensor from a few numbers.
#include <cstring>

#include "kernels/primitives/axis.h"
#include "kernels/primitives/convert.h"
#include "kernels/primitives/scalar.h"
#include "runtime/kernel.h"

namespace epkit {
namespace {

class ConstantOfShape final : public Kernel {
 public:
  explicit ConstantOfShape(const Setup& setup) {
    if (setup.has("value")) {
      const Tensor& value = setup.tensor("value");
      require(value.count() == 1, "the value must be one element, not ", value.shape());
      require(value.dtype() != DType::kString, "the value cannot be a string");
      dtype_ = value.dtype();
      std::memcpy(element_, value.raw(), value.bytes());
    }
  }

  void run(Call& call) const override {
    fill(call.run, call.output(0, dtype_, call.input(0).to_shape()),
         Tensor::borrow(dtype_, {}, element_));
  }

 private:
  DType dtype_ = DType::kFloat;
  uint64_t element_[2] = {};
};

template <class T>
int64_t range_length(T start, T limit, T delta) {
  require(delta != 0, "the step of a range is zero");
  if constexpr (std::is_floating_point_v<T>) {
    const double length = std::ceil((static_cast<double>(limit) - start) / delta);
    require(!std::isnan(length), "a range from ", start, " to ", limit, " by ", delta,
            " has no length");
    return std::max<int64_t>(truncate_to<int64_t>(length), 0);
  } else {
    if (delta > 0 ? limit <= start : limit >= start) {
      return 0;
    }
    const auto distance = [](uint64_t low, uint64_t high) { return high - low; };
    const uint64_t span = delta > 0 ? distance(start, limit) : distance(limit, start);
    const uint64_t step = delta > 0 ? distance(0, delta) : distance(delta, 0);
    return std::min<uint64_t>((span - 1) / step + 1, INT64_MAX);
  }
}

void range(Call& call) {
  const DType dtype = call.input(0).dtype();
  dispatch(Floats::With<int16_t, int32_t, int64_t>{}, dtype, [&]<class T>() {
    using Wide = std::conditional_t<std::is_floating_point_v<T>, double, int64_t>;
    const auto scalar = [&](int index) -> Wide {
      const Tensor& input = call.input(index);
      require(input.count() == 1, "expected a single number, got the shape ", input.shape());
      return *input.data<T>();
    };
    const Wide start = scalar(0);
    const Wide delta = scalar(2);
    const int64_t length = range_length(start, scalar(1), delta);
    T* y = call.output(0, dtype, {length}).raw<T>();
    call.run.parallel_ranges(length, 1, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        y[i] = static_cast<T>(start + i * delta);
      }
    });
  });
}

class EyeLike final : public Kernel {
 public:
  explicit EyeLike(const Setup& setup)
      : dtype_(setup.has("dtype") ? setup.dtype("dtype") : DType::kUndefined),
        diagonal_(setup.integer("k")) {}

  void run(Call& call) const override {
    const Tensor& x = call.input(0);
    require(x.rank() == 2, "expected a matrix, got the shape ", x.shape());
    const int64_t rows = x.shape()[0];
    const int64_t columns = x.shape()[1];
    const Tensor eye = call.run.temporary(DType::kBool, x.shape());
    eye.fill_zero();
    const int64_t k = std::clamp(diagonal_, -rows, columns);
    for (int64_t row = std::max<int64_t>(-k, 0); row < std::min(rows, columns - k); ++row) {
      eye.raw<Truth>()[row * columns + row + k] = 1;
    }
    const DType dtype = dtype_ == DType::kUndefined ? x.dtype() : dtype_;
    convert(call.run, eye, call.output(0, dtype, x.shape()));
  }

 private:
  DType dtype_;
  int64_t diagonal_;
};

class OneHot final : public Kernel {
 public:
  explicit OneHot(const Setup& setup)
      : axis_(setup.integer("axis")), counts_from_back_(setup.integer("version") >= 11) {}

  void run(Call& call) const override {
    const Tensor indices = converted(call.run, call.input(0), DType::kInt64);
    const int64_t depth = converted(call.run, call.input(1), DType::kInt64).to_integer();
    const Tensor& values = call.input(2);
    require(depth >= 0, "the depth ", depth, " is negative");
    require(values.count() == 2, "expected an off and an on value, got the shape ", values.shape());
    const int axis = normalize_axis(axis_, indices.rank() + 1);
    Shape shape = indices.shape();
    shape.insert(axis, depth);
    const Tensor& y = call.output(0, values.dtype(), shape);
    fill(call.run, y, values.window(0, {}));
    const int64_t inner = AroundAxis(shape, axis).inner;
    const int64_t size = size_of(values.dtype());
    for (int64_t i = 0; i < indices.count(); ++i) {
      int64_t hot = indices.raw<int64_t>()[i];
      hot += hot < 0 && counts_from_back_ ? depth : 0;
      if (hot >= 0 && hot < depth) {
        const int64_t at = (i / inner * depth + hot) * inner + i % inner;
        std::memcpy(y.raw() + at * size, values.raw() + size, size);
      }
    }
  }

 private:
  int64_t axis_;
  bool counts_from_back_;
};

EPKIT_KERNEL(ConstantOfShape, "ConstantOfShape");
EPKIT_FUNCTION(range, "Range");
EPKIT_KERNEL(EyeLike, "EyeLike");
EPKIT_KERNEL(OneHot, "OneHot");

}  // namespace
}  // namespace epkit
