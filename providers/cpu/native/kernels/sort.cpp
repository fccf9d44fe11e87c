// TopK and Unique. Both work on integer keys that order as the elements do, whatever their type.
#include <bit>
#include <cmath>
#include <numeric>

#include "kernels/primitives/axis.h"
#include "kernels/primitives/convert.h"
#include "kernels/primitives/strided_copy.h"
#include "runtime/kernel.h"

namespace epkit {
namespace {

using Key = uint64_t;

constexpr int64_t kFew = 16;

// NaN comes last, and the two zeros are equal.
template <class T>
Key key_of(T x) {
  constexpr Key kSign = Key{1} << 63;
  if constexpr (std::is_floating_point_v<T>) {
    const auto bits = std::bit_cast<int64_t>(x + 0.0);
    return std::isnan(x) ? ~Key{0} : bits ^ (bits >> 63 | kSign);
  } else {
    return std::is_signed_v<T> ? static_cast<Key>(x) ^ kSign : x;
  }
}

struct Entry {
  Key key;
  int64_t index;
};

// One sort may take many seconds, so its comparisons check the stop signal.
auto entry_order(Worker& worker) {
  return [&worker](const Entry& a, const Entry& b) {
    worker.tick();
    return a.key != b.key ? a.key < b.key : a.index < b.index;
  };
}

void move_least_to_front(Worker& worker, std::span<Entry> entries, int64_t k) {
  std::nth_element(entries.begin(), entries.begin() + k - 1, entries.end(), entry_order(worker));
}

// Gives the `k` least entries of a row, in order, at the front of a buffer. Whenever the buffer
// fills up it is cut back to the least `k`, which tightens the threshold for later entries.
template <class T>
Scratch<Entry> select_least(Worker& worker, const T* x, int64_t length, int64_t stride, Key flip,
                            int64_t k) {
  const int64_t capacity = std::min(2 * k + 8, length + 1);
  const Scratch<Entry> entries = worker.scratch<Entry>(capacity);
  int64_t held = 0;
  T bar = {};
  for (int64_t index = 0; index < length; ++index) {
    const T element = x[index * stride];
    if (index >= capacity && (flip ? element <= bar : element >= bar)) {
      continue;
    }
    worker.tick();
    entries[held++] = {key_of(element) ^ flip, index};
    if (held == capacity) {
      move_least_to_front(worker, entries.span(), k);
      bar = x[entries[k - 1].index * stride];
      held = k;
    }
  }
  move_least_to_front(worker, entries.span().first(held), k);
  std::sort(entries.data(), entries.data() + k, entry_order(worker));
  return entries;
}

// The same for a small `k`, by keeping the entries in order all along.
template <class T>
Scratch<Entry> select_few(Worker& worker, const T* x, int64_t length, int64_t stride, Key flip,
                          int64_t k) {
  const Scratch<Entry> entries = worker.scratch<Entry>(k + 1);
  T bar = {};
  for (int64_t index = 0; index < length; ++index) {
    const T element = x[index * stride];
    if (index >= k && (flip ? element <= bar : element >= bar)) {
      continue;
    }
    worker.tick();
    const Key key = key_of(element) ^ flip;
    int64_t place = std::min(index, k);
    for (; place > 0 && key < entries[place - 1].key; --place) {
      entries[place] = entries[place - 1];
    }
    entries[place] = {key, index};
    bar = x[entries[std::min(index, k - 1)].index * stride];
  }
  return entries;
}

class TopK final : public Kernel {
 public:
  explicit TopK(const Setup& setup)
      : axis_(setup.integer("axis")), flip_(setup.flag("largest") ? ~Key{0} : 0) {}

  void run(Call& call) const override {
    const Tensor x = as_numbers(call.run, call.input(0));
    const int axis = normalize_axis(axis_, x.rank());
    const AroundAxis sizes(x.shape(), axis);
    const int64_t k = call.input(1).to_integer();
    require(k >= 0 && k <= sizes.length, "cannot take ", k, " of ", sizes.length, " elements");
    const Shape shape = with_size(x.shape(), axis, k);
    const Tensor& y = call.output(0, call.input(0).dtype(), shape);
    int64_t* indices = call.output(1, DType::kInt64, shape).raw<int64_t>();
    if (y.empty()) {
      return;
    }
    const Tensor values = x.dtype() == y.dtype() ? y : call.run.temporary(x.dtype(), shape);
    dispatch(Numbers{}, x.dtype(),
             [&]<class T>() { select(call.run, x.raw<T>(), sizes, k, values.raw<T>(), indices); });
    convert(call.run, values, y);
  }

 private:
  template <class T>
  void select(Run& run, const T* x, const AroundAxis& sizes, int64_t k, T* values,
              int64_t* indices) const {
    const int64_t rows = sizes.outer * sizes.inner;
    const int64_t rows_per_task = ceil_div(4096, sizes.length);
    const int threads = run.threads_for(rows * (2.0 * sizes.length + 32.0 * k));
    const auto select_row = k <= kFew ? select_few<T> : select_least<T>;
    run.parallel(ceil_div(rows, rows_per_task), threads, [&](int64_t task, Worker& worker) {
      const int64_t end = std::min(rows, (task + 1) * rows_per_task);
      for (int64_t row = task * rows_per_task; row < end; ++row) {
        const int64_t outer = row / sizes.inner;
        const int64_t inner = row % sizes.inner;
        const T* source = x + outer * sizes.length * sizes.inner + inner;
        const Scratch<Entry> entries =
            select_row(worker, source, sizes.length, sizes.inner, flip_, k);
        for (int64_t place = 0; place < k; ++place) {
          const int64_t at = (outer * k + place) * sizes.inner + inner;
          worker.tick();
          indices[at] = entries[place].index;
          values[at] = source[entries[place].index * sizes.inner];
        }
      }
    });
  }

  int64_t axis_;
  Key flip_;
};

// The numbers below `count`, stably sorted by `less`.
Scratch<int64_t> sorted_order(Run& run, int64_t count, FunctionRef<bool(int64_t, int64_t)> less) {
  Scratch<int64_t> order = run.scratch<int64_t>(count);
  run.parallel_ranges(count, 8, [&](int64_t begin, int64_t end) {
    std::iota(order.data() + begin, order.data() + end, begin);
  });
  std::stable_sort(order.data(), order.data() + count, [&](int64_t a, int64_t b) {
    run.tick();
    return less(a, b);
  });
  return order;
}

Tensor keys_of(Run& run, const Tensor& x) {
  Tensor result = run.temporary(dtype_of<Key>, x.shape());
  Key* keys = result.raw<Key>();
  if (x.dtype() == DType::kString) {
    const String* texts = x.raw<String>();
    const auto order = sorted_order(
        run, x.count(), [&](int64_t a, int64_t b) { return texts[a].view() < texts[b].view(); });
    for (int64_t i = 0; i < x.count(); ++i) {
      run.tick();
      keys[order[i]] = i > 0 && texts[order[i]] == texts[order[i - 1]] ? keys[order[i - 1]] : i;
    }
  } else {
    const Tensor numbers = as_numbers(run, x);
    dispatch(Numbers{}, numbers.dtype(), [&]<class T>() {
      const T* values = numbers.raw<T>();
      run.parallel_ranges(x.count(), 8, [&](int64_t begin, int64_t end) {
        std::transform(values + begin, values + end, keys + begin, key_of<T>);
      });
    });
  }
  return result;
}

class Unique final : public Kernel {
 public:
  explicit Unique(const Setup& setup)
      : axis_(setup.has("axis") ? setup.integer("axis") : 0),
        flattens_(!setup.has("axis")),
        sorted_(setup.flag("sorted")) {}

  void run(Call& call) const override {
    Run& run = call.run;
    const Tensor x = flattens_ ? call.input(0).reshaped({call.input(0).count()}) : call.input(0);
    const int axis = normalize_axis(axis_, x.rank());
    const AroundAxis sizes(x.shape(), axis);
    const int64_t length = sizes.length;
    const int64_t width = sizes.outer * sizes.inner;
    const Tensor keys =
        transposed(run, keys_of(run, x).reshaped({sizes.outer, length, sizes.inner}), {1, 0, 2});
    const auto less = [&](int64_t a, int64_t b) {
      const Key* first = keys.raw<Key>() + a * width;
      const Key* second = keys.raw<Key>() + b * width;
      return std::lexicographical_compare(first, first + width, second, second + width);
    };
    const Scratch<int64_t> order = sorted_order(run, length, less);

    // Equal slices are now neighbours. Each group of them is order[starts[g]] and on.
    const Scratch<int64_t> starts = run.scratch<int64_t>(length + 1);
    int64_t groups = 0;
    for (int64_t i = 0; i < length; ++i) {
      run.tick();
      if (i == 0 || less(order[i - 1], order[i])) {
        starts[groups++] = i;
      }
    }
    starts[groups] = length;
    const Scratch<int64_t> group_at = sorted_order(run, groups, [&](int64_t a, int64_t b) {
      return !sorted_ && order[starts[a]] < order[starts[b]];
    });

    const Tensor firsts = index_output(call, 1, groups);
    const Tensor inverse = index_output(call, 2, length);
    const Tensor counts = index_output(call, 3, groups);
    for (int64_t place = 0; place < groups; ++place) {
      const int64_t begin = starts[group_at[place]];
      const int64_t end = starts[group_at[place] + 1];
      firsts.raw<int64_t>()[place] = order[begin];
      counts.raw<int64_t>()[place] = end - begin;
      for (int64_t i = begin; i < end; ++i) {
        run.tick();
        inverse.raw<int64_t>()[order[i]] = place;
      }
    }
    pick(run, x, sizes, firsts.span<int64_t>(),
         call.output(0, x.dtype(), with_size(x.shape(), axis, groups)));
  }

 private:
  static Tensor index_output(Call& call, int index, int64_t count) {
    return call.wants(index) ? call.output(index, DType::kInt64, {count})
                             : call.run.temporary(DType::kInt64, {count});
  }

  int64_t axis_;
  bool flattens_, sorted_;
};

EPKIT_KERNEL(TopK, "TopK");
EPKIT_KERNEL(Unique, "Unique");

}  // namespace
}  // namespace epkit
