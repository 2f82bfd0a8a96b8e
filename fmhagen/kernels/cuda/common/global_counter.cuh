// Counters in global memory by which thread blocks order their work. What a thread wrote before it
// released a counter, another can read once it has acquired the new value.
#pragma once

#include "cuda/common/warp.cuh"

namespace fmhagen::cuda {

FMHAGEN_DEVICE int load_acquiring(const int* counter) {
  int value;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  return value;
}

// Raises the counter to at least `value`, and returns what it was.
FMHAGEN_DEVICE int raise_acquiring(int* counter, int value) {
  asm volatile("atom.acquire.gpu.global.max.s32 %0, [%1], %0;"
               : "+r"(value)
               : "l"(counter)
               : "memory");
  return value;
}

FMHAGEN_DEVICE void increment_releasing(int* counter) {
  asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(counter) : "memory");
}

}  // namespace fmhagen::cuda
