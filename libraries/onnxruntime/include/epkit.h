// What epkit adds to onnxruntime's C API. Link with epkit's libonnxruntime to use it.
//
// Each function returns null, or a status for OrtApi::ReleaseStatus. Text is UTF-8. Text that a
// function gives comes from `allocator`, and the caller frees it there.
#pragma once

#ifdef __cplusplus
extern "C" {
#endif

struct OrtAllocator;
struct OrtSession;
struct OrtSessionOptions;
struct OrtStatus;

// `kind` is "unusable", "idle", "unlisted", "compile" or "failover" when work goes elsewhere than
// to `provider`, and "recovered" when that serves again. The texts last until the callback returns.
typedef void (*EpkitFallbackCallback)(void* user_data, const char* kind, const char* provider,
                                      const char* message);

// Has sessions report each fallback, and each recovery, once. The callback runs on the thread that
// creates or runs the session, just before that call returns. Null turns it off.
struct OrtStatus* EpkitSetFallbackCallback(struct OrtSessionOptions* options,
                                           EpkitFallbackCallback callback, void* user_data);

// Unless `strict` is 0, whatever would fall back fails instead.
struct OrtStatus* EpkitSetStrict(struct OrtSessionOptions* options, int strict);

// Of this thread's last successful run: the providers that computed something, as in "qnn,cpu",
// and whether a failed device or a shape that did not compile sent work elsewhere.
struct OrtStatus* EpkitGetLastRun(const struct OrtSession* session, struct OrtAllocator* allocator,
                                  char** providers, int* fell_back);

// Where each node runs now, and why, as JSON.
struct OrtStatus* EpkitGetPlacement(const struct OrtSession* session,
                                    struct OrtAllocator* allocator, char** json);

// Records the session into the file at `path`, until it is stopped or released, or the program
// exits. A session can be profiled any number of times.
struct OrtStatus* EpkitStartProfile(struct OrtSession* session, const char* path);

// Completes the file. Does nothing if no profile is being recorded.
struct OrtStatus* EpkitStopProfile(struct OrtSession* session);

#ifdef __cplusplus
}
#endif
