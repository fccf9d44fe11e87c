// The one device behind the driver's entry points.

#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "machine.h"

namespace stand_in {

using Work = std::function<void()>;
using Handle = uint64_t;

// Objects that the driver's user knows by numbers, none of which is used twice.
template <typename Object>
class Handles {
 public:
  Handle add(Object object) {
    objects_.emplace(next_, std::make_shared<Object>(std::move(object)));
    return next_++;
  }

  std::shared_ptr<Object> get(Handle handle) const {
    const auto found = objects_.find(handle);
    require(found != objects_.end(), kInvalidHandle, "the handle is not of a live object");
    return found->second;
  }

  template <typename Action>
  void for_each(Action action) const {
    for (const auto& [handle, object] : objects_) {
      action(*object);
    }
  }

  void remove(Handle handle) {
    require(objects_.erase(handle) == 1, kInvalidHandle, "the handle is not of a live object");
  }

 private:
  std::unordered_map<Handle, std::shared_ptr<Object>> objects_;
  Handle next_ = 0x1000;
};

// Work is done as late as it may be, so that a missing wait shows.
struct Stream {
  std::deque<Work> queued;
  bool blocks_legacy_stream = false;
  std::optional<std::vector<Work>> captured;
  bool is_invalidated = false;  // Its capture.
};

struct Function {
  Kernel kernel;
  size_t max_dynamic_shared_bytes;
};

// A node of a graph. `earlier` has the positions of those that it depends on.
struct Node {
  Handle handle;
  std::vector<size_t> earlier;
  Work work;
};

struct Graph {
  std::vector<Node> nodes;
};

// Where a node is. It goes with its graph.
struct NodePlace {
  Handle graph;
  size_t position;
};

// A launch keeps `nodes` as they were, whatever is updated later.
struct ExecutableGraph {
  Handle source;
  std::shared_ptr<std::vector<Node>> nodes;
};

struct Event {
  std::optional<double> milliseconds;
};

// An error that a test has asked for.
struct Injection {
  int code;
  int calls_before;
  int times;
};

struct Device {
  static Device& instance();

  std::shared_ptr<Stream> stream(Handle handle);
  void enqueue(Handle stream, Work work);
  void finish(Stream& stream);
  int64_t& count(std::string_view name);

  // Runs the body of an entry point, and gives its result code.
  int call(std::string_view name, bool needs_context, const Work& body);

  std::mutex mutex;
  GlobalMemory memory;
  Handles<Stream> streams;
  Handles<std::map<std::string, Handle>> modules;
  Handles<Function> functions;
  Handles<Event> events;
  Handles<Graph> graphs;
  Handles<NodePlace> nodes;
  Handles<ExecutableGraph> executable_graphs;
  std::map<void*, uint64_t> mapped;
  std::shared_ptr<Stream> default_stream = std::make_shared<Stream>();
  bool is_initialized = false;
  bool has_forked = false;  // Since it was initialised.
  int sticky_error = kSuccess;

  // What tests set and read.
  size_t capacity = size_t{8} << 30;
  bool runs_backwards = false;
  bool skips_kernels = false;
  std::map<std::string, Injection, std::less<>> injections;
  std::map<std::string, int64_t, std::less<>> counts;
  int64_t calls = 0;
  std::string last_fault;
};

// The calling thread's stack of contexts.
extern thread_local int context_depth;

}  // namespace stand_in
