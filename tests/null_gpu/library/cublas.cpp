// cuBLAS. A product is a launch that the trace knows the size of. Arguments that are not needed are left out.
#include <cmath>
#include <cstring>

#include "null.h"

namespace {

thread_local void* stream = nullptr;

int product(int m, int n, int k) {
  null::launched(stream, "cublas", 2.0 * m * n * k);
  return 0;
}

}  // namespace

extern "C" {

int cublasCreate_v2(long* handle) {
  *handle = null::new_handle();
  return 0;
}
int cublasSetStream_v2(void*, void* chosen) {
  stream = chosen;
  return 0;
}
int cublasGemmEx(void*, int, int, int m, int n, int k) { return product(m, n, k); }
int cublasSgemm_v2(void*, int, int, int m, int n, int k) { return product(m, n, k); }
int cublasGemmStridedBatchedEx(void*, int, int, int m, int n, int k) { return product(m, n, k); }
int cublasSgemmStridedBatched(void*, int, int, int m, int n, int k) { return product(m, n, k); }
int cublasSgemv_v2(void*, int, int m, int n) { return product(m, n, 1); }

size_t cublasLtGetVersion() { return 130101; }
int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void* result, int* found) {
  memset(result, 0, 96);  // sizeof(cublasLtMatmulHeuristicResult_t)
  *found = 1;
  return 0;
}
int cublasLtMatmul(void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*,
                   size_t, void* on) {
  null::launched(on, "cublasLt", INFINITY);  // Its sizes are in descriptors. It serves layers, so it is large.
  return 0;
}

}  // extern "C"
