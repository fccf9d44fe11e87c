// Engram's rows of embedding tables: hashes of the n-grams that end at each token.
#include <functional>
#include <utility>

#include "kernels/exact_shape.h"

namespace epkit {
namespace {

enum Input {
  kIds,
  kMultipliers,
  kTableSizes,
  kBoundaries,
  kPastIds,
  kOffsets,
  kEndToken,
  kSegments,
  kPastSegments,
  kCaptureCounts,
};
enum Output { kHashes, kPresentIds, kPresentSegments, kCapturedStates };

// Where each sequence's tokens lie: in a row of a matrix, or packed between two boundaries.
class Sequences {
 public:
  Sequences(const Tensor& ids, const Tensor* boundaries) {
    require(ids.rank() == (boundaries ? 1 : 2), "input_ids must be a ",
            boundaries ? "vector" : "matrix", ", not ", ids.shape());
    if (!boundaries) {
      count_ = ids.dim(0);
      length_ = ids.dim(1);
      return;
    }
    require(boundaries->rank() == 1 && boundaries->count() >= 2,
            "cumulative_sequence_length must be a vector of two or more, not ",
            boundaries->shape());
    boundaries_ = boundaries->span<int32_t>();
    count_ = boundaries->count() - 1;
    require(boundaries_.front() == 0 && boundaries_.back() == ids.count() &&
                std::ranges::adjacent_find(boundaries_, std::greater_equal()) == boundaries_.end(),
            "cumulative_sequence_length must rise strictly from 0 to ", ids.count());
  }

  int64_t count() const { return count_; }
  int64_t start(int64_t index) const {
    return boundaries_.empty() ? index * length_ : boundaries_[index];
  }

 private:
  std::span<const int32_t> boundaries_;
  int64_t count_ = 0, length_ = 0;
};

// One sequence's ids or segments, in which negative positions reach back into earlier runs.
template <class T>
struct History {
  const T* current;
  const T* past;  // The last `reach`; or null, for as many of `filler`.
  int64_t reach;
  T filler;

  T operator[](int64_t position) const {
    return position >= 0 ? current[position] : past ? past[reach + position] : filler;
  }

  // What a later run that starts at `position` takes as its past.
  void save(int64_t position, T* state) const {
    for (int64_t slot = 0; slot < reach; ++slot) {
      state[slot] = (*this)[position - reach + slot];
    }
  }
};

template <class T>
struct Hasher {
  using Unsigned = std::make_unsigned_t<T>;  // The arithmetic wraps around.

  const T *multipliers, *table_sizes, *offsets;
  int64_t heads_per_size;
  bool stops_at_filler;

  void hash(const History<T>& ids, const History<int32_t>* segments, int64_t position, T* y) const {
    Unsigned mix = term(ids[position], 0);
    bool cut_off = false;
    for (int64_t back = 1, head = 0; back <= ids.reach; ++back) {
      const int64_t earlier = position - back;
      cut_off |= stops_at_filler && ids[earlier] == ids.filler;
      cut_off |= segments && (*segments)[earlier] != (*segments)[earlier + 1];
      mix ^= term(cut_off ? ids.filler : ids[earlier], back);
      for (; head < back * heads_per_size; ++head) {
        const T remainder = static_cast<T>(mix) % table_sizes[head];
        const Unsigned row = remainder < 0 ? remainder + table_sizes[head] : remainder;
        y[head] = static_cast<T>(offsets ? row + offsets[head] : row);
      }
    }
  }

  Unsigned term(T id, int64_t back) const {
    return static_cast<Unsigned>(id) * static_cast<Unsigned>(multipliers[back]);
  }
};

class HashNGrams final : public Kernel {
 public:
  explicit HashNGrams(const Setup& setup)
      : longest_(setup.integer("max_ngram_size")),
        heads_per_size_(setup.integer("n_head_per_ngram")),
        pad_id_(setup.integer("pad_id")),
        capacity_(setup.integer("state_update_capacity")),
        resets_at_end_(setup.flag("reset_on_eos")) {
    require(longest_ >= 2, "max_ngram_size must be at least 2, not ", longest_);
    require(heads_per_size_ > 0, "n_head_per_ngram must be positive, not ", heads_per_size_);
    require(capacity_ >= 0, "state_update_capacity cannot be negative");
  }

  void run(Call& call) const override {
    dispatch(Types<int32_t, int64_t>{}, call.input(kIds).dtype(),
             [&]<class T>() { run_as<T>(call); });
  }

 private:
  int64_t reach() const { return longest_ - 1; }
  int64_t heads() const { return checked_mul(reach(), heads_per_size_); }

  template <class T>
  Hasher<T> read_hasher(const Call& call) const {
    const Tensor& multipliers = call.input(kMultipliers);
    require(multipliers.rank() == 1 && multipliers.count() >= longest_, "expected ", longest_,
            " multipliers, got the shape ", multipliers.shape());
    const T* sizes = data_of_shape<T>(call.input(kTableSizes), {heads()}, "vocab_sizes");
    require(*std::min_element(sizes, sizes + heads()) > 0, "vocab_sizes must be positive");
    return {multipliers.data<T>(), sizes,
            data_of_shape<T>(call.optional_input(kOffsets), {heads()}, "head_offsets"),
            heads_per_size_, resets_at_end_ && call.optional_input(kEndToken)};
  }

  // What stands for the tokens that an n-gram cannot reach.
  template <class T>
  T read_filler(const Call& call) const {
    require(std::in_range<T>(pad_id_), "pad_id ", pad_id_, " does not fit ", dtype_of<T>);
    const Tensor* end_token = call.optional_input(kEndToken);
    require(!end_token || end_token->count() == 1, "eos_token_id must be one number");
    return end_token ? *end_token->data<T>() : static_cast<T>(pad_id_);
  }

  template <class T>
  void run_as(Call& call) const {
    const Tensor& ids = call.input(kIds);
    const Sequences sequences(ids, call.optional_input(kBoundaries));
    const Hasher<T> hasher = read_hasher<T>(call);
    const T filler = read_filler<T>(call);
    const Shape state{sequences.count(), reach()};
    const T* past_ids = data_of_shape<T>(call.optional_input(kPastIds), state, "past_ids");
    const auto* segments =
        data_of_shape<int32_t>(call.optional_input(kSegments), ids.shape(), "segment_ids");
    const auto* past_segments =
        data_of_shape<int32_t>(call.optional_input(kPastSegments), state, "past_segment_ids");
    const auto* capture_counts = data_of_shape<int32_t>(call.optional_input(kCaptureCounts),
                                                        {sequences.count()}, "capture_count");
    require(segments || !(past_segments || call.wants(kPresentSegments)),
            "past_segment_ids and present_segment_ids need segment_ids");
    require((capture_counts != nullptr) == (capacity_ > 0),
            "capture_count and a positive state_update_capacity must come together");

    const auto result = [&]<class Element>(Element, int index, const Shape& shape) {
      return call.wants(index)
                 ? call.output(index, dtype_of<Element>, shape).template raw<Element>()
                 : nullptr;
    };
    Shape shape = ids.shape();
    shape.push_back(heads());
    T* const hashes = call.output(kHashes, ids.dtype(), shape).template raw<T>();
    T* const present_ids = result(T{}, kPresentIds, state);
    int32_t* const present_segments = result(int32_t{}, kPresentSegments, state);
    T* const captured = result(T{}, kCapturedStates, {sequences.count(), capacity_, reach()});

    for (int64_t index = 0; index < sequences.count(); ++index) {
      call.run.tick();
      const int64_t start = sequences.start(index), length = sequences.start(index + 1) - start;
      const int64_t at = index * reach();
      const History<T> own_ids{ids.raw<T>() + start, past_ids ? past_ids + at : nullptr, reach(),
                               filler};
      std::optional<History<int32_t>> own_segments;
      if (segments && length > 0) {
        own_segments = {segments + start, past_segments ? past_segments + at : nullptr, reach(),
                        segments[start]};
      }
      for (int64_t position = 0; position < length; ++position) {
        call.run.tick();
        hasher.hash(own_ids, own_segments ? &*own_segments : nullptr, position,
                    hashes + (start + position) * heads());
      }
      if (present_ids) {
        own_ids.save(length, present_ids + at);
      }
      if (present_segments) {
        own_segments.value().save(length, present_segments + at);
      }
      if (captured && capture_counts) {
        capture(own_ids, std::min<int64_t>(capture_counts[index], length),
                captured + at * capacity_);
      }
    }
  }

  // The states after each of the first `count` tokens, for speculative decoding to go back to.
  template <class T>
  void capture(const History<T>& ids, int64_t count, T* states) const {
    std::fill_n(states, capacity_ * reach(), static_cast<T>(pad_id_));
    for (int64_t slot = 0; slot < std::min(count, capacity_); ++slot) {
      ids.save(slot + 1, states + slot * reach());
    }
  }

  int64_t longest_, heads_per_size_, pad_id_, capacity_;
  bool resets_at_end_;
};

EPKIT_KERNEL(HashNGrams, "HashNGrams");

}  // namespace
}  // namespace epkit
