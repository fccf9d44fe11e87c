// Operators that write updates into a copy of a tensor.
#include <cstring>

#include "kernels/movement/indices.h"
#include "kernels/movement/outputs.h"
#include "kernels/primitives/convert.h"
#include "kernels/primitives/scalar.h"
#include "kernels/primitives/strided_copy.h"

namespace epkit {
namespace {

enum class Reduction { kNone, kAdd, kMul, kMax, kMin, kMean };

// Update number i is `width` elements long, and goes to the slice numbered positions[i].
struct Destinations {
  const Positions& positions;
  int64_t width;

  // In order, so that the last of several updates to one place wins.
  template <class Visit>
  void for_each_element(Visit visit) const {
    for (int64_t i = 0; i < positions.count(); ++i) {
      for (int64_t j = 0; j < width; ++j) {
        visit(i * width + j, positions[i] * width + j);
      }
    }
  }
};

void replace(const Destinations& where, const Tensor& updates, const Tensor& y) {
  if (where.width == 1) {
    return dispatch_by_size(y.dtype(), [&]<class T>() {
      where.for_each_element([&](int64_t i, int64_t at) { y.raw<T>()[at] = updates.raw<T>()[i]; });
    });
  }
  const int64_t bytes = where.width * size_of(y.dtype());
  for (int64_t i = 0; i < where.positions.count(); ++i) {
    std::memcpy(y.raw() + where.positions[i] * bytes, updates.raw() + i * bytes, bytes);
  }
}

// Integers round towards minus infinity.
template <class T>
void average(Run& run, const Destinations& where, const T* updates, std::span<T> y) {
  struct Group {
    std::conditional_t<std::is_integral_v<T>, __int128, long double> sum;
    int64_t size;
  };
  const Scratch<Group> groups = run.scratch<Group>(y.size());
  where.for_each_element([&](int64_t, int64_t at) { groups[at] = {y[at], 1}; });
  where.for_each_element([&](int64_t i, int64_t at) {
    groups[at].sum += updates[i];
    ++groups[at].size;
  });
  where.for_each_element([&](int64_t, int64_t at) {
    const auto [sum, size] = groups[at];
    y[at] = static_cast<T>(sum / size - (std::is_integral_v<T> && sum / size * size > sum));
  });
}

template <class T>
void accumulate(Run& run, Reduction reduction, const Destinations& where, const T* updates,
                std::span<T> y) {
  const auto apply = [&](auto combine) {
    where.for_each_element([&](int64_t i, int64_t at) { y[at] = combine(y[at], updates[i]); });
  };
  switch (reduction) {
    case Reduction::kAdd:
      return apply([](T a, T b) { return a + b; });
    case Reduction::kMul:
      return apply([](T a, T b) { return a * b; });
    case Reduction::kMax:
      return apply([](T a, T b) { return greater_of(a, b); });
    case Reduction::kMin:
      return apply([](T a, T b) { return lesser_of(a, b); });
    default:
      return average(run, where, updates, y);
  }
}

// Adding bools is done as a maximum, since their sum could wrap around in a byte.
Reduction for_bools(Reduction reduction) {
  return reduction == Reduction::kAdd ? Reduction::kMax : reduction;
}

class Scatter : public Kernel {
 public:
  InPlace in_place(int) const override { return {0, reduction_ == Reduction::kNone}; }

 protected:
  explicit Scatter(const Setup& setup)
      : reduction_(
            setup.choice<Reduction>("reduction", {"none", "add", "mul", "max", "min", "mean"})) {}

  void scatter(Call& call, const Destinations& where, const Shape& expected) const {
    const DType dtype = call.input(0).dtype();
    const Tensor& updates = call.input(2);
    require(updates.dtype() == dtype, "cannot update ", dtype, " with ", updates.dtype());
    require(updates.shape() == expected, "expected updates of shape ", expected, ", got ",
            updates.shape());
    require(reduction_ != Reduction::kMean || dtype != DType::kBool, "bool has no mean");
    const Tensor& y = output_to_edit(call);
    if (updates.empty()) {
      return;
    }
    if (reduction_ == Reduction::kNone) {
      return replace(where, updates, y);
    }
    const Reduction reduction = dtype == DType::kBool ? for_bools(reduction_) : reduction_;
    const Tensor totals = as_numbers(call.run, y);
    const Tensor terms = as_numbers(call.run, updates);
    dispatch(Numbers{}, totals.dtype(), [&]<class T>() {
      accumulate(call.run, reduction, where, terms.raw<T>(), totals.span<T>());
    });
    convert(call.run, totals, y);
  }

 private:
  Reduction reduction_;
};

class ScatterElements final : public Scatter {
 public:
  explicit ScatterElements(const Setup& setup) : Scatter(setup), axis_(setup.integer("axis")) {}

  void run(Call& call) const override {
    const Shape& shape = call.input(0).shape();
    const Tensor& indices = call.input(1);
    const int axis = normalize_axis(axis_, shape.rank());
    scatter(call, {element_positions(call.run, indices, shape, axis), 1}, indices.shape());
  }

 private:
  int64_t axis_;
};

class ScatterND final : public Scatter {
 public:
  explicit ScatterND(const Setup& setup) : Scatter(setup) {}

  void run(Call& call) const override {
    const Tensor& indices = call.input(1);
    const TupleIndexing indexing(indices.shape(), call.input(0).shape(), 0);
    scatter(call, {indexing.positions(call.run, indices), indexing.slice.count()}, indexing.picked);
  }
};

// Writes a run of steps into each batch of a cache.
class TensorScatter final : public Kernel {
 public:
  explicit TensorScatter(const Setup& setup)
      : axis_(setup.integer("axis")),
        circular_(setup.choice<bool>("mode", {"linear", "circular"})) {}

  void run(Call& call) const override {
    const Shape& shape = call.input(0).shape();
    const Tensor& update = call.input(1);
    const Tensor* starts = call.optional_input(2);
    const int axis = normalize_axis(axis_, shape.rank());
    require(axis > 0, "the sequence axis cannot be the batch axis");
    const int64_t capacity = shape[axis];
    const int64_t steps = update.dim(axis);
    require(update.shape() == with_size(shape, axis, steps) && steps <= capacity,
            "an update of shape ", update.shape(), " does not fit a cache of shape ", shape);
    require(!starts || starts->shape() == Shape{shape[0]}, "expected ", shape[0], " write indices");
    const Tensor& cache = output_to_edit(call);
    const int64_t rows = shape.count(1, axis);
    const int64_t inner = shape.count(axis + 1, shape.rank());
    for (int64_t batch = 0; batch < shape[0] && !update.empty(); ++batch) {
      const auto write = [&](int64_t from, int64_t to, int64_t count) {
        strided_copy(call.run, {rows, count * inner},
                     {update, {steps * inner, 1}, (batch * rows * steps + from) * inner},
                     {cache, {capacity * inner, 1}, (batch * rows * capacity + to) * inner});
      };
      int64_t start = starts ? starts->data<int64_t>()[batch] : 0;
      if (circular_) {
        start = (start % capacity + capacity) % capacity;
      } else {
        require(start >= 0 && start <= capacity - steps, "cannot write ", steps, " steps at ",
                start, " into a cache of ", capacity);
      }
      const int64_t before_wrap = std::min(steps, capacity - start);
      write(0, start, before_wrap);
      write(before_wrap, 0, steps - before_wrap);
    }
  }

  InPlace in_place(int) const override { return {.input = 0, .append_only = true}; }

 private:
  int64_t axis_;
  bool circular_;
};

EPKIT_KERNEL(ScatterElements, "ScatterElements", "Scatter");
EPKIT_KERNEL(ScatterND, "ScatterND");
EPKIT_KERNEL(TensorScatter, "TensorScatter");

}  // namespace
}  // namespace epkit
