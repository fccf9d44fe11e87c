#include "kernels/primitives/strided_copy.h"

#include <cstring>

#include "kernels/primitives/walk.h"
#include "simd/table.h"

namespace epkit {
namespace {

constexpr size_t kSource = 0;
constexpr size_t kTarget = 1;

void check_bounds(const Shape& shape, const Strided& view) {
  require(view.strides.rank() == shape.rank(), "the strides ", view.strides, " do not fit ", shape);
  int64_t lowest = view.offset;
  int64_t highest = view.offset;
  for (int axis = 0; axis < shape.rank(); ++axis) {
    const int64_t reach = checked_mul(shape[axis] - 1, view.strides[axis]);
    int64_t& end = reach < 0 ? lowest : highest;
    end = checked_add(end, reach);
  }
  require(lowest >= 0 && highest < view.tensor.count(), "a block of ", shape,
          " reaches outside a tensor of shape ", view.tensor.shape());
}

template <class T>
void copy_strided(const T* from, int64_t from_step, T* to, int64_t to_step, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    to[i * to_step] = from[i * from_step];
  }
}

template <class T>
void copy_rows(Run& run, const Walk<2>& walk, const T* source, T* target) {
  const int64_t source_step = walk.step(kSource);
  const int64_t target_step = walk.step(kTarget);
  const bool contiguous = source_step == 1 && target_step == 1;
  walk.visit(run, contiguous ? sizeof(T) / 8.0 : 1, [&](const auto& offsets, int64_t length) {
    const T* from = source + offsets[kSource];
    T* to = target + offsets[kTarget];
    if (contiguous) {
      std::memcpy(to, from, length * sizeof(T));
    } else if (source_step == 0 && target_step == 1) {
      std::fill_n(to, length, *from);
    } else {
      copy_strided(from, source_step, to, target_step, length);
    }
  });
}

// When the source is contiguous along `axis` and the target along the last one, the copy is a batch
// of matrix transpositions.
void copy_transposing(Run& run, const Walk<2>& walk, int axis, const float* source, float* target) {
  constexpr int64_t kBlock = 64;
  const int last = walk.shape().rank() - 1;
  const int64_t rows = walk.shape()[last];
  const int64_t columns = walk.shape()[axis];
  const int64_t source_stride = walk.step(kSource);
  const int64_t target_stride = walk.strides(kTarget)[axis];
  // Thin matrices get blocks that are longer to make up for it.
  const int64_t block_rows = kBlock * ceil_div(kBlock, columns);
  const int64_t block_columns = kBlock * ceil_div(kBlock, rows);
  Shape blocks = walk.shape();
  blocks[last] = ceil_div(rows, block_rows);
  blocks[axis] = ceil_div(columns, block_columns);
  const Shape block_strides = blocks.strides();
  const int64_t count = blocks.count();
  run.parallel_ranges(count, walk.count() / count, [&](int64_t begin, int64_t end) {
    for (int64_t block = begin; block < end; ++block) {
      Shape start = blocks;
      int64_t from = 0;
      int64_t to = 0;
      for (int i = 0; i <= last; ++i) {
        const int64_t size = i == last ? block_rows : i == axis ? block_columns : 1;
        start[i] = block / block_strides[i] % blocks[i] * size;
        from += start[i] * walk.strides(kSource)[i];
        to += start[i] * walk.strides(kTarget)[i];
      }
      simd::table().transpose(source + from, source_stride, target + to, target_stride,
                              std::min(block_rows, rows - start[last]),
                              std::min(block_columns, columns - start[axis]));
    }
  });
}

// Rows of a few elements cost more to start than to copy. If a long axis lies just outside them,
// this copies along that instead, in blocks that stay in the cache. False if there is no such axis.
template <class T>
bool copy_lengthwise(Run& run, const Walk<2>& walk, const T* source, T* target) {
  constexpr int64_t kShortRow = 6;
  constexpr int64_t kMaxWidth = 16;
  constexpr int64_t kBlock = 256;
  const Shape& shape = walk.shape();
  int axis = shape.rank() - 1;
  while (axis > 0 && shape[axis] <= kMaxWidth) {
    --axis;
  }
  if (shape.back() > kShortRow || shape[axis] <= kMaxWidth ||
      shape.count(axis + 1, shape.rank()) > kMaxWidth) {
    return false;
  }
  const int64_t length = shape[axis];
  const int64_t blocks = ceil_div(length, kBlock);
  const int64_t source_step = walk.strides(kSource)[axis];
  const int64_t target_step = walk.strides(kTarget)[axis];
  // The third operand counts the blocks along the axis.
  std::array<Shape, 3> strides = {walk.strides(kSource), walk.strides(kTarget),
                                  Shape::filled(shape.rank(), 0)};
  strides[kSource][axis] *= kBlock;
  strides[kTarget][axis] *= kBlock;
  strides[2][axis] = 1;
  Shape grid = shape;
  grid[axis] = blocks;
  const Walk<3> columns(grid, strides);
  columns.visit(run, length / blocks, [&](const auto& offsets, int64_t width) {
    for (int64_t column = 0; column < width; ++column) {
      const T* from = source + offsets[kSource] + column * columns.step(kSource);
      T* to = target + offsets[kTarget] + column * columns.step(kTarget);
      copy_strided(from, source_step, to, target_step,
                   std::min(kBlock, length - offsets[2] * kBlock));
    }
  });
  return true;
}

}  // namespace

void strided_copy(Run& run, const Shape& shape, const Strided& source, const Strided& target) {
  const DType dtype = source.tensor.dtype();
  require(dtype == target.tensor.dtype(), "the element types ", dtype, " and ",
          target.tensor.dtype(), " differ");
  if (shape.count() == 0) {
    return;
  }
  check_bounds(shape, source);
  check_bounds(shape, target);
  const Walk<2> walk(shape, {source.strides, target.strides});
  if (size_of(dtype) == sizeof(float) && walk.step(kTarget) == 1 && walk.step(kSource) > 1) {
    const Shape& strides = walk.strides(kSource);
    if (const int64_t* dense = std::ranges::find(strides, 1); dense != strides.end()) {
      return copy_transposing(run, walk, static_cast<int>(dense - strides.begin()),
                              source.tensor.raw<float>() + source.offset,
                              target.tensor.raw<float>() + target.offset);
    }
  }
  dispatch_by_size(dtype, [&]<class T>() {
    const T* from = source.tensor.raw<T>() + source.offset;
    T* to = target.tensor.raw<T>() + target.offset;
    if (!copy_lengthwise(run, walk, from, to)) {
      copy_rows(run, walk, from, to);
    }
  });
}

Shape permuted(const Shape& shape, const Shape& perm) {
  Shape result = shape;
  if (perm.rank() == 0) {
    std::ranges::reverse(result);
    return result;
  }
  require(perm.rank() == shape.rank(), "the permutation ", perm, " does not fit rank ",
          shape.rank());
  bool seen[kMaxRank] = {};
  for (int axis = 0; axis < perm.rank(); ++axis) {
    const int64_t from = perm[axis];
    require(from >= 0 && from < perm.rank() && !std::exchange(seen[from], true), perm,
            " is not a permutation");
    result[axis] = shape[from];
  }
  return result;
}

bool moves_elements(const Shape& shape, const Shape& perm) {
  const Shape result = permuted(shape, perm);
  const Walk<1> walk(result, {permuted(shape.strides(), perm)});
  return walk.shape().rank() > 1;
}

void transpose(Run& run, const Tensor& source, const Shape& perm, const Tensor& target) {
  strided_copy(run, target.shape(), {source, permuted(source.shape().strides(), perm)},
               {target, target.shape().strides()});
}

Tensor transposed(Run& run, const Tensor& source, const Shape& perm) {
  const Shape shape = permuted(source.shape(), perm);
  if (!moves_elements(source.shape(), perm)) {
    return source.reshaped(shape);
  }
  Tensor target = run.temporary(source.dtype(), shape);
  transpose(run, source, perm, target);
  return target;
}

}  // namespace epkit
