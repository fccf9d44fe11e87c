// Resize works from a table per axis and knows nothing of channels, so any layout is fast.
#include <cstring>

#include "kernels/primitives/strided_copy.h"
#include "kernels/sampling/resize_geometry.h"

namespace epkit {
namespace {

// Picks `count` blocks of `block` elements.
template <class T>
void pick_blocks(const T* x, const int64_t* offsets, int64_t count, int64_t block, T* y) {
  if (block == 1) {
    for (int64_t i = 0; i < count; ++i) {
      y[i] = x[offsets[i]];
    }
  } else {
    for (int64_t i = 0; i < count; ++i) {
      std::memcpy(y + i * block, x + offsets[i], block * sizeof(T));
    }
  }
}

// One output element of an axis, where each element is a contiguous row.
template <class T>
void blend_rows(const T* x, int64_t length, const int64_t* positions, const T* weights,
                int64_t taps, T* __restrict y) {
  for (int64_t tap = 0; tap < taps; tap += 2) {
    const T* a = x + positions[tap] * length;
    const T* b = x + positions[tap + 1] * length;
    const T a_weight = weights[tap], b_weight = weights[tap + 1];
    if (tap == 0) {
      for (int64_t i = 0; i < length; ++i) {
        y[i] = a[i] * a_weight + b[i] * b_weight;
      }
    } else {
      for (int64_t i = 0; i < length; ++i) {
        y[i] += a[i] * a_weight + b[i] * b_weight;
      }
    }
  }
}

// `count` output elements of the innermost axis.
template <class T>
void blend_elements(const T* x, const int64_t* positions, const T* weights, int64_t taps,
                    int64_t count, T* __restrict y) {
  const auto pair = [&](int64_t tap) {
    return x[positions[tap]] * weights[tap] + x[positions[tap + 1]] * weights[tap + 1];
  };
  if (taps == 2) {
    for (int64_t i = 0; i < count; ++i) {
      y[i] = pair(2 * i);
    }
    return;
  }
  for (int64_t i = 0; i < count; ++i) {
    T sum = 0;
    for (int64_t tap = 0; tap < taps; tap += 2) {
      sum += pair(i * taps + tap);
    }
    y[i] = sum;
  }
}

template <class T>
void filter_axis(Run& run, const Tensor& x, int axis, const Taps<T>& taps, const Tensor& y) {
  const int64_t from = x.shape()[axis], to = y.shape()[axis];
  const int64_t inner = x.shape().count(axis + 1, x.rank());
  run.parallel_ranges(y.count() / inner, 0.5 * inner * taps.count, [&](int64_t begin, int64_t end) {
    while (begin < end) {
      const int64_t first = begin % to;
      const int64_t count = std::min(to - first, end - begin);
      const T* source = x.raw<T>() + begin / to * from * inner;
      const int64_t* positions = &taps.positions[first * taps.count];
      const T* weights = &taps.weights[first * taps.count];
      T* target = y.raw<T>() + begin * inner;
      if (inner == 1) {
        blend_elements(source, positions, weights, taps.count, count, target);
      } else {
        for (int64_t i = 0; i < count; ++i) {
          blend_rows(source, inner, positions + i * taps.count, weights + i * taps.count,
                     taps.count, target + i * inner);
        }
      }
      begin += count;
    }
  });
}

// The axes that change, in the order to resize them. The innermost axis does not vectorise, so it
// is done when the tensor is smallest: after the other axes shrink, and before they grow.
Shape filter_order(const ResizeAxes& axes, int rank) {
  Shape order;
  for (int axis = 0; axis < rank; ++axis) {
    if (axes[axis].changes() && axes[axis].to < axes[axis].from) {
      order.push_back(axis);
    }
  }
  for (int axis = rank - 1; axis >= 0; --axis) {
    if (axes[axis].changes() && axes[axis].to >= axes[axis].from) {
      order.push_back(axis);
    }
  }
  return order;
}

class Resize final : public Kernel {
 public:
  explicit Resize(const Setup& setup)
      : geometry_(setup), extrapolation_(setup.real("extrapolation_value")) {}

  void run(Call& call) const override {
    const Tensor& x = call.input(0);
    const ResizeAxes axes = geometry_.axes(call);
    const Shape order = filter_order(axes, x.rank());
    if (order.rank() == 0) {
      return call.set_output(0, x);
    }
    Shape shape = x.shape();
    for (int64_t axis : order) {
      shape[axis] = axes[axis].to;
    }
    require(!x.empty() || shape.count() == 0, "cannot resize the empty ", x.shape(), " to ", shape);
    const Tensor& y = call.output(0, x.dtype(), shape);
    if (y.empty()) {
      return;
    }
    if (geometry_.interpolation() == Interpolation::kNearest) {
      pick_nearest(call.run, x, axes, static_cast<int>(std::ranges::max(order)), y);
    } else {
      dispatch(Floats{}, x.dtype(), [&]<class T>() { filter<T>(call.run, x, axes, order, y); });
    }
    for (int i = 0; i < order.rank() && geometry_.crops(); ++i) {
      extrapolate(call.run, static_cast<int>(order[i]), axes[order[i]], y);
    }
  }

 private:
  // One pass. `last` is the innermost axis that changes, and a row is all from there inwards.
  void pick_nearest(Run& run, const Tensor& x, const ResizeAxes& axes, int last,
                    const Tensor& y) const {
    const Shape strides = x.shape().strides();
    std::array<Scratch<int64_t>, kMaxRank> offsets;
    for (int axis = 0; axis <= last; ++axis) {
      const ResizeAxis& along = axes[axis];
      offsets[axis] = run.scratch<int64_t>(along.to);
      for (int64_t i = 0; i < along.to; ++i) {
        offsets[axis][i] = (along.changes() ? geometry_.nearest(along, i) : i) * strides[axis];
      }
    }
    const int64_t length = axes[last].to * strides[last];
    const int64_t size = size_of(x.dtype());
    run.parallel_ranges(y.count() / length, 0.5 * length, [&](int64_t begin, int64_t end) {
      int64_t previous = -1;
      for (int64_t row = begin; row < end; ++row) {
        int64_t source = 0;
        for (int64_t axis = last - 1, rest = row; axis >= 0; rest /= axes[axis--].to) {
          source += offsets[axis][rest % axes[axis].to];
        }
        std::byte* target = y.raw() + row * length * size;
        if (std::exchange(previous, source) == source) {
          std::memcpy(target, target - length * size, length * size);
          continue;
        }
        dispatch_by_size(x.dtype(), [&]<class T>() {
          pick_blocks(x.raw<T>() + source, offsets[last].data(), axes[last].to, strides[last],
                      reinterpret_cast<T*>(target));
        });
      }
    });
  }

  template <class T>
  void filter(Run& run, Tensor x, const ResizeAxes& axes, const Shape& order,
              const Tensor& y) const {
    for (int64_t axis : order) {
      Shape shape = x.shape();
      shape[axis] = axes[axis].to;
      Tensor next = axis == order.back() ? y : run.temporary(x.dtype(), shape);
      filter_axis(run, x, static_cast<int>(axis), geometry_.taps<T>(run, axes[axis]), next);
      x = std::move(next);
    }
  }

  void extrapolate(Run& run, int axis, const ResizeAxis& along, const Tensor& y) const {
    const Tensor filler = run.temporary(y.dtype(), {});
    dispatch(Numbers::With<bool>{}, y.dtype(), [&]<class T>() {
      using Limits = std::numeric_limits<T>;
      const bool fits = extrapolation_ >= static_cast<double>(Limits::lowest()) &&
                        extrapolation_ < static_cast<double>(Limits::max()) + 1;
      require(fits || !Limits::is_integer, "the extrapolation value ", extrapolation_,
              " does not fit in ", y.dtype());
      *filler.raw<T>() = static_cast<T>(extrapolation_);
    });
    const Shape strides = y.shape().strides();
    Shape slab = y.shape();
    for (int64_t first = 0; first < along.to; first += slab[axis] + 1) {
      slab[axis] = 0;
      while (first + slab[axis] < along.to && geometry_.is_outside(along, first + slab[axis])) {
        ++slab[axis];
      }
      if (slab[axis] > 0) {
        strided_copy(run, slab, {filler, Shape::filled(y.rank(), 0)},
                     {y, strides, first * strides[axis]});
      }
    }
  }

  ResizeGeometry geometry_;
  double extrapolation_;
};

EPKIT_KERNEL(Resize, "Resize");

}  // namespace
}  // namespace epkit
