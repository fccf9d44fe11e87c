// Pack and Unpack. Small codes are the digits of a group's number, and groups form a bit stream.
#include <bit>

#include "kernels/primitives/axis.h"
#include "runtime/kernel.h"

namespace epkit {
namespace {

using Words = Types<uint8_t, uint32_t>;
using BitQueue = unsigned __int128;

class Packing : public Kernel {
 protected:
  explicit Packing(const Setup& setup) : axis_(setup.integer("axis")) {
    if (setup.has("bits")) {
      const int64_t bits = setup.integer("bits");
      require(!setup.has("radix") && !setup.has("group_size"),
              "give either bits, or radix and group_size");
      require(bits >= 1 && bits <= 8, "codes have 1 to 8 bits, not ", bits);
      radix_ = 1 << bits;
    } else {
      radix_ = setup.integer("radix");
      group_size_ = setup.integer("group_size");
      require(radix_ >= 2 && radix_ <= 256, "the radix must be 2 to 256, not ", radix_);
      require(group_size_ > 0, "the group size must be positive, not ", group_size_);
    }
    for (int64_t digit = 0; digit < group_size_; ++digit) {
      group_limit_ = checked_mul(group_limit_, radix_);
    }
    group_bits_ = std::bit_width(group_limit_ - 1);
  }

  int64_t words_for(int64_t codes, DType word) const {
    return ceil_div(checked_mul(ceil_div(codes, group_size_), group_bits_), 8 * size_of(word));
  }

  // Calls row(x, y, stride) for each line along the axis.
  template <class X, class Y, class Row>
  static void for_each_row(Run& run, const Tensor& x, const Tensor& y, int axis, Row row) {
    const AroundAxis from(x.shape(), axis);
    const int64_t to_length = y.shape()[axis];
    const int64_t rows = y.empty() ? 0 : from.outer * from.inner;
    run.parallel_ranges(rows, 4.0 * (from.length + to_length), [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        const int64_t inner = i % from.inner;
        row(x.data<X>() + (i - inner) * from.length + inner,
            y.data<Y>() + (i - inner) * to_length + inner, from.inner);
      }
    });
  }

  int64_t axis_;
  int64_t radix_, group_size_ = 1;
  uint64_t group_limit_ = 1;
  int group_bits_;
};

class Pack final : public Packing {
 public:
  explicit Pack(const Setup& setup) : Packing(setup), word_(setup.dtype("output_type")) {}

  void run(Call& call) const override {
    const Tensor& x = call.input(0);
    const int axis = normalize_axis(axis_, x.rank());
    const int64_t count = x.shape()[axis];
    dispatch(Words{}, word_, [&]<class Word>() {
      const Tensor& y = call.output(0, word_, with_size(x.shape(), axis, words_for(count, word_)));
      for_each_row<uint8_t, Word>(call.run, x, y, axis, [&](auto* codes, auto* words, auto stride) {
        pack(codes, count, words, stride);
      });
    });
  }

 private:
  template <class Word>
  void pack(const uint8_t* codes, int64_t count, Word* words, int64_t stride) const {
    constexpr int kWordBits = 8 * sizeof(Word);
    BitQueue queue = 0;
    int queued = 0;
    for (int64_t first = 0, written = 0; first < count; first += group_size_) {
      const int64_t end = std::min(count, first + group_size_);
      uint64_t group = 0;
      for (int64_t i = end - 1; i >= first; --i) {
        require(codes[i * stride] < radix_, "the code ", codes[i * stride], " is not below ",
                radix_);
        group = group * radix_ + codes[i * stride];
      }
      queue |= BitQueue{group} << queued;
      for (queued += group_bits_; queued >= (end == count ? 1 : kWordBits); queued -= kWordBits) {
        words[written++ * stride] = static_cast<Word>(queue);
        queue >>= kWordBits;
      }
    }
  }

  DType word_;
};

class Unpack final : public Packing {
 public:
  explicit Unpack(const Setup& setup) : Packing(setup) {}

  void run(Call& call) const override {
    const Tensor& x = call.input(0);
    const int axis = normalize_axis(axis_, x.rank());
    const int64_t count = call.input(1).to_integer();
    require(count >= 0 && words_for(count, x.dtype()) == x.shape()[axis], x.shape()[axis],
            " words do not hold exactly ", count, " codes");
    const Tensor& y = call.output(0, DType::kUint8, with_size(x.shape(), axis, count));
    dispatch(Words{}, x.dtype(), [&]<class Word>() {
      for_each_row<Word, uint8_t>(call.run, x, y, axis, [&](auto* words, auto* codes, auto stride) {
        unpack(words, codes, count, stride);
      });
    });
  }

 private:
  template <class Word>
  void unpack(const Word* words, uint8_t* codes, int64_t count, int64_t stride) const {
    BitQueue queue = 0;
    int queued = 0;
    for (int64_t first = 0, read = 0; first < count; first += group_size_) {
      for (; queued < group_bits_; queued += 8 * sizeof(Word)) {
        queue |= BitQueue{words[read++ * stride]} << queued;
      }
      uint64_t group = static_cast<uint64_t>(queue) & ((uint64_t{1} << group_bits_) - 1);
      require(group < group_limit_, "the packed group ", group, " is not below ", group_limit_);
      queue >>= group_bits_;
      queued -= group_bits_;
      const int64_t last = std::min(count, first + group_size_) - 1;
      for (int64_t i = first; i < last; ++i, group /= radix_) {
        codes[i * stride] = group % radix_;
      }
      codes[last * stride] = group_size_ == 1 ? group : group % radix_;
    }
  }
};

EPKIT_KERNEL(Pack, "Pack");
EPKIT_KERNEL(Unpack, "Unpack");

}  // namespace
}  // namespace epkit
