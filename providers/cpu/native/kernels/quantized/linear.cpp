// Quantizing and dequantizing. Narrow floats are cast from and to float32 around these kernels.
#include <cmath>

#include "kernels/quantized/bytes.h"
#include "runtime/kernel.h"

namespace epkit {
namespace {

constexpr double kWorkPerVectorised = 0.5;

// Which scale and zero point each element has: one for all, one for each index along an axis, or
// one for each block along it.
class Granularity {
 public:
  explicit Granularity(const Setup& setup)
      : axis_(setup.integer("axis")), block_size_(setup.integer("block_size")) {
    require(block_size_ >= 0, "the block size ", block_size_, " is negative");
  }

  // Covers `x` with calls of body(element, count, parameter, step): the parameters of consecutive
  // elements are `step` apart, which is 0 or 1.
  using Body = FunctionRef<void(int64_t, int64_t, int64_t, int64_t)>;
  void visit(Run& run, const Tensor& x, const Tensor& parameters, double work, Body body) const {
    if (parameters.count() == 1) {
      return run.parallel_ranges(
          x.count(), work, [&](int64_t begin, int64_t end) { body(begin, end - begin, 0, 0); });
    }
    // The attribute defaults to 1, but for a vector that can only mean axis 0.
    const int axis = x.rank() == 1 && axis_ == 1 ? 0 : normalize_axis(axis_, x.rank());
    const int64_t size = x.shape()[axis];
    const int64_t blocks = block_size_ ? ceil_div(size, block_size_) : size;
    Shape expected = block_size_ ? x.shape() : Shape{size};
    expected[block_size_ ? axis : 0] = blocks;
    require(parameters.shape() == expected, "the scale of ", x.shape(), " along axis ", axis,
            " should have the shape ", expected, ", not ", parameters.shape());
    if (x.empty()) {
      return;
    }
    const int64_t inner = x.shape().count(axis + 1, x.rank());
    const int64_t length = inner > 1 ? inner : size;
    run.parallel_ranges(x.count() / length, work * length, [&](int64_t begin, int64_t end) {
      for (int64_t line = begin; line < end; ++line) {
        if (!block_size_) {
          body(line * length, length, inner > 1 ? line % size : 0, inner > 1 ? 0 : 1);
        } else if (inner > 1) {
          body(line * inner, inner, (line / size * blocks + line % size / block_size_) * inner, 1);
        } else {
          for (int64_t block = 0; block < blocks; ++block) {
            const int64_t start = block * block_size_;
            body(line * size + start, std::min(block_size_, size - start), line * blocks + block,
                 0);
          }
        }
      }
    });
  }

 private:
  int64_t axis_, block_size_;
};

// How a quantized type lies in the storage type T.
template <class T>
struct Coding {
  int bits = 8 * sizeof(T);  // The low ones.

  static constexpr bool kFloat = std::is_same_v<T, float>;
  float lowest() const { return std::is_signed_v<T> ? -std::ldexp(1.0f, bits - 1) : 0; }
  float highest() const { return lowest() + std::ldexp(1.0f, bits) - 1; }

  auto read(T stored) const {
    if constexpr (kFloat) {
      return stored;
    } else if constexpr (sizeof(T) == 4) {
      return int64_t{stored};
    } else {
      const int unused = 8 * sizeof(T) - bits;
      return static_cast<T>(stored << unused) >> unused;
    }
  }
};

template <class Body>
void with_coding(DType dtype, Body&& body) {
  switch (dtype) {
    case DType::kInt2:
    case DType::kInt4:
      return body(Coding<int8_t>{dtype == DType::kInt2 ? 2 : 4});
    case DType::kUint2:
    case DType::kUint4:
      return body(Coding<uint8_t>{dtype == DType::kUint2 ? 2 : 4});
    default:
      dispatch(Types<int8_t, uint8_t, int16_t, uint16_t, int32_t, float>{}, dtype,
               [&]<class T>() { body(Coding<T>{}); });
  }
}

bool is_byte(DType dtype) {
  return dtype == DType::kInt8 || dtype == DType::kUint8;
}

void check_matching(const Tensor& scale, const Tensor* zero) {
  if (zero && (scale.count() != 1 || zero->count() != 1)) {
    require(zero->shape() == scale.shape(), "the zero point has the shape ", zero->shape(),
            ", but the scale has ", scale.shape());
  }
}

// To integers; or to float32, without rounding.
class QuantizeLinear final : public Kernel {
 public:
  explicit QuantizeLinear(const Setup& setup)
      : granularity_(setup), dtype_(setup.dtype("output_dtype")) {
    require(dtype_ != DType::kInt32, "cannot quantize to int32");
  }

  void run(Call& call) const override {
    const Tensor& x = call.input(0);
    const Tensor& scale = call.input(1);
    const Tensor* zero = call.optional_input(2);
    const Tensor& y = call.output(0, dtype_, x.shape());
    check_zero_point(y, zero);
    check_matching(scale, zero);
    const float* const source = x.data<float>();
    const float* const scales = scale.data<float>();
    with_coding(dtype_, [&]<class T>(Coding<T> coding) {
      const T* const zeros = zero ? zero->raw<T>() : nullptr;
      T* const target = y.raw<T>();
      const float low = coding.lowest(), high = coding.highest();
      const auto convert = [&](int64_t first, int64_t count, int64_t parameter, int64_t step) {
        if (step == 0 && is_byte(dtype_)) {
          const auto rounding = byte_rounding(dtype_, zeros ? zeros[parameter] : 0);
          return simd::quantized_table().quantize(source + first, scales[parameter], rounding,
                                                  y.raw<uint8_t>() + first, count);
        }
        for (int64_t i = first; i < first + count; ++i, parameter += step) {
          const float ratio = source[i] / scales[parameter];
          if constexpr (Coding<T>::kFloat) {
            target[i] = zeros ? ratio + zeros[parameter] : ratio;
          } else {
            const float moved = std::rint(ratio) + (zeros ? coding.read(zeros[parameter]) : 0);
            const auto number = static_cast<int64_t>(moved > low ? std::min(moved, high) : low);
            target[i] = static_cast<T>(number & ((int64_t{1} << coding.bits) - 1));
          }
        }
      };
      granularity_.visit(call.run, x, scale, is_byte(dtype_) ? kWorkPerVectorised : 4, convert);
    });
  }

 private:
  Granularity granularity_;
  DType dtype_;
};

class DequantizeLinear final : public Kernel {
 public:
  explicit DequantizeLinear(const Setup& setup) : granularity_(setup) {}

  void run(Call& call) const override {
    const Tensor& x = call.input(0);
    const Tensor& scale = call.input(1);
    const Tensor* zero = call.optional_input(2);
    check_zero_point(x, zero);
    check_matching(scale, zero);
    const float* const scales = scale.data<float>();
    float* const target = call.output(0, DType::kFloat, x.shape()).raw<float>();
    with_coding(x.dtype(), [&]<class T>(Coding<T> coding) {
      const T* const source = x.raw<T>();
      const T* const zeros = zero ? zero->raw<T>() : nullptr;
      const auto convert = [&](int64_t first, int64_t count, int64_t parameter, int64_t step) {
        if (step == 0 && is_byte(x.dtype())) {
          const uint8_t flip = flip_of(x);
          const int32_t offset = (zero ? zero->raw<uint8_t>()[parameter] : 0) ^ flip;
          return simd::quantized_table().dequantize(
              {x.raw<uint8_t>() + first, flip, offset, scales[parameter]}, target + first, count);
        }
        for (int64_t i = first; i < first + count; ++i, parameter += step) {
          const auto offset = zeros ? coding.read(zeros[parameter]) : 0;
          target[i] = static_cast<float>(coding.read(source[i]) - offset) * scales[parameter];
        }
      };
      granularity_.visit(call.run, x, scale, is_byte(x.dtype()) ? kWorkPerVectorised : 2, convert);
    });
  }

 private:
  Granularity granularity_;
};

void dynamic_quantize(Call& call) {
  constexpr int64_t kChunk = 8 << 10;
  const simd::QuantizedTable& table = simd::quantized_table();
  const Tensor& x = call.input(0);
  const float* const source = x.data<float>();
  const int64_t chunks = ceil_div(x.count(), kChunk);
  const int threads = call.run.threads_for(x.count() * kWorkPerVectorised);
  const auto size_of_chunk = [&](int64_t i) { return std::min(kChunk, x.count() - i * kChunk); };

  const Scratch<float> bounds = call.run.scratch<float>(2 * chunks);
  call.run.parallel(chunks, threads, [&](int64_t i, Worker&) {
    float low = 0, high = 0;
    table.extend_range(source + i * kChunk, size_of_chunk(i), &low, &high);
    bounds[2 * i] = low;
    bounds[2 * i + 1] = high;
  });
  float low = 0, high = 0;
  table.extend_range(bounds.data(), 2 * chunks, &low, &high);
  const float scale = high == low ? 1 : (high - low) / UINT8_MAX;
  const auto zero =
      static_cast<uint8_t>(std::rint(std::fmin(std::fmax(-low / scale, 0), UINT8_MAX)));

  uint8_t* const y = call.output(0, DType::kUint8, x.shape()).raw<uint8_t>();
  const simd::ByteRounding rounding = byte_rounding(DType::kUint8, zero);
  call.run.parallel(chunks, threads, [&](int64_t i, Worker&) {
    table.quantize(source + i * kChunk, scale, rounding, y + i * kChunk, size_of_chunk(i));
  });
  *call.output(1, DType::kFloat, {}).raw<float>() = scale;
  *call.output(2, DType::kUint8, {}).raw<uint8_t>() = zero;
}

EPKIT_KERNEL(QuantizeLinear, "QuantizeLinear");
EPKIT_KERNEL(DequantizeLinear, "DequantizeLinear");
EPKIT_FUNCTION(dynamic_quantize, "DynamicQuantizeLinear");

}  // namespace
}  // namespace epkit
