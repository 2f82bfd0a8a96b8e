// Tiles of e4m3 values, which are widened to 16 bits in shared memory.
//
// A thread copies eight values into the first half of the 16 bytes that they will fill, and widens
// them there once its own copies have landed. So this needs no barrier that a 16-bit tile does not.
#pragma once

#include "common/fp8.h"
#include "cuda/common/async_copy.cuh"

namespace fmhagen::cuda {

// The two values in the low half of a word.
FMHAGEN_DEVICE float2 unpack_e4m3(uint32_t pair) {
#if __CUDA_ARCH__ >= 890
  uint32_t halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(static_cast<uint16_t>(pair)));
  return Fp16::unpack(halves);
#else
  return {E4m3{static_cast<uint8_t>(pair)}.value(), E4m3{static_cast<uint8_t>(pair >> 8)}.value()};
#endif
}

// Exact if `scale` is 1.
template <class T>
FMHAGEN_DEVICE uint4 widen(uint2 values, float scale = 1.0f) {
  const auto pair = [scale](uint32_t word) {
    const float2 both = unpack_e4m3(word);
    return T::pack(both.x * scale, both.y * scale);
  };
  return {pair(values.x), pair(values.x >> 16), pair(values.y), pair(values.y >> 16)};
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
  store_vector(target, {values.x, values.y, 0, 0});
#endif
}

// As gather_tile. The tile is unusable until the same threads have called widen_tile.
template <int Threads, class Tile, class Source>
FMHAGEN_DEVICE void gather_e4m3_tile(Tile& tile, int columns, Source source) {
  for_own_vectors<Threads>(tile, source, [&](uint32_t target, SourceRow row, int column) {
    copy_half_vector(target, static_cast<const E4m3*>(row.data) + column,
                     row.present && column < columns);
  });
}

template <class T, int Threads, class Tile>
FMHAGEN_DEVICE void widen_tile(Tile& tile) {
  const auto no_source = [](int) { return Nothing{}; };
  for_own_vectors<Threads>(tile, no_source, [](uint32_t target, Nothing, int) {
    uint2 values;
    asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];"
                 : "=r"(values.x), "=r"(values.y)
                 : "r"(target)
                 : "memory");
    store_vector(target, widen<T>(values));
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
