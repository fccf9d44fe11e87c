#include <cmath>

#include "runtime/kernel.h"

namespace epkit {
namespace {

// Gauss-Jordan elimination with partial pivoting, on the matrix with the identity beside it. A
// singular matrix has a pivot of zero, which gives infinities and NaNs.
template <class T>
void invert(Worker& worker, const T* x, int64_t size, T* y) {
  const int64_t width = 2 * size;
  const Scratch<double> augmented = worker.scratch<double>(size * width);
  const auto row = [&](int64_t index) { return augmented.data() + index * width; };
  for (int64_t i = 0; i < size; ++i) {
    std::fill_n(std::copy_n(x + i * size, size, row(i)), size, 0.0);
    row(i)[size + i] = 1;
  }
  for (int64_t k = 0; k < size; ++k) {
    int64_t pivot = k;
    for (int64_t i = k + 1; i < size; ++i) {
      if (std::abs(row(i)[k]) > std::abs(row(pivot)[k])) {
        pivot = i;
      }
    }
    double* const top = row(k);
    if (pivot != k) {
      std::swap_ranges(top + k, top + width, row(pivot) + k);
    }
    const double divisor = top[k];
    std::transform(top + k, top + width, top + k, [&](double entry) { return entry / divisor; });
    for (int64_t i = 0; i < size; ++i) {
      if (i == k) {
        continue;
      }
      double* __restrict const other = row(i);
      const double factor = other[k];
      for (int64_t column = k + 1; column < width; ++column) {
        other[column] -= factor * top[column];
      }
    }
    if (k % 16 == 15) {
      worker.poll();
    }
  }
  for (int64_t i = 0; i < size; ++i) {
    std::copy_n(row(i) + size, size, y + i * size);
  }
}

void inverse(Call& call) {
  const Tensor& x = call.input(0);
  require(x.rank() >= 2 && x.dim(-1) == x.dim(-2), "expected square matrices, got ", x.shape());
  const Tensor& y = call.output(0, x.dtype(), x.shape());
  if (y.empty()) {
    return;
  }
  const int64_t size = x.dim(-1), area = size * size;
  const int threads = call.run.threads_for(1.5 * x.count() * size);
  dispatch(Floats{}, x.dtype(), [&]<class T>() {
    call.run.parallel(x.count() / area, threads, [&](int64_t index, Worker& worker) {
      invert(worker, x.raw<T>() + index * area, size, y.raw<T>() + index * area);
    });
  });
}

EPKIT_FUNCTION(inverse, "Inverse");

}  // namespace
}  // namespace epkit
