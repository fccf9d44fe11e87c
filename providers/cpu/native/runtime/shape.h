// Shapes, and the arithmetic on axes that most kernels need.
#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <span>

#include "runtime/fault.h"

namespace epkit {

constexpr int kMaxRank = 16;

// One integer per axis, kept inline: a shape, strides, a permutation or a position.
class Shape {
 public:
  Shape() = default;
  Shape(std::initializer_list<int64_t> dims) : Shape(std::span(dims.begin(), dims.size())) {}
  explicit Shape(std::span<const int64_t> dims);
  static Shape filled(int64_t rank, int64_t value);

  int rank() const { return rank_; }
  int64_t& operator[](int64_t axis) { return dims_[axis]; }
  int64_t operator[](int64_t axis) const { return dims_[axis]; }
  int64_t& back() { return dims_[rank_ - 1]; }
  int64_t back() const { return dims_[rank_ - 1]; }
  int64_t* begin() { return dims_; }
  int64_t* end() { return dims_ + rank_; }
  const int64_t* begin() const { return dims_; }
  const int64_t* end() const { return dims_ + rank_; }

  void push_back(int64_t dim);
  void extend(const Shape& more);
  void insert(int axis, int64_t dim);
  void erase(int axis);

  // The axes in [first, last).
  Shape slice(int first, int last) const { return Shape(std::span(dims_ + first, dims_ + last)); }

  // The number of elements. Fails on a negative size, or if the non-zero sizes overflow; so any
  // partial product of a tensor's shape is safe.
  int64_t count() const;
  int64_t count(int first, int last) const { return slice(first, last).count(); }

  // The strides, in elements, of a dense row-major tensor.
  Shape strides() const;

  bool operator==(const Shape& other) const {
    return std::equal(begin(), end(), other.begin(), other.end());
  }

 private:
  int rank_ = 0;
  int64_t dims_[kMaxRank] = {};
};

void append(std::string& text, const Shape& shape);

// Checks an axis in [-rank, rank) and counts it from the front.
int normalize_axis(int64_t axis, int rank);

// The shape of a numpy-style broadcast.
Shape broadcast(const Shape& a, const Shape& b);

// Strides that read a dense tensor of shape `from` as if it had shape `to`.
Shape broadcast_strides(const Shape& from, const Shape& to);

// The offset, under `strides`, of the element that comes `index`-th in `shape`.
int64_t offset_of(int64_t index, const Shape& shape, const Shape& strides);

constexpr int64_t ceil_div(int64_t a, int64_t b) {
  return a / b + (a % b > 0);
}

constexpr int64_t round_up(int64_t a, int64_t multiple) {
  return ceil_div(a, multiple) * multiple;
}

}  // namespace epkit
