// Tiles of e4m3 values, which are widened to 16 bits in shared memory.
//
// Sixteen values land in one of the two vectors that they will fill. The two neighbouring lanes that
// own those vectors widen them once their copies have landed. So this needs no barrier of the block
// that a 16-bit tile does not.
#pragma once

#include "common/fp8.h"
#include "cuda/common/async_copy.cuh"

namespace fmhagen::cuda {

// The two values in the low half of a word, times `scale`. That is exact if `scale` is Nothing.
template <class T, class Scale>
FMHAGEN_DEVICE uint32_t widen_pair(uint32_t pair, Scale scale) {
  constexpr bool kScales = !kIsSame<Scale, Nothing>;
#if __CUDA_ARCH__ >= 890
  uint32_t halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(static_cast<uint16_t>(pair)));
  if (!kScales && !kIsBf16<T>) return halves;
  float2 both = Fp16::unpack(halves);
#else
  float2 both = {E4m3{static_cast<uint8_t>(pair)}.value(),
                 E4m3{static_cast<uint8_t>(pair >> 8)}.value()};
#endif
  if constexpr (kScales) both = {both.x * scale, both.y * scale};
  return T::pack(both.x, both.y);
}

template <class T, class Scale = Nothing>
FMHAGEN_DEVICE uint4 widen(uint2 values, Scale scale = {}) {
  return {widen_pair<T>(values.x, scale), widen_pair<T>(values.x >> 16, scale),
          widen_pair<T>(values.y, scale), widen_pair<T>(values.y >> 16, scale)};
}

// The C interface asks only for multiples of 8 values, which in FP8 are half a vector.
FMHAGEN_INLINE bool has_whole_fp8_vectors(const fmhagen_tensor& tensor) {
  return (tensor.batch_stride | tensor.seq_stride | tensor.head_stride) % kVectorBytes == 0;
}

FMHAGEN_DEVICE uint4 load_vector(uint32_t source) {
  uint4 vector;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(vector.x), "=r"(vector.y), "=r"(vector.z), "=r"(vector.w)
               : "r"(source)
               : "memory");
  return vector;
}

FMHAGEN_DEVICE void store_vector(uint32_t target, uint4 vector) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(target), "r"(vector.x),
               "r"(vector.y), "r"(vector.z), "r"(vector.w)
               : "memory");
}

// As copy_vector, for 8 bytes.
FMHAGEN_DEVICE void copy_half_vector(uint32_t target, const void* source, bool present) {
#if __CUDA_ARCH__ >= 800
  asm volatile(
      "{ .reg .pred absent; setp.eq.u32 absent, %2, 0;\n"
      "cp.async.ca.shared.global.L2::128B [%0], [%1], 8, absent; }" ::"r"(target),
      "l"(source), "r"(uint32_t{present})
      : "memory");
#else
  const uint2 values = present ? *static_cast<const uint2*>(source) : uint2{};
  asm volatile("st.shared.v2.b32 [%0], {%1, %2};" ::"r"(target), "r"(values.x), "r"(values.y)
               : "memory");
#endif
}

// Where the eight values for the vector at `target` land. Even lanes lend their vectors in even
// panels and odd lanes in odd ones, so that both kinds of access meet no bank twice.
FMHAGEN_DEVICE uint32_t landing_place(uint32_t target, unsigned column) {
  const unsigned half = threadIdx.x % 2, lender = column / kPanelColumns % 2;
  return (target ^ (half ^ lender) * kVectorBytes) + half * (kVectorBytes / 2);
}

// As gather_tile. The tile is unusable until the same warps have called widen_tile.
template <int Threads, class Tile, class Source>
FMHAGEN_DEVICE void gather_e4m3_tile(Tile& tile, int columns, Source source) {
  for_own_vectors<Threads>(tile, source, [&](uint32_t target, SourceRow row, int column) {
    copy_half_vector(landing_place(target, column), static_cast<const E4m3*>(row.data) + column,
                     row.present && column < columns);
  });
}

// The same with half as many copies, which bypass L1, where `columns` and the rows' addresses are
// multiples of 16. An odd lane copies for the panel after its even neighbour's.
template <int Threads, class Tile, class Source>
FMHAGEN_DEVICE void gather_aligned_e4m3_tile(Tile& tile, int columns, Source source) {
  const unsigned odd = threadIdx.x % 2;
  for_own_vectors<Threads>(tile, source, [&](uint32_t target, SourceRow row, unsigned column) {
    const unsigned panel = column / kPanelColumns;
    if (panel % 2 == 1 || panel + odd >= Tile::kPanels) return;
    const int first = column + odd * (kPanelColumns - kVectorElements);
    copy_vector(target + odd * Tile::kPanelBytes, static_cast<const E4m3*>(row.data) + first,
                row.present && first < columns);
  });
}

template <class T, int Threads, class Tile>
FMHAGEN_DEVICE void widen_tile(Tile& tile) {
  const auto no_source = [](int) { return Nothing{}; };
  uint2 values[ceil_div(Tile::kRows, Threads / kCopyLanes) * Tile::kPanels];
  int loaded = 0, stored = 0;
  __syncwarp();
  for_own_vectors<Threads>(tile, no_source, [&](uint32_t target, Nothing, int column) {
    uint2& own = values[loaded++];
    asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];"
                 : "=r"(own.x), "=r"(own.y)
                 : "r"(landing_place(target, column))
                 : "memory");
  });
  __syncwarp();
  for_own_vectors<Threads>(tile, no_source, [&](uint32_t target, Nothing, int) {
    store_vector(target, widen<T>(values[stored++]));
  });
}

// From a tile with two values in each column. A lane takes whole rows, so no bank is hit twice.
template <class T, class Narrow, class Wide>
FMHAGEN_DEVICE void widen_as_warp(const Narrow& source, Wide& target) {
  static_assert(Wide::kRows % kWarpSize == 0 && Wide::kColumns == 2 * Narrow::kColumns);
  const unsigned lane = opaque(lane_index());
#pragma unroll 1
  for (unsigned row = lane; row < Wide::kRows; row += kWarpSize) {
    uint4 next = load_vector(source.address(row, 0));
#pragma unroll
    for (int column = 0; column < Narrow::kColumns; column += kVectorElements) {
      const uint4 values = next;
      if (column + kVectorElements < Narrow::kColumns) {
        next = load_vector(source.address(row, column + kVectorElements));
      }
      store_vector(target.address(row, 2 * column), widen<T>({values.x, values.y}));
      store_vector(target.address(row, 2 * column + kVectorElements),
                   widen<T>({values.z, values.w}));
    }
  }
  __syncwarp();
}

}  // namespace fmhagen::cuda
