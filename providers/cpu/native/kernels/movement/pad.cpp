#include <numeric>

#include "kernels/movement/outputs.h"
#include "kernels/primitives/strided_copy.h"

namespace epkit {
namespace {

enum class Mode { kConstant, kReflect, kEdge, kWrap };

// Where the input lands in the output, once negative pads have cropped it.
struct Placement {
  Placement(const Shape& input, const Shape& before, const Shape& after)
      : shape(input), kept(input), source_start(input), start(input) {
    for (int axis = 0; axis < input.rank(); ++axis) {
      shape[axis] = checked_add(checked_add(input[axis], before[axis]), after[axis]);
      require(shape[axis] >= 0, "the pads ", before, " and ", after, " remove more than ", input);
      source_start[axis] = -std::clamp<int64_t>(before[axis], -input[axis], 0);
      start[axis] = std::clamp<int64_t>(before[axis], 0, shape[axis]);
      kept[axis] = std::min(input[axis] - source_start[axis], shape[axis] - start[axis]);
    }
  }

  Shape shape, kept, source_start, start;
};

int64_t dot(const Shape& position, const Shape& strides) {
  return std::inner_product(position.begin(), position.end(), strides.begin(), int64_t{0});
}

// Grows the finished block of the output along one axis.
class Border {
 public:
  // `block` and `offset` describe what is finished, with the start along `axis` left out.
  Border(Run& run, const Tensor& y, int axis, const Shape& block, int64_t offset)
      : run_(run),
        y_(y),
        strides_(y.shape().strides()),
        block_(block),
        axis_(axis),
        offset_(offset) {}

  // Fills `count` slices next to the slice `edge`, going in `direction`, which is 1 or -1.
  void grow(Mode mode, const Tensor& value, int64_t edge, int64_t direction, int64_t count) const {
    const int64_t size = block_[axis_];
    // Each copy can read what earlier ones filled, so long borders take few copies.
    for (int64_t done = 0, length; done < count; done += length) {
      const int64_t last = edge + direction * done;
      const bool repeats = mode == Mode::kConstant || mode == Mode::kEdge || size == 1;
      length = repeats ? count : std::min(count - done, size + done - (mode == Mode::kReflect));
      const int64_t first = direction > 0 ? last + 1 : last - length;
      const Shape shape = with_size(block_, axis_, length);
      if (mode == Mode::kConstant) {
        strided_copy(run_, shape, {value, Shape::filled(shape.rank(), 0)}, slices(first, 1));
      } else if (repeats) {
        strided_copy(run_, shape, slices(edge, 0), slices(first, 1));
      } else if (mode == Mode::kReflect) {
        strided_copy(run_, shape, slices(2 * last - first, -1), slices(first, 1));
      } else {
        strided_copy(run_, shape, slices(first - direction * (size + done), 1), slices(first, 1));
      }
    }
  }

 private:
  Strided slices(int64_t first, int64_t step) const {
    const int64_t stride = strides_[axis_];
    return {y_, with_size(strides_, axis_, step * stride), offset_ + first * stride};
  }

  Run& run_;
  const Tensor& y_;
  Shape strides_, block_;
  int axis_;
  int64_t offset_;
};

Placement read_placement(const Call& call) {
  const Shape& shape = call.input(0).shape();
  const Tensor& pads = call.input(1);
  Shape axes = shape;
  if (const Tensor* listed = call.optional_input(3)) {
    axes = listed->to_shape();
    axis_mask(axes, shape.rank());
  } else {
    std::iota(axes.begin(), axes.end(), 0);
  }
  require(pads.count() == 2 * axes.rank(), pads.count(), " pads do not fit ", axes.rank(), " axes");
  Shape before = Shape::filled(shape.rank(), 0);
  Shape after = before;
  for (int i = 0; i < axes.rank(); ++i) {
    const int axis = normalize_axis(axes[i], shape.rank());
    before[axis] = pads.data<int64_t>()[i];
    after[axis] = pads.data<int64_t>()[axes.rank() + i];
  }
  return {shape, before, after};
}

class Pad final : public Kernel {
 public:
  explicit Pad(const Setup& setup)
      : mode_(setup.choice<Mode>("mode", {"constant", "reflect", "edge", "wrap"})) {}

  void run(Call& call) const override {
    const Tensor& x = call.input(0);
    const Placement placement = read_placement(call);
    if (placement.kept == x.shape() && placement.shape == x.shape()) {
      return call.set_output(0, x);
    }
    const Tensor& y = call.output(0, x.dtype(), placement.shape);
    if (y.empty()) {
      return;
    }
    const Tensor value = fill_value(call);
    if (placement.kept.count() == 0) {
      require(mode_ == Mode::kConstant, "only a constant can pad an empty tensor");
      return fill(call.run, y, value);
    }
    const Shape source_strides = x.shape().strides();
    const Shape strides = y.shape().strides();
    Shape block = placement.kept;
    int64_t offset = dot(placement.start, strides);
    strided_copy(call.run, block, {x, source_strides, dot(placement.source_start, source_strides)},
                 {y, strides, offset});
    for (int axis = y.rank() - 1; axis >= 0; --axis) {
      const int64_t start = placement.start[axis];
      const int64_t end = start + block[axis];
      offset -= start * strides[axis];
      const Border border(call.run, y, axis, block, offset);
      border.grow(mode_, value, start, -1, start);
      border.grow(mode_, value, end - 1, 1, y.shape()[axis] - end);
      block[axis] = y.shape()[axis];
    }
  }

 private:
  Tensor fill_value(const Call& call) const {
    static constexpr uint64_t kZero[2] = {};
    const Tensor* value = mode_ == Mode::kConstant ? call.optional_input(2) : nullptr;
    if (!value || value->empty()) {
      return Tensor::borrow(call.input(0).dtype(), {}, kZero);
    }
    require(value->count() == 1, "the constant must be one element, not ", value->shape());
    return *value;
  }

  Mode mode_;
};

EPKIT_KERNEL(Pad, "Pad");

}  // namespace
}  // namespace epkit
