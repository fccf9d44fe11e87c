// A C program that runs a model in stock onnxruntime, with an epkit provider inside.
//
//   plugin_host LIBONNXRUNTIME PLUGIN PROVIDER MODEL TASK [KEY=VALUE...]
//
// It reads input N from the file inN, and writes output N to outN. Each holds 64-bit integers for
// the element type, the rank and the sizes, and then the elements. The tasks are in `main`.
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "onnxruntime_c_api.h"

#ifdef _WIN32
#include <windows.h>

static const wchar_t* as_path(const char* text) {
  wchar_t* path = calloc(strlen(text) + 1, sizeof *path);
  MultiByteToWideChar(CP_ACP, 0, text, -1, path, strlen(text) + 1);
  return path;
}

static void* find_function(const char* library, const char* name) {
  return GetProcAddress(LoadLibraryExA(library, NULL, LOAD_WITH_ALTERED_SEARCH_PATH), name);
}
#else
#include <dlfcn.h>

static const char* as_path(const char* text) {
  return text;
}

static void* find_function(const char* library, const char* name) {
  void* loaded = dlopen(library, RTLD_NOW);
  return loaded ? dlsym(loaded, name) : NULL;
}
#endif

enum { kMost = 16, kThreads = 8, kRuns = 500, kSessions = 1000, kTurns = 200 };

static const OrtApi* ort;
static OrtEnv* env;
static OrtAllocator* allocator;
static const ORTCHAR_T* model;
static const char *keys[kMost], *values[kMost];
static char *input_names[kMost], *output_names[kMost];
static OrtValue *inputs[kMost], *expected[kMost];
static size_t option_count, input_count, output_count;

static void require(int holds, const char* problem) {
  if (!holds) {
    printf("error: %s\n", problem);
    exit(1);
  }
}

static void check(OrtStatus* status) {
  require(!status, status ? ort->GetErrorMessage(status) : "");
}

static void print_log(void* unused, OrtLoggingLevel level, const char* category, const char* id,
                      const char* place, const char* message) {
  printf("log: %s\n", message);
}

static OrtSession* open_session(int with_provider) {
  OrtSessionOptions* options;
  check(ort->CreateSessionOptions(&options));
  check(ort->SetIntraOpNumThreads(options, 1));
  check(ort->AddSessionConfigEntry(options, "session.record_ep_graph_assignment_info", "1"));
  const OrtEpDevice* const* devices;
  size_t count;
  check(ort->GetEpDevices(env, &devices, &count));
  for (size_t i = 0; with_provider && i < count; ++i) {
    if (strcmp(ort->EpDevice_EpName(devices[i]), "CPUExecutionProvider") != 0) {
      check(ort->SessionOptionsAppendExecutionProvider_V2(options, env, devices + i, 1, keys,
                                                          values, option_count));
    }
  }
  OrtSession* session;
  check(ort->CreateSession(env, model, options, &session));
  ort->ReleaseSessionOptions(options);
  return session;
}

static void print_placement(OrtSession* session) {
  const OrtEpAssignedSubgraph* const* groups;
  const OrtEpAssignedNode* const* nodes;
  const char *provider, *op;
  size_t group_count, node_count;
  check(ort->Session_GetEpGraphAssignmentInfo(session, &groups, &group_count));
  for (size_t i = 0; i < group_count; ++i) {
    check(ort->EpAssignedSubgraph_GetEpName(groups[i], &provider));
    check(ort->EpAssignedSubgraph_GetNodes(groups[i], &nodes, &node_count));
    printf("group: %s", provider);
    for (size_t j = 0; j < node_count; ++j) {
      check(ort->EpAssignedNode_GetOperatorType(nodes[j], &op));
      printf(" %s", op);
    }
    printf("\n");
  }
}

static FILE* open_file(const char* stem, size_t number, const char* mode) {
  char name[32];
  snprintf(name, sizeof name, "%s%zu", stem, number);
  FILE* file = fopen(name, mode);
  require(file != NULL, name);
  return file;
}

static void* bytes_of(OrtValue* value, size_t* size) {
  void* data;
  check(ort->GetTensorMutableData(value, &data));
  check(ort->GetTensorSizeInBytes(value, size));
  return data;
}

static void read_inputs(OrtSession* session) {
  check(ort->SessionGetInputCount(session, &input_count));
  check(ort->SessionGetOutputCount(session, &output_count));
  require(input_count <= kMost && output_count <= kMost, "too many inputs or outputs");
  for (size_t i = 0; i < output_count; ++i) {
    check(ort->SessionGetOutputName(session, i, allocator, output_names + i));
  }
  for (size_t i = 0; i < input_count; ++i) {
    check(ort->SessionGetInputName(session, i, allocator, input_names + i));
    FILE* file = open_file("in", i, "rb");
    int64_t head[2], shape[kMost];
    require(fread(head, 8, 2, file) == 2 && head[1] <= kMost, "an input has no header");
    size_t size, rank = head[1];
    require(fread(shape, 8, rank, file) == rank, "an input has no shape");
    check(ort->CreateTensorAsOrtValue(allocator, shape, rank, head[0], inputs + i));
    void* data = bytes_of(inputs[i], &size);
    require(fread(data, 1, size, file) == size, "an input is too short");
    fclose(file);
  }
}

static void write_outputs(void) {
  for (size_t i = 0; i < output_count; ++i) {
    ONNXTensorElementDataType type;
    const int64_t* shape;
    size_t rank, size;
    check(ort->GetTensorElementTypeAndShapeDataReference(expected[i], &type, &shape, &rank));
    const void* data = bytes_of(expected[i], &size);
    FILE* file = open_file("out", i, "wb");
    fwrite((int64_t[]){type, rank}, 8, 2, file);
    fwrite(shape, 8, rank, file);
    fwrite(data, 1, size, file);
    fclose(file);
  }
}

static OrtStatus* run(OrtSession* session, OrtValue** outputs) {
  return ort->Run(session, NULL, (const char* const*)input_names, (const OrtValue* const*)inputs,
                  input_count, (const char* const*)output_names, output_count, outputs);
}

// Gives the run's status. Its results must be those of the first run.
static OrtStatus* run_again(OrtSession* session) {
  OrtValue* outputs[kMost] = {0};
  OrtStatus* status = run(session, outputs);
  for (size_t i = 0; !status && i < output_count; ++i) {
    size_t size, expected_size;
    const void *data = bytes_of(outputs[i], &size), *first = bytes_of(expected[i], &expected_size);
    require(size == expected_size && memcmp(data, first, size) == 0, "a result has changed");
    ort->ReleaseValue(outputs[i]);
  }
  return status;
}

static void* run_often(void* session) {
  for (int i = 0; i < kRuns; ++i) {
    check(run_again(session));
  }
  return NULL;
}

static void* run_until_refused(void* session) {
  while (!run_again(session)) {
  }
  return NULL;
}

static void* open_and_run(void* unused) {
  for (int i = 0; i < kSessions / kThreads; ++i) {
    OrtSession* session = open_session(1);
    check(run_again(session));
    ort->ReleaseSession(session);
  }
  return NULL;
}

static double microseconds_a_run(OrtSession* session) {
  struct timespec start, end;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &start);
  run_often(session);
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &end);
  return ((end.tv_sec - start.tv_sec) * 1e6 + (end.tv_nsec - start.tv_nsec) * 1e-3) / kRuns;
}

static void* take_turns(void* session) {
  OrtSession* alone = open_session(0);
  for (int turn = 0; turn < kTurns; ++turn) {
    const double without = microseconds_a_run(alone);
    printf("turn: %f %f\n", without, microseconds_a_run(session));
  }
  ort->ReleaseSession(alone);
  return NULL;
}

static void on_threads(int count, void* (*work)(void*), OrtSession* session, int waits) {
  pthread_t threads[kThreads];
  for (int i = 0; i < count; ++i) {
    require(pthread_create(threads + i, NULL, work, session) == 0, "no thread");
  }
  for (int i = 0; waits && i < count; ++i) {
    pthread_join(threads[i], NULL);
  }
}

int main(int count, char** arguments) {
  require(count >= 6 && count - 6 <= kMost, "see the source for the arguments");
  const char *provider = arguments[3], *task = arguments[5];
  model = as_path(arguments[4]);
  for (int i = 6; i < count; ++i, ++option_count) {
    keys[option_count] = strtok(arguments[i], "=");
    values[option_count] = strtok(NULL, "");
  }
  const OrtApiBase* (*base)(void) = find_function(arguments[1], "OrtGetApiBase");
  require(base != NULL, "onnxruntime cannot be loaded");
  ort = base()->GetApi(ORT_API_VERSION);
  check(ort->CreateEnvWithCustomLogger(print_log, NULL, ORT_LOGGING_LEVEL_WARNING, "host", &env));
  check(ort->DisableTelemetryEvents(env));
  check(ort->GetAllocatorWithDefaultOptions(&allocator));
  check(ort->RegisterExecutionProviderLibrary(env, provider, as_path(arguments[2])));

  OrtSession* session = open_session(1);
  print_placement(session);
  read_inputs(session);
  check(run(session, expected));
  write_outputs();

  if (strcmp(task, "threads") == 0) {
    on_threads(kThreads, run_often, session, 1);
  } else if (strcmp(task, "sessions") == 0) {
    on_threads(kThreads, open_and_run, NULL, 1);
  } else if (strcmp(task, "unregister") == 0) {
    check(ort->UnregisterExecutionProviderLibrary(env, provider));
    run_often(session);
  } else if (strcmp(task, "exit") == 0) {
    on_threads(kThreads, run_until_refused, session, 0);
    run_often(session);
    return 0;
  } else if (strcmp(task, "time") == 0) {
    take_turns(session);
  } else if (strcmp(task, "time-on-a-thread") == 0) {
    on_threads(1, take_turns, session, 1);
  } else {
    require(strcmp(task, "once") == 0, "no such task");
  }
  ort->ReleaseSession(session);
  ort->ReleaseEnv(env);
  return 0;
}
