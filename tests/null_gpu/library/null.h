// What the stand-ins for the CUDA runtime, the driver, cuBLAS and NCCL share.
#pragma once
#include <cstddef>
#include <functional>

namespace null {

int setting(const char* name, int otherwise);  // A number from the environment.
long new_handle();
void trace(const char* format, ...) __attribute__((format(printf, 1, 2)));

// Whether other ranks exist. Without them collectives move nothing, and large copies are left out.
inline bool computes() {
  static const bool value = setting("NULL_GPU_COMPUTES", 1);
  return value;
}

// A transfer stays on its stream, with its output unwritten, until something that follows it needs it.
// `try_finish` returns false while a peer's data has not come.
void enqueue(void* stream, std::function<bool()> try_finish);
void finish(void* stream);
void launched(void* stream, const char* name, double flops = 0);

enum Stall { running, hung, peer_dead, assert_failed };
Stall stall();

bool reserve_memory(size_t bytes);  // False if the device is full.
void release_memory(size_t bytes);
size_t free_memory();
size_t total_memory();

}  // namespace null
