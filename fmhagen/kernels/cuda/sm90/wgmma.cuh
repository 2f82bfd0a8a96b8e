// Asynchronous matrix products of a warpgroup, on swizzled tiles and fragments.
#pragma once

#include "cuda/common/swizzled_tile.cuh"
#include "cuda/sm90/wgmma_instruction.cuh"

namespace fmhagen::cuda::sm90 {

constexpr int kSharedMemoryLimit = 227 * 1024;
constexpr int kGroupWarps = 4;
constexpr int kGroupThreads = kGroupWarps * kWarpSize;
constexpr int kGroupRows = kGroupWarps * kFragmentRows;

// As shared_storage(), at an address that the compiler knows. Otherwise it would derive one from
// the block's place in a cluster again and again, which costs the main loops up to 3%.
template <class Storage>
FMHAGEN_DEVICE Storage& fixed_shared_storage() {
  constexpr uint32_t kReservedBytes = 1024;  // by the driver, at the start of shared memory
  if (shared_address(&shared_storage<Storage>()) != kReservedBytes) __trap();
  uint32_t start;
  asm("mov.u32 %0, %1;" : "=r"(start) : "n"(kReservedBytes));
  return *static_cast<Storage*>(__cvta_shared_to_generic(start));
}

// Part of a tile as an operand. The product sums over the tile's columns (q and k in q.k), or, if
// `SumsRows`, over its rows (v in p.v).
template <class Tile, bool SumsRows>
class SharedOperand {
 public:
  static constexpr bool kTransposed = SumsRows;

  FMHAGEN_DEVICE SharedOperand(const Tile& tile, int row, int column)
      : low_(tile.origin(row, column) / kUnit + (Tile::kPanelBytes / kUnit << kPanelStrideShift)) {}

  FMHAGEN_DEVICE uint64_t descriptor(int step) const {
    const int depth = step * kMmaDepth;
    const int bytes = SumsRows ? depth * kPanelRowBytes
                               : depth / kPanelColumns * Tile::kPanelBytes +
                                     depth % kPanelColumns * kElementBytes;
    uint64_t both;
    asm("mov.b64 %0, {%1, %2};" : "=l"(both) : "r"(low_ + bytes / kUnit), "n"(kHigh));
    return both;
  }

 private:
  // The fields of a matrix descriptor, which counts in units of 16 bytes.
  static constexpr uint32_t kUnit = 16;
  static constexpr int kPanelStrideShift = 16;
  static constexpr uint32_t kSwizzle128 = 1u << 30;
  static constexpr uint32_t kHigh = kSwizzle128 | kSwizzleBytes / kUnit;

  uint32_t low_;
};

// `row` is a multiple of 8. `column` is one of 64, or of 16 if the product ends in that panel.
template <class Tile>
FMHAGEN_DEVICE SharedOperand<Tile, false> summing_columns(const Tile& tile, int row = 0,
                                                          int column = 0) {
  return {tile, row, column};
}

template <class Tile>
FMHAGEN_DEVICE SharedOperand<Tile, true> summing_rows(const Tile& tile, int row = 0,
                                                      int column = 0) {
  return {tile, row, column};
}

// Comes before products whose registers were touched by anything but a product.
template <class... Fragments>
FMHAGEN_DEVICE void begin_products(Fragments&... fragments) {
  (pin(fragments), ...);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

FMHAGEN_DEVICE void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all but the last `Pending` commits. Name the results that this makes readable.
template <int Pending, class... Fragments>
FMHAGEN_DEVICE void wait_products(Fragments&... fragments) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
  (pin(fragments), ...);
}

// Starts d = a * b, or d += a * b, summed over `Depth` elements.
template <class T, int Depth, int N, class Tile, bool SumsRows, class B>
FMHAGEN_DEVICE void multiply(Fragment<N>& d, SharedOperand<Tile, SumsRows> a, B b,
                             bool accumulate) {
#pragma unroll
  for (int step = 0; step < Depth / kMmaDepth; ++step) {
    Wgmma<N>::template run<T, SumsRows, B::kTransposed>(d, a.descriptor(step), b.descriptor(step),
                                                        accumulate || step > 0);
  }
}

template <class T, int Depth, int N, class B>
FMHAGEN_DEVICE void multiply(Fragment<N>& d, const PackedFragment<Depth>& a, B b, bool accumulate) {
#pragma unroll
  for (int step = 0; step < Depth / kMmaDepth; ++step) {
    Wgmma<N>::template run<T, B::kTransposed>(d, a.step[step], b.descriptor(step),
                                              accumulate || step > 0);
  }
}

// A block of one producer warpgroup and `Consumers` others moves registers to the consumers.
// Only beside two consumers is there a choice.
template <int Consumers, bool BusyProducer = false>
struct RegisterSplit {
  static_assert(2 <= Consumers && Consumers <= 4);
  static constexpr int kProducer = Consumers > 2 ? 32 : BusyProducer ? 40 : 24;
  static constexpr int kConsumer = Consumers == 4   ? 112
                                   : Consumers == 3 ? 160
                                   : BusyProducer   ? 232
                                                    : 240;

  static FMHAGEN_DEVICE void become_producer() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kProducer));
  }
  static FMHAGEN_DEVICE void become_consumer() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kConsumer));
  }
};

}  // namespace fmhagen::cuda::sm90
