#include "platform/cgroups.h"

#include <fstream>

namespace epkit::platform {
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

void tighten_cpus(CgroupLimits& limits, int64_t quota, int64_t period) {
  if (quota > 0 && period > 0) {
    tighten(limits.cpus, (quota - 1) / period + 1);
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

}  // namespace epkit::platform
