// Operators that read or change a shape, and touch no element.
#include "kernels/primitives/axis.h"
#include "runtime/kernel.h"

namespace epkit {
namespace {

class View : public Kernel {
 public:
  void run(Call& call) const final {
    const Tensor& x = call.input(0);
    call.set_output(0, x.reshaped(new_shape(x, call)));
  }

  bool is_view() const final { return true; }

 private:
  virtual Shape new_shape(const Tensor& x, const Call& call) const = 0;
};

class Reshape final : public View {
 public:
  explicit Reshape(const Setup& setup) : allow_zero_(setup.flag("allowzero")) {}

 private:
  Shape new_shape(const Tensor& x, const Call& call) const override {
    const Shape asked = call.input(1).to_shape();
    Shape shape = asked;
    int open_axis = -1;
    for (int axis = 0; axis < shape.rank(); ++axis) {
      if (shape[axis] == -1) {
        require(open_axis < 0, "the shape ", asked, " has more than one -1");
        open_axis = axis;
        shape[axis] = 1;
      } else if (shape[axis] == 0 && !allow_zero_) {
        require(axis < x.rank(), "the shape ", asked, " keeps a size that ", x.shape(), " lacks");
        shape[axis] = x.shape()[axis];
      }
    }
    if (open_axis >= 0) {
      const int64_t others = shape.count();
      require(others > 0 && x.count() % others == 0, "cannot reshape ", x.shape(), " to ", asked);
      shape[open_axis] = x.count() / others;
    }
    return shape;
  }

  bool allow_zero_;
};

class Flatten final : public View {
 public:
  explicit Flatten(const Setup& setup) : axis_(setup.integer("axis")) {}

 private:
  Shape new_shape(const Tensor& x, const Call&) const override {
    const int axis = axis_ == x.rank() ? x.rank() : normalize_axis(axis_, x.rank());
    return {x.shape().count(0, axis), x.shape().count(axis, x.rank())};
  }

  int64_t axis_;
};

class Squeeze final : public View {
  Shape new_shape(const Tensor& x, const Call& call) const override {
    const Tensor* axes = call.optional_input(1);
    uint32_t listed = 0;  // An empty list means the same as none, and an axis may be repeated.
    for (int64_t axis : axes ? axes->to_shape() : Shape()) {
      listed |= 1u << normalize_axis(axis, x.rank());
    }
    Shape shape;
    for (int axis = 0; axis < x.rank(); ++axis) {
      const int64_t size = x.shape()[axis];
      if (listed ? listed >> axis & 1 : size == 1) {
        require(size == 1, "cannot squeeze axis ", axis, " of ", x.shape());
      } else {
        shape.push_back(size);
      }
    }
    return shape;
  }
};

class Unsqueeze final : public View {
  Shape new_shape(const Tensor& x, const Call& call) const override {
    const Shape axes = call.input(1).to_shape();
    Shape shape = Shape::filled(x.rank() + axes.rank(), 1);
    const uint32_t inserted = axis_mask(axes, shape.rank());
    for (int axis = 0, from = 0; axis < shape.rank(); ++axis) {
      if (!(inserted >> axis & 1)) {
        shape[axis] = x.shape()[from++];
      }
    }
    return shape;
  }
};

// Passes on a value of any kind.
class Identity final : public Kernel {
 public:
  void run(Call& call) const override { call.set_output(0, call.take(0)); }
  bool is_view() const override { return true; }
};

class ShapeOf final : public Kernel {
 public:
  explicit ShapeOf(const Setup& setup)
      : start_(setup.integer("start")), end_(setup.has("end") ? setup.integer("end") : kMaxRank) {}

  void run(Call& call) const override {
    const Shape& shape = call.input(0).shape();
    const auto clamped = [&](int64_t axis) {
      return std::clamp<int64_t>(axis < 0 ? axis + shape.rank() : axis, 0, shape.rank());
    };
    const int64_t count = std::max<int64_t>(clamped(end_) - clamped(start_), 0);
    std::copy_n(shape.begin() + clamped(start_), count,
                call.output(0, DType::kInt64, {count}).raw<int64_t>());
  }

  bool reads_elements() const override { return false; }

 private:
  int64_t start_, end_;
};

void size(Call& call) {
  *call.output(0, DType::kInt64, {}).raw<int64_t>() = call.input(0).count();
}

EPKIT_KERNEL(Reshape, "Reshape");
EPKIT_KERNEL(Flatten, "Flatten");
EPKIT_KERNEL(Squeeze, "Squeeze");
EPKIT_KERNEL(Unsqueeze, "Unsqueeze");
EPKIT_KERNEL(Identity, "Identity");
EPKIT_KERNEL(ShapeOf, "Shape");
EPKIT_FUNCTION(size, "Size");

}  // namespace
}  // namespace epkit
