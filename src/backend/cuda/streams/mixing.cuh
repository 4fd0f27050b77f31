#pragma once

#include "backend/cuda/launch.cuh"
#include "backend/cuda/row_pieces.cuh"
#include "backend/cuda/streams/gates.cuh"

// The steps of op::MixStreams that both of its forms take. They work on tiles of eight tokens. To
// project those, a warp takes 32 columns, and a lane eight of them for the token lane / 4. A stream
// is exact in bfloat16 and a weight is split into two such numbers, which keeps 16 of its bits.
namespace lockstep::cuda {

inline constexpr int kTileTokens = 8;
inline constexpr int kLogitBlocks = kStreamLogits / 8;
inline constexpr int kSumPieces = sizeof(StreamSums) / sizeof(float4);

// The op with its buffers resolved.
struct Mixing {
  const bf16* in;
  bf16* streams;
  float* gates;
  const float* projection;
  const float* base;
  const float* scale;
  const float* weight;
  bf16* out;
  Fp8Input rounded;  // Optional.
  bf16* mean;        // Optional.
  int mean_cols;
  op::MixStreams op;
  int logits;
  int rows;
  int hidden;

  __device__ uint4* stream(int64_t row, int index, int col) const {
    return reinterpret_cast<uint4*>(streams + (row * kStreams + index) * hidden + col);
  }
  // Past the last logit, it repeats that.
  __device__ const float* weights(int logit, int index, int col) const {
    return projection + ((min(logit, logits - 1) * kStreams + index) * hidden + col);
  }
  __device__ StreamLogits make_logits() const { return {op, scale, base, logits, hidden}; }
};

// Returns false if the GPU has no room for that form.
bool mix_in_one_pass(const Context& context, const Mixing& mixing);

// What makes up eight columns of a new stream: the branch, then each old stream.
struct StreamTerms {
  uint4 terms[1 + kStreams];
  float factors[1 + kStreams];

  // Past the last row, it repeats that.
  __device__ void load(const Mixing& mixing, int own_row, int col, int stream) {
    const int64_t row = min(own_row, mixing.rows - 1);
    const op::StreamEntry entry = mixing.op.entry;
    terms[0] = rowwise::piece_at(mixing.in, row, mixing.hidden, col);
#pragma unroll
    for (int i = 0; i <= kStreams; ++i) {
      factors[i] = entry == op::StreamEntry::kMix
                       ? mixing.gates[row * kGates + i * kStreams + stream]
                       : i == 0 || i == 1 + stream;
      if (i > 0)
        terms[i] = entry == op::StreamEntry::kCopy ? uint4{} : *mixing.stream(row, i - 1, col);
    }
  }

  // Gives its own stream, or all kStreams if each lane of a quad has loaded another.
  template <int kCount>
  __device__ void mix(uint4 (&streams)[kCount]) const {
    float all[1 + kStreams][kCount];
#pragma unroll
    for (int i = 0; i < (1 + kStreams) * kCount; ++i) {
      const float own = factors[i / kCount];
      all[i / kCount][i % kCount] = kCount == 1 ? own : __shfl_sync(kWholeWarp, own, i, kCount);
    }
#pragma unroll
    for (const auto word : {&uint4::x, &uint4::y, &uint4::z, &uint4::w}) {
      float2 sums[kCount] = {};
#pragma unroll
      for (int i = 0; i <= kStreams; ++i) {
        const float2 pair = unpack_bf16(terms[i].*word);
#pragma unroll
        for (int j = 0; j < kCount; ++j) {
          sums[j] = {sums[j].x + all[i][j] * pair.x, sums[j].y + all[i][j] * pair.y};
        }
      }
#pragma unroll
      for (int j = 0; j < kCount; ++j) streams[j].*word = pack_bf16(sums[j].x, sums[j].y);
    }
  }
};

// Four of a lane's weights as a left operand, in which row 8 + i is what rounding took from row i.
__device__ inline uint4 split_weights(float4 four) {
  const uint32_t left = pack_bf16(four.x, four.y);
  const uint32_t right = pack_bf16(four.z, four.w);
  return {left, pack_bf16(four.x - unpack_bf16(left).x, four.y - unpack_bf16(left).y), right,
          pack_bf16(four.z - unpack_bf16(right).x, four.w - unpack_bf16(right).y)};
}

// A warp's sums for each token of a tile. They live in shared memory.
struct TileSums {
  StreamSums tokens[kTileTokens];

  // weights_of(stream, half, block) gives split_weights() of half of the lane's columns, for the
  // logit lane / 4 of a block of eight.
  template <int kCount, class WeightsOf>
  __device__ void project(const uint4 (&streams)[kCount], WeightsOf weights_of) {
    float sums[kLogitBlocks][4] = {};
#pragma unroll
    for (int i = 0; i < 2 * kCount; ++i) {
      const uint2 right = half_of(streams[i / 2], i % 2);
#pragma unroll
      for (int block = 0; block < kLogitBlocks; ++block) {
        const uint4 left = weights_of(i / 2, i % 2, block);
        mma_16x8x16(sums[block], {left.x, left.y, left.z, left.w}, right.x, right.y);
      }
    }
#pragma unroll
    for (int i = 0; i < 2 * kLogitBlocks; ++i) {
      tokens[lane() % 4 * 2 + i % 2].projected[i / 2 * 8 + lane() / 4] =
          sums[i / 2][i % 2] + sums[i / 2][2 + i % 2];
    }
  }

  // The products `pair` and `pair` + 1, of `first` and `second` with `other`. The tensor cores
  // multiply each token by each, and the diagonal is kept.
  __device__ void multiply(int pair, uint4 first, uint4 second, uint4 other) {
    float sums[4] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint2 upper = half_of(first, half);
      const uint2 lower = half_of(second, half);
      const uint2 right = half_of(other, half);
      mma_16x8x16(sums, {upper.x, lower.x, upper.y, lower.y}, right.x, right.y);
    }
    const int token = lane() / 4;
    if (lane() % 4 != token / 2) return;
    *reinterpret_cast<float2*>(tokens[token].products + pair) =
        token % 2 == 0 ? float2{sums[0], sums[2]} : float2{sums[1], sums[3]};
  }

 private:
  static __device__ uint2 half_of(uint4 piece, int half) {
    return half == 0 ? uint2{piece.x, piece.y} : uint2{piece.z, piece.w};
  }
};

// The sum of the same four floats of `count` StreamSums or TileSums.
template <class Sums>
__device__ float4 sum_pieces(const Sums* all, int count, int piece) {
  float4 sum = {};
#pragma unroll 8
  for (int i = 0; i < count; ++i) {
    const float4 own = reinterpret_cast<const float4*>(all + i)[piece];
    sum = {sum.x + own.x, sum.y + own.y, sum.z + own.z, sum.w + own.w};
  }
  return sum;
}

// Eight columns of a token's output, which need not exist. Whole warps take consecutive columns, in
// runs of at least kScaleCols.
class Collapse {
 public:
  // It starts loading the new streams.
  __device__ Collapse(const Mixing& mixing, int row, int col)
      : mixing_(mixing), row_(row), col_(row >= 0 && row < mixing.rows ? col : mixing.hidden) {
#pragma unroll
    for (int i = 0; i < kStreams; ++i) {
      if (exists()) streams_[i] = *mixing.stream(row_, i, col_);
    }
  }

  // With StreamLogits::shares(), and the norm's weights.
  __device__ void write(float4 four, const rowwise::Piece& weights) const {
    const float shares[] = {four.x, four.y, four.z, four.w};
    rowwise::Piece values = {};
#pragma unroll
    for (int i = 0; i < kStreams; ++i) rowwise::add_scaled(streams_[i], shares[i], values);
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] *= weights[i];
    if (exists()) rowwise::store(values, mixing_.out + int64_t{row_} * mixing_.hidden + col_);
    if (mixing_.rounded.values != nullptr)
      rowwise::store_rounded(values, mixing_.rounded, row_, mixing_.hidden, col_);
    if (mixing_.mean == nullptr || !exists()) return;
    rowwise::Piece mean = {};
#pragma unroll
    for (int i = 0; i < kStreams; ++i) rowwise::add_scaled(streams_[i], 1.0F / kStreams, mean);
    rowwise::store(
        mean, mixing_.mean + int64_t{row_} * mixing_.mean_cols + mixing_.op.mean_column + col_);
  }

 private:
  __device__ bool exists() const { return col_ < mixing_.hidden; }

  const Mixing& mixing_;
  int row_;
  int col_;
  uint4 streams_[kStreams] = {};
};

}  // namespace lockstep::cuda
