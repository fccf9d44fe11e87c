// Operators that look their input up in a vocabulary.
#include "kernels/classical/vocabulary.h"
#include "runtime/kernel.h"
#include "runtime/team.h"

namespace epkit {
namespace {

// Input 1 holds a value for each of the `keys`, and then the default.
class Lookup final : public Kernel {
 public:
  explicit Lookup(const Setup& setup) : keys_(setup.tensor("keys")) {}

  void run(Call& call) const override {
    const Tensor& x = call.input(0);
    const Tensor& values = call.input(1);
    require(values.count() == keys_.size() + 1, "the keys and the values differ in number");
    const Scratch<int64_t> positions = keys_.find(call.run, x);
    const Tensor& y = call.output(0, values.dtype(), x.shape());
    dispatch_by_size(values.dtype(), [&]<class T>() {
      for (int64_t i = 0; i < x.count(); ++i) {
        y.raw<T>()[i] = values.raw<T>()[positions[i]];
      }
    });
  }

 private:
  Vocabulary keys_;
};

EPKIT_KERNEL(Lookup, "Lookup");

class OneHotEncoder final : public Kernel {
 public:
  explicit OneHotEncoder(const Setup& setup)
      : categories_(setup.tensor("categories")), allows_unknown_(setup.flag("zeros")) {}

  void run(Call& call) const override {
    const Tensor& x = call.input(0);
    const Scratch<int64_t> positions = categories_.find(call.run, x);
    Shape shape = x.shape();
    shape.push_back(categories_.size());
    const Tensor& y = call.output(0, DType::kFloat, shape);
    y.fill_zero();
    for (int64_t i = 0; i < x.count(); ++i) {
      if (positions[i] < categories_.size()) {
        y.raw<float>()[i * categories_.size() + positions[i]] = 1;
      } else {
        require(allows_unknown_, "element ", i, " of the input is not a known category");
      }
    }
  }

 private:
  Vocabulary categories_;
  bool allows_unknown_;
};

EPKIT_KERNEL(OneHotEncoder, "OneHotEncoder");

// Counts n-grams by walking a trie from each position of a row.
class TfIdfVectorizer final : public Kernel {
 public:
  explicit TfIdfVectorizer(const Setup& setup)
      : words_(setup.tensor("pool")),
        mode_(setup.choice<Mode>("mode", {"TF", "IDF", "TFIDF"})),
        shortest_(setup.integer("min_gram_length")),
        longest_(setup.integer("max_gram_length")),
        max_skip_(setup.integer("max_skip_count")) {
    require(shortest_ > 0 && longest_ >= shortest_ && max_skip_ >= 0, "the n-gram lengths ",
            shortest_, " to ", longest_, " with up to ", max_skip_, " skips make no sense");
    const std::vector<int64_t> columns = setup.integers("ngram_indexes");
    const std::vector<double> weights = setup.reals("weights");
    require(!columns.empty() && std::ranges::min(columns) >= 0,
            "ngram_indexes is empty or negative");
    require(weights.empty() || weights.size() == columns.size(),
            "the weights and ngram_indexes differ in length");
    width_ = checked_add(std::ranges::max(columns), 1);
    const std::vector<int64_t> ends =
        grow_trie(setup.tensor("pool"), setup.integers("ngram_counts"));
    require(ends.size() <= columns.size(), "ngram_indexes is shorter than the pool");
    for (size_t gram = 0; gram < ends.size(); ++gram) {
      const bool weighs = mode_ != Mode::kCount && !weights.empty();
      grams_[ends[gram]] = {columns[gram], weighs ? static_cast<float>(weights[gram]) : 1};
    }
  }

  void run(Call& call) const override {
    const Tensor& x = call.input(0);
    require(x.rank() <= 2, "expected one or two axes, got the shape ", x.shape());
    const int64_t rows = x.rank() == 2 ? x.dim(0) : 1, length = x.rank() > 0 ? x.dim(-1) : 1;
    const Scratch<int64_t> words = words_.find(call.run, x);
    const Tensor& y =
        call.output(0, DType::kFloat, x.rank() == 2 ? Shape{rows, width_} : Shape{width_});
    y.fill_zero();
    const double work = 32.0 * length * (std::min(max_skip_, length) + 1);
    call.run.parallel_ranges(rows, work, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        count(words.data() + row * length, length, y.raw<float>() + row * width_);
      }
    });
  }

 private:
  enum class Mode { kCount, kPresence, kWeightedCount };

  struct Gram {
    int64_t column = -1;  // -1 if no n-gram ends at this node.
    float weight = 0;
  };

  int64_t edge(int64_t node, int64_t word) const { return node * (words_.size() + 1) + word; }

  // Gives the node at which each n-gram of the pool ends.
  std::vector<int64_t> grow_trie(const Tensor& pool, std::vector<int64_t> starts) {
    starts.push_back(pool.count());
    require(starts[0] >= 0 && std::ranges::is_sorted(starts), "ngram_counts does not fit the pool");
    Arena arena;
    SpareBlocks spares;
    Team team(process_pool());
    Run lookup(arena, spares, team, {.threads = 1});
    const Scratch<int64_t> words = words_.find(lookup, pool);
    std::vector<int64_t> ends;
    for (int64_t size = 1; size < std::ssize(starts); ++size) {
      require((starts[size] - starts[size - 1]) % size == 0, "the pool's ", size,
              "-grams are not whole");
      for (int64_t first = starts[size - 1]; first < starts[size]; first += size) {
        int64_t node = 0;
        for (int64_t i = first; i < first + size; ++i) {
          node =
              children_.try_emplace(edge(node, words[i]), std::ssize(children_) + 1).first->second;
        }
        ends.push_back(node);
      }
    }
    grams_.resize(children_.size() + 1);
    return ends;
  }

  void count(const int64_t* words, int64_t length, float* y) const {
    const int64_t max_skip = longest_ > 1 ? std::min(max_skip_, length) : 0;
    for (int64_t step = 1; step <= max_skip + 1; ++step) {
      // Single words do not depend on the step, so count them only at step 1.
      const int64_t shortest = std::max<int64_t>(shortest_, step > 1 ? 2 : 1);
      for (int64_t first = 0; first < length; ++first) {
        int64_t node = 0;
        for (int64_t at = first, size = 1; at < length && size <= longest_; at += step, ++size) {
          const auto child = children_.find(edge(node, words[at]));
          if (child == children_.end()) {
            break;
          }
          node = child->second;
          if (const Gram& gram = grams_[node]; size >= shortest && gram.column >= 0) {
            y[gram.column] = gram.weight + (mode_ == Mode::kPresence ? 0 : y[gram.column]);
          }
        }
      }
    }
  }

  Vocabulary words_;
  Mode mode_;
  int64_t shortest_, longest_, max_skip_, width_ = 0;
  std::unordered_map<int64_t, int64_t> children_;
  std::vector<Gram> grams_;  // By node; the root is 0.
};

EPKIT_KERNEL(TfIdfVectorizer, "TfIdfVectorizer");

}  // namespace
}  // namespace epkit
