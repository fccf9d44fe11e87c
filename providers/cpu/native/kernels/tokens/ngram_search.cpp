// Decoding steps that look for the last few tokens in other text.
#include <cmath>

#include "runtime/kernel.h"

namespace epkit {
namespace {

using Tokens = std::span<const int64_t>;

// Gives a score of minus infinity to each token that would repeat an n-gram.
class NGramRepeatBlock final : public Kernel {
 public:
  explicit NGramRepeatBlock(const Setup& setup) : size_(setup.integer("ngram_size")) {
    require(size_ > 0, "ngram_size must be positive, not ", size_);
  }

  void run(Call& call) const override {
    const Tensor &ids = call.input(0), &scores = call.input(1);
    require(ids.rank() == 2 && scores.rank() == 2 && ids.dim(0) == scores.dim(0), "the tokens ",
            ids.shape(), " and the scores ", scores.shape(), " are not matrices of one batch");
    const int64_t length = ids.dim(1), vocabulary = scores.dim(1);
    const Tensor& y = call.output(0, scores.dtype(), scores.shape());
    y.copy_from(scores);
    for (int64_t row = 0; length >= size_ && row < ids.dim(0); ++row) {
      const Tokens tokens = ids.span<int64_t>().subspan(row * length, length);
      const Tokens prefix = tokens.last(size_ - 1);
      for (int64_t start = 0; start + size_ <= length; ++start) {
        call.run.tick();
        if (std::ranges::equal(prefix, tokens.subspan(start, size_ - 1))) {
          const int64_t banned = tokens[start + size_ - 1];
          require(banned >= 0 && banned < vocabulary, "the token ", banned,
                  " is not in a vocabulary of ", vocabulary);
          y.data<float>()[row * vocabulary + banned] = -INFINITY;
        }
      }
    }
  }

 private:
  int64_t size_;
};

// Aggressive decoding drafts its output by copying its source. This step accepts the predictions
// for as long as they follow the draft, and finds the place in the source to draft from next.
class BifurcationDetector final : public Kernel {
 public:
  explicit BifurcationDetector(const Setup& setup)
      : shortest_(setup.integer("min_ngram_size")), longest_(setup.integer("max_ngram_size")) {
    require(shortest_ > 0 && shortest_ <= longest_, "no n-gram has a size from ", shortest_, " to ",
            longest_);
  }

  void run(Call& call) const override {
    const Tokens source = tokens_of(call.input(kSource), "src_tokens");
    const Tokens current = tokens_of(call.input(kCurrent), "cur_tokens");
    const Tensor& last_match = call.input(kLastMatch);
    require(last_match.count() == 1, "prev_suffix_match_idx must be one number, not ",
            last_match.shape());
    Tokens accepted;
    if (const Tensor* predicted = call.optional_input(kPredicted)) {
      accepted = accept(tokens_of(*predicted, "pred_tokens"), source, last_match.to_integer());
    }
    const Tensor& tokens =
        call.output(0, DType::kInt64, {std::ssize(current) + std::ssize(accepted)});
    std::ranges::copy(accepted, std::ranges::copy(current, tokens.raw<int64_t>()).out);
    if (call.wants(1)) {
      const int64_t match = end_of_match(call.run, source, tokens.span<int64_t>());
      *call.output(1, DType::kInt64, last_match.shape()).raw<int64_t>() = match;
    }
  }

 private:
  enum Input { kSource, kCurrent, kLastMatch, kPredicted };

  static Tokens tokens_of(const Tensor& tensor, const char* name) {
    require(tensor.rank() == 1, name, " must be a vector, not ", tensor.shape());
    return tensor.span<int64_t>();
  }

  // Up to and including the first prediction that leaves the draft.
  static Tokens accept(Tokens predicted, Tokens source, int64_t draft_start) {
    require(draft_start >= 0 && draft_start <= std::ssize(source), "prev_suffix_match_idx is ",
            draft_start, ", but there are ", source.size(), " source tokens");
    const Tokens draft = source.subspan(draft_start);
    require(predicted.size() == draft.size() + 1, "expected ", draft.size() + 1,
            " predicted tokens, got ", predicted.size());
    return predicted.first(std::ranges::mismatch(draft, predicted).in1 - draft.begin() + 1);
  }

  // Where the longest suffix of `tokens` that is in the source ends there; -1 if it is there twice.
  int64_t end_of_match(Run& run, Tokens source, Tokens tokens) const {
    int64_t end = -1;
    for (int64_t size = shortest_; size <= std::min(longest_, std::ssize(tokens)); ++size) {
      run.poll();
      const auto match = std::ranges::search(source, tokens.last(size));
      if (match.empty()) {
        break;
      }
      end = match.end() - source.begin();
      if (match.end() == source.end()) {
        break;
      }
      if (!std::ranges::search(source.subspan(end - size + 1), tokens.last(size)).empty()) {
        end = -1;
      }
    }
    return end;
  }

  int64_t shortest_, longest_;
};

EPKIT_KERNEL(NGramRepeatBlock, "NGramRepeatBlock");
EPKIT_KERNEL(BifurcationDetector, "BifurcationDetector");

}  // namespace
}  // namespace epkit
