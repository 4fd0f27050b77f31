#pragma once

#include "backend/cuda/streams/streams.h"
#include "backend/cuda/warp.cuh"

// What op::MixStreams makes of one token's sums over the columns.
namespace lockstep::cuda {

inline constexpr int kGates = kStreams + kStreams * kStreams;
inline constexpr int kStreamLogits = kStreams + kGates;

// Sums over some of a token's columns. The products of pairs of streams give the norm of any
// weighted sum of them, so that needs no second pass over the columns.
struct alignas(16) StreamSums {
  static constexpr int kPairs = 12;

  float projected[kStreamLogits];
  float products[kPairs];

  // Streams 0 and 1 with each of the four, and then 2 and 3 with those two.
  static constexpr int left_of(int pair) { return pair / 8 * 2 + pair % 2; }
  static constexpr int right_of(int pair) { return pair / 2 - pair / 8 * 2; }
  static constexpr int square_of(int stream) { return stream / 2 * 8 + stream % 2 * 3; }
};

// For a whole warp, in which lane i has logit i. It may be made before enter_op().
class StreamLogits {
 public:
  __device__ StreamLogits(const op::MixStreams& op, const float* scale, const float* base,
                          int count, int hidden)
      : op_(op),
        index_(min(lane(), count - 1)),
        scale_(scale[min(index_ / kStreams, 2)]),
        base_(base[index_]),
        per_column_(1.0F / hidden) {}

  __device__ void add_up(const StreamSums* parts, int count) {
    float projected = 0;
    product_ = 0;
#pragma unroll 16
    for (int part = 0; part < count; ++part) {
      projected += parts[part].projected[index_];
      product_ += parts[part].products[pair()];
    }
    float squares = 0;
#pragma unroll
    for (int i = 0; i < kStreams; ++i) squares += of_lane(product_, StreamSums::square_of(i));
    logit_ = scale_ * projected * rsqrtf(squares * per_column_ / kStreams + op_.epsilon) + base_;
  }

  // What to multiply each stream by, so that their sum is normalised.
  __device__ float4 shares() const {
    const float share = sigmoid(logit_) + op_.gate_epsilon;
    const int left = StreamSums::left_of(pair());
    const int right = StreamSums::right_of(pair());
    const int orders = lane() >= StreamSums::kPairs ? 0 : left / 2 == right / 2 ? 1 : 2;
    const float squares =
        warp_sum(orders * product_ * of_lane(share, left) * of_lane(share, right));
    const float own = share * rsqrtf(fmaxf(squares, 0) * per_column_ + op_.epsilon);
    return {of_lane(own, 0), of_lane(own, 1), of_lane(own, 2), of_lane(own, 3)};
  }

  // All lanes repeat Sinkhorn's iteration, which takes less time than passing its sums between
  // them.
  __device__ void write_gates(float* gates) const {
    const float power = __expf(logit_ - warp_max<kStreams>(logit_));
    const float own = __fdividef(power, warp_sum<kStreams>(power)) + op_.gate_epsilon;
    float kernel[kStreams][kStreams];
#pragma unroll
    for (int i = 0; i < kStreams * kStreams; ++i) {
      kernel[i / kStreams][i % kStreams] = of_lane(own, 2 * kStreams + i);
    }
    Lines rows;
    Lines cols;
    normalise<true>(kernel, cols, rows);
#pragma unroll 1
    for (int i = 1; i < op_.iterations; ++i) {
      normalise<false>(kernel, rows, cols);
      normalise<true>(kernel, cols, rows);
    }
    const float mixing = own * rows.factor(lane() / kStreams - 2) * cols.factor(lane() % kStreams);
    const float gate = lane() < 2 * kStreams ? 2 * sigmoid(logit_) : mixing;
    if (lane() >= kStreams && lane() < kStreamLogits) gates[lane() - kStreams] = gate;
  }

 private:
  // The rows or the columns of a matrix: what each has been divided by so far, and the inverse.
  struct Lines {
    float divisors[kStreams] = {1, 1, 1, 1};
    float factors[kStreams] = {1, 1, 1, 1};

    // Indexing would move them out of the registers.
    __device__ float factor(int line) const {
      return line < 1 ? factors[0] : line < 2 ? factors[1] : line < 3 ? factors[2] : factors[3];
    }
  };

  static __device__ int pair() { return min(lane(), StreamSums::kPairs - 1); }
  static __device__ float of_lane(float value, int from) {
    return __shfl_sync(kWholeWarp, value, from);
  }
  static __device__ float sigmoid(float value) { return __fdividef(1, 1 + __expf(-value)); }

  // Divides each line by its sum + epsilon, where the matrix is `kernel` times both lines' factors.
  template <bool kColumns>
  __device__ void normalise(const float (&kernel)[kStreams][kStreams], Lines& lines,
                            const Lines& crossing) const {
#pragma unroll
    for (int i = 0; i < kStreams; ++i) {
      lines.divisors[i] *= op_.gate_epsilon;
#pragma unroll
      for (int j = 0; j < kStreams; ++j) {
        lines.divisors[i] += (kColumns ? kernel[j][i] : kernel[i][j]) * crossing.factors[j];
      }
      asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(lines.factors[i]) : "f"(lines.divisors[i]));
    }
  }

  const op::MixStreams& op_;
  int index_;
  float scale_;
  float base_;
  float per_column_;
  float logit_ = 0;
  float product_ = 0;  // Of pair().
};

}  // namespace lockstep::cuda
