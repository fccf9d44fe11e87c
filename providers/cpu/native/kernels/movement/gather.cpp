// Operators that pick elements or slices by index or by condition.
#include "kernels/movement/indices.h"
#include "kernels/movement/outputs.h"
#include "kernels/primitives/scalar.h"

namespace epkit {
namespace {

class Gather final : public Kernel {
 public:
  explicit Gather(const Setup& setup) : axis_(setup.integer("axis")) {}

  void run(Call& call) const override {
    const Tensor& x = call.input(0);
    const Tensor& indices = call.input(1);
    const int axis = normalize_axis(axis_, x.rank());
    const AroundAxis sizes(x.shape(), axis);
    Shape shape = x.shape().slice(0, axis);
    shape.extend(indices.shape());
    shape.extend(x.shape().slice(axis + 1, x.rank()));
    if (indices.count() == 1) {
      const int64_t index = normalize_index(indices.to_integer(), sizes.length);
      return call.set_output(0, cut(call.run, x, axis, index, 1, as_output(call)).reshaped(shape));
    }
    pick(call.run, x, sizes, axis_positions(call.run, indices, sizes.length),
         call.output(0, x.dtype(), shape));
  }

 private:
  int64_t axis_;
};

class GatherElements final : public Kernel {
 public:
  explicit GatherElements(const Setup& setup) : axis_(setup.integer("axis")) {}

  void run(Call& call) const override {
    const Tensor& x = call.input(0);
    const Tensor& indices = call.input(1);
    const int axis = normalize_axis(axis_, x.rank());
    pick(call.run, x, {1, x.count(), 1}, element_positions(call.run, indices, x.shape(), axis),
         call.output(0, x.dtype(), indices.shape()));
  }

 private:
  int64_t axis_;
};

class GatherND final : public Kernel {
 public:
  explicit GatherND(const Setup& setup) : batch_rank_(setup.integer("batch_dims")) {}

  void run(Call& call) const override {
    const Tensor& x = call.input(0);
    const Tensor& indices = call.input(1);
    const TupleIndexing indexing(indices.shape(), x.shape(), batch_rank_);
    require(indexing.indexed.rank() > 0, "the index tuples are empty");
    const AroundAxis sizes(1, indexing.batch.count() * indexing.indexed.count(),
                           indexing.slice.count());
    pick(call.run, x, sizes, indexing.positions(call.run, indices),
         call.output(0, x.dtype(), indexing.picked));
  }

 private:
  int64_t batch_rank_;
};

Positions true_positions(Run& run, const Tensor& condition) {
  const Truth* flags = truths(condition);
  Positions positions(run, condition.count() - std::count(flags, flags + condition.count(), 0));
  int64_t* const first = &positions[0];
  int64_t* const end = first + positions.count();
  int64_t i = 0;
  for (int64_t* next = first; next < end; next += flags[i++] != 0) {
    *next = i;
  }
  return positions;
}

class Compress final : public Kernel {
 public:
  explicit Compress(const Setup& setup)
      : flattens_(!setup.has("axis")), axis_(flattens_ ? 0 : setup.integer("axis")) {}

  void run(Call& call) const override {
    const Tensor& x = call.input(0);
    const Tensor& condition = call.input(1);
    require(condition.rank() == 1, "the condition must have one axis, not ", condition.shape());
    const Shape shape = flattens_ ? Shape{x.count()} : x.shape();
    const int axis = normalize_axis(axis_, shape.rank());
    const Positions kept = true_positions(call.run, condition);
    if (kept.count() > 0) {
      normalize_index(kept[kept.count() - 1], shape[axis]);
    }
    pick(call.run, x, {shape, axis}, kept,
         call.output(0, x.dtype(), with_size(shape, axis, kept.count())));
  }

 private:
  bool flattens_;
  int64_t axis_;
};

// Writes the coordinate along one axis of ascending element numbers. It divides once for each run
// of neighbours, not once for each element.
void write_coordinates(const int64_t* numbers, int64_t count, int64_t stride, int64_t size,
                       int64_t* y) {
  const int64_t period = stride * size;
  for (int64_t i = 0; i < count;) {
    const int64_t start = numbers[i] - numbers[i] % period;
    if (stride == 1) {
      for (; i < count && numbers[i] < start + period; ++i) {
        y[i] = numbers[i] - start;
      }
    } else {
      const int64_t coordinate = (numbers[i] - start) / stride;
      for (; i < count && numbers[i] < start + (coordinate + 1) * stride; ++i) {
        y[i] = coordinate;
      }
    }
  }
}

// Takes a tensor of bool.
void non_zero(Call& call) {
  const Tensor& x = call.input(0);
  const Positions found = true_positions(call.run, x);
  int64_t* coordinates = call.output(0, DType::kInt64, {x.rank(), found.count()}).raw<int64_t>();
  const Shape strides = x.shape().strides();
  call.run.parallel_ranges(found.count(), 2 * x.rank(), [&](int64_t begin, int64_t end) {
    for (int axis = 0; axis < x.rank(); ++axis) {
      write_coordinates(&found[begin], end - begin, strides[axis], x.shape()[axis],
                        coordinates + axis * found.count() + begin);
    }
  });
}

class ReverseSequence final : public Kernel {
 public:
  explicit ReverseSequence(const Setup& setup) : time_axis_(setup.integer("time_axis")) {
    const int64_t batch_axis = setup.integer("batch_axis");
    require((time_axis_ == 0 || time_axis_ == 1) && batch_axis == 1 - time_axis_,
            "the time and batch axes must be 0 and 1, not ", time_axis_, " and ", batch_axis);
  }

  void run(Call& call) const override {
    const Tensor& x = call.input(0);
    const Tensor& lengths = call.input(1);
    const int64_t steps = x.dim(time_axis_);
    const int64_t batches = x.dim(1 - time_axis_);
    require(lengths.shape() == Shape{batches}, "lengths of shape ", lengths.shape(), " do not fit ",
            batches, " sequences");
    const Tensor& y = call.output(0, x.dtype(), x.shape());
    if (y.empty()) {
      return;
    }
    const auto at = [&](int64_t batch, int64_t step) {
      return time_axis_ == 0 ? step * batches + batch : batch * steps + step;
    };
    const Positions sources(call.run, steps * batches);
    for (int64_t batch = 0; batch < batches; ++batch) {
      const int64_t length = lengths.data<int64_t>()[batch];
      require(length >= 0 && length <= steps, "a length of ", length, " is not in [0, ", steps,
              "]");
      for (int64_t step = 0; step < steps; ++step) {
        sources[at(batch, step)] = at(batch, step < length ? length - 1 - step : step);
      }
    }
    pick(call.run, x, {1, sources.count(), x.count() / sources.count()}, sources, y);
  }

 private:
  int64_t time_axis_;
};

EPKIT_KERNEL(Gather, "Gather");
EPKIT_KERNEL(GatherElements, "GatherElements");
EPKIT_KERNEL(GatherND, "GatherND");
EPKIT_KERNEL(Compress, "Compress");
EPKIT_FUNCTION(non_zero, "NonZero");
EPKIT_KERNEL(ReverseSequence, "ReverseSequence");

}  // namespace
}  // namespace epkit
