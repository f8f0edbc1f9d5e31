// Streams, events and kernel launches, the trace of them, and the controls that control.py calls.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <unistd.h>

#include <atomic>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>

#include "null.h"

namespace {

struct Stream {
  std::deque<std::function<bool()>> transfers;
  long finished = 0;
  long queued() const { return finished + transfers.size(); }
};
struct Event {
  void* stream;
  long transfers;  // How many were queued before it.
};
struct State {
  std::mutex mutex;
  std::map<void*, Stream> streams;
  std::map<void*, Event> events;
  std::map<const void*, const char*> kernel_names;
  FILE* trace = nullptr;
};
State& state() {
  static auto* one = new State;  // Never destroyed: torch's threads outlive the library's destructors.
  return *one;
}
using Lock = std::lock_guard<std::mutex>;

std::atomic<null::Stall> stalled{null::running};
std::atomic<long> reads{0};
thread_local cudaError_t last_error = cudaSuccess;
struct Configuration {
  dim3 grid, block;
  void* stream;
};
thread_local Configuration configuration;

Event now(void* stream) {
  Lock lock(state().mutex);
  return {stream, state().streams[stream].queued()};
}

Event recorded(void* event) {
  Lock lock(state().mutex);
  return state().events[event];
}

bool is_reached(Event event) {
  Lock lock(state().mutex);
  Stream& stream = state().streams[event.stream];
  for (; stream.finished < event.transfers && stream.transfers.front()(); stream.finished++)
    stream.transfers.pop_front();
  return stream.finished >= event.transfers;
}

// Kernels are computed as they are launched, so the host has to wait here for what they read.
void reach(Event event) {
  while (!stalled && !is_reached(event)) usleep(200);
}

cudaError_t block_host() {
  reads++;
  while (stalled) usleep(10000);
  return cudaSuccess;
}

cudaError_t launch(const void* function, dim3 grid, dim3 block, void* stream) {
  bool fits = grid.y <= 65535 && grid.z <= 65535 && block.x * block.y * block.z <= 1024;
  if (!(fits && grid.x && grid.y && grid.z && block.x)) return last_error = cudaErrorInvalidConfiguration;
  const char* name;
  {
    Lock lock(state().mutex);
    name = state().kernel_names[function];
  }
  null::launched(stream, name ? name : "unnamed");
  return cudaSuccess;
}

template <class Handle>
cudaError_t create(Handle* handle) {
  *handle = reinterpret_cast<Handle>(null::new_handle());
  return cudaSuccess;
}

}  // namespace

int null::setting(const char* name, int otherwise) {
  const char* text = getenv(name);
  return text ? atoi(text) : otherwise;
}

long null::new_handle() {
  static std::atomic<long> next{16};  // CUDA gives a meaning to the first few.
  return next++;
}

void null::trace(const char* format, ...) {
  Lock lock(state().mutex);
  if (!state().trace) return;
  va_list arguments;
  va_start(arguments, format);
  vfprintf(state().trace, format, arguments);
  va_end(arguments);
  fputc('\n', state().trace);
}

void null::enqueue(void* stream, std::function<bool()> try_finish) {
  Lock lock(state().mutex);
  state().streams[stream].transfers.push_back(std::move(try_finish));
}

void null::finish(void* stream) { reach(now(stream)); }

void null::launched(void* stream, const char* name, double flops) {
  trace("kernel %ld %.0f %.400s", (long)stream, flops, name);
  finish(stream);
}

null::Stall null::stall() { return stalled; }

extern "C" {

long null_reads() { return reads; }
void null_stall(null::Stall how) { stalled = how; }
void null_note(const char* text) { null::trace("note %s", text); }
void null_trace(const char* path) {
  Lock lock(state().mutex);
  if (state().trace) fclose(state().trace);
  state().trace = path ? fopen(path, "w") : nullptr;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) { return create(stream); }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return create(stream); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return create(event); }
cudaError_t cudaEventCreate(cudaEvent_t* event) { return create(event); }

cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) {
  *priority = 0;
  return cudaSuccess;
}
cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long*,
                                     cudaGraph_t*, const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  null::trace("record %ld %ld", (long)stream, (long)event);
  Event place = now(stream);
  Lock lock(state().mutex);
  state().events[event] = place;
  return cudaSuccess;
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}
cudaError_t cudaEventDestroy(cudaEvent_t event) {
  Lock lock(state().mutex);
  state().events.erase(event);
  return cudaSuccess;
}
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  null::trace("wait %ld %ld", (long)stream, (long)event);
  reach(recorded(event));
  return cudaSuccess;
}
cudaError_t cudaEventQuery(cudaEvent_t event) {
  if (stalled == null::assert_failed) return cudaErrorAssert;
  return !stalled && is_reached(recorded(event)) ? cudaSuccess : cudaErrorNotReady;
}
cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return !stalled && is_reached(now(stream)) ? cudaSuccess : cudaErrorNotReady;
}
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) {
  *milliseconds = 1;
  return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  null::trace("sync_event %ld", (long)event);
  reach(recorded(event));
  return block_host();
}
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  null::trace("sync_stream %ld", (long)stream);
  null::finish(stream);
  return block_host();
}
cudaError_t cudaDeviceSynchronize() {
  null::trace("sync_device");
  std::deque<void*> all;
  {
    Lock lock(state().mutex);
    for (auto& entry : state().streams) all.push_back(entry.first);
  }
  for (void* stream : all) null::finish(stream);
  return block_host();
}

// What nvcc generates for `kernel<<<...>>>(...)`.
void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}
void __cudaRegisterFunction(void**, const void* function, char*, const char* name) {
  Lock lock(state().mutex);
  state().kernel_names[function] = name;
}
cudaError_t __cudaGetKernel(const void** kernel, const void* function) {
  *kernel = function;
  return cudaSuccess;
}
unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t, void* stream) {
  configuration = {grid, block, stream};
  return 0;
}
cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, void** stream) {
  *grid = configuration.grid, *block = configuration.block, *shared = 0, *stream = configuration.stream;
  return cudaSuccess;
}
cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void**, size_t, void* stream) {
  return launch(kernel, grid, block, stream);
}
cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void**, size_t, cudaStream_t stream) {
  return launch(kernel, grid, block, stream);
}
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* how, const void* kernel, void**) {
  return launch(kernel, how->gridDim, how->blockDim, how->stream);
}

cudaError_t cudaPeekAtLastError() { return last_error; }
cudaError_t cudaGetLastError() {
  cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}
const char* cudaGetErrorString(cudaError_t error) {
  if (error == cudaErrorMemoryAllocation) return "out of memory";
  return error == cudaErrorInvalidConfiguration ? "invalid configuration argument" : "error on the null GPU";
}
const char* cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }

// Triton launches through the driver. A function's handle is its name.
CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char* name) {
  *function = reinterpret_cast<CUfunction>(strdup(name));
  return CUDA_SUCCESS;
}
CUresult cuLaunchKernel(CUfunction function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                        CUstream stream, void**, void**) {
  null::launched(stream, reinterpret_cast<const char*>(function));
  return CUDA_SUCCESS;
}
CUresult cuLaunchKernelEx(const CUlaunchConfig* how, CUfunction function, void**, void**) {
  null::launched(how->hStream, reinterpret_cast<const char*>(function));
  return CUDA_SUCCESS;
}

}  // extern "C"
