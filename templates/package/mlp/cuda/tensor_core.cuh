// One tensor-core step of a warp: sums (16 x 8) += a (16 x 16) * b (16 x 8).
//
// With g = lane / 4 and t = lane % 4, a lane gives the same four positions along k of a's rows g
// (`upper`) and g + 8 (`lower`), and of b's column g. It gets columns 2t and 2t + 1 of row g, then
// of row g + 8.
#pragma once

#include <type_traits>

#include "formats.cuh"

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
#error "The projection kernels need compute capability 8.0 or later."
#endif

#define MMA(type)                                                           \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32" \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"    \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])          \
      : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "r"(b.x), "r"(b.y))

template <typename Pair>
DEVICE void multiply_add(Floats<4>& sums, uint2 upper, uint2 lower, uint2 b) {
  if constexpr (std::is_same_v<Pair, __half2>) {
    MMA("f16");
  } else {
    MMA("bf16");
  }
}

#undef MMA
