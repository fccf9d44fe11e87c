#include "runtime/machine.h"

#include <sched.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <fstream>
#include <set>

#include "runtime/shape.h"

namespace epkit {
namespace {

// Zero if the file is missing or says "max".
int64_t read_number(const std::string& path, int position = 0) {
  std::ifstream file(path);
  int64_t number = 0;
  for (int i = 0; i <= position; ++i) {
    if (!(file >> number)) {
      return 0;
    }
  }
  return number;
}

template <class T>
void tighten(T& limit, int64_t candidate) {
  if (candidate > 0 && (limit == 0 || candidate < limit)) {
    limit = static_cast<T>(candidate);
  }
}

void tighten_cpus(CgroupLimits& limits, int64_t quota, int64_t period) {
  if (quota > 0 && period > 0) {
    tighten(limits.cpus, ceil_div(quota, period));
  }
}

// The files of cgroup v2, then those of v1.
void read_folder(const std::string& folder, CgroupLimits& limits) {
  tighten_cpus(limits, read_number(folder + "/cpu.max"), read_number(folder + "/cpu.max", 1));
  tighten(limits.memory, read_number(folder + "/memory.max"));
  tighten_cpus(limits, read_number(folder + "/cpu.cfs_quota_us"),
               read_number(folder + "/cpu.cfs_period_us"));
  tighten(limits.memory, read_number(folder + "/memory.limit_in_bytes"));
}

// Whether a cgroup hierarchy can limit CPU or memory. Version 2 has one, which names no
// controllers. Version 1 has a dozen, and searching them all is slow.
bool sets_limits(const std::string& controllers) {
  const std::string list = "," + controllers + ",";
  return controllers.empty() || list.find(",cpu,") != std::string::npos ||
         list.find(",memory,") != std::string::npos;
}

CgroupLimits own_limits() {
  return read_cgroup_limits("/proc/self/cgroup", "/sys/fs/cgroup");
}

}  // namespace

CgroupLimits read_cgroup_limits(const std::string& membership, const std::string& mount) {
  CgroupLimits limits;
  std::ifstream file(membership);
  std::string hierarchy, controllers, path;
  while (std::getline(file, hierarchy, ':') && std::getline(file, controllers, ':') &&
         std::getline(file, path)) {
    if (!sets_limits(controllers)) {
      continue;
    }
    const std::string root = mount + "/" + controllers;
    for (size_t end = path.size(); end != std::string::npos; end = path.rfind('/')) {
      path.resize(end);
      read_folder(root + path, limits);
    }
  }
  return limits;
}

int usable_cores() {
  int count = 0;
  cpu_set_t mask;
  if (sched_getaffinity(0, sizeof mask, &mask) == 0) {
    // Hyperthreads share their arithmetic units, so siblings count once.
    std::set<int64_t> first_siblings;
    for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
      if (CPU_ISSET(cpu, &mask)) {
        std::ifstream siblings(
            message("/sys/devices/system/cpu/cpu", cpu, "/topology/thread_siblings_list"));
        int64_t first = 0;
        first_siblings.insert(siblings >> first ? first : cpu);
      }
    }
    count = static_cast<int>(first_siblings.size());
  } else {
    count = static_cast<int>(sysconf(_SC_NPROCESSORS_ONLN));
  }
  tighten(count, own_limits().cpus);
  return std::max(count, 1);
}

int64_t memory_limit() {
  // A static with an initialiser has a lock, which a fork by another thread could leave held.
  static constinit std::atomic<int64_t> limit = 0;
  if (limit == 0) {
    struct sysinfo info{};
    sysinfo(&info);
    auto bytes = static_cast<int64_t>((info.totalram + info.totalswap) * info.mem_unit);
    tighten(bytes, own_limits().memory);
    limit = bytes;
  }
  return limit;
}

}  // namespace epkit
