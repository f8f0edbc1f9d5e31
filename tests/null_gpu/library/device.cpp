// What the runtime, the driver and NVML say of the devices: eight H100s, unless the environment says otherwise.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <atomic>
#include <cstring>
#include <sstream>
#include <vector>

#include "null.h"

namespace {

thread_local int current = 0;
std::atomic<int> contexts{0};  // A bit for each device.

int installed() { return null::setting("NULL_GPU_COUNT", 8); }

std::vector<int> visible() {
  std::vector<int> devices;
  const char* list = getenv("CUDA_VISIBLE_DEVICES");
  for (int device = 0; !list && device < installed(); device++) devices.push_back(device);
  std::istringstream text(list ? list : "");
  for (int device; text >> device && 0 <= device && device < installed(); text.ignore()) devices.push_back(device);
  return devices;
}

int attribute(int which) {
  switch (which) {
    case cudaDevAttrComputeCapabilityMajor: return null::setting("NULL_GPU_MAJOR", 9);
    case cudaDevAttrMultiProcessorCount: return 132;
    case cudaDevAttrWarpSize:
    case cudaDevAttrMaxBlocksPerMultiprocessor: return 32;
    case cudaDevAttrMaxThreadsPerBlock:
    case cudaDevAttrMaxBlockDimX:
    case cudaDevAttrMaxBlockDimY:
    case cudaDevAttrReservedSharedMemoryPerBlock: return 1024;
    case cudaDevAttrMaxBlockDimZ: return 64;
    case cudaDevAttrMaxGridDimX: return 2147483647;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return 65535;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return 2048;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 48 << 10;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return 227 << 10;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return 228 << 10;
    case cudaDevAttrL2CacheSize: return 50 << 20;
    case cudaDevAttrClockRate: return 1980000;
    case cudaDevAttrMemoryClockRate: return 2619000;
    case cudaDevAttrGlobalMemoryBusWidth: return 5120;
    default: return 0;
  }
}

// Most of these calls only hand back one value.
template <class Status = cudaError_t, class Value, class Given>
Status answer(Value* place, Given value) {
  *place = (Value)value;
  return Status(0);
}

int succeed() { return 0; }

}  // namespace

extern "C" {

int null_contexts() { return contexts; }

cudaError_t cudaGetDeviceCount(int* count) { return answer(count, visible().size()); }
cudaError_t cudaGetDevice(int* device) { return answer(device, current); }
cudaError_t cudaSetDevice(int device) {
  current = device;
  contexts |= 1 << device;
  return cudaSuccess;
}
cudaError_t cudaDriverGetVersion(int* version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaRuntimeGetVersion(int* version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) { return answer(value, attribute(which)); }
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return answer(can, 0); }
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  return answer(greatest, -5);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* p, int device) {
  *p = {};
  p->major = attribute(cudaDevAttrComputeCapabilityMajor);
  strcpy(p->name, p->major == 8 ? "NVIDIA A100-SXM4-80GB" : p->major == 9 ? "NVIDIA H100 80GB HBM3" : "NVIDIA B200");
  p->uuid.bytes[15] = p->pciBusID = 1 + visible().at(device);
  p->totalGlobalMem = null::total_memory();
  p->multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount);
  p->warpSize = attribute(cudaDevAttrWarpSize);
  p->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
  for (int dim = 0; dim < 3; dim++) {
    p->maxThreadsDim[dim] = attribute(cudaDevAttrMaxBlockDimX + dim);
    p->maxGridSize[dim] = attribute(cudaDevAttrMaxGridDimX + dim);
  }
  p->maxBlocksPerMultiProcessor = attribute(cudaDevAttrMaxBlocksPerMultiprocessor);
  p->maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  p->regsPerBlock = p->regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerBlock);
  p->sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  p->sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  p->sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  p->l2CacheSize = attribute(cudaDevAttrL2CacheSize);
  p->memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth);
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->maxThreadsPerBlock = 1024;
  attributes->numRegs = 32;
  attributes->maxDynamicSharedSizeBytes = 48 << 10;
  attributes->ptxVersion = attributes->binaryVersion = 10 * attribute(cudaDevAttrComputeCapabilityMajor);
  return cudaSuccess;
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) {
  return answer(blocks, 2);
}

// torch finds the driver's functions by name. Those that this library lacks succeed and do nothing.
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  void* found = dlsym(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), name);
  if (result) *result = cudaDriverEntryPointSuccess;
  return answer(function, found ? found : (void*)succeed);
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  *flags = 0;
  return answer<CUresult>(active, contexts >> device & 1);
}
CUresult cuCtxGetCurrent(CUcontext* context) { return answer<CUresult>(context, 1L); }
CUresult cuCtxGetDevice(CUdevice* device) { return answer<CUresult>(device, current); }
CUresult cuDeviceGet(CUdevice* device, int index) { return answer<CUresult>(device, index); }
CUresult cuDriverGetVersion(int* version) { return answer<CUresult>(version, CUDA_VERSION); }
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
  return answer<CUresult>(value, attribute(which));
}
CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction) {
  if (which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) return answer<CUresult>(value, 1024);
  return answer<CUresult>(value, which == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0);
}
CUresult cuModuleLoad(CUmodule* module, const char*) { return answer<CUresult>(module, 1L); }
CUresult cuModuleLoadData(CUmodule* module, const void*) { return answer<CUresult>(module, 1L); }
CUresult cuGetErrorString(CUresult, const char** text) { return answer<CUresult>(text, "error on the null GPU"); }

// NVIDIA's own libraries, such as cuDNN, reach the driver through these, and must find none.
CUresult cuGetExportTable(const void**, const CUuuid*) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuGetProcAddress(const char*, void**, int, cuuint64_t, CUdriverProcAddressQueryResult*) {
  return CUDA_ERROR_NOT_SUPPORTED;
}

constexpr int nvml_not_supported = 3;
int nvmlInit() { return 0; }
int nvmlInit_v2() { return 0; }
int nvmlDeviceGetCount_v2(unsigned* count) { return answer<int>(count, installed()); }
int nvmlDeviceGetHandleByPciBusId_v2(const char*, void** device) { return answer<int>(device, 1L); }
int nvmlDeviceGetGpuFabricInfoV(void*, void*) { return 0; }
int nvmlDeviceGetComputeRunningProcesses(void*, unsigned* count, void*) { return answer<int>(count, 0); }
int nvmlSystemGetCudaDriverVersion_v2(int* version) { return answer<int>(version, CUDA_VERSION); }
int nvmlDeviceGetNvLinkRemoteDeviceType() { return nvml_not_supported; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return nvml_not_supported; }

}  // extern "C"
