// Host side of a launch: the right device, its size, and errors as a Status.
#pragma once

#include "common/status.h"
#include "cuda/common/driver.cuh"
#include "fmhagen_args.h"

namespace fmhagen::cuda {

inline Status check(cudaError_t error) {
  return error == cudaSuccess ? Status{} : Status{Code::device_error, cudaGetErrorString(error)};
}

inline cudaStream_t stream_of(const fmhagen_device& device) {
  return static_cast<cudaStream_t>(device.stream);
}

// Makes the call's device current until the scope ends. An instance opens one before anything else.
// If the caller has a context on that device, such as a green one, the call runs in it.
class DeviceScope {
 public:
  explicit DeviceScope(const fmhagen_device& device) : callers_context_(current_context()) {
    error_ = cudaGetDevice(&callers_device_);
    other_device_ = callers_device_ != device.index;
    if (error_ == cudaSuccess && (other_device_ || !callers_context_)) {
      error_ = cudaSetDevice(device.index);
    }
    if (error_ == cudaSuccess) {
      error_ =
          cudaDeviceGetAttribute(&multiprocessors_, cudaDevAttrMultiProcessorCount, device.index);
    }
  }
  ~DeviceScope() {
    if (other_device_) set_current_context(callers_context_);
  }
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

  Status status() const { return check(error_); }
  int multiprocessors() const { return multiprocessors_; }

 private:
  Context callers_context_;
  int callers_device_ = 0;
  bool other_device_;
  int multiprocessors_ = 0;
  cudaError_t error_;
};

// Grids are one-dimensional, because only the first dimension reaches past 65,535.
struct Grid {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
};

// Programmatic dependent launch: from sm90 on, a kernel's blocks may start before the stream's
// previous kernel ends. So every kernel calls this before it touches global memory.
__device__ __forceinline__ void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ __forceinline__ void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Whether the code that this device runs has the wait. The device's own architecture does not tell:
// an H100 also runs PTX that was compiled for sm80.
template <auto kKernel>
Status waits_for_previous_kernel(int device, bool& waits) {
  constexpr int kFirstArchWithWait = 90;
  thread_local int known_device = -1;
  thread_local bool known_answer = false;
  if (device != known_device) {
    cudaFuncAttributes attributes;
    FMHAGEN_TRY(check(cudaFuncGetAttributes(&attributes, kKernel)));
    known_answer = attributes.ptxVersion >= kFirstArchWithWait;
    known_device = device;
  }
  waits = known_answer;
  return {};
}

// Lets a kernel have more shared memory than the default limit, which lasts as long as the context.
// `bytes` is the same in all of a kernel's launches.
template <auto kKernel>
Status reserve_shared_memory(int bytes) {
  thread_local unsigned long long reserved_in = kUnknownContext;
  const unsigned long long context = current_context_id();
  if (context != kUnknownContext && context == reserved_in) return {};
  const cudaError_t error =
      cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
  if (error == cudaSuccess) reserved_in = context;
  if (error != cudaErrorInvalidValue) return check(error);
  return {Code::device_error,
          "this GPU has less shared memory than the instance was built for; build on this machine "
          "without --targets, or give its size with -D generic_smem_kb"};
}

// A kernel, and whatever template launches it, must be static unless its Config names the instance.
// Otherwise the linker would keep one target's copy for all the targets of a module.
template <auto kKernel, class Params>
Status launch(const Grid& grid, const fmhagen_device& device, const Params& params) {
  constexpr int kDefaultSharedLimit = 48 * 1024;
  if (grid.blocks == 0) return {};
  FMHAGEN_TRY(require(grid.blocks <= INT32_MAX, "the call needs more than 2^31 thread blocks"));
  if (grid.shared_bytes > kDefaultSharedLimit) {
    FMHAGEN_TRY(reserve_shared_memory<kKernel>(grid.shared_bytes));
  }
  bool starts_early = false;
  FMHAGEN_TRY(waits_for_previous_kernel<kKernel>(device.index, starts_early));
  cudaLaunchAttribute early_start = {};
  early_start.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early_start.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(static_cast<unsigned>(grid.blocks));
  config.blockDim = dim3(grid.threads);
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = stream_of(device);
  config.attrs = &early_start;
  config.numAttrs = starts_early ? 1 : 0;
  return check(cudaLaunchKernelEx(&config, kKernel, params));
}

}  // namespace fmhagen::cuda
