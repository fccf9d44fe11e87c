// Finding numbers or strings in a list of them.
#pragma once

#include <unordered_map>

#include "runtime/run.h"

namespace epkit {

class Vocabulary {
 public:
  // For duplicate words, the last position is used. All NaNs are equal, and so are 0 and -0.
  explicit Vocabulary(const Tensor& words);

  int64_t size() const { return size_; }

  // The position of each element of `x`, or size() where it is not among the words.
  Scratch<int64_t> find(Run& run, const Tensor& x) const;

 private:
  DType dtype_;
  int64_t size_;
  std::unordered_map<uint64_t, int64_t> numbers_;
  std::vector<std::string> texts_;
  std::unordered_map<std::string_view, int64_t> strings_;
};

}  // namespace epkit
