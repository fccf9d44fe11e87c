#include "kernels/classical/vocabulary.h"

#include <bit>
#include <cmath>

namespace epkit {
namespace {

using Keys = Types<int16_t, int32_t, int64_t, float, double>;

template <class T>
uint64_t code_of(T number) {
  if constexpr (std::is_floating_point_v<T>) {
    return std::isnan(number) ? ~uint64_t{0} : std::bit_cast<uint64_t>(number + 0.0);
  } else {
    return static_cast<uint64_t>(number);
  }
}

}  // namespace

Vocabulary::Vocabulary(const Tensor& words) : dtype_(words.dtype()), size_(words.count()) {
  if (dtype_ == DType::kString) {
    texts_.reserve(size_);
    for (int64_t i = 0; i < size_; ++i) {
      strings_[texts_.emplace_back(words.raw<String>()[i].view())] = i;
    }
    return;
  }
  dispatch(Keys{}, dtype_, [&]<class T>() {
    for (int64_t i = 0; i < size_; ++i) {
      numbers_[code_of(words.raw<T>()[i])] = i;
    }
  });
}

Scratch<int64_t> Vocabulary::find(Run& run, const Tensor& x) const {
  require(x.dtype() == dtype_, "cannot look up ", x.dtype(), " among keys of type ", dtype_);
  const Scratch<int64_t> positions = run.scratch<int64_t>(x.count());
  const auto position = [&](const auto& table, auto key) {
    const auto entry = table.find(key);
    return entry == table.end() ? size_ : entry->second;
  };
  run.parallel_ranges(x.count(), 16, [&](int64_t begin, int64_t end) {
    if (dtype_ == DType::kString) {
      for (int64_t i = begin; i < end; ++i) {
        positions[i] = position(strings_, x.raw<String>()[i].view());
      }
      return;
    }
    dispatch(Keys{}, dtype_, [&]<class T>() {
      for (int64_t i = begin; i < end; ++i) {
        positions[i] = position(numbers_, code_of(x.raw<T>()[i]));
      }
    });
  });
  return positions;
}

}  // namespace epkit
