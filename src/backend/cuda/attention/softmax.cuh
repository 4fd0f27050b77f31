#pragma once

#include <cmath>
#include <numbers>

#include "backend/cuda/attention/fp8.cuh"

// Softmax over keys that arrive tile by tile, for the 16 query rows of a warp. Arrays [blocks][4]
// are the sums of mma_16x8x16, side by side, so a lane holds parts of two rows: its "halves".
namespace lockstep::cuda {

// Scores are scaled so that the exponentials are powers of two.
constexpr float base2_scale(float softmax_scale) {
  return softmax_scale * std::numbers::log2e_v<float>;
}

__device__ inline float power_of_two(float exponent) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return power;
}

// A score without weight beside any real one. Unlike minus infinity it lets a row see no key at
// all, and as a power of two it is scaled exactly.
inline constexpr float kFaintScore = -0x1p60F;

// Leaves the lane's two rows their first `visible` keys.
template <int kBlocks>
__device__ void hide_keys(float (&scores)[kBlocks][4], int upper_visible, int lower_visible,
                          float hidden = -INFINITY) {
  const int first_key = threadIdx.x % 4 * 2;
  const int visible[] = {upper_visible - first_key, lower_visible - first_key};
#pragma unroll
  for (int block = 0; block < kBlocks; ++block) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (8 * block + i % 2 >= visible[i / 2]) scores[block][i] = hidden;
    }
  }
}

// Rounds weights to left operands, one for each 16 keys.
template <class Operand = bf16, int kBlocks>
__device__ void pack_weights(const float (&weights)[kBlocks][4],
                             uint32_t (&operands)[kBlocks / 2][4]) {
#pragma unroll
  for (int block = 0; block < kBlocks; ++block) {
    operands[block / 2][block % 2 * 2] = pack_as<Operand>(weights[block][0], weights[block][1]);
    operands[block / 2][block % 2 * 2 + 1] = pack_as<Operand>(weights[block][2], weights[block][3]);
  }
}

template <int kBlocks>
__device__ void scale_rows(float (&sums)[kBlocks][4], const float (&factors)[2]) {
#pragma unroll
  for (int i = 0; i < 4 * kBlocks; ++i) sums[i / 4][i % 4] *= factors[i % 4 / 2];
}

template <int kCols>
struct RunningSoftmax {
  float out[kCols / 8][4] = {};  // The weighted sum of the values so far.
  float top[2] = {-INFINITY, -INFINITY};
  float total[2] = {};  // This lane's share.
  float decay[2] = {};  // What `out` has yet to be multiplied by.

  // Turns scores into weights. Call rescale() before adding their values to `out`. Every row must
  // have seen a key by the end of this. Weights may reach 2^kSlack, which makes most decays 1.
  template <int kSlack = 0, int kBlocks>
  __device__ void weigh(float (&scores)[kBlocks][4], float scale) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float best = -INFINITY;
#pragma unroll
      for (auto& block : scores) best = fmaxf(best, fmaxf(block[2 * half], block[2 * half + 1]));
      best = fmaxf(top[half], warp_max<4>(best) * scale);
      if (kSlack > 0 && best <= top[half] + kSlack) best = top[half];
      decay[half] = power_of_two(top[half] - best);
      top[half] = best;
      total[half] *= decay[half];
#pragma unroll
      for (auto& block : scores) {
        block[2 * half] = power_of_two(block[2 * half] * scale - best);
        block[2 * half + 1] = power_of_two(block[2 * half + 1] * scale - best);
        total[half] += block[2 * half] + block[2 * half + 1];
      }
    }
  }

  __device__ void rescale() { scale_rows(out, decay); }

  // Makes `out` the attention over the keys so far, and `top` the log2 of their weight.
  __device__ void normalise() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = warp_sum<4>(total[half]);
      decay[half] = __fdividef(1, sum);
      top[half] += __log2f(sum);
    }
    rescale();
  }
};

}  // namespace lockstep::cuda
