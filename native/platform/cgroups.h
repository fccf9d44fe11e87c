// The limits of a container on Linux.
#pragma once

#include <cstdint>
#include <string>

namespace epkit::platform {

// Limits set on a cgroup or any of its ancestors. Zero means none.
struct CgroupLimits {
  int cpus = 0;
  int64_t memory = 0;
};

// `membership` is a file like /proc/self/cgroup, and `mount` a folder like /sys/fs/cgroup.
CgroupLimits read_cgroup_limits(const std::string& membership, const std::string& mount);

// Lowers `limit` to `candidate`. In both, zero means none.
template <class T>
void tighten(T& limit, int64_t candidate) {
  if (candidate > 0 && (limit == 0 || candidate < limit)) {
    limit = static_cast<T>(candidate);
  }
}

}  // namespace epkit::platform
