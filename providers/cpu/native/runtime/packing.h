// Saving what kernels pack, so that a program can be built again without packing.
//
// While a kernel is constructed, what it makes through `pack_or_restore` is put on a tape, in
// order. When the same kernel is constructed from that tape, the packing is skipped and its arrays
// point into the tape's memory. A kernel that takes no part still works: it packs again.
#pragma once

#include <algorithm>
#include <memory>
#include <span>
#include <type_traits>
#include <vector>

#include "runtime/memory.h"

namespace epkit::packing {

struct Bytes {
  std::shared_ptr<void> data;
  int64_t size = 0;
};

// The calling thread's tape, for as long as it lives.
class Tape {
 public:
  // A tape that records.
  Tape();
  // A tape that replays. Each of `items` is aligned to kAlignment.
  explicit Tape(std::vector<Bytes> items);
  Tape(const Tape&) = delete;
  ~Tape();

  static Tape* current();

  bool replaying() const { return replaying_; }
  const std::vector<Bytes>& items() const { return items_; }
  bool replaces(const void* constant) const;
  bool at_end() const { return !replaying_ || position_ == items_.size(); }

  void put(Bytes item) { items_.push_back(std::move(item)); }
  const Bytes& take();
  void mark_replaced(const void* constant) { replaced_.push_back(constant); }

 private:
  bool replaying_ = false;
  std::vector<Bytes> items_;
  size_t position_ = 0;
  std::vector<const void*> replaced_;
};

Bytes allocate(int64_t size);

// An aligned array that is written completely while packing, and only read afterwards.
template <class T>
class Array {
 public:
  Array() = default;
  explicit Array(int64_t count) : bytes_(allocate(checked_mul(count, sizeof(T)))) {}

  T* data() const { return static_cast<T*>(bytes_.data.get()); }
  std::span<T> span() const { return {data(), bytes_.size / sizeof(T)}; }
  // Leaves the rest out of what is saved.
  void shorten(int64_t count) { bytes_.size = count * sizeof(T); }

  friend void record(Tape& tape, const Array& array) { tape.put(array.bytes_); }
  friend void restore(Tape& tape, Array& array) {
    const Bytes& item = tape.take();
    array.bytes_ = item.size > 0 ? item : Bytes{};
  }

 private:
  Bytes bytes_;
};

// Vectors and single values are copied.
template <class T>
void record(Tape& tape, const std::vector<T>& items) {
  static_assert(std::is_trivially_copyable_v<T>);
  const Bytes copy = allocate(items.size() * sizeof(T));
  std::copy(items.begin(), items.end(), static_cast<T*>(copy.data.get()));
  tape.put(copy);
}

template <class T>
void restore(Tape& tape, std::vector<T>& items) {
  const Bytes& item = tape.take();
  const T* first = static_cast<const T*>(item.data.get());
  items.assign(first, first + item.size / sizeof(T));
}

template <class T>
using Stored = std::conditional_t<std::is_floating_point_v<T>, double, int64_t>;

template <class T>
  requires std::is_scalar_v<T>
void record(Tape& tape, const T& value) {
  record(tape, std::vector{static_cast<Stored<T>>(value)});
}

template <class T>
  requires std::is_scalar_v<T>
void restore(Tape& tape, T& value) {
  std::vector<Stored<T>> stored;
  restore(tape, stored);
  value = static_cast<T>(stored.at(0));
}

// Whether work that only serves the packing can be left out.
inline bool replaying() {
  return Tape::current() && Tape::current()->replaying();
}

// `pack` sets all of `results`, and nothing else that is kept. Calls must not nest.
template <class Pack, class... Results>
void pack_or_restore(Pack pack, Results&... results) {
  Tape* const tape = Tape::current();
  if (replaying()) {
    (restore(*tape, results), ...);
    return;
  }
  pack();
  if (tape) {
    (record(*tape, results), ...);
  }
}

// Promises that the elements of the constant input at this address reach the kernel through
// `pack_or_restore` alone. If it is consumed it is then not saved, and reads as zeros in a replay.
inline void replaces(const void* constant) {
  if (Tape* const tape = Tape::current()) {
    tape->mark_replaced(constant);
  }
}

}  // namespace epkit::packing
