#include "kernels/attention/heads.h"

#include <cmath>

#include "simd/table.h"

namespace epkit {

HeadTensor HeadTensor::of(const Tensor& tensor) {
  const Shape& shape = tensor.shape();
  require(shape.rank() == 4, "expected [batch, head, sequence, element], got ", shape);
  const Shape strides = shape.strides();
  return {{tensor.data<float>(), strides[0], strides[1], strides[2]},
          shape[0],
          shape[1],
          shape[2],
          shape[3]};
}

HeadTensor HeadTensor::split(const Tensor& tensor, int64_t heads) {
  return split(tensor, heads, 0, tensor.dim(-1));
}

HeadTensor HeadTensor::split(const Tensor& tensor, int64_t heads, int64_t first, int64_t width) {
  const Shape& shape = tensor.shape();
  require(shape.rank() == 3, "expected [batch, sequence, hidden], got ", shape);
  require(first >= 0 && width >= 0 && width <= shape[2] - first, "a hidden size of ", width,
          " from ", first, " on does not fit in ", shape);
  require(heads > 0 && width % heads == 0, "a hidden size of ", width, " cannot be split into ",
          heads, " heads");
  float* const data = tensor.data<float>() + (tensor.empty() ? 0 : first);
  return {{data, shape[1] * shape[2], width / heads, shape[2]},
          shape[0],
          heads,
          shape[1],
          width / heads};
}

HeadTensor output_heads(Call& call, int index, const Shape& shape, bool joined) {
  if (!joined || shape[1] == 0) {
    return HeadTensor::of(call.output(index, DType::kFloat, shape));
  }
  const Shape stored = {shape[0], shape[2], checked_mul(shape[1], shape[3])};
  return HeadTensor::split(call.output(index, DType::kFloat, stored), shape[1]);
}

Tensor cache_output(Call& call, int index, const Shape& shape) {
  return call.wants(index) ? call.output_in_place(index, DType::kFloat, shape)
                           : call.run.temporary(DType::kFloat, shape);
}

void fill_cache(Run& run, const HeadTensor& cache, const HeadTensor* past, const HeadTensor& fresh,
                FunctionRef<int64_t(int64_t)> kept) {
  for (const HeadTensor* part : {past, &fresh}) {
    if (part) {
      require(part->batch == cache.batch && part->heads == cache.heads && part->size == cache.size,
              "a cache of ", cache.shape(), " cannot take ", part->shape());
    }
  }
  if (cache.shape().count() == 0) {
    return;
  }
  const int64_t available = std::min(past ? past->rows : 0, cache.rows);
  for (int64_t batch = 0; batch < cache.batch; ++batch) {
    require(kept(batch) >= 0 && kept(batch) <= available, "the lengths call for ", kept(batch),
            " earlier tokens, but the cache holds ", available);
  }
  const int64_t size = cache.size;
  const bool in_place = past && past->view.data == cache.view.data;
  const double work = (in_place ? fresh.rows : cache.rows) * (size / 4.0);
  run.parallel_ranges(cache.batch * cache.heads, work, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      const int64_t batch = index / cache.heads, head = index % cache.heads;
      const int64_t old_rows = kept(batch);
      const int64_t new_rows = std::min(fresh.rows, cache.rows - old_rows);
      if (old_rows > 0 && !in_place) {
        std::copy_n(past->view.row(batch, head, 0), old_rows * size,
                    cache.view.row(batch, head, 0));
      }
      float* target = cache.view.row(batch, head, old_rows);
      for (int64_t row = 0; row < new_rows; ++row) {
        target = std::copy_n(fresh.view.row(batch, head, row), size, target);
      }
      if (!in_place) {
        std::fill_n(target, (cache.rows - old_rows - new_rows) * size, 0.0f);
      }
    }
  });
}

void concatenate(Run& run, const HeadTensor& cache, const HeadTensor* past,
                 const HeadTensor& fresh) {
  fill_cache(run, cache, past, fresh, [&](int64_t) { return past ? past->rows : 0; });
}

AttentionProblem attention_problem(const HeadTensor& q, const HeadTensor& k, const HeadTensor& v,
                                   const HeadTensor& output, std::optional<float> scale) {
  require(k.batch == q.batch && k.size == q.size && k.heads > 0 && q.heads % k.heads == 0,
          "queries ", q.shape(), " do not fit keys ", k.shape());
  require(v.batch == k.batch && v.heads == k.heads && v.rows == k.rows, "keys ", k.shape(),
          " do not fit values ", v.shape());
  Shape{q.batch, q.heads, q.rows, k.rows}.count();
  return {.batch = q.batch,
          .heads = q.heads,
          .kv_heads = k.heads,
          .queries = q.rows,
          .keys = k.rows,
          .head_size = q.size,
          .value_size = v.size,
          .q = q.view,
          .k = k.view,
          .v = v.view,
          .output = output.view,
          .scale = scale.value_or(1 / std::sqrt(static_cast<float>(q.size)))};
}

Heads mask_view(const Tensor& mask, const AttentionProblem& problem) {
  const Shape strides = broadcast_strides(
      mask.shape(), {problem.batch, problem.heads, problem.queries, mask.dim(-1)});
  return {mask.data<float>(), strides[0], strides[1], strides[2]};
}

void write_scores(Run& run, const AttentionProblem& p, ScoreStage stage, const Tensor& scores) {
  if (scores.empty()) {
    return;
  }
  const auto write_row = [&](int64_t batch, int64_t head, int64_t query, float* row) {
    simd::table().matrix_times_vector(p.k.row(batch, head / (p.heads / p.kv_heads), 0),
                                      p.k.row_stride, p.keys, p.head_size,
                                      p.q.row(batch, head, query), row);
    const KeyRange range = p.visible ? (*p.visible)(batch, query) : KeyRange{0, p.keys};
    for (int64_t key = 0; key < p.keys; ++key) {
      float& score = row[key];
      score *= p.scale;
      if (stage >= ScoreStage::kCapped && p.softcap > 0) {
        score = p.softcap * std::tanh(score / p.softcap);
      }
      if (stage >= ScoreStage::kMasked && (key < range.begin || key >= range.end)) {
        score = -INFINITY;
      } else if (stage >= ScoreStage::kMasked && p.mask.data) {
        score += p.mask.row(batch, head, query)[key];
      }
    }
    if (stage == ScoreStage::kWeights &&
        simd::table().softmax(row, 1, nullptr, row, p.keys) == -INFINITY) {
      std::fill_n(row, p.keys, 0.0f);
    }
  };
  const double work = p.keys * (8 + p.head_size / 4.0);
  run.parallel_ranges(scores.count() / p.keys, work, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      write_row(i / p.queries / p.heads, i / p.queries % p.heads, i % p.queries,
                scores.raw<float>() + i * p.keys);
    }
  });
}

namespace {

template <int Step>
void rotate_pairs(const float* __restrict x, const float* __restrict cosines,
                  const float* __restrict sines, float* __restrict real,
                  float* __restrict imaginary, int64_t pairs) {
  const float* const partners = x + (Step == 2 ? 1 : pairs);
  for (int64_t i = 0; i < pairs; ++i) {
    real[i * Step] = cosines[i] * x[i * Step] - sines[i] * partners[i * Step];
    imaginary[i * Step] = sines[i] * x[i * Step] + cosines[i] * partners[i * Step];
  }
}

}  // namespace

void rotate(Run& run, const HeadTensor& x, const Rotation& rotation, const Heads& y) {
  const Shape& cache = rotation.cosines.shape();
  require(cache.rank() >= 2 && cache == rotation.sines.shape() && cache.back() <= x.size / 2,
          "cosines of ", cache, " and sines of ", rotation.sines.shape(),
          " do not fit a head size of ", x.size);
  if (x.shape().count() == 0) {
    return;
  }
  const int64_t pairs = cache.back();
  const int64_t positions = cache.count(0, cache.rank() - 1);
  const float* const all_cosines = rotation.cosines.data<float>();
  const float* const all_sines = rotation.sines.data<float>();
  run.parallel_ranges(x.batch * x.rows, x.heads * x.size, [&](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; ++token) {
      const int64_t batch = token / x.rows, row = token % x.rows;
      const int64_t position = rotation.position(batch, row);
      require(position >= 0 && position < positions, "position ", position,
              " is outside the caches of sines and cosines, which have ", positions);
      const float* const cosines = all_cosines + position * pairs;
      const float* const sines = all_sines + position * pairs;
      for (int64_t head = 0; head < x.heads; ++head) {
        const float* const source = x.view.row(batch, head, row);
        float* const target = y.row(batch, head, row);
        if (rotation.interleaved) {
          rotate_pairs<2>(source, cosines, sines, target, target + 1, pairs);
        } else {
          rotate_pairs<1>(source, cosines, sines, target, target + pairs, pairs);
        }
        std::copy(source + 2 * pairs, source + x.size, target + 2 * pairs);
      }
    }
  });
}

}  // namespace epkit
