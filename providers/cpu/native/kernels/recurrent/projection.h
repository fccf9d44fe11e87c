// The matrix products of a recurrent layer, whatever form its weights take.
#pragma once

#include <memory>

#include "kernels/primitives/precision.h"
#include "runtime/run.h"

namespace epkit {

// y += x * weights, for dense rows of x; or with a bias, y = bias + x * weights.
template <class T>
class Projection {
 public:
  struct Rows {
    const T* x;
    int64_t count;
    T* y;
    int64_t y_stride;
    int64_t turn = 0;  // Counts the calls of a series.
    const T* bias = nullptr;
  };

  virtual ~Projection() = default;
  virtual void add_to(Worker& worker, const Rows& rows) const = 0;
};

enum class Use { kOnce, kEveryStep };

// From dense weights of shape [outputs, inputs], which it copies.
template <class T>
std::unique_ptr<Projection<T>> dense_projection(const T* weights, int64_t outputs, int64_t inputs,
                                                Use use, Precision precision = {});

}  // namespace epkit
