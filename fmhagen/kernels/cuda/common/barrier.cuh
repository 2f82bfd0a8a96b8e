// Shared-memory barriers and the producer-consumer rings built on them (sm90 and later).
#pragma once

#include "cuda/common/warp.cuh"

namespace fmhagen::cuda {

class Barrier {
 public:
  FMHAGEN_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals)
                 : "memory");
  }

  FMHAGEN_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  // Arrives, and holds the phase open until TMA has also delivered this many bytes.
  FMHAGEN_DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  // Arrives once all the cp.async copies that this thread has started have landed.
  FMHAGEN_DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address())
                 : "memory");
  }

  // Returns once the phase of this parity is over. On a new barrier, parity 1 is over already.
  FMHAGEN_DEVICE void wait(int parity) {
    asm volatile(
        "{ .reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again; }" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

  // As wait(), but it gives up after about so long. True if the phase is over.
  FMHAGEN_DEVICE bool ends_within(int parity, int nanoseconds) {
    int over;
    asm volatile(
        "{ .reg .pred done;\n"
        "mbarrier.try_wait.parity.shared::cta.b64 done, [%1], %2, %3;\n"
        "selp.b32 %0, 1, 0, done; }"
        : "=r"(over)
        : "r"(address()), "r"(parity), "r"(nanoseconds)
        : "memory");
    return over;
  }

  FMHAGEN_DEVICE bool is_over(int parity) {
    int over;
    asm volatile(
        "{ .reg .pred done;\n"
        "mbarrier.test_wait.parity.shared::cta.b64 done, [%1], %2;\n"
        "selp.b32 %0, 1, 0, done; }"
        : "=r"(over)
        : "r"(address()), "r"(parity)
        : "memory");
    return over;
  }

  FMHAGEN_DEVICE uint32_t address() const { return shared_address(&state_); }

 private:
  uint64_t state_;
};

// Orders this thread's ordinary shared-memory writes, a barrier's init included, before what TMA
// or the tensor cores do next.
FMHAGEN_DEVICE void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// The same for global memory. Either fence also covers the writes of other threads that this one
// has waited for.
FMHAGEN_DEVICE void fence_async_proxy_global() {
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

// A circular pipeline of `Stages` buffers, each with a full and an empty barrier. The producer and
// the consumers each count their steps from 0, and step n uses buffer n % Stages.
template <int Stages>
class Ring {
 public:
  static FMHAGEN_DEVICE int stage(uint32_t step) { return step % Stages; }

  FMHAGEN_DEVICE void init(int producers, int consumers) {
#pragma unroll
    for (int i = 0; i < Stages; ++i) {
      full_[i].init(producers);
      empty_[i].init(consumers);
    }
  }

  // Producer: waits for the step's buffer, and gives the barrier that announces it filled.
  FMHAGEN_DEVICE Barrier& acquire(uint32_t step) {
    empty_[stage(step)].wait(phase(step) ^ 1);
    return full_[stage(step)];
  }

  FMHAGEN_DEVICE void wait(uint32_t step) { full_[stage(step)].wait(phase(step)); }

  FMHAGEN_DEVICE void release(uint32_t step) { empty_[stage(step)].arrive(); }

  // For rings that count warps as consumers. Where threads both write and read a buffer, a ring
  // counts threads instead, which is the only order that racecheck can follow.
  FMHAGEN_DEVICE void release_as_warp(uint32_t step) {
    if (elect_one()) release(step);
  }

 private:
  static FMHAGEN_DEVICE int phase(uint32_t step) { return step / Stages % 2; }

  Barrier full_[Stages];
  Barrier empty_[Stages];
};

}  // namespace fmhagen::cuda
