// Tiles of e4m3 values, which are widened to 16 bits in shared memory.
//
// The values for two panels of a row land side by side in the first of them. They must stay
// together: cp.async fetches a sector of L2 twice if its halves go to places apart. The lanes that
// copied a row then widen it, so this needs no barrier of the block that a 16-bit tile does not.
#pragma once

#include "common/fp8.h"
#include "cuda/common/async_copy.cuh"

namespace fmhagen::cuda {

// The two values in one half of a word, times `scale`. That is exact if `scale` is Nothing.
template <class T, int kHalf, class Scale>
FMHAGEN_DEVICE uint32_t widen_pair(uint32_t word, Scale scale) {
  constexpr bool kScales = !kIsSame<Scale, Nothing>;
  uint16_t pairs[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(pairs[0]), "=h"(pairs[1]) : "r"(word));
#if __CUDA_ARCH__ >= 890
  uint32_t halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pairs[kHalf]));
  if (!kScales && !kIsBf16<T>) return halves;
  float2 both = Fp16::unpack(halves);
#else
  float2 both = {E4m3{static_cast<uint8_t>(pairs[kHalf])}.value(),
                 E4m3{static_cast<uint8_t>(pairs[kHalf] >> 8)}.value()};
#endif
  if constexpr (kScales) both = {both.x * scale, both.y * scale};
  return T::pack(both.x, both.y);
}

template <class T, class Scale = Nothing>
FMHAGEN_DEVICE uint4 widen(uint2 values, Scale scale = {}) {
  return {widen_pair<T, 0>(values.x, scale), widen_pair<T, 1>(values.x, scale),
          widen_pair<T, 0>(values.y, scale), widen_pair<T, 1>(values.y, scale)};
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

FMHAGEN_DEVICE uint2 load_half_vector(uint32_t source) {
  uint2 half;
  asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];"
               : "=r"(half.x), "=r"(half.y)
               : "r"(source)
               : "memory");
  return half;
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

// Where the value for a column lands. In odd rows the two panels' values change places, so that two
// rows are read without a bank conflict.
template <class Tile>
FMHAGEN_DEVICE uint32_t landing_place(const Tile& tile, unsigned row, unsigned column) {
  const unsigned byte = column % kPanelRowBytes;
  return tile.origin(row, column - byte) + (byte ^ row % 2 * kPanelColumns);
}

// Calls visit(row, its SourceRow, column) for runs of `Run` columns, on the rows that
// for_own_vectors gives this thread.
template <int Threads, int Run, class Tile, class Source, class Visit>
FMHAGEN_DEVICE void for_own_runs(Source source, Visit visit) {
  constexpr int kPassRows = Threads / kCopyLanes;
  const unsigned first_row = threadIdx.x / kCopyLanes,
                 first_column = threadIdx.x % kCopyLanes * Run;
#pragma unroll
  for (int pass = 0; pass < Tile::kRows; pass += kPassRows) {
    if (pass + kPassRows > Tile::kRows && pass + first_row >= Tile::kRows) break;
    const auto row = source(pass + first_row);
#pragma unroll
    for (int column = 0; column < Tile::kColumns; column += kCopyLanes * Run) {
      visit(pass + first_row, row, column + first_column);
    }
  }
}

// As gather_tile, in copies of `Run` values: 8, or 16 where `columns` and the rows' addresses are
// multiples of that. The tile is unusable until the same warps have called widen_tile.
template <int Threads, int Run, class Tile, class Source>
FMHAGEN_DEVICE void gather_e4m3_tile(Tile& tile, int columns, Source source) {
  for_own_runs<Threads, Run, Tile>(source, [&](unsigned row, SourceRow from, int column) {
    const uint32_t target = landing_place(tile, row, column);
    const E4m3* values = static_cast<const E4m3*>(from.data) + column;
    const bool present = from.present && column < columns;
    if constexpr (Run == kVectorBytes) {
      copy_vector(target, values, present);
    } else {
      copy_half_vector(target, values, present);
    }
  });
}

template <class T, int Threads, class Tile>
FMHAGEN_DEVICE void widen_tile(Tile& tile) {
  const auto no_source = [](int) { return Nothing{}; };
  uint2 values[ceil_div(Tile::kRows, Threads / kCopyLanes) * Tile::kPanels];
  int loaded = 0, stored = 0;
  __syncwarp();
  for_own_runs<Threads, kVectorElements, Tile>(no_source, [&](unsigned row, Nothing, int column) {
    values[loaded++] = load_half_vector(landing_place(tile, row, column));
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
