// DequantizePacked and GatherPacked: GGUF's block formats, except those that need a codebook.
#include <cstring>

#include "kernels/primitives/narrow_types.h"
#include "runtime/kernel.h"

namespace epkit {
namespace {

// Arguments that are named `at` count bytes from the start of the block.
struct Block {
  const uint8_t* bytes;

  float half(int at) const {
    return float_format(DType::kFloat16)->decode(bytes[at] | bytes[at + 1] << 8);
  }
  float bfloat(int at) const {
    return float_format(DType::kBfloat16)->decode(bytes[at] | bytes[at + 1] << 8);
  }
  float single(int at) const {
    float value;
    std::memcpy(&value, bytes + at, sizeof value);
    return value;
  }
  int signed_byte(int at) const { return static_cast<int8_t>(bytes[at]); }

  // Field `index` of an array in which each group of `Group` bytes holds its first fields in the
  // lowest bits of every byte, the next ones above those, and so on.
  template <int Bits, int Group>
  int field(int at, int index) const {
    constexpr int kPerGroup = Group * 8 / Bits;
    const int byte = bytes[at + index / kPerGroup * Group + index % Group];
    return (byte >> (index % kPerGroup / Group * Bits)) & ((1 << Bits) - 1);
  }
  int nibble(int at, int index) const { return field<4, 16>(at, index); }
  int five_bits(int at, int index) const {
    return nibble(at + 4, index) | field<1, 1>(at, index) << 4;
  }

  // One of the sixteen 6-bit numbers of Q4_K and Q5_K: `kind` is 0 for a scale, 1 for a minimum.
  int six_bits(int kind, int index) const {
    const int low = bytes[4 + 4 * kind + index % 4];
    return index < 4 ? low & 63 : field<4, 4>(12, 4 * kind + index - 4) | (low >> 6) << 4;
  }

  int ternary_digit(int index) const {
    constexpr int kPowers[] = {1, 3, 9, 27, 81};
    const int first = index < 160 ? 0 : index < 240 ? 160 : 240;
    const int group = index < 160 ? 32 : index < 240 ? 16 : 4;
    const int byte = bytes[first / 5 + (index - first) % group];
    return (byte * kPowers[(index - first) / group] & 255) * 3 >> 8;
  }
};

constexpr float kNonLinear[] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                1,    13,   25,  38,  53,  69,  89,  113};
// The values of float4e2m1, doubled.
constexpr float kDoubledFp4[] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

float half_of_fp8_scale(int code) {
  return code == 127 ? 0 : FloatFormat{4, 3, 8, FloatFormat::Specials::kNone}.decode(code & 127);
}

// Element i of a block is scale * code(i) + offset, where a sub-block shares a scale and an offset.
struct Format {
  const char* name;
  int elements, bytes, sub_block;
  float (*scale)(Block block, int sub_block);
  float (*code)(Block block, int index);
  float (*offset)(Block block, int sub_block) = nullptr;

  void decode(const uint8_t* blocks, int64_t count, float* y) const {
    for (int64_t index = 0; index < count; ++index, y += elements) {
      const Block block{blocks + index * bytes};
      for (int part = 0; part * sub_block < elements; ++part) {
        const float factor = scale(block, part);
        const float shift = offset ? offset(block, part) : -0.0f;
        for (int i = part * sub_block; i < (part + 1) * sub_block; ++i) {
          y[i] = factor * code(block, i) + shift;
        }
      }
    }
  }
};

#define EPKIT_OF_BLOCK(expression) \
  []([[maybe_unused]] Block b, [[maybe_unused]] int i) -> float { return expression; }

// clang-format off
constexpr Format kFormats[] = {
    {"gguf:q4_0", 32, 18, 32, EPKIT_OF_BLOCK(b.half(0)), EPKIT_OF_BLOCK(b.nibble(2, i) - 8)},
    {"gguf:q4_1", 32, 20, 32, EPKIT_OF_BLOCK(b.half(0)), EPKIT_OF_BLOCK(b.nibble(4, i)),
     EPKIT_OF_BLOCK(b.half(2))},
    {"gguf:q5_0", 32, 22, 32, EPKIT_OF_BLOCK(b.half(0)), EPKIT_OF_BLOCK(b.five_bits(2, i) - 16)},
    {"gguf:q5_1", 32, 24, 32, EPKIT_OF_BLOCK(b.half(0)), EPKIT_OF_BLOCK(b.five_bits(4, i)),
     EPKIT_OF_BLOCK(b.half(2))},
    {"gguf:q8_0", 32, 34, 32, EPKIT_OF_BLOCK(b.half(0)), EPKIT_OF_BLOCK(b.signed_byte(2 + i))},
    {"gguf:q8_1", 32, 36, 32, EPKIT_OF_BLOCK(b.half(0)), EPKIT_OF_BLOCK(b.signed_byte(4 + i))},
    {"gguf:q8_k", 256, 292, 256, EPKIT_OF_BLOCK(b.single(0)), EPKIT_OF_BLOCK(b.signed_byte(4 + i))},
    {"gguf:q2_k", 256, 84, 16,
     EPKIT_OF_BLOCK(b.half(80) * (b.bytes[i] & 15)),
     EPKIT_OF_BLOCK((b.field<2, 32>(16, i))),
     EPKIT_OF_BLOCK(-b.half(82) * (b.bytes[i] >> 4))},
    {"gguf:q3_k", 256, 110, 16,
     EPKIT_OF_BLOCK(b.half(108) * (b.field<4, 8>(96, i) + 16 * b.field<2, 4>(104, i) - 32)),
     EPKIT_OF_BLOCK((b.field<2, 32>(32, i) + 4 * b.field<1, 32>(0, i) - 4))},
    {"gguf:q4_k", 256, 144, 32,
     EPKIT_OF_BLOCK(b.half(0) * b.six_bits(0, i)),
     EPKIT_OF_BLOCK((b.field<4, 32>(16, i))),
     EPKIT_OF_BLOCK(-b.half(2) * b.six_bits(1, i))},
    {"gguf:q5_k", 256, 176, 32,
     EPKIT_OF_BLOCK(b.half(0) * b.six_bits(0, i)),
     EPKIT_OF_BLOCK((b.field<4, 32>(48, i) + 16 * b.field<1, 32>(16, i))),
     EPKIT_OF_BLOCK(-b.half(2) * b.six_bits(1, i))},
    {"gguf:q6_k", 256, 210, 16,
     EPKIT_OF_BLOCK(b.half(208) * b.signed_byte(192 + i)),
     EPKIT_OF_BLOCK((b.field<4, 64>(0, i) + 16 * b.field<2, 32>(128, i) - 32))},
    {"gguf:iq4_nl", 32, 18, 32,
     EPKIT_OF_BLOCK(b.half(0)),
     EPKIT_OF_BLOCK(kNonLinear[b.nibble(2, i)])},
    {"gguf:iq4_xs", 256, 136, 32,
     EPKIT_OF_BLOCK(b.half(0) * (b.field<4, 1>(4, i) + 16 * b.field<2, 1>(2, i) - 32)),
     EPKIT_OF_BLOCK(kNonLinear[b.nibble(8, i)])},
    {"gguf:tq1_0", 256, 54, 256,
     EPKIT_OF_BLOCK(b.half(52)),
     EPKIT_OF_BLOCK(b.ternary_digit(i) - 1)},
    {"gguf:tq2_0", 256, 66, 256,
     EPKIT_OF_BLOCK(b.half(64)),
     EPKIT_OF_BLOCK((b.field<2, 32>(0, i) - 1))},
    {"gguf:mxfp4", 32, 17, 32,
     EPKIT_OF_BLOCK(std::ldexp(1.0f, b.bytes[0] - 128)),
     EPKIT_OF_BLOCK(kDoubledFp4[b.nibble(1, i)])},
    {"gguf:nvfp4", 64, 36, 16,
     EPKIT_OF_BLOCK(half_of_fp8_scale(b.bytes[i])),
     EPKIT_OF_BLOCK((kDoubledFp4[b.field<4, 8>(4, i)]))},
    {"gguf:q1_0", 128, 18, 128,
     EPKIT_OF_BLOCK(b.half(0)),
     EPKIT_OF_BLOCK((2 * b.field<1, 1>(2, i) - 1))},
    {"gguf:q2_0", 64, 18, 64, EPKIT_OF_BLOCK(b.half(0)), EPKIT_OF_BLOCK((b.field<2, 1>(2, i) - 1))},
};
// Plain numbers, which only a table of embeddings is given as.
constexpr Format kPlainFormats[] = {
    {"float", 1, 4, 1, EPKIT_OF_BLOCK(b.single(0)), EPKIT_OF_BLOCK(1)},
    {"float16", 1, 2, 1, EPKIT_OF_BLOCK(b.half(0)), EPKIT_OF_BLOCK(1)},
    {"bfloat16", 1, 2, 1, EPKIT_OF_BLOCK(b.bfloat(0)), EPKIT_OF_BLOCK(1)},
};
// clang-format on

const Format* block_format(const std::string& name) {
  const Format* format = std::ranges::find(kFormats, name, &Format::name);
  require(format != std::end(kFormats), "there is no format named '", name, "'");
  return format;
}

class DequantizePacked final : public Kernel {
 public:
  explicit DequantizePacked(const Setup& setup)
      : shape_(setup.shape("shape")), format_(block_format(setup.text("format"))) {
    require(shape_.rank() > 0 && shape_.back() % format_->elements == 0, "the last axis of ",
            shape_, " does not hold whole blocks of ", format_->elements);
    blocks_ = shape_.count() / format_->elements;
  }

  void run(Call& call) const override {
    const Format& format = *format_;
    const Tensor& x = call.input(0);
    require(x.shape() == Shape{blocks_ * format.bytes}, "a tensor of ", shape_, " takes ",
            blocks_ * format.bytes, " bytes as ", format.name, ", but the input has the shape ",
            x.shape());
    const uint8_t* const bytes = x.data<uint8_t>();
    float* const y = call.output(0, DType::kFloat, shape_).raw<float>();
    call.run.parallel_ranges(blocks_, 8.0 * format.elements, [&](int64_t begin, int64_t end) {
      format.decode(bytes + begin * format.bytes, end - begin, y + begin * format.elements);
    });
  }

 private:
  Shape shape_;
  const Format* format_;
  int64_t blocks_;
};

class GatherPacked final : public Kernel {
 public:
  explicit GatherPacked(const Setup& setup) : width_(setup.integer("K")) {
    const std::string name = setup.text("format");
    const Format* plain = std::ranges::find(kPlainFormats, name, &Format::name);
    format_ = plain != std::end(kPlainFormats) ? plain : block_format(name);
    require(width_ > 0 && width_ % format_->elements == 0, "K must be a positive multiple of ",
            format_->elements, ", not ", width_);
  }

  void run(Call& call) const override {
    const Tensor &table = call.input(0), &indices = call.input(1);
    const int64_t blocks = width_ / format_->elements;
    const int64_t row_bytes = checked_mul(blocks, format_->bytes);
    require(table.rank() == 2 && table.dim(0) > 0 && table.dim(1) == row_bytes, "expected rows of ",
            row_bytes, " bytes, got the shape ", table.shape());
    const uint8_t* const bytes = table.data<uint8_t>();
    Shape shape = indices.shape();
    shape.push_back(width_);
    float* const y = call.output(0, DType::kFloat, shape).raw<float>();
    dispatch(Types<int32_t, int64_t>{}, indices.dtype(), [&]<class Index>() {
      call.run.parallel_ranges(indices.count(), 8.0 * width_, [&](int64_t begin, int64_t end) {
        for (int64_t at = begin; at < end; ++at) {
          // By the operator's definition, an index that is out of range selects the first row.
          const int64_t index = indices.raw<Index>()[at];
          const int64_t row = index >= 0 && index < table.dim(0) ? index : 0;
          format_->decode(bytes + row * row_bytes, blocks, y + at * width_);
        }
      });
    });
  }

 private:
  int64_t width_;
  const Format* format_;
};

EPKIT_KERNEL(DequantizePacked, "DequantizePacked");
EPKIT_KERNEL(GatherPacked, "GatherPacked");

}  // namespace
}  // namespace epkit
