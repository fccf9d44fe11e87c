#include "kernels/primitives/stored_floats.h"

#include <bit>
#include <cstring>

#include "kernels/primitives/convert.h"

namespace epkit {
namespace {

using simd::StoredFormat;

constexpr int64_t kChunk = 1024;

void narrow(const float* x, StoredFormat format, uint16_t* y, int64_t count) {
  if (format == StoredFormat::kFloat16) {
    return simd::table().to_float16(x, y, count);
  }
  for (int64_t i = 0; i < count; ++i) {
    y[i] = std::bit_cast<uint32_t>(x[i]) >> 16;
  }
}

bool is_exact(std::span<const float> floats, StoredFormat format) {
  for (int64_t done = 0; done < std::ssize(floats); done += kChunk) {
    const int64_t count = std::min(kChunk, std::ssize(floats) - done);
    uint16_t halves[kChunk];
    float again[kChunk];
    narrow(&floats[done], format, halves, count);
    simd::table().read_stored({halves, format}, again, count);
    if (std::memcmp(again, &floats[done], count * sizeof(float)) != 0) {
      return false;
    }
  }
  return true;
}

}  // namespace

void StoredFloats::try_to_narrow() {
  const std::span<const float> floats = floats_.span();
  for (const StoredFormat format : {StoredFormat::kBfloat16, StoredFormat::kFloat16}) {
    if (!floats.empty() && is_exact(floats, format)) {
      halves_ = packing::Array<uint16_t>(floats.size());
      narrow(floats.data(), format, halves_.data(), floats.size());
      floats_ = {};
      format_ = format;
      return;
    }
  }
}

void StoredFloats::round_to_bfloat16() {
  halves_ = packing::Array<uint16_t>(floats_.span().size());
  std::ranges::transform(floats_.span(), halves_.data(), [](float x) { return to_bfloat16(x); });
  floats_ = {};
  format_ = StoredFormat::kBfloat16;
}

simd::StoredView StoredFloats::view() const {
  if (format_ == StoredFormat::kFloat32) {
    return {floats_.data(), format_};
  }
  return {halves_.data(), format_};
}

}  // namespace epkit
