// A service that knows who computes its answers, and whose profile is whole although it never ends
// it. It reads a number from each line of its input, and answers with a line.
//
//   service MODEL PROVIDER PROFILE
#include <epkit.h>
#include <onnxruntime_c_api.h>
#include <stdio.h>
#include <stdlib.h>

static const OrtApi* ort;

static void check(OrtStatus* status) {
  if (status) {
    fprintf(stderr, "error: %s\n", ort->GetErrorMessage(status));
    exit(1);
  }
}

static void on_fallback(void* output, const char* kind, const char* provider, const char* message) {
  fprintf(output, "%s of %s: %s\n", kind, provider, message);
}

static OrtSession* open_session(const OrtEnv* env, const char* name, const char* provider) {
#ifdef _WIN32  // onnxruntime's paths are wide characters there.
  wchar_t model[FILENAME_MAX] = L"";
  mbstowcs(model, name, FILENAME_MAX - 1);
#else
  const char* model = name;
#endif
  OrtSessionOptions* options;
  OrtSession* session;
  check(ort->CreateSessionOptions(&options));
  check(ort->SessionOptionsAppendExecutionProvider(options, provider, NULL, NULL, 0));
  check(ort->SessionOptionsAppendExecutionProvider(options, "cpu", NULL, NULL, 0));
  check(EpkitSetFallbackCallback(options, on_fallback, stdout));
  check(ort->CreateSession(env, model, options, &session));
  ort->ReleaseSessionOptions(options);
  return session;
}

static void answer(OrtSession* session, OrtAllocator* allocator, float x) {
  const char *input_name = "x", *output_name = "y";
  const int64_t shape[] = {1};
  OrtValue *input, *output = NULL;
  check(ort->CreateTensorWithDataAsOrtValue(allocator->Info(allocator), &x, sizeof x, shape, 1,
                                            ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, &input));
  const OrtValue* inputs[] = {input};
  check(ort->Run(session, NULL, &input_name, inputs, 1, &output_name, 1, &output));

  void* y;
  char* providers;
  int fell_back;
  check(ort->GetTensorMutableData(output, &y));
  check(EpkitGetLastRun(session, allocator, &providers, &fell_back));
  printf("answer %g from %s%s\n", *(float*)y, providers, fell_back ? ", as a fallback" : "");
  fflush(stdout);

  allocator->Free(allocator, providers);
  ort->ReleaseValue(output);
  ort->ReleaseValue(input);
}

int main(int argc, char** argv) {
  if (argc != 4) {
    fprintf(stderr, "usage: %s MODEL PROVIDER PROFILE\n", argv[0]);
    return 2;
  }
  ort = OrtGetApiBase()->GetApi(ORT_API_VERSION);
  OrtEnv* env;
  OrtAllocator* allocator;
  check(ort->CreateEnv(ORT_LOGGING_LEVEL_WARNING, "service", &env));
  check(ort->GetAllocatorWithDefaultOptions(&allocator));
  OrtSession* session = open_session(env, argv[1], argv[2]);
  check(EpkitStartProfile(session, argv[3]));

  for (float x; scanf("%f", &x) == 1;) {
    answer(session, allocator, x);
  }
  return 0;  // Like many programs, it neither ends the profile nor releases the session.
}
