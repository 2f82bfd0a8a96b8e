// Transposes a block of e4m3 values for p.v, which needs each channel's keys side by side.
//
// One warp does so in place, so that no shared memory is spent on a second copy. Each panel is a
// square of keys by channels, and its smaller squares change places across the diagonal.
#pragma once

#include "cuda/sm90/wgmma_fp8.cuh"

namespace fmhagen::cuda::sm90 {

// 32 keys by 32 channels in a warp's registers. ldmatrix transposes pairs of channels, and a byte
// permutation parts each pair. Half of the lanes take the odd channel first, so that the 8 rows
// that stmatrix writes together lie in different banks.
class Fp8Square {
 public:
  static constexpr int kSide = kFp8Depth;

  FMHAGEN_DEVICE Fp8Square(uint32_t panel, unsigned lane, int key, int channel)
      : panel_(panel), lane_(lane), key_(key), channel_(channel) {
    const uint32_t first = place(lane, 0);
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      load_matrix_transposed(words_[half],
                             (first ^ (channel + half * kVectorBytes)) + key * kPanelRowBytes);
    }
  }

  FMHAGEN_DEVICE void store_transposed() const {
    constexpr uint32_t kEvenBytes = 0x6420, kOddBytes = 0x7531;
    const unsigned matrix = lane_ / kSwizzleRows, pair = lane_ % kSwizzleRows;
    const uint32_t early = lane_ < kWarpSize / 2 ? kEvenBytes : kOddBytes;
    const uint32_t late = early ^ (kEvenBytes ^ kOddBytes);
    const unsigned own_channel = 2 * pair + (pair / (kSwizzleRows / 2) ^ matrix % 2);
    const uint32_t first = place(own_channel, matrix / 2 * kVectorBytes);
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const uint32_t (&in)[kOperandRegs] = words_[half];
      store_matrix((first ^ key_) + (channel_ + half * kVectorBytes) * kPanelRowBytes,
                   {__byte_perm(in[0], in[1], early), __byte_perm(in[0], in[1], late),
                    __byte_perm(in[2], in[3], early), __byte_perm(in[2], in[3], late)});
    }
  }

 private:
  static constexpr int kHalves = kSide / kVectorBytes;

  // As SwizzledTile::address.
  FMHAGEN_DEVICE uint32_t place(unsigned row, unsigned byte) const {
    return panel_ + row * kPanelRowBytes + (byte ^ row % kSwizzleRows * kVectorBytes);
  }

  const uint32_t panel_;
  const unsigned lane_;
  const int key_;
  const int channel_;
  uint32_t words_[kHalves][kOperandRegs];
};

// The loops stay rolled, for warps that have few registers.
template <class Tile>
FMHAGEN_DEVICE void transpose_panels(Tile& tile) {
  static_assert(Tile::kRows == kFp8PanelSide);
#pragma unroll 1
  for (int column = 0; column < Tile::kColumns; column += kPanelColumns) {
    const uint32_t panel = tile.origin(0, column);
    const unsigned lane = opaque(lane_index());
#pragma unroll 1
    for (int key = 0; key < kFp8PanelSide; key += Fp8Square::kSide) {
      const Fp8Square diagonal(panel, lane, key, key);
      __syncwarp();
      diagonal.store_transposed();
#pragma unroll 1
      for (int channel = 0; channel < key; channel += Fp8Square::kSide) {
        const Fp8Square below(panel, lane, key, channel), above(panel, lane, channel, key);
        __syncwarp();
        below.store_transposed();
        above.store_transposed();
      }
    }
  }
}

}  // namespace fmhagen::cuda::sm90
