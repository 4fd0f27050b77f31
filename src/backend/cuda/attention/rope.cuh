#pragma once

#include <numbers>

#include "backend/cuda/attention/plane.cuh"

namespace lockstep::cuda {

// op::Rope with its buffer resolved.
struct Rope {
  const float* frequencies;
  float scale;
  bool adjacent_pairs;

  Rope(const Context& context, const op::Rope& rope)
      : frequencies(context.data<float>(rope.frequencies)),
        scale(rope.scale),
        adjacent_pairs(rope.adjacent_pairs) {}

  // The cosine and sine of a pair, within 1e-6. Whole turns come off the angle in two terms, which
  // takes a few instructions where sincosf() takes hundreds.
  __device__ float2 turn_of(int pair, int position) const {
    constexpr double kTurn = 2 * std::numbers::pi;
    constexpr auto kRoundedTurn = static_cast<float>(kTurn);
    const float angle = __fmul_rn(static_cast<float>(position), frequencies[pair]);
    const float turns = rintf(angle * (1 / kRoundedTurn));
    const float rest = fmaf(turns, -kRoundedTurn, angle);
    float sine;
    float cosine;
    __sincosf(fmaf(turns, static_cast<float>(kRoundedTurn - kTurn), rest), &sine, &cosine);
    return {cosine * scale, sine * scale};
  }

  // The whole block computes those of all pairs, into shared memory.
  template <int kPairs>
  __device__ void tabulate(float2 (&turns)[kPairs], int position) const {
    if (threadIdx.x < kPairs) turns[threadIdx.x] = turn_of(threadIdx.x, position);
    __syncthreads();
  }

  static __device__ void turn(float& x, float& y, float2 by) {
    const float turned_x = x * by.x - y * by.y;
    y = y * by.x + x * by.y;
    x = turned_x;
  }
  static __device__ void turn_back(float& x, float& y, float2 by) { turn(x, y, {by.x, -by.y}); }
};

// One thread's eight pairs of a head of kDim values. Consecutive threads share the head.
template <int kDim>
class HeadPart {
 public:
  static constexpr int kThreads = kDim / 16;

  __device__ HeadPart(const Rope& rope, const bf16* head) : adjacent_(rope.adjacent_pairs) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      unpack_bf16(*reinterpret_cast<const uint4*>(head + column(i)), values_[i]);
    }
  }

  // The whole warp calls it.
  __device__ void normalise(const float* weight, float epsilon) {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < 16; ++i) squares += values_[i / 8][i % 8] * values_[i / 8][i % 8];
    const float factor = rsqrtf(warp_sum<kThreads>(squares) / kDim + epsilon);
#pragma unroll
    for (int i = 0; i < 16; ++i) values_[i / 8][i % 8] *= factor * weight[column(i / 8) + i % 8];
  }

  __device__ void rotate(const float2 (&turns)[kDim / 2]) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float2 by = turns[8 * part() + i];
      if (adjacent_) {
        Rope::turn(values_[i / 4][i % 4 * 2], values_[i / 4][i % 4 * 2 + 1], by);
      } else {
        Rope::turn(values_[0][i], values_[1][i], by);
      }
    }
  }

  __device__ void store(bf16* head) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) *reinterpret_cast<uint4*>(head + column(i)) = pack_bf16(values_[i]);
  }

  // In FP8 the head gets one scale.
  __device__ void store(const Plane& cache, int64_t row, int col) const {
    cache.store<kThreads>(row, {col + column(0), col + column(1)}, values_);
  }

  // The eight values from column(i) on.
  __device__ const float* run(int i) const { return values_[i]; }
  __device__ int column(int i) const {
    return adjacent_ ? 16 * part() + 8 * i : 8 * part() + kDim / 2 * i;
  }

 private:
  static __device__ int part() { return threadIdx.x % kThreads; }

  bool adjacent_;
  float values_[2][8];
};

}  // namespace lockstep::cuda
