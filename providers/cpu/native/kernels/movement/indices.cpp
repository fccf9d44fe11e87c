#include "kernels/movement/indices.h"

#include "kernels/primitives/scalar.h"
#include "kernels/primitives/walk.h"

namespace epkit {

namespace {

// y[i] = first + i * step + index[i] * stride
template <class T>
void resolve(const T* indices, int64_t count, int64_t size, int64_t stride, int64_t first,
             int64_t step, int64_t* y) {
  for (int64_t i = 0; i < count; ++i) {
    y[i] = first + i * step + normalize_index(indices[i], size) * stride;
  }
}

}  // namespace

Positions axis_positions(Run& run, const Tensor& indices, int64_t size) {
  Positions positions(run, indices.count());
  dispatch(Types<int64_t, int32_t>{}, indices.dtype(), [&]<class T>() {
    run.parallel_ranges(indices.count(), 1, [&](int64_t begin, int64_t end) {
      resolve(indices.raw<T>() + begin, end - begin, size, 1, 0, 0, &positions[begin]);
    });
  });
  return positions;
}

Positions element_positions(Run& run, const Tensor& indices, const Shape& shape, int axis) {
  bool fits = indices.rank() == shape.rank();
  for (int other = 0; fits && other < shape.rank(); ++other) {
    fits = other == axis || indices.shape()[other] <= shape[other];
  }
  require(fits, "indices of shape ", indices.shape(), " do not fit ", shape, " along axis ", axis);
  Positions positions(run, indices.count());
  Shape strides = shape.strides();
  const int64_t axis_stride = std::exchange(strides[axis], 0);
  const Walk<2> walk(indices.shape(), {indices.shape().strides(), strides});
  dispatch(Types<int64_t, int32_t>{}, indices.dtype(), [&]<class T>() {
    walk.visit(run, 1, [&](const auto& at, int64_t length) {
      resolve(indices.raw<T>() + at[0], length, shape[axis], axis_stride, at[1], walk.step(1),
              &positions[at[0]]);
    });
  });
  return positions;
}

TupleIndexing::TupleIndexing(const Shape& indices, const Shape& shape, int64_t batch_rank) {
  require(batch_rank >= 0 && batch_rank < indices.rank() &&
              indices.back() <= shape.rank() - batch_rank &&
              indices.slice(0, batch_rank) == shape.slice(0, batch_rank),
          "indices of shape ", indices, " do not fit ", shape, " with ", batch_rank, " batch axes");
  batch = shape.slice(0, batch_rank);
  indexed = shape.slice(batch_rank, batch_rank + indices.back());
  slice = shape.slice(batch_rank + indices.back(), shape.rank());
  picked = indices.slice(0, indices.rank() - 1);
  picked.extend(slice);
}

Positions TupleIndexing::positions(Run& run, const Tensor& indices) const {
  Positions result(run, indices.shape().count(0, indices.rank() - 1));
  const int64_t per_batch = indices.shape().count(batch.rank(), indices.rank() - 1);
  dispatch(Types<int64_t, int32_t>{}, indices.dtype(), [&]<class T>() {
    run.parallel_ranges(result.count(), 4 + indexed.rank(), [&](int64_t begin, int64_t end) {
      const T* coordinate = indices.raw<T>() + begin * indexed.rank();
      for (int64_t i = begin; i < end; ++i) {
        int64_t position = batch.rank() > 0 ? i / per_batch : 0;
        for (int64_t size : indexed) {
          position = position * size + normalize_index(*coordinate++, size);
        }
        result[i] = position;
      }
    });
  });
  return result;
}

}  // namespace epkit
