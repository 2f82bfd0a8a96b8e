// Calls two targets' append instances on a pretended H100, and prints how each was launched. Then
// it reserves shared memory in several contexts. The linker's --wrap sends CUDA's functions here.
#include <cuda_runtime.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/status.h"
#include "cuda/common/launch.cuh"
#include "fmhagen_args.h"

fmhagen::Status fwd_appendkv_sm80_bf16(const fmhagen_fwd_appendkv_args&);
fmhagen::Status fwd_appendkv_sm90_bf16(const fmhagen_fwd_appendkv_args&);

static int ptx_version;  // of the code that the driver would run
static void* context;

static unsigned long long context_id;

static int get_context(void** current) { return *current = context, 0; }
static int get_context_id(void*, unsigned long long* id) { return *id = context_id, !context; }
static __global__ void large_kernel() {}

extern "C" {
cudaError_t __wrap_cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
cudaError_t __wrap_cudaSetDevice(int) { return puts("set_device"), cudaSuccess; }
cudaError_t __wrap_cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) {
  return *value = 132, cudaSuccess;
}
cudaError_t __wrap_cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  return attributes->ptxVersion = ptx_version, cudaSuccess;
}
cudaError_t __wrap_cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) {
  return printf("reserve %llu\n", context_id), cudaSuccess;
}
cudaError_t __wrap_cudaGetDriverEntryPoint(const char* name, void** function) {
  *function = strcmp(name, "cuCtxGetCurrent") ? nullptr : reinterpret_cast<void*>(get_context);
  if (!strcmp(name, "cuCtxGetId")) *function = reinterpret_cast<void*>(get_context_id);
  return cudaSuccess;
}
cudaError_t __wrap_cudaGetDriverEntryPointByVersion(const char* name, void** function) {
  return __wrap_cudaGetDriverEntryPoint(name, function);
}
cudaError_t __wrap_cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel) {
  return printf("launch %p %s\n", kernel, config->numAttrs ? "early" : "in_order"), cudaSuccess;
}
}

int main(int, char** argv) {
  context = atoi(argv[1]) ? &context : nullptr;
  fmhagen_fwd_appendkv_args args = {};
  args.device.arch = 90;
  args.shape.batch = args.seqlen_new = 1;
  ptx_version = 80;
  if (!fwd_appendkv_sm80_bf16(args).ok()) return 1;
  ptx_version = 90;
  if (!fwd_appendkv_sm90_bf16(args).ok()) return 1;
  for (int call = 0; call < 4; ++call) {
    context_id = call / 2;
    if (!fmhagen::cuda::reserve_shared_memory<large_kernel>(1 << 16).ok()) return 1;
  }
}
