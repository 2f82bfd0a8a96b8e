// wgmma on e4m3 operands. Tiles and tensor maps count in 16-bit units, so there a column is a pair
// of e4m3 values. Both operands must be contiguous along the sum, for which V has to be transposed.
#pragma once

#include "cuda/sm90/wgmma.cuh"

namespace fmhagen::cuda::sm90 {

constexpr int kFp8Depth = 2 * kMmaDepth;       // the inner dimension of one instruction
constexpr int kFp8PanelSide = kPanelRowBytes;  // a panel of so many keys is square

// A fragment rounded to e4m3, as a left operand. That wants four neighbouring columns in a word,
// but a thread has two pairs, which lie 8 apart. They stay in the thread, and fp8_transpose.cuh
// puts the rows of V into the same order.
template <int Columns>
struct Fp8Fragment {
  PackedFragment<Columns / 2> words;

  FMHAGEN_DEVICE void pack(const Fragment<Columns>& values) {
    constexpr int kNextPair = 2 * kThreadRows;  // of the same row, among a Fragment's values
#pragma unroll
    for (int word = 0; word < words.kSteps * kOperandRegs; ++word) {
      const float* at = values.at + word / kThreadRows * 2 * kNextPair + word % kThreadRows * 2;
      asm("{ .reg .b16 low, high;\n"
          "cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\n"
          "mov.b32 %0, {low, high}; }"
          : "=r"(words.pair(word))
          : "f"(at[0]), "f"(at[1]), "f"(at[kNextPair]), "f"(at[kNextPair + 1]));
    }
  }
};

// As Wgmma, with 32 for 16.
template <int N>
struct WgmmaFp8;

// clang-format off
#define FMHAGEN_DEFINE_WGMMA_FP8(N, I0, I1, I2, I3, I4, I5)                                      \
  template <>                                                                                    \
  struct WgmmaFp8<N> {                                                                           \
    static FMHAGEN_DEVICE void run(Fragment<N>& d, uint64_t a, uint64_t b, bool accumulate) {    \
      FMHAGEN_WGMMA_AS(32, "e4m3", N, I0, "%" #I1 ", %" #I2 ", p, 1, 1", "l"(a), "l"(b));        \
    }                                                                                            \
    static FMHAGEN_DEVICE void run(Fragment<N>& d, const uint32_t (&a)[kOperandRegs],            \
                                   uint64_t b, bool accumulate) {                                \
      FMHAGEN_WGMMA_AS(32, "e4m3", N, I0,                                                        \
                       "{%" #I1 ", %" #I2 ", %" #I3 ", %" #I4 "}, %" #I5 ", p, 1, 1",            \
                       "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));                      \
    }                                                                                            \
  };

FMHAGEN_DEFINE_WGMMA_FP8(64, 32, 33, 34, 35, 36, 37)
FMHAGEN_DEFINE_WGMMA_FP8(128, 64, 65, 66, 67, 68, 69)
// clang-format on

// Starts d = a * b, or d += a * b, summed over `Depth` values.
template <int Depth, int N, class A, class B>
FMHAGEN_DEVICE void multiply_fp8(Fragment<N>& d, SharedOperand<A, false> a,
                                 SharedOperand<B, false> b, bool accumulate) {
#pragma unroll
  for (int step = 0; step < Depth / kFp8Depth; ++step) {
    WgmmaFp8<N>::run(d, a.descriptor(step), b.descriptor(step), accumulate || step > 0);
  }
}

template <int Depth, int N, class B>
FMHAGEN_DEVICE void multiply_fp8(Fragment<N>& d, const Fp8Fragment<Depth>& a,
                                 SharedOperand<B, false> b, bool accumulate) {
#pragma unroll
  for (int step = 0; step < Depth / kFp8Depth; ++step) {
    WgmmaFp8<N>::run(d, a.words.step[step], b.descriptor(step), accumulate || step > 0);
  }
}

}  // namespace fmhagen::cuda::sm90
