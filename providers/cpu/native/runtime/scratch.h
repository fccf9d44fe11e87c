#pragma once

#include <cstdint>
#include <span>

#include "runtime/memory.h"

namespace epkit {

// Uninitialised working memory that returns to its arena at the end of its scope.
//
// The code that fills scratch asks its Worker for it, so that no caller has to guess a size. Where
// scratch must be handed on, it goes as a span.
template <class T>
class Scratch {
 public:
  Scratch() = default;
  Scratch(Arena& arena, int64_t count)
      : buffer_(&arena, checked_mul(count, sizeof(T))), count_(count) {}

  T* data() const { return reinterpret_cast<T*>(buffer_.data()); }
  int64_t size() const { return count_; }
  std::span<T> span() const { return {data(), static_cast<size_t>(count_)}; }
  T& operator[](int64_t index) const { return data()[index]; }

 private:
  Buffer buffer_;
  int64_t count_ = 0;
};

}  // namespace epkit
