#pragma once

#include "common.cuh"

namespace epkit {

// A batch of matrices. Each row is contiguous, and starts and ends on a boundary of 16 bytes.
template <typename T>
struct Matrices {
  T* data;
  i64 batch_stride;
  i64 row_stride;

  __device__ T* row(i32 batch, i32 index) const {
    return data + batch * static_cast<i32>(batch_stride) + index * static_cast<i32>(row_stride);
  }
};

}  // namespace epkit
