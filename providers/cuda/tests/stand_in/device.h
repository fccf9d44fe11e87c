// The one device behind the driver's entry points.

#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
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
    require(objects_.contains(handle), kInvalidHandle, "the handle is not of a live object");
    return objects_.at(handle);
  }

  void remove(Handle handle) {
    require(objects_.erase(handle) == 1, kInvalidHandle, "the handle is not of a live object");
  }

 private:
  std::map<Handle, std::shared_ptr<Object>> objects_;
  Handle next_ = 0x1000;
};

// Work is done as late as it may be, so that a missing wait shows.
struct Stream {
  std::deque<Work> queued;
  std::optional<std::vector<Work>> captured;
};

struct Function {
  Kernel kernel;
  size_t max_dynamic_shared_bytes;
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

  // Runs the body of an entry point, and gives its result code.
  int call(const std::string& name, bool needs_context, const Work& body);

  std::mutex mutex;
  GlobalMemory memory;
  Handles<Stream> streams;
  Handles<std::map<std::string, Handle>> modules;
  Handles<Function> functions;
  Handles<Event> events;
  Handles<std::vector<Work>> graphs;
  Handles<std::vector<Work>> executable_graphs;
  std::map<void*, uint64_t> mapped;
  std::shared_ptr<Stream> default_stream = std::make_shared<Stream>();
  int initialized_in = 0;  // A process id.
  int sticky_error = kSuccess;

  // What tests set and read.
  size_t capacity = size_t{8} << 30;
  bool runs_backwards = false;
  std::map<std::string, Injection> injections;
  std::map<std::string, int64_t> counts;
  std::string last_fault;
};

// The calling thread's stack of contexts, and whether it is capturing a graph.
extern thread_local int context_depth;
extern thread_local bool is_capturing;

}  // namespace stand_in
