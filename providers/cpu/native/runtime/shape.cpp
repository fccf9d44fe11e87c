#include "runtime/shape.h"

namespace epkit {
namespace {

void check_rank(int64_t rank) {
  require(rank >= 0 && rank <= kMaxRank, "a rank of ", rank, " is past the limit of ", kMaxRank);
}

}  // namespace

Shape::Shape(std::span<const int64_t> dims) {
  check_rank(std::ssize(dims));
  rank_ = static_cast<int>(dims.size());
  std::copy(dims.begin(), dims.end(), dims_);
}

Shape Shape::filled(int64_t rank, int64_t value) {
  check_rank(rank);
  Shape shape;
  shape.rank_ = static_cast<int>(rank);
  std::fill_n(shape.dims_, rank, value);
  return shape;
}

void Shape::push_back(int64_t dim) {
  check_rank(rank_ + 1);
  dims_[rank_++] = dim;
}

void Shape::extend(const Shape& more) {
  for (int64_t dim : more) {
    push_back(dim);
  }
}

void Shape::insert(int axis, int64_t dim) {
  push_back(dim);
  std::rotate(begin() + axis, end() - 1, end());
}

void Shape::erase(int axis) {
  std::copy(begin() + axis + 1, end(), begin() + axis);
  --rank_;
}

int64_t Shape::count() const {
  // Leaves room to multiply by an element's size.
  constexpr int64_t kLimit = int64_t{1} << 58;
  int64_t product = 1;
  bool empty = false;
  for (int64_t dim : *this) {
    require(dim >= 0, "the shape ", *this, " has a negative size");
    empty |= dim == 0;
    const bool overflows = __builtin_mul_overflow(product, std::max<int64_t>(dim, 1), &product);
    require(!overflows && product <= kLimit, "the size of the shape ", *this, " overflows");
  }
  return empty ? 0 : product;
}

Shape Shape::strides() const {
  Shape result = *this;
  int64_t stride = 1;
  for (int axis = rank_ - 1; axis >= 0; --axis) {
    result[axis] = stride;
    stride = checked_mul(stride, dims_[axis]);
  }
  return result;
}

void append(std::string& text, const Shape& shape) {
  text += '[';
  for (int axis = 0; axis < shape.rank(); ++axis) {
    text += message(axis ? ", " : "", shape[axis]);
  }
  text += ']';
}

int normalize_axis(int64_t axis, int rank) {
  require(axis >= -rank && axis < rank, "axis ", axis, " is out of range for rank ", rank);
  return static_cast<int>(axis < 0 ? axis + rank : axis);
}

Shape broadcast(const Shape& a, const Shape& b) {
  const Shape& shorter = a.rank() < b.rank() ? a : b;
  Shape result = a.rank() < b.rank() ? b : a;
  const int lead = result.rank() - shorter.rank();
  for (int axis = 0; axis < shorter.rank(); ++axis) {
    int64_t& dim = result[lead + axis];
    if (dim == 1) {
      dim = shorter[axis];
    }
    require(shorter[axis] == dim || shorter[axis] == 1, "the shapes ", a, " and ", b,
            " do not broadcast");
  }
  return result;
}

Shape broadcast_strides(const Shape& from, const Shape& to) {
  const int lead = to.rank() - from.rank();
  require(lead >= 0, "the shape ", from, " does not broadcast to ", to);
  const Shape dense = from.strides();
  Shape strides = Shape::filled(to.rank(), 0);
  for (int axis = 0; axis < from.rank(); ++axis) {
    if (from[axis] != 1) {
      require(from[axis] == to[lead + axis], "the shape ", from, " does not broadcast to ", to);
      strides[lead + axis] = dense[axis];
    }
  }
  return strides;
}

int64_t offset_of(int64_t index, const Shape& shape, const Shape& strides) {
  int64_t offset = 0;
  for (int axis = shape.rank() - 1; axis >= 0 && index > 0; --axis) {
    offset += index % shape[axis] * strides[axis];
    index /= shape[axis];
  }
  return offset;
}

}  // namespace epkit
