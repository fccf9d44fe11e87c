// A program that is linked with epkit's library, and does one task: `host TASK [ARGUMENT]`.
// A broken expectation prints its line, and ends the program with the status 1.
#include <epkit.h>
#include <onnxruntime_c_api.h>
#include <signal.h>
#include <unistd.h>
#ifdef _WIN32
#include <windows.h>
// This needs it first.
#include <psapi.h>
#define main wmain
#else
#include <sys/wait.h>
#endif

#include <atomic>
#include <clocale>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <map>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#define EXPECT(condition) \
  ((condition) ? void() : (std::fprintf(stderr, "line %d: %s\n", __LINE__, #condition), _exit(1)))
#define OK(call) EXPECT(print(call) == ORT_OK)

namespace {

constexpr auto kFloat = ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT;
const char *const kInput = "x", *const kOutput = "y";
const OrtApi* const ort = OrtGetApiBase()->GetApi(ORT_API_VERSION);
OrtEnv* env;
OrtAllocator* allocator;
std::filesystem::path path_argument;
const char* argument;  // The same, in UTF-8.

OrtErrorCode print(OrtStatus* status) {
  const auto code = ort->GetErrorCode(status);
  if (status) {
    std::printf("%d %s\n", code, ort->GetErrorMessage(status));
    std::fflush(stdout);
  }
  ort->ReleaseStatus(status);
  return code;
}

OrtSessionOptions* options_for(const char* provider) {
  OrtSessionOptions* options;
  OK(ort->CreateSessionOptions(&options));
  OK(ort->SessionOptionsAppendExecutionProvider(options, provider, nullptr, nullptr, 0));
  OK(ort->SessionOptionsAppendExecutionProvider(options, "CPU", nullptr, nullptr, 0));
  return options;
}

OrtSession* open(const std::filesystem::path& model = "relu.onnx", const char* provider = "cpu") {
  if (!env) {
    OK(ort->CreateEnv(ORT_LOGGING_LEVEL_ERROR, "host", &env));
  }
  OrtSession* session;
  OrtSessionOptions* options = options_for(provider);
  OK(ort->CreateSession(env, model.c_str(), options, &session));
  ort->ReleaseSessionOptions(options);
  return session;
}

OrtValue* over(float* elements, int64_t count) {
  OrtValue* value;
  OK(ort->CreateTensorWithDataAsOrtValue(allocator->Info(allocator), elements,
                                         count * sizeof(float), &count, 1, kFloat, &value));
  return value;
}

float* elements_of(OrtValue* value) {
  void* data;
  OK(ort->GetTensorMutableData(value, &data));
  return static_cast<float*>(data);
}

// False if the run is refused.
bool rectify(OrtSession* session, float x) {
  OrtValue *input = over(&x, 1), *output = nullptr;
  const bool ran = !print(ort->Run(session, nullptr, &kInput, &input, 1, &kOutput, 1, &output));
  EXPECT(!ran || *elements_of(output) == std::max(x, 0.0f));
  ort->ReleaseValue(input);
  ort->ReleaseValue(output);
  return ran;
}

template <class Body>
void on_threads(int count, Body body) {
  std::vector<std::jthread> threads;
  for (int number = 0; number < count; ++number) {
    threads.emplace_back(body, number);
  }
}

#ifdef _WIN32
long resident_kilobytes() {
  PROCESS_MEMORY_COUNTERS counters;
  EXPECT(GetProcessMemoryInfo(GetCurrentProcess(), &counters, sizeof counters));
  return counters.WorkingSetSize / 1024;
}

std::vector<void (*)(int)> signal_handlers() {
  return {signal(SIGINT, SIG_GET), signal(SIGTERM, SIG_GET), signal(SIGBREAK, SIG_GET)};
}
#else
long resident_kilobytes() {
  long total, pages;
  std::ifstream("/proc/self/statm") >> total >> pages;
  return pages * getpagesize() / 1024;
}

std::vector<void (*)(int)> signal_handlers() {
  std::vector<void (*)(int)> handlers;
  for (int number = 1; number < 32; ++number) {
    struct sigaction action{};
    sigaction(number, nullptr, &action);
    handlers.push_back(action.sa_handler);
  }
  return handlers;
}
#endif

void once() {
  EXPECT(rectify(open(), 2));
}

// Python is started by whichever of eight threads comes first, and that thread then ends.
void threads() {
  on_threads(8, [](int) { ort->ReleaseSessionOptions(options_for("cpu")); });
  OrtSession* shared = open();
  on_threads(8, [&](int number) {
    OrtSession* own = open();
    for (int turn = 0; turn < 2000; ++turn) {
      EXPECT(rectify(turn % 2 ? shared : own, number - turn % 7));
    }
    ort->ReleaseSession(own);
  });
}

// Prints how many kilobytes the later 1,000 turns have cost.
void sessions() {
  OrtSession* kept = open();
  long before = 0;
  for (int turn = 0; turn < 1100; ++turn) {
    before = turn == 100 ? resident_kilobytes() : before;
    on_threads(1, [&](int) {
      OrtSession* session = open();
      EXPECT(rectify(session, turn) && rectify(kept, turn));
      ort->ReleaseSession(session);
    });
  }
  std::printf("%ld\n", resident_kilobytes() - before);
}

void exit_in_flight() {
  static OrtSession* session = open();
  OK(EpkitStartProfile(session, argument));
  static std::atomic<int> runs;
  static std::vector<float>& large = *new std::vector<float>(1 << 20);
  const auto count = [](void*, OrtValue** outputs, size_t, OrtStatus* status) {
    OK(status);
    ort->ReleaseValue(*outputs);
  };
  for (int number = 0; number < 8; ++number) {
    std::thread([] {
      while (rectify(session, 1)) {
        ++runs;
      }
    }).detach();
  }
  while (runs < 200) {
    std::this_thread::yield();
  }
  OrtValue* input = over(large.data(), large.size());
  for (int number = 0; number < 200; ++number) {
    OK(ort->RunAsync(session, nullptr, &kInput, &input, 1, &kOutput, 1, new OrtValue*(), count,
                     nullptr));
  }
}

// The session is released while its runs are queued, and each output outlives it.
void release_in_flight() {
  OrtSession* session = open();
  float x = 3;
  OrtValue *input = over(&x, 1), *outputs[100] = {};
  std::atomic<int> told = 0;
  const auto tell = [](void* told, OrtValue**, size_t, OrtStatus* status) {
    OK(status);
    ++*static_cast<std::atomic<int>*>(told);
  };
  for (auto& output : outputs) {
    OK(ort->RunAsync(session, nullptr, &kInput, &input, 1, &kOutput, 1, &output, tell, &told));
  }
  ort->ReleaseSession(session);
  for (OrtValue* output : outputs) {
    EXPECT(*elements_of(output) == 3);
  }
  while (told < 100) {
    std::this_thread::yield();
  }
}

std::string process_state() {
  std::string state = std::setlocale(LC_ALL, nullptr);
  for (const auto handler : signal_handlers()) {
    state += " " + std::to_string(reinterpret_cast<uintptr_t>(handler));
  }
  const char* coerced = std::getenv("LC_CTYPE");
  return state + (coerced ? coerced : "");
}

void undisturbed() {
  const auto before = process_state();
  EXPECT(rectify(open(path_argument), 1));
  EXPECT(process_state() == before);
}

void forked() {
#ifndef _WIN32
  OrtSession* session = open();
  if (fork() == 0) {
    std::exit(rectify(session, 1));
  }
  int status;
  EXPECT(wait(&status) > 0 && status == 0 && rectify(session, 1));
#endif
}

// Prints the addresses that the provider `argument` must see.
void addresses() {
  OrtSession* session = open("relu.onnx", argument);
  std::vector<float> x(1 << 16, 1);
  OrtValue *input = over(x.data(), x.size()), *output = nullptr;
  OK(ort->Run(session, nullptr, &kInput, &input, 1, &kOutput, 1, &output));
  std::printf("%#zx %#zx\n", size_t(x.data()), size_t(elements_of(output)));
  OK(ort->Run(session, nullptr, &kInput, &input, 1, &kOutput, 1, &input));
  std::printf("%#zx %#zx\n", size_t(x.data()), size_t(x.data()));
}

void logs() {
  const OrtLoggingFunction log = [](void* prefix, OrtLoggingLevel severity, const char* category,
                                    const char* id, const char*, const char* message) {
    std::printf("%s %d %s %s %s\n", static_cast<char*>(prefix), severity, category, id, message);
  };
  char prefix[] = "log";
  OK(ort->CreateEnvWithCustomLogger(log, prefix, ORT_LOGGING_LEVEL_INFO, "mine", &env));
  open();
  OK(ort->UpdateEnvWithCustomLogLevel(env, ORT_LOGGING_LEVEL_FATAL));
  open("strings.onnx");
  open("relu.onnx", "SNPE");
  ort->ReleaseEnv(std::exchange(env, nullptr));
  open("relu.onnx", "SNPE");
}

void settings() {
  OrtThreadingOptions* threading;
  OK(ort->CreateThreadingOptions(&threading));
  OK(ort->SetGlobalIntraOpNumThreads(threading, 3));
  OK(ort->CreateEnvWithGlobalThreadPools(ORT_LOGGING_LEVEL_ERROR, "host", threading, &env));
  OrtSessionOptions* options;
  OK(ort->CreateSessionOptions(&options));
  OK(ort->DisablePerSessionThreads(options));
  const OrtCUDAProviderOptions cuda;
  OK(ort->SessionOptionsAppendExecutionProvider_CUDA(options, &cuda));
  OK(ort->SessionOptionsAppendExecutionProvider(options, argument, nullptr, nullptr, 0));
  const OrtLoggingFunction log = [](void*, OrtLoggingLevel, const char*, const char* id,
                                    const char*,
                                    const char* message) { std::printf("%s %s\n", id, message); };
  OK(ort->SetSessionLogId(options, "session"));
  OK(ort->SetUserLoggingFunction(options, log, nullptr));
  OrtSession* session;
  OK(ort->CreateSession(env, ORT_TSTR("relu.onnx"), options, &session));
  EXPECT(rectify(session, 1));
  ort->ReleaseSession(session);
  open("relu.onnx", "SNPE");  // The first session's log has ended with it.
}

void strict_and_placement() {
  char* json;
  OK(EpkitGetPlacement(open("relu.onnx", "reference"), allocator, &json));
  std::puts(json);
  OrtSessionOptions* options = options_for("SNPE");
  OrtSession* session;
  const auto tell = [](void*, const char* kind, const char* provider, const char*) {
    std::printf("%s %s\n", kind, provider);
  };
  OK(EpkitSetFallbackCallback(options, tell, nullptr));
  OK(ort->CreateSession(env, ORT_TSTR("relu.onnx"), options, &session));
  EXPECT(rectify(session, 1));
  OK(EpkitSetStrict(options, 1));
  EXPECT(print(ort->CreateSession(env, ORT_TSTR("relu.onnx"), options, &session)) == ORT_FAIL);
}

void profiles() {
  OrtSession* session = open();
  for (int runs = 1; runs <= 2; ++runs) {
    OK(EpkitStartProfile(session, (argument + std::to_string(runs)).c_str()));
    for (int turn = 0; turn < runs; ++turn) {
      rectify(session, 1);
    }
    OK(EpkitStopProfile(session));
    rectify(session, 1);
  }
  _exit(0);  // The files are complete already.
}

// Each prints a status.
void mistakes() {
  OrtSession *session = open(), *other;
  float x = 1;
  OrtValue *input = over(&x, 1), *none = nullptr, *made, *twice[] = {input, input};
  const char *no_name = nullptr, *names[] = {"x", "x"};
  const int64_t huge[] = {1ll << 40, 1ll << 40}, many[65] = {}, one = 1, large = 1ll << 50;
  char* text;
  void* data;
  int flag;
  print(ort->Run(session, nullptr, &kInput, &none, 1, &kOutput, 1, &none));
  print(ort->Run(session, nullptr, &no_name, &input, 1, &kOutput, 1, &none));
  print(ort->Run(session, nullptr, &kInput, &input, 1, &kOutput, 1, nullptr));
  print(ort->Run(session, nullptr, names, twice, 2, &kOutput, 1, &none));
  print(ort->SessionGetInputName(session, 1, allocator, &text));
  print(ort->SessionGetInputName(session, 0, nullptr, &text));
  print(ort->CreateTensorAsOrtValue(allocator, huge, 2, kFloat, &made));
  print(ort->CreateTensorAsOrtValue(allocator, many, 65, kFloat, &made));
  print(ort->CreateTensorAsOrtValue(allocator, &large, 1, kFloat, &made));
  print(ort->CreateTensorAsOrtValue(allocator, &one, 1, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT2, &made));
  print(ort->CreateTensorWithDataAsOrtValue(nullptr, nullptr, 4, &one, 1, kFloat, &made));
  OrtMemoryInfo* on_device;
  OK(ort->CreateMemoryInfo("Cuda", OrtArenaAllocator, 0, OrtMemTypeDefault, &on_device));
  print(ort->CreateTensorWithDataAsOrtValue(on_device, &x, 4, &one, 1, kFloat, &made));
  print(ort->TensorAt(input, &one, 1, &data));
  print(ort->FillStringTensorElement(input, "text", 0));
  print(ort->GetValue(input, 0, allocator, &made));
  print(ort->CreateValue(twice, 2, ONNX_TYPE_MAP, &made));
  print(ort->CreateSessionFromArray(env, "\xff no model", 10, nullptr, &other));
  print(ort->CreateSession(env, ORT_TSTR("\xff.onnx"), nullptr, &other));
  print(EpkitGetLastRun(session, allocator, &text, &flag));
  print(ort->CreateCustomOpDomain("mine", nullptr));
  EXPECT(!none && rectify(session, 1));
}

}  // namespace

int main(int, ORTCHAR_T** argv) {
  const std::map<std::string, void (*)()> tasks = {
      {"addresses", addresses},
      {"exit_in_flight", exit_in_flight},
      {"forked", forked},
      {"logs", logs},
      {"mistakes", mistakes},
      {"once", once},
      {"profiles", profiles},
      {"release_in_flight", release_in_flight},
      {"sessions", sessions},
      {"settings", settings},
      {"strict_and_placement", strict_and_placement},
      {"threads", threads},
      {"undisturbed", undisturbed},
  };
  path_argument = argv[2] ? argv[2] : ORT_TSTR("");
  static const std::u8string text = path_argument.u8string();
  argument = reinterpret_cast<const char*>(text.c_str());
  OK(ort->GetAllocatorWithDefaultOptions(&allocator));
  tasks.at(std::filesystem::path(argv[1]).string())();
  return 0;
}
