// Holds some multiprocessors, as a collective on another stream does in training. For held.py.
#include <cuda_runtime.h>
#include <stdint.h>

// Leaves no room for a second block, or for a block of an attention kernel.
constexpr int kSharedBytes = 200 * 1024;
constexpr unsigned kPollNanoseconds = 500000;
// A kernel that cannot finish without every multiprocessor must not hang the run.
constexpr int64_t kMostCycles = 4000000000;

__device__ volatile int32_t released;

// `flags` is pinned host memory. Block i sets flags[i], and the host sets flags[blocks] to release
// them. Only the first block reads that: if all did, other kernels would run a tenth slower.
__global__ void hold_kernel(volatile int32_t* flags, int32_t round) {
  const int64_t start = clock64();
  flags[blockIdx.x] = 1;
  __threadfence_system();
  while (released != round && clock64() - start < kMostCycles) {
    if (blockIdx.x == 0 && flags[gridDim.x]) released = round;
    __nanosleep(kPollNanoseconds);
  }
}

extern "C" int hold(int32_t* flags, int blocks, cudaStream_t stream) {
  static int32_t round = 0;
  cudaFuncSetAttribute(hold_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes);
  hold_kernel<<<blocks, 1, kSharedBytes, stream>>>(flags, ++round);
  return cudaGetLastError();
}
