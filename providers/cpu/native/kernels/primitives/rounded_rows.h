// The left-hand side of a product in bfloat16.
#pragma once

#include "kernels/primitives/gemm.h"

namespace epkit {

// Rounds the floats of another source as they are fetched. Its own columns are words.
class RoundedRows final : public RowSource {
 public:
  RoundedRows(const RowSource& floats, int64_t depth, const simd::Bfloat16Table& loops)
      : floats_(floats), depth_(depth), loops_(loops) {}

  Block fetch(Worker& worker, int64_t row, int64_t rows, int64_t k, int64_t words) const override;
  bool gathers() const override { return true; }

  // All of it at once, with the worker's threads.
  Block fetch_all(Worker& worker, int64_t rows, int64_t words) const;

 private:
  void round(Worker& worker, int64_t row, int64_t rows, int64_t k, int64_t words, float* y,
             int64_t stride) const;

  const RowSource& floats_;
  int64_t depth_;
  const simd::Bfloat16Table& loops_;
};

}  // namespace epkit
