// Constant floats that are kept in 16 bits where that changes none of them.
//
// The weights of a float16 or bfloat16 model qualify, and so do those of a float32 model that was
// exported from such a checkpoint. Decoding is bound by the time to read them.
#pragma once

#include "runtime/packing.h"
#include "simd/table.h"

namespace epkit {

class StoredFloats {
 public:
  StoredFloats() = default;
  explicit StoredFloats(packing::Array<float> floats) : floats_(std::move(floats)) {}

  // Changes to 16 bits, if that is exact.
  void try_to_narrow();
  void round_to_bfloat16();

  simd::StoredView view() const;

  friend void record(packing::Tape& tape, const StoredFloats& stored) {
    record(tape, stored.floats_);
    record(tape, stored.halves_);
    packing::record(tape, stored.format_);
  }
  friend void restore(packing::Tape& tape, StoredFloats& stored) {
    restore(tape, stored.floats_);
    restore(tape, stored.halves_);
    packing::restore(tape, stored.format_);
  }

 private:
  simd::StoredFormat format_ = simd::StoredFormat::kFloat32;
  packing::Array<float> floats_;  // One of the two is empty.
  packing::Array<uint16_t> halves_;
};

// A view from `index` on.
inline simd::StoredView advanced(simd::StoredView view, int64_t index) {
  const int64_t size = view.format == simd::StoredFormat::kFloat32 ? 4 : 2;
  return {static_cast<const std::byte*>(view.data) + index * size, view.format};
}

inline float element_of(simd::StoredView view, int64_t index) {
  float element;
  simd::table().read_stored(advanced(view, index), &element, 1);
  return element;
}

}  // namespace epkit
