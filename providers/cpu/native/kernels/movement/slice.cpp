// Operators that join, cut and repeat tensors.
#include <numeric>

#include "kernels/movement/outputs.h"
#include "kernels/primitives/strided_copy.h"

namespace epkit {
namespace {

class Concat final : public Kernel {
 public:
  explicit Concat(const Setup& setup) : axis_(setup.integer("axis")) {}

  void run(Call& call) const override {
    const auto part = [&](int64_t index) -> const Tensor& { return call.input(index); };
    join(call.run, call.input_count(), part, axis_, false, as_output(call));
  }

 private:
  int64_t axis_;
};

class Split final : public Kernel {
 public:
  explicit Split(const Setup& setup)
      : axis_(setup.integer("axis")), may_be_uneven_(setup.has("num_outputs")) {
    const int64_t parts = may_be_uneven_ ? setup.integer("num_outputs") : setup.output_count();
    require(parts > 0 && parts == setup.output_count(), "cannot split into ", parts, " parts for ",
            setup.output_count(), " outputs");
  }

  void run(Call& call) const override {
    const Tensor& x = call.input(0);
    const int axis = normalize_axis(axis_, x.rank());
    const int64_t total = x.shape()[axis];
    const int parts = call.output_count();
    const Tensor* split = call.optional_input(1);
    const bool listed = split && !split->empty();
    if (listed) {
      require(split->count() == parts, split->count(), " sizes are given for ", parts, " outputs");
    } else {
      require(may_be_uneven_ || total % parts == 0, "cannot split an axis of size ", total,
              " into ", parts, " equal parts");
    }
    int64_t first = 0;
    for (int index = 0; index < parts; ++index) {
      const int64_t length =
          listed ? split->data<int64_t>()[index] : std::min(ceil_div(total, parts), total - first);
      require(length >= 0 && length <= total - first, "the sizes do not add up to ", total);
      if (call.wants(index)) {
        call.set_output(index, cut(call.run, x, axis, first, length, as_output(call, index)));
      }
      first += length;
    }
    require(first == total, "the sizes do not add up to ", total);
  }

 private:
  int64_t axis_;
  bool may_be_uneven_;
};

struct Selection {
  int64_t first, count;
};

Selection select(int64_t start, int64_t end, int64_t step, int64_t size) {
  require(step != 0, "a step of a slice is zero");
  if (size == 0) {
    return {0, 0};
  }
  const int64_t last = step > 0 ? size : size - 1;
  start = std::clamp<int64_t>(start < 0 ? start + size : start, 0, last);
  end = std::clamp<int64_t>(end < 0 ? end + size : end, step > 0 ? 0 : -1, last);
  const int64_t distance = step > 0 ? end - start : start - end;
  return {start, distance > 0 ? ceil_div(distance, std::abs(std::max(step, -size))) : 0};
}

bool is_dense(const Shape& shape, const Shape& strides) {
  int64_t expected = 1;
  for (int axis = shape.rank() - 1; axis >= 0; expected *= shape[axis--]) {
    if (shape[axis] != 1 && strides[axis] != expected) {
      return false;
    }
  }
  return true;
}

void slice(Call& call) {
  const Tensor& x = call.input(0);
  const Shape starts = call.input(1).to_shape();
  const Shape ends = call.input(2).to_shape();
  const int count = starts.rank();
  Shape axes = starts;
  if (const Tensor* listed = call.optional_input(3)) {
    axes = listed->to_shape();
  } else {
    std::iota(axes.begin(), axes.end(), 0);
  }
  const Shape steps = call.optional_input(4) ? call.input(4).to_shape() : Shape::filled(count, 1);
  require(ends.rank() == count && axes.rank() == count && steps.rank() == count, "the starts ",
          starts, ", ends ", ends, ", axes ", axes, " and steps ", steps, " differ in length");
  axis_mask(axes, x.rank());

  Shape shape = x.shape();
  Strided source{x, shape.strides()};
  for (int i = 0; i < count; ++i) {
    const int axis = normalize_axis(axes[i], x.rank());
    const Selection selection = select(starts[i], ends[i], steps[i], shape[axis]);
    shape[axis] = selection.count;
    source.offset += selection.first * source.strides[axis];
    source.strides[axis] *= selection.count > 1 ? steps[i] : 1;
  }
  if (shape.count() > 0 && is_dense(shape, source.strides)) {
    call.set_output(0, x.window(source.offset, shape));
  } else {
    strided_copy(call.run, shape, source, {call.output(0, x.dtype(), shape), shape.strides()});
  }
}

void expand(Call& call) {
  const Tensor& x = call.input(0);
  const Shape shape = broadcast(x.shape(), call.input(1).to_shape());
  if (shape.count() == x.count()) {
    return call.set_output(0, x.reshaped(shape));
  }
  strided_copy(call.run, shape, {x, broadcast_strides(x.shape(), shape)},
               {call.output(0, x.dtype(), shape), shape.strides()});
}

// One axis at a time, from the innermost, so that each step copies longer rows than the last.
void tile(Call& call) {
  Tensor tiled = call.input(0);
  const Shape repeats = call.input(1).to_shape();
  require(repeats.rank() == tiled.rank(), "the repeats ", repeats, " do not fit ", tiled.shape());
  Shape shape = tiled.shape();
  for (int axis = 0; axis < shape.rank(); ++axis) {
    require(repeats[axis] >= 0, "the repeats ", repeats, " include a negative number");
    shape[axis] = checked_mul(shape[axis], repeats[axis]);
  }
  if (shape.count() == 0) {
    call.output(0, tiled.dtype(), shape);
    return;
  }
  for (int axis = shape.rank() - 1; axis >= 0; --axis) {
    if (repeats[axis] == 1) {
      continue;
    }
    const Shape grown = with_size(tiled.shape(), axis, shape[axis]);
    const int64_t row = tiled.shape().count(axis, shape.rank());
    const Shape copies = {tiled.count() / row, repeats[axis], row};
    Tensor next = grown == shape ? call.output(0, tiled.dtype(), shape)
                                 : call.run.temporary(tiled.dtype(), grown);
    strided_copy(call.run, copies, {tiled, {row, 0, 1}}, {next, copies.strides()});
    tiled = std::move(next);
  }
  call.set_output(0, std::move(tiled));
}

EPKIT_KERNEL(Concat, "Concat");
EPKIT_KERNEL(Split, "Split");
EPKIT_FUNCTION(slice, "Slice");
EPKIT_FUNCTION(expand, "Expand");
EPKIT_FUNCTION(tile, "Tile");

}  // namespace
}  // namespace epkit
