#pragma once

#include <algorithm>

#include "backend/cuda/attention/softmax.cuh"
#include "backend/cuda/attention/vectors.cuh"

namespace lockstep::cuda {

// The softmax of kHeads heads, whose scores arrive in shared memory kKeys at a time, already
// scaled. A block of kVectorThreads shares it: each has a few keys of one head.
template <int kHeads, int kKeys>
class HeadSoftmax {
 public:
  static __device__ int head() { return threadIdx.x / kLanes; }
  static __device__ bool leads() { return threadIdx.x % kLanes == 0; }  // One thread of each head.

  // A score is the sum of its `shares`. It calls store(first key, Run of weights), and returns what
  // the output so far must be multiplied by.
  template <int kShares, int kStride, class Store>
  __device__ float weigh(const float (&shares)[kShares][kHeads][kStride], Store store) {
    Run<float, kRun> scores[kRuns];
    float best = -INFINITY;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
#pragma unroll
      for (int share = 0; share < kShares; ++share) {
        const auto own = reinterpret_cast<const Run<float, kRun>&>(shares[share][head()][key(run)]);
        for (int i = 0; i < kRun; ++i)
          scores[run].of[i] = share == 0 ? own.of[i] : scores[run].of[i] + own.of[i];
      }
      for (const float score : scores[run].of) best = fmaxf(best, score);
    }
    float decay = 1;
    if (__any_sync(kWholeWarp, best > origin_ + 2 * kSlack)) {
      best = warp_max<kLanes>(best);
      const float origin = best > origin_ + 2 * kSlack ? best - kSlack : origin_;
      decay = power_of_two(origin_ - origin);
      origin_ = origin;
      total_ *= decay;
    }
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      for (float& score : scores[run].of) total_ += score = power_of_two(score - origin_);
      store(key(run), scores[run]);
    }
    return decay;
  }

  // What normalises the output if the denominator also has 2^sink, and that denominator's log2.
  __device__ float2 finish(float sink) const {
    const float total = warp_sum<kLanes>(total_) + power_of_two(sink - origin_);
    return {__fdividef(1, total), origin_ + __log2f(total)};
  }

 private:
  static constexpr int kLanes = kVectorThreads / kHeads;
  static constexpr int kRun = std::min(4, kKeys / kLanes);
  static constexpr int kRuns = kKeys / kLanes / kRun;
  // The best weight so far stays between 2^kSlack and its square. So most decays are 1, and a
  // weight times an FP8 scale suits float16.
  static constexpr int kSlack = 4;

  static __device__ int key(int run) { return (run * kLanes + threadIdx.x % kLanes) * kRun; }

  float origin_ = -1e30F;  // The score whose weight is 1.
  float total_ = 0;
};

}  // namespace lockstep::cuda
