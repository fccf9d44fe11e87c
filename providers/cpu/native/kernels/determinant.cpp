#include <cmath>

#include "runtime/kernel.h"

namespace epkit {
namespace {

// Gaussian elimination with partial pivoting, on a copy.
template <class T>
double eliminate(Worker& worker, const T* x, int64_t size) {
  const Scratch<double> copy = worker.scratch<double>(size * size);
  double* const matrix = copy.data();
  std::copy_n(x, copy.size(), matrix);
  double product = 1;
  for (int64_t k = 0; k < size; ++k) {
    double* top = matrix + k * size;
    double* pivot = top;
    for (double* row = top + size; row < matrix + size * size; row += size) {
      if (std::abs(row[k]) > std::abs(pivot[k]) || std::isnan(row[k])) {
        pivot = row;
      }
    }
    if (pivot != top) {
      std::swap_ranges(top + k, top + size, pivot + k);
      product = -product;
    }
    product *= top[k];
    for (double* row = top + size; top[k] != 0 && row < matrix + size * size; row += size) {
      const double factor = row[k] / top[k];
      for (int64_t column = k + 1; column < size; ++column) {
        row[column] -= factor * top[column];
      }
    }
    if (k % 16 == 15) {
      worker.poll();
    }
  }
  return product;
}

void determinant(Call& call) {
  const Tensor& x = call.input(0);
  require(x.rank() >= 2 && x.dim(-1) == x.dim(-2), "expected square matrices, got ", x.shape());
  const Tensor& y = call.output(0, x.dtype(), x.shape().slice(0, x.rank() - 2));
  if (y.empty()) {
    return;
  }
  const int64_t size = x.dim(-1), area = size * size;
  const int threads = call.run.threads_for(0.3 * x.count() * size);
  dispatch(Floats{}, x.dtype(), [&]<class T>() {
    call.run.parallel(y.count(), threads, [&](int64_t index, Worker& worker) {
      y.raw<T>()[index] = static_cast<T>(eliminate(worker, x.raw<T>() + index * area, size));
    });
  });
}

EPKIT_FUNCTION(determinant, "Det");

}  // namespace
}  // namespace epkit
