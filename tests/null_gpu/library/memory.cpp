// Device memory is host memory that is mapped and, until it is written, costs nothing.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <sys/mman.h>

#include <atomic>
#include <cstring>
#include <map>
#include <mutex>

#include "null.h"

namespace {

constexpr int pinned = -1;
struct Range {
  size_t bytes;
  int device;
};
std::mutex mutex;
auto& ranges = *new std::map<char*, Range>;
std::atomic<size_t> used{0};
thread_local bool is_rehearsing = false;

int current_device() {
  int device;
  cudaGetDevice(&device);
  return device;
}

void* map(size_t bytes, int device) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  auto* start = static_cast<char*>(mmap(nullptr, bytes + 1, PROT_READ | PROT_WRITE, flags, -1, 0));
  if (start == MAP_FAILED) abort();
  std::lock_guard<std::mutex> lock(mutex);
  ranges[start] = {bytes, device};
  return start;
}

size_t unmap(void* start) {
  std::lock_guard<std::mutex> lock(mutex);
  auto range = ranges.extract(static_cast<char*>(start));
  if (!range) return 0;
  munmap(start, range.mapped().bytes + 1);
  return range.mapped().bytes;
}

bool is_too_large(size_t bytes) { return !null::computes() && bytes > (1 << 20); }

}  // namespace

size_t null::total_memory() { return size_t(setting("NULL_GPU_MEMORY_MIB", 81559)) << 20; }
size_t null::free_memory() { return total_memory() - used; }
void null::release_memory(size_t bytes) { used -= bytes; }
bool null::reserve_memory(size_t bytes) {
  if (bytes > free_memory()) return false;
  used += bytes;
  return true;
}

extern "C" {

// While compute.py runs an operator's CUDA code for its side effects, device memory must stay as it is.
void null_rehearse(bool on) { is_rehearsing = on; }

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = null::free_memory(), *total = null::total_memory();
  return cudaSuccess;
}
cudaError_t cudaMalloc(void** start, size_t bytes) {
  if (!null::reserve_memory(bytes)) return cudaErrorMemoryAllocation;
  *start = map(bytes, current_device());
  return cudaSuccess;
}
cudaError_t cudaFree(void* start) {
  null::release_memory(unmap(start));
  return cudaSuccess;
}
cudaError_t cudaHostAlloc(void** start, size_t bytes, unsigned) {
  *start = map(bytes, pinned);
  return cudaSuccess;
}
cudaError_t cudaFreeHost(void* start) {
  unmap(start);
  return cudaSuccess;
}
cudaError_t cudaHostRegister(void* start, size_t bytes, unsigned) {
  std::lock_guard<std::mutex> lock(mutex);
  ranges[static_cast<char*>(start)] = {bytes, pinned};
  return cudaSuccess;
}
cudaError_t cudaHostUnregister(void* start) {
  std::lock_guard<std::mutex> lock(mutex);
  return ranges.erase(static_cast<char*>(start)) ? cudaSuccess : cudaErrorHostMemoryNotRegistered;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  *attributes = {};
  auto* place = static_cast<char*>(const_cast<void*>(pointer));
  std::lock_guard<std::mutex> lock(mutex);
  auto range = ranges.upper_bound(place);
  if (range == ranges.begin() || (--range, place >= range->first + range->second.bytes)) return cudaSuccess;
  bool is_pinned = range->second.device == pinned;
  attributes->type = is_pinned ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
  attributes->device = is_pinned ? 0 : range->second.device;
  attributes->devicePointer = attributes->hostPointer = place;
  return cudaSuccess;
}
CUresult cuPointerGetAttribute(void* value, CUpointer_attribute, CUdeviceptr pointer) {
  *static_cast<CUdeviceptr*>(value) = pointer;
  return CUDA_SUCCESS;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream) {
  null::finish(stream);
  bool is_read = kind == cudaMemcpyDeviceToHost;
  if (is_rehearsing && is_read && bytes <= 8)
    memset(to, 0, bytes);  // A count that a kernel would have written, as in `nonzero`.
  else if (!is_too_large(bytes) && (is_read || !is_rehearsing))
    memmove(to, from, bytes);
  return cudaSuccess;
}
cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  cudaMemcpyAsync(to, from, bytes, kind, nullptr);
  return cudaStreamSynchronize(nullptr);
}
cudaError_t cudaMemsetAsync(void* start, int value, size_t bytes, cudaStream_t stream) {
  null::finish(stream);
  if (!is_rehearsing && !is_too_large(bytes)) memset(start, value, bytes);
  return cudaSuccess;
}

// Expandable segments. The handle of a physical allocation is its size.
CUresult cuMemAddressReserve(CUdeviceptr* start, size_t bytes, size_t, CUdeviceptr, unsigned long long) {
  *start = reinterpret_cast<CUdeviceptr>(map(bytes, current_device()));
  return CUDA_SUCCESS;
}
CUresult cuMemAddressFree(CUdeviceptr start, size_t) {
  unmap(reinterpret_cast<void*>(start));
  return CUDA_SUCCESS;
}
CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t bytes, const CUmemAllocationProp*,
                     unsigned long long) {
  *handle = bytes;
  return null::reserve_memory(bytes) ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}
CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  null::release_memory(handle);
  return CUDA_SUCCESS;
}
CUresult cuMemGetAllocationGranularity(size_t* bytes, const CUmemAllocationProp*, CUmemAllocationGranularity_flags) {
  *bytes = 2 << 20;
  return CUDA_SUCCESS;
}

}  // extern "C"
