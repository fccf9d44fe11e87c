#include "kernels/primitives/axis.h"

#include <cstring>

#include "kernels/primitives/strided_copy.h"

namespace epkit {
namespace {

constexpr double kWorkPerByte = 1.0 / 16;
constexpr double kWorkPerCopy = 8;
// Pieces of so few elements are not worth a memcpy each.
constexpr int64_t kShortPiece = 2;

// What one part gives to each row of a joined tensor.
struct Piece {
  const std::byte* data;
  int64_t bytes;
};

// Fills the bytes [begin, end) of `target`, each of whose rows is a row of each piece in turn.
void interleave(std::span<const Piece> pieces, int64_t row_bytes, std::byte* target, int64_t begin,
                int64_t end) {
  int64_t skip = begin % row_bytes;
  for (int64_t row = begin / row_bytes; begin < end; ++row) {
    for (const Piece& piece : pieces) {
      const int64_t bytes = std::min(piece.bytes - skip, end - begin);
      if (bytes > 0) {
        std::memcpy(target + begin, piece.data + row * piece.bytes + skip, bytes);
        begin += bytes;
      }
      skip = std::max<int64_t>(skip - piece.bytes, 0);
    }
  }
}

// A part that has no length along the axis adds nothing, so its other sizes do not matter.
bool can_join(const Shape& whole, const Shape& part, int axis) {
  return whole.rank() == part.rank() &&
         (part[axis] == 0 || part == with_size(whole, axis, part[axis]));
}

// The first part that has any length along `axis`, or else the first of all.
const Tensor& leading_part(int64_t count, FunctionRef<const Tensor&(int64_t)> part, int axis) {
  for (int64_t i = 0; i < count; ++i) {
    if (part(i).rank() == part(0).rank() && part(i).shape()[axis] > 0) {
      return part(i);
    }
  }
  return part(0);
}

// Calls copy(from, to) with the number of each picked slice in the source and in the target.
template <class Copy>
void for_each_pick(Run& run, const AroundAxis& sizes, std::span<const int64_t> indices, double work,
                   Copy copy) {
  const int64_t count = std::ssize(indices);
  run.parallel_ranges(sizes.outer * count, work, [&](int64_t begin, int64_t end) {
    // Locals, which the stores cannot alias.
    const Copy copy_one = copy;
    const int64_t* const listed = indices.data();
    for (int64_t outer = begin / count; outer * count < end; ++outer) {
      const int64_t from = outer * sizes.length;
      const int64_t to = outer * count;
      const int64_t last = std::min(count, end - to);
      for (int64_t i = std::max<int64_t>(begin - to, 0); i < last; ++i) {
        copy_one(from + listed[i], to + i);
      }
    }
  });
}

}  // namespace

uint32_t axis_mask(const Shape& axes, int rank) {
  uint32_t mask = 0;
  for (int64_t axis : axes) {
    const uint32_t bit = 1u << normalize_axis(axis, rank);
    require(!(mask & bit), "an axis is listed twice in ", axes);
    mask |= bit;
  }
  return mask;
}

Tensor join(Run& run, int64_t count, FunctionRef<const Tensor&(int64_t)> part, int64_t signed_axis,
            bool stack, Allocate allocate) {
  require(count > 0, "there is nothing to join");
  const int axis = normalize_axis(signed_axis, part(0).rank() + stack);
  const Tensor& first = stack ? part(0) : leading_part(count, part, axis);
  Shape shape = first.shape();
  if (stack) {
    shape.insert(axis, 1);
  }
  const AroundAxis sizes(shape, axis);
  const int64_t slice_bytes = sizes.inner * size_of(first.dtype());
  const Scratch<Piece> pieces = run.scratch<Piece>(count);
  shape[axis] = 0;
  for (int64_t i = 0; i < count; ++i) {
    const Tensor& next = part(i);
    require(next.dtype() == first.dtype(), "cannot join ", first.dtype(), " and ", next.dtype());
    require(stack ? next.shape() == first.shape() : can_join(shape, next.shape(), axis),
            "cannot join ", first.shape(), " and ", next.shape(), " along axis ", axis);
    const int64_t length = stack ? 1 : next.shape()[axis];
    shape[axis] = checked_add(shape[axis], length);
    pieces[i] = {next.raw(), length * slice_bytes};
  }
  Tensor whole = allocate(first.dtype(), shape);
  if (whole.empty()) {
    return whole;
  }
  const int64_t row_bytes = shape[axis] * slice_bytes;
  const int64_t row = shape[axis] * sizes.inner;
  if (row <= kShortPiece * count && sizes.outer > row) {
    for (int64_t i = 0, column = 0; i < count; ++i) {
      const int64_t width = pieces[i].bytes / size_of(first.dtype());
      strided_copy(run, {sizes.outer, width}, {part(i), {width, 1}}, {whole, {row, 1}, column});
      column += width;
    }
    return whole;
  }
  const double work = kWorkPerByte + kWorkPerCopy * count / row_bytes;
  run.parallel_ranges(whole.bytes(), work, [&](int64_t begin, int64_t end) {
    interleave({pieces.data(), static_cast<size_t>(count)}, row_bytes, whole.raw(), begin, end);
  });
  return whole;
}

Tensor cut(Run& run, const Tensor& whole, int axis, int64_t first, int64_t length,
           Allocate allocate) {
  const AroundAxis sizes(whole.shape(), axis);
  require(first >= 0 && length >= 0 && first <= sizes.length - length, "cannot take ", length,
          " slices at ", first, " from an axis of size ", sizes.length);
  const Shape shape = with_size(whole.shape(), axis, length);
  if (sizes.outer == 1 || length == sizes.length) {
    return whole.window(first * sizes.inner, shape);
  }
  Tensor part = allocate(whole.dtype(), shape);
  const int64_t width = length * sizes.inner;
  strided_copy(run, {sizes.outer, width},
               {whole, {sizes.length * sizes.inner, 1}, first * sizes.inner}, {part, {width, 1}});
  return part;
}

void pick(Run& run, const Tensor& source, const AroundAxis& sizes, std::span<const int64_t> indices,
          const Tensor& target) {
  if (target.empty()) {
    return;
  }
  if (sizes.inner == 1) {
    return dispatch_by_size(source.dtype(), [&]<class T>() {
      const T* x = source.raw<T>();
      T* y = target.raw<T>();
      for_each_pick(run, sizes, indices, 1, [=](int64_t from, int64_t to) { y[to] = x[from]; });
    });
  }
  const int64_t bytes = sizes.inner * size_of(source.dtype());
  const double work = kWorkPerCopy + bytes * kWorkPerByte;
  for_each_pick(run, sizes, indices, work, [&](int64_t from, int64_t to) {
    std::memcpy(target.raw() + to * bytes, source.raw() + from * bytes, bytes);
  });
}

void fill(Run& run, const Tensor& target, const Tensor& value) {
  require(value.count() == 1, "the fill value must be one element, not ", value.shape());
  require(value.dtype() == target.dtype(), "cannot fill ", target.dtype(), " with ", value.dtype());
  dispatch_by_size(target.dtype(), [&]<class T>() {
    const T element = *value.raw<T>();
    run.parallel_ranges(target.count(), sizeof(T) * kWorkPerByte, [&](int64_t begin, int64_t end) {
      std::fill(target.raw<T>() + begin, target.raw<T>() + end, T(element));
    });
  });
}

}  // namespace epkit
