#include "kernels/attention/heads.h"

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

Tensor cache_output(Call& call, int index, const Shape& shape, DType dtype) {
  return call.wants(index) ? call.output_in_place(index, dtype, shape)
                           : call.run.temporary(dtype, shape);
}

Tensor carry_state(Call& call, int past, int present, const Shape& shape) {
  const Tensor* given = call.optional_input(past);
  if (given) {
    require(given->shape() == shape, "the past state has the shape ", given->shape(), ", not ",
            shape);
  }
  const Tensor state = cache_output(call, present, shape);
  if (given) {
    state.copy_from(*given);
  } else {
    state.fill_zero();
  }
  return state;
}

std::span<const int32_t> sequence_offsets(const Tensor& offsets, int64_t tokens) {
  const std::span<const int32_t> starts = offsets.span<int32_t>();
  require(offsets.rank() == 1 && !starts.empty() && starts.front() == 0 &&
              starts.back() == tokens && std::ranges::is_sorted(starts),
          "the cumulative sequence lengths must rise from 0 to ", tokens);
  return starts;
}

void write_rows(Run& run, const HeadTensor& cache, int64_t first, const HeadTensor& rows) {
  require(rows.batch == cache.batch && rows.heads == cache.heads && rows.size == cache.size &&
              first >= 0 && first <= cache.rows - rows.rows,
          "a cache of ", cache.shape(), " cannot take ", rows.shape(), " after ", first, " tokens");
  if (rows.shape().count() == 0) {
    return;
  }
  // Rows that follow each other in memory are copied as one.
  const bool dense = rows.view.row_stride == rows.size;
  const int64_t pieces = dense ? 1 : rows.rows, length = rows.rows * rows.size / pieces;
  const double work = rows.rows * (rows.size / 4.0);
  run.parallel_ranges(rows.batch * rows.heads, work, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      const int64_t batch = index / rows.heads, head = index % rows.heads;
      for (int64_t piece = 0; piece < pieces; ++piece) {
        std::copy_n(rows.view.row(batch, head, piece), length,
                    cache.view.row(batch, head, first + piece));
      }
    }
  });
}

void concatenate(Run& run, const HeadTensor& cache, const HeadTensor* past,
                 const HeadTensor& fresh) {
  if (past && (past->view.data != cache.view.data || past->shape() != cache.shape())) {
    write_rows(run, cache, 0, *past);
  }
  write_rows(run, cache, past ? past->rows : 0, fresh);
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

void write_scores(Run& run, const AttentionProblem& p, ScoreStage stage, const Tensor& scores,
                  float hidden) {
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
        score = hidden;
      } else if (stage >= ScoreStage::kMasked && p.mask.data) {
        score += p.mask.row(batch, head, query)[key];
      }
    }
    if (stage != ScoreStage::kWeights) {
      return;
    }
    const float top = simd::table().softmax(row, 1, nullptr, row, p.keys);
    if (top == -INFINITY) {
      std::fill_n(row, p.keys, 0.0f);
    } else if (p.sinks) {
      const float sunk = *std::max_element(row, row + p.keys) * std::exp(p.sinks[head] - top);
      simd::table().normalize(row, 0, 1 / (1 + sunk), nullptr, nullptr, row, p.keys);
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

Tensor scale_heads(Run& run, const HeadTensor& x, const float* weights,
                   FunctionRef<float(float)> factor) {
  const Tensor y = run.temporary(DType::kFloat, x.shape());
  run.parallel_ranges(y.empty() ? 0 : y.count() / x.size, x.size, [&](int64_t begin, int64_t end) {
    for (int64_t line = begin; line < end; ++line) {
      const float* const row =
          x.view.row(line / x.rows / x.heads, line / x.rows % x.heads, line % x.rows);
      float mean, mean_square;
      simd::table().moments(row, x.size, false, &mean, &mean_square);
      simd::table().normalize(row, 0, factor(mean_square), weights, nullptr,
                              y.raw<float>() + line * x.size, x.size);
    }
  });
  return y;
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
