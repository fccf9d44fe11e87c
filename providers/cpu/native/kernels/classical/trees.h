// Decision trees in a form that is walked without branches.
//
// Features become unsigned keys in the order of their values, with NaN at one end or the other, and
// every kind of test is rewritten as `key > threshold`. So there is one kind of node, and a step is
// four loads and an addition. Several walks advance together to hide the latency of those loads.
#pragma once

#include <bit>
#include <cmath>

#include "runtime/setup.h"

namespace epkit {

template <class Real>
struct Trees {
  using Key = std::conditional_t<sizeof(Real) == 4, uint32_t, uint64_t>;

  // How many walks advance together. Keys are stored by column, for this many rows at a time.
  static constexpr int kWalks = 8;

  // Siblings are stored together, field by field, and a node is named by its first word. A leaf
  // reads column 0, whose keys are all zero, so it leads to itself and its threshold is free to
  // hold its number.
  enum Field { kThreshold = 0, kColumn = 2, kNext = 4, kPairSize = 6 };

  struct Column {
    int64_t feature;
    Key missing;  // The key of NaN.
  };

  // Reads the attributes that describe the branches, and checks them.
  Trees(const Setup& setup, int64_t leaves);

  static Key key_of(Real value) {
    constexpr int kSignBit = 8 * sizeof(Key) - 1;
    const Key bits = std::bit_cast<Key>(value + Real{0});  // Negative zero is zero.
    return bits ^ (-(bits >> kSignBit) | Key{1} << kSignBit);
  }

  int64_t keys_per_group() const { return kWalks * (std::ssize(columns) + 1); }

  // Writes one row's keys, kWalks apart.
  void encode(const Real* row, Key* keys) const {
    *keys = 0;
    for (const Column& column : columns) {
      const Real value = row[column.feature];
      *(keys += kWalks) = std::isnan(value) ? column.missing : key_of(value);
    }
  }

  // Takes kWalks rows down one tree, or one row down kWalks trees.
  template <bool kManyRows>
  void walk(const Key* starts, const Key* keys, Key* leaves) const {
    // Unrolled by a pack, so that each walk has a register.
    [=, nodes = words.data()]<int... kWalk>(std::integer_sequence<int, kWalk...>) {
      size_t at[] = {starts[kManyRows ? 0 : kWalk]...};
      for (size_t unfinished = 1; unfinished;) {
        unfinished = 0;
        (step(nodes, keys + (kManyRows ? kWalk : 0), at[kWalk], unfinished), ...);
      }
      ((leaves[kWalk] = nodes[at[kWalk] + kThreshold]), ...);
    }(std::make_integer_sequence<int, kWalks>{});
  }

  // `unfinished` stays zero only if the walk was at a leaf already.
  static void step(const Key* nodes, const Key* keys, size_t& at, size_t& unfinished) {
    const Key* node = nodes + at;
    unfinished |= node[kColumn];
    // Left to itself, the compiler keeps every walk's column for later and runs out of registers.
    asm("" : "+r"(unfinished));
    at = size_t{node[kNext]} + (keys[node[kColumn]] > node[kThreshold]);
  }

  std::vector<Key> words;
  std::vector<Column> columns;  // From column 1 on.
  std::vector<Key> roots;       // Padded to a multiple of kWalks.
  int64_t count = 0;
  int64_t features = 0;  // The fewest that a row must have.
};

}  // namespace epkit
