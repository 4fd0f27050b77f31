#pragma once

#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <type_traits>

#include "backend/cuda/rounding.cuh"

// Every FP8 value is exact in both 16-bit types. Float16 takes one instruction for a pair and
// bfloat16 four, so kernels that are short of time multiply in float16.
namespace lockstep::cuda {

using fp8 = __nv_fp8_e4m3;
using f16 = __half;

// The type in which the decode kernels multiply a cache of Values.
template <class Value>
using OperandOf = std::conditional_t<std::is_same_v<Value, fp8>, f16, bf16>;

// The first or the second pair of four FP8 values. In bfloat16, NaN becomes 480.
template <class Operand, int kPair>
__device__ uint32_t widen_pair(uint32_t four) {
  if constexpr (std::is_same_v<Operand, f16>) {
    const auto narrow = static_cast<uint16_t>(four >> 16 * kPair);
    const __half2_raw pair = __nv_cvt_fp8x2_to_halfraw2(narrow, __NV_E4M3);
    return pair.x | uint32_t{pair.y} << 16;
  } else {
    return widen_fp8<kPair>(four);
  }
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
