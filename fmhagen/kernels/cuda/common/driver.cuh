// Functions of the CUDA driver. They are looked up at run time, so that a module links and loads on
// a machine without a driver.
#pragma once

#include <cuda_runtime.h>

namespace fmhagen::cuda {

// The function as CUDA 12.0 declares it, or null.
template <class Function>
Function* driver_function(const char* name) {
  void* address = nullptr;
#if CUDART_VERSION >= 12050
  constexpr int kCuda12 = 12000;
  cudaGetDriverEntryPointByVersion(name, &address, kCuda12, cudaEnableDefault);
#else
  cudaGetDriverEntryPoint(name, &address, cudaEnableDefault);
#endif
  return reinterpret_cast<Function*>(address);
}

// A CUcontext.
using Context = void*;

// Null in a thread that has none.
inline Context current_context() {
  static const auto get = driver_function<int(Context*)>("cuCtxGetCurrent");
  Context context = nullptr;
  if (get) get(&context);
  return context;
}

constexpr unsigned long long kUnknownContext = ~0ull;

// Unlike a context's handle, its id is not used again after a reset of the device.
inline unsigned long long current_context_id() {
  static const auto get = driver_function<int(Context, unsigned long long*)>("cuCtxGetId");
  unsigned long long id;
  return get && get(nullptr, &id) == 0 ? id : kUnknownContext;
}

inline void set_current_context(Context context) {
  static const auto set = driver_function<int(Context)>("cuCtxSetCurrent");
  if (set) set(context);
}

}  // namespace fmhagen::cuda
