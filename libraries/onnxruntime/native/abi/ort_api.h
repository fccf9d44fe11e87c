// Our own declaration of onnxruntime's C interface, as far as the two bridges use it.
//
// The names are onnxruntime's, so that tests/test_abi.py can compare every struct and enum in this
// folder with its headers: offsets, sizes, values and the types of functions.
#pragma once

#include <cstddef>
#include <cstdint>

inline constexpr uint32_t kOrtApiVersion = 24;

// What a path is made of.
#ifdef _WIN32
using OrtChar = wchar_t;
#else
using OrtChar = char;
#endif

// The type of a member that only keeps the next one in its place.
using UnusedSlot = void (*)();

struct OrtArenaCfg;
struct OrtCUDAProviderOptionsV2;
struct OrtEnv;
struct OrtEpApi;
struct OrtGraph;
struct OrtHardwareDevice;
struct OrtIoBinding;
struct OrtKernelContext;
struct OrtKeyValuePairs;
struct OrtLogger;
struct OrtMapTypeInfo;
struct OrtMemoryInfo;
struct OrtModelMetadata;
struct OrtNode;
struct OrtOpAttr;
struct OrtOptionalTypeInfo;
struct OrtPrepackedWeightsContainer;
struct OrtRunOptions;
struct OrtSequenceTypeInfo;
struct OrtSession;
struct OrtSessionOptions;
struct OrtStatus;
struct OrtTensorTypeAndShapeInfo;
struct OrtThreadingOptions;
struct OrtTypeInfo;
struct OrtValue;
struct OrtValueInfo;

// Each enum holds any int, since a caller may pass a number that is not listed.

enum OrtErrorCode : int {
  ORT_OK = 0,
  ORT_FAIL = 1,
  ORT_INVALID_ARGUMENT = 2,
  ORT_NO_SUCHFILE = 3,
  ORT_NO_MODEL = 4,
  ORT_ENGINE_ERROR = 5,
  ORT_RUNTIME_EXCEPTION = 6,
  ORT_INVALID_PROTOBUF = 7,
  ORT_NOT_IMPLEMENTED = 9,
  ORT_INVALID_GRAPH = 10,
  ORT_EP_FAIL = 11,
};

enum OrtLoggingLevel : int {
  ORT_LOGGING_LEVEL_VERBOSE = 0,
  ORT_LOGGING_LEVEL_INFO = 1,
  ORT_LOGGING_LEVEL_WARNING = 2,
  ORT_LOGGING_LEVEL_ERROR = 3,
  ORT_LOGGING_LEVEL_FATAL = 4,
};

// Numbered as in ONNX and `DataType`, up to 23. The later numbers differ.
enum ONNXTensorElementDataType : int {
  ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED = 0,
  ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT = 1,
  ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8 = 2,
  ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64 = 7,
  ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING = 8,
  ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT4E2M1 = 23,
};

enum ONNXType : int {
  ONNX_TYPE_UNKNOWN = 0,
  ONNX_TYPE_TENSOR = 1,
  ONNX_TYPE_SEQUENCE = 2,
  ONNX_TYPE_MAP = 3,
  ONNX_TYPE_OPTIONAL = 6,
};

enum OrtOpAttrType : int {
  ORT_OP_ATTR_UNDEFINED = 0,
  ORT_OP_ATTR_INT = 1,
  ORT_OP_ATTR_INTS = 2,
  ORT_OP_ATTR_FLOAT = 3,
  ORT_OP_ATTR_FLOATS = 4,
  ORT_OP_ATTR_STRING = 5,
  ORT_OP_ATTR_STRINGS = 6,
  ORT_OP_ATTR_GRAPH = 7,
  ORT_OP_ATTR_TENSOR = 8,
};

enum OrtAllocatorType : int { OrtDeviceAllocator = 0 };
enum OrtMemType : int { OrtMemTypeDefault = 0 };
enum OrtDeviceMemoryType : int { OrtDeviceMemoryType_DEFAULT = 0 };
enum OrtMemoryInfoDeviceType : int {
  OrtMemoryInfoDeviceType_CPU = 0,
  OrtMemoryInfoDeviceType_GPU = 1,
};
enum OrtHardwareDeviceType : int { OrtHardwareDeviceType_CPU = 0 };

// Only passed on.
enum ExecutionMode : int {};
enum GraphOptimizationLevel : int {};
enum OrtLanguageProjection : int {};

using OrtLoggingFunction = void (*)(void* parameter, OrtLoggingLevel, const char* category,
                                    const char* log_id, const char* place, const char* message);
using RunAsyncCallbackFn = void (*)(void* user_data, OrtValue** outputs, size_t count, OrtStatus*);

struct OrtAllocator {
  uint32_t version;
  void* (*Alloc)(OrtAllocator*, size_t);
  void (*Free)(OrtAllocator*, void*);
  const OrtMemoryInfo* (*Info)(const OrtAllocator*);
  void* (*Reserve)(OrtAllocator*, size_t);
  UnusedSlot GetStats;
  UnusedSlot AllocOnStream;
};

struct OrtCUDAProviderOptions {
  int device_id;
  int cudnn_conv_algo_search;
  size_t gpu_mem_limit;
  int arena_extend_strategy;
  int do_copy_in_default_stream;
  int has_user_compute_stream;
  void* user_compute_stream;
  OrtArenaCfg* default_memory_arena_cfg;
  int tunable_op_enable;
  int tunable_op_tuning_enable;
  int tunable_op_max_tuning_duration_ms;
};

struct OrtApi {
#define SLOT(name, ...) OrtStatus* (*name)(__VA_ARGS__);
#define PLAIN_SLOT(result, name, ...) result (*name)(__VA_ARGS__);
#define UNUSED(name) UnusedSlot name;
#define UNUSED_PLAIN(name) UnusedSlot name;
#include "abi/slots.inc"
};

struct OrtApiBase {
  const OrtApi* (*GetApi)(uint32_t version);
  const char* (*GetVersionString)();
};
