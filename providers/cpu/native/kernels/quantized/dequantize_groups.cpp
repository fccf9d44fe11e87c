// The weights of MatMulNBits as floats, where an index says which scale each depth has.
#include "runtime/kernel.h"

namespace epkit {
namespace {

enum Input { kWeights, kScales, kZeros, kGroups };

class DequantizeGroups final : public Kernel {
 public:
  explicit DequantizeGroups(const Setup& setup)
      : depth_(setup.integer("K")), columns_(setup.integer("N")), bits_(setup.integer("bits")) {
    const int64_t block_size = setup.integer("block_size");
    require(bits_ == 2 || bits_ == 4 || bits_ == 8, "weights have 2, 4 or 8 bits, not ", bits_);
    require(block_size >= 16 && (block_size & (block_size - 1)) == 0,
            "the block size must be a power of two from 16 up, not ", block_size);
    require(depth_ >= 0 && columns_ >= 0, "K and N cannot be negative");
    group_count_ = ceil_div(depth_, block_size);
    padded_depth_ = checked_mul(group_count_, block_size);
  }

  void run(Call& call) const override {
    const int32_t* const groups = checked_groups(call.input(kGroups));
    const int64_t per_byte = 8 / bits_;
    const auto* codes =
        by_column<uint8_t>(call.input(kWeights), padded_depth_ / per_byte, "weights");
    const auto* scales = by_column<float>(call.input(kScales), group_count_, "scales");
    const Tensor* zeros = call.optional_input(kZeros);
    const int64_t zero_bytes = ceil_div(group_count_, per_byte);
    const uint8_t* packed_zeros = nullptr;
    const float* float_zeros = nullptr;
    if (zeros && zeros->dtype() == DType::kUint8) {
      packed_zeros = by_column<uint8_t>(*zeros, zero_bytes, "zero points");
    } else if (zeros) {
      float_zeros = by_column<float>(*zeros, group_count_, "zero points");
    }
    const auto zero_of = [&](int64_t column, int64_t group) -> float {
      if (packed_zeros) {
        return field(packed_zeros + column * zero_bytes, group);
      }
      return float_zeros ? float_zeros[column * group_count_ + group] : 1 << (bits_ - 1);
    };

    const Tensor& weights = call.output(0, DType::kFloat, {columns_, depth_});
    if (weights.empty()) {
      return;
    }
    call.run.parallel_ranges(columns_, 4.0 * depth_, [&](int64_t begin, int64_t end) {
      for (int64_t column = begin; column < end; ++column) {
        const uint8_t* const own_codes = codes + column * (padded_depth_ / per_byte);
        float* const y = weights.raw<float>() + column * depth_;
        for (int64_t k = 0; k < depth_; ++k) {
          y[k] = (field(own_codes, k) - zero_of(column, groups[k])) *
                 scales[column * group_count_ + groups[k]];
        }
      }
    });
  }

 private:
  int field(const uint8_t* bytes, int64_t index) const {
    const int64_t bit = index * bits_;
    return (bytes[bit / 8] >> bit % 8) & ((1 << bits_) - 1);
  }

  const int32_t* checked_groups(const Tensor& groups) const {
    require(groups.shape() == Shape{depth_} || groups.shape() == Shape{padded_depth_},
            "g_idx must have the shape ", Shape{depth_}, ", not ", groups.shape());
    for (const int32_t group : groups.span<int32_t>().first(depth_)) {
      require(group >= 0 && group < group_count_, "g_idx names the group ", group,
              ", but there are ", group_count_);
    }
    return groups.data<int32_t>();
  }

  template <class T>
  const T* by_column(const Tensor& tensor, int64_t each, const char* name) const {
    require(tensor.count() == checked_mul(columns_, each), "the ", name, " have the shape ",
            tensor.shape(), ", but K, N, bits and block_size call for ", each,
            " elements in each of ", columns_, " columns");
    return tensor.data<T>();
  }

  int64_t depth_, columns_, bits_;
  int64_t group_count_, padded_depth_;
};

EPKIT_KERNEL(DequantizeGroups, "DequantizeGroups");

}  // namespace
}  // namespace epkit
