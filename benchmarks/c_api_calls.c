// Times one small run through two builds of onnxruntime's C API, in short alternating turns.
//
//   c_api_calls MODEL FIRST_LIBRARY SECOND_LIBRARY
//
// Each line is a pair of turns: the way of calling, and each library's microseconds for a call.
#include <dlfcn.h>
#include <onnxruntime_c_api.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { kTurns = 200, kCalls = 500, kSize = 16 };

typedef struct {
  const OrtApi* api;
  OrtSession* session;
  OrtMemoryInfo* host;
} Runtime;

typedef struct {
  const char* name;
  int makes_input;
  int gives_output;
} Way;

static Runtime runtimes[2];

static void check(const OrtApi* api, OrtStatus* status) {
  if (status) {
    fprintf(stderr, "%s\n", api->GetErrorMessage(status));
    exit(1);
  }
}

static Runtime open_runtime(const char* path, const char* model) {
  void* library = dlopen(path, RTLD_NOW);
  if (!library) {
    fprintf(stderr, "%s\n", dlerror());
    exit(1);
  }
  const OrtApiBase* (*get_base)(void) = dlsym(library, "OrtGetApiBase");
  const OrtApi* api = get_base()->GetApi(ORT_API_VERSION);
  Runtime runtime = {.api = api};
  OrtEnv* env;
  OrtSessionOptions* options;
  check(api, api->CreateEnv(ORT_LOGGING_LEVEL_WARNING, "calls", &env));
  check(api, api->CreateSessionOptions(&options));
  check(api, api->SetIntraOpNumThreads(options, 1));
  check(api, api->CreateSession(env, model, options, &runtime.session));
  check(api, api->CreateCpuMemoryInfo(OrtArenaAllocator, OrtMemTypeDefault, &runtime.host));
  return runtime;
}

static OrtValue* over(const Runtime* runtime, float* elements) {
  const int64_t shape[] = {1, kSize};
  OrtValue* value;
  check(runtime->api, runtime->api->CreateTensorWithDataAsOrtValue(
                          runtime->host, elements, kSize * sizeof(float), shape, 2,
                          ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, &value));
  return value;
}

static double microseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

static double time_turn(const Runtime* runtime, const Way* way) {
  const OrtApi* api = runtime->api;
  const char *input_name = "x", *output_name = "y";
  float x[kSize] = {1}, y[kSize];
  OrtValue *kept = over(runtime, x), *given = over(runtime, y);
  const double start = microseconds();
  for (int call = 0; call < kCalls; ++call) {
    OrtValue* input = way->makes_input ? over(runtime, x) : kept;
    OrtValue* output = way->gives_output ? given : NULL;
    const OrtValue* inputs[] = {input};
    check(api, api->Run(runtime->session, NULL, &input_name, inputs, 1, &output_name, 1, &output));
    api->ReleaseValue(way->makes_input ? input : NULL);
    api->ReleaseValue(way->gives_output ? NULL : output);
  }
  const double elapsed = microseconds() - start;
  api->ReleaseValue(kept);
  api->ReleaseValue(given);
  return elapsed / kCalls;
}

static void* compare(void* way) {
  for (int turn = 0; turn < kTurns; ++turn) {
    double times[2];
    times[turn % 2] = time_turn(&runtimes[turn % 2], way);
    times[1 - turn % 2] = time_turn(&runtimes[1 - turn % 2], way);
    printf("%s\t%f\t%f\n", ((Way*)way)->name, times[0], times[1]);
  }
  return NULL;
}

int main(int argc, char** argv) {
  if (argc != 4) {
    return 2;
  }
  runtimes[0] = open_runtime(argv[2], argv[1]);
  runtimes[1] = open_runtime(argv[3], argv[1]);
  compare(&(Way){"The same input each time", 0, 0});
  compare(&(Way){"An output that the caller allocated", 0, 1});
  compare(&(Way){"A new input each time", 1, 0});
  pthread_t thread;
  pthread_create(&thread, NULL, compare, &(Way){"The same, on a thread new to Python", 1, 0});
  pthread_join(thread, NULL);
  return 0;
}
