// Austin Appleby's MurmurHash3, in its 32-bit form, of the bytes of each element.
#include <bit>
#include <cstring>

#include "runtime/kernel.h"

namespace epkit {
namespace {

uint32_t scrambled_word(const char* bytes, size_t count) {
  uint32_t word = 0;
  std::memcpy(&word, bytes, count);
  return std::rotl(word * 0xcc9e2d51u, 15) * 0x1b873593u;
}

uint32_t murmur_hash(std::string_view bytes, uint32_t seed) {
  uint32_t hash = seed;
  size_t at = 0;
  for (; at + 4 <= bytes.size(); at += 4) {
    hash = std::rotl(hash ^ scrambled_word(&bytes[at], 4), 13) * 5 + 0xe6546b64u;
  }
  if (at < bytes.size()) {
    hash ^= scrambled_word(&bytes[at], bytes.size() - at);
  }
  hash ^= static_cast<uint32_t>(bytes.size());
  hash = (hash ^ hash >> 16) * 0x85ebca6bu;
  hash = (hash ^ hash >> 13) * 0xc2b2ae35u;
  return hash ^ hash >> 16;
}

template <class T>
std::string_view bytes_of(const T& number) {
  return {reinterpret_cast<const char*>(&number), sizeof number};
}

std::string_view bytes_of(const String& text) {
  return text.view();
}

class MurmurHash3 final : public Kernel {
 public:
  explicit MurmurHash3(const Setup& setup)
      : seed_(static_cast<uint32_t>(setup.integer("seed"))), unsigned_(setup.flag("positive")) {}

  void run(Call& call) const override {
    using Hashable = Floats::With<int32_t, uint32_t, int64_t, uint64_t, String>;
    const Tensor& x = call.input(0);
    const Tensor& y = call.output(0, unsigned_ ? DType::kUint32 : DType::kInt32, x.shape());
    dispatch(Hashable{}, x.dtype(), [&]<class T>() {
      call.run.parallel_ranges(x.count(), 8, [&](int64_t begin, int64_t end) {
        for (int64_t index = begin; index < end; ++index) {
          y.raw<uint32_t>()[index] = murmur_hash(bytes_of(x.raw<T>()[index]), seed_);
        }
      });
    });
  }

 private:
  uint32_t seed_;
  bool unsigned_;
};

EPKIT_KERNEL(MurmurHash3, "MurmurHash3");

}  // namespace
}  // namespace epkit
