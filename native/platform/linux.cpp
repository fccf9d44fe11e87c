#include <dlfcn.h>
#include <link.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/sysinfo.h>
#include <time.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <set>
#include <sstream>

#include "platform/cgroups.h"
#include "platform/libraries.h"
#include "platform/platform.h"

namespace epkit::platform {
namespace {

namespace fs = std::filesystem;

CgroupLimits own_limits() {
  return read_cgroup_limits("/proc/self/cgroup", "/sys/fs/cgroup");
}

int64_t read_clock(clockid_t clock) {
  timespec now;
  clock_gettime(clock, &now);
  return now.tv_sec * 1'000'000'000 + now.tv_nsec;
}

// The name under which this library was loaded.
const char* own_name() {
  Dl_info library;
  dladdr(reinterpret_cast<void*>(&own_name), &library);
  return library.dli_fname;
}

fs::path find_own_file() {
  std::error_code ignored;
  return fs::weakly_canonical(own_name(), ignored);
}

// Found when the library is loaded, since its path may be relative to the working directory.
// Never freed, so that it outlasts every thread.
const auto& kOwnFile = *new fs::path(find_own_file());

std::string build_id_in(const char* notes, size_t size, size_t alignment) {
  const auto padded = [&](size_t bytes) { return (bytes + alignment - 1) / alignment * alignment; };
  for (size_t at = 0; at + sizeof(ElfW(Nhdr)) <= size;) {
    const auto* note = reinterpret_cast<const ElfW(Nhdr)*>(notes + at);
    const char* name = notes + at + sizeof *note;
    at += padded(sizeof *note + note->n_namesz);
    if (note->n_type == NT_GNU_BUILD_ID && note->n_namesz == 4 && !std::memcmp(name, "GNU", 4)) {
      return std::string(notes + at, note->n_descsz);
    }
    at += padded(note->n_descsz);
  }
  return {};
}

int find_build_id(dl_phdr_info* library, size_t, void* result) {
  const std::span segments(library->dlpi_phdr, library->dlpi_phnum);
  const auto holds_this_code = [&](const ElfW(Phdr) & segment) {
    const uintptr_t start = library->dlpi_addr + segment.p_vaddr;
    const auto code = reinterpret_cast<uintptr_t>(&find_build_id);
    return segment.p_type == PT_LOAD && start <= code && code < start + segment.p_memsz;
  };
  if (std::ranges::none_of(segments, holds_this_code)) {
    return 0;
  }
  std::string& id = *static_cast<std::string*>(result);
  for (const ElfW(Phdr) & segment : segments) {
    if (segment.p_type == PT_NOTE && id.empty()) {
      const auto* notes = reinterpret_cast<const char*>(library->dlpi_addr + segment.p_vaddr);
      id = build_id_in(notes, segment.p_memsz, segment.p_align == 8 ? 8 : 4);
    }
  }
  return 1;
}

}  // namespace

void* allocate_aligned(size_t bytes, size_t alignment) {
  void* block = nullptr;
  return posix_memalign(&block, alignment, bytes) == 0 ? block : nullptr;
}

void free_aligned(void* block) {
  std::free(block);
}

void* map_pages(size_t bytes) {
  void* pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return pages == MAP_FAILED ? nullptr : pages;
}

void unmap_pages(void* pages, size_t bytes) {
  munmap(pages, bytes);
}

void prefer_huge_pages(void* pages, size_t bytes) {
  madvise(pages, bytes, MADV_HUGEPAGE);
}

void prefault(void* pages, size_t bytes) {
  constexpr int kPopulateWrite = 23;  // MADV_POPULATE_WRITE, which older headers lack.
  madvise(pages, bytes, kPopulateWrite);
}

int64_t memory_limit() {
  struct sysinfo info{};
  sysinfo(&info);
  auto bytes = static_cast<int64_t>((info.totalram + info.totalswap) * info.mem_unit);
  tighten(bytes, own_limits().memory);
  return bytes;
}

int usable_cores() {
  int count = 0;
  cpu_set_t mask;
  if (sched_getaffinity(0, sizeof mask, &mask) == 0) {
    // Hyperthreads share their arithmetic units, so siblings count once.
    std::set<int64_t> first_siblings;
    for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
      if (CPU_ISSET(cpu, &mask)) {
        std::ifstream siblings("/sys/devices/system/cpu/cpu" + std::to_string(cpu) +
                               "/topology/thread_siblings_list");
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

#ifdef __aarch64__
ProcessorFeatures processor_features() {
  constexpr unsigned long kBf16 = 1 << 14;  // HWCAP2_BF16, which older headers lack.
  return {.arm_dot_product = (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0,
          .arm_bf16 = (getauxval(AT_HWCAP2) & kBf16) != 0};
}
#elif !defined(__x86_64__)
ProcessorFeatures processor_features() {
  return {};
}
#endif

int64_t now_ns() {
  return read_clock(CLOCK_MONOTONIC);
}

int64_t coarse_now_ns() {
  return read_clock(CLOCK_MONOTONIC_COARSE);
}

void become_worker(const char* name, int) {
  pthread_setname_np(pthread_self(), name);
}

void sleep_until_change(const std::atomic<uint32_t>& word, uint32_t old) {
  word.wait(old);
}

void wake_all(std::atomic<uint32_t>& word) {
  word.notify_all();
}

void at_thread_end(void (*function)(void*), void* argument) {
  static const pthread_key_t key = [function] {
    pthread_key_t created;
    pthread_key_create(&created, function);
    return created;
  }();
  pthread_setspecific(key, argument);
}

void at_fork(void (*before)(), void (*in_child)()) {
  pthread_atfork(before, nullptr, in_child);
}

bool fill_randomly(std::span<std::byte> bytes) {
  return getentropy(bytes.data(), bytes.size()) == 0;
}

fs::path path_in_environment(const char* variable) {
  const char* value = std::getenv(variable);
  return value ? value : "";
}

fs::path find_on_path(const std::string& program) {
  std::istringstream folders(path_in_environment("PATH"));
  for (std::string folder; std::getline(folders, folder, ':');) {
    const auto file = fs::path(folder) / program;
    if (file.is_absolute() && access(file.c_str(), X_OK) == 0) {
      return file;
    }
  }
  return {};
}

void* open_library(const fs::path& file, Symbols symbols, std::string& problem) {
  const int scope = symbols == Symbols::kShared ? RTLD_GLOBAL : RTLD_LOCAL;
  void* library = dlopen(file.c_str(), RTLD_NOW | scope);
  if (!library) {
    problem = dlerror();
  }
  return library;
}

void* find_symbol(void* library, const char* name) {
  return dlsym(library ? library : RTLD_DEFAULT, name);
}

void pin_own_library() {
  dlopen(own_name(), RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE);
}

fs::path own_file() {
  return kOwnFile;
}

std::string own_build_id() {
  std::string id;
  dl_iterate_phdr(find_build_id, &id);
  return id;
}

void at_exit(void (*function)()) {
  std::atexit(function);
}

void keeping_interrupt_handler(const std::function<void()>& body) {
  struct Restorer {
    Restorer() { sigaction(SIGINT, nullptr, &before); }
    ~Restorer() { sigaction(SIGINT, &before, nullptr); }
    struct sigaction before;
  } restorer;
  body();
}

}  // namespace epkit::platform
