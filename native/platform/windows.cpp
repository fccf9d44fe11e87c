// For Windows 10 and later.
#include <windows.h>
// These need it first.
#include <bcrypt.h>
#include <malloc.h>
#include <psapi.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <cstring>
#include <sstream>
#include <vector>

#include "platform/libraries.h"
#include "platform/platform.h"

// The linker defines it at the start of this library.
extern "C" IMAGE_DOS_HEADER __ImageBase;

extern "C" __declspec(dllimport) int _crt_atexit(void (*function)());

namespace epkit::platform {
namespace {

namespace fs = std::filesystem;

// What lies at this offset in the library.
template <class T>
const T* in_own_image(size_t offset) {
  return reinterpret_cast<const T*>(reinterpret_cast<uintptr_t>(&__ImageBase) + offset);
}

// A setting of the job that holds this process, as a container's does. All zeros if there is none.
template <class Setting>
Setting job_setting(JOBOBJECTINFOCLASS kind) {
  Setting setting{};
  return QueryInformationJobObject(nullptr, kind, &setting, sizeof setting, nullptr) ? setting
                                                                                     : Setting{};
}

// The logical processors of each physical core. A group has at most 64 of them.
std::vector<GROUP_AFFINITY> all_cores() {
  using Record = SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX;
  DWORD size = 0;
  GetLogicalProcessorInformationEx(RelationProcessorCore, nullptr, &size);
  std::vector<std::byte> records(size);
  const auto record_at = [&](DWORD at) { return reinterpret_cast<Record*>(records.data() + at); };
  std::vector<GROUP_AFFINITY> cores;
  if (GetLogicalProcessorInformationEx(RelationProcessorCore, record_at(0), &size)) {
    for (DWORD at = 0; at < size; at += record_at(at)->Size) {
      cores.push_back(record_at(at)->Processor.GroupMask[0]);
    }
  }
  return cores;
}

// A process's mask speaks of one group. If it leaves nothing out, every group is open to it.
std::vector<GROUP_AFFINITY> allowed_cores() {
  std::vector<GROUP_AFFINITY> cores = all_cores();
  DWORD_PTR allowed = 0, present = 0;
  GROUP_AFFINITY own{};
  GetProcessAffinityMask(GetCurrentProcess(), &allowed, &present);
  GetThreadGroupAffinity(GetCurrentThread(), &own);
  if (allowed != present) {
    std::erase_if(cores, [&](const GROUP_AFFINITY& core) {
      return core.Group != own.Group || !(core.Mask & allowed);
    });
  }
  // A pool that fits in the caller's group stays there.
  std::ranges::stable_partition(cores, [&](const auto& core) { return core.Group == own.Group; });
  return cores;
}

// For the functions that give the length of the text, or at least `room` if it did not fit.
template <class Read>
std::wstring read_text(Read read) {
  std::wstring text(MAX_PATH, L'\0');
  DWORD length;
  while ((length = read(text.data(), static_cast<DWORD>(text.size()))) >= text.size()) {
    text.resize(2 * text.size());
  }
  text.resize(length);
  return text;
}

std::string describe_error(DWORD code) {
  wchar_t words[512] = L"";
  FormatMessageW(
      FORMAT_MESSAGE_FROM_SYSTEM | FORMAT_MESSAGE_IGNORE_INSERTS | FORMAT_MESSAGE_MAX_WIDTH_MASK,
      nullptr, code, 0, words, std::size(words), nullptr);
  const std::string text = to_text(words);
  return text.substr(0, text.find_last_not_of(". \r\n") + 1) + " (error " + std::to_string(code) +
         ")";
}

std::vector<HMODULE> loaded_libraries() {
  std::vector<HMODULE> libraries;
  DWORD room, needed = 0;
  do {
    libraries.resize((room = needed) / sizeof(HMODULE));
    EnumProcessModules(GetCurrentProcess(), libraries.data(), room, &needed);
  } while (needed > room);
  libraries.resize(needed / sizeof(HMODULE));
  return libraries;
}

template <class Function>
Function* system_function(const wchar_t* library, const char* name) {
  const HMODULE loaded = GetModuleHandleW(library);
  return loaded ? reinterpret_cast<Function*>(find_symbol(loaded, name)) : nullptr;
}

}  // namespace

void* allocate_aligned(size_t bytes, size_t alignment) {
  return _aligned_malloc(bytes, alignment);
}

void free_aligned(void* block) {
  _aligned_free(block);
}

void* map_pages(size_t bytes) {
  return VirtualAlloc(nullptr, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
}

void unmap_pages(void* pages, size_t) {
  VirtualFree(pages, 0, MEM_RELEASE);
}

// Large pages need a privilege that users lack, and are never paged out.
void prefer_huge_pages(void*, size_t) {}

// Windows can prefetch pages from disk, but has no such call for new ones.
void prefault(void*, size_t) {}

int64_t memory_limit() {
  MEMORYSTATUSEX status{};
  status.dwLength = sizeof status;
  GlobalMemoryStatusEx(&status);
  uint64_t bytes = status.ullTotalPageFile;  // Despite its name, RAM is included.
  const auto job =
      job_setting<JOBOBJECT_EXTENDED_LIMIT_INFORMATION>(JobObjectExtendedLimitInformation);
  if (job.BasicLimitInformation.LimitFlags & JOB_OBJECT_LIMIT_JOB_MEMORY) {
    bytes = std::min<uint64_t>(bytes, job.JobMemoryLimit);
  }
  if (job.BasicLimitInformation.LimitFlags & JOB_OBJECT_LIMIT_PROCESS_MEMORY) {
    bytes = std::min<uint64_t>(bytes, job.ProcessMemoryLimit);
  }
  return static_cast<int64_t>(bytes);
}

int usable_cores() {
  auto count = static_cast<int64_t>(allowed_cores().size());
  const auto quota =
      job_setting<JOBOBJECT_CPU_RATE_CONTROL_INFORMATION>(JobObjectCpuRateControlInformation);
  if (quota.ControlFlags & JOB_OBJECT_CPU_RATE_CONTROL_HARD_CAP) {
    constexpr int64_t kWholeMachine = 10'000;
    const int64_t shares = int64_t{quota.CpuRate} * GetActiveProcessorCount(ALL_PROCESSOR_GROUPS);
    count = std::min(count, (shares + kWholeMachine - 1) / kWholeMachine);
  }
  return std::max(static_cast<int>(count), 1);
}

#ifdef __aarch64__
ProcessorFeatures processor_features() {
  // PF_ARM_V86_BF16_INSTRUCTIONS_AVAILABLE, which older headers lack. Older systems answer no.
  constexpr DWORD kBf16 = 68;
  return {.arm_dot_product = IsProcessorFeaturePresent(PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE) != 0,
          .arm_bf16 = IsProcessorFeaturePresent(kBf16) != 0};
}
#endif

// Like Python's, this clock is QueryPerformanceCounter's.
int64_t now_ns() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

int64_t coarse_now_ns() {
  return static_cast<int64_t>(GetTickCount64()) * 1'000'000;
}

void become_worker(const char* name, int number) {
  // Windows Server 2016 has it only in this library.
  if (const auto set_name =
          system_function<HRESULT(HANDLE, PCWSTR)>(L"kernelbase.dll", "SetThreadDescription")) {
    set_name(GetCurrentThread(), to_path(name).c_str());
  }
  // Before Windows 11, a thread never leaves its process's group unless it is told to.
  const std::vector<GROUP_AFFINITY> cores = allowed_cores();
  if (cores.empty() || cores[number % cores.size()].Group == cores.front().Group) {
    return;
  }
  GROUP_AFFINITY group{};
  group.Group = cores[number % cores.size()].Group;
  for (const GROUP_AFFINITY& core : cores) {
    group.Mask |= core.Group == group.Group ? core.Mask : 0;
  }
  SetThreadGroupAffinity(GetCurrentThread(), &group, nullptr);
}

void sleep_until_change(const std::atomic<uint32_t>& word, uint32_t old) {
  while (word.load() == old) {
    WaitOnAddress(const_cast<std::atomic<uint32_t>*>(&word), &old, sizeof old, INFINITE);
  }
}

void wake_all(std::atomic<uint32_t>& word) {
  WakeByAddressAll(&word);
}

// Not with FlsAlloc: its callback runs under a lock, with which starting a thread can deadlock.
void at_thread_end(void (*function)(void*), void* argument) {
  thread_local const struct Notice {
    ~Notice() {
      if (!process_is_ending()) {
        function(argument);
      }
    }
    void (*function)(void*);
    void* argument;
    BOOLEAN (*process_is_ending)();
  } notice{function, argument,
           system_function<BOOLEAN()>(L"ntdll.dll", "RtlDllShutdownInProgress")};
}

void at_fork(void (*)(), void (*)()) {}

bool fill_randomly(std::span<std::byte> bytes) {
  return BCRYPT_SUCCESS(BCryptGenRandom(nullptr, reinterpret_cast<PUCHAR>(bytes.data()),
                                        bytes.size(), BCRYPT_USE_SYSTEM_PREFERRED_RNG));
}

fs::path path_in_environment(const char* variable) {
  return read_text([name = to_path(variable)](wchar_t* text, DWORD room) {
    return GetEnvironmentVariableW(name.c_str(), text, room);
  });
}

fs::path find_on_path(const std::string& program) {
  std::wistringstream folders(path_in_environment("PATH"));
  for (std::wstring folder; std::getline(folders, folder, L';');) {
    std::erase(folder, L'"');
    const auto file = folder / to_path(program);
    if (std::error_code ignored; file.is_absolute() && fs::is_regular_file(file, ignored)) {
      return file;
    }
  }
  return {};
}

void* open_library(const fs::path& file, Symbols, std::string& problem) {
  // A bare name is searched for. Otherwise Windows wants a whole path, with backslashes.
  const bool is_bare = !file.has_parent_path();
  const fs::path whole = is_bare ? file : fs::absolute(file).lexically_normal();
  // Without this, a damaged library would open a dialog.
  DWORD mode;
  SetThreadErrorMode(SEM_FAILCRITICALERRORS, &mode);
  const HMODULE library =
      LoadLibraryExW(whole.c_str(), nullptr, is_bare ? 0 : LOAD_WITH_ALTERED_SEARCH_PATH);
  const DWORD error = GetLastError();
  SetThreadErrorMode(mode, nullptr);
  if (!library) {
    std::error_code ignored;
    const bool lacks_another = error == ERROR_MOD_NOT_FOUND && fs::exists(whole, ignored);
    problem = to_text(whole) + ": " +
              (lacks_another ? "a library that it needs was not found" : describe_error(error));
  }
  return library;
}

void* find_symbol(void* library, const char* name) {
  if (library) {
    return reinterpret_cast<void*>(GetProcAddress(static_cast<HMODULE>(library), name));
  }
  for (const HMODULE loaded : loaded_libraries()) {
    if (void* address = find_symbol(loaded, name)) {
      return address;
    }
  }
  return nullptr;
}

void pin_own_library() {
  HMODULE own;
  GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_PIN,
                     in_own_image<wchar_t>(0), &own);
}

fs::path own_file() {
  const fs::path file = read_text([](wchar_t* text, DWORD room) {
    return GetModuleFileNameW(reinterpret_cast<HMODULE>(&__ImageBase), text, room);
  });
  std::error_code error;
  const fs::path resolved = fs::canonical(file, error);
  return error ? file : resolved;
}

// The digest stands where a debugger looks for the identity of the library's symbols.
std::string own_build_id() {
  const IMAGE_DATA_DIRECTORY& debug =
      in_own_image<IMAGE_NT_HEADERS>(__ImageBase.e_lfanew)
          ->OptionalHeader.DataDirectory[IMAGE_DIRECTORY_ENTRY_DEBUG];
  const std::span entries(in_own_image<IMAGE_DEBUG_DIRECTORY>(debug.VirtualAddress),
                          debug.Size / sizeof(IMAGE_DEBUG_DIRECTORY));
  for (const IMAGE_DEBUG_DIRECTORY& entry : entries) {
    const std::string_view record(in_own_image<char>(entry.AddressOfRawData), entry.SizeOfData);
    if (entry.Type == IMAGE_DEBUG_TYPE_CODEVIEW && record.starts_with("RSDS")) {
      return std::string(record.substr(4, sizeof(GUID)));
    }
  }
  return {};
}

// In a library, std::atexit waits until the library is unloaded, when all other threads are gone.
// The program's own list comes before every library's, so once is enough. A further call would wait
// for a lock that `exit` holds.
void at_exit(void (*function)()) {
  [[maybe_unused]] static const int once = _crt_atexit(function);
}

void keeping_interrupt_handler(const std::function<void()>& body) {
  struct Restorer {
    ~Restorer() { std::signal(SIGINT, before); }
    void (*before)(int) = std::signal(SIGINT, SIG_GET);
  } restorer;
  body();
}

}  // namespace epkit::platform
