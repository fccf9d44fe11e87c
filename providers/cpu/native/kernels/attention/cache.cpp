#include "kernels/attention/cache.h"

#include <cmath>
#include <cstring>

#include "kernels/primitives/convert.h"
#include "simd/table.h"

namespace epkit {
namespace {

constexpr int kNibbleZero = 8;

int quantize(float x, float scale, int64_t bits) {
  const float limit = static_cast<float>(1 << (bits - 1));
  const float steps = std::nearbyint(scale == 0 ? x : x * (1 / scale));
  return std::isnan(steps) ? 0 : static_cast<int>(std::clamp(steps, -limit, limit - 1));
}

}  // namespace

RowFormat::RowFormat(DType dtype, const HeadTensor& rows)
    : dtype_(dtype), bits_(8 * size_of(dtype)), size_(rows.size) {
  require(dtype == DType::kFloat || dtype == DType::kFloat16 || dtype == DType::kBfloat16,
          "a cache of ", dtype, " needs k_scale and v_scale");
}

RowFormat::RowFormat(Run& run, int64_t bits, const Tensor* scales, const HeadTensor& rows)
    : dtype_(bits == 8 ? DType::kInt8 : DType::kUint8), bits_(bits), size_(rows.size) {
  require(bits_ == 8 || (bits_ == 4 && size_ % 2 == 0), "heads of ", size_,
          " elements cannot be cached in ", bits_, " bits");
  const int64_t channels = rows.heads * rows.size;
  require(scales && (scales->count() == 1 || scales->count() == channels),
          "k_scale and v_scale must have 1 or ", channels, " elements");
  scales_ = run.scratch<float>(channels);
  if (scales->count() == 1) {
    std::fill_n(scales_.data(), channels, *scales->data<float>());
  } else {
    std::copy_n(scales->data<float>(), channels, scales_.data());
  }
}

void RowFormat::encode(const float* x, int64_t head, std::byte* row) const {
  if (dtype_ == DType::kFloat) {
    std::memcpy(row, x, bytes());
    return;
  }
  if (dtype_ == DType::kFloat16) {
    return simd::table().to_float16(x, reinterpret_cast<uint16_t*>(row), size_);
  }
  if (dtype_ == DType::kBfloat16) {
    std::transform(x, x + size_, reinterpret_cast<uint16_t*>(row), to_bfloat16);
    return;
  }
  const float* const scales = &scales_[head * size_];
  const auto code = [&](int64_t i) { return quantize(x[i], scales[i], bits_); };
  for (int64_t i = 0; i < bytes(); ++i) {
    row[i] = static_cast<std::byte>(
        bits_ == 8 ? code(i) : (code(2 * i) + kNibbleZero) | (code(2 * i + 1) + kNibbleZero) << 4);
  }
}

void RowFormat::decode(const std::byte* row, int64_t head, float* __restrict x) const {
  if (bits_ >= 16) {
    using enum simd::StoredFormat;
    const auto format = bits_ == 32 ? kFloat32 : dtype_ == DType::kFloat16 ? kFloat16 : kBfloat16;
    return simd::table().read_stored({row, format}, x, size_);
  }
  const float* const scales = &scales_[head * size_];
  if (bits_ == 8) {
    std::transform(scales, scales + size_, reinterpret_cast<const int8_t*>(row), x,
                   std::multiplies());
    return;
  }
  for (int64_t i = 0, count = bytes(); i < count; ++i) {
    const int pair = static_cast<int>(row[i]);
    x[2 * i] = scales[2 * i] * ((pair & 15) - kNibbleZero);
    x[2 * i + 1] = scales[2 * i + 1] * ((pair >> 4) - kNibbleZero);
  }
}

Cache::Cache(const Tensor* past, const HeadTensor& fresh, RowFormat format,
             const CacheLayout& layout, std::span<const Extent> extents)
    : past_(past), fresh_(fresh), format_(std::move(format)), layout_(layout), extents_(extents) {
  const int64_t rows = past ? past->dim(2) : 0;
  if (past) {
    const Shape expected = shape(layout.window > 0 ? layout.capacity : rows);
    require(past->dtype() == format_.dtype() && past->shape() == expected, "a cache of ",
            past->dtype(), past->shape(), " cannot take ", fresh.shape(), ", which needs one of ",
            format_.dtype(), expected);
  }
  for (const Extent& extent : extents) {
    require(extent.cached - layout.first_position(extent.cached) <= rows, "the lengths call for ",
            extent.cached, " earlier tokens, but the cache holds ", rows);
  }
}

Shape Cache::shape(int64_t rows) const {
  return {fresh_.batch, fresh_.heads, rows, format_.bytes() / size_of(format_.dtype())};
}

const std::byte* Cache::past_row(int64_t index, int64_t position) const {
  const int64_t first = layout_.first_position(extents_[index / fresh_.heads].cached);
  return past_->raw() + (index * past_->shape()[2] + position - first) * format_.bytes();
}

Tensor Cache::gather(Run& run, int64_t rows) const {
  const int64_t size = fresh_.size;
  const Tensor gathered = run.temporary(DType::kFloat, {fresh_.batch, fresh_.heads, rows, size});
  const int64_t count = gathered.empty() ? 0 : fresh_.batch * fresh_.heads;
  run.parallel(count, run.threads_for(gathered.count() / 2.0), [&](int64_t index, Worker& worker) {
    const int64_t batch = index / fresh_.heads, head = index % fresh_.heads;
    const Extent& extent = extents_[batch];
    // Fresh rows are rounded like the rest, so it does not matter how a text is cut into calls.
    const Scratch<std::byte> rounded = worker.scratch<std::byte>(format_.bytes());
    float* target = gathered.raw<float>() + index * rows * size;
    for (int64_t position = extent.origin; position < extent.origin + rows; ++position) {
      if (position < extent.cached) {
        format_.decode(past_row(index, position), head, target);
      } else if (position < extent.total) {
        format_.encode(fresh_.view.row(batch, head, position - extent.cached), head,
                       rounded.data());
        format_.decode(rounded.data(), head, target);
      } else {
        std::fill_n(target, size, 0.0f);
      }
      target += size;
    }
  });
  return gathered;
}

Tensor Cache::store(Call& call, int output) const {
  const Tensor present = cache_output(call, output, shape(layout_.capacity), format_.dtype());
  if (present.empty()) {
    return present;
  }
  const int64_t bytes = format_.bytes();
  const bool in_place = past_ && past_->raw() == present.raw();
  const auto store_head = [&](int64_t index) {
    const int64_t batch = index / fresh_.heads, head = index % fresh_.heads;
    const Extent& extent = extents_[batch];
    const int64_t first = layout_.first_position(extent.total);
    const int64_t kept = std::max<int64_t>(extent.cached - first, 0);
    std::byte* const rows = present.raw() + index * layout_.capacity * bytes;
    if (kept > 0 && past_row(index, first) != rows) {
      std::memmove(rows, past_row(index, first), kept * bytes);
    }
    for (int64_t position = first + kept; position < extent.stored; ++position) {
      format_.encode(fresh_.view.row(batch, head, position - extent.cached), head,
                     rows + (position - first) * bytes);
    }
    if (!in_place) {
      std::fill(rows + (extent.stored - first) * bytes, rows + layout_.capacity * bytes,
                std::byte{0});
    }
  };
  const double work = (in_place ? fresh_.rows : layout_.capacity) * (fresh_.size / 4.0);
  call.run.parallel_ranges(fresh_.batch * fresh_.heads, work, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      store_head(index);
    }
  });
  return present;
}

}  // namespace epkit
