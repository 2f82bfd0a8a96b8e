// The mma.sync instruction.
#pragma once

#include "cuda/common/fragment.cuh"

namespace fmhagen::cuda {

constexpr int kMmaColumns = 8;
constexpr int kMmaValues = 4;  // of the result, in each thread

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
constexpr bool kIsTuring = true;
#else
constexpr bool kIsTuring = false;
#endif

// sum (16 x 8) += left (16 x 16) times right (16 x 8).
template <class T>
FMHAGEN_DEVICE void mma(float* sum, const uint32_t (&left)[kOperandRegs], uint32_t right_low,
                        uint32_t right_high) {
  if constexpr (kIsTuring) {
    // Turing's instruction is half as deep. Its operands are the two halves of the later one's.
    static_assert(!(kIsTuring && kIsBf16<T>), "bf16 needs sm80 or later");
    const auto half = [&](uint32_t upper_rows, uint32_t lower_rows, uint32_t right) {
      asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
          "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
          : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
          : "r"(upper_rows), "r"(lower_rows), "r"(right));
    };
    half(left[0], left[1], right_low);
    half(left[2], left[3], right_high);
  } else {
#define FMHAGEN_MMA(type)                                               \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type            \
      ".f32 "                                                           \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])          \
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right_low), "r"(right_high))
    if constexpr (kIsBf16<T>) {
      FMHAGEN_MMA("bf16");
    } else {
      FMHAGEN_MMA("f16");
    }
#undef FMHAGEN_MMA
  }
}

}  // namespace fmhagen::cuda
