// The cheapest path through a matrix of costs, from its first corner to its last.
#include "runtime/kernel.h"

namespace epkit {
namespace {

// Where the cheapest path to a cell comes from.
enum class From : uint8_t { kDiagonal, kAbove, kLeft };

Scratch<From> find_predecessors(Run& run, const float* costs, int64_t rows, int64_t columns) {
  Scratch<From> from = run.scratch<From>(rows * columns);
  // The totals of this row up to the current column, and of the row above from there on.
  const Scratch<float> totals = run.scratch<float>(columns);
  for (int64_t row = 0, cell = 0; row < rows; ++row) {
    float diagonal = 0, left = 0;
    for (int64_t column = 0; column < columns; ++column, ++cell) {
      run.tick();
      const float above = row > 0 ? totals[column] : 0;
      float best = left;
      from[cell] = From::kLeft;
      if (row > 0 && column > 0 && diagonal < above && diagonal < left) {
        best = diagonal;
        from[cell] = From::kDiagonal;
      } else if (row > 0 && (column == 0 || above < left)) {
        best = above;
        from[cell] = From::kAbove;
      }
      left = totals[column] = best + costs[cell];
      diagonal = above;
    }
  }
  return from;
}

void dynamic_time_warping(Call& call) {
  const Tensor& x = call.input(0);
  require(x.rank() == 2 || (x.rank() == 3 && x.dim(0) == 1),
          "expected one matrix of costs, got the shape ", x.shape());
  if (x.empty()) {
    call.output(0, DType::kInt32, {2, 0});
    return;
  }
  const int64_t rows = x.dim(-2), columns = x.dim(-1);
  require(std::max(rows, columns) <= INT32_MAX, "the positions in ", x.shape(), " exceed int32");
  const Scratch<From> from = find_predecessors(call.run, x.data<float>(), rows, columns);

  std::vector<int32_t> path_rows, path_columns;
  for (int64_t row = rows - 1, column = columns - 1; column >= 0;) {
    path_rows.push_back(row);
    path_columns.push_back(column);
    const From step = from[row * columns + column];
    row -= step != From::kLeft;
    column -= step != From::kAbove;
  }
  int32_t* const y = call.output(0, DType::kInt32, {2, std::ssize(path_rows)}).raw<int32_t>();
  std::ranges::reverse_copy(path_rows, y);
  std::ranges::reverse_copy(path_columns, y + path_rows.size());
}

EPKIT_FUNCTION(dynamic_time_warping, "DynamicTimeWarping");

}  // namespace
}  // namespace epkit
