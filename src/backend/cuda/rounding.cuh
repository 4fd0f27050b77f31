#pragma once

#include <cuda_fp8.h>

#include "backend/cuda/warp.cuh"
#include "program/buffer.h"

// Conversions to and from E4M3.
namespace lockstep::cuda {

// Turns the first or second pair of four E4M3 values into bfloat16, exactly; NaN becomes 480.
// Moving the fields into place divides by 2^120, subnormal values too, and a product undoes that.
template <int kPair>
__device__ uint32_t widen_fp8(uint32_t four) {
  constexpr uint32_t kExtendSigns = kPair == 0 ? 0x9180 : 0xb3a2;
  constexpr uint32_t kFields = 0x87f087f0;
  constexpr uint32_t kTwoTo120 = 0x7b807b80;
  uint32_t pair;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(pair) : "r"(four), "n"(kExtendSigns));
  return multiply_bf16(pair << 4 & kFields, kTwoTo120);
}

// Eight values. In bfloat16 they lie so close to their codes that the experts round them back.
__device__ inline uint4 widen_scaled(uint2 codes, float scale) {
  __nv_fp8x4_e4m3 halves[2];
  halves[0].__x = codes.x;
  halves[1].__x = codes.y;
  const auto a = static_cast<float4>(halves[0]);
  const auto b = static_cast<float4>(halves[1]);
  return {pack_bf16(a.x * scale, a.y * scale), pack_bf16(a.z * scale, a.w * scale),
          pack_bf16(b.x * scale, b.y * scale), pack_bf16(b.z * scale, b.w * scale)};
}

// Rounds each product to nearest, and clamps it.
__device__ inline uint2 pack_fp8(const float (&values)[8], float factor = 1) {
  const auto four = [&](const float* of) {
    const float4 scaled{of[0] * factor, of[1] * factor, of[2] * factor, of[3] * factor};
    return __nv_fp8x4_e4m3(scaled).__x;
  };
  return {four(values), four(values + 4)};
}

// The scale of a group of values, as ScaleFormat defines it.
struct GroupScale {
  float scale;
  float inverse;

  // Each aligned run of kLanes is a group, and `largest` is a lane's own. All of `lanes` call it.
  template <int kLanes>
  static __device__ GroupScale of(float largest, ScaleFormat format, unsigned lanes = kWholeWarp) {
    constexpr float kLargestCode = 448;
    largest = fmaxf(largest, 1e-4F);
#pragma unroll
    for (int step = kLanes / 2; step > 0; step /= 2) {
      largest = fmaxf(largest, __shfl_xor_sync(lanes, largest, step));
    }
    const float scale = largest * (1 / kLargestCode);
    if (format == ScaleFormat::kFloat32) return {scale, __fdividef(kLargestCode, largest)};
    // Any bit of the mantissa carries into the exponent.
    const uint32_t power = (__float_as_uint(scale) + 0x7fffffU) & 0x7f800000U;
    return {__uint_as_float(power), __uint_as_float(0x7f000000U - power)};
  }
};

// Rounds a group that kLanes share, and returns its scale. All of `lanes` call it.
template <int kLanes, int kRuns>
__device__ float round_group(const float (&values)[kRuns][8], uint2 (&codes)[kRuns],
                             ScaleFormat format, unsigned lanes = kWholeWarp) {
  float largest = 0;
#pragma unroll
  for (int i = 0; i < 8 * kRuns; ++i) largest = fmaxf(largest, fabsf(values[i / 8][i % 8]));
  const GroupScale group = GroupScale::of<kLanes>(largest, format, lanes);
#pragma unroll
  for (int run = 0; run < kRuns; ++run) codes[run] = pack_fp8(values[run], group.inverse);
  return group.scale;
}

}  // namespace lockstep::cuda
