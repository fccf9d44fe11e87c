#include <cmath>

#include "runtime/kernel.h"

namespace epkit {
namespace {

// Gaussian elimination with partial pivoting, in place. `run` is null off the run's own thread.
double eliminate(double* matrix, int64_t size, Run* run) {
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
    if (run && k % 16 == 15) {
      run->poll();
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
  const Scratch<double> copies = call.run.scratch<double>(threads * area);
  dispatch(Floats{}, x.dtype(), [&]<class T>() {
    call.run.parallel(y.count(), threads, [&](int64_t index, int thread) {
      double* copy = copies.data() + thread * area;
      std::copy_n(x.raw<T>() + index * area, area, copy);
      y.raw<T>()[index] = static_cast<T>(eliminate(copy, size, thread == 0 ? &call.run : nullptr));
    });
  });
}

EPKIT_FUNCTION(determinant, "Det");

}  // namespace
}  // namespace epkit
