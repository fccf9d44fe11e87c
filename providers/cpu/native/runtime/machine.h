// What this process may use of the machine, containers' limits included.
#pragma once

#include <cstdint>
#include <string>

namespace epkit {

// Limits set on a cgroup or any of its ancestors. Zero means none.
struct CgroupLimits {
  int cpus = 0;
  int64_t memory = 0;
};

// `membership` is a file like /proc/self/cgroup, and `mount` a folder like /sys/fs/cgroup.
CgroupLimits read_cgroup_limits(const std::string& membership, const std::string& mount);

// The physical cores in the affinity mask, capped by the cgroup's CPU quota.
int usable_cores();

// Bytes of RAM and swap, capped by the cgroup's limit.
int64_t memory_limit();

}  // namespace epkit
