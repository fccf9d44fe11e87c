// GatherBlockQuantized: rows of an embedding table that is dequantized only where it is read.
#include "kernels/primitives/narrow_types.h"
#include "runtime/kernel.h"

namespace epkit {
namespace {

// A tensor of codes: one in each byte, or for uint8 several, packed along the last axis.
class Codes {
 public:
  Codes(const Tensor& tensor, int64_t packed_bits) : data_(tensor.raw<uint8_t>()) {
    const float* const floats = byte_float_values(tensor.dtype());
    const std::optional<IntegerFormat> format = integer_format(tensor.dtype());
    require(floats || format || tensor.dtype() == DType::kUint8, "cannot gather elements of type ",
            tensor.dtype());
    bits_ = floats || format ? 8 : packed_bits;
    for (int code = 0; code < 256; ++code) {
      values_[code] = floats ? floats[code] : format ? format->decode(code) : code;
    }
  }

  int64_t per_byte() const { return 8 / bits_; }
  float operator[](int64_t index) const {
    const int64_t bit = index * bits_;
    return values_[(data_[bit >> 3] >> (bit & 7)) & ((1 << bits_) - 1)];
  }

 private:
  const uint8_t* data_;
  int64_t bits_;
  float values_[256];
};

class GatherBlockQuantized final : public Kernel {
 public:
  explicit GatherBlockQuantized(const Setup& setup)
      : bits_(setup.integer("bits")),
        block_size_(setup.integer("block_size")),
        gather_axis_(setup.integer("gather_axis")),
        quantize_axis_(setup.integer("quantize_axis")) {
    require(bits_ == 2 || bits_ == 4 || bits_ == 8, "codes have 2, 4 or 8 bits, not ", bits_);
    require(block_size_ >= 0, "the block size ", block_size_, " is negative");
  }

  void run(Call& call) const override {
    const Tensor& data = call.input(0);
    const Tensor& indices = call.input(1);
    const Tensor& scales = call.input(2);
    const Tensor* zero_points = call.optional_input(3);
    const int gather_axis = normalize_axis(gather_axis_, data.rank());
    const int quantize_axis = normalize_axis(quantize_axis_, data.rank());
    const Codes codes(data, bits_);
    Shape shape = data.shape();
    shape.back() *= codes.per_byte();

    // How many elements along each axis share a scale.
    Shape sharing = Shape::filled(data.rank(), 1);
    sharing[quantize_axis] = block_size_ ? block_size_ : std::max<int64_t>(shape[quantize_axis], 1);
    Shape blocks = shape;
    blocks[quantize_axis] = ceil_div(shape[quantize_axis], sharing[quantize_axis]);
    const Shape scale_strides = broadcast_strides(scales.shape(), blocks);
    std::optional<Codes> zeros;
    Shape zero_strides = Shape::filled(data.rank(), 0);
    if (zero_points) {
      Shape stored = blocks;
      stored.back() = ceil_div(blocks.back(), codes.per_byte());
      require(zero_points->dtype() == data.dtype() && zero_points->shape() == stored,
              "the zero points should be ", data.dtype(), stored, ", not ", zero_points->dtype(),
              zero_points->shape());
      zeros.emplace(*zero_points, bits_);
      stored.back() *= codes.per_byte();
      zero_strides = stored.strides();
    }
    const float usual_zero = data.dtype() == DType::kUint8 ? 1 << (bits_ - 1) : 0;

    Shape y_shape = shape.slice(0, gather_axis);
    y_shape.extend(indices.shape());
    y_shape.extend(shape.slice(gather_axis + 1, shape.rank()));
    const Tensor& y = call.output(0, DType::kFloat, y_shape);
    if (y.empty()) {
      return;
    }
    const std::vector<int64_t> chosen = indices.to_integers();
    const float* const factors = scales.data<float>();
    const int64_t size = shape[gather_axis];
    const int64_t inner = shape.count(gather_axis + 1, shape.rank());
    // A stretch of the last axis that has one scale, at most.
    const int64_t stretch = gather_axis + 1 < shape.rank() ? sharing.back() : 1;
    const auto dequantize = [&](int64_t first, int64_t count, float* target) {
      int64_t scale_at = 0, zero_at = 0;
      for (int64_t axis = shape.rank() - 1, rest = first; axis >= 0; rest /= shape[axis--]) {
        const int64_t block = rest % shape[axis] / sharing[axis];
        scale_at += block * scale_strides[axis];
        zero_at += block * zero_strides[axis];
      }
      const float zero = zeros ? (*zeros)[zero_at] : usual_zero;
      for (int64_t i = 0; i < count; ++i) {
        target[i] = (codes[first + i] - zero) * factors[scale_at];
      }
    };
    call.run.parallel_ranges(y.count() / inner, 4.0 * inner, [&](int64_t begin, int64_t end) {
      for (int64_t slice = begin; slice < end; ++slice) {
        float* const target = y.raw<float>() + slice * inner;
        const int64_t index = chosen[slice % indices.count()];
        if (index < -size || index >= size) {  // The operator asks for zeros, not for an error.
          std::fill_n(target, inner, 0.0f);
          continue;
        }
        const int64_t first = (slice / indices.count() * size + (index + size) % size) * inner;
        for (int64_t at = 0, count; at < inner; at += count) {
          count = std::min(stretch, shape.back() - at % shape.back());
          dequantize(first + at, count, target + at);
        }
      }
    });
  }

 private:
  int64_t bits_, block_size_, gather_axis_, quantize_axis_;
};

EPKIT_KERNEL(GatherBlockQuantized, "GatherBlockQuantized");

}  // namespace
}  // namespace epkit
