#include "kernels/elementwise/mapping.h"

#include <cstring>

#include "kernels/primitives/strided_copy.h"
#include "kernels/primitives/walk.h"

namespace epkit {
namespace {

// Rows shorter than this cost more to start than to compute.
constexpr int64_t kShortRow = 64;
// For rows up to this length, it is even faster to write out the whole broadcast operand.
constexpr int64_t kTinyRow = 6;
constexpr int64_t kPatternBytes = 4096;

struct Elements {
  explicit Elements(const Tensor& tensor) : data(tensor.raw()), size(size_of(tensor.dtype())) {}
  std::byte* at(int64_t index) const { return data + index * size; }

  std::byte* data;
  int64_t size;
};

// Whether the walk is over a matrix that is all of `whole`, with `part` the same in each row.
bool repeats_short_row(const Walk<3>& walk, size_t whole, size_t part) {
  const Shape& shape = walk.shape();
  return shape.rank() == 2 && shape[1] < kShortRow && shape[0] >= kShortRow &&
         walk.strides(whole) == Shape{shape[1], 1} && walk.strides(part) == Shape{0, 1};
}

// Writes the short row out many times over, which turns many short rows into a few long ones.
void zip_with_pattern(Run& run, const Shape& matrix, const Elements& part, double work,
                      FunctionRef<void(const void*, int64_t, int64_t)> long_row) {
  const int64_t length = matrix[1];
  const int64_t copies = std::min(matrix[0], kPatternBytes / (length * part.size));
  alignas(kAlignment) std::byte pattern[kPatternBytes];
  for (int64_t copy = 0; copy < copies; ++copy) {
    std::memcpy(pattern + copy * length * part.size, part.data, length * part.size);
  }
  run.parallel_ranges(matrix[0], work * length, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; row += copies) {
      long_row(pattern, row * length, std::min(copies, end - row) * length);
    }
  });
}

Tensor expanded(Run& run, const Tensor& x, const Shape& shape) {
  if (x.count() == shape.count()) {
    return x;
  }
  Tensor y = run.temporary(x.dtype(), shape);
  strided_copy(run, shape, {x, broadcast_strides(x.shape(), shape)}, {y, shape.strides()});
  return y;
}

}  // namespace

DType without_sign(DType dtype) {
  switch (dtype) {
    case DType::kInt8:
      return DType::kUint8;
    case DType::kInt16:
      return DType::kUint16;
    case DType::kInt32:
      return DType::kUint32;
    case DType::kInt64:
      return DType::kUint64;
    default:
      return dtype;
  }
}

void map_rows(Call& call, DType result, double work, UnaryRow row) {
  const Tensor& input = call.input(0);
  const Elements x(input);
  const Elements y(call.output_reusing(0, result, input.shape(), {0}));
  call.run.parallel_ranges(input.count(), work, [&](int64_t begin, int64_t end) {
    row(x.at(begin), y.at(begin), end - begin);
  });
}

void zip_rows(Run& run, const Tensor& left, const Tensor& right, const Tensor& result, double work,
              BinaryRow row) {
  const int64_t count = result.count();
  if (count == 0) {
    return;
  }
  const Elements a(left), b(right), y(result);
  const int64_t a_step = left.count() == count;
  const int64_t b_step = right.count() == count;
  if ((a_step || left.count() == 1) && (b_step || right.count() == 1)) {
    return run.parallel_ranges(count, work, [&](int64_t begin, int64_t end) {
      row(a.at(begin * a_step), a_step, b.at(begin * b_step), b_step, y.at(begin), end - begin);
    });
  }
  const Shape& shape = result.shape();
  const Walk<3> walk(shape, {broadcast_strides(left.shape(), shape),
                             broadcast_strides(right.shape(), shape), shape.strides()});
  if (repeats_short_row(walk, 0, 1)) {
    zip_with_pattern(run, walk.shape(), b, work, [&](const void* pattern, int64_t at, int64_t n) {
      row(a.at(at), 1, pattern, 1, y.at(at), n);
    });
  } else if (repeats_short_row(walk, 1, 0)) {
    zip_with_pattern(run, walk.shape(), a, work, [&](const void* pattern, int64_t at, int64_t n) {
      row(pattern, 1, b.at(at), 1, y.at(at), n);
    });
  } else if (walk.shape().back() <= kTinyRow && count >= kShortRow * kShortRow) {
    zip_rows(run, expanded(run, left, shape), expanded(run, right, shape), result, work, row);
  } else {
    constexpr double kWorkPerRow = 16;
    walk.visit(run, work + kWorkPerRow / walk.shape().back(), [&](const auto& at, int64_t length) {
      row(a.at(at[0]), walk.step(0), b.at(at[1]), walk.step(1), y.at(at[2]), length);
    });
  }
}

void zip_rows(Call& call, DType result, double work, BinaryRow row) {
  const Tensor& a = call.input(0);
  const Tensor& b = call.input(1);
  require(call.input_count() == 2, "expected two inputs, got ", call.input_count());
  require(a.dtype() == b.dtype(), "the element types ", a.dtype(), " and ", b.dtype(), " differ");
  const Tensor& y = call.output_reusing(0, result, broadcast(a.shape(), b.shape()), {0, 1});
  zip_rows(call.run, a, b, y, work, row);
}

}  // namespace epkit
