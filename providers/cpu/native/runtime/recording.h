// What the steps of a profiled run did, and when.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "runtime/value.h"

namespace epkit {

struct Step;

// Kernels evict the caches between any two records, so these are compact and allocate nothing.
class Recording {
 public:
  // Types and shapes: for each tensor its DType, its rank, and that many dimensions.
  using Signature = std::span<const int64_t>;

  struct Extent {
    size_t begin = 0;
    size_t end = 0;
  };

  struct Record {
    const Step* step;
    int64_t start_ns;
    int64_t duration_ns;
    Extent inputs;
    Extent outputs;
  };

  // A long loop must not fill memory with its own profile.
  bool full() const { return records_.size() >= kMaxRecords; }
  void count_dropped() { ++dropped_; }
  int64_t dropped() const { return dropped_; }

  // The signature of value_at(0) to value_at(count - 1), leaving out what is not a tensor.
  template <class ValueAt>
  Extent describe(size_t count, ValueAt value_at) {
    const size_t begin = signatures_.size();
    for (size_t index = 0; index < count; ++index) {
      if (const Tensor* tensor = std::get_if<Tensor>(&value_at(index))) {
        const Shape& shape = tensor->shape();
        signatures_.push_back(static_cast<int64_t>(tensor->dtype()));
        signatures_.push_back(shape.rank());
        signatures_.insert(signatures_.end(), shape.begin(), shape.end());
      }
    }
    return {begin, signatures_.size()};
  }

  void add(const Record& record) { records_.push_back(record); }

  const std::vector<Record>& records() const { return records_; }
  Signature signature(Extent extent) const {
    return Signature(signatures_).subspan(extent.begin, extent.end - extent.begin);
  }

 private:
  static constexpr size_t kMaxRecords = 200'000;

  std::vector<Record> records_;
  std::vector<int64_t> signatures_;
  int64_t dropped_ = 0;
};

}  // namespace epkit
