#include "kernels/classical/trees.h"

#include <array>
#include <unordered_map>

namespace epkit {
namespace {

// Numbered as in ai.onnx.ml.TreeEnsemble.
enum class Test : int64_t { kAtMost, kBelow, kAtLeast, kAbove, kEqual, kUnequal, kMember };

// The branches, as parallel arrays. A child or a root is a branch's index, or the complement of a
// leaf's. Branches may be shared.
struct Branches {
  explicit Branches(const Setup& setup)
      : tests(integers(setup, "tests")),
        features(integers(setup, "features")),
        if_true(integers(setup, "if_true")),
        if_false(integers(setup, "if_false")),
        missing_is_true(integers(setup, "missing_is_true")),
        splits(setup.tensor("splits").span<double>()) {
    for (size_t size : {features.size(), if_true.size(), if_false.size(), missing_is_true.size(),
                        splits.size()}) {
      require(size == tests.size(), "the attributes of the nodes differ in length");
    }
    // Each set ends with a NaN.
    std::span<const double> rest = setup.tensor("members").span<double>();
    for (size_t branch = 0; branch < tests.size(); ++branch) {
      if (static_cast<Test>(tests[branch]) == Test::kMember) {
        const auto end = std::ranges::find_if(rest, [](double x) { return std::isnan(x); });
        require(end != rest.end(), "node ", branch, " tests membership, but has no set");
        sets[branch] = {rest.begin(), end};
        rest = {end + 1, rest.end()};
      }
    }
  }

  static std::span<const int64_t> integers(const Setup& setup, const char* name) {
    return setup.tensor(name).span<int64_t>();
  }

  std::span<const int64_t> tests, features, if_true, if_false, missing_is_true;
  std::span<const double> splits;
  std::unordered_map<int64_t, std::span<const double>> sets;
};

template <class Real>
class Planter {
  using Forest = Trees<Real>;
  using Key = typename Forest::Key;

 public:
  Planter(Forest& forest, const Setup& setup, int64_t leaves)
      : forest_(forest),
        branches_(setup),
        leaves_(leaves),
        states_(branches_.tests.size()),
        nodes_(branches_.tests.size()) {}

  // Adds a tree, and returns its root's position.
  Key plant(int64_t root) {
    grow(root);
    return place(node_of(root), node_of(root));
  }

  // Checks the branches that no root reaches: a cycle through a tree's root would hide the tree.
  void check_the_rest() {
    for (int64_t id = 0; id < std::ssize(nodes_); ++id) {
      grow(id);
    }
  }

 private:
  // Translates children first. It uses an explicit stack, since a tree may be very deep.
  void grow(int64_t root) {
    std::vector<int64_t> pending;
    const auto visit = [&](int64_t id) {
      require(id >= -leaves_ && id < std::ssize(nodes_), "a tree refers to a missing node or leaf");
      if (id >= 0 && states_[id] != State::kDone) {
        require(states_[id] == State::kNew, "a tree has a cycle");
        pending.push_back(id);
      }
    };
    visit(root);
    while (!pending.empty()) {
      const int64_t id = pending.back();
      if (states_[id] == State::kNew) {
        states_[id] = State::kOpen;
        visit(branches_.if_false[id]);
        visit(branches_.if_true[id]);
        continue;
      }
      if (std::exchange(states_[id], State::kDone) == State::kOpen) {
        nodes_[id] = translate(id);
      }
      pending.pop_back();
    }
  }

  enum class State : uint8_t { kNew, kOpen, kDone };

  // A node does not depend on its own position, so it can be copied to wherever a parent wants it.
  struct Node {
    Key threshold, column, next;
  };

  static constexpr Real kInfinity = std::numeric_limits<Real>::infinity();

  // The greatest keys whose values are at most, and below, `split`.
  static Key at_most(double split) {
    const Real rounded = static_cast<Real>(split);
    return Forest::key_of(rounded) - (rounded > split);
  }
  static Key below(double split) { return at_most(split) - (static_cast<Real>(split) == split); }

  Node node_of(int64_t id) const { return id < 0 ? Node{static_cast<Key>(~id), 0, 0} : nodes_[id]; }

  Key place(const Node& low, const Node& high) {
    require(forest_.words.size() < INT32_MAX, "the trees have too many nodes");
    const Key at = static_cast<Key>(forest_.words.size());
    forest_.words.insert(forest_.words.end(),
                         {low.threshold, high.threshold, low.column, high.column,
                          low.column ? low.next : at, high.column ? high.next : at + 1});
    return at;
  }

  Key column_of(int64_t feature, bool missing_is_high) {
    require(feature >= 0 && feature < INT32_MAX, "a tree tests feature ", feature);
    const auto [entry, added] = columns_.try_emplace(2 * feature + missing_is_high);
    if (added) {
      require(forest_.keys_per_group() < INT32_MAX, "the trees test too many features");
      entry->second = static_cast<Key>(forest_.keys_per_group());
      forest_.columns.push_back({feature, missing_is_high ? ~Key{0} : 0});
      forest_.features = std::max(forest_.features, feature + 1);
    }
    return entry->second;
  }

  Node translate(int64_t id) {
    const Node yes = node_of(branches_.if_true[id]), no = node_of(branches_.if_false[id]);
    const int64_t feature = branches_.features[id];
    const bool missing = branches_.missing_is_true[id] != 0;
    const double split = branches_.splits[id];
    const auto compare = [&](Key threshold, bool high_is_true) {
      if (std::isnan(split)) {
        return among(feature, {}, missing, yes, no);
      }
      return Node{threshold, column_of(feature, missing == high_is_true),
                  high_is_true ? place(no, yes) : place(yes, no)};
    };
    switch (static_cast<Test>(branches_.tests[id])) {
      case Test::kAtMost:
        return compare(at_most(split), false);
      case Test::kBelow:
        return compare(below(split), false);
      case Test::kAtLeast:
        return compare(below(split), true);
      case Test::kAbove:
        return compare(at_most(split), true);
      case Test::kEqual:
        return among(feature, {&split, 1}, missing, yes, no);
      case Test::kUnequal:
        return among(feature, {&split, 1}, false, no, yes);
      case Test::kMember:
        return among(feature, branches_.sets.at(id), missing, yes, no);
    }
    fail("the node mode ", branches_.tests[id], " is unknown");
  }

  // Tests membership of a set. The members divide the keys into ranges, alternately outside and
  // inside.
  Node among(int64_t feature, std::span<const double> members, bool missing_is_inside,
             const Node& inside, const Node& outside) {
    std::vector<Key> keys, cuts;
    for (double member : members) {
      if (static_cast<Real>(member) == member) {
        keys.push_back(at_most(member));
      }
    }
    std::ranges::sort(keys);
    for (Key key : keys) {
      if (cuts.empty() || cuts.back() != key) {
        cuts.insert(cuts.end(), {key - 1, key});
      }
    }
    if (missing_is_inside) {
      cuts.push_back(Forest::key_of(kInfinity));
    }
    return search(column_of(feature, true), cuts, 0, cuts.size(), {outside, inside});
  }

  // A binary search among the ranges numbered from `first` to `last`.
  Node search(Key column, const std::vector<Key>& cuts, size_t first, size_t last,
              const std::array<Node, 2>& ends) {
    if (first == last) {
      return ends[first % 2];
    }
    const size_t middle = (first + last) / 2;
    const Node low = search(column, cuts, first, middle, ends);
    return {cuts[middle], column, place(low, search(column, cuts, middle + 1, last, ends))};
  }

  Forest& forest_;
  const Branches branches_;
  const int64_t leaves_;
  std::vector<State> states_;
  std::vector<Node> nodes_;
  std::unordered_map<int64_t, Key> columns_;
};

}  // namespace

template <class Real>
Trees<Real>::Trees(const Setup& setup, int64_t leaves) {
  Planter<Real> planter(*this, setup, leaves);
  for (int64_t root : Branches::integers(setup, "roots")) {
    roots.push_back(planter.plant(root));
  }
  planter.check_the_rest();
  count = std::ssize(roots);
  while (roots.size() % kWalks != 0) {
    roots.push_back(roots.back());
  }
  words.shrink_to_fit();
}

template struct Trees<float>;
template struct Trees<double>;

}  // namespace epkit
