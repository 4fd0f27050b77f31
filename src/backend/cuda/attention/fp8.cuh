#pragma once

#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <type_traits>

#include "backend/cuda/rounding.cuh"

// How attention multiplies an FP8 cache: it widens the values to 16 bits and applies their scales,
// which are powers of two, so that nothing is rounded again.
namespace lockstep::cuda {

using fp8 = __nv_fp8_e4m3;
using f16 = __half;

inline constexpr int kCacheScaleCols = 128;  // A latent has a scale for each so many columns.

// The type in which the decode kernels multiply latents that are cached as Values. Widening a pair
// takes two instructions in float16 and five in bfloat16. Float16's range is enough because a
// latent comes from a norm: it stays under 65,504 unless one of the norm's weights exceeds 2,894.
template <class Value>
using LatentOperand = std::conditional_t<std::is_same_v<Value, fp8>, f16, bf16>;

// The first or the second pair of four FP8 values, in float16.
__device__ inline uint32_t pair_to_f16(uint32_t four, int pair) {
  const auto narrow = static_cast<uint16_t>(four >> 16 * pair);
  const __half2_raw raw = __nv_cvt_fp8x2_to_halfraw2(narrow, __NV_E4M3);
  return raw.x | uint32_t{raw.y} << 16;
}

// Of two pairs.
__device__ inline uint32_t multiply_f16(uint32_t a, uint32_t b) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// Such a pair as Operands, times a pair of scales from pack_as().
template <class Operand, int kPair>
__device__ uint32_t widen_pair(uint32_t four, uint32_t scales) {
  if constexpr (std::is_same_v<Operand, f16>) {
    return multiply_f16(pair_to_f16(four, kPair), scales);
  } else {
    return multiply_bf16(widen_fp8<kPair>(four), scales);
  }
}

// mma_16x8x16 in either type.
template <class Operand>
__device__ void mma_as(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  if constexpr (std::is_same_v<Operand, bf16>) {
    mma_16x8x16(sums, a, b0, b1);
  } else {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  }
}

__device__ inline float load_shared_float(uint32_t address) {
  float value;
  asm volatile("ld.shared.f32 %0, [%1];" : "=f"(value) : "r"(address) : "memory");
  return value;
}

// `low` comes first in memory.
template <class Operand>
__device__ uint32_t pack_as(float low, float high) {
  if constexpr (std::is_same_v<Operand, f16>) {
    uint32_t pair;
    asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  } else {
    return pack_bf16(low, high);
  }
}

// Converts a left operand from bfloat16.
template <class Operand>
__device__ void convert_operand(uint32_t (&a)[4]) {
  if constexpr (!std::is_same_v<Operand, bf16>) {
#pragma unroll
    for (uint32_t& word : a) {
      const float2 pair = unpack_bf16(word);
      word = pack_as<Operand>(pair.x, pair.y);
    }
  }
}

}  // namespace lockstep::cuda
