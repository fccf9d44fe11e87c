// A vector for each word: a convolution over the embeddings of its characters, a max pool and tanh.
#include <cmath>

#include "kernels/primitives/epilogue.h"
#include "kernels/primitives/gemm.h"

namespace epkit {
namespace {

enum Input { kWords, kFilters, kBias, kTable };

// Characters are positive, and padding is not.
int64_t length_of(std::span<const int32_t> word) {
  return word[0] > 0 ? std::ranges::count_if(word, [](int32_t code) { return code > 0; }) : 0;
}

Scratch<float> look_up(Worker& worker, std::span<const int32_t> characters, const Tensor& table) {
  const int64_t width = table.dim(1);
  Scratch<float> rows = worker.scratch<float>(checked_mul(characters.size(), width));
  float* row = rows.data();
  for (const int32_t code : characters) {
    require(code >= 0 && code < table.dim(0), "the character ", code, " is not in a table of ",
            table.dim(0));
    row = std::copy_n(table.data<float>() + code * width, width, row);
  }
  return rows;
}

void word_conv_embedding(Call& call) {
  const Tensor &words = call.input(kWords), &filters = call.input(kFilters);
  const Tensor& table = call.input(kTable);
  require(words.rank() == 2, "expected a matrix of characters, got the shape ", words.shape());
  require(table.rank() == 2 && filters.rank() == 4 && filters.dim(1) == 1 && !filters.empty() &&
              filters.dim(3) == table.dim(1),
          "the filters ", filters.shape(), " do not fit the character table ", table.shape());
  const int64_t capacity = words.dim(1), features = filters.dim(0), window = filters.dim(2);
  require(window <= capacity, "a window of ", window, " does not fit words of ", capacity);
  const float* const bias = per_channel<float>(&call.input(kBias), features, "bias");
  const int64_t depth = window * table.dim(1);
  const PackedOperand packed(
      call.run, Matrix<float>{filters.data<float>(), features, depth, depth}.transposed());
  float* const y = call.output(0, DType::kFloat, {words.dim(0), features}).raw<float>();

  const int threads = call.run.threads_for(words.count() / 8.0 * filters.count());
  call.run.parallel(words.dim(0), threads, [&](int64_t index, Worker& worker) {
    const auto word = words.span<int32_t>().subspan(index * capacity, capacity);
    float* const vector = y + index * features;
    const int64_t length = length_of(word);
    if (length == 0) {
      std::fill_n(vector, features, 0.0f);
      return;
    }
    const int64_t positions = std::max<int64_t>(length - window, 0) + 1;
    const Scratch<float> rows = look_up(worker, word.first(positions + window - 1), table);
    const Scratch<float> sums = worker.scratch<float>(checked_mul(positions, features));
    // The rows of this matrix overlap, as the windows do.
    const MatrixRows windows({rows.data(), positions, depth, table.dim(1)});
    gemm(worker, windows, positions, packed, {sums.data(), features, bias});
    for (int64_t position = 1; position < positions; ++position) {
      for (int64_t feature = 0; feature < features; ++feature) {
        const float sum = sums[position * features + feature];
        sums[feature] = sum > sums[feature] || std::isnan(sum) ? sum : sums[feature];
      }
    }
    simd::table().activate({simd::Activation::Kind::kTanh}, sums.data(), vector, features);
  });
}

EPKIT_FUNCTION(word_conv_embedding, "WordConvEmbedding");

}  // namespace
}  // namespace epkit
