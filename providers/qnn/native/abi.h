// The part of QNN's binary interface that we call, in our own declarations, for 64-bit targets.
// README.md says where the layouts come from.
#pragma once

#include <cstdarg>
#include <cstddef>
#include <cstdint>

namespace epkit_qnn::abi {

using Status = uint64_t;
using Handle = void*;

constexpr uint32_t kMajorVersion = 2;
constexpr uint32_t kOldestMinorVersion = 27;
constexpr Status kNotSupported = 1000;
constexpr uint32_t kUndefined = 0x7FFFFFFF;

struct Version {
  uint32_t major, minor, patch;
};

struct Provider {
  uint32_t backend_id;
  const char* name;
  Version core_version;
  Version backend_version;
  void* functions[64];
};
static_assert(offsetof(Provider, functions) == 40);

struct ScaleOffset {
  float scale;
  int32_t offset;
};

struct AxisScales {
  int32_t axis;
  uint32_t count;
  const ScaleOffset* entries;
};

// Codes of fewer than 8 bits are given one to a byte, and HTP packs them.
struct NarrowAxisScales {
  uint32_t bits;
  int32_t axis;
  uint32_t count;
  const float* scales;
  const int32_t* offsets;
};

struct BlockScales {
  uint32_t bits;
  const uint32_t* block_shape;
  const float* scales_and_offsets;
};

struct Quantization {
  static constexpr uint32_t kPerTensor = 0, kPerAxis = 1, kNarrowPerAxis = 3, kPerBlock = 11;

  uint32_t defined = kUndefined;
  uint32_t encoding = kUndefined;
  union {
    uint64_t storage[4] = {};
    ScaleOffset per_tensor;
    AxisScales per_axis;
    NarrowAxisScales narrow_per_axis;
    BlockScales per_block;
  };
};

enum class Role : uint32_t { kInput = 0, kOutput = 1, kIntermediate = 3, kConstant = 4 };

struct Tensor {
  uint32_t version = 2;
  alignas(8) uint32_t id = 0;
  const char* name = nullptr;
  Role role = Role::kIntermediate;
  uint32_t format = 0;
  uint32_t type = 0;
  Quantization quantization;
  uint32_t rank = 0;
  const uint32_t* sizes = nullptr;
  uint32_t memory_kind = 0;
  void* data = nullptr;
  uint32_t data_size = 0;
  const uint8_t* dynamic_sizes = nullptr;
  uint32_t sparse_layout[3] = {kUndefined, 0, 0};
  uint8_t produced = 0;
};
static_assert(sizeof(Tensor) == 144 && offsetof(Tensor, quantization) == 40 &&
              offsetof(Tensor, data) == 104);

struct Scalar {
  uint32_t type;
  uint64_t bits;
};

struct Parameter {
  Parameter(const char* name, Scalar value) : is_tensor(0), name(name), scalar(value) {}
  Parameter(const char* name, const Tensor& value) : is_tensor(1), name(name), tensor(value) {}

  uint32_t is_tensor;
  const char* name;
  union {
    Scalar scalar;
    Tensor tensor;
  };
};
static_assert(sizeof(Parameter) == 160);

struct Operation {
  uint32_t version = 1;
  const char* name;
  const char* package = "qti.aisw";
  const char* type;
  uint32_t parameter_count;
  Parameter* parameters;
  uint32_t input_count;
  Tensor* inputs;
  uint32_t output_count;
  Tensor* outputs;
};
static_assert(sizeof(Operation) == 80);

// One entry of a null-terminated list of settings. Option 0 points at a backend's own record.
struct Setting {
  static constexpr uint32_t kContextPriority = 1, kProfileOptrace = 2;

  uint32_t option;
  uint64_t value;
};

// A setting of the HTP backend. The value's size and meaning depend on the option.
struct HtpRecord {
  static constexpr uint32_t kDeviceSoc = 0, kGraphOptimization = 1, kGraphVtcm = 3;
  static constexpr uint32_t kContextGroup = 2, kContextExtendedUdma = 11;
  static constexpr uint32_t kPropertySpillFill = 2;

  uint32_t option = 0;
  uint32_t early_value = 0;  // Older releases read a device's value here.
  uint64_t value = 0;
  uint64_t second_value = 0;
  uint64_t rest[13] = {};
};
static_assert(sizeof(HtpRecord) == 128);

// The value of `kGraphOptimization`.
struct Optimization {
  uint32_t kind = 3;
  float level;
};

struct Chip {
  uint32_t kind;
  uint64_t vtcm_mb;
  uint32_t soc;
  bool abilities[2];
  uint32_t architecture;
};
static_assert(offsetof(Chip, architecture) == 24);

struct Hardware {
  uint32_t version;
  alignas(8) uint32_t id;
  uint32_t type;
  uint32_t core_count;
  const void* cores;
  const Chip* chip;
};
static_assert(sizeof(Hardware) == 40);

struct Platform {
  uint32_t version;
  alignas(8) uint32_t count;
  const Hardware* devices;
};

struct VoltageRange {
  uint32_t is_set, lowest, target, highest;
};

struct ClockRecord {
  uint32_t option = 1;
  uint32_t client;
  uint32_t sets_scaling = 1, scaling, mode;
  uint32_t sets_sleep_latency = 1, sleep_latency_us;
  uint32_t sets_sleep_disabled = 0, sleep_disabled = 0;
  VoltageRange bus, core;
};

struct TimeRecord {
  static constexpr uint32_t kControlLatency = 2, kPolling = 3;

  uint32_t option;
  uint32_t microseconds;
  uint32_t rest[15] = {};
};
static_assert(sizeof(TimeRecord) == sizeof(ClockRecord));

struct PowerFunctions {
  uint32_t kind;
  Status (*create_client)(uint32_t device, uint32_t core, uint32_t* client);
  Status (*destroy_client)(uint32_t client);
  Status (*vote)(uint32_t client, const void** records);
};

struct Event {
  uint32_t version = 1;
  alignas(8) uint32_t type = 0;
  uint32_t unit = 0;
  Scalar value = {};
  uint64_t reserved = 0;
  uint64_t timestamp = 0;
  const char* identifier = nullptr;
};
static_assert(sizeof(Event) == 56);

using LogCallback = void (*)(const char* format, uint32_t level, uint64_t time, va_list arguments);
using GetProviders = Status (*)(const Provider*** providers, uint32_t* count);

// An index into the provider's table of functions, typed with that function's arguments.
template <typename... Arguments>
struct Slot {
  int index;
  const char* name;
};

using Settings = const Setting**;

constexpr Slot<Handle, Settings, Handle*> kBackendCreate{1, "backendCreate"};
constexpr Slot<const char**> kBackendGetBuildId{4, "backendGetBuildId"};
constexpr Slot<Handle, Operation> kBackendValidate{7, "backendValidateOpConfig"};
constexpr Slot<Handle> kBackendFree{8, "backendFree"};
constexpr Slot<Handle, Handle, Settings, Handle*> kContextCreate{9, "contextCreate"};
constexpr Slot<Handle, uint64_t*> kContextGetBinarySize{11, "contextGetBinarySize"};
constexpr Slot<Handle, void*, uint64_t, uint64_t*> kContextGetBinary{12, "contextGetBinary"};
constexpr Slot<Handle, Handle, Settings, const void*, uint64_t, Handle*, Handle> kContextRestore{
    13, "contextCreateFromBinary"};
constexpr Slot<Handle, Handle> kContextFree{14, "contextFree"};
constexpr Slot<Handle, const char*, Settings, Handle*> kGraphCreate{15, "graphCreate"};
constexpr Slot<Handle, Operation> kGraphAddNode{18, "graphAddNode"};
constexpr Slot<Handle, Handle, Handle> kGraphFinalize{19, "graphFinalize"};
constexpr Slot<Handle, const char*, Handle*> kGraphRetrieve{20, "graphRetrieve"};
constexpr Slot<Handle, const Tensor*, uint32_t, Tensor*, uint32_t, Handle, Handle> kGraphExecute{
    21, "graphExecute"};
constexpr Slot<Handle, Tensor*> kTensorCreate{24, "tensorCreateGraphTensor"};
constexpr Slot<LogCallback, uint32_t, Handle*> kLogCreate{25, "logCreate"};
constexpr Slot<Handle, uint32_t> kLogSetLevel{26, "logSetLogLevel"};
constexpr Slot<Handle> kLogFree{27, "logFree"};
constexpr Slot<Handle, uint32_t, Handle*> kProfileCreate{28, "profileCreate"};
constexpr Slot<Handle, Settings> kProfileSetConfig{29, "profileSetConfig"};
constexpr Slot<Handle, const uint64_t**, uint32_t*> kProfileGetEvents{30, "profileGetEvents"};
constexpr Slot<uint64_t, const uint64_t**, uint32_t*> kProfileGetSubEvents{31,
                                                                           "profileGetSubEvents"};
constexpr Slot<uint64_t, Event*> kProfileGetEvent{33, "profileGetExtendedEventData"};
constexpr Slot<Handle> kProfileFree{34, "profileFree"};
constexpr Slot<Handle, const Platform**> kDeviceGetPlatform{37, "deviceGetPlatformInfo"};
constexpr Slot<Handle, const Platform*> kDeviceFreePlatform{38, "deviceFreePlatformInfo"};
constexpr Slot<const PowerFunctions**> kDeviceGetInfrastructure{39, "deviceGetInfrastructure"};
constexpr Slot<Handle, Settings, Handle*> kDeviceCreate{40, "deviceCreate"};
constexpr Slot<Handle> kDeviceFree{43, "deviceFree"};
constexpr Slot<Handle, Settings> kContextGetProperty{63, "contextGetProperty"};

}  // namespace epkit_qnn::abi
