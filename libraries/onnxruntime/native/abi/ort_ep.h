// Our own declaration of onnxruntime's interface for plugin providers, as far as we fill it in.
#pragma once

#include "abi/ort_api.h"

struct OrtDataTransferImpl;
struct OrtEpDevice;
struct OrtEpFactory;
struct OrtEpGraphSupportInfo;
struct OrtNodeComputeContext;

struct OrtNodeFusionOptions {
  uint32_t ort_version_supported;
  bool drop_constant_initializers;
};

struct OrtNodeComputeInfo {
  uint32_t ort_version_supported;
  OrtStatus* (*CreateState)(OrtNodeComputeInfo*, OrtNodeComputeContext*, void** state);
  OrtStatus* (*Compute)(OrtNodeComputeInfo*, void* state, OrtKernelContext*);
  void (*ReleaseState)(OrtNodeComputeInfo*, void* state);
};

struct OrtEp {
  uint32_t ort_version_supported;
  const char* (*GetName)(const OrtEp*);
  OrtStatus* (*GetCapability)(OrtEp*, const OrtGraph*, OrtEpGraphSupportInfo*);
  OrtStatus* (*Compile)(OrtEp*, const OrtGraph**, const OrtNode** fused, size_t count,
                        OrtNodeComputeInfo**, OrtNode** context_nodes);
  void (*ReleaseNodeComputeInfos)(OrtEp*, OrtNodeComputeInfo**, size_t count);
  UnusedSlot GetPreferredDataLayout;
  UnusedSlot ShouldConvertDataLayoutForOp;
  UnusedSlot SetDynamicOptions;
  OrtStatus* (*OnRunStart)(OrtEp*, const OrtRunOptions*);
  UnusedSlot OnRunEnd;
  UnusedSlot CreateAllocator;
  UnusedSlot CreateSyncStreamForDevice;
  UnusedSlot GetCompiledModelCompatibilityInfo;
  UnusedSlot GetKernelRegistry;
  UnusedSlot IsConcurrentRunSupported;
};

struct OrtEpFactory {
  uint32_t ort_version_supported;
  const char* (*GetName)(const OrtEpFactory*);
  const char* (*GetVendor)(const OrtEpFactory*);
  OrtStatus* (*GetSupportedDevices)(OrtEpFactory*, const OrtHardwareDevice* const*, size_t count,
                                    OrtEpDevice** supported, size_t room, size_t* supported_count);
  OrtStatus* (*CreateEp)(OrtEpFactory*, const OrtHardwareDevice* const*,
                         const OrtKeyValuePairs* const* metadata, size_t count,
                         const OrtSessionOptions*, const OrtLogger*, OrtEp**);
  void (*ReleaseEp)(OrtEpFactory*, OrtEp*);
  uint32_t (*GetVendorId)(const OrtEpFactory*);
  const char* (*GetVersion)(const OrtEpFactory*);
  UnusedSlot ValidateCompiledModelCompatibilityInfo;
  UnusedSlot CreateAllocator;
  UnusedSlot ReleaseAllocator;
  OrtStatus* (*CreateDataTransfer)(OrtEpFactory*, OrtDataTransferImpl**);
  bool (*IsStreamAware)(const OrtEpFactory*);
  UnusedSlot CreateSyncStreamForDevice;
  UnusedSlot GetHardwareDeviceIncompatibilityDetails;
  UnusedSlot CreateExternalResourceImporterForDevice;
  UnusedSlot GetNumCustomOpDomains;
  UnusedSlot GetCustomOpDomains;
};

// onnxruntime owns this table, so it may end after the last slot that we call.
struct OrtEpApi {
  OrtStatus* (*CreateEpDevice)(OrtEpFactory*, const OrtHardwareDevice*,
                               const OrtKeyValuePairs* metadata, const OrtKeyValuePairs* options,
                               OrtEpDevice**);
  UnusedSlot ReleaseEpDevice;
  OrtStatus* (*EpGraphSupportInfo_AddNodesToFuse)(OrtEpGraphSupportInfo*, const OrtNode* const*,
                                                  size_t count, const OrtNodeFusionOptions*);
};
